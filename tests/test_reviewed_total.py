"""A reviewed total is the same in every output, covers every roof, and resists bad ratings."""

import json
import zipfile
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

from benchmarks.reviewers import fill_sheet, rate_review
from earthpv_qgis.core.enums import Design
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.geometry import wkb
from earthpv_qgis.simulation.writers import encode_wkb
from earthpv_qgis.study.inputs import set_area
from earthpv_qgis.study.pipeline import draw_study_review, read_stored_capacity
from earthpv_qgis.study.pipeline_status import StepStatus, plan_steps
from earthpv_qgis.study.roof_inspection import RoofFilter, RoofInspector
from earthpv_qgis.study.study import Study
from earthpv_qgis.survey.repository import Review
from earthpv_qgis.workflows.capacity import capacity
from earthpv_qgis.workflows.reviews.draw import draw_review
from earthpv_qgis.workflows.reviews.review import import_review
from earthpv_qgis.workflows.score import score_region
from earthpv_qgis.workflows.study.run import run_study
from earthpv_qgis.workflows.train import train
from tests.helpers import UTM, make_box, make_noisy_image, write_raster, write_vector

pytestmark = pytest.mark.usefixtures("skip_josm_batches")
WEST, EAST = shapely.box(73.05, 30.52, 73.1, 30.58), shapely.box(73.1, 30.52, 73.15, 30.58)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def is_near_truth(summary, truth, rel):
    """Return whether the area is within `rel` of `truth`; assert an interval as narrow."""
    area = summary["pv_area_m2"]
    assert area["high"] - area["low"] < 2.5 * rel * truth
    return area["estimate"] == pytest.approx(truth, rel=rel)


def test_every_output_sums_to_the_same_total(town, rated_review, run, tmp_path):
    regions = write_vector(tmp_path / "r.gpkg", town.world.districts, name=["A", "B"])
    whole = write_vector(tmp_path / "w.gpkg", [shapely.box(72, 30, 74, 31)], name=["All"])
    (tmp_path / "register.csv").write_text("name,MWp\nA,10\nB,10\n")
    arguments = dict(SCORES=town.scores, TRAINING=town.training, PV=town.pv, REVIEW=rated_review)
    out = tmp_path / "out"
    result = run(
        "capacity", **arguments, REGIONS=regions, REGISTER=tmp_path / "register.csv", OUTPUT=out
    )
    summary = json.loads((out / "summary.json").read_text())
    best = summary["best_mwp"]["estimate"]
    totals = [
        result["BEST_MWP"],
        summary["reviewed"]["best_mwp"]["estimate"],
        20 * summary["register"]["ratio"],
        sum(part["estimate"] for part in summary["components"].values()),
        sum(row["best_mwp"]["estimate"] for row in summary["regions"]),
        pd.read_csv(out / "regions.csv").best_mwp_estimate.sum(),
        pd.read_csv(out / "cells.csv").best_mwp.sum(),
        *(gpd.read_file(out / f"{n}.gpkg").best_mwp.sum() for n in ("cells", "squares", "regions")),
    ]
    assert totals == pytest.approx([best] * len(totals)) and is_near_truth(
        summary, town.truth.sum(), 0.2
    )
    assert summary["quadrats_only"]["best_mwp"]["estimate"] != pytest.approx(best)
    report = (out / "report.html").read_text("utf-8")
    assert f"About {best:.1f} MWp" in report and "imagery of an unknown date" in report
    assert report.count(f"{best:.1f} MWp</b>Best") == report.count(
        f"Best estimate</td><td>{best:.1f}"
    )

    squares = gpd.read_file(out / "squares.gpkg")
    widths = (squares.best_mwp_high - squares.best_mwp_low) / squares.best_mwp
    assert widths.median() > 1.5 * (summary["best_mwp"]["high"] - summary["best_mwp"]["low"]) / best
    alone = capacity(
        town.scores, town.training, out, pv=town.pv, regions=whole, review=rated_review
    )
    assert alone["regions"][0]["best_mwp"] == pytest.approx(summary["best_mwp"], rel=0.02)


