"""Merging of two copies of a review."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from ..core.errors import FormatError
from ..core.progress import Progress
from ..events.model import Event, EventKind
from ..storage.file_operations import use_temporary_directory
from ..storage.geopackage import copy_database, has_table, open_transaction
from .clients.batch_files import write_batches
from .repository import REVIEW_DATABASE, REVIEW_FORMAT, REVIEW_SETTINGS, Review
from .transaction import RatingSnapshot

NO_CHANGES_MESSAGE = "Nothing in it is new."


@contextmanager
def open_temporary_copy(database: Path, settings: Mapping[str, object]) -> Iterator[Review]:
    """Yield a migrated temporary copy of `database`, so that the original is never modified."""
    with open_transaction(database) as db:
        if not (has_table(db, "roofs") and has_table(db, "verdicts")):
            raise FormatError(f"{database} holds no review. Choose a review.gpkg.")
    with use_temporary_directory() as directory:
        copy_database(database, directory / REVIEW_DATABASE)
        current_settings = {**settings, "version": REVIEW_FORMAT.version}
        REVIEW_FORMAT.write(directory / REVIEW_SETTINGS, current_settings)
        review = Review.open(directory)
        with review.open_transaction():
            pass  # opening a transaction migrates the file
        yield review


def is_same_sample(target: Review, source: Review) -> bool:
    """Return whether both reviews are copies of one draw without divergent waves."""
    if target.settings.draw_id != source.settings.draw_id:
        return False
    if target.is_work_package or source.is_work_package:
        return True
    pairs = zip(target.roofs.building_id, source.roofs.building_id, strict=False)
    shared_waves = min(target.blocks.wave.nunique(), source.blocks.wave.nunique())
    own_ids, other_ids = (
        blocks.building_id[blocks.wave <= shared_waves].tolist()
        for blocks in (target.blocks, source.blocks)
    )
    return all(a == b for a, b in pairs) and own_ids == other_ids


def add_missing_units(target: Review, source: Review, progress: Progress) -> Review:
    """Add to `target` the later waves of `source`, or the new units of a work package.

    A wave's entry in the settings is written last, so a repeated call completes a killed one.
    """
    is_same_type = target.is_work_package == source.is_work_package
    if not (is_same_type and is_same_sample(target, source)):
        return target
    if target.is_work_package:
        roofs, blocks = (
            _select_new(u, target) for u in (source.stored_roofs, source.stored_blocks)
        )
        target = target.add_roofs(roofs) if len(roofs) else target
        return target.add_blocks(blocks) if len(blocks) else target
    for number, wave in source.stored_roofs.groupby("wave"):
        if len(new := _select_new(wave, target)):
            frame, aerial = source.read_sampling_frames().get(number), source.read_aerial_roofs()
            target = target.add_roofs(new, frame, aerial_roofs=aerial[aerial.wave == number])
        if number - 1 > len(target.settings.later_waves):
            write_batches(target, wave, progress)
            documents = source.settings.later_waves[number - 2 : number - 1]
            target = _append_wave(target, "later_waves", [*documents, {"created": ""}][0])
    for number, wave in source.stored_blocks.groupby("wave"):
        if len(new := _select_new(wave, target)):
            target = target.add_blocks(new, source.read_block_frames()[number])
        if number > len(target.settings.block_waves):
            blocks = target.stored_blocks
            write_batches(target, blocks[blocks.wave == number], progress)
            size_m = target.read_block_frames()[number].block_size_m
            default = {"created": "", "block_size_m": size_m}
            stored = source.settings.block_waves[number - 1 : number]
            target = _append_wave(target, "block_waves", [*stored, default][0])
    return target


def _append_wave(review: Review, key: str, document: object) -> Review:
    """Append `document` to the list `key` of the settings, and return the reopened review."""
    counts = (
        {"roofs": len(review.roofs)} if key == "later_waves" else {"blocks": len(review.blocks)}
    )
    review.update_settings(**counts, **{key: [*getattr(review.settings, key), document]})
    return Review.open(review.directory)


def _select_new(units: pd.DataFrame, target: Review) -> pd.DataFrame:
    return units[~units.building_id.isin(target.units.building_id)]


def select_relevant_events(target: Review, source: Review) -> list[Event]:
    """Return the active events of `source` that concern the units and reviewers of `target`."""
    with source.open_transaction() as transaction:
        events = transaction.log.get_active_events()
    building_ids = set(target.units.building_id)
    is_compatible = is_same_sample(target, source)

    def is_relevant(event: Event) -> bool:
        if event.kind in (EventKind.VERDICT, EventKind.MEASUREMENT, EventKind.CAPTURE_DATE):
            return event.subject.partition("/")[0] in building_ids
        return event.kind in (EventKind.EXCLUDED, EventKind.FILE_VERSION) or is_compatible

    return [event for event in events if is_relevant(event)]


def describe_rating_changes(previous: RatingSnapshot, current: RatingSnapshot) -> list[str]:
    """Return one line per reviewer whose ratings differ between `previous` and `current`."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for subject, (reviewer, values) in {**previous, **current}.items():
        if subject not in previous or subject not in current:
            counts[reviewer]["new" if subject in current else "taken back"] += 1
        elif previous[subject][1] != values:
            counts[reviewer]["corrected"] += 1
    return [
        f"Verdicts of {name}: "
        + ", ".join(f"{n:,} {change}" for change, n in sorted(changes.items()))
        + "."
        for name, changes in sorted(counts.items())
    ]
