"""Cluster sampling of cells, with all their flagged roofs, to measure precision."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ..core.errors import InputError
from ..core.parallel import map_parallel
from ..core.progress import Progress
from .sampling_frame import SamplingFrame

MAX_CELL_BATCH_SIZE = 2000


def iter_flagged_roofs(
    sampling_frame: SamplingFrame, keys: list[int], progress: Progress
) -> Iterator[pd.DataFrame]:
    """Yield per cell its flagged roofs outside the quadrats and inside any calibrated domain."""

    def read_cell(key: int) -> pd.DataFrame:
        roofs = sampling_frame.scores.read_roofs(key)
        states = sampling_frame.classify_roofs(roofs)
        sampling_frame.allocate_known_pv(key, roofs, states)
        is_eligible = states.is_in_scope if sampling_frame.domain else ~states.in_quadrat
        rows = np.flatnonzero(is_eligible & (roofs.score >= model.threshold))
        is_positive = model.is_sppi_positive(roofs.sppi[rows])
        is_mapped = states.has_mapped_pv[rows]
        return roofs.to_dataframe(rows).assign(sppi_agrees=is_positive, osm_match=is_mapped)

    if sampling_frame.training_result is None:
        raise InputError("TRAINING is empty, so no roof is flagged. Give SCORES and TRAINING.")
    model = sampling_frame.training_result.model
    return map_parallel(read_cell, keys, progress)


def draw_random_cells(
    sampling_frame: SamplingFrame, cell_count: int, seed: int, progress: Progress
) -> pd.DataFrame:
    """Return the flagged roofs of `cell_count` cells, by simple random sampling of cells."""
    flagged_keys = [key for key, record in sampling_frame.scores.cells.items() if record.flagged]
    order = np.random.default_rng(seed).permutation(flagged_keys).tolist()
    samples = []
    for roofs in iter_flagged_roofs(sampling_frame, order, progress):
        if len(roofs):
            # North to south, so that each batch is one strip of the cell.
            northings = np.array([shape.bounds[3] for shape in roofs.geometry])
            roofs = roofs.iloc[np.argsort(-northings, kind="stable")]
            part = np.arange(len(roofs)) * -(-len(roofs) // MAX_CELL_BATCH_SIZE) // len(roofs) + 1
            names = [f"cell-{cell}-{n}" for cell, n in zip(roofs.cell, part, strict=True)]
            samples.append(roofs.assign(tile=names))
            progress.report(len(samples) / cell_count)
        if len(samples) == cell_count:
            break
    if not samples:
        raise InputError(
            "No flagged roof lies in the calibrated domain and outside the quadrats. Score a "
            "larger area, or draw a capacity sample."
        )
    return pd.concat(samples).assign(inclusion_probability=len(samples) / len(flagged_keys))
