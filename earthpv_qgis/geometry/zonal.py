"""Exact coverage fractions of polygons on a pixel grid, by signed-area accumulation.

As in font rasterisers, every edge is split at the row and then the column boundaries. Each segment
adds its signed height to its own pixel and the next, apportioned by its mean x. A cumulative sum
over the polygon's window then gives the fraction of each pixel that it covers.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_matrix

from ..core.arrays import FloatArray, IndexArray, counts_to_offsets
from ..core.errors import InputError
from ..core.limits import MAX_FOOTPRINT_PIXELS
from .geodesy import Transform
from .polygon_array import PolygonArray

_CHUNK_VERTICES = 32_000
"""Small enough to stay in cache, large enough for numpy to run without the interpreter lock."""
_MIN_COVERAGE = 1e-10


@dataclass(frozen=True)
class PixelWeights:
    """Polygon i covers pixels (row, column)[start[i]:start[i + 1]], by the fractions `weight`."""

    start: IndexArray
    row: IndexArray
    column: IndexArray
    weight: FloatArray

    @property
    def polygon_index(self) -> IndexArray:
        return np.repeat(np.arange(len(self.start) - 1), np.diff(self.start))


def find_unique_pixels(row: IndexArray, column: IndexArray) -> tuple[IndexArray, ...]:
    """Return the unique (`row`, `column`) pixels, and each input's index among them."""
    top = row.min()
    left = column.min()
    width = column.max() - left + 1
    flat = (row - top).astype(np.int64) * width + (column - left)
    used = np.zeros(flat.max() + 1, bool)
    used[flat] = True
    pixels = np.flatnonzero(used).astype(np.int32)
    inverse = np.empty(len(used), np.int32)
    inverse[pixels] = np.arange(len(pixels), dtype=np.int32)
    row_offset = pixels // width
    return row_offset + top, pixels - row_offset * width + left, inverse.take(flat)


