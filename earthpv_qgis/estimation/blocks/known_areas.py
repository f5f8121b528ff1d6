"""Known PV as the block estimators see it: panel area on and off the footprints."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import shapely

from ...core.arrays import BoolArray, FloatArray, GeometryArray, IndexArray, safe_divide
from ...survey.frame_coverage import get_square_keys

if TYPE_CHECKING:
    from ...survey.sampling_frame import KnownPv


@dataclass(frozen=True)
class KnownAreas:
    """Known installations, with their panel area on and off the footprints."""

    geometry: GeometryArray
    square: IndexArray
    on_m2: FloatArray
    off_m2: FloatArray
    """For a ground site, the panel area that has the site's capacity."""

    @classmethod
    def select(cls, known: KnownPv, site_cover: float, mask: BoolArray | slice) -> KnownAreas:
        """Return the installations of `known` in `mask`; `site_cover` is panel m² per site m²."""
        square = get_square_keys(np.column_stack([known.lon, known.lat] * 2))
        on_m2 = known.panels_m2 * known.has_roof
        off_m2 = known.panels_m2 - on_m2 + site_cover * known.site_m2
        return cls(known.geometry[mask], square[mask], on_m2[mask], off_m2[mask])

    def __add__(self, other: KnownAreas) -> KnownAreas:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return KnownAreas(*map(np.concatenate, pairs))

    def clip(self, shapes: GeometryArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the m² in `shapes` on and off the footprints, and the latter's cover."""
        shape, known = shapely.STRtree(self.geometry).query(shapes, "intersects")
        area = shapely.area(self.geometry[known])
        overlap = area.copy()
        is_crossing = ~shapely.covers(shapes[shape], self.geometry[known])
        pairs = shapes[shape[is_crossing]], self.geometry[known[is_crossing]]
        overlap[is_crossing] = shapely.area(shapely.intersection(*pairs))
        fraction = safe_divide(overlap, area, 0)
        covered = safe_divide(overlap, shapely.area(shapes)[shape], 0) * (self.off_m2[known] > 0)
        values = fraction * self.on_m2[known], fraction * self.off_m2[known], covered
        on_m2, off_m2, covered = (np.bincount(shape, v, len(shapes)).astype(float) for v in values)
        return on_m2, off_m2, covered

    def sum_by_square(self, square_keys: IndexArray) -> FloatArray:
        """Return the panel area on and off the footprints, as two rows over `square_keys`."""
        sums = pd.DataFrame({"on": self.on_m2, "off": self.off_m2}).groupby(self.square).sum()
        return sums.reindex(square_keys, fill_value=0).to_numpy(float).T
