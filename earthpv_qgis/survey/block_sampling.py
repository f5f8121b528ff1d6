"""Selection of one wave of blocks by priority sampling, streaming over the cells."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import shapely

from ..classifier.score_store import ScoreStore
from ..core import arrays
from ..core.arrays import FloatArray, GeometryArray
from ..core.enums import UnitType
from ..core.errors import InputError
from ..core.limits import MAX_BLOCK_CELLS
from ..core.parallel import map_parallel
from ..core.progress import Progress
from ..geometry.cells import CELLS_PER_DEGREE, format_cell_name, get_cell_box
from ..geometry.geodesy import buffer_bounds, compute_area_m2
from ..geometry.hashing import hash_geometries, hash_strings
from ..geometry.km_grid import SQUARE_KEYS_PER_CELL
from ..labels.roof_attribution import YARD_M, PvCover
from .block_design import CellRoofSummary, SizeComponents, compute_mixture_factors
from .block_frame import BlockFrame, BlockGrid, keep_polygons, split_area_by_cell
from .rating import encode_outlines
from .sampling_design import (
    add_inclusion_probabilities,
    draw_permanent_random_numbers,
)

_NEIGHBOUR_MARGIN_M = 2 * YARD_M
"""An array that reaches into a block can belong to a roof further out than one yard."""
_SEED_SUFFIX = 2**31 + 1
"""Keeps the random numbers of blocks independent of those of roofs."""


@dataclass(frozen=True)
class BlockPopulation:
    """An area, and everything that indicates where in it the PV lies."""

    unit_type: UnitType
    block_size_m: float
    area: shapely.Geometry
    scores: ScoreStore
    cover: PvCover
    known_pv: GeometryArray
    """Mapped PV and candidates."""


@dataclass(frozen=True)
class BlockWave:
    blocks: pd.DataFrame
    """A table of `SampleSchema` without ranks and batches. Empty if no land is left to draw."""
    frame: BlockFrame

    @classmethod
    def draw(
        cls,
        population: BlockPopulation,
        previous_blocks: pd.DataFrame | None,
        sample_size: int,
        seed: int,
        progress: Progress,
    ) -> BlockWave:
        """Draw `sample_size` blocks from the land that `previous_blocks` do not cover."""
        if (cell_count := population.area.area * CELLS_PER_DEGREE**2) > MAX_BLOCK_CELLS:
            raise InputError(
                f"AREA covers {cell_count:,.0f} cells of 0.1°, and blocks are drawn from at most "
                f"{MAX_BLOCK_CELLS:,}. Give the outline of the area that the figure is for, split "
                "it, or set BLOCK_COUNT to 0 to sample only roofs."
            )
        wave_number, sampled = 1, {}
        if previous_blocks is not None and len(previous_blocks):
            wave_number = int(previous_blocks.wave.max()) + 1
            sampled = {
                cell: part.geometry.to_numpy() for cell, part in previous_blocks.groupby("cell")
            }
        parts = dict(split_area_by_cell(population.area))
        cells = _compute_components(population, parts, progress.subrange(0, 0.7))
        if not any(cell.land_m2.any() for cell in cells):
            raise InputError(
                "AREA encloses no land between longitudes -180 and 180. Check its CRS."
            )
        factors = compute_mixture_factors(population.unit_type, cells)
        candidates: FloatArray = np.zeros((0, 5))
        squares = []
        for index, cell in enumerate(cells):
            progress.check_cancelled()
            size = cell.compute_size(factors)
            squares.append(_sum_by_square(cell, size))
            key = cell.grid.cell
            if (outlines := sampled.get(format_cell_name(key))) is not None:
                part = parts[key] or shapely.box(*get_cell_box(key))
                parts[key] = keep_polygons(part.difference(shapely.union_all(outlines)))
                left_m2 = cell.grid.compute_coverage(np.array([parts[key]])) * cell.grid.block_m2
                size *= arrays.safe_divide(left_m2, cell.land_m2, 0)
            seeds = seed, wave_number, _SEED_SUFFIX
            candidates = _merge_candidates(candidates, index, cell.grid, size, seeds, sample_size)
        table = np.concatenate(squares)
        frame = BlockFrame(
            population.unit_type,
            population.block_size_m,
            population.area,
            pd.DataFrame(table[:, 1:], table[:, 0].astype(np.int64), ["size", "land_m2"]),
            sum(int(np.count_nonzero(cell.land_m2)) for cell in cells),
        )
        if not len(candidates):
            return cls(pd.DataFrame(), frame)
        selected = pd.DataFrame(candidates, columns=["priority", "size", "grid", "block", "square"])
        selected = add_inclusion_probabilities(selected, sample_size)
        selected = selected.astype({"grid": int, "block": int, "square": np.int64})
        blocks = _describe_blocks(selected, [cell.grid for cell in cells], parts, population)
        progress.check_cancelled()
        square_size = frame.squares["size"].loc[selected.square].to_numpy()
        return cls(
            blocks.assign(wave=wave_number, square_fraction=blocks["size"] / square_size), frame
        )


def _compute_components(
    population: BlockPopulation, parts: dict[int, shapely.Geometry | None], progress: Progress
) -> list[SizeComponents]:
    known_tree = shapely.STRtree(population.known_pv)

    def compute_cell(key: int) -> SizeComponents:
        roofs = population.scores.read_roofs(key)
        array_m2 = roofs.area_m2 * population.cover(roofs.area_m2)
        return SizeComponents.compute(
            population.unit_type,
            BlockGrid.create(key, population.block_size_m),
            parts[key],
            CellRoofSummary(roofs.bounds, roofs.area_m2, roofs.score, array_m2),
            population.known_pv[np.sort(known_tree.query(shapely.box(*get_cell_box(key))))],
        )

    cells = []
    for cell in map_parallel(compute_cell, list(parts), progress):
        cells.append(cell)
        progress.report(len(cells) / len(parts))
    return cells


def _sum_by_square(cell: SizeComponents, size: FloatArray) -> FloatArray:
    """Return the key, the measure of size and the land of each square of `cell` that has land."""
    first_key = cell.grid.cell * SQUARE_KEYS_PER_CELL
    square = cell.grid.get_square_keys().ravel() - first_key
    sums = np.column_stack([np.bincount(square, v.ravel()) for v in (size, cell.land_m2)])
    return np.column_stack([first_key + np.arange(len(sums), dtype=float), sums])[sums[:, 1] > 0]


def _merge_candidates(
    candidates: FloatArray,
    grid_index: int,
    grid: BlockGrid,
    size: FloatArray,
    seeds: tuple[int, ...],
    sample_size: int,
) -> FloatArray:
    """Return the `sample_size` + 1 lowest priorities among `candidates` and the blocks of `grid`.

    The columns are the priority, the measure of size, `grid_index`, the block and its square.
    """
    blocks = np.flatnonzero(size)
    size = size.ravel()[blocks]
    hashes = blocks.astype(np.uint64) + np.uint64(grid.cell << 32)
    priority = draw_permanent_random_numbers(hashes, *seeds) / size
    is_kept = priority < (candidates[-1, 0] if len(candidates) > sample_size else np.inf)
    if not is_kept.any():
        return candidates
    squares = grid.get_square_keys().ravel()[blocks]
    rows = np.column_stack([priority, size, np.full(len(size), grid_index), blocks, squares])
    candidates = np.concatenate([candidates, rows[is_kept]])
    return candidates[np.argsort(candidates[:, 0], kind="stable")[: sample_size + 1]]


def _describe_blocks(
    selected: pd.DataFrame,
    grids: Sequence[BlockGrid],
    parts: dict[int, shapely.Geometry | None],
    population: BlockPopulation,
) -> pd.DataFrame:
    """Return `selected` with each block's outline, id and neighbours."""
    outlines = np.empty(len(selected), object)
    for index, rows in arrays.group_indices(selected.grid.to_numpy()):
        boxes = grids[index].get_boxes(selected.block.to_numpy()[rows])
        if (part := parts[grids[index].cell]) is not None:
            shapely.prepare(part)
            for row in np.flatnonzero(~shapely.covers(part, boxes)):
                boxes[row] = keep_polygons(part.intersection(boxes[row]))
        outlines[rows] = boxes
    cell_names = [format_cell_name(grids[index].cell) for index in selected.grid]
    origins = zip(cell_names, map(str, selected.block), hash_geometries(outlines), strict=True)
    return selected.drop(columns=["grid", "block", "square"]).assign(
        building_id=["k" + hash_strings([population.unit_type.value, *each]) for each in origins],
        unit_type=population.unit_type.value,
        geometry=outlines,
        cell=cell_names,
        roof_area_m2=compute_area_m2(outlines),
        neighbours=_encode_footprints(population.scores, outlines),
        flagged=False,
        p_roofclf=np.nan,
        density_per_km2=np.nan,
    )


def _encode_footprints(scores: ScoreStore, outlines: GeometryArray) -> list[str]:
    """Return as WKT the footprints in and around each of `outlines`, from any cell."""
    boxes = buffer_bounds(shapely.bounds(outlines), _NEIGHBOUR_MARGIN_M)
    keys, extents = scores.extents
    parts = [np.empty(0, object)]
    for key, extent in zip(keys.tolist(), extents, strict=True):
        if len(near := boxes[arrays.intersects_box(boxes, extent)]):
            roofs = scores.read_roofs(key)
            rows = np.flatnonzero(arrays.may_intersect_boxes(roofs.bounds, near))
            parts.append(roofs.get_polygons(rows))
    footprints = np.concatenate(parts)
    block, footprint = shapely.STRtree(footprints).query(shapely.box(*boxes.T))
    encoded = ["GEOMETRYCOLLECTION EMPTY"] * len(outlines)
    for index, pairs in arrays.group_indices(block):
        encoded[index] = encode_outlines(footprints[np.sort(footprint[pairs])])
    return encoded
