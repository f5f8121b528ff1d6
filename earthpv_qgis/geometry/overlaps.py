"""Detection of footprints that duplicate, or are part of, a larger footprint."""

from collections.abc import Callable

import numpy as np
import shapely

from ..core import arrays
from ..core.arrays import FloatArray, GeometryArray, IndexArray, counts_to_offsets
from ..core.errors import InputError
from ..core.limits import MAX_FOOTPRINT_PAIRS
from .polygon_array import PolygonArray

MAX_OVERLAP_FRACTION = 0.4
"""A footprint is dropped if a larger one covers more than this fraction of it. Badly traced
neighbours overlap less; two sources that lie a few metres apart overlap more."""
NEIGHBOUR_MARGIN_M = 50
"""Footprints this far outside an area are compared with those inside it."""
MAX_ROOF_M2 = 1e6
"""No building is this large."""
_ENCLOSURE_MIN_ROOFS = 12
_ENCLOSURE_MAX_FILL = 0.6
_STRIP_DEGREES = 2e-4
_CHUNK_PAIRS = 50_000


def find_covered_rows(
    outlines: PolygonArray,
    candidates: IndexArray,
    area: FloatArray,
    get_ranks: Callable[[IndexArray], IndexArray],
    get_polygons: Callable[[IndexArray], GeometryArray],
) -> IndexArray:
    """Return the `candidates` that are enclosures, or lie under a kept footprint of higher rank.

    `area` is in square degrees. Axis-aligned, then oriented boxes exclude most pairs without GEOS.
    """
    bounds = outlines.bounds.T.take(candidates, axis=1).T
    min_overlap = MAX_OVERLAP_FRACTION * area
    a, b = candidates[_find_overlapping_boxes(bounds, min_overlap[candidates])]
    for _ in range(2):  # along a wall of each
        if not len(a):
            break
        chunks = _split_chunks(np.arange(len(a)))
        max_overlap = np.concatenate([_bound_overlap_area(outlines, a[i], b[i]) for i in chunks])
        may_overlap = max_overlap > np.minimum(min_overlap[a], min_overlap[b])
        a, b = b[may_overlap], a[may_overlap]  # swapped for the second round
    if not len(a):
        return np.zeros(0, int)
    rows, position = np.unique(np.concatenate([a, b]), return_inverse=True)
    ranks = get_ranks(rows)[position].reshape(2, -1)
    small, large = np.where(ranks[0] < ranks[1], (a, b), (b, a))
    order = np.argsort(-ranks.max(axis=0), kind="stable")
    is_overlap = np.zeros(len(order), bool)
    for pairs in _split_chunks(order):
        parsed, inverse = np.unique(np.append(small[pairs], large[pairs]), return_inverse=True)
        shapes = get_polygons(parsed)[inverse].reshape(2, -1)
        interiors_meet = shapely.relate_pattern(*shapes, "2********")  # most of them only touch
        overlap_area = shapely.area(shapely.intersection(*shapes[:, interiors_meet]))
        is_overlap[pairs[interiors_meet]] = overlap_area > min_overlap[small[pairs[interiors_meet]]]
    covered_rows = small[order[is_overlap[order]]]
    covering_rows = large[order[is_overlap[order]]]
    dropped = set(_find_enclosures(covered_rows, covering_rows, area).tolist())
    for row, cover in zip(covered_rows.tolist(), covering_rows.tolist(), strict=True):
        if cover not in dropped:
            dropped.add(row)
    return np.array(sorted(dropped), int)


def _find_enclosures(covered: IndexArray, covering: IndexArray, area: FloatArray) -> IndexArray:
    """Return outlines of blocks or sites: rows that cover many roofs but are not filled by them."""
    rows, inverse, counts = np.unique(covering, return_inverse=True, return_counts=True)
    fill = np.bincount(inverse, area[covered], len(rows)) / area[rows]
    return rows[(counts >= _ENCLOSURE_MIN_ROOFS) & (fill < _ENCLOSURE_MAX_FILL)]


def _split_chunks(pairs: IndexArray) -> list[IndexArray]:
    return np.array_split(pairs, 1 + len(pairs) // _CHUNK_PAIRS) if len(pairs) else []


def _find_overlapping_boxes(bounds: FloatArray, min_area: FloatArray) -> IndexArray:
    """Return the (2, n) pairs of `bounds` that overlap by more than their lower `min_area`.

    This is a sweep over strips of latitude, concatenated along x; a box is in each strip it meets.
    """
    if len(bounds) < 2:
        return np.zeros((2, 0), int)
    west, south, east, north = bounds.T
    first = np.floor((south - south.min()) / _STRIP_DEGREES).astype(int)
    count = np.floor((north - south.min()) / _STRIP_DEGREES).astype(int) - first + 1
    box = np.repeat(np.arange(len(bounds)), count)
    strip = arrays.concatenate_ranges(first, count)
    strip_offset = strip * (east.max() - west.min() + _STRIP_DEGREES)
    start = strip_offset + west[box]
    order = np.argsort(start)
    box, start, strip = box[order], start[order], strip[order]
    end = strip_offset[order] + east[box]
    left = np.flatnonzero(start[1:] < end[:-1])
    pair_counts = np.searchsorted(start, end[left]) - left - 1
    if pair_counts.sum() > MAX_FOOTPRINT_PAIRS + 4 * len(box):
        raise InputError(
            "The polygons cover one area many times over, so they are not building "
            "footprints. Check the layer, and remove duplicates and stray vertices."
        )
    a = box[np.repeat(left, pair_counts)]
    b = box[arrays.concatenate_ranges(left + 1, pair_counts)]
    height = np.minimum(north[a], north[b]) - np.maximum(south[a], south[b])
    overlapping = np.flatnonzero(height > 0)
    a, b, height = a[overlapping], b[overlapping], height[overlapping]
    overlap = height * (np.minimum(east[a], east[b]) - west[b])
    pair_strip = np.repeat(strip[left], pair_counts)[overlapping]
    is_first_strip = pair_strip == np.maximum(first[a], first[b])
    kept = is_first_strip & (overlap > np.minimum(min_area[a], min_area[b]))
    return np.array([a[kept], b[kept]])


def _bound_overlap_area(outlines: PolygonArray, a: IndexArray, b: IndexArray) -> FloatArray:
    """Return an upper bound on the overlap of `a` and `b`, from boxes along a's first edge."""
    origin = outlines.start[a]
    lon_scale = np.cos(np.radians(outlines.y[origin]))
    east = (outlines.x[origin + 1] - outlines.x[origin]) * lon_scale
    north = outlines.y[origin + 1] - outlines.y[origin]
    angle = np.arctan2(north, east)
    cos = np.cos(angle)
    sin = np.sin(angle)
    axes = (cos * lon_scale, sin), (-sin * lon_scale, cos)
    low = np.full((2, len(a)), -np.inf)
    high = np.full((2, len(a)), np.inf)
    for rows in (a, b):
        counts = outlines.vertex_counts[rows]
        vertices = arrays.concatenate_ranges(outlines.start[rows], counts)
        first = counts_to_offsets(counts)[:-1]
        x = outlines.x.take(vertices)
        y = outlines.y.take(vertices)
        for axis, (per_x, per_y) in enumerate(axes):
            along = x * per_x.repeat(counts) + y * per_y.repeat(counts)
            low[axis] = np.maximum(low[axis], np.minimum.reduceat(along, first))
            high[axis] = np.minimum(high[axis], np.maximum.reduceat(along, first))
    return np.maximum(high - low, 0).prod(axis=0) / lon_scale
