"""Matching of the outlines in a file to the roofs and blocks that they concern."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import shapely

from ...core.arrays import BoolArray, GeometryArray, IndexArray, group_indices
from ...core.enums import Verdict
from ...core.errors import InputError
from ..panel_attribution import is_on_neighbours_only, make_attribution_error, measure_traces
from ..rating import MEASURED_VERDICTS
from .base import RatingContext
from .responses import ResponseRow, Trace

_NEGATIVE_VERDICTS = Verdict.NO, Verdict.BRIGHT_ROOF


@dataclass(frozen=True)
class TraceMatch:
    area_m2: float
    """The unit's share of `traces`. It is 0 if they belong to a neighbour, or to no footprint."""
    traces: list[Trace]


@dataclass(frozen=True)
class _Measurement:
    area_m2: float
    indices: IndexArray
    """The outlines that concern the unit."""


def match_current_traces(
    context: RatingContext,
    rows: list[ResponseRow],
    traces: list[Trace],
    typed_rows: Collection[ResponseRow],
) -> dict[str, TraceMatch]:
    """Return, by unit id, the current `traces` that count for each unit, and its share of them.

    They count for a positive; for a negative that has a share of a positive's array; and for a row
    without a verdict that has a share of a tagged outline in which no positive has one. One of
    `typed_rows` keeps its typed area unless an outline was traced for it alone.
    """
    traces = [trace for trace in traces if not trace.is_removed]
    if not (traces and rows):
        return {}
    matcher = _Matcher(context, rows, traces)
    positives = [row for row in rows if row.verdict in MEASURED_VERDICTS]
    measured = {row: matcher.measure(row) for row in positives if row not in typed_rows}
    for row, measurement in measured.items():
        if measurement.area_m2:
            matcher.accept(row, measurement)
    is_tagged = np.array([trace.is_tagged or trace.in_baseline is not None for trace in traces])
    implied = []
    for row in rows:
        is_positive = row.verdict in MEASURED_VERDICTS
        if row.verdict is None or (is_positive and row in typed_rows):
            measurement = matcher.measure(row, None if is_positive else is_tagged)
            if measurement.area_m2 and matcher.has_own_outline(row, measurement):
                implied.append((row, measurement))
    for row, measurement in implied:
        matcher.accept(row, measurement)
    # A positive without a share is untraced if its outlines were only traced for other roofs.
    is_unclaimed = ~matcher.is_claimed
    for row, measurement in measured.items():
        if not measurement.area_m2 and len(indices := measurement.indices):
            unit, outlines = context.units.loc[row.building_id], matcher.outlines[indices]
            if is_unclaimed[indices].any() or not is_on_neighbours_only(unit, outlines):
                matcher.accept(row, measurement)
    for row in rows:
        if row.verdict in _NEGATIVE_VERDICTS:
            _overrule_negative(context, matcher, row)
    for outline in matcher.outlines[~matcher.is_claimed]:
        row = _find_nearest_row(context, rows, outline)
        is_on_unit = outline.intersects(context.units.geometry[row.building_id])
        if is_on_unit and row.verdict not in MEASURED_VERDICTS:
            reason = "Panels are traced, but the verdict is not yes. Correct one."
            context.reject(row.building_id, reason)
        else:
            context.reject(row.building_id, make_attribution_error())
    return matcher.matches


def _overrule_negative(context: RatingContext, matcher: "_Matcher", row: ResponseRow) -> None:
    """Give the negative `row` its share of the accepted outlines, which would otherwise be lost."""
    measurement = matcher.measure(row, matcher.is_claimed)
    if measurement.area_m2:
        matcher.accept(row, measurement)
        context.warn(
            row.building_id,
            f"its verdict is no, but {measurement.area_m2:,.1f} m² of the panels traced for a "
            "neighbour belong to it, so it is stored as a yes. If it has none, correct the trace.",
        )


class _Matcher:
    """The outlines of one file, and the units that have accepted them so far."""

    def __init__(
        self, context: RatingContext, rows: list[ResponseRow], traces: list[Trace]
    ) -> None:
        self.outlines = get_outlines(traces)
        self.is_claimed = np.zeros(len(traces), bool)
        self.matches: dict[str, TraceMatch] = {}
        self._context = context
        self._traces = traces
        self._holders: list[list[ResponseRow]] = [[] for _ in traces]
        unit_ids = [row.building_id for row in rows]
        boxes = shapely.box(*context.get_search_boxes(unit_ids).T)
        row_index, outline_index = shapely.STRtree(self.outlines).query(boxes)
        self._nearby = {
            unit_ids[index]: np.sort(outline_index[members])
            for index, members in group_indices(row_index)
        }

    def measure(self, row: ResponseRow, mask: BoolArray | None = None) -> _Measurement:
        """Measure the outlines in `mask` for `row`. With an invalid one, it gets no area."""
        indices = self._nearby.get(row.building_id, np.zeros(0, int))
        indices = indices if mask is None else indices[mask[indices]]
        try:
            return self._measure_outlines(row, indices)
        except InputError as error:
            if row.verdict in MEASURED_VERDICTS:
                self._context.reject(row.building_id, error)
                self.is_claimed[indices] = True
            return _Measurement(0, indices[:0])

    def accept(self, row: ResponseRow, measurement: _Measurement) -> None:
        traces = [self._traces[index] for index in measurement.indices]
        self.matches[row.building_id] = TraceMatch(measurement.area_m2, traces)
        self.is_claimed[measurement.indices] = True
        for index in measurement.indices:
            self._holders[index].append(row)

    def has_own_outline(self, row: ResponseRow, measurement: _Measurement) -> bool:
        """Return whether `row` has a share of an outline in which no accepted row has one."""

        def has_share(other: ResponseRow, index: int) -> bool:
            return self._measure_outlines(other, np.array([index])).area_m2 > 0

        return any(
            has_share(row, index) and not any(has_share(r, index) for r in self._holders[index])
            for index in measurement.indices
        )

    def _measure_outlines(self, row: ResponseRow, indices: IndexArray) -> _Measurement:
        if not len(indices):
            return _Measurement(0, indices)
        unit = self._context.units.loc[row.building_id]
        area_m2, is_used = measure_traces(unit, self.outlines[indices], self._context.label)
        return _Measurement(area_m2, indices[is_used])


def match_removed_traces(
    context: RatingContext, rows: list[ResponseRow], traces: list[Trace]
) -> dict[str, list[Trace]]:
    """Return, by unit id, its share of the `traces` that only the baseline imagery shows."""
    traces = [trace for trace in traces if trace.is_removed]
    if not (traces and rows):
        return {}
    matcher = _Matcher(context, rows, traces)
    for row in rows:
        if (measurement := matcher.measure(row)).area_m2:
            matcher.accept(row, measurement)
    for outline in matcher.outlines[~matcher.is_claimed]:
        nearest = _find_nearest_row(context, rows, outline)
        context.reject(nearest.building_id, make_attribution_error())
    return {unit_id: match.traces for unit_id, match in matcher.matches.items()}


def _find_nearest_row(
    context: RatingContext, rows: list[ResponseRow], outline: shapely.Geometry
) -> ResponseRow:
    geometries = context.units.geometry[[row.building_id for row in rows]].to_numpy()
    return rows[shapely.distance(geometries, outline).argmin()]


def get_outlines(traces: list[Trace]) -> GeometryArray:
    return np.array([trace.outline for trace in traces], object)
