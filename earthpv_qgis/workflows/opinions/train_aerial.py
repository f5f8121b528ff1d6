"""The job that trains a PV detector on aerial imagery."""

from ...core.jobs import job
from ...core.progress import Progress
from ...cross_checks.aerial.training import AerialSummary, train_aerial_model
from ...cross_checks.options import TrainAerialOptions


@job(TrainAerialOptions)
def train_aerial(options: TrainAerialOptions, progress: Progress) -> AerialSummary:
    """Train a detector of panels on aerial imagery, with spatial cross-validation.

    Returns: The content of summary.json. `skill` states the held-out accuracy in words; `test_auc`,
    `tpr` and `fpr` are the main metrics.
    """
    return train_aerial_model(options, progress)
