"""Detection of a full disk, which GDAL and QGIS do not always report."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..core.errors import Cancelled, InputError

_DISK_FULL_ERRNOS = errno.ENOSPC, errno.EFBIG, errno.EDQUOT
_PROBE_BYTES = 2**20
"""More than a driver writes at once, and so more than a failed write leaves free."""
_DISK_FULL_MESSAGES = "disk is full", "no space left", "file too large", "not enough space"


class DiskFullError(InputError):
    """The disk, a quota or the file system's maximum file size was exhausted."""

    def __init__(self, directory: Path, cause: str) -> None:
        super().__init__(directory, cause)
        self.directory = directory
        self.cause = cause

    def __str__(self) -> str:
        return (
            f"Not enough disk space to write in {self.directory} ({self.cause}). Existing "
            "files are unchanged. Free some space, or choose another drive."
        )


@contextmanager
def translate_disk_full(directory: Path) -> Iterator[None]:
    """Convert any writer's disk-full exception into a DiskFullError for `directory`."""
    try:
        yield
    except Exception as error:
        if cause := _get_disk_full_cause(error):
            raise DiskFullError(directory, cause) from error
        raise


def _get_disk_full_cause(error: Exception) -> str | None:
    if isinstance(error, DiskFullError):
        return error.cause
    if isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS:
        return os.strerror(error.errno)
    return next((text for text in _DISK_FULL_MESSAGES if text in str(error).lower()), None)


@contextmanager
def probe_disk_after_write(staging: Path) -> Iterator[None]:
    """Detect a full disk after a failed write to `staging`, or one that GDAL did not report."""
    try:
        yield
    except Cancelled:
        raise
    except Exception:
        require_disk_space(staging)
        raise
    if any(path.suffix in (".gpkg", ".tif") for path in staging.rglob("*")):
        require_disk_space(staging)


def require_disk_space(directory: Path) -> None:
    """Raise OSError if the largest file in `directory` cannot grow.

    In that case a driver that ignored a write error has left a truncated file.
    """
    files = [path for path in directory.rglob("*") if path.is_file()]
    largest = max(files, key=lambda path: path.stat().st_size, default=None)
    if largest is None:
        return
    with largest.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while file.tell() < size + _PROBE_BYTES:
                file.write(bytes(_PROBE_BYTES // 4))
        finally:
            file.truncate(size)
