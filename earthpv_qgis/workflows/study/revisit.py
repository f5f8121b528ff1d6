"""The `revisit_study` job."""

from pathlib import Path

from ...core.jobs import job
from ...core.progress import Progress
from ...study.options import RevisitStudyOptions
from ...study.pipeline import start_revisit
from ...study.study import as_study


@job(RevisitStudyOptions)
def revisit_study(options: RevisitStudyOptions, progress: Progress) -> Path:
    """Archive a study's estimate, and add a review of the same roofs on newer imagery.

    Returns: The new review's directory.
    """
    return start_revisit(as_study(options.study), progress)
