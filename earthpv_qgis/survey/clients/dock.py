"""The dock as a review client: one roof or block at a time, traced on the map canvas."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...core.enums import Verdict
from ...core.errors import InputError
from ..estimated_arrays import EstimatedArrays, UnitArea
from ..panel_attribution import make_attribution_error, measure_traces
from ..rating import MEASURED_VERDICTS, PANEL_LAYER, Rating, RatingKey, encode_mountings
from ..traces import Traces, encode_traces
from .base import RatingContext, ReviewClient


@dataclass(frozen=True)
class DockClient(ReviewClient):
    key: RatingKey
    verdict: Verdict
    text_inputs: Mapping[str, str]
    panels: Traces
    baseline_panels: Traces | None
    """The traces at the baseline date: None if not stated, empty if there were none."""
    is_mapped: bool
    """Whether `panels` are those of the study's panel layer."""

    def collect_ratings(self, context: RatingContext) -> list[Rating]:
        texts = {name: text.strip() for name, text in self.text_inputs.items()}
        measured_from = PANEL_LAYER if self.is_mapped else ""
        rating = context.make_rating(self.key, self.verdict, measured_from=measured_from, **texts)
        if self.panels and self.verdict in MEASURED_VERDICTS:
            area = measure_outlines(context, self.key[0], self.panels)
            panels, estimates = encode_traces(self.panels)
            rating = replace(
                rating,
                pv_m2=area.pv_m2,
                pv_sd_m2=area.pv_sd_m2 or None,
                judged_m2=area.judged_m2 or None,
                panels=panels,
                estimates=estimates,
                mountings=encode_mountings([trace.mounting for trace in self.panels]),
            )
        if (baseline := self.baseline_panels) is not None:
            area = measure_outlines(context, self.key[0], baseline)
            panels, estimates = encode_traces(baseline)
            rating = context.add_baseline(rating, area.pv_m2, panels)
            rating = replace(rating, estimates_before=estimates)
        return [rating]


def measure_outlines(context: RatingContext, building_id: str, traces: Traces) -> UnitArea:
    """Return the unit's share of `traces`; raise InputError if none concerns the unit."""
    if not traces:
        return UnitArea(0.0)
    unit = context.units.loc[building_id]
    outlines = np.array([trace.outline for trace in traces], object)
    try:
        area_m2, is_used = measure_traces(unit, outlines, context.label)
        if not is_used.any():
            raise make_attribution_error()
    except InputError as error:
        raise InputError(f"{context.describe_unit(building_id)}: {error}") from error
    if any(trace.estimate for trace in traces):
        return EstimatedArrays.from_traces(traces).measure_unit(unit, context.label)
    return UnitArea(area_m2)
