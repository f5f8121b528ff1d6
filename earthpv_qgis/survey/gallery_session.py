"""A review session that rates roofs page by page.

One transaction stores a whole page. A roof that still needs its own view gets a provisional rating
in it, such as a yes without an area, so no stop or crash leaves a gap that depends on the outcome.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import shapely

from ..core.enums import Verdict
from ..labels.roof_attribution import get_yard_m
from .drafts import Draft
from .gallery_layout import Size
from .gallery_page import Cell, CellMark, GalleryRoof, Page, PageMarks
from .page_planner import GalleryQueue, PagePlanner
from .rating import ON_PAGE, PROVISIONAL, Rating, RatingKey, make_event_key
from .rating_queue import QueueType, RatingQueue, load_queue
from .repository import Review
from .session import ReviewSession
from .shown_imagery import ImageryProblem, ShownImagery
from .transaction import ReviewTransaction

GALLERY_QUEUE_TYPES = QueueType.OPEN, QueueType.SECOND, QueueType.OWN, QueueType.ALL
_PLANNED_PAGE_COUNT = 2
"""The current page, and the one that is prefetched."""
_REFILL_KEY_COUNT = 24
"""The queue is reloaded after this many ratings, or once fewer keys are left to plan."""


@dataclass(frozen=True)
class _AnsweredPage:
    page: Page
    marks: Mapping[GalleryRoof, CellMark]
    undo_depth: int
    """The length of the undo stack before the page's ratings."""


