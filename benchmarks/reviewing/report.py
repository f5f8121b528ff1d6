"""Modelled hours, from the docks' counts of operators and the surveys' workloads."""

import numpy as np
import pandas as pd

from benchmarks.commits import BASELINE_COMMIT
from benchmarks.reviewing.model import OPERATOR_S
from earthpv_qgis.core.enums import BLOCK_COUNT

COST_DRIVERS = {
    "inspection": "look_count",
    "checks": "rating_count",
    "answering": "rating_count",
    "waiting": "rating_count",
    "tracing": "corner_count",
}
"""The workload to which each activity's operators are proportional."""
DOCK_STAGES = {"first look": "review", "second look": "review", "audit": "audit"}
CASES = BASELINE_COMMIT, "equal size", "equal width"
LOOK_FACTORS = 0.5, 1, 2, 3
MAX_AREA_ERROR = 0.1


def scale_operators(dock, surveys):
    """Return the operator counts of the mean of `surveys`, by stage, activity and operator."""
    workload, counts = surveys.mean(), {}
    for name, count in dock["counts"].items():
        dock_stage, activity, operator = name.split("/")
        for stage in (each for each in DOCK_STAGES if DOCK_STAGES[each] == dock_stage):
            driver = COST_DRIVERS[activity]
            factor = workload[f"{stage}/{driver}"] / dock["workload"][f"{dock_stage}/{driver}"]
            counts[stage, activity, operator] = count * factor
    return pd.Series(counts).rename_axis(["stage", "activity", "operator"])


def compute_hours(counts, look_factor=1):
    operator_s = OPERATOR_S | {"look": look_factor * OPERATOR_S["look"]}
    return counts.mul(pd.Series(operator_s), axis=0, level="operator") / 3600


def summarise_surveys(surveys, truth_m2):
    return {
        "roofs": surveys.roof_count.mean(),
        "surveys": len(surveys),
        "half-width, %": 50 * (surveys.high - surveys.low).mean() / truth_m2,
        "coverage, %": 100 * ((surveys.low <= truth_m2) & (truth_m2 <= surveys.high)).mean(),
        "bias, %": 100 * (surveys.estimate.mean() / truth_m2 - 1),
        "RMS error, %": 100 * np.sqrt(((surveys.estimate / truth_m2 - 1) ** 2).mean()),
    }


def describe_dock(name, dock):
    """Describe what `dock` stored and waited for; raise ValueError if its areas are wrong."""
    stored_m2, reference_m2 = np.array(dock["stored_m2"]), np.array(dock["reference_m2"])
    ratio = stored_m2.sum() / reference_m2.sum()
    if not abs(ratio - 1) <= MAX_AREA_ERROR:
        raise ValueError(f"{name} stored {stored_m2} m² for the arrays of {reference_m2} m².")
    ratios = stored_m2 / reference_m2
    median_ms, high_ms = 1000 * np.quantile(dock["view_waits_s"], [0.5, 0.9])
    return (
        f"{name}: {len(ratios)} traced roofs stored {ratio:.3f} of their reference area "
        f"({ratios.min():.2f} to {ratios.max():.2f}); the next view took {median_ms:.0f} ms "
        f"(90th percentile {high_ms:.0f} ms)"
    )


def describe_blocks(dock):
    counts = {name.split("/")[2]: 0 for name in dock["counts"]}
    for name, count in dock["counts"].items():
        counts[name.split("/")[2]] += count * name.startswith("blocks/")
    block_s = sum(OPERATOR_S[name] * count for name, count in counts.items())
    block_s /= dock["workload"]["blocks/rating_count"]
    return (
        f"Not in the ratio: an empty block takes {block_s:.0f} s, so one look at each of "
        f"{BLOCK_COUNT} takes {BLOCK_COUNT * block_s / 3600:.1f} h"
    )


def format_report(docks, surveys, truth_m2):
    """`docks` has the baseline and the working tree, and `surveys` a table for each of CASES."""
    baseline, current = docks
    columns = map(scale_operators, (baseline, current, current), surveys)
    counts = pd.concat(columns, axis=1, keys=CASES).fillna(0)
    hours = compute_hours(counts)
    total = hours.sum()
    summary = pd.DataFrame([summarise_surveys(each, truth_m2) for each in surveys], CASES).T
    summary.loc["modelled hours"] = total
    summary.loc["of the baseline, %"] = 100 * total / total.iloc[0]
    by_activity = hours.groupby(["stage", "activity"]).sum()
    by_look = pd.DataFrame(
        {f"{f * OPERATOR_S['look']:.2f} s": compute_hours(counts, f).sum() for f in LOOK_FACTORS}
    )
    retracing_h = by_activity.iloc[:, 0].get(("second look", "tracing"), 0)
    by_look["no retracing"] = total - np.array([retracing_h, 0, 0])
    sections = {
        "Surveys": summary.round(2),
        "Modelled hours by activity": by_activity.round(2),
        "Operators; waits in seconds": counts.groupby("operator").sum().round(),
        "% of the baseline, by the time of a look, and if its second looks did not trace": (
            (100 * by_look / by_look.iloc[0])[1:].round()
        ),
    }
    lines = [f"{title}\n{table.to_string()}\n" for title, table in sections.items()]
    lines += describe_dock(BASELINE_COMMIT, baseline), describe_dock("The working tree", current)
    return "\n".join([*lines, describe_blocks(current)])