def test_a_census_gives_the_sum_of_its_traces(rng, run, tmp_path):
    roofs = write_vector(tmp_path / "b.gpkg", [make_box(50 * n, 0, 10, 10) for n in range(20)], UTM)
    run("drawreview", BUILDINGS=roofs, OUTPUT=tmp_path / "review")
    with pytest.raises(InputError, match="no figure yet"):
        capacity(buildings=roofs, review=tmp_path / "review", output=tmp_path / "out")
    ids = Review.open(tmp_path / "review").roofs.building_id
    rate_review(tmp_path / "review", pd.Series([10, 0, 0, 40.0] * 5, ids), rng)
    result = run("capacity", BUILDINGS=roofs, REVIEW=tmp_path / "review", OUTPUT=tmp_path / "out")
    assert result["BEST_MWP"] == pytest.approx(250 * 0.18e-3)


def test_a_review_covers_clouded_roofs_and_those_outside_the_domain(town, rng, tmp_path):
    half = min(town.composites.glob("*.tif"))
    score_region(town.buildings, half, town.model, tmp_path / "scores")
    inputs = tmp_path / "scores", town.training
    before = capacity(*inputs, tmp_path / "out")
    report = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert not before["covers_roofs"] and "<h1>Part of the area only" in report
    assert "Best estimate" not in report
    draw_review(*inputs, tmp_path / "review", roofs=900)
    rate_review(tmp_path / "review", town.truth, rng)
    after = capacity(*inputs, tmp_path / "out", review=tmp_path / "review")
    assert after["covers_roofs"] and is_near_truth(after, town.truth.sum(), 0.17)
    assert not {"without_imagery_mwp", "out_of_domain_mwp"} & set(after["not_measured"])


def test_blank_rows_and_a_run_of_false_yeses_do_not_inflate_the_total(town, review, rng, tmp_path):
    def estimate():
        return capacity(town.scores, town.training, tmp_path / "out", review=review.directory)

    sheet = fill_sheet(pd.read_csv(review.directory / "tiles" / "verdicts.csv"), town.truth, rng)
    sheet[sheet["earthpv:verdict"] == "yes"].to_csv(tmp_path / "a.csv", index=False)
    assert import_review(review.directory, [tmp_path / "a.csv"], "one")["gaps"]
    assert "behind a blank" in estimate()["review_not_counted"]

    sheet.loc[3:149, ["earthpv:verdict", "earthpv:pv_m2"]] = "yes", np.nan
    sheet.to_csv(tmp_path / "a.csv", index=False)
    assert import_review(review.directory, [tmp_path / "a.csv"], "one")["held_batches"] == [
        "batch-01"
    ]
    assert estimate()["reviewed"]["verdicts"] == 250
    assert "batch-01 are in doubt" in (tmp_path / "out" / "report.html").read_text("utf-8")


def test_an_added_area_is_not_measured_until_it_has_a_wave(town, study, rng):
    study.link_input("buildings", town.buildings)
    set_area(study, WEST)
    directory, _ = draw_study_review(study, Design.CAPACITY, 600, 1, SILENT)
    rate_review(directory, town.truth, rng)
    west = run_study(study)
    set_area(study, WEST | EAST)
    both = run_study(study)
    assert (
        west["covers_roofs"]
        and not both["covers_roofs"]
        and "outside_review_mwp" in both["not_measured"]
    )
    assert both["best_mwp"] == pytest.approx(west["best_mwp"], rel=0.01)
    assert draw_study_review(study, Design.CAPACITY, 1200, 1, SILENT)[0] == directory
    assert run_study(study)["best_mwp"] == pytest.approx(both["best_mwp"])
    rate_review(directory, town.truth, rng, first=600)
    whole = run_study(study)
    assert whole["covers_roofs"] and is_near_truth(whole, town.truth.sum(), 0.17)
    assert (
        whole["reviewed"]["verdicts"] == Review.open(directory).roofs.building_id.nunique() == 1800
    )


