"""The effective date and the projection of the total estimate, and of each region."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from ..core.arrays import BoolArray, FloatArray, safe_divide
from ..core.dates import parse_date
from ..core.errors import InputError
from ..core.intervals import Interval, Quantity
from ..survey.growth_estimator import GrowthSummary
from ..survey.unit_dates import format_day_number, to_day_numbers
from .capacity_estimates import CapacityEstimates, CapacityModel, compute_site_cover
from .combined_estimator import CombinedEstimate
from .contributions import Contributions
from .projection import GROWTH_RATE_LIMITS, DatedAreas, GrowthFactors, ProjectionRequest
from .small_area_tables import SmallAreas, get_interval_columns
from .summary_schema import ProjectedSummary

PROJECTED_COLUMNS = "best_mwp", "pv_area_m2", "total_pv_area_m2"
"""A table of regions has each of these with the prefix `projected_`, and with its limits."""
_AREA_COLUMNS = "observed_m2", "pv_m2", "array_m2", "prior_m2"


@dataclass(frozen=True)
class FigureDates:
    estimate: CombinedEstimate
    areas: DatedAreas
    units: sparse.csr_array
    """Estimation units by the rows of `areas`."""
    is_on_footprint: BoolArray
    request: ProjectionRequest | None
    annual_growth: Quantity | None
    """The stated or measured rate; None without a `request`."""

    @classmethod
    def from_contributions(
        cls,
        estimate: CombinedEstimate,
        contributions: Contributions,
        request: ProjectionRequest | None,
        growth: GrowthSummary | None,
    ) -> FigureDates:
        """Date `estimate`; raise InputError if `request` cannot be met."""
        table = contributions.table
        days = _parse_days(table.imagery_date)
        areas = DatedAreas(table.weight.to_numpy(), table.pv_m2.to_numpy(), days)
        annual_growth = None
        if request:
            areas.require_horizon(request.date)
            annual_growth = request.annual_growth or _get_measured_rate(growth)
        is_on_footprint = table.is_on_footprint.to_numpy()
        return cls(estimate, areas, contributions.units, is_on_footprint, request, annual_growth)

    @property
    def model(self) -> CapacityModel:
        return self.estimate.model

    @property
    def effective_date(self) -> str | None:
        membership = self.model.units.total_membership @ self.units
        return format_day_number(self.areas.compute_effective_days(membership)[0])

    def build_summary(self) -> ProjectedSummary | None:
        """Return the projection of the whole area, if one was requested."""
        if not (self.request and self.annual_growth):
            return None
        membership = self.model.units.total_membership
        projected = self._project(membership, self.model.total, self._compute_factors(membership))
        return ProjectedSummary(
            date=self.request.date,
            best_mwp=projected["best_mwp"][0].to_dict(),
            pv_area_m2=projected["pv_area_m2"][0].to_dict(),
            total_pv_area_m2=projected["total_pv_area_m2"][0].to_dict(),
            annual_growth=self.annual_growth,
            growth_source="stated" if self.request.annual_growth else "measured",
            undated_share=self.areas.undated_fraction,
        )

    def add_date_columns(self, regions: SmallAreas) -> SmallAreas:
        """Add the effective date and the projection of each of `regions` that has an estimate."""
        days = self.areas.compute_effective_days(regions.membership @ self.units)
        columns = pd.DataFrame({"effective_date": list(map(format_day_number, days))}, dtype=object)
        if self.request:
            for name, values in self._project_small_areas(regions.membership).items():
                columns = columns.assign(**get_interval_columns(f"projected_{name}", values))
        return regions.add_columns(columns[regions.table.best_mwp_high.notna()])

    def _compute_factors(self, membership: sparse.csr_array) -> list[GrowthFactors]:
        """Return the factors of the PV on the footprints and off them."""
        if not (self.request and self.annual_growth):
            return []
        rows = membership @ self.units
        return [
            self.areas.compute_growth_factors(
                sparse.csr_array(rows.multiply(mask)), self.request.date, self.annual_growth
            )
            for mask in (self.is_on_footprint, ~self.is_on_footprint)
        ]

    def _project_small_areas(self, membership: sparse.csr_array) -> dict[str, Interval]:
        """Project each area of `membership`.

        An area's estimate as seen borrows from areas with other dates, so its own factor would
        overstate it where the imagery is old. It is estimated again from projected observations.
        """
        factors = self._compute_factors(membership)
        model = self._date_adjusted_model
        if self.request and self.annual_growth and model is not self.model:
            overall = self.areas.compute_overall_factor(self.request.date, self.annual_growth)
            factors = [own.recentre(overall) for own in factors]
        return self._project(membership, model.estimate_small_areas(membership), factors)

    @cached_property
    def _date_adjusted_model(self) -> CapacityModel:
        """The model fitted to each observed area times its factor over the overall factor."""
        areas, estimate = self.areas, self.estimate
        has_one_date = len(np.unique(areas.day[areas.is_dated])) < 2
        if has_one_date or np.allclose(areas.weight, 1) or not self.annual_growth:
            return self.model
        growth_factor = 1 + self.annual_growth["estimate"]

        def adjust_areas(units: pd.DataFrame) -> pd.DataFrame:
            factors = areas.compute_relative_factors(_parse_days(units.imagery_date), growth_factor)
            return units.assign(**{name: factors * units[name] for name in _AREA_COLUMNS})

        weighted, samples = estimate.weighted_sample, []
        for sample in estimate.blocks.samples:
            estimator = replace(sample.estimator, respondents=adjust_areas(sample.blocks))
            samples.append(replace(sample, estimator=estimator))
        return CombinedEstimate.fit(
            estimate.aggregates,
            estimate.by_quadrats.calibration if estimate.by_quadrats else None,
            estimate.combined_sample,
            replace(weighted, sample=adjust_areas(weighted.sample)) if weighted else None,
            self.model.mw_per_m2,
            replace(estimate.blocks, samples=samples),
        ).model

    def _project(
        self, membership: sparse.csr_array, seen: CapacityEstimates, factors: list[GrowthFactors]
    ) -> dict[str, Interval]:
        """Multiply the PV of `seen` on and off the footprints by their `factors`.

        Mapped ground sites have no capture date and do not grow like roofs, so they stay.
        """
        on, off = factors
        model = self.model
        sites_m2 = membership @ model.units.known_m2[:, 1] * compute_site_cover(model.mw_per_m2)
        growing_m2 = seen.total_pv_area_m2.estimate - sites_m2
        on_fraction = np.clip(safe_divide(seen.pv_area_m2.estimate, growing_m2, 1), 0, 1)
        both = on.average_with(off, on_fraction)
        return {
            "best_mwp": both.project(seen.best_mwp, sites_m2 * model.mw_per_m2.estimate),
            "pv_area_m2": on.project(seen.pv_area_m2, np.zeros_like(sites_m2)),
            "total_pv_area_m2": both.project(seen.total_pv_area_m2, sites_m2),
        }


def _parse_days(texts: pd.Series) -> FloatArray:
    texts = texts.fillna("")
    return to_day_numbers(texts.map({text: _parse_known_date(text) for text in texts.unique()}))


def _parse_known_date(text: str) -> str:
    """Return `text` as an ISO date, or "": a quadrat's date is free text."""
    with suppress(InputError):
        return parse_date(text)
    return ""


def _get_measured_rate(growth: GrowthSummary | None) -> Quantity:
    rate = growth["annual_rate"] if growth else None
    minimum, maximum = GROWTH_RATE_LIMITS
    if rate and minimum <= rate["estimate"] <= maximum:
        return rate
    cause = "the review does not measure one on two dated sets of imagery"
    if rate:
        cause = f"the review's {rate['estimate']:.0%} a year cannot last"
    raise InputError(
        f"TARGET_DATE needs a growth rate, and {cause}. Give ANNUAL_GROWTH_RANGE, such as 0.3,0.5 "
        "for 30 to 50% a year."
    )
