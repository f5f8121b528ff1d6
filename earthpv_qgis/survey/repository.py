"""A review directory: its settings, its sampled roofs and blocks, and every rating of them."""

from __future__ import annotations

import inspect
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from ..core.enums import Design, Label, UnitType, Verdict
from ..core.errors import InputError
from ..events.migrations import back_up_if_outdated, emulate_current_review, upgrade_sampled_roofs
from ..events.model import (
    EventKind,
    EventValue,
    find_current_event,
    group_by_key,
    normalize_person_name,
)
from ..events.store import EventStore
from ..geometry import wkb as wkbs
from ..storage.document_lock import edit_document
from ..storage.documents import DocumentFormat
from ..storage.geopackage import (
    create_table,
    from_blobs,
    insert_rows,
    list_columns,
    open_transaction,
    to_blob,
)
from ..storage.vector_writer import write_layer
from .aerial_store import insert_aerial_roofs, read_aerial_roofs
from .batch_allocation import ALTERNATE_BATCH_PREFIX, BatchAllocation, allocate_batches
from .block_frame import BlockFrame
from .block_store import insert_blocks, read_block_frames, read_blocks, store_block_frame
from .marks import is_deferred
from .rating import LEADING_COLUMNS, QUESTIONS, RATING_COLUMNS, Rating
from .schema import SampleSchema
from .settings import ReviewSettings
from .transaction import REVIEW_TABLES, ReviewTransaction, parse_row_verdict

REVIEW_FORMAT = DocumentFormat(
    "earthpv-review",
    4,
    "Choose a directory that Draw a review wrote.",
    required_keys=("draw", "design", "label", "created", "roofs", "threshold"),
)
REVIEW_SETTINGS = "review.json"
REVIEW_DATABASE = "review.gpkg"
BATCH_DIRECTORY = "tiles"
STUDY_SETTINGS = "study.json"
"""The file that marks the parent directory of a review as a study."""
_DTYPES = {"TEXT": str, "INTEGER": int, "REAL": float}
_VERDICT_VALUES = frozenset(verdict.value for verdict in Verdict) - {Verdict.MAPPED.value}
_RATING_DEFAULTS = {name: "" for name, sql_type in RATING_COLUMNS.items() if sql_type == "TEXT"} | {
    field.name: field.default for field in fields(Rating) if isinstance(field.default, int)
}


def get_original_draw_id(draw_id: str) -> str:
    """Strip the visit suffix from `draw_id`: d1a2b-2 is the second visit of d1a2b."""
    return draw_id.partition("-")[0]


