"""A page of the gallery, without Qt: its roofs, their cells, and the reviewer's marks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

import shapely

from ..core.arrays import Box
from ..events.store import generate_id
from ..geometry.geodesy import buffer_bounds
from .gallery_layout import CELL_MARGIN_M, Rect, Size, build_parcel, measure_extent_m, pack_cells
from .rating import RatingKey

CELL_LABELS = "1234567890CDEGHJKLOPRTVX"
"""The key that marks each cell. None of them stores a verdict in the single view."""


class CellMark(str, Enum):
    PANELS = "panels"
    DOUBT = "doubt"


@dataclass(frozen=True, eq=False)
class GalleryRoof:
    """What a cell shows. The geometries are in lon-lat."""

    outline: shapely.Geometry
    neighbours: tuple[shapely.Geometry, ...]
    parcel: shapely.Geometry
    extent_m: Size
    unit_id: str = ""
    """Empty for a roof that is not in the sample."""
    key: RatingKey | None = None
    """None for a check roof whose answer is not stored."""
    has_known_panels: bool = False

    @classmethod
    def from_outline(
        cls, outline: shapely.Geometry, neighbours: Sequence[shapely.Geometry], yard_m: float
    ) -> GalleryRoof:
        parcel = build_parcel(outline, tuple(neighbours), yard_m)
        return cls(outline, tuple(neighbours), parcel, measure_extent_m(parcel))

    @property
    def bounds(self) -> Box:
        west, south, east, north = buffer_bounds(self.parcel.bounds, CELL_MARGIN_M)
        return west, south, east, north


@dataclass(frozen=True, eq=False)
class Cell:
    roof: GalleryRoof
    rect: Rect
    label: str

    @property
    def metres_per_px(self) -> float:
        width_m, height_m = self.roof.extent_m
        return max(width_m / self.rect.width, height_m / self.rect.height)


@dataclass(frozen=True, eq=False)
class Page:
    cells: tuple[Cell, ...]
    """In reading order, which depends only on the roofs' extents."""
    size: Size
    own_view_keys: tuple[RatingKey, ...] = ()
    """The large roofs that lie among `cells` in the random order, or a block. They come first."""
    is_full: bool = False
    page_id: str = field(default_factory=generate_id)

    @property
    def cell_keys(self) -> list[RatingKey]:
        return [cell.roof.key for cell in self.cells if cell.roof.key]

    @property
    def keys(self) -> list[RatingKey]:
        return [*self.own_view_keys, *self.cell_keys]


def lay_out_cells(roofs: Sequence[GalleryRoof], page_size: Size) -> tuple[Cell, ...] | None:
    """Return the cells of `roofs` in reading order, or None if they do not fit one page."""
    rects = pack_cells([roof.extent_m for roof in roofs], page_size)
    if rects is None or len(roofs) > len(CELL_LABELS):
        return None
    order = sorted(range(len(roofs)), key=lambda index: (rects[index].y, rects[index].x))
    return tuple(
        Cell(roofs[i], rects[i], label) for i, label in zip(order, CELL_LABELS, strict=False)
    )


class PageMarks:
    """The marks on the roofs of one page, and their undo history."""

    def __init__(self, marks: Mapping[GalleryRoof, CellMark] | None = None) -> None:
        items = list((marks or {}).items())
        self._history = [dict(items[:count]) for count in range(len(items) + 1)]

    @property
    def by_roof(self) -> Mapping[GalleryRoof, CellMark]:
        return self._history[-1]

    def toggle_mark(self, roof: GalleryRoof, mark: CellMark | None = None) -> None:
        """Set `mark`, or remove it if it is set. Without `mark`, cycle: panels, doubt, none."""
        marks = dict(self.by_roof)
        previous = marks.pop(roof, None)
        if (mark := mark or (CellMark.DOUBT if previous else CellMark.PANELS)) is not previous:
            marks[roof] = mark
        self._history.append(marks)

    def undo_mark(self) -> bool:
        """Undo the last change, and return whether there was one."""
        if has_change := len(self._history) > 1:
            self._history.pop()
        return has_change
