"""Progress of a download: bytes, rate and remaining time."""

import time
from collections import deque
from threading import Lock

from ..core.progress import Progress

LOG_INTERVAL_S = 15.0
_RATE_WINDOW_S = 20.0
"""The rate is a moving average over this window, so that a stalled connection shows."""


def format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.0f} MB"


def format_duration(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{seconds:.0f} s"


class DownloadTracker:
    def __init__(self, expected_bytes: float, cell_count: int, progress: Progress) -> None:
        self.bytes = 0
        self._expected_bytes = expected_bytes
        self._cell_count = cell_count
        self._progress = progress
        self._lock = Lock()
        self._start_time = time.monotonic()
        self._last_log_time = self._start_time
        self._fraction = 0.0
        self._recent = deque([(self._start_time, 0)])

    def add_bytes(self, count: int) -> None:
        with self._lock:
            self.bytes += count

    def report_progress(self, built_count: int) -> None:
        # Bytes run ahead of cells, and under cloud fewer are needed than were expected.
        fetched = min(self.bytes / self._expected_bytes, 0.99) if self._expected_bytes else 0
        self._fraction = max(self._fraction, built_count / self._cell_count, fetched)
        self._progress.report(self._fraction)
        now = time.monotonic()
        text = self._format_status(built_count, now)
        self._progress.show(text)
        if now - self._last_log_time >= LOG_INTERVAL_S:
            self._last_log_time = now
            self._progress.say(text)

    def _format_status(self, built_count: int, now: float) -> str:
        self._recent.append((now, self.bytes))
        while len(self._recent) > 2 and now - self._recent[1][0] > _RATE_WINDOW_S:
            self._recent.popleft()
        start_time, start_bytes = self._recent[0]
        megabits_per_s = (self.bytes - start_bytes) * 8e-6 / max(now - start_time, 0.1)
        text = f"{built_count:,} of {self._cell_count:,} cells"
        if self._expected_bytes:  # local scenes cost none
            text += f"; {format_bytes(self.bytes)} of about {format_bytes(self._expected_bytes)}"
            text += f" at {megabits_per_s:,.1f} Mbit/s"
        if self._fraction:
            remaining_s = (now - self._start_time) * (1 / self._fraction - 1)
            text += f"; about {format_duration(remaining_s)} left"
        return f"{text}."
