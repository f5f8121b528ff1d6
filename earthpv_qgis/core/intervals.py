"""Estimates with 90% intervals, and how independent ones combine.

The lower and upper margins propagate separately, which preserves skew: they add in quadrature in
a sum, and on the log scale in a product.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaincinv, ndtri

from .arrays import FloatArray, safe_divide

Z90 = float(ndtri(0.95))
_Floats = FloatArray | float


class Quantity(TypedDict):
    """An estimate with its 90% interval."""

    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class Interval:
    """A non-negative estimate with its 90% interval, or an array of them."""

    estimate: FloatArray
    low: FloatArray
    high: FloatArray

    @classmethod
    def from_margins(cls, estimate: ArrayLike, lower: _Floats = 0, upper: _Floats = 0) -> Interval:
        value = np.asarray(estimate, float)
        return cls(value, np.maximum(value - lower, 0), value + upper)

    @classmethod
    def from_replicates(cls, replicates: FloatArray) -> Interval:
        """Return the percentile interval of `replicates`, whose first row is the point estimate."""
        low, high = np.quantile(replicates[1:], [0.05, 0.95], axis=0)
        return cls(replicates[0], np.minimum(low, replicates[0]), np.maximum(high, replicates[0]))

    @classmethod
    def from_gamma(cls, mean: ArrayLike, variance: ArrayLike) -> Interval:
        """Return the 90% interval of the gamma distribution with this `mean` and `variance`."""
        value = np.asarray(mean, float)
        shape = np.clip(safe_divide(value**2, variance, np.inf), 0.02, 1e14)
        low = value * gammaincinv(shape, 0.05) / shape
        high = value * gammaincinv(shape, 0.95) / shape
        return cls(value, low, np.maximum(high, value))

    @classmethod
    def from_lognormal(cls, median: float, range_90: tuple[float, float]) -> Interval:
        """Return an interval around `median` with the same relative width as `range_90`."""
        factor = np.sqrt(range_90[1] / range_90[0])
        return cls(np.asarray(median), median / factor, median * factor)

    @property
    def lower_margin(self) -> FloatArray:
        return self.estimate - self.low

    @property
    def upper_margin(self) -> FloatArray:
        return self.high - self.estimate

    def __add__(self, other: Interval) -> Interval:
        return Interval.from_margins(
            self.estimate + other.estimate,
            np.hypot(self.lower_margin, other.lower_margin),
            np.hypot(self.upper_margin, other.upper_margin),
        )

    def __mul__(self, factor: Interval) -> Interval:
        estimate = self.estimate * factor.estimate
        down = np.log(safe_divide(self.estimate, self.low, np.inf))
        up = np.log(safe_divide(self.high, self.estimate, 1))
        low = estimate / np.exp(np.hypot(down, np.log(factor.estimate / factor.low)))
        high = estimate * np.exp(np.hypot(up, np.log(factor.high / factor.estimate)))
        return Interval(estimate, low, np.maximum(high, self.high * factor.estimate))

    def __getitem__(self, index: int) -> Interval:
        return Interval(self.estimate[index], self.low[index], self.high[index])

    def recentre(self, estimate: ArrayLike) -> Interval:
        """Return an interval of the same relative width around `estimate`."""
        scale = safe_divide(estimate, self.estimate, 1)
        return Interval.from_margins(estimate, self.lower_margin * scale, self.upper_margin * scale)

    def subtract_known(self, known: float) -> Interval:
        """Return the part of this total beyond `known`, which is a lower bound of it.

        Where `known` exceeds the estimate it may still be incomplete, so half of the upper margin
        remains.
        """
        estimate = np.maximum(self.estimate - known, 0)
        upper_margin = np.maximum(self.high - known - estimate, self.upper_margin / 2)
        return Interval.from_margins(estimate, self.lower_margin, upper_margin)

    def scale(self, factor: _Floats) -> Interval:
        """Multiply by a `factor` that has no uncertainty."""
        return Interval(self.estimate * factor, self.low * factor, self.high * factor)

    def to_dict(self) -> Quantity:
        return {"estimate": float(self.estimate), "low": float(self.low), "high": float(self.high)}
