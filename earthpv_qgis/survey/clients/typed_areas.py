"""Parsing and plausibility checks of the panel areas that reviewers type."""

import re

import numpy as np
import shapely

from ...core.enums import UnitType, Verdict
from ...core.errors import InputError
from ...geometry.geodesy import compute_area_m2
from ...storage.spreadsheets import explain_non_number, parse_number_variants
from ..panel_attribution import build_shade, get_max_panel_area_m2
from ..rating import MEASURED_VERDICTS
from .base import RatingContext
from .responses import OFF_FOOTPRINT_AREA_TAG, SQUARE_FEET, ResponseRow

_WHOLE_ROOF = ("whole", "whole roof", "all")
_BLANK = ("", "-", "n/a", "na", "nan", "null", "none")
_NO_PANELS = ("no", "none", "new")
_UNKNOWN = ("?", "unclear")
_MIN_ROOF_M2 = 1
"""A smaller number is more likely a fraction of the roof, or a typo, than part of a module."""
_UNIT = re.compile(r"\s*(m2|m²|m\^2|sq\.? ?m\.?|qm|㎡)$")
_FEET_UNIT = re.compile(rf"\s*{SQUARE_FEET}\.?$")
_SQUARE_FOOT_M2 = 0.3048**2


def parse_areas(
    context: RatingContext, cells: dict[ResponseRow, str], is_baseline: bool
) -> dict[ResponseRow, float]:
    """Parse one column's `cells` as m². Unit sizes and other cells decide the decimal mark."""
    subject = "the earlier area" if is_baseline else "the area"
    sizes_m2, unit_types = context.units.roof_area_m2, context.units.unit_type
    candidates: dict[ResponseRow, list[float]] = {}
    areas_m2 = {}
    for row, cell in ((row, cell) for row, cell in cells.items() if cell):
        text, is_in_feet = _FEET_UNIT.subn("", _UNIT.sub("", cell.lower()))
        unit_m2 = _SQUARE_FOOT_M2 if is_in_feet else 1
        values = [unit_m2 * value for value in parse_number_variants(text)]
        if is_baseline and (text in _NO_PANELS or 0 in values):
            areas_m2[row] = 0.0
            continue
        is_blank = text in _BLANK or (is_baseline and text in _UNKNOWN)
        if is_blank or (0 in values and row.verdict is not Verdict.YES):
            continue
        size_m2 = sizes_m2[row.building_id]
        unit_type = UnitType(unit_types[row.building_id])
        max_m2 = get_max_panel_area_m2(size_m2, context.label, unit_type)
        min_m2, location = 0, "in a block"
        if unit_type is UnitType.ROOF:
            values = [size_m2] * 2 if text in _WHOLE_ROOF else values
            min_m2, location = _MIN_ROOF_M2, "on a roof"
        plausible = [value if min_m2 <= value <= max_m2 else np.nan for value in values]
        if not is_baseline and row.verdict not in (None, *MEASURED_VERDICTS):
            reason = "is given, but the verdict is not yes. Correct one of them."
        elif np.isnan(values).all():
            reason = explain_non_number(cell) or "is not a number. Write the m², such as 23.5."
        elif np.isnan(plausible).all():
            reason = f"cannot be {location} of {size_m2:,.0f} m². Give the panels' area in m²."
        else:
            candidates[row] = plausible
            continue
        context.reject(row.building_id, f"{subject} {cell!r} {reason}")
    fits_all = ~np.isnan(np.reshape(list(candidates.values()), (-1, 2))).any(axis=0)
    for row, plausible in candidates.items():
        possible = np.array(plausible)[fits_all if fits_all.any() else ~np.isnan(plausible)]
        if len(set(possible)) == 1:
            areas_m2[row] = round(float(possible[0]), 2)
        else:
            reason = "can be read in two ways. Write it without a thousands separator"
            context.reject(row.building_id, f"{subject} {cells[row]!r} {reason}, to one decimal.")
    if not is_baseline:
        for row, area_m2 in areas_m2.items():
            _check_off_footprint_area(context, row, area_m2)
    return areas_m2


def _check_off_footprint_area(context: RatingContext, row: ResponseRow, area_m2: float) -> None:
    """Raise InputError unless `area_m2` is known to leave out the PV that other units measure.

    A typed area has no position, so the roofs' PV cannot be removed from an off-footprint block.
    """
    if context.units.unit_type[row.building_id] != UnitType.OFF_FOOTPRINT.value:
        if not row.is_off_footprint_area:
            return
        reason = f"is under {OFF_FOOTPRINT_AREA_TAG}, which is only for off-footprint blocks. "
        reason += "Put all of this row's panels under earthpv:pv_m2."
    else:
        block = context.units.loc[row.building_id]
        shade_m2 = compute_area_m2(shapely.get_parts(build_shade(block, context.label))).sum()
        unshaded_m2 = max(block.roof_area_m2 - shade_m2, 0)
        if shade_m2 and not row.is_off_footprint_area:
            reason = (
                "may include panels of the known buildings in this block, which would count twice. "
                f"Put only the m² away from them under {OFF_FOOTPRINT_AREA_TAG}; if there are "
                "none, the verdict is no."
            )
        elif area_m2 > unshaded_m2:
            reason = (
                f"exceeds the {unshaded_m2:,.0f} m² of land away from the known buildings. Leave "
                "out their panels, or trace the arrays."
            )
        else:
            return
    unit_name = context.describe_unit(row.building_id)
    raise InputError(f"{unit_name}: the area {row.area!r} {reason} Nothing was imported.")