class GallerySession(ReviewSession):
    """`page` is current while no unit is. Its large roofs precede it; its marked ones follow."""

    queue: GalleryQueue

    def __init__(
        self,
        directory: Path,
        reviewer: str,
        imagery: str,
        imagery_date: str,
        queue_type: QueueType,
        baseline_date: str,
        page_size: Size,
        quadrat_roofs: Sequence[tuple[shapely.Geometry, Sequence[shapely.Geometry]]] = (),
    ) -> None:
        """`page_size` is in pixels. `quadrat_roofs` are check roofs: outlines and neighbours."""
        yard_m = get_yard_m(Review.open(directory).label)
        check_roofs = [GalleryRoof.from_outline(*roof, yard_m) for roof in quadrat_roofs]
        self._planner = PagePlanner(page_size, check_roofs)
        self.planned_pages: tuple[Page, ...] = ()
        self._answered_pages: tuple[_AnsweredPage, ...] = ()
        self._refused_keys: frozenset[RatingKey] = frozenset()
        """The keys of this queue that other reviewers have claimed or rated."""
        self._marks: dict[str, PageMarks] = {}
        """By page id."""
        super().__init__(directory, reviewer, imagery, imagery_date, queue_type, baseline_date)
        self._saved_marks = self.drafts.read_marks()

    @property
    def page(self) -> Page | None:
        return None if self._pending else next(iter(self.planned_pages), None)

    @property
    def page_size(self) -> Size:
        return self._planner.page_size

    @property
    def marks(self) -> PageMarks:
        """The marks on the first of `planned_pages`."""
        page, saved = self.planned_pages[0], self._saved_marks
        roofs = [cell.roof for cell in page.cells]
        marks = {roof: saved[roof.key] for roof in roofs if roof.key and roof.key in saved}
        return self._marks.setdefault(page.page_id, PageMarks(marks))

    def toggle_mark(self, cell: Cell, mark: CellMark | None = None) -> None:
        """Apply `PageMarks.toggle_mark` to `cell` of the current page, and save the marks."""
        self.marks.toggle_mark(cell.roof, mark)
        self._save_marks(self.planned_pages[0], self.marks.by_roof)

    def answer_page(self, imagery: Sequence[ShownImagery]) -> None:
        """Store the current page, whose cells showed `imagery`; do nothing if one is loading.

        An unmarked cell is a no only if its imagery is complete and usable.
        """
        if not (page := self.page) or any(e.problem is ImageryProblem.LOADING for e in imagery):
            return
        marks = self.marks.by_roof
        cells = list(zip(page.cells, imagery, strict=True))
        missed = [
            cell.roof
            for cell, shown in cells
            if cell.roof.has_known_panels
            and _get_verdict(marks.get(cell.roof), shown) is Verdict.NO
            and not (cell.roof.key and cell.roof.key[1] > 1)  # `page_checks` finds these
        ]
        ratings = [
            replace(
                self._make_rating(key, marks.get(cell.roof), shown),
                page=page.page_id,
                page_mark_count=len(marks),
                page_miss_count=len(missed),
            )
            for cell, shown in cells
            if (key := cell.roof.key)
        ]
        with self._open_transaction() as transaction:
            transaction.store_ratings(ratings)
            self._answered_pages += (_AnsweredPage(page, marks, len(self._undo_stack)),)
            self.planned_pages = self.planned_pages[1:]
            for rating in ratings:
                self._undo_stack += ((rating.key, None),)
                self._count_change(rating.key, is_stored=True)
                self._marked_keys -= {rating.key}
                if rating.page_stage == PROVISIONAL:
                    self._pending.append(rating.key)
                    self._marked_keys |= {rating.key} if rating.verdict is Verdict.YES else set()
            self._claim_next(transaction)
        for roof in missed:
            self._planner.retire_check(roof)
        self._save_marks(page, {})

    def undo_on_page(self) -> None:
        """Undo the last mark; else the last page with its traced roofs, or the last rating."""
        if self.page and self.marks.undo_mark():
            self._save_marks(self.planned_pages[0], self.marks.by_roof)
        elif self._has_only_last_page_changed():
            self._undo_page()
        else:
            self.undo_rating()

    def undo_rating(self) -> None:
        """Revert the last rating of the single view, or the page that was stored since."""
        last = self._answered_pages[-1] if self._answered_pages else None
        if last and len(self._undo_stack) == last.undo_depth + len(last.page.cell_keys):
            self._undo_page()
        else:
            super().undo_rating()

    def set_page_size(self, page_size: Size) -> None:
        """Plan the pages again for `page_size` pixels. The roofs keep their marks."""
        self._planner.page_size = page_size
        with self._open_transaction() as transaction:
            self.planned_pages = ()
            self._plan_pages(transaction)

    def request_refill(self) -> Callable[[], RatingQueue] | None:
        is_short = len(self._list_unplanned_keys()) < _REFILL_KEY_COUNT
        is_due = is_short and bool(self._change_count or self.queue.later_keys)
        if not (is_due or self._change_count >= _REFILL_KEY_COUNT):
            return None
        self._change_count = 0
        arguments = self.review.directory, self.reviewer, self.queue_type
        return partial(_load_gallery_queue, *arguments, len(self._refused_keys))

    def refill_queue(self, queue: RatingQueue) -> None:
        self.set_queue(queue)

    def set_queue(self, queue: RatingQueue) -> None:
        """Plan further pages from `queue`. The current unit and page stay."""
        queue = queue if isinstance(queue, GalleryQueue) else GalleryQueue.from_queue(queue)
        with self._open_transaction() as transaction:
            self._adopt_queue(queue)
            self._refused_keys = frozenset()
            for key, _ in self._undo_stack:  # `queue` may be older than these ratings
                self.progress = self.progress.with_rating(key, is_stored=True)
            pages = self.planned_pages
            self.planned_pages = (*pages[:1], *(page for page in pages[1:] if page.is_full))
            if not pages:
                keys = self._select_unplanned((*queue.repeated_keys, *queue.provisional_keys))
                self._pending.extend(key for key in keys if self._claim_key(transaction, key))
            self._plan_pages(transaction)

    def _store_rating(self, rating: Rating) -> None:
        page = next(iter(self.planned_pages), None)
        if page and page.cells and rating.key in page.own_view_keys:
            rating = replace(rating, page=page.page_id)
        super()._store_rating(rating)

    def _make_rating(self, key: RatingKey, mark: CellMark | None, shown: ShownImagery) -> Rating:
        verdict = _get_verdict(mark, shown)
        is_final = verdict is Verdict.NO or (verdict is Verdict.YES and not self._is_traced(key))
        name, source_date = ("", "") if shown.problem else (shown.name, shown.date)
        date = self._get_recorded_date(key[0], name, source_date)
        return Rating(
            key[0],
            self.reviewer,
            verdict,
            imagery=name,
            imagery_date=self.date_corrections.get((name, date), date),
            look=key[1],
            page_stage=ON_PAGE if is_final else PROVISIONAL,
        )

    def _is_traced(self, key: RatingKey) -> bool:
        """Return whether a yes at `key` needs its panels' outlines."""
        return self.review.design.gives_total and key not in self._verdict_only

    def _save_marks(self, page: Page, marks: Mapping[GalleryRoof, CellMark]) -> None:
        page_keys = set(page.cell_keys)
        saved = {key: mark for key, mark in self._saved_marks.items() if key not in page_keys}
        saved |= {roof.key: mark for roof, mark in marks.items() if roof.key}
        if saved != self._saved_marks:
            self.drafts.write_marks(saved)
            self._saved_marks = saved

    def _has_only_last_page_changed(self) -> bool:
        """Return whether every rating since the last answered page is of one of its cells."""
        if not self._answered_pages:
            return False
        last = self._answered_pages[-1]
        return {key for key, _ in self._undo_stack[last.undo_depth :]} <= {*last.page.cell_keys}

    def _undo_page(self) -> None:
        """Remove the last page's ratings, after saving its marks, and its traces as drafts."""
        last = self._answered_pages[-1]
        self._save_marks(last.page, last.marks)
        with self._open_transaction(self.reviewer) as transaction:
            for key in last.page.cell_keys:
                event = transaction.log.get_current(make_event_key(*key, self.reviewer))
                if (
                    event
                    and (draft := Draft.from_rating(Rating.from_value(event.value))) != Draft()
                ):
                    self.drafts.write_draft(key, draft)
            while len(self._undo_stack) > last.undo_depth:
                self._revert_last_rating(transaction)
            transaction.update_projection()
            self._answered_pages = self._answered_pages[:-1]
            self.planned_pages = (last.page, *self.planned_pages)
            self._pending.clear()
            self.previous_rating = None
            self._claim_next(transaction)

    def _claim_next(self, transaction: ReviewTransaction) -> None:
        """Renew the claims on the pending roofs and the planned pages, and plan further pages."""
        super()._claim_next(transaction)
        for key in list(self._pending)[1:]:
            self._claim_key(transaction, key)
        unit_ids = {key[0] for key in self._pending}
        claim = self._make_claim_function(transaction)
        pages = []
        for page in self.planned_pages:
            kept = {key for key in page.keys if key[0] not in unit_ids and claim(key)}
            cells = tuple(cell for cell in page.cells if cell.roof.key in (None, *kept))
            pages.append(page if len(cells) == len(page.cells) else replace(page, cells=cells))
            unit_ids |= {key[0] for key in kept}
        self.planned_pages = tuple(pages)
        self._plan_pages(transaction)

    def _plan_pages(self, transaction: ReviewTransaction) -> None:
        """Fill `planned_pages`. If no unit is current, make the first page's next large roof so."""
        claim = self._make_claim_function(transaction)
        while True:
            pages = self.planned_pages
            if len(pages) < _PLANNED_PAGE_COUNT and (keys := self._list_unplanned_keys()):
                page = self._planner.plan_page(self.queue, keys, claim)
                self.planned_pages += (page,) if page.keys else ()
            elif self._pending or not pages:
                return
            elif key := next(filter(claim, pages[0].own_view_keys), None):
                self._pending.append(key)
            elif pages[0].cell_keys:
                return
            else:
                self.planned_pages = pages[1:]

    def _make_claim_function(self, transaction: ReviewTransaction) -> Callable[[RatingKey], bool]:
        stored_keys = {key for key, _ in self._undo_stack}

        def claim(key: RatingKey) -> bool:
            if key in stored_keys or key in self._refused_keys:
                return False
            if not (is_claimed := self._claim_key(transaction, key)):
                self._refused_keys |= {key}
            return is_claimed

        return claim

    def _list_unplanned_keys(self) -> list[RatingKey]:
        return self._select_unplanned(self.queue.keys)

    def _select_unplanned(self, keys: Sequence[RatingKey]) -> list[RatingKey]:
        """Return the open `keys` whose unit is neither pending nor on a planned page."""
        unit_ids = {key[0] for key in self._list_planned_keys()}
        closed_keys = self._refused_keys | {key for key, _ in self._undo_stack}
        return [key for key in keys if key[0] not in unit_ids and key not in closed_keys]

    def _list_planned_keys(self) -> list[RatingKey]:
        return [*self._pending, *(key for page in self.planned_pages for key in page.keys)]

    def _list_upcoming_keys(self) -> list[RatingKey]:
        keys = dict.fromkeys([*self._list_planned_keys(), *self.queue.keys, *self.queue.later_keys])
        closed_keys = self._refused_keys | {key for key, _ in self._undo_stack}
        return [key for key in keys if key in self._pending or key not in closed_keys]

    def _list_own_view_keys(self) -> list[RatingKey]:
        marks = self.marks.by_roof if self.page else {}
        opened = [
            roof.key
            for roof, mark in marks.items()
            if roof.key and (mark is CellMark.DOUBT or self._is_traced(roof.key))
        ]
        keys = {*self._pending, *(key for page in self.planned_pages for key in page.own_view_keys)}
        keys |= set(self.queue.keys) - self.queue.roofs.keys()
        return [*opened, *(key for key in self._list_upcoming_keys() if key in keys)]


def _get_verdict(mark: CellMark | None, shown: ShownImagery) -> Verdict:
    if shown.problem:
        return Verdict.NO_IMAGERY
    if mark is CellMark.PANELS:
        return Verdict.YES
    return Verdict.UNCLEAR if mark or shown.is_partial else Verdict.NO


def _load_gallery_queue(
    directory: Path, reviewer: str, queue_type: QueueType, refused_count: int
) -> GalleryQueue:
    return GalleryQueue.from_queue(load_queue(directory, reviewer, queue_type), refused_count)
