"""The spread order of a sample of roofs, against enumeration and simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from earthpv_qgis.survey.roof_selection import (
    FrameTotals,
    FrameUnits,
    merge_candidates,
    select_candidates,
)
from earthpv_qgis.survey.sampling_design import add_inclusion_probabilities, compute_wave_weights
from earthpv_qgis.survey.spread_order import (
    SpatialOrder,
    estimate_design_effects,
    spread_random_numbers,
)

ROOF_COUNT = 4000
RNG = np.random.default_rng(5)
AREA = RNG.lognormal(4.6, 0.7, ROOF_COUNT)
SCORE = RNG.beta(0.8, 3, ROOF_COUNT)
COLUMN, ROW = RNG.integers(256, size=(2, ROOF_COUNT))


def draw_wave(sample_size, seed, score=SCORE):
    """Draw from two cells, which hold the roofs in the west and in the east."""
    rng = np.random.default_rng(seed)
    order = SpatialOrder(rng.integers(2**63, dtype=np.uint64))
    cells = [
        FrameUnits(
            row=rows,
            area_m2=AREA[rows],
            array_m2=AREA[rows],
            score=score[rows],
            in_quadrat=np.zeros(len(rows), bool),
            location=order.compute_indices(COLUMN[rows], ROW[rows], 8),
            random_number=rng.random(len(rows)),
        )
        for rows in map(np.flatnonzero, (COLUMN < 128, COLUMN >= 128))
    ]
    layout = FrameTotals.concatenate(list(map(FrameTotals.from_units, cells))).lay_out(rng.random())
    parts = (select_candidates(units, layout, n, sample_size) for n, units in enumerate(cells))
    wave = add_inclusion_probabilities(merge_candidates(parts, sample_size), sample_size)
    return wave.assign(wave=0, rank=np.arange(len(wave)), is_included=True)


@pytest.mark.parametrize("length", [0.0007, 0.013, 0.2, 0.6, 1.0])
def test_a_spread_number_is_uniform_for_a_unit_of_any_length(length):
    shifts = (np.arange(20_000) + 0.37) / 20_000
    jitter = np.random.default_rng(0).random(len(shifts))
    numbers = spread_random_numbers(shifts, np.full(len(shifts), length), 0.31, jitter)
    assert stats.kstest(numbers, "uniform").statistic < 0.012


def test_small_units_are_listed_as_the_van_der_corput_sequence_visits_them():
    length, shift = np.full(1000, 0.001), 0.12345
    start = np.arange(1000) / 1000
    priority = spread_random_numbers(start, length, shift, np.full(1000, 0.5)) / length
    points = np.array([int(f"{index:08b}"[::-1], 2) / 256 for index in range(200)])
    assert np.argsort(priority)[:200].tolist() == ((points - shift) % 1 // 0.001).tolist()
    assert np.sort(priority)[:200] == pytest.approx(np.arange(200) + 0.5)


def test_the_spatial_order_keeps_each_quadrant_together_and_depends_on_its_salt():
    column, row = np.indices((16, 16))
    first, second = (SpatialOrder(np.uint64(n)).compute_indices(column, row, 4) for n in (1, 2))
    assert sorted(first.ravel()) == list(range(256)) and (first != second).mean() > 0.9
    for side in (2, 4, 8):
        quadrants = first.reshape(16 // side, side, 16 // side, side)
        assert (np.ptp(quadrants, axis=(1, 3)) == side**2 - 1).all()


@pytest.mark.parametrize("stop", [70, 128, 300])
def test_every_prefix_is_balanced_over_size_score_and_space(stop):
    size = np.maximum(SCORE, 0.01) ** 0.6 * AREA
    waves = [draw_wave(300, seed).row.to_numpy()[:stop] for seed in range(12)]
    for is_member in (AREA > 100, SCORE > 0.4, COLUMN < 128):
        fraction = size[is_member].sum() / size.sum()
        errors = [is_member[rows].sum() - stop * fraction for rows in waves]
        binomial_variance = stop * fraction * (1 - fraction)
        assert np.mean(np.square(errors)) < 0.45 * binomial_variance


@pytest.mark.parametrize("rated", [slice(20), slice(25, 45)])
def test_the_weights_of_a_short_range_sum_to_the_frame(rated):
    """With the thresholds of independent priorities, the sum would be 2.5 to 5% too low."""
    size = np.maximum(SCORE, 0.01) ** 0.6 * AREA
    totals = []
    for seed in range(15):
        wave = draw_wave(60, seed)
        wave["is_included"] = wave.index.isin(wave.index[rated])
        totals.append(compute_wave_weights(wave) * wave.is_included @ size[wave.row])
    assert np.mean(totals) == pytest.approx(size.sum(), rel=0.012)


def test_the_design_effect_matches_a_worked_example():
    """Along the line the residuals are 2, 1, -1, -2, with an autocorrelation of 3 / 10."""
    residuals = np.array([-1.0, 2, -2, 1] * 3)
    sample = pd.DataFrame(
        {
            "wave": np.repeat([0, 1, 2], 4),
            "spread_position": [0.6, 0.1, 0.9, 0.3] * 2 + [np.nan] * 4,
            "rank": [1, 2, 3, 4, 5, 6, 11, 12, 13, 14, 15, 16],
        }
    )
    expected = np.repeat([0.7, 0.85, 1], 4)
    assert estimate_design_effects(sample, residuals) == pytest.approx(expected)


def test_the_estimated_variance_follows_the_gain_on_clustered_pv():
    rate = np.where((COLUMN // 64 + ROW // 64) % 3 == 0, 0.7, 0.03)
    panels = AREA * (np.random.default_rng(1).random(ROOF_COUNT) < rate)
    totals, poisson, estimated = [], [], []
    for seed in range(120):
        wave = draw_wave(200, seed, np.full(ROOF_COUNT, np.nan))
        weight, rows = 1 / wave.inclusion_probability.to_numpy(), wave.row
        slope = weight @ panels[rows] / (weight @ AREA[rows])
        residuals = np.sqrt(weight * (weight - 1)) * (panels[rows] - slope * AREA[rows])
        totals.append(slope * AREA.sum())
        poisson.append(residuals @ residuals)
        estimated.append(estimate_design_effects(wave, residuals) @ residuals**2)
    assert np.mean(totals) == pytest.approx(panels.sum(), abs=3.5 * stats.sem(totals))
    assert np.mean(estimated) < 0.8 * np.mean(poisson)
    assert 0.85 < np.mean(estimated) / np.var(totals) < 1.4
