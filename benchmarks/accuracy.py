"""Comparison of estimates with the truth, summarised over many draws."""

import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from unittest.mock import patch

import numpy as np
import pandas as pd

from earthpv_qgis.storage import charts
from earthpv_qgis.survey.clients import josm


@contextmanager
def skip_unmeasured_work():
    """Skip charts and JOSM tiles. No estimate changes."""
    with (
        patch.object(charts, "_render_svg", lambda *_: b"<svg/>"),
        patch.object(josm, "write_osm_batches", lambda *_: None),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def make_comparison_row(case, quantity, truth):
    return {"case": case, **quantity, "truth": truth}


def map_in_processes(task, items, processes):
    if processes == 1:
        return pd.concat(map(pd.DataFrame, map(task, items)), ignore_index=True)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(processes, get_context("spawn")) as executor:
        return pd.concat(map(pd.DataFrame, executor.map(task, items)), ignore_index=True)


def format_accuracy_table(rows):
    """Summarise `rows` by case.

    The typical error is truth-weighted, so empty areas do not dominate.
    """

    def summarise_case(case_rows):
        ratio = (case_rows.estimate / case_rows.truth)[case_rows.truth > 0]
        width = ((case_rows.high - case_rows.low) / 2 / case_rows.estimate)[case_rows.estimate > 0]
        return pd.Series(
            {
                "estimates": len(case_rows),
                "median/truth": ratio.median(),
                "RMS error": np.sqrt(((ratio - 1) ** 2).mean()),
                "typical error": (case_rows.estimate - case_rows.truth).abs().sum()
                / case_rows.truth.sum(),
                "holds": case_rows.truth.between(
                    case_rows.low - 1e-6, case_rows.high + 1e-6
                ).mean(),
                "too low": (case_rows.high + 1e-6 < case_rows.truth).mean(),
                "half-width": width.median(),
            }
        )

    return rows.groupby("case", sort=False).apply(summarise_case).round(3).to_string()
