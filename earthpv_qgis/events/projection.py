"""A table that materialises the log's current state, with triggers that track external edits."""

import json
import sqlite3
from collections.abc import Iterable, Mapping

from ..storage.geopackage import insert_rows, list_columns

Row = Mapping[str, object]
_TRIGGER_VALUES = {
    "INSERT": "NEW.fid, NULL",
    "UPDATE": "NEW.fid, OLD.uid",
    "DELETE": "NULL, OLD.uid",
}


class Projection:
    """A table with one row per event subject, in `uid`. Table and column names are trusted."""

    def __init__(self, db: sqlite3.Connection, name: str) -> None:
        self._db = db
        self._name = name

    @property
    def is_tracked(self) -> bool:
        """Whether the triggers exist: not in an old format, or after the table was replaced."""
        trigger = f"{self._name}_edited_delete"
        return bool(self._execute("SELECT 1 FROM sqlite_master WHERE name = ?", trigger).fetchone())

    @property
    def is_edited(self) -> bool:
        return bool(self._execute("SELECT 1 FROM edited WHERE name = '{}' LIMIT 1").fetchone())

    def add_columns(self, **types: str) -> None:
        existing = list_columns(self._db, self._name)
        for column, sql_type in {"uid": "TEXT", **types}.items():
            if column not in existing:
                self._db.execute(f"ALTER TABLE {self._name} ADD COLUMN {column} {sql_type}")

    def track_edits(self, known_uids: Iterable[str]) -> None:
        """Create the triggers, and mark every row and each of `known_uids` as edited."""
        self._execute("CREATE TABLE IF NOT EXISTS edited (name TEXT, row INTEGER, uid TEXT)")
        self._execute("CREATE INDEX IF NOT EXISTS {0}_by_uid ON {0} (uid)")
        for operation, values in _TRIGGER_VALUES.items():
            self._execute(
                f"CREATE TRIGGER IF NOT EXISTS {{0}}_edited_{operation.lower()} "  # nosec B608
                f"AFTER {operation} ON {{0}} "
                f"BEGIN INSERT INTO edited VALUES ('{{0}}', {values}); END"
            )
        self._execute("INSERT INTO edited SELECT '{0}', fid, NULL FROM {0}")
        insert_rows(self._db, "edited", [{"name": self._name, "uid": uid} for uid in known_uids])

    def get_edits(self) -> tuple[list[sqlite3.Row], list[str]]:
        """Return the rows that were inserted or updated, and the uids of the deleted rows.

        A copied row loses its uid, as it is a new entity.
        """
        edited = "fid IN (SELECT row FROM edited WHERE name = '{0}')"
        self._execute(
            f"UPDATE {{0}} SET uid = NULL WHERE {edited} "  # nosec B608
            "AND fid > (SELECT min(fid) FROM {0} AS first WHERE first.uid = {0}.uid)"
        )
        rows = self._execute(f"SELECT * FROM {{0}} WHERE {edited} ORDER BY fid").fetchall()  # nosec B608
        deleted = self._execute(
            "SELECT DISTINCT uid FROM edited WHERE name = '{0}' AND uid IS NOT NULL "
            "AND NOT EXISTS (SELECT 1 FROM {0} WHERE {0}.uid = edited.uid)"
        )
        return rows, [uid for (uid,) in deleted]

    def assign_uid(self, fid: int, uid: str) -> None:
        """Make the row `fid` the only one with `uid`."""
        self._execute("DELETE FROM {} WHERE uid = ? AND fid != ?", uid, fid)
        self._execute("UPDATE {} SET uid = ? WHERE fid = ?", uid, fid)

    def write_rows(self, rows: Mapping[str, Row | None]) -> None:
        """Upsert `rows` by uid; None deletes. A row keeps its fid, which an open edit may use."""
        matches = self._execute(
            "SELECT uid FROM {} WHERE uid IN (SELECT value FROM json_each(?))", json.dumps([*rows])
        )
        existing = {uid for (uid,) in matches}
        new = []
        for uid, row in rows.items():
            if row is None:
                self._execute("DELETE FROM {} WHERE uid = ?", uid)
            elif uid in existing:
                columns = ", ".join(f"{column} = ?" for column in row)
                self._execute(f"UPDATE {{}} SET {columns} WHERE uid = ?", *row.values(), uid)  # nosec B608
            else:
                new.append({**row, "uid": uid})
        insert_rows(self._db, self._name, new)

    def clear_edits(self) -> None:
        self._execute("DELETE FROM edited WHERE name = '{}'")

    def _execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        return self._db.execute(statement.format(self._name), values)
