"""Ratio estimator of the fraction of the current panel area that is new since the baseline date.

With weight w, current area a and baseline area b, the new fraction g (Särndal, Swensson and
Wretman, 1992) and its Taylor-linearised variance V are:

    g = Σ w·(a − b) / Σ w·a        V = Σ w·(w − 1)·(a − b − g·a)² / (Σ w·a)²

The interval is Wilson's (1927) with V in place of the binomial variance, so its upper limit is
positive even if no sampled array is new. The added area is g times the current total, and growth is
g / (1 − g). No score enters g.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import brentq

from ..core.arrays import BoolArray, FloatArray, safe_divide
from ..core.intervals import Z90, Interval, Quantity
from ..core.size_bins import LARGE_ROOF_M2
from .area_estimates import SHARED_COVER_SD, get_estimate_errors
from .schema import GrowthSchema
from .unit_dates import DAYS_PER_YEAR, compute_mean_date, to_day_numbers

MIN_GROWTH_ROOFS = 20
"""Fewer roofs with panels and a baseline area give no estimate for the whole area."""
MIN_SMALL_AREA_ROOFS = 10
MIN_RESPONSE_RATE = 0.5
"""A wave is used if this fraction of its panel area has a baseline measurement."""
MIN_NEGATIVE_RESPONSE_RATE = 0.8
"""If fewer negatives have a baseline, it may have been recorded only where there were panels."""
_NONRESPONSE_RAMP = 0.05, 0.2
"""Between these rates of non-ignorable nonresponse, the interval widens to worst-case bounds."""
MIN_RATE_PERIOD_YEARS = 0.25
"""A shorter mean time between the two dates gives no annual rate."""
_LOG_RATE_GRID = np.linspace(-5, 5, 41)
"""The values of log(1 + annual rate) that bracket the solution."""


class GrowthSummary(TypedDict):
    added_m2: Quantity
    added_mwp: Quantity
    percent: Quantity | None
    """Growth relative to the baseline panel area; None if that may have been zero."""
    annual_rate: Quantity | None
    """The growth per year as a fraction; None without `percent`, or without both dates."""
    before_mwp: Quantity
    """Rooftop PV at the baseline date."""
    before_date: str | None
    date: str | None
    """Both dates are means weighted by the panel area at that date; None if no rating has one."""
    removals_seen: bool
    """If False, roofs that lost all their panels are missing from the estimate."""
    roofs: int
    """The number of roofs that have panels now and were measured on both dates."""
    blank_share: float
    """The fraction of the current panel area that has no baseline measurement."""
    measured_share: float
    """The fraction of the current roof area in the sampling frame of a wave with two dates."""
    revisit: bool
    """Whether the baseline comes from a previous visit to the same roofs."""


@dataclass(frozen=True)
class SignedInterval:
    """Estimates of either sign, with their 90% intervals."""

    estimate: FloatArray
    low: FloatArray
    high: FloatArray

    def multiply(self, factor: Interval, correlation: float = 0) -> SignedInterval:
        """Return the product with `factor`, combining each side's errors by the delta method."""
        estimate = self.estimate * factor.estimate
        at_low = self.estimate * factor.low
        at_high = self.estimate * factor.high
        correlations = correlation * np.sign(self.estimate)

        def combine(error: FloatArray, factor_error: FloatArray) -> FloatArray:
            error = error * factor.estimate
            return np.sqrt(error**2 + factor_error**2 + 2 * correlations * error * factor_error)

        below = combine(self.estimate - self.low, estimate - np.minimum(at_low, at_high))
        above = combine(self.high - self.estimate, np.maximum(at_low, at_high) - estimate)
        minimum = np.minimum(self.low * factor.low, self.low * factor.high)
        maximum = np.maximum(self.high * factor.low, self.high * factor.high)
        return SignedInterval(
            estimate, np.maximum(estimate - below, minimum), np.minimum(estimate + above, maximum)
        )

    def to_percent_of_baseline(self) -> SignedInterval:
        """Convert a new fraction to percent growth; NaN where the baseline may have been zero."""
        has_baseline = self.high < 1 - 1e-9
        values = self.estimate, self.low, self.high
        return SignedInterval(
            *(100 * safe_divide(value, (1 - value) * has_baseline) for value in values)
        )

    def get_quantity(self, index: int) -> Quantity:
        return Quantity(
            estimate=float(self.estimate[index]),
            low=float(self.low[index]),
            high=float(self.high[index]),
        )


