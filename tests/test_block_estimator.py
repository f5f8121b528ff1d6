"""The block estimator on tables, against worked examples and a simulated population."""

import numpy as np
import pandas as pd
import pytest

from earthpv_qgis.estimation.blocks.estimator import (
    BlockEstimator,
    BlockSource,
    explain_unusable_sample,
)
from earthpv_qgis.survey.audit import AuditFactor

EXACT = AuditFactor(variance=0)


def make_blocks(pv_m2, weight, auxiliary=1.0, **columns):
    """Return confirmed blocks of 250 m. A `pv_m2` of NaN is an unclear block."""
    pv_m2 = np.asarray(pv_m2, float)
    is_unclear = np.isnan(pv_m2)
    defaults = {
        "verdict": np.select([is_unclear, pv_m2 > 0], ["unclear", "yes"], "no"),
        "pv_m2": np.where(pv_m2 > 0, pv_m2, np.nan),
        "pv_probability": np.where(is_unclear, np.nan, pv_m2 > 0),
        "weight": np.asarray(weight, float),
        "auxiliary": np.asarray(auxiliary, float),
        "land_m2": 62_500.0,
        "is_unconfirmed": False,
    }
    defaults |= dict.fromkeys(("self_weight", "subsample_weight", "on_fraction"), 1.0)
    defaults |= dict.fromkeys(("probability_sd", "off_fraction", "known_m2"), 0.0)
    return pd.DataFrame(defaults | columns)


def estimate_area(blocks, frame_total, audit=EXACT, **factors):
    estimator = BlockEstimator.from_blocks(BlockSource.BLOCKS, blocks, frame_total, audit)
    return estimator.estimate_total(**factors).add_known(0)


def test_a_worked_example():
    """r = (4·100 + 9·0 + 1·300) / (4·2 + 9·1 + 1·5), and 20 of the 50 units of x are unobserved."""
    blocks = make_blocks([1000, 100, 0, 300], weight=[1, 5, 10, 2], auxiliary=[22, 2, 1, 5])
    assert estimate_area(blocks, 50).estimate == pytest.approx(1400 + 700 / 22 * 20)
    audited = estimate_area(blocks, 50, AuditFactor(factor=0.8, variance=0))
    assert audited.estimate == pytest.approx(0.8 * (1400 + 700 / 22 * 20))


def test_two_identical_independent_samples_keep_the_estimate_and_reduce_the_variance():
    pv_m2, weight, auxiliary = np.tile([[1000, 100, 0, 300], [1, 5, 10, 2], [22, 2, 1, 5]], 2)
    single = estimate_area(make_blocks(pv_m2[:4], weight[:4], auxiliary[:4]), 50)
    averaged = estimate_area(make_blocks(pv_m2, weight / 2, auxiliary, self_weight=0.5), 50)
    assert averaged.estimate == pytest.approx(single.estimate)
    assert single.low < averaged.low < averaged.high < single.high


def test_the_parts_add_up_and_known_pv_is_subtracted():
    fractions = {"on_fraction": [1, 0.5, 0], "off_fraction": [0, 0.5, 1], "known_m2": [40, 0, 0]}
    blocks = make_blocks([100, 200, 300], weight=4, **fractions)
    assert estimate_area(blocks, 12, off_factor=0).estimate == pytest.approx(4 * 160)
    assert estimate_area(blocks, 12, on_factor=0).estimate == pytest.approx(4 * 400)
    assert estimate_area(blocks, 12).estimate == pytest.approx(4 * 560)


def test_a_census_has_no_sampling_error():
    area = estimate_area(make_blocks([0, 50, 700], weight=1, auxiliary=[3, 1, 2]), 6.001)
    assert [area.low, area.estimate, area.high] == pytest.approx([750] * 3)


def test_a_sample_without_pv_has_an_upper_limit():
    """No event in a Poisson count allows a mean of 3.0, here of arrays of 400 m² on 9 blocks."""
    area = estimate_area(make_blocks([0] * 40, weight=10), 400)
    assert [area.low, area.estimate, area.high] == pytest.approx([0, 0, 3.0 * 9 * 400], rel=2e-3)


def test_unclear_blocks_take_the_rate_of_the_others_and_widen_the_interval():
    clear = [100, 0] * 15
    few, many = (make_blocks(clear + [np.nan] * n, weight=600 / (30 + n)) for n in (2, 20))
    few, many = estimate_area(few, 600), estimate_area(many, 600)
    assert [few.estimate, many.estimate] == pytest.approx([30_000, 30_000])
    assert many.low < 0.6 * 30_000 < few.low and many.high > few.high


def test_unconfirmed_and_unmeasured_blocks_widen_the_interval():
    blocks = make_blocks([100, 0] * 20, weight=10)
    confirmed = estimate_area(blocks, 400)
    unconfirmed = estimate_area(blocks.assign(is_unconfirmed=True), 400)
    assert unconfirmed.estimate == confirmed.estimate
    assert unconfirmed.low < confirmed.low and unconfirmed.high > confirmed.high
    blocks.loc[:19, "pv_m2"] = np.nan
    imputed_m2 = (10 * 100 + 400) / 11
    assert estimate_area(blocks, 400).estimate == pytest.approx(10 * (1000 + 10 * imputed_m2))


@pytest.mark.parametrize(
    "pv_m2, drawn_count, reason",
    [
        ([0] * 29, 300, "it takes 30 blocks"),
        ([0] * 30, 300, None),
        ([0] * 9, 10, "it takes 10 blocks"),
        ([0] * 10, 10, None),
        ([0], 1, "one block"),
        ([0] * 40 + [np.nan] * 41, 300, "41 of 81 blocks are unclear"),
    ],
)
def test_the_minimum_sample(pv_m2, drawn_count, reason):
    explanation = explain_unusable_sample(make_blocks(pv_m2, weight=5), drawn_count)
    assert explanation is None if reason is None else reason in explanation


def test_the_interval_covers_a_skewed_population():
    rng = np.random.default_rng(0)
    size = rng.lognormal(0, 0.8, 3000)
    pv_m2 = size * rng.lognormal(5, 1, 3000) * (rng.random(3000) < 0.4)
    areas = []
    for _ in range(150):
        priority = rng.random(3000) / size
        *rows, following = np.argsort(priority)[:201]
        weight = 1 / np.minimum(size[rows] * priority[following], 1)
        area = estimate_area(make_blocks(pv_m2[rows], weight, size[rows]), size.sum())
        areas.append([area.low, area.estimate, area.high])
    low, estimate, high = np.transpose(areas) / pv_m2.sum()
    assert np.median(estimate) == pytest.approx(1, abs=0.04)
    assert 0.86 <= np.mean((low < 1) & (high > 1)) <= 0.96
