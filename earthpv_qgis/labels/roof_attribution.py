"""The allocation of whole arrays to roofs: one geometric rule for labels, the map and traces."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import shapely
from scipy.ndimage import distance_transform_edt

from ..core import arrays
from ..core.arrays import BoolArray, FloatArray, GeometryArray, IndexArray, safe_divide
from ..core.enums import Label
from ..core.size_bins import LARGE_ROOF_M2, SIZE_BINS, get_size_bin
from ..geometry.zonal import PixelWeights
from ..osm.tags import OutlineType
from .installations import SITE_AREA_M2, Installations, find_overlapping_pairs
from .stated_capacity import (
    MIN_ARRAY_M2,
    POINT_ARRAY_M2,
    SITE_COVER,
    PvIssue,
    compare_with_outlines,
    correct_rooftop_units,
)

MIN_PV_FRACTION = 0.05
"""An array that only clips a neighbour's roof does not label it."""
YARD_M = 20.0
"""The distance from a roof within which an array that overlaps no footprint belongs to it."""
_TIE_M = 0.05
"""Footprints whose distances differ by less are equally near, whatever the projection."""
OUTLINE_IOU = 0.9
"""The intersection over union with a footprint from which a polygon outlines the building."""
SITE_WIDTH_M = 15.0
"""A mapped ground polygon of this width and of SITE_AREA_M2 outlines a site."""
POINT_RADIUS_M = 3.0
"""A point within this distance of a footprint lies on it."""
_MIN_ENCLOSED_FRACTION = 0.05
"""Footprints that cover less of a rooftop polygon may be fragments of one that is missing."""
MIN_ROOFS_PER_BIN = 25
"""The minimum sample size from which a size bin's own coverage ratio is estimated."""

_TYPICAL_COVER = (15, 90, 270, 480, 970, 1800), (0.54, 0.33, 0.27, 0.26, 0.44, 0.57)
"""Median cover of a PV roof by roof area in m², as the method's authors found in Pakistan."""


@dataclass(frozen=True)
class PvCover:
    """The fraction of a PV roof that its panels cover, per size bin; None where not measured."""

    by_bin: tuple[float | None, ...] = (None,) * len(SIZE_BINS)

    @classmethod
    def from_roofs(cls, roof_area_m2: FloatArray, pv_area_m2: FloatArray) -> PvCover:
        """Compute Σ `pv_area_m2` / Σ `roof_area_m2` per size bin, over roofs with traced panels."""
        bins = get_size_bin(roof_area_m2)
        pv = np.bincount(bins, pv_area_m2, len(SIZE_BINS))
        roof = np.bincount(bins, roof_area_m2, len(SIZE_BINS))
        count = np.bincount(bins, minlength=len(SIZE_BINS))
        fractions = zip(safe_divide(pv, roof).tolist(), count, strict=True)
        return cls(tuple(fraction if n >= MIN_ROOFS_PER_BIN else None for fraction, n in fractions))

    def __call__(self, roof_area_m2: FloatArray) -> FloatArray:
        measured = np.array(self.by_bin, float)[get_size_bin(roof_area_m2)]
        sizes, covers = _TYPICAL_COVER
        typical = np.interp(np.log(np.maximum(roof_area_m2, 1)), np.log(sizes), covers)
        return np.where(np.isnan(measured), typical, measured)


def get_yard_m(label: Label) -> float:
    """Return the width of a roof's yard. The roof-only `label` has none."""
    return YARD_M if label is Label.PARCEL else 0.0


@dataclass(frozen=True)
class ArrayShares:
    """The shares of roofs in arrays. An array's shares sum to its area, unless it has none."""

    area_m2: FloatArray
    fraction_on_roofs: FloatArray
    is_off_footprint: BoolArray
    """Whether the array belongs to no roof. This and the two fields above are per array."""
    array_index: IndexArray
    """This and the remaining fields are per pair of an array and an overlapped or nearest roof."""
    roof_index: IndexArray
    overlap_m2: FloatArray
    share_m2: FloatArray
    """0 if the array is off-footprint."""

    @property
    def host_index(self) -> IndexArray:
        """The roof with the largest share of each array; -1 if the array is off-footprint."""
        host = np.full(len(self.area_m2), -1)
        order = np.argsort(self.share_m2, kind="stable")
        host[self.array_index[order]] = self.roof_index[order]
        return np.where(self.is_off_footprint, -1, host)


