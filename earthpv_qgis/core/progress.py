"""Progress reporting, log messages and cancellation, independent of any user interface."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from .errors import Cancelled


@dataclass(frozen=True)
class Progress:
    """The callbacks through which a job reports. The defaults do nothing, and never cancel.

    Parameters
    ----------
    on_fraction : callable, optional
        Gets the fraction done, from 0 to 1.
    say : callable, optional
        Gets each line for a log.
    warn : callable, optional
        Gets each warning.
    is_cancelled : callable, optional
        Once it returns True, the job raises `Cancelled`.
    show : callable, optional
        Gets a status line, which the next one replaces; "" removes it.
    """

    on_fraction: Callable[[float], object] = lambda fraction: None
    say: Callable[[str], object] = lambda message: None
    warn: Callable[[str], object] = lambda message: None
    is_cancelled: Callable[[], bool] = lambda: False
    show: Callable[[str], object] = lambda text: None

    def __repr__(self) -> str:
        return "Progress(...)"

    def check_cancelled(self) -> None:
        """Raise Cancelled if the user has cancelled."""
        if self.is_cancelled():
            raise Cancelled("Cancelled.")

    def report(self, fraction: float) -> None:
        """Report the `fraction` done; raise Cancelled if the user has cancelled."""
        self.check_cancelled()
        self.on_fraction(min(fraction, 1.0))

    def subrange(self, start: float, end: float) -> Progress:
        """Return the Progress of a subtask that spans `start` to `end` of this one."""
        return replace(self, on_fraction=lambda f: self.on_fraction(start + f * (end - start)))

    def without_fraction(self) -> Progress:
        """Return the Progress of a subtask that can be cancelled but does not move the bar."""
        return replace(self, on_fraction=lambda fraction: None)


SILENT = Progress()
