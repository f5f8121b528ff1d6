"""The total of a roof sample, and its division between the current map and the estimation units.

The regression uses only the map from before the draw. What was mapped since then moves PV from the
unmapped to the mapped part of the same total, and raises the total only if it exceeds it, or lies
on a roof that the reviewers could not see.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from ..core.arrays import BoolArray, FloatArray, safe_divide
from ..core.intervals import Interval
from ..core.size_bins import SIZE_CLASSES, get_size_bin
from ..geometry.km_grid import get_square_centres
from ..survey import greg_estimator
from ..survey.area_estimates import SHARED_COVER_SD, get_estimate_errors
from ..survey.greg_estimator import GregEstimate
from ..survey.verdict_errors import correct_verdict_errors
from .aerial_auxiliary import AerialMap
from .domain_estimate import (
    TRACING_SD,
    UNCHECKED_SD,
    AreaEffects,
    DomainEstimate,
    ObservedRoofSchema,
)
from .quadrat_domain import MAP_SHRINKAGE, observe_quadrats
from .quadrat_estimator import QuadratCalibration
from .small_area_model import compute_pseudo_counts
from .units import BIN_COUNT, GROUP_COUNT, UNSCORED, Aggregates, Units

if TYPE_CHECKING:
    from .weighted_sample import WeightedSample

_MISS_RATE = 0.05
"""A no outside the second-phase subsample keeps this fraction of its prediction."""
_NEIGHBOURHOOD_SQUARES = 9
"""The number of nearest squares over which the completeness of later mapping is assessed."""


@dataclass(frozen=True)
class ReviewEstimate:
    """What a roof sample gives on the units that it covers."""

    greg: GregEstimate
    """Its areas, except `by_size_m2`, are those that the current map lacks."""
    domain: DomainEstimate
    units: Units
    """The units, with their mapped PV on roofs multiplied by `map_factor`."""
    map_factor: float
    """Observed over mapped area, if the review shows that the map overstates it, and else 1."""
    map_margin_m2: FloatArray | None
    """The error margin of each unit's mapped area, if the map is corrected."""
    has_later_pv: bool
    """Whether the mapped area has changed since the draw."""

    @classmethod
    def fit(
        cls,
        weighted: WeightedSample,
        aggregates: Aggregates,
        calibration: QuadratCalibration | None,
    ) -> ReviewEstimate:
        """Apply the GREG estimator to `weighted`, and allocate its total to the covered units."""
        sample, mask = weighted.sample, weighted.is_covered
        units, at_draw = aggregates.units, aggregates.at_draw
        known_at_draw_m2, margin_m2 = at_draw.known_m2, None
        if ratio_at_draw := greg_estimator.estimate_map_ratio(sample):
            checked_m2 = at_draw.checkable_m2 * mask
            known_at_draw_m2 = known_at_draw_m2 - (1 - ratio_at_draw.estimate) * checked_m2
            margin_m2 = ratio_at_draw.upper_margin * checked_m2
            observed_m2 = sample.subsample_weight * sample.observed_m2
            sample = sample.assign(
                mapped_area_m2=sample.mapped_area_m2.mask(sample.is_mapped, observed_m2)
            )
        greg, sample, slopes = _regress_on_draw_state(
            sample, aggregates, mask, weighted.skipped_fraction
        )

        # People may have corrected the map on the sampled roofs alone, so the lower ratio applies.
        ratios = filter(None, [ratio_at_draw, _estimate_current_map_ratio(weighted.sample)])
        if ratio := min(ratios, key=lambda each: float(each.estimate), default=None):
            units = correct_mapped_pv(units, mask, float(ratio.estimate))
        later_m2 = units.known_on_roofs_m2 - known_at_draw_m2
        later_m2 = later_m2 + at_draw.later_site_roof_m2 * _estimate_later_site_cover(sample)
        factor = float(ratio.estimate) if ratio else 1
        later_total_m2 = units.sum_total(later_m2 * mask)
        if ratio and later_total_m2 > greg.unmapped_m2.estimate:
            margin_m2 = ratio.upper_margin * units.checkable_m2 * mask
        unseen_m2 = _sum_unseen_later_pv(weighted.sample, slopes, factor)
        remainder = _subtract_later_pv(greg, later_total_m2 - unseen_m2)
        if not units.sum_total((units.buildings - units.in_quadrats) * mask):  # a census since
            remainder = replace(remainder, unmapped_m2=Interval.from_margins(0))

        unit_slopes = slopes * mask[:, None]
        roofs = sample[sample.verdict != "unclear"]
        aerial = AerialMap.from_first_phases(weighted.first_phases, slopes, greg.aerial_slope)
        observations = _observe_sample(aerial.apply_to_sample(roofs[~roofs.is_mapped]), slopes)
        if calibration:
            quadrats = observe_quadrats(calibration, has_own_intercept=True)
            observations = pd.concat([observations, quadrats])
        roofs = _measure_roofs(roofs[roofs.current_predicted_m2 > 0])
        unobserved, observed_m2, variance = _split_observed_roofs(roofs, aggregates)
        unobserved, excess_m2 = aerial.apply_to_units(unobserved, aggregates, roofs.index)
        domain = DomainEstimate.fit(remainder.unmapped_m2, unobserved, unit_slopes, observations)
        domain = replace(
            domain,
            get_effects=cache(
                partial(_discount_mapped_areas, domain, aggregates, sample.index, greg, mask)
            ),
            observed_m2=observed_m2,
            measurement_variance=variance,
            observed_roofs=roofs,
            aerial_excess_m2=excess_m2,
            is_sampled=True,
        )
        return cls(remainder, domain, units, factor, margin_m2, bool(later_total_m2))

    @property
    def by_size_m2(self) -> Interval:
        """The unmapped area by size class. Later mapping changes the estimates, not the errors."""
        at_draw = self.greg.by_size_m2
        if not self.has_later_pv:
            return at_draw
        area_m2 = self.domain.by_size_m2[self.units.square_rows].sum(axis=0) @ SIZE_CLASSES
        return Interval.from_margins(area_m2, at_draw.lower_margin, at_draw.upper_margin)


