"""Train a PV detector on aerial chips, with spatial cross-validation."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import TypedDict

import numpy as np
import pandas as pd

from ...classifier.metrics import compute_auc
from ...classifier.training_store import TrainingStore
from ...core.aerial_imagery import AerialImagery
from ...core.arrays import FloatArray, IndexArray
from ...core.dates import parse_date
from ...core.enums import AERIAL_GSD_M, Architecture, Augmentation
from ...core.errors import InputError
from ...core.progress import Progress
from ...storage.charts import encode_jpeg_url
from ...storage.documents import Provenance, build_provenance, to_jsonable
from ...storage.html import write_page
from ...storage.overwrite_protection import ResultFormat
from ...storage.vector_writer import write_csv
from ...survey.combined_sample import CombinedSample
from ..cross_validation import BinaryMetrics, assign_folds, compute_binary_metrics
from ..findings import describe_accuracy
from ..network_files import AERIAL_MODEL, write_network
from ..options import TrainAerialOptions
from ..torch_runtime import get_weights
from .chip_extraction import ChipExtractor, check_resolution
from .chips import MAX_SIDE, MIN_SIDE, Chips, require_gsd
from .detector import PV_THRESHOLD, Detector, load_backbone
from .licence_guard import require_analysis_permission
from .orthophoto import open_aerial_imagery
from .roof_labels import label_quadrat_roofs, label_review_roofs
from .trainer import Trainer
from .training_chips import MIN_PER_CLASS, assign_blocks, extract_training_chips, load_target_chips

AERIAL_TRAINING = ResultFormat(
    "earthpv-aerial-training",
    1,
    AERIAL_MODEL.remedy,
    ("model.safetensors", "chips.csv", "report.html"),
)
_CHIP_SIZE_M = 25
_FOLD_COUNT = 5
_REPORTED_CHIPS = 12
_DISTANCE_QUANTILE = 0.99


class ChipCounts(TypedDict):
    pv: int
    no_pv: int
    tested: int


class AerialSummary(BinaryMetrics, Provenance):
    skill: str
    test_auc: float | None
    auc_by_fold: list[float | None]
    chips: ChipCounts
    chips_by_source: dict[str, int]
    split: str
    left_out: dict[str, str]
    verdicts_left_out: dict[str, int]
    doubtful: list[dict[Hashable, object]]
    side: int
    gsd_m: float
    masked: bool


@dataclass(frozen=True)
class _Examples:
    chips: Chips
    extractor: ChipExtractor
    sources: list[str]
    """The source of each chip's label."""
    orthophoto: Path | str | None = None
    review_directory: Path | None = None
    excluded_verdicts: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class _Fit:
    detector: Detector
    held_out: FloatArray
    """Each chip's out-of-fold score; NaN if its fold was not held out."""
    distance: FloatArray
    """Each chip's feature distance from the mean training chip."""


