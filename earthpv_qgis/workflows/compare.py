"""The job that compares two scoring runs."""

from ..classifier.comparison import Comparison, compare_runs
from ..classifier.options import CompareScoresOptions
from ..core.jobs import job
from ..core.progress import Progress


@job(CompareScoresOptions)
def compare_scores(options: CompareScoresOptions, progress: Progress) -> Comparison:
    """Write how the scores and flags of two runs differ. Each is flagged by its own threshold.

    Returns: What the directory's `summary.json` holds.
    """
    return compare_runs(options, progress)
