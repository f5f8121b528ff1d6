"""The buttons and keys that flip, brighten and shift the imagery, and hide the outlines."""

from collections.abc import Callable
from functools import partial

import numpy as np
import shapely
from qgis.PyQt.QtWidgets import QWidget

from ...geometry.geodesy import get_degree_lengths_m
from ...provider.i18n import tr
from ...survey.annotation_state import AnnotationState
from ...survey.prompts import Prompt
from .. import widgets as w
from ..canvas import NO_OFFSET, Canvas, Offset, translate_shape
from .brightening import LEVEL_COUNT
from .unit_view import UnitView

_STEP_M = 0.5
_MAX_OFFSET_M = 30
_DIRECTIONS = {"W": (0, 1), "A": (-1, 0), "S": (0, -1), "D": (1, 0)}


class ImageryControls(QWidget):
    def __init__(
        self, canvas: Canvas, view: UnitView, state: AnnotationState, dispatch: Callable[..., None]
    ) -> None:
        super().__init__()
        self._canvas = canvas
        self._view = view
        self._map = view.map
        self._state = state
        self._load_count = state.load_count
        self._traced_on: dict[shapely.Geometry, str | None] = {}
        """The layer on which each outline was traced; None if it was not traced on imagery."""
        shift_hint = tr(
            "If the imagery is misaligned, Shift with W, A, S or D moves the outlines onto the "
            "roofs. Shift+Q resets that."
        )
        self._flip = w.make_button(
            tr("Other imagery (Q)"), self._map.flip_source, tr("The verdict stores what you see.")
        )
        self._brighten = w.make_button(
            tr("Brighten (A)"), self._cycle_brightness, tr("In two steps."), checkable=True
        )
        self._hide = w.make_button(tr("Hide lines (S)"), self._toggle_outlines, shift_hint)
        self.offset_label = w.make_label()
        buttons = w.hbox(self._flip, self._brighten, self._hide)
        self.setLayout(w.vbox(buttons, self.offset_label, margin=0))
        self.keys: dict[str, w.Slot] = {
            "Q": self._flip.click,
            "A": self._brighten.click,
            "S": self._hide.click,
            "Shift+Q": partial(dispatch, self._set_offset, NO_OFFSET),
        }
        for key, direction in _DIRECTIONS.items():
            self.keys[f"Shift+{key}"] = partial(dispatch, self._shift_outlines, direction)

    def render_state(self) -> None:
        self._register_outlines()
        view = self._map.view
        source_count = len(self._map.sources.list_sources(view.geometry)[0]) if view else 0
        self._flip.setVisible(source_count > 1)
        self._flip.setEnabled(source_count > 1 and not self._state.shows_baseline)
        self._brighten.setChecked(bool(self._map.brightness_level))
        distance_m = float(np.linalg.norm(self._get_degree_lengths_m() * self._canvas.offset))
        text = tr("The outlines are shifted by {0:.1f} m. Shift+Q resets that.")
        self.offset_label.setText(text.format(distance_m))
        self.offset_label.setVisible(bool(distance_m))

    def _cycle_brightness(self) -> None:
        self._map.set_brightness_level((self._map.brightness_level + 1) % LEVEL_COUNT)
        self.render_state()

    def _toggle_outlines(self) -> None:
        """Do nothing while the map loads, so that each unit is first seen with its outline."""
        if not self._view.imagery.is_loading():
            self._canvas.show_highlights(not self._canvas.shows_highlights)

    def _get_degree_lengths_m(self) -> np.ndarray:
        view = self._map.view
        return np.array(get_degree_lengths_m(view.bounds[1] if view else 0.0))

    def _shift_outlines(self, direction: tuple[int, int]) -> None:
        lengths_m = self._get_degree_lengths_m()
        step_counts = np.round(lengths_m * self._canvas.offset / _STEP_M) + direction
        if np.hypot(*step_counts) * _STEP_M <= _MAX_OFFSET_M:
            east, north = (step_counts * _STEP_M / lengths_m).tolist()
            self._set_offset((east, north))

    def _set_offset(self, offset: Offset) -> None:
        """Move the footprints on the shown imagery. What was traced on it stays in its place."""
        self._state.update_imagery()
        if (shown := self._state.shown_imagery).problem:
            return
        east, north = np.subtract(self._canvas.offset, offset).tolist()
        self._map.set_offset(shown.layer_id, offset)

        def keep_on_imagery(shape: shapely.Geometry) -> shapely.Geometry:
            is_on_imagery = self._traced_on.get(shape, shown.layer_id) == shown.layer_id
            return translate_shape(shape, (east, north)) if is_on_imagery else shape

        self._state.transform_outlines(keep_on_imagery)

    def _register_outlines(self) -> None:
        """Attribute each new outline to the layer that is shown."""
        state = self._state
        if state.load_count != self._load_count:
            self._load_count = state.load_count
            self._traced_on.clear()
        if not (session := state.session) or (unit := session.unit) is None:
            return
        self._traced_on[unit.geometry] = None
        rating = session.previous_rating
        is_mapped = state.is_mapped or state.prompt is Prompt.PARTLY_MAPPED
        if state.prompt is Prompt.STORED_VERDICT and rating and rating.measured_from:
            is_mapped = True
        if not state.shown_imagery.problem or is_mapped:
            for outline in (trace.outline for trace in state.editor.traces):
                self._traced_on.setdefault(
                    outline, None if is_mapped else state.shown_imagery.layer_id
                )
