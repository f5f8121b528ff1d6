"""The grid of blocks that tracks a mapper's progress through a quadrat."""

import numpy as np
import shapely

from ..geometry.geodesy import LocalProjection

BLOCK_M = 200
"""About one screen at the zoom where a small array is visible."""


def split_into_blocks(boundary: shapely.Geometry) -> dict[int, shapely.Geometry]:
    """Return the blocks clipped to `boundary`, numbered from 1 in row-major order."""
    local_crs = LocalProjection.from_box(boundary.bounds)
    shape = local_crs.to_metres(boundary)
    west, south, east, north = shape.bounds
    xs = np.linspace(west, east, max(round((east - west) / BLOCK_M), 1) + 1)
    ys = np.linspace(north, south, max(round((north - south) / BLOCK_M), 1) + 1)
    squares = shapely.box(xs[None, :-1], ys[1:, None], xs[None, 1:], ys[:-1, None]).ravel()
    blocks = shapely.buffer(shapely.intersection(squares, shape), 0)
    return dict(enumerate(local_crs.to_lonlat(blocks[shapely.area(blocks) > 1]), 1))


def build_square(lon: float, lat: float, area_km2: float) -> shapely.Geometry:
    """Return a square of `area_km2` centred on (`lon`, `lat`)."""
    half_side_m = 500 * np.sqrt(area_km2)
    return LocalProjection(lon, lat).to_lonlat(
        shapely.box(-half_side_m, -half_side_m, half_side_m, half_side_m)
    )
