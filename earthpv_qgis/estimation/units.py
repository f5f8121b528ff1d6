"""Roofs reduced to sums by estimation unit, so that a country fits in memory."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import shapely
from scipy import sparse

from ..core.arrays import FloatArray, GeometryArray, IndexArray
from ..core.size_bins import SIZE_BINS
from ..geometry.cells import get_cell_box
from ..geometry.geodesy import buffer_bounds
from ..geometry.spatial_join import join_points_to_regions

if TYPE_CHECKING:
    from ..survey.sampling_frame import KnownPv

WHOLE_SQUARE = -1
"""The region index of a unit that is a whole square."""
MODELLED, SCORED, UNSCORED = range(3)
"""Strata of roofs: modelled by the quadrat calibration, otherwise scored, and unscored."""
BIN_COUNT = len(SIZE_BINS)
GROUP_COUNT = 3 * BIN_COUNT
"""A roof's model group is its stratum * BIN_COUNT + its size bin."""


@dataclass(frozen=True)
class Units:
    """Sums with a row for each estimation unit: a square, or its part in one region."""

    square: IndexArray
    region: IndexArray
    buildings: FloatArray
    no_imagery: FloatArray
    out_of_domain: FloatArray
    in_quadrats: FloatArray
    modelled: FloatArray
    """The number of roofs that the quadrat calibration estimates. The four above are counts too."""
    score_sum: FloatArray
    roof_m2: FloatArray
    scored_roof_m2: FloatArray
    calibrated_roof_m2: FloatArray
    """The quadrats' own roofs, and the scored roofs in their area of applicability."""
    known_on_roofs_m2: FloatArray
    """PV on and beside the buildings that the map or a candidate counts."""
    checkable_m2: FloatArray
    """The part of `known_on_roofs_m2` outside the quadrats, which a review measures again."""
    mapped_m2: FloatArray
    """Two columns: the module area, and the land area of ground sites."""
    candidates_m2: FloatArray
    ground_m2: FloatArray
    """The known module area on open ground."""
    traced_m2: FloatArray
    """The part of `ground_m2` and of `mapped_m2` that reviewers traced for sampled roofs."""
    roofless_m2: FloatArray
    """The known module area that is tagged as rooftop PV, and has no footprint."""
    predicted_m2: FloatArray
    """The predicted panel area by group, on the roofs whose PV is not known."""
    roof_variance: FloatArray
    """The model variance of the panel area behind `predicted_m2`, by group."""

    @classmethod
    def concatenate(cls, parts: list[Units]) -> Units:
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    def __len__(self) -> int:
        return len(self.square)

    @cached_property
    def square_rows(self) -> IndexArray:
        """The rows of the whole squares, which are in the order of their keys."""
        return np.flatnonzero(self.region == WHOLE_SQUARE)

    @cached_property
    def square_keys(self) -> IndexArray:
        return self.square[self.square_rows]

    @cached_property
    def square_index(self) -> IndexArray:
        """The index of each unit's square in `square_keys`."""
        return np.searchsorted(self.square_keys, self.square)

    @cached_property
    def square_indicator(self) -> sparse.csr_array:
        ones = np.ones(len(self)), (np.arange(len(self)), self.square_index)
        return sparse.csr_array(ones, (len(self), len(self.square_rows)))

    @cached_property
    def total_membership(self) -> sparse.csr_array:
        """The membership matrix of the whole area."""
        return self.build_membership(self.square_rows, np.zeros(len(self.square_rows), int), 1)

    @property
    def known_m2(self) -> FloatArray:
        return self.mapped_m2 + self.candidates_m2

    @property
    def known_on_footprints_m2(self) -> FloatArray:
        """The known module area that belongs to footprints, in the unit where it lies."""
        return (self.known_m2[:, 0] - self.ground_m2 - self.roofless_m2).clip(0)

    def scale_traced_pv(self, factor: float) -> Units:
        """Return these units with `traced_m2` multiplied by `factor`, in each sum that has it."""
        added_m2 = (factor - 1) * self.traced_m2
        return replace(
            self,
            mapped_m2=(self.mapped_m2 + np.outer(added_m2, [1, 0])).clip(0),
            ground_m2=self.ground_m2 + added_m2,
            traced_m2=self.traced_m2 + added_m2,
        )

    def sum_total(self, values: FloatArray) -> float:
        """Sum `values`, which have a row for each unit, over the whole area."""
        return float(values[self.square_rows].sum())

    def build_membership(self, rows: IndexArray, areas: IndexArray, count: int) -> sparse.csr_array:
        """Return the matrix that sums the units `rows` into their `areas`, of `count` in all."""
        return sparse.csr_array((np.ones(len(rows)), (areas, rows)), (count, len(self)))


@dataclass(frozen=True)
class AuxiliarySums:
    """Sums by estimation unit from the map before the draw, which cannot depend on the sample."""

    in_quadrats: FloatArray
    known_m2: FloatArray
    """As `Units.known_on_roofs_m2`. A quadrat that was already declared has its current labels."""
    checkable_m2: FloatArray
    predicted_m2: FloatArray
    """By group, with out-of-fold scores on the roofs that trained the model."""
    later_site_roof_m2: FloatArray
    """The area of the footprints in solar parks that were mapped after the draw."""

    @classmethod
    def concatenate(cls, parts: list[AuxiliarySums]) -> AuxiliarySums:
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))


