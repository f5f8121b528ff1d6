"""Inter-rater agreement, and weighted proportions that compare verdicts with scores."""

from itertools import combinations
from typing import TypedDict

import numpy as np
import pandas as pd

from ..core.intervals import Z90, Interval, Quantity
from ..core.size_bins import SIZE_BINS, SIZE_EDGES_M2
from .consensus import normalize_ratings

CalibrationClass = TypedDict(
    "CalibrationClass",
    {"class": str, "mean_score": float, "share_with_pv": dict[str, float] | None},
)


def compute_kappa(ratings: pd.DataFrame) -> dict[str, float | None]:
    """Return Cohen's `kappa` of first verdicts, averaged over reviewer pairs by `shared_roofs`."""
    verdicts = normalize_ratings(ratings).drop_duplicates(["building_id", "person"])
    verdicts = verdicts.pivot(index="building_id", columns="person", values="verdict")
    kappas = []
    counts = []
    for pair in combinations(verdicts.columns, 2):
        a, b = verdicts[list(pair)].dropna().to_numpy().T
        expected = sum(np.mean(a == verdict) * np.mean(b == verdict) for verdict in set(a))
        if len(a) and expected < 1:
            kappas.append((np.mean(a == b) - expected) / (1 - expected))
            counts.append(len(a))
    shared_count = int((verdicts.notna().sum(axis=1) > 1).sum())
    mean = float(np.average(kappas, weights=counts)) if kappas else None
    return {"kappa": mean, "shared_roofs": shared_count}


def estimate_pv_proportion(roofs: pd.DataFrame) -> dict[str, float] | None:
    """Return the weighted proportion of positives in `roofs`, with a 90% Wilson interval.

    Its effective sample size accounts for `weight` (Kish) and for correlation within a `cluster`.
    """
    clear = roofs[roofs.verdict.isin(["yes", "no"])]
    if clear.empty:
        return None
    weight = clear.weight / clear.weight.sum()
    is_yes = clear.verdict == "yes"
    p = float(weight[is_yes].sum())
    n = 1 / float((weight**2).sum())
    residuals = (weight * (is_yes - p)).groupby(clear.cluster).sum()
    if 1 < len(residuals) < len(clear) and (variance := residuals.var() * len(residuals)) > 0:
        n = min(n, p * (1 - p) / variance)
    centre = (p + Z90**2 / (2 * n)) / (1 + Z90**2 / n)
    half_width = Z90 * np.sqrt(max(p * (1 - p), 0) / n + Z90**2 / (4 * n * n)) / (1 + Z90**2 / n)
    return {
        "estimate": p,
        "low": min(centre - half_width, p),
        "high": max(centre + half_width, p),
        "verdicts": len(clear),
    }


def tabulate_calibration(roofs: pd.DataFrame) -> dict[str, list[CalibrationClass]]:
    """Return the mean score and the proportion with PV, by score, roof size and density."""
    clear = roofs[roofs.verdict.isin(["yes", "no"]) & roofs.p_roofclf.notna()]
    score_names = "0-0.05", "0.05-0.15", "0.15-0.3", "0.3-0.6", "0.6-1"
    density_names = "0-100", "100-300", "300-1,000", "1,000+"
    groupings = {
        "score": (clear.p_roofclf, (0.05, 0.15, 0.3, 0.6), score_names),
        "size": (clear.roof_area_m2, SIZE_EDGES_M2, SIZE_BINS),
        "density": (clear.density_per_km2, (100, 300, 1000), density_names),
    }
    return {
        grouping: [
            {
                "class": names[index],
                "mean_score": np.average(part.p_roofclf, weights=part.weight),
                "share_with_pv": estimate_pv_proportion(part),
            }
            for index, part in clear.groupby(np.searchsorted(edges, values, "right"))
            if values.notna().all()
        ]
        for grouping, (values, edges, names) in groupings.items()
    }


def estimate_pv_roof_count(roofs: pd.DataFrame) -> Quantity | None:
    """Estimate the number of roofs with PV, treating unclear verdicts as missing at random."""
    clear = roofs[roofs.verdict.isin(["yes", "no"])]
    if len(clear) < 2:
        return None
    weight = clear.weight * roofs.weight.sum() / clear.weight.sum()
    positives = (weight * clear.subsample_weight)[clear.verdict == "yes"]
    variance = (positives * (positives - 1)).clip(0).sum()
    return Interval.from_gamma(positives.sum(), variance).to_dict()
