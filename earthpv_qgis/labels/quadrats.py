"""Quadrats read from a layer, with their Rule-1 (completely mapped) flag."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import shapely

from ..core.arrays import FloatArray, GeometryArray
from ..core.errors import InputError
from ..core.names import format_names, make_names_unique
from ..geometry.footprints import polygonise_rings, repair_polygons
from ..geometry.geodesy import compute_area_m2
from ..geometry.hashing import hash_geometry

MIN_QUADRATS = 3
"""Leave-one-out cross-validation needs two quadrats to remain."""
MIN_RANDOM_QUADRATS = 10
"""Fewer random quadrats are not weighted as a sample of their area."""
CENSUS_COVERAGE = 0.995
"""Declared quadrats that cover this fraction of an area are a census of it."""
MAX_QUADRAT_KM2 = 500
"""A larger polygon cannot be mapped by hand; it is a region passed by mistake."""

_TRUE_VALUES = {"true", "t", "yes", "y", "1", "1.0", "x"}
_BLANK_VALUES = {"", "null", "none"}
_FALSE_VALUES = {"false", "f", "no", "n", "0", "0.0", *_BLANK_VALUES}


@dataclass(frozen=True)
class Quadrat:
    name: str
    boundary: shapely.Geometry
    rule1_complete: bool = False
    held_out: bool = False
    probability: float = np.nan
    """The inclusion probability, if the quadrat was sampled at random."""
    imagery_date: str = ""
    """The unparsed capture date of the imagery that it was mapped on."""

    @property
    def area_km2(self) -> float:
        return float(compute_area_m2(self.boundary)) / 1e6


def find_column(fields: pd.DataFrame, name: str) -> pd.Series | None:
    """Return the column `name` in any letter case, or its 10-character Shapefile truncation."""
    matches = [key for key in fields.columns if key.strip().lower() in (name, name[:10])]
    return fields[matches[0]] if matches else None


def parse_boolean(value: object, field: str) -> bool:
    text = "" if pd.isna(value) else str(value).strip().lower()
    if text not in _TRUE_VALUES | _FALSE_VALUES:
        raise InputError(f"The field {field} holds {value!r}. Use true or false.")
    return text in _TRUE_VALUES


def parse_quadrats(geometries: GeometryArray, fields: pd.DataFrame) -> list[Quadrat]:
    """Return one quadrat per feature, sorted by name. Duplicate names are made unique."""
    names = find_column(fields, "name")
    complete = find_column(fields, "rule1_complete")
    if names is None or complete is None:
        raise InputError(
            "The quadrats need the fields name and rule1_complete. Add them, and set "
            "rule1_complete to true only where every visible panel is mapped."
        )
    boundaries = repair_polygons(polygonise_rings(geometries))[0]
    held_out = _get_text_column(fields, "held_out")
    hashes = _get_text_column(fields, "boundary_digest")
    imagery_dates = _get_text_column(fields, "imagery_date")
    probabilities = parse_probabilities(_get_text_column(fields, "probability"))
    quadrats = []
    for row, name in enumerate(make_names_unique(format_names(names), boundaries)):
        # A study's declaration is bound to its boundary, even before an edit is saved.
        is_unchanged = hashes[row] in ("", hash_geometry(boundaries[row]))
        quadrat = Quadrat(
            name,
            boundaries[row] or shapely.Polygon(),
            parse_boolean(complete.iloc[row], "rule1_complete") and is_unchanged,
            parse_boolean(held_out[row], "held_out"),
            float(probabilities[row]),
            imagery_dates[row],
        )
        if quadrat.rule1_complete:
            _validate_quadrat(quadrat)
        quadrats.append(quadrat)
    return sorted(quadrats, key=lambda quadrat: quadrat.name)


def _get_text_column(fields: pd.DataFrame, name: str) -> list[str]:
    field = find_column(fields, name)
    return [""] * len(fields) if field is None else format_names(field)


def parse_probabilities(cells: list[str]) -> FloatArray:
    # A probability is at most one, so a comma in it can only be the decimal mark.
    text = pd.Series([cell.replace(",", ".") for cell in cells], dtype=object)
    values = pd.to_numeric(text, errors="coerce").astype(float)
    is_filled = ~text.map(str.lower).isin(_BLANK_VALUES)
    if len(invalid := text[is_filled & ~values.between(0, 1)]):
        raise InputError(
            f"The quadrats' field probability holds {invalid.iloc[0]!r}. Give the inclusion "
            "probability, from 0 to 1, or leave it empty if the quadrat was not drawn at random."
        )
    return values.where(values > 0).to_numpy()


def _validate_quadrat(quadrat: Quadrat) -> None:
    if not quadrat.name:
        raise InputError("A Rule-1 quadrat has no name. Give each quadrat its own.")
    if quadrat.boundary.is_empty:
        raise InputError(f"Quadrat {quadrat.name} has no polygon. Draw its boundary as an area.")
    if not compute_area_m2(quadrat.boundary.envelope) <= MAX_QUADRAT_KM2 * 1e6:
        raise InputError(
            f"Quadrat {quadrat.name} spans more than {MAX_QUADRAT_KM2} km². A quadrat is one "
            "area of 1-7 km²: check its CRS, and that it has no distant parts."
        )


def parse_draw_number(name: str) -> int | None:
    """Return the position in its random draw that a suggested quadrat's `name` states, if any."""
    match = re.fullmatch(r"Random ([0-9]{1,9})", name)
    return int(match[1]) if match else None


def covers_area(declared_extent: shapely.Geometry, area: shapely.Geometry) -> bool:
    """Return whether `declared_extent`, the union of declared quadrats, is a census of `area`."""
    required = CENSUS_COVERAGE * area.area
    return bool(
        declared_extent.area >= required and declared_extent.intersection(area).area >= required
    )


def remove_overlaps(quadrats: list[Quadrat]) -> list[Quadrat]:
    """Assign each overlap to the larger of two `quadrats`, so that no roof is in two folds.

    A quadrat that loses over half of its area is a duplicate. Its remainder is merged into the
    quadrat that overlaps it most.
    """
    tree = shapely.STRtree([quadrat.boundary for quadrat in quadrats])
    retained: dict[int, shapely.Geometry] = {}
    hosts: dict[int, int] = {}
    for index in sorted(range(len(quadrats)), key=lambda n: -round(quadrats[n].area_km2, 2)):
        boundary = quadrats[index].boundary
        neighbours = {hosts[other] for other in tree.query(boundary) if other in hosts}
        overlaps = {n: boundary.intersection(retained[n]).area for n in sorted(neighbours)}
        remainder = boundary
        for other in overlaps:
            remainder = remainder.difference(retained[other])
        if remainder.area > boundary.area / 2:
            hosts[index] = index
            retained[index] = remainder
        elif overlaps:
            hosts[index] = host = max(overlaps, key=overlaps.__getitem__)
            retained[host] = retained[host].union(remainder)
    return [replace(quadrats[index], boundary=retained[index]) for index in sorted(retained)]
