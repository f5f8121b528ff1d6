"""One run of the capacity estimate: read the inputs, estimate, and write the output directory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd
import shapely

from ..classifier.footprint_cells import open_roofs
from ..classifier.score_store import ScoreStore
from ..core.enums import Weighting
from ..core.errors import InputError
from ..core.intervals import Interval
from ..core.memo import Memo
from ..core.progress import Progress
from ..events.model import Event
from ..survey.audit import AuditFactor, select_due_units
from ..survey.auxiliary_state import select_auxiliary_state
from ..survey.combined_sample import CombinedSample
from ..survey.mapped_pv import read_pv_extent
from ..survey.repository import join_units
from ..survey.sampling_frame import SamplingFrame, open_sampling_frame
from ..survey.trace_allocation import TraceAllocation
from . import outputs
from .aerial_auxiliary import split_aerial_links
from .aggregation import aggregate_cells
from .blocks.layout import BlockLayout
from .blocks.measurement import measure_blocks
from .capacity_estimates import compute_site_cover
from .combined_estimator import CombinedEstimate
from .inputs.capacity_inputs import CapacityInputs, calibrate_on_quadrats
from .inputs.power_source import determine_power_density
from .inputs.regions import RegionSet
from .missing_estimate import explain_missing_estimate
from .options import CapacityOptions
from .planning.planner import plan_next_steps
from .power_density import PowerSummary
from .quadrat_estimator import QuadratCalibration
from .reports.messages import log_summary
from .results import CapacityResults
from .summary import build_summary
from .summary_schema import CapacitySummary
from .weighted_sample import WeightedSample


@dataclass(frozen=True)
class FittedCapacity:
    estimate: CombinedEstimate
    frame: SamplingFrame
    power: PowerSummary


def estimate_capacity(
    options: CapacityOptions,
    sample: CombinedSample | None,
    mapping_events: Sequence[Event],
    progress: Progress,
    memo: Memo | None = None,
) -> CapacitySummary:
    """Estimate the capacity that `options` describes, write its directory and return its summary.

    The caller reads `sample` from `options.review`, and `mapping_events` from `options.study`.
    See `fit_capacity` for `memo`.
    """
    if options.output is None:
        raise InputError("OUTPUT is empty. Give the directory to write the capacity to.")
    inputs = CapacityInputs.open(options, progress)
    if options.buildings is not None and sample is None and not inputs.quadrats:
        raise InputError(f"There is no figure yet: {explain_missing_estimate(None, None, {})}")
    directory = Path(options.output)
    outputs.check_directory(directory, inputs)

    split = 0.4 if options.per_building else 0.9
    with fit_capacity(inputs, sample, progress.subrange(0, split), memo or Memo()) as fitted:
        estimate, frame = fitted.estimate, fitted.frame
        results = CapacityResults.from_estimate(estimate, frame, inputs, progress)
        next_steps = plan_next_steps(estimate, frame.training_result is not None, mapping_events)
        summary = build_summary(results, fitted.power, next_steps, directory)
        outputs.write_capacity(directory, summary, results, progress.subrange(split, 1))
    log_summary(summary, progress)
    return summary


@contextmanager
def fit_capacity(
    inputs: CapacityInputs, sample: CombinedSample | None, progress: Progress, memo: Memo
) -> Iterator[FittedCapacity]:
    """Yield the estimate from `inputs` and `sample`. Its roofs can be read until the context exits.

    `memo` may serve several calls whose roofs, training, mapped PV and candidates have the same
    content. Every other input is part of a key.
    """
    options = inputs.options
    roofs = options.scores, options.training, options.buildings, options.area
    drawn_area = sample.drawn_area if sample else None
    with open_roofs(*roofs, progress.subrange(0, 0.5), drawn_area) as (scores, training):
        if sample and drawn_area and not scores.has_explicit_area:
            _require_blocks_in_extent(sample, scores)
        label = sample.label if sample else None
        auxiliary = select_auxiliary_state(sample, training) if sample else None
        weighting = Weighting(options.weighting), options.trust_gate, options.seed
        regions = [region_set.shapes for region_set in inputs.regions]
        constants = drawn_area, label, auxiliary, weighting, regions, inputs.quadrats
        scores = replace(scores, memo=memo.get_value("frame memo", Memo, constants))
        calibrate = partial(calibrate_on_quadrats, training, *weighting)
        calibration = scores.memo.get_value("calibration", calibrate)

        def open_frame(log: Progress) -> SamplingFrame:
            return open_sampling_frame(
                *(scores, training, inputs.pv, inputs.candidates, label, log),
                auxiliary=auxiliary,
                quadrat_list=inputs.quadrats,
            )

        # The directory of unscored cells can differ between calls.
        frame = replace(scores.memo.get_logged_value("frame", open_frame, progress), scores=scores)
        mounting_m2, due_audit_count = None, 0
        if sample:
            due_audit_count = len(select_due_units(join_units(sample.roofs, sample.blocks)))
            traces = TraceAllocation.compute(sample, frame, progress)
            sample, frame, mounting_m2 = traces.sample, traces.frame, traces.mounting_m2
        mw_per_m2, power = determine_power_density(
            *(options.kwp_per_m2, options.kwp_range, inputs.known_kwp, sample, training, progress),
            mounting_m2=mounting_m2,
            latitude=frame.area.centroid.y,
        )
        estimate = fit_estimate(
            frame,
            sample,
            calibration,
            inputs.regions,
            mw_per_m2,
            due_audit_count,
            progress.subrange(0.5, 1),
        )
        yield FittedCapacity(estimate, frame, power)


def _require_blocks_in_extent(sample: CombinedSample, scores: ScoreStore) -> None:
    """Raise InputError if `scores`, which have no area, would drop blocks of `sample` with PV."""
    outlines = sample.blocks.geometry[sample.blocks.verdict == "yes"].to_numpy()
    if outside_count := int((~shapely.covers(read_pv_extent(scores), outlines)).sum()):
        raise InputError(
            f"SCORES were made without an AREA, and {outside_count:,} blocks with PV reach beyond "
            "their footprints. Score the region again with the AREA that the review was drawn from."
        )


def fit_estimate(
    frame: SamplingFrame,
    sample: CombinedSample | None,
    calibration: QuadratCalibration | None,
    regions: list[RegionSet],
    mw_per_m2: Interval,
    due_audit_count: int,
    progress: Progress,
) -> CombinedEstimate:
    """Aggregate `frame`, weight the roofs and blocks of `sample`, and combine the estimators.

    `due_audit_count` is the length of the review's audit list, which the auditor is given. The
    units that count here can differ from the review's, but no further audit can be asked for.
    """
    layout = BlockLayout.build(sample, frame)
    roofs = sample.roofs if sample and len(sample.roofs) else None
    if not (frame.scores.cells or layout.sources):
        raise InputError(
            f"There is no figure yet: {explain_missing_estimate(sample, None, layout.pending)}"
        )
    linked = roofs
    if sample and len(sample.aerial_roofs):  # a prediction follows its footprint as a rating does
        linked = pd.concat([sample.roofs, sample.aerial_roofs], ignore_index=True)
    aggregates = aggregate_cells(frame, calibration, regions, linked, progress, layout.points)
    weighted = None
    if sample and roofs is not None and frame.scores.cells:
        aggregates = split_aerial_links(aggregates, len(roofs))
        weighted = WeightedSample.from_combined_sample(sample, aggregates, frame)
    audit = AuditFactor.from_units(sample.blocks) if sample else AuditFactor()
    if weighted and weighted.is_covered.any():
        audit = weighted.audit
    audit = replace(audit, pending_count=min(audit.pending_count, due_audit_count))
    if weighted and weighted.is_covered.any():
        weighted = replace(weighted, audit=audit)
    blocks = measure_blocks(layout, aggregates, frame, audit, compute_site_cover(mw_per_m2))
    return CombinedEstimate.fit(aggregates, calibration, sample, weighted, mw_per_m2, blocks)
