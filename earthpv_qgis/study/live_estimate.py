"""The estimate from a study's current verdicts, without training, scoring or writing anything."""

from dataclasses import dataclass, replace

from ..core.progress import Progress
from ..estimation.inputs.capacity_inputs import CapacityInputs
from ..estimation.planning.error_budget import compute_margin
from ..estimation.planning.planner import build_planner, measure_durations
from ..estimation.run import fit_capacity
from ..estimation.summary import summarise_headline
from ..estimation.summary_schema import CapacitySummary
from .frame_memo import open_frame_memo
from .pipeline import Pipeline, build_capacity_options
from .pipeline_status import StepStatus
from .snapshot import open_snapshot
from .study import Study


@dataclass(frozen=True)
class LiveEstimate:
    summary: CapacitySummary
    """The result of `summarise_headline`."""
    area_margin: float
    """The half-width of the interval of all panel area, as a fraction of its estimate."""
    hours_left: float | None
    """The hours of review until the panel area has the target margin; None if out of reach."""
    is_pace_measured: bool
    """Whether `hours_left` rests on timed ratings, and not only on default durations."""
    awaits_model: bool
    """Whether a run would train or score first, and so give another estimate."""
    is_run_current: bool
    """Whether the study's stored result is up to date."""


def compute_live_estimate(
    study: Study, target_margin: float, progress: Progress
) -> LiveEstimate | None:
    """Return the estimate of `study`, or None if it has no verdicts or is a work package.

    Raise InputError if the verdicts give no estimate yet.
    """
    if study.package_owner is not None:
        return None
    with open_snapshot(study) as snapshot:
        if snapshot.sample is None:
            return None
        pipeline = Pipeline(study, snapshot)
        roofs = pipeline.get_roof_arguments()
        has_scores = "scores" in roofs
        options = build_capacity_options(snapshot, roofs)
        inputs = CapacityInputs.open(replace(options, register=None, yield_raster=None), progress)
        with (
            open_frame_memo(snapshot, has_scores) as memo,
            fit_capacity(inputs, snapshot.sample, progress, memo) as fitted,
        ):
            estimate = fitted.estimate
            summary = summarise_headline(estimate, fitted.frame)
            durations = measure_durations(estimate, ())
            planner, _ = build_planner(estimate, has_scores, durations)
    timed = durations.no, durations.yes, durations.sample_block, durations.check_block
    return LiveEstimate(
        summary=summary,
        area_margin=compute_margin(planner.forecast.current.compute_area_m2()),
        hours_left=planner.forecast_hours(target_margin),
        is_pace_measured=any(duration.sample_size for duration in timed),
        awaits_model=pipeline.steps["scores"].is_due,
        is_run_current=pipeline.steps["capacity"].status is StepStatus.DONE,
    )
