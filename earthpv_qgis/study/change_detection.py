"""Detects external changes to a study on a shared or synchronised drive."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from .reviews import list_review_directories
from .study import Study

FileStates = list[tuple[Path, int, int]]


def read_file_states(study: Study, other_paths: Iterable[Path] = ()) -> FileStates:
    """Return the path, size and modification time of `other_paths` and the study's databases."""
    states = []
    in_reviews = [p for each in list_review_directories(study) for p in each.glob("review*.gpkg*")]
    for path in sorted([*study.folder.glob("study*.gpkg*"), *in_reviews, *other_paths]):
        if not path.name.endswith(("-shm", "-journal")):
            with suppress(FileNotFoundError):  # a write-ahead log goes with its last connection
                status = path.stat()
                states.append((path, status.st_size, status.st_mtime_ns))
    return states
