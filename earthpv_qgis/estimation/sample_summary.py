"""The part of the capacity summary that describes the samples behind the estimate."""

from collections.abc import Sequence
from typing import cast

import pandas as pd

from ..core.arrays import safe_divide
from ..labels.quadrats import Quadrat
from ..survey.schema import is_in
from . import summary_schema as schema
from .blocks.estimator import BlockSource
from .blocks.footprint_changes import ADDED_FOOTPRINTS_REASON, REMOVED_FOOTPRINTS_REASON
from .blocks.sample import BlockSample
from .combined_estimator import CombinedEstimate
from .missing_estimate import explain_missing_estimate
from .summary_schema import CapacitySummary, Totals

_NOUNS = {BlockSource.BLOCKS: "random blocks", BlockSource.QUADRATS: "random quadrats"}


def summarise_samples(
    estimate: CombinedEstimate, totals: Totals, quadrats: Sequence[Quadrat]
) -> CapacitySummary:
    """Describe the roofs, blocks and random quadrats that give the estimates `totals`.

    Without any sample, the imagery is that of the declared `quadrats`.
    """
    combined, composite = estimate.combined_sample, estimate.composite
    drawn = combined.blocks.drop_duplicates("building_id") if combined else pd.DataFrame()
    summary: CapacitySummary = {
        "off_footprint_status": _get_off_footprint_status(estimate),
        "blocks": {
            "drawn": len(drawn),
            "rated": int(drawn.verdict.notna().sum()) if len(drawn) else 0,
            "samples": [_summarise_blocks(estimate, each) for each in estimate.blocks.samples],
            "not_counted": {key.value: text for key, text in estimate.blocks.pending.items()},
        },
    }
    on_samples = composite.on_samples if composite else []
    rated = [sample for sample in on_samples if sample.source is BlockSource.BLOCKS]
    if estimate.by_review or rated:
        summary["reviewed"] = _summarise_review(estimate, rated, totals)
    if estimate.is_sampled.any():
        tables = [sample.blocks for sample in on_samples]
        if estimate.weighted_sample and estimate.roof_fraction:
            tables.append(estimate.weighted_sample.sample)
        days = _list_days(estimate, tables)
        summary["basis"] = _describe_basis(estimate, on_samples, days)
    else:
        days = sorted({q.imagery_date for q in quadrats if q.rule1_complete and q.imagery_date})
    summary["imagery_dates"] = days[:1] + days[-1:] or None
    has_unused_roofs = estimate.weighted_sample and not estimate.by_review
    if combined and "reviewed" not in summary and (has_unused_roofs or not len(combined.roofs)):
        arguments = combined, estimate.weighted_sample, estimate.blocks.pending
        summary["review_not_counted"] = explain_missing_estimate(*arguments)
    return summary


def explain_missing_off_footprint(estimate: CombinedEstimate) -> str:
    """Return why the PV off the footprints is not measured in all of the area, and the remedy."""
    pending = estimate.blocks.pending
    if reason := pending.get(BlockSource.CHECK) or pending.get(BlockSource.BLOCKS):
        return f"the review's blocks find the PV off the footprints, but {reason}"
    if estimate.model.off_footprint or _has_drawn_blocks(estimate):
        return "the blocks were drawn from a smaller area. Add a wave, and rate its blocks."
    if estimate.combined_sample:
        return (
            "the review has no blocks here, which find the PV off the footprints. Add them to it "
            "(Draw a review, with EXTEND and 0 roofs), and rate them."
        )
    return "only blocks find the PV off the footprints. Draw a review, and rate its blocks too."


def _get_off_footprint_status(estimate: CombinedEstimate) -> schema.OffFootprintStatus:
    if estimate.model.covers_land:
        return "measured"
    reasons = {estimate.blocks.pending.get(key) for key in (BlockSource.CHECK, BlockSource.BLOCKS)}
    if reasons - {None, ADDED_FOOTPRINTS_REASON, REMOVED_FOOTPRINTS_REASON}:
        return "pending"
    return "outdated" if _has_drawn_blocks(estimate) else "not drawn"


def _has_drawn_blocks(estimate: CombinedEstimate) -> bool:
    return bool(estimate.combined_sample and len(estimate.combined_sample.blocks))


