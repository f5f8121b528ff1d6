"""Creation of a review directory, and addition of waves to one."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from ..core.enums import Design, UnitType
from ..core.errors import InputError
from ..core.progress import Progress
from ..geometry.cells import format_cell_name, get_cell_key
from ..geometry.footprints import get_representative_points
from ..geometry.hashing import hash_strings
from ..storage.atomic_write import recover_directory, stage_directory
from ..storage.documents import Document, to_jsonable
from ..storage.geopackage import copy_database
from ..storage.overwrite_protection import REVIEW_RESULT_FILES, require_absent
from .auxiliary_state import AuxiliaryState, write_auxiliary_state
from .batch_allocation import BLOCK_BATCH_SIZE, BLOCK_BATCH_STEM, name_batches
from .block_frame import FIRST_BLOCK_RANK
from .block_sampling import BlockWave
from .clients.batch_files import write_batches
from .repository import (
    BATCH_DIRECTORY,
    REVIEW_DATABASE,
    REVIEW_FORMAT,
    REVIEW_SETTINGS,
    Review,
    get_original_draw_id,
    join_units,
)
from .settings import ReviewDocument
from .visits import get_open_visit
from .wave_sampling import Wave

MAX_QUEUE_SIZE = 5000


def write_queue(
    directory: Path, roofs: pd.DataFrame, settings: Mapping[str, object], progress: Progress
) -> None:
    """Write a review of the `roofs` that a cross-check disputes, by priority and with a `reason`.

    `settings` has label, threshold, model_fingerprint, imagery_dates, simulated and provenance.
    """
    if len(roofs) > MAX_QUEUE_SIZE:
        progress.warn(f"The queue holds the first {MAX_QUEUE_SIZE:,} of {len(roofs):,} roofs.")
    roofs = roofs[:MAX_QUEUE_SIZE]
    if len(roofs):
        keys = get_cell_key(*get_representative_points(roofs.geometry.to_numpy()))
        roofs = roofs.assign(cell=list(map(format_cell_name, keys)), tile=name_batches(len(roofs)))
        roofs["density_per_km2"] = roofs.get("density_per_km2", np.nan)
        write_review(directory, {"design": Design.QUEUE, "seed": 0, **settings}, roofs, progress)
    elif (directory / REVIEW_SETTINGS).exists():
        raise _make_occupied_error(directory)


def _make_occupied_error(directory: Path) -> InputError:
    # Batch files may hold ratings that were never imported, so even an unrated review is kept.
    return InputError(
        f"{directory} holds another review, and perhaps its verdicts. Choose a new directory, or "
        "give it as EXTEND to add a wave to it."
    )


def write_review(
    directory: Path,
    settings: Document,
    roofs: pd.DataFrame,
    progress: Progress,
    wave: Wave | None = None,
    auxiliary_state: AuxiliaryState | None = None,
    block_wave: BlockWave | None = None,
) -> ReviewDocument:
    """Create a review of `roofs` (building_id, tile and geometry, in review order) and blocks."""
    blocks = _number_blocks(block_wave.blocks) if block_wave else pd.DataFrame()
    origin = settings["design"].value, str(settings["model_fingerprint"])
    draw_id = "d" + hash_strings([*origin, *(roofs if len(roofs) else blocks).building_id])[:10]
    if _has_review(directory):
        existing = REVIEW_FORMAT.read(directory / REVIEW_SETTINGS)
        label = settings.get("label")
        is_same_draw = get_original_draw_id(existing["draw"]) == draw_id
        if is_same_draw and existing.get("label", label) == label:
            progress.say("This draw is already there, and is kept with its verdicts.")
            return cast(ReviewDocument, existing)
    require_no_review(directory)
    roofs = roofs.reset_index(drop=True)
    roofs = roofs.assign(rank=np.arange(1, len(roofs) + 1), unit_type=UnitType.ROOF.value)
    if settings["design"].gives_total and (visit := get_open_visit(directory.resolve().parent)):
        settings = {**settings, "survey": visit.survey_id, "visit": visit.number}
        if visit.number > 1:
            draw_id += f"-{visit.number}"
            roofs, blocks = roofs.assign(visit=visit.number), blocks.assign(visit=visit.number)
    settings = to_jsonable(
        {"draw": draw_id, "roofs": len(roofs), "blocks": len(blocks), **settings}
    )
    with stage_directory(directory) as staging:
        frames = {1: wave.sampling_frame} if wave else {}
        block_frames = {1: block_wave.frame} if block_wave else {}
        units, aerial_roofs = join_units(roofs, blocks), wave.aerial_roofs if wave else None
        review = Review.create(staging, settings, units, frames, block_frames, aerial_roofs)
        write_batches(review, review.units, progress)
        write_auxiliary_state(staging, auxiliary_state)
        progress.check_cancelled()
    counts = describe_unit_counts(len(roofs), len(blocks))
    progress.say(f"{counts} drawn. To share them, send {directory / BATCH_DIRECTORY}.")
    return cast(ReviewDocument, settings)


def describe_unit_counts(roof_count: int, block_count: int) -> str:
    """Return a phrase such as "600 roofs and 300 blocks", without a count of 0."""
    counts = {"roofs": roof_count, "blocks": block_count}
    return " and ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "0 roofs"


def _number_blocks(
    blocks: pd.DataFrame, block_count: int = 0, batch_count: int = 0
) -> pd.DataFrame:
    """Give `blocks` the ranks after `block_count` and the batches after `batch_count`."""
    return blocks.assign(
        rank=FIRST_BLOCK_RANK + block_count + np.arange(len(blocks)),
        tile=name_batches(len(blocks), batch_count + 1, BLOCK_BATCH_STEM, BLOCK_BATCH_SIZE),
    )


def write_wave(review: Review, settings: Document, wave: Wave, progress: Progress) -> Review:
    """Append `wave`, drawn with `settings`, to `review`."""
    roofs = wave.roofs.assign(
        visit=review.visit,
        rank=len(review.roofs) + np.arange(1, len(wave.roofs) + 1),
        tile=name_batches(len(wave.roofs), review.stored_roofs.tile.nunique() + 1),
    )
    progress.check_cancelled()
    review = review.add_roofs(roofs, wave.sampling_frame, to_jsonable(settings), wave.aerial_roofs)
    _publish_wave(review, review.roofs[-len(roofs) :], "roofs", progress)
    return review


def write_block_wave(
    review: Review, settings: Mapping[str, object], wave: BlockWave, progress: Progress
) -> Review:
    """Append the blocks of `wave`, drawn with `settings`, to `review`."""
    previous = review.stored_blocks
    blocks = _number_blocks(wave.blocks, len(previous), previous.tile.nunique())
    progress.check_cancelled()
    review = review.add_blocks(blocks.assign(visit=review.visit), wave.frame, to_jsonable(settings))
    _publish_wave(review, review.blocks[-len(blocks) :], "blocks", progress)
    return review


def _publish_wave(review: Review, units: pd.DataFrame, noun: str, progress: Progress) -> None:
    write_batches(review, units, progress)
    progress.say(
        f"{len(units):,} {noun} added to {review.directory}, from number {units['rank'].iloc[0]} "
        f"and tile {units.tile.iloc[0]} on."
    )


def _has_review(directory: Path) -> bool:
    recover_directory(directory)
    return (directory / REVIEW_DATABASE).exists() or (directory / REVIEW_SETTINGS).exists()


def require_no_review(directory: Path) -> None:
    """Raise InputError if `directory` holds a review, or files that one would replace."""
    if _has_review(directory):
        raise _make_occupied_error(directory)
    require_absent(directory, (BATCH_DIRECTORY, *REVIEW_RESULT_FILES))


def copy_review(review: Review, directory: Path) -> Review:
    require_no_review(directory)
    with stage_directory(directory) as staging:
        copy_database(review.directory / REVIEW_DATABASE, staging / REVIEW_DATABASE)
        shutil.copyfile(review.directory / REVIEW_SETTINGS, staging / REVIEW_SETTINGS)
        if (review.directory / BATCH_DIRECTORY).exists():
            shutil.copytree(review.directory / BATCH_DIRECTORY, staging / BATCH_DIRECTORY)
    return Review.open(directory)
