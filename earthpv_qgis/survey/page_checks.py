"""Detection of gallery pages that were answered without care, from roofs with known panels.

A page fails if it leaves unmarked a check roof, or a second look at a unit that has only yeses.
That depends on no other roof's truth, so its noes form a take-all stratum of the second phase. If
the page has no mark at all, nobody may have seen it: its noes are void, and are no votes.
"""

import numpy as np
import pandas as pd

from ..core.arrays import BoolArray
from .rating import ON_PAGE


def find_failed_pages(responses: pd.DataFrame) -> tuple[BoolArray, BoolArray]:
    """Return which `responses` are the noes of a failed page, and which of those are void.

    `responses` are sorted by rating index, and have the columns `response` and `is_growth`.
    """
    is_unmarked = np.asarray(
        (responses.get("page_stage", "") == ON_PAGE) & (responses.response == 0)
    )
    if not is_unmarked.any():
        return is_unmarked, is_unmarked
    response = responses.response.mask(responses.is_growth)
    votes = pd.DataFrame({"yes": response == 1, "no": response == 0}, dtype=int)
    counts = votes.groupby(responses.building_id.to_numpy()).cumsum()
    is_first_no = (response == 0) & (counts.no == 1) & (counts.yes > 0)
    is_miss = is_unmarked & (is_first_no | (responses.page_miss_count > 0))
    is_failed = is_unmarked & responses.page.isin(responses.page[is_miss]).to_numpy()
    return is_failed, is_failed & (responses.page_mark_count == 0).to_numpy()


def is_own_view(ratings: pd.DataFrame) -> BoolArray:
    """Return which `ratings` are of a gallery page's roofs, but were given in the single view."""
    is_selected = (ratings.get("page", "") != "") & (ratings.get("page_stage", "") == "")
    return np.broadcast_to(is_selected, len(ratings))
