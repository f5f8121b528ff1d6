"""The reports' choropleth map and density histogram as plain SVG, which is fast for a country."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import shapely
from numpy.typing import ArrayLike
from shapely.ops import polylabel

from ...core import palette
from ...core.arrays import FloatArray, GeometryArray, get_envelope
from ...geometry.geodesy import compute_area_m2, get_degree_lengths_m
from ...storage.html import format_aligned, format_number
from ..summary_schema import DomainSummary

WIDTH = 680
HEIGHT = 500
_CAPTION_WIDTH = 290
_HATCH_SPACING = 7
_MAX_LABELS = 40
_CHAR_WIDTH = 6.2
_LINE_HEIGHT = 12.5
_MAX_LABEL_CHARS = 22
_AXIS_WIDTH = 700
_AXIS_HEIGHT = 70
_MAX_PER_KM2 = 30_000


@dataclass(frozen=True)
class MapShape:
    path: str
    colour: str | None
    tooltip: str


@dataclass(frozen=True)
class MapLabel:
    x: float
    y: float
    name: str
    value: str
    is_on_dark: bool


@dataclass(frozen=True)
class Choropleth:
    width: float
    height: float
    unit: str
    """What one shape is; empty for named regions."""
    shapes: list[MapShape]
    hatching: str
    borders: str
    area_outline: str
    labels: list[MapLabel]
    legend: list[tuple[str, str]]
    """Colour and text."""
    scale_km: float
    scale_length: float
    centre: str

    @property
    def full_width(self) -> int:
        """The width with the margins, and with the text beside the scale bar."""
        return round(max(self.width, self.scale_length + _CAPTION_WIDTH) + 4)

    @property
    def full_height(self) -> int:
        return round(self.height + 32)


class _Projection:
    """An equirectangular projection onto the page, true at the middle latitude."""

    def __init__(self, shapes: GeometryArray) -> None:
        lon, lat = shapely.get_coordinates(shapes).T
        self._wraps = bool(np.ptp(lon) > 180 > np.ptp(lon % 360) > 0)
        lon = self._unwrap_longitude(lon)
        west, south, east, north = get_envelope(np.column_stack([lon, lat, lon, lat]))
        self.centre = ((west + east) / 2 + 180) % 360 - 180, (south + north) / 2
        x_m, y_m = get_degree_lengths_m(self.centre[1])
        self.per_m = min(WIDTH / ((east - west) * x_m), HEIGHT / ((north - south) * y_m))
        self.width = (east - west) * x_m * self.per_m
        self.height = (north - south) * y_m * self.per_m
        self._corner = west, north
        self._factors = x_m * self.per_m, -y_m * self.per_m

    def __call__(self, shapes: GeometryArray) -> GeometryArray:
        def project(lonlat: FloatArray) -> FloatArray:
            unwrapped = np.column_stack([self._unwrap_longitude(lonlat[:, 0]), lonlat[:, 1]])
            return (unwrapped - self._corner) * self._factors

        return shapely.simplify(shapely.transform(shapes, project), 0.25)

    def clip_boundaries(self, shapes: GeometryArray) -> GeometryArray:
        """Return the parts of the projected boundaries of `shapes` that lie on the page."""
        return shapely.clip_by_rect(shapely.boundary(self(shapes)), 0, 0, self.width, self.height)

    def _unwrap_longitude(self, lon: FloatArray) -> FloatArray:
        return lon % 360 if self._wraps else lon


def build_choropleth(
    table: pd.DataFrame,
    shapes: GeometryArray,
    unit: str,
    borders: GeometryArray | None,
    area: shapely.Geometry,
) -> Choropleth:
    """Map `best_mwp` of `table` within the outline of `area`.

    Small areas with neither a building nor an estimate are omitted.
    """
    is_shown = ((table.buildings > 0) | table.best_mwp.notna()).to_numpy()
    table = table[is_shown]
    project = _Projection(np.array([*shapes[is_shown], area]))
    on_page = project(shapes[is_shown])
    has_estimate = table.best_mwp_high.notna().to_numpy()
    is_hatched = (table.measured_share < palette.MIN_MEASURED_FRACTION).to_numpy()
    if "share_in_area" in table:
        is_hatched = is_hatched | (table.share_in_area < palette.MIN_COVERED_FRACTION).to_numpy()
    edges = palette.compute_class_breaks(table.best_mwp[has_estimate])
    ramp = palette.get_class_colours(edges)
    classes = np.searchsorted(edges, table.best_mwp, "right")
    colours = [ramp[n] if known else None for n, known in zip(classes, has_estimate, strict=True)]
    tooltips = map(_format_tooltip, table.to_dict("records"))
    legend = list(zip(ramp, palette.format_class_labels(edges), strict=True))
    scale_km = _round_down(max(project.width, WIDTH / 2) / 5 / project.per_m / 1000)
    return Choropleth(
        width=project.width,
        height=project.height,
        unit=unit,
        shapes=list(map(MapShape, map(build_svg_path, on_page), colours, tooltips)),
        hatching=_build_line_path(_build_hatch_lines(on_page[is_hatched])),
        borders="" if borders is None else _build_line_path(project.clip_boundaries(borders)),
        area_outline=build_svg_path(project(np.array([area]))[0]),
        labels=_place_labels(table, on_page, colours, project.width) if "name" in table else [],
        legend=legend if has_estimate.any() else [],
        scale_km=scale_km,
        scale_length=1000 * scale_km * project.per_m,
        centre=_format_position(*project.centre),
    )


def _format_position(lon: float, lat: float) -> str:
    return f"{abs(lat):.2f}° {'S' if lat < 0 else 'N'}, {abs(lon):.2f}° {'W' if lon < 0 else 'E'}"


def _format_tooltip(row: dict[str, float]) -> str:
    name = f"{row['name']}: " if "name" in row else ""
    if np.isnan(row["best_mwp_high"]):
        return f"{name}not measured"
    low = format_number(row["best_mwp_low"])
    high = format_number(row["best_mwp_high"])
    return f"{name}{format_number(row['best_mwp'])} MWp; {low} to {high}"


def build_svg_path(shape: shapely.Geometry) -> str:
    rings = shapely.get_rings(shapely.get_parts(shape))
    return "".join(
        "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in shapely.get_coordinates(ring)[:-1]) + "Z"
        for ring in rings
    )


def _build_line_path(shapes: GeometryArray) -> str:
    return "".join(
        "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in shapely.get_coordinates(line))
        for line in shapely.get_parts(np.array(shapes, object))
        if line.length
    )


def _build_hatch_lines(shapes: GeometryArray) -> GeometryArray:
    """Return the parts of the page's diagonals that cross `shapes`."""
    starts = range(0, WIDTH + HEIGHT, _HATCH_SPACING)
    lines = shapely.linestrings([[(x, 0), (x - HEIGHT, HEIGHT)] for x in starts])
    shape_index, line_index = shapely.STRtree(lines).query(shapes, "intersects")
    return shapely.intersection(lines[line_index], shapely.make_valid(shapes)[shape_index])