def train_aerial_model(options: TrainAerialOptions, progress: Progress) -> AerialSummary:
    """Train a detector, and write it with its metrics and report to `options.output`."""
    directory = Path(options.output)
    AERIAL_TRAINING.check_directory(directory)
    require_analysis_permission([options.orthophoto, options.target], vars(options).values())
    gsd_m = _check_options(options)
    rng = np.random.default_rng(options.seed)
    part = progress.subrange(0, 0.2)
    if options.orthophoto:
        imagery = open_aerial_imagery(options.orthophoto)
        examples = _extract_roof_examples(options, imagery, gsd_m, rng, part)
    else:
        chips = Chips.read_labelled(Path(str(options.chips)), part).require_gsd(gsd_m)
        extractor = ChipExtractor(chips.images.shape[1], gsd_m, masked=False)
        examples = _Examples(chips, extractor, ["chips"] * len(chips.names))
    chips = examples.chips
    fold = _split_into_folds(chips, rng, progress)
    target = None
    if options.target:
        part = progress.subrange(0.2, 0.25)
        target = load_target_chips(options.target, examples.extractor, options.training, rng, part)

    architecture = Architecture(options.architecture)
    backbone = load_backbone(architecture, options.weights, progress)
    augmentation = Augmentation(options.augmentation)
    trainer = Trainer(backbone, chips.images, chips.has_pv, gsd_m, augmentation, options.seed)
    part = progress.subrange(0.25, 0.97)
    if options.tune or options.target:
        fit = _fit_fine_tuned(trainer, fold, target, part)
    else:
        fit = _fit_frozen(trainer, fold, part)

    columns = {"chip": chips.names, "has_pv": chips.has_pv, "fold": fold, "p_aerial": fit.held_out}
    table = pd.DataFrame(columns).assign(source=examples.sources).dropna(subset="p_aerial")
    error = (table.p_aerial - table.has_pv).abs()
    worst = error.sort_values(ascending=False).index[:_REPORTED_CHIPS]
    summary = _summarise_training(options, examples, table, worst)
    accuracy_text = f"{summary['skill']}, on {len(table):,} chips that it never saw."
    settings = {
        "architecture": architecture,
        **vars(examples.extractor),
        "familiar": np.quantile(fit.distance, _DISTANCE_QUANTILE),
        "skill": accuracy_text,
    }
    image_urls = [encode_jpeg_url(image) for image in chips.images[worst]]
    with AERIAL_TRAINING.stage_result(directory) as staging_directory:
        write_network(staging_directory, AERIAL_MODEL, settings, get_weights(fit.detector))
        write_csv(staging_directory / "chips.csv", table)
        write_page(staging_directory / "report.html", "aerial.html", s=summary, pictures=image_urls)
        AERIAL_TRAINING.write(staging_directory / "summary.json", summary)
    progress.say(accuracy_text)
    for reason, count in examples.excluded_verdicts.items():
        progress.say(f"Verdicts excluded as {reason}: {count:,}.")
    return summary


def _check_options(options: TrainAerialOptions) -> float:
    """Raise InputError if `options` conflict; else return the ground sample distance."""
    from_chips = options.chips and options.gsd_m and not (options.orthophoto or options.review)
    from_roofs = options.orthophoto and (options.training or options.review) and not options.chips
    if not (from_chips or from_roofs):
        raise InputError(
            "Give either CHIPS and their GSD, or an ORTHOPHOTO with TRAINING, a REVIEW or both."
        )
    if (options.tune or options.target) and not Architecture(options.architecture).is_resnet:
        raise InputError("TUNE and TARGET need a ResNet, since the scattering transform is fixed.")
    return require_gsd(options.gsd_m or AERIAL_GSD_M)


def _summarise_training(
    options: TrainAerialOptions, examples: _Examples, table: pd.DataFrame, worst: pd.Index
) -> AerialSummary:
    """Return summary.json for the held-out scores in `table`, listing its rows `worst`."""
    chips, extractor = examples.chips, examples.extractor
    predicted = table.p_aerial.to_numpy() >= PV_THRESHOLD
    metrics = compute_binary_metrics(table.has_pv.to_numpy(), predicted)
    inputs = {
        "chips": options.chips and Path(options.chips),
        "orthophoto": examples.orthophoto,
        "training": options.training and Path(options.training),
        "review": examples.review_directory,
    }
    settings = {
        "architecture": Architecture(options.architecture),
        "augmentation": Augmentation(options.augmentation),
        "tune": options.tune or bool(options.target),
        "coral": bool(options.target),
        **({"imagery_date": parse_date(options.imagery_date)} if options.review else {}),
        "gsd_m": extractor.gsd_m,
        "seed": options.seed,
    }
    pv_count = int(chips.has_pv.sum())
    summary: AerialSummary = {
        "skill": describe_accuracy(
            metrics["tpr"], metrics["fpr"], "the roofs with PV", "the others"
        ),
        "test_auc": _compute_chip_auc(table),
        "auc_by_fold": [_compute_chip_auc(part) for _, part in table.groupby("fold")],
        **metrics,
        "chips": {"pv": pv_count, "no_pv": len(chips.names) - pv_count, "tested": len(table)},
        "chips_by_source": pd.Series(examples.sources).value_counts().to_dict(),
        "split": "by row" if chips.coordinates is None else "by place",
        "left_out": chips.excluded,
        "verdicts_left_out": examples.excluded_verdicts,
        "doubtful": table.loc[worst].to_dict("records"),
        "side": extractor.side,
        "gsd_m": extractor.gsd_m,
        "masked": extractor.masked,
        **build_provenance(Path(options.output), inputs, **settings),
    }
    return to_jsonable(summary)


