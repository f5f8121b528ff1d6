"""The dock's controls for a gallery page. `RatingPanel` runs their actions on the session."""

from collections.abc import Callable

from qgis.PyQt.QtCore import QTimer
from qgis.PyQt.QtWidgets import QProgressBar, QWidget

from ...core.enums import UnitType
from ...provider.i18n import tr
from ...survey.gallery_page import Cell, CellMark
from ...survey.gallery_session import GallerySession
from ...survey.rating import get_question
from .. import widgets as w
from ..map_imagery import describe_imagery_problem
from ..map_tools import Shortcuts
from ..workspace import Workspace
from .gallery_view import GalleryView
from .rating_panel import RatingPanel, show_progress
from .view_renderer import ViewRenderer

_RESIZE_DELAY_MS = 200
_RESIZE_TOLERANCE = 0.05
"""A smaller relative change of the map's size scales the page, and does not plan it again."""


def describe_marking() -> str:
    return tr(
        "Panels: the roof's key, or a click. Doubt: the key twice, or a right click. F enlarges. "
        "Water heaters, skylights and the neighbours' panels do not count."
    )


class GalleryPanel(QWidget):
    def __init__(
        self, workspace: Workspace, tab: QWidget, renderer: ViewRenderer, rating_panel: RatingPanel
    ) -> None:
        super().__init__()
        self._rating_panel = rating_panel
        self.view = view = GalleryView(workspace, renderer, "gallery")
        self.question = w.make_label(bold=True)
        self.prompt = w.make_label(bold=True)
        self.status = w.make_label()
        self.bar = QProgressBar()
        self.buttons = buttons = {
            "Space": w.make_button(tr("The rest have none (Space)"), self._answer_page),
            "Z": w.make_button(tr("Undo (Z)"), self._undo),
            "[": w.make_button(tr("Previous ([)"), self._go_back, tr("Correct earlier verdicts.")),
        }
        """By their key."""
        controls = self.question, buttons["Space"], w.hbox(buttons["Z"], buttons["["]), self.bar
        texts = self.status, self.prompt, w.make_label(describe_marking())
        self.setLayout(w.vbox(*controls, *texts, view.preview, margin=0))
        keys = view.create_keys() | {key: button.click for key, button in buttons.items()}
        Shortcuts(self, tab, workspace.canvas, keys).retain_focus()
        self._resize_timer = QTimer(self, singleShot=True, timeout=self._apply_page_size)
        view.resized.connect(self._schedule_resize)
        view.mark_requested.connect(self._toggle_mark)
        view.imagery_changed.connect(self._describe_imagery)
        rating_panel.unit_loaded.connect(self._render_page)
        rating_panel.queue_refilled.connect(self._render_page)
        rating_panel.busy_message_changed.connect(self.prompt.setText)
        self.hide()

    @property
    def is_ready(self) -> bool:
        return self.view.is_ready

    @property
    def _session(self) -> GallerySession | None:
        session = self._rating_panel.state.session
        return session if isinstance(session, GallerySession) else None

    def _dispatch(self, action: Callable[[GallerySession], object]) -> None:
        """Run `action` on the session, and then show the page or the unit that is current."""

        def run_action(session: GallerySession) -> None:
            action(session)
            self._rating_panel.state.load_unit()

        if session := self._session:
            self._rating_panel.dispatch(run_action, session)

    def _toggle_mark(self, cell: Cell, mark: CellMark | None) -> None:
        self._dispatch(lambda session: session.toggle_mark(cell, mark))

    def _undo(self) -> None:
        self._dispatch(GallerySession.undo_on_page)

    def _go_back(self) -> None:
        self._dispatch(GallerySession.go_to_previous)

    def _answer_page(self) -> None:
        view = self.view
        if view.is_enlarged:
            view.set_enlarged(False)
        elif view.is_ready:
            imagery = view.list_imagery()
            self._dispatch(lambda session: session.answer_page(imagery))
            self._rating_panel.debounce_space()
        else:
            self.prompt.setText(tr("Not stored. Press Space once you have seen every roof."))

    def _schedule_resize(self) -> None:
        self._resize_timer.start(_RESIZE_DELAY_MS)

    def _apply_page_size(self) -> None:
        if not (session := self._session):
            return
        size = self.view.page_size
        changes = [abs(new - old) / old for new, old in zip(size, session.page_size, strict=True)]
        if max(changes) > _RESIZE_TOLERANCE and session.page:
            self._dispatch(lambda session: session.set_page_size(size))
        elif max(changes) > _RESIZE_TOLERANCE and session.pending_count:
            self._rating_panel.dispatch(session.set_page_size, size)  # the unit stays as it is

    def _render_page(self) -> None:
        session = self._session
        page = session.page if session else None
        if page is not self.view.page:
            self.prompt.clear()
        self._schedule_resize()
        # One panel is hidden before the other is shown, so that the dock keeps its size.
        if page:
            self._rating_panel.hide()
        self.setVisible(page is not None)
        self._rating_panel.setVisible(self._rating_panel.state.session is not None and not page)
        pages = session.planned_pages if session else ()
        self.view.show_page(page, [each for each in pages if each is not page])
        if session and page:
            self.view.show_marks(session.marks.by_roof)
            self.question.setText(tr(get_question(UnitType.ROOF, session.review.label)))
            show_progress(self.bar, session)

    def _describe_imagery(self) -> None:
        imagery = self.view.list_imagery()
        names = dict.fromkeys(shown.name for shown in imagery if not shown.problem)
        problems = dict.fromkeys(describe_imagery_problem(shown) for shown in imagery)
        heading = tr("Imagery: {0}.").format(", ".join(names)) if names else ""
        self.status.setText(" ".join(filter(None, [heading, *problems])))
