"""A study's quadrat events, and their projection to `quadrats`, `swept` and `history`."""

import json
import sqlite3
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import count
from operator import sub

import shapely

from ..events.model import QUADRAT_KINDS, Event, EventKind, EventValue
from ..events.projection import Projection, Row
from ..events.store import IS_CURRENT_SQL, EventStore
from ..geometry.hashing import hash_geometry
from ..storage.geopackage import from_blobs, insert_rows, to_blob
from .declarations import Declaration, QuadratState, StatedFields, StudyQuadrat
from .panel_repository import PanelRepository, find_unused_id

STATED_SUBJECT = "stated"
"""The remarks under <uid>/stated/ hold the fields of the files that a quadrat came from."""
_MOVE_TOLERANCE_DEG = 5e-5
"""About 5 m. A boundary that moves less keeps its swept blocks."""

# Whichever program edits the file, no tool reads a stale flag. A blob's shape starts at byte 41.
_TRIGGERS = (
    """CREATE TRIGGER IF NOT EXISTS boundary_moved AFTER UPDATE OF geom ON quadrats
    WHEN substr(OLD.geom, 41) IS NOT substr(NEW.geom, 41) BEGIN
      UPDATE quadrats SET rule1_complete = 0, selection = 'chosen', probability = NULL
      WHERE fid = OLD.fid;
    END""",
    """CREATE TRIGGER IF NOT EXISTS quadrat_copied AFTER INSERT ON quadrats
    WHEN NEW.rule1_complete BEGIN
      UPDATE quadrats SET rule1_complete = 0 WHERE fid = NEW.fid;
    END""",
)


def get_quadrat_uid(event: Event) -> str | None:
    return event.subject.partition("/")[0] if event.kind in QUADRAT_KINDS else None


def find_unused_name(preferred: str, used: set[str]) -> str:
    """Return `preferred`, numbered if it is among the case-folded names in `used`."""
    if preferred.casefold() not in used:
        return preferred
    stem, _, number = preferred.rpartition(" ")
    stem = stem if stem and number.isdecimal() else preferred
    return next(name for n in count(2) if (name := f"{stem} {n}").casefold() not in used)