def share_arrays(
    pv: GeometryArray, roofs: GeometryArray, yard_m: float, panel_m2: FloatArray | None = None
) -> ArrayShares:
    """Share each array of `pv` among `roofs`, by the generalised weight share method.

    Roof i gets |A| · |A ∩ roof_i| / Σ_j |A ∩ roof_j| of array A. An array that overlaps no roof
    goes to the nearest within `yard_m`. It is off-footprint if there is none, or if it has at least
    LARGE_ROOF_M2 and lies mostly off the roofs. That limit applies to `panel_m2`, if the panels
    do not fill `pv`. All geometries are in metres.
    """
    area = np.nan_to_num(shapely.area(pv))
    tree = shapely.STRtree(roofs)
    index, roof, overlap = _intersect_with_roofs(pv, roofs, tree)
    fraction = safe_divide(np.bincount(index, overlap, len(pv)), area, 0)
    is_large_ground = ((area if panel_m2 is None else panel_m2) >= LARGE_ROOF_M2) & (fraction < 0.5)
    weight = np.where(is_large_ground[index], 0.0, overlap)
    detached = np.flatnonzero((fraction == 0) & ~is_large_ground)
    if yard_m and len(detached):
        near, near_roof = tree.query(pv[detached], "dwithin", yard_m)
        distance_m = shapely.distance(pv[detached[near]], roofs[near_roof])
        min_distance_m = np.full(len(detached), np.inf)
        np.minimum.at(min_distance_m, near, distance_m)
        is_nearest = distance_m <= min_distance_m[near] + _TIE_M
        index = np.append(index, detached[near[is_nearest]])
        roof = np.append(roof, near_roof[is_nearest])
        overlap = np.append(overlap, np.zeros(is_nearest.sum()))
        weight = np.append(weight, np.ones(is_nearest.sum()))
    total_weight = np.bincount(index, weight, len(pv))
    share_m2 = area[index] * safe_divide(weight, total_weight[index], 0)
    return ArrayShares(area, fraction, total_weight == 0, index, roof, overlap, share_m2)


@dataclass(frozen=True)
class RoofPv:
    """Square metres of mapped PV on and beside each roof."""

    traced_m2: FloatArray
    outlined_m2: FloatArray
    """The area of a polygon that only outlines the building; panels cover part of that."""
    yard_ground_m2: FloatArray
    """The roof's share of the arrays that overlap no footprint."""
    yard_overhang_m2: FloatArray
    """The roof's share of the other arrays, less the part that lies on it."""
    in_site: BoolArray
    """The footprint lies in a ground site: a row of modules traced as a building, or a hut."""

    def compute_on_roof_m2(self, cover: PvCover) -> FloatArray:
        return self.traced_m2 + self.outlined_m2 * cover(self.outlined_m2)

    def compute_total_m2(self, label: Label, cover: PvCover) -> FloatArray:
        yard_m2 = self.yard_ground_m2 if get_yard_m(label) else 0
        return self.compute_on_roof_m2(cover) + self.yard_overhang_m2 + yard_m2


@dataclass(frozen=True)
class Placements:
    """The position of each installation relative to the building footprints."""

    area_m2: FloatArray
    fraction_on_roofs: FloatArray
    is_rooftop: BoolArray
    """Whether it is on a roof by its tags, or else by geometry. That roof may lack a footprint."""
    is_site: BoolArray
    is_outline: BoolArray
    host_index: IndexArray
    """See `ArrayShares.host_index`."""
    stated_m2: FloatArray
    """The panel area by the tags, where it replaces that by the geometry; otherwise NaN."""
    issue: IndexArray
    """Values of `PvIssue`."""
    at_stake_m2: FloatArray
    """The panel area that depends on the `issue`."""

    @property
    def site_m2(self) -> FloatArray:
        """The land area that is counted for each site."""
        land_m2 = np.where(np.isnan(self.stated_m2), self.area_m2, self.stated_m2 / SITE_COVER)
        return np.where(self.is_site, land_m2, 0)

    def compute_panel_area_m2(self, cover: PvCover) -> FloatArray:
        """Return the module area; 0 for a site outline, which is estimated as land."""
        traced_m2 = self.area_m2 * np.where(self.is_outline, cover(self.area_m2), 1)
        panels_m2 = np.where(np.isnan(self.stated_m2), traced_m2, self.stated_m2)
        return np.where(self.is_site, 0, panels_m2)


