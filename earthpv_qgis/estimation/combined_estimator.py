"""The combined estimator: which estimate applies to which units, on and off the footprints.

On the footprints, the probability samples of roofs and blocks come first, and the quadrat
calibration takes the remaining units. Off the footprints, only blocks give an estimate.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ..core.arrays import BoolArray, FloatArray, safe_divide
from ..core.errors import InputError
from ..core.intervals import Interval
from ..survey.audit import AuditFactor
from ..survey.greg_estimator import GregEstimate
from .blocks.composite import BlockEstimate, Composite
from .blocks.domain import allocate_block_total
from .blocks.estimator import BlockSource
from .blocks.off_footprint import OffFootprintEstimate
from .blocks.sample import BlockSamples
from .capacity_estimates import CapacityModel, compute_site_cover
from .domain_estimate import DomainEstimate
from .missing_estimate import explain_missing_estimate
from .quadrat_domain import allocate_quadrat_total
from .quadrat_estimator import QuadratCalibration, QuadratEstimate
from .review_domain import ReviewEstimate
from .units import Aggregates, Units

if TYPE_CHECKING:
    from ..survey.combined_sample import CombinedSample
    from .weighted_sample import WeightedSample


@dataclass(frozen=True)
class CombinedEstimate:
    """The final `model`, with the inputs and the estimators behind it."""

    model: CapacityModel
    aggregates: Aggregates
    by_quadrats: QuadratEstimate | None
    quadrat_domain: DomainEstimate | None
    """The part of `model` that the quadrat calibration gives."""
    combined_sample: CombinedSample | None
    weighted_sample: WeightedSample | None
    review: ReviewEstimate | None
    """The estimate of the roof sample; None until enough ratings are included."""
    map_factor: float
    """Observed over mapped area, if the roof sample shows that the map overstates it."""
    blocks: BlockSamples
    composite: Composite | None
    """None unless some blocks give an estimate."""
    by_blocks: dict[BlockSource, BlockEstimate]

    @classmethod
    def fit(
        cls,
        aggregates: Aggregates,
        calibration: QuadratCalibration | None,
        combined: CombinedSample | None,
        weighted: WeightedSample | None,
        mw_per_m2: Interval,
        blocks: BlockSamples | None = None,
    ) -> CombinedEstimate:
        """Apply each estimator that has data; raise InputError if none has for the footprints."""
        units, blocks = aggregates.units, blocks or BlockSamples()
        roofs = weighted if weighted and weighted.is_covered.any() else None
        review = ReviewEstimate.fit(roofs, aggregates, calibration) if roofs else None
        composite = Composite.weigh(blocks, roofs, units) if blocks.samples else None
        if not (calibration or review or (composite and composite.on_samples)):
            reason = explain_missing_estimate(combined, weighted, blocks.pending)
            raise InputError(f"There is no figure yet: {reason}")
        roof_fraction = composite.roof_fraction if composite else 1
        used = review if roof_fraction else None
        final_units = used.units if used else units
        is_reviewed = roofs.is_covered if roofs else np.zeros(len(units), bool)
        domains = _estimate_sampled_domains(used, is_reviewed, composite, final_units)
        is_sampled = _find_sampled_units(is_reviewed, composite, units)

        by_quadrats = quadrat_domain = None
        if calibration:
            by_quadrats = QuadratEstimate.from_aggregates(calibration, aggregates)
            if not is_sampled.any() or units.modelled[~is_sampled].any():
                quadrat_domain = allocate_quadrat_total(by_quadrats, aggregates, ~is_sampled)
        domains += filter(None, [quadrat_domain])
        measured_m2 = np.where(is_sampled, units.roof_m2, units.calibrated_roof_m2)
        margin_m2 = used.map_margin_m2 if used else None
        model = CapacityModel(final_units, domains, measured_m2, mw_per_m2, margin_m2)

        by_blocks = composite.estimate_contributions() if composite else {}
        if composite:
            model = replace(model, off_footprint=_estimate_off_footprint(composite, blocks, model))
        if composite and composite.on_samples:
            parts = [part.total_m2 for part in by_blocks.values()]
            parts += [used.domain.total_m2.scale(roof_fraction)] if used else []
            parts += [quadrat_domain.total_m2] if quadrat_domain else []
            model = replace(model, joint_m2=sum(parts, Interval.from_margins(0)))
        return cls(
            # The blocks were compared with the arrays as traced, so this correction comes last.
            model=model.apply_audit(roofs.audit if roofs else blocks.audit),
            aggregates=aggregates,
            by_quadrats=by_quadrats,
            quadrat_domain=quadrat_domain,
            combined_sample=combined,
            weighted_sample=weighted,
            review=review,
            map_factor=used.map_factor if used else 1,
            blocks=blocks,
            composite=composite,
            by_blocks=by_blocks,
        )

    def fit_quadrats_only(self) -> CapacityModel | None:
        """Return what `model` would be from the quadrat calibration alone."""
        if self.by_quadrats is None:
            return None
        units, domain = self.aggregates.units, self.quadrat_domain
        if domain is None or self.is_sampled.any():
            everywhere = np.ones(len(units), bool)
            domain = allocate_quadrat_total(self.by_quadrats, self.aggregates, everywhere)
        return CapacityModel(units, [domain], units.calibrated_roof_m2, self.model.mw_per_m2)

    @property
    def by_review(self) -> GregEstimate | None:
        return self.review.greg if self.review else None

    @property
    def roof_fraction(self) -> float:
        """The weight of `by_review` on the units that it covers; 0 if there is none."""
        return (self.composite.roof_fraction if self.composite else 1) if self.by_review else 0

    @property
    def audit(self) -> AuditFactor:
        """The factor on all areas that reviewers measured."""
        return (
            self.weighted_sample.audit
            if self.weighted_sample and self.by_review
            else self.blocks.audit
        )

    @property
    def is_reviewed(self) -> BoolArray:
        """The mask of the units that the roof sample estimates."""
        weighted = self.weighted_sample
        return weighted.is_covered if weighted else np.zeros(len(self.model.units), bool)

    @property
    def is_sampled(self) -> BoolArray:
        """The mask of the units whose roofs a sample of roofs or of blocks estimates."""
        return _find_sampled_units(self.is_reviewed, self.composite, self.model.units)

    @property
    def reviewed_fraction(self) -> float:
        """The fraction of the roof area that the roof sample estimates."""
        return self.compute_roof_coverage(self.is_reviewed)

    def compute_roof_coverage(self, unit_mask: BoolArray) -> float:
        """Return the fraction of the roof area that lies in `unit_mask`; 1 without any roofs."""
        units = self.model.units
        roof_m2 = units.sum_total(units.roof_m2)
        return float(safe_divide(units.sum_total(units.roof_m2 * unit_mask), roof_m2, 1))


def _find_sampled_units(
    is_reviewed: BoolArray, composite: Composite | None, units: Units
) -> BoolArray:
    return is_reviewed | composite.is_covered[units.square_index] if composite else is_reviewed


def _estimate_sampled_domains(
    review: ReviewEstimate | None, is_reviewed: BoolArray, composite: Composite | None, units: Units
) -> list[DomainEstimate]:
    """Return the unmapped PV on footprints from `review`, from the blocks, or from their mean."""
    if not (composite and composite.on_samples):
        return [review.domain] if review else []
    mask = composite.is_covered[units.square_index]
    known_m2 = units.known_on_footprints_m2
    total_m2 = composite.estimate_on_footprints()
    is_averaged = composite.roof_fraction < 1
    if review and is_averaged:
        known = Interval.from_margins(units.sum_total(known_m2 * is_reviewed))
        total_m2 += (review.domain.total_m2 + known).scale(composite.roof_fraction)
    unmapped_m2 = total_m2.subtract_known(units.sum_total(known_m2 * mask))
    # The sample with the larger weight distributes the mean, if it has seen all of the domain.
    if review and 0.5 < composite.roof_fraction < 1 and not units.buildings[~is_reviewed].any():
        return [replace(review.domain, total_m2=unmapped_m2)]
    domain = allocate_block_total(unmapped_m2, composite.on_samples, units, mask)
    return [review.domain, domain] if review and not is_averaged else [domain]


def _estimate_off_footprint(
    composite: Composite, blocks: BlockSamples, model: CapacityModel
) -> OffFootprintEstimate:
    units = model.units
    modules_m2, sites_m2 = units.known_m2.T
    known_m2: FloatArray = modules_m2 - units.known_on_footprints_m2
    known_m2 = known_m2 + compute_site_cover(model.mw_per_m2) * sites_m2
    mask = composite.off_fractions.any(axis=0)[units.square_index]
    total_m2 = composite.estimate_unmapped_off_footprints(units.sum_total(known_m2 * mask))
    return OffFootprintEstimate.allocate(total_m2, blocks, composite.off_fractions, units)
