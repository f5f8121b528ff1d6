"""Where the rated blocks, their arrays and the area's land lie, before the roofs are aggregated."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import shapely

from ...core.arrays import FloatArray, GeometryArray, group_indices, safe_divide
from ...core.enums import UnitType
from ...geometry.footprints import get_representative_points
from ...geometry.geodesy import compute_area_m2
from ...geometry.km_grid import SQUARE_KEYS_PER_CELL, get_square_boxes
from ...geometry.spatial_join import join_points_to_regions
from ...survey.block_frame import BlockFrame, BlockGrid, split_area_by_cell
from ...survey.frame_coverage import NEGLIGIBLE_UNDERCOVERAGE, get_square_keys
from ...survey.mapped_pv import read_pv_extent
from ...survey.schema import Schema
from ..prediction import predict_roofs
from ..quadrat_blocks import build_quadrat_blocks
from .estimator import BlockSource, explain_unusable_quadrats, explain_unusable_sample
from .footprint_changes import explain_changed_footprints

if TYPE_CHECKING:
    from ...survey.combined_sample import CombinedSample
    from ...survey.sampling_frame import SamplingFrame

_UNIT_TYPES = {BlockSource.BLOCKS: UnitType.BLOCK, BlockSource.CHECK: UnitType.OFF_FOOTPRINT}
_LAND_POINT_COUNT = 10_000
_LAND_SPACING_LIMITS_M = 20, 500
_MAX_UNCOVERED_FRACTION = 0.1
"""A square with more of its land outside a frame of blocks is not estimated from that frame."""


class ArraySchema(Schema):
    """The parts of each block's panel area. A block without outlines has one part: itself."""

    block: int  # The block's row.
    geometry: shapely.Geometry
    fraction: float  # The part of the block's panel area; the rest lies outside the area.
    is_traced: bool
    is_rough: bool  # Panels cover only a part of `geometry`.
    is_off_footprint: bool


@dataclass(frozen=True)
class SourceLayout:
    """The included blocks of one source."""

    source: BlockSource
    blocks: pd.DataFrame
    """The consensus, `weight` and `square` of each, and for drawn blocks their `auxiliary`."""
    arrays: pd.DataFrame
    """A table of `ArraySchema`."""
    frame_sizes: pd.Series | None
    """The total of `auxiliary` by covered square. None for quadrats, which cover all squares."""
    is_complete: bool
    """Whether the frame covers all of the area."""

    @property
    def points(self) -> FloatArray:
        """A point in each block, and then in each array, as rows of longitude and latitude."""
        shapes = np.concatenate([self.blocks.geometry, self.arrays.geometry])
        return np.column_stack(get_representative_points(shapes))


@dataclass(frozen=True)
class BlockLayout:
    sources: list[SourceLayout]
    """The sources that have enough ratings for an estimate."""
    pending: dict[BlockSource, str]
    """Why each of the other drawn sources gives no estimate yet."""
    land: pd.DataFrame
    """A lattice over the area with `lon`, `lat` and `land_m2`; empty without `sources`."""

    @classmethod
    def build(cls, sample: CombinedSample | None, frame: SamplingFrame) -> BlockLayout:
        """Select the usable blocks of `sample` and the random quadrats of `frame`."""
        tables: dict[BlockSource, tuple[pd.DataFrame, BlockFrame | None]] = {}
        reasons = {}
        for source, unit_type in _UNIT_TYPES.items():
            if sample and len(drawn := sample.blocks[sample.blocks.unit_type == unit_type.value]):
                inside = drawn[shapely.intersects(frame.area, drawn.geometry.to_numpy())]
                inside = inside[inside.self_weight > 0]  # the others are superseded
                inside = inside.sort_values("weight").drop_duplicates("building_id", keep="last")
                reasons[source] = explain_unusable_sample(inside[inside.weight > 0], len(inside))
                tables[source] = drawn[drawn.weight > 0], sample.get_block_frame(unit_type)
                if source is BlockSource.CHECK and not reasons[source]:
                    reasons[source] = explain_changed_footprints(tables[source][0], sample, frame)
        # After a revisit, the labels of the quadrats are out of date.
        memo = frame.scores.memo
        if (not sample or sample.visit == 1) and len(
            quadrats := memo.get_value("quadrat blocks", partial(build_quadrat_blocks, frame))
        ):
            reasons[BlockSource.QUADRATS] = explain_unusable_quadrats(quadrats)
            tables[BlockSource.QUADRATS] = quadrats, None
        pending = {source: reason for source, reason in reasons.items() if reason}
        if len(pending) == len(tables):
            return cls([], pending, pd.DataFrame(columns=["lon", "lat", "land_m2"], dtype=float))
        land = memo.get_value("land", partial(_build_land_lattice, frame.area))
        extent = read_pv_extent(frame.scores)
        sources = [
            _lay_out_blocks(source, blocks, block_frame, land, extent)
            if block_frame
            else _lay_out_quadrats(blocks, extent)
            for source, (blocks, block_frame) in tables.items()
            if source not in pending
        ]
        return cls([source for source in sources if len(source.blocks)], pending, land)

    @property
    def points(self) -> FloatArray:
        """The points of `land`, and then those of each of `sources`."""
        land = self.land[["lon", "lat"]].to_numpy()
        return np.vstack([land, *(source.points for source in self.sources)])


