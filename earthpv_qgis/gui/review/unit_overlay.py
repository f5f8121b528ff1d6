"""Draws a roof or block on the map, with its neighbours, its yard or shade, and its outlines."""

from collections.abc import Sequence

import shapely

from ...geometry.geodesy import LocalProjection
from ..canvas import Canvas

PANEL_COLOUR = "#00e676"
_NEIGHBOUR_COLOUR = "#40c4ff"
_SHADE_ALPHA = 85


def draw_outlines(
    canvas: Canvas, name: str, outlines: Sequence[shapely.Geometry], colour: str, width: int = 2
) -> None:
    geometry = shapely.multipolygons(shapely.get_parts(outlines)) if len(outlines) else None
    canvas.highlight(name, geometry, colour, width=width)


def draw_unit(
    canvas: Canvas,
    outline: shapely.Geometry | None,
    neighbours: Sequence[shapely.Geometry] = (),
    yard_m: float = 0,
    shade: shapely.Geometry | None = None,
) -> None:
    """Replace the unit on `canvas` by `outline`; None removes it."""
    yard = None
    if outline is not None and yard_m:
        projection = LocalProjection.from_box(outline.bounds)
        yard = projection.to_lonlat(projection.to_metres(outline).buffer(yard_m))
    canvas.highlight("shade", shade, "#ffffff", _SHADE_ALPHA, width=1)
    canvas.highlight("yard", yard, "#ffffff", width=1)
    draw_outlines(canvas, "neighbours", neighbours, _NEIGHBOUR_COLOUR, width=1)
    canvas.highlight("review", outline)
