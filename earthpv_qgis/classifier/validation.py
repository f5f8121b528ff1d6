"""Stages 3 and 4: fitting, cross-validation and feature ablation on labelled roofs."""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import pandas as pd

from ..core.arrays import FloatArray, safe_divide
from ..core.enums import Weighting
from ..core.errors import InputError
from ..core.progress import Progress
from ..labels.quadrats import MIN_QUADRATS
from ..labels.roof_attribution import MIN_PV_FRACTION
from .calibration_ratios import CountingRule, QuadratSums
from .features import FEATURES, SHAPE_FEATURES, SIZE_FEATURES, SPECTRAL_FEATURES
from .logistic_regression import Model
from .metrics import TARGET_PRECISION, compute_fold_aucs, cross_validate, select_threshold

YARD_FEATURES = tuple(f"yard_{name}" for name in (*SPECTRAL_FEATURES, "sppi"))
DEFAULT_VARIANT = "size_and_reflectance"
CALIBRATION_WEIGHTINGS = {
    "score": Weighting.SCORE,
    "threshold": Weighting.THRESHOLD,
    "roof_area": None,
}

MIN_RATED_PER_CLASS = 10
"""Training without quadrats needs this many rated roofs with PV, and as many without."""
MIN_BLOCKS_WITH_PV = 2
"""Cross-validation by block needs positives to remain when one block is left out."""
REVIEW_FOLDS = 5
_MIN_AUC_GAIN = 0.01
_MIN_Z = 2.0


class TooFewRoofsError(InputError):
    """The review has too few rated roofs to train a model."""


class ImageryGain(TypedDict):
    auc: float
    auc_of_roof_area: float
    helps: bool


class HeldOutError(TypedDict):
    median_error: float
    total_ratio: float
    beats_roof_area_in: int
    quadrats: int


@dataclass(frozen=True)
class TrainingResult:
    model: Model
    scores: FloatArray
    """The out-of-fold score of each roof."""
    folds: pd.DataFrame
    """One row per calibration quadrat; empty if there are too few."""
    aucs: pd.DataFrame
    """The AUCs of the calibration quadrats, or of all folds if `folds` is empty."""


def require_quadrat_count(count: int, description: str) -> None:
    if count < MIN_QUADRATS:
        raise InputError(
            f"Too few quadrats: {count} {description}, and training needs at least {MIN_QUADRATS}. "
            "Map more and declare them Rule-1 complete, or train on a review."
        )


def label_rated_roofs(rated_roofs: pd.DataFrame) -> pd.Series:
    """Apply the 5% rule to `rated_roofs`; a "yes" without a measured area passes it."""
    is_too_small = rated_roofs.pv_m2 < MIN_PV_FRACTION * rated_roofs.roof_area_m2
    return (rated_roofs.verdict == "yes") & ~is_too_small


def has_enough_per_class(has_pv: pd.Series) -> bool:
    return bool(min(has_pv.sum(), (~has_pv).sum()) >= MIN_RATED_PER_CLASS)


def fit_and_validate(
    roofs: pd.DataFrame, density: pd.Series, recipe: str | None, progress: Progress
) -> TrainingResult:
    """Fit and cross-validate a model on `roofs`, which all have imagery.

    The column `quadrat` names each roof's fold. Folds in the index of `density` are quadrats; the
    others partition a review, whose roofs each have a sampling `weight`.
    """
    y = roofs.has_pv.to_numpy(bool)
    in_quadrat = roofs.quadrat.isin(density.index).to_numpy()
    can_calibrate = _can_calibrate(roofs[in_quadrat], roofs.has_pv[~in_quadrat])
    fit, scores = cross_validate(roofs, FEATURES, progress)
    # A review oversamples likely roofs, so its precision needs the sampling weights.
    rows = in_quadrat if can_calibrate or in_quadrat.all() else ~in_quadrat
    weight = roofs.weight.to_numpy()[rows] if not can_calibrate else None
    threshold = select_threshold(y[rows], scores[rows], weight)
    if threshold is None:
        threshold = max(float(np.nextafter(scores.max(), 1)), TARGET_PRECISION)
        progress.warn(
            f"No score reaches a precision of {TARGET_PRECISION} on the training roofs, so none of "
            "them is flagged. Estimating by score still works; find more roofs with PV."
        )
    sppi_threshold = select_threshold(y[rows], roofs.sppi.to_numpy()[rows], weight)
    model = Model(fit, threshold, sppi_threshold, recipe=recipe)
    if not can_calibrate:
        return TrainingResult(model, scores, pd.DataFrame(), compute_fold_aucs(roofs, scores))
    scored = roofs.assign(p_roofclf=scores, flagged=scores >= threshold)[in_quadrat]
    folds = _build_fold_table(scored, density, threshold)
    return TrainingResult(model, scores, folds, folds)


