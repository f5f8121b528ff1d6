"""Random numbers that spread every prefix of a priority sample, and the variance that this saves.

The units lie end to end on a line of length 1, each as long as its part of the measure of size.
A randomly shifted van der Corput sequence (0, 1/2, 1/4, 3/4, 1/8, ...) visits the line, so its
first 2^k points are a systematic sample, and any other prefix is nearly one. A unit's random number
is the probability integral transform of its first visit. That is uniform, as priority sampling
requires, but neighbours on the line rarely both get a low one.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

import numpy as np
import pandas as pd

from ..core.arrays import FloatArray, IndexArray, safe_divide
from ..geometry.cells import CELLS_PER_DEGREE, get_cell_box
from ..geometry.footprints import mix_bits

_LINE_BITS = 48
"""The line has 2^48 positions, so that a float holds any index of the sequence exactly."""
GRID_BITS = 8
"""Roofs of one cell are ordered on a grid of 256 by 256, about 40 m."""
_CELL_BITS = 12
_PERMUTATIONS = np.array(list(permutations(range(4))))
_MAX_AUTOCORRELATION = 0.5
"""Limits the effect of a few large residuals that are neighbours by chance."""


@dataclass(frozen=True)
class SpatialOrder:
    """A random order of space that keeps each quadrant of a quadtree together.

    This is the order of GRTS (Stevens and Olsen, 2004). Along a fixed curve, the variance of a
    systematic sample would depend on chance periods among the few largest arrays.
    """

    salt: np.uint64

    def sort_cells(self, keys: list[int]) -> list[int]:
        """Return the cell `keys` in this order."""
        column, row = np.divmod(np.array(keys, np.int64), 10_000)
        return [keys[index] for index in np.argsort(self.compute_indices(column, row, _CELL_BITS))]

    def locate_roofs(self, cell: int, bounds: FloatArray) -> IndexArray:
        """Return the index of each of `bounds` in the order of `cell`."""
        offsets = ((bounds[:, :2] + bounds[:, 2:]) / 2 - get_cell_box(cell)[:2]) * CELLS_PER_DEGREE
        column, row = np.clip(offsets * 2**GRID_BITS, 0, 2**GRID_BITS - 1).astype(np.int64).T
        return self._grid_indices[column, row]

    def compute_indices(self, column: IndexArray, row: IndexArray, bit_count: int) -> IndexArray:
        """Return the index of each `column` and `row` on a grid with 2^`bit_count` of either."""
        index = np.zeros_like(column)
        for level, bit in enumerate(reversed(range(bit_count))):
            node = mix_bits((index + 4**level).astype(np.uint64) ^ self.salt)
            permutation = (node % np.uint64(len(_PERMUTATIONS))).astype(np.int64)
            quadrant = 2 * ((column >> bit) & 1) + ((row >> bit) & 1)
            index = 4 * index + _PERMUTATIONS[permutation, quadrant]
        return index

    @cached_property
    def _grid_indices(self) -> IndexArray:
        column, row = np.indices((2**GRID_BITS,) * 2, dtype=np.int64)
        return self.compute_indices(column, row, GRID_BITS)


def spread_random_numbers(
    start: FloatArray, length: FloatArray, shift: float, jitter: FloatArray
) -> FloatArray:
    """Return a uniform number for each unit that covers `length` of the line from `start`.

    `shift` is uniform and common to all units. `jitter` is uniform and independent between them.
    """
    visit = _find_first_visit(start + shift, length)
    before, after = (_compute_visit_probability(visit + step, length) for step in (0, 1))
    return before + jitter * (after - before)


def _find_first_visit(start: FloatArray, length: FloatArray) -> FloatArray:
    """Return the index of the first van der Corput point in each interval, modulo 1."""
    before = (start * 2**_LINE_BITS).astype(np.int64)
    last = np.maximum(((start + length) * 2**_LINE_BITS).astype(np.int64), before + 1)
    # The first point is the one with the most trailing zeros, and its index is its bits reversed.
    zero_count = np.frexp(before ^ last)[1] - 1
    point = (last >> zero_count << zero_count) % 2**_LINE_BITS
    bits = np.unpackbits(point.astype("<u8").view(np.uint8), bitorder="little")
    return (np.packbits(bits).view(">u8") >> np.uint64(64 - _LINE_BITS)).astype(float)


def _compute_visit_probability(point_count: FloatArray, length: FloatArray) -> FloatArray:
    """Return the probability that the first `point_count` points visit an interval of `length`.

    That is the sum of min(gap, `length`) over the gaps between the points, which have two sizes.
    """
    base_count = np.floor(np.ldexp(0.5, np.frexp(point_count)[1]))
    gap = 1 / np.maximum(base_count, 1)
    halved_count = point_count - base_count
    in_halves = 2 * halved_count * np.minimum(length, gap / 2)
    return in_halves + (base_count - halved_count) * np.minimum(length, gap)


def estimate_design_effects(sample: pd.DataFrame, weighted_residuals: FloatArray) -> FloatArray:
    """Return for each unit of `sample` the variance of its wave over that of a Poisson sample.

    The successive difference estimator (Wolter, 2007) gives 1 − ρ, for the autocorrelation ρ of
    `weighted_residuals` along the line. Missing ranks thin the sample at random, which loses that
    fraction of the gain. A wave without `spread_position` has independent random numbers.
    """
    effects = np.ones(len(sample))
    if "spread_position" not in sample:
        return effects
    position, rank = sample.spread_position.to_numpy(float), sample["rank"].to_numpy()
    for rows in sample.groupby("wave").indices.values():
        if np.isnan(position[rows]).any():
            continue
        residuals = weighted_residuals[rows[np.argsort(position[rows])]]
        correlation = safe_divide(residuals[1:] @ residuals[:-1], residuals @ residuals, 0)
        response_rate = len(rows) / (np.ptp(rank[rows]) + 1)
        effects[rows] -= response_rate * np.clip(correlation, 0, _MAX_AUTOCORRELATION)
    return effects
