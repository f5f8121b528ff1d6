"""The job that trains a change detector."""

from ...core.jobs import job
from ...core.progress import Progress
from ...cross_checks.change.training import ChangeTrainingSummary, train_change_model
from ...cross_checks.options import TrainChangeOptions


@job(TrainChangeOptions)
def train_change(options: TrainChangeOptions, progress: Progress) -> ChangeTrainingSummary:
    """Train a small network on one type of change, with leave-one-scene-out validation.

    Returns: The content of summary.json. `skill` states the held-out accuracy in words; `kappa` and
    `unsupervised_kappa` compare the model with the unsupervised method.
    """
    return train_change_model(options, progress)
