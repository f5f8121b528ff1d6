"""The imagery on the map canvas, read from the layer images that the canvas has rendered."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from qgis.core import (
    QgsGeometry,
    QgsMapLayer,
    QgsMapRendererCache,
    QgsMapSettings,
    QgsProject,
    QgsRasterLayer,
)
from qgis.PyQt.QtCore import QObject, pyqtSignal
from qgis.PyQt.QtGui import QImage
from qgis.PyQt.QtWidgets import QWidget

from ..core.arrays import BoolArray
from ..core.dates import parse_period
from ..core.errors import InputError
from ..core.imagery_source import LicenceClass
from ..geometry.geodesy import compute_area_m2
from ..provider.i18n import tr
from ..provider.layer_sources import get_layer_source, set_layer_source
from ..survey.shown_imagery import (
    SAMPLE_SPACING_PX,
    ImageryProblem,
    RenderedLayer,
    ShownImagery,
    identify_imagery,
)
from . import widgets as w
from .canvas import to_lonlat, to_pixels, translate_shape
from .imagery_form import describe_route, format_period, get_licence_labels
from .workspace import Workspace

_NOT_IMAGERY = "earthpv/not_imagery"
"""The custom property of a raster layer that the user has declared to be no imagery."""


class MapImagery(QObject):
    rendered = pyqtSignal()

    def __init__(self, parent: QWidget, workspace: Workspace) -> None:
        super().__init__(parent)
        self._workspace = workspace
        self._canvas = canvas = workspace.canvas.widget
        self._settings = QgsMapSettings()
        """The settings of the render job that started last."""
        self._is_finished = False
        canvas.setCachingEnabled(True)
        canvas.renderStarting.connect(self._start_render)
        canvas.mapCanvasRefreshed.connect(self._finish_render)
        workspace.closing.connect(self._disconnect_canvas)

    def identify_imagery(
        self, geometry: shapely.Geometry, baseline_id: str = "", shows_baseline: bool = False
    ) -> ShownImagery:
        """Return the imagery over the visible part of `geometry`.

        With `shows_baseline` only the layer `baseline_id` counts, and otherwise only the others.
        """
        if self.is_loading():
            if not (self._is_finished or self._canvas.isDrawing()):  # the user cancelled the job
                self._canvas.refresh()
            return ShownImagery(problem=ImageryProblem.LOADING)
        shape = translate_shape(geometry, self._workspace.canvas.offset)
        return identify_rendered_imagery(
            self._settings,
            self._canvas.cache(),
            shape,
            baseline_id,
            shows_baseline,
        )

    def find_licence_problem(self, outline: shapely.Geometry) -> ShownImagery | None:
        """Return the imagery under `outline` whose licence class rules out a trace in QGIS."""
        shown = self.identify_imagery(outline)
        if shown.problem in (ImageryProblem.OSM_ONLY, ImageryProblem.UNKNOWN_LICENCE):
            return shown
        if shown.problem is ImageryProblem.LOADING:  # part of any layer may already be visible
            checked = QgsProject.instance().layerTreeRoot().checkedLayers()
            classes = {
                get_layer_source(layer).licence_class
                for layer in list_imagery_layers()
                if layer in checked
            }
            return shown if classes & {LicenceClass.OSM_ONLY, None} else None
        return None

    def ask_licence_class(self, layer_id: str, on_answer: w.Slot = lambda: None) -> w.FormDialog:
        """Ask for the licence class and date of a layer, and store them with it."""
        layer = QgsProject.instance().mapLayer(layer_id)
        source = get_layer_source(layer)
        workspace = self._workspace
        is_study_source = layer in workspace.layers.list_imagery_layers()
        choices = {text: key.value for key, text in get_licence_labels().items()}
        if not is_study_source:
            choices[tr("It is not aerial imagery")] = _NOT_IMAGERY
        class_box = w.make_combo({tr("Choose…"): "", **choices})
        date_edit = w.make_line_edit(format_period(source), tr("2025-03-14, if you know it"))
        route_label = w.make_label(describe_route(None))

        def get_licence_class() -> LicenceClass | None:
            value = class_box.currentData()
            return None if value in ("", _NOT_IMAGERY) else LicenceClass(value)

        def submit() -> None:
            if not class_box.currentData():
                raise InputError(tr("Choose its licence class. The provider's terms state it."))
            first, last = parse_period(date_edit.text())
            stated = replace(
                source, licence_class=get_licence_class(), first_date=first, last_date=last
            )
            study = workspace.study
            path = Path(study.folder, source.address).resolve() if source.is_local else None
            set_layer_source(layer, stated, path)
            layer.setCustomProperty(_NOT_IMAGERY, int(stated.licence_class is None))
            if is_study_source:
                stored = study.read_settings().imagery_sources
                sources = [stated if each.name == source.name else each for each in stored]
                workspace.apply_edit(lambda: study.set_imagery_sources(sources))
            self.rendered.emit()
            on_answer()

        class_box.currentIndexChanged.connect(
            lambda _: route_label.setText(describe_route(get_licence_class()))
        )
        question = w.make_label(tr("What are the terms of {0}?").format(source.name), bold=True)
        fields = w.make_form((tr("Licence class"), class_box), (tr("Taken on"), date_edit))
        items = question, fields, route_label
        return w.FormDialog(self.parent(), tr("Imagery"), tr("Use it"), submit, *items).open_modal()

    def is_loading(self) -> bool:
        """Return whether the screen lags behind the canvas's extent or the layer tree."""
        current, started = self._canvas.mapSettings(), self._settings
        is_moved = current.visiblePolygon() != started.visiblePolygon()
        if is_moved or self._workspace.canvas.is_suspended:
            return True
        checked = QgsProject.instance().layerTreeRoot().checkedLayers()
        expected, actual = (
            [each for each in layers if isinstance(each, QgsRasterLayer)]
            for layers in (checked, started.layers(expandGroupLayers=True))
        )
        has_images = all(self._canvas.cache().hasCacheImage(each.id()) for each in actual if each)
        return set(expected) != set(actual) or not (self._is_finished or (actual and has_images))

    def _start_render(self) -> None:
        self._settings = QgsMapSettings(self._canvas.mapSettings())
        self._is_finished = False

    def _finish_render(self) -> None:
        self._is_finished = True
        self.rendered.emit()

    def _disconnect_canvas(self) -> None:
        self._canvas.renderStarting.disconnect(self._start_render)
        self._canvas.mapCanvasRefreshed.disconnect(self._finish_render)


