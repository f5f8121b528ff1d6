"""Versions of a person's returned files: their order, and which one holds each subject.

A version is an event. Every rating that is read from the file has the version's content hash as
`source` in its value. Which of these ratings count is derived from the set of versions alone, so
it does not depend on the order of imports and merges.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from typing import Any

from ..core.enums import VersionOrder
from ..core.errors import AmbiguousVersionError
from .model import Event, EventKey, EventKind, EventValue, find_ancestors

EXTERNAL_EDIT_ACTION = "verdict edited"
"""The action of an edit in another program, which leaves the row's `source` as it was."""
ANY_PERSON = ""
"""The reviewer in a blank subject that stands for the same rating by anyone."""
_TIME_STEP = timedelta(microseconds=1)

StandingVersions = Mapping[EventKey, Sequence["FileVersion"]]
"""For each key that a version mentions, the standing version of each file type, newest first."""


@dataclass(frozen=True)
class FileVersion:
    """One state of a file that a person returned."""

    person: str
    """The sender's name, normalized."""
    name: str
    content_hash: str
    saved_at: datetime
    """Orders the versions. It is the time of saving, unless `order` has moved it."""
    file_type: str
    """A version replaces only versions of the same `person` and `file_type`."""
    kind: EventKind = EventKind.VERDICT
    subjects: frozenset[str] = frozenset()
    """The subjects, of events of `kind`, for which the file has a value."""
    blank_subjects: frozenset[str] = frozenset()
    """Those that it lists without a value, and so deletes from the versions that it continues."""
    has_baseline: bool = False
    """Whether it gives any baseline area. If not, it deletes none."""
    order: VersionOrder = VersionOrder.AUTO
    """What the user has declared."""

    @property
    def key(self) -> EventKey:
        return EventKind.FILE_VERSION, f"{self.content_hash}/{self.person}"

    @property
    def sort_key(self) -> tuple[datetime, str]:
        return self.saved_at, self.content_hash

    @property
    def timestamp(self) -> str:
        """`saved_at` in the format of `Event.timestamp`."""
        return self.saved_at.astimezone(timezone.utc).isoformat(timespec="microseconds")

    def is_blank(self, subject: str) -> bool:
        """Return whether the file lists `subject` without a value."""
        wildcard = "/".join([*subject.split("/", 2)[:2], ANY_PERSON])
        is_listed = subject in self.blank_subjects or wildcard in self.blank_subjects
        return is_listed and subject not in self.subjects

    def describe(self) -> str:
        return f"{self.name} (saved {self.saved_at.astimezone():%Y-%m-%d %H:%M:%S})"

    def to_value(self) -> dict[str, Any]:
        return vars(self) | {
            "saved_at": self.timestamp,
            "kind": self.kind.value,
            "subjects": sorted(self.subjects),
            "blank_subjects": sorted(self.blank_subjects),
            "order": self.order.value,
        }

    @classmethod
    def from_value(cls, value: EventValue) -> FileVersion:
        fields: dict[str, Any] = {
            **value,
            "saved_at": datetime.fromisoformat(value["saved_at"]),
            "kind": EventKind(value["kind"]),
            "subjects": frozenset(value["subjects"]),
            "blank_subjects": frozenset(value["blank_subjects"]),
            "order": VersionOrder(value["order"]),
        }
        return cls(**fields)


def get_source(event: Event) -> str:
    """Return the content hash of the file that `event` was read from; empty if there is none."""
    return "" if event.action == EXTERNAL_EDIT_ACTION else event.value.get("source", "")


def read_version(heads: Iterable[Event]) -> FileVersion:
    """Return the version that the `heads` of one key record.

    If copies disagree, the latest declaration holds, or else the earliest time of saving: mail and
    copying only ever make a file look later.
    """
    events = sorted(heads, key=lambda event: (event.timestamp, event.id))
    records = [FileVersion.from_value(event.value) for event in events]
    declared = [record for record in records if record.order is not VersionOrder.AUTO]
    version = declared[-1] if declared else min(records, key=lambda record: record.saved_at)
    return replace(version, subjects=frozenset().union(*(record.subjects for record in records)))


