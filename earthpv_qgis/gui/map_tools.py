"""User input on the map: tools for clicking and drawing, and keyboard shortcuts."""

from collections.abc import Callable, Mapping
from functools import partial

import shapely
from qgis.core import QgsProject
from qgis.gui import QgsMapMouseEvent, QgsMapTool
from qgis.PyQt import sip
from qgis.PyQt.QtCore import QEvent, QObject, Qt, pyqtSignal
from qgis.PyQt.QtGui import QKeyEvent, QKeySequence, QShortcut
from qgis.PyQt.QtWidgets import QApplication, QPushButton, QWidget

from ..labels.quadrat_blocks import build_square
from .canvas import Canvas
from .widgets import Slot


class ClickTool(QgsMapTool):
    """Emits left clicks in longitude and latitude. Escape deactivates it."""

    clicked = pyqtSignal(object)

    def __init__(self, canvas: Canvas) -> None:
        super().__init__(canvas.widget)
        self.map = canvas
        self.setCursor(Qt.CursorShape.CrossCursor)

    def get_point(self, event: QgsMapMouseEvent) -> shapely.Point | None:
        return self.map.to_point(event.mapPoint())

    def canvasReleaseEvent(self, event: QgsMapMouseEvent) -> None:
        if event.button() == Qt.MouseButton.LeftButton and (point := self.get_point(event)):
            self.clicked.emit(point)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() == Qt.Key.Key_Escape:
            self.map.widget.unsetMapTool(self)


class DrawTool(ClickTool):
    moved = pyqtSignal(object)
    """Emits the unfinished shape, or None."""
    drawn = pyqtSignal(object)

    def show_preview(self, shape: shapely.Geometry | None) -> None:
        self.map.highlight("drawing", shape, fill_alpha=30)
        self.moved.emit(shape)

    def deactivate(self) -> None:
        self.show_preview(None)
        super().deactivate()


class SquareTool(DrawTool):
    """One click places a square of the chosen area around the cursor."""

    def __init__(self, canvas: Canvas, area_km2: Callable[[], float]) -> None:
        super().__init__(canvas)
        self._area_km2 = area_km2
        self.clicked.connect(self._place_square)

    def canvasMoveEvent(self, event: QgsMapMouseEvent) -> None:
        point = self.get_point(event)
        self.show_preview(build_square(point.x, point.y, self._area_km2()) if point else None)

    def _place_square(self, point: shapely.Point) -> None:
        self.map.widget.unsetMapTool(self)
        self.drawn.emit(build_square(point.x, point.y, self._area_km2()))


class CornerTool(DrawTool):
    """Collects the corners of a polygon, and previews it with the cursor as the next corner."""

    def __init__(self, canvas: Canvas) -> None:
        super().__init__(canvas)
        self.corners: list[shapely.Point] = []

    def canvasMoveEvent(self, event: QgsMapMouseEvent) -> None:
        if self.corners and (point := self.get_point(event)):
            self.show_preview(self.build_polygon([*self.corners, point]))

    def set_corners(self, corners: list[shapely.Point]) -> None:
        self.corners = corners
        self.show_preview(self.build_polygon(corners) if corners else None)

    def finish(self) -> None:
        """Emit the polygon that is being drawn, if it has at least three corners."""
        if len(self.corners) >= 3:
            shape = self.build_polygon(self.corners)
            self.clear()
            self.drawn.emit(shape)

    def clear(self) -> None:
        self.set_corners([])

    def undo_corner(self) -> bool:
        """Remove the last corner, and return whether there was one."""
        had_corner = bool(self.corners)
        self.set_corners(self.corners[:-1])
        return had_corner

    def build_polygon(self, corners: list[shapely.Point]) -> shapely.Polygon:
        """Close `corners`, padded to the four points that shapely needs for a ring."""
        return shapely.Polygon(corners + corners[:1] * max(4 - len(corners), 1))


class PolygonTool(CornerTool):
    """Left clicks add corners, Backspace removes one, and a right click or Enter finishes."""

    def canvasReleaseEvent(self, event: QgsMapMouseEvent) -> None:
        if event.button() == Qt.MouseButton.RightButton:
            self.finish()
        elif event.button() == Qt.MouseButton.LeftButton and (point := self.get_point(event)):
            self.set_corners([*self.corners, point])

    def keyPressEvent(self, event: QKeyEvent) -> None:
        is_undo = event.matches(QKeySequence.StandardKey.Undo)
        if is_undo or event.key() in (Qt.Key.Key_Backspace, Qt.Key.Key_Delete):
            self.undo_corner()
            event.ignore()  # or QGIS would also delete the selected features
        elif event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self.finish()
        else:
            super().keyPressEvent(event)

    def deactivate(self) -> None:
        self.corners = []
        super().deactivate()

    def clear(self) -> None:
        self.map.widget.unsetMapTool(self)  # calls `deactivate`


class Shortcuts(QObject):
    """Single-key shortcuts for a tab and the map, active only while their panel is visible."""

    def __init__(
        self, panel: QWidget, tab: QWidget, canvas: Canvas, slots: Mapping[str, Slot]
    ) -> None:
        super().__init__(panel)
        self._panel = panel
        self._tab = tab
        self._map = canvas.widget
        self._shortcuts: list[QShortcut] = []
        for parent in (tab, canvas.widget):
            for key, slot in slots.items():
                shortcut = QShortcut(QKeySequence(key), parent, autoRepeat=False, enabled=False)
                shortcut.setContext(Qt.ShortcutContext.WidgetWithChildrenShortcut)
                shortcut.activated.connect(partial(self._activate, slot))
                self.destroyed.connect(shortcut.deleteLater)
                self._shortcuts.append(shortcut)
        panel.installEventFilter(self)

    def retain_focus(self) -> None:
        """Keep the keyboard focus on the map when a button is clicked or a layer is toggled."""
        for button in self._panel.findChildren(QPushButton):
            button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        QgsProject.instance().layerTreeRoot().visibilityChanged.connect(self._focus_map)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() in (QEvent.Type.Show, QEvent.Type.Hide):
            for shortcut in self._shortcuts:
                if not sip.isdeleted(shortcut):
                    shortcut.setEnabled(event.type() == QEvent.Type.Show)
        return False

    def _is_visible(self) -> bool:
        """Check the visible region too: a dock behind another's tab is only moved off screen."""
        return self._panel.isVisible() and not self._tab.visibleRegion().isEmpty()

    def _activate(self, slot: Slot) -> None:
        if self._is_visible():
            slot()

    def _focus_map(self) -> None:
        focus = QApplication.focusWidget()
        if self._is_visible() and focus and focus.inherits("QgsLayerTreeView"):
            self._map.setFocus()
