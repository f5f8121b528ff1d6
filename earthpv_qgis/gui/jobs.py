"""Runs functions on worker threads, and delivers their results on the main thread.

A long job is a task in QGIS's task manager. Edits and lookups take milliseconds and bypass it:
edits must keep their order and survive its Cancel, and lookups must reuse their threads.

A function receives immutable arguments, and returns what the main thread is to change.
"""

import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar, cast

from qgis.core import Qgis, QgsApplication, QgsMessageLog, QgsProject, QgsTask
from qgis.PyQt.QtCore import QObject, Qt, QTimer, pyqtSignal

from ..core.errors import Cancelled, EarthPVError
from ..core.progress import Progress
from ..provider.job_context import create_job_context
from ..provider.layer_release import ReleasedLayers
from ..storage.busy_timeout import use_busy_timeout

Result = TypeVar("Result")
Callback: TypeAlias = Callable[[Result], object]

_LOOKUP_THREADS = 5
_REFRESH_S = 0.1
_BUSY_TIMEOUT_S = 30
"""How long a worker waits for a database that someone else is writing."""
_SWITCH_INTERVAL_S = 0.001
"""Each PyQGIS call releases the GIL, then waits this long for a busy worker. Default: 5 ms."""
_PRIORITY = 1
"""Higher than that of Processing tasks, which may be queued for a thread."""


def try_call(function: Callable[[], Result]) -> Result | EarthPVError:
    """Return the result of `function`, or its EarthPVError for a dialog to show in place."""
    try:
        return function()
    except EarthPVError as error:
        return error


def _release_outputs(
    function: Callable[[], Result], outputs: Iterable[Path]
) -> Callable[[], Result]:
    """Close the layers of `outputs` now, and return `function` followed by reopening them."""
    released = ReleasedLayers(QgsProject.instance(), outputs)

    def call() -> Result:
        try:
            return function()
        finally:
            released.restore()

    return call


