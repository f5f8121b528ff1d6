"""Drawing a wave of a capacity sample with the aerial model, which is trained first if needed."""

from pathlib import Path

from ...core.errors import InputError
from ...core.progress import Progress
from ...storage.atomic_write import stage_directory
from ...storage.overwrite_protection import require_absent
from ...survey.combined_sample import CombinedSample
from ...survey.draw import check_draw, draw_sample
from ...survey.options import DrawReviewOptions
from ...survey.settings import ReviewDocument
from ...survey.training_labels import select_outlined_roofs
from .area_model import AreaModel, OrthophotoPredictor
from .area_network import PatchFeatures
from .area_training import train_cover_head
from .chip_extraction import check_resolution
from .licence_guard import require_analysis_permission
from .orthophoto import open_aerial_imagery
from .pretrained_weights import fetch_pretrained_weights
from .roof_windows import GSD_M

PRETRAINED_WEIGHTS = "resnet18.a1_in1k"


def draw_aerial_wave(options: DrawReviewOptions, progress: Progress) -> ReviewDocument:
    """Draw as `draw_sample` does with `options.orthophoto`, and keep a new model in the review."""
    existing, _, directory = check_draw(options)
    require_analysis_permission([options.orthophoto], vars(options).values())
    imagery = open_aerial_imagery(options.orthophoto or "")
    check_resolution(imagery, GSD_M, progress)
    if options.aerial_model:
        predictor = OrthophotoPredictor(AreaModel.open(options.aerial_model), imagery)
        return draw_sample(options, progress, predictor)
    if existing is None:
        raise InputError(
            "The aerial model learns from the traces of an earlier wave. Draw and rate one without "
            "ORTHOPHOTO and give it as EXTEND, or give a trained AERIAL_MODEL."
        )
    model_directory = Path(directory, f"aerial-model-{existing.roofs.wave.max() + 1}")
    require_absent(directory, [model_directory.name])
    roofs = select_outlined_roofs(CombinedSample.from_reviews([existing]))
    weights = fetch_pretrained_weights(options.weights or PRETRAINED_WEIGHTS, progress)
    features = PatchFeatures(weights)
    head = train_cover_head(imagery, roofs, features, options.seed, progress.subrange(0, 0.3))
    model = AreaModel(features, head)
    document = draw_sample(options, progress.subrange(0.3, 1), OrthophotoPredictor(model, imagery))
    with stage_directory(model_directory) as staging:
        model.write(staging)
    progress.say(f"The aerial model is kept in {model_directory}.")
    return document
