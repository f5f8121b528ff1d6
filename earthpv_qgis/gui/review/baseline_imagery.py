"""Selection of the baseline (earlier) imagery, and switching the map to and from it."""

from qgis.core import QgsLayerTreeLayer, QgsMapLayer, QgsProject, QgsRasterLayer
from qgis.PyQt.QtWidgets import QCheckBox, QWidget

from ...core.errors import InputError
from ...core.imagery_source import ImagerySource
from ...provider.i18n import tr
from .. import widgets as w
from ..imagery_chooser import open_imagery_chooser
from ..imagery_layers import create_imagery_layer
from ..workspace import Workspace

_STUDY_SOURCE_ID = "study"
"""Used instead of a layer id for the baseline imagery that is stored in the study."""


class BaselineImagery(QWidget):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self._study_source: ImagerySource | None = None
        self.layer_id = ""
        """The layer of the baseline imagery during a session."""
        self._added_layer_id = ""
        """The layer that shows the study's baseline imagery during a session."""
        self._hidden_layer_ids: list[str] = []
        """The layers of the current imagery, while they are hidden."""
        self.source = w.make_combo({})
        self.source.setToolTip(tr("Imagery of an earlier date, to measure growth since then."))
        self.date_edit = w.make_line_edit(hint="YYYY-MM-DD")
        tooltip = tr("One more key a roof. It finds panels that were removed.")
        self.include_negatives = QCheckBox(tr("Look back at the noes too"), toolTip=tooltip)
        self._badge = w.make_label(bold=True, wrap=False)
        """Shows the baseline date on the map canvas, so that the two dates are not confused."""
        self._badge.setParent(workspace.canvas.widget)
        self._badge.setStyleSheet("background: #ff9100; color: black; padding: 4px 8px")
        self._badge.move(8, 8)
        self._badge.hide()
        add = w.make_button(
            tr("Add…"), lambda: open_imagery_chooser(self, workspace, is_baseline=True)
        )
        self._details = w.make_panel(
            w.hbox(w.make_label(tr("Its date"), wrap=False), self.date_edit), self.include_negatives
        )
        source_row = w.hbox(self.source, add, stretch_first=True)
        self.setLayout(w.vbox(source_row, self._details, margin=0))
        self.source.currentIndexChanged.connect(self._show_details)
        QgsProject.instance().layersAdded.connect(self.refresh_sources)
        QgsProject.instance().layersRemoved.connect(self.refresh_sources)
        self.refresh_sources()

    def refresh_sources(self) -> None:
        """List the study's baseline imagery and the project's rasters; select the former if new."""
        source = self._workspace.study.read_settings().baseline_source
        source_id = self.source.currentData()
        if source != self._study_source:
            self._study_source = source
            source_id = _STUDY_SOURCE_ID if source else ""
            self.date_edit.setText(source.capture_date if source else "")
        self.source.clear()
        self.source.addItem(tr("None"), "")
        if source:
            self.source.addItem(source.name, _STUDY_SOURCE_ID)
        current = self._workspace.layers.list_imagery_layers()
        for layer in _list_raster_layers():
            if layer not in current and layer.id() != self._added_layer_id:
                self.source.addItem(layer.name(), layer.id())
        self.source.setCurrentIndex(max(self.source.findData(source_id), 0))

    def prepare_layer(self) -> str:
        """Load the selected imagery as a hidden layer; return its date, or "" without one."""
        source_id = self.source.currentData()
        self.unload_layer()
        if not source_id:
            return ""
        if not self.date_edit.text().strip():
            raise InputError(tr("Enter the date of the earlier imagery, or choose none."))
        self.layer_id = self._add_layer().id() if source_id == _STUDY_SOURCE_ID else source_id
        _set_visible(self.layer_id, False)
        return str(self.date_edit.text())

    def show_baseline(self, is_shown: bool) -> None:
        """Show or hide the baseline. The current imagery is hidden, or gaps would expose it."""
        for layer_id in self._hidden_layer_ids:
            _set_visible(layer_id, True)
        self._hidden_layer_ids = []
        if is_shown:
            ids = [layer.id() for layer in _list_raster_layers()]
            nodes = filter(None, (_find_tree_node(key) for key in ids if key != self.layer_id))
            self._hidden_layer_ids = [node.layerId() for node in nodes if node.isVisible()]
        for layer_id in self._hidden_layer_ids:
            _set_visible(layer_id, False)
        _set_visible(self.layer_id, is_shown)
        self._badge.setText(tr("Earlier imagery: {0}").format(self.date_edit.text()))
        self._badge.adjustSize()
        self._badge.setVisible(is_shown)

    def unload_layer(self) -> None:
        self.show_baseline(False)
        if QgsProject.instance().mapLayer(self._added_layer_id) is not None:
            QgsProject.instance().removeMapLayer(self._added_layer_id)
        self.layer_id = self._added_layer_id = ""

    def dispose(self) -> None:
        QgsProject.instance().layersAdded.disconnect(self.refresh_sources)
        QgsProject.instance().layersRemoved.disconnect(self.refresh_sources)
        self.unload_layer()
        self._badge.deleteLater()

    def _show_details(self) -> None:
        self._details.setVisible(bool(self.source.currentData()))

    def _add_layer(self) -> QgsMapLayer:
        source = self._study_source or ImagerySource()
        name = f"{source.name}, {source.capture_date}".strip(", ")
        if not source.address:
            raise InputError(tr("{0} is not on the map. Add it, or choose none.").format(name))
        layer = create_imagery_layer(source, self._workspace.study.folder)
        layer.setName(name)
        self._added_layer_id = layer.id()
        QgsProject.instance().addMapLayer(layer, False)
        QgsProject.instance().layerTreeRoot().addLayer(layer)
        return layer


def _list_raster_layers() -> list[QgsRasterLayer]:
    layers = QgsProject.instance().mapLayers().values()
    return [layer for layer in layers if isinstance(layer, QgsRasterLayer)]


def _find_tree_node(layer_id: str) -> QgsLayerTreeLayer | None:
    return QgsProject.instance().layerTreeRoot().findLayer(layer_id) if layer_id else None


def _set_visible(layer_id: str, visible: bool) -> None:
    node = _find_tree_node(layer_id)
    if node is not None and visible:
        node.setItemVisibilityCheckedParentRecursive(True)
    elif node is not None:
        node.setItemVisibilityChecked(False)