class Synchronized(Generic[Result]):
    """An attribute with an immutable value, which threads read and replace under a lock."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name
        self._lock = Lock()

    def __get__(self, instance: object, owner: type) -> Result:
        with self._lock:
            return cast(Result, vars(instance)[self._name])

    def __set__(self, instance: object, value: Result) -> None:
        with self._lock:
            vars(instance)[self._name] = value


class Job:
    """The progress and cancellation state that a worker shares with the main thread."""

    is_cancelled = Synchronized[bool]()
    fraction = Synchronized[float]()
    detail = Synchronized[str]()
    """A line to show beside the bar, such as the bytes downloaded."""

    def __init__(self, title: str = "") -> None:
        self.title = title
        self.fraction = 0
        self.detail = ""
        self._start_time = time.monotonic()
        self.is_cancelled = False

    def cancel(self) -> None:
        self.is_cancelled = True

    @property
    def seconds_left(self) -> float | None:
        """The estimated remaining time; None in the first 2 s or 2% of the job."""
        elapsed, fraction = time.monotonic() - self._start_time, self.fraction
        return elapsed * (1 - fraction) / fraction if elapsed > 2 and fraction > 0.02 else None


class _Task(QgsTask):
    """Represents a long job in the task manager, which shows and cancels it."""

    _unfinished: ClassVar[set["_Task"]] = set()
    """Keeps the Python wrappers alive; the task manager owns only the C++ objects."""

    def __init__(self, job: Job) -> None:
        # Silent, or QGIS's "Task complete" would cover the job's own result on the message bar.
        super().__init__(f"EarthPV: {job.title}", QgsTask.Flag.CanCancel | QgsTask.Flag.Silent)
        self._job = job

    def track_future(self, future: Future[bool]) -> None:
        """Register the task for a running `future`, whose result is True on success."""
        self._future = future
        self._unfinished.add(self)
        manager = QgsApplication.taskManager()
        manager.addTask(self, _PRIORITY)
        # Enlarge the pool by one thread for the task's lifetime, so that it delays no other task.
        manager.threadPool().releaseThread()

    def run(self) -> bool:
        while wait([self._future], _REFRESH_S).not_done:
            self.setProgress(100 * self._job.fraction)
        return self._future.result()

    def finished(self, succeeded: bool) -> None:
        QgsApplication.taskManager().threadPool().reserveThread()
        self._unfinished.discard(self)

    def cancel(self) -> None:
        self._job.cancel()
        super().cancel()


class JobRunner(QObject):
    failed = pyqtSignal(object)
    message_logged = pyqtSignal(str, bool)
    """A message, and whether it is a warning."""
    warning_raised = pyqtSignal(str)
    """A warning that the user must see, from a job that has no log of its own."""
    stepping_changed = pyqtSignal(bool)
    """Whether the queue of `enqueue_steps` has steps."""
    _job_finished = pyqtSignal(object, object)
    """A job, and its optional callback for the main thread."""

    def __init__(self) -> None:
        super().__init__()
        self.running: list[Job] = []
        self._futures: list[Future[bool]] = []
        """The futures of long jobs, including cancelled ones."""
        self._edit_executor = ThreadPoolExecutor(1, "earthpv")
        self._lookup_executor = ThreadPoolExecutor(_LOOKUP_THREADS, "earthpv")
        self._queued_lookups: dict[str, Callable[[], None] | None] = {}
        """The lookup that is queued behind the running one, by key."""
        self._steps: deque[tuple[Job, Callable[[], object]]] = deque()
        self._step_timer = QTimer(self, interval=1, timeout=self._run_next_step)
        self._is_shut_down = False
        self._previous_switch_interval_s = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        self._job_finished.connect(self._deliver_result, Qt.ConnectionType.QueuedConnection)

    @property
    def oldest_task(self) -> Job | None:
        return next((job for job in self.running if job.title), None)

    def start_task(
        self,
        title: str,
        function: Callable[[Progress], Result],
        on_result: Callback[Result],
        on_error: Callback[Exception] | None = None,
        show_warnings: bool = False,
        outputs: Iterable[Path] = (),
    ) -> Job:
        """Run `function` with a progress bar and a Cancel button, in dock and task manager.

        Layers that show one of the `outputs`, or a result under one, are closed while it runs.
        """
        job = self._add_job(title)

        def log_warning(message: str) -> None:
            self.message_logged.emit(message, True)

        progress = Progress(
            on_fraction=lambda fraction: setattr(job, "fraction", fraction),
            say=lambda message: self.message_logged.emit(message, False),
            warn=self.warning_raised.emit if show_warnings else log_warning,
            is_cancelled=lambda: job.is_cancelled,
            show=lambda text: setattr(job, "detail", text),
        )
        call = _release_outputs(partial(create_job_context().run, function, progress), outputs)
        # A new thread, not Qt's: its pool may have none free, and pyproj crashes on a reused one.
        executor = ThreadPoolExecutor(1, "earthpv")
        future = executor.submit(self._run_job, job, call, on_result, on_error or self.failed.emit)
        executor.shutdown(wait=False)
        self._futures = [other for other in self._futures if not other.done()] + [future]
        _Task(job).track_future(future)
        return job

    def submit_edit(
        self,
        function: Callable[[], Result],
        on_result: Callback[Result],
        outputs: Iterable[Path] = (),
    ) -> None:
        """Run a short `function` in submission order, even if the plugin is unloaded first."""
        job = self._add_job()
        call = _release_outputs(function, outputs)
        self._edit_executor.submit(self._run_job, job, call, on_result, self.failed.emit)

    def submit_lookup(
        self,
        key: str,
        function: Callable[[], Result],
        on_result: Callback[Result],
        on_error: Callback[Exception] | None = None,
    ) -> None:
        """Run a read-only `function`. Of the lookups queued under `key`, only the newest runs."""
        if self._is_shut_down:  # widgets follow the project's layers until Qt deletes them
            return
        if key in self._queued_lookups:
            arguments = key, function, on_result, on_error
            self._queued_lookups[key] = partial(self.submit_lookup, *arguments)
            return

        def finish(deliver: Callback[Any], result: object) -> None:
            queued = self._queued_lookups.pop(key, None)
            deliver(result)
            if queued:
                queued()

        self._queued_lookups[key] = None
        deliver, fail = partial(finish, on_result), partial(finish, on_error or self.failed.emit)
        self._lookup_executor.submit(self._run_job, self._add_job(), function, deliver, fail)

    def enqueue_steps(self, *steps: Callable[[], object]) -> None:
        """Run `steps` on the main thread, in order, one per iteration of the event loop."""
        self._steps.extend((self._add_job(), step) for step in steps)
        self._step_timer.start()
        self.stepping_changed.emit(True)

    def cancel_all(self) -> None:
        """Cancel all cancellable jobs, and discard all pending callbacks."""
        for job in self.running:
            job.cancel()
        self.running.clear()
        self._queued_lookups.clear()
        self._steps.clear()
        self._stop_steps()

    def shut_down(self) -> None:
        """Join all workers; QGIS crashes if it exits while one is running."""
        self._is_shut_down = True
        self.cancel_all()
        self._edit_executor.shutdown()
        self._lookup_executor.shutdown(cancel_futures=True)
        wait(self._futures)
        sys.setswitchinterval(self._previous_switch_interval_s)

    def _run_next_step(self) -> None:
        try:
            self._deliver_result(*self._steps.popleft())
        finally:
            if not self._steps:
                self._stop_steps()

    def _stop_steps(self) -> None:
        self._step_timer.stop()
        self.stepping_changed.emit(False)

    def _add_job(self, title: str = "") -> Job:
        job = Job(title)
        self.running.append(job)
        return job

    def _run_job(
        self,
        job: Job,
        function: Callable[[], Result],
        on_result: Callback[Result],
        on_error: Callback[Exception],
    ) -> bool:
        """Call `function` on the current thread, and return True on success."""
        try:
            # Closing QGIS joins the workers, so the jobs that are left then keep the default.
            with nullcontext() if job.is_cancelled else use_busy_timeout(_BUSY_TIMEOUT_S):
                result = function()
        except Cancelled:
            self._job_finished.emit(job, None)
            return False
        except Exception as error:
            details = traceback.format_exc()
            QgsMessageLog.logMessage(details, "EarthPV", Qgis.MessageLevel.Info, False)
            self._job_finished.emit(job, partial(on_error, error))
            return False
        self._job_finished.emit(job, partial(on_result, result))
        return True

    def _deliver_result(self, job: Job, callback: Callable[[], object] | None) -> None:
        if job in self.running:
            self.running.remove(job)
            if callback:
                callback()
