"""The `revisit_review` job."""

from pathlib import Path

from ...core.jobs import job
from ...core.progress import Progress
from ...survey.combined_sample import CombinedSample
from ...survey.options import RevisitReviewOptions
from ...survey.revisit import check_revisit, write_revisit


@job(RevisitReviewOptions)
def revisit_review(options: RevisitReviewOptions, progress: Progress) -> Path:
    """Write a new review of the same roofs, to be rated on newer imagery.

    Returns: The new review's directory.
    """
    sample = CombinedSample.open(options.review)
    check_revisit(sample, progress)
    return write_revisit(sample.reviews[0], sample, Path(options.output), progress)
