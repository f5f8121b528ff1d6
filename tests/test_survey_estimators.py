"""The estimators of a review, on worked examples and against simulation."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from earthpv_qgis.core.intervals import Interval
from earthpv_qgis.estimation.small_area_model import SmallAreaModel
from earthpv_qgis.geometry import km_grid
from earthpv_qgis.geometry.cells import get_cell_key
from earthpv_qgis.geometry.geodesy import get_degree_lengths_m
from earthpv_qgis.labels.roof_attribution import PvCover
from earthpv_qgis.survey.consensus import add_screened_consensus
from earthpv_qgis.survey.greg_estimator import (
    GregEstimate,
    impute_panel_areas,
)
from earthpv_qgis.survey.roof_selection import (
    FrameTotals,
    FrameUnits,
    merge_candidates,
    select_candidates,
)
from earthpv_qgis.survey.sampling_design import (
    add_inclusion_probabilities,
    compute_design_weights,
    draw_permanent_random_numbers,
)

RNG = np.random.default_rng(0)
AREA, SCORE = RNG.lognormal(4.6, 0.9, 3000), RNG.beta(0.6, 4, 3000)
PANELS = (RNG.random(3000) < 0.7 * SCORE + 0.01) * AREA * RNG.uniform(0.1, 0.6, 3000)


def draw_wave(sample_size, seed, wave_index=0, rows=None, score=SCORE):
    rows = np.arange(len(AREA)) if rows is None else rows
    random_numbers = draw_permanent_random_numbers(rows.astype(np.uint64), seed, wave_index)
    area = AREA[rows]
    array_m2 = area * PvCover()(area)
    roofs = FrameUnits(rows, area, array_m2, score[rows], rows % 3 == 0, rows, random_numbers)
    layout = FrameTotals.from_units(roofs).lay_out(
        np.random.default_rng((seed, wave_index)).random()
    )
    candidates = merge_candidates([select_candidates(roofs, layout, 0, sample_size)], sample_size)
    sample = add_inclusion_probabilities(candidates, sample_size)
    return sample.assign(
        wave=wave_index, building_id=sample.row, p_roofclf=score[sample.row], is_included=True
    )


def test_inclusion_probabilities_match_selection_frequencies():
    score = np.where(np.arange(len(AREA)) % 5, SCORE, np.nan)
    draws = [draw_wave(300, seed, score=score) for seed in range(150)]
    for in_domain in (lambda r: r % 3 == 0, lambda r: r % 5 == 0, lambda r: AREA[r] > 500):
        counts = [(1 / d.inclusion_probability[in_domain(d.row.to_numpy())]).sum() for d in draws]
        error = stats.sem(counts)
        assert np.mean(counts) == pytest.approx(
            in_domain(np.arange(len(AREA))).sum(), abs=4 * error
        )


@cache
def draw_two_waves(seed):
    first = draw_wave(150, seed, score=np.full(len(AREA), np.nan))
    second = draw_wave(200, seed, 1, np.setdiff1d(np.arange(len(AREA)), first.row))
    return pd.concat([first, second], ignore_index=True)


@pytest.mark.parametrize("skipped", [slice(0), slice(120, None), slice(60, 100)])
def test_weights_are_unbiased_with_two_waves_and_unfinished_batches(skipped):
    totals, follows = [], np.tri(2, k=-1, dtype=bool)
    for seed in range(150):
        both = draw_two_waves(seed).copy()
        both.loc[both.index[both.wave == 1][skipped], "is_included"] = False
        weights = compute_design_weights(both, np.ones((2, len(both)), bool), np.ones(2), follows)
        totals.append(weights @ PANELS[both.row])
    assert np.mean(totals) == pytest.approx(PANELS.sum(), abs=3.5 * stats.sem(totals))


def make_sample(**columns):
    defaults = dict(
        roof_area_m2=100.0, predicted_m2=10.0, mapped_area_m2=0.0, is_mapped=False, group=2,
        subsample_weight=1, is_unconfirmed=False, weight=10.0, p_roofclf=0.3, probability_sd=0.0,
        pv_probability=pd.Series(columns["verdict"]).map({"yes": 1.0, "no": 0.0}),
    )  # fmt: skip
    return impute_panel_areas(pd.DataFrame(defaults | columns), PvCover((0.3,) * 5))


def estimate_total(sample, predicted_m2=1000):
    return GregEstimate.from_sample(sample, np.eye(15)[2] * predicted_m2)


def test_greg_total_matches_a_worked_example():
    # Unmapped roofs: 1,000 · (10·30 + 20·0 + 10·4·5) / (40·10). The mapped one adds 5 · (50 − 40).
    sample = make_sample(
        verdict=["yes", "no", "yes", "yes"],
        pv_m2=[30, np.nan, 5, 50],
        weight=[10, 20, 10, 5],
        subsample_weight=[1, 0, 4, 1],
        predicted_m2=[10, 10, 10, 0],
        mapped_area_m2=[0, 0, 0, 40],
        is_mapped=[False, False, False, True],
    )
    assert estimate_total(sample).unmapped_m2.estimate == pytest.approx(1250 + 50)


def test_unclear_is_nonresponse_with_bounds():
    sample = make_sample(
        verdict=["yes", "no", "no", "unclear"] * 10, pv_m2=[30, *[np.nan] * 3] * 10
    )
    total = estimate_total(sample)
    actual = total.if_unclear_are_no_m2, total.unmapped_m2.estimate, total.if_unclear_are_yes_m2
    assert actual == pytest.approx([750, 1000, 1500])


def test_untraced_and_unconfirmed_positives_widen_the_interval():
    verdicts = ["yes", "no", "no", "no"] * 50
    traced, untraced, unconfirmed = (
        estimate_total(
            make_sample(verdict=verdicts, pv_m2=m2, is_unconfirmed=is_pending), 20_000
        ).unmapped_m2
        for m2, is_pending in ((30.0, False), (np.nan, False), (30.0, True))
    )
    assert [float(traced.estimate), float(untraced.estimate)] == pytest.approx([15_000, 15_000])
    assert untraced.upper_margin > 1.3 * traced.upper_margin and unconfirmed.low < traced.low - 2000


def test_a_sample_without_positives_has_a_positive_upper_limit():
    total = estimate_total(make_sample(verdict=["no"] * 40, pv_m2=np.nan)).unmapped_m2
    assert total.estimate == 0 and total.high > 40 * 10 * 30 * 2.3 / 40


def make_consensus(*rounds, known_m2=np.nan, size=1.0, probability=0.1, batch="a"):
    """Each of `rounds` is one reviewer's verdicts: y, n, u, or a space for an unrated roof."""
    count = len(rounds[0])
    ids = [f"b{n:016x}" for n in range(count)]
    roofs = pd.DataFrame(
        dict(building_id=ids, wave=0, p_roofclf=0.3, roof_area_m2=100, known_pv_m2=known_m2)
    )
    roofs = roofs.assign(size=size, inclusion_probability=probability, tile=batch, unit_type="roof")
    verdicts = {"y": "yes", "n": "no", "u": "unclear"}
    rows = [
        (ids[n], f"r{rating_index}", rating_index, verdicts[letter], np.nan)
        for rating_index, letters in enumerate(rounds, 1)
        for n, letter in enumerate(letters)
        if letter != " "
    ]
    columns = ["building_id", "reviewer", "look", "verdict", "pv_m2"]
    return add_screened_consensus(
        roofs, pd.DataFrame(rows, columns=columns).assign(imagery_date="")
    )


