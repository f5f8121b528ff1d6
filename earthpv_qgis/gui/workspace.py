"""The state of an open study that all tabs share."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from html import escape
from typing import TypeVar

from qgis.core import Qgis
from qgis.gui import QgisInterface
from qgis.PyQt import sip
from qgis.PyQt.QtCore import QObject, QTimer, pyqtSignal
from qgis.PyQt.QtWidgets import QLineEdit, QWidget

from ..core.errors import EarthPVError
from ..core.imagery_source import ImagerySource
from ..labels.declarations import StudyQuadrat
from ..osm.josm_remote import JosmClient, JosmNotRunning
from ..provider.i18n import tr
from ..provider.network_cache import install_cache_filter
from ..storage.http import run_cancellable
from ..storage.vector_layers import as_layer
from ..study.change_detection import FileStates, read_file_states
from ..study.quadrat_preview import BuildingCounter
from ..study.repository import StudyTransaction
from ..study.study import Study
from . import widgets as w
from .canvas import Canvas
from .imagery_layers import create_imagery_layer, prepare_sources
from .jobs import Callback, JobRunner, Synchronized
from .study_layers import StudyLayers

Result = TypeVar("Result")

_POLL_INTERVAL_MS = 3000
"""How often the study's files are polled for external changes."""


class Workspace(QObject):
    """Workers may read `study`. All other attributes belong to the main thread."""

    study = Synchronized[Study]()
    quadrats_changed = pyqtSignal()
    imagery_changed = pyqtSignal()
    results_changed = pyqtSignal()
    review_added = pyqtSignal(object)
    review_tab_requested = pyqtSignal()
    blocks_requested = pyqtSignal()
    queue_requested = pyqtSignal(object, object)
    """Carries a `QueueType`, and the review's directory or None."""
    team_tab_requested = pyqtSignal()
    run_requested = pyqtSignal()
    quadrat_requested = pyqtSignal(str)
    """Carries the quadrat's name."""
    reviewing_changed = pyqtSignal()
    closing = pyqtSignal()

    def __init__(
        self, iface: QgisInterface, jobs: JobRunner, study: Study, author_edit: QLineEdit
    ) -> None:
        super().__init__()
        self.iface = iface
        self.jobs = jobs
        self.study = study
        self.josm = JosmClient()
        self.canvas = Canvas(iface.mapCanvas())
        self.layers = StudyLayers(study, self.canvas, jobs)
        self.layers.edited.connect(self.refresh)
        self.quadrats: list[StudyQuadrat] = []
        self.building_counts: dict[int, int] = {}
        """The building counts that are known so far, by quadrat id."""
        self.counter: BuildingCounter | None = None
        self._count_request: tuple[BuildingCounter, list[tuple[int, bytes]]] | None = None
        """The arguments of the last count: the counter, and each quadrat's id and WKB."""
        self.author_edit = author_edit
        """The name under which this user's changes are stored."""
        self._is_reviewing = False
        self._imagery_sources: tuple[ImagerySource, ...] = ()
        self._action_messages: list[QWidget] = []
        """Messages with a button, which are removed when the study closes."""
        self._file_states: FileStates = []
        self._poll_timer = QTimer(self, timeout=self._poll_files)
        author_edit.textChanged.connect(self._set_author)
        self._set_author(author_edit.text())

    @property
    def is_reviewing(self) -> bool:
        """Whether a review session is open, during which no tab may show an estimate."""
        return self._is_reviewing

    @is_reviewing.setter
    def is_reviewing(self, is_reviewing: bool) -> None:
        if is_reviewing != self._is_reviewing:
            self._is_reviewing = is_reviewing
            self.reviewing_changed.emit()

    def start(self) -> None:
        install_cache_filter()
        self._poll_timer.start(_POLL_INTERVAL_MS)
        self.reload_inputs()
        self.results_changed.emit()

    def reload_inputs(self) -> None:
        source = self.study.get_input("buildings")
        self.counter = BuildingCounter(as_layer(source)) if source else None
        self.layers.show_study()
        if self.study.read_settings().imagery_sources != self._imagery_sources:
            self.show_imagery()
        self.refresh()

    def show_imagery(self) -> None:
        """Prepare the study's imagery sources on a worker thread, then put them on the map."""
        sources = self._imagery_sources = self.study.read_settings().imagery_sources

        def show(available: list[ImagerySource]) -> None:
            if sources is self._imagery_sources:
                self.jobs.enqueue_steps(partial(self._add_imagery_layers, available))

        if addressed := [source for source in sources if source.address]:
            prepare = partial(prepare_sources, addressed, self.study.folder)
            self.jobs.start_task(tr("Opening the imagery"), prepare, show, show_warnings=True)
        else:
            show([])

    def _add_imagery_layers(self, sources: list[ImagerySource]) -> None:
        layers = []
        for source in sources:
            try:
                layers.append(create_imagery_layer(source, self.study.folder))
            except EarthPVError as error:
                self.show_message(str(error), warning=True, seconds=0)
        self.layers.show_imagery(layers)
        self.imagery_changed.emit()

    def run_transaction(
        self, edit: Callable[[StudyTransaction], Result], callback: Callback[Result] | None = None
    ) -> None:
        """Call `edit` in a transaction of its own on a worker thread, then refresh."""
        database = self.study.database

        def function() -> Result:
            with database.open() as transaction:
                return edit(transaction)

        self.apply_edit(function, callback)

    def apply_edit(
        self, function: Callable[[], Result], callback: Callback[Result] | None = None
    ) -> None:
        """Call `function`, which changes the study, on a worker thread, then refresh."""

        def on_result(result: Result) -> None:
            self.layers.reload()
            self.refresh(partial(callback, result) if callback else None)

        self.jobs.submit_edit(function, on_result)

    def refresh(self, callback: Callable[[], object] | None = None) -> None:
        """Read the quadrats on a worker thread, show them, and then call `callback`."""
        study = self.study

        def show(result: tuple[FileStates, list[StudyQuadrat]]) -> None:
            self._file_states, self.quadrats = result
            self.layers.reload()
            self.quadrats_changed.emit()
            if callback:
                callback()
            self._count_buildings(self.quadrats)

        self.jobs.submit_edit(
            lambda: (read_file_states(study), study.database.read_quadrats()), show
        )

    def _count_buildings(self, quadrats: list[StudyQuadrat]) -> None:
        if self.counter is None:
            return
        request = self.counter, [(quadrat.id, quadrat.boundary.wkb) for quadrat in quadrats]
        if request == self._count_request:
            return
        self._count_request = request

        def show(counts: list[int]) -> None:
            ids = [quadrat.id for quadrat in quadrats]
            self.building_counts = dict(zip(ids, counts, strict=True))
            self.quadrats_changed.emit()

        boundaries = [quadrat.boundary for quadrat in quadrats]
        self.jobs.submit_lookup("counts", partial(self.counter.count_buildings, boundaries), show)

    def show_message(
        self,
        message: str,
        action: tuple[str, w.Slot] | None = None,
        warning: bool = False,
        seconds: int = 8,
    ) -> None:
        bar = self.iface.messageBar()
        item = bar.createMessage("EarthPV", escape(message))
        if action:
            item.layout().addWidget(w.make_button(*action))
            self._action_messages.append(item)
        level = Qgis.MessageLevel.Warning if warning else Qgis.MessageLevel.Success
        bar.pushWidget(item, level, 0 if action else seconds)

    def send_to_josm(
        self, function: Callable[[JosmClient], Result], on_result: Callback[Result] = lambda _: None
    ) -> None:
        def on_error(error: Exception) -> None:
            if isinstance(error, JosmNotRunning) and (path := error.file):
                text = tr("{0} Or open this file in JOSM yourself: {1}").format(error, path.name)
                action = tr("Show the file"), lambda: w.open_path(path.parent)
                self.show_message(text, action, warning=True)
            else:
                self.jobs.failed.emit(error)

        request = partial(run_cancellable, partial(function, self.josm))
        self.jobs.start_task(tr("Sending to JOSM"), request, on_result, on_error)

    def _set_author(self, name: str) -> None:
        self.study = replace(self.study, author=name)

    def _poll_files(self) -> None:
        def compare(file_states: FileStates) -> None:
            if file_states != self._file_states:
                self.refresh()

        if not (self.is_reviewing or self.jobs.running):
            self.jobs.submit_lookup("watch", partial(read_file_states, self.study), compare)

    def close(self) -> None:
        self._poll_timer.stop()
        for item in self._action_messages:
            if not sip.isdeleted(item):
                self.iface.messageBar().popWidget(item)
        self.author_edit.textChanged.disconnect(self._set_author)
        self.closing.emit()
        self.layers.release()
        self.canvas.release()