@dataclass(frozen=True)
class PairedSample:
    """The clearly rated roofs of the waves that were measured on both dates."""

    roofs: pd.DataFrame
    """A table of `GrowthSchema`."""
    removals_seen: bool
    """Whether roofs without panels were also rated at the baseline date."""

    @classmethod
    def from_sample(cls, sample: pd.DataFrame) -> PairedSample | None:
        """Select the paired roofs of the weighted `sample`; return None if there are too few."""
        roofs = sample[sample.verdict != "unclear"]
        roofs = roofs.assign(current_m2=roofs.subsample_weight * roofs.observed_m2)
        weighted_m2 = (roofs.weight * roofs.current_m2).mask(roofs.is_ignorable, 0)
        responding_m2 = weighted_m2.mask(roofs.baseline_m2.isna(), 0)
        responding_m2 = responding_m2.groupby(roofs.wave).transform("sum")
        eligible_m2 = weighted_m2.groupby(roofs.wave).transform("sum")
        roofs = roofs[(responding_m2 > 0) & (responding_m2 >= MIN_RESPONSE_RATE * eligible_m2)]

        is_yes = roofs.verdict == "yes"
        responded = roofs.baseline_m2.notna()
        if (is_yes & responded).sum() < MIN_GROWTH_ROOFS:
            return None
        negatives = responded[~is_yes & ~roofs.is_ignorable]
        removals_seen = bool(negatives.sum() >= MIN_NEGATIVE_RESPONSE_RATE * len(negatives))
        if not removals_seen:
            responded &= is_yes
        roofs = GrowthSchema.add_to(
            roofs,
            current_m2=roofs.current_m2,
            added_m2=(roofs.current_m2 - roofs.baseline_m2).where(responded, 0),
            response_weight=_adjust_for_nonresponse(roofs, responded.to_numpy()),
            is_measured=is_yes & responded,
        )
        return cls(roofs, removals_seen)

    @property
    def nonresponse_fraction(self) -> float:
        """The fraction of the current panel area that has no baseline measurement."""
        weighted_m2 = self.roofs.weight * self.roofs.current_m2
        return float(weighted_m2[~self.roofs.is_measured].sum() / weighted_m2.sum())

    def estimate_new_fraction(self, membership: sparse.csr_array) -> SignedInterval:
        """Estimate g per row of `membership` (areas by roofs); NaN if it has too few roofs."""
        roofs = self.roofs
        weight = roofs.response_weight.to_numpy()
        current = roofs.current_m2.to_numpy()
        added = roofs.added_m2.to_numpy()
        count = membership @ roofs.is_measured.to_numpy(float)
        total = np.where(count >= MIN_SMALL_AREA_ROOFS, membership @ (weight * current), np.nan)
        fraction = safe_divide(membership @ (weight * added), total)

        variance_weight = _compute_variance_weights(weight, roofs.subsample_weight.to_numpy())
        squares = membership @ (variance_weight * current**2)
        residuals = membership @ (variance_weight * added**2)
        cross_products = membership @ (variance_weight * added * current)
        residuals += fraction**2 * squares - 2 * fraction * cross_products
        residuals += _compute_estimate_variance(roofs, membership, fraction)
        variance = residuals.clip(0) / total**2 * safe_divide(count, count - 1)
        # z² divided by Kish's effective sample size.
        inverse_n = Z90**2 * squares / total**2
        centre = fraction + inverse_n * (0.5 - fraction.clip(0, 1)) / (1 + inverse_n)
        half_width = np.sqrt(Z90**2 * variance + inverse_n**2 / 4) / (1 + inverse_n)

        missing_m2 = np.where(roofs.is_measured | roofs.is_ignorable, 0, roofs.weight * current)
        full_m2 = membership @ (roofs.weight.to_numpy() * current)
        missing = safe_divide(membership @ missing_m2, full_m2, 0)
        allowance = missing * np.interp(missing, _NONRESPONSE_RAMP, (0, 1))
        low = centre - half_width - allowance * fraction.clip(0)
        high = centre + half_width + allowance * (1 - fraction)
        if not (self.removals_seen or (added < 0).any()):
            low = low.clip(0)
        return SignedInterval(fraction, np.minimum(low, fraction), high.clip(fraction, 1))

    def compute_effective_dates(self) -> tuple[str | None, str | None]:
        """Return the baseline date and the current date, each weighted by its panel area."""
        roofs = self.roofs[self.roofs.response_weight > 0]
        return (
            compute_mean_date(roofs.baseline_date, roofs.response_weight * roofs.baseline_m2),
            compute_mean_date(roofs.imagery_date, roofs.response_weight * roofs.current_m2),
        )

    def estimate_annual_rate(self, new_fraction: Quantity) -> Quantity | None:
        """Return the rate r at which `new_fraction` g is new, given each roof's period Δ.

        It solves Σ w·a·(1 + r)^(−Δ) = (1 − g)·Σ w·a, for the estimate of g and both its limits.
        """
        roofs = self.roofs[self.roofs.is_measured]
        days = to_day_numbers(roofs.imagery_date) - to_day_numbers(roofs.baseline_date)
        weighted_m2 = (roofs.response_weight * roofs.current_m2).to_numpy()
        is_dated = ~np.isnan(days)
        if weighted_m2[is_dated].sum() <= MIN_RESPONSE_RATE * weighted_m2.sum():
            return None
        years = days[is_dated] / DAYS_PER_YEAR
        fractions = weighted_m2[is_dated] / weighted_m2[is_dated].sum()
        if fractions @ years < MIN_RATE_PERIOD_YEARS:
            return None
        limits = new_fraction["estimate"], new_fraction["low"], new_fraction["high"]
        estimate, low, high = (_solve_annual_rate(years, fractions, 1 - new) for new in limits)
        if np.isnan([estimate, low, high]).any():
            return None
        return Quantity(estimate=estimate, low=low, high=high)

    def estimate_error_correlation(self) -> float:
        """Return the correlation of the errors of g and of the total: maps tend to miss new PV."""
        roofs = self.roofs
        weight = roofs.weight.to_numpy()
        current = roofs.current_m2.to_numpy()
        is_known = (roofs.is_mapped | roofs.is_enumerated).to_numpy()
        predicted = roofs.predicted_m2.to_numpy()
        slope = safe_divide(weight @ (current * ~is_known), weight @ predicted, 0)
        total_error = current - np.where(is_known, roofs.mapped_area_m2, slope * predicted)
        fraction = roofs.response_weight @ roofs.added_m2 / (roofs.response_weight @ current)
        responded = (roofs.response_weight > 0).to_numpy()
        fraction_error = (roofs.added_m2.to_numpy() - fraction * current) * responded
        # In a quadrat the total comes from the map, and has no sampling error.
        total_error = np.where(roofs.is_enumerated, 0, total_error)
        variance_weight = weight * (weight - 1).clip(0)
        scale = np.sqrt((variance_weight @ total_error**2) * (variance_weight @ fraction_error**2))
        return float(safe_divide(variance_weight @ (total_error * fraction_error), scale, 0))


