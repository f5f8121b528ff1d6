"""The allocation of a block sample's PV on footprints to the estimation units."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ...core.arrays import BoolArray, FloatArray, safe_divide
from ...core.intervals import Interval
from ...geometry.km_grid import get_square_centres
from ..domain_estimate import TRACING_SD, UNCHECKED_SD, DomainEstimate
from ..small_area_model import compute_pseudo_counts
from ..units import BIN_COUNT, GROUP_COUNT, Units

if TYPE_CHECKING:
    from .sample import BlockSample

_CLUSTER_SD = 0.5
"""The relative standard deviation of a block's rate around that of its square."""


def compute_block_variance(blocks: pd.DataFrame, rate: float = 1) -> FloatArray:
    """Return the model variance of the PV in `blocks`, if it is `rate` times the prediction."""
    return (rate * blocks.variance + (_CLUSTER_SD * rate * blocks.predicted_m2) ** 2).to_numpy()


def allocate_block_total(
    total_m2: Interval, samples: list[BlockSample], units: Units, unit_mask: BoolArray
) -> DomainEstimate:
    """Allocate `total_m2` to the units in `unit_mask`, with area effects from `samples`."""
    observations = pd.concat([_observe_blocks(sample) for sample in samples])
    observed_m2, variance = np.zeros((2, len(units)))
    for sample in samples:  # two samples can hold the same array
        blocks = sample.blocks
        area_m2 = blocks.observed_m2.to_numpy()
        # A typed area may lie in another region than the point that stands for its block.
        is_unchecked = blocks.is_typed | blocks.is_unconfirmed | blocks.pv_m2.isna()
        error_m2 = area_m2 * np.where(is_unchecked, UNCHECKED_SD, TRACING_SD)
        observed_m2 = np.maximum(observed_m2, sample.unmapped_on @ area_m2 * unit_mask)
        variance = np.maximum(variance, sample.unmapped_on.power(2) @ error_m2**2 * unit_mask)
    unobserved = np.prod([1 - sample.observed_fraction for sample in samples], axis=0)
    unobserved = np.where(unobserved > 1e-9, unobserved, 0)[units.square_index, None]
    rest = replace(
        units,
        predicted_m2=units.predicted_m2 * unobserved,
        roof_variance=units.roof_variance * unobserved,
    )
    slopes = np.outer(unit_mask, np.ones(GROUP_COUNT))
    domain = DomainEstimate.fit(total_m2, rest, slopes, observations)
    by_size_m2 = units.predicted_m2.reshape(len(units), -1, BIN_COUNT).sum(axis=1)
    by_size_m2 += 1e-9 * (by_size_m2.sum(axis=0) + 1)
    return replace(
        domain,
        observed_m2=observed_m2[:, None] * by_size_m2 / by_size_m2.sum(axis=1, keepdims=True),
        measurement_variance=variance,
        is_sampled=True,
    )


def _observe_blocks(sample: BlockSample) -> pd.DataFrame:
    """Return the PV on the footprints of `sample` and its prediction, as `ObservationSchema`."""
    blocks = sample.blocks
    observed_m2 = (blocks.subsample_weight * blocks.observed_m2 * blocks.on_fraction).to_numpy()
    rate = float(safe_divide(blocks.weight @ observed_m2, blocks.weight @ blocks.predicted_m2, 0))
    expected_m2 = rate * blocks.predicted_m2.to_numpy()
    variance = compute_block_variance(blocks, rate)
    counts = compute_pseudo_counts(blocks.square.to_numpy(), observed_m2, expected_m2, variance)
    lon, lat = get_square_centres(counts.square.to_numpy())
    return counts.assign(lon=lon, lat=lat, has_own_intercept=False)
