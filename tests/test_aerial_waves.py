"""Waves drawn with an aerial model's predictions: the design, the total and the storage."""

import shutil

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest

from benchmarks.aerial_replicates import Replicator
from earthpv_qgis import capacity, draw_review
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.study.merge import merge_work
from earthpv_qgis.study.reviews import list_reviews
from earthpv_qgis.study.team import Member, allocate_tasks
from earthpv_qgis.study.work_packages import open_work_package, write_work_packages
from earthpv_qgis.survey import wave_sampling
from earthpv_qgis.survey.aerial_regression import compute_variance_weights
from earthpv_qgis.survey.aerial_store import AERIAL_COLUMNS
from earthpv_qgis.survey.aerial_wave import select_second_phase
from earthpv_qgis.survey.combined_sample import CombinedSample
from earthpv_qgis.survey.create import copy_review
from earthpv_qgis.survey.merge import add_missing_units
from earthpv_qgis.survey.repository import Review
from earthpv_qgis.survey.revisit import write_revisit
from earthpv_qgis.survey.sampling_design import average_waves, compute_wave_weights
from earthpv_qgis.survey.training_labels import select_outlined_roofs
from tests.aerial_site import Site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return Site.simulate(tmp_path_factory.mktemp("site"), 900)


@pytest.fixture(scope="module")
def first_review(site):
    return site.draw_first_wave(site.buildings.with_name("first"), 60)


@pytest.fixture(scope="module")
def aerial_review(site, first_review):
    """A later wave by a perfect model, which lacks imagery for a tenth of the roofs."""
    directory = copy_review(first_review, site.buildings.with_name("aerial")).directory
    return site.draw_later_wave(directory, 150, site.truth.pv_m2[90:])


@pytest.fixture(scope="module")
def replicator(site):
    return Replicator(site, site.buildings.with_name("census"))


def estimate_area(buildings, review, output, **options):
    arguments = {"review": review.directory, "output": output, "progress": SILENT}
    return capacity(buildings=buildings, **arguments, **options)["pv_area_m2"]


def make_first_phase(aerial_m2, probability=1.0):
    count = len(aerial_m2)
    columns = {"size": 100.0, "spread_position": np.arange(count), "known_pv_m2": np.nan, "wave": 0}
    ids = [f"b{index + 1:016x}" for index in range(count)]
    return pd.DataFrame(columns).assign(
        building_id=ids, aerial_m2=aerial_m2, first_phase_probability=probability
    )


def test_a_quarter_of_the_size_stays_with_roof_area_and_a_roof_without_imagery_keeps_all():
    wave = select_second_phase(make_first_phase([0, 0, 0, 50, np.nan]), 5, (0,))
    assert wave.sort_values("building_id")["size"].tolist() == pytest.approx([25, 25, 25, 325, 100])


def test_a_model_that_sees_nothing_leaves_the_sizes():
    assert select_second_phase(make_first_phase(np.zeros(5)), 2, (0,))["size"].tolist() == [100] * 2


def test_both_phases_enter_the_weights():
    first_phase = make_first_phase(np.arange(200.0) % 20, probability=0.1)
    counts = []
    for seed in range(60):
        wave = select_second_phase(first_phase, 40, (seed,)).assign(is_included=True)
        weight = compute_wave_weights(wave)
        assert weight == pytest.approx(1 / wave.inclusion_probability)
        counts.append(weight.sum())
    assert np.mean(counts) == pytest.approx(2000, rel=0.03)


def test_the_variance_has_a_term_for_each_phase():
    """For π1 = 1/4 and π2 = 1/5, they are (1 − π1) / (π1²·π2) and (1 − π2) / (π1·π2)²."""
    sample = pd.DataFrame({"weight": [20.0], "first_phase_probability": 0.25})
    assert np.ravel(compute_variance_weights(sample)) == pytest.approx([60, 320])


def test_waves_are_averaged_by_anticipated_efficiency(aerial_review):
    roofs = CombinedSample.from_reviews([aerial_review]).roofs
    predicted_count = roofs.aerial_m2.notna().sum()
    efficiency = 150 + 2 * predicted_count
    follows = np.tri(2, k=-1, dtype=bool)
    average = average_waves(roofs, np.ones((2, len(roofs)), bool), np.ones(2), follows)
    assert average.wave_fraction[-1] == pytest.approx(efficiency / (efficiency + 60))