def attribute_pv_to_roofs(
    installations: Installations, roofs: GeometryArray
) -> tuple[RoofPv, Placements]:
    """Apply `share_arrays` to mapped `installations`. They and `roofs` are in metres.

    Tags never affect which roofs share an array. Two types of polygon are not arrays: the outline
    of a ground site, and that of one or several whole buildings.
    """
    pv = arrays.mask_geometries(installations.geometry, installations.has_area)
    shares = share_arrays(pv, roofs, YARD_M)
    if len(perimeters := _find_roof_perimeters(installations, shares, roofs)):
        pv, outline_type = pv.copy(), installations.outline_type.copy()
        for row in perimeters:
            pv[row] &= shapely.union_all(roofs[shares.roof_index[shares.array_index == row]])
        outline_type[perimeters] = OutlineType.BUILDING
        installations = replace(installations, outline_type=outline_type)
        shares = share_arrays(pv, roofs, YARD_M)
    area, fraction = shares.area_m2, shares.fraction_on_roofs
    index, roof, overlap = shares.array_index, shares.roof_index, shares.overlap_m2
    roof_area = shapely.area(roofs)
    is_panels = installations.outline_type == OutlineType.PANELS
    is_building = installations.has_area & (installations.outline_type == OutlineType.BUILDING)
    rooftop = installations.on_roof | is_building | (~installations.on_ground & (fraction >= 0.5))
    is_park = shares.is_off_footprint & ~rooftop & (area >= LARGE_ROOF_M2)
    site = is_park & ~is_panels & installations.is_plant
    may_be_site = is_park & ~is_panels & ~site & (area >= SITE_AREA_M2)
    is_wide = (may_be_site | installations.is_stated) & (area >= LARGE_ROOF_M2)
    eroded = shapely.buffer(pv[is_wide], -SITE_WIDTH_M / 2, quad_segs=1)
    is_wide[np.flatnonzero(is_wide)] = ~shapely.is_empty(eroded)
    site |= may_be_site & is_wide
    is_match = overlap >= OUTLINE_IOU * (area[index] + roof_area[roof] - overlap)
    is_match &= ~is_panels[index]
    is_matched = np.isin(np.arange(len(pv)), index[is_match])
    outline = is_matched | is_building
    may_have_gaps = is_wide | is_panels
    stated_m2, issue, at_stake_m2 = _compare_tags(installations, area, site, outline, may_have_gaps)
    scale = np.nan_to_num(safe_divide(stated_m2, area), nan=1)[index]
    takes_cover = (outline & np.isnan(stated_m2))[index]
    is_shared = ~shares.is_off_footprint[index] & ~takes_cover
    overhang_m2 = np.where(fraction[index] < 1 - 1e-6, shares.share_m2 - overlap, 0)
    outlined_m2 = np.where(is_matched[index], area[index] * is_match, shares.share_m2)
    # The buildings in a mostly empty zone are ordinary roofs.
    is_park &= ~(site & (stated_m2 < SITE_COVER * area))

    def sum_per_roof(values: FloatArray, mask: BoolArray) -> FloatArray:
        return np.bincount(roof[mask], values[mask], len(roofs)).astype(float)

    by_roof = RoofPv(
        traced_m2=sum_per_roof(scale * overlap, is_shared),
        outlined_m2=sum_per_roof(outlined_m2, takes_cover),
        yard_ground_m2=sum_per_roof(scale * shares.share_m2, is_shared & (overlap == 0)),
        yard_overhang_m2=sum_per_roof(scale * overhang_m2, is_shared & (overlap > 0)),
        in_site=sum_per_roof(overlap, is_park[index]) > roof_area / 2,
    )
    placements = Placements(
        area, fraction, rooftop, site, outline, shares.host_index, stated_m2, issue, at_stake_m2
    )
    return _attribute_points(installations, roofs, by_roof, placements)


