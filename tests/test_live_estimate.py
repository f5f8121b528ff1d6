"""The live estimate equals a run's, and a memoized estimate equals a cold one after any change."""

import shutil

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

from earthpv_qgis.core.enums import Design, Verdict
from earthpv_qgis.core.errors import InputError
from earthpv_qgis.core.memo import Memo, hash_content
from earthpv_qgis.core.progress import SILENT, Progress
from earthpv_qgis.estimation import aggregation
from earthpv_qgis.estimation.planning.effort_allocation import Planner, TaskCost
from earthpv_qgis.estimation.planning.error_budget import compute_margin
from earthpv_qgis.estimation.planning.forecast import Task
from earthpv_qgis.estimation.planning.task_durations import Duration, measure_rating_durations
from earthpv_qgis.estimation.small_area_model import SmallAreaModel
from earthpv_qgis.osm.features import TaggedFeature
from earthpv_qgis.study.frame_memo import release_frame_memo
from earthpv_qgis.study.live_estimate import compute_live_estimate
from earthpv_qgis.study.pipeline import draw_study_review
from earthpv_qgis.study.study import Study
from earthpv_qgis.survey.panel_attribution import measure_traces
from earthpv_qgis.survey.rating import Rating, encode_outlines
from earthpv_qgis.survey.repository import Review
from earthpv_qgis.workflows.study.run import run_study
from tests.helpers import write_vector
from tests.shared_fixtures import build_once
from tests.test_planning import make_forecast, make_ratings

pytestmark = pytest.mark.usefixtures("skip_josm_batches")


def rate_units(study, count, kind="roofs"):
    """Rate the next `count` roofs or blocks, and trace an array at the centre of every third."""
    review = Review.open(study.folder / "review-1")
    units = getattr(review, kind)
    units = units[~units.building_id.isin(review.read_ratings().building_id)][:count]
    ratings = []
    for index, (_, unit) in enumerate(units.iterrows()):
        outlines = np.array([unit.geometry.centroid.buffer(2e-5, cap_style="square")])
        pv_m2 = measure_traces(unit, outlines, review.label)[0]
        traced = {"pv_m2": pv_m2, "panels": encode_outlines(outlines)}
        is_yes = index % 3 == 0 and pv_m2 > 0
        verdict = Verdict.YES if is_yes else Verdict.NO
        ratings.append(Rating(unit.building_id, "one", verdict, **(traced if is_yes else {})))
    review.store_ratings(ratings)


@pytest.fixture
def drawn(village, tmp_path_factory, tmp_path):
    """A study of footprints alone, whose review has no verdicts."""

    def build(directory):
        study = Study.create(directory / "study")
        gpd.read_parquet(village.buildings).to_parquet(study.folder / "buildings.parquet")
        study.link_input("buildings", study.folder / "buildings.parquet")
        draw_study_review(study, Design.CAPACITY, 150, 1, SILENT, block_count=45)
        return study.folder

    source = build_once(tmp_path_factory, "drawn", build)
    return Study.open(shutil.copytree(source, tmp_path / "study"))


def test_the_live_estimate_states_its_scope_and_equals_that_of_a_run(drawn):
    assert compute_live_estimate(drawn, 0.1, SILENT) is None
    rate_units(drawn, 5)
    with pytest.raises(InputError, match="no figure yet"):
        compute_live_estimate(drawn, 0.1, SILENT)
    rate_units(drawn, 100)
    assert not compute_live_estimate(drawn, 0.1, SILENT).summary["complete"]
    rate_units(drawn, 45, "blocks")
    live = compute_live_estimate(drawn, 0.1, SILENT)
    assert not (drawn.folder / "capacity").exists() and live.summary["complete"]
    release_frame_memo()
    summary = run_study(drawn, progress=SILENT)
    for key in ("best_mwp", "pv_area_m2", "total_pv_area_m2", "ground_mwp"):
        assert live.summary[key] == pytest.approx(summary[key], rel=1e-9)
    assert live.summary["basis"] == summary["basis"]
    drawn.update_settings(share_of="a volunteer")
    assert compute_live_estimate(drawn, 0.1, SILENT) is None