def test_a_review_corrects_overstated_mapped_pv(town, rng, tmp_path):
    panels = gpd.GeoSeries(wkb.to_shapely(encode_wkb(town.world.panels)), crs=4326)
    wide = write_vector(tmp_path / "pv.gpkg", panels.scale(1.2, 1.2))
    review = tmp_path / "review"
    draw_review(town.scores, town.training, review, pv=wide, roofs=400, seed=1)
    rate_review(review, town.truth, rng)
    summary = capacity(buildings=town.buildings, pv=wide, review=review, output=tmp_path / "c")
    assert summary["reviewed"]["map_factor"] == pytest.approx(1 / 1.44, abs=0.05)
    assert is_near_truth(summary, town.truth.sum(), 0.06)
    best = summary["best_mwp"]["estimate"]
    assert best == pytest.approx(town.truth.sum() * 0.18e-3, rel=0.06)
    assert pd.read_csv(tmp_path / "c" / "cells.csv").best_mwp.sum() == pytest.approx(best)


def test_later_roofs_are_excluded_while_the_largest_are_unrated(rng, tmp_path):
    roofs = [make_box(100 * n, 0, 80, 80) for n in range(20)] + [
        make_box(20 * n, 99, 9, 9) for n in range(300)
    ]
    arguments = {"buildings": write_vector(tmp_path / "b.gpkg", roofs, UTM)}
    draw_review(**arguments, output=tmp_path / "r", roofs=100)
    draw_review(**arguments, extend=tmp_path / "r", roofs=100)
    ids = Review.open(tmp_path / "r").roofs.building_id
    rate_review(tmp_path / "r", pd.Series(10.0, ids[::5]), rng, first=100)
    with pytest.raises(InputError, match="include the largest"):
        capacity(**arguments, review=tmp_path / "r", output=tmp_path / "c")


@pytest.mark.parametrize("unclear_fraction", [0.5, 1])
def test_unclear_in_place_of_no_gives_no_confident_total(
    town, review, rng, tmp_path, unclear_fraction
):
    sheet = fill_sheet(pd.read_csv(review.directory / "tiles" / "verdicts.csv"), town.truth, rng)
    is_unclear = (sheet["earthpv:verdict"] == "no") & (rng.random(len(sheet)) < unclear_fraction)
    sheet.loc[is_unclear, "earthpv:verdict"] = "unclear"
    sheet.to_csv(tmp_path / "a.csv", index=False)
    import_review(review.directory, [tmp_path / "a.csv"], "one")
    summary = capacity(town.scores, town.training, tmp_path / "c", review=review.directory)
    assert ("reviewed" in summary) == (unclear_fraction < 1)
    assert "of the verdicts are unclear" in (tmp_path / "c" / "report.html").read_text("utf-8")
    assert summary["pv_area_m2"]["low"] < town.truth.sum()