def _find_roof_perimeters(
    installations: Installations, shares: ArrayShares, roofs: GeometryArray
) -> IndexArray:
    """Return the rows of the rooftop polygons that enclose whole buildings and more open ground."""
    area_m2, stated_m2 = shares.area_m2, installations.stated_m2
    is_enclosed = shares.overlap_m2 >= OUTLINE_IOU * shapely.area(roofs[shares.roof_index])
    enclosed_m2 = np.bincount(shares.array_index, shares.overlap_m2 * is_enclosed, len(area_m2))
    is_large = installations.is_plant | (area_m2 >= SITE_AREA_M2)
    is_perimeter = np.where(stated_m2 >= MIN_ARRAY_M2, stated_m2 <= enclosed_m2, is_large)
    is_perimeter &= installations.on_roof & (installations.outline_type == OutlineType.UNKNOWN)
    is_perimeter &= shares.is_off_footprint & (enclosed_m2 > _MIN_ENCLOSED_FRACTION * area_m2)
    return np.flatnonzero(is_perimeter)


def _compare_tags(
    installations: Installations,
    area_m2: FloatArray,
    is_site: BoolArray,
    is_outline: BoolArray,
    may_have_gaps: BoolArray,
) -> tuple[FloatArray, IndexArray, FloatArray]:
    """Return `stated_m2`, `issue` and `at_stake_m2` of `Placements`, for the polygons.

    A traced array is a measurement, which a tag lowers only if it `may_have_gaps`. Generators often
    repeat the output of their whole plant, so an output that several of them state raises no site.
    """
    stated_m2, is_plant = installations.stated_m2, installations.is_plant
    outlined_m2 = area_m2 * np.select([is_site, is_outline], [SITE_COVER, PvCover()(area_m2)], 1)
    is_contradicted, is_plausible = compare_with_outlines(stated_m2, outlined_m2, area_m2)
    is_sparse = may_have_gaps & (stated_m2 >= MIN_ARRAY_M2) & (stated_m2 < outlined_m2)
    is_contradicted &= is_site | is_outline | is_plant | is_sparse
    _, group, counts = np.unique(stated_m2, return_inverse=True, return_counts=True)
    is_repeated = ~is_plant & (counts[group] > 1) & (stated_m2 > outlined_m2)
    is_overruled = is_contradicted & is_plausible & ~is_repeated
    uses_tags = is_overruled | (is_outline & is_plausible)
    issues = {
        PvIssue.COUNTED_BY_OUTPUT: is_contradicted & uses_tags,
        PvIssue.OUTPUT_IGNORED: is_contradicted,
        PvIssue.SHARED_OUTLINE: is_site & (installations.outline_type == OutlineType.SHARED),
        PvIssue.WHOLE_BUILDING: ~uses_tags & (installations.outline_type == OutlineType.BUILDING),
    }
    # An output that is wrong by a factor of 1,000 says nothing about the size of the error.
    is_comparable = is_contradicted & (stated_m2 < 100 * outlined_m2)
    at_stake_m2 = np.where(is_comparable, np.abs(stated_m2 - outlined_m2), outlined_m2)
    issue = np.select(list(issues.values()), list(issues), PvIssue.NONE)
    return np.where(uses_tags, stated_m2, np.nan), issue, at_stake_m2


