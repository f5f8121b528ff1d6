"""The error sources of the interval, the forecasts, the task durations and the plan."""

from datetime import datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest

from benchmarks.reviewers import rate_review
from earthpv_qgis.core.intervals import Z90, Interval
from earthpv_qgis.estimation.planning.effort_allocation import Planner, TaskCost, summarise_plan
from earthpv_qgis.estimation.planning.error_budget import ErrorBudget, ErrorSource, compute_margin
from earthpv_qgis.estimation.planning.forecast import (
    Forecast,
    PendingWork,
    Pilot,
    QuadratState,
    SampleState,
    Task,
)
from earthpv_qgis.estimation.planning.task_durations import (
    Duration,
    TaskDurations,
    measure_block_duration,
    measure_rating_durations,
)
from earthpv_qgis.estimation.reports import plan_messages
from earthpv_qgis.events.model import Event, EventKind
from earthpv_qgis.survey.greg_estimator import ErrorComponents
from earthpv_qgis.workflows.capacity import capacity
from earthpv_qgis.workflows.reviews.draw import draw_review

pytestmark = pytest.mark.usefixtures("skip_josm_batches")
EXACT = Interval.from_margins(1.0)
ZERO = Interval.from_margins(0)
START = datetime(2026, 3, 1, 9, tzinfo=timezone.utc)


def make_budget(errors=None, by_quadrats=ZERO, power=EXACT, sites=ZERO):
    reviewed_m2 = 1000 if errors else 0
    return ErrorBudget(0, 0, reviewed_m2, errors or ErrorComponents(), by_quadrats, power, sites)


def make_forecast(sd_m2, power=EXACT, **errors):
    """Return a forecast for 1,000 m², from 100 roofs that each have a weight of a million."""
    weights = np.full(100, 1e6)
    pilot = Pilot.from_review(weights, sd_m2**2 / 100 / (weights * (weights - 1)))
    review = SampleState(pilot, 100, 1, traced_count=20)
    current = make_budget(ErrorComponents(sampling_variance=sd_m2**2, **errors), power=power)
    return Forecast(current, review, None, None, PendingWork(second_look_count=50))


def test_independent_errors_contribute_in_proportion_to_their_variance():
    budget = make_budget(
        by_quadrats=Interval.from_margins(600, 30, 30), sites=Interval.from_margins(400, 40, 40)
    )
    assert compute_margin(budget.compute_mwp()) == pytest.approx(0.05)
    assert budget.decompose_margin() == pytest.approx(
        {ErrorSource.GROUND_SITES: 0.64, ErrorSource.QUADRATS: 0.36}
    )
    assert budget.isolate_margin([ErrorSource.QUADRATS]) == pytest.approx(0.03)


def test_linear_allowances_contribute_in_proportion_to_their_length():
    errors = ErrorComponents(
        false_positive_m2=50, false_negative_m2=10, unclear_below_m2=10, unclear_above_m2=10
    )
    assert compute_margin(make_budget(errors).compute_mwp()) == pytest.approx(0.04, rel=1e-4)
    assert make_budget(errors).decompose_margin() == pytest.approx(
        {ErrorSource.SECOND_LOOKS: 0.75, ErrorSource.UNCLEAR: 0.25}, rel=1e-4
    )


def test_a_pilot_of_equal_roofs_gives_the_variance_of_a_simple_random_sample():
    pilot = Pilot.from_review(np.full(50, 20.0), np.full(50, 9.0))
    for roofs in (50, 200, 999):
        assert pilot.predict_variance(roofs) == pytest.approx(
            1000**2 * (1 - roofs / 1000) * 9 / roofs
        )
    assert (
        pilot.predict_variance(1000) == pilot.predict_variance(5000) == pytest.approx(0, abs=1e-6)
    )


@pytest.mark.parametrize("roofs", [40, 400])
def test_a_pilot_gives_the_variance_that_repeated_draws_show(roofs):
    """At 400 of 1,000 roofs the large ones are certain to be drawn."""
    rng = np.random.default_rng(0)
    size = rng.lognormal(0, 1, 1000)
    residual = size * rng.normal(0, 1, 1000)
    priority = rng.random((3000, 1000)) / size
    threshold = np.partition(priority, roofs, axis=1)[:, [roofs]]
    totals = np.where(priority < threshold, residual / np.minimum(size * threshold, 1), 0).sum(
        axis=1
    )
    pilot = Pilot.from_residuals(size, np.ones(1000), residual**2)
    assert pilot.predict_variance(roofs) == pytest.approx(totals.var(), rel=0.08)


