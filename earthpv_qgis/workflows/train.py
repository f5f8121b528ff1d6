"""The job that trains the classifier."""

from ..classifier.options import TrainOptions
from ..classifier.training import train_classifier
from ..classifier.training_summary import TrainingSummary
from ..classifier.training_table import RatedRoofs
from ..core.jobs import job
from ..core.progress import Progress
from ..survey.combined_sample import CombinedSample
from ..survey.training_labels import select_mapped_blocks


@job(TrainOptions)
def train(options: TrainOptions, progress: Progress) -> TrainingSummary:
    """Train the classifier, and measure its skill on quadrats that it did not see.

    Returns: What summary.json holds, such as `median_auc` and `deployment_threshold`.
    """
    rated_roofs = None
    if options.review:
        sample = CombinedSample.open(options.review)
        blocks = select_mapped_blocks(sample)
        rated_roofs = RatedRoofs(sample.get_respondents(), blocks, sample.reviews[0].directory)
    return train_classifier(options, rated_roofs, progress)
