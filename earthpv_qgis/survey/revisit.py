"""A later visit to the same sample. The previous visit's ratings are its baseline."""

import os
from contextlib import suppress
from pathlib import Path

import pandas as pd

from ..core.errors import InputError
from ..core.progress import Progress
from ..events.model import EventKind
from ..storage.atomic_write import stage_directory
from ..storage.documents import Document, get_timestamp
from .auxiliary_state import read_auxiliary_state, write_auxiliary_state
from .baseline_area import join_previous_visit
from .clients.batch_files import write_batches
from .combined_sample import CombinedSample
from .create import describe_unit_counts, require_no_review
from .frame_coverage import MIN_SAMPLE_SIZE
from .growth_estimator import MIN_GROWTH_ROOFS
from .repository import Review, get_original_draw_id
from .unit_dates import compute_mean_date
from .visits import VisitKey, link_visits, read_survey_id

_UNSTORED_COLUMNS = ["last_date", "last_pv_sd_m2", "last_judged_m2"]
_UNINHERITED_KEYS = "version", "import", "previous"


def check_revisit(sample: CombinedSample, progress: Progress) -> None:
    """Raise InputError if too few units are rated, and warn of gaps in the future baseline."""
    respondents = sample.get_responding_units()
    unit_count = len(sample.roofs) + len(sample.blocks)
    min_count = min(MIN_SAMPLE_SIZE, max(unit_count, MIN_GROWTH_ROOFS))
    if len(respondents) < min_count:
        raise InputError(
            f"Only {len(respondents):,} verdicts count, too few to measure growth from, which "
            f"needs {min_count}. Finish this review first."
        )
    if count := int(((respondents.verdict == "yes") & respondents.pv_m2.isna()).sum()):
        progress.warn(
            f"{count:,} roofs with panels were never traced, so their earlier state is not "
            "known. Trace them in the earlier review, or growth will be imprecise or missing."
        )
    if count := int(respondents.needs_rerating.sum()):
        progress.warn(f"{count:,} second looks were never given, so the first verdicts apply.")


def write_revisit(
    review: Review, sample: CombinedSample, directory: Path, progress: Progress
) -> Path:
    """Write the next visit of `review`. Its draw id is deterministic, so copies can be merged.

    The stored `last_` columns serve only where the previous visit's review is not at hand.
    """
    require_no_review(directory)
    visit = sample.visit + 1
    units = review.stored_units
    # A unit labelled as having no PV may have some by now, so it is no longer a control.
    known_m2 = units.known_pv_m2.where(units.known_pv_m2 > 0)
    units = units.assign(visit=visit, known_pv_m2=known_m2, last_verdict="unclear")
    units = join_previous_visit(units, sample.summarize_baseline())
    settings = _build_settings(review, sample, units, directory)
    frames = review.read_sampling_frames(), review.read_block_frames(), review.read_aerial_roofs()
    with review.read_log() as log:
        exclusions = log.get_active_events([EventKind.EXCLUDED])
    with stage_directory(directory) as staging:
        revisit = Review.create(staging, settings, units.drop(columns=_UNSTORED_COLUMNS), *frames)
        write_auxiliary_state(staging, read_auxiliary_state(review.directory))
        with revisit.open_transaction() as transaction:
            transaction.log.merge_events(exclusions)
            # A study that revisits an imported review continues that survey as its own.
            surveys = review.settings.survey_id, read_survey_id(directory.resolve().parent) or ""
            if all(surveys) and len(set(surveys)) > 1:
                link_visits(transaction.log, *(VisitKey(survey, visit) for survey in surveys))
        write_batches(revisit, revisit.units, progress)
        progress.check_cancelled()
    counts = describe_unit_counts(len(review.roofs), len(review.blocks))
    progress.say(f"{counts} are ready to be rated again in {directory}.")
    return directory


def _build_settings(
    review: Review, sample: CombinedSample, units: pd.DataFrame, directory: Path
) -> Document:
    visit = sample.visit + 1
    visits = [other.settings for other in sample.reviews]
    replaced = {draw_id for each in visits for draw_id in (each.draw_id, *each.replaced_draw_ids)}
    weighted_m2 = units.last_pv_m2 / units.inclusion_probability
    settings = {k: v for k, v in review.settings.document.items() if k not in _UNINHERITED_KEYS}
    settings |= {
        "draw": f"{get_original_draw_id(review.settings.draw_id)}-{visit}",
        "created": get_timestamp(),
        "visit": visit,
        "replaces": sorted(replaced),
        "last_date": compute_mean_date(units.last_date, weighted_m2),
    }
    with suppress(ValueError):  # there is no relative path to another drive
        relative = os.path.relpath(review.directory.resolve(), directory.resolve())
        settings["previous"] = Path(relative).as_posix()
    return settings
