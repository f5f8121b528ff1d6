"""Measurement of one sampling unit, a roof or a block, from outlines of whole arrays.

A unit is a row of `Review.units`. Its stored neighbours give a provisional area, which
`trace_allocation` replaces with that on the current footprints.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import shapely

from ..core.arrays import BoolArray, FloatArray, GeometryArray, IndexArray, mask_geometries
from ..core.enums import Label, UnitType
from ..core.errors import InputError
from ..core.size_bins import LARGE_ROOF_M2
from ..geometry.footprints import repair_polygons
from ..geometry.geodesy import LocalProjection, buffer_bounds, compute_area_m2
from ..labels.installations import Installations, dissolve_polygons
from ..labels.roof_attribution import YARD_M, PvCover, get_yard_m, share_arrays
from ..labels.stated_capacity import SITE_COVER, compare_with_outlines
from ..osm.pv_filter import PvSelection
from ..osm.tags import OutlineType

MIN_TRACE_M2 = 0.2
"""An outline smaller than any module is an accidental click."""


@dataclass(frozen=True)
class TraceAreas:
    """The three parts of the dissolved area of the outlines traced for one unit."""

    pv_m2: float
    """The unit's study variable."""
    other_units_m2: float
    """The shares of neighbouring roofs, or whatever a block does not measure."""
    off_footprint_m2: float
    """The arrays traced for a roof that belong to no footprint; 0 for a block."""
    is_used: BoolArray
    """Per outline: whether its array is within YARD_M of the roof, or reaches into the block."""


def get_unit_type(unit: pd.Series) -> UnitType:
    return UnitType(unit.get("unit_type", UnitType.ROOF))


def name_unit(unit: pd.Series) -> str:
    """Return the name of `unit` in messages, such as "Roof 12"."""
    return f"{'Roof' if get_unit_type(unit) is UnitType.ROOF else 'Block'} {unit['rank']}"


def get_neighbours(unit: pd.Series) -> GeometryArray:
    """Return the footprints that were stored around a roof, or in and around a block."""
    wkt = unit.neighbours
    return shapely.get_parts(shapely.from_wkt(wkt) if isinstance(wkt, str) and wkt else None)


def build_shade(unit: pd.Series, label: Label) -> shapely.Geometry:
    """Return the footprints and yards within the block `unit`, in lon-lat."""
    projection = LocalProjection.from_box(unit.geometry.bounds)
    yards = projection.to_metres(get_neighbours(unit))
    if yard_m := get_yard_m(label):
        outlines = shapely.simplify(yards, 0.5, preserve_topology=False)
        yards = shapely.buffer(outlines, yard_m, quad_segs=3)
    shade = shapely.union_all(yards).intersection(projection.to_metres(unit.geometry))
    return projection.to_lonlat(repair_polygons(np.array([shade]))[0][0] or shapely.Polygon())


def dissolve_traces(
    outlines: GeometryArray, groups: IndexArray | None = None
) -> tuple[GeometryArray, IndexArray]:
    """Return the arrays that the lon-lat `outlines` form within each of `groups`.

    Each array is in the row of its largest outline, and all other rows are None. The second result
    is that row for each outline.
    """
    polygons = repair_polygons(outlines)[0]
    polygons = mask_geometries(polygons, compute_area_m2(polygons) >= MIN_TRACE_M2)
    merged, owner = dissolve_polygons(polygons, groups)
    return mask_geometries(merged, owner == np.arange(len(owner))), owner


def share_with_unit(
    unit: pd.Series, arrays: GeometryArray, label: Label, panel_m2: FloatArray | None = None
) -> tuple[FloatArray, FloatArray, BoolArray]:
    """Apply `share_arrays` to the lon-lat `arrays`, on the stored neighbours of `unit`.

    Return the `pv_m2`, `off_footprint_m2` and `is_used` of `TraceAreas` for each array.
    """
    projection = LocalProjection.from_box(unit.geometry.bounds)
    shape, arrays = projection.to_metres(unit.geometry), projection.to_metres(arrays)
    unit_type = get_unit_type(unit)
    if unit_type is UnitType.ROOF:
        roofs = np.append(shape, projection.to_metres(get_neighbours(unit)))
        shares = share_arrays(arrays, roofs, get_yard_m(label), panel_m2)
        own_m2 = shares.share_m2 * (shares.roof_index == 0)
        return (
            np.bincount(shares.array_index, own_m2, len(arrays)).astype(float),
            np.nan_to_num(shapely.area(arrays)) * shares.is_off_footprint,
            shapely.distance(arrays, shape) <= YARD_M,
        )
    clipped_m2 = np.nan_to_num(shapely.area(shapely.intersection(arrays, shape)))
    is_used = clipped_m2 > 0
    if unit_type is UnitType.OFF_FOOTPRINT and is_used.any():
        roofs = projection.to_metres(get_neighbours(unit))
        clipped_m2 *= share_arrays(arrays, roofs, get_yard_m(label), panel_m2).is_off_footprint
    return clipped_m2, np.zeros(len(arrays)), is_used


