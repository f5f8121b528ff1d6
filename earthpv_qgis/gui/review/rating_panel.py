"""The widget for rating one roof or block at a time. It forwards input to its state."""

import time
from collections.abc import Callable
from functools import partial

import shapely
from qgis.PyQt.QtCore import QTimer, pyqtSignal
from qgis.PyQt.QtWidgets import QProgressBar, QPushButton, QWidget

from ...core.enums import Verdict
from ...core.errors import EarthPVError
from ...provider.i18n import tr
from ...storage.busy_timeout import DatabaseBusyError, use_busy_timeout
from ...study.mapped_panels import read_mapped_panels
from ...survey.annotation_state import AnnotationState
from ...survey.outline_editor import OutlineEditor
from ...survey.panel_attribution import MappedPanels
from ...survey.prompts import Prompt
from ...survey.rating_queue import QueueType, RatingQueue
from ...survey.session import ReviewSession
from ...survey.shown_imagery import ImageryProblem, ShownImagery
from ...survey.traces import Traces
from .. import widgets as w
from ..map_imagery import describe_imagery_problem
from ..map_tools import Shortcuts
from ..trace_tool import TraceTool
from ..workspace import Workspace
from . import rating_messages as messages
from .baseline_imagery import BaselineImagery
from .imagery_controls import ImageryControls
from .queue_refiller import QueueRefiller
from .review_map import ReviewMap
from .trace_controls import TraceControls
from .unit_view import UnitView

_BUSY_TIMEOUT_S = 0.05
"""How long the window waits for a database that someone else is writing."""
_RETRY_INTERVAL_MS = 250
_DEBOUNCE_S = 0.4


def show_progress(bar: QProgressBar, session: ReviewSession) -> None:
    stages = session.progress.stages
    bar.setRange(0, max(sum(stage.total for stage in stages), 1))
    bar.setValue(sum(stage.done for stage in stages))
    bar.setFormat(messages.format_progress(session))


