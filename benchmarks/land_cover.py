"""The counterfactual paper's measures on the real MODIS series of Mato Grosso, over five seeds."""

import tempfile
import time
from contextlib import nullcontext
from unittest.mock import patch

import pandas as pd

from benchmarks.command_line import parse_options
from benchmarks.real import DATA, require_data
from earthpv_qgis.cross_checks.land_cover import networks
from earthpv_qgis.workflows.opinions.train_land_cover import train_land_cover


def measure_seeds(seed_count, output_directory):
    rows, series = [], DATA / "ndvi" / "sits_modis_ndvi.csv"
    for seed in range(seed_count):
        start = time.perf_counter()
        summary = train_land_cover(series, "label", output_directory, seed=seed)
        rows += [
            {"f1": summary["test_f1"], "s": time.perf_counter() - start, **row}
            for row in summary["ablation"]
        ]
    table = pd.DataFrame(rows).groupby("losses").agg(["mean", "min", "max"])
    print(table.round(3).T.to_string())
    print(pd.DataFrame(summary["transitions"], summary["classes"], summary["classes"]))


if __name__ == "__main__":
    is_tiny = parse_options(__doc__).tiny
    require_data("ndvi")
    few_steps = patch.multiple(networks, _CLASSIFIER_STEPS=10, _NOISER_STEPS=2)
    with tempfile.TemporaryDirectory() as directory, few_steps if is_tiny else nullcontext():
        measure_seeds(1 if is_tiny else 5, directory)
