"""The unmapped PV that belongs to no footprint, for the whole area and for small areas.

No roof predicts it. An array that a block found counts where it lies, and the arrays that it
represents are spread over like land around it. A large region therefore gets nearly its direct
estimate, and a small one no spike.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree

from ...core.arrays import BoolArray, FloatArray, safe_divide
from ...core.intervals import Interval
from ...geometry.footprints import get_representative_points
from ...geometry.geodesy import LocalProjection
from ..domain_estimate import TRACING_SD
from ..units import Units
from .estimator import TYPICAL_ARRAY_M2

if TYPE_CHECKING:
    from .sample import BlockSamples

_SPREAD_FRACTION = 0.25
"""A block's PV is spread over this fraction of the land that it represents, to limit the bias."""
_MIN_ROOF_COVER = 0.005
"""Added to the roof cover of squares before two are compared, so that all open land is alike."""
_RATE_VARIANCE = 2.0
"""The relative variance of a small area's rate around that of the whole area."""


@dataclass(frozen=True)
class OffFootprintEstimate:
    total_m2: Interval
    is_covered: BoolArray
    """The mask of the units that the blocks estimate."""
    is_measured: bool
    """Whether they estimate all of the area."""
    observed_m2: FloatArray
    """The unmapped panel area in the rated blocks, by unit."""
    spread_m2: sparse.csr_array
    """The panel area that each block with PV represents on other land, by unit and block."""
    array_m2: FloatArray
    """The panel area in each of those blocks."""
    land_fraction: FloatArray
    """Each unit's fraction of the covered land."""
    undetected_m2: float
    """See `BlockEstimator.undetected_m2`."""

    @classmethod
    def allocate(
        cls, total_m2: Interval, blocks: BlockSamples, fractions: FloatArray, units: Units
    ) -> OffFootprintEstimate:
        """Allocate `total_m2` to `units`, given the `fractions` of each sample by square."""
        is_covered = fractions.any(axis=0)[units.square_index]
        observed_m2 = np.zeros(len(units))
        tables, own_units = [], []
        for sample, fraction in zip(blocks.samples, fractions, strict=True):
            table = sample.blocks
            area_m2 = table.observed_m2 * table.subsample_weight
            # Two samples can hold the same array.
            observed_m2 = np.maximum(
                observed_m2, sample.unmapped_off @ table.observed_m2.to_numpy()
            )
            array_m2 = area_m2 * table.off_fraction
            excess_m2 = fraction[sample.square_index] * table.excess_weight * array_m2
            rows = np.flatnonzero(excess_m2 > 0)
            table = table[["geometry", "weight", "land_m2"]].assign(
                array_m2=array_m2, excess_m2=excess_m2, square_index=sample.square_index
            )
            tables.append(table.iloc[rows])
            own_units.append(sample.block_units[:, rows])
        positives = pd.concat(tables)
        total = float(total_m2.estimate)
        observed_m2 *= min(safe_divide(total, units.sum_total(observed_m2), 1), 1)
        land_m2 = blocks.land_units @ blocks.land.land_m2.to_numpy() * is_covered
        land_fraction = safe_divide(land_m2, units.sum_total(land_m2), 0)
        remainder_m2 = max(total - units.sum_total(observed_m2), 0)
        if len(positives):
            own = sparse.csr_array(sparse.hstack(own_units))
            spread = _spread_over_land(positives, own, blocks, land_m2, units)
            excess_m2 = positives.excess_m2.to_numpy()
            spread = sparse.csr_array(spread.multiply(excess_m2 * remainder_m2 / excess_m2.sum()))
            array_m2 = positives.array_m2.to_numpy()
        else:
            spread = sparse.csr_array(remainder_m2 * land_fraction[:, None])
            array_m2 = np.array([TYPICAL_ARRAY_M2])
        pairs = zip(blocks.samples, fractions, strict=True)
        undetected_m2 = sum(s.estimator.undetected_m2 * fraction.max() for s, fraction in pairs)
        is_measured = any(sample.is_complete for sample in blocks.samples)
        arrays = observed_m2, spread, array_m2, land_fraction
        return cls(total_m2, is_covered, is_measured, *arrays, undetected_m2)

    @cached_property
    def by_unit_m2(self) -> FloatArray:
        return self.observed_m2 + self.spread_m2.sum(axis=1)

    def estimate_small_areas(self, membership: sparse.csr_array) -> Interval:
        """Estimate the small area of each row of `membership`.

        The variance is that of the blocks' contributions, plus that of the unseen arrays around
        their expectation. The upper limit also allows for PV that no nearby block happened to hit.
        """
        spread = membership @ self.spread_m2
        observed_m2, unobserved_m2 = membership @ self.observed_m2, spread.sum(axis=1)
        variance = spread.multiply(spread).sum(axis=1) + spread @ self.array_m2
        unobserved = Interval.from_gamma(unobserved_m2, variance)
        expected_m2 = (membership @ self.land_fraction) * self.total_m2.high
        variance = _RATE_VARIANCE * expected_m2**2 + TYPICAL_ARRAY_M2 * expected_m2
        missed_m2 = np.minimum(Interval.from_gamma(expected_m2, variance).high, self.undetected_m2)
        observed = Interval.from_gamma(observed_m2, (TRACING_SD * observed_m2) ** 2)
        interval = (
            observed + unobserved + Interval.from_margins(np.zeros(len(observed_m2)), 0, missed_m2)
        )
        return Interval(interval.estimate, interval.low, interval.high.clip(max=self.total_m2.high))


def _spread_over_land(
    positives: pd.DataFrame,
    own_units: sparse.csr_array,
    blocks: BlockSamples,
    land_m2: FloatArray,
    units: Units,
) -> sparse.csr_array:
    """Return each unit's fraction of what each of `positives` represents, as units by blocks."""
    land, rows = blocks.land, units.square_rows
    lon, lat = get_representative_points(positives.geometry.to_numpy())
    projection = LocalProjection(lon[0], lat[0])
    tree = KDTree(np.column_stack(projection.forward(land.lon.to_numpy(), land.lat.to_numpy())))
    radius_m = np.sqrt(_SPREAD_FRACTION * positives.weight * positives.land_m2 / np.pi)
    near = tree.query_ball_point(np.column_stack(projection.forward(lon, lat)), radius_m)
    point = np.concatenate([np.array(indices, int) for indices in near])
    block = np.repeat(np.arange(len(near)), [len(indices) for indices in near])

    square = (blocks.land_units[rows].T @ np.arange(len(rows))).astype(int)[point]
    cover = safe_divide(units.roof_m2[rows], land_m2[rows], 0) + _MIN_ROOF_COVER
    ratio = cover[square] / cover[positives.square_index.to_numpy()[block]]
    weight = (
        np.minimum(ratio, 1 / ratio) * land.land_m2.to_numpy()[point] * (land_m2[rows] > 0)[square]
    )
    total = np.bincount(block, weight, len(near))
    shares = safe_divide(weight, total[block], 0), (point, block)
    spread = blocks.land_units @ sparse.csr_array(shares, (len(land), len(near)))
    return sparse.csr_array(spread + own_units.multiply(total == 0))
