"""Ratio estimators of PV area per weighted roof area, stratified by building density and roof size.

With roof area A, true PV area T and weight w, as in earthpv's roofclf:

    coverage = ΣwT / ΣwA      recall = ΣwT / ΣT      PV area = w · A · coverage / recall

Quadrats are reduced to sums over a fine grid of roof sizes, so any replicate (bootstrap or
leave-one-out) is a matrix product, and a thousand are fitted at once.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri, stdtrit

from ..core.arrays import FloatArray, safe_divide
from ..core.enums import Weighting
from ..core.errors import InputError
from ..core.size_bins import LARGE_ROOF_M2, SIZE_STEP_COUNT, get_size_step
from ..labels.quadrats import MIN_RANDOM_QUADRATS
from ..labels.roof_attribution import MIN_ROOFS_PER_BIN

REPLICATE_COUNT = 1000
MIN_AREA_RECALL = 0.10
"""A lower recall would let a few roofs dominate the total."""
TRUSTED_RATE_RATIO = 0.5, 2.0
SITED_TOP_FRACTION = 0.25
"""Purposively sited quadrats may all lie in this top fraction of an area by adoption."""
_DECILES = 10
_SPARSE = 0
_DENSE = 1


@dataclass(frozen=True)
class CountingRule:
    """The rule that gives each roof its weight w. With `weighting` None, every weight is 1."""

    weighting: Weighting | None
    threshold: float
    sppi_threshold: float | None = None
    """Set for the floor, which counts only small roofs that SPPI flags too."""

    def __post_init__(self) -> None:
        if self.is_floor and self.weighting is not Weighting.THRESHOLD:
            raise InputError(
                "The SPPI floor counts roofs on which two detectors agree, and cannot be weighted "
                "by score. Use threshold weighting for it."
            )

    @property
    def is_floor(self) -> bool:
        return self.sppi_threshold is not None

    def compute_weights(
        self, area_m2: FloatArray, score: FloatArray, sppi: FloatArray
    ) -> FloatArray:
        if self.weighting is Weighting.SCORE:
            return score
        if self.weighting is None:
            return np.ones(len(score))
        is_flagged = score >= self.threshold
        if self.sppi_threshold is not None:
            is_flagged &= (sppi >= self.sppi_threshold) & (area_m2 < LARGE_ROOF_M2)
        return is_flagged.astype(float)


@dataclass(frozen=True)
class CalibrationRatios:
    """The density that splits the two bands, and the ratios by (replicate, band, size step)."""

    split_density: FloatArray
    coverage: FloatArray
    recall: FloatArray
    rate: FloatArray

    def get_roof_rates(self, roof_area_m2: FloatArray, density: FloatArray | float) -> FloatArray:
        """Return the full-sample coverage / recall of each roof's stratum."""
        band = np.where(density >= self.split_density[0], _DENSE, _SPARSE)
        return self.rate[0, band, get_size_step(roof_area_m2)]


@dataclass(frozen=True)
class QuadratSums:
    """Sums by (quadrat, size step) under one counting rule."""

    rule: CountingRule
    density: FloatArray
    weighted_roof_m2: FloatArray
    weighted_pv_m2: FloatArray
    pv_m2: FloatArray
    flagged_count: FloatArray
    pv_roof_count: FloatArray

    @classmethod
    def from_roofs(cls, roofs: pd.DataFrame, density: pd.Series, rule: CountingRule) -> QuadratSums:
        """Sum `roofs`, which have out-of-fold scores, for the quadrats that index `density`."""
        quadrat = density.index.get_indexer(roofs.quadrat)
        is_used = (quadrat >= 0) & roofs.p_roofclf.notna().to_numpy()
        area, score, sppi, pv, has_pv = (
            roofs[name].to_numpy(float)[is_used]
            for name in ("roof_area_m2", "p_roofclf", "sppi", "pv_area_true_m2", "has_pv")
        )
        w = rule.compute_weights(area, score, sppi)
        flagged = score >= rule.threshold if rule.weighting is Weighting.SCORE else w
        flat_index = quadrat[is_used] * SIZE_STEP_COUNT + get_size_step(area)
        size = len(density) * SIZE_STEP_COUNT
        terms = w * area, w * pv, pv, flagged, has_pv
        sums = (np.bincount(flat_index, term, size).reshape(-1, SIZE_STEP_COUNT) for term in terms)
        return cls(rule, density.to_numpy(float), *sums)

    def fit_ratios(self, replicates: FloatArray | None = None) -> CalibrationRatios:
        """Fit the ratios once for each row of `replicates`, which weights the quadrats."""
        weights = np.ones((1, len(self.density))) if replicates is None else replicates
        # The bands split at the weighted median density of each replicate.
        order = np.argsort(self.density)
        cumulative = weights[:, order].cumsum(axis=1)
        half = weights.sum(axis=1, keepdims=True) / 2
        middle = [(cumulative < half).sum(axis=1), (cumulative <= half).sum(axis=1)]
        split = self.density[order][middle].mean(axis=0)
        is_dense = self.density >= split[:, None]
        bands = np.stack([weights * ~is_dense, weights * is_dense], axis=1).reshape(-1, len(order))
        pv_m2 = bands @ self.weighted_pv_m2
        coverage = _divide_deciles(pv_m2, bands @ self.weighted_roof_m2, bands @ self.flagged_count)
        recall = np.ones_like(coverage)
        if not self.rule.is_floor:
            recall = _divide_deciles(pv_m2, bands @ self.pv_m2, bands @ self.pv_roof_count)
            recall = np.maximum(recall, MIN_AREA_RECALL)
        return CalibrationRatios(split, coverage, recall, coverage / recall)

    def predict_leave_one_out(self) -> FloatArray:
        """Predict each quadrat's PV area from the ratios of all the other quadrats."""
        ratios = self.fit_ratios(1 - np.eye(len(self.density)))
        band = np.where(self.density >= ratios.split_density, _DENSE, _SPARSE)
        band_rates = ratios.rate[np.arange(len(self.density)), band]
        return (band_rates * self.weighted_roof_m2).sum(axis=1)