@dataclass(frozen=True)
class SizeSums:
    """Sums over one cell, by size bin."""

    modelled_count: IndexArray
    score_sum: FloatArray
    mapped_on_roofs_m2: FloatArray
    modelled_m2: FloatArray
    """All PV on the modelled roofs, whether or not it is mapped."""
    known_m2: FloatArray
    """The part of `modelled_m2` that the map or a candidate already counts."""
    floor_known_m2: FloatArray
    scored_m2: FloatArray
    """The prediction on scored roofs, and what it would be without their scores."""

    @classmethod
    def stack(cls, cells: list[SizeSums]) -> SizeSums:
        """Stack `cells` along a new first axis."""
        return cls(*(np.array([getattr(c, f.name) for c in cells]) for f in fields(cls)))


@dataclass(frozen=True)
class Aggregates:
    """The sums from one pass over the cells."""

    units: Units
    cell_keys: IndexArray
    size_sums: SizeSums
    weighted_m2: FloatArray
    """See `QuadratCalibration.sum_weighted_area`."""
    sample_units: pd.DataFrame
    """`AuxiliarySchema` and the sample index `roof`, for each unit that contains a sampled roof."""
    at_draw: AuxiliarySums
    known: KnownPv
    """The installations that count, in all cells."""
    known_at_draw: KnownPv
    point_units: sparse.csr_array = field(default_factory=lambda: sparse.csr_array((0, 0)))
    """Units by the points that were given for aggregation; 1 where a unit contains a point."""
    aerial_units: pd.DataFrame | None = None
    """As `sample_units`, for the rows of `CombinedSample.aerial_roofs`; None if it has none."""

    def link_sampled_roofs(self, roofs: pd.Index) -> sparse.csr_array:
        """Return the matrix of units by `roofs`, which are indices in the sample."""
        links = self.sample_units[self.sample_units.roof.isin(roofs)]
        positions = links.unit.to_numpy(int), roofs.get_indexer(links.roof)
        return sparse.csr_array((np.ones(len(links)), positions), (len(self.units), len(roofs)))


def get_known_pv_columns(known: KnownPv) -> dict[str, FloatArray]:
    """Return the terms of `known` in each column of `Units` that sums installations."""
    areas = np.column_stack([known.panels_m2, known.site_m2])
    is_candidate = known.is_candidate[:, None]
    return {
        "mapped_m2": np.where(is_candidate, 0, areas),
        "candidates_m2": np.where(is_candidate, areas, 0),
        "ground_m2": np.where(known.on_ground, known.panels_m2, 0),
        "traced_m2": np.where(known.is_traced, known.panels_m2, 0),
        "roofless_m2": np.where(known.on_ground | known.has_roof, 0, known.panels_m2),
    }


class RegionIndex:
    """The regions of all sets, indexed consecutively. One more index per set is its outside."""

    def __init__(self, sets: list[dict[str, shapely.Geometry]]) -> None:
        self._tree = shapely.STRtree([shape for shapes in sets for shape in shapes.values()])
        shapely.prepare(self._tree.geometries)
        self._set_index = np.repeat(np.arange(len(sets)), [len(shapes) for shapes in sets])

    def clip_to_cell(self, key: int) -> CellRegions:
        """Clip the regions to cell `key`. Not thread-safe, because the geometries are prepared."""
        shapes = self._tree.geometries
        box = shapely.box(*buffer_bounds(get_cell_box(key), 1))
        indices = np.sort(self._tree.query(box))
        indices = indices[shapely.intersects(shapes[indices], box)]
        covers = shapely.covers(shapes[indices], box)
        parts = shapely.intersection(shapes[indices[~covers]], box)
        return CellRegions(indices[covers], indices[~covers], parts, self._set_index)


@dataclass(frozen=True)
class CellRegions:
    covering: IndexArray
    crossing: IndexArray
    parts: GeometryArray
    """The `crossing` regions, clipped to the cell."""
    set_index: IndexArray
    """The index of each region's set."""

    def join_points(self, lon: FloatArray, lat: FloatArray) -> tuple[IndexArray, IndexArray]:
        """Pair each point with each region that contains it, WHOLE_SQUARE and outsides included."""
        everywhere = np.append(WHOLE_SQUARE, self.covering)
        points: list[IndexArray] = [np.tile(np.arange(len(lon)), len(everywhere))]
        regions = [np.repeat(everywhere, len(lon))]
        point, part = join_points_to_regions(lon, lat, self.parts)
        points.append(point)
        regions.append(self.crossing[part])
        for set_index in np.setdiff1d(self.set_index, self.set_index[self.covering]):
            is_outside = np.ones(len(lon), bool)
            is_outside[point[self.set_index[self.crossing[part]] == set_index]] = False
            points.append(np.flatnonzero(is_outside))
            regions.append(np.full(is_outside.sum(), len(self.set_index) + set_index))
        return np.concatenate(points), np.concatenate(regions)
