"""Benchmark aerial detectors under shifts of resolution, acquisition and geography."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy.stats import pearsonr

from ...classifier.metrics import compute_auc
from ...core.arrays import BoolArray, FloatArray, IndexArray
from ...core.enums import Architecture, Augmentation
from ...core.errors import InputError
from ...core.progress import Progress
from ...storage.documents import Provenance, build_provenance, to_jsonable
from ...storage.html import write_page
from ...storage.overwrite_protection import ResultFormat
from ...storage.vector_writer import write_csv
from ..cross_validation import assign_folds, compute_binary_metrics
from ..options import ShiftBenchmarkOptions
from .chips import Chips, require_gsd
from .detector import PV_THRESHOLD, Features, load_backbone
from .domain_shifts import compute_coarse_similarity, resize_chips, simulate_acquisition_shift
from .trainer import Trainer
from .training_chips import assign_blocks

BENCHMARK = ResultFormat(
    "earthpv-shift-benchmark", 1, "Run the shift benchmark again.", ("runs.csv", "report.html")
)
_FOLD_COUNT = 4
_MIN_PAIRS = 20
_METHOD_KEY = ["model", "augmentation", "training"]

Rows: TypeAlias = list[dict[Hashable, object]]


class ShiftSummary(Provenance):
    headline: str
    ranking: Rows
    results: Rows
    probability_shift: Rows
    acquisition: str
    chips: int
    left_out: dict[str, str]


def run_shift_benchmark(options: ShiftBenchmarkOptions, progress: Progress) -> ShiftSummary:
    """Evaluate every method under every shift, and write the results to `options.output`."""
    directory = Path(options.output)
    gsd_m = require_gsd(options.gsd_m)
    BENCHMARK.check_directory(directory)
    if not (options.architectures and options.augmentations):
        raise InputError("ARCHITECTURES and AUGMENTATIONS each need at least one value.")
    examples = Chips.read_labelled(Path(options.chips), progress.subrange(0, 0.02))
    shifted = _ShiftedChips.from_chips(examples.require_gsd(gsd_m), options.paired, progress)
    runs, correlations = _evaluate_methods(shifted, options, progress.subrange(0.02, 0.99))

    over_seeds = runs.drop(columns="seed").groupby([*_METHOD_KEY, "shift"], sort=False)
    results = over_seeds.mean().assign(f1_sd=over_seeds.f1.std()).reset_index()
    ranking = _rank_methods(runs)
    inputs = {"chips": Path(options.chips), "paired": options.paired and Path(options.paired)}
    summary: ShiftSummary = {
        "headline": _format_headline(results, ranking, bool(options.paired)),
        "results": results.to_dict("records"),
        "ranking": ranking.to_dict("records"),
        "probability_shift": _average_correlations(correlations).to_dict("records"),
        "acquisition": "paired" if options.paired else "simulated",
        "chips": len(examples.names),
        "left_out": examples.excluded,
        **build_provenance(directory, inputs, gsd_m=gsd_m, seeds=options.seeds),
    }
    summary = to_jsonable(summary)
    with BENCHMARK.stage_result(directory) as staging_directory:
        write_csv(staging_directory / "runs.csv", runs)
        write_page(staging_directory / "report.html", "shifts.html", s=summary)
        BENCHMARK.write(staging_directory / "summary.json", summary)
    best = ranking.iloc[0]
    progress.say(f"{summary['headline']}.")
    progress.say(f"The most robust method: {best.model}, {best.augmentation}, {best.training}.")
    return summary


def _evaluate_methods(
    shifted: _ShiftedChips, options: ShiftBenchmarkOptions, progress: Progress
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return metrics per (method, seed, shift), and similarity correlations per (method, seed)."""
    architectures = [Architecture(name) for name in options.architectures]
    augmentations = [Augmentation(name) for name in options.augmentations]
    images, has_pv = shifted.examples.images, shifted.examples.has_pv
    substep = progress.without_fraction()
    fraction = 1 / (len(architectures) * len(augmentations) * options.seeds)
    start = 0.0
    runs, correlations = [], []
    for architecture in architectures:
        backbone = load_backbone(architecture, options.weights, progress)
        features = {name: backbone.embed_chips(v, substep) for name, v in shifted.images.items()}
        for augmentation, seed in product(augmentations, range(options.seeds)):
            trainer = Trainer(backbone, images, has_pv, options.gsd_m, augmentation, seed)
            trainer.cache_features(progress.subrange(start, start + fraction))
            start += fraction
            trainings = ["frozen"]
            if options.tune and architecture.is_resnet:
                trainings += ["tuned", "coral"] if augmentation is augmentations[0] else ["tuned"]
            for training in trainings:
                scores = shifted.score_held_out(trainer, training, features, substep)
                names = architecture.value, augmentation.value, training
                method = dict(zip(_METHOD_KEY, names, strict=True))
                for shift, metrics in _evaluate_shifts(has_pv, scores):
                    runs.append({**method, "seed": seed, "shift": shift, **metrics})
                score_shift = np.abs(scores["acquisition"] - scores["none"])
                correlations.append(method | _correlate_similarity(score_shift, shifted.similarity))
    return pd.DataFrame(runs), pd.DataFrame(correlations)


