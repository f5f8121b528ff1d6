"""Random allocation of a wave's units to batches.

A wave lists its largest units first, so a contiguous range is not a representative subsample.
Permuted-block allocation makes each batch one: a batch that is never returned costs precision but
adds no bias.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_lowercase

import numpy as np
import pandas as pd

from .block_frame import FIRST_BLOCK_RANK

BATCH_SIZE = 150
BLOCK_BATCH_SIZE = 25
BLOCK_BATCH_STEM = "blocks"
ALTERNATE_BATCH_PREFIX = "list_"


@dataclass(frozen=True)
class BatchAllocation:
    """The parameters of one wave's allocation, as stored in the event log."""

    wave: int
    first_rank: int
    """Units of lower rank were already rated, and keep their batches."""
    batches: int
    seed: int

    @property
    def is_for_blocks(self) -> bool:
        return self.first_rank >= FIRST_BLOCK_RANK


def allocate_batches(units: pd.DataFrame, allocations: Sequence[BatchAllocation]) -> pd.DataFrame:
    """Set `tile` and `allocation_round` of roofs or of blocks from each wave's first allocation.

    Reviewers may also hold an emailed batch, or one allocated in another copy of the review. Each
    such alternative gets a column whose name starts with ALTERNATE_BATCH_PREFIX.
    """
    units = units.assign(allocation_round=units["rank"])
    if allocations:
        units[f"{ALTERNATE_BATCH_PREFIX}drawn"] = units.tile
    allocated_waves = set()
    for allocation in allocations:
        is_allocated = (units.wave == allocation.wave) & (units["rank"] >= allocation.first_rank)
        rows = units.index[is_allocated]
        names = pd.Series(_draw_batch_names(allocation, len(rows)), rows)
        if allocation.wave in allocated_waves:
            units[f"{ALTERNATE_BATCH_PREFIX}{allocation.seed}"] = names
        else:
            units.loc[rows, "tile"] = names
            offsets = np.arange(len(rows)) // allocation.batches * allocation.batches
            units.loc[rows, "allocation_round"] = allocation.first_rank + offsets
            allocated_waves.add(allocation.wave)
    return units


def _draw_batch_names(allocation: BatchAllocation, unit_count: int) -> list[str]:
    """Return a batch name per unit, with a two-letter tag that identifies `allocation`."""
    shape = -(-unit_count // allocation.batches), allocation.batches
    # RandomState is stable across numpy releases, so every machine allocates identically.
    indices = np.random.RandomState(allocation.seed).random_sample(shape).argsort(axis=1).ravel()
    tag = ascii_lowercase[allocation.seed % 26] + ascii_lowercase[allocation.seed // 26 % 26]
    stem = BLOCK_BATCH_STEM if allocation.is_for_blocks else "share"
    return [f"{stem}-{allocation.wave}{tag}-{index + 1:02d}" for index in indices[:unit_count]]


def name_batches(
    unit_count: int, first_number: int = 1, stem: str = "batch", batch_size: int = BATCH_SIZE
) -> list[str]:
    """Return the batch name of each of `unit_count` consecutive units."""
    return [f"{stem}-{n // batch_size + first_number:02d}" for n in range(unit_count)]
