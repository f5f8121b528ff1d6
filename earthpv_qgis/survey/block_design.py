"""The measure of size of blocks, and the design weights of a multi-wave block sample.

The measure of size is a mixture. Each component is an indicator of PV that is scaled to a fixed
fraction of the total, so that the sample is spread over all of them whatever their units.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import shapely
from scipy.ndimage import gaussian_filter

from ..core.arrays import BoolArray, FloatArray, GeometryArray, safe_divide
from ..core.enums import UnitType
from ..geometry.cells import get_cell_box
from ..geometry.footprints import get_representative_points
from .block_frame import BlockFrame, BlockGrid
from .frame_coverage import get_square_keys
from .sampling_design import (
    combine_wave_weights,
    compute_wave_fractions,
    compute_wave_weights,
    find_census_waves,
    predict_pv_probability,
)
from .schema import BaselineSchema

_NEIGHBOURHOOD_M = 250.0
"""The standard deviation of the kernel that measures nearness to buildings."""
_AREA_EXPONENT = 0.7
"""Between the roots for independent roofs (0.5) and for roofs that adopt PV together (1)."""
_POINT_M2 = 100.0
"""The panel area that a mapped point or a candidate point is assumed to have."""
_MAX_KNOWN_FRACTION = 0.4
"""The most of the measure of size that goes to mapped PV and candidates."""


@dataclass(frozen=True)
class _Mixture:
    roof_fractions: tuple[float, float, float]
    """The relative parts of the three components that `_compute_roof_components` returns."""
    floor: float
    """The floor's fraction if every block has a building. It grows as fewer have one."""
    max_floor: float
    pv_fraction: float
    """The expected PV of this type of unit, as a fraction of the PV predicted on the roofs."""


_MIXTURES = {
    UnitType.BLOCK: _Mixture((0.41, 0.555, 0.035), floor=0.15, max_floor=0.25, pv_fraction=1),
    UnitType.OFF_FOOTPRINT: _Mixture((0.25, 0.45, 0.3), floor=0.15, max_floor=0.5, pv_fraction=0.2),
}


@dataclass(frozen=True)
class CellRoofSummary:
    """What the measure of size needs of the roofs of one cell, one array element each."""

    bounds: FloatArray
    area_m2: FloatArray
    score: FloatArray
    array_m2: FloatArray
    """The panel area that the roof has, if it has any."""


@dataclass(frozen=True)
class SizeComponents:
    """The components of the measure of size of one cell's blocks, before they are scaled."""

    grid: BlockGrid
    land_m2: FloatArray
    known_m2: FloatArray | None
    """The area of mapped PV and candidates; None if the cell has none."""
    from_roofs: FloatArray | None
    """Three components along the first axis; None if the cell has no roofs."""
    predicted_m2: float
    built_land_m2: float
    """The land of the blocks that hold a roof."""

    @classmethod
    def compute(
        cls,
        unit_type: UnitType,
        grid: BlockGrid,
        part: shapely.Geometry | None,
        roofs: CellRoofSummary,
        known_pv: GeometryArray,
    ) -> SizeComponents:
        """Compute the components over `part` of the cell, which is None for all of it."""
        coverage = 1.0 if part is None else grid.compute_coverage(np.array([part]))
        land_m2 = np.broadcast_to(coverage * grid.block_m2, grid.shape)
        known_m2 = None
        if len(known_pv):
            known_m2 = _sum_known_pv(unit_type, grid, known_pv, roofs.bounds) * (land_m2 > 0)
        if not len(roofs.bounds):
            return cls(grid, land_m2, known_m2, None, 0, 0)
        probability = predict_pv_probability(roofs.area_m2, roofs.score)
        relative_rate = probability / predict_pv_probability(roofs.area_m2, np.nan)
        predicted = probability * roofs.array_m2
        sums = grid.sum_over_boxes(
            roofs.bounds, roofs.area_m2, roofs.area_m2 * relative_rate, predicted * roofs.array_m2
        )
        components = _compute_roof_components(unit_type, grid, coverage, sums) * (land_m2 > 0)
        built_m2 = land_m2[sums[0] > 0].sum()
        return cls(grid, land_m2, known_m2, components.astype("f4"), predicted.sum(), built_m2)

    def compute_totals(self) -> FloatArray:
        """Return the sums of land, known PV and the three roof components."""
        known = 0 if self.known_m2 is None else self.known_m2.sum()
        roofs = np.zeros(3) if self.from_roofs is None else self.from_roofs.sum((1, 2), float)
        return np.array([self.land_m2.sum(), known, *roofs])

    def compute_size(self, factors: FloatArray) -> FloatArray:
        """Return each block's measure of size, given the result of `compute_mixture_factors`."""
        size = factors[0] * self.land_m2
        if self.known_m2 is not None:
            size += factors[1] * self.known_m2
        if self.from_roofs is not None:
            size += np.einsum("c,cij->ij", factors[2:], self.from_roofs)
        return size


def _compute_roof_components(
    unit_type: UnitType, grid: BlockGrid, coverage: FloatArray | float, sums: FloatArray
) -> FloatArray:
    """Return three indicators of PV per block, from the three `sums` over its roofs.

    These are the roof area, that area weighted by relative score, and the second moment of the PV.
    The optimal probability is proportional to the root mean square of a block's PV, hence the
    roots. Off the footprints, PV is found beside large roofs, in the gaps of built-up land where
    buildings or whole estates may be missing, and around settlements.
    """
    roof_m2, weighted_m2, second_moment = np.maximum(sums, 0)
    sigma = _NEIGHBOURHOOD_M / np.sqrt(grid.block_m2.mean())

    def compute_nearness(scale: float) -> FloatArray:
        return np.sqrt(gaussian_filter(roof_m2, scale * sigma)) * coverage

    if unit_type is UnitType.BLOCK:
        return np.array([np.sqrt(second_moment), weighted_m2**_AREA_EXPONENT, compute_nearness(1)])
    gap = np.maximum(compute_nearness(2) - np.sqrt(roof_m2 * coverage), 0)
    return np.array([np.sqrt(second_moment), gap, compute_nearness(3)])


