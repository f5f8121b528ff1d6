"""Each reviewer's agreement with the others, accuracy on control roofs, and tracing bias."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from ..core.enums import UnitType
from ..core.intervals import Quantity
from ..labels.roof_attribution import MIN_PV_FRACTION
from .audit import select_independent_audits
from .consensus import add_responses, check_reviewers
from .rating import AUDIT_INDEX, PANEL_LAYER

_MIN_COMPARED_UNITS = 3
"""With fewer units, the interval of a tracing ratio is too wide to say anything."""


class TracingBias(TypedDict):
    reviewer: str
    units: int
    ratio: Quantity
    """The geometric mean of the reviewer's area over the auditor's, or over a quadrat's labels."""


@dataclass(frozen=True)
class ReviewerQuality:
    reviewer: str
    roof_count: int
    """The number of roofs and blocks that the reviewer rated or audited."""
    positive_rate: float | None
    """Among clear first ratings of roofs only, because re-ratings are mostly of positives."""
    pair_count: int
    """Pairs of a clear rating by this reviewer and one by another, on the same unit."""
    agreement_count: int
    control_count: int
    correct_count: int
    has_failed: bool
    tracing_ratio: Quantity | None
    """See `TracingBias.ratio`. It is None with too few units to compare."""
    traced_count: int
    """The number of units behind `tracing_ratio`."""


def estimate_tracing_biases(units: pd.DataFrame, ratings: pd.DataFrame) -> dict[str, TracingBias]:
    """Return each person's ratio of traced to reference area, with a t interval on the log scale.

    The reference is an independent audit, or else the labels of a control roof. Units on which
    either side found no PV show wrong verdicts and not tracing, and are left out.
    """
    responses = add_responses(ratings)
    controls = units[units.known_pv_m2 >= MIN_PV_FRACTION * units.roof_area_m2]
    audits = select_independent_audits(responses)
    audited_m2 = audits[~audits.is_other_date].groupby("building_id").pv_m2.median()
    reference_m2 = dict(zip(controls.building_id, controls.known_pv_m2, strict=True))
    reference_m2 |= audited_m2[audited_m2 > 0].to_dict()
    # The outlines of a panel layer are other people's work.
    is_trace = (responses.look != AUDIT_INDEX) & (responses.measured_from != PANEL_LAYER)
    is_trace &= (responses.pv_m2 > 0) & responses.building_id.isin(list(reference_m2))
    traces = responses[is_trace].drop_duplicates(["building_id", "person"], keep="last")
    biases = {}
    for person, own in traces.groupby("person"):
        if (count := len(own)) >= _MIN_COMPARED_UNITS:
            log_ratios = np.log(own.pv_m2 / own.building_id.map(reference_m2))
            margin = stdtrit(count - 1, 0.95) * log_ratios.sem()
            estimate, low, high = np.exp(log_ratios.mean() + margin * np.array([0, -1, 1])).tolist()
            ratio = Quantity(estimate=estimate, low=low, high=high)
            biases[person] = TracingBias(reviewer=own.reviewer.iloc[0], units=count, ratio=ratio)
    return biases


def assess_reviewers(
    reviews: Sequence[tuple[pd.DataFrame, pd.DataFrame]],
) -> dict[str, ReviewerQuality]:
    """Return each reviewer's quality by person key, from the (units, ratings) of `reviews`."""
    if not any(len(ratings) for _, ratings in reviews):
        return {}
    columns = ["building_id", "unit_type", "known_pv_m2", "roof_area_m2"]
    units = pd.concat([table[columns] for table, _ in reviews])
    ratings = pd.concat([table for _, table in reviews if len(table)], ignore_index=True)
    biases = estimate_tracing_biases(units, ratings)
    ratings = add_responses(ratings).drop_duplicates(["building_id", "person"])
    names = ratings.groupby("person").reviewer.first()
    clear = ratings.loc[ratings.response.notna(), ["building_id", "person", "look", "response"]]
    pairs = clear.merge(clear, on="building_id", suffixes=("", "_other"))
    pairs = pairs[pairs.person != pairs.person_other]
    checks = check_reviewers(units, ratings.assign(reviewer=ratings.person))
    check_by_key = {check["reviewer"]: check for check in checks}
    roof_ids = units.building_id[units.unit_type == UnitType.ROOF.value]
    first_ratings = clear[(clear.look == 1) & clear.building_id.isin(roof_ids)]
    qualities = {}
    for person, name in names.items():
        first = first_ratings.response[first_ratings.person == person]
        own_pairs = pairs[pairs.person == person]
        check = check_by_key.get(person)
        bias = biases.get(person)
        qualities[person] = ReviewerQuality(
            reviewer=name,
            roof_count=int((ratings.person == person).sum()),
            positive_rate=float(first.mean()) if len(first) else None,
            pair_count=len(own_pairs),
            agreement_count=int((own_pairs.response == own_pairs.response_other).sum()),
            control_count=check["known_roofs"] if check else 0,
            correct_count=check["known_roofs"] - check["wrong"] if check else 0,
            has_failed=bool(check and check["failed"]),
            tracing_ratio=bias["ratio"] if bias else None,
            traced_count=bias["units"] if bias else 0,
        )
    return qualities
