"""Merges a teammate's work into a study, or previews the merge."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..core.enums import VersionOrder
from ..core.errors import InputError
from ..core.progress import SILENT, Progress
from ..events.model import Event, EventKind
from ..events.store import EventStore, ImportRecord
from ..storage.atomic_write import stage_directory, stage_file
from ..storage.file_operations import use_temporary_directory
from ..storage.vector_layers import LayerLike
from ..survey import merge as review_merge
from ..survey.auxiliary_state import read_auxiliary_state, write_auxiliary_state
from ..survey.clients.batch_files import write_batches
from ..survey.clients.response_files import is_challenge_export, read_response_file
from ..survey.clients.responses import ResponseRow
from ..survey.create import copy_review, describe_unit_counts
from ..survey.file_ratings import describe_overruled_files, write_files
from ..survey.imagery_dates import RatingImagery
from ..survey.rating_import import read_rating_files
from ..survey.repository import Review, split_units
from ..survey.results import refresh_results
from ..survey.returned_files import ReturnedFile
from ..survey.visits import VisitKey, link_visits, select_latest_visit
from . import tile_import
from .boundary_files import ImportedQuadrat, read_boundary_source
from .conflicts import find_review_conflicts, find_study_conflicts
from .import_sources import FOOTPRINTS_FILE, ImportSource, open_import_source
from .panel_versions import PanelFile, apply_panel_versions, import_panel_file
from .practice_roofs import PRACTICE_FILE_NAME
from .quadrat_import import import_boundaries
from .reviews import list_reviews
from .shared_imagery import keep_local_addresses
from .study import Study
from .study_changes import StudyState
from .visit_matching import VisitMatcher
from .withdrawn_reviews import list_withdrawn_reviews, relocate_reviews
from .years import migrate_years, write_years_file


@dataclass(frozen=True)
class Sender:
    """The metadata that JOSM files and spreadsheets lack."""

    name: str = ""
    imagery: str = ""
    imagery_date: str = ""
    declares_complete: bool = False
    """Whether the sender declares the plain boundaries that come with labels complete."""
    before_date: str = ""
    """The date of the baseline imagery."""
    panel_layer: LayerLike | None = None
    """The outlines of the units that the files mark as mapped."""
    imagery_date_layer: LayerLike | None = None
    """Polygons with the capture date in a field `date`."""
    same_visit: bool = False
    """Whether the reviews of an unrelated study are pooled with this study's current visit."""
    file_version: VersionOrder = VersionOrder.AUTO
    """How the files relate to the sender's earlier ones."""


@dataclass
class MergeReport:
    changes: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    overruled: list[str] = field(default_factory=list)
    """A line for each file that does not stand whole, such as an older version."""
    undone_imports: set[str] = field(default_factory=set)
    """The undone imports that already contain some of the events. Those events stay inactive."""
    authors: set[str] = field(default_factory=set)
    """The authors of the new events."""
    needs_sender: bool = False
    """Whether the files contain ratings or panels without an author."""
    needs_name: bool = False
    """Whether that author must be named. MapRoulette's export names its own."""
    has_deletions: bool = False
    """Whether the files delete ratings or panels of their earlier versions."""
    has_other_visit: bool = False
    """Whether a review of an unrelated study is kept apart. `Sender.same_visit` pools it."""

    @property
    def lines(self) -> list[str]:
        lines = self.changes + self.overruled or [review_merge.NO_CHANGES_MESSAGE]
        lines = lines + [f"To settle: {conflict}." for conflict in self.conflicts]
        if self.undone_imports:
            lines.append("Some of it came with an import that was undone, and stays set aside.")
        return lines + self.warnings + self.skipped


