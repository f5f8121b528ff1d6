"""Two-phase sampling with an aerial model's predicted panel areas.

The first phase is an ordinary wave, whose roofs the model sees. The second phase is a priority
sample of those, and is what people rate (Särndal, Swensson and Wretman, 1992, chapter 9).
"""

from typing import Protocol

import numpy as np
import pandas as pd

from ..core.arrays import FloatArray, IndexArray, safe_divide
from ..core.progress import Progress
from ..geometry.footprints import parse_building_ids
from .sampling_design import add_inclusion_probabilities, draw_permanent_random_numbers
from .spread_order import spread_random_numbers

FIRST_PHASE_ROOFS = 20_000
"""The model sees at most this many roofs, or twice the wave if that is more."""
AERIAL_SIZE_FRACTION = 0.75
"""The part of the measure of size that follows the predictions. The rest bounds the weights."""
AERIAL_EXPONENT = 0.6
"""The error of a prediction grows about as this power of it."""
_CLASS_EDGES = 0.5, 1.0, 2.0
"""The spread order groups the roofs by the factor of their prediction on their size."""


class PanelAreaPredictor(Protocol):
    @property
    def fingerprint(self) -> int:
        """A non-negative hash of the model."""

    def predict(self, roofs: pd.DataFrame, progress: Progress) -> FloatArray:
        """Return the panel area in m² on and beside each of `roofs`; NaN without imagery."""


def select_second_phase(
    first_phase: pd.DataFrame, sample_size: int, seeds: tuple[int, ...]
) -> pd.DataFrame:
    """Return `sample_size` roofs of `first_phase`, a wave with `AERIAL_COLUMNS`, as a wave."""
    probability = first_phase.first_phase_probability.to_numpy()
    size = first_phase["size"].to_numpy() / probability
    aerial_size = first_phase.aerial_m2.to_numpy() ** AERIAL_EXPONENT / probability
    # Control roofs keep their reduced size.
    is_predicted = ~np.isnan(aerial_size) & first_phase.known_pv_m2.isna().to_numpy()
    mean_size = size * safe_divide(aerial_size[is_predicted].sum(), size[is_predicted].sum(), 0)
    relative = np.where(is_predicted, safe_divide(aerial_size, mean_size, 1), 1)
    size = size * (1 + AERIAL_SIZE_FRACTION * (relative - 1))

    order = np.lexsort([first_phase.spread_position, np.searchsorted(_CLASS_EDGES, relative)])
    length = size / size.sum()
    start = _accumulate_in_order(length, order)
    jitter = draw_permanent_random_numbers(
        parse_building_ids(first_phase.building_id.tolist()), *seeds
    )
    shift = np.random.default_rng([*seeds, 1]).random()
    roofs = first_phase.assign(
        size=size,
        priority=spread_random_numbers(start, length, shift, jitter) / size,
        spread_position=start,
    )
    wave = add_inclusion_probabilities(
        roofs.sort_values("priority", ignore_index=True), sample_size
    )
    wave["inclusion_probability"] *= wave.first_phase_probability
    return wave


def _accumulate_in_order(values: FloatArray, order: IndexArray) -> FloatArray:
    """Return for each of `values` the sum of those that precede it in `order`."""
    sums = np.empty(len(values))
    sums[order] = np.cumsum(values[order]) - values[order]
    return sums
