"""Mapped solar features, dissolved into non-overlapping installations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import pandas as pd
import shapely
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from ..core.arrays import (
    Array,
    BoolArray,
    FloatArray,
    GeometryArray,
    IndexArray,
    group_indices,
    mask_geometries,
)
from ..core.enums import KWP_PER_M2
from ..geometry.footprints import repair_polygons
from ..geometry.geodesy import buffer_bounds, compute_area_m2
from ..osm.pv_filter import PvSelection
from ..osm.tags import FeatureKind, OutlineType
from .stated_capacity import (
    MAX_AGREEING_RATIO,
    POINT_ARRAY_M2,
    SITE_COVER,
    compute_stated_m2,
    split_among_parts,
)

SITE_AREA_M2 = 5000.0
"""A mapped ground polygon of this area may outline a site, with its aisles and tracks."""
_SAME_AREA_FRACTION = 0.9
"""Polygons that fill this fraction of another one repeat it."""
_MIN_ROOFTOP_FRACTION = 0.01
"""Rooftop arrays that fill less of a plant's outline are those of a ground site's sheds."""
_PLANT_POINT_RADIUS_M = 100.0
"""How far the generators of a plant's point lie from it, if it states no output."""
_OUTLINE_TAGS = {
    OutlineType.UNKNOWN: ("", "solar"),
    OutlineType.PANELS: ("roof", "solar"),
    OutlineType.BUILDING: ("yes", "solar"),
    OutlineType.SHARED: ("", "solar;wind"),
}
"""The values of `building` and `generator:source` that are read back as each type."""


