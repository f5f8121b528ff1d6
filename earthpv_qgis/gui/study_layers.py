"""A study's layers in the project. Each is looked up on use, as the user may remove it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

from qgis.core import (
    Qgis,
    QgsCoordinateReferenceSystem,
    QgsFeature,
    QgsLayerTreeGroup,
    QgsMapLayer,
    QgsMarkerSymbol,
    QgsPalLayerSettings,
    QgsProject,
    QgsSingleSymbolRenderer,
    QgsSymbol,
    QgsVectorLayer,
    QgsVectorLayerSimpleLabeling,
)
from qgis.PyQt import sip
from qgis.PyQt.QtCore import QObject, pyqtSignal

from ..core.imagery_source import ImagerySource
from ..cross_checks.study_checks import AERIAL_DIRECTORY, LAND_COVER_DIRECTORY, ROOFS_FILE
from ..provider import styles
from ..provider.i18n import tr
from ..provider.layer_sources import get_layer_source
from ..study.settings import REGION_ROLES
from ..study.study import Study
from .canvas import Canvas, to_qgis_geometry
from .jobs import JobRunner

ROOF_SCALE = 30_000
"""Single roofs are drawn below this scale, and replace the squares at LAST_SQUARE_SCALE."""
LAST_SQUARE_SCALE = 12_000
CAPACITY_LAYERS = *REGION_ROLES, "squares", "cells"
MODEL_LAYERS = (AERIAL_DIRECTORY, LAND_COVER_DIRECTORY, "roofs", *CAPACITY_LAYERS)
"""Model output. It is hidden from mappers and reviewers, who must work blind."""
IMAGERY_AGE_LAYER = "imagery age"
_IMAGERY_ROLE = "basemap"
"""Saved projects store this value."""
_BACKGROUND_LAYERS = "buildings", "earlier", _IMAGERY_ROLE
_LAYER_ORDER = IMAGERY_AGE_LAYER, "quadrats", "points", "pv", *MODEL_LAYERS, *_BACKGROUND_LAYERS
_ROLE_KEY = "earthpv/layer"
Style: TypeAlias = Callable[[QgsVectorLayer], None]


def build_features(wkb: Sequence[bytes], values: Iterable[float] | None = None) -> list[QgsFeature]:
    """Build a QgsFeature for each of `wkb`. Safe to call off the main thread."""
    features = [QgsFeature() for _ in wkb]
    for feature, shape in zip(features, wkb, strict=True):
        feature.setGeometry(to_qgis_geometry(shape))
    for feature, value in zip(features, () if values is None else values, strict=False):
        feature.setAttributes([float(value) if value == value else None])
    return features


class StudyLayers(QObject):
    edited = pyqtSignal()
    """The user saved changes to the study's layers with QGIS's own tools."""

    def __init__(self, study: Study, canvas: Canvas, jobs: JobRunner) -> None:
        super().__init__()
        self._study = study
        self._canvas = canvas
        self._watched: list[QgsVectorLayer] = []
        self._hidden: dict[str, Sequence[str]] = {}
        self._jobs = jobs
        jobs.stepping_changed.connect(self._freeze_canvas)

    def find_layer(self, role: str) -> QgsMapLayer | None:
        key = f"{self._study.folder}|{role}"
        layers = QgsProject.instance().mapLayers().values()
        return next((layer for layer in layers if layer.customProperty(_ROLE_KEY) == key), None)

    def show_study(self, zoom: bool = False) -> None:
        """Add the missing layers, one per event loop iteration."""
        self._remove_other_studies()
        is_empty = not QgsProject.instance().count()
        quadrats, pv = self._study.layer("quadrats"), self._study.layer("pv")
        if is_empty:  # QGIS initialises its OGR provider and CRS cache on the first layer
            self._jobs.enqueue_steps(partial(_open_vector_layer, quadrats))
        editable = [
            ("quadrats", quadrats, tr("Quadrats"), _style_quadrats),
            ("pv", f"{pv}|geometrytype=Polygon", tr("Mapped PV"), _style_pv),
            ("points", f"{pv}|geometrytype=Point", tr("PV mapped as points"), _style_points),
        ]
        self._jobs.enqueue_steps(*(partial(self._add_editable_layer, *layer) for layer in editable))
        self._jobs.enqueue_steps(self._add_buildings)
        for role in (LAND_COVER_DIRECTORY, AERIAL_DIRECTORY):
            self._jobs.enqueue_steps(partial(self.show_cross_check, role))
        if is_empty:  # QGIS would take the first layer's degrees, which stretch every square
            mercator = QgsCoordinateReferenceSystem("EPSG:3857")
            self._jobs.enqueue_steps(partial(QgsProject.instance().setCrs, mercator))
        if zoom:
            self._jobs.enqueue_steps(self.zoom_to_study)

    def list_imagery_layers(self) -> list[QgsMapLayer]:
        """Return the layers of the study's imagery sources, from the top of the layer tree."""
        key = f"{self._study.folder}|{_IMAGERY_ROLE}"
        layers = (node.layer() for node in QgsProject.instance().layerTreeRoot().findLayers())
        return [layer for layer in layers if layer and layer.customProperty(_ROLE_KEY) == key]

    def show_imagery(self, layers: Sequence[QgsMapLayer]) -> None:
        """Replace the imagery by `layers`, top first. Equal layers stay, with their styles."""

        def describe(layer: QgsMapLayer) -> tuple[bool, str, ImagerySource]:
            return layer.isValid(), layer.source(), get_layer_source(layer)

        current = self.list_imagery_layers()
        if list(map(describe, current)) != list(map(describe, layers)):
            QgsProject.instance().removeMapLayers([layer.id() for layer in current])
            for layer in reversed(layers):
                self.add_layer(_IMAGERY_ROLE, layer)

    def show_cross_check(self, role: str) -> None:
        title, style = {
            LAND_COVER_DIRECTORY: (tr("Land cover of flagged roofs"), styles.style_land_cover),
            AERIAL_DIRECTORY: (tr("Roofs on aerial imagery"), styles.style_aerial_scores),
        }[role]
        if (path := self._study.folder / role / ROOFS_FILE).exists():
            self.ensure_vector_layer(role, str(path), title, style)

    def remove_layer(self, role: str) -> None:
        if layer := self.find_layer(role):
            QgsProject.instance().removeMapLayer(layer.id())

    def set_features(self, role: str, features: list[QgsFeature]) -> None:
        """Replace the `features` of a memory layer that mirrors the current extent."""
        layer = self.find_layer(role)
        if layer is None:
            title, style = tr("Buildings"), _style_buildings
            if role == "roofs":
                title, style = tr("Roofs by score"), styles.style_roof_scores
            uri = "MultiPolygon?crs=EPSG:4326&field=p_roofclf:double"
            layer = QgsVectorLayer(uri, title, "memory")
            layer.setCustomProperty("skipMemoryLayersCheck", 1)
            layer.setReadOnly(True)
            style(layer)
            layer.setScaleBasedVisibility(True)
            layer.setMinimumScale(ROOF_SCALE)
            self.add_layer(role, layer)
        layer.dataProvider().truncate()
        layer.dataProvider().addFeatures(features)
        layer.triggerRepaint()

    def add_layer(self, role: str, layer: QgsMapLayer) -> None:
        layer.setCustomProperty(_ROLE_KEY, f"{self._study.folder}|{role}")
        group = self._get_group()
        roles = [
            node.layer().customProperty(_ROLE_KEY, "").rpartition("|")[2]
            for node in group.findLayers()
            if node.layer()
        ]
        position = sum(other in _LAYER_ORDER[: _LAYER_ORDER.index(role)] for other in roles)
        QgsProject.instance().addMapLayer(layer, False)
        group.insertLayer(position, layer).setExpanded(role == "quadrats")
        self._update_visibility(role)

    def hide_layers(self, reason: str, roles: Sequence[str]) -> None:
        """Set the `roles` hidden for `reason`. Layers hidden for other reasons stay hidden."""
        changed = {*roles} ^ {*self._hidden.get(reason, ())}
        self._hidden[reason] = roles
        for role in changed:
            self._update_visibility(role)

    def _update_visibility(self, role: str) -> None:
        layer = self.find_layer(role)
        root = QgsProject.instance().layerTreeRoot()
        if layer is not None and (node := root.findLayer(layer.id())):
            node.setItemVisibilityChecked(not any(role in roles for roles in self._hidden.values()))

    def reload(self) -> None:
        for layer in filter(None, map(self.find_layer, ("quadrats", "pv", "points"))):
            layer.dataProvider().reloadData()
            layer.triggerRepaint()

    def release(self) -> None:
        self._jobs.stepping_changed.disconnect(self._freeze_canvas)
        self._freeze_canvas(False)
        for layer in self._watched:
            if not sip.isdeleted(layer):
                layer.afterCommitChanges.disconnect(self.edited)
        self._watched.clear()

    def _remove_other_studies(self) -> None:
        """Remove other studies' layers, except edited ones and those that the user added."""
        project = QgsProject.instance()
        for layer in project.mapLayers().values():
            directory = layer.customProperty(_ROLE_KEY, "").rpartition("|")[0]
            if directory not in ("", str(self._study.folder)) and not layer.isEditable():
                project.removeMapLayer(layer.id())
        for group in project.layerTreeRoot().findGroups():
            if group.customProperty(_ROLE_KEY) and not group.children():
                project.layerTreeRoot().removeChildNode(group)

    def _freeze_canvas(self, is_frozen: bool) -> None:
        """Render once after a series of steps, instead of after each."""
        canvas = self._canvas.widget
        if is_frozen != canvas.isFrozen():
            canvas.freeze(is_frozen)
            canvas.refresh()

    def _get_group(self) -> QgsLayerTreeGroup:
        root = QgsProject.instance().layerTreeRoot()
        key = str(self._study.folder)
        for group in root.findGroups(True):
            if group.customProperty(_ROLE_KEY) == key:
                return group
        group = root.insertGroup(0, f"EarthPV: {self._study.read_settings().name}")
        group.setCustomProperty(_ROLE_KEY, key)
        return group

    def ensure_vector_layer(
        self, role: str, source: str, title: str, style: Style
    ) -> QgsVectorLayer | None:
        layer = self.find_layer(role)
        if layer is None:
            layer = _open_vector_layer(source, title)
            if not layer.isValid():
                return None
            style(layer)
            self.add_layer(role, layer)
        return layer if layer.isValid() else None  # a job is replacing its file

    def _add_editable_layer(self, role: str, source: str, title: str, style: Style) -> None:
        layer = self.ensure_vector_layer(role, source, title, style)
        if layer is not None and not any(layer is other for other in self._watched):
            layer.afterCommitChanges.connect(self.edited)
            self._watched.append(layer)

    def _add_buildings(self) -> None:
        source = self._study.get_input("buildings") or ""
        # Files without a spatial index are drawn from what the view needs instead.
        if Path(source.partition("|")[0]).suffix.lower() in (".gpkg", ".fgb"):
            self.ensure_vector_layer("buildings", source, tr("Buildings"), _style_buildings)

    def zoom_to_study(self) -> None:
        canvas = self._canvas.widget
        for layer in map(self.find_layer, ("squares", "cells", "quadrats", "buildings")):
            if layer and layer.featureCount() > 0:
                extent = canvas.mapSettings().layerExtentToOutputExtent(layer, layer.extent())
                extent.scale(1.08)
                canvas.setExtent(extent)
                canvas.refresh()
                return


