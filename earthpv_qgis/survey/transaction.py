"""A transaction on `review.gpkg`: rating events, the `verdicts` table and claims on roofs."""

import sqlite3
import time
from collections.abc import Callable, Sequence

from ..core.enums import Verdict
from ..core.errors import InputError
from ..events.file_versions import EXTERNAL_EDIT_ACTION, find_standing_versions, get_source
from ..events.migrations import Tables, migrate_review, migrate_reviewer_names
from ..events.model import EventKey, EventKind, EventValue, normalize_person_name, normalize_subject
from ..events.projection import Projection, Row
from ..events.store import EventStore, generate_id
from ..storage.geopackage import has_table
from .file_ratings import RATED_ACTION, complete_rating
from .marks import Measurement, apply_measurement, make_measurement_key
from .rating import PROVISIONAL, RATING_COLUMNS, Rating, RatingKey, make_event_key, parse_verdict

CLAIM_TIMEOUT_S = 1800
"""A reviewer's claim on a roof expires after this time."""
_COMPARED_COLUMNS = [name for name in RATING_COLUMNS if name not in ("reviewer", "source", "at")]
REVIEW_TABLES: Tables = {
    "roofs": {
        "wave": "INTEGER",
        "size": "REAL",
        "next_priority": "REAL",
        "spread_position": "REAL",
        "flagged": "BOOLEAN",
        "known_pv_m2": "REAL",
        "neighbours": "TEXT",
        "visit": "INTEGER",
        "last_verdict": "TEXT",
        "last_pv_m2": "REAL",
    },
    "frame": {"wave": "INTEGER", "square": "INTEGER", "roof_area_m2": "REAL", "roofs": "INTEGER"},
    "verdicts": {
        name: sql_type
        for sql_type in ("TEXT", "INTEGER", "REAL")
        for name, own_type in {"uid": "TEXT", **RATING_COLUMNS, "begun": "TEXT"}.items()
        if own_type == sql_type
    },
}
"""The columns that every review has. `roofs` also has those of its sampling design."""
RatingSnapshot = dict[str, tuple[str, list[object]]]
"""The reviewer and the values of each current rating, by subject."""


def parse_row_verdict(row: sqlite3.Row) -> Verdict:
    """Parse the verdict of `row`, which may have been edited outside the plugin."""
    location = f"Row {row['fid']} of the review's table of verdicts"
    verdict = parse_verdict(row["verdict"] or "", location)
    if verdict is Verdict.MAPPED and not row["marked_at"]:
        raise InputError(
            f"{location} says mapped, which only an import or the Review tab can measure. Change "
            "it to yes with its area, or to no."
        )
    if verdict:
        return verdict
    raise InputError(f"{location} has no verdict. Give it one, or delete the row.")


def read_measurement(log: EventStore, mark: Rating) -> Measurement | None:
    """Return the measurement of `mark`. Of concurrent ones, that of the newest data holds."""
    heads = log.get_heads(make_measurement_key(mark))
    measurements = [Measurement(**event.value) for event in heads]
    return max(measurements, key=lambda measurement: measurement.as_of, default=None)