def test_four_times_the_roofs_halve_the_margin_and_second_ratings_remove_the_allowance():
    forecast = make_forecast(20, false_positive_m2=80, false_negative_m2=40)
    sampling_margin = Z90 * 20 / 1000
    for workload, expected in [
        ({}, sampling_margin + 0.06),
        ({Task.SECOND_LOOKS: 25}, sampling_margin + 0.03),
        ({Task.SECOND_LOOKS: 50}, sampling_margin),
        ({Task.ROOFS: 300}, sampling_margin / 2 + 0.015),
    ]:
        assert compute_margin(forecast.apply_workload(workload).compute_mwp()) == pytest.approx(
            expected, rel=1e-3
        )


def test_more_quadrats_narrow_as_students_t_over_the_root_of_their_number():
    current = make_budget(by_quadrats=Interval.from_margins(1000, 300, 300))
    after = Forecast(current, None, None, QuadratState(10, 0)).apply_workload({Task.QUADRATS: 16})
    assert compute_margin(after.compute_mwp()) == pytest.approx(
        0.3 * (1.708 / 5) / (1.833 / 3), rel=1e-3
    )
    everywhere = Forecast(current, None, None, QuadratState(10, 0.1)).apply_workload(
        {Task.QUADRATS: 10}
    )
    assert everywhere.compute_mwp().to_dict() == pytest.approx(
        {"estimate": 1e3, "low": 1e3, "high": 1e3}
    )


@pytest.mark.parametrize("allowance_m2", [2, 30, 200])
def test_the_plan_is_as_good_as_any_split_of_its_hours(allowance_m2):
    costs = {Task.SECOND_LOOKS: TaskCost(0.1, 50), Task.ROOFS: TaskCost(0.02, 10**6)}
    planner = Planner(make_forecast(100, false_positive_m2=allowance_m2), costs)
    plan = planner.optimise_workload(10)
    splits = [{Task.SECOND_LOOKS: looks, Task.ROOFS: 500 - 5 * looks} for looks in range(51)]
    assert sum(planner.convert_to_hours(plan).values()) == pytest.approx(10, abs=0.1)
    assert planner.forecast_margin(plan) < 1.01 * min(map(planner.forecast_margin, splits))


@pytest.mark.parametrize(
    ("sd_m2", "power_range", "dominates"), [(30, 0.17, True), (150, 0.17, False), (30, 0.02, False)]
)
def test_the_advice_reports_a_dominant_power_density_error(sd_m2, power_range, dominates):
    power = Interval.from_margins(1, power_range, power_range)
    planner = Planner(make_forecast(sd_m2, power), {Task.ROOFS: TaskCost(0.02, 10**6)})
    steps = summarise_plan(planner, TaskDurations(), is_complete=True)
    assert steps["power_dominates"] is dominates
    assert steps["floor"] == pytest.approx(power_range)
    assert ("next to nothing" in plan_messages.format_advice(steps)) is dominates
    assert ("Review 500 more roofs" in plan_messages.format_advice(steps)) is not dominates


def test_the_plan_reports_diminishing_returns():
    costs = {Task.SECOND_LOOKS: TaskCost(0.1, 50), Task.ROOFS: TaskCost(0.02, 10**6)}
    forecast = make_forecast(30, Interval.from_margins(1, 0.17, 0.17), false_positive_m2=300)
    steps = summarise_plan(Planner(forecast, costs), TaskDurations(), is_complete=True)
    assert plan_messages.format_advice(steps).startswith(
        "Give 50 second looks, then review 250 more roofs."
    )
    assert plan_messages.format_plan(steps).endswith("since the power per m² alone leaves ±17%.")


def make_ratings(reviewer, seconds, traced=False, source="", start_s=0):
    times = [
        (START + timedelta(seconds=start_s + s)).isoformat() for s in np.cumsum(seconds, 0, float)
    ]
    return pd.DataFrame(
        {"reviewer": reviewer, "at": times, "pv_m2": 30 if traced else np.nan, "source": source}
    )


