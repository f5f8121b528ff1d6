"""Benchmarks the merge of a large study."""

import argparse
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from benchmarks.command_line import parse_options
from earthpv_qgis.labels.declarations import Declaration
from earthpv_qgis.osm.features import PV_TAGS, TaggedFeature
from earthpv_qgis.study.merge import merge_work
from earthpv_qgis.study.study import Study

DECLARATION = Declaration("simulation", "2026-06-01", "simulated", "2026-01-01")


def create_large_study(directory, quadrat_count, panel_count, seed=0):
    """Create a study of declared 1 km² quadrats with simulated panels."""
    rng = np.random.default_rng(seed)
    west, south = (
        73 + np.arange(quadrat_count) % 20 * 0.015,
        30 + np.arange(quadrat_count) // 20 * 0.015,
    )
    quadrat_index = rng.integers(quadrat_count, size=panel_count)
    x, y = (corner[quadrat_index] + rng.random(panel_count) * 0.009 for corner in (west, south))
    study = replace(Study.create(directory), author="simulation")
    with study.database.open() as transaction:
        quadrat_ids = [
            transaction.add_quadrat(box)
            for box in shapely.box(west, south, west + 0.01, south + 0.01)
        ]
        transaction.change_labels(
            [TaggedFeature("", s, PV_TAGS) for s in shapely.box(x, y, x + 5e-5, y + 4e-5)]
        )
        for quadrat_id in quadrat_ids:
            transaction.declare_quadrat(quadrat_id, DECLARATION)
    return study


def time_action(title, action):
    wall, cpu = time.perf_counter(), time.process_time()
    action()
    print(f"{title:<44}{time.perf_counter() - wall:6.2f} s, CPU {time.process_time() - cpu:5.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="also write the large study here")
    parser.add_argument("--quadrats", type=int, default=300)
    parser.add_argument("--panels", type=int, default=20_000)
    options = parse_options(parser, quadrats=3, panels=30)
    size = options.quadrats, options.panels
    with tempfile.TemporaryDirectory() as scratch:
        source, target = (
            create_large_study(Path(scratch, "source"), *size),
            Study.create(Path(scratch, "target")),
        )
        if options.keep:
            shutil.copytree(source.folder, options.keep)
        print(f"{options.quadrats} quadrats with {options.panels:,} panels")
        time_action(
            "Show what would change", lambda: merge_work(target, source.folder, commit=False)
        )
        time_action("Merge into an empty study", lambda: merge_work(target, source.folder))
        time_action("Merge again", lambda: merge_work(target, source.folder))
        other = create_large_study(Path(scratch, "other"), *size, seed=1)
        time_action(
            "Merge as many others, all in conflict", lambda: merge_work(target, other.folder)
        )
        time_action("Read every quadrat", source.database.read_quadrats)


if __name__ == "__main__":
    main()
