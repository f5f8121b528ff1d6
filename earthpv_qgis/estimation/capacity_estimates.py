"""Capacity estimates for the whole area and for any small area, as sums over estimation units."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from ..core.arrays import FloatArray, safe_divide
from ..core.enums import SITE_KWP_PER_M2, SITE_KWP_RANGE
from ..core.intervals import Z90, Interval
from ..survey.audit import AuditFactor
from .blocks.off_footprint import OffFootprintEstimate
from .domain_estimate import DomainEstimate
from .units import BIN_COUNT, Units

SITE_MW_PER_M2 = Interval.from_lognormal(SITE_KWP_PER_M2 / 1000, SITE_KWP_RANGE)
COMPLETE_COVERAGE = 0.995
"""An estimate that covers less of the roof area than this is not the area's total."""


@dataclass(frozen=True)
class CapacityEstimates:
    """The estimates for one area, or for several along a first axis."""

    best_mwp: Interval
    rooftop_mwp: Interval
    """The capacity on and beside buildings."""
    ground_mwp: Interval
    """The mapped capacity on open ground, and all unmapped capacity off the footprints."""
    off_footprint_mwp: Interval
    total_pv_area_m2: Interval
    """All panel area. A ground site counts as the panel area that has its capacity."""
    pv_area_m2: Interval
    """The part on and beside buildings."""
    off_footprint_m2: Interval
    """The rest, of which only the known PV counts unless blocks estimate it."""
    unmapped_off_footprint_m2: Interval
    mapped_mwp: Interval
    candidates_mwp: Interval
    sum_unmapped_m2: Callable[[], FloatArray]
    """Returns the unmapped panel area on the roofs of each size bin, from the area effects."""
    measured_fraction: FloatArray
    """The fraction of the roof area on which unmapped PV is estimated."""


