"""Simulated reviewers, who trace a simulated world's arrays on two dates, and an auditor."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ..core.arrays import BoolArray, GeometryArray
from ..core.enums import Label, UnitType, Verdict
from ..survey.audit import select_due_units
from ..survey.panel_attribution import PanelLayer, measure_traces
from ..survey.rating import AUDIT_INDEX, Rating, encode_outlines
from ..survey.repository import Review
from ..survey.results import compute_consensus, write_results
from .field_conditions import scale_outlines
from .writers import BASELINE_DATES, DATES

IMAGERY_NAME = "Simulated orthophoto"


@dataclass(frozen=True)
class Ground:
    """The true arrays in lon-lat, and which of them existed at the baseline date."""

    arrays: GeometryArray
    is_old: BoolArray

    @cached_property
    def layer(self) -> PanelLayer:
        return PanelLayer(self.arrays, np.empty(0, object))

    @cached_property
    def old_arrays(self) -> frozenset[object]:
        return frozenset(self.arrays[self.is_old])


@dataclass(frozen=True)
class SimulatedReviewer:
    name: str
    miss_probability: float = 0.02
    """The probability that a unit with panels is rated as having none."""
    tracing_factor: float = 1.05
    """The mean ratio of the traced to the true area. Validators share this bias."""
    tracing_sd: float = 0.05

    def rate_unit(
        self, unit: pd.Series, index: int, ground: Ground, label: Label, rng: np.random.Generator
    ) -> Rating:
        """Return rating `index` of `unit`, with traces unless only its verdict is asked for."""
        rating = Rating(unit.building_id, self.name, Verdict.NO, look=index, imagery=IMAGERY_NAME)
        rating = replace(rating, imagery_date=DATES[1])
        dated = replace(rating, before_date=BASELINE_DATES[1], pv_m2_before=0.0)
        arrays = ground.layer.select(unit, label).outlines
        if not len(arrays) or rng.random() < self.miss_probability:
            return dated
        if unit.is_verdict_only and index != AUDIT_INDEX:
            return replace(rating, verdict=Verdict.YES)
        factors = rng.normal(self.tracing_factor, self.tracing_sd, len(arrays))
        outlines = scale_outlines(arrays, factors)
        old = outlines[[array in ground.old_arrays for array in arrays]]
        return replace(
            dated,
            verdict=Verdict.YES,
            pv_m2=measure_traces(unit, outlines, label)[0],
            pv_m2_before=measure_traces(unit, old, label)[0] if len(old) else 0.0,
            panels=encode_outlines(outlines),
            panels_before=encode_outlines(old),
        )


def simulate_ratings(
    review: Review,
    ground: Ground,
    rng: np.random.Generator,
    unrated_counts: Mapping[UnitType, int] | None = None,
) -> None:
    """Rate the units of `review`, add further reviewers until none is due, and audit it.

    The last `unrated_counts` units of each type stay unrated.
    """

    def rate_units(reviewer: SimulatedReviewer, units: pd.DataFrame) -> pd.DataFrame:
        review.store_ratings(
            [
                reviewer.rate_unit(unit, unit.next_rating_index, ground, review.label, rng)
                for _, unit in units.iterrows()
            ]
        )
        return compute_consensus(review)

    units = due = compute_consensus(review)
    for unit_type, count in (unrated_counts or {}).items():
        due = due.drop(due[due.unit_type == unit_type.value].tail(count).index)
    reviewer_count = 0
    while len(due):
        reviewer_count += 1
        units = rate_units(SimulatedReviewer(f"Simulated validator {reviewer_count}"), due)
        due = units[units.needs_rerating]
    auditor = SimulatedReviewer("Simulated auditor", 0, tracing_factor=1, tracing_sd=0.02)
    rate_units(auditor, select_due_units(units).assign(next_rating_index=AUDIT_INDEX))
    write_results(review)