@dataclass(frozen=True)
class Installations:
    """Polygons that do not overlap, and panels mapped as points or lines, which have no area."""

    geometry: GeometryArray
    on_roof: BoolArray
    on_ground: BoolArray
    is_plant: BoolArray
    outline_type: IndexArray
    """Values of `OutlineType`."""
    stated_m2: FloatArray
    """The panel area by the tagged module count or output; NaN if there is none."""

    @classmethod
    def from_arrays(cls, arrays: GeometryArray) -> Installations:
        """Return `arrays` as installations without tags."""
        unset = np.zeros(len(arrays), bool)
        return cls(arrays, unset, unset, unset, unset.astype(int), np.full(len(arrays), np.nan))

    @classmethod
    def create_empty(cls) -> Installations:
        return cls.from_arrays(np.empty(0, object))

    @classmethod
    def from_kinds(cls, geometries: GeometryArray, kinds: Sequence[FeatureKind]) -> Installations:
        """Return one installation for each of the lon-lat `geometries`, as its tags describe it."""
        flags = [(kind.on_roof, kind.on_ground, kind.is_plant) for kind in kinds]
        on_roof, on_ground, is_plant = np.array(flags, bool).reshape(-1, 3).T
        outline_type = np.array([kind.outline_type for kind in kinds], int)
        stated_m2 = compute_stated_m2(kinds, compute_area_m2(geometries))
        return cls(geometries, on_roof, on_ground, is_plant, outline_type, stated_m2)

    @classmethod
    def from_selection(cls, pv: PvSelection) -> Installations:
        """Return the parts of the features of `pv`, with each panel in only one of them."""
        return cls.from_features(pv).dissolve().drop_repeated_points()

    @classmethod
    def from_features(cls, pv: PvSelection) -> Installations:
        """Repair the features of `pv` and split them into single parts, which may still overlap."""
        features = cls.from_kinds(pv.geometries, pv.kinds)
        geometry, source_index = _split_single_parts(pv.geometries)
        stated_m2 = split_among_parts(features.stated_m2, shapely.area(geometry), source_index)
        parts = replace(features.take(source_index), geometry=geometry, stated_m2=stated_m2)
        return parts.take(~_is_repeated_outer_ring(geometry))._resolve_plants()

    def __len__(self) -> int:
        return len(self.geometry)

    def __add__(self, other: Installations) -> Installations:
        return Installations(*map(np.concatenate, zip(self.columns, other.columns, strict=True)))

    @property
    def columns(self) -> tuple[Array, ...]:
        return tuple(getattr(self, column.name) for column in fields(self))

    @cached_property
    def bounds(self) -> FloatArray:
        return shapely.bounds(self.geometry).reshape(-1, 4)

    @cached_property
    def has_area(self) -> BoolArray:
        return shapely.get_dimensions(self.geometry) == 2

    @property
    def is_stated(self) -> BoolArray:
        return ~np.isnan(self.stated_m2)

    def take(self, rows: IndexArray | BoolArray) -> Installations:
        return Installations(*(column[rows] for column in self.columns))

    def with_geometry(self, geometry: GeometryArray) -> Installations:
        return replace(self, geometry=geometry)

    def to_tag_table(self) -> pd.DataFrame:
        """Return tags that `select_pv` reads back as the same installations."""
        on_ground = self.on_ground & (self.outline_type != OutlineType.BUILDING)
        table = pd.DataFrame(
            [_OUTLINE_TAGS[value] for value in self.outline_type],
            columns=["building", "generator:source"],
            dtype=str,
        )
        outputs = [f"{m2 * KWP_PER_M2:.6f} kW" if m2 > 0 else "" for m2 in self.stated_m2]
        table["generator:output:electricity"] = np.array(outputs, str)
        return table.assign(
            location=np.select([self.on_roof, on_ground], ["roof", "ground"], ""),
            power=np.where(self.is_plant, "plant", "generator"),
        )

    def dissolve(self) -> Installations:
        """Merge each group of overlapping polygons into one, with its largest member's tags."""
        merged, owner = dissolve_polygons(mask_geometries(self.geometry, self.has_area))
        is_owner = owner == np.arange(len(self))
        outline_type, stated_m2 = self.outline_type.copy(), self.stated_m2.copy()
        has_tags = self.is_plant | self.is_stated | (outline_type != OutlineType.UNKNOWN)
        rows = np.flatnonzero(~is_owner & np.isin(owner, owner[has_tags]))
        for row, members in group_indices(owner[rows]):
            outline_type[row], stated_m2[row] = self._combine_tags(row, self.take(rows[members]))
        geometry = np.where(self.has_area, merged, self.geometry)
        result = replace(self, geometry=geometry, outline_type=outline_type, stated_m2=stated_m2)
        return result.take(is_owner)

    def drop_repeated_points(self) -> Installations:
        """Drop the points and lines in a polygon, copies, and a plant whose generators are mapped.

        A plant's point keeps the part of its output that the generators around it lack.
        """
        if not len(rows := np.flatnonzero(~self.has_area)):
            return self
        tree = shapely.STRtree(shapely.point_on_surface(self.geometry[rows]))
        is_kept = np.ones(len(self), bool)
        is_kept[rows] = ~pd.Index(shapely.to_wkb(self.geometry[rows])).duplicated()
        is_kept[rows[tree.query(self.geometry[self.has_area], "covers")[1]]] = False
        plants = np.flatnonzero(~self.has_area & self.is_plant & is_kept)
        land_m2 = self.stated_m2[plants] / np.where(self.on_roof[plants], 1, SITE_COVER)
        radius_m = np.nan_to_num(np.sqrt(land_m2), nan=_PLANT_POINT_RADIUS_M)
        boxes = shapely.box(*buffer_bounds(self.bounds[plants], radius_m[:, None]).T)
        others = self.take(is_kept & (self.has_area | ~self.is_plant))
        plant, other = shapely.STRtree(others.geometry).query(boxes)
        mapped_m2 = np.bincount(plant, others.take(other)._estimate_panels_m2(), len(plants))
        expected_m2 = np.nan_to_num(self.stated_m2[plants], nan=POINT_ARRAY_M2)
        is_kept[plants] = MAX_AGREEING_RATIO * mapped_m2 < expected_m2
        stated_m2 = self.stated_m2.copy()
        stated_m2[plants] -= mapped_m2
        return replace(self, stated_m2=stated_m2).take(is_kept)

    def _estimate_panels_m2(self) -> FloatArray:
        """Return the panel areas of lon-lat installations, as far as known without footprints."""
        area_m2 = compute_area_m2(self.geometry)
        is_site = (self.is_plant | (area_m2 >= SITE_AREA_M2)) & ~self.on_roof
        is_site &= self.outline_type != OutlineType.PANELS
        outlined_m2 = area_m2 * np.where(is_site, SITE_COVER, 1)
        point_m2 = np.nan_to_num(self.stated_m2, nan=POINT_ARRAY_M2)
        return np.where(self.has_area, outlined_m2, point_m2)

    def _combine_tags(self, row: int, others: Installations) -> tuple[int, float]:
        """Return `outline_type` and `stated_m2` of the union of `row` and the smaller `others`."""
        outline = self.geometry[row]
        area_fraction = shapely.area(others.geometry) / outline.area
        is_inside = shapely.intersects(outline, shapely.point_on_surface(others.geometry))
        is_copy = is_inside & (area_fraction >= _SAME_AREA_FRACTION)
        is_inner = is_inside & ~is_copy
        stated_m2 = np.fmax.reduce([self.stated_m2[row], *others.stated_m2[is_copy]])
        outline_type = self.outline_type[row] or others.outline_type[is_copy].max(initial=0)
        if np.isnan(stated_m2):
            plant_fraction = area_fraction[is_inner & others.is_plant].sum()
            is_zone = self.is_plant[row] and 0 < plant_fraction < 1 / MAX_AGREEING_RATIO
            return OutlineType.SHARED if is_zone and not outline_type else outline_type, stated_m2
        panels_m2 = others._estimate_panels_m2()
        inner_m2 = np.bincount(others.is_plant[is_inner], panels_m2[is_inner], 2).max()
        return outline_type, max(stated_m2, inner_m2) + panels_m2[~is_inside].sum()

    def _resolve_plants(self) -> Installations:
        """Take a plant that its generators fill as one, and drop one around rooftop generators.

        A floating plant or a canopy whose generators leave gaps is not panels throughout.
        """
        plants = np.flatnonzero(self.is_plant & self.has_area)
        if not len(plants):
            return self
        generators = self.take(~self.is_plant & self.has_area)
        tree = shapely.STRtree(shapely.point_on_surface(generators.geometry))
        plant, generator = tree.query(self.geometry[plants], "contains")

        def sum_per_plant(values: Array) -> FloatArray:
            return np.bincount(plants[plant], values, len(self)).astype(float)

        inner = generators.take(generator)
        area, filled = shapely.area(self.geometry), sum_per_plant(shapely.area(inner.geometry))
        is_filled = self.has_area & (filled >= _SAME_AREA_FRACTION * area)
        has_only_rooftops = (sum_per_plant(~inner.on_roof) == 0) & (
            filled >= _MIN_ROOFTOP_FRACTION * area
        )
        inner_m2 = sum_per_plant(compute_area_m2(inner.geometry))
        is_redundant = (filled > 0) & ~is_filled & (self.on_roof | has_only_rooftops)
        is_redundant &= ~(self.stated_m2 > MAX_AGREEING_RATIO * inner_m2)
        is_perimeter = (filled > 0) & ~is_filled & (self.outline_type == OutlineType.PANELS)
        outline_type = np.where(is_perimeter, OutlineType.UNKNOWN, self.outline_type)
        resolved = replace(self, is_plant=self.is_plant & ~is_filled, outline_type=outline_type)
        return resolved.take(~is_redundant)


