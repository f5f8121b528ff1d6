"""Brightening of the imagery as it is painted. Layers and their rendered images do not change."""

from qgis.PyQt.QtCore import QRectF
from qgis.PyQt.QtGui import QColor, QPainter
from qgis.PyQt.QtWidgets import QGraphicsRectItem, QStyleOptionGraphicsItem, QWidget

LEVEL_COUNT = 3
"""Level 0 is the original, and the last has a gamma of about 2."""
_Z_VALUE = -5
"""Between the canvas's map image, at -10, and its rubber bands."""
_MAX_CANVAS_PX = 2**15


def paint_brightening(painter: QPainter, rect: QRectF, level: int) -> None:
    """Lift the shadows of what `painter` has drawn in `rect`, without clipping the highlights."""
    if level:
        grey = 128 + 127 * level // (LEVEL_COUNT - 1)
        painter.save()
        painter.setCompositionMode(QPainter.CompositionMode.CompositionMode_SoftLight)
        painter.fillRect(rect, QColor(grey, grey, grey))
        painter.restore()


class BrighteningItem(QGraphicsRectItem):
    """Brightens the map image in the scene of a canvas."""

    def __init__(self, level: int) -> None:
        super().__init__(0, 0, _MAX_CANVAS_PX, _MAX_CANVAS_PX)
        self.level = level
        self.setZValue(_Z_VALUE)

    def paint(
        self, painter: QPainter, option: QStyleOptionGraphicsItem, widget: QWidget | None = None
    ) -> None:
        paint_brightening(painter, self.rect(), self.level)
