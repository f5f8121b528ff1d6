"""Build the forecast and the task costs from an estimate, and plan further work."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ...core.arrays import safe_divide
from ...core.enums import UnitType
from ...core.intervals import Interval
from ...events.model import Event
from ...geometry.geodesy import compute_area_m2
from ...labels.quadrat_blocks import BLOCK_M
from ...survey.consensus import SUBSAMPLING_INTERVAL
from ...survey.greg_estimator import ErrorComponents
from ...survey.roof_selection import MAX_CONTROL_FRACTION, SCORE_EXPONENT
from ...survey.sampling_design import SCORE_FLOOR, SCORED_EFFICIENCY, get_anticipated_efficiencies
from ..capacity_estimates import COMPLETE_COVERAGE, SITE_MW_PER_M2
from ..combined_estimator import CombinedEstimate
from ..quadrat_estimator import QuadratSample
from ..summary_schema import NextSteps
from .block_tasks import (
    build_block_state,
    build_block_terms,
    compute_block_costs,
    count_unmeasured_blocks,
    is_block_census,
)
from .effort_allocation import Planner, TaskCost, summarise_plan
from .error_budget import ErrorBudget
from .forecast import (
    Forecast,
    PendingWork,
    Pilot,
    QuadratState,
    SampleState,
    Task,
    UnreviewedDomain,
)
from .task_durations import (
    TaskDurations,
    measure_block_duration,
    measure_rating_durations,
    measure_sample_block_durations,
)

_SCORE_EFFICIENCY = 1.5
"""A roof drawn by score is worth this many drawn by area, once the scores help with both."""
_SAMPLING_TASKS = Task.ROOFS, Task.BLOCKS, Task.CHECK_BLOCKS, Task.QUADRATS


def plan_next_steps(
    estimate: CombinedEstimate, has_scores: bool, mapping_events: Sequence[Event]
) -> NextSteps:
    """Return `summary["next_steps"]`. `mapping_events` give the time to map a quadrat."""
    durations = measure_durations(estimate, mapping_events)
    planner, is_census = build_planner(estimate, has_scores, durations)
    return summarise_plan(planner, durations, estimate.model.covers_roofs, is_census)


def build_planner(
    estimate: CombinedEstimate, has_scores: bool, durations: TaskDurations
) -> tuple[Planner, bool]:
    """Return the planner of further work on `estimate`, and whether that is a census."""
    combined, units = estimate.combined_sample, estimate.model.units
    budget = _build_error_budget(estimate)
    review, unreviewed = _extract_review_state(estimate, has_scores)
    blocks = tuple(build_block_state(estimate, sample) for sample in estimate.blocks.samples)
    pending, costs = _list_pending_work(estimate, [*filter(None, [review]), *blocks], durations)
    costs |= compute_block_costs(estimate, durations)
    has_full_blocks = bool(estimate.composite and estimate.composite.on_samples)
    unsampled_count = int(units.sum_total(units.buildings))
    yes_fraction = 0.0
    quadrats = None
    if combined and estimate.weighted_sample and review:
        unsampled_count -= len(combined.get_rated_roofs())
        yes_fraction = (estimate.weighted_sample.sample.verdict == "yes").mean()
    if estimate.by_quadrats:
        sample = estimate.by_quadrats.calibration.sample
        roof_m2 = sample.roofs.dropna().roof_area_m2
        # The quadrats may lie partly, or wholly, outside the area.
        in_quadrats_m2 = units.sum_total(units.in_quadrats) * roof_m2.mean()
        outside_m2 = max(units.sum_total(units.roof_m2) - in_quadrats_m2, 1)
        if not has_full_blocks:
            roof_fraction = min(roof_m2.sum() / len(sample.folds) / outside_m2, 1)
            is_sited = estimate.by_quadrats.calibration.siting_factor > 1
            quadrats = QuadratState(len(sample.folds), roof_fraction, is_sited)
            block_count = float(compute_area_m2(sample.boundaries.to_numpy()).mean()) / BLOCK_M**2
            hours = block_count * durations.block.seconds / 3600
            costs[Task.QUADRATS] = TaskCost(hours, int(1 / roof_fraction))
        if review is None:
            estimated_m2 = units.sum_total(units.calibrated_roof_m2) - in_quadrats_m2
            pv_per_m2 = float(safe_divide(budget.by_quadrats_m2.estimate, estimated_m2, 0))
            unreviewed, yes_fraction = _anticipate_first_review(sample, outside_m2, pv_per_m2)
            unreviewed = replace(unreviewed, is_averaged=has_full_blocks)
    if review or unreviewed:
        # A yes is traced once. It and the subsample of the noes get a second look without a trace.
        no_count = yes_fraction + (1 - yes_fraction) * (1 + 1 / SUBSAMPLING_INTERVAL)
        hours = durations.compute_hours(no_count, yes_fraction)
        costs[Task.ROOFS] = TaskCost(hours, max(unsampled_count, 0))
    open_tasks = [task for task in Task if task in costs and costs[task].max_count]
    has_open_units = has_full_blocks or not {Task.ROOFS, Task.CHECK_BLOCKS}.isdisjoint(open_tasks)
    is_census = is_block_census(estimate) or (estimate.model.is_complete and not has_open_units)
    if is_census:
        open_tasks = [task for task in open_tasks if task not in _SAMPLING_TASKS]
    unmeasured_count = count_unmeasured_blocks(estimate)
    forecast = Forecast(budget, review, unreviewed, quadrats, pending, blocks, unmeasured_count)
    return Planner(forecast, {task: costs[task] for task in open_tasks}), is_census


def measure_durations(estimate: CombinedEstimate, mapping_events: Sequence[Event]) -> TaskDurations:
    quadrat_block = measure_block_duration(mapping_events)
    if (combined := estimate.combined_sample) is None:
        return TaskDurations(quadrat_block)
    return TaskDurations(
        quadrat_block,
        *measure_rating_durations(combined.ratings, combined.blocks.building_id),
        *measure_sample_block_durations(combined.ratings, combined.blocks),
    )


def _list_pending_work(
    estimate: CombinedEstimate, states: Sequence[SampleState], durations: TaskDurations
) -> tuple[PendingWork, dict[Task, TaskCost]]:
    """Return the second looks, traces and audits that are due on the samples `states`."""
    if not (estimate.combined_sample and states):
        return PendingWork(), {}
    tables = estimate.combined_sample.roofs, estimate.combined_sample.blocks
    units = pd.concat([table for table in tables if len(table)]).drop_duplicates("building_id")
    is_roof = units.unit_type == UnitType.ROOF.value
    look_s = pd.Series(np.where(is_roof, durations.no.seconds, durations.check_block.seconds))
    is_mapped_block = units.unit_type == UnitType.BLOCK.value
    trace_s = pd.Series(
        np.where(is_mapped_block, durations.sample_block.seconds, durations.yes.seconds)
    )
    is_yes = (units.verdict == "yes").to_numpy()
    is_due = units.needs_rerating.to_numpy()
    second_look_s = trace_s.where(is_yes & ~units.is_verdict_only.to_numpy(), look_s)[is_due]
    audit = estimate.audit
    untraced_count = sum(state.untraced_count for state in states)
    pending = PendingWork(len(second_look_s), untraced_count, audit.pending_count, audit.count)
    trace_hours = trace_s[is_yes | units.is_tied.to_numpy()].mean() / 3600
    costs = {
        Task.SECOND_LOOKS: TaskCost(second_look_s.mean() / 3600, pending.second_look_count),
        Task.TRACES: TaskCost(trace_hours, pending.untraced_count),
        Task.AUDIT: TaskCost(trace_hours, pending.audit_count),
    }
    return pending, {task: cost for task, cost in costs.items() if cost.max_count}


def _build_error_budget(estimate: CombinedEstimate) -> ErrorBudget:
    model, units, review = estimate.model, estimate.model.units, estimate.by_review
    sites_m2 = units.sum_total(units.known_m2[:, 1])
    quadrats = estimate.quadrat_domain
    budget = ErrorBudget(
        mapped_m2=0,
        map_margin_m2=0 if model.map_margin_m2 is None else units.sum_total(model.map_margin_m2),
        reviewed_m2=review.sampled_m2 if review else 0,
        errors=review.errors if review else ErrorComponents(),
        by_quadrats_m2=quadrats.total_m2 if quadrats else Interval.from_margins(0),
        mw_per_m2=model.mw_per_m2,
        sites_mwp=Interval.from_margins(sites_m2) * SITE_MW_PER_M2,
        review_fraction=estimate.roof_fraction if review else 1,
        later_mapped_m2=review.later_mapped_m2 if review else 0,
        blocks=build_block_terms(estimate),
    )
    modules_m2 = (
        model.total.best_mwp.estimate - budget.sites_mwp.estimate
    ) / model.mw_per_m2.estimate
    return replace(budget, mapped_m2=float(modules_m2 - budget.compute_area_m2().estimate))


def _extract_review_state(
    estimate: CombinedEstimate, has_scores: bool
) -> tuple[SampleState | None, UnreviewedDomain | None]:
    """Assume that a further wave is drawn with the newest model, over the whole area."""
    combined, weighted = estimate.combined_sample, estimate.weighted_sample
    greg = estimate.by_review
    if not (combined and weighted and greg):
        return None, None
    coverage = estimate.reviewed_fraction
    sample = weighted.sample
    pilot = Pilot.from_review(greg.weights, greg.squared_residuals)
    # Some roofs are unclear, and some lie in quadrats.
    gain = (1 - weighted.unclear_fraction) * min(len(greg.weights) / weighted.clear_count, 1)
    if len(combined.aerial_roofs):  # further waves are drawn with the aerial model too
        gain *= SCORED_EFFICIENCY / float(get_anticipated_efficiencies(sample).mean())
    elif has_scores:
        is_scored = sample.p_roofclf.notna()
        gain *= _SCORE_EFFICIENCY / float(np.where(is_scored, _SCORE_EFFICIENCY, 1).mean())
    review = SampleState(
        pilot=pilot,
        sample_size=len(greg.weights),
        gain_per_unit=gain * coverage,
        unrated_count=int(combined.roofs.verdict.isna().sum()),
        quarantined_count=int(combined.roofs.is_quarantined.sum()),
        traced_count=int(((sample.verdict == "yes") & sample.pv_m2.notna()).sum()),
        untraced_count=int((sample.imputation_sd > 0).sum()),
    )
    if coverage >= COMPLETE_COVERAGE:
        return review, None
    scale = (1 - coverage) / coverage
    expected_m2 = scale * float(greg.unmapped_m2.estimate)
    return review, UnreviewedDomain(pilot, scale, expected_m2, gain * (1 - coverage))


def _anticipate_first_review(
    sample: QuadratSample, outside_m2: float, pv_per_m2: float
) -> tuple[UnreviewedDomain, float]:
    """Use `sample` as the pilot of a first review; also return that review's fraction of yeses.

    Unmeasured roofs are assumed to resemble the measured ones, or else the quadrats'.
    """
    roofs = sample.roofs.dropna()
    area = roofs.roof_area_m2.to_numpy()
    score = roofs.p_roofclf.to_numpy()
    pv_m2 = roofs.pv_area_true_m2.to_numpy()
    array_m2 = area * sample.cover(area)
    expected_m2 = float(outside_m2 * (pv_per_m2 or pv_m2.sum() / area.sum()))
    pilot = Pilot.from_quadrats(score, array_m2, pv_m2, outside_m2 / area.sum(), expected_m2)
    measure_of_size = np.maximum(score, SCORE_FLOOR) ** SCORE_EXPONENT * array_m2
    yes_fraction = float(np.average(pv_m2 > 0, weights=measure_of_size))
    return UnreviewedDomain(pilot, 1, expected_m2, 1 - MAX_CONTROL_FRACTION), yes_fraction
