"""The event store in a study's or a review's GeoPackage."""

import json
import secrets
import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field, replace
from datetime import datetime, timezone
from functools import cache

from ..storage.geopackage import add_table, has_table
from .file_versions import FileVersion, find_outdated_ids, find_standing_versions, read_version
from .model import (
    Event,
    EventKey,
    EventKind,
    EventStatus,
    EventValue,
    find_ancestors,
    group_by_key,
    hash_event,
    resolve_statuses,
)

LOG_TABLES = {
    "events": {
        "id": "TEXT NOT NULL UNIQUE",
        **dict.fromkeys(("step", "author", "at", "action", "kind", "subject", "value"), "TEXT"),
        "shape": "BLOB",
        "supersedes": "TEXT",
        "import_id": "TEXT",
        "standing": "INTEGER",
    },
    "imports": {
        "source": "TEXT",
        "whose": "TEXT",
        "id": "TEXT UNIQUE",
        "at": "TEXT",
        "undone": "BOOLEAN",
    },
}
_KINDS = {kind.value: kind for kind in EventKind}
_KIND = Event._fields.index("kind")
"""The index of the one column that is stored as text and read as an enum."""
_SELECT = (
    "SELECT id, step, author, at, action, kind, subject, value, shape, supersedes FROM events "
)
IS_CURRENT_SQL = f"standing = {EventStatus.CURRENT:d} AND value IS NOT NULL"
"""The SQL condition for an event that holds its key's current value."""
_CONFLICTING = f"{EventStatus.CONFLICTING:d}"
# A batch allocation survives an undo, since other reviewers' ratings may depend on it.
_UNDONE = "import_id IN (SELECT id FROM imports WHERE undone) AND kind != 'cut'"


def generate_id() -> str:
    return secrets.token_hex(8)


def get_timestamp() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


@dataclass(frozen=True)
class ImportRecord:
    """One import into this copy of the log. Undoing it does not affect other copies."""

    source: str
    sender: str = ""
    id: str = field(default_factory=generate_id)
    timestamp: str = field(default_factory=get_timestamp)
    is_undone: bool = False


