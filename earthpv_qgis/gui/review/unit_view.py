"""The map during a review: the current roof or block, its view, and prefetching of the next."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import pandas as pd
import shapely
from qgis.PyQt.QtCore import QTimer
from qgis.PyQt.QtWidgets import QWidget

from ...core.enums import UnitType
from ...geometry.geodesy import buffer_bounds
from ...labels.roof_attribution import get_yard_m
from ...survey.block_sweep import VIEW_MARGIN_M, BlockSweep
from ...survey.gallery_page import GalleryRoof
from ...survey.panel_attribution import build_shade, get_neighbours, get_unit_type
from ...survey.session import ReviewSession
from ...survey.shown_imagery import ImageryProblem, ShownImagery
from ...survey.view_state import ViewState
from ..map_imagery import MapImagery
from ..workspace import Workspace
from .baseline_imagery import BaselineImagery
from .review_map import ReviewMap
from .unit_overlay import draw_unit
from .view_renderer import View

_PREFETCHED_VIEW_COUNT = 8
_RETAINED_VIEW_COUNT = 3
"""The latest views keep their prefetched images, for undo."""
_PREFETCH_DELAY_MS = 20


class UnitView:
    def __init__(
        self,
        panel: QWidget,
        workspace: Workspace,
        state: ViewState,
        baseline: BaselineImagery,
        review_map: ReviewMap,
    ) -> None:
        self._panel = panel
        self._canvas = workspace.canvas
        self._state = state
        self._baseline = baseline
        self.map = review_map
        self.imagery = MapImagery(panel, workspace)
        state.get_view_size = self._canvas.get_size
        self._shows_baseline = False
        self._load_count = state.load_count
        self._view_index = state.sweep.index
        self._recent_views: deque[View] = deque(maxlen=_RETAINED_VIEW_COUNT)
        self._prefetch_timer = QTimer(
            panel, singleShot=True, interval=_PREFETCH_DELAY_MS, timeout=self._prefetch_views
        )
        self.imagery.rendered.connect(self._prefetch_timer.start)
        workspace.closing.connect(self._prefetch_timer.stop)

    def identify_imagery(self, geometry: shapely.Geometry) -> ShownImagery:
        baseline_id = self._baseline.layer_id
        return self.imagery.identify_imagery(geometry, baseline_id, self._state.shows_baseline)

    def update_imagery(self) -> None:
        """Name the imagery that the map has rendered, or try the next source if it is blank."""
        self._state.update_imagery()
        self.map.update_source(self._state.shown_imagery)

    def ask_unknown_licence(self) -> None:
        if (shown := self._state.shown_imagery).problem is ImageryProblem.UNKNOWN_LICENCE:
            self.imagery.ask_licence_class(shown.layer_id)

    def render_state(self) -> None:
        """Apply to the map what has changed in the state since the last call."""
        state = self._state
        is_new_unit = state.load_count != self._load_count
        is_new_view = is_new_unit or state.sweep.index != self._view_index
        is_new_date = state.shows_baseline != self._shows_baseline
        self._load_count, self._view_index = state.load_count, state.sweep.index
        self._shows_baseline = state.shows_baseline
        self.map.sources.baseline_id = self._baseline.layer_id
        if is_new_date and not state.shows_baseline:
            self._baseline.show_baseline(False)
        if (is_new_view or is_new_date) and not self._panel.isHidden():
            self._render_view(is_new_unit, is_new_view)
        if is_new_date and state.shows_baseline:  # last, or the selector would lose its layers
            self._baseline.show_baseline(True)
        if is_new_unit:
            self._render_unit()
            self._prefetch_timer.start()

    def _render_unit(self) -> None:
        session, canvas = self._state.session, self._canvas
        if session is None or (unit := session.unit) is None:
            draw_unit(canvas, None)
        elif session.unit_type is UnitType.ROOF:
            yard_m = get_yard_m(session.review.label)
            draw_unit(canvas, unit.geometry, list(get_neighbours(unit)), yard_m)
        elif session.unit_type is UnitType.OFF_FOOTPRINT:
            draw_unit(canvas, unit.geometry, shade=build_shade(unit, session.review.label))
        else:
            draw_unit(canvas, unit.geometry)

    def _render_view(self, is_new_unit: bool, moves_map: bool) -> None:
        state = self._state
        if (session := state.session) and (unit := session.unit) is not None:
            view = self._frame_view(session, unit, state.sweep.view)
            self._recent_views.append(view)
            self.map.show_view(self._select_imagery(view, is_new_unit), moves_map)

    def _select_imagery(self, view: View, is_new_unit: bool = False) -> View:
        """Return `view` on the date and the source that the reviewer chose for this unit."""
        flip_count = self.map.view.flip_count if self.map.view and not is_new_unit else 0
        baseline_id = self._baseline.layer_id if self._state.shows_baseline else ""
        return replace(view, flip_count=flip_count, baseline_id=baseline_id)

    def _frame_view(
        self, session: ReviewSession, unit: pd.Series, part: shapely.Geometry | None
    ) -> View:
        """Return the view of `part` of `unit`, or of all of it and its yard."""
        if part is None and get_unit_type(unit) is UnitType.ROOF:
            yard_m = get_yard_m(session.review.label)
            roof = GalleryRoof.from_outline(unit.geometry, list(get_neighbours(unit)), yard_m)
            return self.map.frame_view(unit.geometry, roof.bounds)
        geometry = part or unit.geometry
        return self.map.frame_view(geometry, tuple(buffer_bounds(geometry.bounds, VIEW_MARGIN_M)))

    def _prefetch_views(self) -> None:
        if self._canvas.is_suspended:  # planning would delay the view that is about to be painted
            self._prefetch_timer.start()
            return
        renderer = self.map.renderer
        views: list[View] = []
        if session := self._state.session:
            views += islice(self._iter_next_views(session), _PREFETCHED_VIEW_COUNT)
            views += filter(renderer.get_view, self._recent_views)
        else:
            self._recent_views.clear()
        renderer.set_views("unit", upcoming=views)

    def _iter_next_views(self, session: ReviewSession) -> Iterator[View]:
        """Yield the views that the reviewer is likely to need, in that order."""
        sweep, current = self._state.sweep, session.unit
        baseline_id = self._baseline.layer_id
        if current is not None:
            if session.is_block:
                for part in sweep.views[sweep.seen_count :]:
                    yield self._select_imagery(self._frame_view(session, current, part))
            if session.needs_baseline:
                yield replace(self._frame_view(session, current, None), baseline_id=baseline_id)
        units = session.list_own_view_units(_PREFETCHED_VIEW_COUNT)[int(current is not None) :]
        for _, unit in units.iterrows():
            parts: tuple[shapely.Geometry, ...] = ()
            if get_unit_type(unit) is not UnitType.ROOF:
                parts = BlockSweep.from_block(unit.geometry, self._canvas.get_size()).views
            yield from (self._frame_view(session, unit, each) for each in parts or (None,))
            if baseline_id and self._baseline.include_negatives.isChecked():
                yield replace(self._frame_view(session, unit, None), baseline_id=baseline_id)
