"""Modelled hours of reviewing for one width of the interval, at a712b3d and in the working tree.

A scripted reviewer works each real dock on a subsample of Wallonia's roofs, which gives the cost of
each activity. Repeated surveys give each version's width, coverage and amount of each activity.
No person was timed.
"""

import argparse
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.command_line import parse_options
from benchmarks.commits import BASELINE_COMMIT, ROOT, MissingInputError, export_commit, run_in_tree
from benchmarks.real import DATA, require_data
from benchmarks.reviewing import reference, report
from benchmarks.reviewing.dock_plan import run_dock, select_roofs
from earthpv_qgis.core.enums import FOOTPRINT_REVIEW_ROOFS

SITE = DATA / "wallonia"
PILOT_FACTORS = 2 / 3, 1.5, 2.25
"""The working tree's further sample sizes, relative to the baseline's, that bracket its width."""
PROCESS_COUNT = 2


def run_surveys(tree, directory, draws):
    """Return a row for each roof count and seed of `draws`, from the code of `tree`."""
    arguments = {name: directory / f"{name}.parquet" for name in ("buildings", "reference")}
    module, is_baseline = "benchmarks.reviewing.survey_jobs", tree != ROOT
    records = run_in_tree(tree, module, **arguments, is_baseline=is_baseline, draws=draws)
    return pd.DataFrame(records).fillna(0)


def find_equal_size(pilot, width_m2):
    """Return the roof count at which the surveys `pilot` have the mean width `width_m2`."""
    widths_m2 = (pilot.high - pilot.low).groupby(pilot.roof_count).mean().cummin()[::-1]
    log_count = np.interp(np.log(width_m2), np.log(widths_m2), np.log(widths_m2.index))
    return round(np.exp(log_count))


def compare_surveys(pool, baseline_tree, directory, options):
    """Return the surveys of the baseline, and the working tree's at equal size and equal width."""
    size, seeds = options.roofs, range(options.draws)
    draws = [(size, seed) for seed in seeds[:: 1 if options.tiny else 4]]
    factors = () if options.tiny else PILOT_FACTORS
    draws += [(round(size * factor), seed) for factor in factors for seed in seeds[::20]]
    pilot = pool.submit(run_surveys, ROOT, directory, draws)
    baseline = run_surveys(baseline_tree, directory, [(size, seed) for seed in seeds])
    pilot = pilot.result()
    equal_size = pilot[pilot.roof_count == size]
    count = find_equal_size(pilot, (baseline.high - baseline.low).mean())
    if options.tiny:
        return baseline, equal_size, equal_size
    parts = np.array_split(seeds, PROCESS_COUNT)
    parts = [[(count, int(seed)) for seed in part] for part in parts]
    return baseline, equal_size, pd.concat(pool.map(partial(run_surveys, ROOT, directory), parts))


def main(directory):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--roofs", type=int, default=FOOTPRINT_REVIEW_ROOFS, help="of the baseline")
    parser.add_argument("--draws", type=int, default=100, help="surveys of each version")
    parser.add_argument("--dock-roofs", type=int, default=120, help="rated in each dock")
    options = parse_options(parser, roofs=100, draws=1, dock_roofs=6)
    require_data("wallonia")
    if not shutil.which("Xvfb"):
        raise MissingInputError("This benchmark needs the program Xvfb. Install the package xvfb.")
    trees = {"baseline": export_commit(BASELINE_COMMIT), "current": ROOT}
    roofs = reference.read_roofs(SITE, reference.read_arrays(SITE))
    packed = reference.pack_tiles(roofs).drop(columns="outlines")
    packed.to_parquet(directory / "reference.parquet")
    packed[["geometry"]].to_parquet(directory / "buildings.parquet")
    selected = select_roofs(roofs, options.roofs, options.dock_roofs)
    block_count = 1 if options.tiny else 3
    with ThreadPoolExecutor(PROCESS_COUNT) as pool:
        futures = [
            pool.submit(run_dock, version, tree, selected, block_count, SITE, directory / version)
            for version, tree in trees.items()
        ]
        # The docks end first, since the surveys' load would lengthen their waits.
        docks = [future.result() for future in futures]
        surveys = compare_surveys(pool, trees["baseline"], directory, options)
    print(report.format_report(docks, surveys, roofs.pv_m2.sum()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
