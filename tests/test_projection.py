"""Capture dates: one date for each unit, the effective date, and projection to a target date."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from earthpv_qgis.core.errors import InputError
from earthpv_qgis.core.intervals import Interval
from earthpv_qgis.estimation.projection import DatedAreas, ProjectionRequest
from earthpv_qgis.survey.unit_dates import format_day_number, reconcile_dates, to_day_numbers

OLD, NEW, TARGET = "2018-01-01", "2022-01-01", "2026-01-01"
"""Four years are 1,461 days, so these periods are whole numbers of years."""


def make_areas(weight, pv_m2, dates):
    weight = np.array(weight, float)
    return DatedAreas(weight, weight * pv_m2, to_day_numbers(pd.Series(dates)))


def project_total(areas, growth_range, seen=None, constant=0):
    request = ProjectionRequest.parse(TARGET, growth_range)
    areas.require_horizon(TARGET)
    membership = sparse.csr_array(np.ones((1, len(areas.day))))
    factors = areas.compute_growth_factors(membership, TARGET, request.annual_growth)
    seen = seen or Interval.from_margins([areas.weighted_m2.sum() + constant])
    return factors.project(seen, constant)[0].to_dict()


@pytest.mark.parametrize(
    ("first", "second", "is_growth"),
    [
        (("no", OLD), ("yes", NEW), True),
        (("yes", NEW), ("no", OLD), True),
        (("yes", OLD), ("no", NEW), False),
        (("no", NEW), ("yes", OLD), False),
        (("no", NEW), ("yes", "2022-01-20"), False),
        (("no", OLD), ("yes", ""), False),
        (("yes", NEW), ("unclear", OLD), False),
    ],
)
def test_only_a_yes_on_the_newer_imagery_is_growth(first, second, is_growth):
    ratings = pd.DataFrame([first, second], columns=["verdict", "imagery_date"])
    result = reconcile_dates(ratings.assign(building_id="b1", look=[1, 2], pv_m2=np.nan))
    assert result.is_growth.tolist() == [False, is_growth]
    assert set(result.unit_date) == {first[1]}


def test_a_trace_of_another_date_counts_only_where_it_is_the_only_one():
    ratings = pd.DataFrame(
        {
            "building_id": ["b1", "b2", "b1", "b2"],
            "imagery_date": [OLD, OLD, NEW, NEW],
            "look": [1, 1, 2, 2],
            "pv_m2": [20, np.nan, 60, 60],
        }
    )
    result = reconcile_dates(ratings.assign(verdict="yes"))
    assert result.pv_m2.tolist() == pytest.approx([20, np.nan, np.nan, 60], nan_ok=True)


def test_the_effective_date_is_weighted_by_panel_area():
    """300 m² of OLD and 100 m² of NEW give a quarter of the 1,461 days."""
    areas = make_areas([10, 2, 5, 5], [30, 50, 0, 80], [OLD, NEW, TARGET, ""])
    rows = [[1, 1, 1, 1], [0, 1, 1, 0], [0, 0, 1, 0], [0, 0, 0, 0]]
    days = areas.compute_effective_days(sparse.csr_array(np.array(rows, float)))
    assert list(map(format_day_number, days)) == ["2019-01-01", NEW, TARGET, "2019-01-01"]


def test_each_unit_grows_from_its_own_date():
    areas = make_areas([10, 2], [30, 50], [OLD, NEW])
    result = project_total(areas, (0.1, 0.3), constant=1000)
    assert result["estimate"] == pytest.approx(300 * 1.2**8 + 100 * 1.2**4 + 1000)
    assert result["low"] < 300 * 1.1**8 + 100 * 1.1**4 + 1000
    assert result["high"] > 300 * 1.3**8 + 100 * 1.3**4 + 1000


def test_no_growth_leaves_the_interval_as_it_is():
    seen = Interval.from_margins([400.0], 50, 70)
    result = project_total(make_areas([10, 2], [30, 50], [OLD, NEW]), (0, 0), seen)
    assert result == pytest.approx({"estimate": 400, "low": 350, "high": 470})


def test_undated_panels_may_have_any_date_of_the_sample():
    areas = make_areas([1] * 3000, 1, [OLD, NEW, ""] * 1000)
    result = project_total(areas, (0.2, 0.2))
    dated_m2 = 1000 * (1.2**8 + 1.2**4)
    assert result["estimate"] == pytest.approx(1.5 * dated_m2)
    assert result["low"] < dated_m2 + 1000 * 1.2**4 < dated_m2 + 1000 * 1.2**8 < result["high"]


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        (["", "", NEW], "67% of the panel area has none"),
        (["2012-01-01"] * 3, "more than 10 years from the imagery"),
        ([TARGET, TARGET, "2002-01-01"], "such as 2002-01-01"),
    ],
)
def test_dates_that_allow_no_projection_are_named(dates, message):
    with pytest.raises(InputError, match=message):
        project_total(make_areas([5] * 3, 10, dates), (0.3, 0.5))


@pytest.mark.parametrize(
    ("target_date", "growth_range", "message"),
    [
        (TARGET, (30, 50), "0.3,0.5 for 30 to 50%"),
        (TARGET, (0.5, 0.3), "the lower first"),
        (TARGET, (0.3, np.nan), "two fractions"),
        (TARGET, (0.3,), "two numbers"),
        (TARGET, "12", "two numbers"),
        (TARGET, 0.3, "two numbers"),
        ("soon", (0.3, 0.5), "TARGET_DATE: 'soon' is not a date"),
        (None, (0.3, 0.5), "without TARGET_DATE"),
    ],
)
def test_invalid_options_name_their_remedy(target_date, growth_range, message):
    with pytest.raises(InputError, match=message):
        ProjectionRequest.parse(target_date, growth_range)


@pytest.mark.parametrize("growth_range", [(0.6, 0.6), (0.5, 0.7)])
def test_the_projection_covers_the_truth_on_imagery_of_five_years(growth_range):
    """PV grows by 60% a year, and each roof's imagery is 0 to 4 years old."""
    rng = np.random.default_rng(3)
    roof_m2 = rng.lognormal(4.7, 0.8, 20_000)
    pv_m2 = roof_m2 * rng.uniform(0.1, 0.6, 20_000) * (rng.random(20_000) < 0.25)
    probability = np.minimum(1500 * roof_m2 / roof_m2.sum(), 1)
    target_day = to_day_numbers(pd.Series([TARGET]))
    results = []
    for _ in range(150):
        rows = np.flatnonzero(rng.random(20_000) < probability)
        age_years = rng.integers(0, 5, len(rows))
        seen_m2 = pv_m2[rows] * (rng.random(len(rows)) < 1.6**-age_years)
        weight = 1 / probability[rows]
        areas = DatedAreas(weight, weight * seen_m2, target_day - 365.25 * age_years)
        seen = Interval.from_gamma([weight @ seen_m2], (weight * (weight - 1)) @ seen_m2**2)
        results.append(project_total(areas, growth_range, seen))
    ratios = pd.DataFrame(results) / pv_m2.sum()
    assert ratios.estimate.median() == pytest.approx(1, abs=0.04)
    assert ((ratios.low <= 1) & (ratios.high >= 1)).mean() >= 0.87
