"""Everything that depends on an old stored format. Other modules see only the current ones.

A study (formats 1 and 2) is migrated when it is opened, and a review (1 and 2) at its first write.
Until then, a review is upgraded as it is read. So are results (training 1, capacity 1, and the
scores of release 0.1.0), which are never rewritten. A review's results (1) are never read.
"""

import json
import shutil
import sqlite3
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import count, groupby
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import shapely

from ..core.arrays import IndexArray
from ..core.enums import Design
from ..core.imagery_source import (
    ImagerySource,
    LicenceClass,
    SourceType,
    is_keyless_bing_address,
    is_osm_only_address,
)
from ..geometry.cells import parse_cell_name
from ..geometry.hashing import hash_geometry, hash_strings
from ..geometry.km_grid import SQUARE_KEYS_PER_CELL, get_square_boxes
from ..storage.atomic_write import stage_directory
from ..storage.documents import Document, DocumentFormat
from ..storage.geopackage import add_table, copy_database, from_blobs, has_table, list_columns
from .model import EventKey, EventKind, EventValue, normalize_subject
from .projection import Projection
from .store import LOG_TABLES, EventStore, generate_id

Tables = Mapping[str, Mapping[str, str]]
"""The SQL type of each column, by table."""

_ORIGINAL_TABLES = "roofs", "verdicts"
"""Every review format has these, so a file without them is corrupt."""
_SCORE_FLOOR = 0.02
"""The lower bound on the score in format 1's measure of size."""
_MAX_FRAME_GROWTH = 1.1
_COMPLETE_COVERAGE = 0.995


def back_up_if_outdated(
    document_format: DocumentFormat, version: int, settings: Path, database: Path
) -> bool:
    """Return whether `version` is outdated, and if so copy both files to backup-format-N once."""
    if version >= document_format.version:
        return False
    backup_directory = settings.parent / f"backup-format-{version}"
    if not (backup_directory / settings.name).exists():
        with stage_directory(backup_directory) as staging:
            copy_database(database, staging / database.name)
            shutil.copyfile(settings, staging / settings.name)
    return True


def migrate_study(db: sqlite3.Connection, log: EventStore) -> bool:
    """Create a missing event log from the table `history`, and return whether it was missing.

    The caller then logs what the other tables hold beyond that history, like any external edit.
    """
    if EventStore.exists(db):
        return False
    EventStore.create_tables(db)
    for trigger in ("boundary_edited", "quadrat_deleted"):
        db.execute(f"DROP TRIGGER IF EXISTS {trigger}")
    quadrats = Projection(db, "quadrats")
    quadrats.add_columns()
    db.execute("ALTER TABLE history ADD COLUMN author TEXT")
    rows = db.execute("SELECT * FROM history WHERE geom IS NOT NULL ORDER BY quadrat, fid")
    used_uids = set()
    for fid, group in groupby(rows.fetchall(), lambda row: row["quadrat"]):
        history = list(group)
        stem = hash_geometry(from_blobs([history[0]["geom"]])[0])
        candidates = (f"{stem}-{n}" if n else stem for n in count())
        uid = next(candidate for candidate in candidates if candidate not in used_uids)
        used_uids.add(uid)
        for index, row in enumerate(history):
            log.step_id = generate_id()
            _replay_history_row(log, uid, row, is_first=index == 0)
        quadrats.assign_uid(fid, uid)
    log.step_id = generate_id()
    log.unlisted_events.clear()  # the table `history` already has these rows
    return True


def _replay_history_row(log: EventStore, uid: str, row: sqlite3.Row, is_first: bool) -> None:
    write = partial(log.write, timestamp=row["at"])
    action = row["event"]
    detail = json.loads(row["detail"])
    if is_first:
        write((EventKind.PRESENT, uid), {}, "added")
    boundary = from_blobs([row["geom"]])[0]
    wkb = shapely.multipolygons(shapely.get_parts(boundary)).wkb
    previous = log.get_current((EventKind.BOUNDARY, uid))
    if previous is None or previous.shape != wkb:
        value = {"shape": hash_geometry(boundary)}
        write((EventKind.BOUNDARY, uid), value, "" if is_first else "edited", wkb)
    name = log.get_current((EventKind.NAME, uid))
    if row["name"] and (name is None or name.value["name"] != row["name"]):
        write((EventKind.NAME, uid), {"name": row["name"]}, "renamed" if name else "")
    declared = log.get_current((EventKind.DECLARATION, uid))
    if action == "declared":
        write((EventKind.DECLARATION, uid), detail, action, author=detail["declaration"]["mapper"])
    elif action == "voided" and declared:
        write(declared.key, {**declared.value, **detail, "labels": None}, action)
    elif action in ("held out", "let back in"):
        write((EventKind.HELD_OUT, uid), detail if action == "held out" else None, action)
    elif action == "deleted":
        write((EventKind.PRESENT, uid), None, action)
    elif detail and action not in ("renamed", "edited"):
        subject = f"{uid}/{hash_strings([row['at'], action, row['detail']])}"
        write((EventKind.REMARK, subject), detail, "" if action == "added" else action)


