"""The sampling frame of blocks: a grid that nests in the 1 km squares, clipped to an area."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import shapely

from ..core.arrays import FloatArray, GeometryArray, IndexArray, safe_divide
from ..core.enums import UnitType
from ..geometry.cells import CELLS_PER_DEGREE, get_cell_box, list_cells_in_box
from ..geometry.geodesy import get_degree_lengths_m
from ..geometry.km_grid import SQUARE_KEYS_PER_CELL, SQUARE_ROWS, count_square_columns
from ..geometry.polygon_array import PolygonArray
from ..geometry.zonal import compute_pixel_weights

FIRST_BLOCK_RANK = 100_001
"""Blocks are numbered apart from roofs, so that copies of a review can add either and merge."""
_MIN_COVERAGE = 1e-7
"""A smaller fraction of a block is a rounding error of the area's border."""


@dataclass(frozen=True)
class BlockFrame:
    """The frame that one wave of blocks was drawn from."""

    unit_type: UnitType
    block_size_m: float
    area: shapely.Geometry
    """The extent that the blocks tile, in longitude and latitude."""
    squares: pd.DataFrame
    """`size` (the measure of size) and `land_m2` by square key. `size` sums to the land in km²."""
    block_count: int

    @classmethod
    def merge(cls, frames: Sequence[BlockFrame]) -> BlockFrame:
        """Return the union of `frames`. A square comes from the last that has most of its land."""
        if len(frames) == 1:
            return frames[0]
        squares = pd.concat([frame.squares for frame in frames])
        squares = squares.sort_values("land_m2", kind="stable")
        return replace(
            frames[-1],
            area=shapely.union_all([frame.area for frame in frames]),
            squares=squares[~squares.index.duplicated(keep="last")].sort_index(),
            block_count=max(frame.block_count for frame in frames),
        )


