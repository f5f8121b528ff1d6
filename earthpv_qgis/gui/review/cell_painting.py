"""Painting of one gallery cell: its imagery, its outlines, its key and its mark."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from qgis.PyQt.QtCore import QPointF, QRectF, Qt
from qgis.PyQt.QtGui import QColor, QImage, QPainter, QPainterPath, QPen, QPolygonF

from ...provider.i18n import tr
from ...survey.gallery_page import CellMark, GalleryRoof
from .brightening import paint_brightening
from .unit_overlay import PANEL_COLOUR
from .view_renderer import RenderedView

BACKGROUND_COLOUR = "#202020"
_MARK_COLOURS = {CellMark.PANELS: PANEL_COLOUR, CellMark.DOUBT: "#ff9100"}
_SHADE = QColor(0, 0, 0, 95)
_OUTLINE_OFFSET_PX = 1.5
"""The roof's outline is drawn outside it, so that it hides no panels at the eaves."""
_TAG_HEIGHT_PX = 17


@dataclass(frozen=True)
class CellPicture:
    """A rendered view of a roof, and its outlines in that view's pixels."""

    image: QImage
    frame: QRectF
    shade: QPainterPath
    """The land that cannot hold this roof's panels."""
    lines: tuple[tuple[QPainterPath, str, float], ...]
    """Each path, with its colour and its width."""

    @classmethod
    def from_view(
        cls, view: RenderedView, roof: GalleryRoof, panels: Sequence[shapely.Geometry] = ()
    ) -> "CellPicture":
        size = view.settings.outputSize()
        outline, parcel, neighbours, arrays = (
            view.to_pixels(shapely.MultiPolygon(_list_polygons(shapes)))
            for shapes in ([roof.outline], [roof.parcel], roof.neighbours, panels)
        )
        shade = _build_path(parcel.buffer(2 * _OUTLINE_OFFSET_PX, 2))
        shade.addRect(frame := QRectF(0, 0, size.width(), size.height()))
        lines = (
            (_build_path(neighbours), "#40c4ff", 1.0),
            (_build_path(outline.buffer(_OUTLINE_OFFSET_PX, join_style="mitre")), "#ffd400", 1.5),
            (_build_path(arrays), PANEL_COLOUR, 2.0),
        )
        return cls(view.image, frame, shade, lines)

    def paint(
        self, painter: QPainter, rect: QRectF, has_outlines: bool, brightness_level: int
    ) -> None:
        """Paint the picture as large as fits `rect`, in its centre."""
        scale = min(rect.width() / self.frame.width(), rect.height() / self.frame.height())
        painter.save()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
        painter.translate(rect.center() - self.frame.center() * scale)
        painter.scale(scale, scale)
        painter.setClipRect(self.frame)
        painter.drawImage(self.frame, self.image)
        paint_brightening(painter, self.frame, brightness_level)
        if has_outlines:
            painter.fillPath(self.shade, _SHADE)
            for path, colour, width in self.lines:
                painter.strokePath(path, QPen(QColor(colour), width / scale))
        painter.restore()


def paint_mark(painter: QPainter, rect: QRectF, label: str, mark: CellMark | None) -> None:
    """Paint the key `label` in the corner of `rect`, and `mark` as a frame and a word."""
    colour = QColor(_MARK_COLOURS[mark] if mark else "#ffffff")
    if mark:
        painter.setPen(QPen(colour, 4, join=Qt.PenJoinStyle.MiterJoin))
        painter.drawRect(rect.adjusted(2, 2, -2, -2))
        label += " " + (tr("panels") if mark is CellMark.PANELS else tr("doubt"))
    width = painter.fontMetrics().horizontalAdvance(label) + 8
    painter.fillRect(tag := QRectF(rect.x(), rect.y(), width, _TAG_HEIGHT_PX), colour)
    painter.setPen(QColor("#000000"))
    painter.drawText(tag, Qt.AlignmentFlag.AlignCenter, label)


def paint_caption(painter: QPainter, rect: QRectF, text: str) -> None:
    """Paint `text` along the bottom of `rect`."""
    band = QRectF(rect.x(), rect.bottom() - _TAG_HEIGHT_PX, rect.width(), _TAG_HEIGHT_PX)
    painter.fillRect(band, QColor(BACKGROUND_COLOUR))
    painter.setPen(QColor("#ffffff"))
    painter.drawText(band, Qt.AlignmentFlag.AlignCenter, text)


def _list_polygons(shapes: Sequence[shapely.Geometry]) -> list[shapely.Polygon]:
    parts = shapely.get_parts(shapely.get_parts(np.array(shapes, object)))
    return list(parts[shapely.get_dimensions(parts) == 2])


def _build_path(shape: shapely.Geometry) -> QPainterPath:
    path = QPainterPath()
    for ring in shapely.get_rings(shapely.get_parts(shape)):
        points = shapely.get_coordinates(ring).tolist()
        path.addPolygon(QPolygonF([QPointF(x, y) for x, y in points]))
    return path
