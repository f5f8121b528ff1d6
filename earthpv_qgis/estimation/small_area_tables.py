"""The estimates for squares, cells and regions, as tables with the same columns."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import shapely
from scipy import sparse

from ..core.arrays import FloatArray, GeometryArray, IndexArray, group_indices, safe_divide
from ..core.intervals import Interval
from ..core.palette import MIN_MEASURED_FRACTION
from ..geometry.cells import format_cell_name, get_cell_box
from ..geometry.footprints import repair_polygons
from ..geometry.geodesy import compute_area_m2
from ..geometry.km_grid import SQUARE_KEYS_PER_CELL, format_square_name, get_square_boxes
from ..survey.block_frame import split_area_by_cell
from ..survey.growth_estimator import SignedInterval
from ..survey.schema import Schema
from .capacity_estimates import CapacityEstimates, CapacityModel
from .units import Units

if TYPE_CHECKING:
    from ..classifier.score_store import CellRecord

INTERVAL_COLUMNS = "best_mwp", "rooftop_mwp", "ground_mwp", "pv_area_m2", "total_pv_area_m2"
OFF_FOOTPRINT_COLUMNS = "off_footprint_m2", "off_footprint_mwp"
DERIVED_INTERVAL_COLUMNS = "annual_gwh", "roof_used_share"
"""Each of these three lists' columns has two more, with the suffixes _low and _high."""


class SmallAreaSchema(Schema):
    """The columns that follow the interval columns. docs/formats.md describes them all."""

    roof_area_m2: float
    measured_share: float
    mapped_mwp: float
    modelled_below_400_mwp: float
    modelled_from_400_mwp: float
    unmapped_off_footprint_mwp: float
    candidates_mwp: float
    expected_pv_roofs: float
    buildings: int
    priced: int
    no_imagery: int
    out_of_domain: int
    in_quadrats: int
    near_known_pv: int


@dataclass(frozen=True)
class SmallAreas:
    table: pd.DataFrame
    """See `SmallAreaSchema`."""
    shapes: GeometryArray
    membership: sparse.csr_array
    """See `Units.build_membership`."""

    def add_columns(self, columns: pd.DataFrame) -> SmallAreas:
        return replace(self, table=self.table.join(columns))


