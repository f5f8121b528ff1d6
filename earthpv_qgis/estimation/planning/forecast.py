"""Forecast of the interval after further work, if that work resembles the work so far."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from math import sqrt

import numpy as np

from ...classifier.calibration_ratios import compute_small_sample_factor
from ...core.arrays import FloatArray, safe_divide
from ...core.intervals import Interval
from ...labels.quadrats import MIN_RANDOM_QUADRATS
from ...survey import greg_estimator
from ...survey.audit import predict_relative_variance
from ...survey.frame_coverage import MIN_SAMPLE_SIZE
from ...survey.greg_estimator import ErrorComponents
from ...survey.roof_selection import SCORE_EXPONENT
from ...survey.sampling_design import SCORE_FLOOR
from .error_budget import BlockTerm, ErrorBudget, ErrorSource

_PRIOR_TRACES = 5
"""The prior cover of a PV roof has the weight of this many traces."""
_CHECK_BLOCK_SD = 0.5
"""The standard deviation of the off-footprint PV from one block, as a fraction of all PV. On Bern's
register, 300 blocks gave 2.8% and 100 gave 5.2%."""


@dataclass(frozen=True)
class Pilot:
    """Cumulative sums at each threshold t at which one more pilot roof becomes a certainty unit.

    A roof's inclusion probability is π = min(t · measure of size, 1), so t sets the sample size.
    With residual e, the Poisson sampling variance is Σ (1/π − 1) · e² over all roofs (Särndal,
    Swensson and Wretman, 1992, section 3.5). The weighted pilot of observed roofs estimates it.
    """

    _thresholds: FloatArray
    _sample_sizes: FloatArray
    _residuals: FloatArray
    """Σ e² of the roofs that are not yet certainty units."""
    _residuals_by_size: FloatArray
    """Σ e² / measure of size of those roofs."""

    @classmethod
    def from_residuals(cls, size: FloatArray, weights: FloatArray, residuals: FloatArray) -> Pilot:
        """Let each roof represent `weights` roofs of its `size`, whose e² sum to `residuals`."""
        order = np.argsort(-size)

        def sum_tail(values: FloatArray) -> FloatArray:
            return np.append(values[order][::-1].cumsum()[::-1], 0)

        thresholds = np.append(0, 1 / size[order])
        certainty_count = np.append(0, weights[order].cumsum())
        sample_sizes = certainty_count + thresholds * sum_tail(weights * size)
        return cls(thresholds, sample_sizes, sum_tail(residuals), sum_tail(residuals / size))

    @classmethod
    def from_review(cls, weights: FloatArray, squared_residuals: FloatArray) -> Pilot:
        """Build a pilot from a sample. At the sample's own size it gives the sample's variance."""
        weights = np.maximum(weights, 1)
        return cls.from_residuals(1 / weights, weights, weights * squared_residuals)

    @classmethod
    def from_blocks(cls, weights: FloatArray, frame_count: int) -> Pilot:
        """Build a pilot of `frame_count` blocks whose residuals are proportional to their size."""
        excess = np.maximum(weights - 1, 0)
        weights = 1 + excess * safe_divide(max(frame_count - len(weights), 0), excess.sum(), 0)
        return cls.from_review(weights, 1 / weights**2)

    @classmethod
    def from_quadrats(
        cls,
        score: FloatArray,
        array_m2: FloatArray,
        pv_m2: FloatArray,
        scale: float,
        total_m2: float,
    ) -> Pilot:
        """Scale the quadrats' roofs to `scale` times their roof area, with `total_m2` of PV.

        Where PV is rare, Σ e² grows with the PV and not with the roofs. So quadrats that were sited
        where PV is common still serve.
        """
        probability = np.maximum(score, SCORE_FLOOR)
        predicted_m2 = probability * array_m2
        expected_m2 = predicted_m2 * pv_m2.sum() / predicted_m2.sum()
        variance = greg_estimator.compute_model_variance(expected_m2, array_m2)
        squared = greg_estimator.shrink_squared_residuals((pv_m2 - expected_m2) ** 2, variance)
        return cls.from_residuals(
            size=probability**SCORE_EXPONENT * array_m2,
            weights=np.full(len(score), scale),
            residuals=squared * safe_divide(total_m2, pv_m2.sum(), 0),
        )

    def predict_variance(self, sample_size: float) -> float:
        """Return the variance of the total from a sample of `sample_size` roofs."""
        threshold = np.interp(sample_size, self._sample_sizes, self._thresholds)
        index = np.searchsorted(self._thresholds, threshold, "right") - 1
        return max(float(self._residuals_by_size[index] / threshold - self._residuals[index]), 0)


class Task(str, Enum):
    """The kinds of further work, in the order in which they are best done."""

    CHECK_BLOCKS = "check_blocks"
    """Blocks in which only the PV off the footprints is traced."""
    SECOND_LOOKS = "second_looks"
    TRACES = "traces"
    AUDIT = "audit"
    ROOFS = "roofs"
    """Rated, traced and rated again."""
    BLOCKS = "blocks"
    QUADRATS = "quadrats"


Workload = dict[Task, int]
"""The number of items of each task."""


@dataclass(frozen=True)
class SampleState:
    """A sample of roofs or of blocks that already gives an estimate."""

    pilot: Pilot
    sample_size: int
    """The clearly rated units that the total rests on."""
    gain_per_unit: float
    """How many such units one further unit is worth."""
    unrated_count: int = 0
    quarantined_count: int = 0
    """Suspect ratings, which join the sample once they are confirmed."""
    traced_count: int = 0
    untraced_count: int = 0
    task: Task = Task.ROOFS
    """The task that adds units to this sample."""

    def forecast_errors(
        self, workload: Workload, pending: PendingWork, errors: ErrorComponents
    ) -> tuple[ErrorComponents, float]:
        """Return `errors` after `workload`, and the factor by which the sample has grown."""
        added = workload.get(self.task, 0)
        rerated = _get_fraction_done(workload.get(Task.SECOND_LOOKS, 0), pending.second_look_count)
        traced = _get_fraction_done(workload.get(Task.TRACES, 0), pending.untraced_count)
        unrated = 1 - _get_fraction_done(added, self.unrated_count)
        gained = added * self.gain_per_unit + rerated * self.quarantined_count
        growth = 1 + gained / self.sample_size
        # Further units are finished, so pending work on the present ones weighs less.
        unconfirmed = (1 - rerated) / growth
        imputed = (1 - traced) / growth
        new_traces = (growth - 1) * (self.traced_count + self.untraced_count)
        traces = self.traced_count + traced * self.untraced_count + new_traces
        cover_factor = (self.traced_count + _PRIOR_TRACES) / (traces + _PRIOR_TRACES)
        variance = self.pilot.predict_variance(growth * self.sample_size)
        factor = float(safe_divide(variance, self.pilot.predict_variance(self.sample_size), 1))
        forecast = replace(
            _scale_sampling_errors(errors, factor),
            # A trace turns one unit's imputation variance into as much sampling variance.
            imputation_variance=errors.imputation_variance / growth,
            cover_variance=errors.cover_variance * imputed**2 * cover_factor,
            skipped_variance=errors.skipped_variance * unrated**2,
            gap_m2=errors.gap_m2 * unrated,
            verdict_variance=errors.verdict_variance * unconfirmed**2,
            tracing_variance=errors.tracing_variance * pending.forecast_audit_factor(workload),
            false_positive_m2=errors.false_positive_m2 * unconfirmed,
            false_negative_m2=errors.false_negative_m2 * unconfirmed,
        )
        return forecast, growth


@dataclass(frozen=True)
class PendingWork:
    """The work that is due on the rated roofs and blocks together."""

    second_look_count: int = 0
    untraced_count: int = 0
    audit_count: int = 0
    audited_count: int = 0
    """The audits that are done."""

    def forecast_audit_factor(self, workload: Workload) -> float:
        """Return the factor on the tracing variance, if the audits of `workload` find no error."""
        added = min(workload.get(Task.AUDIT, 0), self.audit_count)
        variance = predict_relative_variance(self.audited_count + added)
        return min(variance / predict_relative_variance(self.audited_count), 1)


@dataclass(frozen=True)
class UnreviewedDomain:
    """The part of the area that no review covers yet."""

    pilot: Pilot
    """The pilot sample, from an area that is `scale` times smaller."""
    scale: float
    expected_m2: float
    gain_per_roof: float
    """How many clear verdicts on it one further roof gives."""
    is_averaged: bool = False
    """Whether random quadrats estimate it already, so that a review would be averaged with them."""


@dataclass(frozen=True)
class QuadratState:
    count: int
    roof_fraction: float
    """The fraction of the roof area outside the quadrats that one more quadrat would hold."""
    is_sited: bool = False
    """Whether the lower margin allows for siting, which only enough random quadrats lift."""


@dataclass(frozen=True)
class Forecast:
    current: ErrorBudget
    review: SampleState | None
    unreviewed: UnreviewedDomain | None
    quadrats: QuadratState | None
    pending: PendingWork = PendingWork()
    blocks: tuple[SampleState, ...] = ()
    """One for each term of `current.blocks`."""
    unmeasured_block_count: int = 0
    """The blocks in the area, if no sample of them measures the PV off the footprints yet."""

    def apply_workload(self, workload: Workload) -> ErrorBudget:
        budget = self.current
        if self.review:
            errors, growth = self.review.forecast_errors(workload, self.pending, budget.errors)
            map_margin_m2 = budget.map_margin_m2 / sqrt(growth)
            budget = replace(budget, errors=errors, map_margin_m2=map_margin_m2)
        if self.blocks:
            terms = [
                replace(term, errors=state.forecast_errors(workload, self.pending, term.errors)[0])
                for term, state in zip(budget.blocks, self.blocks, strict=True)
            ]
            budget = replace(budget, blocks=tuple(terms))
        if self.unmeasured_block_count and (added := workload.get(Task.CHECK_BLOCKS)):
            budget = _add_first_check(budget, added, self.unmeasured_block_count)
        if self.quadrats and workload.get(Task.QUADRATS):
            budget = _add_quadrats(budget, self.quadrats, workload[Task.QUADRATS])
        if self.unreviewed:
            budget = _add_first_review(budget, self.unreviewed, workload.get(Task.ROOFS, 0))
        return budget


def _get_fraction_done(done: int, due: int) -> float:
    return min(done / due, 1) if due else 0


def _add_first_check(budget: ErrorBudget, added: int, frame_count: int) -> ErrorBudget:
    """Add the sampling error that `added` of `frame_count` off-footprint blocks usually have."""
    total_m2 = float(budget.compute_area_m2().estimate)
    variance = (_CHECK_BLOCK_SD * total_m2) ** 2 * max(1 / added - 1 / frame_count, 0)
    term = BlockTerm(ErrorSource.OFF_FOOTPRINT, total_m2, ErrorComponents(variance))
    return replace(budget, mapped_m2=budget.mapped_m2 - total_m2, blocks=(*budget.blocks, term))


def _add_first_review(budget: ErrorBudget, domain: UnreviewedDomain, added: int) -> ErrorBudget:
    """Replace the quadrat estimate by the review's, once that has MIN_SAMPLE_SIZE clear ratings."""
    sample_size = added * domain.gain_per_roof
    if sample_size < MIN_SAMPLE_SIZE:
        return budget
    variance = domain.scale * domain.pilot.predict_variance(sample_size / domain.scale)
    if domain.is_averaged:
        return _average_with_blocks(budget, variance)
    tracing_variance = budget.errors.tracing_variance or (
        predict_relative_variance(0) * domain.expected_m2**2
    )
    variance += budget.errors.sampling_variance
    return replace(
        budget,
        reviewed_m2=budget.reviewed_m2 + domain.expected_m2,
        errors=replace(
            budget.errors, sampling_variance=variance, tracing_variance=tracing_variance
        ),
        by_quadrats_m2=Interval.from_margins(0),
    )