def _build_land_lattice(area: shapely.Geometry) -> pd.DataFrame:
    """Return about _LAND_POINT_COUNT evenly spaced points in `area`, or more in a large one."""
    area_m2 = compute_area_m2(shapely.get_parts(area)).sum()
    spacing_m = float(np.clip(np.sqrt(area_m2 / _LAND_POINT_COUNT), *_LAND_SPACING_LIMITS_M))
    tables = []
    for key, part in split_area_by_cell(area):
        grid = BlockGrid.create(key, spacing_m)
        indices = np.arange(np.prod(grid.shape)) if part is None else grid.list_near(part)
        lon, lat = grid.get_centres(indices)
        land_m2 = grid.block_m2[indices // grid.shape[1], 0]
        is_inside = slice(None) if part is None else shapely.intersects_xy(part, lon, lat)
        tables.append(np.column_stack([lon, lat, land_m2])[is_inside])
    return pd.DataFrame(np.vstack(tables), columns=["lon", "lat", "land_m2"])


def _lay_out_blocks(
    source: BlockSource,
    blocks: pd.DataFrame,
    block_frame: BlockFrame,
    land: pd.DataFrame,
    extent: shapely.Geometry,
) -> SourceLayout:
    """Keep the `blocks` in the squares that `block_frame` covers and that reach into `extent`.

    A block of such a square stays in the sample if it lies outside `extent`, with an area of 0.
    """
    lon, lat = land.lon.to_numpy(), land.lat.to_numpy()
    square = get_square_keys(np.column_stack([lon, lat, lon, lat]))
    shapely.prepare(block_frame.area)
    uncovered_m2 = land.land_m2 * ~shapely.intersects_xy(block_frame.area, lon, lat)
    is_complete = uncovered_m2.sum() <= NEGLIGIBLE_UNDERCOVERAGE * land.land_m2.sum()
    sizes = block_frame.squares["size"]
    sizes = sizes[
        shapely.intersects(extent, shapely.box(*get_square_boxes(sizes.index.to_numpy()).T))
    ]
    if not is_complete:
        uncovered = uncovered_m2.groupby(square).sum() / land.land_m2.groupby(square).sum()
        sizes = sizes[uncovered.reindex(sizes.index, fill_value=0) <= _MAX_UNCOVERED_FRACTION]
    blocks = blocks[blocks.square.isin(sizes.index)].reset_index(drop=True)
    blocks = blocks.assign(auxiliary=blocks.square.map(sizes) * blocks.square_fraction)
    return SourceLayout(source, blocks, _split_into_arrays(blocks, extent), sizes, is_complete)


def _split_into_arrays(blocks: pd.DataFrame, extent: shapely.Geometry) -> pd.DataFrame:
    """Return a table of `ArraySchema` from the `TracedBlockSchema` columns of `blocks`."""
    outlines, off_outlines = blocks.outlines.to_numpy(), blocks.off_outlines.to_numpy()
    rough = [(row, part) for row, parts in enumerate(blocks.rough_parts) for part in parts or ()]
    rough_block = np.array([row for row, _ in rough], int)
    is_traced = (shapely.area(outlines) > 0) | np.isin(np.arange(len(blocks)), rough_block)
    shapes = np.where(is_traced, outlines, blocks.geometry.to_numpy())
    shapely.prepare(off_outlines)
    parts, block = shapely.get_parts(np.array(shapes, object), return_index=True)
    is_off = shapely.intersects_xy(off_outlines[block], *get_representative_points(parts))
    cover = np.append(np.ones(len(parts)), [part.cover for _, part in rough])
    is_rough = np.arange(len(cover)) >= len(parts)
    parts = np.append(parts, np.array([part.outline for _, part in rough], object))
    block = np.append(block, rough_block)
    total = np.bincount(block, cover * shapely.area(parts), len(blocks))
    parts = _clip_to_extent(parts, extent)
    arrays = ArraySchema.add_to(
        pd.DataFrame(index=range(len(parts))),
        block=block,
        geometry=parts,
        fraction=safe_divide(cover * shapely.area(parts), total[block], 0),
        is_traced=is_traced[block],
        is_rough=is_rough,
        is_off_footprint=np.append(is_off, [part.is_off_footprint for _, part in rough]),
    )
    return arrays[arrays.fraction > 0].reset_index(drop=True)


def _clip_to_extent(shapes: GeometryArray, extent: shapely.Geometry) -> GeometryArray:
    shapes = shapes.copy()
    is_crossing = ~shapely.covers(extent, shapes)
    shapes[is_crossing] = shapely.intersection(shapes[is_crossing], extent)
    return shapes


def _lay_out_quadrats(quadrats: pd.DataFrame, extent: shapely.Geometry) -> SourceLayout:
    """Give `quadrats` the consensus columns of a block that is rated without error."""
    quadrats = quadrats.assign(geometry=_clip_to_extent(quadrats.geometry.to_numpy(), extent))
    quadrats = quadrats[shapely.area(quadrats.geometry.to_numpy()) > 0].reset_index(drop=True)
    lon, lat = get_representative_points(quadrats.geometry.to_numpy())
    blocks = quadrats.assign(
        building_id="",
        square=get_square_keys(np.column_stack([lon, lat, lon, lat])),
        self_weight=1.0,
        subsample_weight=1.0,
        is_unconfirmed=False,
        pv_probability=np.where(quadrats.verdict == "yes", 1, np.nan),
        probability_sd=0.0,
    )
    untraced = blocks.assign(outlines=None, off_outlines=None, rough_parts=None)
    arrays = _split_into_arrays(untraced, extent)
    return SourceLayout(BlockSource.QUADRATS, blocks, arrays, None, is_complete=True)


@dataclass(frozen=True)
class BlockRoofs:
    """Sums over the roofs whose centres lie in each of some blocks."""

    roof_m2: FloatArray
    predicted_m2: FloatArray
    """The prediction without regard to the map, which may depend on the sample."""
    variance: FloatArray
    """The model variance of the panel area around `predicted_m2`."""
    observed_fraction: pd.Series
    """By square key, the part of the prediction outside the quadrats that is observed."""

    @classmethod
    def read(
        cls, shapes: GeometryArray, frame: SamplingFrame, self_weight: FloatArray
    ) -> BlockRoofs:
        """Sum the roofs of `frame` in each of `shapes`; `self_weight` is 0 if unobserved."""
        sums = np.zeros((3, len(shapes)))
        fractions = [pd.Series(dtype=float)]
        keys, extents = frame.scores.extents
        pairs = shapely.STRtree(shapes).query(shapely.box(*extents.T))
        for cell, rows in group_indices(pairs[0]):
            key, near = int(keys[cell]), np.sort(pairs[1, rows])
            inputs = shapes[near], self_weight[near]
            cell_sums, fraction = frame.scores.memo.get_value(
                ("block roofs", key),
                partial(_sum_cell_roofs, frame, key, *inputs),
                inputs,
                max_count=len(BlockSource),
            )
            sums[:, near] += cell_sums
            fractions.append(fraction)
        return cls(sums[0], sums[1], sums[2], pd.concat(fractions))


def _sum_cell_roofs(
    frame: SamplingFrame, key: int, shapes: GeometryArray, self_weight: FloatArray
) -> tuple[FloatArray, pd.Series]:
    """Return the three sums of `BlockRoofs` over cell `key`, and its `observed_fraction`."""
    roofs = frame.scores.read_roofs(key)
    centres = (roofs.bounds[:, :2] + roofs.bounds[:, 2:]).T / 2
    roof, block = join_points_to_regions(centres[0], centres[1], shapes)
    states = frame.classify_roofs(roofs)
    unlabelled = replace(states, in_quadrat=np.zeros_like(states.in_quadrat))
    prediction = predict_roofs(roofs, unlabelled, frame, None)
    columns = roofs.area_m2, prediction.predicted_m2, prediction.roof_variance
    sums = np.array([np.bincount(block, values[roof], len(shapes)) for values in columns], float)
    open_m2 = prediction.predicted_m2 * ~states.in_quadrat
    total_m2 = np.bincount(states.square, open_m2)
    observed = open_m2[roof] * self_weight[block]
    observed_m2 = np.bincount(states.square[roof], observed, len(total_m2))
    squares = np.int64(key) * SQUARE_KEYS_PER_CELL + np.arange(len(total_m2))
    return sums, pd.Series(safe_divide(observed_m2, total_m2, 0).clip(max=1), squares)
