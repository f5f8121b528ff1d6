"""Time the estimate with 5,000 regions, on the demo or a study whose scores are up to date."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import shapely

import earthpv_qgis
from benchmarks.command_line import parse_options
from earthpv_qgis.classifier.score_store import ScoreStore
from earthpv_qgis.core.progress import SILENT
from tests.towns import build_town


def make_voronoi_regions(area, region_count):
    """Return Voronoi polygons in `area` with a vertex every 20 m, as surveyed borders have."""
    west, south, east, north = area.bounds
    seeds = np.random.default_rng(0).uniform([west, south], [east, north], (region_count, 2))
    polygons = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(seeds)))
    return shapely.segmentize(shapely.intersection(polygons, area.envelope), 2e-4)


def time_estimates(scores, training, review, output, region_count):
    arguments = dict(review=review, kwh_per_kwp=1500, progress=SILENT)
    regions = make_voronoi_regions(ScoreStore.open(scores).read_area(), region_count)
    for title, options in (
        ("warming up", {}),
        ("no regions", {}),
        (f"{region_count:,} regions", dict(regions=regions)),
        ("kWp per building", dict(per_building=True)),
    ):
        start = time.perf_counter()
        earthpv_qgis.capacity(scores, training, output, **arguments, **options)
        print(f"{title:<20}{time.perf_counter() - start:6.1f} s")


def main(directory):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", nargs="?", type=Path, default=directory / "study")
    parser.add_argument("--regions", type=int, default=5000)
    options = parse_options(parser, regions=5)
    study, review = options.study, options.study / "review-1"
    if options.tiny:
        review = None
        build_town(study, (73.075, 30.52, 73.125, 30.56), [1400, 1600], 8)
    elif not study.exists():
        earthpv_qgis.create_demo(study, progress=SILENT)
        earthpv_qgis.run_study(study, progress=SILENT)
    inputs = study / "scores", study / "training", review
    time_estimates(*inputs, directory / "capacity", options.regions)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
