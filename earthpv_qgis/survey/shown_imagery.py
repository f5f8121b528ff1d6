"""Identification of the imagery that a rendered map shows over a roof or block."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import BoolArray
from ..core.imagery_source import ImagerySource, Route

SAMPLE_SPACING_PX = 4
"""The map is sampled on a grid with this spacing, in screen pixels."""
_MAX_UNUSABLE_FRACTION = 0.02
_MAX_GAP_FRACTION = 0.1
"""A larger gap makes the unit a nonresponse. Accepting only its yeses would inflate the total."""
_MAX_OBSCURED_FRACTION = 0.5
_MIN_GAP_SAMPLES = 3
"""The side of the smallest gap. Smaller ones are shadows or glints with the no-data value."""
_PLACEHOLDER_SIDE_PX = 160
"""Less than the smallest size at which QGIS draws a tile of 256 pixels."""
_PLACEHOLDER_SIDE_M = 15
_PLACEHOLDER_UNIFORMITY = 0.8
"""The fraction of a placeholder that has one colour. The rest may be its caption."""
_CLIPPED_COLOURS = 0xFF000000, 0xFFFFFFFF
_MIN_CLIPPED_SURROUNDINGS = 0.4
"""Black and white are also shadows and bright roofs, unless they fill this much around the unit."""


class ImageryProblem(Enum):
    LOADING = auto()
    NO_LAYER = auto()
    OUT_OF_VIEW = auto()
    MISSING_PIXELS = auto()
    PLACEHOLDER = auto()
    OBSCURED = auto()
    OSM_ONLY = auto()
    UNKNOWN_LICENCE = auto()


@dataclass(frozen=True)
class ShownImagery:
    """With a `problem`, `name` and `layer_id` are those of the layer that causes it, if any."""

    name: str = ""
    date: str = ""
    problem: ImageryProblem | None = None
    layer_id: str = ""
    is_partial: bool = False
    """Whether the imagery is usable, but has a gap in the unit."""
    visible_fraction: float = 1
    """The fraction of the unit that is on the map. The other fields describe only that part."""


@dataclass(frozen=True, eq=False)
class RenderedLayer:
    layer_id: str
    name: str
    source: ImagerySource | None
    """None if the layer is not imagery."""
    pixels: NDArray[np.uint32]
    """The ARGB value at each sample of the map."""

    def describe(self, problem: ImageryProblem | None = None) -> ShownImagery:
        date = self.source.capture_date if self.source else ""
        return ShownImagery(self.name, date, problem, self.layer_id)

    def find_licence_problem(self) -> ImageryProblem | None:
        if self.source is None or self.source.licence_class is None:
            return ImageryProblem.UNKNOWN_LICENCE if self.source else None
        return None if self.source.route is Route.QGIS else ImageryProblem.OSM_ONLY


def identify_imagery(
    layers: Sequence[RenderedLayer], unit_mask: BoolArray, metres_per_px: float
) -> ShownImagery:
    """Return the imagery that fills most of `unit_mask`, when `layers` are stacked top to bottom.

    The result has a problem if more than 10% of the unit has no imagery, or if more than 2% has
    imagery that QGIS may not rate. It is partial if more than 2% has none.
    """
    if not any(layer.source for layer in layers):
        return ShownImagery(problem=ImageryProblem.NO_LAYER)
    if not unit_mask.any():
        return ShownImagery(problem=ImageryProblem.OUT_OF_VIEW)
    pixels = np.stack([layer.pixels for layer in layers])
    is_opaque = pixels >= 0x80000000
    is_imagery = np.array([layer.source is not None for layer in layers])
    has_imagery = is_opaque & is_imagery[:, None, None]
    is_drawn = has_imagery.any(axis=0)
    top_index = has_imagery.argmax(axis=0)

    def compute_fractions(index: NDArray[np.intp]) -> NDArray[np.float64]:
        return np.bincount(index[unit_mask & is_drawn], minlength=len(layers)) / unit_mask.sum()

    fractions = compute_fractions(top_index)
    for layer, fraction in zip(layers, fractions, strict=True):
        if fraction > _MAX_UNUSABLE_FRACTION and (problem := layer.find_licence_problem()):
            return layer.describe(problem)
    is_gap = _select_dense_squares(~is_drawn, _MIN_GAP_SAMPLES, 1)
    # `unit_mask` is a sample wider than the unit, so the gap's outermost samples do not count.
    is_inner_gap = _sum_squares(np.pad(is_gap, 1, "edge"), 3) == 9
    gap_fraction = float(is_inner_gap[unit_mask].mean())
    if not fractions.any() or gap_fraction > _MAX_GAP_FRACTION:
        return ShownImagery(problem=ImageryProblem.MISSING_PIXELS)
    colours = np.take_along_axis(pixels, top_index[None], axis=0)[0]
    if _has_placeholder(colours, unit_mask & ~is_gap, metres_per_px):
        return ShownImagery(problem=ImageryProblem.PLACEHOLDER)
    obscured = np.where(is_imagery, 0, compute_fractions(is_opaque.argmax(axis=0)))
    if obscured.sum() > _MAX_OBSCURED_FRACTION * (1 - gap_fraction):
        return layers[int(obscured.argmax())].describe(ImageryProblem.OBSCURED)
    shown = layers[int(fractions.argmax())].describe()
    return replace(shown, is_partial=gap_fraction > _MAX_UNUSABLE_FRACTION)


def _has_placeholder(
    colours: NDArray[np.uint32], unit_mask: BoolArray, metres_per_px: float
) -> bool:
    """Return whether the unit's most frequent colour fills an area too large to be a real one."""
    values, counts = np.unique(colours[unit_mask], return_counts=True)
    colour = values[counts.argmax()]
    side_px = max(_PLACEHOLDER_SIDE_PX, _PLACEHOLDER_SIDE_M / metres_per_px)
    side = round(side_px / SAMPLE_SPACING_PX)
    is_uniform = _select_dense_squares(colours == colour, side, _PLACEHOLDER_UNIFORMITY)
    if colour in _CLIPPED_COLOURS:
        surroundings = is_uniform if unit_mask.all() else is_uniform[~unit_mask]
        if surroundings.mean() < _MIN_CLIPPED_SURROUNDINGS:
            return False
    return bool(is_uniform[unit_mask].mean() > _MAX_UNUSABLE_FRACTION)


def _select_dense_squares(mask: BoolArray, side: int, min_fraction: float) -> BoolArray:
    """Return the part of `mask` in squares of `side` that it fills to at least `min_fraction`."""
    side = min(side, *mask.shape)
    if np.count_nonzero(mask) < min_fraction * side**2:
        return np.zeros_like(mask)
    is_dense = _sum_squares(mask, side) >= min_fraction * side**2
    return mask & (_sum_squares(np.pad(is_dense, side - 1), side) > 0)


def _sum_squares(mask: BoolArray, side: int) -> NDArray[np.int64]:
    """Return the count of true values in every square of `side`, from a summed-area table."""
    table = np.pad(mask, (1, 0)).cumsum(axis=0, dtype=np.int64).cumsum(axis=1)
    rows = table[side:] - table[:-side]
    return rows[:, side:] - rows[:, :-side]
