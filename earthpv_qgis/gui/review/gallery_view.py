"""The widget over the map that displays a gallery page, and reports input on its cells."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import shapely
from qgis.PyQt.QtCore import QEvent, QObject, QPoint, QRectF, Qt, pyqtSignal
from qgis.PyQt.QtGui import QColor, QMouseEvent, QPainter, QPaintEvent, QWheelEvent
from qgis.PyQt.QtWidgets import QSizePolicy, QWidget

from ...provider.i18n import tr
from ...survey.gallery_layout import Size
from ...survey.gallery_page import CELL_LABELS, Cell, CellMark, GalleryRoof, Page
from ...survey.shown_imagery import ImageryProblem, ShownImagery
from .. import widgets as w
from ..workspace import Workspace
from .brightening import LEVEL_COUNT
from .cell_painting import BACKGROUND_COLOUR, CellPicture, paint_caption, paint_mark
from .view_renderer import RenderedView, View, ViewRenderer

MIN_DISPLAY_S = 0.5
"""A page takes its answer only after it has been complete on the screen for this long."""
_MOUSE_MARKS = {
    Qt.MouseButton.LeftButton: CellMark.PANELS,
    Qt.MouseButton.RightButton: CellMark.DOUBT,
}


class GalleryView(QWidget):
    mark_requested = pyqtSignal(object, object)
    """A cell, and the `mark` argument of `PageMarks.toggle_mark`."""
    resized = pyqtSignal()
    imagery_changed = pyqtSignal()

    def __init__(self, workspace: Workspace, renderer: ViewRenderer, client: str) -> None:
        """`client` names this widget's views in `renderer`."""
        super().__init__(workspace.canvas.widget)
        self._renderer = renderer
        self._client = client
        self.page: Page | None = None
        self._upcoming: list[View] = []
        self._marks: Mapping[GalleryRoof, CellMark] = {}
        self._solutions: Mapping[GalleryRoof, tuple[Sequence[shapely.Geometry], str]] = {}
        self._pictures: dict[RenderedView, CellPicture] = {}
        self._displayed_at: float | None = None
        """When the page was first painted with the imagery of all its cells."""
        self._has_outlines = True
        self._brightness_level = self._flip_count = 0
        self.current_cell: Cell | None = None
        """The cell that was last under the mouse, marked, or reached by an arrow key."""
        self.is_enlarged = False
        self.preview = _Preview(self)
        """An enlargement of `current_cell` for the dock, where it covers no other cell."""
        self.setMouseTracking(True)
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.setContextMenuPolicy(Qt.ContextMenuPolicy.PreventContextMenu)
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self.setAttribute(Qt.WidgetAttribute.WA_NoMousePropagation)
        self.hide()
        self.parentWidget().installEventFilter(self)
        renderer.rendered.connect(self._show_imagery)
        workspace.closing.connect(self._dispose)

    @property
    def page_size(self) -> Size:
        return self.parentWidget().width(), self.parentWidget().height()

    @property
    def is_ready(self) -> bool:
        """Whether the reviewer can have seen every cell."""
        if self._displayed_at is None or self.is_enlarged or self.is_loading:
            return False
        return time.monotonic() - self._displayed_at >= MIN_DISPLAY_S

    @property
    def is_loading(self) -> bool:
        return any(shown.problem is ImageryProblem.LOADING for shown in self.list_imagery())

    def create_keys(self) -> dict[str, w.Slot]:
        keys: dict[str, w.Slot] = {label: partial(self._mark_label, label) for label in CELL_LABELS}
        return keys | {
            "F": lambda: self.set_enlarged(not self.is_enlarged),
            "Esc": partial(self.set_enlarged, False),
            "Left": partial(self._move_current_cell, -1),
            "Right": partial(self._move_current_cell, 1),
            "Q": self._flip_source,
            "A": self._cycle_brightness,
            "S": self._toggle_outlines,
            "F5": self._renderer.reload,
        }

    def list_imagery(self) -> list[ShownImagery]:
        """Return what each cell shows."""
        cells = self.page.cells if self.page else ()
        views = (self._renderer.get_view(_make_view(cell, self._flip_count)) for cell in cells)
        loading = ShownImagery(problem=ImageryProblem.LOADING)
        return [view.shown if view else loading for view in views]

    def show_page(self, page: Page | None, upcoming: Sequence[Page] = ()) -> None:
        """Display `page`, or uncover the map if it is None, and prefetch `upcoming`."""
        if page is not self.page:
            self.page = page
            self._marks, self._solutions, self._pictures = {}, {}, {}
            self._displayed_at = self.current_cell = None
            self._has_outlines, self.is_enlarged, self._flip_count = True, False, 0
        self._upcoming = [_make_view(cell) for each in upcoming for cell in each.cells]
        self.setGeometry(self.parentWidget().rect())
        self.setVisible(page is not None)
        self.raise_()
        self._request_views()

    def show_marks(self, marks: Mapping[GalleryRoof, CellMark]) -> None:
        self._marks = marks
        self.update()

    def show_solutions(
        self, solutions: Mapping[GalleryRoof, tuple[Sequence[shapely.Geometry], str]]
    ) -> None:
        """Add each roof's true panel outlines, and a caption."""
        self._solutions, self._pictures = solutions, {}
        self.update()

    def set_enlarged(self, is_enlarged: bool) -> None:
        """Fill the map with `current_cell`, or return to the page."""
        if self.page:
            self.current_cell = self.current_cell or self.page.cells[0]
            self.is_enlarged = is_enlarged
            self._request_views()

    def get_cell_rect(self, cell: Cell) -> QRectF:
        """Return the rectangle of `cell`. The page is scaled until it is planned for a new size."""
        width, height = self.page.size if self.page else self.page_size
        scale = min(self.width() / width, self.height() / height)
        return QRectF(*(scale * value for value in cell.rect))

    def paint_picture(self, painter: QPainter, cell: Cell, rect: QRectF) -> ShownImagery | None:
        """Paint `cell` into `rect`, and return its imagery; None if that is loading."""
        view = self._renderer.get_view(_make_view(cell, self._flip_count))
        enlarged_view = self.is_enlarged and self._renderer.get_view(self._make_enlarged_view(cell))
        if not (view := enlarged_view or view):
            return None
        if view not in self._pictures:
            panels = self._solutions.get(cell.roof, ((), ""))[0]
            self._pictures[view] = CellPicture.from_view(view, cell.roof, panels)
        self._pictures[view].paint(painter, rect, self._has_outlines, self._brightness_level)
        return view.shown

    def paintEvent(self, event: QPaintEvent) -> None:
        painter = QPainter(self)
        painter.fillRect(self.rect(), QColor(BACKGROUND_COLOUR))
        rects = self._get_visible_rects()
        imagery = [self.paint_picture(painter, cell, rect) for cell, rect in rects.items()]
        for (cell, rect), shown in zip(rects.items(), imagery, strict=True):
            paint_mark(painter, rect, cell.label, self._marks.get(cell.roof))
            if caption := _describe_gap(shown) or self._solutions.get(cell.roof, ((), ""))[1]:
                paint_caption(painter, rect, caption)
        if not all(imagery):
            self._displayed_at = None
        elif self._displayed_at is None and not self.is_enlarged:
            self._displayed_at = time.monotonic()

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if (cell := self._find_cell(event.pos())) and cell is not self.current_cell:
            self.current_cell = cell
            self.preview.update()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self.parentWidget().setFocus()
        if (cell := self._find_cell(event.pos())) and (mark := _MOUSE_MARKS.get(event.button())):
            self._request_mark(cell, mark)

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        """Ignore the second click, which would remove the mark of the first."""

    def wheelEvent(self, event: QWheelEvent) -> None:
        self.set_enlarged(event.angleDelta().y() > 0)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Resize:
            self.setGeometry(self.parentWidget().rect())
            self.resized.emit()
        return False

    def _get_visible_rects(self) -> dict[Cell, QRectF]:
        if self.is_enlarged and self.current_cell:
            return {self.current_cell: QRectF(self.rect())}
        return {cell: self.get_cell_rect(cell) for cell in (self.page.cells if self.page else ())}

    def _find_cell(self, position: QPoint) -> Cell | None:
        rects = self._get_visible_rects().items()
        return next((cell for cell, rect in rects if rect.toRect().contains(position)), None)

    def _mark_label(self, label: str) -> None:
        if cell := next((cell for cell in self._get_visible_rects() if cell.label == label), None):
            self._request_mark(cell, None)

    def _request_mark(self, cell: Cell, mark: CellMark | None) -> None:
        self.current_cell = cell
        self.preview.update()
        self.mark_requested.emit(cell, mark)

    def _move_current_cell(self, step: int) -> None:
        if self.page:
            cells = self.page.cells
            index = cells.index(self.current_cell) + step if self.current_cell else 0
            self.current_cell = cells[index % len(cells)]
            self._request_views()

    def _flip_source(self) -> None:
        self._flip_count += 1
        self._displayed_at = None
        self._request_views()

    def _cycle_brightness(self) -> None:
        self._brightness_level = (self._brightness_level + 1) % LEVEL_COUNT
        self._show_imagery()

    def _toggle_outlines(self) -> None:
        self._has_outlines = not self._has_outlines
        self._show_imagery()

    def _make_enlarged_view(self, cell: Cell) -> View:
        return replace(_make_view(cell, self._flip_count), size=(self.width(), self.height()))

    def _request_views(self) -> None:
        cells = self.page.cells if self.page else ()
        visible = [_make_view(cell, self._flip_count) for cell in cells]
        if self.is_enlarged and self.current_cell:
            visible.append(self._make_enlarged_view(self.current_cell))
        self._renderer.set_views(self._client, visible, self._upcoming)
        self._show_imagery()

    def _show_imagery(self) -> None:
        if self.page:
            self.update()
            self.preview.update()
            self.imagery_changed.emit()

    def _dispose(self) -> None:
        self.show_page(None)
        self.parentWidget().removeEventFilter(self)
        self.deleteLater()


class _Preview(QWidget):
    def __init__(self, view: GalleryView) -> None:
        super().__init__()
        self._view = view
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)

    def paintEvent(self, event: QPaintEvent) -> None:
        if cell := self._view.current_cell:
            painter = QPainter(self)
            self._view.paint_picture(painter, cell, QRectF(self.rect()))
            paint_mark(painter, QRectF(self.rect()), cell.label, None)


def _make_view(cell: Cell, flip_count: int = 0) -> View:
    size = cell.rect.width, cell.rect.height
    return View(cell.roof.outline, cell.roof.bounds, size, flip_count=flip_count)


def _describe_gap(shown: ShownImagery | None) -> str:
    if shown is None:
        return tr("Loading…")
    if shown.problem:
        return tr("No usable imagery")
    return tr("Part is missing") if shown.is_partial else ""
