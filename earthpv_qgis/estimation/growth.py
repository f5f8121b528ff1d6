"""Growth of PV between the two dates of a review, for the whole area and small areas."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import sparse

from ..core.arrays import FloatArray, safe_divide
from ..core.enums import UnitType
from ..core.intervals import Z90
from ..survey.audit import AuditFactor
from ..survey.growth_estimator import GrowthSummary, PairedSample, SignedInterval
from .blocks.estimator import BlockSource
from .capacity_estimates import CapacityModel
from .combined_estimator import CombinedEstimate
from .small_area_tables import SmallAreas, get_interval_columns

if TYPE_CHECKING:
    from ..survey.combined_sample import CombinedSample

_MIN_COVERAGE = 0.9
"""A small area gets an estimate if growth is measured on this fraction of its roof area."""


@dataclass(frozen=True)
class GrowthEstimator:
    sample: PairedSample
    model: CapacityModel
    sample_membership: sparse.csr_array
    """Estimation units by sampled roofs or blocks."""
    coverage: FloatArray
    """The fraction of each unit's roofs that the sample represents."""
    is_revisit: bool
    is_of_blocks: bool
    """A block sample measures the growth of all PV, and a roof sample that of rooftop PV."""
    audit_sd: float
    """The relative error that the audits of two visits add to the baseline area."""

    @classmethod
    def from_estimate(cls, estimate: CombinedEstimate) -> GrowthEstimator | None:
        """Return None unless a sample gives the total, and enough of its units have a baseline."""
        if not (combined := estimate.combined_sample):
            return None
        ratio, audit_sd = _compare_audits(combined)
        model, is_revisit = estimate.model, combined.visit > 1
        square_index = model.units.square_index
        weighted = estimate.weighted_sample if estimate.by_review else None
        if weighted and (sample := _pair_units(weighted.growth_sample, ratio)):
            membership = estimate.aggregates.link_sampled_roofs(sample.roofs.index)
            by_wave = weighted.frame_fractions[sample.roofs.wave.unique()]
            coverage = by_wave.max(axis=0)[square_index] * weighted.is_covered
            return cls(sample, model, membership, coverage, is_revisit, False, audit_sd)
        for blocks in estimate.blocks.samples:
            if blocks.source is BlockSource.BLOCKS:
                table = _tabulate_blocks(combined, blocks.blocks)
                if sample := _pair_units(table, ratio):
                    membership = blocks.block_units[:, sample.roofs.index.to_numpy()]
                    coverage = blocks.is_covered[square_index].astype(float)
                    return cls(sample, model, membership, coverage, is_revisit, True, audit_sd)
        return None

    def build_summary(self) -> GrowthSummary:
        total = self.model.units.total_membership
        new = self._estimate_new_fraction(total)
        old = SignedInterval(1 - new.estimate, 1 - new.high, 1 - new.low)
        added_m2 = self._convert_to_area(new, total)
        baseline_m2 = self._convert_to_area(old, total, correlation_sign=-1)
        percent = new.to_percent_of_baseline().get_quantity(0)
        baseline_date, current_date = self.sample.compute_effective_dates()
        return GrowthSummary(
            added_m2=added_m2.get_quantity(0),
            added_mwp=added_m2.multiply(self.model.mw_per_m2).get_quantity(0),
            percent=None if np.isnan(percent["estimate"]) else percent,
            annual_rate=self.sample.estimate_annual_rate(new.get_quantity(0)),
            before_mwp=baseline_m2.multiply(self.model.mw_per_m2).get_quantity(0),
            before_date=baseline_date,
            date=current_date,
            removals_seen=self.sample.removals_seen,
            roofs=int(self.sample.roofs.is_measured.sum()),
            blank_share=self.sample.nonresponse_fraction,
            measured_share=float(self._compute_coverage(total)[0]),
            revisit=self.is_revisit,
        )

    def add_growth_columns(self, areas: SmallAreas) -> SmallAreas:
        """Add a direct estimate for each of `areas`, which is NaN if it has too few roofs."""
        new = self._estimate_new_fraction(areas.membership)
        is_covered = self._compute_coverage(areas.membership) >= _MIN_COVERAGE
        rows = np.flatnonzero(~np.isnan(new.estimate) & is_covered)
        new = SignedInterval(new.estimate[rows], new.low[rows], new.high[rows])
        added_m2 = self._convert_to_area(new, areas.membership[rows]) if len(rows) else new
        columns = get_interval_columns("added_mwp", added_m2.multiply(self.model.mw_per_m2))
        columns |= get_interval_columns("growth_percent", new.to_percent_of_baseline())
        return areas.add_columns(pd.DataFrame(columns, rows))

    def _estimate_new_fraction(self, membership: sparse.csr_array) -> SignedInterval:
        new = self.sample.estimate_new_fraction(membership @ self.sample_membership)
        margin = Z90 * self.audit_sd * (1 - new.estimate)
        low = new.estimate - np.hypot(new.estimate - new.low, margin)
        high = new.estimate + np.hypot(new.high - new.estimate, margin)
        return SignedInterval(new.estimate, low, np.minimum(high, 1))

    def _convert_to_area(
        self, fraction: SignedInterval, membership: sparse.csr_array, correlation_sign: int = 1
    ) -> SignedInterval:
        covered = sparse.csr_array(membership.multiply(self.coverage))
        correlation = correlation_sign * self.sample.estimate_error_correlation()
        areas = self.model.estimate_small_areas(covered)
        area_m2 = areas.total_pv_area_m2 if self.is_of_blocks else areas.pv_area_m2
        return fraction.multiply(area_m2, correlation)

    def _compute_coverage(self, membership: sparse.csr_array) -> FloatArray:
        roof_m2 = self.model.units.roof_m2
        covered_m2: FloatArray = membership @ (roof_m2 * self.coverage)
        return np.asarray(safe_divide(covered_m2, membership @ roof_m2, self.is_of_blocks))