def _is_repeated_outer_ring(parts: GeometryArray) -> BoolArray:
    """Return which of `parts` are the outer ring of another, and would fill its holes."""
    has_holes = shapely.get_num_interior_rings(parts) > 0
    is_repeated = np.zeros(len(parts), bool)
    if has_holes.any():
        shells = shapely.polygons(shapely.get_exterior_ring(parts[has_holes]))
        shell, row = shapely.STRtree(parts).query(shells, "covered_by")
        is_repeated[row[shapely.equals(shells[shell], parts[row])]] = True
    return is_repeated


def dissolve_polygons(
    polygons: GeometryArray, groups: IndexArray | None = None
) -> tuple[GeometryArray, IndexArray]:
    """Merge the `polygons` that overlap and have the same value in `groups`.

    Return `polygons` with each union in the row of its largest member, and that row for each.
    """
    merged, owner = polygons.copy(), np.arange(len(polygons))
    a, b = find_overlapping_pairs(polygons, groups)
    if not len(a):
        return merged, owner
    links = coo_matrix((np.ones(len(a)), (a, b)), shape=(len(polygons),) * 2)
    _, component = connected_components(links, directed=False)
    overlapping = np.union1d(a, b)
    for _, members in group_indices(component[overlapping]):
        rows = overlapping[members]
        owner[rows] = largest = rows[np.argmax(shapely.area(polygons[rows]))]
        merged[largest] = shapely.union_all(polygons[rows])
    return merged, owner


def _split_single_parts(geometries: GeometryArray) -> tuple[GeometryArray, IndexArray]:
    """Return the valid single parts of `geometries`, and the index of each part's source."""
    members, source_index = shapely.get_parts(np.copy(geometries), return_index=True)
    # Repair part by part, since repairing a dissolved layer as one geometry is slow.
    repaired = np.where(shapely.get_dimensions(members) == 2, repair_polygons(members)[0], members)
    parts, member = shapely.get_parts(repaired, return_index=True)
    keep = ~shapely.is_empty(parts)
    return parts[keep], source_index[member][keep]


def find_overlapping_pairs(
    polygons: GeometryArray, groups: IndexArray | None = None
) -> tuple[IndexArray, IndexArray]:
    """Return the index pairs a < b of `polygons` that share area, within each of `groups`."""
    pairs = shapely.STRtree(polygons).query(polygons)
    pairs = pairs[:, pairs[0] < pairs[1]]
    if groups is not None:
        pairs = pairs[:, groups[pairs[0]] == groups[pairs[1]]]
    a, b = pairs[:, shapely.intersects(*polygons[pairs])]
    # An edge shared in one CRS becomes a sliver in another.
    overlap = shapely.area(shapely.intersection(polygons[a], polygons[b]))
    is_overlap = overlap > 1e-4 * np.minimum(shapely.area(polygons[a]), shapely.area(polygons[b]))
    return a[is_overlap], b[is_overlap]