def merge_work(
    study: Study,
    files: Path | str | Sequence[Path | str],
    sender: Sender | None = None,
    progress: Progress = SILENT,
    commit: bool = True,
) -> MergeReport:
    """Merge `files` into `study`; a dry run unless `commit`. Repeat it to recover from a crash."""
    paths = [Path(files)] if isinstance(files, Path | str) else [Path(file) for file in files]
    names = ", ".join(path.name for path in paths)
    sender = sender or Sender()
    merger = _Merger(study, sender, ImportRecord(names, sender.name.strip()), commit, progress)
    with open_import_source(paths, study) as source:
        _reject_foreign_packages(study, source, names)
        merger.report.skipped += source.warnings
        boundaries = read_boundary_source(source.other_files)
        tiles = list(map(tile_import.Tile.from_table, boundaries.tiles))
        merger.report.skipped += [*boundaries.warnings, *tile_import.describe_omissions(tiles)]
        review_files = merger.read_rating_files(source.rating_files)
        progress.report(0.2)
        if commit:  # cancelling after this point would leave a partial import
            merger.progress = replace(progress, is_cancelled=lambda: False)
        merger.merge_study(source, boundaries.quadrats)
        merger.progress.report(0.7)
        merger.merge_reviews(source)
        merger.merge_tiles(tiles)
        for review, returned in review_files:
            merger.add_ratings(review, [], returned)
        if source.package and study.is_same_package(source.package):
            merger.update_package_inputs(source.package)
    if commit and (source.reviews or tiles):
        relocate_reviews(study)
        write_years_file(study)
    return merger.report


