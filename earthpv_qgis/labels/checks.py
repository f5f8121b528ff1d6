"""Checks for mapping errors that would give wrong labels, run before a declaration."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np
import pandas as pd
import shapely

from ..core.arrays import GeometryArray, find_rows_by_box
from ..core.dates import parse_date
from ..core.errors import InputError
from ..core.names import format_names, make_names_unique
from ..core.progress import Progress
from ..geometry.footprints import polygonise_rings, repair_polygons
from ..geometry.geodesy import LocalProjection, buffer_bounds
from ..osm.features import TaggedFeature, build_area_selector, get_geometries
from ..storage.footprint_reader import read_footprints_near
from ..storage.vector_layers import LayerLike, as_layer, read_features
from .declarations import MAX_IMAGERY_GAP_DAYS, compute_imagery_gap_days
from .installations import Installations, find_overlapping_pairs
from .options import CheckQuadratsOptions
from .quadrats import find_column
from .roof_attribution import attribute_pv_to_roofs
from .solar_features import read_solar

_MARGIN_M = 150
"""An array across the boundary, and the roofs under it, reach at most about this far."""
_BUFFER_DEG = 1e-5
"""A point or a line is grown by about a metre, so that every problem is a polygon."""
ADVICE = {
    "point": "Panels mapped as a point or line have no area. Trace their outline.",
    "fixme": "It has an open fixme. Settle it, then remove the tag.",
    "nested": "It overlaps another PV polygon. Remove the copy, or keep only the panel groups.",
    "whole_roof": "It outlines the whole roof. Trace the panel groups, unless they fill it.",
    "ground_clips_footprint": "A ground array clips a footprint. Check its outline and location.",
    "across_boundary": "It crosses the boundary. Check that it is traced whole.",
    "missing_footprint": "It is on a roof that the footprints lack, so it labels no roof.",
    "no_footprints": "There are no footprints here. Fetch or choose buildings that cover it.",
    "overlapping_quadrats": "Two quadrats overlap. Redraw one, or only the first gets this part.",
    "stale_imagery": "The mapping imagery is over 12 months older than the composite. Use newer.",
}


@dataclass(frozen=True)
class _MappingProblem:
    quadrat: str
    code: str
    """A key of ADVICE."""
    geometry: shapely.Geometry
    osm_id: str = ""


def find_problems(options: CheckQuadratsOptions, progress: Progress) -> pd.DataFrame:
    """Return the result of `check_quadrats` as a DataFrame, for QGIS builds without geopandas."""
    only = options.only
    boundaries, dates = _read_quadrats(options.quadrats)
    problems = [item for item in _check_overlaps(boundaries) if only in (None, item.quadrat)]
    boundaries = {name: shape for name, shape in boundaries.items() if only in (None, name)}
    if not boundaries:
        raise InputError("There is no quadrat polygon to check. Draw one first.")
    boxes = buffer_bounds(shapely.bounds(list(boundaries.values())), _MARGIN_M)
    select_labels = build_area_selector(read_solar(options.pv, boxes, progress))
    roofs = None
    if options.buildings is not None:
        buildings = as_layer(options.buildings)
        roofs = read_footprints_near(buildings, boxes, progress.subrange(0, 0.6))[0]
        roof_rows = find_rows_by_box(roofs.bounds, boxes)
    today = date.today().isoformat()
    for index, (name, boundary) in enumerate(boundaries.items()):
        progress.report(0.6 + 0.4 * index / len(boxes))
        nearby_roofs = None
        if roofs is not None:
            nearby_roofs = roofs.to_polygons(roof_rows[index])
        problems += _check_labels(name, boundary, select_labels(boundary), nearby_roofs)
        gap_days = compute_imagery_gap_days(dates[name], options.composite_dates or (today, today))
        if (gap_days or 0) < -MAX_IMAGERY_GAP_DAYS:
            problems.append(_MappingProblem(name, "stale_imagery", boundary))
    progress.say(f"{len(problems):,} problems in {len(boundaries)} quadrats.")
    return _to_table(problems)


def _read_quadrats(quadrats: LayerLike) -> tuple[dict[str, shapely.Geometry], dict[str, str]]:
    """Return the boundaries and imagery dates by name. An unnamed quadrat gets its number."""
    shapes, fields = read_features(as_layer(quadrats), bool)
    names = find_column(fields, "name")
    dates = find_column(fields, "imagery_date")
    texts = format_names([None] * len(shapes) if names is None else names)
    numbered = [name or str(number) for number, name in enumerate(texts, 1)]
    table = pd.DataFrame({"boundary": repair_polygons(polygonise_rings(shapes))[0]})
    table["name"] = make_names_unique(numbered, shapes)
    days = [None] * len(shapes) if dates is None else dates
    table["date"] = [parse_date(None if pd.isna(day) else day) for day in days]
    groups = table.dropna(subset="boundary").groupby("name")
    boundaries = {str(name): shapely.union_all(rows.boundary) for name, rows in groups}
    return boundaries, {str(name): rows.date.min() for name, rows in groups}


def _to_table(problems: list[_MappingProblem]) -> pd.DataFrame:
    rows = []
    for problem in sorted(problems, key=lambda problem: problem.quadrat):
        outline = shapely.make_valid(problem.geometry).buffer(_BUFFER_DEG, 2)
        rows.append((problem.quadrat, problem.code, problem.osm_id, ADVICE[problem.code], outline))
    return pd.DataFrame(rows, columns=["quadrat", "problem", "osm_id", "advice", "geometry"])


def _check_labels(
    name: str,
    boundary: shapely.Geometry,
    labels: Sequence[TaggedFeature],
    roofs: GeometryArray | None,
) -> Iterator[_MappingProblem]:
    """Yield the problems of one quadrat's `labels`; skip footprint checks if `roofs` is None."""
    local_crs = LocalProjection.from_box(boundary.bounds)
    shapes = get_geometries(labels)
    polygons = repair_polygons(shapes)[0]
    traced = ~shapely.is_missing(polygons)
    nested = np.isin(np.arange(len(labels)), find_overlapping_pairs(polygons)[1])
    masks = {
        "point": ~traced,
        "fixme": [any(key.lower() == "fixme" for key in label.tags) for label in labels],
        "nested": nested,
        "across_boundary": traced & ~shapely.covers(boundary, polygons),
    }
    if roofs is not None and not shapely.intersects(boundary, roofs).any():
        yield _MappingProblem(name, "no_footprints", boundary)
    elif roofs is not None and labels:
        installations = Installations.from_kinds(polygons, [label.kind for label in labels])
        installations = installations.with_geometry(local_crs.to_metres(polygons))
        _, placements = attribute_pv_to_roofs(installations, local_crs.to_metres(roofs))
        masks["whole_roof"] = placements.is_outline
        on_roofs = placements.fraction_on_roofs
        masks["ground_clips_footprint"] = ~placements.is_rooftop & (on_roofs > 0)
        masks["missing_footprint"] = traced & installations.on_roof & (on_roofs < 0.1)
    for code, mask in masks.items():
        for row in np.flatnonzero(mask).tolist():
            yield _MappingProblem(name, code, shapes[row], labels[row].osm_id)


def _check_overlaps(boundaries: dict[str, shapely.Geometry]) -> Iterator[_MappingProblem]:
    names = list(boundaries)
    shapes = np.array(list(boundaries.values()), object)
    for a, b in zip(*find_overlapping_pairs(shapes), strict=True):
        overlap = shapes[a].intersection(shapes[b])
        for row in (a, b):
            yield _MappingProblem(names[row], "overlapping_quadrats", overlap)
