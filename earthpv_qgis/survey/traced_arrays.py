"""The arrays that ratings store as outlines, shared among the current footprints."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import shapely

from ..classifier.score_store import ScoreStore
from ..core.arrays import (
    Array,
    BoolArray,
    FloatArray,
    GeometryArray,
    IndexArray,
    get_envelope,
    group_indices,
    intersects_box,
    may_intersect_boxes,
    safe_divide,
)
from ..core.enums import Label, UnitType
from ..core.progress import SILENT, Progress
from ..geometry.cells import get_cell_key
from ..geometry.geodesy import LocalProjection, buffer_bounds, compute_area_m2
from ..labels.roof_attribution import YARD_M, ArrayShares, get_yard_m, share_arrays
from .estimated_arrays import EstimatedArrays
from .panel_attribution import dissolve_traces, split_traces
from .rating import ERROR_FIELDS
from .schema import Schema, is_in
from .traces import decode_traces

_TOLERANCE_M2, _RELATIVE_TOLERANCE = 0.1, 2e-3
"""Two areas are equal within the sum of these, which covers rounding and map projections."""
_MEMO_COUNT = 12
"""One estimate shares several sets of arrays in a cell: of two dates and visits, and markers."""


@dataclass(frozen=True)
class FootprintShares:
    """The result of `share_arrays` on the footprints of a `ScoreStore`, across its cells."""

    is_off_footprint: BoolArray
    pairs: pd.DataFrame
    """The positive shares, with the columns `array_index`, `building_id` and `share_m2`."""
    nearby_ids: set[str]
    """The ids of at least all footprints within YARD_M of an array."""

    @classmethod
    def compute(
        cls,
        arrays: GeometryArray,
        scores: ScoreStore,
        label: Label,
        progress: Progress = SILENT,
        panel_m2: FloatArray | None = None,
    ) -> FootprintShares:
        """Share the lon-lat `arrays`, with the footprints of one cell at a time in memory."""
        boxes = buffer_bounds(shapely.bounds(arrays).reshape(-1, 4), YARD_M)
        keys = get_cell_key(boxes[:, ::2].mean(axis=1), boxes[:, 1::2].mean(axis=1))
        is_off_footprint = np.zeros(len(arrays), bool)
        columns: list[tuple[Array, ...]] = [(np.zeros(0, int), np.zeros(0, object), np.zeros(0))]
        nearby_ids: set[str] = set()

        def share_cell(
            rows: IndexArray, cell_m2: FloatArray | None
        ) -> tuple[list[str], ArrayShares]:
            ids, footprints = _read_footprints(scores, boxes[rows])
            to_metres = LocalProjection.from_box(get_envelope(boxes[rows])).to_metres
            yard_m = get_yard_m(label)
            return ids, share_arrays(
                to_metres(arrays[rows]), to_metres(footprints), yard_m, cell_m2
            )

        for key, rows in group_indices(keys):
            progress.check_cancelled()
            cell_m2 = None if panel_m2 is None else panel_m2[rows]
            ids, shares = scores.memo.get_value(
                ("shares", key),
                partial(share_cell, rows, cell_m2),
                arrays[rows],
                cell_m2,
                max_count=_MEMO_COUNT,
            )
            is_off_footprint[rows] = shares.is_off_footprint
            roof_ids = np.array(ids, object)[shares.roof_index]
            columns.append((rows[shares.array_index], roof_ids, shares.share_m2))
            nearby_ids.update(ids)
        names = "array_index", "building_id", "share_m2"
        values = map(np.concatenate, zip(*columns, strict=True))
        pairs = pd.DataFrame(dict(zip(names, values, strict=True)))
        return cls(is_off_footprint, pairs[pairs.share_m2 > 0], nearby_ids)


def _read_footprints(scores: ScoreStore, boxes: FloatArray) -> tuple[list[str], GeometryArray]:
    """Return the ids and outlines of the footprints that may intersect `boxes`, in any cell."""
    ids: list[str] = []
    polygons = [np.empty(0, object)]
    keys, extents = scores.extents
    is_near = intersects_box(extents, get_envelope(boxes))
    for key, extent in zip(keys[is_near], extents[is_near], strict=True):
        if len(near := boxes[intersects_box(boxes, extent)]):
            roofs = scores.read_roofs(key)
            rows = np.flatnonzero(may_intersect_boxes(roofs.bounds, near))
            rows = rows[_intersects_any(roofs.bounds[rows], near)]
            ids += roofs.get_building_ids(rows)
            polygons.append(roofs.get_polygons(rows))
    return ids, np.concatenate(polygons)


def _intersects_any(bounds: FloatArray, boxes: FloatArray) -> BoolArray:
    rows = shapely.STRtree(shapely.box(*boxes.T)).query(shapely.box(*bounds.T))[0]
    return np.bincount(rows, minlength=len(bounds)) > 0


class TracedArraySchema(Schema):
    """One row for each array of each rating, after the rating's outlines are dissolved."""

    rating: int  # The row of the rating.
    outline_index: int  # The position of the array's largest outline among those of the rating.
    building_id: str  # The unit that was rated.
    geometry: shapely.Geometry  # The whole array, or the rough outline, in lon-lat.
    is_rough: bool
    area_m2: float  # The area of its panels.
    is_off_footprint: bool
    is_shared: bool  # Whether several footprints have a share of it, unless it is rough.
    unit_fraction: float  # The unit's share of it.
    unit_m2: float  # The array's term in the study variable of the unit.


