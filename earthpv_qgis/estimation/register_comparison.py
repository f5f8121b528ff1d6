"""Comparison of the estimate with a register: by region, or with one national or customs total."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import sparse

from ..core.intervals import Interval, Quantity
from .capacity_estimates import CapacityModel
from .small_area_tables import SmallAreas
from .summary_schema import RegisterComparison, RegisterRegion

if TYPE_CHECKING:
    from .inputs.register_reader import Register

_MIN_COVERAGE = 0.9
"""The fraction of a region's roof area, and of its land, below which a gap is meaningless."""


def compare_register(
    register: Register, model: CapacityModel, regions: SmallAreas | None, has_area: bool
) -> RegisterComparison:
    """Compare `register`, taken as exact, with the total or the measured `regions` of `model`."""
    if register.by_region is None or regions is None:
        total = model.total.best_mwp if model.covers_roofs else None
        return _compare_total(register, total, register.total_mwp)
    table = regions.table
    is_inside = table.share_in_area >= _MIN_COVERAGE
    is_measured = (table.measured_share >= _MIN_COVERAGE) & (is_inside | (not has_area))
    registered = table.name.map(register.by_region)
    is_compared = (is_measured & registered.notna()).to_numpy()
    membership = sparse.csr_array(is_compared[None].astype(float)) @ regions.membership
    total = model.estimate_small_areas(membership).best_mwp[0] if is_compared.any() else None
    comparison = _compare_total(register, total, registered[is_compared].sum())

    pairs = table.assign(register_mwp=registered)[is_compared]
    comparison["regions"] = [_compare_region(row) for row in pairs.to_dict("records")]
    if len(pairs) > 2 and pairs.register_mwp.nunique() > 1:
        comparison["rank_correlation"] = pairs.best_mwp.rank().corr(pairs.register_mwp.rank())
    comparison["reach_beyond"] = table.name[is_compared & ~is_inside].tolist()
    comparison["not_measured"] = table.name[registered.notna() & ~is_measured].tolist()
    return comparison


def add_register_columns(regions: SmallAreas, comparison: RegisterComparison) -> SmallAreas:
    rows = {}
    for region in comparison["regions"]:
        row = rows[region["name"]] = {"register_mwp": region["register_mwp"]}
        for name, value in (("gap_mwp", region["gap_mwp"]), ("register_ratio", region["ratio"])):
            row[name] = value["estimate"] if value else np.nan
            row[f"{name}_low"] = value["low"] if value else np.nan
            row[f"{name}_high"] = value["high"] if value else np.nan
    columns = pd.DataFrame.from_dict(rows, orient="index").reindex(regions.table.name)
    return regions.add_columns(columns.set_axis(regions.table.index))


def _compare_total(
    register: Register, total: Interval | None, register_mwp: float
) -> RegisterComparison:
    gap, ratio = _compute_gap_and_ratio(total.to_dict(), register_mwp) if total else (None, None)
    return {
        "is_total": register.by_region is None,
        "label": register.label,
        "register_mwp": register_mwp,
        "ratio": ratio["estimate"] if ratio else None,
        "ratio_low": ratio["low"] if ratio else None,
        "ratio_high": ratio["high"] if ratio else None,
        "gap_mwp": gap,
        "rank_correlation": None,
        "regions": [],
        "unmatched": register.unmatched,
        "reach_beyond": [],
        "not_measured": [],
    }


def _compare_region(row: dict[str, float]) -> RegisterRegion:
    mwp = Quantity(estimate=row["best_mwp"], low=row["best_mwp_low"], high=row["best_mwp_high"])
    gap, ratio = _compute_gap_and_ratio(mwp, row["register_mwp"])
    return {
        "name": str(row["name"]),
        "estimate_mwp": row["best_mwp"],
        "register_mwp": row["register_mwp"],
        "gap_mwp": gap,
        "ratio": ratio,
    }


def _compute_gap_and_ratio(mwp: Quantity, register_mwp: float) -> tuple[Quantity, Quantity | None]:
    values = np.array([mwp["estimate"], mwp["low"], mwp["high"]])
    ratio = Interval(*values / register_mwp).to_dict() if register_mwp else None
    return Interval(*values - register_mwp).to_dict(), ratio
