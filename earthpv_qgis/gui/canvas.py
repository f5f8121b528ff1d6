"""The map canvas in longitude and latitude: its extent, highlights and tools."""

from typing import TypeAlias

import shapely
from qgis.core import (
    Qgis,
    QgsCoordinateReferenceSystem,
    QgsCoordinateTransform,
    QgsCsException,
    QgsGeometry,
    QgsMapSettings,
    QgsPointXY,
    QgsProject,
    QgsRectangle,
)
from qgis.gui import QgsMapCanvas, QgsMapTool, QgsRubberBand
from qgis.PyQt.QtCore import QTimer
from qgis.PyQt.QtGui import QColor
from qgis.PyQt.QtWidgets import QAbstractButton, QPushButton

from ..core.arrays import Box
from ..geometry.geodesy import LONLAT, buffer_bounds
from .widgets import make_button

Offset: TypeAlias = tuple[float, float]
"""Where imagery shows a footprint, relative to the footprint, in degrees east and north."""
NO_OFFSET: Offset = (0.0, 0.0)
_MAX_SUSPENSION_MS = 300
"""By then the canvas has shown the layers that are ready, which it does every 250 ms."""


def to_qgis_geometry(shape: shapely.Geometry | bytes) -> QgsGeometry:
    geometry = QgsGeometry()
    geometry.fromWkb(shape if isinstance(shape, bytes) else shape.wkb)
    return geometry


def to_lonlat(geometry: QgsGeometry, crs: QgsCoordinateReferenceSystem) -> shapely.Geometry | None:
    """Return `geometry` as lon-lat shapely, or None if it cannot be transformed from `crs`."""
    copy = QgsGeometry(geometry)
    copy.convertToStraightSegment()
    lonlat = QgsCoordinateReferenceSystem(LONLAT)
    try:
        copy.transform(QgsCoordinateTransform(crs, lonlat, QgsProject.instance()))
    except QgsCsException:
        return None
    return None if copy.isEmpty() else shapely.from_wkb(copy.asWkb().data())


def translate_shape(shape: shapely.Geometry, offset: Offset, sign: int = 1) -> shapely.Geometry:
    return shapely.transform(shape, lambda xy: xy + [sign * offset[0], sign * offset[1]])


def to_pixels(shape: shapely.Geometry, settings: QgsMapSettings) -> shapely.Geometry:
    """Return the lon-lat `shape` in the pixel coordinates of a map with `settings`."""
    geometry = to_qgis_geometry(shape)
    geometry.transform(_create_transform(settings.destinationCrs()))
    geometry.mapToPixel(settings.mapToPixel())
    return shapely.from_wkb(geometry.asWkb().data())


def to_map_extent(box: Box, crs: QgsCoordinateReferenceSystem) -> QgsRectangle:
    """Return the lon-lat `box` in `crs`."""
    return _create_transform(crs).transformBoundingBox(QgsRectangle(*box))


def _create_transform(crs: QgsCoordinateReferenceSystem) -> QgsCoordinateTransform:
    return QgsCoordinateTransform(QgsCoordinateReferenceSystem(LONLAT), crs, QgsProject.instance())