def _average_with_blocks(budget: ErrorBudget, variance: float) -> ErrorBudget:
    """Shrink the blocks' sampling errors as an independent estimate with `variance` would."""
    blocks_variance = sum(term.errors.sampling_variance for term in budget.blocks)
    factor = float(safe_divide(variance, variance + blocks_variance, 1))
    terms = (
        replace(term, errors=_scale_sampling_errors(term.errors, factor)) for term in budget.blocks
    )
    return replace(budget, blocks=tuple(terms))


def _scale_sampling_errors(errors: ErrorComponents, factor: float) -> ErrorComponents:
    """Scale the variance and both allowances for an unseen unit, which all follow weight − 1."""
    return replace(
        errors,
        sampling_variance=errors.sampling_variance * factor,
        largest_residual_m2=errors.largest_residual_m2 * factor,
        min_upper_margin_m2=errors.min_upper_margin_m2 * factor,
    )


def _add_quadrats(budget: ErrorBudget, quadrats: QuadratState, added: int) -> ErrorBudget:
    """Shrink the calibration's error as t / √(n − 1), and count the new quadrats' PV as mapped."""
    count = quadrats.count + added
    remaining = max(1 - added * quadrats.roof_fraction, 0)
    narrowing = sqrt(quadrats.count / count)
    narrowing *= compute_small_sample_factor(count) / compute_small_sample_factor(quadrats.count)
    current = budget.by_quadrats_m2
    keeps_allowance = quadrats.is_sited and added < MIN_RANDOM_QUADRATS
    lower_margin = current.lower_margin * (1 if keeps_allowance else narrowing)
    margins = remaining * lower_margin, remaining * narrowing * current.upper_margin
    unmapped_m2 = max(budget.reviewed_m2 - budget.later_mapped_m2, 0)
    newly_mapped_m2 = (1 - remaining) * (float(current.estimate) + unmapped_m2)
    variance = remaining * budget.errors.sampling_variance
    return replace(
        budget,
        mapped_m2=budget.mapped_m2 + newly_mapped_m2,
        reviewed_m2=remaining * budget.reviewed_m2,
        later_mapped_m2=remaining * budget.later_mapped_m2,
        errors=replace(budget.errors, sampling_variance=variance),
        by_quadrats_m2=Interval.from_margins(remaining * current.estimate, *margins),
    )
