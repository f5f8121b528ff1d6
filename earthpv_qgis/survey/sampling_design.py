"""Sequential Poisson (priority) sampling: inclusion probabilities and weights.

Each unit has the priority u / x, for a uniform permanent random number u and a measure of size x. A
wave lists the units of no previous wave by ascending priority. A priority is below t with
probability min(x·t, 1), so any range of the list is a sample with known inclusion probabilities.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..core.arrays import BoolArray, FloatArray, IndexArray, safe_divide
from ..geometry.footprints import mix_bits
from .frame_coverage import find_representative_waves

SCORE_FLOOR = 0.01
"""Lower scores are raised to this, so that PV that the model misses can still be sampled."""
SCORE_EDGES = 0.15, 0.4, 0.7, 1.0
"""The upper edges of the score classes. Unscored roofs (NaN) sort after the last."""
SCORED_EFFICIENCY = 3
"""The anticipated efficiency of sampling with scores or an aerial model, against roof area."""
ARRAY_MOMENT_RATIO = 1.4
"""E[A²] / E[A]² for the panel area A on PV roofs of one size."""


def draw_permanent_random_numbers(roof_hashes: IndexArray, *seed: int) -> FloatArray:
    """Return a uniform number in (0, 1) per roof that depends only on its hash and `seed`."""
    salt = np.random.default_rng(seed).integers(2**63, size=2, dtype=np.uint64)
    bits = mix_bits(mix_bits(mix_bits(roof_hashes ^ salt[0]) + salt[1]))
    return ((bits >> np.uint64(11)) + 0.5) / 2**53


def predict_pv_probability(roof_area_m2: FloatArray, score: FloatArray | float) -> FloatArray:
    """Return each floored `score`, or where it is NaN a prior adoption rate by roof size."""
    prior = np.minimum(0.08 * np.sqrt(roof_area_m2 / 100), 0.5)
    return np.where(np.isnan(score), prior, np.maximum(score, SCORE_FLOOR))


def add_inclusion_probabilities(units: pd.DataFrame, sample_size: int) -> pd.DataFrame:
    """Return the first `sample_size` of `units`, which are sorted by `priority`, as a wave.

    The threshold is the priority of the next unit, or in a spread order halfway to it. Without a
    next unit, the wave is a census.
    """
    following = units.priority.shift(-1)
    if "spread_position" in units:
        following = (units.priority + following) / 2
    units = units.assign(next_priority=following)[:sample_size]
    threshold = np.nan_to_num(units.next_priority.iloc[-1], nan=np.inf)
    return units.assign(inclusion_probability=np.minimum(units["size"] * threshold, 1))


def compute_inclusion_probabilities(wave: pd.DataFrame) -> FloatArray:
    """Return each roof's probability of falling in an included range of its `wave`.

    After a batch allocation, the response rate of each permuted block acts as a second-phase
    sampling fraction.
    """
    size = wave["size"].to_numpy()
    rounds = wave.get("allocation_round", np.arange(len(wave)))
    response_rate = wave.is_included.groupby(rounds).transform("mean").to_numpy()
    probability = np.zeros(len(wave))
    if not response_rate.any():
        return probability
    upper = wave.next_priority.fillna(np.inf).to_numpy()
    # A range of independent priorities lies between those of its two neighbours. Evenly spaced
    # priorities have thresholds halfway between them.
    is_spread = pd.notna(wave.get("spread_position", np.nan))
    lower = np.append(0, np.where(is_spread, upper, wave.priority))
    levels = np.unique(response_rate[response_rate > 0])
    for level, weight in zip(levels, np.diff(levels, prepend=0), strict=True):
        edges = np.diff((response_rate >= level).astype(int), prepend=0, append=0)
        for first, end in zip(np.flatnonzero(edges > 0), np.flatnonzero(edges < 0), strict=True):
            reached = np.minimum(size * upper[end - 1], 1)
            probability += weight * (reached - np.minimum(size * lower[first], 1))
    # The floor trims the weight of a very large roof that narrowly missed an unrated batch.
    last = np.flatnonzero(response_rate)[-1]
    floor = np.minimum(size * upper[last], 1) * response_rate[: last + 1].mean() / 2
    return np.maximum(probability, floor) * get_first_phase_probabilities(wave)


def get_first_phase_probabilities(units: pd.DataFrame) -> FloatArray:
    """Return the probability that each of `units` was eligible for the priority sample."""
    stored = units.get("first_phase_probability", np.ones(len(units)))
    return np.nan_to_num(np.asarray(stored, float), nan=1)


def compute_design_weights(
    roofs: pd.DataFrame, coverage: BoolArray, frame_m2: FloatArray, excludes: BoolArray
) -> FloatArray:
    """Return the design weight of each of `roofs`, for all waves combined."""
    return average_waves(roofs, coverage, frame_m2, excludes).weight


@dataclass(frozen=True)
class WaveAverage:
    """The weights of the sampled roofs in the average of the waves' estimates."""

    weight: FloatArray
    wave_fraction: FloatArray
    """The weight of the roof's own wave."""
    own_weight_fraction: FloatArray
    """The part of `weight` that comes from that wave. The later waves add the rest."""
    expansion_factor: FloatArray
    """The weight of the roof in the estimate of a later wave that excludes all of its own wave."""


