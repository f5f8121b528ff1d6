"""The composite estimator: a weighted mean of the block samples and the roof sample.

The samples are independent. Their weights follow the variances that the designs anticipate, since
an estimated variance is small exactly when the estimate is too low.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ...core.arrays import BoolArray, FloatArray, safe_divide
from ...core.intervals import Interval
from ...survey.greg_estimator import ErrorComponents, compute_model_variance
from ..units import Units
from .domain import compute_block_variance
from .estimator import BlockSource, BlockTotal

if TYPE_CHECKING:
    from ..weighted_sample import WeightedSample
    from .sample import BlockSample, BlockSamples

_MIN_VARIANCE = 1e-9
"""The anticipated variance of a census."""
_MIN_FRACTION = 1e-6
_UNLOCATED_FRACTION = 0.11
"""The most of a typed area that may lie off the footprints: that fraction of Wallonia's PV does."""


@dataclass(frozen=True)
class BlockEstimate:
    """What one sample of blocks contributes to the total."""

    total_m2: Interval
    """It includes the PV on footprints that was known before the draw."""
    total: BlockTotal
    clear_count: int
    fraction: float
    """The sample's largest weight in the composite, on or off the footprints."""

    @property
    def errors(self) -> ErrorComponents:
        return self.total.errors


@dataclass(frozen=True)
class Composite:
    """The weights of the samples. Those of the blocks have a row per sample, by square."""

    samples: list[BlockSample]
    roof_fraction: float
    """The weight of the roof sample on the squares that it covers."""
    on_fractions: FloatArray
    off_fractions: FloatArray

    @classmethod
    def weigh(
        cls, blocks: BlockSamples, weighted: WeightedSample | None, units: Units
    ) -> Composite:
        """Weight `blocks`, and the roof sample `weighted` if it gives an estimate."""
        samples = blocks.samples
        land_m2 = blocks.land.land_m2.sum()
        on = np.array([sample.is_covered * _compute_on_precision(sample) for sample in samples])
        off = np.array([s.is_covered * _compute_off_precision(s, land_m2) for s in samples])
        on_fractions = _normalise(on)
        roof_fraction = 1.0
        if weighted:
            has_roofs = units.buildings[units.square_rows] > 0
            is_reviewed = weighted.is_covered[units.square_rows]
            # The roof sample has one total, so only samples that cover all of it join its mean.
            precision = on[:, is_reviewed & has_roofs].min(axis=1, initial=np.inf)
            fractions = _normalise(np.append(_compute_roof_precision(weighted.sample), precision))
            roof_fraction = float(fractions[0])
            on_fractions[:, is_reviewed] = fractions[1:, None]
        return cls(samples, roof_fraction, on_fractions, _normalise(off))

    @property
    def on_samples(self) -> list[BlockSample]:
        """The samples that have a weight on the footprints."""
        return [s for s, row in zip(self.samples, self.on_fractions, strict=True) if row.any()]

    @property
    def is_covered(self) -> BoolArray:
        """The mask of the squares on whose footprints some blocks have a weight."""
        return np.asarray(self.on_fractions.any(axis=0))

    def estimate_on_footprints(self) -> Interval:
        """Return the blocks' part of all PV on footprints, mapped or not."""
        totals = self._estimate_totals(self.on_fractions, 0 * self.off_fractions)
        total = sum((interval for interval, _ in totals), Interval.from_margins(0))
        return total + Interval.from_margins(0, self._compute_unlocated_m2(), 0)

    def estimate_unmapped_off_footprints(self, known_m2: float) -> Interval:
        """Return the PV off the footprints beyond the `known_m2` that are known now.

        What became known after the draw replaces only the part of the estimate that lies in it. So
        neither mapping the sampled arrays, nor adding a park that no block hit, hides other PV.
        """
        totals = self._estimate_totals(0 * self.on_fractions, self.off_fractions)
        unlocated = Interval.from_margins(0, 0, self._compute_unlocated_m2())
        total = sum((interval for interval, _ in totals), unlocated)
        later_m2, estimated_later_m2 = known_m2, 0.0
        for sample, fractions in zip(self.samples, self.off_fractions, strict=True):
            blocks = sample.blocks
            later_m2 -= sample.known_m2[1] @ fractions
            area_m2 = blocks.subsample_weight * blocks.observed_m2 * blocks.later_fraction
            estimated_later_m2 += (blocks.weight * area_m2) @ fractions[sample.square_index]
        return total.subtract_known(min(later_m2, estimated_later_m2))

    def estimate_contributions(self) -> dict[BlockSource, BlockEstimate]:
        """Return each sample's part of both totals together, whose errors are not independent."""
        totals = self._estimate_totals(self.on_fractions, self.off_fractions)
        fractions = np.maximum(self.on_fractions, self.off_fractions).max(axis=1)
        return {
            sample.source: BlockEstimate(interval, total, len(sample.blocks), float(fraction))
            for sample, (interval, total), fraction in zip(
                self.samples, totals, fractions, strict=True
            )
        }

    def _estimate_totals(
        self, on_fractions: FloatArray, off_fractions: FloatArray
    ) -> list[tuple[Interval, BlockTotal]]:
        """Return each sample's total, with the PV on footprints that was known before the draw."""
        totals = []
        for sample, on, off in zip(self.samples, on_fractions, off_fractions, strict=True):
            index = sample.square_index
            total = sample.estimator.estimate_total(on[index], off[index])
            totals.append((total.add_known(sample.known_m2[0] @ on), total))
        return totals

    def _compute_unlocated_m2(self) -> float:
        """Return the allowance for typed areas that count on footprints, and may lie off them."""
        typed_m2 = 0.0
        for sample, fractions in zip(self.samples, self.off_fractions, strict=True):
            blocks = sample.blocks
            area_m2 = blocks.weight * blocks.observed_m2 * blocks.on_fraction * blocks.is_typed
            typed_m2 += area_m2 @ fractions[sample.square_index]
        return _UNLOCATED_FRACTION * typed_m2


def _normalise(precision: FloatArray) -> FloatArray:
    """Scale `precision` to sum to 1 along its first axis. Beside a census, the rest become 0."""
    precision = np.where(precision >= _MIN_FRACTION * precision.max(axis=0), precision, 0)
    return safe_divide(precision, precision.sum(axis=0), 0)


def _compute_precision(weight: pd.Series, excess_weight: pd.Series, variance: FloatArray) -> float:
    return 1 / max(float((weight * excess_weight) @ variance), _MIN_VARIANCE)


def _compute_roof_precision(roofs: pd.DataFrame) -> float:
    variance = compute_model_variance(roofs.predicted_m2.to_numpy(), roofs.prior_m2.to_numpy())
    return _compute_precision(roofs.weight, (roofs.weight - 1).clip(0), variance)


def _compute_on_precision(sample: BlockSample) -> float:
    if sample.source is BlockSource.CHECK:
        return 0.0
    blocks = sample.blocks
    return _compute_precision(blocks.weight, blocks.excess_weight, compute_block_variance(blocks))


def _compute_off_precision(sample: BlockSample, land_m2: float) -> float:
    """Return the odds of land being in `sample`, since nothing predicts where such arrays are."""
    blocks = sample.blocks
    observed_m2 = blocks.self_weight @ blocks.land_m2
    unobserved_m2 = 0 if sample.estimator.is_census else land_m2 - observed_m2
    return float(observed_m2 / max(unobserved_m2, _MIN_VARIANCE * land_m2))