@dataclass(frozen=True)
class BlockGrid:
    """The blocks of one cell. Its arrays have the `shape` (rows from the south, columns)."""

    cell: int
    shape: tuple[int, int]

    @classmethod
    def create(cls, cell: int, block_size_m: float) -> BlockGrid:
        """Divide each square of `cell` into the blocks whose sides are nearest `block_size_m`."""
        _, south, _, north = get_cell_box(cell)
        squares = np.array([SQUARE_ROWS, count_square_columns(cell)])
        sides_m = np.array(get_degree_lengths_m((south + north) / 2))[::-1] / CELLS_PER_DEGREE
        rows, columns = squares * np.maximum(np.round(sides_m / squares / block_size_m), 1)
        return cls(cell, (int(rows), int(columns)))

    @property
    def block_m2(self) -> FloatArray:
        """The area of a whole block in each row, as a column vector."""
        rows, columns = self.shape
        lat = get_cell_box(self.cell)[1] + (np.arange(rows) + 0.5) / rows / CELLS_PER_DEGREE
        east, north = get_degree_lengths_m(lat)
        return (east * north / (rows * columns * CELLS_PER_DEGREE**2))[:, None]

    def to_grid(self, lon: FloatArray, lat: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the fractional column and row of each point."""
        west, south, _, _ = get_cell_box(self.cell)
        rows, columns = np.multiply(self.shape, CELLS_PER_DEGREE)
        return (lon - west) * columns, (lat - south) * rows

    def get_boxes(self, indices: IndexArray) -> GeometryArray:
        """Return the unclipped outlines of the blocks at the flat `indices`."""
        row, column = np.divmod(indices, self.shape[1])
        west, south, east, north = get_cell_box(self.cell)
        lon = np.linspace(west, east, self.shape[1] + 1)
        lat = np.linspace(south, north, self.shape[0] + 1)
        return shapely.box(lon[column], lat[row], lon[column + 1], lat[row + 1])

    def list_near(self, area: shapely.Geometry) -> IndexArray:
        """Return the flat indices of the blocks under the bounding boxes of the parts of `area`."""
        rows, columns = self.shape
        west, south, east, north = shapely.bounds(shapely.get_parts(area)).T
        corners = np.column_stack([*self.to_grid(west, south), *self.to_grid(east, north)])
        windows = [
            (np.arange(bottom, top + 1)[:, None] * columns + np.arange(left, right + 1)).ravel()
            for left, bottom, right, top in corners.astype(int).clip(0, [columns - 1, rows - 1] * 2)
        ]
        return np.unique(np.concatenate(windows))

    def get_centres(self, indices: IndexArray) -> tuple[FloatArray, FloatArray]:
        """Return the longitude and latitude of the centres of the blocks at the flat `indices`."""
        row, column = np.divmod(indices, self.shape[1])
        west, south, _, _ = get_cell_box(self.cell)
        rows, columns = np.multiply(self.shape, CELLS_PER_DEGREE)
        return west + (column + 0.5) / columns, south + (row + 0.5) / rows

    def get_square_keys(self) -> IndexArray:
        """Return the key of each block's square."""
        rows, columns = self.shape
        square_columns = count_square_columns(self.cell)
        row = np.arange(rows, dtype=np.int64)[:, None] * SQUARE_ROWS // rows
        column = np.arange(columns) * square_columns // columns
        return self.cell * SQUARE_KEYS_PER_CELL + row * square_columns + column

    def compute_coverage(self, polygons: GeometryArray) -> FloatArray:
        """Return the fraction of each block that the disjoint `polygons` cover."""
        parts = _get_polygon_parts(polygons)
        if not len(parts):
            return np.zeros(self.shape)
        pixels = compute_pixel_weights(PolygonArray.from_polygons(parts), self.to_grid)
        rows, columns = self.shape
        is_inside = (pixels.row >= 0) & (pixels.row < rows)
        is_inside &= (pixels.column >= 0) & (pixels.column < columns)
        indices = (pixels.row * columns + pixels.column)[is_inside]
        coverage = np.bincount(indices, pixels.weight[is_inside], rows * columns)
        return np.where(coverage > _MIN_COVERAGE, coverage, 0).reshape(self.shape)

    def sum_over_boxes(self, bounds: FloatArray, *variables: FloatArray) -> FloatArray:
        """Sum each of `variables` by block, dividing a row among the blocks at its corners."""
        rows, columns = self.shape
        left, bottom = self.to_grid(bounds[:, 0], bounds[:, 1])
        right, top = self.to_grid(bounds[:, 2], bounds[:, 3])
        sums = np.zeros((len(variables), rows * columns))
        column_parts = _split_interval(left, right, columns)
        for row, row_fraction in _split_interval(bottom, top, rows):
            for column, column_fraction in column_parts:
                indices, fraction = row * columns + column, row_fraction * column_fraction
                sums += [np.bincount(indices, v * fraction, rows * columns) for v in variables]
        return sums.reshape(-1, rows, columns)


def _split_interval(
    low: FloatArray, high: FloatArray, count: int
) -> list[tuple[IndexArray, FloatArray]]:
    """Return the index and the fraction of the first and of the last part of each interval."""
    first, last = (np.clip(end, 0, count - 1).astype(np.int64) for end in (low, high))
    fraction = np.clip(safe_divide((first + last + 1) / 2 - low, high - low, 1), 0, 1)
    return [(first, fraction), (last, 1 - fraction)]


def _get_polygon_parts(geometries: GeometryArray | shapely.Geometry) -> GeometryArray:
    parts = shapely.get_parts(shapely.get_parts(np.array(geometries, object)))
    return parts[shapely.area(parts) > 0]


def keep_polygons(geometry: shapely.Geometry) -> shapely.Geometry:
    """Return `geometry` as a multipolygon, without the points and lines of an overlay."""
    return shapely.MultiPolygon(list(_get_polygon_parts(geometry)))


def split_area_by_cell(area: shapely.Geometry) -> Iterator[tuple[int, shapely.Geometry | None]]:
    """Yield each cell that `area` reaches with its part of `area`, or None if that is all of it.

    Each column of cells is cut out first, so that a long border is not clipped once per cell.
    """
    keys = {
        key for box in shapely.bounds(_get_polygon_parts(area)) for key in list_cells_in_box(box)
    }
    cells = np.array(sorted(keys), np.int64)
    for column in np.split(cells, np.flatnonzero(np.diff(cells // 10_000)) + 1):
        boxes = shapely.box(*np.reshape([get_cell_box(key) for key in column], (-1, 4)).T)
        strip = keep_polygons(area.intersection(shapely.box(*shapely.total_bounds(boxes))))
        shapely.prepare(strip)
        for key, box in zip(column.tolist(), boxes, strict=True):
            if strip.covers(box):
                yield key, None
            elif strip.intersects(box) and (part := strip.intersection(box)).area:
                yield key, keep_polygons(part)
