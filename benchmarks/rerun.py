"""Times a study's run after a page of new verdicts, today and at the baseline commit.

The baseline commit simulates and runs its demo with `--scale` times the buildings and quadrats,
once: the study is kept in build/rerun. Each tree runs a copy of it, gets the same ratings of twelve
more roofs, and runs it again in the same process, as the dock does. The first run of a copy has no
new verdicts; in today's tree it upgrades the results.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.command_line import parse_options
from benchmarks.commits import BASELINE_COMMIT, ROOT, export_commit, run_in_tree

JOBS = "benchmarks.rerun_jobs"
DEMO_COUNTS = np.array([[22_000, 48_000, 12_000], [15_000, 33_000, 150]])
SIZES = {
    "tiny": None,
    "1": {"_QUADRATS": 30},
    "10": {
        "_BOX": (73.0, 30.5, 73.9, 31.1),
        "_BUILDINGS": (1.11 * np.tile(DEMO_COUNTS, (3, 3))).tolist(),
        "_QUADRATS": 300,
    },
}
"""The constants of the baseline commit's demo module that each scale overrides."""


def prepare_study(scale):
    """Return build/rerun/`scale`, which the baseline commit writes unless it exists."""
    directory = ROOT / "build" / "rerun" / scale
    if not directory.exists():
        staging_directory = directory.with_suffix(".partial")
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir(parents=True)
        arguments = dict(directory=staging_directory, size=SIZES[scale])
        run_in_tree(export_commit(), JOBS, job="prepare_study", **arguments)
        staging_directory.rename(directory)
    return directory


def time_tree(tree, prepared_directory):
    """Return the wall and CPU seconds of each measurement on a copy of `prepared_directory`."""
    with tempfile.TemporaryDirectory() as temporary:
        directory = shutil.copytree(prepared_directory, Path(temporary, "copy"))
        is_today = tree == ROOT
        times = run_in_tree(
            tree, JOBS, job="time_reruns", directory=directory, has_live_estimate=is_today
        )
        if is_today:
            times["run in a fresh process"] = run_in_tree(
                tree, JOBS, job="time_run", directory=directory, page_index=2
            )
    return pd.DataFrame(times, ["wall s", "CPU s"]).T


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", choices=SIZES, default="10")
    prepared = prepare_study(parse_options(parser, scale="tiny").scale)
    baseline, today = (time_tree(tree, prepared) for tree in (export_commit(), ROOT))
    print(pd.concat({BASELINE_COMMIT: baseline, "today": today}).round(2).to_string())
    wall, cpu = (baseline / today).loc["run after new verdicts"]
    print(f"The run after new verdicts is {wall:.1f} times faster, and {cpu:.1f} in CPU time.")
