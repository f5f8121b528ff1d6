"""The summary of a training, for summary.json and for the log."""

from typing import TypedDict

import numpy as np
import pandas as pd

from ..core.arrays import FloatArray, safe_divide
from ..core.enums import SIMULATED_RECIPE
from ..core.progress import Progress
from ..core.size_bins import SIZE_BINS
from ..labels.quadrats import Quadrat
from ..storage.documents import Provenance
from .applicability import DensityRange
from .diagnostics import Diagnostics
from .training_table import TrainingTable
from .validation import HeldOutError, ImageryGain, TrainingResult, compare_calibration_errors

TableRow = dict[str, str | float | None]
"""A row of folds.csv or ablation.csv."""


class ModelMetrics(TypedDict):
    """Out-of-fold metrics. One that cannot be computed is None."""

    median_auc: float | None
    median_auc_within_size: float | None
    deployment_threshold: float
    precision: float | None
    recall: float | None
    sppi_threshold: float | None
    model_fingerprint: str
    recipe: str | None
    simulated: bool


class QuadratStatistics(TypedDict):
    """Statistics that need quadrats. With too few of them, the last three are None."""

    parcel_label_composition: dict[str, float]
    pv_roof_cover: dict[str, float | None]
    folds: list[TableRow]
    domain: dict[str, float] | None
    held_out_pricing: dict[str, HeldOutError] | None
    best_pricing: str | None


class BuildingCounts(TypedDict):
    total: int
    trained_on: int
    with_pv: int
    without_imagery: int
    in_ground_sites: int
    pv_outlines_whole_roof: int
    repaired: int
    skipped: int


class TrainingSummary(ModelMetrics, QuadratStatistics, Provenance):
    """The content of a training's summary.json."""

    imagery: ImageryGain
    buildings: BuildingCounts
    reviewed_roofs: int
    quadrats_left_out: dict[str, str]
    installations_without_area: int
    ablation: list[TableRow] | None
    diagnostics: Diagnostics
    imagery_dates: tuple[str, str] | None


def summarise_metrics(
    result: TrainingResult, roofs: pd.DataFrame, scores: FloatArray
) -> ModelMetrics:
    model = result.model
    has_pv = roofs.has_pv.to_numpy(bool)
    flagged = scores >= model.threshold
    true_positives = (flagged & has_pv).sum()
    return {
        "median_auc": result.aucs.auc.median(),
        "median_auc_within_size": result.aucs.auc_within_size.median(),
        "deployment_threshold": model.threshold,
        "precision": float(safe_divide(true_positives, flagged.sum())),
        "recall": float(safe_divide(true_positives, has_pv.sum())),
        "sppi_threshold": model.sppi_threshold,
        "model_fingerprint": model.fingerprint,
        "recipe": model.recipe,
        "simulated": model.recipe == SIMULATED_RECIPE,
    }


def summarise_quadrats(
    folds: pd.DataFrame, quadrats: list[Quadrat], table: TrainingTable
) -> QuadratStatistics:
    columns = ["pv_area_roof_m2", "pv_area_yard_ground_m2", "pv_area_yard_overhang_m2"]
    statistics: QuadratStatistics = {
        "parcel_label_composition": table.roofs[columns][table.is_usable].sum().to_dict(),
        "pv_roof_cover": dict(zip(SIZE_BINS, table.cover.by_bin, strict=True)),
        "folds": [],
        "domain": None,
        "held_out_pricing": None,
        "best_pricing": None,
    }
    if not folds.empty:
        errors = compare_calibration_errors(folds)
        probability = pd.Series({quadrat.name: quadrat.probability for quadrat in quadrats})
        statistics["folds"] = folds.assign(probability=probability).reset_index().to_dict("records")
        statistics["domain"] = vars(DensityRange.from_densities(folds.density_per_km2))
        statistics["held_out_pricing"] = errors
        statistics["best_pricing"] = min(errors, key=lambda name: errors[name]["median_error"])
    return statistics


def list_excluded(
    quadrats: list[Quadrat], active: list[Quadrat], roofs: pd.DataFrame
) -> dict[str, str]:
    """Return the reason for each of `quadrats` that contributed no row to `roofs`."""

    def get_reason(quadrat: Quadrat) -> str:
        if not quadrat.rule1_complete:
            return "not declared Rule-1 complete"
        if quadrat.held_out:
            return "held out"
        if all(other.name != quadrat.name for other in active):
            return "mostly inside another quadrat, which takes its roofs"
        return "no buildings with imagery"

    used = set(roofs.quadrat)
    return {quadrat.name: get_reason(quadrat) for quadrat in quadrats if quadrat.name not in used}


def log_summary(summary: TrainingSummary, progress: Progress) -> None:
    counts = summary["buildings"]
    progress.say(
        f"Trained on {counts['trained_on']:,} roofs, {counts['with_pv']:,} with PV, from "
        f"{len(summary['folds'])} quadrats and {summary['reviewed_roofs']:,} reviewed roofs. "
        f"Median AUC {summary['median_auc'] or np.nan:.3f}, "
        f"within size {summary['median_auc_within_size'] or np.nan:.3f}; threshold "
        f"{summary['deployment_threshold']:.3f}."
    )
    for name, reason in summary["quadrats_left_out"].items():
        progress.say(f"Quadrat {name} is left out: {reason}.")
    for key in ("without_imagery", "in_ground_sites", "repaired", "skipped"):
        if counts[key]:
            progress.warn(f"Buildings {key.replace('_', ' ')}: {counts[key]:,}.")
    if points := summary["installations_without_area"]:
        progress.warn(f"{points:,} PV features are points or lines and label nothing. Trace them.")
    if not (gain := summary["imagery"])["helps"]:
        progress.warn(
            "The imagery adds nothing here: roof area alone finds PV roofs as well (AUC "
            f"{gain['auc_of_roof_area'] or np.nan:.2f}, against {gain['auc'] or np.nan:.2f} with "
            "it). A review still gives a valid total."
        )
    elif summary["best_pricing"] == "roof_area":
        progress.warn("Roof area alone estimated left-out quadrats better than the classifier did.")
