"""Keeps the live estimate up to date on a worker thread, while a panel shows it."""

from functools import partial

from qgis.core import QgsSettings
from qgis.PyQt.QtCore import QObject, QTimer, pyqtSignal
from qgis.PyQt.QtWidgets import QWidget

from ...core.errors import Cancelled, EarthPVError
from ...core.progress import Progress
from ...study.change_detection import FileStates, read_file_states
from ...study.frame_memo import release_frame_memo
from ...study.live_estimate import LiveEstimate, compute_live_estimate
from ...study.study import SETTINGS_FILE, Study
from ..jobs import Job, try_call
from ..workspace import Workspace

_POLL_INTERVAL_MS = 170
_TARGET_KEY = "earthpv/target_margin_percent"
_DEFAULT_TARGET_PERCENT = 10

LiveResult = LiveEstimate | EarthPVError | None


class LiveMonitor(QObject):
    """Polls the study's files, so that a verdict from any source or program renews `result`."""

    changed = pyqtSignal()

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self.result: LiveResult = None
        self.target_percent: int = QgsSettings().value(_TARGET_KEY, _DEFAULT_TARGET_PERCENT, int)
        self.tabs: list[QWidget] = []
        """Nothing is computed unless one of these is visible."""
        self._file_states: FileStates | None = None
        """The state of the files before the last computation began; None forces another."""
        self._job: Job | None = None
        timer = QTimer(self, timeout=self._poll_files)
        timer.start(_POLL_INTERVAL_MS)
        workspace.results_changed.connect(self._invalidate)
        workspace.reviewing_changed.connect(self._discard_result)
        for slot in (timer.stop, self._cancel_job, release_frame_memo):
            workspace.closing.connect(slot)

    @property
    def is_updating(self) -> bool:
        return self._job is not None

    def set_target(self, percent: int) -> None:
        self.target_percent = percent
        QgsSettings().setValue(_TARGET_KEY, percent)
        self._invalidate()

    def _poll_files(self) -> None:
        workspace = self._workspace
        # A task may replace the results, which Windows forbids while they are being read.
        if workspace.is_reviewing or workspace.jobs.oldest_task:
            self._cancel_job()
        elif self._job is None and any(tab.isVisible() for tab in self.tabs):
            read_states = partial(_read_states, workspace.study)
            workspace.jobs.submit_lookup("live files", read_states, self._start_job)

    def _start_job(self, file_states: FileStates) -> None:
        if self._job or file_states == self._file_states or self._workspace.is_reviewing:
            return
        self._file_states = file_states
        self._job = job = Job()
        progress = Progress(is_cancelled=lambda: job.is_cancelled)
        arguments = self._workspace.study, self.target_percent / 100, progress
        compute = partial(try_call, partial(compute_live_estimate, *arguments))
        self._workspace.jobs.submit_lookup("live", compute, self._finish_job, self._report_failure)
        self.changed.emit()

    def _finish_job(self, result: LiveResult) -> None:
        job, self._job = self._job, None
        if isinstance(result, Cancelled) or (job and job.is_cancelled):
            self._invalidate()
        else:
            self.result = result
        self.changed.emit()

    def _report_failure(self, error: Exception) -> None:
        self._finish_job(None)
        self._workspace.jobs.failed.emit(error)

    def _cancel_job(self) -> None:
        if self._job:
            self._job.cancel()

    def _invalidate(self) -> None:
        self._file_states = None

    def _discard_result(self) -> None:
        self._cancel_job()
        self._invalidate()
        self.result = None
        self.changed.emit()


def _read_states(study: Study) -> FileStates:
    return read_file_states(study, [study.folder / SETTINGS_FILE])
