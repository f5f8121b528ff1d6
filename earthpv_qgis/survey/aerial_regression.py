"""An aerial model's predictions as a second auxiliary variable of the waves that they drew.

A prediction a, less its mean m for a roof like this, sums to 0 over the wave's first phase. So the
wave's estimate of Σ (a − m) is pure sampling error, and subtracting any multiple of it from the
total changes only the variance. Earlier waves, whose traces trained the model, never use it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..core.arrays import FloatArray, IndexArray, safe_divide
from .sampling_design import get_first_phase_probabilities

_SLOPE_RANGE = 0.0, 2.0
_DETECTION_SD = 0.5
"""The assumed relative error of a predicted area."""
_MIN_UNDETECTED_FRACTION = 0.15
"""At least this part of the PV is taken to be where the model does not show it."""


def compute_mean_predictions(first_phase: pd.DataFrame, classes: list[IndexArray]) -> FloatArray:
    """Return m: `predicted_m2`, scaled to the total of `aerial_m2` in each of `classes`."""
    weighted = first_phase[["aerial_m2", "predicted_m2"]].div(
        first_phase.first_phase_probability, 0
    )
    totals = weighted.groupby(classes).transform("sum")
    return np.asarray(first_phase.predicted_m2 * totals.aerial_m2 / totals.predicted_m2)


@dataclass(frozen=True)
class AerialTerms:
    """The regression on the predictions, with an element for each sampled roof."""

    detected_m2: FloatArray
    """The slope times a; 0 for a roof without a usable prediction."""
    mean_m2: FloatArray
    """The slope times m; 0 likewise."""

    @classmethod
    def from_slope(cls, sample: pd.DataFrame, slope: float) -> AerialTerms:
        if "aerial_mean_m2" not in sample:
            return cls(*np.zeros((2, len(sample))))
        terms = sample.aerial_m2.where(sample.aerial_mean_m2.notna()), sample.aerial_mean_m2
        return cls(*slope * np.nan_to_num(terms))

    @property
    def deviation_m2(self) -> FloatArray:
        return self.detected_m2 - self.mean_m2

    @property
    def detection_variance(self) -> FloatArray:
        return (_DETECTION_SD * self.detected_m2) ** 2

    def compute_undetected_m2(self, expected_m2: FloatArray) -> FloatArray:
        """Return the part of `expected_m2` that the predictions do not account for."""
        return np.maximum(expected_m2 - self.mean_m2, _MIN_UNDETECTED_FRACTION * expected_m2)


def fit_aerial_slope(sample: pd.DataFrame, residuals_m2: FloatArray) -> float:
    """Return the slope that minimises the variance that is left in `residuals_m2` of `sample`."""
    deviation_m2 = AerialTerms.from_slope(sample, 1).deviation_m2
    leverage = compute_variance_weights(sample)[1] * deviation_m2
    slope = safe_divide(leverage @ residuals_m2, leverage @ deviation_m2, 0)
    return float(np.clip(slope, *_SLOPE_RANGE))


def compute_variance_weights(sample: pd.DataFrame) -> tuple[FloatArray, FloatArray]:
    """Return the factors on each roof's squared residual, for the first and the second phase.

    Without an aerial wave they are 0 and w·(w − 1). With one, the waves have unlike residuals, so
    each wave's variance is summed apart. The first also has the variance of `expansion_factor` in
    the later waves' estimates, where no prediction reduces the residual.
    """
    fraction = np.asarray(sample.get("wave_fraction", 1))
    weight = get_own_weights(sample)
    first_phase_weight = fraction / get_first_phase_probabilities(sample)
    expansion = _get_unrated_fractions(sample) * (np.asarray(sample.weight) ** 2 - weight**2)
    first = weight * (first_phase_weight - fraction) + expansion
    return first, weight * (weight - first_phase_weight).clip(0)


def get_own_weights(sample: pd.DataFrame) -> FloatArray:
    return np.asarray(sample.weight * sample.get("own_weight_fraction", 1))


def get_random_weights(sample: pd.DataFrame) -> FloatArray:
    """Return the weights without the constant with which a roof counts in the later waves."""
    own_weight = get_own_weights(sample)
    return np.asarray(own_weight + _get_unrated_fractions(sample) * (sample.weight - own_weight))


def _get_unrated_fractions(sample: pd.DataFrame) -> FloatArray:
    return np.asarray(1 - 1 / sample.get("expansion_factor", 1))
