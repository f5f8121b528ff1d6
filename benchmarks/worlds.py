"""How close the panel area comes, and how often its interval holds, in simulated provinces.

Each world is written to files and goes through the workflows that users run. Simulated reviewers
fill in the review's spreadsheets, and trace with an error of 10%.
"""

import argparse
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyogrio
import shapely

from benchmarks.accuracy import (
    format_accuracy_table,
    make_comparison_row,
    map_in_processes,
    skip_unmeasured_work,
)
from benchmarks.command_line import parse_options
from benchmarks.reviewers import rate_review
from earthpv_qgis.classifier.validation import TooFewRoofsError
from earthpv_qgis.core.enums import KWP_PER_M2
from earthpv_qgis.geometry import wkb
from earthpv_qgis.simulation import writers
from earthpv_qgis.simulation.scene import render_scene
from earthpv_qgis.simulation.world import simulate_world
from earthpv_qgis.storage.vector_writer import write_layer
from earthpv_qgis.workflows.capacity import capacity
from earthpv_qgis.workflows.reviews.draw import draw_review
from earthpv_qgis.workflows.score import score_region
from earthpv_qgis.workflows.train import train

BOX = 73.0, 30.5, 73.3, 30.7
QUADRATS = 30
SITING = 1.5
"""How strongly sited quadrats favour locations where adoption is high."""
CLOUD_M = 2500
TRACING_SD = 0.1
TINY_SCALE = 0.05
SETTINGS = {
    "trust gate": (0.0, {"trust_gate": True}),
    "threshold weighting": (0.0, {"weighting": "threshold"}),
    "20% mapped": (0.2, {}),
    "80% mapped": (0.8, {}),
}


class Province:
    """Four dense cells, a rural one and a nearly empty one, with a cloud.

    `scale` multiplies its area, and its numbers of buildings and quadrats.
    """

    def __init__(self, directory, seed, scale=1):
        self.directory = directory
        self.rng = np.random.default_rng(seed)
        counts = [*np.exp(self.rng.uniform(np.log(12_000), np.log(60_000), 4)), 4000, 100]
        counts = scale * self.rng.permutation(counts).reshape(2, 3)
        west, south, _, _ = BOX
        box = west, south, *(BOX[:2] + np.sqrt(scale) * np.subtract(BOX[2:], BOX[:2]))
        self.quadrat_count = max(round(scale * QUADRATS), 8)
        world = simulate_world(box, counts, self.rng)
        self.world = world
        centres = (world.roofs.bounds[:, :2] + world.roofs.bounds[:, 2:]) / 2
        scene = render_scene(world, self.rng).mask_cloud(
            *self.rng.choice(centres), np.sqrt(scale) * CLOUD_M
        )
        self.buildings = directory / "buildings.parquet"
        self.imagery = directory / "composites"
        self.run = directory / "scores", directory / "training"
        self.review = directory / "review"
        self.output = directory / "capacity"
        writers.write_scene(scene, box, self.imagery)
        writers.write_buildings(world, self.buildings)
        writers.write_districts(world, directory / "districts.parquet")
        self.truth = writers.compute_true_pv_m2(world)
        self.hosts = shapely.STRtree(shapely.points(centres[world.roof_index]))

    def map_quadrats(self, siting):
        probability = (
            np.nan if siting else self.quadrat_count / self.world.find_settled_squares().sum()
        )
        self.train_on(self.world.sample_quadrats(self.quadrat_count, self.rng, siting), probability)

    def train_on(self, quadrats, probability=np.nan):
        self.quadrats = quadrats
        fields = pd.DataFrame({"name": range(len(self.quadrats)), "rule1_complete": True})
        fields["probability"] = probability
        write_layer(self.directory / "quadrats.parquet", fields, wkb.from_shapely(self.quadrats))
        self.train(quadrats=self.directory / "quadrats.parquet", pv=self.write_mapped_pv(0))

    def write_mapped_pv(self, fraction):
        tags, panels = writers.sample_mapped_pv(self.world, self.quadrats, fraction, self.rng)
        write_layer(self.directory / "pv.parquet", tags, wkb.from_shapely(panels))
        return self.directory / "pv.parquet"

    def train(self, **labels):
        inputs = {"buildings": self.buildings, "imagery": self.imagery}
        train(**labels, **inputs, output=self.run[1], ablation=False)
        score_region(**inputs, model=self.run[1] / "model.json", output=self.run[0])

    def draw_sample(self, *run, **options):
        if "extend" not in options:
            shutil.rmtree(self.review, ignore_errors=True)
        seed = int(self.rng.integers(2**30))
        draw_review(*run, output=self.review, seed=seed, block_count=0, **options)

    def rate_sample(self, **options):
        rate_review(self.review, self.truth, self.rng, tracing_sd=TRACING_SD, **options)

    def compare_estimate(self, case, *run, small_areas=False, **options):
        """Return rows that compare the total, and optionally `small_areas`, with the truth."""
        regions = self.directory / "districts.parquet" if small_areas else None
        summary = capacity(*run, output=self.output, regions=regions, **options)
        area = summary["pv_area_m2"]
        rows = [make_comparison_row(case, area, self.truth.sum())]
        if not summary["covers_roofs"]:
            squares = self._read_layer("squares")
            measured = squares.truth @ squares.measured_share
            if "pv" in options:  # mapped PV counts everywhere
                measured += squares.mapped_mwp @ (1 - squares.measured_share) / KWP_PER_M2 * 1000
            rows.append(make_comparison_row(f"{case}: on what it measures", area, measured))
        for name in ("regions", "squares") if small_areas else ():
            layer = self._read_layer(name).query("measured_share > 0.9")
            layer = layer[layer.buildings >= (500 if name == "regions" else 1)]
            title = f"{case}: {'districts' if name == 'regions' else name}"
            rows += (
                layer[["estimate", "low", "high", "truth"]].assign(case=title).to_dict("records")
            )
        return rows

    def _read_layer(self, name):
        layer = pyogrio.read_dataframe(self.output / f"{name}.gpkg")
        area_index, host = self.hosts.query(layer.geometry.to_numpy(), "contains")
        return layer.assign(
            truth=np.bincount(area_index, self.world.panel_area_m2[host], len(layer)),
            estimate=layer.pv_area_m2,
            low=layer.pv_area_m2_low,
            high=layer.pv_area_m2_high,
        )