def _sum_known_pv(
    unit_type: UnitType, grid: BlockGrid, known_pv: GeometryArray, roof_bounds: FloatArray
) -> FloatArray:
    """Return the area of `known_pv` per block. The check leaves out what lies on a roof."""
    lon, lat = get_representative_points(known_pv)
    if unit_type is UnitType.OFF_FOOTPRINT and len(roof_bounds):
        roof_tree = shapely.STRtree(shapely.box(*roof_bounds.T))
        is_off = ~np.isin(np.arange(len(lon)), roof_tree.query(shapely.points(lon, lat))[0])
        known_pv, lon, lat = known_pv[is_off], lon[is_off], lat[is_off]
    is_point = shapely.area(known_pv) == 0
    points = np.column_stack([lon, lat, lon, lat])[is_point]
    known_m2 = grid.sum_over_boxes(points, np.full(len(points), _POINT_M2))[0]
    polygons = known_pv[~is_point]
    box = shapely.box(*get_cell_box(grid.cell))
    is_crossing = ~shapely.covers(box, shapely.envelope(polygons))
    polygons[is_crossing] = shapely.intersection(polygons[is_crossing], box)
    return known_m2 + grid.compute_coverage(polygons) * grid.block_m2


def compute_mixture_factors(unit_type: UnitType, cells: Sequence[SizeComponents]) -> FloatArray:
    """Return the factor of each component, such that the sizes sum to the land in km²."""
    mixture = _MIXTURES[unit_type]
    totals = np.sum([cell.compute_totals() for cell in cells], axis=0)
    land_m2, known_m2 = totals[:2]
    built_fraction = sum(cell.built_land_m2 for cell in cells) / land_m2
    floor = min(safe_divide(mixture.floor, built_fraction, 1), mixture.max_floor)
    expected_m2 = mixture.pv_fraction * sum(cell.predicted_m2 for cell in cells)
    known = min(safe_divide(known_m2, known_m2 + expected_m2, 0), _MAX_KNOWN_FRACTION)
    roofs = np.multiply(mixture.roof_fractions, (1 - floor) * (1 - known))
    fractions = np.array([floor * (1 - known), known, *roofs]) * (totals > 0)
    return safe_divide(fractions / fractions.sum() * land_m2 / 1e6, totals, 0)


class BlockWeightSchema(BaselineSchema):
    """The design weights of blocks. This is the table `CombinedSample.blocks`."""

    weight: float  # The blocks of one `unit_type` together estimate the total of their frames.
    self_weight: float  # The weight of a certainty unit here: below 1 beside an independent sample.
    square: int  # The key of the block's 1 km square.


def add_block_weights(
    blocks: pd.DataFrame, frames: Sequence[BlockFrame], follows: BoolArray
) -> pd.DataFrame:
    """Add the `BlockWeightSchema` columns to the screened `blocks`, whose `wave` indexes `frames`.

    `follows[a, b]` is True if wave a was drawn from the land that wave b left. Wave a then takes
    the total of b's blocks from those that were rated. Other waves are independent estimates.
    """
    weights: FloatArray = np.zeros((2, len(blocks)))
    if len(blocks):
        weights = _compute_weights(blocks, frames, follows)
        # Independently drawn reviews can share blocks.
        is_weighted = weights[0] > 0
        shared = pd.DataFrame(weights.T, blocks.building_id.to_numpy())[is_weighted]
        totals = shared.groupby(level=0).transform("sum").to_numpy()
        weights[:, is_weighted] = totals.T * ~shared.index.duplicated()
    square = get_square_keys(shapely.bounds(blocks.geometry.to_numpy()))
    return BlockWeightSchema.add_to(
        blocks, weight=weights[0], self_weight=weights[1], square=square
    )


def _compute_weights(
    blocks: pd.DataFrame, frames: Sequence[BlockFrame], follows: BoolArray
) -> FloatArray:
    """Return `weight` and `self_weight` as two rows, before shared blocks are merged."""
    wave = blocks.wave.to_numpy()
    coverage = np.arange(len(frames))[:, None] == wave
    if len(frames) > 1:
        types = np.array([frame.unit_type.value for frame in frames])
        points = get_representative_points(blocks.geometry.to_numpy())
        coverage |= [shapely.intersects_xy(frame.area, *points) for frame in frames]
        coverage &= types[:, None] == types[wave]
    land_m2 = np.array([frame.squares.land_m2.sum() for frame in frames])
    is_census = find_census_waves(blocks, follows)
    # Of several censuses the largest applies, since the blocks of another straddle its border.
    census_m2 = coverage * (is_census * land_m2)[:, None]
    coverage &= ~is_census[:, None] | (np.arange(len(frames))[:, None] == census_m2.argmax(axis=0))
    density = np.bincount(wave, blocks.is_included, len(frames)) / land_m2
    fraction = compute_wave_fractions(coverage * density[:, None], is_census)
    wave_weight = compute_wave_weights(blocks)
    carried = wave_weight * blocks.inclusion_probability.to_numpy()
    weight = combine_wave_weights(blocks, wave_weight, carried, fraction, follows)
    is_independent = ~(follows | follows.T | np.eye(len(frames), dtype=bool))
    self_weight = np.round(1 - (fraction * is_independent[:, wave]).sum(axis=0), 12)
    return np.array([blocks.is_included.to_numpy() * weight, self_weight])
