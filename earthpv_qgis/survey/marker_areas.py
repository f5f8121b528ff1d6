"""Imputed areas for the markers of mapped units: PV that a panel layer holds without an outline.

The consensus treats a rating with markers as unmeasured, so any complete measurement replaces it.
The Z coordinate of a marker is the panel area that its tags state, or 0.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
import shapely
from scipy.optimize import brentq

from ..core.arrays import BoolArray, FloatArray, GeometryArray
from ..core.enums import UnitType
from ..core.size_bins import LARGE_ROOF_M2
from ..geometry.footprints import repair_polygons
from ..geometry.geodesy import LocalProjection, compute_area_m2
from ..labels.stated_capacity import POINT_ARRAY_M2, SITE_COVER, correct_rooftop_units
from .rating import AUDIT_INDEX, decode_outlines
from .sampling_frame import POINT_RADIUS_DEGREES, SamplingFrame
from .traced_arrays import FootprintShares


def estimate_point_area_m2(arrays: pd.DataFrame) -> float:
    """Return the mean area of the `arrays` below LARGE_ROOF_M2. Larger ones are rarely points."""
    small_m2 = arrays.area_m2[arrays.area_m2 < LARGE_ROOF_M2]
    return float((small_m2.sum() + POINT_ARRAY_M2) / (len(small_m2) + 1))


@dataclass(frozen=True)
class MarkerImputer:
    ratings: pd.DataFrame
    """One rating with markers per unit, indexed by unit id."""
    point_m2: float
    frame: SamplingFrame

    @classmethod
    def from_ratings(
        cls, ratings: pd.DataFrame, arrays: pd.DataFrame, frame: SamplingFrame
    ) -> MarkerImputer:
        """Select from `ratings`; `arrays` is the `TracedArraySchema` table of the sample."""
        ratings = ratings[(ratings.markers != "") & (ratings.look != AUDIT_INDEX)]
        ratings = ratings.drop_duplicates("building_id").set_index("building_id")
        return cls(ratings, estimate_point_area_m2(arrays), frame)

    def impute_roofs(self, roofs: pd.DataFrame) -> pd.DataFrame:
        """Give `roofs` their polygons plus one array per point.

        A roof that has no polygon and no stated area stays NaN.
        """
        if self.ratings.empty:
            return roofs
        ratings = self.ratings.reindex(roofs.building_id).set_index(roofs.index)
        markers = shapely.from_wkt(ratings.markers.to_numpy(object, na_value=None))
        points, row = shapely.get_parts(np.array(markers, object), return_index=True)
        roof_area_m2 = roofs.roof_area_m2.to_numpy()
        points_m2 = correct_rooftop_units(self._get_areas_m2(points), roof_area_m2[row])
        imputed_m2 = np.minimum(np.bincount(row, points_m2, len(roofs)), roof_area_m2)
        is_stated = np.isin(np.arange(len(roofs)), row[shapely.get_z(points) > 0])
        pv_m2 = ratings.pv_m2.where(~is_stated, ratings.pv_m2.fillna(0)) + imputed_m2
        fraction = (imputed_m2 / pv_m2).where(roofs.pv_m2.isna()).fillna(0)
        return roofs.assign(pv_m2=roofs.pv_m2.fillna(pv_m2), marker_fraction=fraction)

    def impute_blocks(self, blocks: pd.DataFrame) -> pd.DataFrame:
        """Add each marker to the `TracedBlockSchema` table `blocks` as a polygon of its area.

        It then has a position, so that known PV at that position is not counted again.
        """
        is_imputed = blocks.building_id.isin(self.ratings.index) & blocks.pv_m2.isna()
        if not is_imputed.any():
            return blocks
        names = "pv_m2", "marker_fraction", "off_footprint_m2", "outlines", "off_outlines"
        columns = {name: blocks[name].to_numpy(copy=True) for name in names}
        for row in np.flatnonzero(is_imputed):
            block = blocks.iloc[row]
            rating = self.ratings.loc[block.building_id]
            shapes, is_off = self._build_arrays(rating.markers, block)
            imputed_m2 = compute_area_m2(shapes).sum()
            pv_m2 = np.nan_to_num(rating.pv_m2) + imputed_m2
            outlines = shapely.get_parts([block.outlines, *shapes])
            off_outlines = shapely.get_parts([block.off_outlines, *shapes[is_off]])
            columns["pv_m2"][row] = pv_m2
            columns["marker_fraction"][row] = imputed_m2 / pv_m2 if pv_m2 else 0
            if block.verdict == "yes":
                columns["off_footprint_m2"][row] = compute_area_m2(off_outlines).sum()
                columns["outlines"][row] = shapely.MultiPolygon(list(outlines))
                columns["off_outlines"][row] = shapely.union_all(off_outlines)
        return blocks.assign(**columns)

    def _get_areas_m2(self, points: GeometryArray) -> FloatArray:
        stated_m2 = shapely.get_z(points)
        return np.where(stated_m2 > 0, stated_m2, self.point_m2)

    def _build_arrays(self, wkt: str, block: pd.Series) -> tuple[GeometryArray, BoolArray]:
        """Return a polygon for each marker of `wkt` in `block`, and the off-footprint mask."""
        markers = np.array(decode_outlines(wkt), object)
        is_point = shapely.get_dimensions(markers) == 0
        points = markers[is_point]
        probes = shapely.buffer(points, POINT_RADIUS_DEGREES)
        shares = FootprintShares.compute(probes, self.frame.scores, self.frame.label)
        is_off = shares.is_off_footprint
        if block.unit_type == UnitType.OFF_FOOTPRINT.value:
            points, is_off = points[is_off], is_off[is_off]
        projection = LocalProjection.from_box(block.geometry.bounds)
        max_m2 = SITE_COVER * compute_area_m2(block.geometry)
        half_side_m = np.sqrt(np.minimum(self._get_areas_m2(points), max_m2)) / 2
        squares = shapely.buffer(projection.to_metres(points), half_side_m, cap_style="square")
        outlines = markers[~is_point]
        stated_m2 = [shapely.get_coordinates(outline, include_z=True)[0, 2] for outline in outlines]
        covers = np.divide(stated_m2, compute_area_m2(outlines))
        covers = np.where(covers > 0, np.minimum(covers, 1), SITE_COVER)
        sites = shapely.intersection(repair_polygons(outlines)[0], block.geometry)
        sites, outline_index = shapely.get_parts(np.array(sites, object), return_index=True)
        pairs = zip(projection.to_metres(sites), covers[outline_index], strict=True)
        panels = [_shrink_site(site, cover) for site, cover in pairs if site.area > 0]
        shapes = projection.to_lonlat(np.array([*squares, *panels], object))
        return shapes, np.append(is_off, np.ones(len(panels), bool))


def _shrink_site(site: shapely.Polygon, cover: float) -> shapely.Geometry:
    """Return the inner part of `site`, in metres, that has the fraction `cover` of its area."""
    panel_m2 = cover * site.buffer(0).area
    distance_m = brentq(lambda m: site.buffer(-m).area - panel_m2, 0, np.sqrt(site.area))
    return site.buffer(-distance_m)
