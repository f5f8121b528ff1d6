"""The views in which a reviewer searches a block, at a scale that shows a small array."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import shapely

from ..core.enums import UnitType
from ..geometry.geodesy import LocalProjection
from .panel_attribution import get_unit_type

MAX_METRES_PER_PX = 0.3
"""At this scale an array of two modules is 7 pixels long."""
VIEW_MARGIN_M = 2
"""Shown around each view, so that adjoining views overlap."""
_MIN_VIEW_PX = 200


@dataclass(frozen=True)
class BlockSweep:
    """A position in `views`. Without any, the overview shows everything."""

    views: tuple[shapely.Geometry, ...] = ()
    index: int | None = None
    """The view that is shown; None for the overview."""
    seen_count: int = 0
    """The number of leading views that have been shown."""

    @classmethod
    def from_block(cls, block: shapely.Geometry, size_px: tuple[int, int]) -> BlockSweep:
        """Return the sweep of `block` on a map of `size_px`, at its first view."""
        views = _split_into_views(block, size_px)
        return cls(views).move_to_unseen() if len(views) > 1 else cls()

    @classmethod
    def from_unit(cls, unit: pd.Series, size_px: tuple[int, int]) -> BlockSweep:
        """Return the sweep of a block, or the optional close-ups of a roof.

        A roof opens on the overview, since a close-up can omit an array in its yard.
        """
        if get_unit_type(unit) is not UnitType.ROOF:
            return cls.from_block(unit.geometry, size_px)
        views = _split_into_views(unit.geometry, size_px)
        return cls(views if len(views) > 1 else (unit.geometry,)).mark_complete()

    @property
    def is_complete(self) -> bool:
        return self.seen_count == len(self.views)

    @property
    def view(self) -> shapely.Geometry | None:
        return None if self.index is None else self.views[self.index]

    def move_by(self, step: int) -> BlockSweep:
        """Move `step` views on, in a cycle that has the overview between the last and the first."""
        position = 0 if self.index is None else self.index + 1
        position = (position + step) % (len(self.views) + 1)
        if position > self.seen_count + 1:
            return self
        index = position - 1 if position else None
        return replace(self, index=index, seen_count=max(self.seen_count, position))

    def move_to_unseen(self) -> BlockSweep:
        return replace(self, index=self.seen_count, seen_count=self.seen_count + 1)

    def mark_complete(self) -> BlockSweep:
        return replace(self, seen_count=len(self.views))


def _split_into_views(
    unit: shapely.Geometry, size_px: tuple[int, int]
) -> tuple[shapely.Geometry, ...]:
    """Split `unit` into rows of alternating direction, so that each view adjoins the last."""
    width_m, height_m = np.maximum(size_px, _MIN_VIEW_PX) * MAX_METRES_PER_PX - 2 * VIEW_MARGIN_M
    projection = LocalProjection.from_box(unit.bounds)
    shape = projection.to_metres(unit)
    west, south, east, north = shape.bounds
    xs = np.linspace(west, east, int(np.ceil((east - west) / width_m)) + 1)
    ys = np.linspace(north, south, int(np.ceil((north - south) / height_m)) + 1)
    boxes = shapely.box(xs[None, :-1], ys[1:, None], xs[None, 1:], ys[:-1, None])
    boxes[1::2] = boxes[1::2, ::-1]
    is_used = shapely.intersects(boxes, shape) & ~shapely.touches(boxes, shape)
    return tuple(projection.to_lonlat(boxes[is_used]))
