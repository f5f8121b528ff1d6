"""Tracing and editing the study's own labels, for imagery that OpenStreetMap may not use."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import shapely
from qgis.PyQt.QtWidgets import QWidget

from ...core.errors import InputError
from ...core.progress import SILENT
from ...geometry.geodesy import buffer_bounds, compute_area_m2
from ...labels.declarations import StudyQuadrat
from ...osm.features import TaggedFeature
from ...provider.i18n import tr
from ...storage.footprint_reader import read_footprints_near
from ...storage.vector_layers import as_layer
from ...study.quadrat_mapping import make_traced_label
from ...study.repository import StudyTransaction
from ...survey.shown_imagery import ImageryProblem
from .. import widgets as w
from ..map_imagery import MapImagery, describe_imagery_problem
from ..map_tools import ClickTool, Shortcuts
from ..trace_tool import TraceTool
from ..workspace import Workspace

_CLICK_TOLERANCE_M = 0.5
_CONFIRM_ABOVE_M2 = 3000
"""Few groups of panels are larger, and three clicks on a distant view easily are."""


class PanelTools(QWidget):
    def __init__(self, workspace: Workspace, tab: QWidget) -> None:
        super().__init__()
        self._workspace = workspace
        canvas = workspace.canvas
        self._map = MapImagery(self, workspace)
        self._undo_stack: list[Callable[[StudyTransaction], object]] = []
        self._quadrat: StudyQuadrat | None = None
        self._roofs = shapely.STRtree([])
        self._roofs_bounds: tuple[float, ...] = ()
        """The bounds of the quadrat whose footprints are in `_roofs`."""
        self._traced: list[shapely.Geometry] = []
        """The outlines that were drawn or picked, with the active one last."""
        self._is_picked = False
        self.trace_tool = tool = TraceTool(canvas, self._find_roofs)
        self.erase_tool = ClickTool(canvas)
        tip = tr(
            "Drag from corner to corner of a group of panels, or click both ends of one side and "
            "then the opposite side. Click an outline to move it or its corners, or to delete it "
            "with X. R copies it to the cursor. These labels stay in the study, and never go to "
            "OpenStreetMap."
        )
        self.trace = canvas.make_tool_button(self.trace_tool, tr("Trace here"), tip)
        tip = tr("Also 4. Enter or a right click closes it.")
        self.polygon = w.make_button(tr("Polygon (P)"), self._switch_shape, tip, checkable=True)
        tip = tr("Click a label to remove it.")
        self.erase = canvas.make_tool_button(self.erase_tool, tr("Erase"), tip)
        tip = tr("Take back a corner, a trace, an edit or an erasure.")
        undo = w.make_button(tr("Undo (Z)"), self.undo, tip)
        keys: dict[str, w.Slot] = {
            **dict.fromkeys("P4", self.polygon.click),
            "Z": self.undo,
            "X": self._delete_active,
            "R": tool.repeat,
            "Shift+R": partial(tool.repeat, is_filling=True),
        }
        Shortcuts(self, tab, canvas, keys)
        for button in (self.trace, self.polygon, self.erase, undo):
            button.setMinimumWidth(50)
        tool.drawn.connect(lambda outline: self._add_outlines([outline]))
        tool.copied.connect(self._add_outlines)
        tool.edited.connect(lambda old, new: self._add_outlines([new], old))
        tool.picked.connect(self._pick_nearest)
        tool.right_clicked.connect(self._pick_nearest)
        tool.escaped.connect(partial(self._activate_outlines, [], False))
        tool.delete_requested.connect(self._delete_active)
        tool.close_requested.connect(tool.finish)
        tool.activated.connect(self._load_roofs)
        self.erase_tool.clicked.connect(self._erase_at)
        self.setLayout(w.hbox(self.trace, self.polygon, self.erase, undo))
        self.layout().setContentsMargins(0, 0, 0, 0)

    def deactivate(self) -> None:
        for tool in (self.trace_tool, self.erase_tool):
            self._workspace.canvas.widget.unsetMapTool(tool)
        self.reset()

    def reset(self) -> None:
        """Clear the open outline and the undo stack, on leaving a quadrat."""
        self.trace_tool.clear()
        self._undo_stack.clear()
        self._traced.clear()
        self._activate_outlines([], False)

    def set_quadrat(self, quadrat: StudyQuadrat | None) -> None:
        """Make the own labels of `quadrat` editable. A pull would revert edits of the others."""
        self._quadrat = quadrat
        self._activate_outlines([], self._is_picked)
        if self.trace_tool.isActive():
            self._load_roofs()

    def undo(self) -> None:
        if not self.trace_tool.undo_corner() and self._undo_stack:
            self._workspace.run_transaction(self._undo_stack.pop())

    def _switch_shape(self) -> None:
        self.trace_tool.finish()
        self.trace_tool.is_polygon_mode = self.polygon.isChecked()
        self._workspace.canvas.widget.setMapTool(self.trace_tool)

    def _list_labels(self) -> dict[shapely.Geometry, TaggedFeature]:
        labels = self._quadrat.labels if self._quadrat else []
        return {label.geometry: label for label in labels if label.own and label.geometry.area}

    def _activate_outlines(self, outlines: list[shapely.Geometry], is_picked: bool) -> None:
        """Append `outlines` to `_traced`, and pass the editable outlines to the tool."""
        self._traced += outlines
        self._is_picked = is_picked
        labels = self._list_labels()
        stored = [outline for outline in self._traced if outline in labels or outline in outlines]
        active = stored[-1] if stored else None
        others = [outline for outline in labels if outline != active]
        has_handles = is_picked and [active] == self._traced[-1:]
        self.trace_tool.set_outlines(others + stored[-1:], active, has_handles)

    def _pick_nearest(self, point: shapely.Point) -> None:
        nearest = sorted(self._list_labels(), key=lambda each: (each.distance(point), each.area))
        self._activate_outlines(nearest[:1], True)

    def _delete_active(self) -> None:
        label = self._list_labels().get(self._traced[-1]) if self._traced else None
        if label and self.trace_tool.isActive():
            self._change_labels([], [label], "erased")

    def _load_roofs(self) -> None:
        """Read the footprints of the quadrat, with which a dragged rectangle is aligned."""
        source = self._workspace.study.get_input("buildings")
        if not (source and self._quadrat) or self._quadrat.boundary.bounds == self._roofs_bounds:
            return
        self._roofs_bounds = bounds = self._quadrat.boundary.bounds
        layer = as_layer(source)

        def read_roofs() -> shapely.STRtree:
            footprints, _ = read_footprints_near(layer, np.array([bounds]), SILENT)
            return shapely.STRtree(footprints.to_polygons())

        self._workspace.jobs.submit_lookup("roofs", read_roofs, partial(setattr, self, "_roofs"))

    def _find_roofs(self, point: shapely.Point) -> list[shapely.Geometry]:
        return list(self._roofs.geometries[self._roofs.query_nearest(point)])

    def _add_outlines(
        self, outlines: list[shapely.Geometry], replaced: shapely.Geometry | None = None
    ) -> None:
        shown = self._map.find_licence_problem(shapely.GeometryCollection(outlines))
        store = partial(self._store_outlines, outlines, replaced)
        if shown and shown.problem is ImageryProblem.UNKNOWN_LICENCE:
            retry = partial(self._add_outlines, outlines, replaced)
            self._map.ask_licence_class(shown.layer_id, retry)
        elif shown:
            text = tr("Not traced. {0}").format(describe_imagery_problem(shown))
            self._workspace.show_message(text, warning=True)
        elif (size_m2 := compute_area_m2(outlines).sum()) > _CONFIRM_ABOVE_M2:
            text = tr("That is {0:,.0f} m² of panels, as in a solar park. Is it?").format(size_m2)
            w.confirm(self, text, tr("Keep it"), store)
        else:
            store()

    def _store_outlines(
        self, outlines: list[shapely.Geometry], replaced: shapely.Geometry | None
    ) -> None:
        try:
            labels = [make_traced_label(outline) for outline in outlines]
        except InputError as error:
            self._workspace.jobs.failed.emit(error)
            return
        if replaced is None:
            self._change_labels(labels, [], "traced")
        elif old := self._list_labels().get(replaced):
            self._change_labels([replace(old, geometry=outlines[0])], [old], "edited")
        self._activate_outlines(outlines, replaced is not None)

    def _change_labels(
        self, new: list[TaggedFeature], old: list[TaggedFeature], action: str
    ) -> None:
        """Replace the labels `old` by `new`, as one step of `undo`. An edit keeps the id."""
        stored: list[TaggedFeature] = []  # only the edit thread uses it

        def change(transaction: StudyTransaction) -> None:
            uids = transaction.change_labels(new, [] if new else old, action)
            stored.extend(replace(label, uid=uid) for label, uid in zip(new, uids, strict=True))

        def undo(transaction: StudyTransaction) -> None:
            transaction.change_labels(old, [] if old else stored, "restored" if old else "erased")

        self._undo_stack.append(undo)
        self._workspace.run_transaction(change)

    def _erase_at(self, point: shapely.Point) -> None:
        erased: list[TaggedFeature] = []  # only the edit thread uses it

        def erase(transaction: StudyTransaction) -> bool:
            area = shapely.box(*buffer_bounds(point.bounds, _CLICK_TOLERANCE_M))
            labels = transaction.read_labels(area)
            erased.extend(sorted(labels, key=lambda label: label.geometry.area)[:1])
            transaction.change_labels([], erased, "erased")
            return any(not label.own for label in erased)

        def warn(is_in_osm: bool) -> None:
            if is_in_osm:
                text = tr("That label is in OpenStreetMap, so the next pull brings it back.")
                self._workspace.show_message(text, warning=True)

        self._undo_stack.append(
            lambda transaction: transaction.change_labels(erased, action="restored")
        )
        self._workspace.run_transaction(erase, warn)