def test_the_live_estimate_fits_no_area_effects(drawn, monkeypatch):
    monkeypatch.delattr(SmallAreaModel, "fit")
    rate_units(drawn, 60)
    assert "reviewed" in compute_live_estimate(drawn, 0.1, SILENT).summary


def test_a_memoized_estimate_equals_a_cold_one_after_each_kind_of_change(drawn, monkeypatch):
    rate_units(drawn, 70)
    rate_units(drawn, 35, "blocks")
    path = drawn.folder / "buildings.parquet"
    buildings = gpd.read_parquet(path)
    roofs = buildings.geometry.to_numpy()
    passes = []
    sum_cells = aggregation._sum_cells
    monkeypatch.setattr(aggregation, "_sum_cells", lambda *a: passes.append(1) or sum_cells(*a))

    def add_verdicts():
        rate_units(drawn, 30)
        rate_units(drawn, 10, "blocks")

    def map_panels():
        tags = {"power": "generator", "generator:source": "solar"}
        with drawn.database.open() as transaction:
            transaction.change_labels([TaggedFeature("", roof, tags) for roof in roofs[:900]])

    def link_layer(role, shapes):
        drawn.link_input(role, write_vector(drawn.folder / f"{role}.gpkg", shapes))

    west, south, east, north = buildings.total_bounds
    changes = {
        "verdicts": add_verdicts,
        "map": map_panels,
        "candidates": lambda: link_layer("candidates", roofs[900:980]),
        "footprints": lambda: buildings[:-30].to_parquet(path),
        "area": lambda: link_layer("area", [shapely.box(west, south, east - 0.002, north)]),
    }
    previous = compute_live_estimate(drawn, 0.1, SILENT)
    for name, apply_change in changes.items():
        apply_change()
        passes.clear()
        warm = compute_live_estimate(drawn, 0.1, SILENT)
        assert bool(passes) == (name != "verdicts"), name
        release_frame_memo()
        assert warm == compute_live_estimate(drawn, 0.1, SILENT) != previous, name
        previous = warm


def test_a_memo_tells_contents_apart_bounds_its_values_and_repeats_messages():
    square = shapely.box(0, 0, 1, 1)
    contents = [
        *(None, 1, 1.0, "1", ["a", "b"], ["ab"], [["a"], "b"], np.zeros((2, 1)), np.zeros(2)),
        *(np.array([square]), np.array([shapely.box(0, 0, 1, 1 + 1e-12)]), np.array([None])),
        *(pd.Series([1], [0]), pd.Series([1], [1]), pd.DataFrame({"a": [1]}), Duration(1)),
    ]
    assert len(set(map(hash_content, contents))) == len(contents)
    memo, counter = Memo(), iter(range(9))
    values = [memo.get_value("slot", counter.__next__, key, max_count=2) for key in "abacab"]
    assert values == [0, 1, 0, 2, 0, 3]
    warnings = []
    for text in ("first", "second"):
        memo.get_logged_value("log", lambda p, t=text: p.warn(t), Progress(warn=warnings.append))
    assert warnings == ["first", "first"]


def test_the_ratings_of_a_gallery_page_share_its_duration():
    page_gaps_s = [24, *[0.001] * 11]
    ratings = make_ratings("one", [0, *page_gaps_s * 3, 3600, *[0.001] * 11, 100, *[0.001] * 99])
    duration = measure_rating_durations(ratings)[0]
    assert (duration.seconds, duration.sample_size) == (pytest.approx(2), 36)


def test_the_forecast_hours_buy_the_target_margin():
    costs = {Task.SECOND_LOOKS: TaskCost(0.01, 50), Task.ROOFS: TaskCost(0.02, 10**6)}
    planner = Planner(make_forecast(100, false_positive_m2=30), costs)

    def forecast_margin(hours):
        budget = planner.forecast.apply_workload(planner.optimise_workload(hours, False))
        return compute_margin(budget.compute_area_m2())

    assert planner.forecast_hours(1.01 * forecast_margin(0)) == 0
    for hours in (3, 25):
        assert planner.forecast_hours(forecast_margin(hours)) == pytest.approx(hours, rel=0.08)
    assert planner.forecast_hours(1e-4) is None
