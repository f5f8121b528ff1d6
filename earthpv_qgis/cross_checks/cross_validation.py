"""Spatially blocked cross-validation folds, and classification metrics."""

from typing import TypedDict

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial import KDTree

from ..core.arrays import BoolArray, FloatArray, IndexArray, safe_divide


class BinaryMetrics(TypedDict):
    """F1, and the true and false positive and negative rates."""

    f1: float
    tpr: float
    tnr: float
    fpr: float
    fnr: float


def cluster_points(points: FloatArray, cluster_count: int) -> IndexArray:
    """Assign (n, 2) `points` to at most `cluster_count` compact clusters.

    Runs Ward's linkage on about 2,000 points; every other point joins the nearest of those.
    """
    distinct, inverse = np.unique(points, axis=0, return_inverse=True)
    sample = distinct[:: 1 + len(distinct) // 2000]
    if len(sample) < 2:
        return np.zeros(len(points), int)
    labels = fcluster(linkage(sample, "ward"), cluster_count, "maxclust")
    return labels[KDTree(sample).query(distinct)[1]][inverse.ravel()]


def assign_folds(
    group: IndexArray, label: IndexArray, fold_count: int, rng: np.random.Generator
) -> IndexArray:
    """Assign stratified group folds: no `group` is split, and each `label` is spread evenly."""
    group = np.unique(group, return_inverse=True)[1]
    fractions = np.zeros((group.max() + 1, label.max() + 1))
    np.add.at(fractions, (group, label), 1 / np.bincount(label)[label])
    totals = np.zeros((fold_count, fractions.shape[1]))
    fold = np.zeros(len(fractions), int)
    # Greedy: roughly the largest group first, each to the fold with least of its classes.
    size = fractions.sum(axis=1) * rng.uniform(0.3, 1, len(fractions))
    for index in np.argsort(-size):
        fold[index] = np.argmin(totals @ fractions[index])
        totals[fold[index]] += fractions[index]
    return fold[group]


def compute_confusion_matrix(truth: IndexArray, predicted: IndexArray, size: int) -> IndexArray:
    """Return the `size` × `size` confusion matrix, with a row per true class."""
    return np.bincount(truth * size + predicted, minlength=size**2).reshape(size, size)


def compute_f1_by_class(confusion: IndexArray) -> FloatArray:
    """Return 2 · TP / (2 · TP + FP + FN) for each class of the `confusion` matrix."""
    return safe_divide(2 * np.diag(confusion), confusion.sum(axis=0) + confusion.sum(axis=1))


def compute_binary_metrics(truth: BoolArray, predicted: BoolArray) -> BinaryMetrics:
    confusion = compute_confusion_matrix(truth.astype(int), predicted.astype(int), 2)
    (tnr, fpr), (fnr, tpr) = safe_divide(confusion, confusion.sum(axis=1, keepdims=True)).tolist()
    f1 = float(compute_f1_by_class(confusion)[1])
    return BinaryMetrics(f1=f1, tpr=tpr, tnr=tnr, fpr=fpr, fnr=fnr)
