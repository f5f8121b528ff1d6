"""The unmapped PV on footprints by estimation unit: area effects, benchmarked to a total."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from ..core.arrays import FloatArray, safe_divide
from ..core.intervals import Interval
from ..geometry.km_grid import get_square_centres
from ..survey.schema import Schema
from .small_area_model import SmallAreaModel
from .units import BIN_COUNT, Units

TRACING_SD, UNCHECKED_SD = 0.1, 0.5
"""The relative error of a confirmed trace, and of a yes that is untraced or unconfirmed."""
_SMALLEST_ARRAY_M2 = 5.0
_BORDER_FRACTION = 0.25
"""Adoption can jump at a district's border, which the smooth field cannot follow at any sample
size. So this fraction of the regional variance always remains."""


class ObservedRoofSchema(Schema):
    """The rated roofs without mapped PV, by their index in the sample."""

    unmapped_m2: float
    """The observed panel area beyond the map."""
    error_m2: float
    """The standard error of `unmapped_m2`."""
    replaced_fraction: float
    replaced_m2: float
    """The part of the roof's prediction that `unmapped_m2` replaces."""


@dataclass(frozen=True)
class AreaEffects:
    model: SmallAreaModel
    slopes: FloatArray
    """The factor from the predictions to `expected_m2`, by unit and group."""
    expected_m2: FloatArray
    """The panel area on unobserved roofs before benchmarking, by unit and size bin."""


@dataclass(frozen=True)
class DomainEstimate:
    """Unmapped PV by unit on the domain of one estimator, benchmarked to that estimator's total.

    This is ratio benchmarking (Rao and Molina, 2015). A small area's estimate is observed m² +
    scale · Σ effect · predicted m², where one scale makes the estimates sum to the total.
    """

    total_m2: Interval
    units: Units
    get_effects: Callable[[], AreaEffects]
    """Fits the effects on its first call. A sample's total does not need them."""
    observed_m2: FloatArray
    """The panel area on the sampled roofs, by unit and size bin."""
    measurement_variance: FloatArray
    observed_roofs: pd.DataFrame | None = None
    """See `ObservedRoofSchema`. None unless a roof sample observes the domain."""
    aerial_excess_m2: pd.Series | None = None
    """What the aerial model adds to the prediction of each unobserved roof, by footprint hash."""
    is_sampled: bool = False
    """Whether a probability sample observes the area effects, and not only sited quadrats."""

    @classmethod
    def fit(
        cls, total_m2: Interval, units: Units, slopes: FloatArray, observations: pd.DataFrame
    ) -> DomainEstimate:
        """Fit area effects to `observations`, and apply them and `slopes` to the predictions."""

        def fit_effects() -> AreaEffects:
            lon, lat = get_square_centres(units.square_keys)
            squares = pd.DataFrame({"square": units.square_keys, "lon": lon, "lat": lat})
            model = SmallAreaModel.fit(squares, observations)
            scaled = slopes * model.predict_effects()[units.square_index, None]
            expected = (units.predicted_m2 * scaled).reshape(len(units), -1, BIN_COUNT).sum(axis=1)
            return AreaEffects(model, scaled, expected)

        no_observations = np.zeros((len(units), BIN_COUNT)), np.zeros(len(units))
        return cls(total_m2, units, cache(fit_effects), *no_observations)

    @cached_property
    def scales(self) -> tuple[float, float]:
        """The scales of expected and of observed area. The second is 1 unless the first is 0."""
        total = float(self.total_m2.estimate)
        expected = self.units.sum_total(self.get_effects().expected_m2)
        observed = self.units.sum_total(self.observed_m2)
        if expected > 0 and total >= observed:
            return (total - observed) / expected, 1.0
        return 0.0, float(safe_divide(total, observed, 0))

    @cached_property
    def by_size_m2(self) -> FloatArray:
        """The estimate by unit and size bin."""
        return self.scales[0] * self.get_effects().expected_m2 + self.scales[1] * self.observed_m2

    def compute_roof_rates(self, units: Units) -> FloatArray:
        """Return the factor on the predictions of `units` that gives their unobserved roofs' PV.

        Blocks observe no single roof, so their PV is shared among all roofs of the unit.
        """
        rates = self.scales[0] * self.get_effects().slopes
        if self.observed_roofs is not None:
            return rates
        observed_m2 = self.scales[1] * self.observed_m2.sum(axis=1)
        observed_rate = safe_divide(observed_m2, units.predicted_m2.sum(axis=1), 0)
        unobserved = safe_divide(self.units.predicted_m2, units.predicted_m2, 1)
        return rates * unobserved + observed_rate[:, None]

    @cached_property
    def _unobserved_moments(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The mean, variance and covariance with the total of each unit's unobserved PV."""
        units, effects = self.units, self.get_effects()
        expected = effects.expected_m2.sum(axis=1)
        # If the sample found no PV, the mean follows from the upper limit of the total.
        min_scale = safe_divide(self.total_m2.upper_margin / 3, units.sum_total(expected), 0)
        scale = max(self.scales[0], float(min_scale))
        mean = scale * expected
        variance = scale * (units.roof_variance * effects.slopes).sum(axis=1)
        by_square = effects.model.compute_covariance(mean[units.square_rows])
        return mean, variance, mean * by_square[units.square_index] + variance

    @property
    def model_variance(self) -> float:
        """The variance of the total under the small-area model alone."""
        return self.units.sum_total(self._unobserved_moments[2])

    def estimate_small_areas(self, membership: sparse.csr_array) -> Interval:
        """Estimate the small area of each row of `membership`.

        Its error is its regression on the total's error, plus its error given the total.
        """
        estimate = membership @ self.by_size_m2.sum(axis=1)
        if not self.model_variance:
            return self.total_m2.recentre(estimate)
        mean, variance, covariance = self._unobserved_moments
        unobserved = membership @ mean
        by_square = membership.multiply(mean) @ self.units.square_indicator
        field_variance = self.get_effects().model.compute_variance(sparse.csr_array(by_square))
        with_total = membership @ covariance
        loading = safe_divide(with_total, self.model_variance, 0).clip(0)
        conditional = (field_variance + membership @ variance - loading * with_total).clip(0)
        # The field is linear in logs, and its exponential spreads a little more.
        conditional *= 1 + np.minimum(safe_divide(field_variance, unobserved**2, 0), 1) / 2
        if self.is_sampled:
            complement = 1 - safe_divide(unobserved, self.units.sum_total(mean), 1)
            border_variance = _BORDER_FRACTION * self.get_effects().model.variances[1]
            conditional += border_variance * (unobserved * complement) ** 2
        spread = Interval.from_gamma(unobserved, conditional)
        # Given the total, a small area's measurement error is offset in the others.
        error = membership @ self.measurement_variance
        error *= 1 - safe_divide(error, self.units.sum_total(self.measurement_variance), 0)
        observed = Interval.from_gamma(membership @ self.observed_m2.sum(axis=1), error.clip(0))
        below = np.hypot(spread.lower_margin, loading * self.total_m2.lower_margin)
        above = np.hypot(spread.upper_margin, loading * self.total_m2.upper_margin)
        margins = np.hypot(below, observed.lower_margin), np.hypot(above, observed.upper_margin)
        interval = Interval.from_margins(estimate, *margins)
        low = np.where(interval.low < np.minimum(_SMALLEST_ARRAY_M2, estimate / 2), 0, interval.low)
        return Interval(estimate, low, interval.high)