class RatingPanel(QWidget):
    audit_requested = pyqtSignal()
    unit_loaded = pyqtSignal()
    """Emitted before the map moves to the unit. While the panel is hidden, the map stays."""
    queue_refilled = pyqtSignal()
    busy_message_changed = pyqtSignal(str)

    def __init__(
        self, workspace: Workspace, tab: QWidget, baseline: BaselineImagery, review_map: ReviewMap
    ) -> None:
        super().__init__()
        self._workspace = workspace
        self._baseline = baseline
        self._refiller = QueueRefiller(self, workspace, self._install_queue)
        self._space_ignored_until = 0.0
        self._debounced_traces: Traces = ()
        self._blocked_call: Callable[[], None] | None = None
        """The action that met a busy database. Other input is ignored until it has succeeded."""
        self._retry_timer = QTimer(self, singleShot=True, timeout=self._retry_blocked_call)
        self.tool = TraceTool(workspace.canvas, lambda point: self.state.list_roofs())
        self.state = state = AnnotationState(self.tool, self._identify_imagery)
        self.view = UnitView(self, workspace, state, baseline, review_map)
        self.view.imagery.rendered.connect(self._update_imagery)
        self.tracing = TraceControls(workspace.canvas, self.tool, state, self.dispatch)
        self.imagery_controls = ImageryControls(workspace.canvas, self.view, state, self.dispatch)
        self.question = w.make_label(bold=True)
        self.status = w.make_label()
        self.imagery_label = w.make_label()
        self.prompt = w.make_label(bold=True)
        self.rules = w.make_label()
        self.bar = QProgressBar()
        self.note = w.make_line_edit(hint=tr("A note to go with the next verdict"))
        self._text_edits = {"note": self.note}
        """The editor of each of the rating's TEXT_INPUTS."""
        self.date_edit = w.make_line_edit(hint=tr("Imagery date (D)"))
        self.date_edit.setToolTip(tr("When this imagery was taken. Correct it if it is wrong."))
        self.date_edit.setMaximumWidth(120)
        self.date_edit.returnPressed.connect(partial(self.dispatch, state.apply_imagery_date))
        self.rank_edit = w.make_line_edit(hint=tr("Go to number…"))
        self.rank_edit.returnPressed.connect(self._go_to_rank)
        for edit in (*self._text_edits.values(), self.date_edit, self.rank_edit):
            edit.returnPressed.connect(tab.setFocus)
        self.tool.drawn.connect(self.add_outline)
        self.tool.copied.connect(self._add_copies)
        self.tool.edited.connect(self._replace_outline)

        self.buttons = buttons = self._create_buttons() | self.tracing.buttons
        """By their key."""
        buttons["E"].setCheckable(True)
        rows = (w.hbox(*(buttons[key] for key in row)) for row in ("YNUV", "WBF", "IMZE"))
        self._controls = w.make_panel(self.question, *rows, self.tracing, self.imagery_controls)
        self.audit_button = w.make_button(tr("Hand over to the auditor"), self.audit_requested.emit)
        self.run_button = w.make_button(tr("Run the study"), workspace.run_requested.emit)
        imagery_row = w.hbox(self.imagery_label, self.date_edit, stretch_first=True)
        self._inputs = w.make_panel(*self._text_edits.values(), imagery_row)
        navigation = w.hbox(buttons["["], buttons["]"], self.rank_edit)
        details = self.bar, self.status, self.prompt, self.rules
        next_steps = w.hbox(self.audit_button, self.run_button)
        self.setLayout(
            w.vbox(self._controls, navigation, self._inputs, *details, next_steps, margin=0)
        )
        keys: dict[str, w.Slot] = {key: button.click for key, button in buttons.items()}
        keys["Backspace"] = partial(self.dispatch, state.undo_edit)
        keys["Space"] = self._confirm_view
        keys["Shift+V"] = partial(self.dispatch, state.move_view, -1)
        keys["D"] = self._focus_date
        keys |= self.imagery_controls.keys
        Shortcuts(self, tab, workspace.canvas, keys | self.tracing.keys).retain_focus()
        self.set_session(None)

    def _create_buttons(self) -> dict[str, QPushButton]:
        state = self.state

        def bind(action: Callable[..., object], *arguments: object) -> w.Slot:
            return partial(self.dispatch, action, *arguments)

        submit = partial(bind, state.submit_verdict)
        actions = {
            "Y": (tr("Yes"), self._confirm_yes),
            "N": (tr("No"), submit(Verdict.NO)),
            "U": (tr("Unclear"), submit(Verdict.UNCLEAR)),
            "W": (tr("Whole roof"), bind(state.trace_whole_roof)),
            "B": (tr("Bright roof"), submit(Verdict.BRIGHT_ROOF)),
            "F": (tr("Wrong footprint"), submit(Verdict.WRONG_FOOTPRINT)),
            "V": (tr("Next view"), bind(state.move_view, 1)),
            "I": (tr("No imagery"), submit(Verdict.NO_IMAGERY)),
            "M": (tr("Mapped"), self._mark_mapped),
            "Z": (tr("Undo"), bind(state.undo)),
            "E": (tr("Earlier"), bind(state.toggle_baseline)),
            "[": (tr("Previous"), bind(state.go_to_previous)),
            "]": (tr("Go on"), bind(state.go_to_next)),
        }
        tooltips = {
            "U": tr("Cloud, shadow, trees or blur hide the answer."),
            "W": tr("Panels cover all of the roof."),
            "B": tr("No panels, on a white or shiny roof."),
            "F": tr("The outline matches no building. First trace any panels that are there."),
            "V": tr("Shift+V goes back."),
            "I": tr("The imagery does not cover this."),
            "M": tr("Every array here is among the study's mapped panels: measure those."),
            "Z": tr("To remove one outline of many, click it and press X."),
            "E": tr("Flip between the two dates."),
            "]": tr("Leave this verdict as it is."),
        }
        return {
            key: w.make_button(f"{text} ({key})", slot, tooltips.get(key, ""))
            for key, (text, slot) in actions.items()
        }

    def set_session(self, session: ReviewSession | None) -> None:
        self.setVisible(session is not None)
        self._refiller.set_session(session)
        self._set_blocked_call(None)
        self.dispatch(self.state.set_session, session)
        if session:
            self.tracing.activate_tool()
        else:
            self._workspace.canvas.widget.unsetMapTool(self.tool)

    def add_outline(self, outline: shapely.Geometry) -> None:
        self._trace_if_licensed(outline, partial(self.state.add_outline, outline))

    def _add_copies(self, outlines: list[shapely.Geometry]) -> None:
        add = partial(self.state.edit_outlines, OutlineEditor.add_copies, outlines)
        self._trace_if_licensed(shapely.GeometryCollection(outlines), add)

    def _replace_outline(self, old: shapely.Geometry, new: shapely.Geometry) -> None:
        edit = partial(self.state.edit_outlines, OutlineEditor.replace_outline, old, new)
        self._trace_if_licensed(new, edit)

    def _trace_if_licensed(self, shape: shapely.Geometry, action: Callable[[], None]) -> None:
        if shown := self.view.imagery.find_licence_problem(shape):
            self.prompt.setText(tr("Not traced. {0}").format(describe_imagery_problem(shown)))
            if shown.problem is ImageryProblem.UNKNOWN_LICENCE:
                retry = partial(self._trace_if_licensed, shape, action)
                self.view.imagery.ask_licence_class(shown.layer_id, retry)
        else:
            self.dispatch(action)

    def _identify_imagery(self, geometry: shapely.Geometry) -> ShownImagery:
        return self.view.identify_imagery(geometry)

    def _update_imagery(self) -> None:
        """Name the imagery that the map has rendered, or try the next source if it is blank."""
        state = self.state
        if not (session := state.session) or self._blocked_call:
            return
        state.imagery_date = self.date_edit.text()
        self.view.update_imagery()
        self._render_controls(session)

    def debounce_space(self) -> None:
        """Ignore Space briefly or until an edit: a doubled key would answer a prefetched view."""
        self._space_ignored_until = time.monotonic() + _DEBOUNCE_S
        self._debounced_traces = self.state.editor.traces

    def _confirm_view(self) -> None:
        is_edited = self.state.editor.traces != self._debounced_traces
        if is_edited or time.monotonic() >= self._space_ignored_until:
            self.dispatch(self.state.confirm_view)
            self.debounce_space()

    def _confirm_yes(self) -> None:
        self.dispatch(self.state.confirm_yes)
        self.debounce_space()
        if self.state.prompt in (Prompt.TRACE_PANELS, Prompt.TRACE_REQUIRED):
            self.tracing.activate_tool()

    def _mark_mapped(self) -> None:
        """Show the study's panels in the current unit; if they are shown, confirm them."""
        state = self.state
        load_count = state.load_count

        def show_panels(panels: MappedPanels) -> None:
            if state.load_count == load_count:
                self.dispatch(state.load_mapped_panels, panels)

        if state.is_mapped:
            self.dispatch(state.confirm_mapped)
        elif state.session and (unit := state.session.unit) is not None:
            study, label = self._workspace.study, state.session.review.label
            read_panels = partial(read_mapped_panels, study, unit.copy(), label)
            self._workspace.jobs.submit_edit(read_panels, show_panels)

    def _go_to_rank(self) -> None:
        text = self.rank_edit.text().strip()
        self.rank_edit.clear()
        if text.isdecimal():
            self.dispatch(self.state.go_to_rank, int(text))

    def _focus_date(self) -> None:
        self.date_edit.setFocus()
        self.date_edit.selectAll()

    def dispatch(self, action: Callable[..., object], *arguments: object) -> None:
        """Run `action` on this thread, so the next unit shows only once the rating is on disk."""
        if self._blocked_call:
            return
        state = self.state
        state.text_inputs = {name: edit.text() for name, edit in self._text_edits.items()}
        state.imagery_date = self.date_edit.text()
        state.include_negatives = self._baseline.include_negatives.isChecked()
        load_count, refusal_count = state.load_count, state.refusal_count
        try:
            with use_busy_timeout(_BUSY_TIMEOUT_S):
                action(*arguments)
            state.save_draft()
        except DatabaseBusyError:
            self._set_blocked_call(partial(self.dispatch, action, *arguments))
            return
        except EarthPVError as error:
            self._workspace.jobs.failed.emit(error)
        if state.refusal_count != refusal_count:
            self.view.ask_unknown_licence()
        if state.load_count != load_count:
            self._refiller.schedule_refill()
            self._render_unit()
            self.unit_loaded.emit()
        self.view.render_state()
        self.tracing.render_state()
        if state.session:
            self._render_controls(state.session)

    def _set_blocked_call(self, call: Callable[[], None] | None) -> None:
        self._blocked_call = call
        session = self.state.session
        self.tool.is_enabled = not call and bool(session and session.needs_traces)
        text = tr("Someone else is writing to the study. Waiting for them; nothing is lost.")
        self.busy_message_changed.emit(text if call else "")
        if call:
            self.prompt.setText(text)
            self._retry_timer.start(_RETRY_INTERVAL_MS)

    def _retry_blocked_call(self) -> None:
        if call := self._blocked_call:
            self._set_blocked_call(None)
            call()

    def _install_queue(self, queue: RatingQueue) -> bool:
        """Continue with `queue`, and return False if another action awaits the database."""
        if self._blocked_call or not (session := self.state.session):
            return False

        def refill_queue() -> None:
            has_unit = session.pending_count
            session.refill_queue(queue)
            if not has_unit:
                self.state.load_unit()
            self.queue_refilled.emit()

        self.dispatch(refill_queue)
        return True

    def _render_unit(self) -> None:
        """Show the texts of a newly loaded unit, and the progress."""
        session = self.state.session
        for name, edit in self._text_edits.items():
            edit.setText(self.state.text_inputs.get(name, ""))
        if session:
            self.tool.is_enabled = session.needs_traces
            show_progress(self.bar, session)

    def _render_controls(self, session: ReviewSession) -> None:
        state, buttons = self.state, self.buttons
        is_finished = not (session.pending_count or self._refiller.is_loading)
        has_total = session.review.design.gives_total and not session.review.is_work_package
        is_audit_due = session.progress.audit.remaining and session.queue_type != QueueType.AUDIT
        self.run_button.setVisible(is_finished and has_total)
        self.audit_button.setVisible(is_finished and has_total and bool(is_audit_due))
        for widget in (self._controls, self._inputs, self.prompt, self.rules):
            widget.setVisible(not is_finished)
        if self.date_edit.text() != state.imagery_date:  # setText would move the cursor
            self.date_edit.setText(state.imagery_date)
        self.imagery_label.setText(messages.format_imagery(state.shown_imagery))
        self.prompt.setText(messages.format_prompt(state))
        is_loading = not (session.pending_count or is_finished)
        self.status.setText(
            tr("Loading…") if is_loading else messages.format_status(state, session)
        )
        buttons["]"].setEnabled(bool(session.previous_rating))
        if not session.pending_count:
            return
        self.imagery_controls.render_state()
        question, rules = messages.format_instructions(state, session)
        self.question.setText(question)
        self.rules.setText(rules)
        is_current = not state.shows_baseline
        for key in "WBF":
            buttons[key].setVisible(not session.is_block)
            is_offered = key == "B" or session.needs_traces
            buttons[key].setEnabled(is_current and is_offered and not session.is_block)
        buttons["V"].setText(tr("Next view (V)") if session.is_block else tr("Closer (V)"))
        buttons["M"].setEnabled(is_current and session.can_be_mapped)
        buttons["E"].setVisible(session.needs_baseline)
        buttons["E"].setChecked(state.shows_baseline)