def _summarise_blocks(estimate: CombinedEstimate, sample: BlockSample) -> schema.BlockSampleSummary:
    blocks = sample.blocks
    return {
        "source": sample.source.value,
        "count": len(blocks),
        "with_pv": int((blocks.observed_m2 > 0)[blocks.verdict == "yes"].sum()),
        "land_km2": float(blocks.land_m2.sum() / 1e6),
        "is_census": sample.estimator.is_census,
        "weight": estimate.by_blocks[sample.source].fraction,
        "unconfirmed": int(blocks.is_unconfirmed.sum()),
        "untraced": _count_untraced(blocks),
        "unclear_share": sample.estimator.unclear_fraction,
    }


def _count_untraced(units: pd.DataFrame) -> int:
    return int(((units.verdict == "yes") & units.pv_m2.isna()).sum())


def _list_days(estimate: CombinedEstimate, tables: list[pd.DataFrame]) -> list[str]:
    """Return the first and the last capture date of the units of `tables`, if any is known."""
    units = pd.concat([table[["building_id", "imagery_date"]] for table in tables])
    days = set(units.imagery_date.dropna().unique())
    if combined := estimate.combined_sample:
        ratings = combined.ratings
        days |= set(ratings.imagery_date[is_in(ratings.building_id, units.building_id)].unique())
    ordered = sorted(days - {""})
    return ordered[:1] + ordered[-1:]


def _describe_basis(estimate: CombinedEstimate, samples: list[BlockSample], days: list[str]) -> str:
    weighted = estimate.weighted_sample
    parts = [
        f"{len(sample.blocks):,} {_NOUNS[sample.source]}"
        if not sample.estimator.is_census
        else "all of its land"
        for sample in samples
    ]
    if weighted and estimate.roof_fraction:
        parts.insert(0, f"{weighted.clear_count:,} random roofs")
    period = " to ".join(dict.fromkeys(days)) or "an unknown date"
    basis = f"measured on {' and '.join(dict.fromkeys(parts))}, in imagery of {period}"
    if estimate.quadrat_domain:
        coverage = estimate.compute_roof_coverage(estimate.is_sampled)
        basis += f", for {coverage:.0%} of the roof area, and calibrated on quadrats elsewhere"
    return basis


def _summarise_review(
    estimate: CombinedEstimate, samples: list[BlockSample], totals: Totals
) -> schema.ReviewedSummary:
    """Summarise the rated roofs, and the rated `samples` of blocks, that give the PV on roofs."""
    greg = estimate.by_review
    weighted = estimate.weighted_sample if greg else None
    tables = [sample.blocks for sample in samples] + ([weighted.sample] if weighted else [])
    roof_count = weighted.clear_count if weighted else 0
    block_count = sum(len(sample.blocks) for sample in samples)
    unclear_count = sum(len(sample.estimator.nonrespondents) for sample in samples)
    unclear_share = float(safe_divide(unclear_count, unclear_count + block_count, 0))

    # The changes of the panel area if no unclear unit had PV, and if all had.
    if_no_m2 = if_yes_m2 = 0.0
    if greg:
        if_no_m2 = estimate.roof_fraction * (
            greg.if_unclear_are_no_m2 - float(greg.unmapped_m2.estimate)
        )
        if_yes_m2 = estimate.roof_fraction * (
            greg.if_unclear_are_yes_m2 - float(greg.unmapped_m2.estimate)
        )
    for part in estimate.by_blocks.values():
        if_no_m2 -= part.total.imputed_m2
        if_yes_m2 += part.total.if_unclear_are_yes_m2 - part.total.imputed_m2
    model = estimate.model
    best_mwp, mw_per_m2 = float(model.total.best_mwp.estimate), float(model.mw_per_m2.estimate)
    summary = {
        **totals,
        "verdicts": roof_count + block_count,
        "roofs": roof_count,
        "uses_aerial_model": bool(weighted and "aerial_mean_m2" in weighted.sample),
        "reviewed_share": estimate.compute_roof_coverage(estimate.is_sampled),
        "imagery_dates": _list_days(estimate, tables) or None,
        "untraced": sum(map(_count_untraced, tables)),
        "unconfirmed": sum(int(table.is_unconfirmed.sum()) for table in tables),
        "elsewhere": weighted.unmatched_count if weighted else 0,
        "out_of_turn": weighted.deferred_count if weighted else 0,
        "unclear_share": max(weighted.unclear_fraction if weighted else 0, unclear_share),
        "map_factor": estimate.map_factor,
        "audit": estimate.audit.to_summary(),
        "mwp_if_unclear_are_no": max(best_mwp + if_no_m2 * mw_per_m2, 0),
        "mwp_if_unclear_are_yes": best_mwp + if_yes_m2 * mw_per_m2,
    }
    return cast(schema.ReviewedSummary, summary)
