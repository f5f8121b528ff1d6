"""The Review tab's tracing buttons and keys, and the outlines on the map."""

from collections.abc import Callable, Iterable
from functools import partial

import shapely
from qgis.PyQt.QtWidgets import QPushButton, QSizePolicy, QWidget

from ...core.enums import Mounting
from ...provider.i18n import tr
from ...survey.area_estimates import PointGrid
from ...survey.outline_editor import OutlineEditor
from ...survey.traces import Presence, Trace
from ...survey.tracing_state import TracingState
from .. import widgets as w
from ..canvas import Canvas
from ..trace_tool import TraceTool
from .unit_overlay import PANEL_COLOUR, draw_outlines

_BANDS = {
    Presence.BOTH: ("panels", PANEL_COLOUR),
    Presence.NEW: ("new panels", "#ff4fd8"),
    Presence.BASELINE_ONLY: ("earlier panels", "#ff9100"),
}
_ROUGH_COLOUR = "#b388ff"
_MOUNTING_KEYS = {"1": Mounting.FLUSH, "2": Mounting.ROWS, "3": Mounting.ROWS_WITH_GAPS}
_COVER_KEYS = {"0": 0.05} | {str(digit): digit / 10 for digit in range(1, 10)}


class TraceControls(QWidget):
    def __init__(
        self, canvas: Canvas, tool: TraceTool, state: TracingState, dispatch: Callable[..., None]
    ) -> None:
        super().__init__()
        self._canvas = canvas
        self._tool = tool
        self._state = state
        self._dispatch = dispatch
        self.buttons = buttons = self._create_buttons()
        """By their key."""
        canvas.register_tool(tool, buttons["T"])
        self.cover_buttons = {
            key: w.make_button(f"{cover:.0%}", partial(dispatch, state.set_cover, cover), key)
            for key, cover in _COVER_KEYS.items()
        }
        for button in (*buttons.values(), *self.cover_buttons.values()):
            button.setMinimumWidth(24)
        self._mounting_row = w.make_panel(w.hbox(*(buttons[key] for key in _MOUNTING_KEYS)))
        covers = list(self.cover_buttons.values())
        self._cover_rows = w.make_panel(w.hbox(*covers[:5]), w.hbox(*covers[5:]))
        tools = w.hbox(*(buttons[key] for key in "TPGC"))
        self.setLayout(w.vbox(tools, self._mounting_row, self._cover_rows, margin=0))
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Fixed)

        edit = partial(dispatch, state.edit_outlines)
        tool.picked.connect(partial(edit, OutlineEditor.pick_nearest))
        tool.right_clicked.connect(partial(dispatch, state.pick_outline))
        tool.marked.connect(partial(edit, OutlineEditor.toggle_points))
        tool.escaped.connect(partial(edit, OutlineEditor.cancel_editing))
        tool.close_requested.connect(partial(dispatch, state.close_outline))
        self.keys: dict[str, w.Slot] = {
            **{key: partial(self._press_digit, key) for key in _COVER_KEYS},
            **dict.fromkeys(("Delete", "X"), partial(edit, OutlineEditor.delete_active)),
            "R": tool.repeat,
            "Shift+R": partial(tool.repeat, is_filling=True),
        }
        """The shortcuts that do more than click their button."""

    def activate_tool(self) -> None:
        self._canvas.widget.setMapTool(self._tool)
        self.buttons["T"].setChecked(True)

    def render_state(self) -> None:
        state, editor, buttons = self._state, self._state.editor, self.buttons
        needs_traces = bool(state.session and state.session.needs_traces)
        for key in "TP":
            buttons[key].setEnabled(needs_traces)
        for key, is_checked in (("G", editor.is_marking), ("C", state.is_cover_requested)):
            buttons[key].setEnabled(state.can_estimate)
            buttons[key].setChecked(is_checked)
        for key, mounting in _MOUNTING_KEYS.items():
            buttons[key].setEnabled(needs_traces and not state.shows_baseline)
            buttons[key].setChecked(editor.get_selected_mounting() is mounting)
        self._mounting_row.setVisible(not state.is_cover_requested)
        self._cover_rows.setVisible(state.is_cover_requested)
        self._render_outlines()
        self._render_points()
        self._tool.is_marking = editor.is_marking
        self._tool.drags_diagonal = not (state.session and state.session.is_audit)
        active = editor.active.outline if editor.active else None
        self._tool.set_outlines(editor.outlines, active, editor.is_picked and not editor.is_marking)

    def _create_buttons(self) -> dict[str, QPushButton]:
        state, dispatch = self._state, self._dispatch
        actions: dict[str, tuple[str, w.Slot]] = {
            "T": (tr("Trace"), self.activate_tool),
            "P": (tr("Polygon"), self._switch_shape),
            "G": (tr("Points"), self._toggle_points),
            "C": (tr("Cover"), partial(dispatch, state.request_cover)),
        }
        names = tr("Flush"), tr("Single rows"), tr("Rows + gaps")
        for (key, mounting), name in zip(_MOUNTING_KEYS.items(), names, strict=True):
            actions[key] = name, partial(dispatch, state.set_mounting, mounting)
        tooltips = {
            "T": tr("Back to tracing, after panning. R copies a row to the cursor."),
            "P": tr("Also 4. Enter or a right click closes it."),
            "G": tr("For a large, cluttered roof: mark which points of a grid are on panels."),
            "C": tr("For a large, cluttered roof: say how much of it the panels cover."),
            "1": tr("Optional: what you just traced lies flat on a pitched roof."),
            "2": tr("Optional: you just traced tilted rows, each by itself."),
            "3": tr("Optional: you just traced tilted rows together, with their gaps."),
        }
        return {
            key: w.make_button(f"{text} ({key})", slot, tooltips[key], checkable=True)
            for key, (text, slot) in actions.items()
        }

    def _press_digit(self, key: str) -> None:
        if self._state.is_cover_requested:
            self.cover_buttons[key].click()
        elif button := self.buttons.get("P" if key == "4" else key):
            button.click()

    def _switch_shape(self) -> None:
        self._tool.finish()
        self._tool.is_polygon_mode = self.buttons["P"].isChecked()
        self.activate_tool()

    def _toggle_points(self) -> None:
        self._dispatch(self._state.toggle_marking)
        self.activate_tool()

    def _render_outlines(self) -> None:
        editor = self._state.editor

        def draw(name: str, traces: Iterable[Trace], colour: str, width: int = 2) -> None:
            draw_outlines(self._canvas, name, [trace.outline for trace in traces], colour, width)

        rough = [each for each in editor.traces if each.estimate and each.presence is Presence.BOTH]
        draw("rough outlines", rough, _ROUGH_COLOUR)
        for presence, (name, colour) in _BANDS.items():
            traces = (each for each in editor.traces if each.presence is presence)
            draw(name, (each for each in traces if each not in rough), colour)
        has_selection = len(editor.selected) < len(editor.outlines) and not editor.is_on_baseline
        draw("selection", editor.selected if has_selection else [], PANEL_COLOUR, 4)

    def _render_points(self) -> None:
        hits: list[shapely.Point] = []
        misses: list[shapely.Point] = []
        for trace in self._state.editor.traces:
            if isinstance(grid := trace.estimate, PointGrid):
                for node, point in grid.list_points(trace.outline).items():
                    (hits if node in grid.hits else misses).append(point)
        self._canvas.highlight("points", shapely.MultiPoint(misses), "#ff1744")
        self._canvas.highlight("marked points", shapely.MultiPoint(hits), PANEL_COLOUR, width=4)
