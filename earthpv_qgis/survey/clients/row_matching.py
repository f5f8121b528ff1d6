"""The check that each row of a returned file belongs to the unit that its id names.

A cell is a conflict only if it describes another unit of the review. One that was rounded, mangled
by a locale, edited or deleted is therefore none.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from ...core.arrays import BoolArray, FloatArray
from ...core.enums import Verdict
from ...core.errors import InputError
from ...core.numerals import to_ascii_numerals
from ...storage.spreadsheets import parse_number_variants
from ..rating import MEASURED_VERDICTS
from ..repository import Review
from .josm import get_largest_parts
from .responses import ResponseRow

_COORDINATE = re.compile(r"([-+]?\d+(?:[.,'\s]\d{3})*(?:[.,]\d+)?)(?:e[-+]?\d+)?", re.IGNORECASE)
_DECIMAL_SHIFTS = 10.0 ** np.arange(-17, 3)
_COORDINATE_TOLERANCE_DEG = 1e-6
_MIN_REPEATED_CONFLICTS = 2
"""One row may have a corrected roof area, or a slip. Sorting displaces at least two."""
_REMEDY = (
    "Nothing was imported, since answers would land on other units. Undo the sort or the shift, or "
    "enter the answers in a new copy of the sheet."
)

_UnitMatcher = Callable[[str], BoolArray]
"""Returns a mask of the units that a cell can describe."""


def match_rows(rows: list[ResponseRow], review: Review, path: Path) -> list[ResponseRow]:
    """Return the `rows` of `path` under the id of their own unit; raise InputError if unknown."""
    units = review.units
    indices = dict(zip(units.building_id.tolist(), range(len(units)), strict=True))
    answered = {
        index: row for index, row in enumerate(rows) if row.has_input and row.building_id in indices
    }
    sheet_rows = [row for row in answered.values() if row.reference.label]
    _check_reference_cells(sheet_rows, indices, review, path)
    _check_area_column(sheet_rows, path)
    return _reassign_pasted_tags(rows, indices, units)


def _check_reference_cells(
    rows: list[ResponseRow], indices: dict[str, int], review: Review, path: Path
) -> None:
    units = review.units
    ranks, areas_m2 = units["rank"].to_numpy(float), units.roof_area_m2.to_numpy(float)
    west, south, east, north = shapely.bounds(units.geometry.to_numpy()).T
    # Another draw numbers the same roofs differently.
    own_rows = [row for row in rows if row.draw_id in ("", review.settings.draw_id)]
    checks: list[tuple[str, list[ResponseRow], _UnitMatcher, int]] = [
        ("number", own_rows, lambda cell: _match_number(cell, ranks, 0), 1),
        ("lat", rows, lambda cell: _match_coordinate(cell, south, north), 1),
        ("lon", rows, lambda cell: _match_coordinate(cell, west, east), 1),
        ("roof_m2", rows, lambda cell: _match_number(cell, areas_m2, 1), _MIN_REPEATED_CONFLICTS),
    ]
    for column, checked_rows, match_units, min_count in checks:
        conflicts = [
            row
            for row in checked_rows
            if (cell := getattr(row.reference, column))
            and (mask := match_units(cell)).any()
            and not mask[indices[row.building_id]]
        ]
        if len(conflicts) >= min_count:
            row = conflicts[0]
            raise InputError(
                f"{path}, {row.reference.label}: its earthpv:id is that of number "
                f"{ranks[indices[row.building_id]]:.0f}, but its {column}, "
                f"{getattr(row.reference, column)!r}, is another unit's. {len(conflicts):,} "
                f"answered rows disagree so: a column was sorted or shifted alone. {_REMEDY} If "
                f"each answer is for the earthpv:id beside it, delete the column {column}."
            )


def _match_number(cell: str, values: FloatArray, tolerance: float) -> BoolArray:
    readings = np.array(parse_number_variants(cell))
    return np.asarray((np.abs(values - readings[:, None]) <= tolerance).any(axis=0))


def _match_coordinate(cell: str, minimum: FloatArray, maximum: FloatArray) -> BoolArray:
    """Return a mask of the ranges that hold `cell`, to within its last digit.

    The decimal point may be anywhere, since a locale reads 33.684422 as 33,684,422.
    """
    if not (match := _COORDINATE.fullmatch(to_ascii_numerals(cell))):
        return np.zeros(len(minimum), bool)
    values = float(re.sub(r"[^-\d]", "", match[1])) * _DECIMAL_SHIFTS
    tolerances = _DECIMAL_SHIFTS + _COORDINATE_TOLERANCE_DEG
    lower, upper = values - tolerances, values + tolerances
    is_possible = (upper >= minimum.min()) & (lower <= maximum.max())
    overlaps = (upper[is_possible, None] >= minimum) & (lower[is_possible, None] <= maximum)
    return np.asarray(overlaps.any(axis=0))


def _check_area_column(rows: list[ResponseRow], path: Path) -> None:
    """Raise InputError if the typed areas and the verdicts of `rows` are out of step."""
    misplaced = [
        row
        for row in rows
        if row.verdict not in (None, Verdict.MAPPED, *MEASURED_VERDICTS)
        and any(value > 0 for value in parse_number_variants(row.area))
    ]
    unmeasured_count = sum(row.verdict is Verdict.YES and not row.area for row in rows)
    if min(len(misplaced), unmeasured_count) >= _MIN_REPEATED_CONFLICTS:
        raise InputError(
            f"{path}, {misplaced[0].reference.label}: the area {misplaced[0].area!r} is one of "
            f"{len(misplaced):,} whose verdict is not yes, while {unmeasured_count:,} yeses have "
            f"none: a column was sorted or shifted alone. {_REMEDY} If the verdicts are right, "
            "delete those areas."
        )


def _reassign_pasted_tags(
    rows: list[ResponseRow], indices: dict[str, int], units: pd.DataFrame
) -> list[ResponseRow]:
    """Give each object of a tile the id of the unit whose outline it is.

    Pasting one roof's tags on another replaces its id too. A moved outline is no unit's, and keeps
    its id.
    """
    if not any(row.reference.bounds for row in rows):
        return rows
    boxes = shapely.bounds(get_largest_parts(units.geometry.to_numpy()))
    matched_rows = []
    for row in rows:
        matches = np.arange(len(boxes))
        for side, value in enumerate(row.reference.bounds or [np.nan]):
            matches = matches[np.abs(boxes[matches, side] - value) <= _COORDINATE_TOLERANCE_DEG]
        if len(matches) and indices.get(row.building_id, matches[0]) not in matches:
            row = replace(row, building_id=units.building_id.iloc[matches[0]])
        matched_rows.append(row)
    return matched_rows
