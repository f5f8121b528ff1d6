"""An analyst's notes on roofs, as events and as the table `notes`. No estimator reads them."""

import sqlite3
from collections.abc import Sequence

import shapely

from ..events.model import EventKind
from ..events.projection import Projection, Row
from ..events.store import EventStore
from ..geometry.hashing import hash_strings
from ..storage.documents import get_timestamp
from ..storage.geopackage import from_blobs, to_blob


class NoteRepository:
    def __init__(self, db: sqlite3.Connection, log: EventStore) -> None:
        self._db = db
        self._log = log
        self.table = Projection(db, "notes")

    def track_edits(self) -> None:
        self.table.add_columns(building_id="TEXT", at="TEXT", note="TEXT")
        self.table.track_edits(self._log.get_all_current(EventKind.NOTE))

    def read_notes(self, building_id: str) -> list[str]:
        query = "SELECT note FROM notes WHERE building_id = ? ORDER BY at, uid"
        return [note for (note,) in self._db.execute(query, [building_id])]

    def put_note(
        self,
        building_id: str,
        roof: shapely.Geometry | None,
        text: str,
        at: str | None = None,
        uid: str | None = None,
    ) -> str:
        value = {"building_id": building_id, "at": at or get_timestamp(), "note": text}
        uid = uid or hash_strings(map(str, value.values()))
        outline = shapely.multipolygons(shapely.get_parts(roof)).wkb if roof else None
        self._log.write_if_changed((EventKind.NOTE, uid), value, "noted", outline)
        return uid

    def record_edits(self) -> None:
        rows, deleted = self.table.get_edits()
        for uid in deleted:
            self._log.write_if_changed((EventKind.NOTE, uid), None, "note deleted")
        for row, roof in zip(rows, from_blobs([row["geom"] for row in rows]), strict=True):
            uid = self.put_note(row["building_id"], roof, row["note"], row["at"], row["uid"])
            self.table.assign_uid(row["fid"], uid)

    def update_rows(self, uids: Sequence[str]) -> None:
        rows: dict[str, Row | None] = dict.fromkeys(uids)
        for uid in uids:
            if note := self._log.get_current((EventKind.NOTE, uid)):
                outline = to_blob(shapely.from_wkb(note.shape)) if note.shape else None
                rows[uid] = {**note.value, "geom": outline}
        self.table.write_rows(rows)
