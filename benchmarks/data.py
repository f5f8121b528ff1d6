"""Simulated inputs for the speed benchmarks, made once and kept under build/."""

import json
import os
import shutil
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
import rasterio.shutil
import shapely

from earthpv_qgis.core.errors import EarthPVWarning
from earthpv_qgis.geometry import wkb
from earthpv_qgis.geometry.cells import get_cell_box, list_cells_in_box
from earthpv_qgis.simulation.scene import render_scene
from earthpv_qgis.simulation.world import simulate_world
from earthpv_qgis.simulation.writers import (
    encode_wkb,
    sample_mapped_pv,
    write_buildings,
    write_scene,
)
from earthpv_qgis.storage.user_cache import CACHE_VARIABLE
from earthpv_qgis.storage.vector_writer import write_layer
from earthpv_qgis.workflows.train import train

CACHE = Path(__file__).resolve().parents[1] / "build" / "bench"
_VERSION = 2
"""Raise it when the inputs change, so that they are made again."""
NATIONAL_MIX = (90_000, 45_000, 28_000, 18_000, 12_000, 8000, 6000, 4000, 2300, 1400, 800, 500)
_TINY_CELLS = {(73.0, 30.0, 73.03, 30.03): 800}


def cache_dataset(build):
    """Make `build` return its directory in CACHE, or in `tiny_root` at the size of `--tiny`."""

    def get_directory(tiny_root=None):
        path = (tiny_root or CACHE) / build.__name__
        marker = path / f"done-{_VERSION}"
        if not marker.exists():
            shutil.rmtree(path, ignore_errors=True)
            build(path, tiny=True) if tiny_root else build(path)
            marker.touch()
        return path

    return get_directory


@contextmanager
def open_scratch(tiny):
    """Yield a temporary directory that also holds the user cache, so that each run starts cold.

    At full size it lies in CACHE, whose files it may hard-link.
    """
    if not tiny:
        CACHE.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=None if tiny else CACHE) as directory,
        patch.dict(os.environ, {CACHE_VARIABLE: f"{directory}/user-cache"}),
        warnings.catch_warnings(action="ignore", category=EarthPVWarning),
    ):
        yield Path(directory)


def write_perturbed_model(model, path):
    document = json.loads(model.read_text())
    document["w"][-1] += 0.1
    path.write_text(json.dumps(document))
    return path


@cache_dataset
def build_national_mix(directory, tiny=False):
    """Write 12 cells of 500 to 90,000 clustered buildings, and the densest also on its own.

    That cell also gets a layer of 200,000 rectangles, and a model is trained on it. The composites
    are stored as EarthPV writes them, and with DEFLATE as most other tools do.
    """
    rng = np.random.default_rng(7)
    chunks = []
    boxes = map(get_cell_box, list_cells_in_box((73.0, 30.0, 73.4, 30.3)))
    cells = _TINY_CELLS if tiny else dict(zip(boxes, NATIONAL_MIX, strict=True))
    for box, count in cells.items():
        world = simulate_world(box, np.array([[count]]), rng)
        write_scene(render_scene(world, rng), world.box, directory / "composites")
        if not chunks:
            write_buildings(world, directory / "dense.parquet")
            train_on_world(world, directory / "dense.parquet", directory, np.random.default_rng(0))
        chunks.append(encode_wkb(world.roofs))
    (directory / "deflate").mkdir()
    for path in (directory / "composites").glob("*.tif"):
        rasterio.shutil.copy(
            path, directory / "deflate" / path.name, tiled=True, compress="deflate", predictor=2
        )
    lattice = np.meshgrid(np.linspace(73.001, 73.099, 400), np.linspace(30.001, 30.099, 500))
    x, y = (values.ravel()[: 100 if tiny else None] for values in lattice)
    width, height = rng.uniform(5e-5, 1.6e-4, (2, len(x)))
    rectangles = wkb.from_shapely(shapely.box(x, y, x + width, y + height))
    write_layer(
        directory / "rectangles.parquet", pa.table({"number": np.arange(len(x))}), rectangles
    )
    footprints = pa.concat_arrays(chunks)
    for name in ("buildings.parquet", "buildings.gpkg"):
        write_layer(directory / name, pa.table({"number": np.arange(len(footprints))}), footprints)


@cache_dataset
def build_large_training(directory):
    """Write 30 quadrats of 3.5 km² that hold 120,000 buildings, and a model trained on them."""
    rng = np.random.default_rng(8)
    box = 73.0, 30.0, 73.1, 30.1
    world = simulate_world(box, np.array([[120_000]]), rng)
    write_scene(render_scene(world, rng), box, directory / "composites")
    write_buildings(world, directory / "buildings.gpkg")
    train_on_world(world, directory / "buildings.gpkg", directory, rng)


def train_on_world(world, buildings, directory, rng):
    west, south, east, north = world.box
    x, y = np.meshgrid(np.linspace(west, east, 7), np.linspace(south, north, 6))
    quadrats = shapely.box(x[:-1, :-1], y[:-1, :-1], x[1:, 1:], y[1:, 1:]).ravel()
    fields = pd.DataFrame({"name": [f"q{i}" for i in range(30)], "rule1_complete": True})
    write_layer(directory / "quadrats.gpkg", fields, wkb.from_shapely(quadrats))
    tags, panels = sample_mapped_pv(world, quadrats, 1, rng)
    write_layer(directory / "pv.gpkg", tags, wkb.from_shapely(panels))
    inputs = directory / "quadrats.gpkg", directory / "pv.gpkg", buildings, directory / "composites"
    train(*inputs, directory / "training", ablation=False)
