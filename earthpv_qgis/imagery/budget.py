"""Download cost of an area's imagery, and the greedy selection of most roof area per byte.

Nothing is fetched for this: the block layout is assumed to be Earth Search's.
"""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..core.arrays import BoolArray
from ..geometry.cells import get_cell_box
from ..geometry.geodesy import LONLAT, approximate_transform, get_transform, get_utm_crs
from .coverage_mask import MASK_SHAPE, PATCHES_PER_SIDE, get_patch_edges
from .recipe import Scene, SceneTile

BLOCK_M = 10_240
BLOCK_BYTES = 1024**2 * (4 + 6 / 4) * 1.5
"""One scene's four 10 m and six 20 m blocks of the same extent, at 1.5 bytes a pixel."""
_BLOCKS_PER_ROW = 11
_MARGIN_M = 110
"""Pixels are read up to this far outside a patch."""
_STRIP_CELLS = 48
"""The blocks along a row of this many cells take about 10 GB once decoded."""

BlockStack = tuple[SceneTile, int, int]
"""The extent of one block of a tile, in every band and on every day."""


@dataclass(frozen=True)
class PatchGroup:
    """The patches of a cell that need the same block stacks."""

    key: int
    patches: BoolArray
    stacks: frozenset[BlockStack]


def group_patches(key: int, scenes: Sequence[Scene]) -> list[PatchGroup]:
    box = get_cell_box(key)
    lattice = np.meshgrid(*get_patch_edges(key))
    tiles = list(dict.fromkeys(scene.tile for scene in scenes if "://" in scene.assets["SCL"]))
    if not tiles:
        return [PatchGroup(key, np.ones(MASK_SHAPE, bool), frozenset())]
    spans = []
    for crs, (west, north) in tiles:
        transform = get_transform(LONLAT, crs or get_utm_crs(*box[:2]))
        x, y = approximate_transform(transform, box, 1)(*lattice)
        for metres in (x - west, north - y):
            corners = np.array([metres[:-1, :-1], metres[:-1, 1:], metres[1:, :-1], metres[1:, 1:]])
            first = (corners.min(axis=0) - _MARGIN_M) // BLOCK_M
            last = (corners.max(axis=0) + _MARGIN_M) // BLOCK_M
            if west or north:  # else the catalogue does not state the tile's origin
                first = first.clip(0, _BLOCKS_PER_ROW)
                last = last.clip(-1, _BLOCKS_PER_ROW - 1)
            spans += [first, last]
    table = np.array(spans, int).reshape(len(spans), -1)
    # Each span takes a few neighbouring values, so that they make a short code.
    code = np.zeros(PATCHES_PER_SIDE**2, np.int64)
    for span in table:
        code = code * 5 + span - span.min()
    _, first_indices, group_indices = np.unique(code, return_index=True, return_inverse=True)
    groups = []
    for index, first_index in enumerate(first_indices):
        ranges = table[:, first_index].reshape(-1, 4).tolist()
        stacks = frozenset(
            (tile, column, row)
            for tile, (left, right, top, bottom) in zip(tiles, ranges, strict=True)
            for column in range(left, right + 1)
            for row in range(top, bottom + 1)
        )
        groups.append(PatchGroup(key, (group_indices == index).reshape(MASK_SHAPE), stacks))
    return groups


def estimate_stack_bytes(
    groups: Sequence[PatchGroup], scenes: Mapping[int, Sequence[Scene]]
) -> dict[BlockStack, float]:
    """Return each stack's download size, over all `scenes` that its cells have selected."""
    used: dict[BlockStack, set[str]] = defaultdict(set)
    for group in groups:
        for stack in group.stacks:
            used[stack].update(scene.id for scene in scenes[group.key] if scene.tile == stack[0])
    return {stack: len(ids) * BLOCK_BYTES for stack, ids in used.items()}


@dataclass(frozen=True)
class BudgetSelection:
    stacks: frozenset[BlockStack]
    bytes_before: dict[int, float]
    """Maps the index of each selected group to the bytes spent on higher-ranked groups."""


def select_within_budget(
    patch_groups: Sequence[PatchGroup],
    group_values: Sequence[float],
    cost: Mapping[BlockStack, float],
    max_bytes: float,
) -> BudgetSelection:
    """Greedily select the group with the most value per marginal byte, up to `max_bytes`."""
    members: dict[frozenset[BlockStack], list[int]] = defaultdict(list)
    for index, patch_group in enumerate(patch_groups):
        members[patch_group.stacks].append(index)
    stack_sets = list(members)
    values = [sum(group_values[index] for index in members[stacks]) for stacks in stack_sets]
    groups_by_stack = defaultdict(list)
    for group, stacks in enumerate(stack_sets):
        for stack in stacks:
            groups_by_stack[stack].append(group)
    selected: set[BlockStack] = set()

    def get_marginal_cost(group: int) -> float:
        return sum(cost[stack] for stack in stack_sets[group] - selected)

    def get_priority(group: int) -> tuple[float, int]:
        size = get_marginal_cost(group)
        return -values[group] / size if size else -np.inf, group

    queue = sorted(map(get_priority, range(len(stack_sets))))
    spent = 0.0
    bytes_before: dict[int, float] = {}
    while queue:
        _, group = heapq.heappop(queue)
        marginal_cost = get_marginal_cost(group)
        if members[stack_sets[group]][0] in bytes_before or spent + marginal_cost > max_bytes:
            continue
        bytes_before |= dict.fromkeys(members[stack_sets[group]], spent)
        spent += marginal_cost
        new_stacks = stack_sets[group] - selected
        selected |= new_stacks
        for other in {other for stack in new_stacks for other in groups_by_stack[stack]}:
            heapq.heappush(queue, get_priority(other))
    return BudgetSelection(frozenset(selected), bytes_before)


def get_sweep_order(key: int, western_key: int) -> tuple[int, int, int]:
    """Return a sort key, row by row in strips, so that few cached blocks await other cells."""
    column, row = divmod(key, 10_000)
    return (column - western_key // 10_000) // _STRIP_CELLS, row, column
