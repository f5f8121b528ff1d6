"""Consensus on each unit's panel area at its baseline (earlier) date."""

import numpy as np
import pandas as pd

from .area_estimates import get_estimate_errors
from .consensus import MAX_RATINGS, normalize_ratings
from .rating import ERROR_FIELDS
from .schema import BaselineSchema
from .unit_dates import SAME_DATE_DAYS, to_day_numbers

_MAX_FRACTION_DIFFERENCE = 0.5
"""Two ratings disagree if their baseline fractions of the panel area differ by more."""
_SHRINKAGE_RATIO = 1.5
"""A baseline area this many times the current one needs a second rating, as a removal does."""
_TYPO_RATIO = 4
"""The ratio from which a value is taken for a typo, and ignored until it is confirmed."""


def summarize_visit(respondents: pd.DataFrame) -> pd.DataFrame:
    """Return what a revisit takes as its baseline from `respondents`, indexed by unit id."""
    units = respondents.set_index("building_id")
    weighted_m2 = (units.pv_m2 * units.subsample_weight).where(units.verdict == "yes", 0)
    columns = {"last_verdict": units.verdict, "last_pv_m2": weighted_m2}
    for name, errors in zip(ERROR_FIELDS, get_estimate_errors(units), strict=True):
        columns[f"last_{name}"] = (errors * units.subsample_weight).where(units.verdict == "yes", 0)
    return pd.DataFrame({**columns, "last_date": units.imagery_date})


def join_previous_visit(units: pd.DataFrame, previous: pd.DataFrame) -> pd.DataFrame:
    """Fill the `last_` columns of the revisited `units` from `previous`, of `summarize_visit`.

    Units of a wave that was added to the revisit have no `last_verdict`, and stay so.
    """
    is_revisited = units.last_verdict.notna()
    values = previous.reindex(units.building_id).set_index(units.index)
    return units.assign(
        last_verdict=values.last_verdict.fillna("unclear").where(is_revisited),
        last_pv_m2=values.last_pv_m2.where(is_revisited).astype(float),
        last_date=values.last_date.where(is_revisited).fillna(""),
        last_pv_sd_m2=values.last_pv_sd_m2.where(is_revisited).fillna(0),
        last_judged_m2=values.last_judged_m2.where(is_revisited).fillna(0),
    )


def add_baseline_area(roofs: pd.DataFrame, ratings: pd.DataFrame) -> pd.DataFrame:
    """Add the `BaselineSchema` columns to the screened `roofs` or blocks, from their `ratings`.

    Each positive rating gives the fraction of its own trace that existed at baseline, so tracing
    errors cancel. The median fraction is used, with the subsample weight of the current area. On a
    revisit, `last_pv_m2` of the previous visit takes precedence. Each unit has its own baseline
    date: that of its first dated mark.

    Nonresponse is ignorable if it cannot depend on the value: there was no trace to mark, or the
    previous visit had no clear verdict.
    """
    is_marked = ratings.pv_m2_before.notna()
    if roofs.empty or not (
        is_marked.any() or roofs.last_verdict.notna().any() or roofs.last_pv_m2.notna().any()
    ):
        is_untraced = (roofs.verdict == "yes") & roofs.pv_m2.isna()
        return BaselineSchema.add_to(
            roofs, baseline_m2=np.nan, baseline_date="", is_ignorable=is_untraced
        )
    marked = normalize_ratings(ratings[is_marked].assign(imagery_date=""))
    marked = marked[["building_id", "verdict", "pv_m2", "pv_m2_before", "before_date"]]
    marked_dates = marked.before_date.mask(marked.before_date == "")
    marked_dates = marked_dates.groupby(marked.building_id).first()
    offset_days = to_day_numbers(marked.before_date)
    offset_days -= to_day_numbers(marked_dates.reindex(marked.building_id))
    marked = marked[~(np.abs(offset_days) > SAME_DATE_DAYS)]
    positives = marked[marked.pv_m2 > 0]
    negatives = marked[marked.verdict == "no"]
    fraction = _aggregate_by_roof(positives.pv_m2_before / positives.pv_m2, positives, roofs)
    removed_m2 = _aggregate_by_roof(negatives.pv_m2_before, negatives, roofs)
    is_yes = roofs.verdict == "yes"
    is_no = roofs.verdict == "no"
    spread = fraction["max"] - fraction["min"]
    is_disputed = (fraction["count"] == 2) & (spread > _MAX_FRACTION_DIFFERENCE)
    is_single = fraction["count"] == 1
    is_typo = (is_single | is_disputed) & (fraction["max"] >= _TYPO_RATIO)
    marked_m2 = np.select(
        [is_yes & ~is_typo, is_no],
        [fraction["median"] * roofs.pv_m2 * roofs.subsample_weight, removed_m2["median"]],
        np.nan,
    )
    baseline_m2 = roofs.last_pv_m2.fillna(pd.Series(marked_m2, roofs.index))
    baseline_date = marked_dates.reindex(roofs.building_id).fillna("").to_numpy(object)
    baseline_date = np.where(roofs.last_pv_m2.notna(), roofs.get("last_date", ""), baseline_date)

    single_shrinkage = is_single & (fraction["max"] >= _SHRINKAGE_RATIO)
    single_removal = (removed_m2["count"] == 1) & (removed_m2["max"] > 0)
    disputed_removal = (removed_m2["count"] == 2) & (removed_m2["max"] > 2 * removed_m2["min"])
    is_uncertain = is_yes & (is_disputed | single_shrinkage)
    is_uncertain |= is_no & (single_removal | disputed_removal)
    is_uncertain &= roofs.last_pv_m2.isna() & (roofs.rating_count < MAX_RATINGS)

    is_untraced = is_yes & roofs.pv_m2.isna()
    was_unclear = roofs.last_verdict == "unclear"
    return BaselineSchema.add_to(
        roofs,
        baseline_m2=baseline_m2,
        baseline_date=baseline_date,
        is_ignorable=baseline_m2.isna() & (is_untraced | was_unclear),
        needs_rerating=roofs.needs_rerating | is_uncertain,
    )


def _aggregate_by_roof(
    values: pd.Series, ratings: pd.DataFrame, roofs: pd.DataFrame
) -> pd.DataFrame:
    statistics = values.groupby(ratings.building_id).agg(["median", "min", "max", "count"])
    return statistics.reindex(roofs.building_id).set_index(roofs.index)
