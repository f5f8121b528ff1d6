"""Stages 3 and 4: leave-one-quadrat-out cross-validation, AUC and the decision threshold."""

import numpy as np
import pandas as pd

from ..core.arrays import BoolArray, FloatArray, group_indices, safe_divide
from ..core.progress import SILENT, Progress
from ..core.size_bins import get_size_bin
from .logistic_regression import LogisticFit, LogisticSolver

TARGET_PRECISION = 0.5


def compute_auc(y: BoolArray, score: FloatArray) -> float:
    """Return the probability that a PV roof outscores a PV-free one; NaN if `y` has one class.

    AUC = (pairs won + ½ · pairs tied) / (PV roofs · PV-free roofs), the Mann–Whitney statistic.
    """
    y = np.asarray(y, bool)
    positives = score[y]
    negatives = np.sort(score[~y])
    won = np.searchsorted(negatives, positives).sum()
    won_or_tied = np.searchsorted(negatives, positives, "right").sum()
    return float(safe_divide((won + won_or_tied) / 2, len(positives) * len(negatives)))


def compute_auc_within_size(y: BoolArray, score: FloatArray, roof_area_m2: FloatArray) -> float:
    """Return Σ n·AUC / Σ n over size bins of n roofs (the roofclf paper, section 3)."""
    groups = group_indices(get_size_bin(roof_area_m2))
    bins = [(compute_auc(y[rows], score[rows]), len(rows)) for _, rows in groups]
    defined = [(value, count) for value, count in bins if not np.isnan(value)]
    return float(safe_divide(sum(value * n for value, n in defined), sum(n for _, n in defined)))


def cross_validate(
    roofs: pd.DataFrame, features: tuple[str, ...], progress: Progress = SILENT
) -> tuple[LogisticFit, FloatArray]:
    """Return the pooled fit, and each roof's score from a fit that left its quadrat out."""
    x = np.ascontiguousarray(roofs[list(features)].to_numpy(float).T)
    solver = LogisticSolver(features, x, roofs.has_pv.to_numpy())
    scores = np.empty(len(roofs))
    folds = list(group_indices(pd.factorize(roofs.quadrat)[0]))
    for index, rows in folds:
        progress.report(index / len(folds))
        columns = dict(zip(features, x[:, rows], strict=True))
        scores[rows] = solver.fit(rows).predict_proba(columns)
    return solver.fit(), scores


def compute_fold_aucs(roofs: pd.DataFrame, score: FloatArray) -> pd.DataFrame:
    """Return the overall, within-size and small-roof AUC of each quadrat."""
    y = roofs.has_pv.to_numpy(bool)
    area = roofs.roof_area_m2.to_numpy()
    table = {}
    for name, rows in roofs.groupby("quadrat").indices.items():
        small = rows[area[rows] < 500]
        table[name] = {
            "auc": compute_auc(y[rows], score[rows]),
            "auc_within_size": compute_auc_within_size(y[rows], score[rows], area[rows]),
            "auc_below_500_m2": compute_auc(y[small], score[small]),
        }
    return pd.DataFrame.from_dict(table, orient="index")


def compute_precision_recall(
    y: BoolArray, score: FloatArray, weight: FloatArray | None = None
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return each distinct `score`, descending, with the precision and recall at that threshold.

    precision = Σ w·y / Σ w over the flagged roofs; recall = Σ w·y over those / Σ w·y over all.
    """
    order = np.argsort(-score)
    last = np.flatnonzero(np.diff(score[order], append=-np.inf))  # of each run of equal scores
    weight = np.ones(len(y)) if weight is None else weight[order]
    true_positives = np.cumsum(y[order] * weight)[last]
    precision = true_positives / np.cumsum(weight)[last]
    return score[order][last], precision, safe_divide(true_positives, true_positives[-1])


def select_threshold(
    y: BoolArray, score: FloatArray, weight: FloatArray | None = None
) -> float | None:
    """Return the lowest threshold with TARGET_PRECISION, or None (the roofclf paper, section 4)."""
    thresholds, precision, _ = compute_precision_recall(y, score, weight)
    feasible = thresholds[precision >= TARGET_PRECISION]
    return float(feasible[-1]) if len(feasible) else None