def test_only_the_later_wave_has_predictions(aerial_review):
    roofs, predicted = aerial_review.roofs, aerial_review.read_aerial_roofs()
    assert roofs.aerial_m2[roofs.wave == 1].isna().all()
    assert set(predicted.wave) == {2}
    assert not predicted.building_id.isin(roofs.building_id[roofs.wave == 1]).any()
    assert aerial_review.settings.later_waves[0]["aerial_roofs"] == len(predicted)


def test_reviewers_files_have_no_prediction(aerial_review):
    for path in (aerial_review.directory / "tiles").glob("*.*"):
        assert b"aerial_m2" not in path.read_bytes()


def test_a_good_model_narrows_the_interval_and_sharpens_the_map(
    site, first_review, aerial_review, tmp_path
):
    plain = site.draw_later_wave(copy_review(first_review, tmp_path / "plain").directory, 150)
    without = estimate_area(site.buildings, plain, tmp_path / "a")
    area = estimate_area(site.buildings, aerial_review, tmp_path / "b", per_building=True)
    assert area["low"] < site.truth.pv_m2.sum() < area["high"]
    assert area["high"] - area["low"] < 0.7 * (without["high"] - without["low"])
    briefs = [(tmp_path / name / "brief.html").read_text("utf-8") for name in "ab"]
    assert ["reading of the images" in brief for brief in briefs] == [False, True]
    roofs = gpd.read_file(tmp_path / "b" / "per_building.gpkg").join(site.truth, on="building_id")
    assert roofs.expected_kwp.sum() == pytest.approx(0.18 * area["estimate"], rel=1e-3)
    unrated = roofs[roofs.basis == "estimated"]
    assert len(unrated) == 900 - 210
    assert unrated.expected_kwp.corr(unrated.pv_m2) > 0.8


def test_predictions_follow_edited_footprints(site, aerial_review, tmp_path):
    """Reviewers correct the footprints of just those roofs on which they found panels."""
    buildings = gpd.read_file(site.buildings)
    sampled = aerial_review.roofs.geometry[aerial_review.roofs.aerial_m2 > 0].to_numpy()
    is_edited = buildings.to_crs(4326).intersects(gpd.GeoSeries(sampled).union_all())
    buildings.loc[is_edited, "geometry"] = buildings[is_edited].translate(0.5, 0.5)
    buildings.to_file(tmp_path / "edited.gpkg")
    before = estimate_area(site.buildings, aerial_review, tmp_path / "a")
    after = estimate_area(tmp_path / "edited.gpkg", aerial_review, tmp_path / "b")
    assert after["estimate"] == pytest.approx(before["estimate"], rel=0.005)


def test_a_smaller_area_uses_only_its_own_predictions(site, aerial_review, tmp_path):
    western = gpd.read_file(site.buildings)[:450]
    western.to_file(tmp_path / "west.gpkg")
    is_western = gpd.GeoSeries(site.census.roofs.geometry).intersects(
        western.to_crs(4326).union_all()
    )
    area = estimate_area(tmp_path / "west.gpkg", aerial_review, tmp_path / "a")
    assert area["estimate"] == pytest.approx(
        site.truth.pv_m2[is_western.to_numpy()].sum(), rel=0.15
    )


def test_the_model_sees_only_the_first_phase(site, first_review, tmp_path, monkeypatch):
    monkeypatch.setattr(wave_sampling, "FIRST_PHASE_ROOFS", 300)
    directory = copy_review(first_review, tmp_path / "review").directory
    review = site.draw_later_wave(directory, 100, site.truth.pv_m2)
    predicted = review.read_aerial_roofs()
    assert len(predicted) == 300
    assert (1 / predicted.first_phase_probability).sum() == pytest.approx(840, rel=0.05)
    area = estimate_area(site.buildings, review, tmp_path / "a")
    assert area["low"] < site.truth.pv_m2.sum() < area["high"]


