"""Spatial join of footprints to regions, without parsing most of the footprints."""

from collections.abc import Callable

import numpy as np
import shapely
from scipy.ndimage import maximum_filter

from ..core.arrays import BoolArray, FloatArray, GeometryArray, IndexArray
from .footprints import get_representative_points

_MARGIN_DEGREES = 2e-4
"""A footprint with a shorter half-diagonal and no border this near is joined by its box centre."""


def get_join_points(
    bounds: FloatArray, get_polygons: Callable[[IndexArray], GeometryArray], regions: GeometryArray
) -> tuple[FloatArray, FloatArray]:
    """Return for each footprint a point in the same `regions` as its representative point.

    Only footprints near a border are parsed, by `get_polygons(rows)`.
    """
    west, south, east, north = bounds.T
    lon = (west + east) / 2
    lat = (south + north) / 2
    if not len(bounds):
        return lon, lat
    is_large = np.hypot(east - lon, north - lat) > _MARGIN_DEGREES
    rows = np.flatnonzero(is_large | _is_near_border(lon, lat, regions))
    if len(rows):
        lon[rows], lat[rows] = get_representative_points(get_polygons(rows))
    return lon, lat


def _is_near_border(lon: FloatArray, lat: FloatArray, regions: GeometryArray) -> BoolArray:
    """Rasterise the borders of `regions`, dilate by one grid cell, and look up each point."""
    step = 1.5 * _MARGIN_DEGREES
    borders = shapely.get_coordinates(shapely.segmentize(regions, _MARGIN_DEGREES))
    origin = np.array([lon.min(), lat.min()]) - 2 * step
    size = ((np.array([lon.max(), lat.max()]) - origin) // step).astype(int) + 3
    marks = ((borders - origin) // step).astype(int)
    marks = marks[((marks >= 0) & (marks < size)).all(axis=1)]
    grid = np.zeros(size, bool)
    grid[marks[:, 0], marks[:, 1]] = True
    column = ((lon - origin[0]) // step).astype(int)
    row = ((lat - origin[1]) // step).astype(int)
    return maximum_filter(grid, 3)[column, row]


def join_points_to_regions(
    lon: FloatArray, lat: FloatArray, regions: GeometryArray
) -> tuple[IndexArray, IndexArray]:
    """Return the point index and region index of each point that lies in one of `regions`."""
    if not len(regions):
        return np.zeros(0, int), np.zeros(0, int)
    order = np.argsort(lon)
    boxes = shapely.bounds(regions)
    starts = np.searchsorted(lon[order], boxes[:, 0])
    ends = np.searchsorted(lon[order], boxes[:, 2], "right")
    sorted_lat = lat[order]
    shapely.prepare(regions)
    matches = [np.zeros(0, int)]
    for region, box, start, end in zip(regions, boxes, starts, ends, strict=True):
        strip = sorted_lat[start:end]
        rows = order[start:end][(strip >= box[1]) & (strip <= box[3])]
        matches.append(rows[shapely.intersects_xy(region, lon[rows], lat[rows])])
    counts = [len(rows) for rows in matches[1:]]
    return np.concatenate(matches), np.repeat(np.arange(len(regions)), counts)
