"""Looks up the countries of an area in the world map that ships with QGIS."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from qgis.core import QgsApplication

if TYPE_CHECKING:
    from shapely import Geometry

_OFFSHORE_DEGREES = 0.2
"""The maximum distance from an area on land to the map's generalised coastline."""
_NEIGHBOUR_DEGREES = 0.1
_MIN_AREA_FRACTION = 0.02
"""A country with a smaller fraction of the area is treated as a border inaccuracy."""


def get_world_map_path() -> Path:
    return Path(QgsApplication.pkgDataPath()) / "resources" / "data" / "world_map.gpkg"


def find_country_codes(area: Geometry, path: Path) -> str:
    """Return the space-separated ISO 3166 alpha-3 codes of the countries that `area` lies in."""
    import shapely

    from ..storage.vector_layers import FileLayer, read_features

    if not path.exists():
        return ""
    countries = FileLayer(path, "countries")
    shapes, fields = read_features(countries, lambda name: name.upper() == "ISO_A3")
    tree = shapely.STRtree(shapes)
    codes = fields.iloc[:, 0].tolist()
    rows = tree.query_nearest(area, _OFFSHORE_DEGREES, all_matches=True)
    overlaps = shapely.area(shapely.intersection(shapely.make_valid(shapes[rows]), area))
    matched_codes = set()
    for row in rows[overlaps >= _MIN_AREA_FRACTION * overlaps.sum()]:
        if isinstance(codes[row], str):
            matched_codes.add(codes[row])
            continue
        # A disputed territory has no code. Its buildings are filed under a neighbour's.
        parts = shapely.get_parts(shapes[row])
        nearby_parts = parts[shapely.dwithin(parts, area, _OFFSHORE_DEGREES)]
        neighbours = tree.query(nearby_parts, "dwithin", _NEIGHBOUR_DEGREES)[1]
        matched_codes.update(codes[other] for other in neighbours)
    valid_codes = [code for code in matched_codes if isinstance(code, str) and code.isalpha()]
    return " ".join(sorted(valid_codes))