@dataclass(frozen=True)
class CapacityModel:
    """Known PV plus estimated unmapped PV by unit, from which any area's capacity follows."""

    units: Units
    domains: list[DomainEstimate]
    """The estimates of the PV on footprints, on disjoint sets of units."""
    measured_roof_m2: FloatArray
    mw_per_m2: Interval
    map_margin_m2: FloatArray | None = None
    """The error margin of each unit's mapped area, if a review has corrected the map."""
    off_footprint: OffFootprintEstimate | None = None
    joint_m2: Interval | None = None
    """An interval with the margins of all unmapped PV, if its parts are not independent."""
    tracing_sd: float = 0
    """The relative error of `units.traced_m2`."""

    def apply_audit(self, audit: AuditFactor) -> CapacityModel:
        """Return this model with the factor and the error of `audit` on `units.traced_m2`."""
        sd = float(np.sqrt(audit.variance))
        units = self.units.scale_traced_pv(audit.factor)
        return replace(self, units=units, tracing_sd=sd / audit.factor)

    @cached_property
    def total(self) -> CapacityEstimates:
        membership = self.units.total_membership.toarray()[0]
        off = self.off_footprint.total_m2 if self.off_footprint else None
        return self._estimate(membership, [d.total_m2 for d in self.domains], off, self.joint_m2)

    @property
    def covers_roofs(self) -> bool:
        """Whether the unmapped PV on all footprints is estimated."""
        return bool(self.total.measured_fraction >= COMPLETE_COVERAGE)

    @property
    def covers_land(self) -> bool:
        """Whether the unmapped PV off the footprints is estimated in all of the area."""
        return bool(self.off_footprint and self.off_footprint.is_measured)

    @property
    def is_complete(self) -> bool:
        """Whether the estimate is the area's total."""
        return self.covers_roofs and self.covers_land

    @cached_property
    def unit_mwp(self) -> FloatArray:
        off_m2 = self.off_footprint.by_unit_m2 if self.off_footprint else 0
        unmapped_m2 = Interval.from_margins(self._unmapped_m2.sum(axis=1) + off_m2)
        return self._convert_to_mwp(self.units.known_m2, unmapped_m2).estimate

    @cached_property
    def _unmapped_m2(self) -> FloatArray:
        """The unmapped panel area on footprints, by unit and size bin."""
        zeros = np.zeros((len(self.units), BIN_COUNT))
        return sum((domain.by_size_m2 for domain in self.domains), zeros)

    def estimate_small_areas(self, membership: sparse.csr_array) -> CapacityEstimates:
        by_domain = [domain.estimate_small_areas(membership) for domain in self.domains]
        off = self.off_footprint.estimate_small_areas(membership) if self.off_footprint else None
        return self._estimate(membership, by_domain, off)

    def _estimate(
        self,
        membership: FloatArray | sparse.csr_array,
        by_domain: list[Interval],
        off: Interval | None,
        joint: Interval | None = None,
    ) -> CapacityEstimates:
        units = self.units
        on_roofs_m2 = membership @ units.known_on_footprints_m2
        zero = Interval.from_margins(np.zeros_like(on_roofs_m2))
        on, off = sum(by_domain, zero), off or zero
        unmapped = on + off
        if joint:
            unmapped = Interval.from_margins(
                unmapped.estimate, joint.lower_margin, joint.upper_margin
            )
            off = Interval(off.estimate, off.low, np.minimum(off.high, unmapped.high))
        margin = 0 if self.map_margin_m2 is None else membership @ self.map_margin_m2
        traced_m2 = membership @ units.traced_m2

        def compute_tracing_margin(estimated: Interval) -> FloatArray:
            """Return the margin of `traced_m2`, and its covariance with that of `estimated`."""
            squares = traced_m2 * (traced_m2 + 2 * np.maximum(estimated.estimate, 0))
            return np.asarray(Z90 * self.tracing_sd * np.sqrt(squares))

        off_margin = compute_tracing_margin(off)
        total_margin = np.hypot(margin, compute_tracing_margin(unmapped))
        mapped = membership @ units.mapped_m2
        candidates = membership @ units.candidates_m2
        known = mapped + candidates
        modules, land = units.known_m2.T
        ground = membership @ np.column_stack([np.minimum(units.ground_m2, modules), land])
        known_off = membership @ np.column_stack([modules - units.known_on_footprints_m2, land])
        known_off_m2 = known_off @ np.array([1, compute_site_cover(self.mw_per_m2)])
        measured_m2 = membership @ self.measured_roof_m2
        return CapacityEstimates(
            best_mwp=self._convert_to_mwp(known, unmapped, total_margin),
            rooftop_mwp=self._convert_to_mwp((known - ground).clip(0), on, margin),
            ground_mwp=self._convert_to_mwp(ground, off, off_margin),
            off_footprint_mwp=self._convert_to_mwp(known_off, off, off_margin),
            total_pv_area_m2=Interval.from_margins(
                on_roofs_m2 + known_off_m2, total_margin, total_margin
            )
            + unmapped,
            pv_area_m2=Interval.from_margins(on_roofs_m2, margin, margin) + on,
            off_footprint_m2=Interval.from_margins(known_off_m2, off_margin, off_margin) + off,
            unmapped_off_footprint_m2=off,
            mapped_mwp=self._convert_to_mwp(mapped, zero, margin),
            candidates_mwp=self._convert_to_mwp(candidates, zero),
            sum_unmapped_m2=lambda: membership @ self._unmapped_m2,
            measured_fraction=safe_divide(measured_m2, membership @ units.roof_m2, 1),
        )

    def _convert_to_mwp(
        self, known_m2: FloatArray, unmapped_m2: Interval, margin: FloatArray | float = 0
    ) -> Interval:
        modules = Interval.from_margins(known_m2.T[0], margin, margin)
        sites = Interval.from_margins(known_m2.T[1])
        return (modules + unmapped_m2) * self.mw_per_m2 + sites * SITE_MW_PER_M2


def compute_site_cover(mw_per_m2: Interval) -> float:
    """Return the panel area, at `mw_per_m2`, that has the capacity of 1 m² of a ground site."""
    return float(SITE_MW_PER_M2.estimate / mw_per_m2.estimate)
