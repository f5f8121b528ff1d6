"""How many roofs the aerial model saves in a later wave, on Wallonia's orthophoto and panels.

Each first wave is drawn and traced through the product, and trains a model. Reviewers are scripted:
their verdicts are correct, and all traces of a survey share the error that the interval allows for.
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest import mock

import geopandas as gpd
import numpy as np
import pandas as pd

from benchmarks.aerial_replicates import Replicator
from benchmarks.command_line import parse_options
from benchmarks.real import DATA, require_data
from earthpv_qgis import capacity
from earthpv_qgis.classifier.metrics import compute_auc
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.cross_checks.aerial import area_training
from earthpv_qgis.cross_checks.aerial.area_model import predict_panel_areas
from earthpv_qgis.cross_checks.aerial.area_network import PatchFeatures
from earthpv_qgis.cross_checks.aerial.orthophoto import Orthophoto
from earthpv_qgis.cross_checks.aerial.pretrained_weights import fetch_pretrained_weights
from earthpv_qgis.cross_checks.aerial.wave_draw import PRETRAINED_WEIGHTS
from earthpv_qgis.survey.combined_sample import CombinedSample
from earthpv_qgis.survey.create import copy_review
from earthpv_qgis.survey.training_labels import select_outlined_roofs
from tests.aerial_site import Site

BASELINE_FACTORS = 1.8, 3.2
"""Later waves without the model are these multiples of the one with it."""


def open_wallonia():
    require_data("wallonia")
    directory = DATA / "wallonia"
    panels = gpd.read_file(directory / "panels.gpkg").geometry.make_valid()
    return Site.open(directory / "osm_buildings.gpkg", panels, directory / "ortho.vrt")


def train_and_predict(site, reviews):
    """Return each review's predictions for all roofs, and the CPU seconds of its training."""
    imagery = Orthophoto(site.orthophoto)
    features = PatchFeatures(fetch_pretrained_weights(PRETRAINED_WEIGHTS, SILENT))
    heads, durations_s = [], []
    for review in reviews:
        start = time.process_time()
        roofs = select_outlined_roofs(CombinedSample.from_reviews([review]))
        heads.append(area_training.train_cover_head(imagery, roofs, features, 0, SILENT))
        durations_s.append(time.process_time() - start)
    start = time.process_time()
    area_m2 = predict_panel_areas(imagery, site.census.roofs, features, heads, SILENT)
    print(f"Predicting {area_m2.shape[1]:,} roofs: {time.process_time() - start:.0f} CPU s")
    return pd.DataFrame(area_m2.T, site.truth.index), durations_s


def summarize_surveys(surveys):
    estimate, low, high = np.transpose(surveys)
    return {
        "surveys": len(surveys),
        "estimate / truth": estimate.mean(),
        "its standard error": estimate.std() / np.sqrt(len(surveys)),
        "width": np.mean(high - low),
        "coverage": np.mean((low <= 1) & (high >= 1)),
    }


