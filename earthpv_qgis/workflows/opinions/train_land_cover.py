"""The job that trains a land-cover classifier."""

from ...core.jobs import job
from ...core.progress import Progress
from ...cross_checks.land_cover.training import LandCoverSummary, train_land_cover_model
from ...cross_checks.options import TrainLandCoverOptions


@job(TrainLandCoverOptions)
def train_land_cover(options: TrainLandCoverOptions, progress: Progress) -> LandCoverSummary:
    """Train a land-cover classifier on NDVI series, and a generator of its counterfactuals.

    Returns: The content of summary.json. `skill` states the held-out accuracy in words; `test_f1`
    and `flip_rate` are the main metrics.
    """
    return train_land_cover_model(options, progress)
