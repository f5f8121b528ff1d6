"""The per-user cache, and directories of derived files in it. Losing it costs only time.

An entry is a directory that is never renamed or rewritten, so Windows' open files do not matter.
Its index file is written last, and marks it complete. Whoever builds or reads an entry holds a
shared lock on it, which prevents its eviction. Lookups and evictions hold the lock of the root.
"""

import json
import os
import secrets
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..core.errors import FormatError
from .atomic_write import acquire_lock
from .disk_space import DiskFullError
from .file_operations import delete_directory, delete_file, use_temporary_directory

CACHE_VARIABLE = "EARTHPV_CACHE"
MAX_CACHE_BYTES = 20 * 10**9
"""Enough for about 100 million footprints."""
MAX_DISK_FRACTION = 0.2
"""The limit on the entries' size, as a fraction of the space that would be free without them."""
MAX_ENTRY_COUNT = 32
_LOCK_FILE = ".lock"
_INDEX_FILE = ".index"
_LOCK_TIMEOUT_S = 30
_CACHE_ERRORS = OSError, sqlite3.Error, DiskFullError


class CacheEntry(NamedTuple):
    directory: Path
    is_hit: bool


def get_cache_directory() -> Path:
    """Return the directory in CACHE_VARIABLE, or else the platform's. It may not exist."""
    home = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    default = Path(home or os.path.expanduser("~/.cache")) / "earthpv"
    return Path(os.environ.get(CACHE_VARIABLE) or default).absolute()


@contextmanager
def open_cache_entry(
    compute_key: Callable[[], str | None], build: Callable[[Path], None]
) -> Iterator[CacheEntry]:
    """Yield a read-only directory that `build` filled, now or earlier for the same key.

    `compute_key` hashes the inputs of `build`; the entry is kept only if they do not change during
    the build. If it returns None, or the cache is read-only or full, the directory is temporary.
    """
    with ExitStack() as stack:
        entry = None
        if key := compute_key():
            with suppress(*_CACHE_ERRORS):
                entry = stack.enter_context(_open_entry(key, compute_key, build))
        if entry is None:
            entry = CacheEntry(stack.enter_context(use_temporary_directory()), is_hit=False)
            build(entry.directory)
        yield entry


@contextmanager
def _open_entry(
    key: str, compute_key: Callable[[], str | None], build: Callable[[Path], None]
) -> Iterator[CacheEntry]:
    root = get_cache_directory() / "entries"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.callback(_evict_entries, root)
        with acquire_lock(root / _LOCK_FILE, _LOCK_TIMEOUT_S):
            cached = next(filter(_is_intact, root.glob(f"{key}-*")), None)
            directory = cached or root / f"{key}-{secrets.token_hex(4)}"
            directory.mkdir(exist_ok=True)
            stack.enter_context(_acquire_shared_lock(directory / _LOCK_FILE))
        if cached:
            os.utime(directory / _INDEX_FILE)
        else:
            _evict_entries(root)
            build(directory)
            if compute_key() == key:
                (directory / _INDEX_FILE).write_text(json.dumps(_list_files(directory)), "ascii")
        try:
            yield CacheEntry(directory, is_hit=bool(cached))
        except FormatError:  # the cause may be a corrupt file here, so the next job rebuilds
            delete_file(directory / _INDEX_FILE)
            raise


@contextmanager
def _acquire_shared_lock(lock_path: Path) -> Iterator[None]:
    """Make `acquire_lock(lock_path)` fail, in any process, until this context exits."""
    with closing(sqlite3.connect(lock_path, check_same_thread=False)) as db:
        db.execute("BEGIN")
        db.execute("SELECT count(*) FROM sqlite_master").fetchall()
        yield


def _list_files(directory: Path) -> dict[str, list[int]]:
    """Return the size and modification time of each data file in `directory`."""
    stats = {path.name: path.stat() for path in directory.glob("[!.]*")}
    return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}


def _is_intact(directory: Path) -> bool:
    """Return whether the entry `directory` is complete, and its files are unchanged since."""
    try:
        return json.loads((directory / _INDEX_FILE).read_bytes()) == _list_files(directory)
    except (OSError, ValueError):
        return False


def _evict_entries(root: Path) -> None:
    """Delete incomplete entries, and the least recently used beyond the limits, unless in use."""
    with suppress(*_CACHE_ERRORS), acquire_lock(root / _LOCK_FILE, _LOCK_TIMEOUT_S):
        directories = list(root.glob("*-*/"))
        intact = list(filter(_is_intact, directories))
        intact.sort(key=lambda path: (path / _INDEX_FILE).stat().st_mtime_ns, reverse=True)
        sizes = {path: sum(size for size, _ in _list_files(path).values()) for path in intact}
        available_bytes = shutil.disk_usage(root).free + sum(sizes.values())
        remaining_bytes = min(MAX_CACHE_BYTES, MAX_DISK_FRACTION * available_bytes)
        kept = set()
        for directory in intact[:MAX_ENTRY_COUNT]:
            if sizes[directory] <= remaining_bytes:
                remaining_bytes -= sizes[directory]
                kept.add(directory)
        for directory in set(directories) - kept:
            with suppress(sqlite3.OperationalError):  # it is in use
                with acquire_lock(directory / _LOCK_FILE):
                    pass
                delete_directory(directory)