def _divide_deciles(dividend: FloatArray, divisor: FloatArray, counts: FloatArray) -> FloatArray:
    """Return ratios by (replicate, band, step) in deciles of `counts`, collapsing thin strata."""
    cumulative = counts.cumsum(axis=1)
    rank = (cumulative - counts / 2) / np.maximum(cumulative[:, -1:], 1e-9)
    decile = np.minimum(rank * _DECILES, _DECILES - 1).astype(np.int64)
    flat_index = (decile + _DECILES * np.arange(len(counts))[:, None]).ravel()
    sums = [
        np.bincount(flat_index, values.ravel(), len(decile) * _DECILES).reshape(-1, 2, _DECILES)
        for values in (dividend, divisor, counts)
    ]
    value = safe_divide(sums[0].sum((1, 2), keepdims=True), sums[1].sum((1, 2), keepdims=True), 0)
    for axis in (2, ()):  # each band as a whole, and then each of its deciles
        dividend, divisor, counts = (values.sum(axis, keepdims=True) for values in sums)
        value = np.where(counts >= MIN_ROOFS_PER_BIN, safe_divide(dividend, divisor, 0), value)
    return value.take(flat_index).reshape(-1, 2, SIZE_STEP_COUNT)


def draw_bootstrap_weights(count: int, rng: np.random.Generator) -> FloatArray:
    """Resample `count` whole quadrats with replacement. Row 0 is the full sample."""
    draws = rng.multinomial(count, np.full(count, 1 / count), REPLICATE_COUNT)
    return np.vstack([np.ones(count), draws])


def compute_small_sample_factor(count: float) -> float:
    """Return the Student's t inflation of a bootstrap spread from `count` quadrats."""
    return float(np.sqrt(count / (count - 1)) * stdtrit(count - 1, 0.95) / ndtri(0.95))


def compute_quadrat_weights(probability: FloatArray) -> FloatArray:
    """Return design weights 1 / `probability`, scaled to a mean of 1.

    A purposively sited quadrat has `probability` NaN. It represents only itself, unless the random
    quadrats are fewer than MIN_RANDOM_QUADRATS; then it takes their mean weight.
    """
    weights = 1 / probability
    is_random = np.isfinite(weights)
    if is_random.any():
        has_enough = is_random.sum() >= MIN_RANDOM_QUADRATS
        weights[~is_random] = 1 if has_enough else weights[is_random].mean()
        return weights / weights.mean()
    return np.ones(len(weights))


def compute_siting_factor(sited_fraction: float, effect_variance: float) -> float:
    """Return by what factor the ratios may be too high, if `sited_fraction` of them is purposive.

    Area effects are lognormal with `effect_variance` σ². The mean of the top fraction p of them is
    Φ(σ + Φ⁻¹(p)) / p times the mean of all.
    """
    factor = ndtr(np.sqrt(effect_variance) + ndtri(SITED_TOP_FRACTION)) / SITED_TOP_FRACTION
    return float(1 + sited_fraction * (factor - 1))


def is_trusted(rate_ratio: pd.Series) -> pd.Series:
    return rate_ratio.between(*TRUSTED_RATE_RATIO)
