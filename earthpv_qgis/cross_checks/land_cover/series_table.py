"""Tables of NDVI series, with a row per feature and a numbered column per time step."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import date

import numpy as np
import pandas as pd

from ...core.arrays import FloatArray
from ...core.dates import parse_dates
from ...core.errors import InputError
from ...storage.memory_layer import MemoryLayer
from ...storage.spreadsheets import SHEET_SUFFIXES, normalise_column_name, parse_numbers, read_sheet
from ...storage.vector_layers import FileLayer, Layer, concat_fields
from .time_series import MAX_STEPS, MIN_STEPS, Calendar, fill_gaps

START_FIELD = "start_date"
_FILL_VALUES = -9999, -3000, -32768, 32767
"""Nodata values of common products; -3000 is that of MODIS."""
_MISSING = ("", "na", "nan", "n/a", "null", "none", "-")


def get_step_columns(prefix: str, steps: int) -> list[str]:
    return [f"{prefix}{step:02d}" for step in range(1, steps + 1)]


@dataclass(frozen=True)
class SeriesTable:
    values: FloatArray
    """Gap-filled (row, step) NDVI; a row with too few observations is all NaN."""
    calendar: Calendar
    fields: pd.DataFrame
    """All columns, with lower-case names."""

    @classmethod
    def from_fields(cls, fields: pd.DataFrame, prefix: str, source: object) -> SeriesTable:
        fields = fields.rename(columns=normalise_column_name)
        names = _find_step_columns(list(fields.columns), prefix)
        if not MIN_STEPS <= len(names) <= MAX_STEPS:
            raise InputError(
                f"{source} has {len(names)} columns named {prefix} and a number, and a series "
                f"needs {MIN_STEPS} to {MAX_STEPS}. Check PREFIX."
            )
        if fields.empty:
            raise InputError(f"{source} has no rows. Check the file, and any filter on it.")
        values = parse_number_columns(fields[names], source)
        values = np.where(np.isin(values, _FILL_VALUES), np.nan, values)
        observed = np.abs(values[~np.isnan(values)])
        if observed.size and np.median(observed) > 255:
            values = values / 10_000  # as MODIS stores it
        magnitude = np.abs(np.nan_to_num(values))
        if magnitude.max() > 1.001:
            row, step = np.unravel_index(magnitude.argmax(), magnitude.shape)
            raise InputError(
                f"{source} has {values[row, step]:g} in {names[step]}. Give NDVI from -1 to 1, or "
                "times 10,000, and leave gaps empty."
            )
        return cls(fill_gaps(values), _infer_calendar(fields, len(names), source), fields)


def read_fields(layer: Layer, prefix: str) -> pd.DataFrame:
    """Read the attribute table of `layer`, which need not have geometries."""
    if isinstance(layer, FileLayer) and layer.source.suffix.lower() in SHEET_SUFFIXES:
        expected = f"columns named {prefix} and a number"
        return read_sheet(
            layer.source, lambda names: len(_find_step_columns(names, prefix)) > 1, expected
        )
    if isinstance(layer, FileLayer):
        return layer.read_fields()
    if isinstance(layer, MemoryLayer):
        return layer.select_fields(bool).to_pandas()
    return concat_fields(layer.iter_batches(bool))


def parse_number_columns(columns: pd.DataFrame, source: object) -> FloatArray:
    """Parse all text `columns` together, since one alone may not reveal the decimal mark."""
    text = columns.select_dtypes(exclude="number").astype("string").fillna("")
    if text.size:
        cells = pd.concat([text[name].str.strip() for name in text])
        parsed = parse_numbers(cells.mask(cells.str.lower().isin(_MISSING), ""), source).to_numpy()
        columns = columns.assign(**dict(zip(text, parsed.reshape(text.shape[::-1]), strict=True)))
    return columns.to_numpy(float, na_value=np.nan)


def _find_step_columns(names: list[str], prefix: str) -> list[str]:
    pattern = re.compile(rf"{re.escape(normalise_column_name(prefix))}_?(\d[\d_]*)")
    suffixes = {name: match[1] for name in names if (match := pattern.fullmatch(name))}
    return sorted(suffixes, key=lambda name: [int(part) for part in suffixes[name].split("_")])


def _infer_calendar(fields: pd.DataFrame, steps: int, source: object) -> Calendar:
    stated = fields[START_FIELD].dropna().unique() if START_FIELD in fields else []
    days = [date.fromisoformat(day) for day in parse_dates(stated) if day]
    if not days:
        return Calendar(steps)
    newest = Calendar(steps, max(days))
    for day in sorted(days, reverse=True):
        if not Calendar(steps, day).is_aligned_with(newest):
            raise InputError(
                f"Series in {source} start in different seasons ({newest.first_day} and {day}), "
                "so their steps cannot be compared. Start all in the same month."
            )
    return newest
