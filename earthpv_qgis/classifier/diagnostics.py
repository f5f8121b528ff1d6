"""Data for the training report: spectra, single-feature AUCs, reliability, precision and recall."""

from typing import TypedDict

import numpy as np
import pandas as pd

from ..core.arrays import Array, BoolArray, FloatArray, IndexArray, safe_divide
from ..core.size_bins import LARGE_ROOF_M2, get_size_step
from .features import INDEX_FEATURES
from .metrics import compute_auc, compute_precision_recall

SCORE_EDGES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7)


class Diagnostics(TypedDict):
    """The curves of the training report. The stored summary has each array as a list."""

    spectra: dict[str, FloatArray]
    cue_auc: dict[str, float]
    precision_recall: dict[str, FloatArray]
    reliability: dict[str, Array]


def compute_diagnostics(roofs: pd.DataFrame, score: FloatArray, means: FloatArray) -> Diagnostics:
    y = roofs.has_pv.to_numpy(bool)
    area = roofs.roof_area_m2.to_numpy()
    is_small = area < LARGE_ROOF_M2
    has_both_classes = 0 < y[is_small].sum() < is_small.sum()
    rows = _sample_size_matched(y, area, is_small if has_both_classes else area > 0)
    features = {name: roofs[name].to_numpy() for name in (*INDEX_FEATURES, "sppi")}
    features["score"] = score
    aucs = {name: compute_auc(y[rows], values[rows]) for name, values in features.items()}
    _, precision, recall = compute_precision_recall(y, score)
    points = np.unique(np.searchsorted(recall, np.linspace(0.01, 1, 100)).clip(0, len(recall) - 1))
    bins = np.searchsorted(SCORE_EDGES, score)
    count = np.bincount(bins)
    return {
        "spectra": {
            name: np.percentile(means[rows[y[rows] == label]], [25, 50, 75], axis=0)
            for name, label in (("pv", True), ("pv_free", False))
        },
        # A feature that falls with PV separates as well as one that rises.
        "cue_auc": {name: v if name == "score" else max(v, 1 - v) for name, v in aucs.items()},
        "precision_recall": {"precision": precision[points], "recall": recall[points]},
        "reliability": {
            "roofs": count[count > 0],
            "mean_score": safe_divide(np.bincount(bins, score), count)[count > 0],
            "share_with_pv": safe_divide(np.bincount(bins, y), count)[count > 0],
        },
    }


def _sample_size_matched(y: BoolArray, area: FloatArray, mask: BoolArray) -> IndexArray:
    """Return the PV rows, and PV-free rows resampled to the same size distribution."""
    size_class = get_size_step(area) // 16
    pv_rows = np.flatnonzero(mask & y)
    pv_free_rows = np.flatnonzero(mask & ~y)
    class_count = size_class.max() + 1
    pv_counts = np.bincount(size_class[pv_rows], None, class_count)
    weight = safe_divide(pv_counts, np.bincount(size_class[pv_free_rows], None, class_count), 0)
    cumulative = np.cumsum(weight[size_class[pv_free_rows]] + 1e-12)
    quantiles = (np.arange(4 * len(pv_rows)) + 0.5) / (4 * len(pv_rows)) * cumulative[-1]
    return np.concatenate([pv_rows, pv_free_rows[np.searchsorted(cumulative, quantiles)]])