class EventStore:
    """Access to the event log within one transaction, which is one step of the history."""

    def __init__(self, db: sqlite3.Connection, author: str = "") -> None:
        self._db = db
        self.author = " ".join(author.split())
        self.step_id = generate_id()
        self.active_import: ImportRecord | None = None
        """While set, new events belong to this import and can be undone together."""
        self.dirty_keys: set[EventKey] = set()
        """The keys whose projections are out of date."""
        self.unlisted_events: list[Event] = []
        """New events that the `history` table does not list yet."""
        self._current_cache: dict[EventKind, dict[str, Event]] = {}
        """The results of `get_all_current`, kept up to date or dropped as events are written."""
        self._read_version = cache(read_version)

    def get_ids(self) -> set[str]:
        return {event_id for (event_id,) in self._db.execute("SELECT id FROM events")}

    def count_events(self) -> int:
        return self._db.execute("SELECT count(*) FROM events").fetchone()[0]

    @staticmethod
    def exists(db: sqlite3.Connection) -> bool:
        return has_table(db, "events")

    @staticmethod
    def create_tables(db: sqlite3.Connection) -> None:
        for table, columns in LOG_TABLES.items():
            add_table(db, table, ", ".join(map(" ".join, columns.items())))
        db.execute("CREATE INDEX events_by_thing ON events (kind, subject)")
        db.execute(
            f"CREATE INDEX events_in_conflict ON events (kind) WHERE standing = {_CONFLICTING}"
        )

    def write(
        self,
        key: EventKey,
        value: EventValue | None,
        action: str = "",
        shape: bytes | None = None,
        timestamp: str = "",
        author: str = "",
        supersedes: str | None = None,
    ) -> Event:
        """Append an event that supersedes the heads of `key`. A `value` of None is a removal.

        A file's event may state what it `supersedes`. `record_file_version` then resolves `key`.
        """
        kind, subject = key
        current = self._current_cache.get(kind) if supersedes is None else None
        if supersedes is None:
            heads = self._db.execute(
                "UPDATE events SET standing = 0 WHERE kind = ? AND subject = ? AND standing "
                "RETURNING id",
                [kind.value, subject],
            )
            supersedes = " ".join(sorted(event_id for (event_id,) in heads))
        text = None if value is None else json.dumps(value, ensure_ascii=False, sort_keys=True)
        header = author or self.author, timestamp or get_timestamp(), action
        event = Event("", self.step_id, *header, kind, subject, text, shape, supersedes)
        event = event._replace(id=hash_event(event))
        self._insert_events([event])
        if current is not None:
            current[subject] = event
            if text is None:
                del current[subject]
            self._current_cache[kind] = current
        self.dirty_keys.add(key)
        return event

    def write_if_changed(
        self, key: EventKey, value: EventValue | None, action: str, shape: bytes | None = None
    ) -> None:
        current = self.get_current(key)
        is_same = (current.value, current.shape) == (value, shape) if current else value is None
        if not is_same:
            self.write(key, value, action, shape)

    def restore(self, key: EventKey, event: Event | None, action: str) -> None:
        """Write the value of the earlier `event` again; a removal if it is None."""
        if event is None or event.value_json is None:
            self.write(key, None, action)
        else:
            self.write(key, event.value, action, event.shape)

    def get_current(self, key: EventKey) -> Event | None:
        """Return the event with the current value of `key`; None if it is removed or unknown."""
        return next(iter(self._read_key(key, f"AND {IS_CURRENT_SQL}")), None)

    def get_all_current(
        self, kind: EventKind, subjects: Sequence[str] | None = None
    ) -> dict[str, Event]:
        clause = f"AND {IS_CURRENT_SQL}"
        if subjects is not None:
            return {event.subject: event for event in self._read_subjects(kind, subjects, clause)}
        if kind not in self._current_cache:
            events = self._read_events(f"WHERE kind = ? {clause}", [kind.value])
            self._current_cache[kind] = {event.subject: event for event in events}
        current = self._current_cache[kind]
        return {subject: current[subject] for subject in sorted(current)}

    def get_heads(self, key: EventKey) -> list[Event]:
        """Return the events of `key` that are not superseded, the current one first."""
        return self._read_key(key, "AND standing ORDER BY standing DESC, at DESC, id")

    def get_history(self, key: EventKey) -> list[Event]:
        """Return the events of `key` in insertion order, except those of undone imports."""
        return self._read_key(key, f"AND ({_UNDONE}) IS NOT TRUE ORDER BY fid")

    def get_active_events(self, kinds: Sequence[EventKind] = tuple(EventKind)) -> list[Event]:
        """Return the events to send to another copy: all not undone, and their ancestors."""
        where = "WHERE kind IN (SELECT value FROM json_each(?)) ORDER BY fid"
        events = self._read_events(where, [json.dumps([kind.value for kind in kinds])])
        undone_ids = self._get_undone_ids()
        if undone_ids:
            undone_ids -= find_ancestors(events, [e for e in events if e.id not in undone_ids])
        return [event for event in events if event.id not in undone_ids]

    def get_conflicts(self) -> list[list[Event]]:
        """Return the competing events of each key that is in conflict."""
        keys = {event.key for event in self._read_events(f"WHERE standing = {_CONFLICTING}")}
        return [self.get_competing_events(key) for key in sorted(keys)]

    def get_competing_events(self, key: EventKey) -> list[Event]:
        """Return the current event of `key`, followed by those that conflict with it."""
        return self._read_key(key, f"AND standing >= {_CONFLICTING} ORDER BY standing DESC, at, id")

    def merge_events(self, events: Iterable[Event]) -> list[Event]:
        """Insert another copy's `events`, and return those that were new."""
        known_ids = self.get_ids()
        new = [event for event in events if event.id not in known_ids]
        self._insert_events(new)
        self._update_statuses({event.key for event in new})
        return new

    def get_file_versions(self) -> list[FileVersion]:
        """Return the versions of returned files, oldest first, except those of undone imports."""
        where = "WHERE kind = ? AND standing"
        heads = group_by_key(self._read_events(where, [EventKind.FILE_VERSION.value]))
        versions = map(self._read_version, map(tuple, heads.values()))
        return sorted(versions, key=lambda version: version.sort_key)

    def record_file_version(self, *versions: FileVersion) -> None:
        """Record `versions` after their events are written, and update which events count."""
        for version in versions:
            self.write_if_changed(version.key, version.to_value(), "")
        if self.dirty_keys:
            self._update_statuses({version.key for version in versions})

    def rename_key(self, key: EventKey, new_subject: str) -> None:
        """Move the events of `key` to `new_subject`, which may have others. Their ids stay."""
        kind, subject = key
        self._db.execute(
            "UPDATE events SET subject = ? WHERE kind = ? AND subject = ?",
            [new_subject, kind.value, subject],
        )
        self._update_statuses({key, (kind, new_subject)})

    def record_import(self, record: ImportRecord) -> None:
        self._db.execute(
            "INSERT OR IGNORE INTO imports (source, whose, id, at, undone) VALUES (?, ?, ?, ?, ?)",
            astuple(record),
        )

    def get_imports(self) -> list[ImportRecord]:
        rows = self._db.execute("SELECT source, whose, id, at, undone FROM imports ORDER BY fid")
        return [replace(ImportRecord(*row), is_undone=bool(row[-1])) for row in rows]

    def find_import(self, event: Event) -> ImportRecord | None:
        """Return the import that added `event`; None if it was written in this copy."""
        row = self._db.execute("SELECT import_id FROM events WHERE id = ?", [event.id]).fetchone()
        return next((record for record in self.get_imports() if record.id == row[0]), None)

    def find_undone_imports(self, events: Iterable[Event]) -> set[str]:
        """Return the ids of the undone imports that added any of `events`."""
        event_ids = {event.id for event in events}
        rows = self._db.execute(f"SELECT id, import_id FROM events WHERE {_UNDONE}")  # nosec B608
        return {import_id for event_id, import_id in rows if event_id in event_ids}

    def set_undone(self, import_id: str, undone: bool) -> None:
        self._db.execute("UPDATE imports SET undone = ? WHERE id = ?", [undone, import_id])
        events = self._read_events("WHERE import_id = ?", [import_id])
        self._update_statuses({event.key for event in events})

    def _insert_events(self, events: Sequence[Event]) -> None:
        if events and self.active_import:
            self.record_import(self.active_import)
        self.unlisted_events += events
        for event in events:
            self._current_cache.pop(event.kind, None)
        import_id = self.active_import.id if self.active_import else None
        status = EventStatus.CURRENT.value
        rows = ((*e[:_KIND], e.kind.value, *e[_KIND + 1 :], import_id, status) for e in events)
        self._db.executemany(
            "INSERT INTO events (id, step, author, at, action, kind, subject, value, shape, "
            "supersedes, import_id, standing) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            rows,
        )

    def _update_statuses(self, keys: set[EventKey]) -> None:
        """Resolve `keys`, and every key of the files whose versions are among them."""
        version_keys = {key for key in keys if key[0] is EventKind.FILE_VERSION}
        self._resolve_keys(version_keys, [])
        versions = self.get_file_versions()
        changed = [
            FileVersion.from_value(event.value)
            for key in version_keys
            for event in self._read_key(key)
        ]
        # Panel events name no source, so their status does not depend on the versions.
        people = {version.person for version in changed if version.kind is not EventKind.PANEL}
        affected = [version for version in (*changed, *versions) if version.person in people]
        file_keys = {(v.kind, subject) for v in affected for subject in v.subjects}
        self._resolve_keys((keys - version_keys) | file_keys, versions)

    def _resolve_keys(self, keys: set[EventKey], versions: Sequence[FileVersion]) -> None:
        if not keys:
            return
        undone_ids = self._get_undone_ids()
        standing = find_standing_versions(versions)
        updates = []
        for kind in {kind for kind, _ in keys}:
            self._current_cache.pop(kind, None)
            subjects = [subject for key_kind, subject in keys if key_kind is kind]
            for events in group_by_key(self._read_subjects(kind, subjects)).values():
                ignored_ids = find_outdated_ids(events, versions, standing)
                ignored_ids |= {event.id for event in events if event.id in undone_ids}
                statuses = resolve_statuses(events, ignored_ids)
                updates += [(int(statuses.get(e.id, EventStatus.SUPERSEDED)), e.id) for e in events]
        self._db.executemany(
            "UPDATE events SET standing = ?1 WHERE id = ?2 AND standing != ?1", updates
        )
        self.dirty_keys |= keys

    def _get_undone_ids(self) -> set[str]:
        # SQLite evaluates the constant condition first, and then scans no events.
        where = f"WHERE EXISTS (SELECT 1 FROM imports WHERE undone) AND {_UNDONE}"  # nosec B608
        return {event.id for event in self._read_events(where)}

    def _read_key(self, key: EventKey, clause: str = "") -> list[Event]:
        kind, subject = key
        return self._read_events(f"WHERE kind = ? AND subject = ? {clause}", [kind.value, subject])

    def _read_subjects(
        self, kind: EventKind, subjects: Sequence[str], clause: str = ""
    ) -> list[Event]:
        where = f"WHERE kind = ? AND subject IN (SELECT value FROM json_each(?)) {clause}"  # nosec B608
        return self._read_events(where, [kind.value, json.dumps(subjects)])

    def _read_events(self, where: str, values: Sequence[str] = ()) -> list[Event]:
        rows = map(tuple, self._db.execute(_SELECT + where, values))
        return [Event._make((*row[:_KIND], _KINDS[row[_KIND]], *row[_KIND + 1 :])) for row in rows]
