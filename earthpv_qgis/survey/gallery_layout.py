"""The geometry of a gallery page: the extent of each roof's cell, and the packing of the cells."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import shapely

from ..geometry.geodesy import LocalProjection

MAX_METRES_PER_PX = 0.35
"""The coarsest scale of a cell. An array of 6 m² is then 7 pixels wide."""
CELL_MARGIN_M = 2.0
GUTTER_PX = 3
_MIN_CELL_PX = 100
_MAX_CELL_FRACTION = 0.5
"""A roof whose cell would exceed this fraction of the page's width or height gets its own view."""
_VERTEX_SPACING_M = 3.0
_WALL_INSET_M = 0.2
"""Footprints are eroded by this, so that a shared wall has no coincident Voronoi sites."""

Size = tuple[float, float]


class Rect(NamedTuple):
    x: int
    y: int
    width: int
    height: int


@lru_cache(maxsize=1024)
def build_parcel(
    outline: shapely.Geometry, neighbours: tuple[shapely.Geometry, ...], yard_m: float
) -> shapely.Geometry:
    """Return `outline` and the land within `yard_m` that is nearer to it than to `neighbours`.

    An array elsewhere that does not reach into this area cannot belong to the roof. All geometries
    are in lon-lat.
    """
    projection = LocalProjection.from_box(outline.bounds)
    roof = shapely.make_valid(projection.to_metres(outline))
    parcel = roof.buffer(yard_m, quad_segs=4)
    footprints = np.append(roof, projection.to_metres(np.array(neighbours, object)))
    walls = shapely.simplify(shapely.buffer(footprints, -_WALL_INSET_M, quad_segs=1), _WALL_INSET_M)
    if yard_m and not shapely.is_empty(walls[1:]).all() and not walls[0].is_empty:
        walls = shapely.segmentize(walls, _VERTEX_SPACING_M)
        sites = np.unique(shapely.get_coordinates(walls).round(2), axis=0)
        diagram = shapely.voronoi_polygons(shapely.multipoints(sites), extend_to=parcel)
        regions = shapely.get_parts(diagram)
        own_sites = shapely.multipoints(shapely.get_coordinates(walls[0]))
        own_regions = shapely.make_valid(regions[shapely.intersects(regions, own_sites)])
        parcel = shapely.union_all([roof, *own_regions]).intersection(parcel)
    return projection.to_lonlat(parcel)


def measure_extent_m(parcel: shapely.Geometry) -> Size:
    """Return the width and height of the lon-lat `parcel`, with CELL_MARGIN_M on each side."""
    west, south, east, north = LocalProjection.from_box(parcel.bounds).to_metres(parcel).bounds
    return east - west + 2 * CELL_MARGIN_M, north - south + 2 * CELL_MARGIN_M


def fits_gallery(extent_m: Size, page_size: Size) -> bool:
    """Return whether a cell of `extent_m` may share a page of `page_size` pixels."""
    return bool((_to_pixels([extent_m])[0] <= _MAX_CELL_FRACTION * np.array(page_size)).all())


def pack_cells(extents_m: Sequence[Size], page_size: Size) -> list[Rect] | None:
    """Return a rectangle for each of `extents_m`, or None if they do not fit `page_size`.

    Cells are stacked in columns, and columns set on shelves, by first fit in decreasing height.
    Shelves, columns and cells are then stretched to fill the page.
    """
    widths, heights = _to_pixels(extents_m).T.tolist()
    page_width, page_height = page_size

    def fits_page(shelf: list[list[int]]) -> bool:
        width = sum(max(widths[index] for index in column) for column in shelf)
        height = max(sum(heights[index] for index in column) for column in shelf)
        return bool(width <= page_width and height <= heights[shelf[0][0]])

    shelves: list[list[list[int]]] = []
    for index in sorted(range(len(widths)), key=lambda index: (-heights[index], widths[index])):
        options = (
            (row, option) for row, shelf in enumerate(shelves) for option in _add_cell(shelf, index)
        )
        row, shelf = next(
            (each for each in options if fits_page(each[1])), (len(shelves), [[index]])
        )
        shelves[row : row + 1] = [shelf]
    shelf_heights = [heights[shelf[0][0]] for shelf in shelves]
    if sum(shelf_heights) > page_height:
        return None
    rects = {}
    for shelf, (top, span) in zip(shelves, _stretch_spans(shelf_heights, page_height), strict=True):
        column_widths = [max(widths[index] for index in column) for column in shelf]
        for column, (x, width) in zip(
            shelf, _stretch_spans(column_widths, page_width), strict=True
        ):
            spans = _stretch_spans([heights[index] for index in column], span + GUTTER_PX)
            for index, (y, height) in zip(column, spans, strict=True):
                rects[index] = Rect(x, top + y, width, height)
    return [rects[index] for index in range(len(widths))]


def _add_cell(shelf: list[list[int]], index: int) -> Iterator[list[list[int]]]:
    """Yield copies of `shelf` with the cell `index` in each of its columns, and in a new one."""
    for position in range(len(shelf)):
        yield [[*column, index] if n == position else column for n, column in enumerate(shelf)]
    yield [*shelf, [index]]


def _to_pixels(extents_m: Sequence[Size]) -> np.ndarray:
    """Return the least width and height of each cell, its gutter included."""
    sizes_px = np.ceil(np.reshape(extents_m, (-1, 2)) / MAX_METRES_PER_PX) + GUTTER_PX + 1
    return np.maximum(sizes_px, _MIN_CELL_PX)


def _stretch_spans(lengths: Sequence[float], total: float) -> list[tuple[int, int]]:
    """Scale `lengths` to sum to `total`; return each start, and each length less the gutter."""
    edges = np.rint(np.cumsum([0, *lengths]) * total / max(sum(lengths), 1)).astype(int)
    return list(zip(edges[:-1].tolist(), (np.diff(edges) - GUTTER_PX).tolist(), strict=True))