@dataclass(frozen=True)
class _ShiftedChips:
    examples: Chips
    blocks: IndexArray
    images: dict[str, IndexArray]
    """The chips under each shift that changes their pixels."""
    is_paired: BoolArray
    similarity: dict[str, FloatArray]
    """Similarity of each chip to its other acquisition, by metric name."""

    @classmethod
    def from_chips(
        cls, examples: Chips, paired: Path | str | None, progress: Progress
    ) -> _ShiftedChips:
        blocks = assign_blocks(examples, progress)
        side = examples.images.shape[1]
        coarse = resize_chips(examples.images, side // 2)
        if paired:
            others = Chips.read_unlabelled(Path(paired), progress.without_fraction())
            reacquired, is_paired = _pair_chips(examples, others)
        else:
            reacquired = simulate_acquisition_shift(examples.images, np.random.default_rng(0))
            is_paired = np.ones(len(reacquired), bool)
        images = {
            "none": examples.images,
            "ground distance": coarse,
            "ground distance, resampled": resize_chips(coarse, side),
            "acquisition": reacquired,
        }
        ssim, distance = compute_coarse_similarity(examples.images, reacquired)
        return cls(examples, blocks, images, is_paired, {"ssim": ssim, "distance": distance})

    def score_held_out(
        self, trainer: Trainer, training: str, features: dict[str, Features], progress: Progress
    ) -> dict[str, FloatArray]:
        """Return each chip's held-out score or NaN, by shift. `features` are the frozen ones."""
        count = len(self.blocks)
        scores = {shift: np.full(count, np.nan) for shift in (*self.images, "geography")}
        for train, test, distant in self._generate_splits(trainer.seed):
            if training == "frozen":
                detector = trainer.fit_head(train)
            else:
                paired = train[self.is_paired[train]]
                target = self.images["acquisition"][paired] if training == "coral" else None
                detector = trainer.fine_tune(train, target, progress)
            for shift, values in scores.items():
                variant = "none" if shift == "geography" else shift
                rows = distant if shift == "geography" else test
                if not len(rows):
                    continue
                if training == "frozen":
                    embedded = features[variant][rows]
                else:
                    embedded = detector.embed_chips(self.images[variant][rows], progress)
                values[rows] = detector.predict(embedded)[0]
        scores["acquisition"][~self.is_paired] = np.nan
        return scores

    def _generate_splits(self, seed: int) -> Iterator[tuple[IndexArray, IndexArray, IndexArray]]:
        """Yield training rows, held-out blocks among them, and a held-out distant region."""
        rng = np.random.default_rng(seed)
        has_pv = self.examples.has_pv
        fold = assign_folds(self.blocks, has_pv.astype(int), _FOLD_COUNT, rng)
        region = np.full(len(fold), -1)
        if self.examples.coordinates is not None:
            angle = rng.uniform(0, np.pi)
            position = self.examples.coordinates @ [np.cos(angle), np.sin(angle)]
            edges = np.quantile(position, np.arange(1, _FOLD_COUNT) / _FOLD_COUNT)
            region = np.searchsorted(edges, position)
        for index in range(_FOLD_COUNT):
            distant = region == index
            test = (fold == index) & ~distant
            train = ~distant & ~test
            if len(set(has_pv[train])) < 2:
                raise InputError(
                    "All CHIPS of one class lie in one region. Add chips from other regions."
                )
            yield np.flatnonzero(train), np.flatnonzero(test), np.flatnonzero(distant)


def _pair_chips(examples: Chips, others: Chips) -> tuple[IndexArray, BoolArray]:
    """Return `examples` with each image replaced by its match in `others`, and which have one."""

    def get_stem(name: str) -> str:
        return Path(name).stem.casefold()

    def get_path(name: str) -> str:
        return name.rpartition(".")[0].casefold()

    # By file name alone, unless the two classes use the same names.
    is_unique = all(len(set(map(get_stem, c.names))) == len(c.names) for c in (examples, others))
    key = get_stem if is_unique else get_path
    by_name = dict(zip(map(key, others.names), others.images, strict=True))
    is_paired = np.array([key(name) in by_name for name in examples.names])
    if is_paired.sum() < _MIN_PAIRS:
        raise InputError(
            f"Only {is_paired.sum()} chips in PAIRED share a name with one in CHIPS. "
            f"At least {_MIN_PAIRS} pairs need the same file name."
        )
    matched = np.array([by_name[key(name)] for name in examples.names if key(name) in by_name])
    paired = examples.images.copy()
    # Paired chips have the same extent, so resizing also removes any difference in GSD.
    paired[is_paired] = resize_chips(matched, paired.shape[1])
    return paired, is_paired


def _evaluate_shifts(
    has_pv: BoolArray, scores: dict[str, FloatArray]
) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield the name and the metrics of each shift that has `scores`."""
    for shift, score in scores.items():
        tested = ~np.isnan(score)
        if tested.any():
            metrics = compute_binary_metrics(has_pv[tested], score[tested] >= PV_THRESHOLD)
            yield shift, {**metrics, "auc": compute_auc(has_pv[tested], score[tested])}


def _correlate_similarity(
    score_shift: FloatArray, similarity: dict[str, FloatArray]
) -> dict[str, float]:
    """Return Pearson's r and its p-value between each `similarity` metric and `score_shift`."""
    tested = ~np.isnan(score_shift)
    statistics = {"mean_shift": float(score_shift[tested].mean())}
    for name, values in similarity.items():
        correlation, p_value = pearsonr(values[tested], score_shift[tested])
        statistics |= {f"r_{name}": correlation, f"p_{name}": p_value}
    return statistics


def _rank_methods(runs: pd.DataFrame) -> pd.DataFrame:
    """Rank by AUC, since predicting PV for every chip already gives a high F1."""
    over_seeds = runs.groupby([*_METHOD_KEY, "seed"])[["auc", "f1"]].mean().groupby(_METHOD_KEY)
    overall = over_seeds.mean().join(over_seeds.std().add_suffix("_sd"))
    return overall.sort_values(["auc", "f1"], ascending=False).reset_index()


def _average_correlations(correlations: pd.DataFrame) -> pd.DataFrame:
    """Average `correlations` over seeds, but keep the largest p-value."""
    over_seeds = correlations.groupby(_METHOD_KEY, sort=False)
    max_p = over_seeds[["p_ssim", "p_distance"]].max()
    return over_seeds.mean().assign(**max_p).reset_index()


def _format_headline(results: pd.DataFrame, ranking: pd.DataFrame, is_paired: bool) -> str:
    best = results.merge(ranking[_METHOD_KEY][:1]).set_index("shift")
    accuracy = (best.tpr + best.tnr) / 2
    other = "the other provider's" if is_paired else "a simulated other flight"
    return (
        f"The best model gets {accuracy['none']:.0%} of chips right on its own imagery, and "
        f"{accuracy['acquisition']:.0%} on {other}"
    )