def test_rating_durations_ignore_breaks_imports_and_other_reviewers():
    ratings = pd.concat(
        [
            make_ratings("one", [0, *[4] * 10, 3600, *[4] * 10]),
            make_ratings("two", [1, *[7] * 10]),
            make_ratings("One", [0, *[30, 60] * 6], traced=True, start_s=86_400),
            make_ratings("by file", [2] * 200, source="fingerprint"),
            make_ratings("pasted", [0.001] * 200),
            make_ratings("undated", [1] * 20).assign(at=""),
        ]
    ).sample(frac=1, random_state=0)
    assert measure_rating_durations(ratings) == (Duration(5, 30), Duration(45, 12))
    assert measure_rating_durations(make_ratings("one", [4] * 5)) == (
        Duration(10, 0),
        Duration(60, 0),
    )
    assert measure_rating_durations(make_ratings("nobody", [])) == (
        Duration(10, 0),
        Duration(60, 0),
    )


def make_block_events(author, quadrat, steps):
    """Make an event for each of `steps`: (minutes since the last, whether it completes a block)."""
    minutes = np.cumsum([gap for gap, _ in steps], dtype=float)
    return [
        Event(
            *("", "", author, (START + timedelta(minutes=at)).isoformat(), ""),
            *(
                EventKind.SWEPT if ticks else EventKind.LABELS,
                f"{quadrat}/{number}",
                "{}",
                None,
                "",
            ),
        )
        for number, (at, (_, ticks)) in enumerate(zip(minutes, steps, strict=True))
    ]


def test_block_durations_ignore_breaks_and_blocks_marked_afterwards():
    busy_block = [(20, False), (20, False), (5, True)]
    live = make_block_events("one", "a", [(0, True), *[(3, True)] * 13, (90, True), *busy_block])
    afterwards = make_block_events("two", "b", [(0, False), (10, True), *[(0.02, True)] * 24])
    assert measure_block_duration(live + afterwards) == Duration(60 * (13 * 3 + 45) / 14, 14)
    assert measure_block_duration(afterwards) == measure_block_duration([]) == Duration(600, 0)


def test_a_default_duration_is_labelled_as_a_default():
    planner = Planner(make_forecast(100), {Task.ROOFS: TaskCost(0.02, 10**6)})
    text = plan_messages.format_durations(
        summarise_plan(planner, TaskDurations(no=Duration(4, 1200)), is_complete=True)
    )
    assert "4 s for a roof without panels (your team's, timed 1,200 times)" in text
    assert "60 s for one with panels to trace (a default)" in text


def compute_half_width(quantity):
    return (quantity["high"] - quantity["low"]) / 2 / quantity["estimate"]


@pytest.mark.parametrize("basis", ["quadrats", "footprints", "both"])
def test_the_error_sources_reproduce_the_interval_of_the_total(town, tmp_path, basis):
    arguments = {"scores": town.scores, "training": town.training}
    if basis == "footprints":
        arguments = {"buildings": town.buildings}
    if basis != "quadrats":
        draw_review(**arguments, output=tmp_path / "review", roofs=300, seed=1, block_count=0)
        arguments["review"] = tmp_path / "review"
        rate_review(arguments["review"], town.truth, np.random.default_rng(0), second_ratings=False)
    summary = capacity(**arguments, pv=town.pv, output=tmp_path / "out")
    steps = summary["next_steps"]
    assert steps["margin"] == pytest.approx(compute_half_width(summary["best_mwp"]))
    assert steps["area_margin"] == pytest.approx(
        compute_half_width(summary["pv_area_m2"]), rel=0.02
    )
    shares = {row["source"]: row["share"] for row in steps["sources"]}
    assert sum(shares.values()) == pytest.approx(1)
    expected = {"quadrats"} if basis == "quadrats" else {"roofs", "second_looks", "tracing"}
    assert set(shares) == {"power", *expected}
    tasks = {option["steps"][0]["task"] for option in steps["options"]}
    assert ("quadrats" in tasks) is (basis != "footprints")
    assert steps["floor"] < steps["plan"]["margin"] < steps["first_hours"]["margin"]
    assert steps["first_hours"]["margin"] < steps["margin"]
    assert steps["plan"]["hours"] == pytest.approx(40, abs=0.1)
    assert plan_messages.format_plan(steps) in (tmp_path / "out" / "report.html").read_text("utf-8")
