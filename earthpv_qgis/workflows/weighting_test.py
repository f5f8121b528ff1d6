"""The job that runs the paper's pre-declared test of score against threshold weighting."""

from ..core.jobs import job
from ..core.progress import Progress
from ..estimation.options import CompareWeightingsOptions
from ..estimation.weighting_comparison import WeightingTest, run_weighting_test


@job(CompareWeightingsOptions)
def compare_weightings(options: CompareWeightingsOptions, progress: Progress) -> WeightingTest:
    """Estimate the small roofs of quadrats that the model never saw, by score and by threshold.

    Returns: The content of `summary.json`. `weighting` names the one to use.
    """
    return run_weighting_test(options, progress)
