"""Run the cross-checks on a study. None of them changes a label, a score or a capacity."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..core.arrays import Box
from ..core.errors import InputError
from ..core.progress import SILENT, Progress
from ..study.study import Study
from .options import (
    AuditLabelsOptions,
    ExplainLandCoverOptions,
    NdviSeriesOptions,
    ScoreAerialOptions,
    TrainAerialOptions,
    TrainLandCoverOptions,
)

if TYPE_CHECKING:
    from ..core.aerial_imagery import AerialImagery
    from .findings import Finding
    from .land_cover.ndvi_extraction import Year

LAND_COVER_DIRECTORY = "landcover"
AERIAL_DIRECTORY = "aerial"
ROOFS_FILE = "roofs.gpkg"
FINDING_FILE = "finding.html"
MAX_AERIAL_ROOFS = 20_000
"""About ten minutes of scoring. The Processing algorithm has no limit."""


@dataclass(frozen=True)
class StudyCheckResult:
    finding: Finding
    report: Path
    queue: Path | None = None
    """The directory of the review of the suspect roofs, if one was written."""


def audit_study(study: Study, before: Path | str, progress: Progress = SILENT) -> StudyCheckResult:
    """Audit the labels of `study` against the composites `before`, into a new directory."""
    from .change.label_audit import run_label_audit

    training, _, capacity = _find_results(study)
    directory = study.find_unused_directory("audit")
    options = AuditLabelsOptions(training, before, directory, capacity=capacity)
    summary = run_label_audit(options, progress)
    return StudyCheckResult(summary["finding"], directory / "audit.html", _find_queue(directory))


def check_land_cover(study: Study, year: Year, progress: Progress = SILENT) -> StudyCheckResult:
    """Train on the quadrats' roofs and open ground, then explain every flagged roof."""
    from .land_cover.explanation import explain_series
    from .land_cover.ndvi_extraction import add_ndvi_columns
    from .land_cover.training import train_land_cover_model
    from .land_cover.training_examples import sample_roofs_and_ground
    from .scored_roofs import read_scored_roofs

    training, scores, capacity = _find_results(study)
    directory = study.folder / LAND_COVER_DIRECTORY
    examples = directory / "examples.gpkg"
    series = directory / "series.gpkg"
    within = year.get_coverage()
    features = sample_roofs_and_ground(training, within=within)
    add_ndvi_columns(NdviSeriesOptions(features, year, examples), progress.subrange(0, 0.2))
    training_options = TrainLandCoverOptions(examples, "label", directory, ablation=False)
    train_land_cover_model(training_options, progress.subrange(0.2, 0.7))
    boxes = None if within is None else np.array([within.bounds])
    flagged = read_scored_roofs(scores, boxes=boxes, progress=progress.without_fraction())
    add_ndvi_columns(NdviSeriesOptions(flagged, year, series), progress.subrange(0.7, 0.95))
    output, report = directory / ROOFS_FILE, directory / FINDING_FILE
    options = ExplainLandCoverOptions(
        series, directory, output, training=training, capacity=capacity, report=report
    )
    return StudyCheckResult(explain_series(options, progress.subrange(0.95, 1)).finding, report)


def check_aerial(
    study: Study,
    imagery: AerialImagery,
    view: Box,
    *,
    model: Path | str | None = None,
    flagged_only: bool = True,
    imagery_date: str = "",
    progress: Progress = SILENT,
) -> StudyCheckResult:
    """Score the roofs in `view` with `model`, or train one first if it is None.

    Training uses the quadrats and, given an `imagery_date`, the study's reviews.
    """
    from ..classifier.training_store import TrainingStore
    from ..study.reviews import load_combined_sample
    from .aerial.scoring import score_buildings
    from .aerial.training import train_aerial_model
    from .scored_roofs import read_scored_roofs

    training, scores, capacity = _find_results(study)
    directory = study.folder / AERIAL_DIRECTORY
    queue = study.find_unused_directory(AERIAL_DIRECTORY)
    west, south = np.maximum(view, imagery.box)[:2]
    east, north = np.minimum(view, imagery.box)[2:]
    boxes = np.array([[west, south, east, north]])
    roofs = read_scored_roofs(scores, flagged_only, boxes, progress.without_fraction())
    if len(roofs) > MAX_AERIAL_ROOFS:
        raise InputError(
            f"The view holds {len(roofs):,} roofs, and the limit is {MAX_AERIAL_ROOFS:,}. Zoom in."
        )
    if not model:
        sample = load_combined_sample(study)
        if sample and not imagery_date and TrainingStore.open(training).can_calibrate:
            progress.warn("Training on the quadrats only. Give the imagery date to add the review.")
            sample = None
        training_options = TrainAerialOptions(
            directory,
            orthophoto=imagery,
            training=training,
            review=[review.directory for review in sample.reviews] if sample else None,
            imagery_date=imagery_date,
        )
        train_aerial_model(training_options, progress.subrange(0, 0.5))
    options = ScoreAerialOptions(
        roofs,
        imagery,
        model or directory,
        directory / ROOFS_FILE,
        queue=queue,
        training=training,
        capacity=capacity,
        report=directory / FINDING_FILE,
    )
    result = score_buildings(options, progress.subrange(0 if model else 0.5, 1))
    return StudyCheckResult(result.finding, directory / FINDING_FILE, _find_queue(queue))


def _find_results(study: Study) -> tuple[Path, Path, Path | None]:
    """Return the directories of the training, the scores and any estimate of `study`."""
    training, scores, capacity = (study.folder / n for n in ("training", "scores", "capacity"))
    if not scores.exists():
        raise InputError("The study has no scores to cross-check. Run the study first.")
    return training, scores, capacity if (capacity / "summary.json").exists() else None


def _find_queue(directory: Path) -> Path | None:
    return directory if (directory / "review.json").exists() else None