def _can_calibrate(quadrat_roofs: pd.DataFrame, rated_has_pv: pd.Series) -> bool:
    """Return whether the quadrats can calibrate; raise if not and the review is too small."""
    try:
        require_quadrat_count(quadrat_roofs.quadrat.nunique(), "have buildings with imagery")
        _require_both_classes(quadrat_roofs)
    except InputError as error:
        if has_enough_per_class(rated_has_pv):
            return False
        if quadrat_roofs.quadrat.nunique() >= MIN_QUADRATS or not len(rated_has_pv):
            raise
        raise TooFewRoofsError(
            f"The review has {rated_has_pv.sum():,} roofs with PV and "
            f"{(~rated_has_pv).sum():,} without that count and have imagery. Training without "
            f"quadrats needs {MIN_RATED_PER_CLASS} of each: rate more roofs."
        ) from error
    return True


def _require_both_classes(roofs: pd.DataFrame) -> None:
    with_pv = roofs.quadrat[roofs.has_pv].nunique()
    if not with_pv:
        raise InputError(
            "No positives: no roof in the Rule-1 quadrats carries mapped PV. Check that the PV "
            "layer holds polygons, not points, and that it covers the quadrats."
        )
    if with_pv < 2:
        raise InputError(
            "Only one quadrat has positives (roofs with PV), so nothing is left to learn from "
            "when it is left out. Map at least one more quadrat that has PV."
        )
    if roofs.quadrat[~roofs.has_pv].nunique() < 2:
        raise InputError(
            "Nearly every roof carries PV, so there is nothing to tell PV from. Check that "
            "BUILDINGS holds all footprints, and that PV is not the same layer."
        )


def compute_imagery_gain(
    roofs: pd.DataFrame, scores: FloatArray, progress: Progress
) -> ImageryGain:
    """Compare the out-of-fold `scores` with those of a model on roof area alone.

    The imagery helps if it raises the AUC, averaged over folds by their PV roofs, and lowers the
    log-loss significantly by Vuong's test: Σg > 2 · sd(g) · √n, where each roof's
    g = log p(y | imagery) − log p(y | area).
    """
    y = roofs.has_pv.to_numpy(bool)
    _, size_scores = cross_validate(roofs, SIZE_FEATURES, progress)
    pv_roofs = roofs.groupby("quadrat").has_pv.sum()

    def compute_log_likelihood(score: FloatArray) -> FloatArray:
        return np.log(np.where(y, score, 1 - score).clip(1e-9))

    def compute_mean_auc(score: FloatArray) -> float:
        aucs = compute_fold_aucs(roofs, score).auc
        return float(safe_divide((aucs * pv_roofs).sum(), pv_roofs[aucs.notna()].sum()))

    gain = compute_log_likelihood(scores) - compute_log_likelihood(size_scores)
    is_significant = gain.sum() > _MIN_Z * gain.std() * np.sqrt(len(gain))
    with_imagery = compute_mean_auc(scores)
    size_only = compute_mean_auc(size_scores)
    helps = bool(is_significant and with_imagery - size_only >= _MIN_AUC_GAIN)
    return ImageryGain(auc=with_imagery, auc_of_roof_area=size_only, helps=helps)


