"""The forecast inputs and the task costs of the samples of blocks."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import pandas as pd

from ...core.enums import BLOCK_COUNT, BLOCK_SIZE_M, UnitType
from ...labels.quadrat_blocks import BLOCK_M
from ...survey.consensus import SUBSAMPLING_INTERVAL
from ..blocks.estimator import BlockSource
from .effort_allocation import TaskCost
from .error_budget import BlockTerm, ErrorSource
from .forecast import Pilot, SampleState, Task
from .task_durations import TaskDurations

if TYPE_CHECKING:
    from ..blocks.sample import BlockSample
    from ..combined_estimator import CombinedEstimate

_TASKS = {
    BlockSource.BLOCKS: Task.BLOCKS,
    BlockSource.CHECK: Task.CHECK_BLOCKS,
    BlockSource.QUADRATS: Task.QUADRATS,
}
_UNIT_TYPES = {BlockSource.BLOCKS: UnitType.BLOCK, BlockSource.CHECK: UnitType.OFF_FOOTPRINT}
_BLOCKS_PER_SQUARE = round((1000 / BLOCK_SIZE_M) ** 2)


def build_block_terms(estimate: CombinedEstimate) -> tuple[BlockTerm, ...]:
    """Return the term of each of `estimate.blocks.samples`."""
    terms = []
    for sample in estimate.blocks.samples:
        part = estimate.by_blocks[sample.source]
        is_check = sample.source is BlockSource.CHECK
        source = ErrorSource.OFF_FOOTPRINT if is_check else ErrorSource.BLOCKS
        terms.append(BlockTerm(source, float(part.total_m2.estimate), part.errors))
    return tuple(terms)


def build_block_state(estimate: CombinedEstimate, sample: BlockSample) -> SampleState:
    blocks = sample.blocks
    is_yes = blocks.verdict == "yes"
    drawn = _select_drawn_blocks(estimate, sample.source)
    weights = (blocks.weight / blocks.self_weight).to_numpy()
    return SampleState(
        pilot=Pilot.from_blocks(weights, _count_frame_blocks(estimate, sample)),
        sample_size=len(blocks),
        gain_per_unit=1 - sample.estimator.unclear_fraction,
        quarantined_count=0 if drawn is None else int(drawn.is_quarantined.sum()),
        traced_count=int((is_yes & blocks.pv_m2.notna()).sum()),
        untraced_count=int((is_yes & blocks.pv_m2.isna()).sum()),
        task=_TASKS[sample.source],
    )


def compute_block_costs(
    estimate: CombinedEstimate, durations: TaskDurations
) -> dict[Task, TaskCost]:
    """Return the cost of further blocks. The unfinished off-footprint blocks are required."""
    costs = {}
    for sample in estimate.blocks.samples:
        blocks = sample.blocks
        seconds = _estimate_seconds(sample.source, durations, (blocks.verdict == "yes").mean())
        if sample.source is BlockSource.QUADRATS:
            seconds = durations.block.seconds * blocks.land_m2.mean() / BLOCK_M**2
        rated_count = len(blocks) + len(sample.estimator.nonrespondents)
        open_count = max(_count_frame_blocks(estimate, sample) - rated_count, 0)
        costs[_TASKS[sample.source]] = TaskCost(seconds / 3600, open_count)
    drawn = _select_drawn_blocks(estimate, BlockSource.BLOCKS)
    if Task.BLOCKS not in costs and drawn is not None:
        seconds = _estimate_seconds(BlockSource.BLOCKS, durations, 1)
        costs[Task.BLOCKS] = TaskCost(seconds / 3600, int(drawn.verdict.isna().sum()))
    if required_count := _count_pending_checks(estimate):
        seconds = _estimate_seconds(BlockSource.CHECK, durations, 0)
        cost = costs.get(Task.CHECK_BLOCKS, TaskCost(seconds / 3600, 0))
        max_count = max(cost.max_count, required_count, count_unmeasured_blocks(estimate))
        costs[Task.CHECK_BLOCKS] = replace(cost, max_count=max_count, required_count=required_count)
    return costs


def count_unmeasured_blocks(estimate: CombinedEstimate) -> int:
    """Return about how many blocks the area has, or 0 if its off-footprint PV has an estimate."""
    if estimate.model.off_footprint:
        return 0
    frames = estimate.combined_sample.block_frames if estimate.combined_sample else ()
    default = _BLOCKS_PER_SQUARE * len(estimate.model.units.square_rows)
    return max((frame.block_count for frame in frames), default=default)


def is_block_census(estimate: CombinedEstimate) -> bool:
    """Return whether fully mapped blocks or quadrats leave no land of the area unmeasured."""
    return estimate.model.is_complete and any(
        sample.source is not BlockSource.CHECK and _is_census(sample)
        for sample in estimate.blocks.samples
    )


def _is_census(sample: BlockSample) -> bool:
    return bool(sample.blocks.excess_weight.max() <= 1e-6)


def _count_pending_checks(estimate: CombinedEstimate) -> int:
    """Count the unrated off-footprint blocks, or those that a roof sample has yet to draw."""
    if not estimate.by_review or is_block_census(estimate):
        return 0
    drawn = _select_drawn_blocks(estimate, BlockSource.CHECK)
    if drawn is not None and (unrated_count := int(drawn.verdict.isna().sum())):
        return unrated_count
    if estimate.model.covers_land or BlockSource.CHECK in estimate.blocks.pending:
        return 0
    return min(BLOCK_COUNT, _BLOCKS_PER_SQUARE * len(estimate.model.units.square_rows))


def _select_drawn_blocks(estimate: CombinedEstimate, source: BlockSource) -> pd.DataFrame | None:
    """Return the distinct blocks that reviews drew for `source`, or None if there are none."""
    if not (estimate.combined_sample and source in _UNIT_TYPES):
        return None
    blocks = estimate.combined_sample.blocks
    blocks = blocks[blocks.unit_type == _UNIT_TYPES[source].value]
    return blocks.drop_duplicates("building_id") if len(blocks) else None


def _count_frame_blocks(estimate: CombinedEstimate, sample: BlockSample) -> int:
    """Return the number of blocks in the frame of `sample`. For quadrats it is estimated."""
    combined = estimate.combined_sample
    unit_type = _UNIT_TYPES.get(sample.source)
    if _is_census(sample):
        return len(sample.blocks)
    if combined and unit_type and (frame := combined.get_block_frame(unit_type)):
        return frame.block_count
    return round(sample.blocks.weight.sum())


def _estimate_seconds(source: BlockSource, durations: TaskDurations, yes_fraction: float) -> float:
    """Return the time for one more block. Its second look only searches it, as a check does."""
    first = durations.check_block if source is BlockSource.CHECK else durations.sample_block
    second_look_count = yes_fraction + (1 - yes_fraction) / SUBSAMPLING_INTERVAL
    return first.seconds + second_look_count * durations.check_block.seconds