@dataclass(frozen=True)
class Review:
    """A handle on a review directory. Its units are cached, so reopen it after adding any."""

    directory: Path
    settings: ReviewSettings

    @classmethod
    def create(
        cls,
        directory: Path,
        settings: Mapping[str, object],
        units: pd.DataFrame,
        sampling_frames: Mapping[int, pd.DataFrame] | None = None,
        block_frames: Mapping[int, BlockFrame] | None = None,
        aerial_roofs: pd.DataFrame | None = None,
    ) -> Review:
        """Write a review of `units`, which are roofs unless their `unit_type` says otherwise."""
        path = directory / REVIEW_DATABASE
        roofs, blocks = split_units(units)
        outlines = wkbs.from_shapely(roofs.geometry.to_numpy())
        derived = [name for name in roofs.columns if name.startswith(ALTERNATE_BATCH_PREFIX)]
        derived += ["geometry", "fid", "allocation_round", "unit_type", "square_fraction"]
        attributes = roofs.drop(columns=derived, errors="ignore")
        write_layer(path, attributes, outlines, layer="roofs")
        create_table(path, "verdicts", None, **dict.fromkeys(LEADING_COLUMNS, "string"))
        with open_transaction(path, write=True) as db:
            ReviewTransaction(db).log_external_edits()
            for wave, sampling_frame in (sampling_frames or {}).items():
                _store_sampling_frame(db, wave, sampling_frame)
            insert_aerial_roofs(db, aerial_roofs)
            if len(blocks):
                insert_blocks(db, blocks)
            for wave, block_frame in (block_frames or {}).items():
                store_block_frame(db, wave, block_frame)
        REVIEW_FORMAT.write(directory / REVIEW_SETTINGS, settings)
        return cls.open(directory)

    @classmethod
    def open(cls, directory: Path | str) -> Review:
        document = REVIEW_FORMAT.read(Path(directory) / REVIEW_SETTINGS)
        return cls(Path(directory), ReviewSettings.from_document(document))

    @property
    def design(self) -> Design:
        return self.settings.design

    @property
    def label(self) -> Label:
        return self.settings.label

    @property
    def question(self) -> str:
        return QUESTIONS[self.label]

    @property
    def visit(self) -> int:
        return self.settings.visit

    @property
    def is_work_package(self) -> bool:
        """Whether the review holds only one reviewer's roofs, which give no total."""
        return bool(self.settings.package_owner)

    @contextmanager
    def open_transaction(
        self, author: str = "", commit: bool = True
    ) -> Iterator[ReviewTransaction]:
        """Yield an atomic write transaction by `author`; roll it back unless `commit`."""
        path = self.directory / REVIEW_DATABASE
        settings_path = self.directory / REVIEW_SETTINGS
        version = REVIEW_FORMAT.read(settings_path)["version"]
        if back_up_if_outdated(REVIEW_FORMAT, version, settings_path, path):
            self.update_settings()
        with open_transaction(path, write=True, commit=commit) as db:
            transaction = ReviewTransaction(db, author, self._resolve_exclusions)
            transaction.log_external_edits()
            yield transaction
            transaction.update_projection()

    @contextmanager
    def read_log(self) -> Iterator[EventStore]:
        """Yield the event log for reading."""
        with self._open_for_reading() as db:
            yield EventStore(db)

    @contextmanager
    def _open_for_reading(self) -> Iterator[sqlite3.Connection]:
        with open_transaction(self.directory / REVIEW_DATABASE) as db:
            emulate_current_review(db, REVIEW_TABLES)
            yield db

    def read_current_values(self, kind: EventKind) -> dict[str, EventValue]:
        """Return the value of each current event of `kind`, by subject."""
        with self.read_log() as log:
            events = log.get_all_current(kind)
        return {subject: event.value for subject, event in events.items()}

    @property
    def is_in_study(self) -> bool:
        return (self.directory.resolve().parent / STUDY_SETTINGS).is_file()

    @property
    def related_reviews(self) -> list[Review]:
        """The other reviews of its study; or outside a study, the one that it revisits."""
        directory = self.directory.resolve()
        if self.is_in_study:
            return [r for r in list_study_reviews(directory.parent) if r.directory != directory]
        previous = directory / self.settings.previous_path
        if not (self.settings.previous_path and (previous / REVIEW_SETTINGS).is_file()):
            return []
        review = Review.open(previous)
        return [review] if review.settings.draw_id in self.settings.replaced_draw_ids else []

    def read_excluded(self) -> set[str]:
        """Return the normalized names of the reviewers excluded here or in a related review."""
        with self.read_log() as log:
            return self._resolve_exclusions(log)

    def _resolve_exclusions(self, own_log: EventStore) -> set[str]:
        events = {e.id: e for e in own_log.get_active_events([EventKind.EXCLUDED])}
        for review in self.related_reviews:
            with review.read_log() as log:
                events |= {e.id: e for e in log.get_active_events([EventKind.EXCLUDED])}
        renamed = (e._replace(subject=normalize_person_name(e.subject)) for e in events.values())
        current = map(find_current_event, group_by_key(renamed).values())
        return {event.subject for event in current if event and event.value_json}

    @cached_property
    def roofs(self) -> pd.DataFrame:
        """The roofs as a `SampleSchema` table in review order, with batch allocations applied."""
        allocations = [each for each in self._allocations if not each.is_for_blocks]
        return allocate_batches(self.stored_roofs, allocations)

    @cached_property
    def blocks(self) -> pd.DataFrame:
        """The blocks, in the form of `roofs`."""
        allocations = [each for each in self._allocations if each.is_for_blocks]
        return allocate_batches(self.stored_blocks, allocations)

    @cached_property
    def units(self) -> pd.DataFrame:
        """`roofs` and then `blocks`, in one table."""
        return join_units(self.roofs, self.blocks)

    @cached_property
    def _allocations(self) -> list[BatchAllocation]:
        kind = EventKind.BATCH_ALLOCATION
        values = {} if self.is_work_package else self.read_current_values(kind)
        return [BatchAllocation(**values[timestamp]) for timestamp in sorted(values)]

    @property
    def stored_units(self) -> pd.DataFrame:
        """`units` in the batches that they were drawn in."""
        return join_units(self.stored_roofs, self.stored_blocks)

    @cached_property
    def stored_blocks(self) -> pd.DataFrame:
        with self._open_for_reading() as db:
            return read_blocks(db)

    @cached_property
    def stored_roofs(self) -> pd.DataFrame:
        with self._open_for_reading() as db:
            roofs = _read_table(db, "roofs").sort_values("rank", ignore_index=True)
        roofs["geometry"] = from_blobs(roofs.pop("geom").tolist())
        types = inspect.get_annotations(SampleSchema)
        nullable = [name for name in roofs if types.get(name) is float] + ["wave", "visit"]
        roofs = roofs.astype(dict.fromkeys(nullable, float) | {"rank": int})
        upgrade_sampled_roofs(roofs, self.settings.document)
        return roofs.assign(unit_type=UnitType.ROOF.value)

    def read_sampling_frames(self) -> dict[int, pd.DataFrame]:
        """Return each wave's sampling frame, as roof count and roof area per square."""
        with self._open_for_reading() as db:
            db.row_factory = None
            rows = db.execute("SELECT wave, square, roof_area_m2, roofs FROM frame").fetchall()
        table = pd.DataFrame(rows, columns=["wave", "square", "roof_area_m2", "roofs"])
        table = table.set_index("square")
        return {int(wave): part.drop(columns="wave") for wave, part in table.groupby("wave")}

    def read_block_frames(self) -> dict[int, BlockFrame]:
        with self._open_for_reading() as db:
            return read_block_frames(db)

    def read_aerial_roofs(self) -> pd.DataFrame:
        """Return the roofs for which an aerial model predicted a panel area, for each wave."""
        with self._open_for_reading() as db:
            return read_aerial_roofs(db)

    def add_roofs(
        self,
        roofs: pd.DataFrame,
        sampling_frame: pd.DataFrame | None = None,
        wave_settings: Mapping[str, object] | None = None,
        aerial_roofs: pd.DataFrame | None = None,
    ) -> Review:
        """Append `roofs` and return the reopened review. A new wave needs the other arguments."""
        with self.open_transaction() as transaction:
            db = transaction.db
            self._require_unchanged(
                db.execute("SELECT count(*) FROM roofs").fetchone()[0], self.roofs
            )
            insert_aerial_roofs(db, aerial_roofs)
            shapes = roofs.geometry.to_numpy()
            where = "WHERE table_name = 'roofs'"
            query = f"SELECT geometry_type_name FROM gpkg_geometry_columns {where}"  # nosec B608
            is_multi = db.execute(query).fetchone()[0] == "MULTIPOLYGON"
            if not is_multi and (shapely.get_type_id(shapes) != shapely.GeometryType.POLYGON).any():
                db.execute(
                    f"UPDATE gpkg_geometry_columns SET geometry_type_name = 'GEOMETRY' {where}"  # nosec B608
                )
            rows = roofs[[name for name in list_columns(db, "roofs")[1:] if name in roofs]]
            rows = rows.assign(geom=[to_blob(shape, is_multi) for shape in shapes])
            insert_rows(db, "roofs", rows.to_dict("records"))
            if sampling_frame is not None:
                _store_sampling_frame(db, int(roofs.wave.iloc[0]), sampling_frame)
        later_waves = [*self.settings.later_waves, wave_settings]
        waves = {"later_waves": later_waves} if wave_settings else {}
        self.update_settings(roofs=len(self.roofs) + len(roofs), **waves)
        return Review.open(self.directory)

    def add_blocks(
        self,
        blocks: pd.DataFrame,
        frame: BlockFrame | None = None,
        wave_settings: Mapping[str, object] | None = None,
    ) -> Review:
        """Append `blocks` and return the reopened review. A new wave needs the other arguments."""
        previous = self.stored_blocks
        with self.open_transaction() as transaction:
            self._require_unchanged(len(read_blocks(transaction.db)), previous)
            insert_blocks(transaction.db, blocks)
            if frame is not None:
                store_block_frame(transaction.db, int(blocks.wave.iloc[0]), frame)
        waves = (
            {"block_waves": [*self.settings.block_waves, wave_settings]} if wave_settings else {}
        )
        self.update_settings(blocks=len(previous) + len(blocks), **waves)
        return Review.open(self.directory)

    def _require_unchanged(self, stored_count: int, cached_units: pd.DataFrame) -> None:
        if stored_count != len(cached_units):
            raise InputError(f"{self.directory} got another wave during this draw. Draw again.")

    def read_ratings(
        self, include_excluded: bool = False, include_deferred: bool = False
    ) -> pd.DataFrame:
        """Return the current ratings as RATING_COLUMNS, by rating index and creation time.

        Deferred ratings await a pull from OpenStreetMap. They are work done, but no data yet.
        """
        with self._open_for_reading() as db:
            cursor = db.execute("SELECT * FROM verdicts ORDER BY fid")
            names, rows = [column[0].lower() for column in cursor.description], cursor.fetchall()
        rows, people = _select_current_rows(rows)
        spellings: dict[str, str] = {}
        for row, person in zip(rows, people, strict=True):
            spellings.setdefault(person, row["reviewer"] or "")
        table = np.array(list(map(tuple, rows)), object).reshape(len(rows), len(names))
        columns = dict(zip(names, table.T.tolist(), strict=True))
        columns["verdict"] = [_read_verdict(row) for row in rows]
        columns["reviewer"] = [spellings[person] for person in people]
        ratings = pd.DataFrame({n: _convert_column(n, columns[n]) for n in RATING_COLUMNS})
        if not include_excluded and (excluded := self.read_excluded()):
            is_kept = np.array([person not in excluded for person in people], bool)
            ratings = ratings[is_kept].reset_index(drop=True)
        if not include_deferred and (deferred := is_deferred(ratings)).any():
            ratings = ratings[~deferred].reset_index(drop=True)
        return ratings

    def has_ratings(self) -> bool:
        """Return whether any rating is not deferred. Those of excluded reviewers count."""
        with self._open_for_reading() as db:
            verdicts = {text for (text,) in db.execute("SELECT DISTINCT verdict FROM verdicts")}
        may_be_deferred = not verdicts <= _VERDICT_VALUES
        return bool(len(self.read_ratings(include_excluded=True) if may_be_deferred else verdicts))

    def count_pending_marks(self) -> int:
        """Return the number of marks that await a pull, except those of excluded reviewers."""
        with self._open_for_reading() as db:
            query = "SELECT reviewer FROM verdicts WHERE verdict = ?"
            rows = db.execute(query, [Verdict.MAPPED.value]).fetchall()
        excluded = self.read_excluded() if rows else set()
        return sum(normalize_person_name(name or "") not in excluded for (name,) in rows)

    def store_ratings(self, ratings: Sequence[Rating]) -> None:
        with self.open_transaction() as transaction:
            transaction.store_ratings(ratings)

    def update_settings(self, **settings: object) -> None:
        with edit_document(REVIEW_FORMAT, self.directory / REVIEW_SETTINGS) as document:
            document.update(settings, version=REVIEW_FORMAT.version)


