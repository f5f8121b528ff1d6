"""Simulated towns with every input of the main pipeline, trained on and scored."""

from types import SimpleNamespace

import numpy as np

from earthpv_qgis import score_region, train
from earthpv_qgis.labels.solar_features import read_solar
from earthpv_qgis.simulation import writers
from earthpv_qgis.simulation.scene import render_scene
from earthpv_qgis.simulation.world import simulate_world
from tests.helpers import DECLARATION, write_vector


def build_town(directory, box, building_counts, quadrat_count):
    """Write a town in `box` with `building_counts` per cell, and return its paths and truth."""
    rng = np.random.default_rng(3)
    world = simulate_world(box, np.array([building_counts]), rng)
    writers.write_scene(render_scene(world, rng), box, directory / "composites")
    writers.write_buildings(world, directory / "buildings.parquet")
    quadrats = world.sample_quadrats(quadrat_count, rng)
    names = [f"q{i:02}" for i in range(quadrat_count)]
    tags, panels = writers.sample_mapped_pv(world, quadrats, 0.3, rng)
    town = SimpleNamespace(
        directory=directory,
        world=world,
        truth=writers.compute_true_pv_m2(world),
        boundaries=quadrats,
        quadrats=write_vector(
            directory / "quadrats.gpkg", quadrats, name=names, rule1_complete=True
        ),
        pv=write_vector(directory / "pv.gpkg", panels, **tags),
        buildings=directory / "buildings.parquet",
        composites=directory / "composites",
        training=directory / "training",
        model=directory / "training" / "model.json",
        scores=directory / "scores",
    )
    town.summary = train(town.quadrats, town.pv, town.buildings, town.composites, town.training)
    town.manifest = score_region(town.buildings, town.composites, town.model, town.scores)
    return town


def add_town(study, town):
    """Link the inputs of `town` to `study`, and add its labels and declared quadrats."""
    study.link_input("buildings", town.buildings)
    study.link_input("imagery", town.composites)
    with study.database.open() as transaction:
        transaction.change_labels(read_solar(town.pv))
        for boundary in town.boundaries:
            transaction.declare_quadrat(transaction.add_quadrat(boundary), DECLARATION)
    return study
