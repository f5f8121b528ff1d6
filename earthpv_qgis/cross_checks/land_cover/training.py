"""Train the land-cover classifier and its noiser, and evaluate both on held-out series."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypedDict

import numpy as np
import pandas as pd
import shapely

from ...core.arrays import FloatArray, IndexArray
from ...core.enums import ROOF_CLASS
from ...core.errors import InputError
from ...core.progress import Progress
from ...geometry.geodesy import get_degree_lengths_m
from ...storage.charts import render_chart
from ...storage.documents import Provenance, build_provenance, to_jsonable
from ...storage.html import write_page
from ...storage.overwrite_protection import ResultFormat
from ...storage.spreadsheets import normalise_column_name
from ...storage.vector_layers import Layer, as_layer, read_features
from ..cross_validation import (
    assign_folds,
    compute_binary_metrics,
    compute_confusion_matrix,
    compute_f1_by_class,
)
from ..findings import describe_accuracy
from ..network_files import LAND_COVER_MODEL, write_network
from ..options import TrainLandCoverOptions
from ..torch_runtime import get_weights
from .charts import Counterfactual, plot_counterfactual, plot_transitions
from .networks import Explainer, LossWeights, TempCNN, fit_classifier, fit_noiser, run_network
from .series_table import SeriesTable, parse_number_columns, read_fields
from .time_series import compute_concentration, is_plausible
from .training_examples import MAX_CLASSES

LAND_COVER_TRAINING = ResultFormat(
    "earthpv-land-cover-training", 1, LAND_COVER_MODEL.remedy, ("model.safetensors", "report.html")
)
_FOLD_COUNT = 4
MIN_PER_CLASS = 12
_BLOCK_SIZE_M = 100
_EXAMPLE_COUNT = 4


class CounterfactualMetrics(TypedDict):
    flip_rate: float
    mean_change: float
    mean_l2: float
    within_a_third: float
    plausible: float


class Ablation(CounterfactualMetrics):
    losses: str


class LandCoverSummary(CounterfactualMetrics, Provenance):
    skill: str
    test_f1: float
    f1_by_fold: list[float]
    f1_by_class: dict[str, float]
    confusion: list[list[int]]
    transitions: list[list[int]]
    examples: list[Counterfactual]
    ablation: list[Ablation]
    classes: list[str]
    series: int
    held_out_series: int
    split: str
    steps: list[str]


def train_land_cover_model(options: TrainLandCoverOptions, progress: Progress) -> LandCoverSummary:
    """Train on `options.series`, and write the model, metrics and report to `options.output`."""
    directory = Path(options.output)
    layer = as_layer(options.series)
    LAND_COVER_TRAINING.check_directory(directory)
    prefix, seed = options.prefix, options.seed
    table = SeriesTable.from_fields(read_fields(layer, prefix), prefix, layer.source)
    rows, label, classes = _encode_labels(table, options.label_field, progress)
    ndvi = table.values[rows]
    fold, split = _split_into_folds(_assign_blocks(layer, table)[rows], label, seed, progress)

    fraction = 0.3 if options.ablation else 0.6
    predicted, classifier = _cross_validate(ndvi, label, fold, seed, progress.subrange(0, fraction))
    # The last fold's classifier is the stored one, so its counterfactuals are held out too.
    train, test = ndvi[fold != _FOLD_COUNT - 1], ndvi[fold == _FOLD_COUNT - 1]
    explainers = _fit_explainers(classifier, train, options, progress.subrange(fraction, 0.97))
    metrics = {
        name: _evaluate_counterfactuals(explainer, test, train)
        for name, explainer in explainers.items()
    }
    transitions, examples = _count_transitions(explainers["all"], test, classes)
    confusions = [
        compute_confusion_matrix(label[fold == index], predicted[fold == index], len(classes))
        for index in range(_FOLD_COUNT)
    ]
    confusion = np.sum(confusions, axis=0)
    f1_by_class = compute_f1_by_class(confusion)
    calendar = table.calendar
    arguments = {"label_field": options.label_field, "prefix": prefix, "seed": seed}
    summary: LandCoverSummary = {
        "skill": _describe_classifier(label, predicted, classes),
        "test_f1": float(f1_by_class.mean()),
        "f1_by_fold": [float(np.nanmean(compute_f1_by_class(counts))) for counts in confusions],
        "f1_by_class": dict(zip(classes, f1_by_class, strict=True)),
        "confusion": confusion.tolist(),
        **metrics["all"],
        "transitions": transitions.tolist(),
        "examples": examples,
        "ablation": [{"losses": name, **values} for name, values in metrics.items()],
        "classes": classes,
        "series": len(ndvi),
        "held_out_series": len(test),
        "split": split,
        "steps": [calendar.get_step_name(step) for step in range(calendar.steps)],
        **build_provenance(directory, {"series": layer.source}, **arguments),
    }
    summary = to_jsonable(summary)
    accuracy_text = f"{summary['skill']}, on {len(ndvi):,} series that it never saw."
    settings = {
        "classes": classes,
        "steps": calendar.steps,
        "first_day": calendar.first_day and calendar.first_day.isoformat(),
        "skill": accuracy_text,
    }
    graph = render_chart(partial(plot_transitions, classes, transitions), "", "")
    plots = [partial(plot_counterfactual, item, summary["steps"]) for item in summary["examples"]]
    charts = {"graph": graph, "examples": [render_chart(plot, "", "NDVI") for plot in plots]}
    with LAND_COVER_TRAINING.stage_result(directory) as staging_directory:
        write_network(staging_directory, LAND_COVER_MODEL, settings, get_weights(explainers["all"]))
        write_page(staging_directory / "report.html", "land_cover.html", s=summary, **charts)
        LAND_COVER_TRAINING.write(staging_directory / "summary.json", summary)
    progress.say(accuracy_text)
    return summary


def _split_into_folds(
    block: IndexArray, label: IndexArray, seed: int, progress: Progress
) -> tuple[IndexArray, str]:
    """Return each row's fold, and the split's name: "by place" or "by row"."""
    fold = assign_folds(block, label, _FOLD_COUNT, np.random.default_rng(seed))
    if all(set(label[fold == index]) == set(label) for index in range(_FOLD_COUNT)):
        has_groups = len(set(block)) < len(block)
        return fold, "by place" if has_groups else "by row"
    progress.warn("A class has too few locations for a spatial split, so F1 is likely too high.")
    rows = np.arange(len(label))
    return assign_folds(rows, label, _FOLD_COUNT, np.random.default_rng(seed)), "by row"


def _cross_validate(
    series: FloatArray, label: IndexArray, fold: IndexArray, seed: int, progress: Progress
) -> tuple[IndexArray, TempCNN]:
    """Return the out-of-fold predictions, and the classifier that did not see the last fold."""
    predicted = np.empty_like(label)
    class_count = int(label.max()) + 1
    for index in range(_FOLD_COUNT):
        is_test = fold == index
        part = progress.subrange(index / _FOLD_COUNT, (index + 1) / _FOLD_COUNT)
        classifier = fit_classifier(series[~is_test], label[~is_test], class_count, seed, part)
        predicted[is_test] = run_network(classifier, series[is_test]).argmax(axis=1)
    return predicted, classifier


def _fit_explainers(
    classifier: TempCNN, series: FloatArray, options: TrainLandCoverOptions, progress: Progress
) -> dict[str, Explainer]:
    """Fit a noiser with "all" losses and, if `options.ablation`, one "without_" each loss."""
    full = LossWeights()
    variants = {"all": full}
    if options.ablation:
        variants |= {f"without_{name}": replace(full, **{name: 0}) for name in vars(full)}
    explainers = {}
    for index, (name, weights) in enumerate(variants.items()):
        part = progress.subrange(index / len(variants), (index + 1) / len(variants))
        noiser = fit_noiser(classifier, series, weights, options.seed, part)
        explainers[name] = Explainer(classifier, noiser)
    return explainers


def _describe_classifier(label: IndexArray, predicted: IndexArray, classes: list[str]) -> str:
    is_roof = np.array([name.casefold() == ROOF_CLASS for name in classes])
    if not is_roof.any():
        return f"The model gives {np.mean(label == predicted):.0%} of the series their right class"
    metrics = compute_binary_metrics(~is_roof[label], ~is_roof[predicted])
    tpr, fpr = metrics["tpr"], metrics["fpr"]
    return describe_accuracy(tpr, fpr, "the places that are no roofs", "the roofs")


def _encode_labels(
    table: SeriesTable, field: str, progress: Progress
) -> tuple[IndexArray, IndexArray, list[str]]:
    """Return the usable rows of `table`, their class indices, and the class names."""
    if normalise_column_name(field) not in table.fields:
        raise InputError(f"SERIES has no field {field!r}. Set LABEL_FIELD to the class field.")
    texts = table.fields[normalise_column_name(field)].astype("string").reset_index(drop=True)
    names = texts.str.normalize("NFKC").str.strip().replace("", None)
    names = names.mask(np.isnan(table.values[:, 0])).dropna()
    # Spellings that differ only in case take the commonest.
    names = names.groupby(names.str.casefold()).transform(lambda group: group.mode()[0])
    sizes = names.value_counts()
    classes = sorted(sizes.index[sizes >= MIN_PER_CLASS])
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{len(classes)} classes in the field {field} have {MIN_PER_CLASS} complete series, "
            f"but 2 to {MAX_CLASSES} are required. Check LABEL_FIELD, or add series."
        )
    kept = names[names.isin(classes)]
    if rare := sorted(set(sizes.index) - set(classes)):
        progress.warn(f"Classes with under {MIN_PER_CLASS} series: {', '.join(rare[:10])}.")
    if excluded_count := len(table.values) - len(kept):
        progress.warn(
            f"{excluded_count:,} rows are excluded: no label, a rare class, or too many gaps."
        )
    return kept.index.to_numpy(), pd.Categorical(kept, classes).codes.astype(int), classes


def _assign_blocks(layer: Layer, table: SeriesTable) -> IndexArray:
    """Return each row's spatial block. Series within a block are too correlated to split."""
    if {"longitude", "latitude"} <= set(table.fields):
        lon, lat = parse_number_columns(table.fields[["longitude", "latitude"]], layer.source).T
    elif layer.is_spatial:
        lon, lat = shapely.bounds(read_features(layer)[0])[:, :2].T
    else:
        return np.arange(len(table.values))
    east, north = get_degree_lengths_m(np.nan_to_num(lat).mean())
    squares = np.floor(np.column_stack([lon * east, lat * north]) / _BLOCK_SIZE_M)
    unknown = np.isnan(squares).any(axis=1)
    # Each gets a square of its own, off the grid of the others.
    squares[unknown] = np.flatnonzero(unknown)[:, None] + 0.5
    return np.unique(squares, axis=0, return_inverse=True)[1].ravel()