def _pair_units(units: pd.DataFrame, audit_ratio: float) -> PairedSample | None:
    """Pair `units`, with the baselines from a previous visit multiplied by `audit_ratio`."""
    factor = np.where(units.last_pv_m2.notna(), audit_ratio, 1)
    return PairedSample.from_sample(units.assign(baseline_m2=factor * units.baseline_m2))


def _tabulate_blocks(combined: CombinedSample, respondents: pd.DataFrame) -> pd.DataFrame:
    """Return the `respondents` as they were traced, indexed from 0, with their final weights."""
    blocks = combined.blocks[combined.blocks.unit_type == UnitType.BLOCK.value]
    blocks = blocks.drop_duplicates("building_id").set_index("building_id")
    blocks = blocks.loc[respondents.building_id].reset_index()
    return blocks.assign(
        weight=respondents.weight.to_numpy(),
        observed_m2=blocks.pv_m2.where(blocks.verdict == "yes").fillna(0),
        predicted_m2=blocks["size"],
        mapped_area_m2=0.0,
        is_mapped=False,
        is_enumerated=False,
    )


def _compare_audits(sample: CombinedSample) -> tuple[float, float]:
    """Return the previous visit's audit factor over that of `sample`, and its relative error.

    Unless both visits were audited, they are taken to trace alike.
    """
    if sample.previous is None:
        return 1, 0
    audits = [
        AuditFactor.from_units(v.roofs.assign(weight=1 / v.roofs.inclusion_probability), v.blocks)
        for v in (sample.previous, sample)
    ]
    if not all(audit.count for audit in audits):
        return 1, 0
    relative_variance = sum(audit.variance / audit.factor**2 for audit in audits)
    return audits[0].factor / audits[1].factor, float(np.sqrt(relative_variance))