def identify_rendered_imagery(
    settings: QgsMapSettings,
    cache: QgsMapRendererCache,
    geometry: shapely.Geometry,
    baseline_id: str = "",
    shows_baseline: bool = False,
) -> ShownImagery:
    """Return the imagery over `geometry` in the layer images that a job left in `cache`."""
    imagery_ids = {layer.id() for layer in list_imagery_layers()} - {baseline_id}
    if shows_baseline:
        imagery_ids = {baseline_id}
    drawn = [layer for layer in settings.layers() if cache.hasCacheImage(layer.id())]
    size = settings.outputSize()
    # The unit is widened, so that a small one contains some samples.
    shape = to_pixels(geometry, settings).buffer(0.75 * SAMPLE_SPACING_PX, 2)
    mask = _build_mask(shape, size.width(), size.height())
    layers = [
        _sample_layer(layer, cache.cacheImage(layer.id()), mask.shape, layer.id() in imagery_ids)
        for layer in drawn
    ]
    view = to_lonlat(QgsGeometry.fromRect(settings.visibleExtent()), settings.destinationCrs())
    area_m2 = compute_area_m2((view or geometry).envelope)
    shown = identify_imagery(layers, mask, float(np.sqrt(area_m2 / (size.width() * size.height()))))
    visible = shape.intersection(shapely.box(0, 0, size.width(), size.height()))
    return replace(shown, visible_fraction=visible.area / shape.area)


def describe_imagery_problem(shown: ShownImagery) -> str:
    """Say what `shown.problem` is, and its remedy."""
    return {
        None: "",
        ImageryProblem.LOADING: tr("The map is still loading."),
        ImageryProblem.NO_LAYER: tr("The map shows no imagery here. Switch a layer of it on."),
        ImageryProblem.OUT_OF_VIEW: tr("The yellow outline is not in view. Move the map back."),
        ImageryProblem.MISSING_PIXELS: tr(
            "The imagery has a gap here. If tiles failed to load, F5 tries again."
        ),
        ImageryProblem.PLACEHOLDER: tr(
            "The imagery is one plain colour here. Zooming out may show a picture."
        ),
        ImageryProblem.OBSCURED: tr("The layer {0} hides the imagery. Switch it off."),
        ImageryProblem.OSM_ONLY: tr(
            "{0} may only be traced into OpenStreetMap, in JOSM or iD. Switch to other imagery."
        ),
        ImageryProblem.UNKNOWN_LICENCE: tr("The licence class of {0} is not stated yet."),
    }[shown.problem].format(shown.name)


def list_imagery_layers() -> list[QgsRasterLayer]:
    layers = QgsProject.instance().mapLayers().values()
    rasters = (layer for layer in layers if isinstance(layer, QgsRasterLayer))
    return [layer for layer in rasters if not int(layer.customProperty(_NOT_IMAGERY, 0))]


def _build_mask(shape: shapely.Geometry, width: int, height: int) -> BoolArray:
    """Return which samples of a map of `width` by `height` lie in `shape`, all in pixels."""
    row_count, column_count = height // SAMPLE_SPACING_PX, width // SAMPLE_SPACING_PX
    xs = (np.arange(column_count) + 0.5) * width / column_count
    ys = (np.arange(row_count) + 0.5) * height / row_count
    left, top, right, bottom = shape.bounds
    columns, rows = slice(*xs.searchsorted([left, right])), slice(*ys.searchsorted([top, bottom]))
    mask = np.zeros((row_count, column_count), bool)
    shapely.prepare(shape)
    mask[rows, columns] = shapely.contains_xy(shape, xs[None, columns], ys[rows, None])
    return mask


def _sample_layer(
    layer: QgsMapLayer, image: QImage, shape: tuple[int, ...], is_imagery: bool
) -> RenderedLayer:
    pixels = _sample_image(image, shape)
    if is_imagery:
        source = get_layer_source(layer)
        return RenderedLayer(layer.id(), source.name, source, pixels)
    if layer.opacity() < 0.5:  # the canvas applies a vector layer's opacity after caching
        pixels = np.zeros_like(pixels)
    return RenderedLayer(layer.id(), layer.name(), None, pixels)


def _sample_image(image: QImage, shape: tuple[int, ...]) -> NDArray[np.uint32]:
    """Return the ARGB values of `image`, resampled to `shape` by nearest neighbour."""
    scaled = image.scaled(shape[1], shape[0]).convertToFormat(QImage.Format.Format_ARGB32)
    data = scaled.constBits().asstring(scaled.sizeInBytes())
    return np.frombuffer(data, np.uint32).reshape(shape)
