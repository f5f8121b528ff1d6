"""The memo that successive estimates of a study share while only its ratings change."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from threading import Lock

from ..core.memo import Memo
from .pipeline_status import hash_result
from .snapshot import StudySnapshot


@contextmanager
def open_frame_memo(snapshot: StudySnapshot, is_scored: bool) -> Iterator[Memo]:
    """Yield the memo for the roofs and the mapped PV of `snapshot`, to one thread at a time.

    `is_scored` says whether the roofs are the study's scores, or its footprints.
    """

    def hash_results() -> list[str | None]:
        steps = ("training", "scores") if is_scored else ()
        return [hash_result(snapshot.settings, step) for step in steps]

    result_hashes = hash_results()
    roles = "buildings", "area", "candidates"
    files = [(snapshot.settings.get_input(role), snapshot.file_hashes[role]) for role in roles]
    memo, lock = _get_memo(snapshot.settings.directory, snapshot.pv_hash, *files, *result_hashes)
    with lock:
        try:
            yield memo
        finally:
            # Files are not copied, so the key may not describe what was read.
            if snapshot.has_changed_files() or hash_results() != result_hashes:
                memo.clear()


def release_frame_memo() -> None:
    _get_memo.cache_clear()


@lru_cache(1)
def _get_memo(*_key: object) -> tuple[Memo, Lock]:
    return Memo(), Lock()