def test_a_merge_and_a_revisit_carry_the_predictions(first_review, aerial_review, tmp_path):
    merged = add_missing_units(copy_review(first_review, tmp_path / "a"), aerial_review, SILENT)
    sample = CombinedSample.from_reviews([aerial_review])
    revisit = Review.open(write_revisit(aerial_review, sample, tmp_path / "b", SILENT))
    for review in (merged, revisit):
        assert review.read_aerial_roofs().equals(aerial_review.read_aerial_roofs())
        assert review.roofs.aerial_m2.astype(float).equals(aerial_review.roofs.aerial_m2)


def test_a_work_package_has_no_prediction(aerial_review, study, tmp_path):
    review = copy_review(aerial_review, study.folder / "review-1")
    with review.open_transaction() as transaction:
        transaction.db.execute("DELETE FROM verdicts")
    allocate_tasks(study, [Member("Ana")], review=review.directory)
    (path,) = write_work_packages(study, [Member("Ana")], tmp_path / "out")
    (share,) = list_reviews(open_work_package(path, tmp_path / "ana"))
    assert (share.roofs.wave == 2).any()
    assert share.roofs[list(AERIAL_COLUMNS)].isna().all(axis=None)
    assert share.read_aerial_roofs().empty


def test_an_imported_review_keeps_its_predictions(aerial_review, study):
    merge_work(study, aerial_review.directory)
    (review,) = list_reviews(study)
    assert review.read_aerial_roofs().equals(aerial_review.read_aerial_roofs())


@pytest.mark.parametrize("model", ["useless", "adversarial", "perfect, in two phases"])
def test_the_estimate_is_unbiased(site, replicator, model):
    true_m2 = site.truth.pv_m2
    noise = pd.Series(np.random.default_rng(0).permutation(true_m2), true_m2.index)
    arguments = {
        "useless": (noise,),
        "adversarial": (noise.where(true_m2 == 0, 0),),
        "perfect, in two phases": (true_m2, 400),
    }[model]
    first_waves = (replicator.draw_wave(100, (seed, 1)) for seed in range(20))
    surveys = [
        replicator.run_survey(w, 200, seed, *arguments) for seed, w in enumerate(first_waves)
    ]
    estimate, low, high = np.transpose(surveys)
    assert abs(estimate.mean() - 1) < 3 * estimate.std() / np.sqrt(len(surveys)) < 0.15
    assert ((low < 1) & (high > 1)).sum() >= 15


def test_a_good_model_does_not_quarantine_honest_batches(site, first_review, tmp_path):
    """It draws nearly every roof with panels early, so the last batches have hardly a yes."""
    directory = copy_review(first_review, tmp_path / "review").directory
    review = site.draw_later_wave(directory, 600, site.truth.pv_m2)
    assert not CombinedSample.from_reviews([review]).roofs.is_suspect.any()


def test_a_copy_of_a_review_adds_no_predictions(aerial_review, tmp_path):
    shutil.copytree(aerial_review.directory, tmp_path / "copy")
    sample = CombinedSample.open([aerial_review.directory, tmp_path / "copy"])
    assert len(sample.aerial_roofs) == len(aerial_review.read_aerial_roofs())


@pytest.mark.parametrize(
    "fields", [{"panels": ""}, {"pv_m2": None, "panels": ""}, {"pv_m2": 250.0}]
)
def test_a_yes_without_complete_outlines_gives_no_mask(site, first_review, tmp_path, fields):
    options = {"roofs": 60, "block_count": 0, "progress": SILENT}
    draw_review(buildings=site.buildings, output=tmp_path / "review", **options)
    review = site.rate_roofs(tmp_path / "review", **fields)
    assert set(select_outlined_roofs(CombinedSample.from_reviews([review])).verdict) == {"no"}
    assert len(select_outlined_roofs(CombinedSample.from_reviews([first_review]))) == 60


def test_a_model_needs_an_orthophoto(site, tmp_path):
    with pytest.raises(InputError, match="Give it as ORTHOPHOTO"):
        draw_review(buildings=site.buildings, output=tmp_path / "review", aerial_model=tmp_path)
