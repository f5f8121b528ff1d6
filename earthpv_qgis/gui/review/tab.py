"""The Review tab: draw a review, and start and stop the rating of its roofs and blocks."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from qgis.core import QgsSettings
from qgis.PyQt.QtCore import Qt
from qgis.PyQt.QtGui import QHideEvent, QShowEvent
from qgis.PyQt.QtWidgets import QCheckBox, QWidget

from ...core.enums import Design
from ...core.errors import EarthPVError
from ...core.imagery_source import ImagerySource, Route
from ...osm.josm_imagery import JosmImagery
from ...provider.i18n import tr
from ...study.pipeline import draw_study_review
from ...study.practice_roofs import (
    PracticeRoof,
    is_new_reviewer,
    select_check_roofs,
    select_practice_roofs,
)
from ...study.reviews import list_review_directories, list_reviews
from ...survey.create import describe_unit_counts
from ...survey.gallery_session import GALLERY_QUEUE_TYPES, GallerySession
from ...survey.marks import describe_pending_marks
from ...survey.rating_queue import QueueType
from ...survey.repository import Review
from ...survey.results import ReviewResults, list_review_warnings, refresh_results
from ...survey.session import ReviewSession, end_session
from ...survey.settings import ReviewDocument
from ...survey.visits import select_latest_visit
from .. import widgets as w
from ..imagery_chooser import open_imagery_chooser
from ..jobs import try_call
from ..study_layers import MODEL_LAYERS
from ..team.import_wizard import ImportWizard
from ..workspace import Workspace
from .baseline_imagery import BaselineImagery
from .draw_dialog import DrawContext, DrawDialog
from .gallery_panel import GalleryPanel
from .imagery_age_box import ImageryAgeBox
from .osm_panel import OsmPanel
from .practice_panel import PracticePanel
from .rating_panel import RatingPanel
from .review_map import ReviewMap
from .review_menu import ReviewMenu

ONE_AT_A_TIME_SETTING = "earthpv/one_roof_at_a_time"
_BLINDED_LAYERS = (*MODEL_LAYERS, "pv", "points", "quadrats")
"""Layers that would bias the reviewer or reveal the control roofs."""


def _list_routes(source: ImagerySource) -> set[Route]:
    """Return the route of `source`, and OpenStreetMap if it may be traced in an editor too."""
    is_in_editor = bool(source.editor_id) or JosmImagery(source).is_loadable
    is_permitted = source.licence_class is not None and source.may_trace_into_osm
    return {source.route, Route.OPENSTREETMAP} if is_permitted and is_in_editor else {source.route}


def _store_one_at_a_time(is_checked: bool) -> None:
    QgsSettings().setValue(ONE_AT_A_TIME_SETTING, is_checked)


class ReviewTab(QWidget):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self.import_wizard = ImportWizard(self, workspace)
        self._active_session: ReviewSession | None = None
        self._sources: Sequence[ImagerySource] = ()
        self.map = ReviewMap(workspace)
        self.renderer = self.map.renderer
        self._date_corrections: dict[Path, dict[tuple[str, str], str]] = {}
        """`ReviewSession.date_corrections` by review directory, kept between sessions."""
        self._practised_reviewers: set[str] = set()
        self.reviews = w.make_combo({})
        self.reviewer = w.make_line_edit(workspace.author_edit.text(), tr("Your name"))
        workspace.author_edit.textChanged.connect(self._set_reviewer_name)
        self.imagery = w.make_label()
        self.route = w.make_combo({})
        self.baseline = BaselineImagery(workspace)
        queues = {
            tr("Roofs, second looks and blocks"): QueueType.OPEN,
            tr("The audit"): QueueType.AUDIT,
            tr("Only the blocks"): QueueType.BLOCKS,
            tr("Second looks"): QueueType.SECOND,
            tr("Second looks, at my own roofs too"): QueueType.OWN,
            tr("Yeses that are not traced"): QueueType.UNTRACED,
            tr("Yeses without an earlier state"): QueueType.UNMARKED,
            tr("All roofs that I have not seen"): QueueType.ALL,
        }
        self.queue = w.make_combo({text: queue.value for text, queue in queues.items()})
        self.one_at_a_time = QCheckBox(tr("One roof at a time"))
        self.one_at_a_time.setToolTip(tr("Without the gallery. That takes longer."))
        self.one_at_a_time.setChecked(QgsSettings().value(ONE_AT_A_TIME_SETTING, False, bool))
        self.one_at_a_time.clicked.connect(_store_one_at_a_time)
        self.start = w.make_button(tr("Start"), self.toggle_session)
        self.status = w.make_label()
        self.rating_panel = RatingPanel(workspace, self, self.baseline, self.map)
        self.gallery = GalleryPanel(workspace, self, self.renderer, self.rating_panel)
        self.osm_panel = OsmPanel(workspace, self)
        for panel in (self.rating_panel, self.osm_panel):
            panel.audit_requested.connect(partial(self.select_queue, QueueType.AUDIT))
        self.practice = PracticePanel(workspace, self, self.renderer)
        self.practice.finished.connect(self._end_practice)
        draw = w.make_button(tr("Draw…"), self.open_draw_form)
        tooltip = tr("Copy a review or queue into the study.")
        copy = w.make_button(tr("Copy in…"), self.import_wizard.choose_directory, tooltip)
        add_buttons = w.make_panel(w.hbox(draw, copy))
        self.imagery_age = ImageryAgeBox(workspace, self.reviews)
        choose_imagery = w.make_button(tr("Choose…"), lambda: open_imagery_chooser(self, workspace))
        self._form = w.make_form(
            (tr("Imagery"), w.hbox(self.imagery, choose_imagery, stretch_first=True)),
            (tr("Trace"), self.route),
            (tr("Earlier"), self.baseline),
            (tr("Reviewer"), self.reviewer),
            (tr("Show"), self.queue),
            ("", self.one_at_a_time),
        )
        review_row = w.hbox(self.reviews, add_buttons, stretch_first=True)
        self.settings_panel = w.make_panel(review_row, self._form, self.imagery_age)
        self.menu = ReviewMenu(workspace, self.reviews, self.import_wizard)
        self.menu.revisit_created.connect(self._show_new_review)
        panels = self.practice, self.gallery, self.rating_panel, self.osm_panel
        layout = w.vbox(self.settings_panel, self.start, *panels, self.status, None, self.menu)
        for panel in (self.practice, self.gallery):
            layout.setStretchFactor(panel, 1)
        self.setLayout(layout)
        if (owner := workspace.study.package_owner) is not None:
            self.reviewer.setText(owner)
            self.reviewer.setReadOnly(True)
            add_buttons.hide()
        self.reviewer.textChanged.connect(self._publish_reviewer_name)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        workspace.results_changed.connect(self.load_reviews)
        workspace.review_added.connect(self.load_reviews)
        workspace.review_tab_requested.connect(self.open_draw_form)
        workspace.blocks_requested.connect(partial(self.open_draw_form, only_blocks=True))
        workspace.queue_requested.connect(self.select_queue)
        workspace.quadrats_changed.connect(self._load_sources)
        workspace.closing.connect(self._dispose)
        for box in (self.reviews, self.route, self.queue):
            box.currentIndexChanged.connect(lambda _: self._update_controls())
        self._update_controls()

    @property
    def session(self) -> ReviewSession | None:
        return self.rating_panel.state.session or self.osm_panel.session

    def load_reviews(self, selected: Path | None = None) -> None:
        def show_reviews(reviews: list[Review]) -> None:
            current = str(selected or self.reviews.currentData())
            names = {
                Design.CAPACITY: tr("capacity sample"),
                Design.BLOCKS: tr("block sample"),
                Design.CELLS: tr("random cells"),
                Design.QUEUE: tr("second opinion"),
            }
            self.reviews.clear()
            latest = [review.directory for review in select_latest_visit(reviews)]
            for review in reviews[::-1]:
                description = tr("revisit") if review.visit > 1 else names[review.design]
                if review.directory not in latest:
                    description = tr("an earlier year")
                count = review.settings.roof_count or review.settings.block_count
                text = f"{review.directory.name}: {description}, {count:,}"
                self.reviews.addItem(text, str(review.directory))
            self.reviews.setCurrentIndex(max(self.reviews.findData(current), 0))
            self._update_controls()

        self.workspace.jobs.submit_edit(partial(list_reviews, self.workspace.study), show_reviews)

    def draw_sample(self, design: str, count: int, seed: int, **block_options: Any) -> None:
        """Draw a review. `draw_study_review` defines the arguments."""

        def on_finished(result: tuple[Path, ReviewDocument]) -> None:
            directory, settings = result
            newest = settings.get("later_waves", [settings])[-1]
            text = tr("The review has {0}. Enter your name and press Start.")
            if not self._sources:
                text = tr("The review has {0}. Now choose its imagery, or order some with Export.")
            if margin := count and newest.get("expected_margin"):
                text += " " + tr("The new ones alone should fix the panel area to ±{1:.0%}.")
            counts = describe_unit_counts(settings["roofs"], settings.get("blocks", 0))
            self._show_new_review(directory, text.format(counts, margin))

        study = self.workspace.study
        draw = partial(draw_study_review, study, Design(design), count, seed, **block_options)
        self.workspace.jobs.start_task(
            tr("Drawing the review"),
            draw,
            on_finished,
            outputs=list_review_directories(study),
        )

    def _show_new_review(self, directory: Path, message: str) -> None:
        self.select_queue(QueueType.OPEN, directory)
        self.workspace.results_changed.emit()
        self.workspace.refresh()
        self.workspace.show_message(message)

    def toggle_session(self) -> None:
        """Stop the session, or start one on the selected route, or first ask for imagery."""
        if self._active_session:
            self._stop_session()
            return
        self._load_sources()
        route = Route(self.route.currentData() or Route.QGIS)
        if (source := self._get_source(route)) is None:
            open_imagery_chooser(self, self.workspace)
            return
        is_in_qgis = route is Route.QGIS
        try:
            baseline_date = self.baseline.prepare_layer() if is_in_qgis else ""
        except EarthPVError as error:
            self.workspace.jobs.failed.emit(error)
            return
        study = self.workspace.study
        reviewer = self.reviewer.text()
        imagery = source.name, source.capture_date
        queue = QueueType(self.queue.currentData())
        may_practise = is_in_qgis and reviewer not in self._practised_reviewers
        # A page shows one date, so it cannot ask for the earlier state of its noes.
        is_single = self.one_at_a_time.isChecked() or (
            baseline_date and self.baseline.include_negatives.isChecked()
        )
        uses_gallery = is_in_qgis and queue in GALLERY_QUEUE_TYPES and not is_single
        page_size = self.gallery.view.page_size

        def open_session(directory: Path) -> tuple[ReviewSession, list[PracticeRoof]]:
            is_new = may_practise and is_new_reviewer(study, reviewer)
            arguments = directory, reviewer, *imagery, queue, baseline_date
            if uses_gallery:
                roofs = [(roof.outline, roof.neighbours) for roof in select_check_roofs(study)]
                session: ReviewSession = GallerySession(*arguments, page_size, roofs)
            else:
                session = ReviewSession(*arguments)
            return session, select_practice_roofs(study) if is_new else []

        if directory := self.reviews.currentData():
            task = partial(open_session, Path(directory))
            start = partial(self._start_session, None if is_in_qgis else source)
            self.workspace.jobs.submit_edit(task, lambda result: start(*result))

    def showEvent(self, event: QShowEvent) -> None:
        """Reload the reviews, because a Processing algorithm may have added one."""
        if not self._active_session:
            self.load_reviews()

    def hideEvent(self, event: QHideEvent) -> None:
        """Stop the session, so that key presses cannot rate roofs while the tab is hidden."""
        if self._active_session and not event.spontaneous():
            self._stop_session()

    def _load_sources(self) -> None:
        """List the study's imagery sources, and offer the routes that their licences permit."""
        self.baseline.refresh_sources()
        self._sources = self.workspace.study.read_settings().imagery_sources
        self.imagery.setText(", ".join(source.name for source in self._sources) or tr("None yet"))
        texts = {Route.QGIS: tr("Here in QGIS"), Route.OPENSTREETMAP: tr("Into OpenStreetMap")}
        routes = {route.value: text for route, text in texts.items() if self._get_source(route)}
        w.set_combo_items(self.route, routes)
        self._update_controls()

    def _get_source(self, route: Route) -> ImagerySource | None:
        """Return the preferred source that may be traced on `route`."""
        return next((each for each in self._sources if route in _list_routes(each)), None)

    def _start_session(
        self, osm_source: ImagerySource | None, session: ReviewSession, practice: list[PracticeRoof]
    ) -> None:
        self._active_session = session
        if not self.isVisible():
            self._stop_session()
            return
        # The unit's overlay shows the footprints that matter.
        self.workspace.layers.hide_layers("review", (*_BLINDED_LAYERS, "buildings"))
        session.date_corrections = self._date_corrections.setdefault(session.review.directory, {})
        if osm_source:
            self.osm_panel.set_session(session, osm_source)
        elif practice:
            self.practice.start_practice(practice, session.review.label)
        else:
            self.rating_panel.set_session(session)
        self._update_controls()
        self.setFocus()

    def _end_practice(self) -> None:
        self._practised_reviewers.add(self.reviewer.text())
        self.practice.end_practice()
        self.rating_panel.set_session(self._active_session)
        self.setFocus()

    def _stop_session(self) -> None:
        workspace = self.workspace
        session = self._active_session
        self._active_session = None
        self.practice.end_practice()
        self.rating_panel.set_session(None)
        self.osm_panel.set_session(None, None)
        self.baseline.unload_layer()
        self.map.restore()
        workspace.layers.hide_layers("review", ())
        self._update_controls()

        def end_and_refresh(directory: Path, reviewer: str) -> ReviewResults | None:
            end_session(directory, reviewer)
            return refresh_results(directory)  # also rewrites second-look.csv

        def show_warnings(results: ReviewResults | None) -> None:
            if not results:
                return
            # Marks are pending after every session, and the pull box shows their count.
            pending_text = describe_pending_marks(results.get("unpulled_marks", 0))
            for warning in list_review_warnings(results):
                if warning != pending_text:
                    workspace.show_message(warning, warning=True)

        if session:
            task = partial(end_and_refresh, session.review.directory, session.reviewer)
            workspace.jobs.submit_edit(task, show_warnings, [session.review.directory])
        workspace.refresh()

    def _dispose(self) -> None:
        self.workspace.author_edit.textChanged.disconnect(self._set_reviewer_name)
        self.workspace.author_edit.setEnabled(True)
        self.baseline.dispose()
        self.map.restore()
        if session := self._active_session:
            try_call(self.rating_panel.state.save_draft)
            self._active_session = self.rating_panel.state.session = None
            self.workspace.layers.hide_layers("review", ())
            end = partial(end_session, session.review.directory, session.reviewer)
            self.workspace.jobs.submit_edit(end, lambda _: None)

    def _set_reviewer_name(self, name: str) -> None:
        if name != self.reviewer.text() and not self.reviewer.isReadOnly():
            self.reviewer.setText(name)

    def _publish_reviewer_name(self, name: str) -> None:
        if name != self.workspace.author_edit.text():
            self.workspace.author_edit.setText(name)

    def _update_controls(self) -> None:
        is_idle = self._active_session is None
        has_review = self.reviews.count() > 0
        self.menu.setVisible(is_idle and self.workspace.study.package_owner is None)
        self.settings_panel.setVisible(is_idle)
        self.status.setVisible(is_idle)
        self.workspace.is_reviewing = not is_idle
        self.workspace.author_edit.setEnabled(is_idle)
        is_in_osm = self.route.currentData() == Route.OPENSTREETMAP.value
        for field, is_shown in (self.route, self.route.count() > 1), (self.baseline, not is_in_osm):
            field.setVisible(is_shown)
            self._form.labelForField(field).setVisible(is_shown)
        start_text = tr("Start") if self._sources else tr("Choose imagery…")
        self.start.setText(start_text if is_idle else tr("Stop"))
        self.start.setEnabled(has_review or not self._sources)
        self.menu.setEnabled(has_review)
        if not self._sources:
            text = tr(
                "Choose the imagery on which panels are traced: an orthophoto, or "
                "OpenStreetMap's. Its licence decides how you work.\n\nTo buy imagery instead, "
                "draw a block sample first. Export then writes the order for the vendor."
            )
        elif has_review and self.queue.currentData() == QueueType.AUDIT.value:
            text = tr(
                "The auditor is your most careful person, and has not rated these roofs. They "
                "measure a few of the yeses again, without seeing anyone's traces. Enter their "
                "name as the reviewer, and press Start."
            )
        elif has_review and is_in_osm:
            text = tr(
                "Panels are traced into OpenStreetMap. Start opens each roof in JOSM or your "
                "browser, and EarthPV measures what you upload."
            )
        elif has_review:
            text = tr("Every verdict is stored at once, and Start resumes where you stopped.")
        else:
            text = tr(
                "A review of random roofs gives the total for the whole area. It needs only the "
                "study's buildings: press Draw."
            )
        self.status.setText(text)

    def open_draw_form(self, only_blocks: bool = False) -> None:
        self.workspace.jobs.submit_lookup(
            "draw",
            partial(DrawContext.from_study, self.workspace.study),
            lambda context: DrawDialog(self, context, self.draw_sample, only_blocks).open(),
        )

    def select_queue(self, queue_type: QueueType, directory: Path | None = None) -> None:
        """Stop any session, and prepare one for `queue_type` of the review in `directory`."""
        if self._active_session:
            self._stop_session()
        self.load_reviews(directory)
        self.queue.setCurrentIndex(self.queue.findData(queue_type.value))
        if queue_type is QueueType.AUDIT:
            self.reviewer.setFocus()
            self.reviewer.selectAll()