def _compute_estimate_variance(
    roofs: pd.DataFrame, membership: sparse.csr_array, fraction: FloatArray
) -> FloatArray:
    """Return what points and covers add to the variance of Σ w·(a − b − g·a), with g = `fraction`.

    A marked baseline is a fraction of a, and shares its error. A previous visit has its own.
    """
    weight = roofs.response_weight.to_numpy()
    sd_m2, judged_m2 = get_estimate_errors(roofs)
    last_sd_m2, last_judged_m2 = get_estimate_errors(roofs, "last_")
    slope = safe_divide(roofs.added_m2.to_numpy(), roofs.current_m2.to_numpy(), 0)
    slope = np.where(pd.notna(roofs.get("last_pv_m2")), 1, slope)
    variance = weight * roofs.subsample_weight.to_numpy() * sd_m2**2
    judged_m2 = weight * roofs.subsample_weight.to_numpy() * judged_m2
    independent = membership @ (variance * slope**2 + weight * last_sd_m2**2)
    independent += fraction**2 * (membership @ variance) - 2 * fraction * (
        membership @ (variance * slope)
    )
    shared = (membership @ (judged_m2 * slope) - fraction * (membership @ judged_m2)) ** 2
    shared += (membership @ (weight * last_judged_m2)) ** 2
    return np.asarray(independent + SHARED_COVER_SD**2 * shared)


def _solve_annual_rate(years: FloatArray, fractions: FloatArray, old_fraction: float) -> float:
    """Return r with Σ `fractions`·(1 + r)^(−`years`) = `old_fraction`; NaN if there is none."""

    def compute_excess(log_rate: float) -> float:
        return float(fractions @ np.exp(np.clip(-log_rate * years, -50, 50)) - old_fraction)

    is_above = np.array(list(map(compute_excess, _LOG_RATE_GRID))) > 0
    crossings = np.flatnonzero(is_above[:-1] & ~is_above[1:])
    if old_fraction < 1e-9 or not len(crossings):
        return np.nan
    bracket = _LOG_RATE_GRID[crossings[0] : crossings[0] + 2]
    return float(np.expm1(brentq(compute_excess, *bracket)))


def _adjust_for_nonresponse(roofs: pd.DataFrame, responded: BoolArray) -> FloatArray:
    """Return weights after a weighting-class adjustment by verdict and roof size."""
    is_yes = (roofs.verdict == "yes").to_numpy()
    is_large = (roofs.roof_area_m2 >= LARGE_ROOF_M2).to_numpy()
    weighted_m2 = roofs.weight.to_numpy() * np.where(is_yes, roofs.current_m2, roofs.roof_area_m2)
    weight = roofs.weight.to_numpy() * responded
    for same_verdict in (is_yes, ~is_yes):
        classes = [same_verdict & is_large, same_verdict & ~is_large]
        if not all(responded[members].any() for members in classes):
            classes = [same_verdict]
        for members in classes:
            responding_m2 = weighted_m2[members & responded].sum()
            weight[members] *= safe_divide(weighted_m2[members].sum(), responding_m2, 0)
    return np.asarray(weight)


def _compute_variance_weights(weight: FloatArray, subsample_weight: FloatArray) -> FloatArray:
    """Return w·(w − 1), plus a second-phase term for negatives subsampled for re-rating."""
    second_phase = safe_divide(subsample_weight - 1, subsample_weight, 0).clip(0)
    return np.asarray(weight * ((weight - 1).clip(0) + second_phase))
