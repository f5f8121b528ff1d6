"""A review's results: rating counts, reviewer quality and score calibration."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np
import pandas as pd
import shapely

from ..core.arrays import FloatArray, safe_divide
from ..core.enums import UnitType, Verdict
from ..core.errors import InputError
from ..core.intervals import Quantity
from ..core.progress import SILENT, Progress
from ..events.migrations import approximate_missing_frames
from ..geometry import wkb as wkbs
from ..storage.atomic_write import stage_directory
from ..storage.documents import DocumentFormat, to_jsonable
from ..storage.html import write_page
from ..storage.vector_writer import write_csv, write_layer
from . import agreement, consensus
from .audit import AuditFactor, AuditSummary, IgnoredAudits, count_ignored_audits, select_due_units
from .baseline_area import add_baseline_area
from .clients.batch_files import write_audit_batches, write_rerating_batches
from .combined_sample import CombinedSample
from .frame_coverage import get_square_keys
from .marks import describe_pending_marks, is_missing_panels
from .rating import AUDIT_INDEX
from .repository import Review, join_units
from .reviewer_quality import TracingBias, estimate_tracing_biases
from .sampling_design import compute_design_weights
from .unit_dates import SAME_DATE_DAYS

RESULTS_FORMAT = DocumentFormat("earthpv-review-results", 2, "Import verdicts again.")


class BlockCounts(TypedDict):
    drawn: int
    judged: int
    yes: int
    no: int
    unclear: int
    counted: int
    traced: int


class _SampleResults(TypedDict, total=False):
    """The results that only a capacity or block sample has."""

    waves: int
    counted: int
    traced: int
    with_earlier_state: int
    """The number of positives that have a baseline area."""
    blocks: BlockCounts
    unpulled_marks: int
    missing_panels: int
    """The number of units whose only yes is a mark with new panels that were not found."""
    held: int
    held_batches: list[str]
    gaps: list[int]
    behind_gaps: int
    checks: list[consensus.ReviewerCheck]
    same_person_share: float
    self_confirmed: int
    """The number of units that one person rated repeatedly, and nobody else."""
    audit: AuditSummary
    ignored_audits: IgnoredAudits
    skipped_audits: int
    tracing_biases: list[TracingBias]
    sum_of_scores: float | None
    pv_roofs: Quantity | None


class ReviewResults(_SampleResults):
    """The counts of verdicts are of roofs; `disputed` and `second_looks` include blocks."""

    draw: str
    design: str
    question: str
    simulated: bool
    roofs: int
    judged: int
    yes: int
    no: int
    unclear: int
    bright_roofs: int
    no_imagery: int
    wrong_footprint: int
    """Both count the roofs and blocks that got this verdict from anyone."""
    disputed: list[str]
    second_looks: int
    reviewers: list[str]
    kappa: float | None
    shared_roofs: int
    precision: dict[str, float] | None
    calibration: dict[str, list[agreement.CalibrationClass]]


def compute_consensus(review: Review, ratings: pd.DataFrame | None = None) -> pd.DataFrame:
    """Return the units of `review` with the consensus of `ratings`, by default the stored ones."""
    if ratings is None:
        ratings = review.read_ratings()
    if not review.design.gives_total:
        return consensus.add_consensus(review.units, ratings)
    return add_baseline_area(consensus.add_screened_consensus(review.units, ratings), ratings)


def summarize_sample(combined: CombinedSample) -> ReviewResults:
    """Return the results of a capacity or block sample, weighted by its stored sampling frames."""
    roofs = combined.roofs.assign(weight=_compute_roof_weights(combined))
    sample = roofs.assign(cluster=roofs.building_id)[roofs.weight > 0]
    units = join_units(roofs, combined.blocks)
    in_quarantined_batch = units.tile.isin(units.tile[units.is_quarantined])
    is_after_gap = units.verdict.notna() & ~units.is_included & ~in_quarantined_batch
    distinct = units.drop_duplicates("building_id")
    positives = roofs[roofs.verdict == "yes"].drop_duplicates("building_id")
    audit = AuditFactor.from_units(roofs, combined.blocks)
    ratings = combined.ratings
    audited_ids = ratings.building_id[ratings.look == AUDIT_INDEX]
    audited_ratings = consensus.add_responses(ratings[ratings.building_id.isin(audited_ids)])
    missing_ids = ratings.building_id[is_missing_panels(ratings)]
    sample_results = {
        "unpulled_marks": combined.pending_mark_count,
        "missing_panels": (
            distinct.building_id.isin(missing_ids)
            & (distinct.verdict == "yes")
            & distinct.pv_m2.isna()
        ).sum(),
        "waves": len(combined.sampling_frames),
        "counted": len(sample),
        "traced": positives.pv_m2.notna().sum(),
        "with_earlier_state": positives.baseline_m2.notna().sum(),
        "blocks": _count_blocks(combined.blocks),
        "held": distinct.is_quarantined.sum(),
        "held_batches": units.tile[units.is_quarantined].unique().tolist(),
        "gaps": units["rank"][units.is_gap.astype(bool)].tolist(),
        "behind_gaps": is_after_gap.sum(),
        "checks": consensus.check_reviewers(roofs, combined.ratings),
        "same_person_share": consensus.compute_same_reviewer_fraction(combined.ratings),
        "self_confirmed": (distinct.is_unconfirmed & (distinct.clear_count > 1)).sum(),
        "audit": audit.to_summary(),
        "ignored_audits": count_ignored_audits(audited_ratings),
        "skipped_audits": audit.skipped_count,
        "tracing_biases": list(estimate_tracing_biases(distinct, combined.ratings).values()),
        "sum_of_scores": combined.reviews[0].settings.sum_of_scores,
        "pv_roofs": agreement.estimate_pv_roof_count(sample),
    }
    common = _summarize_ratings(combined.reviews[0], distinct, sample, combined.ratings)
    return cast(ReviewResults, to_jsonable(common | sample_results))


def _compute_roof_weights(combined: CombinedSample) -> FloatArray:
    roofs = combined.roofs
    if roofs.empty:
        return np.zeros(0)
    squares = get_square_keys(shapely.bounds(roofs.geometry.to_numpy()))
    frames, are_exact = approximate_missing_frames(combined.sampling_frames, squares)
    coverage = np.array([np.isin(squares, frame.index) for frame in frames])
    wave_m2 = np.array([frame.sum() for frame in frames])
    weight = compute_design_weights(roofs, coverage, wave_m2, combined.roof_wave_follows)
    if are_exact:
        frame_m2 = pd.concat(frames).groupby(level=0).max().sum()
        weight *= safe_divide(frame_m2, weight @ roofs.roof_area_m2, 1)
    return weight


def _count_verdicts(units: pd.DataFrame) -> dict[str, int]:
    counts = units.verdict.value_counts()
    return {"judged": counts.sum()} | {key: counts.get(key, 0) for key in ("yes", "no", "unclear")}


def _count_blocks(blocks: pd.DataFrame) -> dict[str, int]:
    distinct = blocks.drop_duplicates("building_id")
    return {
        "drawn": len(distinct),
        **_count_verdicts(distinct),
        "counted": (blocks.weight > 0).sum(),
        "traced": ((distinct.verdict == "yes") & distinct.pv_m2.notna()).sum(),
    }


def _summarize_ratings(
    review: Review, units: pd.DataFrame, sample: pd.DataFrame, ratings: pd.DataFrame
) -> dict[str, object]:
    """Return the results of any design, from its distinct `units` and the roofs of `sample`."""
    roofs = units[units.unit_type == UnitType.ROOF.value]
    unit_counts = ratings.groupby("verdict").building_id.nunique()
    return {
        "draw": review.settings.draw_id,
        "design": review.design,
        "question": review.question,
        "simulated": review.settings.simulated,
        "roofs": len(roofs),
        **_count_verdicts(roofs),
        "bright_roofs": roofs.is_bright.sum(),
        "no_imagery": unit_counts.get(Verdict.NO_IMAGERY.value, 0),
        "wrong_footprint": unit_counts.get(Verdict.WRONG_FOOTPRINT.value, 0),
        "disputed": units.building_id[units.is_tied].tolist(),
        "second_looks": units.needs_rerating.sum(),
        "reviewers": sorted(set(ratings.reviewer)),
        **agreement.compute_kappa(ratings),
        "precision": agreement.estimate_pv_proportion(sample[sample.flagged.astype(bool)]),
        "calibration": agreement.tabulate_calibration(sample),
    }


def write_results(review: Review, progress: Progress = SILENT) -> ReviewResults:
    """Rewrite the results, report, logs, re-rating batches and audit batches of `review`."""
    if review.is_work_package:
        raise InputError("A share has no results of its own. Send it back from the Team tab.")
    if review.design.gives_total:
        combined = CombinedSample.from_reviews([review])
        units = join_units(combined.roofs, combined.blocks)
        ratings = combined.ratings
        results = summarize_sample(combined)
    else:
        ratings = review.read_ratings()
        units = compute_consensus(review, ratings)
        sample = units.assign(weight=1.0, cluster=units.cell)
        results = to_jsonable(_summarize_ratings(review, units, sample, ratings))
    bright = units[units.is_bright & (units.unit_type == UnitType.ROOF.value)]
    with stage_directory(review.directory) as staging:
        RESULTS_FORMAT.write(staging / "results.json", results)
        warnings = list_review_warnings(results)
        write_page(staging / "report.html", "review_report.html", r=results, cautions=warnings)
        write_csv(staging / "validation_log.csv", _build_validation_log(review, ratings))
        fields = bright[["building_id", "cell", "roof_area_m2", "p_roofclf"]]
        outlines = wkbs.from_shapely(bright.geometry.to_numpy())
        write_layer(staging / "bright_roofs.gpkg", fields, outlines)
    write_rerating_batches(review, units, progress)
    if review.design.gives_total:
        write_audit_batches(review, select_due_units(units), progress)
    return results


def refresh_results(directory: Path, progress: Progress = SILENT) -> ReviewResults | None:
    """Rewrite the results of the review in `directory`; return None for a work package."""
    review = Review.open(directory)
    return None if review.is_work_package else write_results(review, progress)


def _build_validation_log(review: Review, ratings: pd.DataFrame) -> pd.DataFrame:
    """Count flagged roofs per reviewer and cell, in the log format of the earthpv scripts."""
    roofs = review.roofs.loc[review.roofs.flagged.astype(bool), ["building_id", "cell"]]
    flagged = consensus.normalize_ratings(ratings).merge(roofs)
    flagged = flagged.drop_duplicates(["building_id", "reviewer"], keep="last")
    flagged = flagged.assign(
        n_real=flagged.verdict == "yes",
        n_false_positive=flagged.verdict == "no",
        n_unclear=flagged.verdict == "unclear",
    )
    groups = flagged.groupby(["reviewer", "cell"])
    log = groups[["n_real", "n_false_positive", "n_unclear"]].sum()
    log["date"] = groups["at"].agg(lambda times: max(times)[:10])
    log["notes"] = groups.note.agg(lambda notes: "; ".join(filter(None, notes)))
    log = log.reset_index().assign(seed=review.settings.seed, threshold=review.settings.threshold)
    names = "date,reviewer,cell,seed,threshold,n_real,n_false_positive,n_unclear,notes"
    return log[names.split(",")]


def list_review_warnings(results: Mapping[str, Any]) -> list[str]:
    """Return a warning for each failed reviewer, quarantined or skipped roofs, and the audit."""
    warnings = []
    for check in results.get("checks", []):
        if check["failed"]:
            warnings.append(
                f"{check['reviewer']} misjudged {check['wrong']} of {check['known_roofs']} roofs "
                "whose answer is known, so each of their verdicts needs a second look to count."
            )
    if quarantined := results.get("held"):
        warnings.append(
            f"{quarantined:,} verdicts in {', '.join(results['held_batches'])} are in doubt, for "
            "an odd share of yeses or failed checks. They wait for their second look."
        )
    if count := results.get("missing_panels"):
        warnings.append(
            f"{count:,} roofs and blocks are marked as mapped with new panels, but OpenStreetMap "
            "has none there. They are asked again, and meanwhile count as yeses of imputed area."
        )
    if count := results.get("unpulled_marks"):
        warnings.append(describe_pending_marks(count))
    elif gaps := results.get("gaps"):
        numbers = ", ".join(map(str, gaps[:10])) + (" and others" if len(gaps) > 10 else "")
        warnings.append(
            f"{results['behind_gaps']:,} verdicts do not count yet, because they count only up "
            f"to the first blank or skipped task. Judge number {numbers}, in that order; one "
            "without panels needs its no."
        )
    return warnings + _list_audit_warnings(results)


def _list_audit_warnings(results: Mapping[str, Any]) -> list[str]:
    """Return a warning for each type of ignored audit, and for skipped audits."""
    warnings = []
    audit = results.get("audit", {})
    is_incomplete = audit.get("pending") or not audit.get("count")
    ignored = results.get("ignored_audits", {}) if is_incomplete else {}
    if count := ignored.get("own"):
        warnings.append(
            f"{count:,} audits do not count, because the auditor had measured those roofs or "
            "blocks before. Have another person fill in audit.csv."
        )
    if count := ignored.get("mapped"):
        warnings.append(
            f"{count:,} audits do not count, because they say mapped, but either the panel layer "
            "is the one that was measured before, or the first look was not measured from it. "
            "Have the auditor correct the map and import again with a new layer, or trace."
        )
    if count := ignored.get("other_date"):
        warnings.append(
            f"{count:,} audits do not count, because their imagery is more than {SAME_DATE_DAYS} "
            "days from that of the first look, and new panels would pass for tracing errors. Audit "
            "on the reviewers' imagery, or correct the date and import again."
        )
    if count := results.get("skipped_audits"):
        warnings.append(
            f"The audit has {count:,} blanks before its last answer. They count as yeses, and "
            "widen the interval. Fill in audit.csv from the top; one without panels needs its no."
        )
    return warnings
