"""What the map shows of the current roof or block, and whether that may be rated. Without Qt."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import shapely

from .block_sweep import BlockSweep
from .prompts import Prompt
from .rating import Outlines
from .session import ReviewSession
from .shown_imagery import ImageryProblem, ShownImagery

_DEFAULT_VIEW_SIZE_PX = 650, 650
_SAME_EXTENT_RATIO = 0.95


class ViewState(ABC):
    """The imagery, its date, the view of a block and the prompt. `TracingState` extends it."""

    imagery_date: str
    sweep: BlockSweep

    def __init__(self, identify_imagery: Callable[[shapely.Geometry], ShownImagery]) -> None:
        self._identify_imagery = identify_imagery
        self.get_view_size: Callable[[], tuple[int, int]] = lambda: _DEFAULT_VIEW_SIZE_PX
        """Returns the width and height of the map in pixels."""
        self.session: ReviewSession | None = None
        self.load_count = 0
        """Incremented whenever a unit is loaded, so that a view knows when to zoom."""
        self.refusal_count = 0
        """Incremented whenever input is refused because of `shown_imagery`."""
        self.prompt = Prompt.NONE
        self.prompt_value: float | str = ""

    def update_imagery(self) -> None:
        """Read what the map shows over the unit and its outlines, and pass it to the session."""
        if not (session := self.session) or (unit := session.unit) is None:
            return
        geometry = shapely.GeometryCollection([unit.geometry, *self._list_outlines()])
        shown = self._retain_gap(self._identify_imagery(geometry), session.is_block)
        self.shown_imagery = shown
        if not (shown.problem or self.shows_baseline):
            is_edited = self.imagery_date != session.context.imagery.date
            session.set_shown_imagery(shown.name, shown.date)
            if not is_edited:
                self.imagery_date = session.context.imagery.date
        if self.prompt is Prompt.IMAGERY_REQUIRED and not shown.problem:
            self._set_prompt(Prompt.REPEAT_KEY)

    def apply_imagery_date(self) -> None:
        """Correct the date of the shown imagery to `imagery_date`; raise InputError if invalid."""
        session = self.session
        if session and self.imagery_date != session.context.imagery.date and self._check_imagery():
            session.set_imagery_date(self.imagery_date)
            self.imagery_date = session.context.imagery.date

    def move_view(self, step: int) -> None:
        """Move `step` views on. A view counts as seen only once it has shown imagery."""
        sweep = self.sweep
        if sweep.index == sweep.seen_count - 1 and not self._check_imagery():
            if step > 0:
                return
            sweep = replace(sweep, seen_count=sweep.seen_count - 1)
        self.sweep = sweep.move_by(step)

    def _reset_view(self) -> None:
        """Show the first view of the session's current unit, on the current imagery."""
        session = self.session
        self.shows_baseline = False
        self.imagery_date = session.context.imagery.date if session else ""
        """The capture date as typed."""
        self.shown_imagery = ShownImagery(problem=ImageryProblem.LOADING)
        self.sweep = BlockSweep()
        self._partial_views: set[tuple[int | None, bool]] = set()
        """The sweep index and `shows_baseline` of each view whose gap has been reported."""
        self._gap_extents: dict[tuple[int | None, bool], float] = {}
        """The `visible_fraction` at which each view opened with missing pixels, or else 0."""
        if session and (unit := session.unit) is not None:
            self.sweep = BlockSweep.from_unit(unit, self.get_view_size())
        if session and session.previous_rating:
            self.sweep = replace(self.sweep.mark_complete(), index=None)

    def _retain_gap(self, shown: ShownImagery, is_block: bool) -> ShownImagery:
        """Return `shown`, or missing pixels if the view's gap has only been zoomed off the map."""
        view = self.sweep.index if is_block else None, self.shows_baseline
        if shown.problem is ImageryProblem.MISSING_PIXELS:
            self._gap_extents.setdefault(view, shown.visible_fraction)
        elif not shown.problem:
            if shown.visible_fraction < _SAME_EXTENT_RATIO * self._gap_extents.get(view, 0):
                return ShownImagery(problem=ImageryProblem.MISSING_PIXELS)
            self._gap_extents[view] = 0
        return shown

    def _check_imagery(self) -> bool:
        """Return whether the map shows imagery that may be rated; otherwise prompt why not.

        Partial imagery is refused only once in each view, since its gap may be permanent.
        """
        self.update_imagery()
        view = self.sweep.index, self.shows_baseline
        if self.shown_imagery.problem:
            self.refusal_count += 1
            self._set_prompt(Prompt.IMAGERY_REQUIRED)
            return False
        if self.shown_imagery.is_partial and view not in self._partial_views:
            self._partial_views.add(view)
            self._set_prompt(Prompt.PARTIAL_IMAGERY)
            return False
        if self.prompt in (Prompt.REPEAT_KEY, Prompt.PARTIAL_IMAGERY):
            self._reset_prompt()
        return True

    def _set_prompt(self, prompt: Prompt, value: float | str = "") -> None:
        self.prompt = prompt
        self.prompt_value = value

    @abstractmethod
    def _list_outlines(self) -> Outlines:
        """Return the traced outlines, which need imagery as the unit does."""

    @abstractmethod
    def _reset_prompt(self) -> None:
        """Set the prompt that describes the outlines."""