def order_version(
    incoming: FileVersion,
    recorded: Sequence[FileVersion],
    order: VersionOrder = VersionOrder.AUTO,
    content_order: VersionOrder = VersionOrder.AUTO,
) -> FileVersion:
    """Return `incoming` with the `saved_at` and `order` to record.

    `recorded` are the versions that it competes with, and its own record if it has one. `order` is
    the user's answer. `content_order` is OLDER or NEWER if the content looks like an earlier or a
    later state of the newest of them. Raises AmbiguousVersionError if the evidence conflicts.
    """
    known = next((version for version in recorded if version.key == incoming.key), None)
    others = [version for version in recorded if version is not known]
    version = replace(incoming, saved_at=known.saved_at, order=known.order) if known else incoming
    if not others:
        return replace(version, order=order) if order is VersionOrder.NEWER else version
    newest = max(others, key=lambda other: other.sort_key)
    if order is VersionOrder.AUTO:
        is_later = incoming.saved_at > newest.saved_at
        if known:
            is_superseded = known.sort_key < newest.sort_key
            if not (is_superseded and is_later and known.order is not VersionOrder.OLDER):
                return version
            reason = "was replaced by {}, and now comes again with a later time"
        elif incoming.saved_at == newest.saved_at:
            reason = "differs from {}, and has the same time"
        elif content_order is (VersionOrder.OLDER if is_later else VersionOrder.NEWER):
            reason = "is dated {1} {0}, but looks like {2} state of it"
        else:
            return version
        wording = ("after", "an earlier") if is_later else ("before", "a later")
        raise AmbiguousVersionError(
            f"{incoming.describe()} {reason.format(newest.describe(), *wording)}."
        )
    if order is VersionOrder.NEWER:
        version = replace(version, saved_at=max(version.saved_at, newest.saved_at + _TIME_STEP))
    elif order is VersionOrder.OLDER:
        earliest = min(other.saved_at for other in others)
        version = replace(version, saved_at=min(version.saved_at, earliest - _TIME_STEP))
    else:
        version = replace(version, saved_at=incoming.saved_at)
    return replace(version, order=order)


def find_standing_versions(versions: Sequence[FileVersion]) -> StandingVersions:
    """Replay `versions`, which are sorted oldest first."""
    lineages: dict[tuple[str, str], list[dict[str, FileVersion]]] = {}
    for version in versions:
        group = version.person, version.file_type
        lineages[group] = _apply_version(lineages.get(group, []), version)
    standing: dict[EventKey, list[FileVersion]] = {
        (version.kind, subject): [] for version in versions for subject in version.subjects
    }
    for lineage in (each for group_lineages in lineages.values() for each in group_lineages):
        for subject, version in lineage.items():
            standing[version.kind, subject].append(version)
    for holders in standing.values():
        holders.sort(key=lambda version: version.sort_key, reverse=True)
    return standing


def find_continued_subjects(
    versions: Sequence[FileVersion], incoming: FileVersion
) -> dict[str, FileVersion]:
    """Map each subject of the file that `incoming` continues to its version until then.

    `versions` are those of the same person.
    """
    lineages: list[dict[str, FileVersion]] = []
    for version in sorted(versions, key=lambda version: version.sort_key):
        if version.file_type == incoming.file_type and version.sort_key < incoming.sort_key:
            lineages = _apply_version(lineages, version)
    return {s: v for each in _select_continued(lineages, incoming) for s, v in each.items()}


def _select_continued(
    lineages: list[dict[str, FileVersion]], version: FileVersion
) -> list[dict[str, FileVersion]]:
    """Return the `lineages` that `version` shares a value's subject with.

    So a fresh copy of a sheet that is filled in on other rows is another file, and its blank rows
    delete nothing, unless it is declared NEWER and continues no file otherwise.
    """
    if version.order is VersionOrder.SEPARATE:
        return []
    shared = [lineage for lineage in lineages if not version.subjects.isdisjoint(lineage)]
    if shared or version.order is not VersionOrder.NEWER:
        return shared
    return [lineage for lineage in lineages if any(map(version.is_blank, lineage))]


def _apply_version(
    lineages: list[dict[str, FileVersion]], version: FileVersion
) -> list[dict[str, FileVersion]]:
    """Return `lineages`, each of which maps the subjects of one file to their version, updated."""
    selected = _select_continued(lineages, version)
    continued = {s: v for lineage in selected for s, v in lineage.items()}
    others = [
        {s: v for s, v in lineage.items() if s not in version.subjects}
        for lineage in lineages
        if lineage not in selected
    ]
    kept = {s: v for s, v in continued.items() if not version.is_blank(s)}
    return [*others, kept | dict.fromkeys(version.subjects, version)]


def find_outdated_ids(
    events: Sequence[Event], versions: Sequence[FileVersion], standing: StandingVersions
) -> set[str]:
    """Return the ids of one key's `events` that come from a file whose value does not stand."""
    key = events[0].key
    if key not in standing:
        return set()
    sources = {event.id: get_source(event) for event in events}
    recorded = {version.content_hash for version in versions if key[1] in version.subjects}
    replaced = recorded - {version.content_hash for version in standing[key][:1]}
    outdated = [event for event in events if sources[event.id] in replaced]
    # The values of an unrecorded file must not reappear when their replacement is outdated.
    ancestor_ids = find_ancestors(events, outdated)
    unrecorded_ids = {i for i, source in sources.items() if source and source not in recorded}
    return {event.id for event in outdated} | (ancestor_ids & unrecorded_ids)
