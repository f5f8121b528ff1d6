"""One reviewer's session: the position in their queue, and storing and undoing ratings."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timezone
from functools import lru_cache, partial
from pathlib import Path

import pandas as pd
import shapely

from ..core.enums import UnitType, Verdict
from ..core.errors import InputError
from ..events.model import Event, normalize_person_name
from ..storage.busy_timeout import DatabaseBusyError
from .assignments import match_reviewer
from .capture_dates import CaptureDates
from .clients.base import RatingContext
from .clients.dock import DockClient
from .drafts import DraftStore
from .gallery_page import Page
from .imagery_dates import RatingImagery
from .marks import MarkType, make_mark
from .panel_attribution import get_unit_type
from .rating import (
    AUDIT_INDEX,
    ORIGIN_FIELDS,
    PAGE_FIELDS,
    PROVISIONAL,
    Rating,
    RatingKey,
    is_second_look,
    make_event_key,
)
from .rating_queue import QueueType, RatingQueue, load_queue
from .repository import Review
from .review_progress import ReviewProgress
from .traces import Trace, Traces, decode_traces, to_traces
from .transaction import ReviewTransaction


class ReviewSession:
    """A session belongs to one thread. A worker may create it, and must then hand it over."""

    def __init__(
        self,
        directory: Path,
        reviewer: str,
        imagery: str,
        imagery_date: str,
        queue_type: QueueType = QueueType.OPEN,
        baseline_date: str = "",
    ) -> None:
        """`imagery` and `imagery_date` apply until `set_shown_imagery` is called."""
        if not reviewer.strip():
            raise InputError("Enter your name. Each verdict records it.")
        review = Review.open(directory)
        # A work package fixes the name: a second spelling would confirm its owner's own ratings.
        self.reviewer = " ".join(str(review.settings.package_owner or reviewer).split())
        self.imagery = RatingImagery(imagery, imagery_date, baseline_date).validate_dates()
        if queue_type is QueueType.UNMARKED and not self.imagery.baseline_date:
            raise InputError("Choose the earlier imagery, and enter its date.")
        if normalize_person_name(self.reviewer) in review.read_excluded():
            raise InputError(
                f"{self.reviewer} is excluded from this review, so new verdicts would not count. "
                "Let them back in on the Team tab first."
            )
        self.capture_dates = CaptureDates.read(review)
        self.date_corrections: dict[tuple[str, str], str] = {}
        """The dates that the reviewer typed, by the imagery's name and its recorded date."""
        self._shown_imagery = self.imagery.name, self.imagery.date
        self.queue_type = queue_type
        self.drafts = DraftStore(directory, self.reviewer)
        self.previous_rating: Rating | None = None
        """The reviewer's stored rating of the current unit, if they have gone back to it."""
        self._undo_stack: tuple[tuple[RatingKey, Event | None], ...] = ()
        """The key of each rating of this session, and the event that it superseded."""
        self._verdict_only: frozenset[RatingKey] = frozenset()
        self._marked_keys: frozenset[RatingKey] = frozenset()
        self._pending: deque[RatingKey] = deque()
        """The keys for the single view. The first is the current one."""
        self._change_count = 0
        """The number of ratings stored or undone since the last queue was requested."""
        self._unstored: Rating | None = None
        """The last rating that met a busy database."""
        store_pending_ratings(review, self.reviewer)
        self.queue = load_queue(directory, self.reviewer, queue_type)
        self.set_queue(self.queue)

    @property
    def review(self) -> Review:
        return self.queue.review

    @property
    def pending_count(self) -> int:
        return len(self._pending)

    @property
    def remaining_count(self) -> int:
        """The number of ratings that are left in the queue."""
        return len(self._list_upcoming_keys())

    @property
    def page(self) -> Page | None:
        """The gallery page that is current instead of a unit."""
        return None

    @property
    def rating_key(self) -> RatingKey | None:
        return self._pending[0] if self._pending else None

    @property
    def unit(self) -> pd.Series | None:
        """The current roof or block."""
        return self._get_unit(self._pending[0][0]) if self._pending else None

    @property
    def unit_type(self) -> UnitType:
        return UnitType.ROOF if (unit := self.unit) is None else get_unit_type(unit)

    @property
    def is_block(self) -> bool:
        return self.unit_type is not UnitType.ROOF

    @property
    def is_audit(self) -> bool:
        return bool(self._pending) and self._pending[0][1] == AUDIT_INDEX

    @property
    def is_rerating(self) -> bool:
        return bool(self._pending) and is_second_look(self._pending[0][1])

    @property
    def is_marked(self) -> bool:
        """Whether the reviewer marked panels on the current roof in the gallery."""
        return self.rating_key in self._marked_keys

    @property
    def is_asked_again(self) -> bool:
        """Whether the reviewer marked the current unit with new panels that were not found."""
        return self.rating_key in self.queue.repeated_keys

    @property
    def needs_traces(self) -> bool:
        """Whether the current rating is a measurement. A second look is only a verdict."""
        if rating := self.previous_rating:
            return bool(rating.panels or rating.estimates) or not self.is_rerating
        return self.rating_key is not None and self.rating_key not in self._verdict_only

    @property
    def can_be_mapped(self) -> bool:
        """Whether the panel layer may replace traces. An audit must be independent of it."""
        return self.needs_traces and not self.is_audit

    @property
    def context(self) -> RatingContext:
        """The context of the current rating. A reopened one keeps its capture date."""
        imagery = self.imagery
        if (rating := self.previous_rating) and rating.imagery == imagery.name:
            imagery = replace(imagery, date=rating.imagery_date or imagery.date)
        return RatingContext(self._units, self.review.label, self.reviewer, imagery)

    @property
    def needs_baseline(self) -> bool:
        """Whether the current unit's baseline is asked for. A revisit has it already."""
        if not (self.imagery.has_baseline and self.review.design.gives_total):
            return False
        return self.can_be_mapped and (unit := self.unit) is not None and pd.isna(unit.last_pv_m2)

    @property
    def initial_traces(self) -> Traces:
        """The current unit's existing traces, if only their baseline marks are missing."""
        key = self.rating_key
        return decode_traces(*self.queue.stored_traces.get(key[0], ("", ""))) if key else ()

    @property
    def model_context(self) -> str:
        """The current roof's score and flags. Empty in a capacity sample, which is rated blind."""
        roof = self.unit
        if roof is None or self.review.design.gives_total:
            return ""
        flags = [roof.get("sppi_agrees") and "SPPI", roof.get("osm_match") and "OSM"]
        parts = filter(None, [f"p = {roof.p_roofclf:.2f}", *flags, roof.get("reason")])
        return " · ".join(["", *parts])

    def list_upcoming_units(self) -> pd.DataFrame:
        """Return the current unit, and those that are likely to follow it."""
        unit_ids = dict.fromkeys(key[0] for key in self._list_upcoming_keys())
        return self._units.loc[list(unit_ids)].reset_index()

    def list_own_view_units(self, count: int) -> pd.DataFrame:
        """Return the next `count` units of the single view."""
        keys = self._list_own_view_keys()
        return self._units.loc[[key[0] for key in keys[:count]]].reset_index()

    def request_refill(self) -> Callable[[], RatingQueue] | None:
        """Return a function by which a worker loads the next queue; None if none is due."""
        if self._pending or self.queue_type.is_single_pass or not self._change_count:
            return None
        self._change_count = 0
        return partial(load_queue, self.review.directory, self.reviewer, self.queue_type)

    def refill_queue(self, queue: RatingQueue) -> None:
        """Continue with the `queue` of `request_refill`, unless the reviewer has gone back."""
        if self._pending:
            self._change_count += 1
        else:
            self.set_queue(queue)

    def set_queue(self, queue: RatingQueue) -> None:
        """Replace the pending ratings by those of `queue`, and claim the first."""
        with self._open_transaction() as transaction:
            self._adopt_queue(queue)
            self._pending = deque(queue.keys)
            self._claim_next(transaction)

    def set_shown_imagery(self, name: str, source_date: str) -> None:
        """Credit the current unit to the imagery `name`, at the unit's own capture date.

        `source_date` applies if `name` is not among the study's sources.
        """
        key = self.rating_key
        date = self._get_recorded_date(key[0], name, source_date) if key else source_date
        self._shown_imagery = name, date
        date = self.date_corrections.get(self._shown_imagery, date)
        self.imagery = replace(self.imagery, name=name, date=date)

    def set_imagery_date(self, text: str) -> None:
        """Correct the shown imagery's date wherever it recurs, or only in a reopened rating."""
        imagery = replace(self.imagery, date=text).validate_dates()
        if self.previous_rating:
            self.previous_rating = replace(
                self.previous_rating, imagery=imagery.name, imagery_date=imagery.date
            )
        else:
            self.imagery = imagery
            self.date_corrections[self._shown_imagery] = imagery.date

    def rate_unit(
        self,
        verdict: Verdict,
        note: str = "",
        panels: Sequence[Trace | shapely.Geometry] = (),
        baseline_panels: Sequence[Trace | shapely.Geometry] | None = None,
        is_mapped: bool = False,
        **text_inputs: str,
    ) -> None:
        """Store a rating of the current unit and advance. `DockClient` defines the arguments.

        On DatabaseBusyError the unit stays current, and the rating is kept in a file. Repeat the
        call; otherwise the end of this session, or the start of the next, stores it.
        """
        key = self._pending[0]
        text_inputs["note"] = note
        baseline = None if baseline_panels is None else to_traces(baseline_panels)
        client = DockClient(key, verdict, text_inputs, to_traces(panels), baseline, is_mapped)
        (rating,) = client.collect_ratings(self.context)
        if (previous := self.previous_rating) and previous.measured_from and not is_mapped:
            rating = _keep_measurement_origin(rating, previous)
        self._store_rating(rating)

    def mark_unit(self, mark_type: MarkType, note: str = "") -> None:
        """Mark the current unit as mapped in OpenStreetMap now, and advance as `rate_unit` does."""
        self.set_shown_imagery(*self._shown_imagery)
        rating = self.context.make_rating(self._pending[0], Verdict.MAPPED, note=note.strip())
        self._store_rating(make_mark(rating, mark_type, datetime.now(timezone.utc)))

    def _store_rating(self, rating: Rating) -> None:
        key = rating.key
        try:
            with self._open_transaction() as transaction:
                superseded = transaction.log.get_current(make_event_key(*key, self.reviewer))
                if superseded and _is_provisional(superseded):
                    rating = rating.copy_fields(Rating.from_value(superseded.value), PAGE_FIELDS)
                transaction.store_ratings([rating])
                self._undo_stack += ((key, superseded),)
                self._pending.popleft()
                self._count_change(key, is_stored=True)
                self._claim_next(transaction)
        except DatabaseBusyError:
            if rating != self._unstored:
                self.drafts.write_pending(rating)
                self._unstored = rating
            raise
        self._unstored = None
        self.drafts.delete_pending(key)
        self.previous_rating = None
        self.drafts.write_draft(key, None)

    def undo_rating(self) -> None:
        """Revert the last rating of this session, and return to its unit."""
        if not self._undo_stack:
            return
        with self._open_transaction(self.reviewer) as transaction:
            key, superseded = self._revert_last_rating(transaction)
            transaction.claim_roof(key, self.reviewer, only_if_unrated=False)
        is_correction = superseded and not _is_provisional(superseded)
        previous = Rating.from_value(superseded.value) if superseded and is_correction else None
        self._move_to_front(key, previous)

    def go_to_rank(self, rank: int) -> None:
        """Go to the unit numbered `rank`, to correct one's own rating or rate it out of order."""
        building_ids = self._units.index[self._units["rank"] == rank]
        if building_ids.empty:
            raise InputError(f"This review has no roof or block {rank}. Check the number.")
        own = self._read_own_ratings()
        if len(own := own[own.building_id == building_ids[0]]):
            self._reopen_rating(own.iloc[-1])
            return
        key = next((key for key in self._list_upcoming_keys() if key[0] == building_ids[0]), None)
        with self.review.open_transaction() as transaction:
            if not (key and transaction.claim_roof(key, self.reviewer, only_if_unrated=True)):
                name = self.context.describe_unit(building_ids[0])
                raise InputError(f"{name} is not in your queue, or is claimed. Go to another.")
        self._move_to_front(key, None)

    def go_to_previous(self) -> None:
        """Go back to the unit that this reviewer rated before the current one."""
        own = self._read_own_ratings()
        keys = list(zip(own.building_id, own.look, strict=True))
        reopened = self.previous_rating
        index = keys.index(reopened.key) if reopened and reopened.key in keys else len(keys)
        if index:
            self._reopen_rating(own.iloc[index - 1])

    def go_to_next(self) -> None:
        """Leave a reopened rating unchanged, and advance."""
        if self.previous_rating and self.rating_key == self.previous_rating.key:
            self._pending.popleft()
        self.previous_rating = None

    def close(self) -> None:
        end_session(self.review.directory, self.reviewer)

    @contextmanager
    def _open_transaction(self, author: str = "") -> Iterator[ReviewTransaction]:
        """Yield a transaction. If it fails, the session's attributes are rolled back with it."""
        attributes = vars(self) | {"_pending": self._pending.copy()}
        try:
            with self.review.open_transaction(author) as transaction:
                yield transaction
        except BaseException:
            vars(self).update(attributes)
            raise

    def _adopt_queue(self, queue: RatingQueue) -> None:
        self._units = queue.review.units.set_index("building_id")
        # Each key press reads the current row about 40 times, and a lookup takes 0.5 ms.
        self._get_unit: Callable[[str], pd.Series] = lru_cache(1)(self._units.loc.__getitem__)
        self._verdict_only |= queue.verdict_only
        self._marked_keys |= queue.marked_keys
        self.queue = queue
        self.progress = ReviewProgress.from_queue(queue)

    def _claim_next(self, transaction: ReviewTransaction) -> None:
        """Claim the first pending key, dropping those that other reviewers have taken."""
        transaction.release_claims(self.reviewer)
        while self._pending and not self._claim_key(transaction, self._pending[0]):
            self._pending.popleft()

    def _claim_key(self, transaction: ReviewTransaction, key: RatingKey) -> bool:
        return transaction.claim_roof(key, self.reviewer, not self.queue_type.is_single_pass)

    def _count_change(self, key: RatingKey, is_stored: bool) -> None:
        self._change_count += 1
        self.progress = self.progress.with_rating(key, is_stored)

    def _revert_last_rating(self, transaction: ReviewTransaction) -> tuple[RatingKey, Event | None]:
        """Revert the top entry of the undo stack, and return it."""
        key, superseded = self._undo_stack[-1]
        transaction.log.restore(make_event_key(*key, self.reviewer), superseded, "taken back")
        self._undo_stack = self._undo_stack[:-1]
        self._count_change(key, is_stored=superseded is not None)
        return key, superseded

    def _get_recorded_date(self, unit_id: str, imagery_name: str, source_date: str) -> str:
        if imagery_name and self.capture_dates.select_sources(imagery_name):
            return self.capture_dates.get_imagery(unit_id, imagery_name).date
        return source_date

    def _list_upcoming_keys(self) -> list[RatingKey]:
        return [*self._pending, *self.queue.later_keys]

    def _list_own_view_keys(self) -> list[RatingKey]:
        """Return the upcoming keys of the single view."""
        return self._list_upcoming_keys()

    def _read_own_ratings(self) -> pd.DataFrame:
        ratings = self.review.read_ratings(include_deferred=True)
        is_final = ratings.page_stage != PROVISIONAL
        return ratings[match_reviewer(ratings.reviewer, self.reviewer) & is_final]

    def _reopen_rating(self, row: pd.Series) -> None:
        rating = Rating.from_value(row.dropna().to_dict())
        self._move_to_front(rating.key, rating)

    def _move_to_front(self, key: RatingKey, previous_rating: Rating | None) -> None:
        self.go_to_next()
        # A re-rating of this unit may be queued only because of the rating that now changes.
        self._pending = deque([key, *(other for other in self._pending if other[0] != key[0])])
        self.previous_rating = previous_rating