class ReviewTransaction:
    """The reads and writes of one transaction on a review."""

    def __init__(
        self,
        db: sqlite3.Connection,
        author: str = "",
        resolve_exclusions: Callable[[EventStore], set[str]] = lambda _: set(),
    ) -> None:
        self.db = db
        self._resolve_exclusions = resolve_exclusions
        self.log = EventStore(db, author)
        self._table = Projection(db, "verdicts")

    def store_ratings(self, ratings: Sequence[Rating]) -> None:
        if not all(rating.reviewer.strip() for rating in ratings):
            raise InputError("REVIEWER is empty. Enter the reviewer's name, which verdicts record.")
        for rating in ratings:
            reviewer = " ".join(rating.reviewer.split())
            value = rating.to_value() | {"reviewer": reviewer}
            key = make_event_key(*rating.key, reviewer)
            self.log.write(key, value, RATED_ACTION, author=reviewer)

    def take_snapshot(self) -> RatingSnapshot:
        """Update the `verdicts` table, and return its rows."""
        self.update_projection()
        columns = ", ".join(_COMPARED_COLUMNS)
        rows = self.db.execute(f"SELECT uid, reviewer, {columns} FROM verdicts")  # nosec B608
        return {uid: (reviewer, values) for uid, reviewer, *values in rows}

    def set_excluded(self, reviewer: str, excluded: bool) -> None:
        key = EventKind.EXCLUDED, normalize_person_name(reviewer)
        if excluded:
            self.log.write_if_changed(key, {"reviewer": reviewer}, "excluded")
        else:
            self.log.write_if_changed(key, None, "let back in")

    def claim_roof(self, rating_key: RatingKey, reviewer: str, only_if_unrated: bool) -> bool:
        """Add a roof to the claims of `reviewer`, and return whether it was available."""
        name = normalize_person_name(reviewer)
        query = "SELECT 1 FROM claims WHERE building_id = ? AND reviewer != ? AND until >= ?"
        is_claimed = self.db.execute(query, [rating_key[0], name, time.time()]).fetchone()
        if is_claimed or (only_if_unrated and self._is_rated(rating_key, name)):
            return False
        claim = rating_key[0], name, time.time() + CLAIM_TIMEOUT_S
        self.db.execute("INSERT INTO claims VALUES (?, ?, ?)", claim)
        return True

    def release_claims(self, reviewer: str) -> None:
        """Delete the claims of `reviewer`, and all expired ones."""
        name = normalize_person_name(reviewer)
        self.db.execute("DELETE FROM claims WHERE reviewer = ? OR until < ?", [name, time.time()])

    def log_external_edits(self) -> None:
        """Record other programs' edits as events."""
        migrate_review(self.db, self.log, REVIEW_TABLES, _convert_row)
        if not has_table(self.db, "claims"):
            self.db.execute("CREATE TABLE claims (building_id TEXT, reviewer TEXT, until REAL)")
        if not self._table.is_tracked:
            self._table.track_edits(self.log.get_all_current(EventKind.VERDICT))
        rows, deleted = self._table.get_edits()
        for subject in deleted:
            self.log.write_if_changed((EventKind.VERDICT, subject), None, "verdict deleted")
        for row in rows:
            key, value = _convert_row(row)
            if row["uid"] and normalize_subject(EventKind.VERDICT, row["uid"]) == key[1]:
                key = EventKind.VERDICT, row["uid"]
            elif row["uid"]:
                self.log.write_if_changed((EventKind.VERDICT, row["uid"]), None, "verdict deleted")
            self.log.write_if_changed(key, value, EXTERNAL_EDIT_ACTION)
            self._table.assign_uid(row["fid"], key[1])
            self.log.dirty_keys.add(key)
        migrate_reviewer_names(self.db, self.log)
        self.update_projection()
        self.log.step_id = generate_id()

    def update_projection(self) -> None:
        """Update the `verdicts` table from the events that have changed."""
        changed = self.log.dirty_keys
        self.log.dirty_keys = set()
        rows: dict[str, Row | None] = {}
        changed |= {
            (EventKind.VERDICT, subject.rpartition("/")[0])
            for kind, subject in changed
            if kind is EventKind.MEASUREMENT
        }
        keys = sorted(key for key in changed if key[0] is EventKind.VERDICT)
        current = self.log.get_all_current(EventKind.VERDICT, [key[1] for key in keys])
        histories = {key: self.log.get_history(key) for key in keys if key[1] in current}
        has_files = any(get_source(event) for history in histories.values() for event in history)
        versions = self.log.get_file_versions() if has_files else []
        saved_at = {version.content_hash: f"{version.timestamp} " for version in versions}
        standing = find_standing_versions(versions)
        for key in keys:
            rows[key[1]] = None
            if event := current.get(key[1]):
                history = histories[key]
                # A file's ratings sort by when it was saved, and only then by when it was imported.
                begun = min(saved_at.get(get_source(e), "") + e.timestamp for e in history)
                value = event.value
                if len(history) > 1 and standing.get(key) and get_source(event):
                    value = complete_rating(event, history, standing[key], versions).to_value()
                if value["verdict"] == Verdict.MAPPED.value:
                    value = self._measure_mark(Rating.from_value(value)).to_value()
                values = dict.fromkeys(RATING_COLUMNS) | dict(value)  # It omits unset fields.
                rows[key[1]] = {**values, "at": event.timestamp, "begun": begun}
        self._table.write_rows(rows)
        self._table.clear_edits()

    def _measure_mark(self, mark: Rating) -> Rating:
        measurement = read_measurement(self.log, mark)
        return apply_measurement(mark, measurement) if measurement else mark

    def _is_rated(self, rating_key: RatingKey, person: str) -> bool:
        """Return whether `rating_key` has a rating.

        A mark that is asked again does not count, nor does a provisional rating by `person`.
        """
        prefix = f"{rating_key[0]}/{rating_key[1]}"
        rows = self.db.execute(
            "SELECT reviewer, page_stage FROM verdicts WHERE uid > ? AND uid < ? AND "
            "(has_new_panels AND verdict = 'yes' AND pv_m2 IS NULL AND markers IS NULL) "
            "IS NOT TRUE",
            [f"{prefix}/", f"{prefix}0"],
        )
        stages = {normalize_person_name(name): stage for name, stage in rows}
        names = {name for name, stage in stages.items() if (name, stage) != (person, PROVISIONAL)}
        return bool(names and names - self._resolve_exclusions(self.log))


def _convert_row(row: sqlite3.Row) -> tuple[EventKey, EventValue]:
    """Return the event key and value of a `row` of the table `verdicts`."""
    verdict = parse_row_verdict(row)
    reviewer = row["reviewer"] or "not named"
    rating = Rating.from_value(dict(row) | {"verdict": verdict, "reviewer": reviewer})
    return make_event_key(*rating.key, reviewer), rating.to_value()
