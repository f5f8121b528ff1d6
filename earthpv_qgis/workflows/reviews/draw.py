"""The `draw_review` job."""

from ...core.jobs import job
from ...core.progress import Progress
from ...survey.draw import draw_sample
from ...survey.options import DrawReviewOptions
from ...survey.settings import ReviewDocument


@job(DrawReviewOptions)
def draw_review(options: DrawReviewOptions, progress: Progress) -> ReviewDocument:
    """Draw random roofs for reviewers to rate and measure.

    Returns: What the review's `review.json` holds.
    """
    if options.orthophoto:
        from ...cross_checks.aerial.wave_draw import draw_aerial_wave  # imports PyTorch

        return draw_aerial_wave(options, progress)
    return draw_sample(options, progress)
