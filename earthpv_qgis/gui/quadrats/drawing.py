"""The toolbar that adds quadrats, with live statistics for the shape under the cursor."""

from functools import partial

import shapely
from qgis.core import QgsVectorLayer
from qgis.PyQt.QtCore import pyqtSignal
from qgis.PyQt.QtWidgets import QWidget

from ...core.errors import InputError
from ...events.model import EventKind
from ...provider.i18n import tr
from ...study.quadrat_mapping import to_boundary
from ...study.quadrat_preview import QuadratPreview
from ...study.repository import StudyTransaction
from .. import widgets as w
from ..canvas import to_lonlat
from ..map_tools import PolygonTool, SquareTool
from ..workspace import Workspace

_MAX_SELECTED = 100


class DrawingTools(QWidget):
    added = pyqtSignal(int)

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        canvas = workspace.canvas
        self._added_ids: list[int] = []
        self.size_km2 = w.make_spin_box(1, 0.05, 25, 2, " km²", 0.5)
        self.statistics = w.make_label()
        self.square_tool = SquareTool(canvas, self.size_km2.value)
        self.polygon_tool = PolygonTool(canvas)
        tip = tr("Click the map to place it. Escape cancels.")
        self.square = canvas.make_tool_button(self.square_tool, tr("Square"), tip)
        tip = tr(
            "Click each corner, then right-click. Backspace takes a corner back, Escape cancels."
        )
        self.polygon = canvas.make_tool_button(self.polygon_tool, tr("Polygon"), tip)
        tip = tr("Make quadrats of the features selected in the active layer.")
        self.add_selected = w.make_button(tr("Selected"), self._add_selected, tip)
        tip = tr("Take back the last corner or the last quadrat.")
        self.undo = w.make_button(tr("Undo"), self._undo, tip)
        for tool in (self.square_tool, self.polygon_tool):
            tool.moved.connect(self._request_preview)
            tool.drawn.connect(self._add_quadrat)
        for button in (self.square, self.polygon, self.add_selected, self.undo):
            button.setMinimumWidth(50)
        tools = w.hbox(self.square, self.size_km2, self.polygon, self.add_selected, self.undo)
        self.setLayout(w.vbox(tools, self.statistics, margin=0))
        self.statistics.hide()

    def _request_preview(self, shape: shapely.Geometry | None) -> None:
        self.statistics.setVisible(shape is not None)
        if shape is None:
            return
        workspace = self._workspace
        build = partial(QuadratPreview.from_boundary, shape, workspace.quadrats, workspace.counter)
        workspace.jobs.submit_lookup("preview", build, self._show_preview)

    def _show_preview(self, preview: QuadratPreview) -> None:
        parts = [tr("{0:.2f} km²").format(preview.area_km2)]
        if (count := preview.building_count) is not None:
            density = count / preview.area_km2
            parts.append(tr("{0:,} buildings, {1:,.0f} per km²").format(count, density))
            widens = preview.widens_domain
            parts.append(tr("widens the domain") if widens else tr("does not widen the domain"))
        names = ", ".join(preview.overlaps)
        parts.append(tr("overlaps {0}").format(names) if preview.overlaps else tr("no overlap"))
        self.statistics.setText(" · ".join(parts))

    def _add_quadrat(
        self, shape: shapely.Geometry | None, name: str = "", probability: float | None = None
    ) -> None:
        def on_added(quadrat_id: int) -> None:
            self._added_ids.append(quadrat_id)
            self.added.emit(quadrat_id)

        self._workspace.run_transaction(
            lambda transaction: transaction.add_quadrat(to_boundary(shape), name, probability),
            on_added,
        )

    def _add_selected(self) -> None:
        layer = self._workspace.iface.activeLayer()
        count = layer.selectedFeatureCount() if isinstance(layer, QgsVectorLayer) else 0
        if not 0 < count <= _MAX_SELECTED:
            text = tr("Select 1 to {0} features in the active layer first.").format(_MAX_SELECTED)
            self._workspace.show_message(text, warning=True)
            return
        for feature in layer.selectedFeatures():
            fields = {key.lower(): value for key, value in feature.attributeMap().items() if value}
            # A site of a random draw stays random.
            probability = fields.get("probability") if fields.get("selection") == "random" else None
            shape = to_lonlat(feature.geometry(), layer.crs())
            self._add_quadrat(shape, str(fields.get("name", "")), probability)

    def _undo(self) -> None:
        if self.polygon_tool.undo_corner() or not self._added_ids:
            return
        quadrat_id = self._added_ids.pop()

        def remove(transaction: StudyTransaction) -> None:
            quadrat = transaction.read_quadrat(quadrat_id)
            has_labels = transaction.log.get_current((EventKind.LABELS, quadrat.uid))
            if quadrat.declaration or quadrat.swept or has_labels:
                text = tr("Work has been done on {0}. Remove it from the More menu.")
                raise InputError(text.format(quadrat.name))
            transaction.remove_quadrat(quadrat_id)

        self._workspace.run_transaction(remove)
