"""The plan of further work for blocks, the audit and a census."""

from dataclasses import replace

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

from earthpv_qgis import capacity, draw_review
from earthpv_qgis.core.enums import Verdict
from earthpv_qgis.core.intervals import Z90
from earthpv_qgis.core.progress import SILENT
from earthpv_qgis.estimation.planning.effort_allocation import Planner, TaskCost, summarise_plan
from earthpv_qgis.estimation.planning.error_budget import BlockTerm, ErrorSource, compute_margin
from earthpv_qgis.estimation.planning.forecast import (
    Forecast,
    PendingWork,
    Pilot,
    SampleState,
    Task,
    UnreviewedDomain,
)
from earthpv_qgis.estimation.planning.task_durations import (
    Duration,
    TaskDurations,
    measure_rating_durations,
    measure_sample_block_durations,
)
from earthpv_qgis.estimation.reports.plan_messages import format_advice
from earthpv_qgis.survey.audit import predict_relative_variance
from earthpv_qgis.survey.greg_estimator import ErrorComponents
from earthpv_qgis.survey.rating import Rating
from earthpv_qgis.survey.repository import Review
from tests.test_planning import compute_half_width, make_budget, make_forecast, make_ratings

pytestmark = pytest.mark.usefixtures("skip_josm_batches")
AREA = gpd.GeoDataFrame(geometry=[shapely.box(73.08, 30.52, 73.1, 30.54)], crs=4326)


def forecast_margin(forecast, workload):
    return compute_margin(forecast.apply_workload(workload).compute_mwp())


def test_more_blocks_narrow_the_margin_as_in_a_simple_random_sample():
    term = BlockTerm(ErrorSource.BLOCKS, 1000, ErrorComponents(sampling_variance=20**2))
    state = SampleState(Pilot.from_blocks(np.full(100, 9.0), 1000), 100, 1, task=Task.BLOCKS)
    forecast = Forecast(replace(make_budget(), blocks=(term,)), None, None, None, blocks=(state,))
    for added in (0, 300, 900):
        variance_ratio = (1 / (100 + added) - 1 / 1000) / (1 / 100 - 1 / 1000)
        assert forecast_margin(forecast, {Task.BLOCKS: added}) == pytest.approx(
            Z90 * 0.02 * np.sqrt(variance_ratio), rel=1e-3, abs=1e-6
        )
    assert forecast_margin(forecast, {Task.ROOFS: 500}) == forecast_margin(forecast, {})


def test_the_audit_replaces_the_tracing_allowance_and_is_always_advised():
    forecast = make_forecast(100, tracing_variance=1000**2 * predict_relative_variance(0))
    forecast = replace(forecast, pending=PendingWork(audit_count=30))
    audited = forecast.apply_workload({Task.AUDIT: 30})
    assert audited.isolate_margin([ErrorSource.TRACING]) == pytest.approx(
        Z90 * np.sqrt(predict_relative_variance(30)), rel=1e-3
    )
    costs = {Task.AUDIT: TaskCost(1, 30), Task.ROOFS: TaskCost(0.02, 10**6)}
    steps = summarise_plan(Planner(forecast, costs), TaskDurations(), is_complete=True)
    assert [step["task"] for step in steps["first_hours"]["steps"]] == ["roofs"]
    assert "Have the audit done" in format_advice(steps)


def test_block_durations_are_timed_apart_from_those_of_roofs():
    ratings = make_ratings("one", [0, *[4, 200] * 12]).assign(look=1)
    ratings["building_id"] = [f"{'bk'[n % 2 == 0]}{n}" for n in range(len(ratings))]
    blocks = pd.DataFrame({"building_id": ratings.building_id[::2], "roof_area_m2": 100.0**2})
    assert measure_rating_durations(ratings, blocks.building_id)[0] == Duration(4, 12)
    mapped, check = measure_sample_block_durations(ratings, blocks.assign(unit_type="block"))
    assert (mapped, check) == (Duration(200, 12), Duration(45, 0))
    untimed = measure_sample_block_durations(ratings[:0], blocks.assign(unit_type="block"))
    assert untimed[0] == Duration(150, 0)


