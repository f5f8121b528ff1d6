"""Construction and editing of lon-lat outlines of arrays. A vector is complex: east + i·north."""

from collections.abc import Sequence

import numpy as np
import shapely

from .geodesy import LocalProjection

_SAME_ROOF_M = 10
"""An array within this distance has the direction that the next one is given."""
_MAX_COPIES = 200


def _to_vectors(origin: shapely.Point, *points: shapely.Point) -> list[complex]:
    """Return the vector in metres from `origin` to each of `points`."""
    x, y = LocalProjection(origin.x, origin.y).forward(*shapely.get_coordinates(points).T)
    return list(x + 1j * y)


def _build_parallelogram(origin: shapely.Point, side: complex, depth: complex) -> shapely.Polygon:
    corners = [(z.real, z.imag) for z in (0j, side, side + depth, depth)]
    return LocalProjection(origin.x, origin.y).to_lonlat(shapely.Polygon(corners))


def build_rectangle(
    first: shapely.Point, second: shapely.Point, third: shapely.Point
) -> shapely.Polygon:
    """Return the rectangle with side `first`-`second`, whose opposite side passes `third`."""
    side, offset = _to_vectors(first, second, third)
    return _build_parallelogram(first, side, 1j * side * (offset / side).imag if side else 0j)


def build_aligned_rectangle(
    corner: shapely.Point, opposite: shapely.Point, direction: complex
) -> shapely.Polygon:
    """Return the rectangle from `corner` to `opposite` with a side along the unit `direction`."""
    (diagonal,) = _to_vectors(corner, opposite)
    side = direction * (diagonal / direction).real
    return _build_parallelogram(corner, side, diagonal - side)


def compute_direction(shape: shapely.Geometry, point: shapely.Point) -> complex:
    """Return the unit vector, up to a right angle, of the long edges of `shape` near `point`."""
    shape = LocalProjection(point.x, point.y).to_metres(shape)
    xy, ring = shapely.get_coordinates(
        shapely.get_rings(shapely.get_parts(shape)), return_index=True
    )
    is_edge = ring[:-1] == ring[1:]
    edges = np.diff(xy @ [1, 1j])[is_edge]
    lines = shapely.linestrings(np.stack([xy[:-1], xy[1:]], axis=1)[is_edge])
    weights = np.abs(edges) ** 2 / (1 + shapely.distance(lines, shapely.Point(0, 0)))
    return complex(np.exp(0.25j * np.angle(weights @ np.exp(4j * np.angle(edges)))))


def choose_direction(
    point: shapely.Point, arrays: Sequence[shapely.Geometry], roofs: Sequence[shapely.Geometry]
) -> complex:
    """Return the direction of a rectangle at `point`.

    It is that of the last of `arrays` if that is near, or else of the nearest of `arrays` and
    `roofs`, or else east.
    """
    if not (guides := [*arrays, *roofs]):
        return 1
    in_metres = LocalProjection(point.x, point.y).to_metres(np.array(guides, object))
    distance_m = shapely.distance(in_metres, shapely.Point(0, 0))
    is_beside_last = bool(arrays) and distance_m[len(arrays) - 1] <= _SAME_ROOF_M
    return compute_direction(arrays[-1] if is_beside_last else guides[distance_m.argmin()], point)


def move_outline(
    outline: shapely.Geometry, start: shapely.Point, end: shapely.Point
) -> shapely.Geometry:
    return shapely.transform(outline, lambda xy: xy + [end.x - start.x, end.y - start.y])


def move_corner(
    outline: shapely.Geometry, corner: shapely.Point, target: shapely.Point
) -> shapely.Geometry:
    """Return `outline` with its vertex `corner` at `target`."""
    old, new = corner.coords[0], target.coords[0]
    return shapely.transform(outline, lambda xy: np.where((xy == old).all(1)[:, None], new, xy))


def repeat_outline(
    outline: shapely.Geometry, end: shapely.Point, spacing_m: float
) -> list[shapely.Geometry]:
    """Return copies of `outline`, evenly and about `spacing_m` apart, the last at `end`."""
    start = outline.centroid
    count = int(np.clip(round(compute_distance_m(start, end) / spacing_m), 1, _MAX_COPIES))
    line = shapely.LineString([start, end])
    centres = shapely.line_interpolate_point(line, np.arange(1, count + 1) / count, normalized=True)
    return [move_outline(outline, start, centre) for centre in centres]


def compute_distance_m(start: shapely.Point, end: shapely.Point) -> float:
    return float(abs(_to_vectors(start, end)[0]))