def _attribute_points(
    installations: Installations, roofs: GeometryArray, by_roof: RoofPv, placements: Placements
) -> tuple[RoofPv, Placements]:
    """Add the points and lines whose stated area fits on a roof that has no PV polygon.

    The estimators subtract known PV from what is seen on its roof, so these count once. Any other
    point has no outline by which a traced array could be recognised as the same PV.
    """
    rows = np.flatnonzero(~installations.has_area & ~shapely.is_missing(installations.geometry))
    if not len(rows):
        return by_roof, placements
    points = shapely.point_on_surface(installations.geometry[rows])
    point, roof = shapely.STRtree(roofs).query_nearest(points, POINT_RADIUS_M, all_matches=False)
    hosted = rows[point]
    roof_area_m2 = shapely.area(roofs[roof])
    is_plant = installations.is_plant[hosted]
    size_m2 = installations.stated_m2[hosted]
    size_m2 = np.where(is_plant, size_m2, correct_rooftop_units(size_m2, roof_area_m2))
    fitting_m2 = np.where(size_m2 <= roof_area_m2, size_m2, 0)
    has_polygon = (by_roof.traced_m2 + by_roof.outlined_m2 > 0) | by_roof.in_site
    fits = np.bincount(roof, fitting_m2, len(roofs))[roof] <= roof_area_m2
    is_counted = (fitting_m2 > 0) & fits & ~has_polygon[roof]
    counted = hosted[is_counted]

    result = Placements(*(column.copy() for column in vars(placements).values()))
    result.at_stake_m2[rows] = installations.stated_m2[rows]
    result.at_stake_m2[hosted] = np.where(is_plant, size_m2, np.minimum(size_m2, roof_area_m2))
    result.at_stake_m2[rows] = np.nan_to_num(result.at_stake_m2[rows], nan=POINT_ARRAY_M2)
    result.issue[rows] = PvIssue.UNCOUNTED_POINTS
    result.issue[counted] = PvIssue.COUNTED_POINTS
    result.stated_m2[counted] = size_m2[is_counted]
    result.host_index[counted] = roof[is_counted]
    result.fraction_on_roofs[counted] = 1
    result.is_rooftop[counted] = True
    points_m2 = np.bincount(roof[is_counted], size_m2[is_counted], len(roofs))
    return replace(by_roof, traced_m2=by_roof.traced_m2 + points_m2), result


def _intersect_with_roofs(
    pv: GeometryArray, roofs: GeometryArray, tree: shapely.STRtree
) -> tuple[IndexArray, IndexArray, FloatArray]:
    """Return the `pv` index, `roofs` index and overlap area of each overlapping pair."""
    pv_index, roof = tree.query(pv, "intersects")
    overlap = shapely.area(pv[pv_index])
    is_partial = ~shapely.contains(roofs[roof], pv[pv_index])
    clipped = shapely.intersection(pv[pv_index[is_partial]], roofs[roof[is_partial]])
    overlap[is_partial] = shapely.area(clipped)
    # Where footprints overlap one another, the PV under both must not count twice.
    spanning = np.bincount(pv_index)[pv_index] > 1
    candidates = np.unique(roof[spanning])
    overlapping = candidates[np.concatenate(find_overlapping_pairs(roofs[candidates]))]
    pairs = np.flatnonzero(np.isin(pv_index, pv_index[spanning & np.isin(roof, overlapping)]))
    for index, members in arrays.group_indices(pv_index[pairs]):
        rows = pairs[members]
        union_area = pv[index].intersection(shapely.union_all(roofs[roof[rows]])).area
        overlap[rows] *= safe_divide(union_area, overlap[rows].sum(), 0)
    is_overlap = overlap > 1e-4
    return pv_index[is_overlap], roof[is_overlap], overlap[is_overlap]


def compute_yard_weights(
    roofs: PixelWeights, pixel_m: tuple[float, float]
) -> tuple[IndexArray, PixelWeights]:
    """Return the indices of `roofs` with a yard, and each one's nearest pixels under 50% roof."""
    margin = int(np.ceil(YARD_M / min(pixel_m)))
    top = roofs.row.min() - margin
    left = roofs.column.min() - margin
    row = roofs.row - top
    column = roofs.column - left
    shape = row.max() + margin + 1, column.max() + margin + 1
    roof_fraction = np.zeros(shape)
    roof_index = np.full(shape, -1)
    np.add.at(roof_fraction, (row, column), roofs.weight)
    order = np.argsort(roofs.weight, kind="stable")
    roof_index[row[order], column[order]] = roofs.polygon_index[order]
    distance, nearest = distance_transform_edt(roof_index < 0, pixel_m[::-1], return_indices=True)
    row, column = np.nonzero((distance <= YARD_M) & (roof_fraction < 0.5))
    nearest_roofs = roof_index[nearest[0][row, column], nearest[1][row, column]]
    order = np.argsort(nearest_roofs, kind="stable")
    roof_indices, counts = np.unique(nearest_roofs, return_counts=True)
    pixels = (row[order] + top).astype(np.int32), (column[order] + left).astype(np.int32)
    return roof_indices, PixelWeights(
        arrays.counts_to_offsets(counts), *pixels, np.ones(len(order))
    )
