"""The consensus over roofs and blocks, the correction for wrong verdicts, and the blind audit."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks.field import audit_by_outlines
from benchmarks.reviewers import rate_by_outlines
from earthpv_qgis import capacity, draw_review
from earthpv_qgis.core.intervals import Z90, Interval
from earthpv_qgis.survey.audit import SHARED_TRACING_SD, AuditFactor, select_due_units
from earthpv_qgis.survey.consensus import add_screened_consensus
from earthpv_qgis.survey.greg_estimator import ErrorComponents, compute_measurement_errors
from earthpv_qgis.survey.rating import AUDIT_INDEX
from earthpv_qgis.survey.reviewer_quality import estimate_tracing_biases
from earthpv_qgis.survey.verdict_errors import correct_verdict_errors

VERDICTS = {"y": "yes", "n": "no", "u": "unclear", "i": "no_imagery", "w": "wrong_footprint"}


def make_units(count, **columns):
    defaults = dict(
        building_id=[f"b{index:016x}" for index in range(count)], unit_type="roof", wave=0,
        tile="a", p_roofclf=np.nan, roof_area_m2=100.0, known_pv_m2=np.nan, size=1.0,
        inclusion_probability=0.1,
    )  # fmt: skip
    return pd.DataFrame(defaults | columns)


def make_ratings(letters, reviewer="one", look=1, pv_m2=np.nan):
    """Return a rating for each of `letters`, which is a key of VERDICTS or a space for none."""
    ratings = make_units(len(letters))[["building_id"]].assign(
        reviewer=reviewer, look=look, verdict=[VERDICTS.get(letter) for letter in letters],
        pv_m2=pv_m2, imagery_date="", measured_from="",
    )  # fmt: skip
    return ratings[ratings.verdict.notna()]


def make_audit(units, selected, pv_m2, reviewer="auditor"):
    """Return the audit of the `selected` rows of `units`, whose true areas are `pv_m2`."""
    pv_m2 = np.broadcast_to(pv_m2, len(units))
    letters = np.where(units.index.isin(selected.index), np.where(pv_m2 == 0, "n", "y"), " ")
    return make_ratings(letters, reviewer, AUDIT_INDEX, pv_m2)


def rate_units(units, *ratings):
    rated = add_screened_consensus(units, pd.concat(ratings, ignore_index=True))
    return rated.assign(weight=1 / rated.inclusion_probability)


def correct_sample(units):
    observed_m2 = units.pv_m2.fillna(30).where(units.verdict == "yes", 0)
    areas = dict(observed_m2=observed_m2, array_m2=30.0, prior_m2=30.0, imputation_sd=0.0)
    return correct_verdict_errors(AuditFactor.from_units(units).apply(units.assign(**areas)))


def test_no_imagery_is_nonresponse_and_a_wrong_footprint_counts_by_its_traces():
    first = make_ratings("iwww", pv_m2=[np.nan, np.nan, 20, 20])
    units = rate_units(make_units(4), first, make_ratings("   w", "two", 2))
    assert units.verdict.tolist() == ["unclear", "no", "yes", "yes"]
    assert units.pv_m2[2:].tolist() == [20, 20] and units.clear_count.tolist() == [0, 1, 1, 2]


def test_a_rerating_traces_only_if_its_yes_would_decide_an_unmeasured_unit():
    units = make_units(4)
    first = make_ratings("yyny", pv_m2=[30, np.nan, np.nan, 30])
    second = make_ratings("  yn", "two", 2)
    rated = rate_units(units, first, second)
    assert rated.needs_rerating.all()
    assert rated.is_verdict_only.tolist() == [True, False, False, True]
    rated = rate_units(units, first, second, make_ratings("y yy", "three", 3))
    assert rated.needs_trace.tolist() == [False, False, True, False]
    assert rated.pv_m2[[0, 3]].tolist() == [30, 30]


def test_every_block_may_be_a_yes_but_not_every_roof():
    ratings = make_ratings("y" * 60)
    assert rate_units(make_units(60), ratings).is_quarantined.all()
    assert rate_units(make_units(60, unit_type="block"), ratings).is_included.all()
    rare = make_units(200, unit_type="off_footprint", tile=np.repeat(list("abcd"), 50))
    rated = rate_units(rare, make_ratings("n" * 149 + "y" * 51))
    assert rated.is_quarantined.tolist() == [False] * 150 + [True] * 50


def test_own_reratings_keep_the_allowance_and_cannot_outvote_a_second_person():
    units, first = make_units(200), make_ratings("ynnn" * 50, pv_m2=30.0)
    allowances = []
    for second in ([], *([make_ratings("ynnn" * 50, name, 2)] for name in (" ONE", "two"))):
        rated = rate_units(units, first, *second)
        allowances.append(compute_measurement_errors(correct_sample(rated)).false_positive_m2)
    # 150 noes of weight 10 are 95% of the roofs without PV, and a false yes has 30 m².
    assert allowances == pytest.approx([150 * 10 * 30 * 5 / 95] * 2 + [0])
    rated = rate_units(units, first, make_ratings("y", "one", 2), make_ratings("n", "two", 3))
    assert rated.is_tied[0] and rated.needs_rerating[0]


def test_nothing_is_corrected_without_a_disagreement():
    first, second = make_ratings("ynnn" * 20, pv_m2=25.0), make_ratings("ynnn" * 5, "two", 2)
    corrected = correct_sample(rate_units(make_units(80), first, second))
    assert corrected.observed_m2.tolist() == [25, 0, 0, 0] * 20


@pytest.mark.parametrize("rerated_fraction, has_third", [(0.3, False), (0.3, True), (1, True)])
def test_partial_reratings_correct_the_unconfirmed_verdicts(rerated_fraction, has_third):
    rng, count = np.random.default_rng(1), 12_000
    units, has_pv = make_units(count), rng.random(count) < 0.15
    first, second, third = np.where(has_pv ^ (rng.random((3, count)) < 0.05), "y", "n")
    ratings = [make_ratings(first, pv_m2=30.0)]
    is_rerated = rate_units(units, *ratings).needs_rerating & (rng.random(count) < rerated_fraction)
    ratings.append(make_ratings(np.where(is_rerated, second, " "), "two", 2))
    is_broken = is_rerated & (first != second) & has_third
    ratings.append(make_ratings(np.where(is_broken, third, " "), "three", 3))
    corrected = correct_sample(rate_units(units, *ratings))
    assert (first == "y").sum() > 1.2 * has_pv.sum()
    total_m2 = corrected.observed_m2 @ corrected.subsample_weight
    assert total_m2 == pytest.approx(30 * has_pv.sum(), rel=0.05)


@pytest.mark.parametrize("first_yes_count", [0, 75, 480, 600])
def test_asymmetric_errors_do_not_overturn_unanimous_votes(first_yes_count):
    """The first 300 of 600 blocks have PV. The second ratings are correct, and the first not."""
    index = np.arange(600)
    first = make_ratings(np.where(index < first_yes_count, "y", "n"), pv_m2=30.0)
    second = make_ratings(np.where(index < 300, "y", "n"), "two", 2)
    rated = rate_units(make_units(600, unit_type="block"), first, second)
    assert rated.pv_probability.tolist() == (rated.yes_count / 2).tolist()
    error = abs(rated.pv_probability.sum() - 300)
    assert Z90 * rated.probability_sd.sum() == pytest.approx(error)


def test_the_upper_limit_is_that_of_fay_and_feuer():
    interval = ErrorComponents(sampling_variance=400, largest_residual_m2=10).build_interval(100)
    assert interval.high == pytest.approx(stats.gamma.ppf(0.95, 110**2 / 500, scale=500 / 110))
    assert interval.low == Interval.from_gamma(100, 400).low


@pytest.fixture(scope="module")
def traced():
    """Return 600 units, their first ratings, and the traced areas; a third of them are yeses."""
    rng = np.random.default_rng(0)
    pv_m2 = rng.lognormal(3.5, 0.6, 600)
    units = make_units(600, inclusion_probability=rng.uniform(0.05, 0.3, 600))
    return units, make_ratings("ynn" * 200, pv_m2=pv_m2), pv_m2


def test_the_audit_list_is_stable_and_ignores_row_order(traced):
    units, first, pv_m2 = traced
    listed = select_due_units(rate_units(units, first))
    assert len(listed) == 30 and (listed.verdict == "yes").all()
    reordered = rate_units(units, first[::-1], make_ratings("y  " * 200, "two", 2))
    assert select_due_units(reordered).building_id.tolist() == listed.building_id.tolist()
    early = select_due_units(rate_units(units, first[:300])).index
    kept = listed.index[listed.index < 300]
    assert kept.tolist() == early[: len(kept)].tolist()
    partly_audited = rate_units(units, first, make_audit(units, listed[:12], pv_m2))
    assert select_due_units(partly_audited).index.tolist() == listed.index[12:].tolist()
    assert partly_audited.pv_m2.equals(rate_units(units, first).pv_m2)


def test_the_audit_factor_matches_a_worked_example(traced):
    units, first, pv_m2 = traced
    rated = rate_units(units, first)
    listed = select_due_units(rated)
    true_m2 = np.where(units.index.isin(listed.index[:3]), 0, 0.8 * pv_m2)
    audit = AuditFactor.from_units(rate_units(units, first, make_audit(units, listed, true_m2)))
    # With q ∝ w·z and no certainty unit, f is the mean of 3 zeros and 27 ratios of 0.8.
    probability = listed.audit_size * np.sort(rated.audit_priority)[30]
    assert probability.max() < 1 and (audit.count, audit.pending_count) == (30, 0)
    assert audit.factor == pytest.approx(0.72)
    squares = 30 * (true_m2[listed.index] / listed.pv_m2 - 0.72) ** 2 + 2 * 0.25**2
    assert audit.variance == pytest.approx((1 - probability) @ squares / 31 / 30**2)


def test_an_audit_of_own_traces_changes_nothing(traced):
    units, first, pv_m2 = traced
    listed = select_due_units(rate_units(units, first))
    rated = rate_units(units, first, make_audit(units, listed, pv_m2 / 2, "One"))
    assert AuditFactor.from_units(rated) == AuditFactor(1, SHARED_TRACING_SD**2, 0, 30)


def test_the_auditors_own_traces_keep_the_factor_one(traced):
    units, first, pv_m2 = traced
    is_own = units.index < 240
    ratings = [first.assign(reviewer=np.where(is_own, "auditor", "one"))]
    for _ in range(2):  # the second list replaces the units that the auditor had traced
        rated = rate_units(units, *ratings)
        ratings.append(make_audit(units, select_due_units(rated), pv_m2 / 1.3))
    audit = AuditFactor.from_units(rate_units(units, *ratings))
    weighted_m2 = rated.weight * rated.pv_m2
    expected_m2 = weighted_m2[is_own].sum() + weighted_m2[~is_own].sum() / 1.3
    assert (audit.count, audit.factor) == (30, pytest.approx(expected_m2 / weighted_m2.sum()))


@pytest.mark.parametrize("count", [1, 5, 10, 20])
def test_a_partial_audit_has_an_interval_that_holds(traced, count):
    units, first, pv_m2 = traced
    listed = select_due_units(rate_units(units, first))[:count]
    audit = AuditFactor.from_units(rate_units(units, first, make_audit(units, listed, pv_m2 / 1.3)))
    assert audit.interval.low < 1 / 1.3 < audit.interval.high
    assert audit.factor == pytest.approx(1 + min(count / 10, 1) * (1 / 1.3 - 1))


def test_an_audit_without_traces_finds_false_yeses_and_keeps_the_allowance(traced):
    units, first, _ = traced
    listed = select_due_units(rate_units(units, first))
    true_m2 = np.where(units.index.isin(listed.index[:3]), 0, np.nan)
    audit = AuditFactor.from_units(rate_units(units, first, make_audit(units, listed, true_m2)))
    assert audit.factor == pytest.approx(0.9) and audit.pending_count == 27
    assert audit.variance > 0.9 * 0.1 / 30


def test_skipped_audits_are_imputed_as_yeses(traced):
    units, first, pv_m2 = traced
    listed = select_due_units(rate_units(units, first))
    noes = make_audit(units, listed.iloc[[3, 9, 14, 20, 29]], 0)
    audit = AuditFactor.from_units(rate_units(units, first, noes))
    assert (audit.count, audit.skipped_count, audit.factor) == (5, 25, pytest.approx(25 / 30))
    outlier = make_audit(units, listed[-1:], pv_m2 / 2)
    interval = AuditFactor.from_units(rate_units(units, first, outlier)).interval
    assert interval.low < 0.5 < 0.9 < interval.estimate < 1 < interval.high


def test_later_positives_are_not_skipped_audits(traced):
    units, first, pv_m2 = traced
    listed = select_due_units(rate_units(units, first[:200]))
    true_m2 = np.where(units.index.isin(listed.index[:6]), 0, pv_m2)
    audit = AuditFactor.from_units(rate_units(units, first, make_audit(units, listed, true_m2)))
    assert audit.pending_count > 10
    assert (audit.count, audit.skipped_count, audit.factor) == (30, 0, pytest.approx(0.8))


@pytest.mark.parametrize("date, expected_factor", [("2024-01-20", 2), ("2025-01-01", 1)])
def test_an_audit_on_imagery_of_another_date_is_nonresponse(traced, date, expected_factor):
    units, first, pv_m2 = traced
    first = first.assign(imagery_date="2024-01-01")
    audits = make_audit(units, select_due_units(rate_units(units, first)), 2 * pv_m2)
    audit = AuditFactor.from_units(rate_units(units, first, audits.assign(imagery_date=date)))
    assert audit.factor == pytest.approx(expected_factor)


def test_the_tracing_bias_is_a_t_interval_of_log_ratios():
    units = make_units(6, known_pv_m2=[20, 20, *[np.nan] * 4])
    first = make_ratings("yyyyyy", pv_m2=[24, 26, 39, 42, 50, 50])
    audit = make_ratings("  yyn ", "auditor", AUDIT_INDEX, 30.0)
    own_audit = make_ratings("     y", "one", AUDIT_INDEX, 50.0)
    (bias,) = estimate_tracing_biases(units, pd.concat([first, audit, own_audit])).values()
    logs = np.log([1.2, 1.3, 1.3, 1.4])
    expected = logs.mean(), *stats.t.interval(0.9, 3, logs.mean(), stats.sem(logs))
    assert (bias["reviewer"], bias["units"]) == ("one", 4)
    assert list(bias["ratio"].values()) == pytest.approx(np.exp(expected))


def test_a_finished_audit_leaves_nothing_pending_in_the_capacity(shared_data, tmp_path):

    site, review = shared_data / "peshawar", tmp_path / "review"
    inputs = {"buildings": site / "footprints.gpkg", "area": site / "area.gpkg"}
    draw_review(**inputs, output=review, roofs=200, seed=1)
    rate_by_outlines(review, site / "pv.gpkg")
    audit_by_outlines(review, site / "pv.gpkg")
    audit = capacity(**inputs, review=review, output=tmp_path / "out")["reviewed"]["audit"]
    assert (audit["count"], audit["pending"]) == (30, 0)