def split_traces(unit: pd.Series, outlines: GeometryArray, label: Label) -> TraceAreas:
    """Dissolve the lon-lat `outlines` that were traced for `unit`, and apply `share_with_unit`."""
    arrays, owner = dissolve_traces(outlines)
    unit_m2, off_m2, is_used = share_with_unit(unit, arrays, label)
    other_units_m2 = max(float((compute_area_m2(arrays) - unit_m2 - off_m2).sum()), 0)
    return TraceAreas(float(unit_m2.sum()), other_units_m2, float(off_m2.sum()), is_used[owner])


def measure_traces(
    unit: pd.Series, outlines: GeometryArray, label: Label
) -> tuple[float, BoolArray]:
    """Return `pv_m2` and `is_used` of `split_traces`. Reject `outlines` that cross themselves."""
    repaired, is_invalid = repair_polygons(outlines)
    for outline in filter(None, repaired[is_invalid]):
        if shapely.area(shapely.get_parts(outline)).max() < 0.9 * outline.area:
            raise InputError("An outline crosses itself. Click its corners in order around it.")
    areas = split_traces(unit, repaired, label)
    return round(areas.pv_m2, 2), areas.is_used


def is_on_neighbours_only(unit: pd.Series, outlines: GeometryArray) -> bool:
    """Return whether each of `outlines` lies on another footprint than `unit`, and clear of it.

    Such outlines do not explain a yes for `unit`, unlike an array on it or in its yard.
    """
    on_neighbours = shapely.STRtree(get_neighbours(unit)).query(outlines, "intersects")[0]
    is_clear = not shapely.intersects(unit.geometry, outlines).any()
    return is_clear and len(np.unique(on_neighbours)) == len(outlines)


def get_max_panel_area_m2(
    unit_area_m2: float, label: Label, unit_type: UnitType = UnitType.ROOF
) -> float:
    """Return the largest typed area that a unit can have. A lower limit would bias the total.

    A roof's share of large arrays is at most twice its area. Small arrays can also fill the yard
    of a square roof, and one can overhang it.
    """
    if unit_type is not UnitType.ROOF:
        return unit_area_m2
    yard_m = get_yard_m(label)
    yard_m2 = 4 * np.sqrt(unit_area_m2) * yard_m + np.pi * yard_m**2
    return float(2 * unit_area_m2 + max(yard_m2, LARGE_ROOF_M2))


def make_attribution_error() -> InputError:
    return InputError(
        f"The trace has no area, or lies outside the block or over {YARD_M:.0f} m from the roof. "
        "Remove it, or correct it."
    )


@dataclass(frozen=True)
class MappedPanels:
    """What a panel layer holds for one unit."""

    outlines: GeometryArray
    """The whole outlines, in lon-lat."""
    markers: GeometryArray
    """The points and bare outlines of ground plants, which mark panels that have no area."""

    @property
    def is_complete(self) -> bool:
        return not len(self.markers)


