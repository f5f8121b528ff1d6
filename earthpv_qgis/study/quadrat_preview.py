"""Building counts in a shape, fast enough to update while it is drawn."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from threading import Lock

import numpy as np
import shapely

from ..classifier.applicability import DensityRange
from ..core.arrays import FloatArray, group_indices
from ..core.progress import SILENT
from ..geometry.cells import get_cell_box, get_cell_key, list_cells_in_box
from ..geometry.geodesy import compute_area_m2
from ..labels.declarations import StudyQuadrat
from ..labels.quadrats import MAX_QUADRAT_KM2
from ..storage.footprint_reader import iter_roof_centres
from ..storage.vector_layers import Layer

_SLIVER_FRACTION = 1e-4
"""An overlap below this fraction of a boundary's area is only a shared edge."""


class BuildingCounter:
    """Counts the building centres of a layer in shapes, caching each cell that it reads."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._cells: dict[int, list[FloatArray]] = {}
        self._lock = Lock()

    def count_buildings(self, shapes: Sequence[shapely.Geometry]) -> list[int]:
        with self._lock:
            self._load_cells({key for shape in shapes for key in list_cells_in_box(shape.bounds)})
            return [self._count_points(copy(shape)) for shape in shapes]

    def _load_cells(self, keys: set[int]) -> None:
        loaded: dict[int, list[FloatArray]] = {key: [] for key in keys - set(self._cells)}
        if not loaded:
            return
        boxes = np.array([get_cell_box(key) for key in loaded])
        for points in iter_roof_centres(self._layer, boxes, SILENT):
            for key, rows in group_indices(get_cell_key(*points)):
                if key in loaded:
                    loaded[key].append(points[:, rows])
        self._cells |= loaded

    def _count_points(self, shape: shapely.Geometry) -> int:
        shapely.prepare(shape)  # on a copy, since a prepared geometry is not thread-safe
        arrays = (points for key in list_cells_in_box(shape.bounds) for points in self._cells[key])
        return sum(int(shapely.contains_xy(shape, *points).sum()) for points in arrays)


@dataclass(frozen=True)
class QuadratPreview:
    """The statistics of a boundary before it is added as a quadrat."""

    area_km2: float
    building_count: int | None
    overlaps: list[str]
    widens_domain: bool
    """Whether its density lies outside the range of the training quadrats."""

    @classmethod
    def from_boundary(
        cls,
        boundary: shapely.Geometry,
        quadrats: list[StudyQuadrat],
        counter: BuildingCounter | None,
    ) -> "QuadratPreview":
        boundary = shapely.make_valid(boundary)
        area = float(compute_area_m2(boundary)) / 1e6
        overlaps = [
            quadrat.name
            for quadrat in quadrats
            if quadrat.boundary.intersection(boundary).area > _SLIVER_FRACTION * boundary.area
        ]
        can_be_quadrat = area > 0 and compute_area_m2(boundary.envelope) <= MAX_QUADRAT_KM2 * 1e6
        if counter is None or not can_be_quadrat:
            return cls(area, None, overlaps, False)
        training = [quadrat for quadrat in quadrats if quadrat.is_used_for_training]
        count, *counts = counter.count_buildings([boundary, *(q.boundary for q in training)])
        densities = [n / quadrat.area_km2 for n, quadrat in zip(counts, training, strict=True)]
        is_inside = densities and DensityRange.from_densities(densities).contains(count / area)
        return cls(area, count, overlaps, count > 0 and not is_inside)
