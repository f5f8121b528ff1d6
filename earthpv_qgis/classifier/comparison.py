"""Comparison of two scoring runs over the same buildings."""

from functools import partial
from pathlib import Path
from typing import TypedDict

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from ..core.arrays import IndexArray, safe_divide
from ..core.enums import SIMULATED_RECIPE
from ..core.errors import InputError
from ..core.parallel import map_parallel
from ..core.progress import Progress
from ..geometry import wkb as wkbs
from ..geometry.cells import format_cell_name, get_cell_box
from ..storage.documents import Provenance, build_provenance, to_jsonable
from ..storage.html import write_page
from ..storage.overwrite_protection import SUMMARY_FILE, ResultFormat
from ..storage.vector_writer import write_csv, write_layer
from .options import CompareScoresOptions
from .score_store import ScoreStore

COMPARISON_FORMAT = ResultFormat(
    "earthpv-comparison",
    1,
    "Compare the scores again.",
    ("cells.csv", "cells.gpkg", "flips.gpkg", "report.html"),
)
MAX_FLIPS = 200_000
"""The layer keeps this many flipped roofs, the largest shifts first; the counts are complete."""
_SHIFT_BIN_EDGES = np.array([-1, -0.3, -0.1, -0.03, 0.03, 0.1, 0.3, 1])
_SUM_COLUMNS = ["roofs", "newly_flagged", "no_longer_flagged", "sum_before", "sum_after"]
_MEAN_COLUMNS = ["mean_shift", "mean_absolute_shift"]


class ShiftHistogram(TypedDict):
    edges: list[float]
    roofs: list[int]


class Comparison(Provenance):
    """The content of a comparison's summary.json."""

    roofs: int
    """The number of roofs with a score in both runs."""
    newly_flagged: int
    no_longer_flagged: int
    sum_before: float
    sum_after: float
    """Sums of scores. Their difference is not growth."""
    mean_shift: float
    mean_absolute_shift: float
    only_before: int
    only_after: int
    simulated: bool
    same_model: bool
    shifts: ShiftHistogram


def compare_runs(options: CompareScoresOptions, progress: Progress) -> Comparison:
    """Write the differences between the scores in `options.before` and `options.after`."""
    runs = before, after = ScoreStore.open(options.before), ScoreStore.open(options.after)
    directory = Path(options.output)
    COMPARISON_FORMAT.check_directory(directory)
    keys = sorted(before.cells.keys() & after.cells.keys())
    rows = []
    counts = np.zeros(len(_SHIFT_BIN_EDGES) - 1, int)
    flips: list[pd.DataFrame] = []
    for row, histogram, cell_flips in map_parallel(partial(_compare_cell, *runs), keys, progress):
        rows.append(row)
        counts += histogram
        flips.append(cell_flips)
        if sum(map(len, flips)) > 2 * MAX_FLIPS or len(rows) == len(keys):
            flips = [pd.concat(flips).sort_values("shift", key=abs, ascending=False)[:MAX_FLIPS]]
        progress.report(0.9 * len(rows) / len(keys))
    if not (roof_count := counts.sum()):
        raise InputError("BEFORE and AFTER share no scored building. Score the same footprints.")
    cells = pd.DataFrame(rows)
    inputs = {"before": before.directory, "after": after.directory}
    summary: Comparison = to_jsonable(
        {
            **cells[_SUM_COLUMNS].sum().to_dict(),
            **{name: (cells[name] * cells.roofs).sum() / roof_count for name in _MEAN_COLUMNS},
            "only_before": before.manifest["scored"] - roof_count,
            "only_after": after.manifest["scored"] - roof_count,
            "simulated": SIMULATED_RECIPE in [run.manifest["settings"]["recipe"] for run in runs],
            "same_model": len({run.manifest["model_fingerprint"] for run in runs}) == 1,
            "shifts": {"edges": _SHIFT_BIN_EDGES, "roofs": counts},
            **build_provenance(directory, inputs, thresholds=[run.threshold for run in runs]),
        }
    )
    boxes = shapely.box(*np.array(list(map(get_cell_box, keys))).T)
    flip_wkb = pa.array(flips[0].pop("wkb"), "binary")
    with COMPARISON_FORMAT.stage_result(directory) as staging_directory:
        COMPARISON_FORMAT.write(staging_directory / SUMMARY_FILE, summary)
        write_csv(staging_directory / "cells.csv", cells)
        write_layer(staging_directory / "cells.gpkg", cells, wkbs.from_shapely(boxes))
        write_layer(staging_directory / "flips.gpkg", flips[0], flip_wkb)
        write_page(staging_directory / "report.html", "comparison.html", s=summary)
    progress.say(
        f"{summary['newly_flagged']:,.0f} roofs are newly flagged, "
        f"{summary['no_longer_flagged']:,.0f} no longer. That is not growth: measure it with a "
        "review on imagery of two dates."
    )
    return summary


def _compare_cell(
    before: ScoreStore, after: ScoreStore, key: int
) -> tuple[dict[str, object], IndexArray, pd.DataFrame]:
    """Return the row of cells.csv, the histogram of shifts and the flipped roofs of cell `key`."""
    old, new = before.read_roofs(key), after.read_roofs(key)
    identities = old.get_identities(), new.get_identities()
    _, old_rows, rows = np.intersect1d(*identities, return_indices=True)
    is_scored = ~np.isnan(old.score[old_rows] + new.score[rows])
    rows = rows[is_scored]
    old_score, new_score = old.score[old_rows[is_scored]], new.score[rows]
    was_flagged, is_flagged = old_score >= before.threshold, new_score >= after.threshold
    shift = new_score - old_score
    row = {
        "cell": format_cell_name(key),
        "roofs": len(rows),
        "newly_flagged": (is_flagged & ~was_flagged).sum(),
        "no_longer_flagged": (was_flagged & ~is_flagged).sum(),
        "sum_before": old_score.sum(),
        "sum_after": new_score.sum(),
        "mean_shift": safe_divide(shift.sum(), len(rows)),
        "mean_absolute_shift": safe_divide(np.abs(shift).sum(), len(rows)),
    }
    is_flipped = is_flagged != was_flagged
    flips = {
        "building_id": new.get_building_ids(rows[is_flipped]),
        "p_before": old_score[is_flipped],
        "p_after": new_score[is_flipped],
        "shift": shift[is_flipped],
        "newly_flagged": is_flagged[is_flipped],
        "wkb": new.get_wkb(rows[is_flipped]).to_numpy(),
    }
    return row, np.histogram(shift, _SHIFT_BIN_EDGES)[0], pd.DataFrame(flips)