@dataclass(frozen=True)
class Remeasurement:
    """The areas of some ratings on the current footprints, with the arrays behind them."""

    area_m2: FloatArray
    sd_m2: FloatArray
    judged_m2: FloatArray
    """Those two are `pv_sd_m2` and `judged_m2` of `Rating`."""
    is_from_outlines: BoolArray
    """Per rating: whether `area_m2` is the sum of its `arrays`, and not the stored value."""
    arrays: pd.DataFrame
    """A table of `TracedArraySchema`."""

    @classmethod
    def compute(
        cls,
        traces: pd.DataFrame,
        units: pd.DataFrame,
        scores: ScoreStore,
        label: Label,
        progress: Progress = SILENT,
    ) -> Remeasurement:
        """Measure `traces`, a table of RATING_COLUMNS, on the footprints `scores`.

        `units` is indexed by id. The stored `pv_m2` is kept if the roof's footprint was edited
        since the draw, or if the outlines did not give that value on the stored neighbours either:
        it was then typed, or measured by the rule under which it was traced.
        """
        stored_m2 = traces.pv_m2.to_numpy(float)
        unit_index = units.index.get_indexer(traces.building_id)
        has_outlines = (traces.panels + traces.estimates != "").to_numpy()
        is_traced = has_outlines & ~np.isnan(stored_m2) & (unit_index >= 0)
        is_estimated = is_traced & (traces.estimates != "").to_numpy()
        wkt = traces.panels.to_numpy(object, copy=True)
        wkt[~is_traced | is_estimated] = None
        collections = shapely.from_wkt(wkt)
        estimated = {
            row: EstimatedArrays.from_traces(decode_traces("", traces.estimates.iloc[row]))
            for row in np.flatnonzero(is_estimated).tolist()
        }
        arrays, nearby_ids = _share_arrays(
            _list_arrays(collections, estimated), unit_index, units, scores, label, progress
        )
        area_m2 = np.bincount(arrays.rating, arrays.unit_m2, len(traces))
        is_roof = units.unit_type.to_numpy()[unit_index] == UnitType.ROOF.value
        is_current = is_traced & (~is_roof | is_in(traces.building_id, nearby_ids).to_numpy())
        is_from_outlines = is_current & _is_equal(area_m2, stored_m2)
        result_m2 = stored_m2.copy()
        sd_m2, judged_m2 = (traces[name].to_numpy(float, copy=True) for name in ERROR_FIELDS)
        for row in np.flatnonzero(is_current & ~is_from_outlines).tolist():
            unit = units.iloc[unit_index[row]]
            if estimate := estimated.get(row):
                at_draw_m2 = estimate.measure_unit(unit, label).pv_m2
            else:
                at_draw_m2 = split_traces(unit, shapely.get_parts(collections[row]), label).pv_m2
            if isinstance(unit.neighbours, str) and _is_equal(at_draw_m2, stored_m2[row]):
                is_from_outlines[row] = True
                result_m2[row] = round(area_m2[row], 2)
                if estimate:
                    own = arrays[arrays.rating == row]
                    fraction = np.bincount(
                        own.outline_index, own.unit_fraction, len(estimate.sd_m2)
                    )
                    area = estimate.sum_shares(fraction)
                    sd_m2[row], judged_m2[row] = area.pv_sd_m2, area.judged_m2
        return cls(result_m2, sd_m2, judged_m2, is_from_outlines, arrays)


