"""Practice roofs with known panels, for new reviewers."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from ..core.arrays import GeometryArray
from ..core.enums import UnitType
from ..core.progress import SILENT
from ..geometry.footprints import repair_polygons
from ..geometry.geodesy import buffer_bounds, compute_area_m2
from ..labels.roof_attribution import YARD_M
from ..osm.features import get_geometries
from ..storage.documents import read_bytes
from ..storage.footprint_reader import read_footprints_near
from ..storage.geojson import to_geojson_feature, write_geojson
from ..storage.vector_layers import as_layer
from ..survey.assignments import match_reviewer
from ..survey.audit import select_due_units
from ..survey.panel_attribution import get_neighbours
from ..survey.rating import decode_outlines
from ..survey.results import compute_consensus
from ..survey.visits import select_latest_visit
from .reviews import list_reviews
from .study import Study

PRACTICE_FILE_NAME = "practice.geojson"
_ROOFS_PER_CLASS = 3
"""The number of roofs with panels, and of roofs without."""
_MAX_CHECK_ROOF_COUNT = 40
_MIN_ROOF_M2 = 60
"""Smaller roofs are difficult even for experienced reviewers."""
_QUADRAT_COUNT = 2
_MIN_OVERLAP = 0.3
"""An array with this fraction of its area on a footprint is clearly on it."""


class PracticeRoof(NamedTuple):
    outline: shapely.Geometry
    panels: list[shapely.Geometry]
    """The whole outlines of its arrays; empty for a roof without PV."""
    neighbours: tuple[shapely.Geometry, ...] = ()

    @property
    def has_shared_array(self) -> bool:
        return any(shapely.intersects(array, self.neighbours).any() for array in self.panels)


def is_new_reviewer(study: Study, reviewer: str) -> bool:
    tables = (review.read_ratings(include_excluded=True) for review in list_reviews(study))
    return not any(match_reviewer(ratings.reviewer, reviewer).any() for ratings in tables)


def select_practice_roofs(study: Study) -> list[PracticeRoof]:
    """Select from declared quadrats, else from confirmed roofs. A work package stores its own."""
    if study.package_owner is not None:
        return _read_practice_roofs(study.folder / PRACTICE_FILE_NAME)
    candidates = _find_quadrat_roofs(study) or _find_confirmed_roofs(study)
    with_pv = _sort_for_practice([roof for roof in candidates if roof.panels])[:_ROOFS_PER_CLASS]
    without_pv = [roof for roof in candidates if not roof.panels][:_ROOFS_PER_CLASS]
    selected = with_pv + without_pv if with_pv else []
    return [selected[n] for n in np.random.default_rng(1).permutation(len(selected))]


def select_check_roofs(study: Study) -> list[PracticeRoof]:
    """Return quadrat roofs with panels for the gallery's checks, other than the practice's."""
    if study.package_owner is not None:
        return []
    with_pv = _sort_for_practice([roof for roof in _find_quadrat_roofs(study) if roof.panels])
    return with_pv[_ROOFS_PER_CLASS:][:_MAX_CHECK_ROOF_COUNT]


def _sort_for_practice(with_pv: list[PracticeRoof]) -> list[PracticeRoof]:
    """Move the first roof that shares an array with a neighbour to the front."""
    shared = next((roof for roof in with_pv if roof.has_shared_array), None)
    return sorted(with_pv, key=lambda roof: roof is not shared)


def write_practice_roofs(path: Path, roofs: list[PracticeRoof]) -> None:
    features = []
    for outline, panels, neighbours in roofs:
        shapes = {"panels": panels, "neighbours": neighbours}
        properties = {name: [shape.wkt for shape in shapes[name]] for name in shapes}
        features.append(to_geojson_feature(outline, properties))
    write_geojson(path, features)


def _read_practice_roofs(path: Path) -> list[PracticeRoof]:
    features = json.loads(read_bytes(path))["features"] if path.exists() else []
    return [
        PracticeRoof(
            shapely.geometry.shape(feature["geometry"]),
            [shapely.from_wkt(text) for text in feature["properties"]["panels"]],
            tuple(shapely.from_wkt(text) for text in feature["properties"].get("neighbours", [])),
        )
        for feature in features
    ]


def _find_quadrat_roofs(study: Study) -> list[PracticeRoof]:
    """Return unambiguous roofs in quadrats, except sampled ones, which serve as controls."""
    quadrats = [q for q in study.database.read_quadrats() if q.is_used_for_training]
    quadrats = sorted(quadrats, key=lambda quadrat: -len(quadrat.labels))[:_QUADRAT_COUNT]
    buildings = study.get_input("buildings")
    if not (quadrats and buildings):
        return []
    extent = shapely.union_all([quadrat.boundary for quadrat in quadrats])
    boxes = shapely.bounds([quadrat.boundary for quadrat in quadrats])
    roofs = read_footprints_near(as_layer(buildings), boxes, SILENT)[0].to_polygons()
    sampled = [shape for review in list_reviews(study) for shape in review.roofs.geometry]
    yards = shapely.box(*buffer_bounds(shapely.bounds(roofs).reshape(-1, 4), YARD_M).T)
    is_eligible = (compute_area_m2(roofs) >= _MIN_ROOF_M2) & shapely.covers(extent, yards)
    is_eligible[shapely.STRtree(sampled).query(roofs, "intersects")[0]] = False
    labels = get_geometries([label for quadrat in quadrats for label in quadrat.labels])
    label_tree, roof_tree = shapely.STRtree(labels), shapely.STRtree(roofs)
    panels = repair_polygons(labels)[0]
    candidates = []
    for index in np.flatnonzero(is_eligible):
        nearby = panels[label_tree.query(yards[index])]
        neighbours = roofs[np.setdiff1d(roof_tree.query(yards[index]), index)]
        if (own := _select_own_arrays(nearby, roofs[index], neighbours)) is not None:
            candidates.append(PracticeRoof(roofs[index], list(own), tuple(neighbours)))
    return candidates


def _select_own_arrays(
    arrays: GeometryArray, roof: shapely.Geometry, neighbours: GeometryArray
) -> GeometryArray | None:
    """Return the `arrays` on `roof`, or None unless the others are clearly on `neighbours`."""
    if not len(arrays):
        return arrays
    min_area = _MIN_OVERLAP * shapely.area(arrays)
    is_own = shapely.area(shapely.intersection(arrays, roof)) > min_area
    on_neighbours = shapely.area(shapely.intersection(arrays[:, None], neighbours)).sum(axis=1)
    is_other = (on_neighbours > min_area) & shapely.disjoint(arrays, roof)
    return arrays[is_own] if (is_own | is_other).all() else None


def _find_confirmed_roofs(study: Study) -> list[PracticeRoof]:
    candidates = []
    for review in select_latest_visit(list_reviews(study)):
        ratings = review.read_ratings()
        roofs = compute_consensus(review, ratings)
        traces = ratings[ratings.panels != ""].groupby("building_id").panels.first()
        if review.design.gives_total:  # the auditor must not have seen their outlines
            roofs = roofs.drop(select_due_units(roofs).index)
        roofs = roofs[~roofs.needs_rerating & (roofs.unit_type == UnitType.ROOF.value)]
        is_traced = (roofs.verdict == "yes") & (roofs.pv_m2 > 0)
        is_traced &= roofs.building_id.isin(traces.index)
        for _, roof in (
            roofs[is_traced | (roofs.verdict == "no")].groupby("verdict").head(20).iterrows()
        ):
            panels = decode_outlines(traces[roof.building_id]) if roof.verdict == "yes" else []
            candidates.append(PracticeRoof(roof.geometry, panels, tuple(get_neighbours(roof))))
    return candidates
