"""Loading of a session's next queue on a worker thread."""

from collections.abc import Callable
from functools import partial

from qgis.PyQt.QtCore import QObject, QTimer

from ...survey.rating_queue import RatingQueue
from ...survey.session import ReviewSession
from ..workspace import Workspace

_DELAY_MS = 250
"""Lets the next view be painted before a worker competes for the interpreter's lock."""


class QueueRefiller(QObject):
    def __init__(
        self, parent: QObject, workspace: Workspace, install_queue: Callable[[RatingQueue], bool]
    ) -> None:
        """`install_queue` returns False if it must be called again later."""
        super().__init__(parent)
        self._jobs = workspace.jobs
        self._install_queue = install_queue
        self._session: ReviewSession | None = None
        self.is_loading = False
        self._timer = QTimer(self, singleShot=True, timeout=self._start_refill)
        workspace.closing.connect(partial(self.set_session, None))

    def set_session(self, session: ReviewSession | None) -> None:
        self._session = session
        self.is_loading = False
        self._timer.stop()

    def schedule_refill(self) -> None:
        """Load the next queue if it is due: at once if the reviewer has nothing else to rate."""
        if self._session and (self._session.pending_count or self._session.page):
            self._timer.start(_DELAY_MS)
        else:
            self._start_refill()

    def _start_refill(self) -> None:
        if (
            (session := self._session)
            and not self.is_loading
            and (load := session.request_refill())
        ):
            self.is_loading = True
            self._jobs.submit_edit(load, partial(self._deliver_queue, session))

    def _deliver_queue(self, session: ReviewSession, queue: RatingQueue) -> None:
        if session is self._session:
            self.is_loading = False
            if not self._install_queue(queue):
                self.is_loading = True
                QTimer.singleShot(_DELAY_MS, partial(self._deliver_queue, session, queue))
