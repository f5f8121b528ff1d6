"""The effective date of an estimate, and its projection to a target date.

With weight w, observed area y, capture date tᵢ and annual growth rate g:

    effective date = Σ w·y·tᵢ / Σ w·y        F = Σ w·y·(1 + g)^(t − tᵢ) / Σ w·y

The projected total is F times the total as seen. Its interval holds for every g in the range.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from ..core.arrays import BoolArray, FloatArray, safe_divide
from ..core.dates import parse_date
from ..core.errors import InputError
from ..core.intervals import Z90, Interval, Quantity
from ..survey.unit_dates import DAYS_PER_YEAR, format_day_number, to_day_numbers

GROWTH_RATE_LIMITS = -0.5, 3.0
"""A stated annual rate outside these is taken for a percentage, or for a typo."""
MAX_HORIZON_YEARS = 10
"""The limit on the time between the effective date and the target date."""
MAX_UNIT_HORIZON_YEARS = 20
"""The same limit for each unit with PV, which catches a mistyped capture date."""
MAX_UNDATED_FRACTION = 0.5
"""With more of the panel area undated, the dated units cannot represent it."""


@dataclass(frozen=True)
class ProjectionRequest:
    date: str
    annual_growth: Quantity | None
    """The stated range with its midpoint; None if the review must measure the rate."""

    @classmethod
    def parse(
        cls, target_date: object, annual_growth_range: Sequence[float] | None
    ) -> ProjectionRequest | None:
        """Validate both options; return None if neither is set."""
        try:
            date = parse_date(target_date)
        except InputError as error:
            raise InputError(f"TARGET_DATE: {error}") from error
        growth = None if annual_growth_range is None else _parse_growth_range(annual_growth_range)
        if growth and not date:
            raise InputError(
                "ANNUAL_GROWTH_RANGE is given without TARGET_DATE. Give the date to project to, "
                "or leave both empty."
            )
        return cls(date, growth) if date else None


def _parse_growth_range(values: Sequence[float]) -> Quantity:
    example = "such as 0.3,0.5 for 30 to 50% a year"
    try:
        low, high = map(float, () if isinstance(values, str) else values)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"ANNUAL_GROWTH_RANGE is {values!r}. Give two numbers, {example}."
        ) from error
    minimum, maximum = GROWTH_RATE_LIMITS
    if not minimum <= low <= high <= maximum:
        raise InputError(
            f"ANNUAL_GROWTH_RANGE is {low:g},{high:g}. Give two fractions from {minimum:g} to "
            f"{maximum:g}, the lower first, {example}."
        )
    return Quantity(estimate=(low + high) / 2, low=low, high=high)


@dataclass(frozen=True)
class GrowthFactors:
    """The factor F of each area."""

    factor: Interval
    """Its limits are the extremes over the range of g and the dates that undated PV may have."""
    relative_sd: FloatArray
    """The error that the projection adds to that of the total as seen."""

    def recentre(self, factor: float) -> GrowthFactors:
        """Return `factor` with these relative limits, for estimates that hold the other error."""
        recentred = self.factor.scale(factor / self.factor.estimate)
        return GrowthFactors(recentred, np.zeros_like(self.relative_sd))

    def average_with(self, other: GrowthFactors, fraction: FloatArray) -> GrowthFactors:
        """Return the factors of areas that grow by these in `fraction`, and else by `other`."""
        own, rest = self.factor.scale(fraction), other.factor.scale(1 - fraction)
        factor = Interval(own.estimate + rest.estimate, own.low + rest.low, own.high + rest.high)
        sd = np.hypot(own.estimate * self.relative_sd, rest.estimate * other.relative_sd)
        return GrowthFactors(factor, sd / factor.estimate)

    def project(self, seen: Interval, constant: FloatArray | float = 0) -> Interval:
        """Return `seen` at the target date. Its part `constant` does not grow."""
        growing = np.clip(1 - safe_divide(constant, seen.estimate, 0), 0, 1)
        spread = np.exp(Z90 * self.relative_sd * growing)
        widened = seen * Interval(np.ones_like(spread), 1 / spread, spread)
        return Interval(
            widened.estimate * (1 + growing * (self.factor.estimate - 1)),
            widened.low * (1 + growing * (self.factor.low - 1)),
            widened.high * (1 + growing * (self.factor.high - 1)),
        )


@dataclass(frozen=True)
class DatedAreas:
    """The observed units behind an estimate. A `membership` matrix is areas by these units."""

    weight: FloatArray
    weighted_m2: FloatArray
    """w·y."""
    day: FloatArray
    """The capture date as a day number; NaN if it is unknown."""

    @property
    def is_dated(self) -> BoolArray:
        return ~np.isnan(self.day)

    @property
    def undated_fraction(self) -> float:
        """The fraction of the panel area without a capture date."""
        undated_m2 = self.weighted_m2[~self.is_dated].sum()
        return float(
            safe_divide(undated_m2, self.weighted_m2.sum(), float(not self.is_dated.any()))
        )

    def compute_effective_days(self, membership: sparse.csr_array) -> FloatArray:
        """Return the effective date of each area as a day number; NaN if no unit is dated."""
        return self._average(membership, self.day)

    def require_horizon(self, target_date: str) -> None:
        """Raise InputError unless the capture dates allow a projection to `target_date`."""
        if self.undated_fraction > MAX_UNDATED_FRACTION:
            raise InputError(
                f"TARGET_DATE needs capture dates, and {self.undated_fraction:.0%} of the panel "
                "area has none. Import the verdicts again with IMAGERY_DATE or IMAGERY_DATE_LAYER, "
                "give each quadrat its imagery_date, or leave TARGET_DATE empty."
            )
        target_day = _to_day_number(target_date)
        effective_day = self._average_all(self.day)
        if not abs(target_day - effective_day) <= MAX_HORIZON_YEARS * DAYS_PER_YEAR:
            raise InputError(
                f"TARGET_DATE {target_date} is more than {MAX_HORIZON_YEARS} years from the "
                f"imagery, of {format_day_number(effective_day)}. No growth rate holds for that "
                "long. Choose a nearer date."
            )
        is_distant = np.abs(target_day - self.day) > MAX_UNIT_HORIZON_YEARS * DAYS_PER_YEAR
        if len(days := self.day[is_distant & (self.weighted_m2 > 0)]):
            raise InputError(
                f"{len(days):,} ratings have a capture date, such as {format_day_number(days[0])}, "
                f"more than {MAX_UNIT_HORIZON_YEARS} years from TARGET_DATE {target_date}. Correct "
                "those dates, and import the verdicts again."
            )

    def compute_growth_factors(
        self, membership: sparse.csr_array, target_date: str, annual_growth: Quantity
    ) -> GrowthFactors:
        """Return F for each area. Undated PV takes the factor of the area's dated PV."""
        years = _count_years(self.day, _to_day_number(target_date))
        total_m2 = membership @ self.weighted_m2
        undated = safe_divide(membership @ (self.weighted_m2 * ~self.is_dated), total_m2, 0)
        limits = []
        for rate in (annual_growth["low"], annual_growth["estimate"], annual_growth["high"]):
            factors = (1 + rate) ** years
            dated = (1 - undated) * self._average(membership, factors)
            limits += [dated + undated * extreme(factors) for extreme in (np.nanmin, np.nanmax)]
        factors = (1 + annual_growth["estimate"]) ** years
        estimate = self._average(membership, factors)
        factor = Interval(estimate, np.min(limits, axis=0), np.max(limits, axis=0))
        return GrowthFactors(factor, self._compute_relative_sd(membership, factors, estimate))

    def compute_overall_factor(self, target_date: str, annual_growth: Quantity) -> float:
        """Return F over all units, at the estimate of `annual_growth`."""
        years = _count_years(self.day, _to_day_number(target_date))
        return self._average_all((1 + annual_growth["estimate"]) ** years)

    def compute_relative_factors(self, days: FloatArray, growth_factor: float) -> FloatArray:
        """Return f / F for units of the capture `days`, at any target date; 1 if undated."""
        reference_day = self._average_all(self.day)
        overall = self._average_all(growth_factor ** _count_years(self.day, reference_day))
        return np.nan_to_num(growth_factor ** _count_years(days, reference_day) / overall, nan=1)

    def _compute_relative_sd(
        self, membership: sparse.csr_array, factors: FloatArray, mean_factor: FloatArray
    ) -> FloatArray:
        """Return the relative error of each area's projection that the total as seen lacks.

        The sampling variance grows where old imagery gives few units a large factor f. An array
        that exists at the later date is seen at the earlier one with probability 1 / f, which
        adds w·y²·f·|f − 1| even in a census.
        """
        factors = np.nan_to_num(factors)
        squares = self.weighted_m2**2 * self.is_dated
        inverse_weight = safe_divide(1, np.maximum(self.weight, 1), 1)
        sampling = squares * (1 - inverse_weight)
        moments = [membership @ (sampling * factors**power) for power in range(3)]
        of_factor = moments[2] - 2 * mean_factor * moments[1] + mean_factor**2 * moments[0]
        covariance = mean_factor * moments[1] - mean_factor**2 * moments[0]
        of_growth = membership @ (squares * inverse_weight * factors * np.abs(factors - 1))
        variance = of_factor.clip(0) + 2 * covariance.clip(0) + of_growth
        dated_m2 = membership @ (self.weighted_m2 * self.is_dated)
        return safe_divide(np.sqrt(variance), mean_factor * dated_m2, 0)

    def _average(self, membership: sparse.csr_array, values: FloatArray) -> FloatArray:
        """Return the mean of `values` over each area's dated units, weighted by panel area.

        An area without dated PV takes the plain mean of its units, or else the overall mean.
        """
        mean = np.full(membership.shape[0], self._average_all(values))
        for weights in (self.is_dated.astype(float), self.weighted_m2 * self.is_dated):
            total = membership @ weights
            own = safe_divide(membership @ (weights * np.nan_to_num(values)), total)
            mean = np.where(total > 0, own, mean)
        return mean

    def _average_all(self, values: FloatArray) -> float:
        weights = self.weighted_m2 * self.is_dated
        weights = weights if weights.any() else self.is_dated.astype(float)
        return float(safe_divide(weights @ np.nan_to_num(values), weights.sum()))


def _count_years(days: FloatArray, target_day: float) -> FloatArray:
    """Return the years from `days` to `target_day`. Only units without PV exceed the limit."""
    years = (target_day - days) / DAYS_PER_YEAR
    return years.clip(-MAX_UNIT_HORIZON_YEARS, MAX_UNIT_HORIZON_YEARS)


def _to_day_number(iso_date: str) -> float:
    return float(to_day_numbers(pd.Series([iso_date]))[0])