def test_all_positives_and_a_quarter_of_the_negatives_are_rerated():
    roofs = make_consensus("ynnn" * 500)
    negatives = roofs[roofs.verdict == "no"]
    assert roofs.needs_rerating[::4].all() and negatives.needs_rerating.mean() == pytest.approx(
        0.25, abs=0.03
    )
    assert (negatives.subsample_weight == 4 * negatives.needs_rerating).all()


def test_a_third_rating_breaks_a_tie():
    two, three = make_consensus("yyyn", "ynu "), make_consensus("yyyn", "ynu ", " ny ")
    assert two.verdict[:3].tolist() == ["yes", "unclear", "yes"]
    assert two.needs_rerating[:3].tolist() == [False, True, True]
    assert three.verdict[:3].tolist() == ["yes", "no", "yes"] and not three.needs_rerating[:3].any()


def test_subsample_weights_are_one_if_all_roofs_were_rerated():
    assert (make_consensus("ynnn" * 10, "ynnn" * 10).subsample_weight == 1).all()


def test_a_negative_take_all_roof_is_always_rerated():
    roofs = make_consensus("n" * 40, size=[50] * 8 + [1] * 32, probability=1)
    assert roofs.needs_rerating[:8].all() and (roofs.subsample_weight[:8] == 1).all()


