"""The plan of further work as text, shared by the report, the dock and the log."""

from ..planning.effort_allocation import MIN_USEFUL_GAIN, OPTION_HOURS, PLAN_HOURS
from ..planning.error_budget import ErrorSource
from ..planning.forecast import Task
from ..power_density import PowerSummary
from ..summary_schema import DurationSummary, NextSteps, Plan, PlanStep

_SOURCE_NAMES = {
    ErrorSource.ROOFS: "Seeing only a sample of roofs",
    ErrorSource.BLOCKS: "Seeing only a sample of blocks or quadrats",
    ErrorSource.OFF_FOOTPRINT: "Searching only a sample of blocks off the footprints",
    ErrorSource.TRACING: "Tracing errors that all reviewers share",
    ErrorSource.SECOND_LOOKS: "Verdicts that await a second person's look",
    ErrorSource.UNTRACED: "Panels that are not traced",
    ErrorSource.UNCLEAR: "Unclear verdicts",
    ErrorSource.QUADRATS: "Relying on the quadrats",
    ErrorSource.GROUND_SITES: "Power per m² of ground sites",
    ErrorSource.POWER: "Power per m² of panels",
}
_TASK_TEMPLATES = {
    Task.ROOFS: ("review {} more roof", "review {} more roofs"),
    Task.SECOND_LOOKS: ("give {} second look", "give {} second looks"),
    Task.TRACES: ("trace the panels of {} yes", "trace the panels of {} yeses"),
    Task.AUDIT: ("audit {} yes", "audit {} yeses"),
    Task.BLOCKS: ("map {} more block", "map {} more blocks"),
    Task.CHECK_BLOCKS: (
        "search {} block for PV off the footprints",
        "search {} blocks for PV off the footprints",
    ),
    Task.QUADRATS: ("map {} more quadrat", "map {} more quadrats"),
}
_MOUNTINGS = {
    "flush": "flush on a roof",
    "rows": "rows traced one by one",
    "rows_with_gaps": "rows traced with their gaps",
    "unknown": "not recorded",
}
_BLOCK_DURATIONS = (
    (Task.CHECK_BLOCKS, "check_block", "to search a block off the footprints"),
    (Task.BLOCKS, "sample_block", "to map a sampled block"),
    (Task.QUADRATS, "block", "for a 200 m block of a quadrat"),
)


def get_source_name(source: str) -> str:
    return _SOURCE_NAMES[ErrorSource(source)]


def format_margin(margin: float) -> str:
    return f"±{margin:.0%}" if margin >= 0.095 else f"±{margin:.1%}"


def format_hours(hours: float) -> str:
    if hours < 0.95:
        return f"{max(60 * hours, 1):.0f} min"
    return f"{round(hours, 1 if hours < 9.5 else None):g} h"


def _format_step(step: PlanStep) -> str:
    singular, plural = _TASK_TEMPLATES[Task(step["task"])]
    count = step["count"]
    if step["task"] == Task.ROOFS and count >= 100:
        count = round(count, -1)
    return (singular if count == 1 else plural).format(f"{count:,}")


def format_workload(plan: Plan) -> str:
    """Return text such as "Give 180 second looks, then review 900 more roofs"."""
    text = ", then ".join(map(_format_step, plan["steps"]))
    return text[:1].upper() + text[1:]


def format_advice(steps: NextSteps) -> str:
    """Return the main recommendation of `steps`."""
    if not steps["complete"]:
        return _advise_first_review(steps["first_hours"])
    if steps["pending_blocks"]:
        return _advise_pending_blocks(steps)
    if not (steps["sources"] or steps["census"]):
        return "The estimate has no interval to narrow. If no panels were found, review more roofs."
    text = _advise_census(steps) if steps["census"] else _advise_first_hours(steps)
    if any(row["source"] == ErrorSource.QUADRATS for row in steps["sources"]):
        text += (
            " Only a review shows whether the quadrats are typical of the area, and what lies off "
            "the footprints."
        )
    if steps["census"]:
        return text
    if Task.SECOND_LOOKS in _list_tasks(steps["options"]) and steps["power_dominates"]:
        text += " Give the second looks all the same: the figure is provisional until then."
    is_planned = Task.AUDIT in _list_tasks([steps["first_hours"]]) and not steps["power_dominates"]
    if steps["pending_audits"] and not is_planned:
        text += " Have the audit done too: only it finds the errors that all reviewers share."
    return text


def _list_tasks(plans: list[Plan]) -> list[str]:
    return [step["task"] for plan in plans for step in plan["steps"]]


def _advise_pending_blocks(steps: NextSteps) -> str:
    first = steps["first_hours"]
    return (
        f"{steps['pending_blocks']:,} blocks for PV off the footprints are not rated yet, and come "
        f"first. {format_workload(first)}. That takes about {format_hours(first['hours'])}, and "
        f"gives the area's total to about {format_margin(first['margin'])}."
    )


