"""Selection of the roofs and blocks that one reviewer should rate next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import compress, zip_longest
from pathlib import Path

import numpy as np
import pandas as pd

from ..core.enums import UnitType
from ..events.model import normalize_person_name
from .assignments import list_assignments, match_reviewer
from .audit import select_due_units
from .consensus import add_consensus, normalize_ratings
from .marks import is_deferred, is_missing_panels
from .rating import AUDIT_INDEX, PROVISIONAL, RatingKey
from .repository import Review
from .results import compute_consensus
from .sampling_design import get_anticipated_efficiencies

CHUNK_SIZE = 50
"""A queue ends after this many first ratings, so that the next one has their re-ratings."""
OWN_RERATING_LAG = 25
"""While first ratings remain, reviewers do not re-rate their own last this many units."""


class QueueType(str, Enum):
    OPEN = "open"
    """Unrated roofs and then blocks, interleaved with the re-ratings that are due."""
    BLOCKS = "blocks"
    """OPEN, without the roofs."""
    SECOND = "second"
    """Re-ratings, except those that another reviewer could give independently."""
    OWN = "own"
    """All re-ratings."""
    AUDIT = "audit"
    """The units of the audit that the reviewer did not measure."""
    UNTRACED = "untraced"
    """Positives without a panel area."""
    UNMARKED = "unmarked"
    """Positives without a baseline area."""
    ALL = "all"
    """All units that the reviewer has not rated."""

    @property
    def is_single_pass(self) -> bool:
        """Whether the queue lists units that may be rated already, and is never refilled."""
        return self in (QueueType.UNTRACED, QueueType.UNMARKED, QueueType.ALL)


@dataclass(frozen=True)
class RatingQueue:
    """A snapshot of a review and of one reviewer's pending ratings."""

    review: Review
    ratings: pd.DataFrame
    """All current ratings of `review`, audits and deferred ones included."""
    keys: tuple[RatingKey, ...]
    reserved_count: int = 0
    """The number of re-ratings, or of audits, that are left to other reviewers."""
    stored_traces: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """The existing traces that only lack their baseline marks, by building id."""
    later_keys: tuple[RatingKey, ...] = ()
    """The pending ratings after `keys`, which the next queue lists."""
    verdict_only: frozenset[RatingKey] = frozenset()
    """The keys at which a yes needs no trace."""
    audit_count: int = 0
    """The number of audits that are due in the review, from anyone."""
    repeated_keys: tuple[RatingKey, ...] = ()
    """The reviewer's marks whose new panels were not found. They are the first of `keys`."""
    provisional_keys: tuple[RatingKey, ...] = ()
    """The reviewer's gallery ratings whose own view is still due. They follow `repeated_keys`."""
    marked_keys: frozenset[RatingKey] = frozenset()
    """Those of `provisional_keys` that say yes."""
    known_yes_ids: frozenset[str] = frozenset()
    """The units with only yeses and a panel area, except those that the reviewer just rated."""


