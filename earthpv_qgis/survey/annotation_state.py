"""The state machine of the Review tab, without Qt. `RatingPanel` forwards input and renders it.

With baseline imagery a unit takes two steps. The verdict on the current imagery stays pending, and
the answer on the baseline imagery then stores both.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import shapely

from ..core.enums import Verdict
from .drafts import Draft
from .prompts import Prompt
from .rating import MEASURED_VERDICTS, NONRESPONSE_VERDICTS, RatingKey
from .session import ReviewSession
from .shown_imagery import ShownImagery
from .traces import (
    Presence,
    Trace,
    Traces,
    has_baseline_marks,
    select_baseline,
    select_current,
)
from .tracing_state import OutlineTool, TracingState


class AnnotationState(TracingState):
    """The verdict and the draft of the current roof or block. Errors of the session propagate."""

    def __init__(
        self, tool: OutlineTool, identify_imagery: Callable[[shapely.Geometry], ShownImagery]
    ) -> None:
        super().__init__(tool, identify_imagery)
        self.include_negatives = False
        """Whether negatives are also rated on the baseline imagery."""
        self._initial_draft = Draft()
        self._saved_draft: Draft | None = None
        """What the draft store holds for the current unit."""
        self._submitted: dict[RatingKey, Draft] = {}
        """The units that were rated in this session, for undo."""
        self.load_unit()

    @property
    def _has_baseline_traces(self) -> bool:
        return len(self.editor.traces) > len(self.panels)

    def set_session(self, session: ReviewSession | None) -> None:
        self._submitted.clear()
        try:
            self.save_draft()
        finally:
            self.session = session
            self.load_unit()

    def load_unit(self) -> None:
        """Reset the state to the session's current unit."""
        session = self.session
        draft = self._load_draft()
        self.load_count += 1
        self._reset_view()
        self._reset_traces(draft)
        self.text_inputs = dict(draft.text_inputs)
        self._is_trace_requested = False
        if session and (rating := session.previous_rating):
            self._set_prompt(Prompt.STORED_VERDICT, rating.verdict.value.replace("_", " "))

    def save_draft(self) -> None:
        """Store the edits of the current unit, if they have changed since the last call."""
        if self.session and (key := self.session.rating_key):
            draft = self._make_draft()
            edits = None if draft == self._initial_draft else draft
            if edits != self._saved_draft:
                self.session.drafts.write_draft(key, edits)
                self._saved_draft = edits

    def go_to_previous(self) -> None:
        if self.session:
            self.save_draft()
            self.session.go_to_previous()
            self.load_unit()

    def go_to_next(self) -> None:
        if self.session and (rating := self.session.previous_rating):
            self.session.drafts.write_draft(rating.key, None)
            self.session.go_to_next()
            self.load_unit()

    def go_to_rank(self, rank: int) -> None:
        if self.session:
            self.save_draft()
            self.session.go_to_rank(rank)
            self.load_unit()

    def confirm_mapped(self) -> None:
        if self.is_mapped and not self.shows_baseline:
            self.submit_verdict(Verdict.YES if self.panels else Verdict.NO)

    def toggle_baseline(self) -> None:
        """Switch between the current and the baseline imagery."""
        if not (self.session and self.session.needs_baseline):
            return
        if self._tool.corners:
            self._set_prompt(Prompt.FINISH_OUTLINE)
            return
        is_finished = bool(self.panels) and (self.sweep.is_complete or self.is_mapped)
        needs_verdict = self._pending_verdict not in MEASURED_VERDICTS and not self.shows_baseline
        if is_finished and needs_verdict:
            if not self._check_imagery():
                return
            self.apply_imagery_date()
            self._pending_verdict = Verdict.YES
        self.shows_baseline = not self.shows_baseline
        self.is_cover_requested = False
        self.editor.show_baseline(self.shows_baseline)
        self._reset_prompt()

    def confirm_yes(self) -> None:
        """Close any open outline and submit yes. With nothing traced, first ask for a trace."""
        if not self._close_corners() or self.is_cover_requested:
            return
        if not ((session := self.session) and session.pending_count and self._check_imagery()):
            return
        is_measured = session.needs_traces and session.review.design.gives_total
        if self.shows_baseline or self.panels or not is_measured:
            self.submit_verdict(Verdict.YES)
        elif session.is_block or session.is_audit:  # neither has an imputed area
            self._set_prompt(Prompt.TRACE_REQUIRED)
        elif self._is_trace_requested:
            self.submit_verdict(Verdict.YES)
        else:
            self._is_trace_requested = True
            self._set_prompt(Prompt.TRACE_PANELS)

    def confirm_view(self) -> None:
        """Submit yes if anything is traced, else no; or keep a reopened rating without traces."""
        if self._is_reopened_without_traces():
            self.go_to_next()
        elif self.editor.traces or self._tool.corners or self.is_cover_requested:
            self.confirm_yes()
        elif self.session and self.session.is_marked and not self.shows_baseline:
            self._set_prompt(Prompt.TRACE_PANELS)  # a doubled key must not turn a mark into a no
        else:
            self.submit_verdict(Verdict.NO)

    def trace_whole_roof(self) -> None:
        """Add the footprint as an outline, and submit yes."""
        if not (session := self.session) or session.is_block or (roof := session.unit) is None:
            return
        if self._check_imagery():
            self._tool.set_corners([])
            traces = self.editor.traces
            if session.needs_traces and not any(
                trace.outline == roof.geometry and not trace.estimate for trace in traces
            ):
                exact = tuple(trace for trace in traces if not trace.estimate)
                self.editor.set_traces((*exact, Trace(roof.geometry)))
            self.submit_verdict(Verdict.YES)

    def submit_verdict(self, verdict: Verdict) -> None:
        """Answer the question about the imagery that is shown. A block must be swept first."""
        if not (self.session and self.session.pending_count):
            return
        if verdict is Verdict.NO_IMAGERY:
            self.update_imagery()
        elif not self._check_imagery():
            return
        if not self.shown_imagery.problem:
            self.apply_imagery_date()
        is_sighting = verdict is Verdict.YES and not self.session.needs_traces
        needs_sweep = not (is_sighting or self.is_mapped or verdict in NONRESPONSE_VERDICTS)
        has_corners = len(self._tool.corners) > 1
        if self.shows_baseline:
            self._submit_baseline(verdict)
        elif needs_sweep and not self.sweep.is_complete:
            self.sweep = self.sweep.move_to_unseen()
        elif has_corners and verdict is Verdict.WRONG_FOOTPRINT:
            self._set_prompt(Prompt.FINISH_OUTLINE)
        elif (self.panels or has_corners) and verdict not in MEASURED_VERDICTS:
            self._set_prompt(Prompt.CONFLICTING_TRACES)
        elif self.session.needs_baseline and self._needs_baseline_step(verdict):
            self._pending_verdict = verdict
            self._tool.set_corners([])
            self.sweep = replace(self.sweep, index=None)
            self.toggle_baseline()
        else:
            self._store_rating(verdict, None)

    def undo(self) -> None:
        """Undo the last edit of this unit, or else the last rating."""
        if self.session and not self.undo_edit():
            self.save_draft()
            self.session.undo_rating()
            self.load_unit()

    def undo_edit(self) -> bool:
        """Undo the last corner, rejection or edit; return False if there is none."""
        if self._tool.corners:
            self._tool.set_corners(self._tool.corners[:-1])
        elif self._is_rejected or self.is_cover_requested:
            self.is_cover_requested = False
            self._reset_prompt()
        elif self.shows_baseline and not has_baseline_marks(
            self.editor.traces + self.editor.previous_traces
        ):
            self.toggle_baseline()
        elif self.editor.traces or self.editor.history or self._is_trace_requested:
            panels = self.panels
            self.editor.undo()
            if self.panels != panels or not self.shows_baseline:
                self._is_trace_requested = False
                self._pending_verdict = self._mapped_outlines = None
            self._reset_prompt()
        else:
            return False
        return True

    def _is_reopened_without_traces(self) -> bool:
        is_reopened = bool(self.session and self.session.previous_rating)
        has_traces = bool(self._initial_draft.traces or self.editor.traces or self._tool.corners)
        return is_reopened and not (has_traces or self.shows_baseline or self.is_cover_requested)

    def _needs_baseline_step(self, verdict: Verdict) -> bool:
        if not (self.panels or verdict in (Verdict.YES, *NONRESPONSE_VERDICTS)):
            return self.include_negatives or self._has_baseline_traces
        return bool(self.panels)

    def _submit_baseline(self, existed: Verdict) -> None:
        """Store the pending verdict, with whether the panels `existed` at the baseline date."""
        if (verdict := self._pending_verdict) is None:
            return
        if self._tool.corners:
            self._set_prompt(Prompt.FINISH_OUTLINE)
        elif existed in NONRESPONSE_VERDICTS:
            self._store_rating(verdict, None)
        elif existed is Verdict.YES and not self.editor.traces:
            self._set_prompt(Prompt.TRACE_BASELINE)
        else:
            baseline = select_baseline(self.editor.traces)
            if existed is not Verdict.YES:
                baseline = tuple(each for each in baseline if each.presence is not Presence.BOTH)
            self._store_rating(verdict, baseline)

    def _store_rating(self, verdict: Verdict, baseline: Traces | None) -> None:
        if self.session and (key := self.session.rating_key):
            if verdict is Verdict.NO_IMAGERY and self.shown_imagery.problem:
                self.session.set_shown_imagery("", "")
            self._submitted[key] = self._make_draft()
            self.session.rate_unit(
                verdict,
                panels=select_current(self.editor.traces),
                baseline_panels=baseline,
                is_mapped=self.is_mapped,
                **self.text_inputs,
            )
            self.load_unit()

    def _make_draft(self) -> Draft:
        return Draft(
            self.editor.traces,
            [] if self.shows_baseline else list(self._tool.corners),
            {name: text for name, text in self.text_inputs.items() if text},
            list(self.editor.history),
        )

    def _load_draft(self) -> Draft:
        """Return the current unit's unfinished edits, stored rating or undone rating."""
        self._initial_draft = Draft()
        self._saved_draft = None
        if not (self.session and (key := self.session.rating_key)):
            return Draft()
        self._saved_draft = self.session.drafts.read_draft(key)
        if rating := self.session.previous_rating:
            self._initial_draft = Draft.from_rating(rating)
            return self._saved_draft or self._initial_draft
        self._initial_draft = Draft(self.session.initial_traces)
        return self._saved_draft or self._submitted.pop(key, self._initial_draft)