def _advise_census(steps: NextSteps) -> str:
    text = "The whole area is measured, so there is nothing more to draw."
    if (plan := steps["plan"])["steps"]:
        return f"{text} {format_workload(plan)}. That takes about {format_hours(plan['hours'])}."
    if steps["floor"]:
        text += (
            f" The power per m² leaves {format_margin(steps['floor'])}. Set its range, or fit it "
            "from roofs whose kWp is known."
        )
    return text


def _advise_first_review(first: Plan) -> str:
    text = "Part of the area is not measured, so a review of random roofs comes first."
    if first["steps"] and first["margin"]:
        text += (
            f" About {format_hours(first['hours'])} of it would give the whole area's total to "
            f"{format_margin(first['margin'])}."
        )
    return text


def _advise_first_hours(steps: NextSteps) -> str:
    first = steps["first_hours"]
    current = format_margin(steps["margin"])
    if steps["power_dominates"]:
        return (
            f"More hours buy next to nothing for the figure, which is known to {current}. The "
            f"power per m² alone leaves {format_margin(steps['floor'])}, and no review narrows "
            "that. Set its range, or fit it from roofs whose kWp is known. A larger sample still "
            "sharpens the panel area and the regions."
        )
    if not first["steps"]:
        return f"The figure is known to {current}, and {OPTION_HOURS} hours would not narrow that."
    return (
        f"{format_workload(first)}. That takes about {format_hours(first['hours'])}, and "
        f"narrows the figure from {current} to {format_margin(first['margin'])}."
    )


def list_option_rows(steps: NextSteps) -> list[tuple[str, str, str, str]]:
    """List each option's work, its time, and the margins of capacity and panel area after it."""
    current = (
        "As it is"
        if steps["complete"] and not steps["pending_blocks"]
        else "As it is, for the measured part"
    )
    rows = [(current, "", format_margin(steps["margin"]), format_margin(steps["area_margin"]))]
    for option in steps["options"]:
        margins = format_margin(option["margin"]), format_margin(option["area_margin"])
        rows.append((format_workload(option), format_hours(option["hours"]), *margins))
    return rows


def format_plan(steps: NextSteps) -> str:
    best = steps["plan"]
    if not best["steps"] or not best["margin"]:
        return ""
    parts = [f"{_format_step(step)} ({format_hours(step['hours'])})" for step in best["steps"]]
    area_margin = format_margin(best["area_margin"])
    text = (
        f"With {PLAN_HOURS} hours: {', then '.join(parts)}. The figure would be known to "
        f"{format_margin(best['margin'])}, and the panel area to {area_margin}."
    )
    later_gain = steps["first_hours"]["margin"] - best["margin"]
    is_mostly_power = steps["floor"] ** 2 > best["margin"] ** 2 / 2
    if later_gain < MIN_USEFUL_GAIN and is_mostly_power and not steps["power_dominates"]:
        text += (
            f" Hours after the first {OPTION_HOURS} do little for the figure, since the power per "
            f"m² alone leaves {format_margin(steps['floor'])}."
        )
    return text


def format_durations(steps: NextSteps) -> str:
    """State the durations that the hours rest on, and whether each is measured or a default."""
    durations = steps["pace"]
    tasks = _list_tasks(steps["options"])
    parts = []
    if Task.ROOFS in tasks or not {Task.BLOCKS, Task.QUADRATS} & set(tasks):
        parts.append(_format_duration(durations["no"], "for a roof without panels"))
        parts.append(_format_duration(durations["yes"], "for one with panels to trace"))
    for task, key, description in _BLOCK_DURATIONS:
        if task in tasks:
            parts.append(_format_duration(durations[key], description))
    return f"Pace: {'; '.join(parts)}. Further roofs and blocks include their second looks."


def _format_duration(duration: DurationSummary, task: str) -> str:
    seconds = duration["seconds"]
    time = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
    basis = f"your team's, timed {duration['timed']:,} times" if duration["timed"] else "a default"
    return f"{time} {task} ({basis})"


def format_power_density(power: PowerSummary) -> str:
    """State the power density and its origin."""
    value = (
        f"{power['estimate']:.3f} kWp per m² of panels ({power['low']:.3f} to {power['high']:.3f})"
    )
    fit = power["fit"]
    if fit is None:
        origin = "as set" if power["basis"] == "set" else "with the default range"
        if shares := power.get("mounting_shares"):
            parts = (
                f"{shares[key]:.0%} {text}" for key, text in _MOUNTINGS.items() if key in shares
            )
            origin = f"by mounting: {', '.join(parts)}"
        reason = power["not_fitted"]
        return f"{value}, {origin}." + (f" It is not fitted. {reason}" if reason else "")
    text = f"{value}, fitted from {fit['roofs']:,} roofs whose kWp is known."
    if fit["mismatched"]:
        text += (
            f" Left out as mismatched: {fit['mismatched']:,} more, with which it would be "
            f"{fit['with_mismatched']:.3f}."
        )
    return text