def _round_down(value: float) -> float:
    power = 10 ** np.floor(np.log10(value))
    return float(max(step for step in (1, 2, 5) if step * power <= value) * power)


def _place_labels(
    table: pd.DataFrame, shapes: GeometryArray, colours: list[str | None], width: float
) -> list[MapLabel]:
    """Label the small areas with the most capacity, skipping labels that would collide."""
    labels = []
    occupied = shapely.Polygon()
    for row in np.argsort(-table.best_mwp.fillna(-1).to_numpy(), kind="stable")[:_MAX_LABELS]:
        part = max(shapely.get_parts(shapes[row]), key=lambda part: part.area)
        if part.area < 2 * _LINE_HEIGHT**2 or not part.is_valid:
            continue
        name = str(table.name.iloc[row])
        if len(name) > _MAX_LABEL_CHARS:
            name = name[: _MAX_LABEL_CHARS - 1] + "…"
        half_width = _CHAR_WIDTH * max(len(name), 4) / 2
        pole = polylabel(part, 2)
        x, y = float(np.clip(pole.x, half_width, max(width - half_width, half_width))), pole.y
        box = shapely.box(x - half_width, y - _LINE_HEIGHT, x + half_width, y + _LINE_HEIGHT)
        if not occupied.intersects(box):
            occupied = occupied.union(box)
            mwp = table.best_mwp
            value = format_aligned(mwp.iloc[row], mwp.max()) if colours[row] else ""
            labels.append(MapLabel(x, y, name, value, colours[row] in palette.AMOUNT_RAMP[-2:]))
    return labels


@dataclass(frozen=True)
class DensityAxis:
    """The building densities of the squares and the quadrats, along a logarithmic axis."""

    bars: list[tuple[float, float]]
    """The position and height of each bar."""
    quadrats: FloatArray
    domain: FloatArray
    ticks: dict[str, FloatArray]


def build_density_axis(
    domain: DomainSummary, squares: pd.DataFrame, shapes: GeometryArray
) -> DensityAxis:
    buildings = squares.buildings.to_numpy()
    density = buildings / compute_area_m2(shapes) * 1e6
    counts, edges = np.histogram(_scale_to_axis(density), 50, (0, _AXIS_WIDTH), weights=buildings)
    bars = [(x, _AXIS_HEIGHT * n / counts.max()) for x, n in zip(edges, counts, strict=False) if n]
    return DensityAxis(
        bars=bars,
        quadrats=_scale_to_axis(domain["quadrat_densities"]),
        domain=_scale_to_axis([domain["low"], domain["high"]]),
        ticks={f"{10**n:,}": _scale_to_axis(10**n) for n in range(5)},
    )


def _scale_to_axis(density: ArrayLike) -> FloatArray:
    fraction = np.log10(np.clip(density, 1, _MAX_PER_KM2)) / np.log10(_MAX_PER_KM2)
    return (fraction * _AXIS_WIDTH).round(1)
