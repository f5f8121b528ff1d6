"""The brief's columns: what was and was not measured, how the figure is known, and its limits."""

from ...core.palette import MIN_MEASURED_FRACTION
from ...storage.html import format_percent
from ..blocks.estimator import BlockSource
from ..summary_schema import BlockSampleSummary, CapacitySummary
from .mapped_pv_messages import format_mapped_pv_limit
from .messages import (
    NEGLIGIBLE_FRACTION,
    format_growth_scope,
    format_quantity,
    format_units,
    has_footprints,
    is_sampled,
)


def list_measured(summary: CapacitySummary) -> list[str]:
    if not is_sampled(summary):
        return ["The area of the panels in small test areas. The rest is extrapolated."]
    if not has_footprints(summary):
        return ["The area of all panels, on buildings and on the ground."]
    lines = ["The area of the panels on and beside the mapped buildings."]
    if summary["off_footprint_status"] == "measured":
        lines.append("The area of the panels on open ground, and on buildings that the map lacks.")
    return lines


def list_unmeasured(summary: CapacitySummary) -> list[str]:
    lines = []
    if not summary["covers_roofs"]:
        fraction = format_percent(max(1 - summary["measured_share"], 0.01))
        lines.append(f"{fraction} of the roof area. Only its mapped panels count.")
    if summary["off_footprint_status"] != "measured":
        lines.append("Unmapped solar parks, and buildings without an outline.")
    if not summary["area_given"] and has_footprints(summary):
        lines.append("Parks beyond the outermost buildings.")
    return [
        *lines,
        "Panels newer than the images, on walls, or hidden from above.",
        "The panels' power, which is calculated from their area, and whether they work.",
    ]


def describe_method(summary: CapacitySummary) -> list[str]:
    lines = _describe_samples(summary) if is_sampled(summary) else []
    if not lines:
        lines = [
            f"People mapped every panel in {summary['domain']['quadrats']} small test areas. From "
            "those, a computer learnt how roofs with panels look on satellite images, and applied "
            f"that to {summary['buildings']['priced']:,} of the "
            f"{summary['buildings']['buildings']:,} buildings."
        ]
    lines += [
        _describe_blocks(s)
        for s in summary["blocks"]["samples"]
        if s["source"] == BlockSource.CHECK.value
    ]
    if "reviewed" in summary and (audit := summary["reviewed"]["audit"])["count"]:
        change = audit["factor"]["estimate"] - 1
        correction = (
            f"found {abs(change):.0%} {'more' if change > 0 else 'less'}, which the figure includes"
        )
        lines.append(
            f"An auditor checked {audit['count']:,} of the finds, "
            f"and {correction if abs(change) >= NEGLIGIBLE_FRACTION else 'found the same'}."
        )
    power = summary["power"]
    origin = "fitted to roofs of known capacity" if power["fit"] else "an assumption"
    if power["basis"] == "mounting":
        origin = "an assumption that follows how the panels are mounted"
    area_m2 = summary.get("total_pv_area_m2")
    lines.append(
        (f"The panels cover {format_quantity(area_m2, 'm²')}. " if area_m2 else "")
        + f"A square metre of panel counts as {power['estimate']:.3g} kWp ({power['low']:.2f} to "
        f"{power['high']:.2f}), {origin}."
    )
    if energy := summary.get("energy"):
        lines[-1] += f" One kWp is taken to yield {energy['kwh_per_kwp']:,.0f} kWh a year."
    if growth := summary.get("growth"):
        lines.append(
            f"Growth compares the same roofs on two dates: {growth['roofs']:,} roofs with panels."
        )
    lines.append("Every range is made to hold the true value nine times out of ten.")
    return lines


def _describe_samples(summary: CapacitySummary) -> list[str]:
    samples = [
        s
        for s in summary["blocks"]["samples"]
        if s["weight"] and s["source"] != BlockSource.CHECK.value
    ]
    lines = list(map(_describe_blocks, samples))
    if any(sample["is_census"] for sample in samples):
        return lines
    if "reviewed" in summary and (roof_count := summary["reviewed"]["roofs"]):
        measured = "" if summary["reviewed"]["untraced"] else ", and measured the panels"
        lines.insert(
            0,
            f"Of {summary['buildings']['buildings']:,} buildings, a sample was drawn at random. "
            f"People gave a clear answer for {roof_count:,} on detailed images{measured}.",
        )
    lines[-1] += " The chance of being drawn is known, so the sample stands for all, as in a poll."
    source = "Satellite images show" if "model_fingerprint" in summary else ""
    if "reviewed" in summary and summary["reviewed"].get("uses_aerial_model"):
        source = "A computer's reading of the images shows"
    if source:
        lines.append(
            f"{source} where panels are likely. That guides the draw, and helps to share the "
            "figure out among places."
        )
    return lines


def _describe_blocks(sample: BlockSampleSummary) -> str:
    land = f"{sample['land_km2']:,.1f} km²"
    where = f"{sample['count']:,} random blocks of land ({land})"
    if sample["is_census"]:
        where = f"all of the area ({land})"
    if sample["source"] == BlockSource.CHECK.value:
        return f"People searched {where} for panels away from the mapped buildings."
    return f"People measured every panel in {where}."


def list_limits(summary: CapacitySummary) -> list[str]:
    lines = []
    if summary["regions"]:
        lines.append(
            "A region is much less certain than the whole. Do not rank two whose ranges overlap."
        )
    if "projected" in summary:
        lines.append("The projection is no measurement: it holds only if growth is as stated.")
    lines.append(format_mapped_pv_limit(summary))
    if not is_sampled(summary):
        lines.append("If the test areas are not typical, the error can be far beyond the range.")
    elif reviewed := summary.get("reviewed"):
        lines.append(
            "The ranges assume that the auditor is right."
            if reviewed["audit"]["count"]
            else "No audit has checked for large mistakes that all reviewers make alike."
        )
        if reviewed["reviewed_share"] < 1 - NEGLIGIBLE_FRACTION:
            fraction = format_percent(min(reviewed["reviewed_share"], 0.99))
            lines[-1] += f" The sample speaks for only {fraction} of the roof area."
        if reviewed["untraced"]:
            units = format_units(summary)
            lines[-1] += f" {reviewed['untraced']:,} unmeasured {units} count as typical ones."
    else:
        lines.append("The ranges assume that the mappers missed nothing.")
    if any(0 < region["measured_share"] < MIN_MEASURED_FRACTION for region in summary["regions"]):
        lines.append("Hatched places are measured only in part, and hold more than is shown.")
    if (register := summary["register"]) and (unmatched := len(register["unmatched"])):
        lines.append(f"{unmatched:,} entries of the register match no region or give no figure.")
    if "energy" in summary:
        lines.append("Energy is calculated, not metered. Its range leaves out the yield's error.")
    if growth := summary.get("growth"):
        gaps = []
        if not growth["removals_seen"]:
            gaps.append("roofs that lost all their panels")
        if format_growth_scope(growth):
            gaps.append("buildings that joined the study later")
        elif growth["revisit"]:
            gaps.append("newly built roofs")
        text = f"Growth leaves out {' and '.join(gaps)}. " if gaps else ""
        if growth["blank_share"] > 0.05:
            text += f"{format_percent(growth['blank_share'])} of the panels had no earlier view. "
        if summary["regions"]:
            text += "A region's growth rests on its own roofs, so the column need not add up."
        lines.append(text.strip())
    return [line for line in lines if line]
