"""Speed beside exactextract and the last release, as ratios within one run, on two cores.

Each figure is the best of a few runs, after imports and with exactextract's processes started.
"""

import argparse
import os
import timeit
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cached_property
from itertools import count, cycle
from multiprocessing import get_context

import numpy as np

from benchmarks import baseline, data
from benchmarks.command_line import parse_options
from benchmarks.commits import BASELINE_COMMIT, ROOT, export_commit, run_in_tree
from benchmarks.session import start_qgis
from earthpv_qgis.classifier.band_means import measure_spectra
from earthpv_qgis.classifier.layer_scoring import annotate_spectra
from earthpv_qgis.classifier.options import RoofSpectraOptions
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.geometry import wkb
from earthpv_qgis.imagery.mosaic import Imagery
from earthpv_qgis.workflows.score import score_region

SECTIONS = "region", "means", "train", "release"
_SUBSET_ROOFS = 4000


def print_timing(job, seconds, baseline_s=None):
    versus = (
        f"   exactextract {baseline_s:6.2f} s   {baseline_s / seconds:5.1f}x" if baseline_s else ""
    )
    print(f"{job:<58}{seconds:7.2f} s{versus}", flush=True)


class SpeedBenchmark:
    """The inputs that all sections share, and a method for each of SECTIONS."""

    def __init__(self, scratch, pool, options):
        self.scratch, self.pool, self.options = scratch, pool, options
        self.run = start_qgis()
        self.counter = count()
        self.mix = data.build_national_mix(scratch if options.tiny else None)
        self.model = self.mix / "training" / "model.json"
        self.dense = self.mix / "dense.parquet"
        self.raster = min((self.mix / "composites").glob("*.tif"))
        self.subset = self.create_path(".parquet")
        baseline.read_roofs(self.dense).iloc[:_SUBSET_ROOFS].to_parquet(self.subset)

    def create_path(self, suffix=""):
        return self.scratch / f"{next(self.counter)}{suffix}"

    def time_best(self, run, repeats):
        return min(
            timeit.repeat(run, "gc.enable()", number=1, repeat=1 if self.options.tiny else repeats)
        )

    @cached_property
    def strategy(self):
        """The faster of exactextract's strategies on these inputs."""
        times = {
            name: self.time_baseline_means(self.subset, name, 2) for name in baseline.STRATEGIES
        }
        strategy = min(times, key=times.get)
        print(f"exactextract's best strategy here: {strategy}")
        return strategy

    def time_baseline_means(self, buildings, strategy, repeats):
        inputs = self.pool, buildings, self.raster
        return self.time_best(
            lambda: baseline.write_roof_means(*inputs, self.create_path(".parquet"), strategy),
            repeats,
        )

    def time_release(self):
        """Alternate between the two trees, so that a change of the machine's speed affects both."""
        inputs = self.mix / "buildings.parquet", self.mix / "deflate", self.model
        trees = export_commit(), ROOT
        rounds, repeats = (1, 1) if self.options.tiny else (3, 4)
        times = [
            [
                run_in_tree(tree, "benchmarks.speed_jobs", inputs=inputs, repeats=repeats)
                for tree in trees
            ]
            for _ in range(rounds)
        ]
        best_times = np.min(times, axis=0).T
        for clock, (release_s, seconds) in zip(("wall", "CPU"), best_times, strict=True):
            print(
                f"{f'scoring DEFLATE composites, {clock} time':<58}{seconds:7.2f} s   "
                f"{BASELINE_COMMIT} {release_s:6.2f} s   ratio {seconds / release_s:.2f}",
                flush=True,
            )

    def time_region(self):
        self.time_scoring("buildings.gpkg", "composites")
        self.time_scoring("buildings.parquet", "deflate")
        first_s = self.time_scoring("buildings.parquet", "composites")
        inputs = self.mix / "buildings.parquet", self.mix / "composites"
        other_model = data.write_perturbed_model(self.model, self.create_path(".json"))
        models, output = cycle([other_model, self.model]), self.create_path()
        score_region(*inputs, self.model, output)
        seconds = self.time_best(lambda: score_region(*inputs, next(models), output), 6)
        print_timing(
            f"another model on those scores: {first_s / seconds:.1f}x the first pass", seconds
        )

    def time_scoring(self, buildings, rasters):
        inputs = self.mix / buildings, self.mix / rasters, self.model
        arguments = dict(zip(("BUILDINGS", "COMPOSITE_FOLDER", "MODEL"), inputs, strict=True))
        strategy = self.strategy
        baseline_s = self.time_best(
            lambda: baseline.score_region(self.pool, *inputs, self.create_path(), strategy),
            self.options.baseline_repeats,
        )
        seconds = self.time_best(
            lambda: self.run("scoreregion", **arguments, OUTPUT=self.create_path()), 5
        )
        print_timing(f"scoreregion, {buildings}, {rasters}, Processing", seconds, baseline_s)
        seconds = self.time_best(lambda: score_region(*inputs, self.create_path()), 5)
        print_timing("  the same from Python", seconds, baseline_s)
        return seconds

    def time_means(self):
        repeats = self.options.baseline_repeats
        baseline_s = self.time_baseline_means(self.dense, self.strategy, repeats)
        print_timing(
            "means on a dense cell, to GeoParquet, Processing",
            self.time_spectra(".parquet"),
            baseline_s,
        )
        print_timing("  to GeoPackage", self.time_spectra(".gpkg"))
        print_timing("  to a scratch layer", self.time_spectra(None))
        zonal = dict(INPUT=self.subset, INPUT_RASTER=self.raster, STATISTICS=[2], OUTPUT="memory:")
        seconds = self.time_best(
            lambda: [
                self.run("native:zonalstatisticsfb", **zonal, RASTER_BAND=b + 1) for b in range(10)
            ],
            1,
        )
        title = f"  QGIS zonal statistics, scaled up from {_SUBSET_ROOFS:,} roofs"
        print_timing(title, seconds * data.NATIONAL_MIX[0] / _SUBSET_ROOFS)
        rectangles = self.mix / "rectangles.parquet"
        self.time_means_in_memory("clustered roofs", self.dense)
        self.time_means_in_memory("rectangles", rectangles)
        seconds = self.time_best(
            lambda: annotate_spectra(
                RoofSpectraOptions(rectangles, self.raster, self.create_path(".parquet")), SILENT
            ),
            7,
        )
        baseline_s = self.time_baseline_means(rectangles, self.strategy, repeats)
        print_timing("  the rectangles file to file", seconds, baseline_s)

    def time_spectra(self, suffix):
        def run():
            output = self.create_path(suffix) if suffix else "memory:"
            self.run("roofspectra", BUILDINGS=self.dense, COMPOSITE=self.raster, OUTPUT=output)

        return self.time_best(run, 3)

    def time_means_in_memory(self, title, path):
        roofs = baseline.read_roofs(path)
        footprints = wkb.from_shapely(roofs.geometry.to_numpy())
        baseline_s = self.time_best(
            lambda: baseline.compute_means_parallel(self.pool, roofs, self.raster, self.strategy),
            self.options.baseline_repeats,
        )
        seconds = self.time_best(
            lambda: measure_spectra(footprints, Imagery.open(self.raster), SILENT), 7
        )
        print_timing(f"means alone, {len(roofs):,} {title} in memory", seconds, baseline_s)

    def time_train(self):
        inputs = self.mix if self.options.tiny else data.build_large_training()
        layers = {name.upper(): inputs / f"{name}.gpkg" for name in ("quadrats", "pv", "buildings")}
        seconds = self.time_best(
            lambda: self.run(
                "train", **layers, COMPOSITE_FOLDER=inputs / "composites", OUTPUT=self.create_path()
            ),
            1,
        )
        print_timing("train, 120,000 buildings, 30 folds, ablation", seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--baseline-repeats", type=int, default=2, help="runs of exactextract")
    options = parse_options(parser)
    if hasattr(os, "sched_setaffinity") and not options.tiny:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    pool = ThreadPoolExecutor(1) if options.tiny else ProcessPoolExecutor(2, get_context("spawn"))
    with data.open_scratch(options.tiny) as scratch, pool:
        benchmark = SpeedBenchmark(scratch, pool, options)
        for section in options.sections:
            getattr(benchmark, f"time_{section}")()


if __name__ == "__main__":
    main()
