"""The map tool that draws, selects, moves and repeats the outlines of PV arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import shapely
from qgis.gui import QgsMapMouseEvent
from qgis.PyQt.QtCore import QPoint, Qt, pyqtSignal
from qgis.PyQt.QtGui import QKeyEvent

from ..geometry import outline_shapes as shapes
from ..geometry.geodesy import compute_area_m2
from ..survey.panel_attribution import MIN_TRACE_M2
from .canvas import Canvas
from .map_tools import CornerTool

_CLICK_PIXELS = 3
"""Two positions that are nearer are the same: a double click, or a cursor that has not moved."""
_DRAG_PIXELS = 8
_HANDLE_PIXELS = 7
_EDGE_PIXELS = 3
"""A press this near the edge of an outline starts the next one, rather than selects it."""
_HANDLE_COLOUR = "#ffffff"

Outlines = Sequence[shapely.Geometry]


@dataclass
class _Drag:
    start: QPoint
    build_shape: Callable[[shapely.Point], shapely.Geometry]
    """Returns the result of releasing the button at a point."""
    outline: shapely.Geometry | None = None
    """The outline that is moved or reshaped; None for a new rectangle."""
    first_corner: shapely.Point | None = None
    """Set if the drag gives only the first side of an outline."""
    is_started: bool = False


class TraceTool(CornerTool):
    """Draws a rectangle by a drag or by three clicks, or a polygon. It stays active after each.

    Its owner stores the outlines, and passes them back through `set_outlines`.
    """

    picked = pyqtSignal(object)
    """Emits the point of a left click within an outline."""
    right_clicked = pyqtSignal(object)
    """Emits the point of a right click that finishes no polygon."""
    edited = pyqtSignal(object, object)
    """Emits an outline, and its moved or reshaped version."""
    copied = pyqtSignal(list)
    marked = pyqtSignal(object)
    """While `is_marking`, emits the point of a click or the rectangle of a drag."""
    escaped = pyqtSignal()
    close_requested = pyqtSignal()
    delete_requested = pyqtSignal()

    def __init__(self, canvas: Canvas, find_roofs: Callable[[shapely.Point], Outlines]) -> None:
        """`find_roofs` returns the footprints with which a rectangle at a point may be aligned."""
        super().__init__(canvas)
        self.is_polygon_mode = False
        self.is_marking = False
        self.drags_diagonal = True
        """Whether a drag is the diagonal of a rectangle with an assumed direction, or one side.

        A wrong direction biases the area, which an audit finds only if it assumes none.
        """
        self.is_enabled = True
        """Whether input has an effect."""
        self._find_roofs = find_roofs
        self._outlines: Outlines = []
        self._active: shapely.Geometry | None = None
        self._has_handles = False
        self._drag: _Drag | None = None
        self._last_click = QPoint()
        self._cursor: tuple[QPoint, shapely.Point] | None = None
        self._last_copy: tuple[QPoint, shapely.Geometry, shapely.Geometry] | None = None
        """The cursor at the last `repeat`, and the last two outlines of that row."""

    def set_outlines(
        self, outlines: Outlines, active: shapely.Geometry | None, has_handles: bool
    ) -> None:
        """`repeat` copies the `active` one of `outlines`. If it `has_handles`, its corners move."""
        self._outlines, self._active = outlines, active
        self._has_handles = has_handles and active is not None
        handles = shapely.extract_unique_points(active) if self._has_handles else None
        self.map.highlight("handles", handles, _HANDLE_COLOUR, width=4)

    def repeat(self, is_filling: bool = False) -> None:
        """Copy the active outline to the cursor.

        After a copy, the row continues at its spacing: by one more if the cursor has not moved, or
        up to the cursor if `is_filling`.
        """
        if not (self.is_enabled and self._cursor and (source := self._active)) or self.corners:
            return
        position, target = self._cursor
        copies = [shapes.move_outline(source, source.centroid, target)]
        if self._last_copy and self._last_copy[2] == source:
            last_position, previous = self._last_copy[0], self._last_copy[1].centroid
            if (position - last_position).manhattanLength() < _CLICK_PIXELS:
                copies = [shapes.move_outline(source, previous, source.centroid)]
            elif is_filling:
                spacing_m = shapes.compute_distance_m(previous, source.centroid)
                copies = shapes.repeat_outline(source, target, spacing_m)
        if copies[0].intersection(source).area < source.area / 2:
            self._last_copy = position, [source, *copies][-2], copies[-1]
            self.copied.emit(copies)

    def canvasPressEvent(self, event: QgsMapMouseEvent) -> None:
        self._drag = None
        self.map.widget.setFocus()
        is_idle = self.is_enabled and not self.corners
        if (
            is_idle
            and event.button() == Qt.MouseButton.LeftButton
            and (point := self.get_point(event))
        ):
            self._drag = self._begin_drag(event.pixelPoint(), point)

    def canvasMoveEvent(self, event: QgsMapMouseEvent) -> None:
        if point := self.get_point(event):
            self._cursor = event.pixelPoint(), point
            if self._drag and self._update_drag(self._drag, event):
                self.show_preview(self._drag.build_shape(point))
        super().canvasMoveEvent(event)

    def canvasReleaseEvent(self, event: QgsMapMouseEvent) -> None:
        drag, self._drag = self._drag, None
        if not (self.is_enabled and (point := self.get_point(event))):
            return
        self._cursor = event.pixelPoint(), point
        if event.button() == Qt.MouseButton.RightButton:
            self.finish() if self.corners else self.right_clicked.emit(point)
        elif event.button() != Qt.MouseButton.LeftButton:
            return
        elif drag and self._update_drag(drag, event):
            self._end_drag(drag, point)
        elif self.is_marking:
            self.marked.emit(point)
        elif drag and drag.outline and self._find_outline(event.pixelPoint(), point):
            self.picked.emit(point)
        else:
            self._add_corner(event.pixelPoint(), point)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() == Qt.Key.Key_Escape:
            self._drag = None
            self.clear()
            self.escaped.emit()
        elif event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self.close_requested.emit()
        elif event.key() == Qt.Key.Key_Delete:
            self.delete_requested.emit()
            event.ignore()  # or QGIS would also delete the selected features

    def activate(self) -> None:
        """Restore the unfinished polygon, which persists while another tool is active."""
        super().activate()
        self.set_corners(self.corners)

    def build_polygon(self, corners: list[shapely.Point]) -> shapely.Polygon:
        if len(corners) == 3 and not self.is_polygon_mode:
            return shapes.build_rectangle(*corners)
        return super().build_polygon(corners)

    def _add_corner(self, position: QPoint, point: shapely.Point) -> None:
        step, self._last_click = position - self._last_click, position
        if self.corners and step.manhattanLength() < _CLICK_PIXELS:
            return
        self.set_corners([*self.corners, point])
        if len(self.corners) == 3 and not self.is_polygon_mode:
            self.finish()

    def _begin_drag(self, position: QPoint, point: shapely.Point) -> _Drag:
        if not self.is_marking:
            active = self._active
            if active and self._has_handles and (corner := self._find_corner(position)):
                return _Drag(position, partial(shapes.move_corner, active, corner), active)
            if outline := self._find_outline(position, point):
                return _Drag(position, partial(shapes.move_outline, outline, point), outline)
        if not self.drags_diagonal:
            return _Drag(position, lambda end: self.build_polygon([point, end]), first_corner=point)
        direction = shapes.choose_direction(point, self._outlines, self._find_roofs(point))
        return _Drag(position, partial(shapes.build_aligned_rectangle, point, direction=direction))

    def _update_drag(self, drag: _Drag, event: QgsMapMouseEvent) -> bool:
        """Return whether the cursor has been far enough from the press for it to be no click."""
        threshold = _CLICK_PIXELS if drag.outline else _DRAG_PIXELS
        drag.is_started |= (event.pixelPoint() - drag.start).manhattanLength() >= threshold
        return drag.is_started

    def _end_drag(self, drag: _Drag, point: shapely.Point) -> None:
        self.show_preview(None)
        shape = drag.build_shape(point)
        if drag.outline:
            self.edited.emit(drag.outline, shape)
        elif drag.first_corner:
            self.set_corners([drag.first_corner, point])
        elif compute_area_m2(shape) >= MIN_TRACE_M2:
            (self.marked if self.is_marking else self.drawn).emit(shape)

    def _find_corner(self, position: QPoint) -> shapely.Point | None:
        """Return the corner of the active outline whose handle is at `position`."""
        corners = shapely.extract_unique_points(self._active)
        pixels = shapely.get_parts(self.map.to_pixels(corners))
        distances = shapely.distance(pixels, shapely.Point(position.x(), position.y()))
        return corners.geoms[distances.argmin()] if distances.min() <= _HANDLE_PIXELS else None

    def _find_outline(self, position: QPoint, point: shapely.Point) -> shapely.Geometry | None:
        """Return the smallest outline around `point`, unless `position` is on its edge."""
        around = [outline for outline in self._outlines if outline.contains(point)]
        if not around:
            return None
        outline = min(around, key=shapely.area)
        distance = self.map.to_pixels(outline).boundary.distance(
            shapely.Point(position.x(), position.y())
        )
        is_picked = self._has_handles and outline == self._active
        return outline if is_picked or distance > _EDGE_PIXELS else None
