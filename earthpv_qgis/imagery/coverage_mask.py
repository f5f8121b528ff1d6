"""The coverage mask of a cell's composite: a 32 by 32 grid of patches, about 330 m each."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import shapely

from ..core.arrays import BoolArray, FloatArray, GeometryArray, group_indices
from ..geometry.cells import CELLS_PER_DEGREE, get_cell_box, get_cell_key
from ..geometry.geodesy import LONLAT, approximate_transform, buffer_bounds, get_transform

PATCHES_PER_SIDE = 32
MASK_SHAPE = PATCHES_PER_SIDE, PATCHES_PER_SIDE
PIXEL_M = 10
_SQUARE_PIXELS = 8
"""Pixels are selected in squares of this side."""


def find_touched_patches(bounds: FloatArray) -> dict[int, BoolArray]:
    """Return, per cell, the patches that footprint `bounds` and their yards touch."""
    west, south, east, north = buffer_bounds(bounds, 40).T
    lon = np.concatenate([west, (west + east) / 2, east] * 3)
    lat = np.concatenate([south] * 3 + [(south + north) / 2] * 3 + [north] * 3)
    return {key: count > 0 for key, count in sum_per_patch(lon, lat, np.ones(len(lon))).items()}


def sum_per_patch(lon: FloatArray, lat: FloatArray, values: FloatArray) -> dict[int, FloatArray]:
    """Return, per cell, the sum of the point `values` in each patch."""
    column, row = (
        np.floor(v * CELLS_PER_DEGREE * PATCHES_PER_SIDE).astype(int) % PATCHES_PER_SIDE
        for v in (lon + 180, lat + 90)
    )
    patch = row * PATCHES_PER_SIDE + column
    return {
        key: np.bincount(patch[rows], values[rows], PATCHES_PER_SIDE**2).reshape(MASK_SHAPE)
        for key, rows in group_indices(get_cell_key(lon, lat))
    }


def get_patch_edges(key: int) -> FloatArray:
    """Return the longitudes and the latitudes of the patch edges in cell `key`."""
    box = get_cell_box(key)
    return np.array([np.linspace(*ends, PATCHES_PER_SIDE + 1) for ends in (box[::2], box[1::2])])


def get_patch_boxes(key: int) -> GeometryArray:
    xs, ys = get_patch_edges(key)
    return shapely.box(xs[None, :-1], ys[:-1, None], xs[None, 1:], ys[1:, None])


@dataclass(frozen=True)
class CellGrid:
    """A cell's 10 m pixels, aligned with Sentinel-2's, and the mask of those to compute."""

    crs: str
    west: float
    north: float
    mask: BoolArray

    @classmethod
    def from_patches(cls, key: int, patches: BoolArray, crs: str) -> CellGrid:
        west, south, east, north = get_cell_box(key)
        x, y = get_transform(LONLAT, crs)(*np.meshgrid([west, east], [south, north]))
        step = PIXEL_M * _SQUARE_PIXELS
        xs = np.arange(x.min() // step, x.max() // step + 2) * step
        ys = np.arange(y.max() // step + 1, y.min() // step - 1, -1) * step
        box = xs[0], ys[-1], xs[-1], ys[0]
        to_lonlat = approximate_transform(get_transform(crs, LONLAT), box, 1e-7)
        lon, lat = to_lonlat(*np.meshgrid(xs, ys))
        across = ((lon - west + 180) % 360 - 180) / (east - west)
        column, row = (
            np.floor(v * PATCHES_PER_SIDE).astype(int).clip(-1, PATCHES_PER_SIDE)
            for v in (across, (lat - south) / (north - south))
        )
        corner = np.pad(patches, 1)[row + 1, column + 1]
        squares = corner[:-1, :-1] | corner[:-1, 1:] | corner[1:, :-1] | corner[1:, 1:]
        mask = squares.repeat(_SQUARE_PIXELS, 0).repeat(_SQUARE_PIXELS, 1)
        return cls(crs, float(xs[0]), float(ys[0]), mask)

    def get_squares(self) -> tuple[FloatArray, FloatArray, float]:
        """Return the selected squares' centres, and the distance to their outer pixel centres."""
        row, column = np.nonzero(self.mask[::_SQUARE_PIXELS, ::_SQUARE_PIXELS])
        side = PIXEL_M * _SQUARE_PIXELS
        x = self.west + (column + 0.5) * side
        return x, self.north - (row + 0.5) * side, (side - PIXEL_M) / 2

    def get_pixel_centres(self) -> tuple[FloatArray, FloatArray]:
        row, column = np.nonzero(self.mask)
        return self.west + (column + 0.5) * PIXEL_M, self.north - (row + 0.5) * PIXEL_M