def _evaluate_counterfactuals(
    explainer: Explainer, held_out: FloatArray, train_series: FloatArray
) -> CounterfactualMetrics:
    _, old_class, new_class, perturbed = explainer.explain(held_out)
    change = perturbed - held_out
    return CounterfactualMetrics(
        flip_rate=np.mean(old_class != new_class),
        mean_change=np.abs(change).mean(),
        mean_l2=np.linalg.norm(change, axis=1).mean(),
        within_a_third=float(np.nanmean(compute_concentration(change))),
        plausible=is_plausible(perturbed, train_series, held_out).mean(),
    )


def _count_transitions(
    explainer: Explainer, series: FloatArray, classes: list[str]
) -> tuple[IndexArray, list[Counterfactual]]:
    """Return the class transition counts, and a median example of each of the commonest flips."""
    _, old_class, new_class, perturbed = explainer.explain(series)
    counts = compute_confusion_matrix(old_class, new_class, len(classes))
    flips = counts.copy()
    np.fill_diagonal(flips, 0)
    size = np.abs(perturbed - series).sum(axis=1)
    examples: list[Counterfactual] = []
    for position in np.argsort(-flips, axis=None)[:_EXAMPLE_COUNT]:
        old, new = divmod(int(position), len(classes))
        if not flips[old, new]:
            break
        rows = np.flatnonzero((old_class == old) & (new_class == new))
        median = rows[np.argsort(size[rows])[len(rows) // 2]]
        examples.append(
            {
                "from": classes[old],
                "to": classes[new],
                "series": series[median].tolist(),
                "counterfactual": perturbed[median].tolist(),
            }
        )
    return counts, examples
