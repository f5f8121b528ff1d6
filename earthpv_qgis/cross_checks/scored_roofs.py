"""Read the scored roofs that a cross-check examines."""

from pathlib import Path

import numpy as np
import pandas as pd

from ..classifier.applicability import compute_square_densities
from ..classifier.score_store import ScoreStore
from ..core.arrays import FloatArray, may_intersect_boxes
from ..core.errors import InputError
from ..core.parallel import map_parallel
from ..core.progress import SILENT, Progress
from ..geometry.km_grid import assign_squares
from ..labels.quadrats import find_column
from .land_cover.series_table import parse_number_columns


def read_scored_roofs(
    scores: Path | str,
    flagged_only: bool = True,
    boxes: FloatArray | None = None,
    progress: Progress = SILENT,
) -> pd.DataFrame:
    """Return the roofs of `scores` that touch `boxes`, with `flagged` and a shapely `geometry`.

    `density_per_km2` is that of the roof's square, which selects its calibration stratum.
    """
    store = ScoreStore.open(scores)
    area = store.read_area()
    threshold = store.manifest["deployment_threshold"]
    min_score = threshold if flagged_only else 0

    def read_cell(key: int) -> pd.DataFrame:
        roofs = store.read_roofs(key)
        selected = roofs.score >= min_score
        if boxes is not None:
            selected &= may_intersect_boxes(roofs.bounds, boxes)
        rows = np.flatnonzero(selected)
        square = assign_squares(key, roofs.bounds)
        return roofs.to_dataframe(rows).assign(
            density_per_km2=compute_square_densities(key, square, area)[square[rows]],
            flagged=roofs.score[rows] >= threshold,
        )

    keys, extents = store.extents
    if boxes is not None:
        keys = keys[may_intersect_boxes(extents, boxes)]
    tables = [table for table in map_parallel(read_cell, keys, progress) if len(table)]
    if not tables:
        raise InputError(
            f"{store.directory} has no matching roof in this area. Check that the scores cover it."
        )
    return pd.concat(tables, ignore_index=True)


def read_numeric_field(fields: pd.DataFrame, name: str) -> FloatArray:
    """Parse the field `name`, matched case-insensitively; all NaN if it is absent."""
    values = find_column(fields, name)
    if values is None:
        return np.full(len(fields), np.nan)
    return parse_number_columns(values.to_frame(), name)[:, 0]
