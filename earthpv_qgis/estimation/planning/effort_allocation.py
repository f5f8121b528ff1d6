"""Greedy allocation of hours to the tasks that narrow the interval most, and its summary."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..summary_schema import NextSteps, Plan, PlanStep, SourceShare
from .error_budget import ErrorSource, compute_margin
from .forecast import Forecast, Task, Workload
from .task_durations import TaskDurations

Hours = dict[Task, float]
_STEPS_PER_HOUR = 2
_TOLERANCE = 1e-9
OPTION_HOURS = 10
PLAN_HOURS = 40
MAX_FORECAST_HOURS = 1000
_RELATIVE_STEP = 0.4
MIN_USEFUL_GAIN = 0.02
"""OPTION_HOURS of work that reduce the margin by less than this are not worthwhile."""


@dataclass(frozen=True)
class TaskCost:
    hours_each: float
    max_count: int
    required_count: int = 0
    """The items that come before any other work, whatever they do to the interval."""

    def count_items(self, hours: float) -> int:
        return min(int(hours / self.hours_each + _TOLERANCE), self.max_count)


@dataclass(frozen=True)
class Planner:
    forecast: Forecast
    costs: dict[Task, TaskCost]
    """The cost of each task that has work left."""

    def convert_to_workload(self, hours: Hours) -> Workload:
        return {task: self.costs[task].count_items(spent) for task, spent in hours.items()}

    def convert_to_hours(self, workload: Workload) -> Hours:
        return {task: count * self.costs[task].hours_each for task, count in workload.items()}

    def forecast_margin(self, workload: Workload) -> float:
        return compute_margin(self.forecast.apply_workload(workload).compute_mwp())

    def optimise_workload(self, hours: float, with_quadrats: bool = True) -> Workload:
        """Return the workload of `hours` that leaves the narrowest interval.

        A review's estimate replaces the quadrats', so all hours go to one or to the other.
        """
        plans = [self._allocate_review_hours(hours)]
        has_required_work = any(cost.required_count for cost in self.costs.values())
        if with_quadrats and Task.QUADRATS in self.costs and not has_required_work:
            plans += [self.convert_to_workload({Task.QUADRATS: hours}), {}]
        best = min(plans, key=self.forecast_margin)
        return {task: count for task, count in best.items() if count}

    def forecast_hours(self, area_margin: float) -> float | None:
        """Return the hours of review after which the panel area has at most `area_margin`.

        Required work always counts. The result is None if MAX_FORECAST_HOURS do not suffice.
        """
        previous: tuple[float, float] | None = None
        for spent in self._iter_allocations(MAX_FORECAST_HOURS, _RELATIVE_STEP):
            budget = self.forecast.apply_workload(self.convert_to_workload(spent))
            hours, margin = sum(spent.values()), compute_margin(budget.compute_area_m2())
            if margin <= area_margin:
                start_hours, start_margin = previous or (hours, margin)
                return float(np.interp(area_margin, [margin, start_margin], [hours, start_hours]))
            previous = hours, margin
        return None

    def _allocate_review_hours(self, hours: float) -> Workload:
        *_, spent = self._iter_allocations(hours)
        return self.convert_to_workload(spent)

    def _iter_allocations(self, hours: float, relative_step: float = 0) -> Iterator[Hours]:
        """Yield the hours by task after the required work, and after each step up to `hours`.

        A step goes to the task that narrows the interval most. It is half an hour, or
        `relative_step` times the hours that the task already has.
        """
        spent: Hours = {task: 0.0 for task in self.costs if task is not Task.QUADRATS}
        remaining = hours
        for task in spent:
            cost = self.costs[task]
            spent[task] = min(cost.required_count * cost.hours_each, remaining)
            remaining -= spent[task]
        yield spent
        while remaining > _TOLERANCE:
            steps = {}
            for task, task_hours in spent.items():
                cost = self.costs[task]
                open_hours = cost.max_count * cost.hours_each - task_hours
                if open_hours > _TOLERANCE:
                    step = max(1 / _STEPS_PER_HOUR, cost.hours_each, relative_step * task_hours)
                    steps[task] = min(step, open_hours, remaining)
            if not steps:
                break
            task = self._choose_best_task(spent, steps)
            spent = spent | {task: spent[task] + steps[task]}
            remaining -= steps[task]
            yield spent

    def _choose_best_task(self, spent: Hours, steps: Hours) -> Task:
        if len(steps) == 1:
            return next(iter(steps))
        current = self.forecast_margin(self.convert_to_workload(spent))

        def compute_gain_per_hour(task: Task) -> float:
            workload = self.convert_to_workload(spent | {task: spent[task] + steps[task]})
            return (current - self.forecast_margin(workload)) / steps[task]

        return max(steps, key=compute_gain_per_hour)


def summarise_plan(
    planner: Planner, durations: TaskDurations, is_complete: bool, is_census: bool = False
) -> NextSteps:
    """Return the plan. `is_complete` says that the PV on all footprints is estimated."""
    budget = planner.forecast.current
    shares = budget.decompose_margin()
    first_hours, plan = (
        _build_plan(planner, planner.optimise_workload(hours, with_quadrats=is_complete))
        for hours in (OPTION_HOURS, PLAN_HOURS)
    )
    margin = compute_margin(budget.compute_mwp())
    power_sources = ErrorSource.POWER, ErrorSource.GROUND_SITES
    is_mostly_power = sum(shares.get(source, 0) for source in power_sources) > 0.5
    has_little_gain = margin - first_hours["margin"] < MIN_USEFUL_GAIN
    check = planner.costs.get(Task.CHECK_BLOCKS)
    pending_blocks = check.required_count if check else 0
    return NextSteps(
        margin=margin,
        area_margin=compute_margin(budget.compute_area_m2()),
        floor=budget.isolate_margin(power_sources),
        complete=is_complete,
        census=is_census,
        pending_blocks=pending_blocks,
        pending_audits=planner.forecast.pending.audit_count,
        power_dominates=is_complete and not pending_blocks and is_mostly_power and has_little_gain,
        sources=[
            SourceShare(source=key.value, share=share, margin_alone=budget.isolate_margin([key]))
            for key, share in shares.items()
        ],
        options=_list_options(planner),
        first_hours=first_hours,
        plan=plan,
        pace={
            name: {"seconds": d.seconds, "timed": d.sample_size}
            for name, d in vars(durations).items()
        },
    )


def _list_options(planner: Planner) -> list[Plan]:
    options = []
    for task, cost in planner.costs.items():
        if cost.max_count:
            # One quadrat is an option even if it takes longer.
            counts = {max(cost.count_items(hours), 1) for hours in (OPTION_HOURS, PLAN_HOURS)}
            options += [_build_plan(planner, {task: count}) for count in sorted(counts)]
    return options


def _build_plan(planner: Planner, workload: Workload) -> Plan:
    forecast = planner.forecast.apply_workload(workload)
    hours = planner.convert_to_hours(workload)
    return Plan(
        steps=[PlanStep(task=t.value, count=n, hours=hours[t]) for t, n in workload.items() if n],
        hours=sum(hours.values()),
        margin=compute_margin(forecast.compute_mwp()),
        area_margin=compute_margin(forecast.compute_area_m2()),
    )
