"""One capture date for each sampling unit, from ratings on imagery of different dates.

A unit is measured at the date of its first clear rating. Further ratings are selected by the
outcome (every positive, and a subsample of the negatives), so their dates must not replace it.
"""

import numpy as np
import pandas as pd

from ..core.arrays import FloatArray
from .rating import AUDIT_INDEX

SAME_DATE_DAYS = 31
"""Two ratings whose capture dates differ by at most this saw the same state of a unit."""
DAYS_PER_YEAR = 365.25


def to_day_numbers(iso_dates: pd.Series) -> FloatArray:
    """Return `iso_dates` as days since 1970-01-01; NaN for a missing or malformed date."""
    codes, distinct = pd.factorize(iso_dates, use_na_sentinel=False)
    dates = pd.to_datetime(distinct, errors="coerce", format="%Y-%m-%d")
    days = np.asarray(dates, "datetime64[D]")[codes]
    return np.where(np.isnat(days), np.nan, days.astype(float))


def format_day_number(day: float) -> str | None:
    """Return `day`, in days since 1970-01-01, as the nearest ISO date; None if it is NaN."""
    return None if np.isnan(day) else str(np.datetime64(round(day), "D"))


def compute_mean_date(iso_dates: pd.Series, weights: pd.Series) -> str | None:
    """Return the mean of the known `iso_dates` by `weights`, or unweighted if those are all 0."""
    days = to_day_numbers(iso_dates)
    is_dated = ~np.isnan(days)
    if not is_dated.any():
        return None
    values = weights.fillna(0).to_numpy(float)[is_dated]
    mean_day = np.average(days[is_dated], weights=values if values.any() else None)
    return format_day_number(float(mean_day))


def reconcile_dates(ratings: pd.DataFrame) -> pd.DataFrame:
    """Add three columns to `ratings`, which are sorted by rating index and say yes, no or unclear.

    - `unit_date`: the capture date of the unit's first clear, dated rating; "" if it has none.
    - `is_other_date`: the rating's imagery is more than SAME_DATE_DAYS from `unit_date`.
    - `is_growth`: the rating contradicts the first one as new PV would: a yes on newer imagery
      than a no, or a no on older imagery than a yes. It neither confirms nor refutes the first.

    `pv_m2` of another date is blanked if the unit was measured at `unit_date`.
    """
    days = to_day_numbers(ratings.imagery_date)
    unit, ids = pd.factorize(ratings.building_id)
    is_clear = (ratings.verdict != "unclear").to_numpy()
    is_yes = (ratings.verdict == "yes").to_numpy()
    is_audit = (ratings.look == AUDIT_INDEX).to_numpy()
    candidates = np.flatnonzero(is_clear & ~is_audit & ~np.isnan(days))
    dated_units, first_rows = np.unique(unit[candidates], return_index=True)
    first_by_unit = np.full(len(ids), -1)
    first_by_unit[dated_units] = candidates[first_rows]
    first = first_by_unit[unit]
    offset_days = np.where(first >= 0, days - days[first], np.nan)
    is_other_date = np.abs(offset_days) > SAME_DATE_DAYS
    is_growth = is_other_date & is_clear & (is_yes != is_yes[first]) & (is_yes == (offset_days > 0))
    is_measured = ratings.pv_m2.notna().to_numpy() & is_yes & ~is_other_date & ~is_audit
    is_blanked = is_other_date & ~is_audit & (np.bincount(unit, is_measured, len(ids))[unit] > 0)
    return ratings.assign(
        unit_date=np.where(first >= 0, ratings.imagery_date.to_numpy(object)[first], ""),
        is_other_date=is_other_date,
        is_growth=is_growth,
        pv_m2=ratings.pv_m2.mask(is_blanked),
    )
