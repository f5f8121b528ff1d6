"""A projection of Pakistan's download, by the real planner on simulated scenes. Nothing is fetched.

The tiles lie on Sentinel-2's 100 km grid. Each has 24 days with a random cloud cover. The 4,463
cells with buildings are not known here, so those nearest to Multan replace them, in full.
"""

import sys
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pyogrio
import shapely

from benchmarks.command_line import parse_options
from benchmarks.tiles import SIDE_M
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.geometry.cells import get_cell_box, list_cells_in_box
from earthpv_qgis.geometry.geodesy import LONLAT, get_transform, transform_geometries
from earthpv_qgis.imagery.coverage_mask import PATCHES_PER_SIDE
from earthpv_qgis.imagery.download_plan import CostModel, CoverageRequest, plan_cells
from earthpv_qgis.imagery.recipe import Scene

CELLS = 4463
DAYS = 24
MULTAN = shapely.Point(71.5, 30.2)
BITS_PER_S = 0.9 * 100e6
"""Slightly below the link utilisation that benchmarks.compositing measures."""


def simulate_scenes(outline):
    rng = np.random.default_rng(0)
    start = datetime(2026, 1, 1, 6, tzinfo=timezone.utc)
    for zone in (41, 42, 43):
        crs = f"EPSG:326{zone}"
        inside = outline.intersection(shapely.box(6 * zone - 186, 0, 6 * zone - 180, 60))
        if inside.is_empty:
            continue
        extent = transform_geometries(inside.segmentize(0.1), get_transform(LONLAT, crs))
        for west in range(100_000, 900_000, 100_000):
            for north in range(2_600_000, 4_300_000, 100_000):
                if not extent.intersects(shapely.box(west, north - 1e5, west + 1e5, north)):
                    continue
                square = shapely.box(west, north - SIDE_M, west + SIDE_M, north)
                footprint = transform_geometries(square, get_transform(crs, LONLAT))
                for day in range(DAYS):
                    yield Scene(
                        f"{zone} {west} {north} {day}",
                        start + timedelta(5 * day),
                        rng.uniform(0, 30),
                        footprint,
                        crs,
                        {"SCL": "https://example.org"},
                        declares_offset=False,
                        origin=(west, north),
                    )


def main():
    is_tiny = parse_options(__doc__).tiny
    world = Path(sys.prefix) / "share" / "qgis" / "resources" / "data" / "world_map.gpkg"
    outline = pyogrio.read_dataframe(world, "countries", where="ISO_A3 = 'PAK'").union_all()
    outline = MULTAN.buffer(0.2) if is_tiny else outline
    boxes = {key: shapely.box(*get_cell_box(key)) for key in list_cells_in_box(outline.bounds)}
    inside = [key for key, box in boxes.items() if outline.contains(box.centroid)]
    keys = sorted(inside, key=lambda key: boxes[key].distance(MULTAN))[:CELLS]
    coverage = CoverageRequest(
        dict.fromkeys(keys, np.ones((PATCHES_PER_SIDE, PATCHES_PER_SIDE), bool)), {}
    )
    start = time.process_time()
    cells, _ = plan_cells(coverage, outline, list(simulate_scenes(outline)), SILENT)
    costs = CostModel(cells, coverage, SILENT)
    shared_bytes = costs.estimate_bytes(cells)
    costs.apply_budget(shared_bytes / 4, None)
    print(
        f"{len(cells):,} cells, planned with a budget in {time.process_time() - start:.0f} s of CPU"
    )
    separate_bytes = sum(costs.estimate_bytes([cell]) for cell in cells)
    for name, size in (("each block once", shared_bytes), ("each cell on its own", separate_bytes)):
        hours = size * 8 / BITS_PER_S / 3600
        print(
            f"{name:<22}{size / 1e9:7,.0f} GB{size / 1e6 / len(cells):5.0f} MB a cell{hours:6.1f} h"
        )
    print(f"{separate_bytes / shared_bytes:.2f} times fewer bytes")


if __name__ == "__main__":
    main()
