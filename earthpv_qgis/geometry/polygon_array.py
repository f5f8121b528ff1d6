"""Polygons as ragged coordinate arrays, so that no Python loop runs per building."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import shapely

from ..core import arrays
from ..core.arrays import BoolArray, FloatArray, GeometryArray, IndexArray, counts_to_offsets
from .geodesy import Transform

_MAX_PAIRWISE_EDGES = 16
"""Comparing all pairs of edges beats GEOS up to about this many."""


@dataclass(frozen=True)
class PolygonArray:
    """Polygon i owns vertices start[i] to start[i + 1]: its closed rings, one after another.

    `winding[v]` multiplies the edge from vertex v to v + 1. It is 0 at the end of a ring, and
    otherwise ±1 such that shells add area and holes subtract it.
    """

    x: FloatArray
    y: FloatArray
    start: IndexArray
    winding: IndexArray

    @classmethod
    def from_rings(
        cls, x: FloatArray, y: FloatArray, start: IndexArray, is_hole: BoolArray | bool = False
    ) -> PolygonArray:
        """Build one polygon per closed ring, of either orientation."""
        winding = np.ones(len(x), np.int8)
        winding[start[1:] - 1] = 0
        rings = cls(x, y, start, winding)
        sign = np.where((rings.compute_area() < 0) != is_hole, -1, 1).astype(np.int8)
        return replace(rings, winding=winding * np.repeat(sign, rings.vertex_counts))

    @classmethod
    def from_polygons(cls, polygons: GeometryArray) -> PolygonArray:
        """Build from valid, non-empty shapely `polygons` or multipolygons."""
        rings, part = shapely.get_rings(
            shapely.get_parts(np.array(polygons, object)), return_index=True
        )
        x, y = np.ascontiguousarray(shapely.get_coordinates(rings).T)
        is_hole = np.diff(part, prepend=-1) == 0
        start = counts_to_offsets(shapely.get_num_coordinates(rings))
        outlines = cls.from_rings(x, y, start, is_hole)
        return replace(outlines, start=counts_to_offsets(shapely.get_num_coordinates(polygons)))

    def __len__(self) -> int:
        return len(self.start) - 1

    def __add__(self, other: PolygonArray) -> PolygonArray:
        return PolygonArray(
            np.concatenate([self.x, other.x]),
            np.concatenate([self.y, other.y]),
            np.concatenate([self.start, other.start[1:] + self.start[-1]]),
            np.concatenate([self.winding, other.winding]),
        )

    @cached_property
    def vertex_counts(self) -> IndexArray:
        return np.diff(self.start)

    @cached_property
    def bounds(self) -> FloatArray:
        return get_ring_bounds(self.x, self.y, self.start)

    def take(self, rows: IndexArray) -> PolygonArray:
        """Return the polygons at the increasing indices `rows`."""
        if len(rows) == len(self):
            return self
        vertices = arrays.concatenate_ranges(self.start[rows], self.vertex_counts[rows])
        start = counts_to_offsets(self.vertex_counts[rows])
        return PolygonArray(self.x[vertices], self.y[vertices], start, self.winding[vertices])

    def get_slice(self, first: int, last: int) -> PolygonArray:
        """Return a view of polygons `first` to `last` - 1."""
        start = self.start[first : last + 1]
        span = slice(start[0], start[-1])
        return PolygonArray(self.x[span], self.y[span], start - start[0], self.winding[span])

    def apply_transform(self, transform: Transform) -> PolygonArray:
        return PolygonArray(*transform(self.x, self.y), self.start, self.winding)

    def compute_area(self) -> FloatArray:
        """Return the signed areas (shoelace formula), in squared coordinate units."""
        if not len(self):
            return np.zeros(0)
        first = self.start[:-1]
        # Subtracting each polygon's first vertex avoids catastrophic cancellation.
        x = self.x - np.repeat(self.x[first], self.vertex_counts)
        twice = (x[:-1] + x[1:]) * np.diff(self.y) * self.winding[:-1]
        return np.add.reduceat(twice, first) / 2


def get_ring_bounds(x: FloatArray, y: FloatArray, start: IndexArray) -> FloatArray:
    """Return the (n, 4) bounds of the vertex runs that begin at `start`."""
    first = start[:-1]
    return np.array([f.reduceat(v, first) for f in (np.minimum, np.maximum) for v in (x, y)]).T


def is_provably_simple(x: FloatArray, y: FloatArray, start: IndexArray) -> BoolArray:
    """Return a mask of closed rings without self-intersection. False means GEOS must decide."""
    is_simple = (x[start[:-1]] == x[start[1:] - 1]) & (y[start[:-1]] == y[start[1:] - 1])
    edge_counts = np.minimum(np.diff(start) - 1, _MAX_PAIRWISE_EDGES + 1).astype(np.int8)
    for n, rows in arrays.group_indices(edge_counts):
        if n > _MAX_PAIRWISE_EDGES:
            is_simple[rows] = False
            continue
        for chunk in np.array_split(rows, 1 + len(rows) * n // 30_000):
            vertices = start[chunk] + np.arange(n + 1)[:, None]
            is_simple[chunk] &= ~_may_self_intersect(x[vertices], y[vertices])
    return is_simple


def _may_self_intersect(x: FloatArray, y: FloatArray) -> BoolArray:
    """Test whether any two non-adjacent edges may intersect; each column is one ring."""
    n = len(x) - 1
    dx = np.diff(x, axis=0)
    dy = np.diff(y, axis=0)
    intersects = np.zeros(x.shape[1], bool)
    for gap in range(2, n - 1):
        # Edges p + t·r and q + u·s meet where t and u are both within 0..1.
        a = slice(0, n - gap)
        b = slice(gap, n)
        offset_x = x[b] - x[a]
        offset_y = y[b] - y[a]
        cross = dx[a] * dy[b] - dy[a] * dx[b]
        t = offset_x * dy[b] - offset_y * dx[b]
        u = offset_x * dy[a] - offset_y * dx[a]
        intersects |= ((t * (cross - t) >= 0) & (u * (cross - u) >= 0)).any(axis=0)
    return intersects