@dataclass(frozen=True)
class TableBuilder:
    model: CapacityModel
    kwh_per_kwp: FloatArray | None
    """The specific yield of each unit."""
    extent: shapely.Geometry
    """The ground that the estimate is for, to which squares and cells are clipped."""

    @cached_property
    def _border_cells(self) -> dict[int, shapely.Geometry]:
        """The part of `extent` in each cell that it does not cover."""
        return {key: part for key, part in split_area_by_cell(self.extent) if part is not None}

    def _clip_boxes(self, bounds: FloatArray, cells: IndexArray) -> GeometryArray:
        """Return the boxes of `bounds`, which lie in `cells`, clipped to `extent`."""
        shapes = shapely.box(*bounds.T)
        for key, rows in group_indices(cells):
            if part := self._border_cells.get(key):
                shapely.prepare(part)
                rows = rows[~shapely.covers(part, shapes[rows])]
                clipped = repair_polygons(shapely.intersection(shapes[rows], part))[0]
                # A roof counts in the square of its box's centre, which may lie outside `extent`.
                shapes[rows] = np.where(shapely.area(clipped) > 0, clipped, shapes[rows])
        return shapes

    def build_squares(self) -> SmallAreas:
        units = self.model.units
        keys = units.square_keys
        membership = units.build_membership(units.square_rows, np.arange(len(keys)), len(keys))
        table = self.build_table(membership)
        table.insert(0, "square", [format_square_name(key) for key in keys.tolist()])
        shapes = self._clip_boxes(get_square_boxes(keys), keys // SQUARE_KEYS_PER_CELL)
        return SmallAreas(table, shapes, membership)

    def build_cells(self, records_by_key: dict[int, CellRecord]) -> SmallAreas:
        units = self.model.units
        keys, cell = np.unique(units.square_keys // SQUARE_KEYS_PER_CELL, return_inverse=True)
        membership = units.build_membership(units.square_rows, cell, len(keys))
        table = self.build_table(membership)
        records = [records_by_key.get(key) for key in keys.tolist()]
        leading = {
            "cell": [format_cell_name(key) for key in keys],
            "in_domain": table.priced + table.near_known_pv > 0,
            "density_per_km2": [record.density if record else 0 for record in records],
            "covered_km2": [record.covered_km2 if record else np.nan for record in records],
        }
        boxes = np.array([get_cell_box(key) for key in keys])
        return SmallAreas(
            pd.DataFrame(leading).join(table), self._clip_boxes(boxes, keys), membership
        )

    def build_regions(
        self, region_sets: list[dict[str, shapely.Geometry]], area: shapely.Geometry
    ) -> tuple[list[SmallAreas], list[float]]:
        """Return each set's table, and the MWp outside each. `RegionIndex` numbers the regions."""
        units = self.model.units
        tables = []
        offset = 0
        for regions in region_sets:
            rows = np.flatnonzero((units.region >= offset) & (units.region < offset + len(regions)))
            membership = units.build_membership(rows, units.region[rows] - offset, len(regions))
            shapes = np.array(list(regions.values()), object)
            table = self.build_table(membership)
            table.insert(0, "name", list(regions))
            table["share_in_area"] = _compute_fraction_inside(area, shapes)
            tables.append(SmallAreas(table, shapes, membership))
            offset += len(regions)
        outsides = range(offset, offset + len(region_sets))
        return tables, [float(self.model.unit_mwp[units.region == i].sum()) for i in outsides]

    def build_table(
        self, membership: sparse.csr_array, estimates: CapacityEstimates | None = None
    ) -> pd.DataFrame:
        """Build a row for each row of `membership`. What was not measured is NaN."""
        model, units = self.model, self.model.units
        areas = estimates or model.estimate_small_areas(membership)
        counts = count_roofs(units, membership)
        roof_m2 = membership @ units.roof_m2
        off_mwp = areas.unmapped_off_footprint_m2.estimate * model.mw_per_m2.estimate
        has_known = areas.mapped_mwp.estimate + areas.candidates_mwp.estimate + off_mwp > 0
        has_blocks = np.zeros(membership.shape[0], bool)
        if off := model.off_footprint:
            has_blocks = (membership @ off.is_covered > 0) & (membership @ ~off.is_covered == 0)
        has_data = has_known | has_blocks | (counts["buildings"] > 0)
        is_measured = (areas.measured_fraction > 0) & has_data
        is_mostly_measured = is_measured & (areas.measured_fraction >= MIN_MEASURED_FRACTION)

        intervals: dict[str, Interval] = {name: getattr(areas, name) for name in INTERVAL_COLUMNS}
        if self.kwh_per_kwp is not None:
            gwh_per_mwp = self.compute_mean_yield(membership) / 1000
            intervals["annual_gwh"] = areas.best_mwp.scale(gwh_per_mwp)
        columns = {}
        for name, value in intervals.items():
            columns[name] = np.where(is_measured | has_known, value.estimate, np.nan)
            columns[f"{name}_low"] = np.where(is_measured | has_known, value.low, np.nan)
            # Mapped PV alone has no upper limit.
            columns[f"{name}_high"] = np.where(is_measured, value.high, np.nan)
        for name in OFF_FOOTPRINT_COLUMNS:
            off_footprint = getattr(areas, name).scale(np.where(has_blocks, 1, np.nan))
            columns |= get_interval_columns(name, off_footprint)
        used = areas.pv_area_m2.scale(np.where(is_mostly_measured, safe_divide(1, roof_m2), np.nan))
        for name, values in get_interval_columns("roof_used_share", used).items():
            columns[name] = np.minimum(values, 1)

        unmapped_mwp = np.atleast_2d(areas.sum_unmapped_m2() * model.mw_per_m2.estimate)
        is_map_only = ~unmapped_mwp.any(axis=1) & ~is_mostly_measured
        unmapped_mwp[is_map_only | ~is_measured] = np.nan
        return SmallAreaSchema.add_to(
            pd.DataFrame(columns),
            roof_area_m2=roof_m2,
            measured_share=np.where(is_measured, np.minimum(areas.measured_fraction, 1), 0),
            mapped_mwp=areas.mapped_mwp.estimate,
            modelled_below_400_mwp=unmapped_mwp[:, :-1].sum(axis=1),
            modelled_from_400_mwp=unmapped_mwp[:, -1],
            unmapped_off_footprint_mwp=np.where(has_blocks | (off_mwp > 0), off_mwp, np.nan),
            candidates_mwp=areas.candidates_mwp.estimate,
            expected_pv_roofs=np.where(counts["priced"], membership @ units.score_sum, np.nan),
            **counts,
        )

    def compute_mean_yield(self, membership: sparse.csr_array) -> FloatArray:
        """Return the capacity-weighted yield of each small area, so that their energy adds up."""
        yields = np.asarray(self.kwh_per_kwp)
        mwp = self.model.unit_mwp
        return safe_divide(membership @ (mwp * yields), membership @ mwp, yields.mean())


def get_interval_columns(name: str, value: Interval | SignedInterval) -> dict[str, FloatArray]:
    return {name: value.estimate, f"{name}_low": value.low, f"{name}_high": value.high}


def count_roofs(units: Units, membership: FloatArray | sparse.csr_array) -> dict[str, IndexArray]:
    """Count the buildings of each small area, in total and by why each is or is not modelled."""
    names = "buildings", "priced", "no_imagery", "out_of_domain", "in_quadrats"
    sums = units.buildings, units.modelled, units.no_imagery, units.out_of_domain, units.in_quadrats
    counts = [np.round(membership @ values).astype(int) for values in sums]
    return dict(zip(names, counts, strict=True), near_known_pv=counts[0] - sum(counts[1:]))


def _compute_fraction_inside(area: shapely.Geometry, shapes: GeometryArray) -> FloatArray:
    fraction = shapely.intersects(area, shapes).astype(float)
    is_crossing = (fraction > 0) & ~shapely.covers(area, shapes)
    within = shapely.intersection(shapes[is_crossing], area)
    inside = safe_divide(compute_area_m2(within), compute_area_m2(shapes[is_crossing]), 0)
    fraction[is_crossing] = np.minimum(inside, 1)
    return fraction
