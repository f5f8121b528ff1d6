"""A review stays valid when the area, the footprints, the quadrats or the model change."""

import shutil

import geopandas as gpd
import numpy as np
import pytest
import shapely

from benchmarks.reviewers import rate_review
from earthpv_qgis.core.enums import Design
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.storage.vector_layers import as_layer
from earthpv_qgis.study.inputs import set_area
from earthpv_qgis.study.pipeline import draw_study_review
from earthpv_qgis.study.reviews import count_rated_unmatched
from earthpv_qgis.study.study import Study
from earthpv_qgis.workflows.capacity import capacity
from earthpv_qgis.workflows.reviews.draw import draw_review
from earthpv_qgis.workflows.reviews.review import import_review
from earthpv_qgis.workflows.study.run import run_study
from tests.helpers import UTM, read_scores, write_vector
from tests.test_reviewed_total import EAST, WEST, is_near_truth

pytestmark = pytest.mark.usefixtures("skip_josm_batches")


@pytest.fixture
def town(village):
    """These tests do not depend on the classifier's skill, so the small town serves."""
    return village


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def sum_truth_in(town, area):
    roofs = read_scores(town.scores)
    return town.truth[roofs.building_id[roofs.representative_point().within(area)]].sum()


def test_verdicts_survive_retraining_copying_and_a_smaller_area(town, town_study, rng, tmp_path):
    directory, _ = draw_study_review(town_study, Design.CAPACITY, 600, 1, SILENT)
    rate_review(directory, town.truth, rng)
    first = run_study(town_study)
    with town_study.database.open() as records:
        records.rename_quadrat(1, "zebra")
    assert run_study(town_study)["best_mwp"] == pytest.approx(first["best_mwp"], rel=1e-3)
    copy = Study.open(shutil.copytree(town_study.folder, tmp_path / "copy"))
    with copy.database.open() as records:
        records.remove_quadrat(2)
    fewer = run_study(copy)
    assert fewer["reviewed"]["verdicts"] == 600 and is_near_truth(fewer, town.truth.sum(), 0.17)
    set_area(copy, EAST)
    smaller = run_study(copy)
    assert smaller["covers_roofs"] and is_near_truth(smaller, sum_truth_in(town, EAST), 0.25)
    assert smaller["reviewed"]["verdicts"] + smaller["reviewed"]["elsewhere"] == 600


def test_verdicts_carry_over_to_edited_footprints_and_to_another_draw(town, review, rng, tmp_path):
    rate_review(review.directory, town.truth, rng, second_ratings=False)
    same = capacity(buildings=town.buildings, review=review.directory, output=tmp_path / "out")
    gpd.read_parquet(town.buildings).translate(1e-5, 0).to_frame("geometry").to_parquet(
        tmp_path / "b.parquet"
    )
    moved = capacity(
        buildings=tmp_path / "b.parquet", review=review.directory, output=tmp_path / "out"
    )
    assert moved["best_mwp"] == pytest.approx(same["best_mwp"], rel=0.02) and moved["covers_roofs"]

    draw_review(town.scores, town.training, tmp_path / "again", pv=town.pv, roofs=380, seed=1)
    results = import_review(tmp_path / "again", [review.directory / "back.csv"], "simulated 1")
    assert results["counted"] == 380 and "20 judged roofs" in results["refused"][0]
    reviews = [review.directory, tmp_path / "again"]
    pooled = capacity(buildings=town.buildings, review=reviews, output=tmp_path / "out")
    assert pooled["best_mwp"] == pytest.approx(same["best_mwp"])


@pytest.fixture(scope="module")
def footprint_study(village, tmp_path_factory):
    """The directory of a study that was estimated from 600 rated roofs, and its panel area."""
    study = Study.create(tmp_path_factory.mktemp("footprints") / "study")
    study.link_input("buildings", village.buildings)
    directory, _ = draw_study_review(study, Design.CAPACITY, 600, 1, SILENT)
    rate_review(directory, village.truth, np.random.default_rng(0))
    return study.folder, run_study(study)["pv_area_m2"]["estimate"]


@pytest.mark.parametrize("metres", [-1, 1])
def test_buffered_footprints_leave_the_total_unchanged(town, footprint_study, tmp_path, metres):
    directory, before = footprint_study
    study = Study.open(shutil.copytree(directory, tmp_path / "study"))
    roofs = gpd.read_parquet(town.buildings).to_crs(UTM).buffer(metres, join_style="mitre")
    redrawn = write_vector(tmp_path / "b.parquet", roofs, UTM)
    assert count_rated_unmatched(study, as_layer(redrawn), SILENT) == (0, 600)
    study.link_input("buildings", redrawn)
    after = run_study(study)
    assert after["covers_roofs"] and after["pv_area_m2"]["estimate"] == pytest.approx(
        before, rel=0.03
    )
    shapes = roofs.to_numpy()
    for offset in (40, 40), (-40, 40), (40, -40):  # more roofs, on open ground
        more = roofs.translate(*offset).to_numpy()
        taken = shapely.STRtree(shapes).query(more)[0]
        shapes = np.concatenate([shapes, np.delete(more, taken)])
    fuller = write_vector(tmp_path / "c.parquet", shapes, UTM)
    assert count_rated_unmatched(study, as_layer(fuller), SILENT)[0] > 550


def test_one_file_under_two_reviewer_names_is_not_a_second_rating(town, review, rng):
    due = rate_review(review.directory, town.truth, rng, second_ratings=False, wrong=0.05)[
        "second_looks"
    ]
    results = import_review(review.directory, [review.directory / "back.csv"], "someone else")
    assert results["second_looks"] == due and "simulated 1 sent" in results["refused"][0]


def test_a_region_mostly_outside_the_area_is_not_compared_with_the_register(
    town, review, rng, tmp_path
):
    rate_review(review.directory, town.truth, rng, second_ratings=False)
    regions = write_vector(tmp_path / "r.gpkg", [WEST, EAST.buffer(0.005)], name=["W", "E"])
    (tmp_path / "register.csv").write_text("name,MWp\nW,10\nE,10\n")
    arguments = dict(regions=regions, register=tmp_path / "register.csv", review=review.directory)
    summary = capacity(buildings=town.buildings, area=WEST, output=tmp_path / "c", **arguments)
    assert summary["register"]["not_measured"] == ["E"]
    assert summary["register"]["ratio"] == pytest.approx(summary["best_mwp"]["estimate"] / 10)
