"""The measure of size of roofs, and their selection in a spread order.

On the line of `spread_order`, roofs are sorted by stratum, and then by a `SpatialOrder`. A first
pass over the cells gives `FrameTotals`, and so where each part of the line lies. A second pass
keeps the roofs of lowest priority. Neither holds the roofs of all cells.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ..core.arrays import BoolArray, FloatArray, IndexArray, safe_divide
from ..core.intervals import Z90
from ..core.size_bins import SIZE_BINS, get_size_bin
from .sampling_design import ARRAY_MOMENT_RATIO, SCORE_EDGES, SCORE_FLOOR
from .spread_order import GRID_BITS, spread_random_numbers

SCORE_EXPONENT = 0.6
"""0.5 is optimal for calibrated scores. More finds more PV, but inflates false positives."""
MAX_CONTROL_FRACTION = 0.06
"""Roofs in quadrats only serve as controls, so they make up at most this fraction of a wave."""
_STRATA_SHAPE = 2, len(SCORE_EDGES) + 1, len(SIZE_BINS)
"""Outside or inside a quadrat, by score class (the last is unscored), by size bin."""
_STRATUM_COUNT = int(np.prod(_STRATA_SHAPE))


def _transform_score(score: FloatArray) -> FloatArray:
    return np.maximum(score, SCORE_FLOOR) ** SCORE_EXPONENT


@dataclass(frozen=True)
class FrameUnits:
    """The roofs of one cell that are eligible for selection, one array element each."""

    row: IndexArray
    area_m2: FloatArray
    array_m2: FloatArray
    """Proportional to the panel area that the roof has, if it has any."""
    score: FloatArray
    in_quadrat: BoolArray
    location: IndexArray
    """The index in the cell's `SpatialOrder`."""
    random_number: FloatArray
    """Uniform, and independent between roofs."""

    @cached_property
    def size(self) -> FloatArray:
        """The measure of size, without the factor of the roof's stratum."""
        return np.where(np.isnan(self.score), 1, _transform_score(self.score)) * self.array_m2

    @cached_property
    def stratum(self) -> IndexArray:
        score_class = np.searchsorted(SCORE_EDGES, self.score)
        indices = self.in_quadrat, score_class, get_size_bin(self.area_m2)
        return np.asarray(np.ravel_multi_index(indices, _STRATA_SHAPE))


@dataclass(frozen=True)
class LineLayout:
    """Where the roofs of each cell and stratum lie on the line, which has the length 1."""

    starts: FloatArray
    """By cell and stratum."""
    factors: FloatArray
    """By stratum, the multiplier of `FrameUnits.size`."""
    frame_size: float
    shift: float


@dataclass(frozen=True)
class FrameTotals:
    """The sums over a sampling frame on which the measure of size and the order depend."""

    sizes: FloatArray
    """The sum of `FrameUnits.size` by cell and stratum."""
    score_totals: FloatArray
    """Per size bin: the number of scored roofs, and the sum of their scores."""
    moments: FloatArray
    """Σ x, Σ E[A] and Σ E[A²] / x over scored roofs outside quadrats, for panel area A."""

    @classmethod
    def from_units(cls, units: FrameUnits) -> FrameTotals:
        has_score = ~np.isnan(units.score)
        bins = get_size_bin(units.area_m2[has_score])
        score_totals = [
            np.bincount(bins, v, len(SIZE_BINS)) for v in (None, units.score[has_score])
        ]
        is_regular = has_score & ~units.in_quadrat
        size, array_m2 = units.size[is_regular], units.array_m2[is_regular]
        expected_m2 = units.score[is_regular] * array_m2
        terms = size, expected_m2, ARRAY_MOMENT_RATIO * expected_m2 * array_m2 / size
        sizes = np.bincount(units.stratum, units.size, _STRATUM_COUNT)
        return cls(sizes[None], np.array(score_totals), np.sum(terms, axis=1))

    @classmethod
    def concatenate(cls, cells: Sequence[FrameTotals]) -> FrameTotals:
        """Return the totals of `cells`, which follow one another on the line in this order."""
        return cls(
            np.array([row for cell in cells for row in cell.sizes]).reshape(-1, _STRATUM_COUNT),
            np.sum([cell.score_totals for cell in cells], axis=0),
            np.sum([cell.moments for cell in cells], axis=0),
        )

    @property
    def frame_size(self) -> float:
        """The sum of the measure of size."""
        return float(self.sizes.sum(axis=0) @ self._compute_factors())

    def lay_out(self, shift: float) -> LineLayout:
        """Return the layout of the line. `shift` is a uniform random number."""
        factors, frame_size = self._compute_factors(), self.frame_size
        lengths = (self.sizes * factors).T / frame_size
        starts = lengths.cumsum().reshape(lengths.shape) - lengths
        return LineLayout(starts.T, factors, frame_size, shift)

    def predict_relative_margin(self, sample_size: int) -> float | None:
        """Return the relative half-width of the 90% sampling interval, for calibrated scores."""
        size, mean, second_moment = self.moments
        if not mean:
            return None
        variance_factor = max(1 / sample_size - 1 / self.score_totals[0].sum(), 0)
        return float(Z90 * np.sqrt(max(second_moment * size / mean**2 - 1, 0) * variance_factor))

    def _compute_factors(self) -> FloatArray:
        """Impute unscored roofs' scores by size bin, and cap the fraction of control roofs."""
        counts, scores = self.score_totals
        mean_score = safe_divide(scores, counts, safe_divide(scores.sum(), counts.sum(), 1))
        factors = np.ones(_STRATA_SHAPE)
        factors[:, -1] = _transform_score(mean_score)
        outside, inside = (self.sizes.sum(axis=0).reshape(_STRATA_SHAPE) * factors).sum((1, 2))
        max_inside = outside * MAX_CONTROL_FRACTION / (1 - MAX_CONTROL_FRACTION)
        factors[1] *= min(safe_divide(max_inside, inside, 1), 1) or 1
        return factors.ravel()


def select_candidates(
    units: FrameUnits, layout: LineLayout, cell_index: int, sample_size: int
) -> pd.DataFrame:
    """Return the `sample_size` + 1 of a cell's `units` that have the lowest priorities."""
    order = np.argsort(units.stratum * 4**GRID_BITS + units.location + units.random_number)
    stratum = units.stratum[order]
    size = units.size[order] * layout.factors[stratum]
    length = size / layout.frame_size
    offset = length.cumsum() - length
    start = layout.starts[cell_index, stratum] + offset - offset[np.searchsorted(stratum, stratum)]
    priority = spread_random_numbers(start, length, layout.shift, units.random_number[order]) / size
    columns = {
        "row": units.row[order],
        "size": size,
        "priority": priority,
        "spread_position": start,
    }
    return pd.DataFrame(columns).nsmallest(sample_size + 1, "priority")


def merge_candidates(cells: Iterable[pd.DataFrame], sample_size: int) -> pd.DataFrame:
    """Return the `sample_size` + 1 lowest priorities of all `cells`, in ascending order."""
    merged = None
    for candidates in cells:
        merged = pd.concat([merged, candidates]).nsmallest(sample_size + 1, "priority")
    return pd.concat([merged], ignore_index=True)