class QuadratRepository:
    """The quadrats of a study, within one transaction."""

    def __init__(self, db: sqlite3.Connection, log: EventStore, panels: PanelRepository) -> None:
        self._db = db
        self._log = log
        self._panels = panels
        self._parse_boundary = cache(_parse_boundary)
        self.table = Projection(db, "quadrats")
        self.swept_table = Projection(db, "swept")

    def track_edits(self) -> None:
        text = ("name", "held_out_reason", "selection", "boundary_digest", "imagery_date")
        flags = dict.fromkeys(("rule1_complete", "held_out"), "BOOLEAN")
        self.table.add_columns(**dict.fromkeys(text, "TEXT"), **flags, probability="REAL")
        self.table.track_edits(self._get_live_boundaries())
        self.swept_table.add_columns()
        self.swept_table.track_edits(())
        for trigger in _TRIGGERS:
            self._db.execute(trigger)

    def get_row_ids(self) -> dict[str, int]:
        """Return each quadrat's fid in this copy, by uid."""
        rows = self._db.execute("SELECT uid, fid FROM quadrats WHERE uid IS NOT NULL ORDER BY fid")
        return dict(map(tuple, rows))

    def get_boundaries(self) -> dict[str, shapely.Geometry]:
        return {
            uid: self._parse_boundary(e.shape) for uid, e in self._get_live_boundaries().items()
        }

    def get_names(self) -> dict[str, str]:
        """Return unique names by uid. Of two quadrats with one name, the later gets a number."""
        events = self._log.get_all_current(EventKind.NAME)
        uids = tuple(self._get_live_boundaries())
        return dict(_resolve_names(uids, tuple(map(events.get, uids))))

    def load_quadrat(self, uid: str, row_id: int, name: str) -> StudyQuadrat:
        log = self._log
        outline = log.get_heads((EventKind.BOUNDARY, uid))[0]
        boundary = _parse_boundary(outline.shape)
        labels, labels_hash = self._panels.get_quadrat_labels(boundary)
        swept = self._get_swept_blocks(uid, boundary)
        state = QuadratState.MAPPING if swept or labels else QuadratState.DRAWN
        records = [e.value for e in log.get_heads((EventKind.DECLARATION, uid)) if e.value_json]
        if records:
            hashes = outline.value["shape"], labels_hash
            valid = [r for r in records if (r["boundary"], r["labels"]) == hashes]
            # Of two people's declarations, one with a second pass takes precedence.
            valid.sort(key=lambda record: not record["declaration"]["second_mapper"])
            state = QuadratState.DECLARED if valid else QuadratState.VOIDED
            records = valid or records
        held_out = log.get_current((EventKind.HELD_OUT, uid))
        draw = log.get_current((EventKind.PROBABILITY, uid))
        if draw and draw.value["shape"] != outline.value["shape"]:
            draw = None  # it was moved since it was drawn at random
        second_passes = self._get_child_values(EventKind.REMARK, f"{uid}/second pass")
        stated = [record["fields"] for record in self.get_stated_records(uid).values()]
        return StudyQuadrat(
            id=row_id,
            name=name,
            boundary=boundary,
            state=state,
            declaration=Declaration(**records[0]["declaration"]) if records else None,
            held_out_reason=held_out.value["reason"] if held_out else None,
            selection="random" if draw else "chosen",
            probability=draw.value["probability"] if draw else None,
            labels=labels,
            swept=swept,
            uid=uid,
            second_pass_by=", ".join(value["by"] for value in second_passes.values()),
            stated=StatedFields({name: text for each in stated for name, text in each.items()}),
        )

    def get_stated_records(self, uid: str) -> dict[str, EventValue]:
        """Return the `fields`, `shape` and `saved_at` of each type of file that states any."""
        return self._get_child_values(EventKind.REMARK, f"{uid}/{STATED_SUBJECT}")

    def set_boundary(self, uid: str, boundary: shapely.Geometry, action: str) -> None:
        wkb = shapely.multipolygons(shapely.get_parts(boundary)).wkb
        current = self._log.get_current((EventKind.BOUNDARY, uid))
        if current is None or current.shape != wkb:
            value = {"shape": hash_geometry(boundary)}
            self._log.write((EventKind.BOUNDARY, uid), value, action, wkb)

    def mark_present(self, uid: str) -> None:
        """Record work on the quadrat `uid`, unless that would resolve an open conflict."""
        if len(self._log.get_competing_events((EventKind.PRESENT, uid))) == 1:
            self._log.write((EventKind.PRESENT, uid), {})

    def set_swept(self, uid: str, block: int, swept: bool) -> None:
        outline = self._log.get_heads((EventKind.BOUNDARY, uid))[0]
        value = {"bounds": list(shapely.from_wkb(outline.shape).bounds)} if swept else None
        self._log.write_if_changed((EventKind.SWEPT, f"{uid}/{block}"), value, "")

    def record_edits(self) -> None:
        self._db.execute(  # a copy or a split-off part was not drawn at random
            "UPDATE quadrats SET probability = NULL "
            "WHERE fid > (SELECT min(fid) FROM quadrats AS first WHERE first.uid = quadrats.uid)"
        )
        rows, deleted = self.table.get_edits()
        names = self.get_names()
        for uid in deleted:
            self._log.write_if_changed((EventKind.PRESENT, uid), None, "deleted")
        for row, shape in zip(rows, from_blobs([row["geom"] for row in rows]), strict=True):
            uid = row["uid"]
            if shape is not None and not shape.is_empty:
                is_new = uid not in names
                if is_new:
                    uid = find_unused_id(self._log, EventKind.PRESENT, hash_geometry(shape))
                    self._log.write((EventKind.PRESENT, uid), {}, "added")
                    self.table.assign_uid(row["fid"], uid)
                self.set_boundary(uid, shape, "" if is_new else "edited")
                self._record_fields(uid, row, names.get(uid), hash_geometry(shape))
            if uid:
                self._log.dirty_keys.add((EventKind.BOUNDARY, uid))

    def record_swept_edits(self) -> None:
        rows, deleted = self.swept_table.get_edits()
        uids = {row_id: uid for uid, row_id in self.get_row_ids().items()}
        for subject in deleted:
            self._log.write_if_changed((EventKind.SWEPT, subject), None, "")
        for row in rows:
            # A program that rewrites the table of quadrats may number them anew.
            uid = row["uid"].partition("/")[0] if row["uid"] else uids.get(row["quadrat"], "")
            if uid in uids.values() and row["block"]:
                if row["uid"] and row["uid"] != f"{uid}/{row['block']}":
                    self._log.write_if_changed((EventKind.SWEPT, row["uid"]), None, "")
                self.set_swept(uid, row["block"], True)
                self.swept_table.assign_uid(row["fid"], f"{uid}/{row['block']}")

    def update_projection(self, uids: Iterable[str]) -> None:
        """Update the rows of the quadrats `uids`, and every quadrat's name."""
        names = self.get_names()
        uids = sorted(uids, key=lambda uid: (names.get(uid, ""), uid))
        quadrats = [self.load_quadrat(uid, 0, names[uid]) for uid in uids if uid in names]
        outlines: dict[str, Row | None] = dict.fromkeys(uids)
        for quadrat in quadrats:
            stored = self._log.get_heads((EventKind.BOUNDARY, quadrat.uid))[0].shape
            outlines[quadrat.uid] = {"geom": to_blob(shapely.from_wkb(stored))}
        # Outlines go first, since their triggers clear the other columns.
        self.table.write_rows(outlines)
        self.table.write_rows({quadrat.uid: _to_row(quadrat) for quadrat in quadrats})
        self._db.executemany(
            "UPDATE quadrats SET name = :name WHERE uid = :uid AND name IS NOT :name",
            [{"uid": uid, "name": name} for uid, name in names.items()],
        )
        ranges = map(_get_child_range, uids)
        self._db.executemany("DELETE FROM swept WHERE uid > ? AND uid < ?", ranges)
        row_ids = self.get_row_ids()
        self.swept_table.write_rows(
            {
                f"{quadrat.uid}/{block}": {"quadrat": row_ids[quadrat.uid], "block": block}
                for quadrat in quadrats
                for block in sorted(quadrat.swept)
            }
        )

    def append_history(self, events: Sequence[Event]) -> None:
        """Append `events` to the table `history`, for reading the file with other tools."""
        quadrat_events = [(uid, e) for e in events if e.action and (uid := get_quadrat_uid(e))]
        if not quadrat_events:
            return
        row_ids = self.get_row_ids()
        names = self.get_names()
        boundaries = self.get_boundaries()
        rows = []
        for uid, event in quadrat_events:
            shape = shapely.from_wkb(event.shape) if event.shape else boundaries.get(uid)
            rows.append(
                {
                    "quadrat": row_ids.get(uid),
                    "name": names.get(uid),
                    "at": event.timestamp,
                    "author": event.author,
                    "event": event.action,
                    "detail": event.value_json or "{}",
                    "geom": to_blob(shape, multi=True) if shape else None,
                }
            )
        insert_rows(self._db, "history", rows)

    def _get_live_boundaries(self) -> dict[str, Event]:
        """Return the boundary events of the quadrats that are not removed."""
        present = self._log.get_all_current(EventKind.PRESENT)
        boundaries = self._log.get_all_current(EventKind.BOUNDARY)
        return {uid: event for uid, event in boundaries.items() if uid in present}

    def _record_fields(
        self, uid: str, row: sqlite3.Row, old_name: str | None, shape_hash: str
    ) -> None:
        name = (row["name"] or "").strip()
        if name and name != old_name:
            action = "renamed" if old_name else ""
            self._log.write_if_changed((EventKind.NAME, uid), {"name": name}, action)
        if row["held_out"]:
            reason = {"reason": row["held_out_reason"] or ""}
            self._log.write_if_changed((EventKind.HELD_OUT, uid), reason, "held out")
        else:
            self._log.write_if_changed((EventKind.HELD_OUT, uid), None, "let back in")
        if row["probability"] is not None:
            value = {"probability": row["probability"], "shape": shape_hash}
            self._log.write_if_changed((EventKind.PROBABILITY, uid), value, "")

    def _get_child_values(self, kind: EventKind, subject: str) -> dict[str, EventValue]:
        rows = self._db.execute(
            "SELECT subject, value FROM events WHERE kind = ? AND subject > ? AND subject < ? "  # nosec B608
            f"AND {IS_CURRENT_SQL} ORDER BY subject",
            [kind.value, *_get_child_range(subject)],
        )
        return {name.removeprefix(f"{subject}/"): json.loads(text) for name, text in rows}

    def _get_swept_blocks(self, uid: str, boundary: shapely.Geometry) -> frozenset[int]:
        bounds = boundary.bounds
        return frozenset(
            int(block)
            for block, value in self._get_child_values(EventKind.SWEPT, uid).items()
            if max(map(abs, map(sub, value["bounds"], bounds))) < _MOVE_TOLERANCE_DEG
        )


