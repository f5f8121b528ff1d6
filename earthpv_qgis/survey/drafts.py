"""A reviewer's unfinished work on a unit, and its storage. A block can take an hour to trace."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import shapely

from ..core.errors import FormatError
from ..events.model import normalize_person_name
from ..events.store import get_timestamp
from ..geometry.hashing import hash_strings
from ..storage.documents import Document, DocumentFormat
from ..storage.file_operations import delete_file
from .gallery_page import CellMark
from .rating import TEXT_INPUTS, Rating, RatingKey
from .traces import Trace, Traces, read_traces

DRAFT_DIRECTORY = ".drafts"
_STORED_UNDO_STEPS = 10
_DRAFT_FORMAT = DocumentFormat("earthpv-draft", 1, "Delete it.")
_MARKS_FORMAT = DocumentFormat("earthpv-gallery-marks", 1, "Delete it.")
_PENDING_FORMAT = DocumentFormat(
    "earthpv-pending-rating", 1, "Delete it, and rate that unit again."
)


@dataclass(frozen=True)
class Draft:
    """The editable state of one rating."""

    traces: Traces = ()
    corners: list[shapely.Point] = field(default_factory=list)
    """The corners of an outline that is not closed yet."""
    text_inputs: Mapping[str, str] = field(default_factory=dict)
    """The `TEXT_INPUTS` that are not empty."""
    history: Sequence[Traces] = field(default=(), compare=False)
    """The earlier values of `traces`, for undo."""

    @classmethod
    def from_rating(cls, rating: Rating) -> Draft:
        texts = {name: text for name in TEXT_INPUTS if (text := getattr(rating, name))}
        return cls(read_traces(rating), text_inputs=texts)

    @classmethod
    def from_document(cls, document: Document) -> Draft:
        traces = dict(enumerate(map(Trace.from_value, document["traces"])))
        *history, current = (tuple(traces[index] for index in step) for step in document["steps"])
        corners = [shapely.from_wkb(text) for text in document["corners"]]
        return cls(current, corners, dict(document["text_inputs"]), history)

    def to_document(self) -> Document:
        """List each trace once, and the steps of the history as indices into that list."""
        indices: dict[Trace, int] = {}
        steps = [*self.history[-_STORED_UNDO_STEPS:], self.traces]
        return {
            "steps": [[indices.setdefault(each, len(indices)) for each in step] for step in steps],
            "traces": [trace.to_value() for trace in indices],
            "corners": [corner.wkb_hex for corner in self.corners],
            "text_inputs": self.text_inputs,
        }


@dataclass(frozen=True)
class DraftStore:
    """One file per unfinished rating of `reviewer`. Drafts are no events, and are never merged."""

    review_directory: Path
    reviewer: str

    def read_draft(self, key: RatingKey) -> Draft | None:
        """Return the draft of `key`, or None if there is none or its file is damaged."""
        path = self._get_path(key)
        with suppress(FormatError, KeyError, TypeError, ValueError, shapely.errors.ShapelyError):
            return Draft.from_document(_DRAFT_FORMAT.read(path)) if path.exists() else None
        return None

    def write_draft(self, key: RatingKey, draft: Draft | None) -> None:
        """Store `draft`, or delete the draft of `key` if it is None."""
        if draft:
            _DRAFT_FORMAT.write(self._get_path(key), draft.to_document())
        else:
            with suppress(OSError):  # a stored rating must not fail because its draft is locked
                delete_file(self._get_path(key))

    def read_marks(self) -> dict[RatingKey, CellMark]:
        """Return the marks on unanswered gallery pages; none if their file is damaged."""
        path = self._get_path(("marks", 0))
        with suppress(FormatError, KeyError, TypeError, ValueError):
            rows = _MARKS_FORMAT.read(path)["marks"] if path.exists() else []
            return {(unit_id, index): CellMark(mark) for unit_id, index, mark in rows}
        return {}

    def write_marks(self, marks: Mapping[RatingKey, CellMark]) -> None:
        rows = [[*key, mark.value] for key, mark in marks.items()]
        _MARKS_FORMAT.write(self._get_path(("marks", 0)), {"marks": rows})

    def write_pending(self, rating: Rating) -> None:
        """Keep a `rating` that the review's database is too busy to store, and its time."""
        document = {"at": get_timestamp(), "rating": rating.to_value()}
        _PENDING_FORMAT.write(self._get_pending_path(rating.key), document)

    def iter_pending(self) -> Iterator[tuple[Rating, str]]:
        """Yield each rating of `write_pending`, with its timestamp."""
        directory = self.review_directory / DRAFT_DIRECTORY
        for path in sorted(directory.glob(f"{self._get_pending_prefix()}*.json")):
            document = _PENDING_FORMAT.read(path)
            yield Rating.from_value(document["rating"]), document["at"]

    def delete_pending(self, key: RatingKey) -> None:
        with suppress(OSError):  # a remaining file is older than the stored rating, so is ignored
            delete_file(self._get_pending_path(key))

    def _get_pending_prefix(self) -> str:
        return f"pending-{hash_strings([normalize_person_name(self.reviewer)])}-"

    def _get_pending_path(self, key: RatingKey) -> Path:
        path = self._get_path(key)
        return path.with_name(self._get_pending_prefix() + path.name)

    def _get_path(self, key: RatingKey) -> Path:
        name = hash_strings([normalize_person_name(self.reviewer), key[0], str(key[1])])
        return self.review_directory / DRAFT_DIRECTORY / f"{name}.json"
