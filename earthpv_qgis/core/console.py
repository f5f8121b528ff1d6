"""The default reporting of a job that is called from Python: a progress bar, warnings and a log."""

import functools
import inspect
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from .errors import EarthPVWarning
from .progress import Progress

_PACKAGE = __name__.partition(".")[0]
_BAR_DELAY_S = 1.0
"""A job that finishes sooner shows no progress bar."""


def _warn_at_caller(message: str) -> None:
    """Issue `message` as a warning from the first stack frame outside this package."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == _PACKAGE:
        frame = frame.f_back
        level += 1
    warnings.warn(message, EarthPVWarning, stacklevel=level)


CONSOLE = Progress(say=logging.getLogger(_PACKAGE).info, warn=_warn_at_caller)
"""The default `progress` of every job, to which `job` adds a progress bar during the call."""


@contextmanager
def show_progress_bar(title: str, progress: Progress) -> Iterator[Progress]:
    """Yield `progress` with a tqdm bar, in an interactive session. Messages print above it."""
    if not _is_interactive():
        yield progress
        return
    from tqdm import tqdm

    bar_format = "{l_bar}{bar}| {elapsed}, {remaining} left{postfix}"
    # Without smoothing the time left follows the whole run, and not its last uneven step.
    bar = tqdm(
        desc=title, total=1, bar_format=bar_format, delay=_BAR_DELAY_S, miniters=0, smoothing=0
    )
    with bar:

        def update_bar(fraction: float) -> None:
            bar.update(max(fraction - bar.n, 0))

        def write_above_bar(report: Callable[[str], object], message: str) -> None:
            is_shown = bar.format_dict["elapsed"] >= _BAR_DELAY_S
            with tqdm.external_write_mode() if is_shown else nullcontext():
                report(message)

        yield replace(
            progress,
            on_fraction=update_bar,
            show=functools.partial(bar.set_postfix_str, refresh=False),
            say=functools.partial(write_above_bar, progress.say),
            warn=functools.partial(write_above_bar, progress.warn),
        )
        update_bar(1)


def _is_interactive() -> bool:
    """Return True in a terminal or notebook. QGIS has its own bars, and may lack tqdm."""
    if "qgis.core" in sys.modules:
        return False
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
