"""Division of a rating queue into gallery pages, most of which hold a roof with known panels."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np
import pandas as pd

from ..core.enums import UnitType
from ..labels.roof_attribution import MIN_PV_FRACTION, get_yard_m
from .gallery_layout import Size, fits_gallery
from .gallery_page import GalleryRoof, Page, lay_out_cells
from .panel_attribution import get_neighbours
from .rating import AUDIT_INDEX, RatingKey
from .rating_queue import RatingQueue

_PREPARED_KEY_COUNT = 120
_SPREAD_FIRST_COUNT = 36
"""The second looks that are due are spread among this many first looks."""
_MAX_OWN_VIEW_COUNT = 12
"""The most large roofs that are rated ahead of one page."""
_CHECK_ROOF_COUNT = 12
"""The number of known yeses that one queue offers as check roofs."""
_CHECK_REPEAT_LAG = 4
"""A check roof recurs only after this many further pages."""


@dataclass(frozen=True)
class GalleryQueue(RatingQueue):
    """A queue whose `keys` have their cells' geometry, which a worker computes.

    Roofs precede blocks, and `keys` lack the `repeated_keys` and `provisional_keys`.
    """

    roofs: Mapping[RatingKey, GalleryRoof] = field(default_factory=dict)
    """Blocks and audits have no entry."""
    check_roofs: Sequence[GalleryRoof] = ()

    @classmethod
    def from_queue(cls, queue: RatingQueue, refused_count: int = 0) -> GalleryQueue:
        """Prepare the start of `queue`, in which other reviewers claim `refused_count` keys."""
        units = queue.review.units.set_index("building_id")
        roof_ids = set(units.index[units.unit_type == UnitType.ROOF.value])
        all_keys = *queue.keys, *queue.later_keys
        first_keys = {*queue.repeated_keys, *queue.provisional_keys}
        paged = {key for key in all_keys if key[0] in roof_ids and key[1] != AUDIT_INDEX}
        keys = sorted((k for k in all_keys if k not in first_keys), key=lambda k: k not in paged)
        end = _PREPARED_KEY_COUNT + refused_count
        check_ids = sorted(queue.known_yes_ids & roof_ids - {key[0] for key in all_keys})
        check_ids = np.random.default_rng(len(queue.ratings)).permutation(check_ids).tolist()
        return cls(
            **vars(replace(queue, keys=tuple(keys[:end]), later_keys=tuple(keys[end:]))),
            roofs={key: _build_roof(queue, units, *key) for key in keys[:end] if key in paged},
            check_roofs=[_build_roof(queue, units, each) for each in check_ids[:_CHECK_ROOF_COUNT]],
        )


def _build_roof(
    queue: RatingQueue, units: pd.DataFrame, unit_id: str, rating_index: int = 0
) -> GalleryRoof:
    """Return the roof `unit_id` of `units`; without a `rating_index`, as a check roof."""
    unit = units.loc[unit_id]
    yard_m = get_yard_m(queue.review.label)
    is_control = unit.known_pv_m2 >= MIN_PV_FRACTION * unit.roof_area_m2
    return replace(
        GalleryRoof.from_outline(unit.geometry, list(get_neighbours(unit)), yard_m),
        unit_id=unit_id,
        key=(unit_id, rating_index) if rating_index else None,
        has_known_panels=bool(is_control if rating_index == 1 else unit_id in queue.known_yes_ids),
    )


class PagePlanner:
    def __init__(self, page_size: Size, quadrat_roofs: Sequence[GalleryRoof]) -> None:
        """`quadrat_roofs` have panels and are not in the sample. They are the preferred checks."""
        self.page_size = page_size
        self._quadrat_roofs = [replace(roof, has_known_panels=True) for roof in quadrat_roofs]
        self._last_use: dict[bytes, float] = {}
        """The number of the last page of each check roof, by its outline; infinite if missed."""
        self._page_count = 0

    def plan_page(
        self, queue: GalleryQueue, keys: Sequence[RatingKey], claim: Callable[[RatingKey], bool]
    ) -> Page:
        """Return a page from the start of `keys`, skipping those that `claim` refuses.

        Its first looks are consecutive in the random order, so storing it leaves no gap.
        """
        self._page_count += 1
        keys = _spread_keys(queue, keys)
        page = self._fill_page(queue, keys, claim, [])
        if not page.cells or any(cell.roof.has_known_panels for cell in page.cells):
            return page
        second_looks = (queue.roofs.get(key) for key in keys if key[1] > 1)
        unit_ids = {key[0] for key in keys}
        spares = [
            roof
            for roof in (*self._quadrat_roofs, *queue.check_roofs)
            if self._get_last_use(roof) < self._page_count - _CHECK_REPEAT_LAG
            and roof.unit_id not in unit_ids
        ]
        for roof in (*filter(None, second_looks), *sorted(spares, key=self._get_last_use)):
            is_check = roof.has_known_panels and fits_gallery(roof.extent_m, self.page_size)
            if is_check and (roof.key is None or claim(roof.key)):
                self._last_use[roof.outline.wkb] = self._page_count
                others = [key for key in keys if key != roof.key]
                checked = self._fill_page(queue, others, claim, [roof])
                return checked if checked.cell_keys else page
        return page

    def retire_check(self, roof: GalleryRoof) -> None:
        """Stop using a missed check `roof`, whose panels this imagery may not show."""
        self._last_use[roof.outline.wkb] = np.inf

    def _get_last_use(self, roof: GalleryRoof) -> float:
        return self._last_use.get(roof.outline.wkb, -np.inf)

    def _fill_page(
        self,
        queue: GalleryQueue,
        keys: Sequence[RatingKey],
        claim: Callable[[RatingKey], bool],
        roofs: list[GalleryRoof],
    ) -> Page:
        own_view_keys: list[RatingKey] = []
        remaining = deque(keys)
        while remaining and len(own_view_keys) < _MAX_OWN_VIEW_COUNT:
            roof = queue.roofs.get(key := remaining[0])
            if roof is None and (roofs or own_view_keys):
                break
            is_small = roof is not None and fits_gallery(roof.extent_m, self.page_size)
            if roof and is_small and lay_out_cells([*roofs, roof], self.page_size) is None:
                break
            if not claim(remaining.popleft()):
                continue
            if roof and is_small:
                roofs = [*roofs, roof]
            else:
                own_view_keys.append(key)
        cells = lay_out_cells(roofs, self.page_size) or ()
        return Page(cells, self.page_size, tuple(own_view_keys), is_full=bool(remaining))


def _spread_keys(queue: GalleryQueue, keys: Sequence[RatingKey]) -> list[RatingKey]:
    """Merge the next first looks, second looks at yeses and other ones, each evenly spaced."""
    first_counts = accumulate(key[1] == 1 for key in keys)
    groups: list[list[RatingKey]] = [[], [], []]
    later_keys = []
    for key, first_count in zip(keys, first_counts, strict=True):
        if key not in queue.roofs or (key[1] == 1 and first_count > _SPREAD_FIRST_COUNT):
            later_keys.append(key)
        else:
            groups[0 if key[1] == 1 else 1 + queue.roofs[key].has_known_panels].append(key)
    positions = {key: (i + 0.5) / len(group) for group in groups for i, key in enumerate(group)}
    return [*sorted(positions, key=positions.__getitem__), *later_keys]