def test_measured_roofs_train_the_model_that_draws_the_next_wave(town, study, rng, run, tmp_path):
    study.link_input("buildings", town.buildings)
    with pytest.raises(InputError, match="or draw a review"):
        run_study(study)
    directory, _ = draw_study_review(study, Design.CAPACITY, 500, 1, SILENT)
    rate_review(directory, town.truth, rng)
    assert (
        "quadrats_only" not in run_study(study)
        and plan_steps(study)[2].status is StepStatus.SKIPPED
    )
    study.link_input(
        "imagery", write_raster(tmp_path / "elsewhere.tif", make_noisy_image(), x=90_000)
    )
    assert (
        "model_fingerprint" not in run_study(study)
        and plan_steps(study)[-1].status is StepStatus.DONE
    )

    study.link_input("imagery", town.composites)
    draw_study_review(study, Design.CAPACITY, 500, 1, SILENT)
    roofs = Review.open(directory).roofs
    assert roofs.p_roofclf.notna().tolist() == [False] * 500 + [True] * 500
    has_pv = town.truth[roofs.building_id].to_numpy() > 0
    assert has_pv[500:].mean() > 1.5 * has_pv[:500].mean()
    rate_review(directory, town.truth, rng, first=500)
    summary = run_study(study)
    assert summary["imagery_helps"] and is_near_truth(summary, town.truth.sum(), 0.15)
    assert RoofInspector(study).find_next_roof(None, 1, RoofFilter()).basis in (
        "estimated",
        "measured",
    )
    with pytest.raises(InputError, match="takes a review"):
        capacity(study.folder / "scores", study.folder / "training", tmp_path / "out")

    training_outputs = run(
        "train", REVIEW=directory, COMPOSITE_FOLDER=town.composites, OUTPUT=tmp_path / "t"
    )
    assert training_outputs["MEDIAN_AUC"] > 0.75
    extended = run("drawreview", BUILDINGS=town.buildings, EXTEND=directory, ROOFS=10)
    assert (
        Path(extended["OUTPUT"]) == directory
        and len(gpd.read_file(directory / "review.gpkg", layer="roofs")) == 1010
    )
    run(
        "drawreview", BUILDINGS=town.buildings, EXTEND=directory, ROOFS=10, OUTPUT=tmp_path / "copy"
    )
    copy = Review.open(tmp_path / "copy")
    assert len(copy.roofs) == 1020 and copy.read_ratings().equals(
        Review.open(directory).read_ratings()
    )


def test_uninformative_imagery_is_reported(town, review, rng, tmp_path):
    by_size = pd.Series(town.world.roof_area_m2, town.truth.index)
    rate_review(review.directory, by_size * (rng.random(len(by_size)) < 0.3) * 0.3, rng)
    summary = train(review=review.directory, imagery=town.composites, output=tmp_path / "t")
    assert not summary["imagery"]["helps"] and town.summary["imagery"]["helps"]
    assert "<h1>The imagery adds nothing" in (tmp_path / "t" / "report.html").read_text("utf-8")


def test_a_review_of_format_1_counts_and_can_be_traced_and_extended(rng, tmp_path):
    zipfile.ZipFile(Path(__file__).parent / "data" / "study-format-1.zip").extractall(tmp_path)
    study, directory = Study.open(tmp_path), tmp_path / "review-1"
    truth = pd.read_csv(tmp_path / "true_pv.csv", index_col=0).pv_m2
    original, original_bytes = read_stored_capacity(study), (directory / "review.gpkg").read_bytes()
    assert original["best_mwp"]["estimate"] == pytest.approx(3.468, abs=1e-3)
    stored = capacity(tmp_path / "scores", tmp_path / "training", tmp_path / "c", review=directory)
    assert stored["best_mwp"]["estimate"] == pytest.approx(3.468, rel=0.08)
    untraced = run_study(study)
    assert untraced["covers_roofs"] and untraced["reviewed"]["verdicts"] == 199
    assert untraced["best_mwp"]["estimate"] == pytest.approx(3.468, rel=0.08)
    assert (directory / "review.gpkg").read_bytes() == original_bytes

    sheet = pd.read_csv(directory / "tiles" / "verdicts.csv").assign(roof_m2=1)
    fill_sheet(sheet, truth, rng)[8:].to_csv(tmp_path / "traced.csv", index=False)
    results = import_review(directory, [tmp_path / "traced.csv"], "simulation")
    assert results["traced"] > 80 and Review.open(directory).read_ratings().note[7] == "shadow"
    assert "earthpv:panel" in (directory / "tiles" / "verdicts.xml").read_text()
    draw_study_review(study, Design.CAPACITY, 150, 2, SILENT)
    rate_review(directory, truth, rng, first=200)
    traced = run_study(study)
    assert traced["reviewed"]["verdicts"] == 349 and is_near_truth(traced, truth.sum(), 0.1)
