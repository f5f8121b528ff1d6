"""The read-only layers beside a JOSM batch: neighbours, yards, the strips of a block, and shade.

They are separate files whose suffixes no import reads, so none of their shapes can become a trace.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from ...core.arrays import GeometryArray
from ...core.enums import Label, UnitType
from ...geometry.geodesy import get_degree_lengths_m
from ...labels.roof_attribution import YARD_M
from ...osm.josm_layers import build_area_layer, build_tracks_gpx
from ..panel_attribution import build_shade
from .responses import SHADE_TAG

SHADE_SUFFIX = ".shade.xml"
_STRIP_M = 50
"""The height of the strips in which a reviewer sweeps a block: about one screen."""
_GUIDE_COLOUR = "#FFD400"
_NEIGHBOUR_COLOUR = "#00E5FF"
_SHADE_COLOUR = "#2962FF"
_UNIT_COLOUR = "#FF1744"
_MAX_SEGMENT_DEGREES = 0.001
"""JOSM omits the segments of a downloaded track that exceed 200 m."""


def write_guide_layers(batch_path: Path, units: pd.DataFrame, label: Label) -> dict[str, str]:
    """Write the layers for the batch of `units`, and return each one's title by file name."""
    title = "Neighbours"
    if label is Label.PARCEL and (units.unit_type == UnitType.ROOF.value).any():
        title = f"Neighbours, and {YARD_M:.0f} m around each roof"
    gpx_path = batch_path.with_suffix(".gpx")
    gpx_path.write_text(build_tracks_gpx(_build_guide_lines(units, label)), "utf-8")
    layers = {gpx_path.name: title}
    if len(shades := _build_shades(units, label)):
        shade_path = batch_path.with_suffix(SHADE_SUFFIX)
        shade_path.write_text(build_area_layer(shades, SHADE_TAG), "utf-8")
        layers[shade_path.name] = "Footprints and yards"
    return layers


def build_unit_gpx(units: pd.DataFrame, label: Label) -> str:
    """Return the numbered outlines of `units` and their guides, for a JOSM without our style."""
    geometries = units.geometry.to_numpy()
    lines = _build_guide_lines(units, label)
    lines[_SHADE_COLOUR] = shapely.get_rings(shapely.get_parts(_build_shades(units, label)))
    lines[_UNIT_COLOUR] = _get_rings(geometries)
    lines = {
        colour: shapely.segmentize(part, _MAX_SEGMENT_DEGREES) for colour, part in lines.items()
    }
    nouns = units.unit_type.map(lambda name: "Roof " if name == UnitType.ROOF.value else "Block ")
    points = shapely.point_on_surface(geometries)
    names = nouns + units["rank"].astype(str)
    return build_tracks_gpx(lines, dict(zip(names, points, strict=True)))


def _build_guide_lines(units: pd.DataFrame, label: Label) -> dict[str, GeometryArray]:
    """Return the neighbours, yards and strips of `units`, by colour."""
    geometries = units.geometry.to_numpy()
    is_roof = (units.unit_type == UnitType.ROOF.value).to_numpy()
    guides = [_build_strip_lines(geometries[~is_roof]), _get_rings(geometries, min_part_count=2)]
    if label is Label.PARCEL and is_roof.any():
        guides.insert(0, _build_yard_rings(geometries[is_roof]))
    stored = [text for text in units.get("neighbours", ()) if isinstance(text, str) and text]
    neighbours = shapely.get_parts(shapely.from_wkt(np.array(stored, object)))
    return {_GUIDE_COLOUR: np.concatenate(guides), _NEIGHBOUR_COLOUR: _get_rings(neighbours)}


def _build_shades(units: pd.DataFrame, label: Label) -> GeometryArray:
    blocks = units[units.unit_type == UnitType.OFF_FOOTPRINT.value]
    return np.array([build_shade(block, label) for _, block in blocks.iterrows()], object)


def _get_rings(geometries: GeometryArray, min_part_count: int = 1) -> GeometryArray:
    """Return the exterior rings of those `geometries` that have at least `min_part_count` parts."""
    selected = geometries[shapely.get_num_geometries(geometries) >= min_part_count]
    return shapely.get_exterior_ring(shapely.get_parts(np.array(selected, object)))


def _build_yard_rings(roofs: GeometryArray) -> GeometryArray:
    """Return the rings at YARD_M from the lon-lat `roofs`, each buffered at its own scale."""
    bounds = shapely.bounds(roofs)
    origins = bounds[:, :2]
    scales = np.column_stack(get_degree_lengths_m((bounds[:, 1] + bounds[:, 3]) / 2))
    points, index = shapely.get_coordinates(roofs, return_index=True)
    local = shapely.set_coordinates(roofs.copy(), (points - origins[index]) * scales[index])
    yards = shapely.buffer(local, YARD_M, quad_segs=6)
    points, index = shapely.get_coordinates(yards, return_index=True)
    return _get_rings(shapely.set_coordinates(yards, points / scales[index] + origins[index]))


def _build_strip_lines(blocks: GeometryArray) -> GeometryArray:
    """Return the east-west lines that divide each of `blocks` into strips of about _STRIP_M."""
    lines = []
    for west, south, east, north in shapely.bounds(blocks).tolist():
        count = max(round((north - south) * get_degree_lengths_m(south)[1] / _STRIP_M), 1)
        lines += [[(west, y), (east, y)] for y in np.linspace(south, north, count + 1)[1:-1]]
    return shapely.linestrings(np.reshape(lines, (-1, 2, 2)))