class Canvas:
    def __init__(self, widget: QgsMapCanvas) -> None:
        self.widget = widget
        self.offset = NO_OFFSET
        """Added to every shape that is drawn or zoomed to, and subtracted from every click."""
        self.shows_highlights = True
        self._rubber_bands: dict[str, QgsRubberBand] = {}
        self._shapes: dict[str, shapely.Geometry] = {}
        """The shape of each rubber band that has one, without `offset`."""
        self._tools: list[QgsMapTool] = []
        self._resume_timer = QTimer(singleShot=True, timeout=self._resume_painting)
        widget.mapCanvasRefreshed.connect(self._resume_painting)

    @property
    def crs(self) -> QgsCoordinateReferenceSystem:
        return self.widget.mapSettings().destinationCrs()

    @property
    def is_suspended(self) -> bool:
        """Whether the screen still shows the picture from before `suspend_painting`."""
        return bool(self._resume_timer.isActive())

    def suspend_painting(self) -> None:
        """Render the map, and keep the previous picture on the screen until the new one is done."""
        self.widget.viewport().setUpdatesEnabled(False)
        self._resume_timer.start(_MAX_SUSPENSION_MS)
        self.widget.refresh()

    def get_size(self) -> tuple[int, int]:
        """Return the width and height of the map in logical pixels."""
        size = self.widget.mapSettings().outputSize()
        return size.width(), size.height()

    def get_extent(self) -> Box | None:
        shape = to_lonlat(QgsGeometry.fromRect(self.widget.extent()), self.crs)
        return None if shape is None else shape.bounds

    def to_pixels(self, shape: shapely.Geometry) -> shapely.Geometry:
        """Return the lon-lat `shape` in the widget's pixel coordinates."""
        return to_pixels(translate_shape(shape, self.offset), self.widget.mapSettings())

    def to_point(self, map_point: QgsPointXY) -> shapely.Point | None:
        """Return the lon-lat point that is drawn at `map_point`, or None if there is none."""
        point = to_lonlat(QgsGeometry.fromPointXY(map_point), self.crs)
        return None if point is None else translate_shape(point, self.offset, -1).centroid

    def zoom_to(self, box: Box, margin_m: float) -> None:
        shape = translate_shape(shapely.box(*buffer_bounds(box, margin_m)), self.offset)
        self.widget.setExtent(to_map_extent(shape.bounds, self.crs))
        self.widget.refresh()

    def highlight(
        self,
        name: str,
        shape: shapely.Geometry | None,
        colour: str = "#ffd400",
        fill_alpha: int = 0,
        width: int = 2,
    ) -> None:
        """Draw `shape` over the map, replacing the highlight called `name`; None removes it."""
        if name not in self._rubber_bands:
            self._rubber_bands[name] = QgsRubberBand(self.widget, Qgis.GeometryType.Polygon)
        band = self._rubber_bands[name]
        band.reset(Qgis.GeometryType.Polygon)
        self._shapes.pop(name, None)
        if shape is not None and not shape.is_empty:
            self._shapes[name] = shape
            self._position_highlight(name)
            band.setStrokeColor(QColor(colour))
            band.setSecondaryStrokeColor(QColor(0, 0, 0, 150))
            band.setFillColor(QColor(0, 0, 0, fill_alpha))
            band.setWidth(width)
            self.show_highlights(True)

    def show_highlights(self, is_shown: bool) -> None:
        """Show or hide all highlights. Drawing any highlight shows them all again."""
        self.shows_highlights = is_shown
        for band in self._rubber_bands.values():
            band.setOpacity(float(is_shown))

    def set_offset(self, offset: Offset) -> None:
        if offset != self.offset:
            self.offset = offset
            for name in self._shapes:
                self._position_highlight(name)

    def register_tool(self, tool: QgsMapTool, button: QAbstractButton) -> None:
        """Bind `tool` to a checkable `button`."""
        self._tools.append(tool)
        button.setCheckable(True)
        tool.setButton(button)

    def make_tool_button(self, tool: QgsMapTool, text: str, tooltip: str) -> QPushButton:
        """Return a button that toggles `tool`."""
        button = make_button(text, lambda: self.toggle_tool(tool), tooltip)
        self.register_tool(tool, button)
        return button

    def toggle_tool(self, tool: QgsMapTool) -> None:
        if self.widget.mapTool() is tool:
            self.widget.unsetMapTool(tool)
        else:
            self.widget.setMapTool(tool)
            self.widget.setFocus()

    def deactivate_tools(self) -> None:
        for tool in self._tools:
            self.widget.unsetMapTool(tool)

    def release(self) -> None:
        self.deactivate_tools()
        for tool in self._tools:
            tool.deleteLater()
        for band in self._rubber_bands.values():
            self.widget.scene().removeItem(band)
        self._tools.clear()
        self._rubber_bands.clear()
        self._shapes.clear()
        self.widget.mapCanvasRefreshed.disconnect(self._resume_painting)
        self._resume_painting()

    def _position_highlight(self, name: str) -> None:
        geometry = to_qgis_geometry(translate_shape(self._shapes[name], self.offset))
        self._rubber_bands[name].setToGeometry(geometry, QgsCoordinateReferenceSystem(LONLAT))

    def _resume_painting(self) -> None:
        self._resume_timer.stop()
        if not (viewport := self.widget.viewport()).updatesEnabled():
            viewport.setUpdatesEnabled(True)
            viewport.repaint()  # now, so that no key can apply to a picture that is not shown yet