@dataclass
class _Merger:
    study: Study
    sender: Sender
    import_record: ImportRecord
    commit: bool
    progress: Progress
    report: MergeReport = field(default_factory=MergeReport)

    def merge_study(self, source: ImportSource, boundaries: list[ImportedQuadrat]) -> None:
        """Merge the events and labels of `source`, and `boundaries`, into `study.gpkg`."""
        if not (source.studies or source.label_files or boundaries):
            return
        events = []
        for database in source.studies:
            with database.open(write=False) as other:
                events += other.log.get_active_events()
        progress = Progress(warn=self.report.skipped.append)
        panel_files = [PanelFile.read(path, progress) for path in source.label_files]
        declarer = self.sender.name.strip() if self.sender.declares_complete else ""
        with self.study.database.open(commit=self.commit) as transaction:
            transaction.log.author = self.sender.name or transaction.log.author
            before = StudyState.from_transaction(transaction)
            self._add_events(transaction.log, events)
            transaction.update_tables()
            apply_panel_versions(transaction)
            has_labels = any(quadrat.labels is not None for quadrat in boundaries)
            has_versions = bool(has_labels and transaction.log.get_file_versions())
            self.report.needs_sender |= bool(panel_files) or has_versions
            self.report.needs_name |= bool(panel_files) or has_versions
            origin = self.sender.name, self.sender.file_version
            for file in sorted(panel_files, key=lambda file: file.saved_at):
                self.report.overruled += import_panel_file(transaction, file, *origin)
            self.report.skipped += import_boundaries(transaction, boundaries, *origin, declarer)
            after = StudyState.from_transaction(transaction)
            removed_uids = before.values["Panels"].keys() - after.values["Panels"].keys()
            self.report.has_deletions |= bool(removed_uids and (panel_files or boundaries))
            self.report.changes += after.describe_changes(before)
            self.report.conflicts += map(str, find_study_conflicts(transaction))

    def merge_reviews(self, source: ImportSource) -> None:
        """Merge each review of `source` into the visit that it records."""
        if self.commit and source.reviews:
            migrate_years(self.study.folder, list_reviews(self.study))
        for directory in set(source.study_directories.values()):
            inside = [r for r in source.reviews if source.get_study_directory(r) == directory]
            migrate_years(directory, inside)
        matcher = VisitMatcher(self.study, source, self.sender.same_visit)
        self.report.has_other_visit = matcher.has_other_visit
        if matcher.has_other_visit:
            self.report.warnings.append(
                "Its reviews were drawn in another study, so they are kept as another visit and "
                "are never pooled with this study's. If both are one survey, import it again as "
                "the same survey (SAME_VISIT)."
            )
        for other in source.reviews:
            self._merge_review(other, matcher)

    def _merge_review(self, other: Review, matcher: VisitMatcher) -> None:
        own_reviews = [*list_reviews(self.study), *list_withdrawn_reviews(self.study)]
        copies = matcher.find_copies(other, own_reviews)
        target = next((own for own in copies if review_merge.is_same_sample(own, other)), None)
        new = other.units[~other.units.building_id.isin(target.units.building_id if target else [])]
        roof_count, block_count = map(len, split_units(new))
        if target is None:
            self.report.changes.append(
                f"A review of {describe_unit_counts(roof_count, block_count)}."
            )
            if self.commit:
                copies.append(self._create_review(other, matcher.get_survey_id(other)))
            elif not copies:
                with other.open_transaction() as transaction:
                    ratings = transaction.take_snapshot()
                self.report.changes += review_merge.describe_rating_changes({}, ratings)
        elif target.is_work_package == other.is_work_package:
            self.report.changes += [
                f"{target.directory.name}: {count:,} more {name}."
                for name, count in (("roofs", roof_count), ("blocks", block_count))
                if count
            ]
            if self.commit:
                extended = review_merge.add_missing_units(target, other, self.progress)
                copies[copies.index(target)] = extended
        for own in copies:
            events = review_merge.select_relevant_events(own, other)
            self.add_ratings(own, events, [], matcher.get_new_link(other))

    def merge_tiles(self, tiles: list[tile_import.Tile]) -> None:
        """Add `tiles` to the random-cell review of their draw, and import their verdicts."""
        reviews = [*list_reviews(self.study), *list_withdrawn_reviews(self.study)] if tiles else []
        for review, group in tile_import.group_tiles(tiles, reviews):
            with use_temporary_directory() as directory:
                review = self._add_tile_roofs(review, group, directory)
                sender = self.sender.name.strip() or "not named"
                sheets = tile_import.write_sheets(group, review.roofs, sender, directory)
                returned = [
                    file
                    for reviewer, paths in sheets.items()
                    for file in self._read_returned_files(review, paths, reviewer)
                ]
                self.add_ratings(review, [], returned)

    def _add_tile_roofs(
        self, review: Review | None, tiles: list[tile_import.Tile], directory: Path
    ) -> Review:
        """Return a review with all roofs of `tiles`. A dry run writes only into `directory`."""
        roofs = tile_import.list_new_roofs(tiles, review)
        if review is None:
            self.report.changes.append(f"A random-cell review of {len(roofs):,} roofs.")
            settings = tile_import.build_settings(tiles, roofs, self.study.folder)
            (directory / "review").mkdir()
            review = Review.create(directory / "review", settings, roofs)
            return self._create_review(review, "") if self.commit else review
        if len(roofs):
            self.report.changes.append(f"{review.directory.name}: {len(roofs):,} more roofs.")
            review = review if self.commit else copy_review(review, directory / "review")
            review = review.add_roofs(roofs)
            write_batches(review, review.roofs[-len(roofs) :], self.progress)
        return review

    def read_rating_files(self, files: Sequence[Path]) -> list[tuple[Review, list[ReturnedFile]]]:
        """Parse each of `files` against the review that contains its roofs."""
        sender, reviews = self.sender, list_reviews(self.study)
        files_by_review: dict[Path, list[Path]] = {}
        for file in files:
            target = _find_target_review(read_response_file(file).rows, reviews)
            if target is None:
                raise InputError(f"{file.name} holds verdicts, and this study has no review.")
            files_by_review.setdefault(target.directory, []).append(file)
        self.report.needs_sender = bool(files)
        self.report.needs_name = not all(map(is_challenge_export, files))
        if self.report.needs_name and self.commit and not sender.name.strip():
            raise InputError("Say whose file this is: its verdicts name no reviewer.")
        name = sender.name.strip() or "this person"
        reviews = list(map(Review.open, files_by_review))
        return [
            (r, self._read_returned_files(r, files_by_review[r.directory], name)) for r in reviews
        ]

    def _read_returned_files(
        self, review: Review, paths: Sequence[Path], reviewer: str
    ) -> list[ReturnedFile]:
        sender = self.sender
        returned, rejected = read_rating_files(
            review,
            paths,
            reviewer,
            RatingImagery(sender.imagery, sender.imagery_date, sender.before_date),
            replace(self.progress.subrange(0, 0.2), warn=self.report.warnings.append),
            panel_layer=sender.panel_layer,
            imagery_date_layer=sender.imagery_date_layer,
            file_version=sender.file_version,
        )
        self.report.skipped += rejected
        return returned

    def add_ratings(
        self,
        review: Review,
        events: list[Event],
        files: list[ReturnedFile],
        link: tuple[VisitKey, VisitKey] | None = None,
    ) -> None:
        """Add `events` and `files` to `review`, and record that the visits `link` are one."""
        with review.open_transaction(self.study.author, self.commit) as transaction:
            log = transaction.log
            before, excluded = transaction.take_snapshot(), log.get_all_current(EventKind.EXCLUDED)
            self._add_events(log, events)
            self.report.undone_imports |= {
                record.id
                for record in log.get_imports()
                if record.is_undone and record.id == review.settings.import_id
            }
            if link:
                link_visits(log, *link)
            write_files(log, files)
            changed_kinds = {kind for kind, _ in log.dirty_keys}
            after = transaction.take_snapshot()
            changes = review_merge.describe_rating_changes(before, after)
            self.report.has_deletions |= bool(files and before.keys() - after.keys())
            self.report.overruled += describe_overruled_files(log, files)
            for person, event in log.get_all_current(EventKind.EXCLUDED).items():
                if person not in excluded:
                    changes.append(f"{event.value['reviewer']} is excluded.")
            if EventKind.VISIT in changed_kinds:
                changes.append("It is pooled with the reviews of another study.")
            if changed_kinds == {EventKind.ESTIMATE}:
                changes.append("The year's figure.")
            if EventKind.CAPTURE_DATE in changed_kinds:
                changes.append("Capture dates of the imagery.")
            if changed_kinds and not (changes or self.report.overruled):
                changes.append("Assignments, or other versions of verdicts.")
            self.report.changes += [f"{review.directory.name}: {line}" for line in changes]
            self.report.conflicts += map(str, find_review_conflicts(review, log))
        if self.commit:  # even without a change, since a killed import may have stopped here
            refresh_results(review.directory, self.progress)

    def update_package_inputs(self, package: Study) -> None:
        """Take over the footprints and imagery of a newer `package` from the lead."""
        settings = package.read_settings()
        if settings.returned:
            return
        own_sources = self.study.read_settings().imagery_sources
        sources = keep_local_addresses(settings.imagery_sources, own_sources)
        if sources != own_sources:
            names = (f"{s.name} {s.capture_date}".strip() for s in sources)
            described = ", ".join(names) or "unset"
            self.report.changes.append(f"The imagery becomes {described}.")
        if not self.commit:
            return
        for name in (PRACTICE_FILE_NAME, FOOTPRINTS_FILE):
            if (package.folder / name).exists():
                with stage_file(self.study.folder / name) as staging_path:
                    shutil.copyfile(package.folder / name, staging_path)
        self.study.update_settings(**package.read_keys("baseline_source", "buildings"))
        self.study.set_imagery_sources(sources)

    def _add_events(self, log: EventStore, events: list[Event]) -> None:
        log.active_import = self.import_record
        self.report.undone_imports |= log.find_undone_imports(events)
        new = log.merge_events({event.id: event for event in events}.values())
        self.report.authors |= {event.author for event in new if event.author}

    def _create_review(self, other: Review, survey_id: str) -> Review:
        """Copy only the units of `other`. Its ratings follow as events, so they can be undone."""
        directory = self.study.find_unused_directory("review")
        frames = other.read_sampling_frames(), other.read_block_frames(), other.read_aerial_roofs()
        settings = other.settings.document | {"import": self.import_record.id}
        settings |= {"survey": survey_id} if survey_id else {}
        with stage_directory(directory) as staging_path:
            review = Review.create(staging_path, settings, other.stored_units, *frames)
            write_auxiliary_state(staging_path, read_auxiliary_state(other.directory))
            with review.open_transaction() as transaction:
                transaction.log.record_import(self.import_record)
            if not review.is_work_package:
                write_batches(review, review.units, self.progress)
        return Review.open(directory)