def compute_zonal_means(
    weights: PixelWeights, pixel_index: IndexArray, values: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each polygon's band means over valid pixels, and its valid area fraction.

    `values` is (pixel, band), NaN where invalid; `pixel_index` maps `weights` to its rows.
    """
    invalid = np.isnan(values[:, 0])
    weight = weights.weight
    valid = total = np.add.reduceat(weight, weights.start[:-1])
    if invalid.any():
        values = np.where(invalid[:, None], 0, values)
        weight = weight * ~invalid.take(pixel_index)
        valid = np.add.reduceat(weight, weights.start[:-1])
    matrix = csr_matrix((weight, pixel_index, weights.start), shape=(len(total), len(values)))
    with np.errstate(invalid="ignore"):
        return (matrix @ values) / valid[:, None], valid / total


def compute_pixel_weights(outlines: PolygonArray, to_pixels: Transform) -> PixelWeights:
    """Rasterise at least one polygon on the grid whose (column, row) `to_pixels` gives."""
    splits = np.searchsorted(outlines.start, np.arange(0, outlines.start[-1], _CHUNK_VERTICES))
    splits = np.unique(np.append(splits, len(outlines)))
    chunks = []
    pixel_count = 0
    for first, last in pairwise(splits):
        part = outlines.get_slice(first, last).apply_transform(to_pixels)
        # Estimate the pixels inside the polygons' boxes, plus those that their edges cross.
        width, height = (part.bounds[:, 2:] - part.bounds[:, :2]).T
        pixel_count += (width * height + (width + height) * part.vertex_counts / 4).sum()
        if pixel_count > MAX_FOOTPRINT_PIXELS:
            raise InputError(
                "The polygons of one cell cover it many times over, so they are not building "
                "footprints. Check the layer, and remove duplicates and stray vertices."
            )
        chunks.append(_rasterise(part))
    counts, row, column, weight = (np.concatenate(parts) for parts in zip(*chunks, strict=True))
    return PixelWeights(counts_to_offsets(counts), row, column, weight)


def _rasterise(outlines: PolygonArray) -> tuple[IndexArray, IndexArray, IndexArray, FloatArray]:
    left, top, right, bottom = np.floor(outlines.bounds.T)
    width = right - left + 1
    height = bottom - top + 1
    window = counts_to_offsets((width * height).astype(np.int64))

    polygon = _get_run_indices(outlines.start)
    x = outlines.x - left.take(polygon)
    y = outlines.y - top.take(polygon)
    dy = np.diff(y)
    edge: IndexArray = np.flatnonzero((outlines.winding[:-1] != 0) & (np.abs(dy) > 1e-12))
    polygon = polygon.take(edge)
    dy = dy.take(edge)
    x0 = x.take(edge)
    y0 = y.take(edge)
    slope = (x[1:].take(edge) - x0) / dy
    sign = np.sign(dy) * outlines.winding.take(edge)

    edge, row, y_low, y_high = _split_at_integers(y0, y0 + dy)
    polygon = polygon.take(edge)
    x0 = x0.take(edge)
    y0 = y0.take(edge)
    slope = slope.take(edge)
    rise = (y_high - y_low) * sign.take(edge)
    stride = width.take(polygon)
    base = window.take(polygon) + row * stride
    x_a = x0 + (y_low - y0) * slope
    x_b = x0 + (y_high - y0) * slope
    # Rounding must not move a segment out of its window.
    limit = stride - 1e-10
    x_low = np.minimum(np.maximum(np.minimum(x_a, x_b), 0), limit)
    x_high = np.minimum(np.maximum(np.maximum(x_a, x_b), 0), limit)
    coverage = np.abs(np.cumsum(_accumulate_segments(base, x_low, x_high, rise, int(window[-1]))))

    pixel = np.flatnonzero(coverage > _MIN_COVERAGE)
    start = np.searchsorted(pixel, window)
    polygon = _get_run_indices(start)
    within = pixel - window.take(polygon)
    stride = width.take(polygon)
    row = np.floor(within / stride)
    column = within - row * stride + left.take(polygon)
    row += top.take(polygon)
    return np.diff(start), row.astype(np.int32), column.astype(np.int32), coverage.take(pixel)


def _accumulate_segments(
    base: FloatArray, x_low: FloatArray, x_high: FloatArray, rise: FloatArray, size: int
) -> FloatArray:
    """Return the steps in coverage that segments add to the pixel rows that start at `base`.

    Most segments lie in one column. The others are clipped in place, and only their rest is split.
    """
    column = np.floor(x_low)
    crossing = np.flatnonzero(x_high > column + 1)
    start, border, end = x_low.take(crossing), column.take(crossing) + 1, x_high.take(crossing)
    rise_per_x = rise.take(crossing) / (end - start)
    x_high[crossing] = border
    rise[crossing] = rise_per_x * (border - start)
    step = np.zeros(size + 1)

    def add_parts(
        base: FloatArray, column: FloatArray, low: FloatArray, high: FloatArray, rise: FloatArray
    ) -> None:
        carry = rise * ((low + high) * 0.5 - column)
        pixel = (base + column).astype(np.int64)
        step[:-1] += np.bincount(pixel, rise - carry, size)
        step[1:] += np.bincount(pixel, carry, size)

    add_parts(base, column, x_low, x_high, rise)
    part, column, low, high = _split_at_integers(border, end)
    add_parts(
        base.take(crossing).take(part), column, low, high, rise_per_x.take(part) * (high - low)
    )
    return step[:-1]


def _split_at_integers(
    a: FloatArray, b: FloatArray
) -> tuple[IndexArray, FloatArray, FloatArray, FloatArray]:
    """Split intervals `a`..`b` at integers; return each part's interval index, floor, low, high."""
    low = np.minimum(a, b)
    high = np.maximum(a, b)
    first = np.floor(low)
    start = counts_to_offsets((np.floor(high) - first).astype(np.int64) + 1)
    source = _get_run_indices(start)
    integer = (first - start[:-1]).take(source) + np.arange(len(source), dtype=float)
    low = np.maximum(low.take(source), integer)
    high = np.minimum(high.take(source), integer + 1)
    return source, integer, low, high


def _get_run_indices(start: IndexArray) -> IndexArray:
    """Return each item's run, from the offsets `start`. Unlike np.repeat, it releases the GIL."""
    return np.cumsum(np.bincount(start[1:-1], minlength=start[-1] + 1)[:-1])