def _open_vector_layer(source: str, title: str = "") -> QgsVectorLayer:
    return QgsVectorLayer(source, title, "ogr", QgsVectorLayer.LayerOptions(loadDefaultStyle=False))


def _set_symbol(layer: QgsVectorLayer, symbol: QgsSymbol, min_scale: float = 0) -> None:
    layer.setRenderer(QgsSingleSymbolRenderer(symbol))
    layer.setScaleBasedVisibility(bool(min_scale))
    layer.setMinimumScale(min_scale)


def _style_quadrats(layer: QgsVectorLayer) -> None:
    styles.style_quadrat_states(layer)
    layer.setDisplayExpression('"name"')
    names = QgsPalLayerSettings()
    names.fieldName = "name"
    names.placement = Qgis.LabelPlacement.OutsidePolygons
    text = names.format()
    text.setSize(8)
    text.buffer().setEnabled(True)
    names.setFormat(text)
    layer.setLabeling(QgsVectorLayerSimpleLabeling(names))
    layer.setLabelsEnabled(True)
    form = layer.editFormConfig()
    for index, name in enumerate(layer.fields().names()):
        form.setReadOnly(index, name != "name")
    layer.setEditFormConfig(form)


def _style_pv(layer: QgsVectorLayer) -> None:
    _set_symbol(layer, styles.create_fill_symbol(None, "#00b7ff", 0.4), 2 * LAST_SQUARE_SCALE)


def _style_points(layer: QgsVectorLayer) -> None:
    symbol = QgsMarkerSymbol.createSimple({"name": "triangle", "color": "#ff8c00"})
    _set_symbol(layer, symbol, 2 * LAST_SQUARE_SCALE)


def _style_buildings(layer: QgsVectorLayer) -> None:
    """Draw only outlines, since a fill would dim the roofs."""
    _set_symbol(layer, styles.create_fill_symbol(None, "#8a8a8a", 0.25), 4 * LAST_SQUARE_SCALE)