def average_waves(
    roofs: pd.DataFrame, coverage: BoolArray, frame_m2: FloatArray, excludes: BoolArray
) -> WaveAverage:
    """Combine the waves of `roofs`.

    The waves that cover a square are averaged by sampling fraction and efficiency, which do not
    depend on any verdict.

    `coverage[wave, roof]` is True if the roof is in that wave's sampling frame, whose roof area is
    `frame_m2[wave]`. Waves are numbered from 0. `excludes[a, b]` is True if wave a was drawn from
    the roofs that wave b left, so that the rated roofs of b must represent its unrated ones.
    """
    wave = roofs.wave.to_numpy()
    is_included = roofs.is_included.to_numpy(bool).copy()
    # Independently drawn reviews can share roofs.
    is_included[is_included] = ~roofs.building_id[is_included].duplicated().to_numpy()
    efficiency = get_anticipated_efficiencies(roofs) * is_included
    density = safe_divide(np.bincount(wave, efficiency, len(coverage)), frame_m2, 0)
    follows = np.tri(len(coverage), k=-1, dtype=bool)
    precision = coverage * density[:, None]
    fraction = compute_wave_fractions(precision, find_census_waves(roofs, follows))
    wave_weight, own_fraction = compute_wave_weights(roofs), fraction[wave, np.arange(len(wave))]
    is_unfinished = np.isin(wave, wave[~roofs.is_included.to_numpy(bool)])
    is_expanded = is_unfinished & find_representative_waves(roofs)
    expansion = np.where(is_expanded, wave_weight * roofs.inclusion_probability, 1).clip(1)
    weight = combine_wave_weights(roofs, wave_weight, 1, fraction, follows)
    weight = is_included * (
        weight + combine_wave_weights(roofs, 0, expansion - 1, fraction, excludes)
    )
    own_weight_fraction = safe_divide(own_fraction * wave_weight, weight, 0)
    return WaveAverage(weight, own_fraction, own_weight_fraction, expansion)


def get_anticipated_efficiencies(roofs: pd.DataFrame) -> FloatArray:
    """Return the number of roofs drawn by area that each of `roofs` is expected to be worth."""
    has_model = roofs.p_roofclf.notna() | pd.notna(roofs.get("aerial_m2", np.nan))
    return np.where(has_model, SCORED_EFFICIENCY, 1.0)


def compute_wave_weights(units: pd.DataFrame) -> FloatArray:
    """Return the Horvitz-Thompson weight of each of `units` within its own wave."""
    weight = np.zeros(len(units))
    for rows in units.groupby("wave").indices.values():
        weight[rows] = safe_divide(1, compute_inclusion_probabilities(units.iloc[rows]), 0)
    return weight


def find_census_waves(units: pd.DataFrame, follows: BoolArray) -> BoolArray:
    """Return the mask of the waves that complete a census, with the waves that each `follows`."""
    wave = units.wave.to_numpy()
    is_incomplete = np.bincount(wave, ~units.is_included.to_numpy(bool), len(follows)) > 0
    is_census = np.bincount(wave, units.next_priority.isna(), len(follows)) > 0
    return np.asarray(is_census & ~is_incomplete & ~(follows & is_incomplete).any(axis=1))


def compute_wave_fractions(precision: FloatArray, is_census: BoolArray) -> FloatArray:
    """Normalise `precision[wave, unit]` over the waves. Beside a census, the others become 0."""
    census_precision = precision * is_census[:, None]
    precision = np.where(census_precision.any(axis=0), census_precision, precision)
    return safe_divide(precision, precision.sum(axis=0), 0)


def combine_wave_weights(
    units: pd.DataFrame,
    wave_weight: FloatArray | float,
    carried_weight: FloatArray | float,
    fraction: FloatArray,
    follows: BoolArray,
) -> FloatArray:
    """Return the weights of `units` in the average of the waves' estimates.

    Each wave gives an unbiased total by Des Raj's ordered estimator: the units of the waves that it
    `follows[wave, previous]` count with `carried_weight`, and its own with `wave_weight`. Where a
    unit lies, the waves are averaged with the weights `fraction[wave, unit]`.
    """
    wave = units.wave.to_numpy()
    own_term = fraction[wave, np.arange(len(units))] * wave_weight
    return own_term + (fraction * follows[:, wave]).sum(axis=0) * carried_weight
