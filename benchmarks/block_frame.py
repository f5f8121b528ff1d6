"""Time and peak memory of drawing blocks from a national frame of 15 million.

The area has a border of 200,000 vertices. With roofs, a third of its cells hold 25,000 each, or 76
million in all. They are those of one file, which is read again for every cell.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import geopandas as gpd
import numpy as np
import shapely

from benchmarks.command_line import parse_options
from earthpv_qgis import draw_review
from earthpv_qgis.classifier.footprint_cells import open_roofs
from earthpv_qgis.classifier.score_store import ScoreStore
from earthpv_qgis.core.enums import BLOCK_COUNT, BLOCK_SIZE_M, UnitType
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.geometry.cells import get_cell_box, get_cell_key
from earthpv_qgis.labels.roof_attribution import PvCover
from earthpv_qgis.survey.block_sampling import BlockPopulation, BlockWave

CENTRE = 70.05, 30.05
ROOFS_PER_CELL = 25_000
CASES = "area alone", "with roofs"


def build_country(radius_degrees, vertex_count):
    angle = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    radius = radius_degrees * (1 + 0.1 * np.sin(7 * angle) + 0.005 * np.sin(600 * angle))
    return shapely.Polygon(
        CENTRE + np.column_stack([np.cos(angle), np.sin(angle)]) * radius[:, None]
    )


@dataclass(frozen=True)
class RepeatedCells(ScoreStore):
    """Reads the file of one cell for every third cell, and moves its roofs there."""

    def read_roofs(self, key):
        (source,) = self.cells
        if (key + key // 10_000) % 3:
            return super().read_roofs(0)
        roofs = super().read_roofs(source)
        roofs.bounds = roofs.bounds + np.subtract(get_cell_box(key), get_cell_box(source))
        return roofs


def draw_from_area(country, directory, block_count):
    area = gpd.GeoDataFrame(geometry=[country], crs=4326)
    start = time.perf_counter()
    settings = draw_review(
        output=directory, area=area, design="blocks", block_count=block_count, progress=SILENT
    )
    return settings["block_waves"][0]["frame_blocks"], time.perf_counter() - start


def draw_with_roofs(country, block_count):
    """Time the selection alone: writing the review takes as long as from the area alone."""
    west, south, _, _ = get_cell_box(get_cell_key(*CENTRE))
    lon, lat = np.random.default_rng(0).uniform(0.001, 0.099, (2, ROOFS_PER_CELL))
    boxes = shapely.box(west + lon, south + lat, west + lon + 1e-4, south + lat + 1e-4)
    with open_roofs(None, None, gpd.GeoDataFrame(geometry=boxes, crs=4326), None, SILENT) as (
        cell,
        _,
    ):
        scores = RepeatedCells(cell.directory, cell.manifest, cell.cells)
        population = BlockPopulation(
            UnitType.OFF_FOOTPRINT, BLOCK_SIZE_M, country, scores, PvCover(), np.empty(0, object)
        )
        start = time.perf_counter()
        wave = BlockWave.draw(population, None, block_count, 0, SILENT)
        return wave.frame.block_count, time.perf_counter() - start


def measure_case(case, is_tiny):
    country = build_country(0.1, 2000) if is_tiny else build_country(5.33, 200_000)
    sample_size = 10 if is_tiny else BLOCK_COUNT
    with tempfile.TemporaryDirectory() as directory:
        if case == "area alone":
            block_count, seconds = draw_from_area(country, Path(directory, "review"), sample_size)
        else:
            block_count, seconds = draw_with_roofs(country, sample_size)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    print(
        f"{case}: {block_count:,} blocks in {seconds:.0f} s "
        f"({usage.ru_utime + usage.ru_stime:.0f} s of CPU), {usage.ru_maxrss / 1024:.0f} MB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, help="by default, each in a process of its own")
    options = parse_options(parser)
    for case in [options.case] if options.case else CASES:
        if options.case or options.tiny:
            measure_case(case, options.tiny)
        else:
            subprocess.run([sys.executable, "-m", __spec__.name, "--case", case], check=True)


if __name__ == "__main__":
    main()