def load_queue(directory: Path, reviewer: str, queue_type: QueueType) -> RatingQueue:
    """Return the ratings of `queue_type` that are assigned to `reviewer`, or else to nobody.

    It opens the review anew and shares no object with its caller, so a worker thread can run it.
    """
    review = Review.open(directory)
    stored = review.read_ratings(include_deferred=True)
    deferred = is_deferred(stored)
    all_ratings = stored[~deferred].reset_index(drop=True)
    # A work package lacks the sampling design, and so has no screening and no audit list.
    if review.is_work_package and not queue_type.is_single_pass:
        units = add_consensus(review.units, all_ratings)
    else:
        units = compute_consensus(review, all_ratings)
    ratings = normalize_ratings(all_ratings)
    is_own = ratings.person == normalize_person_name(reviewer)
    own_ratings = ratings[is_own]
    provisional = own_ratings[own_ratings.page_stage == PROVISIONAL]
    recent_ids = own_ratings.sort_values("at", kind="stable").building_id[-OWN_RERATING_LAG:]
    refuted_ids = ratings.building_id[(ratings.verdict == "no") | ratings.is_void]
    is_known_yes = (units.pv_m2 > 0) & ~units.building_id.isin([*refuted_ids, *recent_ids])
    known_yes_ids = frozenset(units.building_id[is_known_yes])
    void_first_ids = own_ratings.building_id[own_ratings.is_void & (own_ratings.look == 1)]
    ratings, is_own = ratings[~ratings.is_void], is_own[~ratings.is_void]
    is_whole_sample = review.design.gives_total and not review.is_work_package
    due_audits = select_due_units(units) if is_whole_sample else units[:0]
    # What a unit needs next depends on the measurement of its pending mark.
    deferred_ids = stored.building_id[deferred]
    units = units[~units.building_id.isin(deferred_ids)]
    due_audits = due_audits[~due_audits.building_id.isin(deferred_ids)]
    missing = stored[is_missing_panels(stored)]
    missing = missing[match_reviewer(missing.reviewer, reviewer)]
    is_due = (missing.look == AUDIT_INDEX) | (queue_type is not QueueType.AUDIT)
    repeated = tuple(_list_keys(missing.building_id[is_due], missing.look[is_due]))
    if queue_type.is_single_pass:
        keys, stored_traces = _select_single_pass(units, ratings, is_own, queue_type)
        return RatingQueue(
            review, stored, tuple(keys), stored_traces=stored_traces, known_yes_ids=known_yes_ids
        )
    assignments = list_assignments(review)
    assignments = assignments[~assignments.done]
    if queue_type is QueueType.BLOCKS:
        units = units[units.unit_type != UnitType.ROOF.value]
        assignments = assignments[assignments.building_id.isin(units.building_id)]
    own = assignments[match_reviewer(assignments.person, reviewer)]
    own_audits = _list_keys(own.building_id[own.look == AUDIT_INDEX], AUDIT_INDEX)
    if queue_type is QueueType.AUDIT:
        seen = all_ratings[match_reviewer(all_ratings.reviewer, reviewer)]
        seen = seen[seen.pv_m2.notna() | (seen.look == AUDIT_INDEX)]
        ids = due_audits.building_id[~due_audits.building_id.isin(seen.building_id)]
        keys = _list_keys(ids, AUDIT_INDEX) if is_whole_sample else own_audits
        reserved_count = len(due_audits) - len(ids)
        return RatingQueue(
            review,
            stored,
            (*repeated, *keys),
            reserved_count,
            audit_count=len(due_audits),
            repeated_keys=repeated,
        )

    is_open = queue_type in (QueueType.OPEN, QueueType.BLOCKS)
    others = assignments[assignments.look != AUDIT_INDEX]
    unassigned = units[~units.building_id.isin(others.building_id)]
    is_unanswered = (units.rating_count == 0) & units.building_id.isin(void_first_ids)
    if review.is_work_package:
        unassigned = units[is_unanswered]
    first_ids = own.building_id[own.look == 1]
    if own[own.look != AUDIT_INDEX].empty:
        first_ids = _sort_by_efficiency(unassigned[unassigned.verdict.isna()], units).building_id
    first = _list_keys(first_ids, 1) if is_open else []
    is_own_allowed = queue_type is QueueType.OWN or not (first and len(assignments))
    rerated = _select_reratings(unassigned, ratings, is_own, queue_type, is_own_allowed)
    reserved_count = int(unassigned.needs_rerating.sum() - rerated.needs_rerating.sum())
    rerated = rerated[~rerated.building_id.isin([*missing.building_id, *provisional.building_id])]
    if first:
        rerated = rerated[~rerated.building_id.isin(recent_ids) | (rerated.rating_count == 0)]
    assigned = own[own.look.between(2, AUDIT_INDEX - 1)]
    assigned_keys = _list_keys(assigned.building_id, assigned.look)
    reratings = assigned_keys + _list_keys(rerated.building_id, rerated.next_rating_index)
    # A work package lacks the ratings of others, so its re-ratings never ask for a trace.
    is_verdict_only = units.is_verdict_only | (review.is_work_package & ~is_unanswered)
    verdict_only_ids = set(units.building_id[is_verdict_only])
    keys = _interleave_keys(first, reratings) + (own_audits if is_open else [])
    is_chunked = is_whole_sample and len(first) > CHUNK_SIZE
    end = keys.index(first[CHUNK_SIZE]) if is_chunked else len(keys)
    provisional_keys = _list_keys(provisional.building_id, provisional.look)
    is_measured = provisional.building_id.isin(units.building_id[units.pv_m2.notna()])
    untraced = provisional[(provisional.look > 1) & (is_measured | review.is_work_package)]
    verdict_only = {key for key in reratings if key[0] in verdict_only_ids}
    return RatingQueue(
        review,
        stored,
        (*repeated, *provisional_keys, *keys[:end]),
        reserved_count,
        later_keys=tuple(keys[end:]),
        verdict_only=frozenset([*verdict_only, *_list_keys(untraced.building_id, untraced.look)]),
        audit_count=len(due_audits),
        repeated_keys=repeated,
        provisional_keys=tuple(provisional_keys),
        marked_keys=frozenset(compress(provisional_keys, provisional.verdict == "yes")),
        known_yes_ids=known_yes_ids,
    )