def rate_twice(review, units):
    """Have two people find 20 m² on every fifth of `units`."""
    review.store_ratings(
        [
            Rating(name, reviewer, Verdict.NO, look=index)
            if row % 5
            else Rating(name, reviewer, Verdict.YES, look=index, pv_m2=20.0)
            for index, reviewer in enumerate(("Ana", "Bo"), 1)
            for row, name in enumerate(units.building_id)
        ]
    )


def plan(directory, **sources):
    output = directory / "capacity"
    summary = capacity(review=directory, output=output, area=AREA, progress=SILENT, **sources)
    steps = summary["next_steps"]
    assert steps["margin"] == pytest.approx(compute_half_width(summary["best_mwp"]), rel=0.01)
    return steps, {option["steps"][0]["task"] for option in steps["options"]}


def test_unfinished_off_footprint_blocks_come_first(village, tmp_path):
    sources = {"buildings": village.buildings}
    draw_review(output=tmp_path, area=AREA, roofs=40, block_count=40, progress=SILENT, **sources)
    review = Review.open(tmp_path)
    rate_twice(review, review.roofs)
    for rated_count in (0, 35):
        rate_twice(review, review.blocks[:rated_count])
        steps, _ = plan(tmp_path, **sources)
        first = steps["first_hours"]["steps"][0]
        assert first["task"] == "check_blocks"
        assert first["count"] >= steps["pending_blocks"] == 40 - rated_count
        assert format_advice(steps).startswith(f"{40 - rated_count} blocks for PV off the")
    rate_twice(review, review.blocks)
    steps, tasks = plan(tmp_path, **sources)
    assert not steps["pending_blocks"] and tasks == {"check_blocks", "roofs", "audit"}
    assert "off_footprint" in {row["source"] for row in steps["sources"]}


def test_a_block_sample_asks_for_blocks_until_it_is_a_census(tmp_path):
    options = {"output": tmp_path, "area": AREA, "design": "blocks", "progress": SILENT}
    draw_review(block_count=40, **options)
    rate_twice(review := Review.open(tmp_path), review.blocks)
    steps, tasks = plan(tmp_path)
    assert tasks == {"blocks", "audit"} and not steps["census"]
    assert steps["plan"]["area_margin"] < steps["area_margin"] / 2

    draw_review(block_count=1000, extend=tmp_path, **options)
    rate_twice(review := Review.open(tmp_path), review.blocks)
    steps, tasks = plan(tmp_path)
    assert steps["census"] and tasks == {"audit"}
    assert format_advice(steps).startswith("The whole area is measured")


def test_a_fully_declared_area_asks_for_nothing(village, tmp_path):
    area = gpd.GeoDataFrame(geometry=village.boundaries[:1], crs=4326)
    steps = capacity(
        buildings=village.buildings,
        area=area,
        quadrats=area.assign(name="all", rule1_complete=True),
        pv=village.pv,
        output=tmp_path,
        progress=SILENT,
    )["next_steps"]
    assert steps["census"] and not (steps["options"] or steps["plan"]["steps"])
    assert "nothing more to draw" in format_advice(steps)


def test_a_first_review_is_averaged_with_random_quadrats():
    term = BlockTerm(ErrorSource.BLOCKS, 1000, ErrorComponents(sampling_variance=20**2))
    pilot = Pilot.from_review(np.full(100, 2.0), np.full(100, 20**2 / 200))
    state = SampleState(Pilot.from_blocks(np.full(20, 9.0), 180), 20, 1, task=Task.QUADRATS)
    domain = UnreviewedDomain(pilot, 1, 1000, 1, is_averaged=True)
    forecast = Forecast(replace(make_budget(), blocks=(term,)), None, domain, None, blocks=(state,))
    # Two independent estimates with a standard deviation of 20 m² each.
    assert forecast_margin(forecast, {Task.ROOFS: 100}) == pytest.approx(
        Z90 * 0.02 / np.sqrt(2), rel=1e-3
    )