def migrate_review(
    db: sqlite3.Connection,
    log: EventStore,
    tables: Tables,
    parse_row: Callable[[sqlite3.Row], tuple[EventKey, EventValue]],
) -> None:
    """Add what `db` lacks of `tables`, and create a missing event log from the table `verdicts`."""
    for table, columns in tables.items():
        if table not in _ORIGINAL_TABLES and not has_table(db, table):
            add_table(db, table, ", ".join(map(" ".join, columns.items())))
        for column in _list_missing_columns(db, table, columns):
            db.execute(f"ALTER TABLE {table} ADD COLUMN {column} {columns[column]}")
    if EventStore.exists(db):
        return
    EventStore.create_tables(db)
    for row in db.execute("SELECT * FROM verdicts ORDER BY fid").fetchall():
        (kind, subject), value = parse_row(row)
        # Every release must derive the same id, so the name is folded as release 0.3.0 did.
        name = " ".join(value["reviewer"].split()).casefold()
        key = kind, "/".join([*subject.split("/")[:2], name])
        log.write(key, value, "judged", timestamp=_get_timestamp(row), author=value["reviewer"])
        Projection(db, "verdicts").assign_uid(row["fid"], key[1])


def migrate_reviewer_names(db: sqlite3.Connection, log: EventStore) -> None:
    """Merge the keys of names that formats up to 3 told apart, such as NFC and NFD spellings.

    The table `renamed_subjects` keeps the subjects from which those events' ids were computed.
    """
    if has_table(db, "renamed_subjects"):
        return
    db.execute("CREATE TABLE renamed_subjects (id TEXT, subject TEXT)")
    rows = db.execute(
        "SELECT id, kind, subject FROM events WHERE kind IN ('verdict', 'excluded')"
    ).fetchall()
    outdated = [row for row in rows if normalize_subject(EventKind(row[1]), row[2]) != row[2]]
    db.executemany("INSERT INTO renamed_subjects VALUES (?, ?)", [(r[0], r[2]) for r in outdated])
    for key in {(EventKind(kind), subject) for _, kind, subject in outdated}:
        log.rename_key(key, normalize_subject(*key))


def emulate_current_review(db: sqlite3.Connection, tables: Tables) -> None:
    """Let `db` be read as if it had all of `tables` and an event log, without changing its file.

    SQLite resolves a name to a temporary table or view first. Missing columns read as NULL.
    """
    for table, columns in {**tables, **LOG_TABLES}.items():
        if table not in _ORIGINAL_TABLES and not has_table(db, table):
            db.execute(f"CREATE TEMP TABLE {table} (fid, {', '.join(columns)})")
        elif missing := _list_missing_columns(db, table, columns):
            nulls = ", ".join(f"NULL AS {column}" for column in missing)
            db.execute(f"CREATE TEMP VIEW {table} AS SELECT *, {nulls} FROM main.{table}")  # nosec B608


def _list_missing_columns(db: sqlite3.Connection, table: str, names: Collection[str]) -> list[str]:
    existing = list_columns(db, table)
    return [name for name in names if name not in existing]


def _get_timestamp(row: sqlite3.Row) -> str:
    """Return the time of `row`, with its fid as microseconds: old files stored whole seconds."""
    if not row["at"]:
        return ""
    time = datetime.fromisoformat(row["at"]).replace(microsecond=row["fid"] % 10**6)
    return time.isoformat(timespec="microseconds")


def upgrade_sampled_roofs(roofs: pd.DataFrame, settings: Document) -> None:
    """Fill in the design columns of the `roofs` that format 1 drew, which have no `wave`."""
    roofs["visit"] = roofs.visit.fillna(1).astype(int)
    is_old = roofs.wave.isna()
    roofs["wave"] = roofs.wave.fillna(1).astype(int)
    flagged = roofs.p_roofclf >= (settings["threshold"] or np.inf)
    roofs["flagged"] = np.where(is_old, flagged, roofs.flagged == 1)
    if Design(settings["design"]) is Design.CAPACITY and is_old.any():
        last_priority = settings.get("next_priority") or np.nan
        roofs.loc[is_old, "size"] = roofs.p_roofclf.clip(_SCORE_FLOOR) * roofs.roof_area_m2
        roofs.loc[is_old, "next_priority"] = np.append(roofs.priority[is_old][1:], last_priority)


