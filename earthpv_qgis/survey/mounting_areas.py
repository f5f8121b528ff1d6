"""The panel area of each mounting class, estimated from a sample's traces."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ..core.arrays import safe_divide
from ..core.enums import Mounting
from ..geometry.geodesy import compute_area_m2
from .combined_sample import CombinedSample
from .rating import decode_mountings
from .sampling_design import compute_design_weights

MountingAreas = dict[Mounting | None, float]
"""The estimated panel area in m² of each class, with None for the unknown class."""


def decode_array_mountings(arrays: pd.DataFrame, ratings: pd.DataFrame) -> list[str]:
    """Return the value of each array's `Mounting`, or "" if it is unknown."""
    texts = ratings.mountings[arrays.rating]
    pairs = zip(texts, arrays.outline_index, strict=True)
    return [_get_mounting_value(text, index) if text else "" for text, index in pairs]


def _get_mounting_value(mountings: str, index: int) -> str:
    mounting = decode_mountings(mountings, index + 1)[index]
    return mounting.value if mounting else ""


def sum_by_mounting(
    sample: CombinedSample, ratings: pd.DataFrame, arrays: pd.DataFrame, off_footprint: pd.DataFrame
) -> MountingAreas:
    """Return the Horvitz-Thompson panel area of each class, from one of `ratings` per unit."""
    if not (ratings.mountings != "").any():
        return {}
    roofs = sample.roofs
    weights = [sample.blocks.weight.set_axis(sample.blocks.building_id)]
    untraced_m2 = 0.0
    if len(roofs):
        wave_count = len(sample.sampling_frames)
        coverage = np.ones((wave_count, len(roofs)), bool)
        weight = compute_design_weights(
            roofs, coverage, np.ones(wave_count), sample.roof_wave_follows
        )
        weights.append(pd.Series(weight, roofs.building_id))
        roof_m2 = weight * roofs.roof_area_m2 * (roofs.verdict == "yes")
        cover = safe_divide((weight * roofs.pv_m2).sum(), roof_m2[roofs.pv_m2.notna()].sum(), 0)
        untraced_m2 = cover * roof_m2[roofs.pv_m2.isna()].sum()
    weight_by_id = pd.concat(weights).astype(float).groupby(level=0).sum()
    typed = ratings[~ratings.is_from_outlines]
    typed = typed.assign(
        unit_m2=typed.pv_m2, mounting=[_get_mounting_value(text, 0) for text in typed.mountings]
    )
    areas = pd.concat([table[["building_id", "mounting", "unit_m2"]] for table in (arrays, typed)])
    weighted_m2 = areas.unit_m2.to_numpy(float) * weight_by_id[areas.building_id].to_numpy()
    off_footprint_m2 = compute_area_m2(off_footprint.geometry.to_numpy())
    values = np.concatenate([weighted_m2, off_footprint_m2, [untraced_m2]])
    totals = (
        pd.Series(values, [*areas.mounting, *off_footprint.mounting, ""]).groupby(level=0).sum()
    )
    return {Mounting(name) if name else None: float(m2) for name, m2 in totals.items() if m2 > 0}
