"""Squares of about 1 km that tile each cell. A key is the cell key * 1,000 + the square's index."""

import numpy as np

from ..core.arrays import FloatArray, IndexArray
from .cells import CELLS_PER_DEGREE, format_cell_name, get_cell_box

SQUARE_ROWS = 11
SQUARE_KEYS_PER_CELL = 1000


def count_square_columns(cell: IndexArray | int) -> IndexArray:
    """Return the columns of squares in `cell`: fewer toward the poles, where cells are narrower."""
    lat = (cell % 10_000 + 0.5) / CELLS_PER_DEGREE - 90
    return np.maximum(np.round(SQUARE_ROWS * np.cos(np.radians(lat))), 1).astype(np.int64)


def get_square_indices(cell: int, lon: FloatArray, lat: FloatArray) -> IndexArray:
    """Return the index within `cell` of the square that holds, or is nearest to, each point."""
    west, south, _, _ = get_cell_box(cell)
    columns = count_square_columns(cell)
    column = np.clip((lon - west) * (columns * CELLS_PER_DEGREE), 0, columns - 1)
    row = np.clip((lat - south) * (SQUARE_ROWS * CELLS_PER_DEGREE), 0, SQUARE_ROWS - 1)
    return row.astype(np.int64) * columns + column.astype(np.int64)


def assign_squares(cell: int, bounds: FloatArray) -> IndexArray:
    west, south, east, north = bounds.T
    return get_square_indices(cell, (west + east) / 2, (south + north) / 2)


def get_square_boxes(keys: IndexArray) -> FloatArray:
    cell, index = np.divmod(keys, SQUARE_KEYS_PER_CELL)
    columns = count_square_columns(cell)
    row, column = np.divmod(index, columns)
    west = cell // 10_000 - 180 * CELLS_PER_DEGREE
    south = cell % 10_000 - 90 * CELLS_PER_DEGREE
    corners = [
        west + column / columns,
        south + row / SQUARE_ROWS,
        west + (column + 1) / columns,
        south + (row + 1) / SQUARE_ROWS,
    ]
    return np.column_stack(corners) / CELLS_PER_DEGREE


def get_square_centres(keys: IndexArray) -> tuple[FloatArray, FloatArray]:
    west, south, east, north = get_square_boxes(keys).T
    return (west + east) / 2, (south + north) / 2


def format_square_name(key: int) -> str:
    return f"{format_cell_name(key // SQUARE_KEYS_PER_CELL)}_{key % SQUARE_KEYS_PER_CELL:03d}"