def _regress_on_draw_state(
    sample: pd.DataFrame, aggregates: Aggregates, unit_mask: BoolArray, skipped_fraction: float
) -> tuple[GregEstimate, pd.DataFrame, FloatArray]:
    """Return the PV that was unmapped at the draw, the corrected `sample`, and the slopes."""
    # Scale the prior of unscored roofs to the level of the scores, so that one slope fits both.
    with_scores, without_scores = aggregates.size_sums.scored_m2.sum(axis=0)
    is_unscored = np.arange(GROUP_COUNT) // BIN_COUNT == UNSCORED
    scale = np.where(is_unscored, safe_divide(with_scores, without_scores, 1), 1)
    predicted_m2 = aggregates.at_draw.predicted_m2 * unit_mask[:, None]
    frame_m2 = predicted_m2[aggregates.units.square_rows].sum(axis=0) * scale
    rescaled = sample.assign(predicted_m2=sample.predicted_m2 * scale[sample.group])
    rescaled = correct_verdict_errors(rescaled)
    total = GregEstimate.from_sample(rescaled, frame_m2, skipped_fraction)
    slopes = total.slopes * scale if total.slopes.any() else scale * 1e-12
    return total, rescaled.assign(predicted_m2=sample.predicted_m2), slopes


def _estimate_current_map_ratio(sample: pd.DataFrame) -> Interval | None:
    """Return observed / mapped area on the roofs that are mapped now, if significantly below 1."""
    is_untraced = (sample.verdict == "yes") & sample.pv_m2.isna()
    current = sample.assign(
        is_mapped=sample.is_currently_mapped,
        mapped_area_m2=sample.current_mapped_m2,
        observed_m2=sample.observed_m2.mask(is_untraced, sample.current_mapped_m2),
    )
    return greg_estimator.estimate_map_ratio(current)


def _sum_unseen_later_pv(sample: pd.DataFrame, slopes: FloatArray, map_factor: float) -> float:
    """Return the PV mapped since the draw on unclear roofs, beyond what `slopes` predict there.

    The sample's total holds only that prediction for these roofs.
    """
    roofs = sample[sample.verdict == "unclear"]
    later_m2 = map_factor * (roofs.current_mapped_m2 - roofs.mapped_area_m2)
    return float((later_m2 - slopes[roofs.group] * roofs.predicted_m2).clip(0).sum())


def _estimate_later_site_cover(sample: pd.DataFrame) -> float:
    """Return the PV cover of the footprints in solar parks that were mapped after the draw.

    The sample's total includes that PV, and the parks' outlines now count it instead.
    """
    roofs = sample[sample.in_later_site & (sample.verdict != "unclear")]
    return float(safe_divide(roofs.observed_m2.sum(), roofs.roof_area_m2.sum(), 0))


def correct_mapped_pv(units: Units, unit_mask: BoolArray, factor: float) -> Units:
    """Return `units` with the mapped PV on the roofs in `unit_mask` multiplied by `factor`."""
    excess_m2 = (1 - factor) * units.checkable_m2 * unit_mask
    excess_fraction = np.minimum(safe_divide(excess_m2, units.known_m2[:, 0], 0), 1)
    retained = np.column_stack([1 - excess_fraction, np.ones(len(units))])
    return replace(
        units,
        known_on_roofs_m2=units.known_on_roofs_m2 - excess_m2,
        mapped_m2=units.mapped_m2 * retained,
        candidates_m2=units.candidates_m2 * retained,
    )


def _subtract_later_pv(greg: GregEstimate, later_m2: float) -> GregEstimate:
    """Subtract `later_m2`, the net area mapped since the draw, from the areas of `greg`."""
    return replace(
        greg,
        unmapped_m2=greg.unmapped_m2.subtract_known(later_m2),
        later_mapped_m2=later_m2,
        if_unclear_are_no_m2=max(greg.if_unclear_are_no_m2 - later_m2, 0),
        if_unclear_are_yes_m2=max(greg.if_unclear_are_yes_m2 - later_m2, 0),
    )