def _is_equal(actual_m2: FloatArray | float, stored_m2: FloatArray) -> BoolArray:
    return np.isclose(actual_m2, stored_m2, _RELATIVE_TOLERANCE, _TOLERANCE_M2)


def _list_arrays(
    collections: GeometryArray, estimated: Mapping[int, EstimatedArrays]
) -> pd.DataFrame:
    """Return the arrays of the traced `collections` and of `estimated`, both by rating.

    The columns are `rating`, `outline_index`, and some fields of `EstimatedArrays`.
    """
    outlines, rating = shapely.get_parts(collections, return_index=True)
    dissolved = dissolve_traces(outlines, rating)[0]
    count = len(rating)
    parts = [(rating, dissolved, dissolved, compute_area_m2(dissolved), np.zeros(count, bool))]
    for row, each in estimated.items():
        rating = np.full(len(each.support), row)
        parts.append((rating, each.geometry, each.support, each.area_m2, each.is_rough))
    names = "rating", "geometry", "support", "area_m2", "is_rough"
    table = pd.DataFrame(
        dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))
    )
    table = table.assign(outline_index=table.groupby("rating").cumcount())
    return table[table.support.notna()].reset_index(drop=True)


def _share_arrays(
    table: pd.DataFrame,
    unit_index: IndexArray,
    units: pd.DataFrame,
    scores: ScoreStore,
    label: Label,
    progress: Progress,
) -> tuple[pd.DataFrame, set[str]]:
    """Return `table`, of `_list_arrays`, as `TracedArraySchema`, and the nearby roofs' ids."""
    arrays, area_m2 = table.support.to_numpy(), table.area_m2.to_numpy()
    unit = units[["unit_type", "geometry"]].iloc[unit_index[table.rating]]
    building_id, unit_type = unit.index.to_numpy(object), unit.unit_type.to_numpy()

    shares = FootprintShares.compute(arrays, scores, label, progress, area_m2)
    index = shares.pairs.array_index.to_numpy()
    is_own = shares.pairs.building_id.to_numpy(object) == building_id[index]
    unit_m2 = np.bincount(index, shares.pairs.share_m2 * is_own, len(arrays)).astype(float)
    is_clipped = (unit_type == UnitType.OFF_FOOTPRINT.value) & shares.is_off_footprint
    is_clipped |= unit_type == UnitType.BLOCK.value
    clipped = clip_arrays(arrays[is_clipped], unit.geometry.to_numpy()[is_clipped])
    unit_m2[is_clipped] = compute_area_m2(clipped)
    unit_fraction = safe_divide(unit_m2, compute_area_m2(arrays), 0)
    table = TracedArraySchema.add_to(
        table[[]],
        **table.drop(columns="support"),
        building_id=building_id,
        is_off_footprint=shares.is_off_footprint,
        is_shared=(np.bincount(index, minlength=len(arrays)) > 1) & ~table.is_rough,
        unit_fraction=unit_fraction,
        unit_m2=unit_fraction * area_m2,
    )
    return table, shares.nearby_ids


def clip_arrays(arrays: GeometryArray, blocks: GeometryArray) -> GeometryArray:
    """Return the part of each of `arrays` in the corresponding one of `blocks`."""
    clipped = arrays.copy()
    is_crossing = ~shapely.contains(blocks, arrays)
    clipped[is_crossing] = shapely.intersection(arrays[is_crossing], blocks[is_crossing])
    return clipped
