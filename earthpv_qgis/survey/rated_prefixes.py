"""The ratings that form a probability sample although reviewers skip units by their looks.

A prefix of the random order is a sample only together with the unrated unit that ends it (Wald's
identity). Without that unit it holds only what people chose to answer, so many short prefixes are
as biased as all the answers. Their number is therefore limited, and each widens the interval.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..core.arrays import BoolArray, FloatArray, safe_divide

_TOLERATED_GAP_COUNT = 4
_TOLERATED_GAPS_PER_YES = 0.05
"""A wave with more gaps than both limits was not rated in order, and counts as one batch."""
_SUFFICIENT_PREFIX_LENGTH = 150
"""Such a wave counts from this many units, or once its gap is within the limit per expected yes."""


@dataclass(frozen=True)
class RatedPrefixes:
    """The `ScreeningSchema` columns of these names."""

    is_included: BoolArray
    is_gap: BoolArray
    gap_fraction: FloatArray

    @classmethod
    def find(
        cls,
        units: pd.DataFrame,
        alternates: Sequence[pd.DataFrame],
        is_ahead: BoolArray | bool = False,
    ) -> "RatedPrefixes":
        """Find the prefixes of the batches of `units`, and of those in its `alternates`.

        `is_ahead` marks the units that the gallery put before their page. They make no gap.
        """
        is_included = np.logical_or.reduce([_find_batch_prefixes(u) for u in (units, *alternates)])
        is_rated = units.verdict.notna().to_numpy()
        is_yes = (units.verdict == "yes").to_numpy()
        batch = pd.factorize(units.tile)[0]
        is_started = np.isin(batch, batch[is_rated])
        is_trusted = ~np.isin(batch, batch[units.is_quarantined.to_numpy(bool)])
        is_stranded = is_rated & is_trusted & ~(is_included | is_ahead)
        is_gap = ~is_rated & pd.Series(is_stranded[::-1]).groupby(batch[::-1]).cummax()[::-1].values
        gap_fraction = np.zeros(len(units))
        for rows in units.groupby(["unit_type", "wave"]).indices.values():
            prefix_count = len(np.unique(batch[rows][is_gap[rows]]))
            limit = max(_TOLERATED_GAP_COUNT, _TOLERATED_GAPS_PER_YES * is_yes[rows].sum())
            if prefix_count > 1 and is_gap[rows].sum() > limit:
                is_blank = (is_started & ~is_rated)[rows]
                in_prefix = is_included[rows] & (np.cumsum(is_blank) == 0)
                expected_yes_count = in_prefix.sum() * is_yes[rows].sum() / is_rated[rows].sum()
                is_sufficient = expected_yes_count * _TOLERATED_GAPS_PER_YES >= 1
                is_sufficient |= in_prefix.sum() >= _SUFFICIENT_PREFIX_LENGTH
                is_included[rows] = in_prefix & is_sufficient
                is_gap[rows] = is_blank & (np.cumsum(is_rated[rows][::-1])[::-1] > 0)
                prefix_count = 1
            gap_fraction[rows] = safe_divide(prefix_count, is_included[rows].sum(), 0)
        return cls(is_included, is_gap, gap_fraction)


def _find_batch_prefixes(units: pd.DataFrame) -> BoolArray:
    """Select each batch up to its first unrated unit, unless only its yeses were picked."""
    is_rated = (units.verdict.notna() & ~units.is_quarantined).to_numpy()
    is_yes = (units.verdict == "yes").to_numpy()
    is_included = np.zeros(len(units), bool)
    for rows in units.groupby("tile").indices.values():
        prefix = rows[np.logical_and.accumulate(is_rated[rows])]
        is_selective = is_yes[prefix].all() and is_rated[rows].sum() > len(prefix)
        is_included[prefix] = not is_selective
    return is_included
