"""The panel area within a rough outline, from a grid of points or from a judged cover.

A square grid of spacing s with a uniform random start hits each m² with the same probability. So k
points on panels estimate k·s² without bias, also if k is 0. The variance is Matérn's estimate,
s⁴/4 · Σ (z00 − z01 − z10 + z11)² over the squares of the grid, where z is 1 on panels and else 0.
That is the binomial variance for fine clutter, and more than enough for large arrays.
The grid also has a random angle, or it could fall into step with rows of panels.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd
import shapely

from ..core.arrays import FloatArray, GeometryArray, IndexArray
from ..geometry.geodesy import LocalProjection, compute_area_m2
from .rating import ERROR_FIELDS

POINT_COUNT = 40
"""The expected number of points in an outline."""
COVER_SD = 0.25
"""A judged cover c has the independent standard error COVER_SD·√(c·(1 − c)). An assumption."""
SHARED_COVER_SD = 0.15
"""The relative error that all unaudited covers share. An assumption."""
_HIT_RADIUS_M = 0.1

Node = tuple[int, int]


def get_estimate_errors(table: pd.DataFrame, prefix: str = "") -> tuple[FloatArray, FloatArray]:
    """Return `pv_sd_m2` and `judged_m2` of the ratings or units `table`, with 0 where missing."""
    columns = table.reindex(columns=[prefix + name for name in ERROR_FIELDS])
    sd_m2, judged_m2 = np.nan_to_num(columns.to_numpy(float)).T
    return sd_m2, judged_m2


@dataclass(frozen=True)
class AreaEstimate:
    area_m2: float
    sd_m2: float
    """The standard deviation that is independent between estimates."""
    support: shapely.Geometry
    """Where the area lies, in lon-lat, for sharing it among roofs and blocks."""


@dataclass(frozen=True)
class Cover:
    fraction: float

    def estimate_area(self, outline: shapely.Geometry) -> AreaEstimate:
        outline_m2 = float(compute_area_m2(outline))
        sd_m2 = COVER_SD * np.sqrt(self.fraction * (1 - self.fraction)) * outline_m2
        return AreaEstimate(self.fraction * outline_m2, float(sd_m2), outline)


@dataclass(frozen=True)
class PointGrid:
    """An unbounded grid, which is shown within an outline. Field names are stored names."""

    lon: float
    lat: float
    """The position of the node (0, 0)."""
    spacing_m: float
    angle: float
    """In radians from east."""
    hits: tuple[Node, ...] = ()
    """The nodes that the reviewer marked as on panels."""

    @classmethod
    def draw(cls, outline: shapely.Geometry, rng: np.random.Generator) -> PointGrid:
        spacing_m = float(np.sqrt(compute_area_m2(outline) / POINT_COUNT))
        angle = rng.uniform(0, np.pi / 2)
        start = spacing_m * np.exp(1j * angle) * complex(*rng.random(2))
        projection = LocalProjection.from_box(outline.bounds)
        origin = projection.to_lonlat(shapely.Point(start.real, start.imag))
        return cls(origin.x, origin.y, spacing_m, angle)

    def list_points(self, outline: shapely.Geometry) -> dict[Node, shapely.Point]:
        """Return the lon-lat position of each node within `outline`."""
        x, y = LocalProjection(self.lon, self.lat).forward(*shapely.get_coordinates(outline).T)
        vertices = (x + 1j * y) / self._step
        i, j = (
            np.arange(np.floor(axis.min()), axis.max() + 1, dtype=int)
            for axis in (vertices.real, vertices.imag)
        )
        nodes = np.stack(np.meshgrid(i, j), axis=-1).reshape(-1, 2)
        points = self._locate_nodes(nodes)
        is_inside = shapely.intersects(outline, points)
        return dict(zip(map(tuple, nodes[is_inside].tolist()), points[is_inside], strict=True))

    def toggle_points(self, outline: shapely.Geometry, shape: shapely.Geometry) -> PointGrid:
        """Mark the points of `outline` in the polygon `shape`, or clear them if all are marked.

        If `shape` is a point, it selects the node that is within half the spacing of it.
        """
        if isinstance(shape, shapely.Point):
            disc = shapely.Point(0, 0).buffer(self.spacing_m / 2)
            shape = LocalProjection(shape.x, shape.y).to_lonlat(disc)
        points = self.list_points(outline)
        selected = {node for node, point in points.items() if shape.intersects(point)}
        hits = set(self.hits)
        return replace(
            self, hits=tuple(sorted(hits - selected if selected <= hits else hits | selected))
        )

    def estimate_area(self, outline: shapely.Geometry) -> AreaEstimate:
        hits = self.list_points(outline).keys() & self.hits
        contrasts: Counter[Node] = Counter()
        for (i, j), east, north in product(hits, (0, 1), (0, 1)):
            contrasts[i + east, j + north] += (-1) ** (east + north)
        cell_m2 = self.spacing_m**2
        # Without a hit, the panels that the reviewer saw have the variance of a single one.
        sd_m2 = cell_m2 * np.sqrt(max(sum(each**2 for each in contrasts.values()) / 4, 1))
        support = outline
        if hits:
            projection = LocalProjection(self.lon, self.lat)
            centres = projection.to_metres(self._locate_nodes(np.array(sorted(hits))))
            squares = shapely.buffer(centres, _HIT_RADIUS_M, cap_style="square")
            support = projection.to_lonlat(shapely.union_all(squares))
        return AreaEstimate(len(hits) * cell_m2, float(sd_m2), support)

    @property
    def _step(self) -> complex:
        return complex(self.spacing_m * np.exp(1j * self.angle))

    def _locate_nodes(self, nodes: IndexArray) -> GeometryArray:
        vectors = nodes @ [1, 1j] * self._step
        lon, lat = LocalProjection(self.lon, self.lat).inverse(vectors.real, vectors.imag)
        return np.asarray(shapely.points(lon, lat))