def list_study_reviews(study_directory: Path) -> list[Review]:
    paths = sorted(study_directory.glob(f"[!.]*/{REVIEW_SETTINGS}"))
    return [Review.open(path.parent) for path in paths]


def split_units(units: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the roofs and the blocks of `units`. Without a `unit_type`, all are roofs."""
    if "unit_type" not in units:
        return units, units[:0]
    is_roof = units.unit_type == UnitType.ROOF.value
    return units[is_roof].infer_objects(), units[~is_roof]


def join_units(roofs: pd.DataFrame, blocks: pd.DataFrame) -> pd.DataFrame:
    """Concatenate `roofs` and `blocks`. An empty table does not affect the column types."""
    if roofs.empty or blocks.empty:
        return roofs if blocks.empty else blocks
    return pd.concat([roofs, blocks], ignore_index=True)


def _store_sampling_frame(db: sqlite3.Connection, wave: int, sampling_frame: pd.DataFrame) -> None:
    db.executemany(
        "INSERT INTO frame (wave, square, roof_area_m2, roofs) VALUES (?, ?, ?, ?)",
        ((wave, *row) for row in sampling_frame[["roof_area_m2", "roofs"]].itertuples()),
    )


def _select_current_rows(rows: Sequence[sqlite3.Row]) -> tuple[list[sqlite3.Row], list[str]]:
    """Return the last of `rows` for each rating, and its normalized reviewer.

    They are ordered by rating index, then by when the rating was begun, then by its first row.
    """
    person_by_name = {
        name: normalize_person_name(name or "") for name in {r["reviewer"] for r in rows}
    }
    current = {}
    for row in rows:
        look = _RATING_DEFAULTS["look"] if row["look"] is None else row["look"]
        current[row["building_id"], person_by_name[row["reviewer"]], int(float(look))] = row
    keys = sorted(
        current, key=lambda k: (k[2], current[k]["begun"] is None, current[k]["begun"] or "")
    )
    return [current[key] for key in keys], [key[1] for key in keys]


def _read_verdict(row: sqlite3.Row) -> str:
    text = row["verdict"]
    return str(text if text in _VERDICT_VALUES else parse_row_verdict(row).value)


def _convert_column(name: str, values: list[Any]) -> pd.Series:
    """Return `values` in the type of the rating column `name`, with its default for NULL."""
    default = _RATING_DEFAULTS.get(name)
    values = [default if value is None else value for value in values]
    if (dtype := _DTYPES[RATING_COLUMNS[name]]) is str:
        return pd.Series(values, dtype=str)
    return pd.Series(np.array(values, float).astype(dtype))


def _read_table(db: sqlite3.Connection, name: str) -> pd.DataFrame:
    cursor = db.execute(f"SELECT * FROM {name} ORDER BY fid")  # nosec B608
    return pd.DataFrame(map(tuple, cursor), columns=[column[0] for column in cursor.description])