def _discount_mapped_areas(
    domain: DomainEstimate,
    aggregates: Aggregates,
    sampled: pd.Index,
    greg: GregEstimate,
    unit_mask: BoolArray,
) -> AreaEffects:
    """Allocate less of `domain` where much was mapped after the draw, beyond the `sampled` roofs.

    The area effects describe the PV that was unmapped at the draw, which is the total of `greg`.
    """
    units, at_draw, effects = aggregates.units, aggregates.at_draw, domain.get_effects()
    links = aggregates.sample_units[aggregates.sample_units.roof.isin(sampled)]
    sampled_m2 = np.bincount(links.unit, links.current_mapped_m2 - links.mapped_area_m2, len(units))
    later_m2 = (units.known_on_roofs_m2 - at_draw.known_m2 - sampled_m2) * unit_mask
    later_m2 = later_m2[units.square_rows].clip(0)
    if later_m2.sum() < 1:
        return effects
    expected_m2 = (at_draw.predicted_m2 * effects.slopes).sum(axis=1)[units.square_rows]
    expected_m2 *= safe_divide(float(greg.unmapped_m2.estimate), expected_m2.sum(), 0)
    lon, lat = get_square_centres(units.square_keys)
    points = np.column_stack([lon * np.cos(np.radians(lat.mean())), lat])
    ranks = np.arange(min(_NEIGHBOURHOOD_SQUARES, len(points))) + 1
    nearest = KDTree(points).query(points, ranks)[1]
    completeness = safe_divide(later_m2[nearest].sum(axis=1), expected_m2[nearest].sum(axis=1), 1)
    remaining = (1 - completeness).clip(0)
    pooled = max(safe_divide(remaining @ expected_m2, expected_m2.sum(), 1), 1e-6)
    factor = ((1 - MAP_SHRINKAGE) * remaining / pooled + MAP_SHRINKAGE)[units.square_index, None]
    return AreaEffects(effects.model, effects.slopes * factor, effects.expected_m2 * factor)


def _observe_sample(roofs: pd.DataFrame, slopes: FloatArray) -> pd.DataFrame:
    """Return the PV on `roofs` and its prediction by square, as `ObservationSchema`."""
    expected = slopes[roofs.group] * roofs.predicted_m2.to_numpy()
    variance = greg_estimator.compute_model_variance(expected, roofs.array_m2.to_numpy())
    observed = greg_estimator.compute_unmapped_m2(roofs)
    counts = compute_pseudo_counts(roofs.square.to_numpy(), observed, expected, variance)
    lon, lat = get_square_centres(counts.square.to_numpy())
    return counts.assign(lon=lon, lat=lat, has_own_intercept=False)


def _measure_roofs(roofs: pd.DataFrame) -> pd.DataFrame:
    is_included = roofs.subsample_weight > 0
    unmapped_m2 = (roofs.observed_m2.where(is_included, 0) - roofs.current_mapped_m2).clip(0)
    is_unchecked = roofs.is_unconfirmed | roofs.pv_m2.isna()
    replaced_fraction = np.where(is_included, 1, 1 - _MISS_RATE)
    sd_m2, judged_m2 = get_estimate_errors(roofs)
    tracing_m2 = unmapped_m2 * np.where(is_unchecked, UNCHECKED_SD, TRACING_SD)
    return ObservedRoofSchema.add_to(
        roofs[["group", "roof_area_m2"]],
        unmapped_m2=unmapped_m2,
        error_m2=np.sqrt(tracing_m2**2 + sd_m2**2 + (SHARED_COVER_SD * judged_m2) ** 2),
        replaced_fraction=replaced_fraction,
        replaced_m2=replaced_fraction * roofs.current_predicted_m2,
    )


def _split_observed_roofs(
    observed_roofs: pd.DataFrame, aggregates: Aggregates
) -> tuple[Units, FloatArray, FloatArray]:
    """Return the units without the predictions of `observed_roofs`; then their PV, and variance."""
    units = aggregates.units
    links = aggregates.sample_units[aggregates.sample_units.roof.isin(observed_roofs.index)]
    roofs = observed_roofs.loc[links.roof]
    unit = links.unit.to_numpy()
    predicted = units.predicted_m2.copy()
    np.subtract.at(predicted, (unit, roofs.group), roofs.replaced_m2.to_numpy())
    variance = units.roof_variance.copy()
    replaced_variance = roofs.replaced_fraction.to_numpy() * links.roof_variance.to_numpy()
    np.subtract.at(variance, (unit, roofs.group), replaced_variance)
    remains = predicted > 1e-6
    rest = replace(
        units, predicted_m2=predicted * remains, roof_variance=variance.clip(0) * remains
    )
    observed_m2 = np.zeros((len(units), BIN_COUNT))
    size_bin = get_size_bin(roofs.roof_area_m2.to_numpy())
    np.add.at(observed_m2, (unit, size_bin), roofs.unmapped_m2.to_numpy())
    return rest, observed_m2, np.bincount(unit, roofs.error_m2.to_numpy() ** 2, len(units))
