"""The tracing of the current roof or block: which edits apply, and their area. Without Qt."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import shapely

from ..core.enums import Mounting, Verdict
from ..core.errors import EarthPVError
from ..geometry.geodesy import LocalProjection, compute_area_m2
from ..geometry.hashing import hash_strings
from .clients.dock import measure_outlines
from .drafts import Draft
from .outline_editor import OutlineEditor
from .panel_attribution import MappedPanels, get_neighbours
from .prompts import Prompt
from .rating import Outlines
from .shown_imagery import ShownImagery
from .traces import (
    Trace,
    Traces,
    Transform,
    has_baseline_marks,
    select_baseline,
    select_current,
)
from .view_state import ViewState

_ROOF_MARGIN_M = 2
"""A roof's points reach this far beyond its footprint, which is often offset from the imagery."""


class OutlineTool(Protocol):
    """The map tool, which holds the corners of the outline that is being drawn."""

    corners: list[shapely.Point]

    def set_corners(self, corners: list[shapely.Point]) -> None: ...

    def finish(self) -> None:
        """Pass the outline to `TracingState.add_outline` if it has three corners."""


class TracingState(ViewState):
    """The outlines of the current unit at both dates. `AnnotationState` adds the verdict."""

    _mapped_outlines: Outlines | None
    _pending_verdict: Verdict | None
    """The verdict on the current imagery, while the baseline imagery is rated."""

    def __init__(
        self, tool: OutlineTool, identify_imagery: Callable[[shapely.Geometry], ShownImagery]
    ) -> None:
        super().__init__(identify_imagery)
        self._tool = tool
        self._is_rejected = False
        """Whether the last outlines that were measured were rejected."""

    @property
    def panels(self) -> Outlines:
        """The outlines on the current imagery, rough ones included."""
        return [trace.outline for trace in select_current(self.editor.traces)]

    @property
    def is_mapped(self) -> bool:
        """Whether `panels` are exactly the outlines that `load_mapped_panels` received."""
        return self.panels == self._mapped_outlines and not self._has_estimates

    @property
    def can_estimate(self) -> bool:
        """Whether points or a cover may replace traces. An audit corrects them, so it traces."""
        return self._can_edit and bool(self.session and not self.session.is_audit)

    @property
    def traced_m2(self) -> float:
        """The area of the whole outlines, of which the unit has a share."""
        return float(compute_area_m2(shapely.union_all(shapely.make_valid(self.panels))))

    @property
    def _can_edit(self) -> bool:
        needs_traces = bool(self.session and self.session.needs_traces)
        return bool(self._pending_verdict) if self.shows_baseline else needs_traces

    @property
    def _has_estimates(self) -> bool:
        return any(trace.estimate for trace in select_current(self.editor.traces))

    def list_roofs(self) -> Outlines:
        """Return the footprints in and around the current unit."""
        if not (session := self.session) or (unit := session.unit) is None:
            return []
        return [*get_neighbours(unit), *([] if session.is_block else [unit.geometry])]

    def edit_outlines(self, edit: Callable[..., object], *arguments: object) -> None:
        """Call `edit`, a method of `OutlineEditor`. Changed `panels` need their verdict again."""
        if self._can_edit:
            self._is_rejected = self.is_cover_requested = False
            panels = self.panels
            edit(self.editor, *arguments)
            if self.panels != panels:
                self._pending_verdict = None
            if not self._is_rejected:
                self._reset_prompt()

    def add_outline(self, outline: shapely.Geometry) -> None:
        self.edit_outlines(OutlineEditor.add_traces, [Trace(outline)])

    def close_outline(self) -> None:
        """Close the open outline, or else end the editing of the active one."""
        if not self._tool.corners:
            self.edit_outlines(OutlineEditor.deselect)
        self._close_corners()

    def pick_outline(self, point: shapely.Point) -> None:
        """Select the outline nearest to `point`; on the baseline imagery, mark it old or new."""
        edit = OutlineEditor.toggle_new if self.shows_baseline else OutlineEditor.pick_nearest
        self.edit_outlines(edit, point)

    def set_mounting(self, mounting: Mounting) -> None:
        if not self.shows_baseline:
            self._tool.finish()
            self.editor.set_mounting(mounting)

    def toggle_marking(self) -> None:
        """Start or cancel marking a grid of points over the active outline, or over the roof."""
        if self._prepare_estimate() and (session := self.session):
            seed = int(hash_strings([str(session.rating_key), session.reviewer]), 16)
            self.edit_outlines(OutlineEditor.toggle_marking, seed, self._get_roof(_ROOF_MARGIN_M))

    def request_cover(self) -> None:
        """Ask for the cover of the active outline or of the roof, or withdraw that question."""
        if self.is_cover_requested:
            self.edit_outlines(OutlineEditor.deselect)
        elif self._prepare_estimate():
            self.is_cover_requested = True
            self._reset_prompt()

    def set_cover(self, fraction: float) -> None:
        if self.can_estimate:
            self.edit_outlines(OutlineEditor.set_cover, fraction, self._get_roof(0))

    def transform_outlines(self, function: Transform) -> None:
        """Translate all outlines and corners by `function`. It is no step of undo."""
        self.editor.transform(function)
        self._tool.set_corners([function(corner).centroid for corner in self._tool.corners])
        self._reset_prompt()

    def load_mapped_panels(self, mapped: MappedPanels) -> None:
        """Add the unit's outlines from the panel layer, for the reviewer to confirm."""
        if self.session and self.session.can_be_mapped and not self.shows_baseline:
            outlines = list(mapped.outlines)
            self._mapped_outlines = outlines if mapped.is_complete else None
            own = {trace.outline: trace for trace in select_current(self.editor.traces)}
            traces = tuple(own.get(outline, Trace(outline)) for outline in outlines)
            others = tuple(trace for trace in self.editor.traces if trace not in traces)
            self.edit_outlines(OutlineEditor.set_traces, traces + others)
            if not mapped.is_complete:
                self._set_prompt(Prompt.PARTLY_MAPPED)

    def _reset_traces(self, draft: Draft) -> None:
        is_valid = self._accepts(draft.traces)
        self.editor = OutlineEditor(draft.traces if is_valid else (), draft.history, self._accepts)
        self.is_cover_requested = False
        self._mapped_outlines = self._pending_verdict = None
        self._tool.set_corners(list(draft.corners))
        if is_valid:
            self._reset_prompt()

    def _close_corners(self) -> bool:
        """Close the open outline, if any; return False if it stays open or is rejected."""
        if not self._tool.corners:
            return True
        traces = self.editor.traces
        self._tool.finish()
        if self._tool.corners:
            self._set_prompt(Prompt.FINISH_OUTLINE)
        return self.editor.traces != traces

    def _prepare_estimate(self) -> bool:
        """Return whether there is an outline or a roof to estimate; otherwise prompt why not."""
        if not (self.can_estimate and self._close_corners() and self._check_imagery()):
            return False
        if not (self.editor.active or (self._get_roof(0) and not self.editor.outlines)):
            self._set_prompt(Prompt.OUTLINE_FIRST)
            return False
        return True

    def _get_roof(self, margin_m: float) -> shapely.Geometry | None:
        """Return the current footprint, widened by `margin_m`; None for a block."""
        if not (session := self.session) or session.is_block or (unit := session.unit) is None:
            return None
        if not margin_m:
            return unit.geometry
        projection = LocalProjection.from_box(unit.geometry.bounds)
        roof = projection.to_metres(unit.geometry)
        return projection.to_lonlat(roof.buffer(margin_m, join_style="mitre", mitre_limit=2))

    def _accepts(self, traces: Traces) -> bool:
        """Return whether `traces` can be measured at both dates; otherwise prompt why not."""
        dates = {select_current(traces), select_baseline(traces)}
        return all(self._measure_outlines(each) is not None for each in dates)

    def _list_outlines(self) -> Outlines:
        return self.panels

    def _reset_prompt(self) -> None:
        traces = self.editor.traces
        shown = select_baseline(traces) if self.shows_baseline else select_current(traces)
        if (area_m2 := self._measure_outlines(shown)) is None:
            return
        if self.is_cover_requested:
            prompt = Prompt.STATE_COVER
        elif self.editor.is_marking:
            prompt = Prompt.MARK_POINTS
        elif self.shows_baseline and self._pending_verdict is None:
            prompt = Prompt.VERDICT_FIRST
        elif self.shows_baseline:
            prompt = Prompt.BASELINE_AREA if has_baseline_marks(traces) else Prompt.NONE
        elif self.is_mapped:
            prompt = Prompt.MAPPED_AREA
        elif self._has_estimates:
            prompt = Prompt.ESTIMATED_AREA
        else:
            prompt = Prompt.TRACED_AREA if shown else Prompt.NONE
        self._set_prompt(prompt, area_m2)

    def _measure_outlines(self, traces: Traces) -> float | None:
        """Return the unit's share of `traces` in m², or None with a prompt if one is rejected."""
        self._is_rejected = False
        if not (self.session and (key := self.session.rating_key)):
            return None if traces else 0
        try:
            return measure_outlines(self.session.context, key[0], traces).pv_m2
        except EarthPVError as error:
            self._is_rejected = True
            self._set_prompt(Prompt.REJECTED_OUTLINE, str(error))
            return None