@dataclass(frozen=True)
class MissingFrame:
    """Stands in for the sampling frame of a wave of format 1, which stored only its roof count."""

    roof_count: float


WaveFrame: TypeAlias = pd.DataFrame | MissingFrame
"""The three `*_missing_frames` functions below convert these to tables."""


def get_wave_frame(stored: Mapping[int, pd.DataFrame], wave: int, settings: Document) -> WaveFrame:
    return stored.get(wave, MissingFrame(settings.get("frame_roofs", 0)))


def fill_missing_frames(frames: Sequence[WaveFrame], default: pd.DataFrame) -> list[pd.DataFrame]:
    """Return `frames`, with `default` in place of each missing one."""
    return [default if isinstance(frame, MissingFrame) else frame for frame in frames]


def approximate_missing_frames(
    frames: Sequence[WaveFrame], square_keys: IndexArray
) -> tuple[list[pd.Series], bool]:
    """Return the roof area per square of each of `frames`, and whether none was missing.

    A missing frame gets the widest stored one, or else equal areas in the sampled `square_keys`.
    """
    stored = [frame for frame in frames if isinstance(frame, pd.DataFrame)]
    uniform = pd.DataFrame({"roof_area_m2": 1.0}, np.unique(square_keys))
    filled = fill_missing_frames(frames, max(stored, key=len, default=uniform))
    return [frame.roof_area_m2 for frame in filled], len(stored) == len(frames)


def infer_missing_frames(
    frames: Sequence[WaveFrame], roofs: pd.DataFrame, squares: pd.DataFrame
) -> list[pd.DataFrame]:
    """Return `frames`, with each missing one reconstructed from its wave's `roofs`."""
    return [
        _infer_frame(roofs[roofs.wave == wave], frame.roof_count, squares)
        if isinstance(frame, MissingFrame)
        else frame
        for wave, frame in enumerate(frames)
    ]


