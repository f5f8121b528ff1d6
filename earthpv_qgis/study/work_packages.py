"""Work packages: a small zip for each team member, and the zip that they return."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from itertools import count
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pandas as pd
import shapely

from ..core.errors import InputError
from ..core.imagery_source import ImagerySource
from ..core.progress import SILENT, Progress
from ..events.model import QUADRAT_KINDS, Event, EventKind, normalize_person_name
from ..events.store import generate_id
from ..geometry.geodesy import buffer_bounds
from ..labels.declarations import StudyQuadrat
from ..labels.mapping_pack import write_mapping_pack
from ..labels.quadrat_repository import get_quadrat_uid
from ..storage.atomic_write import stage_file
from ..storage.disk_space import translate_disk_full
from ..storage.file_operations import to_portable_name, use_temporary_directory
from ..storage.footprint_reader import read_footprints_near
from ..storage.geopackage import copy_database
from ..storage.overwrite_protection import require_absent
from ..storage.vector_layers import as_layer
from ..storage.vector_writer import write_layer
from ..survey.aerial_store import AERIAL_COLUMNS
from ..survey.assignments import list_assignments
from ..survey.batch_allocation import name_batches
from ..survey.clients.batch_files import AUDIT_STEM, RERATING_STEM, write_review_pack
from ..survey.rating import AUDIT_INDEX
from ..survey.repository import REVIEW_DATABASE, REVIEW_SETTINGS, Review, split_units
from ..survey.visits import select_latest_visit
from . import practice_roofs
from .conflicted_copies import require_merged_copies
from .import_sources import FOOTPRINTS_FILE, open_import_source
from .label_conflicts import PanelHistory
from .merge import merge_work
from .reviews import list_review_directories, list_reviews
from .shared_imagery import (
    group_by_route,
    select_josm_source,
    to_shared_source,
    warn_of_local_sources,
    warn_of_substituted_sources,
    write_imagery_sessions,
)
from .study import DATABASE_FILE, SETTINGS_FILE, STUDY_FORMAT, Study
from .team import Member, read_team_status
from .years import migrate_years

_MARGIN_M = 150
"""Footprints within this distance of a quadrat are included, since its check reads them."""
_MODEL_COLUMNS = "p_roofclf", "sppi", "sppi_agrees", "known_pv_m2", *AERIAL_COLUMNS
_DESIGN_COLUMNS = (
    "size",
    "priority",
    "next_priority",
    "spread_position",
    "inclusion_probability",
    "square_fraction",
)
_REVIEW_KEYS = "draw", "design", "label", "created"
_IDENTITY_KEYS = "name", "survey", "share_of", "team"


def write_work_packages(
    study: Study, members: Sequence[Member], directory: Path, progress: Progress = SILENT
) -> list[Path]:
    """Write a zip for each of `members` with unfinished tasks. No existing file is replaced."""
    if study.read_settings().team is None:
        with study.edit_settings() as document:
            document["team"] = document.get("team") or generate_id()
    quadrats = study.database.read_quadrats()
    status = read_team_status(study, quadrats)
    practice = practice_roofs.select_practice_roofs(study)
    reviews = [(each, list_assignments(each)) for each in select_latest_visit(list_reviews(study))]
    paths = []
    for index, member in enumerate(members):
        progress.report(index / len(members))
        tasks = [task for task in status.get_tasks(member.name) if not task.is_done]
        if not tasks:
            progress.warn(f"{member.name} has nothing left to do, and gets no file.")
            continue
        uids = {task.subjects[0].partition("/")[2] for task in tasks if not task.review_directory}
        pending = [(review, _select_pending(member.name, rows)) for review, rows in reviews]
        pending = [(review, rows) for review, rows in pending if len(rows)]
        is_new = pending and practice_roofs.is_new_reviewer(study, member.name)
        assigned = [quadrat for quadrat in quadrats if quadrat.uid in uids]
        package = _WorkPackage(
            study, member.name, assigned, pending, practice if is_new else [], progress.warn
        )
        with _make_temporary_directory() as temporary:
            write = package.write_for_josm if member.only_josm else package.write_for_qgis
            write(temporary)
            stem = f"{study.read_settings().name} for {member.name}"
            paths.append(_write_zip(temporary, directory, stem))
    if paths:
        warn_of_local_sources(study.read_settings(), progress.warn)
    return paths


def open_work_package(path: Path, directory: Path, progress: Progress = SILENT) -> Study:
    """Unpack the work package `path` into `directory`, or update the one that is there."""
    with open_import_source([path]) as source:
        if source.package is None:
            raise InputError(
                f"{path} is no share for QGIS. One for JOSM is unpacked, and has a READ-ME; a "
                "whole study is imported on the Team tab."
            )
        if not (directory / SETTINGS_FILE).exists():
            require_absent(directory, (FOOTPRINTS_FILE, practice_roofs.PRACTICE_FILE_NAME))
            Study.create(directory, **source.package.read_keys(*_IDENTITY_KEYS))
        if not (study := Study.open(directory)).is_same_package(source.package):
            raise InputError(f"{directory} holds another study or share. Choose an empty one.")
    merge_work(study, path, progress=progress)
    return study


def is_package_update(study: Study, path: Path) -> bool:
    """Return whether `path` is a work package for the same member and team as `study`."""
    with open_import_source([path]) as source:
        return source.package is not None and study.is_same_package(source.package)


def export_work(study: Study, directory: Path) -> Path:
    """Write the event logs of `study`, without imagery or results, as a zip in `directory`."""
    require_merged_copies([study.folder])
    with _make_temporary_directory() as temporary:
        study.database.synchronize()
        migrate_years(study.folder, list_reviews(study))
        copy_database(study.database.path, temporary / DATABASE_FILE)
        settings = study.read_keys(*_IDENTITY_KEYS)
        STUDY_FORMAT.write(temporary / SETTINGS_FILE, settings | {"returned": True})
        for source in list_review_directories(study):
            (copy := temporary / source.name).mkdir()
            copy_database(source / REVIEW_DATABASE, copy / REVIEW_DATABASE)
            shutil.copyfile(source / REVIEW_SETTINGS, copy / REVIEW_SETTINGS)
        sender = study.author or study.package_owner or "a teammate"
        return _write_zip(temporary, directory, f"{study.read_settings().name} from {sender}")


@contextmanager
def _make_temporary_directory() -> Iterator[Path]:
    with use_temporary_directory() as directory, translate_disk_full(directory):
        yield directory


def _select_pending(person: str, assignments: pd.DataFrame) -> pd.DataFrame:
    is_assignee = assignments.person.map(normalize_person_name) == normalize_person_name(person)
    return assignments[is_assignee & ~assignments.done]


def _write_zip(source: Path, directory: Path, stem: str) -> Path:
    """Zip `source` into `directory`, under an unused, dated name that is valid on Windows."""
    stem = to_portable_name(stem)[:100] + f" {date.today()}"
    paths = (directory / (f"{stem} ({n}).zip" if n > 1 else f"{stem}.zip") for n in count(1))
    path = next(path for path in paths if not path.exists())
    with stage_file(path) as staged, ZipFile(staged, "w", ZIP_DEFLATED) as archive:
        for file in sorted(source.rglob("[!.]*")):
            archive.write(file, file.relative_to(source))
    return path


@dataclass(frozen=True)
class _WorkPackage:
    """The unfinished tasks of one team member."""

    study: Study
    person: str
    quadrats: list[StudyQuadrat]
    assignments: list[tuple[Review, pd.DataFrame]]
    practice: list[practice_roofs.PracticeRoof]
    warn: Callable[[str], object]

    def write_for_qgis(self, directory: Path) -> None:
        settings = self.study.read_settings()
        baseline = settings.baseline_source
        package = Study.create(
            directory,
            settings.name,
            share_of=self.person,
            team=settings.team,
            imagery_sources=[to_shared_source(s).to_document() for s in settings.imagery_sources],
            baseline_source=to_shared_source(baseline).to_document() if baseline else None,
        )
        with package.database.open() as transaction:
            transaction.log.merge_events(self._collect_quadrat_events())
        if self.quadrats and (buildings := settings.get_input("buildings")):
            boxes = buffer_bounds(shapely.bounds([q.boundary for q in self.quadrats]), _MARGIN_M)
            wkb = read_footprints_near(as_layer(buildings), boxes, SILENT)[0].wkb
            write_layer(directory / FOOTPRINTS_FILE, pd.DataFrame(index=range(len(wkb))), wkb)
            package.link_input("buildings", directory / FOOTPRINTS_FILE)
        for review, assignments in self.assignments:
            self._write_review(directory / review.directory.name, review, assignments)
        if self.practice:
            path = directory / practice_roofs.PRACTICE_FILE_NAME
            practice_roofs.write_practice_roofs(path, self.practice)

    def write_for_josm(self, directory: Path) -> None:
        settings = self.study.read_settings()
        baseline = settings.baseline_source and to_shared_source(settings.baseline_source)
        # One pack for each source, since its licence decides whether the pack may upload.
        groups: dict[ImagerySource, list[StudyQuadrat]] = {}
        for quadrat in self.quadrats:
            groups.setdefault(select_josm_source(settings, quadrat.boundary), []).append(quadrat)
        for number, (source, quadrats) in enumerate(groups.items(), 1):
            name = f"mapping-{number}" if number > 1 else "mapping"
            write_mapping_pack(directory / name, quadrats, source, settings.name)
        for review, assignments in self.assignments:
            roofs = assignments[["building_id", "look"]].merge(review.units)
            is_audit = roofs.look == AUDIT_INDEX
            for stem, rows in (RERATING_STEM, (roofs.look > 1) & ~is_audit), (AUDIT_STEM, is_audit):
                roofs.loc[rows, "tile"] = name_batches(int(rows.sum()), 1, stem)
            warn_of_substituted_sources(settings, roofs, self.person, self.warn)
            # One pack for each route, since a pack either uploads its panels or must not.
            for index, (units, (source, *others)) in enumerate(group_by_route(settings, roofs)):
                output = directory / review.directory.name
                if index:
                    output = output.with_name(f"{output.name}-{source.route.value}")
                    self.warn(
                        f"{len(units):,} roofs or blocks of {self.person} lie on imagery of "
                        f"another licence class, and are in a second pack, {output.name}."
                    )
                write_review_pack(output, review, units, source, self.practice, baseline)
                write_imagery_sessions(output, others, units.geometry.iloc[0], self.warn)

    def _collect_quadrat_events(self) -> list[Event]:
        """Return all events of the quadrats and their panels, so that new edits supersede them."""
        kinds = *QUADRAT_KINDS, EventKind.PANEL, EventKind.ASSIGNED
        events = self.study.database.read_events(kinds)
        uids = {quadrat.uid for quadrat in self.quadrats}
        extent = shapely.union_all([quadrat.boundary for quadrat in self.quadrats])
        keys = PanelHistory(events).find_intersecting(extent)
        return [
            event
            for event in events
            if get_quadrat_uid(event) in uids
            or event.key in keys
            or (event.kind is EventKind.ASSIGNED and event.subject.partition("/")[2] in uids)
        ]

    def _write_review(self, directory: Path, review: Review, assignments: pd.DataFrame) -> None:
        """Write `review` without ratings and, if it gives a total, blinded to the scores."""
        roofs = review.units[review.units.building_id.isin(assignments.building_id)]
        if review.design.gives_total:
            blinded = dict.fromkeys(_MODEL_COLUMNS + _DESIGN_COLUMNS, np.nan)
            roofs = roofs.assign(**blinded, flagged=False)
            # A work package reveals only whether the previous visit has a rating.
            roofs = roofs.assign(last_verdict=None, last_pv_m2=roofs.last_pv_m2.clip(upper=0))
        settings = {key: review.settings.document[key] for key in _REVIEW_KEYS}
        settings["simulated"] = review.settings.simulated
        settings |= {"share": self.person, "threshold": None}
        settings |= dict(zip(("roofs", "blocks"), map(len, split_units(roofs)), strict=True))
        settings |= {"visit": review.visit, "last_date": review.settings.previous_visit_date}
        with review.open_transaction() as transaction:
            events = transaction.log.get_active_events([EventKind.BATCH_ALLOCATION])
            assigned = transaction.log.get_active_events([EventKind.ASSIGNED])
            dates = transaction.log.get_active_events([EventKind.CAPTURE_DATE])
        unit_ids = set(roofs.building_id)
        events += [event for event in dates if event.subject.partition("/")[0] in unit_ids]
        name = normalize_person_name(self.person)  # revoked assignments must be included too
        keys = {e.key for e in assigned if normalize_person_name(e.value.get("person", "")) == name}
        events += [event for event in assigned if event.key in keys]
        directory.mkdir()
        with Review.create(directory, settings, roofs).open_transaction() as transaction:
            transaction.log.merge_events(events)