@dataclass(frozen=True)
class PanelLayer:
    """Mapped PV in lon-lat, from which the units with the verdict `mapped` are measured."""

    arrays: GeometryArray
    markers: GeometryArray
    """The points and plant outlines that intersect none of `arrays`.

    A line or a whole building is a point. Z is the stated panel area in m², or 0.
    """

    @classmethod
    def from_selection(cls, pv: PvSelection) -> PanelLayer:
        parts = Installations.from_features(pv)
        area_m2 = compute_area_m2(parts.geometry)
        is_building = parts.has_area & (parts.outline_type == OutlineType.BUILDING)
        is_site = parts.is_plant & ~parts.on_roof & (area_m2 >= LARGE_ROOF_M2) & ~is_building
        is_site &= parts.outline_type != OutlineType.PANELS
        is_array = parts.has_area & ~is_site & ~is_building
        arrays = parts.take(is_array).dissolve().geometry
        sites = parts.take(is_site & ~_intersects_any(parts.geometry, arrays)).dissolve()
        land_m2 = compute_area_m2(sites.geometry)
        is_contradicted, is_plausible = compare_with_outlines(
            sites.stated_m2, SITE_COVER * land_m2, land_m2
        )
        site_m2 = np.where(is_contradicted & is_plausible, sites.stated_m2, 0)
        covered_m2 = PvCover()(area_m2) * area_m2
        uses_cover = is_building & ~(parts.stated_m2 <= area_m2)
        parts = replace(parts, stated_m2=np.where(uses_cover, covered_m2, parts.stated_m2))
        parts = parts.drop_repeated_points()
        is_marker = ~parts.has_area | (parts.outline_type == OutlineType.BUILDING)
        is_marker &= ~_intersects_any(parts.geometry, np.append(arrays, sites.geometry))
        points = parts.take(is_marker)
        centres = np.where(
            points.has_area,
            shapely.point_on_surface(points.geometry),
            shapely.centroid(points.geometry),
        )
        stated_m2 = np.append(site_m2, np.nan_to_num(points.stated_m2))
        return cls(arrays, shapely.force_3d(np.append(sites.geometry, centres), stated_m2))

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(np.concatenate([self.arrays, self.markers]))

    def intersects_boxes(self, boxes: FloatArray) -> BoolArray:
        """Return which of the lon-lat `boxes` intersect the bounding box of any feature."""
        return np.isin(np.arange(len(boxes)), self._tree.query(shapely.box(*boxes.T))[0])

    def select(self, unit: pd.Series, label: Label) -> MappedPanels:
        """Return the arrays that `unit` measures, and any off-footprint one on its roof."""
        unit_type = get_unit_type(unit)
        margin_m = YARD_M if unit_type is UnitType.ROOF else 0
        rows = self._tree.query(shapely.box(*buffer_bounds(unit.geometry.bounds, margin_m)))
        # A spatial index returns features in an order that depends on the query's extent.
        rows = rows[np.lexsort(shapely.bounds(self._tree.geometries[rows]).T[::-1])]
        shapes = self._tree.geometries[rows]
        if not len(rows):
            return MappedPanels(shapes, shapes)
        projection = LocalProjection.from_box(unit.geometry.bounds)
        pv, shape = projection.to_metres(shapes), projection.to_metres(unit.geometry)
        is_array = rows < len(self.arrays)
        is_point = shapely.get_dimensions(pv) < 2
        pv[is_point] = shapely.buffer(pv[is_point], 0.1)
        is_selected = shapely.area(shapely.intersection(pv, shape)) > 0
        is_site = ~is_array & ~is_point
        if unit_type is UnitType.OFF_FOOTPRINT or (unit_type is UnitType.BLOCK and is_site.any()):
            roofs = projection.to_metres(get_neighbours(unit))
            is_off_footprint = share_arrays(pv, roofs, get_yard_m(label)).is_off_footprint
            is_selected &= is_off_footprint | (unit_type is UnitType.BLOCK)
            is_array |= is_site & ~is_off_footprint  # as in the map, a plant on roofs is an array
        elif unit_type is UnitType.ROOF:
            roofs = np.append(shape, projection.to_metres(get_neighbours(unit)))
            shares = share_arrays(pv, roofs, get_yard_m(label))
            is_selected = np.isin(np.arange(len(pv)), shares.array_index[shares.roof_index == 0])
            is_selected &= is_array | ~shares.is_off_footprint
            is_array |= is_site
        outlines = shapely.force_2d(shapes[is_selected & is_array])
        return MappedPanels(outlines, shapes[is_selected & ~is_array])


def _intersects_any(shapes: GeometryArray, others: GeometryArray) -> BoolArray:
    return np.isin(np.arange(len(shapes)), shapely.STRtree(others).query(shapes, "intersects")[0])
