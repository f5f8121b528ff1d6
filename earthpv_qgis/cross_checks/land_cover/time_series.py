"""Annual NDVI series: time steps, gap filling, and metrics of counterfactuals."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
from scipy.spatial import KDTree

from ...core.arrays import BoolArray, FloatArray, IndexArray, safe_divide

MIN_STEPS = 6
MAX_STEPS = 73
YEAR_DAYS = 365
_MONTHS = "January February March April May June July August September October November December"


@dataclass(frozen=True)
class Calendar:
    """A year divided into equal time steps, which are only numbered if `first_day` is None."""

    steps: int
    first_day: date | None = None

    def get_step_index(self, day: date) -> int:
        if self.first_day is None:
            return 0
        return (day - self.first_day).days * self.steps // YEAR_DAYS

    def is_aligned_with(self, other: Calendar) -> bool:
        """Return whether each step falls in the same season as that of `other`, in any year."""
        if self.steps != other.steps:
            return False
        if self.first_day is None or other.first_day is None:
            return True
        days = (self.first_day - other.first_day).days
        phase_days = min(days % 365.25, -days % 365.25)
        half_step_days = YEAR_DAYS / self.steps / 2
        return phase_days <= max(half_step_days, 16)

    def get_step_name(self, step: int) -> str:
        if self.first_day is None:
            return f"step {step + 1}"
        middle = self.first_day + timedelta((step + 0.5) * YEAR_DAYS / self.steps)
        return _MONTHS.split()[middle.month - 1]


def fill_gaps(series: FloatArray) -> FloatArray:
    """Fill NaN in (row, step) `series` by periodic linear interpolation.

    A row with more gaps than values becomes all NaN, since its seasonality is unknown.
    """
    steps = series.shape[1]
    is_observed = ~np.isnan(series)
    # Tile the year three times, so that the middle copy has neighbours on both sides.
    position = np.arange(3 * steps)
    is_tiled_observed = np.tile(is_observed, 3)
    middle = slice(steps, 2 * steps)
    previous = np.maximum.accumulate(np.where(is_tiled_observed, position, 0), axis=1)[:, middle]
    backwards = np.where(is_tiled_observed, position, position[-1])[:, ::-1]
    following = np.minimum.accumulate(backwards, axis=1)[:, ::-1][:, middle]
    start = np.take_along_axis(series, previous % steps, axis=1)
    end = np.take_along_axis(series, following % steps, axis=1)
    fraction = safe_divide(position[middle] - previous, following - previous, 0)
    filled = start + (end - start) * fraction
    has_enough = 2 * is_observed.sum(axis=1, keepdims=True) >= steps
    return np.where(has_enough, filled, np.nan)


def compute_concentration(change: FloatArray) -> FloatArray:
    """Return the largest fraction of each row's absolute `change` in a third of the year."""
    size = np.abs(change)
    moving_sum = sum((np.roll(size, -n, axis=1) for n in range(1, change.shape[1] // 3)), size)
    return safe_divide(moving_sum.max(axis=1), size.sum(axis=1))


def is_plausible(series: FloatArray, reference: FloatArray, held_out: FloatArray) -> BoolArray:
    """Return which `series` are as near to a `reference` row as 95% of `held_out` rows are."""
    tree = KDTree(reference)
    return tree.query(series)[0] <= np.quantile(tree.query(held_out)[0], 0.95)


def describe_counterfactual(change: FloatArray, calendar: Calendar, new_class: str | None) -> str:
    """Describe `change` in one sentence. `new_class` is None if the class does not flip."""
    if new_class is None:
        return "No small, realistic change of its NDVI was found that makes it another class."
    remainder = change.copy()
    clauses: list[str] = []
    while np.abs(remainder).sum() > 0.3 * np.abs(change).sum() and len(clauses) < 2:
        run = _find_peak_run(remainder)
        start = calendar.get_step_name(int(run[0]))
        end = calendar.get_step_name(int(run[-1]))
        is_one_month = start == end and len(run) < len(remainder) / 2
        period = f"in {start}" if is_one_month else f"from {start} to {end}"
        mean = remainder[run].mean()
        clauses.append(f"{abs(mean):.2f} {'higher' if mean > 0 else 'lower'} {period}")
        remainder[run] = 0
    return f"It would read as {new_class} if its NDVI were {' and '.join(clauses)}."


def _find_peak_run(change: FloatArray) -> IndexArray:
    """Return the circular run of steps around the peak with at least 30% of its signed `change`."""
    step_count = len(change)
    peak = int(np.abs(change).argmax())
    is_similar = change / change[peak] >= 0.3
    first = last = peak
    while last - first < step_count - 1 and is_similar[(last + 1) % step_count]:
        last += 1
    while last - first < step_count - 1 and is_similar[(first - 1) % step_count]:
        first -= 1
    return np.arange(first, last + 1) % step_count
