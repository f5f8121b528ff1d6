"""A practice page of the gallery for a new reviewer, followed by its true panel outlines."""

from collections.abc import Sequence

import shapely
from qgis.PyQt.QtCore import pyqtSignal
from qgis.PyQt.QtWidgets import QWidget

from ...core.enums import Label, UnitType
from ...labels.roof_attribution import get_yard_m
from ...provider.i18n import tr
from ...study.practice_roofs import PracticeRoof
from ...survey.gallery_layout import fits_gallery
from ...survey.gallery_page import Cell, CellMark, GalleryRoof, Page, PageMarks, lay_out_cells
from ...survey.rating import get_question
from .. import widgets as w
from ..map_imagery import describe_imagery_problem
from ..map_tools import Shortcuts
from ..workspace import Workspace
from .gallery_panel import describe_marking
from .gallery_view import GalleryView
from .view_renderer import ViewRenderer


class PracticePanel(QWidget):
    finished = pyqtSignal()

    def __init__(self, workspace: Workspace, tab: QWidget, renderer: ViewRenderer) -> None:
        super().__init__()
        self.view = view = GalleryView(workspace, renderer, "practice")
        self._panels: dict[GalleryRoof, Sequence[shapely.Geometry]] = {}
        """The true outlines of each roof of the page."""
        self._marks = PageMarks()
        self._is_answered = False
        self.question = w.make_label(bold=True)
        self.answer = w.make_label()
        self.next = w.make_button("", self._advance)
        self.skip = w.make_button(tr("Skip the practice"), self.finished.emit)
        title = w.make_label(tr("Practice. These answers are not stored."))
        buttons = w.hbox(self.next, self.skip)
        self.setLayout(w.vbox(title, self.question, buttons, self.answer, view.preview, margin=0))
        keys = view.create_keys() | {"Space": self.next.click, "Z": self._undo_mark}
        Shortcuts(self, tab, workspace.canvas, keys).retain_focus()
        view.mark_requested.connect(self._toggle_mark)
        self.hide()

    def start_practice(self, roofs: list[PracticeRoof], label: Label) -> None:
        """Show those of `roofs` that fit one page, or finish at once if none does."""
        size = self.view.page_size
        self._panels, self._marks, self._is_answered = {}, PageMarks(), False
        for outline, panels, neighbours in roofs:
            roof = GalleryRoof.from_outline(outline, neighbours, get_yard_m(label))
            if fits_gallery(roof.extent_m, size) and lay_out_cells([*self._panels, roof], size):
                self._panels[roof] = panels
        if not (cells := lay_out_cells(list(self._panels), size)):
            self.finished.emit()
            return
        self.question.setText(tr(get_question(UnitType.ROOF, label)))
        self.answer.setText(describe_marking())
        self.next.setText(tr("The rest have none (Space)"))
        self.show()
        self.view.show_page(Page(cells, size))

    def end_practice(self) -> None:
        self.hide()
        self.view.show_page(None)

    def _toggle_mark(self, cell: Cell, mark: CellMark | None) -> None:
        if not self._is_answered:
            self._marks.toggle_mark(cell.roof, mark)
            self.view.show_marks(self._marks.by_roof)

    def _undo_mark(self) -> None:
        if not self._is_answered and self._marks.undo_mark():
            self.view.show_marks(self._marks.by_roof)

    def _advance(self) -> None:
        if self.view.is_enlarged:
            self.view.set_enlarged(False)
        elif self.view.is_ready and self._is_answered:
            self.finished.emit()
        elif self.view.is_ready and (page := self.view.page):
            self._check_answers(page)

    def _check_answers(self, page: Page) -> None:
        """Show the truth of each roof that has usable imagery."""
        imagery = self.view.list_imagery()
        solutions = {}
        right_count = 0
        for cell, shown in zip(page.cells, imagery, strict=True):
            panels = self._panels[cell.roof]
            if not shown.problem:
                is_right = bool(panels) == (cell.roof in self._marks.by_roof)
                wrong = tr("Missed: it has panels") if panels else tr("It has none")
                solutions[cell.roof] = panels, tr("Right") if is_right else wrong
                right_count += is_right
        text = tr(
            "{0} of {1} right. The green outlines show how to trace: each array whole, also where "
            "it runs onto a neighbour.\n\nIn the review, a marked roof opens for tracing unless "
            "it is measured already. Most pages hold a roof whose answer is known, and a page "
            "that misses one comes back."
        ).format(right_count, len(solutions))
        self.answer.setText(text if solutions else describe_imagery_problem(imagery[0]))
        self.next.setText(tr("Start the review (Space)"))
        self._is_answered = True
        self.view.show_solutions(solutions)
