"""Adapter from a QGIS raster layer to `AerialImagery`: files are read, services are rendered."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from qgis.core import QgsRasterBlockFeedback, QgsRasterLayer, QgsRectangle
from qgis.PyQt.QtCore import QThread
from qgis.PyQt.QtGui import QImage

from ..core.errors import ServiceError
from .i18n import tr
from .sources import RasterFile, format_crs

if TYPE_CHECKING:
    from ..core.aerial_imagery import AerialImagery, PixelReader, PixelWindow
    from ..core.arrays import BoolArray, Box, IndexArray


class AerialLayer:
    """Construct it on the thread that owns the layer; it can then be read on any thread."""

    transform: tuple[float, ...] = 1, 0, 0, 0, -1, 0
    pixel_m: float | None = None
    box: Box

    def __init__(self, layer: QgsRasterLayer) -> None:
        from .layer_sources import get_layer_source

        source = get_layer_source(layer)
        source.require_analysis_permission()
        self.source: Path | str = source.name
        self.crs: str = format_crs(layer.crs()) if layer.crs().isValid() else ""
        extent = layer.extent()
        self._extent = extent.xMinimum(), extent.yMinimum(), extent.xMaximum(), extent.yMaximum()
        self.file = RasterFile.from_layer(layer) if layer.providerType() == "gdal" else None
        if not self.file:
            self._provider = layer.dataProvider().clone()
            self._renderer = layer.renderer().clone()
            self._renderer.setInput(self._provider)
            self._provider.moveToThread(None)

    def open_imagery(self) -> AerialImagery:
        import pyproj

        from ..cross_checks.aerial.orthophoto import Orthophoto
        from ..geometry.geodesy import LONLAT
        from ..storage.vector_layers import make_missing_crs_error

        if self.file:
            return Orthophoto(self.file.path, self.file.crs)
        if not self.crs:
            raise make_missing_crs_error(self.source)
        to_lonlat = pyproj.Transformer.from_crs(self.crs, LONLAT, always_xy=True)
        self.box = to_lonlat.transform_bounds(*self._extent)
        return self

    @contextmanager
    def open_reader(self) -> Iterator[PixelReader]:
        import numpy as np

        def read_window(window: PixelWindow, side: int) -> tuple[IndexArray, BoolArray]:
            left, top, width, height = window
            extent = QgsRectangle(left, -top - height, left + width, -top)
            feedback = QgsRasterBlockFeedback()
            block = self._renderer.block(1, extent, side, side, feedback)
            if feedback.errors():  # not quoted, since they contain the URL
                raise ServiceError(
                    tr("{0} cannot be read. Check that it draws on the map.").format(self.source)
                )
            image = block.image().convertToFormat(QImage.Format.Format_RGBA8888)
            rgba = np.zeros((side, side, 4), np.uint8)
            if not image.isNull():
                buffer = image.constBits().asstring(rgba.size)
                rgba[:] = np.frombuffer(buffer, np.uint8).reshape(rgba.shape)
            return rgba[..., :3], rgba[..., 3] > 0

        self._provider.moveToThread(QThread.currentThread())
        try:
            yield read_window
        finally:
            self._provider.moveToThread(None)