def _is_provisional(event: Event) -> bool:
    return bool(event.value.get("page_stage") == PROVISIONAL)


def _keep_measurement_origin(rating: Rating, previous: Rating) -> Rating:
    """Return `rating`, as measured from the panel layer if it repeats the mapped `previous`."""
    if (rating.verdict, rating.panels) != (previous.verdict, previous.panels):
        return rating
    return rating.copy_fields(previous, ORIGIN_FIELDS)


def store_pending_ratings(review: Review, reviewer: str) -> None:
    """Store the ratings of `reviewer` that met a busy database, unless they have changed since."""
    drafts = DraftStore(review.directory, reviewer)
    for rating, timestamp in drafts.iter_pending():
        with review.open_transaction() as transaction:
            history = transaction.log.get_history(make_event_key(*rating.key, reviewer))
            if all(event.timestamp < timestamp for event in history):
                transaction.store_ratings([rating])
        drafts.write_draft(rating.key, None)
        drafts.delete_pending(rating.key)


def end_session(directory: Path, reviewer: str) -> None:
    """Store the pending ratings of `reviewer` in the review in `directory`; release their claim."""
    review = Review.open(directory)
    store_pending_ratings(review, reviewer)
    with review.open_transaction() as transaction:
        transaction.release_claims(reviewer)
