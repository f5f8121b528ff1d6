"""The text of each cross-check's finding, shared by its report, the dock, the log and Python."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import TypedDict

from ..storage.html import format_number, format_percent

CHANGE_DISCLAIMER = (
    "This is not growth, and gives no MWp: crops, paint and building work change pixels too, and "
    "most new arrays are too small to. Growth comes from a review of two dates."
)
_FULLY_REVIEWED_FRACTION = 0.995
_SCORES_ONLY = "is not changed by this, which only affects scores"


class Finding(TypedDict):
    headline: str
    """The result and the affected MWp, in one sentence."""
    meaning: str
    """How to interpret that MWp."""
    effect: str
    """The implication for the capacity estimate."""
    doubted_roofs: int
    checked_roofs: int
    mwp_at_stake: float | None
    """The affected capacity, or None if the input lacks scores or areas."""


@dataclass(frozen=True)
class CurrentEstimate:
    """The capacity estimate that a finding refers to."""

    mwp: float
    reviewed_fraction: float
    """Fraction of the roof area estimated from a review; quadrats estimate the remainder."""


def get_sentences(finding: Finding) -> list[str]:
    sentences = [f"{finding['headline']}.", finding["meaning"], finding["effect"]]
    return [sentence for sentence in sentences if sentence]


def build_audit_finding(
    suspects: int, compared: int, mwp: float, mapped_mwp: float, estimate: CurrentEstimate | None
) -> Finding:
    headline = f"{suspects:,} of {compared:,} quadrat roofs changed toward PV but have none mapped"
    meaning = "An array much smaller than a pixel can still be missing from the labels."
    effect = ""
    if suspects:
        fraction = mwp / mapped_mwp
        headline += _format_affected_capacity(mwp)
        meaning = (
            "That is what they hold if each has panels of the usual size: "
            f"{format_percent(fraction, 1)} of the {format_number(mapped_mwp)} MWp mapped in the "
            "quadrats. Some only stand beside a new array, and small new arrays are missed."
        )
        rise = f"would rise by about {format_percent(fraction, 1)}"
        if estimate and not estimate.reviewed_fraction:
            rise += f", or {_format_mwp(fraction * estimate.mwp)} MWp"
        reviewed = "would gain only these panels themselves"
        effect = _describe_effect(estimate, f"{rise}, since the labels calibrate it", reviewed)
    return _build_finding(headline, meaning, effect, suspects, compared, mwp)


def build_land_cover_finding(
    non_roofs: int, checked: int, noun: str, mwp: float | None, estimate: CurrentEstimate | None
) -> Finding:
    """Report `non_roofs` of `checked` features; `noun` names those, such as "flagged roofs"."""
    headline = f"{non_roofs:,} of {checked:,} {noun} read as ground, not as buildings"
    meaning = effect = ""
    if mwp is None:
        meaning = "The MWp at stake is not known: that needs p_roofclf and roof_area_m2."
    elif non_roofs:
        headline += _format_affected_capacity(mwp)
        meaning = "That is what their Sentinel-2 scores put on them."
        effect = _describe_effect(estimate, "could be too high by up to that much")
    return _build_finding(headline, meaning, effect, non_roofs, checked, mwp)


def build_class_count_finding(counts: Mapping[str, int]) -> Finding:
    """Report the `counts` per class of a land-cover model that has no roof class."""
    listing = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    meaning = "No MWp at stake can be given, since the model has no class named roof."
    headline = f"The series read as {listing}"
    return _build_finding(headline, meaning, "", 0, sum(counts.values()), None)


@dataclass(frozen=True)
class Disagreement:
    """Roofs on which the aerial model contradicts the Sentinel-2 model in one direction."""

    roofs: int
    mwp: float


def build_aerial_finding(
    checked: int, no_pv: Disagreement, unflagged: Disagreement, estimate: CurrentEstimate | None
) -> Finding:
    """Report flagged roofs without detected panels (`no_pv`) and `unflagged` roofs with them."""
    roofs = no_pv.roofs + unflagged.roofs
    mwp = no_pv.mwp + unflagged.mwp
    headline = f"The aerial model disagrees on {roofs:,} of {checked:,} roofs"
    sentences = []
    effect = ""
    if no_pv.roofs:
        count = _format_count(no_pv.roofs, "flagged roof")
        sentences.append(
            f"The scores put {_format_mwp(no_pv.mwp)} MWp on {count} where it sees no panels."
        )
    if unflagged.roofs:
        sentences.append(
            f"It sees panels on {_format_count(unflagged.roofs, 'unflagged roof')}, which at the "
            f"usual size is {_format_mwp(unflagged.mwp)} MWp more than the scores put there."
        )
    if roofs:
        headline += _format_affected_capacity(mwp)
        sentences.append("Either model can be the one that is wrong.")
        advice = "already allows for wrong flags in both directions, so do not add or subtract this"
        effect = _describe_effect(estimate, advice)
    return _build_finding(headline, " ".join(sentences), effect, roofs, checked, mwp)


def build_unscored_aerial_finding(with_pv: int, checked: int) -> Finding:
    """Report detections on footprints that have no Sentinel-2 score to compare with."""
    headline = f"{with_pv:,} of {checked:,} roofs look like PV on aerial imagery"
    meaning = "The MWp at stake is not known: that needs p_roofclf, and either flagged or TRAINING."
    return _build_finding(headline, meaning, "", 0, checked, None)


def describe_change(changed: int, pixels: int) -> str:
    percent = format_percent(changed / pixels, 2)
    return f"{changed:,} of {pixels:,} pixels ({percent}) look different on the later date"


def describe_accuracy(tpr: float, fpr: float, positives: str, negatives: str) -> str:
    """State the true and false positive rates `tpr` and `fpr` in non-technical words."""
    digits = 2 if 0 < fpr < 0.01 else 0
    return (
        f"The model finds {format_percent(tpr)} of {positives}, and wrongly marks "
        f"{format_percent(fpr, digits)} of {negatives}"
    )


def _describe_effect(
    estimate: CurrentEstimate | None, from_quadrats: str, reviewed: str = _SCORES_ONLY
) -> str:
    """Apply the predicates `from_quadrats` and `reviewed` to those parts of `estimate`."""
    if estimate is None:
        return f"An estimate from quadrats alone {from_quadrats}. A reviewed total {reviewed}."
    total = f"{format_number(estimate.mwp)} MWp"
    if estimate.reviewed_fraction >= _FULLY_REVIEWED_FRACTION:
        return f"The total of {total} was measured by a review, and {reviewed}."
    if estimate.reviewed_fraction:
        return (
            f"The reviewed part of the {total} {reviewed}. The part from quadrats {from_quadrats}."
        )
    return f"The estimate of {total} {from_quadrats}. A reviewed total {reviewed}."


def _format_affected_capacity(mwp: float) -> str:
    return f": {_format_mwp(mwp)} MWp at stake"


def _format_mwp(mwp: float) -> str:
    """Format `mwp` to two significant digits, since these roofs are not measured."""
    return f"{Decimal(f'{mwp:.2g}'):,f}"


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _build_finding(
    headline: str, meaning: str, effect: str, suspects: int, checked: int, mwp: float | None
) -> Finding:
    return Finding(
        headline=headline,
        meaning=meaning,
        effect=effect,
        doubted_roofs=suspects,
        checked_roofs=checked,
        mwp_at_stake=mwp,
    )