def run_sited(province, draw):
    """Site quadrats where adoption is high, anew for every fifth `draw`."""
    rows = []
    if draw % 5 == 0:
        province.map_quadrats(SITING)
        rows += province.compare_estimate("sited quadrats alone", *province.run, small_areas=True)
    province.draw_sample(*province.run, roofs=600)
    province.rate_sample()
    return rows + province.compare_estimate(
        "600 roofs", *province.run, review=province.review, small_areas=True
    )


def run_mistaken(province, draw):
    if draw % 5 == 0:
        province.map_quadrats(SITING)
    province.draw_sample(*province.run, roofs=600)
    province.rate_sample(wrong=0.05)
    return province.compare_estimate(
        "600 roofs, 5% of looks wrong", *province.run, review=province.review
    )


def run_unfinished(province, draw):
    if draw % 5 == 0:
        province.map_quadrats(SITING)
    province.draw_sample(*province.run, roofs=600)
    province.rate_sample(wrong=0.05, second_ratings=False)
    rows = province.compare_estimate(
        "600 roofs, 5% wrong, no second looks", *province.run, review=province.review
    )
    province.draw_sample(*province.run, roofs=600)
    province.rate_sample(unclear=0.15)
    return rows + province.compare_estimate(
        "600 roofs, 15% unclear", *province.run, review=province.review
    )


def run_footprints(province, draw):
    province.draw_sample(buildings=province.buildings, roofs=1500)
    province.rate_sample()
    return province.compare_estimate(
        "footprints, 1,500 roofs",
        buildings=province.buildings,
        review=province.review,
        small_areas=True,
    )


def run_waves(province, draw):
    province.draw_sample(buildings=province.buildings, roofs=300)
    province.rate_sample()
    for first in (300, 900):
        try:
            province.train(review=province.review)
            province.draw_sample(*province.run, roofs=600, extend=province.review)
        except TooFewRoofsError:  # as the dock does
            province.draw_sample(buildings=province.buildings, roofs=600, extend=province.review)
        province.rate_sample(first=first)
    return province.compare_estimate(
        "three waves, no quadrats", *province.run, review=province.review
    )


def run_random(province, draw):
    province.map_quadrats(0)
    return province.compare_estimate("random quadrats alone", *province.run, small_areas=True)


def run_settings(province, draw):
    """Calibrate on random quadrats whose probabilities are withheld, so that they are no blocks."""
    province.train_on(province.world.sample_quadrats(QUADRATS, province.rng))
    return [
        row
        for name, (fraction, options) in SETTINGS.items()
        for row in province.compare_estimate(
            name, *province.run, pv=province.write_mapped_pv(fraction), **options
        )[-1:]
    ]


CASES = run_sited, run_mistaken, run_footprints, run_waves, run_random, run_unfinished, run_settings


def run_world(seed, names, draws, scale):
    with tempfile.TemporaryDirectory() as directory, skip_unmeasured_work():
        province = Province(Path(directory), seed, scale)
        cases = [case for case in CASES if case.__name__.removeprefix("run_") in names]
        return [row for case in cases for draw in range(draws) for row in case(province, draw)]


def main():
    names = [case.__name__.removeprefix("run_") for case in CASES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=names, default=names[:5])
    parser.add_argument("--worlds", type=int, default=20)
    parser.add_argument("--draws", type=int, default=10, help="in each world")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parse_options(parser, cases=["sited"], worlds=1, draws=1, processes=1)
    seeds = range(options.first_seed, options.first_seed + options.worlds)
    task = partial(
        run_world, names=options.cases, draws=options.draws, scale=TINY_SCALE if options.tiny else 1
    )
    print(format_accuracy_table(map_in_processes(task, seeds, options.processes)))


if __name__ == "__main__":
    main()
