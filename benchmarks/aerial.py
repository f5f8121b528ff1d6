"""The aerial paper's benchmark on the real chips of Bern. Reports go to build/bench."""

import shutil
import tempfile
import time
from pathlib import Path

import pandas as pd

from benchmarks.command_line import parse_options
from benchmarks.data import CACHE
from benchmarks.real import DATA, require_data
from earthpv_qgis.core.enums import Architecture
from earthpv_qgis.workflows.opinions.shift_benchmark import shift_benchmark
from earthpv_qgis.workflows.opinions.train_aerial import train_aerial

CHIPS, GSD_M = DATA / "bern_aerial", 0.2
RUNS = {
    "resnet18": {},
    "tuned": dict(augmentations=["none", "blur_wavelet"], tune=True),
    "others": dict(architectures=list(Architecture)[1:], augmentations=["none", "blur_wavelet"]),
}
TINY_CLASS_SIZE = 25


def run_benchmark(chips, output_directory, runs, seed_count):
    for name, options in runs.items():
        output = output_directory / f"shifts-{name}"
        summary = shift_benchmark(chips, GSD_M, output, seeds=seed_count, **options)
        keys = ["model", "augmentation", "training"]
        table = pd.DataFrame(summary["results"]).pivot(
            index=keys, columns="shift", values=["f1", "f1_sd", "auc"]
        )
        for part in (
            table,
            *(pd.DataFrame(summary[key]) for key in ("ranking", "probability_shift")),
        ):
            print(part.round(3).to_string(), flush=True)
    for seed in range(seed_count):
        start = time.perf_counter()
        auc = train_aerial(output_directory / "aerial", chips, GSD_M, seed=seed)["test_auc"]
        print(f"default, seed {seed}: AUC {auc:.3f} in {time.perf_counter() - start:.0f} s")


def run_tiny_benchmark(directory):
    for name in ("pv", "no_pv"):
        (directory / "chips" / name).mkdir(parents=True)
        for path in sorted((CHIPS / name).glob("*.png"))[:TINY_CLASS_SIZE]:
            shutil.copyfile(path, directory / "chips" / name / path.name)
    run_benchmark(directory / "chips", directory, {"resnet18": dict(augmentations=["none"])}, 1)


if __name__ == "__main__":
    is_tiny = parse_options(__doc__).tiny
    require_data(CHIPS.name)
    if is_tiny:
        with tempfile.TemporaryDirectory() as scratch:
            run_tiny_benchmark(Path(scratch))
    else:
        run_benchmark(CHIPS, CACHE, RUNS, 3)