def compare_designs(replicator, first_wave, predictions, options, seed):
    """Return the widths with and without `predictions`, and the ratio of roofs at equal width."""

    def repeat(roof_count, count, *arguments):
        seeds = 1000 * seed + np.arange(count)
        surveys = [replicator.run_survey(first_wave, roof_count, s, *arguments) for s in seeds]
        return summarize_surveys(surveys)

    aerial = repeat(options.later, options.replicates, predictions)
    counts = [round(options.later * factor) for factor in BASELINE_FACTORS]
    widths = [repeat(count, options.replicates // 2)["width"] for count in counts]
    slope, intercept = np.polyfit(np.log(widths), np.log(counts), 1)
    equal_count = np.exp(intercept + slope * np.log(aerial["width"]))
    return {
        "width": aerial["width"],
        **{f"width, {count} without": width for count, width in zip(counts, widths, strict=True)},
        "roofs without": equal_count,
        "ratio": equal_count / options.later,
        "coverage, this first wave": aerial["coverage"],
    }


def measure_coverage(replicator, predictions, reviews, options):
    """Repeat whole surveys, first waves included, with trained and with bad predictions."""
    # A model's own training roofs take another model's predictions, or else none.
    unseen = predictions.copy()
    for index, review in enumerate(reviews):
        unseen.loc[review.roofs.building_id, index] = np.nan
    models = [unseen.iloc[:, np.roll(unseen.columns, -i)].bfill(axis=1).iloc[:, 0] for i in unseen]
    rng = np.random.default_rng(0)
    noise = pd.Series(rng.permutation(predictions[0]), predictions.index)
    adversary = noise.where(replicator.pv_m2 == 0, 0)
    cases = {
        "trained": (models, None, 3),
        "trained, first phase of 30% of the roofs": (models, round(0.3 * len(noise)), 1),
        "useless: shuffled predictions": ([noise], None, 1),
        "adversarial: 0 wherever there are panels": ([adversary], None, 1),
    }
    rows = {}
    for name, (choices, first_phase_count, factor) in cases.items():
        surveys = []
        for seed in 1000 * options.first_seed + np.arange(factor * options.surveys):
            first_wave = replicator.draw_wave(options.first, (seed, 1))
            arguments = options.later, seed, choices[seed % len(choices)], first_phase_count
            surveys.append(replicator.run_survey(first_wave, *arguments))
        rows[name] = summarize_surveys(surveys)
    return pd.DataFrame(rows).T


def compare_maps(site, review, predictions, roof_count, directory):
    """Run `capacity` after a later wave, and compare its unrated buildings with the truth."""
    rows = {}
    for name, values in {"without": None, "aerial": predictions}.items():
        extended = copy_review(review, directory / name).directory
        rated_ids = site.draw_later_wave(extended, roof_count, values).roofs.building_id
        output = directory / f"capacity-{name}"
        options = {"review": extended, "output": output, "per_building": True, "progress": SILENT}
        area_m2 = capacity(buildings=site.buildings, **options)["pv_area_m2"]
        roofs = gpd.read_file(output / "per_building.gpkg").dropna(subset="building_id")
        roofs = roofs.join(site.truth.pv_m2, on="building_id")
        roofs["expected_m2"] = roofs.expected_kwp * area_m2["estimate"] / roofs.expected_kwp.sum()
        unrated = roofs[~roofs.building_id.isin(rated_ids)]
        west, south = unrated.bounds.minx // 0.01, unrated.bounds.miny // 0.01
        squares = unrated.groupby([west, south])[["expected_m2", "pv_m2"]].sum()
        rows[name] = {key: area_m2[key] / site.truth.pv_m2.sum() for key in ("low", "high")} | {
            "correlation by building": unrated.expected_m2.corr(unrated.pv_m2),
            "mean error by 0.01°, m²": (squares.expected_m2 - squares.pv_m2).abs().mean(),
        }
    return pd.DataFrame(rows).T


def print_table(table):
    print(table.round(3).to_string(), end="\n\n", flush=True)


def run_benchmark(site, options, directory):
    seeds = range(options.first_seed, options.first_seed + options.first_waves)
    reviews = [site.draw_first_wave(directory / f"first-{s}", options.first, s) for s in seeds]
    predictions, durations_s = train_and_predict(site, reviews)
    replicator = Replicator(site, directory / "census")
    rows = {}
    for index, (seed, review) in enumerate(zip(seeds, reviews, strict=True)):
        unseen = predictions[index].drop(review.roofs.building_id).dropna()
        first_wave = replicator.read_wave(review)
        rows[f"seed {seed}"] = {
            "yeses": (site.truth.pv_m2[review.roofs.building_id] > 0).sum(),
            "training CPU s": durations_s[index],
            "AUC": compute_auc(site.truth.pv_m2[unseen.index].to_numpy() > 0, unseen.to_numpy()),
            **compare_designs(replicator, first_wave, predictions[index], options, seed),
        }
    table = pd.DataFrame(rows).T
    print_table(pd.concat([table, table.mean().to_frame("mean").T]))
    print_table(measure_coverage(replicator, predictions, reviews, options))
    print_table(compare_maps(site, reviews[0], predictions[0], options.later, directory))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-waves", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=101)
    parser.add_argument("--first", type=int, default=300, help="roofs in a first wave")
    parser.add_argument("--later", type=int, default=300, help="roofs in the aerial wave")
    parser.add_argument("--replicates", type=int, default=30, help="later waves per first wave")
    parser.add_argument("--surveys", type=int, default=70, help="whole surveys per case")
    options = parse_options(parser, first_waves=1, first=50, later=8, replicates=2, surveys=1)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if not options.tiny:
            return run_benchmark(open_wallonia(), options, directory)
        site = Site.simulate(directory, 100, pitch_m=20, with_orthophoto=True)
        with mock.patch.multiple(area_training, CROPS_PER_ROOF=1, STEP_COUNT=30):
            return run_benchmark(site, options, directory)


if __name__ == "__main__":
    main()
