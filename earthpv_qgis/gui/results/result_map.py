"""The result map's controls: which small areas are shaded by which measure, and a region table."""

from functools import partial
from pathlib import Path

from qgis.core import QgsExpression, QgsFeatureRequest, QgsProject, QgsVectorLayer
from qgis.PyQt.QtCore import Qt, pyqtSignal
from qgis.PyQt.QtGui import QHideEvent, QShowEvent
from qgis.PyQt.QtWidgets import QTreeWidgetItem, QWidget

from ...core.palette import MIN_MEASURED_FRACTION
from ...estimation.summary_schema import CapacitySummary, RegionSetSummary, RegionSummary
from ...events.migrations import is_overview_layer
from ...provider import small_area_styles
from ...provider.i18n import tr
from ...storage.html import format_aligned
from .. import widgets as w
from ..study_layers import CAPACITY_LAYERS, LAST_SQUARE_SCALE
from ..workspace import Workspace

_SQUARES = "squares"
_CELL_SCALE = 600_000
"""Beyond this scale denominator, cells are drawn instead of squares."""
_MEASURE_PROPERTY = "earthpv/measure"
_RUN_PROPERTY = "earthpv/run"
_MAX_ROWS = 300


class ResultMap(QWidget):
    redrawn = pyqtSignal()

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self.summary: CapacitySummary = {}
        self._region_sets: dict[str, RegionSetSummary] = {}
        self.area_box = w.make_combo({})
        self.measure_box = w.make_combo({})
        self.table = w.make_table(["", tr("MWp"), tr("90% interval")])
        self.table.setMinimumHeight(60)
        controls = w.hbox(w.make_label(tr("Map"), wrap=False), self.area_box, self.measure_box)
        controls.setStretch(1, 1)
        controls.setStretch(2, 1)
        layout = w.vbox(controls, self.table, None, margin=0)
        layout.setStretchFactor(self.table, 1)
        self.setLayout(layout)
        self.area_box.currentIndexChanged.connect(lambda _index: self._update_measures())
        self.measure_box.currentIndexChanged.connect(lambda _index: self._draw_layers())
        self.table.itemClicked.connect(lambda item, _column: self._zoom_to_region(item))
        self.hide()

    def show_result(self, summary: CapacitySummary) -> None:
        is_first = not self.summary
        if summary == self.summary and self._workspace.layers.find_layer("cells"):
            return
        if summary != self.summary:  # an external run, or a project saved before the run
            self._workspace.jobs.enqueue_steps(
                partial(self._remove_stale_layers, summary["created"])
            )
        self.summary = summary
        region_sets = summary.get("region_sets", [])
        self._region_sets = {Path(regions["file"]).stem: regions for regions in region_sets}
        titles = {role: region_set["title"] for role, region_set in self._region_sets.items()}
        w.set_combo_items(self.area_box, {_SQUARES: tr("Squares"), **titles})
        self._update_measures()
        self.show()
        if is_first:
            self._workspace.jobs.enqueue_steps(self._workspace.layers.zoom_to_study)

    def showEvent(self, event: QShowEvent) -> None:
        self._workspace.layers.hide_layers("result map", ("quadrats",))

    def hideEvent(self, event: QHideEvent) -> None:
        if not event.spontaneous():  # as when the window is minimised
            self._workspace.layers.hide_layers("result map", ())

    def get_visible_layers(self) -> list[QgsVectorLayer]:
        """Return the visible result layers, topmost first."""
        roles = [role for role in CAPACITY_LAYERS if self._get_measure(role) is not None]
        return list(filter(None, map(self._workspace.layers.find_layer, roles)))

    def _get_table_role(self) -> str:
        """Return the layer role of the region set that the table lists."""
        return "regions" if self.area_box.currentData() == _SQUARES else self.area_box.currentData()

    def _update_measures(self) -> None:
        selected_role = self.area_box.currentData()
        register = self.summary.get("register")
        is_available = {
            "energy": "annual_gwh" in self.summary,
            "used": "roof_area_m2" in self.summary,
            "doubt": "roof_area_m2" in self.summary,
            "growth": selected_role != _SQUARES and "growth" in self.summary,
            "register": selected_role == "regions" and bool(register and register["regions"]),
        }
        measures = small_area_styles.get_measures().items()
        titles = {key: measure.title for key, measure in measures if is_available.get(key, True)}
        w.set_combo_items(self.measure_box, titles)
        self._fill_table()
        self._draw_layers()

    def _fill_table(self) -> None:
        region_set = self._region_sets.get(self._get_table_role())
        self.table.clear()
        self.table.setVisible(region_set is not None)
        if region_set is None:
            return
        regions = sorted(region_set["regions"], key=_get_sort_key)
        largest_mwp = -_get_sort_key(regions[0])
        title = region_set["title"]
        if len(regions) > _MAX_ROWS:
            title = tr("{0}: the largest {1}").format(title, _MAX_ROWS)
        self.table.headerItem().setText(0, title)
        rows = [_create_row(region, largest_mwp) for region in regions[:_MAX_ROWS]]
        self.table.addTopLevelItems(rows)

    def _get_measure(self, role: str) -> str | None:
        """Return the measure that shades `role`: "" if only outlined, None if hidden."""
        selected_role = self.area_box.currentData()
        if role == selected_role or (role == "cells" and selected_role == _SQUARES):
            return str(self.measure_box.currentData())
        return "" if role == self._get_table_role() else None

    def _remove_stale_layers(self, created: str) -> None:
        for role in CAPACITY_LAYERS:
            layer = self._workspace.layers.find_layer(role)
            if layer and layer.customProperty(_RUN_PROPERTY) != created and not layer.isEditable():
                self._workspace.layers.remove_layer(role)

    def _draw_layers(self) -> None:
        methods = self._add_layer, self._style_layer
        steps = [partial(method, role) for role in CAPACITY_LAYERS for method in methods]
        self._workspace.jobs.enqueue_steps(*steps, self.redrawn.emit)

    def _add_layer(self, role: str) -> None:
        path = self._workspace.study.folder / "capacity" / f"{role}.gpkg"
        if path.exists():
            style = partial(_set_scale_range, path)
            self._workspace.layers.ensure_vector_layer(role, str(path), role, style)

    def _style_layer(self, role: str) -> None:
        layers = self._workspace.layers
        layer = layers.find_layer(role)
        if layer is None or not layer.isValid():
            return
        layer.setCustomProperty(_RUN_PROPERTY, self.summary["created"])
        measure = self._get_measure(role)
        layers.hide_layers(f"{role} not chosen", (role,) if measure is None else ())
        if node := QgsProject.instance().layerTreeRoot().findLayer(layer.id()):
            node.setExpanded(bool(measure) and role != "cells")
        if measure is None:
            measure = "capacity"
        if layer.customProperty(_MEASURE_PROPERTY) == measure:  # the user may have restyled it
            return
        layer.setCustomProperty(_MEASURE_PROPERTY, measure)
        titles = {_SQUARES: tr("Squares of 1 km"), "cells": tr("Cells of 10 km")}
        titles |= {key: region_set["title"] for key, region_set in self._region_sets.items()}
        title = titles.get(role, role)
        if measure:
            layer.setName(f"{title}: {small_area_styles.get_measures()[measure].title.lower()}")
            small_area_styles.apply_choropleth(layer, measure)
        else:
            layer.setName(title)
            small_area_styles.apply_outlines(layer)

    def _zoom_to_region(self, item: QTreeWidgetItem) -> None:
        if layer := self._workspace.layers.find_layer(self._get_table_role()):
            expression = QgsExpression.createFieldEqualityExpression("name", item.text(0))
            request = QgsFeatureRequest().setFilterExpression(expression)
            for feature in layer.getFeatures(request):
                box = feature.geometry().boundingBox()
                bounds = box.xMinimum(), box.yMinimum(), box.xMaximum(), box.yMaximum()
                self._workspace.canvas.zoom_to(bounds, 300)


def _get_sort_key(region: RegionSummary) -> float:
    return -region["best_mwp"]["estimate"] if region["measured_share"] else 1


def _create_row(region: RegionSummary, largest_mwp: float) -> QTreeWidgetItem:
    texts = ["", tr("not measured")]
    if region["measured_share"]:
        best_mwp = region["best_mwp"]
        values = best_mwp["estimate"], best_mwp["low"], best_mwp["high"]
        estimate, low, high = (format_aligned(value, largest_mwp) for value in values)
        texts = [estimate, tr("{0} to {1}").format(low, high)]
        if min(region["measured_share"], region["share_in_area"]) < MIN_MEASURED_FRACTION:
            texts[1] += tr(", in part")
    item = QTreeWidgetItem([region["name"], *texts])
    item.setTextAlignment(1, Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
    return item


def _set_scale_range(path: Path, layer: QgsVectorLayer) -> None:
    layer.setScaleBasedVisibility(True)
    layer.setMinimumScale(_CELL_SCALE if path.stem == _SQUARES else 0)
    layer.setMaximumScale(_CELL_SCALE if is_overview_layer(path) else LAST_SQUARE_SCALE)
