"""A raster data provider that renders the demo's orthophoto on demand."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, cast

from qgis.core import (
    Qgis,
    QgsCoordinateReferenceSystem,
    QgsDataProvider,
    QgsProviderMetadata,
    QgsProviderRegistry,
    QgsRasterBlock,
    QgsRasterBlockFeedback,
    QgsRasterDataProvider,
    QgsRasterLayer,
    QgsRectangle,
)
from qgis.PyQt import sip
from qgis.PyQt.QtCore import QRectF
from qgis.PyQt.QtGui import QImage, QPainter

if TYPE_CHECKING:
    from shapely import Geometry

    from ..core.imagery_source import ImagerySource

_PROVIDER_KEY = "earthpv_simulation"
_DESCRIPTION = "Simulated orthophoto of the EarthPV demo"
_MIN_SCALE = 20_000
"""A wider view would read most of the demo's buildings."""
_MAX_PIXEL_COUNT = 2_000_000
_IMAGE_FORMAT = QImage.Format.Format_ARGB32_Premultiplied


def create_simulated_layer(source: ImagerySource, path: str) -> QgsRasterLayer:
    """Return a layer of the SIMULATED `source`, whose address is at `path`."""
    register_simulated_raster()
    is_baseline = dict(source.provider_options).get("layers") == "before"
    uri = json.dumps([path, cast("Geometry", source.coverage).bounds, is_baseline])
    layer = QgsRasterLayer(uri, source.name, _PROVIDER_KEY)
    layer.setScaleBasedVisibility(True)
    layer.setMinimumScale(_MIN_SCALE)
    return layer


def register_simulated_raster() -> None:
    """QGIS keeps a data provider until it exits, also after the plugin is unloaded."""
    registry = QgsProviderRegistry.instance()
    if _PROVIDER_KEY not in registry.providerList():
        registry.registerProvider(
            QgsProviderMetadata(_PROVIDER_KEY, _DESCRIPTION, _create_provider)
        )


def _create_provider(uri: str, *_options: object) -> QgsDataProvider:
    return _SimulatedRaster(uri, QgsCoordinateReferenceSystem("EPSG:4326"))


class _SimulatedRaster(QgsRasterDataProvider):
    def __init__(self, uri: str, crs: QgsCoordinateReferenceSystem) -> None:
        super().__init__(uri, QgsDataProvider.ProviderOptions())
        # QGIS deletes its providers. Until then this keeps the Python half of a clone alive.
        sip.transferto(self, self)
        self._crs = crs
        path, box, self._is_baseline = json.loads(uri)
        self._path, self._box = Path(path), tuple(box)

    def block(
        self,
        _band: int,
        extent: QgsRectangle,
        width: int,
        height: int,
        feedback: QgsRasterBlockFeedback | None = None,
    ) -> QgsRasterBlock:
        """Called on a rendering thread. The block is transparent outside the demo."""
        image = QImage(width, height, _IMAGE_FORMAT)
        image.fill(0)
        if extent.intersects(self.extent()) and not (feedback and feedback.isCanceled()):
            self._paint_orthophoto(image, extent)
        block = QgsRasterBlock(Qgis.DataType.ARGB32_Premultiplied, width, height)
        block.setImage(image)
        return block

    def _paint_orthophoto(self, image: QImage, extent: QgsRectangle) -> None:
        from ..geometry.geodesy import get_degree_lengths_m
        from ..simulation.landscape_files import read_landscape
        from ..simulation.orthophoto import PIXEL_M, Window, render_orthophoto

        pixel_count = image.width() * image.height()
        east_m, north_m = get_degree_lengths_m(self._box[1])
        pixel_m = (extent.area() * east_m * north_m / min(pixel_count, _MAX_PIXEL_COUNT)) ** 0.5
        bounds = extent.intersect(self.extent()).toRectF().getCoords()
        window = Window.from_bounds(self._box, bounds, max(pixel_m, PIXEL_M))
        pixels = render_orthophoto(read_landscape(self._path, bounds, self._is_baseline), window)
        row_count, column_count, _ = pixels.shape
        rgb = QImage(
            pixels.data, column_count, row_count, 3 * column_count, QImage.Format.Format_RGB888
        )
        west, south, east, north = window.bounds
        x_scale, y_scale = image.width() / extent.width(), image.height() / extent.height()
        left, top = (west - extent.xMinimum()) * x_scale, (extent.yMaximum() - north) * y_scale
        painter = QPainter(image)
        painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
        painter.drawImage(
            QRectF(left, top, (east - west) * x_scale, (north - south) * y_scale), rgb
        )
        painter.end()

    def clone(self) -> QgsRasterDataProvider:
        return _SimulatedRaster(self.dataSourceUri(), self._crs)

    def name(self) -> str:
        return _PROVIDER_KEY

    def description(self) -> str:
        return _DESCRIPTION

    def isValid(self) -> bool:
        return self._path.exists()

    def crs(self) -> QgsCoordinateReferenceSystem:
        return self._crs

    def extent(self) -> QgsRectangle:
        return QgsRectangle(*self._box)

    def bandCount(self) -> int:
        return 1

    def dataType(self, _band: int) -> Qgis.DataType:
        return Qgis.DataType.ARGB32_Premultiplied

    sourceDataType = dataType

    def lastError(self) -> str:
        return ""

    lastErrorTitle = htmlMetadata = lastError
