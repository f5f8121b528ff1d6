"""Points and covers: their areas and errors, from one outline to the total's interval."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import shapely
from scipy import sparse

from earthpv_qgis.core.enums import Verdict
from earthpv_qgis.core.intervals import Z90
from earthpv_qgis.geometry.geodesy import compute_area_m2
from earthpv_qgis.survey.area_estimates import SHARED_COVER_SD, Cover, PointGrid
from earthpv_qgis.survey.audit import SHARED_TRACING_SD, AuditFactor, select_due_units
from earthpv_qgis.survey.clients.base import RatingContext
from earthpv_qgis.survey.clients.dock import DockClient
from earthpv_qgis.survey.combined_sample import CombinedSample
from earthpv_qgis.survey.estimated_arrays import EstimatedArrays
from earthpv_qgis.survey.greg_estimator import compute_measurement_errors
from earthpv_qgis.survey.growth_estimator import PairedSample
from earthpv_qgis.survey.imagery_dates import RatingImagery
from earthpv_qgis.survey.rating import AUDIT_INDEX, Rating
from earthpv_qgis.survey.repository import Review
from earthpv_qgis.survey.traces import Presence, Trace, read_traces
from earthpv_qgis.survey.training_labels import select_mapped_blocks
from tests import test_rating_areas
from tests.test_annotation_state import BASELINE_DATE, read_records, start_session
from tests.test_trace_allocation import (
    PROJECTION,
    allocate_traces,
    draw_census,
    estimate,
    make_layer,
)

review = test_rating_areas.review
ROOFS = [shapely.box(x, 0, x + 40, 40) for x in (100, 140, 300, 400)]
"""The first two share a wall."""


def make_box(*bounds):
    return PROJECTION.to_lonlat(shapely.box(*bounds))


def make_grid(x, y, *hits):
    """Return a grid of 10 m along the axes, with its node (0, 0) at `x`, `y`."""
    return PointGrid(*PROJECTION.inverse(x, y), 10, 0, hits)


def store_traces(directory, traces_by_point, reviewer="one", rating_index=1):
    """Store a yes for the unit at each point of `traces_by_point`; on a first rating, else a no."""
    review = Review.open(directory)
    units = review.units.set_index("building_id")
    context = RatingContext(units, review.label, reviewer, RatingImagery("", "", ""))
    ratings = {
        name: Rating(name, reviewer, Verdict.NO) for name in units.index if rating_index == 1
    }
    for point, traces in traces_by_point.items():
        is_hit = shapely.contains_xy(units.geometry.to_numpy(), *PROJECTION.inverse(*point))
        key = units.index[is_hit][0], rating_index
        client = DockClient(key, Verdict.YES, {}, tuple(traces), None, False)
        (ratings[key[0]],) = client.collect_ratings(context)
    review.store_ratings(list(ratings.values()))


@pytest.mark.parametrize(
    "hits, variance_cells",
    [((), 1), (((1, 1),), 1), (((0, 0), (1, 1)), 2.5), (((0, 0), (0, 1), (1, 0), (1, 1)), 1)],
)
def test_each_hit_counts_one_cell(hits, variance_cells):
    area = make_grid(5, 5, *hits, (9, 9)).estimate_area(make_box(0, 0, 40, 40))
    assert (area.area_m2, area.sd_m2) == pytest.approx((100 * len(hits), 100 * variance_cells**0.5))


@pytest.mark.parametrize(
    "boxes",
    [[(2, y, 58, y + 1.5) for y in range(1, 38, 4)], [(10, 10, 16, 15)]],
    ids=["rows", "an array that half of the grids miss"],
)
def test_points_are_unbiased_and_state_their_error(boxes):
    roof, panels = make_box(0, 0, 60, 40), shapely.union_all([make_box(*box) for box in boxes])
    rng = np.random.default_rng(0)
    grids = [PointGrid.draw(roof, rng).toggle_points(roof, panels) for _ in range(400)]
    areas = pd.DataFrame([vars(grid.estimate_area(roof)) for grid in grids])
    errors = areas.area_m2 - compute_area_m2(panels)
    assert abs(errors.mean()) < 3 * errors.sem()
    assert 0.85 < np.sqrt((areas.sd_m2**2).mean()) / errors.std() < 2.1
    assert (errors.abs() <= Z90 * areas.sd_m2).mean() >= 0.86


def test_overlapping_outlines_count_once():
    traces = (
        Trace(make_box(0, 0, 20, 10)),
        Trace(make_box(10, 0, 30, 10), estimate=Cover(0.5)),
        Trace(make_box(20, 0, 50, 10), estimate=make_grid(25, 5, (0, 0), (1, 0))),
    )
    assert EstimatedArrays.from_traces(traces).area_m2 == pytest.approx([100] * 3, rel=1e-3)


def test_a_census_has_the_errors_of_its_points_and_covers_until_the_audit(tmp_path):
    buildings = make_layer(ROOFS)
    review = draw_census(tmp_path, buildings)
    shared = Trace(make_box(100, 0, 180, 40), estimate=make_grid(105, 5, (0, 0), (2, 2), (6, 0)))
    traces = {
        (110, 5): [shared],
        (150, 5): [shared],
        (310, 5): [Trace(make_box(300, 0, 340, 40), estimate=Cover(0.5))],
        (410, 5): [Trace(make_box(400, 0, 440, 40), estimate=make_grid(405, 5))],
    }
    store_traces(review, traces)
    store_traces(review, dict.fromkeys(traces, ()), "two", 2)
    sample = CombinedSample.open(review)
    roofs = sample.roofs.iloc[np.argsort(shapely.bounds(sample.roofs.geometry)[:, 0])]
    assert roofs.pv_m2.tolist() == pytest.approx([200, 100, 800, 0], rel=1e-3)
    assert (roofs.pv_sd_m2**2).tolist() == pytest.approx([2e4, 1e4, 200**2, 1e4], rel=1e-3)
    assert (sample.ratings.panels == "").all() and len(select_due_units(roofs)) == 4

    area = estimate(review, buildings)["pv_area_m2"]
    sd_m2 = np.sqrt(8e4 + (SHARED_COVER_SD * 800) ** 2 + (SHARED_TRACING_SD * 1100) ** 2)
    assert area["estimate"] == pytest.approx(1100, rel=0.01)
    assert (area["high"] - area["low"]) / 2 == pytest.approx(Z90 * sd_m2, rel=0.05)

    audits = {point: [Trace(make_box(*point, point[0] + 10, 25))] for point in traces}
    store_traces(review, audits, "auditor", AUDIT_INDEX)
    # Four audits apply 40% of their ratio, which includes the roof without a hit.
    audited = estimate(review, buildings)["pv_area_m2"]
    assert audited["estimate"] == pytest.approx(0.6 * 1100 + 0.4 * 800, rel=0.01)


def test_a_cover_is_shared_again_and_never_becomes_mapped_pv(tmp_path):
    review = draw_census(tmp_path, make_layer(ROOFS))
    overhang = Trace(make_box(300, 0, 350, 40), estimate=Cover(0.5))
    field = Trace(make_box(250, 0, 295, 40), estimate=Cover(0.5))
    store_traces(review, {(310, 5): [overhang, field]})
    allocation = allocate_traces(review, make_layer([*ROOFS, shapely.box(340, 0, 350, 40)]))
    (roof,) = allocation.sample.roofs.query("verdict == 'yes'").itertuples()
    expected_m2 = [800, 800, 250 * 0.8**0.5]
    assert [roof.pv_m2, roof.judged_m2, roof.pv_sd_m2] == pytest.approx(expected_m2, rel=1e-3)
    assert not len(allocation.frame.mapped.installations)


def test_a_trace_replaces_the_estimates_of_its_roof(tmp_path):
    review = draw_census(tmp_path, make_layer(ROOFS))
    rough = Trace(make_box(300, 0, 340, 40), estimate=Cover(0.5))
    expected = [(800, 200, 800), (800, 200 / 2**0.5, 800), (400, 0, 0)]
    for index, trace in enumerate([rough, rough, Trace(make_box(300, 0, 320, 20))]):
        store_traces(review, {(310, 5): [trace]}, f"reviewer {index}", index + 1)
        (roof,) = CombinedSample.open(review).roofs.query("verdict == 'yes'").itertuples()
        assert (roof.pv_m2, roof.pv_sd_m2, roof.judged_m2) == pytest.approx(expected[index], 1e-3)


def test_a_block_splits_its_estimates_and_gives_no_training_labels(tmp_path):
    buildings = make_layer(ROOFS)
    area = make_layer([shapely.box(50, -100, 500, 100)])
    review = draw_census(tmp_path, buildings, 900, design="blocks", area=area)
    traces = [
        Trace(make_box(300, 0, 340, 40), estimate=Cover(0.5)),
        Trace(make_box(300, -60, 340, -30), estimate=Cover(0.4)),
        Trace(make_box(100, 0, 110, 10)),
    ]
    blocks = Review.open(review).blocks.geometry.to_numpy()
    outlines = shapely.union_all([trace.outline for trace in traces])
    blocks = blocks[compute_area_m2(shapely.intersection(blocks, outlines)) > 1]
    centres = shapely.get_coordinates(PROJECTION.to_metres(shapely.point_on_surface(blocks)))
    store_traces(review, {tuple(centre): traces for centre in centres})
    summary = estimate(review, buildings)
    assert summary["pv_area_m2"]["estimate"] == pytest.approx(900, rel=0.01)
    assert summary["off_footprint_m2"]["estimate"] == pytest.approx(480, rel=0.01)
    assert summary["off_footprint_m2"]["low"] < 480 - Z90 * 100
    assert not (select_mapped_blocks(CombinedSample.open(review)).panels != "").any()


def test_estimates_are_marked_as_new_stored_and_reopened(review):
    state, _ = start_session(review, BASELINE_DATE)
    old, new = (test_rating_areas.make_box_on_roof(review, 0, 5, y, 20, 10) for y in (5, 20))
    state.add_outline(old)
    state.add_outline(new)
    state.set_cover(0.4)
    state.confirm_yes()
    state.pick_outline(new.centroid)
    state.confirm_yes()
    (rating,) = read_records(review)
    assert [rating.pv_m2, rating.pv_m2_before] == pytest.approx([280, 200], rel=0.01)
    assert not rating.panels and rating.panels_before
    assert read_traces(rating) == (Trace(old), Trace(new, None, Cover(0.4), Presence.NEW))


def test_a_revisit_of_a_census_has_the_errors_of_both_visits():
    columns = {"weight": 1.0, "response_weight": 1.0, "subsample_weight": 1.0, "current_m2": 100.0}
    columns |= {"added_m2": 50.0, "last_pv_m2": 50.0, "is_measured": True, "is_ignorable": False}
    roofs = pd.DataFrame(columns, range(25)).assign(pv_sd_m2=20.0, last_pv_sd_m2=10.0)
    fraction = PairedSample(roofs, True).estimate_new_fraction(sparse.csr_array(np.ones((1, 25))))
    sd = np.sqrt(25 * (0.5**2 * 20**2 + 10**2) * 25 / 24) / 2500
    assert fraction.high - fraction.estimate == pytest.approx([Z90 * sd])


@pytest.mark.parametrize("weight, audit_count", [(1, 0), (1, 30), (5, 30)])
def test_the_interval_covers_a_total_from_traces_points_and_covers(weight, audit_count):
    """A third of the roofs get each method. Small arrays often have no hit among their points."""
    rng = np.random.default_rng(0)
    true_m2 = rng.gamma(2, 150, 90 * weight)
    columns = {"verdict": "yes", "weight": float(weight), "is_auditable": True}
    columns |= dict.fromkeys(("subsample_weight", "pv_probability", "audit_response"), 1.0)
    columns |= dict.fromkeys(("probability_sd", "imputation_sd", "array_m2", "prior_m2"), 0.0)
    columns |= dict.fromkeys(("is_unconfirmed", "is_audited_on_map"), False)
    results = []
    for _ in range(150):
        area_m2 = true_m2[rng.random(len(true_m2)) < 1 / weight]
        count, method = len(area_m2), rng.integers(3, size=len(area_m2))
        points_m2 = 100.0 * rng.poisson(area_m2 / 100)
        cover_m2 = area_m2 * rng.normal(rng.normal(1, SHARED_COVER_SD), 0.25, count)
        pv_m2 = np.choose(method, [area_m2, points_m2, cover_m2]) * rng.normal(1, SHARED_TRACING_SD)
        sd_m2 = np.choose(method, [0, 10 * np.sqrt(points_m2.clip(100)), 0.25 * area_m2])
        size = weight * (pv_m2 + sd_m2)
        priority = rng.random(count) / size
        is_audited = priority.argsort().argsort() < audit_count
        units = pd.DataFrame(
            columns
            | {"building_id": range(count), "pv_m2": pv_m2, "observed_m2": pv_m2}
            | {"pv_sd_m2": sd_m2, "judged_m2": pv_m2 * (method == 2)}
            | {"audit_size": size, "audit_priority": priority}
            | {"audit_m2": np.where(is_audited, area_m2, np.nan)}
            | {"audit_response": np.where(is_audited, 1, np.nan)}
        )
        units = AuditFactor.from_units(units).apply(units)
        sampling_variance = weight * (weight - 1) * (units.pv_m2**2).sum()
        errors = replace(compute_measurement_errors(units), sampling_variance=sampling_variance)
        interval = errors.build_interval(weight * units.pv_m2.sum())
        results.append((interval.estimate, interval.low <= true_m2.sum() <= interval.high))
    totals_m2, is_covered = np.transpose(results)
    assert totals_m2.mean() == pytest.approx(true_m2.sum(), rel=0.02)
    assert 0.85 <= is_covered.mean() <= 0.96