def _build_fold_table(roofs: pd.DataFrame, density: pd.Series, threshold: float) -> pd.DataFrame:
    folds = roofs.groupby("quadrat").agg(
        roofs=("has_pv", "size"),
        pv_roofs=("has_pv", "sum"),
        flagged=("flagged", "sum"),
        base_rate=("has_pv", "mean"),
        predicted_rate=("p_roofclf", "mean"),
        pv_area_true_m2=("pv_area_true_m2", "sum"),
    )
    folds.insert(0, "density_per_km2", density)
    folds["rate_ratio"] = safe_divide(folds.predicted_rate, folds.base_rate)
    folds = folds.join(compute_fold_aucs(roofs, roofs.p_roofclf.to_numpy()))
    for name, weighting in CALIBRATION_WEIGHTINGS.items():
        rule = CountingRule(weighting, threshold)
        sums = QuadratSums.from_roofs(roofs, folds.density_per_km2, rule)
        folds[f"priced_by_{name}_m2"] = sums.predict_leave_one_out()
    return folds


def compare_calibration_errors(folds: pd.DataFrame) -> dict[str, HeldOutError]:
    """Summarise each weighting's error |estimate / truth − 1| on held-out quadrats' PV area."""
    with_pv = folds[folds.pv_area_true_m2 > 0]
    true_m2 = with_pv.pv_area_true_m2.sum()
    errors = {
        name: (with_pv[f"priced_by_{name}_m2"] / with_pv.pv_area_true_m2 - 1).abs()
        for name in CALIBRATION_WEIGHTINGS
    }
    return {
        name: {
            "median_error": float(error.median()),
            "total_ratio": float(folds[f"priced_by_{name}_m2"].sum() / true_m2),
            "beats_roof_area_in": int((error < errors["roof_area"]).sum()),
            "quadrats": len(with_pv),
        }
        for name, error in errors.items()
    }


def run_ablation(
    roofs: pd.DataFrame, folds: pd.DataFrame, rasters: tuple[str, ...], progress: Progress
) -> pd.DataFrame:
    """Cross-validate other feature sets, and compare each with the default set fold by fold."""
    variants = {
        "size_only": SIZE_FEATURES,
        "reflectance_only": SPECTRAL_FEATURES,
        DEFAULT_VARIANT: FEATURES,
        "plus_shape": FEATURES + SHAPE_FEATURES,
        "plus_yard": FEATURES + YARD_FEATURES,
        "yard_only": YARD_FEATURES,
        **{f"plus_{name}": (*FEATURES, name) for name in rasters},
        **({"plus_both_rasters": FEATURES + rasters} if len(rasters) > 1 else {}),
    }
    # A roof with no yard, off an optional raster, or from a review is imputed with the mean.
    optional = roofs.reindex(columns=[*SHAPE_FEATURES, *YARD_FEATURES, *rasters])
    roofs = roofs.assign(**optional.fillna(optional.mean()).fillna(0))
    rows = {}
    for index, (name, features) in enumerate(variants.items()):
        subprogress = progress.subrange(index / len(variants), (index + 1) / len(variants))
        aucs = folds
        if name != DEFAULT_VARIANT:
            aucs = compute_fold_aucs(roofs, cross_validate(roofs, features, subprogress)[1])
            aucs = aucs.loc[folds.index]
        change = (aucs.auc - folds.auc).dropna()
        rows[name] = {
            "features": len(features),
            "median_auc": aucs.auc.median(),
            "median_auc_within_size": aucs.auc_within_size.median(),
            "median_auc_below_500_m2": aucs.auc_below_500_m2.median(),
            "median_fold_change": change.median(),
            "folds_better": int((change > 0).sum()),
            "folds_compared": len(change),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("variant")
