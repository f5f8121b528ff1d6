"""The 0.1° cells in which a region is scored and aggregated. A key is column * 10,000 + row."""

from typing import overload

import numpy as np
import shapely

from ..core.arrays import Box, FloatArray, IndexArray

CELLS_PER_DEGREE = 10


@overload
def get_cell_key(lon: FloatArray, lat: FloatArray) -> IndexArray: ...
@overload
def get_cell_key(lon: float, lat: float) -> int: ...
def get_cell_key(lon: FloatArray | float, lat: FloatArray | float) -> IndexArray | int:
    column = np.floor((lon + 180) * CELLS_PER_DEGREE).astype(np.int64) % (360 * CELLS_PER_DEGREE)
    return column * 10_000 + np.floor((lat + 90) * CELLS_PER_DEGREE).astype(np.int64)


def get_cell_row(key: int) -> int:
    return key % 10_000


def format_cell_name(key: int) -> str:
    return f"{key // 10_000:04d}_{key % 10_000:04d}"


def parse_cell_name(name: str) -> int:
    return int(name.replace("_", ""))


def get_cell_box(key: int) -> Box:
    column = key // 10_000 - 180 * CELLS_PER_DEGREE
    row = key % 10_000 - 90 * CELLS_PER_DEGREE
    west, south, east, north = np.array([column, row, column + 1, row + 1]) / CELLS_PER_DEGREE
    return float(west), float(south), float(east), float(north)


def list_cells_in_box(box: Box) -> list[int]:
    """Return the keys of the cells whose interior intersects `box`."""
    west, south, east, north = np.round((np.array(box) + [180, 90, 180, 90]) * CELLS_PER_DEGREE, 6)
    return [
        column % (360 * CELLS_PER_DEGREE) * 10_000 + row
        for column in range(int(np.floor(west)), int(np.ceil(east)))
        for row in range(int(np.floor(south)), int(np.ceil(north)))
    ]


def split_into_tiles(area: shapely.Geometry, degrees: float) -> list[Box]:
    """Return boxes of at most about `degrees` per side that cover `area`."""
    west, south, east, north = area.bounds
    xs = np.linspace(west, east, int(np.ceil((east - west) / degrees - 1e-6)) + 1)
    ys = np.linspace(south, north, int(np.ceil((north - south) / degrees - 1e-6)) + 1)
    tiles = shapely.box(xs[None, :-1], ys[:-1, None], xs[None, 1:], ys[1:, None])
    return [part.bounds for part in shapely.intersection(tiles, area).ravel() if part.area]