def _infer_frame(
    wave: pd.DataFrame, frame_roof_count: float, squares: pd.DataFrame
) -> pd.DataFrame:
    """Reconstruct the sampling frame of a `wave` of format 1, which did not store it.

    It held the scored roofs of the sampled cells and of cells of similar density. If these exceed
    `frame_roof_count`, the area has since grown, and the sample's convex hull bounds it. `squares`
    summarises the current scored roofs, with `in_quadrats` and `cell_density`.
    """
    keys = squares.index.to_numpy()
    density = wave.density_per_km2
    inside = np.isin(keys // SQUARE_KEYS_PER_CELL, list(map(parse_cell_name, wave.cell.unique())))
    inside |= squares.cell_density.between(density.min(), density.max()).to_numpy()
    if (squares.roofs - squares.in_quadrats)[inside].sum() > _MAX_FRAME_GROWTH * frame_roof_count:
        hull = shapely.geometrycollections(wave.geometry.to_numpy()).convex_hull
        inside &= shapely.intersects(hull, shapely.box(*get_square_boxes(keys).T))
    return squares[inside]


def get_survey_id(study_settings: Document) -> str:
    """Return the id that a study shares with its copies and work packages.

    Older releases stored none. Copies must agree on the substitute, so it derives from the name.
    """
    return study_settings.get("survey") or hash_strings([str(study_settings.get("name"))])[:16]


def infer_visit_number(settings: Document, related: Sequence[Document]) -> int:
    """Return the visit of the review with `settings`, among the `related` reviews of its survey.

    A review that records none belongs to the last revisit that was created before it.
    """
    if "visit" in settings:
        return settings["visit"]
    revisits = [other for other in related if other.get("replaces")]
    if replacing := [other["visit"] for other in revisits if settings["draw"] in other["replaces"]]:
        return min(replacing) - 1
    created = settings.get("created", "")
    return max((other["visit"] for other in revisits if other["created"] <= created), default=1)


def upgrade_years(document: Document) -> Document:
    """List the entries of format 1, which are in no event log, as `unlogged`."""
    if document["version"] > 1:
        return document
    return document | {"unlogged": [{"year": year} for year in document["years"]]}


def is_edited_since_years_1(review_directory: Path) -> bool:
    """Return whether a review was written to after any `years.json` of format 1 could have been."""
    return (review_directory / "backup-format-3").exists()


def is_josm_profile_outdated(batch_directory: Path) -> bool:
    """Return whether the JOSM preferences are missing, or predate the question for blocks."""
    preferences = batch_directory / "preferences.xml"
    return not (preferences.exists() and "earthpv.question.block" in preferences.read_text("utf-8"))


def upgrade_training_summary(summary: Document) -> Document:
    """Supply the list of files and the quadrats' inclusion probabilities, which format 1 lacks."""
    if summary["version"] > 1:
        return summary
    files = ["model.json", "buildings.gpkg", "quadrats.gpkg", "folds.csv", "report.html"]
    files += ["ablation.csv"] if summary.get("ablation") else []
    folds = [{"probability": None, **fold} for fold in summary.get("folds", [])]
    return {"files": files, **summary, "folds": folds}


def upgrade_capacity_summary(summary: Document) -> Document:
    """Upgrade formats 1 and 2, which measured no PV off the footprints and so gave no total."""
    if summary["version"] > 2:
        return summary
    if summary["version"] == 1:
        summary = _upgrade_first_capacity_summary(summary)
    reason = "not measured: an earlier release wrote this result. Run the estimate again."
    return summary | {
        "complete": False,
        "covers_roofs": summary.get("complete", False),
        "off_footprint_status": "not drawn",
        "blocks": {"drawn": 0, "rated": 0, "samples": [], "not_counted": {}},
        "not_measured": summary.get("not_measured", {}) | {"off_footprint_mwp": reason},
    }


def _upgrade_first_capacity_summary(summary: Document) -> Document:
    """Supply format 1's list of files and coverage, and make a review's estimate the total."""
    files = ["cells.csv", "cells.gpkg", "report.html"]
    files += ["regions.csv"] if summary.get("regions") else []
    summary = {"files": files, **summary}
    if counts := summary.get("buildings"):
        fraction = 1 - (counts["no_imagery"] + counts["out_of_domain"]) / counts["buildings"]
        summary |= {"measured_share": fraction, "complete": fraction >= _COMPLETE_COVERAGE}
    if reviewed := summary.get("reviewed"):
        summary |= {name: reviewed[name] for name in ("best_mwp", "pv_area_m2")}
    return summary


def upgrade_capacity_options(options: Document) -> Document:
    """Drop `dedup="distance"` from a study's capacity `options`; 0.4.0 removed that rule."""
    return {name: item for name, item in options.items() if (name, item) != ("dedup", "distance")}


def upgrade_study_settings(settings: Document) -> Document:
    """Convert `basemap` and `earlier_basemap` of formats 1 and 2 to imagery sources."""
    settings = dict(settings)
    is_simulated = settings.get("simulated_seed") is not None
    if basemap := settings.pop("basemap", None):
        sources = [_upgrade_basemap(basemap, is_simulated)]
        settings["imagery_sources"] = sources if basemap.get("name") else []
    if (basemap := settings.pop("earlier_basemap", None)) is not None:
        baseline = _upgrade_basemap(basemap, is_simulated, "before")
        settings["baseline_source"] = baseline if basemap else None
    return settings


def _upgrade_basemap(basemap: Document, is_simulated: bool, simulated_layer: str = "") -> Document:
    """Set a licence class only where `basemap` implies one. Its tiles ended at zoom 19."""
    address, for_osm = basemap.get("address", ""), basemap.get("for_osm", True)
    licence_class = None
    if is_osm_only_address(address):
        licence_class = LicenceClass.OSM_ONLY
    elif not for_osm:
        licence_class = LicenceClass.PRIVATE
    source = ImagerySource(
        basemap.get("name", ""),
        address="" if is_keyless_bing_address(address) else address,
        licence_class=licence_class,
        max_zoom=19,
        first_date=basemap.get("date", ""),
        last_date=basemap.get("date", ""),
        allows_osm_tracing=for_osm,
    )
    if is_simulated and for_osm and not address:  # the demo drew its true arrays instead
        source = replace(
            source,
            source_type=SourceType.SIMULATED,
            address="true_pv.gpkg",
            licence_class=LicenceClass.OPEN,
            coverage=shapely.box(73.0, 30.5, 73.3, 30.7),
            provider_options=(("layers", simulated_layer),),
        )
    return source.to_document()


def upgrade_scores_manifest(manifest: Document) -> Document:
    """Supply `area_given`, which release 0.1.0 recorded only among the `inputs`."""
    if "area_given" in manifest or "inputs" not in manifest:
        return manifest
    return manifest | {"area_given": bool(manifest["inputs"].get("area"))}


def upgrade_scored_area(
    area: shapely.Geometry, manifest: Document, compute_roof_extent: Callable[[], shapely.Geometry]
) -> shapely.Geometry:
    """Clip an implicit `area` to the roofs: release 0.1.0 stored the outline of all the imagery."""
    return area if manifest["area_given"] else area.intersection(compute_roof_extent())


def is_overview_layer(path: Path) -> bool:
    """Return whether squares replace the layer `path` at large scales; format 1 has no squares."""
    return path.stem == "cells" and path.with_name("squares.gpkg").exists()


def adapt_partial_filter(expression: str, field_names: Collection[str]) -> str:
    """Return the filter for partly measured areas; a capacity of format 1 has only `in_domain`."""
    return expression if "measured_share" in field_names else 'NOT "in_domain"'
