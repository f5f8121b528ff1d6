"""The `run_study` job."""

from ...core.jobs import job
from ...core.progress import Progress
from ...estimation.summary_schema import CapacitySummary
from ...study.options import RunStudyOptions
from ...study.pipeline import update_results
from ...study.study import as_study


@job(RunStudyOptions)
def run_study(options: RunStudyOptions, progress: Progress) -> CapacitySummary:
    """Run the steps of a study that are out of date, and return its estimates.

    Returns: As `capacity` returns it.
    """
    return update_results(as_study(options.folder), progress, options.retrain)
