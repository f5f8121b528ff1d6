"""The plan of a download: its cells, their coverage and order, and the estimated size."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely
from shapely import Geometry

from ..core.arrays import BoolArray, FloatArray
from ..core.errors import InputError
from ..core.parallel import map_parallel
from ..core.progress import Progress
from ..geometry.cells import CELLS_PER_DEGREE, format_cell_name, get_cell_box, list_cells_in_box
from ..geometry.footprints import Footprints
from ..geometry.geodesy import buffer_bounds
from ..storage.footprint_reader import get_part_bounds, map_footprints
from ..storage.vector_layers import Layer
from . import budget, coverage_mask, recipe
from .budget import PatchGroup
from .cell_composite import CellPlan
from .composite_files import Coverage, read_coverage
from .download_progress import format_bytes
from .recipe import Scene

MAX_CELLS = 120_000
"""The box around India holds 90,000."""
_MARGIN_M = 60
_RANKED_BYTES = 6e9
"""This last part of a budget is fetched by priority, in case it runs out early."""
_PRIORITY_M2 = 1e15
"""The value of a patch that must be selected before all others."""


@dataclass(frozen=True)
class CoverageRequest:
    patches: dict[int, BoolArray]
    roof_m2: dict[int, FloatArray]
    """Per cell and patch. Empty without buildings."""

    def get_value(self, key: int, patches: BoolArray) -> float:
        """Return the roof area on `patches` of cell `key`, or without buildings their count."""
        inside = patches & self.patches[key]
        if not self.roof_m2:
            return float(inside.sum())
        return float(self.roof_m2[key][inside].sum()) if key in self.roof_m2 else 0

    def get_covered_fraction(self, cells: Iterable[CellPlan]) -> float:
        """Return the fraction of the total value in `cells`; cells without scenes count too."""
        value = sum(self.get_value(cell.key, cell.coverage.patches) for cell in cells)
        return value / (self.total_value or 1)

    @property
    def value_name(self) -> str:
        return "the roof area" if self.roof_m2 else "the area"

    @cached_property
    def total_value(self) -> float:
        return sum(self.get_value(key, patches) for key, patches in self.patches.items())


def build_coverage_request(
    region: Geometry, buildings: Layer | None, progress: Progress
) -> CoverageRequest:
    boxes = buffer_bounds(get_part_bounds(region), _MARGIN_M)
    if shapely.union_all(shapely.box(*boxes.T)).area * CELLS_PER_DEGREE**2 > MAX_CELLS:
        raise InputError(f"The area spans more than the limit of {MAX_CELLS:,} cells. Split it.")
    keys = {key for box in boxes for key in list_cells_in_box(box)}
    built_up: dict[int, BoolArray | bool] = dict.fromkeys(keys, buildings is None)
    roof_m2: dict[int, FloatArray] = {}
    batches = map_footprints(_summarise_footprints, buildings, boxes, progress) if buildings else ()
    for touched, sums in batches:
        for key in touched.keys() & keys:
            built_up[key] = built_up[key] | touched[key]
        for key in sums:
            roof_m2[key] = roof_m2.get(key, 0) + sums[key]
    buffered = region.buffer(_MARGIN_M / 1e5) if buildings else region.buffer(-1e-7)
    shapely.prepare(buffered)
    inside = {
        key: built_up[key] & shapely.intersects(buffered, coverage_mask.get_patch_boxes(key))
        for key in sorted(keys)
        if np.any(built_up[key])
    }
    if not (patches := {key: mask for key, mask in inside.items() if mask.any()}):
        raise InputError("No building lies in the area. Check that AREA and BUILDINGS overlap.")
    return CoverageRequest(patches, roof_m2)


def _summarise_footprints(
    wkb: pa.BinaryArray, bounds: FloatArray
) -> tuple[dict[int, BoolArray], dict[int, FloatArray]]:
    """Return the required patches and their roof area per cell."""
    roofs = Footprints.from_wkb(wkb)
    lon, lat = (roofs.bounds[:, :2] + roofs.bounds[:, 2:]).T / 2
    patches = coverage_mask.find_touched_patches(roofs.bounds)
    return patches, coverage_mask.sum_per_patch(lon, lat, roofs.area_m2)


def plan_cells(
    request: CoverageRequest, region: Geometry, scenes: list[Scene], progress: Progress
) -> tuple[list[CellPlan], list[str]]:
    """Return the cells in sweep order, and the names of those without a clear scene."""
    tree = shapely.STRtree([scene.footprint for scene in scenes])
    western = min(request.patches)
    cells = []
    without_scenes = []
    for key in sorted(request.patches, key=lambda key: budget.get_sweep_order(key, western)):
        progress.check_cancelled()
        box = shapely.box(*get_cell_box(key))
        candidates = [scenes[i] for i in sorted(tree.query(box, "intersects"))]
        # Select scenes for the whole cell, so that a roof's pixels do not depend on `region`.
        if selected := recipe.select_observations(candidates, box):
            coverage = Coverage(request.patches[key], region.intersection(box))
            cells.append(CellPlan(key, coverage, selected, candidates))
        else:
            without_scenes.append(format_cell_name(key))
    return cells, without_scenes


class CostModel:
    """The download cost and the value of the cells' patches."""

    def __init__(self, cells: list[CellPlan], request: CoverageRequest, progress: Progress) -> None:
        self._cells = cells
        self._request = request
        self._groups_by_cell = {}
        for cell in cells:
            progress.check_cancelled()
            self._groups_by_cell[cell.key] = budget.group_patches(cell.key, cell.scenes)
        self._groups = self._get_groups(cells)
        scenes = {cell.key: cell.scenes for cell in cells}
        self._cost = budget.estimate_stack_bytes(self._groups, scenes)
        self._values = [request.get_value(group.key, group.patches) for group in self._groups]

    def _get_groups(self, cells: list[CellPlan]) -> list[PatchGroup]:
        return [
            group
            for cell in cells
            for group in self._groups_by_cell[cell.key]
            if (group.patches & cell.coverage.patches).any()
        ]

    def estimate_bytes(self, cells: list[CellPlan]) -> float:
        scenes = {cell.key: cell.scenes for cell in cells}
        return sum(budget.estimate_stack_bytes(self._get_groups(cells), scenes).values())

    def describe_budgets(self) -> str:
        """Describe the coverage for a quarter, a half and three quarters of the bytes."""
        total = sum(self._cost.values())
        texts = []
        for size in (0.25 * total, 0.5 * total, 0.75 * total):
            selection = budget.select_within_budget(self._groups, self._values, self._cost, size)
            value = sum(self._values[index] for index in selection.bytes_before)
            texts.append(f"{format_bytes(size)} for {value / (self._request.total_value or 1):.0%}")
        return ", ".join(texts)

    def apply_budget(self, max_bytes: float, priority_area: Geometry | None) -> list[CellPlan]:
        """Return the cells clipped to the patches that `max_bytes` covers, `priority_area` first.

        Existing output is ignored, so the same budget always selects the same patches.
        """
        values = list(self._values)
        for index, group in enumerate(self._groups):
            if priority_area and priority_area.intersects(shapely.box(*get_cell_box(group.key))):
                patches = group.patches & self._request.patches[group.key]
                boxes = coverage_mask.get_patch_boxes(group.key)[patches]
                values[index] += _PRIORITY_M2 * shapely.intersects(priority_area, boxes).sum()
        selection = budget.select_within_budget(self._groups, values, self._cost, max_bytes)
        if not selection.bytes_before:
            min_bytes = min(sum(map(self._cost.__getitem__, g.stacks)) for g in self._groups)
            raise InputError(
                f"The budget (MAX_GB) is too small: the minimum download is about "
                f"{format_bytes(min_bytes)}. Raise it."
            )
        if len(selection.bytes_before) == len(self._groups):
            cells = {cell.key: cell for cell in self._cells}
        else:
            cells = {cell.key: self._clip_cell(cell, selection) for cell in self._cells}
        rank: dict[int, float] = {}
        for index, spent in selection.bytes_before.items():
            # All but the last part is swept, which keeps the block cache small.
            rank.setdefault(self._groups[index].key, max(spent, max_bytes - _RANKED_BYTES))
        keys = sorted((key for key in cells if key in rank), key=rank.__getitem__)
        return [cells[key] for key in keys]

    def _clip_cell(self, cell: CellPlan, selection: budget.BudgetSelection) -> CellPlan:
        """Clip `cell`; empty land is covered only where selected, which keeps densities right."""
        selected = np.zeros_like(cell.coverage.patches)
        for group in self._groups_by_cell[cell.key]:
            if group.stacks <= selection.stacks:
                selected |= group.patches
        if not (cell.coverage.patches & ~selected).any():
            return cell
        extent: Geometry = shapely.Polygon()
        if selected.any():
            patches = shapely.coverage_union_all(coverage_mask.get_patch_boxes(cell.key)[selected])
            extent = cell.coverage.extent.intersection(patches)
        return replace(cell, coverage=Coverage(cell.coverage.patches & selected, extent))


def find_incomplete_cells(
    cells: list[CellPlan], staging_directory: Path, directory: Path, progress: Progress
) -> list[CellPlan]:
    """Return the cells whose coverage is incomplete, each extended by what it has already."""

    def get_coverage(key: int) -> Coverage | None:
        return read_coverage(staging_directory, key) or read_coverage(directory, key)

    incomplete = []
    coverages = map_parallel(get_coverage, [cell.key for cell in cells], progress)
    for cell, existing in zip(cells, coverages, strict=True):
        if not existing:
            incomplete.append(cell)
        elif not existing.contains(cell.coverage):
            incomplete.append(replace(cell, coverage=cell.coverage | existing))
    return incomplete
