"""The block layout of a scene's band file, and resampling of its values at points."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.arrays import BoolArray, Box, FloatArray, IndexArray, group_indices
from ..geometry.geodesy import approximate_transform, get_transform
from .coverage_mask import PIXEL_M
from .recipe import CHUNK_POINTS


class PixelWindow(NamedTuple):
    """A pixel range of a file; `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    def intersect(self, other: PixelWindow) -> PixelWindow:
        starts = map(max, self[:2], other[:2])
        ends = map(min, self[2:], other[2:])
        return PixelWindow(*starts, *ends)

    def get_slices(self, outer: PixelWindow) -> tuple[slice, slice]:
        rows = slice(self.top - outer.top, self.bottom - outer.top)
        return rows, slice(self.left - outer.left, self.right - outer.left)


@dataclass(frozen=True)
class BlockLayout:
    """The pixel grid of a file. Its blocks are numbered in row-major order."""

    crs: str
    origin: tuple[float, float]
    pixel_size: tuple[float, float]
    shape: tuple[int, int]
    block_shape: tuple[int, int]

    @property
    def blocks_per_row(self) -> int:
        return -(-self.shape[1] // self.block_shape[1])

    def get_window(self, block: int) -> PixelWindow:
        block_height, block_width = self.block_shape
        row, column = divmod(block, self.blocks_per_row)
        left, top = column * block_width, row * block_height
        unclipped = PixelWindow(left, top, left + block_width, top + block_height)
        return unclipped.intersect(PixelWindow(0, 0, self.shape[1], self.shape[0]))

    def iter_blocks(self, window: PixelWindow) -> Iterator[int]:
        block_height, block_width = self.block_shape
        for row in range(window.top // block_height, (window.bottom - 1) // block_height + 1):
            for column in range(window.left // block_width, (window.right - 1) // block_width + 1):
                yield row * self.blocks_per_row + column

    def build_reader(self, get_block: Callable[[int], IndexArray | None]) -> WindowReader:
        """Return a reader that assembles windows from blocks; 0 where `get_block` gives None."""

        def read_window(window: PixelWindow) -> IndexArray:
            values = np.zeros(window.shape, np.uint16)
            for index in self.iter_blocks(window):
                if (block := get_block(index)) is not None:
                    block_window = self.get_window(index)
                    overlap = block_window.intersect(window)
                    values[overlap.get_slices(window)] = block[overlap.get_slices(block_window)]
            return values

        return read_window

    def get_bounds(self, window: PixelWindow) -> Box:
        xs = self.origin[0] + self.pixel_size[0] * np.array([window.left, window.right])
        ys = self.origin[1] + self.pixel_size[1] * np.array([window.top, window.bottom])
        return xs.min(), ys.min(), xs.max(), ys.max()

    def project_points(
        self, crs: str, x: FloatArray, y: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Transform points from `crs` to the file's CRS."""
        if crs == self.crs:
            return x, y
        tolerance = 1e-3 if abs(self.pixel_size[0]) > 0.1 else 1e-8  # metres, or degrees
        box = float(x.min()), float(y.min()), float(x.max()), float(y.max())
        project = approximate_transform(get_transform(crs, self.crs), box, tolerance)
        result = np.empty((2, *x.shape))
        for start in range(0, x.shape[-1], CHUNK_POINTS):
            chunk = slice(start, start + CHUNK_POINTS)
            result[..., chunk] = project(x[..., chunk], y[..., chunk])
        return result[0], result[1]

    def to_pixel_coordinates(self, x: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the fractional columns and rows of points in the file's CRS."""
        return (x - self.origin[0]) / self.pixel_size[0], (y - self.origin[1]) / self.pixel_size[1]

    def needs_interpolation(self, crs: str) -> bool:
        """Return whether reflectance at the 10 m pixels of `crs` must be interpolated."""
        return crs != self.crs or self.pixel_size[0] != PIXEL_M


WindowReader = Callable[[PixelWindow], IndexArray]
"""Returns the stored values of any window of one file."""


@dataclass(frozen=True)
class SampleSquares:
    """Square areas to read: their centres and half-width."""

    crs: str
    x: FloatArray
    y: FloatArray
    half_width_m: float = 0


def find_required_blocks(
    layout: BlockLayout, squares: SampleSquares, interpolate: bool
) -> dict[int, IndexArray]:
    """Map each block to the indices of the `squares` that are read from it."""
    left, top, right, bottom = _compute_pixel_extents(layout, squares, interpolate)
    inside = np.flatnonzero((left <= right) & (top <= bottom))
    block_height, block_width = layout.block_shape
    blocks = [
        row[inside] // block_height * layout.blocks_per_row + column[inside] // block_width
        for row in (top, bottom)
        for column in (left, right)
    ]
    square_indices = np.tile(inside, len(blocks))
    return {block: square_indices[rows] for block, rows in group_indices(np.concatenate(blocks))}


def intersects_mask(
    layout: BlockLayout, squares: SampleSquares, read_mask: Callable[[PixelWindow], BoolArray]
) -> BoolArray:
    """Return, per square, whether the mask is set anywhere between its corners."""
    left, top, right, bottom = _compute_pixel_extents(layout, squares, interpolate=False)
    inside = (left <= right) & (top <= bottom)
    result = np.zeros(len(inside), bool)
    if not inside.any():
        return result
    left, top, right, bottom = (side[inside] for side in (left, top, right, bottom))
    window = PixelWindow(*map(int, (left.min(), top.min(), right.max() + 1, bottom.max() + 1)))
    mask = read_mask(window)
    if mask.all():
        return inside
    # A summed-area table counts the set pixels of any rectangle in four lookups.
    sums = np.pad(mask.cumsum(0, np.int32).cumsum(1, np.int32), ((1, 0), (1, 0)))
    west = left - window.left
    east = right + 1 - window.left
    north = top - window.top
    south = bottom + 1 - window.top
    count = sums[south, east] - sums[south, west] - sums[north, east] + sums[north, west]
    result[inside] = count > 0
    return result


def _compute_pixel_extents(
    layout: BlockLayout, squares: SampleSquares, interpolate: bool
) -> tuple[IndexArray, ...]:
    """Return each square's left, top, right and bottom pixel; inverted outside the file."""
    radius = squares.half_width_m
    x = np.add.outer([-radius, radius, -radius, radius], squares.x)
    y = np.add.outer([-radius, -radius, radius, radius], squares.y)
    column, row = layout.to_pixel_coordinates(*layout.project_points(squares.crs, x, y))
    # The 0.01 covers the difference between two fits of a projection.
    margin = 0.01 + (0.5 if interpolate and layout.needs_interpolation(squares.crs) else 0)
    height, width = layout.shape
    sides = (
        (column.min(axis=0) - margin).clip(0, width),
        (row.min(axis=0) - margin).clip(0, height),
        (column.max(axis=0) + margin).clip(-1, width - 1),
        (row.max(axis=0) + margin).clip(-1, height - 1),
    )
    return tuple(np.floor(side).astype(int) for side in sides)


class PointSampler:
    """Samples files at the pixel centres of a cell; positions are cached per layout."""

    def __init__(self, crs: str, x: FloatArray, y: FloatArray) -> None:
        self.crs = crs
        self.x = x
        self.y = y
        self._projected: dict[str, tuple[FloatArray, FloatArray]] = {}
        self._readers: dict[tuple[BlockLayout, bool], Callable[[WindowReader], IndexArray]] = {}

    def read_values(
        self, layout: BlockLayout, read_window: WindowReader, interpolate: bool
    ) -> IndexArray:
        """Return the value at each point; 0 outside the file and where a source pixel is nodata."""
        key = layout, interpolate and layout.needs_interpolation(self.crs)
        if key not in self._readers:
            self._readers[key] = self._build_reader(*key)
        return self._readers[key](read_window)

    def _build_reader(
        self, layout: BlockLayout, bilinear: bool
    ) -> Callable[[WindowReader], IndexArray]:
        if layout.crs not in self._projected:
            self._projected[layout.crs] = layout.project_points(self.crs, self.x, self.y)
        column, row = layout.to_pixel_coordinates(*self._projected[layout.crs])
        height, width = layout.shape
        inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        if not inside.any():
            return lambda read_window: np.zeros(len(inside), np.uint16)
        if not inside.all():
            column = column[inside]
            row = row[inside]
        margin = 0.5 if bilinear else 0
        window = PixelWindow(
            int(column.min() - margin),
            int(row.min() - margin),
            int(column.max() + margin) + 1,
            int(row.max() + margin) + 1,
        ).intersect(PixelWindow(0, 0, width, height))
        method = _build_bilinear_resampler if bilinear else _build_nearest_resampler
        resample = method(window.shape, column - window.left, row - window.top)
        if inside.all():
            return lambda read_window: resample(read_window(window))

        def read_values(read_window: WindowReader) -> IndexArray:
            values = np.zeros(len(inside), np.uint16)
            values[inside] = resample(read_window(window))
            return values

        return read_values


def _build_nearest_resampler(
    shape: tuple[int, int], x: FloatArray, y: FloatArray
) -> Callable[[IndexArray], IndexArray]:
    indices = y.astype(np.intp) * shape[1] + x.astype(np.intp)
    return lambda values: values.take(indices)


def _build_bilinear_resampler(
    shape: tuple[int, int], x: FloatArray, y: FloatArray
) -> Callable[[IndexArray], IndexArray]:
    height, width = shape
    is_dense = len(x) > height * width / 2
    if is_dense and _is_half_pixel_grid(x) and _is_half_pixel_grid(y):
        sample_nearest = _build_nearest_resampler((2 * height, 2 * width), 2 * x, 2 * y)
        return lambda values: sample_nearest(_upsample_bilinear(values))
    chunks = [slice(start, start + CHUNK_POINTS) for start in range(0, len(x), CHUNK_POINTS)]
    stencils = [_compute_bilinear_weights(shape, x[chunk], y[chunk]) for chunk in chunks]

    def interpolate(values: IndexArray, corners: IndexArray, weights: FloatArray) -> IndexArray:
        neighbours = values.take(corners)
        is_valid = neighbours.min(axis=0) > 0
        return np.rint((neighbours * weights).sum(axis=0)).astype(np.uint16) * is_valid

    return lambda values: np.concatenate([interpolate(values, *stencil) for stencil in stencils])


def _compute_bilinear_weights(
    shape: tuple[int, int], x: FloatArray, y: FloatArray
) -> tuple[IndexArray, FloatArray]:
    """Return the indices of the four pixels around each point, and their weights."""
    height, width = shape
    x = (x - 0.5).clip(0, width - 1)
    y = (y - 0.5).clip(0, height - 1)
    left = x.astype(np.intp)
    top = y.astype(np.intp)
    dx = x - left
    dy = y - top
    index = top * width + left
    right = dx > 0
    down = (dy > 0) * width
    corners = np.array([index, index + right, index + down, index + right + down], np.int32)
    weights = np.array([(1 - dx) * (1 - dy), dx * (1 - dy), (1 - dx) * dy, dx * dy], np.float32)
    return corners, weights


def _is_half_pixel_grid(position: FloatArray) -> bool:
    """Return whether `position` holds the centres of pixels half as wide as the file's."""
    doubled = 2 * position
    return bool((doubled - np.floor(doubled) == 0.5).all())


def _upsample_bilinear(values: IndexArray) -> IndexArray:
    """Interpolate `values` to twice the resolution, where the weights are always 1/4 and 3/4."""
    # Any sum that includes nodata is negative. All other sums are exact in 32 bits.
    padded = np.pad(values, 1, "edge").astype(np.float32)
    padded[padded == 0] = -np.inf
    near = padded * np.float32(3 / 16)
    far = padded * np.float32(1 / 16)
    height, width = values.shape
    across = np.empty((height + 2, width, 2), np.float32)
    np.add(near[:, 1:-1], far[:, :-2], out=across[..., 0])
    np.add(near[:, 1:-1], far[:, 2:], out=across[..., 1])
    across = across.reshape(height + 2, -1)
    middle = across[1:-1] * np.float32(3)
    result = np.empty((height, 2, 2 * width), np.uint16)
    for half, other in enumerate((across[:-2], across[2:])):
        summed = middle + other
        result[:, half] = np.rint(np.maximum(summed, 0, out=summed), out=summed)
    return result