def _select_reratings(
    units: pd.DataFrame,
    ratings: pd.DataFrame,
    is_own: pd.Series,
    queue_type: QueueType,
    is_own_allowed: bool,
) -> pd.DataFrame:
    """Return the `units` that the author of the `is_own` ratings should rate again.

    Reviewers re-rate their own units only if `is_own_allowed`, and if no one else could.
    """
    is_new = ~units.building_id.isin(ratings.building_id[is_own])
    reviewer_count = units.building_id.map(ratings.groupby("building_id").person.nunique())
    is_rated_by_all = reviewer_count == ratings.person.nunique()
    may_rerate_own = is_own_allowed & (is_rated_by_all | (queue_type is QueueType.OWN))
    is_selected = units.needs_rerating & (is_new | may_rerate_own)
    is_selected |= is_new & (units.get("is_checkable", False) | units.get("needs_trace", False))
    return units[is_selected]


def _select_single_pass(
    units: pd.DataFrame, ratings: pd.DataFrame, is_own: pd.Series, queue_type: QueueType
) -> tuple[list[RatingKey], dict[str, tuple[str, str]]]:
    """Return the `keys` and `stored_traces` of a single-pass `RatingQueue`."""
    is_yes = units.verdict == "yes"
    masks = {
        QueueType.UNTRACED: is_yes & units.pv_m2.isna(),
        QueueType.UNMARKED: is_yes & pd.isna(units.get("baseline_m2", 0)),
        QueueType.ALL: ~units.building_id.isin(ratings.building_id[is_own]),
    }
    selected = _sort_by_efficiency(units[masks[queue_type]], units)
    stored_traces = {}
    if queue_type is QueueType.UNMARKED:
        # Hide others' traces where they could bias a pending re-rating, and prefer one's own.
        is_pending = ratings.building_id.isin(units.building_id[units.needs_rerating])
        traced = ratings[(ratings.panels + ratings.estimates != "") & (is_own | ~is_pending)]
        traced = traced.iloc[np.argsort(is_own[traced.index].to_numpy(), kind="stable")]
        stored_traces = {
            row.building_id: (row.panels, row.estimates) for row in traced.itertuples()
        }
    rating_index = selected.next_rating_index
    if queue_type is not QueueType.ALL:
        # Completing one's own positive corrects that rating, and is not a re-rating.
        own = ratings[is_own & (ratings.verdict == "yes")]
        own = own.sort_values("pv_m2", key=pd.notna, kind="stable").groupby("building_id").look
        rating_index = selected.building_id.map(own.last()).fillna(rating_index)
    return _list_keys(selected.building_id, rating_index), stored_traces


def _sort_by_efficiency(selected: pd.DataFrame, units: pd.DataFrame) -> pd.DataFrame:
    """Sort the `selected` rows of `units`: waves drawn with a model, other roofs, then blocks."""
    efficiency = pd.Series(get_anticipated_efficiencies(units), units.index)
    efficiency = efficiency.groupby([units.unit_type, units.wave]).transform("max")
    order = -efficiency.where(units.unit_type == UnitType.ROOF.value, 0)
    return selected.loc[order[selected.index].sort_values(kind="stable").index]


def _list_keys(ids: pd.Series, rating_index: pd.Series | int) -> list[RatingKey]:
    indices = np.broadcast_to(rating_index, len(ids)).astype(int).tolist()
    return list(zip(ids, indices, strict=True))


def _interleave_keys(first: Sequence[RatingKey], reratings: Sequence[RatingKey]) -> list[RatingKey]:
    """Alternate `first` ratings and `reratings`, and append the rest of the longer sequence."""
    return [key for pair in zip_longest(first, reratings) for key in pair if key]