def _parse_boundary(wkb: bytes | None) -> shapely.Geometry:
    return shapely.make_valid(shapely.from_wkb(wkb))


@lru_cache(1)
def _resolve_names(uids: tuple[str, ...], events: tuple[Event | None, ...]) -> dict[str, str]:
    """Return the unique names of `uids` from their name `events`, cached for repeated reads."""
    preferred = [
        (event.timestamp, uid, event.value["name"]) if event else ("", uid, "Unnamed")
        for uid, event in zip(uids, events, strict=True)
    ]
    reserved = {name.casefold() for _, _, name in preferred}
    names = {}
    used: set[str] = set()
    for _, uid, name in sorted(preferred):
        names[uid] = find_unused_name(name, reserved | used) if name.casefold() in used else name
        used.add(names[uid].casefold())
    return names


def _get_child_range(subject: str) -> tuple[str, str]:
    """Return the range of the subjects that start with `subject` and "/", which precedes "0"."""
    return f"{subject}/", f"{subject}0"


def _to_row(quadrat: StudyQuadrat) -> Row:
    declaration = quadrat.declaration
    return quadrat.to_fields() | {
        "boundary_digest": hash_geometry(quadrat.boundary) if declaration else None,
        "imagery_date": quadrat.imagery_date or None,
    }