def _extract_roof_examples(
    options: TrainAerialOptions,
    imagery: AerialImagery,
    gsd_m: float,
    rng: np.random.Generator,
    progress: Progress,
) -> _Examples:
    """Extract chips of `imagery` at the roofs that `options.training` and `.review` label."""
    imagery_date = parse_date(options.imagery_date)
    sample = CombinedSample.open(options.review) if options.review else None
    if sample and not imagery_date:
        raise InputError(
            "REVIEW needs IMAGERY_DATE, since a verdict is valid only near its own imagery date. "
            "Give the day on which the orthophoto was taken."
        )
    side = int(np.clip(_CHIP_SIZE_M / gsd_m, MIN_SIDE, MAX_SIDE / 4))
    extractor = ChipExtractor(side, gsd_m, masked=True)
    check_resolution(imagery, extractor.gsd_m, progress)
    tables = []
    quadrats = None
    if options.training:
        training = TrainingStore.open(options.training)
        if training.can_calibrate or not sample:
            tables.append(label_quadrat_roofs(training.require_quadrats(), imagery.box))
            quadrats = training.mapped_extent
    labels = None
    if sample:
        day = date.fromisoformat(imagery_date)
        labels = label_review_roofs(sample, imagery.box, day, extractor.single_chip_m2, quadrats)
        tables.append(labels.roofs)
    roofs = pd.concat(tables, ignore_index=True).drop_duplicates("building_id")
    if labels and labels.date_error:
        if np.bincount(roofs.has_pv.astype(int), minlength=2).min() < MIN_PER_CLASS:
            raise labels.date_error
        progress.warn(str(labels.date_error))
    chips = extract_training_chips(imagery, roofs, extractor, rng, progress)
    sources = roofs.set_index("building_id").source[chips.names].tolist()
    review_directory = sample.reviews[0].directory if sample else None
    excluded = labels.excluded if labels else {}
    return _Examples(chips, extractor, sources, imagery.source, review_directory, excluded)


def _split_into_folds(chips: Chips, rng: np.random.Generator, progress: Progress) -> IndexArray:
    fold = assign_folds(assign_blocks(chips, progress), chips.has_pv.astype(int), _FOLD_COUNT, rng)
    for index in range(_FOLD_COUNT):
        if len(set(chips.has_pv[fold != index])) < 2:
            raise InputError(
                "All chips of one class lie in one spatial block. Add chips from other locations."
            )
    return fold


def _fit_frozen(trainer: Trainer, fold: IndexArray, progress: Progress) -> _Fit:
    trainer.cache_features(progress)
    features = trainer.get_embeddings()
    held_out = np.empty(len(fold))
    for index in np.unique(fold):
        is_test = fold == index
        scores, _ = trainer.fit_head(np.flatnonzero(~is_test)).predict(features)
        held_out[is_test] = scores[is_test]
    detector = trainer.fit_head(np.arange(len(fold)))
    _, distance = detector.predict(features)
    return _Fit(detector, held_out, distance)


def _fit_fine_tuned(
    trainer: Trainer, fold: IndexArray, target: IndexArray | None, progress: Progress
) -> _Fit:
    """Fine-tune once with fold 0 held out, since cross-validation would be too slow."""
    trainer.cache_features(progress.subrange(0, 0.3))
    is_test = fold == 0
    detector = trainer.fine_tune(np.flatnonzero(~is_test), target, progress.subrange(0.3, 0.85))
    features = detector.embed_chips(trainer.chips, progress.subrange(0.85, 1))
    scores, distance = detector.predict(features)
    return _Fit(detector, np.where(is_test, scores, np.nan), distance)


def _compute_chip_auc(chips: pd.DataFrame) -> float:
    return compute_auc(chips.has_pv.to_numpy(), chips.p_aerial.to_numpy())