def _find_target_review(rows: list[ResponseRow], reviews: list[Review]) -> Review | None:
    """Return the review with most roofs of `rows`, preferring the named draw, then the latest."""
    ids = [row.building_id for row in rows]
    draws = {row.draw_id for row in rows}

    current = {review.directory for review in select_latest_visit(reviews)}

    def rank(review: Review) -> tuple[bool, int, bool, int]:
        match_count = int(review.units.building_id.isin(ids).sum())
        is_named = bool(match_count) and review.settings.draw_id in draws
        return is_named, match_count, review.directory in current, review.visit

    return max(reviews, key=rank, default=None)


def _reject_foreign_packages(study: Study, source: ImportSource, names: str) -> None:
    if study.package_owner is not None:
        if source.package and not study.is_same_package(source.package):
            other = source.package.read_settings()
            raise InputError(
                f"{names} is the share of {other.share_of} in {other.name}, and this is another. "
                "Nothing was imported. Open it with Study > Open a share."
            )
        return
    draws = {review.settings.draw_id for review in list_reviews(study)}
    if any(r.is_work_package and r.settings.draw_id not in draws for r in source.reviews):
        raise InputError(
            f"{names} is a share of a review that this study does not have. Nothing was imported. "
            "Open the study that it was shared from; or, to work on it, use Study > Open a share."
        )
