"""Transactions on `study.gpkg`, which stores quadrats, labels and notes."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import shapely

from ..core.errors import InputError
from ..events.migrations import migrate_study
from ..events.model import QUADRAT_KINDS, Event, EventKind, normalize_person_name
from ..events.store import EventStore, generate_id
from ..geometry.hashing import hash_geometry
from ..labels.declarations import Declaration, StudyQuadrat, hash_labels
from ..labels.panel_repository import PanelRepository, find_unused_id
from ..labels.quadrat_repository import QuadratRepository, find_unused_name
from ..osm.features import TaggedFeature
from ..storage.atomic_write import stage_file
from ..storage.documents import to_jsonable
from ..storage.geopackage import create_table, open_transaction
from .label_conflicts import PanelHistory, find_label_sides
from .notes import NoteRepository

MIGRATED_ACTION = "labels carried over"


@dataclass(frozen=True)
class StudyDatabase:
    path: Path
    author: str = ""

    @classmethod
    def create(cls, path: Path) -> StudyDatabase:
        text = "string"
        history = {"quadrat": "int64", "name": text, "at": text, "event": text, "detail": text}
        with stage_file(path) as staging_path:
            create_table(staging_path, "quadrats", "MultiPolygon", name=text)
            create_table(staging_path, "pv", "Unknown", osm_id=text)
            create_table(staging_path, "history", "MultiPolygon", **history)
            create_table(staging_path, "notes", "MultiPolygon", building_id=text)
            create_table(staging_path, "swept", None, quadrat="int64", block="int64")
            cls(staging_path).synchronize()
        return cls(path)

    @contextmanager
    def open(self, write: bool = True, commit: bool = True) -> Iterator[StudyTransaction]:
        """Open an atomic transaction. It is rolled back on an error, or unless `commit` is set."""
        self.synchronize()
        with open_transaction(self.path, write, commit) as db:
            transaction = StudyTransaction(db, self.author)
            if write:
                transaction.log_external_edits()
            yield transaction
            transaction.update_tables()

    def synchronize(self) -> None:
        """Migrate an older file, and log the edits that other programs made to its tables."""
        with open_transaction(self.path) as db:
            is_stale = StudyTransaction(db).is_stale
        if is_stale:
            with open_transaction(self.path, write=True) as db:
                StudyTransaction(db, self.author).log_external_edits()

    def read_quadrats(self) -> list[StudyQuadrat]:
        with self.open(write=False) as transaction:
            return transaction.read_quadrats()

    def read_events(self, kinds: Sequence[EventKind]) -> list[Event]:
        with self.open(write=False) as transaction:
            return transaction.log.get_active_events(kinds)


class StudyTransaction:
    """The queries and edits that are available within one transaction."""

    def __init__(self, db: sqlite3.Connection, author: str = "") -> None:
        self._db = db
        self.log = EventStore(db, author)
        self.panels = PanelRepository(db, self.log)
        self.quadrat_table = QuadratRepository(db, self.log, self.panels)
        self._notes = NoteRepository(db, self.log)
        self._repositories = self.quadrat_table, self.panels, self._notes
        self._tables = self.quadrat_table.swept_table, *(each.table for each in self._repositories)

    @property
    def is_stale(self) -> bool:
        return not all(table.is_tracked and not table.is_edited for table in self._tables)

    def read_quadrats(self, intersecting: shapely.Geometry | None = None) -> list[StudyQuadrat]:
        self.update_tables()
        names = self.quadrat_table.get_names()
        boundaries = self.quadrat_table.get_boundaries()
        return [
            self.quadrat_table.load_quadrat(uid, quadrat_id, names[uid])
            for uid, quadrat_id in self.quadrat_table.get_row_ids().items()
            if intersecting is None or intersecting.intersects(boundaries[uid].envelope)
        ]

    def read_quadrat(self, quadrat_id: int) -> StudyQuadrat:
        uid = self._get_uid(quadrat_id)
        return self.quadrat_table.load_quadrat(uid, quadrat_id, self.quadrat_table.get_names()[uid])

    def read_labels(self, area: shapely.Geometry) -> list[TaggedFeature]:
        self.update_tables()
        return self.panels.find_intersecting(area)

    def read_notes(self, building_id: str) -> list[str]:
        self.update_tables()
        return self._notes.read_notes(building_id)

    def add_quadrat(
        self,
        boundary: shapely.Geometry,
        name: str = "",
        probability: float | None = None,
        **detail: object,
    ) -> int:
        """Add a quadrat and return its id. With a `probability` it counts as randomly selected."""
        shape_hash = hash_geometry(boundary)
        used_names = self._get_used_names()
        uid = find_unused_id(self.log, EventKind.PRESENT, shape_hash)
        self.log.write((EventKind.PRESENT, uid), {}, "added")
        self.quadrat_table.set_boundary(uid, boundary, "")
        name = find_unused_name(name.strip() or f"Quadrat {len(used_names) + 1}", used_names)
        self.log.write((EventKind.NAME, uid), {"name": name})
        selection = to_jsonable({"probability": probability, "shape": shape_hash})
        key = EventKind.PROBABILITY, uid
        self.log.write_if_changed(key, None if probability is None else selection, "")
        if detail:
            self.log.write((EventKind.REMARK, f"{uid}/{generate_id()}"), to_jsonable(detail))
        self.update_tables()
        return self.quadrat_table.get_row_ids()[uid]

    def remove_quadrat(self, quadrat_id: int) -> None:
        self.log.write((EventKind.PRESENT, self._get_uid(quadrat_id)), None, "deleted")

    def rename_quadrat(self, quadrat_id: int, name: str) -> None:
        name = name.strip()
        quadrat = self.read_quadrat(quadrat_id)
        if not name or name.casefold() in self._get_used_names() - {quadrat.name.casefold()}:
            raise InputError(f"The name {name!r} is empty or taken. Choose another.")
        self.log.write_if_changed((EventKind.NAME, quadrat.uid), {"name": name}, "renamed")

    def set_held_out(self, quadrat_id: int, reason: str | None) -> None:
        """Exclude a quadrat from training for `reason`, or include it again if that is None."""
        key = EventKind.HELD_OUT, self._get_uid(quadrat_id)
        if reason is None:
            self.log.write_if_changed(key, None, "let back in")
        elif reason.strip():
            self.log.write_if_changed(key, {"reason": reason}, "held out")
        else:
            raise InputError("Say why the quadrat is held out.")

    def set_block_swept(self, quadrat_id: int, block: int, is_swept: bool) -> None:
        self.quadrat_table.set_swept(self._get_uid(quadrat_id), block, is_swept)

    def record_second_pass(self, quadrat_id: int, person: str) -> None:
        if not person.strip():
            raise InputError("Enter your name first.")
        subject = f"{self._get_uid(quadrat_id)}/second pass/{normalize_person_name(person)}"
        self.log.write_if_changed(
            (EventKind.REMARK, subject), {"by": person.strip()}, "second pass"
        )

    def declare_quadrat(self, quadrat_id: int, declaration: Declaration) -> None:
        """Bind `declaration` to the quadrat's current boundary and labels."""
        quadrat = self.read_quadrat(quadrat_id)
        record = {
            "declaration": asdict(declaration),
            "installations": len(quadrat.labels),
            "boundary": hash_geometry(quadrat.boundary),
            "labels": hash_labels(quadrat.labels),
        }
        self.log.write((EventKind.DECLARATION, quadrat.uid), record, "declared")
        self.quadrat_table.mark_present(quadrat.uid)

    def change_labels(
        self,
        put: Sequence[TaggedFeature],
        remove: Iterable[TaggedFeature] = (),
        action: str = "labels added",
    ) -> list[str]:
        """Add or update the labels `put`, delete those in `remove`, and return the ids of `put`."""
        self.update_tables()
        self.panels.remove((label.uid for label in remove), action)
        uids = self.panels.upsert(put, action)
        self.log_label_changes(action)
        return uids

    def log_label_changes(self, action: str, resolved: Sequence[str] = ()) -> None:
        """Write a `labels` event for each quadrat whose panels have just changed.

        In a quadrat with a conflict that is not in `resolved`, the change belongs to both sides.
        """
        changed = self._update_panel_table()
        changed |= {uid: self.quadrat_table.get_boundaries()[uid] for uid in resolved}
        heads = {uid: self.log.get_competing_events((EventKind.LABELS, uid)) for uid in changed}
        contested = [uid for uid in changed if len(heads[uid]) > 1]
        history = PanelHistory(self.log.get_active_events([EventKind.PANEL]) if contested else [])
        for uid, boundary in changed.items():
            labels, content_hash = self.panels.get_quadrat_labels(boundary)
            value = {"digest": content_hash, "installations": len(labels)}
            stays_contested = uid in contested and uid not in resolved
            if stays_contested and find_label_sides(self.log, history, uid, boundary):
                self.log.write((EventKind.REMARK, f"{uid}/{generate_id()}"), value, action)
            else:
                self.log.write((EventKind.LABELS, uid), value, action)
            self.quadrat_table.mark_present(uid)

    def add_note(self, building_id: str, roof: shapely.Geometry, text: str) -> None:
        self._notes.put_note(building_id, roof, text)

    def log_external_edits(self) -> None:
        """Turn the rows that other programs edited, or an older format stored, into events."""
        if not self.is_stale:
            return
        is_migrated = migrate_study(self._db, self.log)
        if not all(table.is_tracked for table in self._tables):
            for repository in self._repositories:
                repository.track_edits()
        self.quadrat_table.record_edits()
        self.quadrat_table.record_swept_edits()
        self._notes.record_edits()
        action = MIGRATED_ACTION if is_migrated else "labels edited"
        self.panels.record_edits(action)
        self.log_label_changes(action)
        self.update_tables()
        self._clear_edits()
        self.log.step_id = generate_id()

    def update_tables(self) -> None:
        """Apply the new events of the log to the tables."""
        if not self.log.dirty_keys:
            return
        uids = set(self._update_panel_table())
        changed, self.log.dirty_keys = self.log.dirty_keys, set()
        uids |= {subject.partition("/")[0] for kind, subject in changed if kind in QUADRAT_KINDS}
        self.quadrat_table.update_projection(uids)
        self.quadrat_table.append_history(self.log.unlisted_events)
        self.log.unlisted_events.clear()
        self._notes.update_rows(sorted(uid for kind, uid in changed if kind is EventKind.NOTE))
        self._clear_edits()

    def _update_panel_table(self) -> dict[str, shapely.Geometry]:
        """Update the table `pv`, and return the boundaries of the affected quadrats by uid."""
        keys = {(kind, subject) for kind, subject in self.log.dirty_keys if kind is EventKind.PANEL}
        if not keys:
            return {}
        self.log.dirty_keys -= keys
        shapes = self.panels.update_projection(sorted(subject for _, subject in keys))
        self.panels.table.clear_edits()
        boundaries = self.quadrat_table.get_boundaries()
        outlines = np.array(list(boundaries.values()), object)
        affected = set(shapely.STRtree(shapes).query(outlines, "intersects")[0].tolist())
        return {uid: boundaries[uid] for n, uid in enumerate(boundaries) if n in affected}

    def _clear_edits(self) -> None:
        for table in self._tables:
            table.clear_edits()

    def _get_used_names(self) -> set[str]:
        return {name.casefold() for name in self.quadrat_table.get_names().values()}

    def _get_uid(self, quadrat_id: int) -> str:
        self.update_tables()
        row = self._db.execute("SELECT uid FROM quadrats WHERE fid = ?", [quadrat_id]).fetchone()
        if row is None:
            raise InputError("That quadrat is no longer in the study. Choose another.")
        return row["uid"]
