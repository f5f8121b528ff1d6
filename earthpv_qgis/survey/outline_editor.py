"""The traces of one roof or block, their selection and their undo history. Without Qt."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import shapely

from ..core.enums import Mounting
from .area_estimates import Cover, PointGrid
from .rating import Outlines
from .traces import Presence, Trace, Traces, Transform, select_current


class OutlineEditor:
    """Each edit is one step of `undo`, and is dropped unless `is_valid` accepts its result."""

    def __init__(
        self, traces: Traces, history: Sequence[Traces], is_valid: Callable[[Traces], bool]
    ) -> None:
        self.traces = traces
        self.history = list(history)
        self._is_valid = is_valid
        self.is_on_baseline = False
        """Whether the edits apply to the traces on the baseline imagery."""
        self._selected = self._list_editable()[-1:]
        """The indices of the traces that `set_mounting` changes. Other edits take the last."""
        self.is_picked = False
        """Whether the reviewer selected the active trace, rather than just drew it."""
        self.is_marking = False
        """Whether clicks mark the points of the active trace."""
        self._marking_depth = 0
        """The length of `history` when the marking began."""

    @property
    def outlines(self) -> Outlines:
        """The outlines that can be edited on the imagery that is shown."""
        return [self.traces[index].outline for index in self._list_editable()]

    @property
    def selected(self) -> Traces:
        return tuple(self.traces[index] for index in self._selected)

    @property
    def active(self) -> Trace | None:
        """The trace that was picked or drawn last."""
        return self.traces[self._selected[-1]] if self._selected else None

    @property
    def previous_traces(self) -> Traces:
        """The result of `undo`. Without a history it lacks the last outline, or baseline mark."""
        if self.history:
            return self.history[-1]
        if editable := self._list_editable():
            return self.traces[: editable[-1]] + self.traces[editable[-1] + 1 :]
        return tuple(replace(each, presence=Presence.BOTH) for each in select_current(self.traces))

    def show_baseline(self, is_on_baseline: bool) -> None:
        self.is_on_baseline = is_on_baseline
        self._select(self._list_editable()[-1:])

    def set_traces(self, traces: Traces) -> bool:
        """Replace all traces; return False if that is rejected."""
        if not self._commit(traces):
            return False
        self._select(self._list_editable()[-1:])
        return True

    def add_traces(self, traces: Sequence[Trace]) -> None:
        presence = Presence.BASELINE_ONLY if self.is_on_baseline else Presence.BOTH
        count = len(self.traces)
        unclassified = [index for index in self._selected if not self.traces[index].mounting]
        if self._commit(self.traces + tuple(replace(each, presence=presence) for each in traces)):
            self._select([*unclassified, *range(count, len(self.traces))])

    def add_copies(self, outlines: Outlines) -> None:
        """Add `outlines` with the mounting and any cover of the active trace."""
        if active := self.active:
            cover = active.estimate if isinstance(active.estimate, Cover) else None
            if cover or not active.estimate:  # points say nothing about another outline
                self.add_traces([Trace(outline, active.mounting, cover) for outline in outlines])

    def pick_nearest(self, point: shapely.Point) -> None:
        """Select the outline nearest to `point`, or the smallest of those that contain it."""
        self._select(self._find_nearest(point, self._list_editable()))
        self.is_picked = bool(self._selected)

    def toggle_new(self, point: shapely.Point) -> None:
        """Mark the current outline nearest to `point` as new since the baseline, or as old."""
        current = select_current(self.traces)
        indices = [index for index, trace in enumerate(self.traces) if trace in current]
        for index in self._find_nearest(point, indices):
            is_new = self.traces[index].presence is Presence.NEW
            presence = Presence.BOTH if is_new else Presence.NEW
            self._replace_trace(index, replace(self.traces[index], presence=presence))

    def replace_outline(self, old: shapely.Geometry, new: shapely.Geometry) -> None:
        """Move or reshape the outline `old`. Its points stay where they are on the imagery."""
        for index in [i for i in self._list_editable() if self.traces[i].outline == old][-1:]:
            self._replace_trace(index, replace(self.traces[index], outline=new))
            self._select([index])
            self.is_picked = True

    def delete_active(self) -> None:
        for index in self._selected[-1:]:
            if self._commit(self.traces[:index] + self.traces[index + 1 :]):
                self._select([])

    def set_mounting(self, mounting: Mounting) -> None:
        """Give the selected outlines the class `mounting`, or remove it if all have it."""
        value = None if self.get_selected_mounting() is mounting else mounting
        self._commit(
            tuple(
                replace(trace, mounting=value) if index in self._selected else trace
                for index, trace in enumerate(self.traces)
            )
        )

    def get_selected_mounting(self) -> Mounting | None:
        classes = {trace.mounting for trace in self.selected}
        return classes.pop() if len(classes) == 1 else None

    def set_cover(self, fraction: float, roof: shapely.Geometry | None) -> None:
        """State the cover of the active outline; without any outline, that of `roof`."""
        self._set_estimate(lambda outline: Cover(fraction), roof)
        self.is_marking = False

    def toggle_marking(self, seed: int, roof: shapely.Geometry | None) -> None:
        """Start or cancel marking the points of the active outline, or without any, of `roof`.

        The grid depends on `seed` and the outline's position in the list, so a second try shows
        the same points, and nobody can choose among grids.
        """
        if self.is_marking:
            self.cancel_editing()
            return
        self._marking_depth = len(self.history)
        if not self._get_grid():
            rng = np.random.default_rng([seed, *(self._selected[-1:] or [len(self.traces)])])
            self._set_estimate(lambda outline: PointGrid.draw(outline, rng), roof)
        self.is_marking = bool(self._get_grid())

    def toggle_points(self, shape: shapely.Geometry) -> None:
        if (active := self.active) and (grid := self._get_grid()):
            grid = grid.toggle_points(active.outline, shape)
            self._replace_trace(self._selected[-1], replace(active, estimate=grid))

    def cancel_editing(self) -> None:
        """Deselect. Marking without any hit is undone, or it would set the outline's area to 0."""
        if self.is_marking and (grid := self._get_grid()) and not grid.hits:
            while len(self.history) > self._marking_depth:
                self.undo()
        self.deselect()

    def deselect(self) -> None:
        self.is_picked = self.is_marking = False

    def transform(self, function: Transform) -> None:
        """Apply `function` to all traces and their history. It is no step of `undo`."""
        moved = {trace: trace.transform(function) for trace in {*self.traces}.union(*self.history)}
        self.traces = tuple(moved[trace] for trace in self.traces)
        self.history = [tuple(moved[trace] for trace in step) for step in self.history]

    def undo(self) -> None:
        undone, self.traces = self.traces, self.previous_traces
        del self.history[-1:]
        editable = self._list_editable()
        restored = [index for index in editable if self.traces[index] not in undone]
        was_marking = self.is_marking
        self._select(restored or editable[-1:])
        self.is_marking = was_marking and bool(self._get_grid())

    def _list_editable(self) -> list[int]:
        return [
            index
            for index, trace in enumerate(self.traces)
            if (trace.presence is Presence.BASELINE_ONLY) == self.is_on_baseline
        ]

    def _find_nearest(self, point: shapely.Point, indices: list[int]) -> list[int]:
        outlines = {index: self.traces[index].outline for index in indices}
        return sorted(indices, key=lambda i: (outlines[i].distance(point), outlines[i].area))[:1]

    def _get_grid(self) -> PointGrid | None:
        estimate = self.active and self.active.estimate
        return estimate if isinstance(estimate, PointGrid) else None

    def _set_estimate(
        self,
        create: Callable[[shapely.Geometry], Cover | PointGrid],
        roof: shapely.Geometry | None,
    ) -> None:
        if active := self.active:
            self._replace_trace(
                self._selected[-1], replace(active, estimate=create(active.outline))
            )
        elif roof and not self.outlines:
            self.add_traces([Trace(roof, estimate=create(roof))])

    def _select(self, indices: list[int]) -> None:
        self._selected = indices
        self.deselect()

    def _replace_trace(self, index: int, trace: Trace) -> None:
        self._commit((*self.traces[:index], trace, *self.traces[index + 1 :]))

    def _commit(self, traces: Traces) -> bool:
        if not self._is_valid(traces):
            return False
        if traces != self.traces:
            self.history.append(self.traces)
            self.traces = traces
        return True
