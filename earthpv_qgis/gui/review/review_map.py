"""The map canvas during a review: it moves between views without showing a blank picture."""

from dataclasses import replace

import numpy as np
import shapely
from qgis.core import QgsGeometry, QgsMapLayer, QgsProject, QgsRectangle
from qgis.PyQt.QtGui import QColor

from ...core.arrays import Box
from ...geometry.geodesy import compute_area_m2
from ...survey.roof_framing import expand_bounds
from ...survey.shown_imagery import ShownImagery
from ..canvas import NO_OFFSET, Offset, to_lonlat, to_map_extent
from ..workspace import Workspace
from .brightening import BrighteningItem
from .source_selector import Attempt, SourceSelector, is_blank
from .view_renderer import GAP_COLOUR, RenderedView, View, ViewRenderer

_MAX_MAGNIFICATION = 4
"""The side of a pixel of the imagery in screen pixels, beyond which zooming shows no more."""
_DEFAULT_RESOLUTION_M = 0.2
"""For a service that states none, such as a WMS."""
_RESOLUTION_RANGE_M = 0.1, 0.5


class ReviewMap:
    def __init__(self, workspace: Workspace) -> None:
        self._canvas = workspace.canvas
        self.sources = SourceSelector()
        self.renderer = ViewRenderer(workspace, self.sources)
        self.view: View | None = None
        """The view that the canvas was last moved to."""
        self._attempts: list[Attempt] = []
        """The selection of layers that is shown, and those to fall back on."""
        self._resolutions_m: dict[str, float] = {}
        """By layer id, at the first unit that was framed on the layer."""
        self._brightening: BrighteningItem | None = None
        self._user_settings: tuple[QColor, bool] | None = None
        """The canvas's colour, and whether it had preview jobs, before the first view."""

    @property
    def layer_id(self) -> str:
        """The top layer that is selected for `view`; "" if there is none."""
        return next(iter(self._attempts[0]), "") if self._attempts else ""

    @property
    def brightness_level(self) -> int:
        return self._brightening.level if self._brightening else 0

    def frame_view(self, geometry: shapely.Geometry, bounds: Box) -> View:
        """Return the canvas-sized view of `bounds`, or of more if the imagery is too coarse."""
        layer_ids = self.sources.list_attempts(geometry)[0]
        for layer_id in set(layer_ids) - self._resolutions_m.keys():
            layer = QgsProject.instance().mapLayer(layer_id)
            self._resolutions_m[layer_id] = _get_resolution_m(layer, geometry)
        resolution_m = min((self._resolutions_m[each] for each in layer_ids), default=0)
        metres_per_px = np.clip(resolution_m, *_RESOLUTION_RANGE_M) / _MAX_MAGNIFICATION
        size = self._canvas.get_size()
        # The canvas widens the bounds to its aspect ratio, so its shorter side sets the scale.
        side_m = float(min(size) * metres_per_px)
        return View(geometry, expand_bounds(bounds, side_m, side_m), size)

    def show_view(self, view: View, moves_map: bool = True) -> None:
        """Show the best source for `view`, from its prefetched image if there is one."""
        widget = self._canvas.widget
        self.view = view
        self._attempts = self.renderer.list_remaining_attempts(view)
        if self._user_settings is None:
            self._user_settings = widget.canvasColor(), widget.previewJobsEnabled()
            widget.setPreviewJobsEnabled(False)  # they fetch the surroundings, on any licence
        if self.layer_id and widget.canvasColor() != QColor(GAP_COLOUR):
            widget.setCanvasColor(QColor(GAP_COLOUR))
        self._canvas.suspend_painting()
        self._show_attempt(view)
        if moves_map:
            self._canvas.zoom_to(view.bounds, 0)
        if (rendered := self.renderer.get_view(view)) and not is_blank(rendered.shown):
            self._fill_cache(rendered)

    def update_source(self, shown: ShownImagery) -> None:
        """Fall back on the next source if `shown` is blank, or else apply its offset."""
        if self.view is None:
            return
        if is_blank(shown) and len(self._attempts) > 1:
            del self._attempts[0]
            self._show_attempt(self.view)
        elif not shown.problem:  # the user may have switched a layer on
            self._apply_offset(self.view, shown.layer_id)

    def flip_source(self) -> None:
        """Show the next source that covers the view, without moving the map."""
        if self.view and not self.view.baseline_id:
            layer_ids = self.sources.list_sources(self.view.geometry)[0]
            index = layer_ids.index(self.layer_id) if self.layer_id in layer_ids else -1
            self.show_view(replace(self.view, flip_count=index + 1), moves_map=False)

    def set_offset(self, layer_id: str, offset: Offset) -> None:
        """Draw the outlines `offset` from their position on `layer_id`, here and nearby."""
        if self.view:
            self.renderer.offsets.set_offset(layer_id, self.view.geometry, offset)
            self._apply_offset(self.view, layer_id)

    def set_brightness_level(self, level: int) -> None:
        scene = self._canvas.widget.scene()
        if self._brightening:
            scene.removeItem(self._brightening)
        self._brightening = BrighteningItem(level) if level else None
        if self._brightening:
            scene.addItem(self._brightening)

    def restore(self) -> None:
        """Undo every change to the canvas and the layer tree, except the extent."""
        self.view, self._attempts = None, []
        self.sources.restore_layers()
        self.set_brightness_level(0)
        self._canvas.set_offset(NO_OFFSET)
        if self._user_settings:
            colour, has_preview_jobs = self._user_settings
            self._canvas.widget.setCanvasColor(colour)
            self._canvas.widget.setPreviewJobsEnabled(has_preview_jobs)
            self._canvas.widget.refresh()
        self._user_settings = None

    def _show_attempt(self, view: View) -> None:
        self.sources.show_layers(self._attempts[0])
        self._apply_offset(view, self.layer_id)

    def _apply_offset(self, view: View, layer_id: str) -> None:
        """Shift the outlines, and follow them if part of `view` would leave the screen unseen."""
        canvas = self._canvas
        if (offset := self.renderer.offsets.get_offset(layer_id, view.geometry)) != canvas.offset:
            screen = shapely.box(0, 0, *canvas.get_size())
            was_visible = screen.covers(canvas.to_pixels(view.geometry))
            canvas.set_offset(offset)
            if was_visible and not screen.covers(canvas.to_pixels(view.geometry)):
                canvas.zoom_to(view.bounds, 0)

    def _fill_cache(self, rendered: RenderedView) -> None:
        """Give the canvas the layer images of `rendered`, if they are of exactly its view."""
        widget = self._canvas.widget
        actual, expected = widget.mapSettings(), rendered.settings
        if (
            actual.visiblePolygon() != expected.visiblePolygon()
            or actual.deviceOutputSize() != expected.deviceOutputSize()
        ):
            return
        extent, to_pixel = actual.visibleExtent(), actual.mapToPixel()
        widget.cache().updateParameters(extent, to_pixel)
        for layer in expected.layers():
            if rendered.cache.hasCacheImage(layer.id()):  # a change of style removes it
                image = rendered.cache.cacheImage(layer.id())
                widget.cache().setCacheImage(layer.id(), image, [layer])


def _get_resolution_m(layer: QgsMapLayer, geometry: shapely.Geometry) -> float:
    """Return the side of the finest pixel of the raster `layer` at the lon-lat `geometry`."""
    provider = layer.dataProvider()
    resolutions = provider.nativeResolutions() if layer.isValid() else []
    if layer.isValid() and provider.xSize():
        resolutions = [layer.rasterUnitsPerPixelX()]
    if not resolutions:
        return _DEFAULT_RESOLUTION_M
    centre = to_map_extent(geometry.bounds, layer.crs()).center()
    pixel = QgsRectangle.fromCenterAndSize(centre, min(resolutions), min(resolutions))
    shape = to_lonlat(QgsGeometry.fromRect(pixel), layer.crs())
    return _DEFAULT_RESOLUTION_M if shape is None else float(np.sqrt(compute_area_m2(shape)))