def test_a_positive_rerating_outside_the_subsample_has_weight_one():
    index = int(make_consensus("n" * 40).needs_rerating.argmin())
    rerating = " " * index + "y"
    assert make_consensus("n" * 40, rerating, rerating).subsample_weight[index] == 1


def test_a_batch_of_only_negatives_is_quarantined():
    roofs = make_consensus("ynnn" * 50 + "n" * 200, batch=["a"] * 200 + ["b"] * 200)
    assert roofs.is_quarantined.tolist() == [False] * 200 + [True] * 200


def test_a_batch_is_included_up_to_its_first_unrated_roof():
    assert make_consensus("nyn ynn").is_included.tolist() == [True] * 3 + [False] * 4
    assert not make_consensus("yy y  y").is_included.any()


@pytest.mark.parametrize("verdicts", ["nny" + "y" * 147, "nyn" * 35 + "y" * 45])
def test_a_batch_with_too_many_positives_is_quarantined_until_rerated(verdicts):
    assert (
        make_consensus(verdicts).is_quarantined.all()
        and not make_consensus(verdicts).is_included.any()
    )
    rerated = make_consensus(verdicts, "nyn" * 50)
    assert rerated.is_included.all() and (rerated.verdict == "yes").sum() == 50
    assert not make_consensus("yyn" * 50).is_quarantined.any()


def test_a_reviewer_who_fails_the_controls_is_quarantined():
    known = np.where(np.arange(100) < 12, 30, np.nan)
    assert make_consensus("n" * 100, known_m2=known).is_quarantined.all()
    assert not make_consensus("y" * 10 + "n" * 90, known_m2=known).is_quarantined.any()


@given(st.lists(st.text("ynu ", min_size=12, max_size=12), min_size=1, max_size=4))
def test_included_roofs_are_always_a_rated_prefix(rounds):
    roofs = make_consensus("n" + rounds[0], *(" " + letters for letters in rounds[1:]))
    assert (
        roofs.is_included.is_monotonic_decreasing and roofs.verdict[roofs.is_included].notna().all()
    )
    assert not (roofs.needs_rerating & (roofs.rating_count >= 4)).any()


def test_combined_intervals_match_a_simulation():
    rng, power = np.random.default_rng(1), Interval.from_lognormal(0.18, (0.15, 0.21))
    assert [power.low, power.high] == pytest.approx([0.15, 0.21], abs=0.004)
    actual = (Interval.from_gamma(100, 400) + Interval.from_gamma(50, 225)) * power
    draws = rng.gamma(25, 4, 200_000) + rng.gamma(50 / 4.5, 4.5, 200_000)
    draws *= 0.18 * rng.lognormal(0, np.log(0.21 / 0.15) / 3.29, 200_000)
    assert [actual.low, actual.high] == pytest.approx(np.quantile(draws, [0.05, 0.95]), rel=0.02)


@given(st.floats(-179.9, 179.9), st.floats(-70, 70))
def test_a_point_lies_in_its_square_of_about_a_kilometre(lon, lat):
    cell = int(get_cell_key(lon, lat))
    key = cell * km_grid.SQUARE_KEYS_PER_CELL + km_grid.get_square_indices(
        cell, np.array([lon]), np.array([lat])
    )
    west, south, east, north = km_grid.get_square_boxes(key)[0]
    assert west - 1e-9 <= lon <= east + 1e-9 and south - 1e-9 <= lat <= north + 1e-9
    sides = np.multiply([east - west, north - south], get_degree_lengths_m(lat))
    assert sides == pytest.approx([1000, 1000], rel=0.15)


def test_small_area_factors_follow_nearby_observations():
    lon = 73 + np.arange(200) * 0.01
    small_areas = pd.DataFrame({"square": np.arange(200), "lon": lon, "lat": 30.0})
    observations = small_areas[:140:4].assign(expected=10.0, has_own_intercept=False)
    observations["observed"] = np.where(observations.square < 70, 20.0, 5.0)
    model = SmallAreaModel.fit(small_areas, observations)
    factor = model.predict_effects()
    variance = model.compute_variance(sparse.csr_array(np.eye(200)))
    assert factor[10:50].mean() / factor[90:130].mean() == pytest.approx(3.5, abs=0.7)
    assert variance[40] < variance[42] < variance[195]
    weights = np.linspace(0, 1, 200)
    total_variance = model.compute_variance(sparse.csr_array(weights[None]))[0]
    assert weights @ model.compute_covariance(weights) == pytest.approx(total_variance)
