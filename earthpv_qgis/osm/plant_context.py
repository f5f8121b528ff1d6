"""PV features in the context of their plant: its outline, or its site relation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from ..core.arrays import BoolArray, GeometryArray
from ..geometry.footprints import polygonise_rings, repair_polygons
from ..geometry.geodesy import compute_area_m2
from ..storage.osm_data import OsmFeature, OsmSite
from .tags import MEMBERS_KEY, NO_SOURCE, THERMAL, FeatureKind, classify_tags

IN_PLANT = "in a plant that is {}"
MAX_PLANT_M2 = 1500e6
"""About twice the largest solar park."""
_MAX_PLANT_DEGREES = 2.0
_MAX_ARRAY_M2 = 500_000
"""Larger than the largest rooftop array, and half of the smallest recommended quadrat."""
_MIN_ENCLOSURE_M2 = 50_000
_MIN_ENCLOSED_COUNT = 3
_PERIMETER_ROLES = {"outer", "inner", "perimeter", "fence", "boundary"}
_OTHER_ROLES = {
    *("access", "building", "cable", "entrance", "inverter", "label", "line", "substation"),
    "transformer",
}


class ExcludedPlant(NamedTuple):
    """A solar plant that is thermal or not working."""

    geometry: shapely.Geometry
    """Its outline, or the collection of its members."""
    reason: str


def is_oversized(geometries: GeometryArray) -> BoolArray:
    """Return which of the lon-lat `geometries` have a part that is larger than any plant."""
    parts, index = shapely.get_parts(np.array(geometries, object), return_index=True)
    bounds = shapely.bounds(parts).reshape(-1, 4)
    is_wide = (bounds[:, 2:] - bounds[:, :2] > _MAX_PLANT_DEGREES).any(axis=1)
    is_large = is_wide | (compute_area_m2(parts) > MAX_PLANT_M2)
    return np.isin(np.arange(len(geometries)), index[is_large])


def is_implausible_array(geometries: GeometryArray, kinds: Sequence[FeatureKind]) -> BoolArray:
    """Return which of the lon-lat `geometries` may be boundaries instead of arrays.

    Such a polygon has no tag that says PV or ground. It is larger than any roof, or it is five
    hectares or more around several other features.
    """
    is_tagged = np.array([k.is_power or k.has_generator_key or k.on_ground for k in kinds], bool)
    is_implausible = np.zeros(len(kinds), bool)
    rows = np.flatnonzero(~is_tagged)
    parts, index = shapely.get_parts(geometries[rows], return_index=True)
    area_m2 = compute_area_m2(parts)
    is_implausible[rows[index[area_m2 > _MAX_ARRAY_M2]]] = True
    if (is_large := area_m2 >= _MIN_ENCLOSURE_M2).any():
        outlines = repair_polygons(parts[is_large])[0]
        outer, _ = shapely.STRtree(geometries).query(outlines, "contains_properly")
        is_enclosure = np.bincount(outer, minlength=len(outlines)) >= _MIN_ENCLOSED_COUNT
        is_implausible[rows[index[is_large][is_enclosure]]] = True
    return is_implausible


def build_site_feature(site: OsmSite) -> OsmFeature | None:
    """Return what `site` adds to its outline and to the members that are tagged as PV.

    That is its perimeter, else its untagged rings, else a point. For a site that is not working PV
    it is the perimeter and all members, so that `list_plant_exclusions` finds them.
    """
    members = [(role, member) for role, member in site.members if role not in _OTHER_ROLES]
    if not members:
        return None
    outlines = np.array([member.geometry for _, member in members], object)
    shapes = polygonise_rings(outlines)
    kinds = [classify_tags(member.tags) for _, member in members]
    is_polygon = shapely.get_dimensions(shapes) == 2
    is_pv = np.array([kind.is_tagged and kind.is_pv for kind in kinds])
    is_bare = np.array([kind.exclusion_reason in ("", NO_SOURCE) for kind in kinds]) & ~is_pv
    is_perimeter = np.array(
        [
            role in _PERIMETER_ROLES or not member.tags.keys().isdisjoint(("barrier", "landuse"))
            for role, member in members
        ]
    )
    # GDAL drops the roles, so a perimeter is also recognised by its shape.
    is_perimeter |= is_bare & (shapely.get_dimensions(shapes) == 1)
    outer, inner = shapely.STRtree(shapes).query(shapes, "contains_properly")
    is_perimeter[outer[is_bare[outer] & (outer != inner) & is_polygon[outer]]] = True
    lines = np.where(shapely.get_dimensions(outlines) == 2, shapely.boundary(outlines), outlines)
    perimeter = shapely.build_area(shapely.union_all(lines[is_perimeter & ~is_pv]))
    if not classify_tags(site.tags).is_pv:
        parts = shapely.get_parts([perimeter, *shapes])
        return OsmFeature(site.osm_id, shapely.geometrycollections(parts), site.tags)
    if site.has_outline:
        return None
    if not perimeter.is_empty:
        return OsmFeature(site.osm_id, perimeter, site.tags)
    if (is_bare & is_polygon).any():
        parts = shapely.get_parts(shapes[(is_bare | is_pv) & is_polygon])
        tags = {**site.tags, MEMBERS_KEY: "yes"}
        return OsmFeature(site.osm_id, shapely.multipolygons(parts), tags)
    if (is_pv & is_polygon).any():
        return None
    return OsmFeature(site.osm_id, shapely.geometrycollections(shapes).centroid, site.tags)


def list_plant_exclusions(
    geometries: GeometryArray, kinds: Sequence[FeatureKind], plants: Sequence[ExcludedPlant]
) -> list[str]:
    """Return why each of the PV `geometries` is excluded by one of `plants`; empty if it is not.

    The smallest plant that contains a generator decides, so a working phase of a proposed park
    keeps its rows. A generator's own tags are more specific than those of its plant: one on a roof
    stays, and so does one that states photovoltaic in a thermal plant.
    """
    reasons = [""] * len(kinds)
    if not plants or not kinds:
        return reasons
    is_plant = np.array([kind.is_plant for kind in kinds])
    outlines = np.array([*geometries[is_plant], *(plant.geometry for plant in plants)], object)
    plant_reasons = [""] * is_plant.sum() + [plant.reason for plant in plants]
    parts, plant_index = shapely.get_parts(np.array(outlines, object), return_index=True)
    parts = np.where(shapely.get_dimensions(parts) == 2, repair_polygons(parts)[0], parts)
    parts[is_oversized(parts)] = None
    tree = shapely.STRtree(shapely.point_on_surface(geometries))
    part, row = tree.query(parts, "intersects")
    # Larger plants come first, and a working plant follows an excluded one of equal area.
    for pair in np.lexsort((-part, -shapely.area(parts[part]))):
        kind, reason = kinds[row[pair]], plant_reasons[plant_index[part[pair]]]
        is_exempt = kind.states_photovoltaic if reason == THERMAL else kind.on_roof
        if not (kind.is_plant or is_exempt):
            reasons[row[pair]] = reason and IN_PLANT.format(reason)
    return reasons
