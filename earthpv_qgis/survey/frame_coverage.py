"""Coverage of the current footprints by the sampling frames of a review's waves.

A wave's sampling frame is summarised by the `roofs` count and `roof_area_m2` of each square.
"""

import numpy as np
import pandas as pd
import shapely

from ..core.arrays import (
    BoolArray,
    FloatArray,
    GeometryArray,
    IndexArray,
    group_indices,
    safe_divide,
)
from ..geometry.cells import get_cell_key
from ..geometry.km_grid import SQUARE_KEYS_PER_CELL, assign_squares
from .schema import is_in

MIN_SAMPLE_SIZE = 30
"""Fewer clear verdicts give no total, because its interval would be unreliable."""
MAX_UNCLEAR_FRACTION = 0.5
MAX_SKIPPED_FRACTION = 0.25
"""Fraction of the predicted PV. Later roofs cannot represent the large ones that come first."""
MAX_FRAME_GROWTH = 1.1
"""A square is not covered if its roof count and roof area both grew by more than this factor."""
NEGLIGIBLE_UNDERCOVERAGE = 0.02
"""Undercoverage below this fraction of the roof area is ignored."""
MIN_MATCH_OVERLAP = 0.25
"""An edited footprint matches a sampled one if they share this fraction of the smaller."""


def summarize_frame(square_keys: IndexArray, roof_area_m2: FloatArray) -> pd.DataFrame:
    """Return the roof count and area per square, given each roof's square and area."""
    codes, keys = pd.factorize(square_keys)
    return pd.DataFrame(
        {"roof_area_m2": np.bincount(codes, roof_area_m2), "roofs": np.bincount(codes)}, keys
    )


def get_square_keys(bounds: FloatArray) -> IndexArray:
    """Return the key of the square of each row of `bounds`, in any cell."""
    west, south, east, north = bounds.T
    keys = get_cell_key((west + east) / 2, (south + north) / 2) * SQUARE_KEYS_PER_CELL
    for cell, rows in group_indices(keys // SQUARE_KEYS_PER_CELL):
        keys[rows] += assign_squares(cell, bounds[rows])
    return keys


def find_covered_squares(wave_frame: pd.DataFrame, current_frame: pd.DataFrame) -> BoolArray:
    """Return which squares of `current_frame` have not outgrown `wave_frame`."""
    wave_frame = wave_frame.reindex(current_frame.index, fill_value=0)
    area_m2 = current_frame.roof_area_m2.to_numpy()
    is_covered = area_m2 <= MAX_FRAME_GROWTH * wave_frame.roof_area_m2.to_numpy()
    # The same buildings with larger outlines are still covered.
    has_same_count = (current_frame.roofs <= MAX_FRAME_GROWTH * wave_frame.roofs).to_numpy()
    is_covered |= has_same_count & (area_m2 <= 2 * wave_frame.roof_area_m2.to_numpy())
    is_negligible = area_m2[~is_covered].sum() < NEGLIGIBLE_UNDERCOVERAGE * area_m2.sum()
    return np.asarray(is_covered | is_negligible)


def compute_frame_fraction(wave_frame: pd.DataFrame, current_frame: pd.DataFrame) -> FloatArray:
    """Return, per square of `current_frame`, the fraction of its roofs that `wave_frame` had.

    All panels on a new building are new, so older roofs must not represent it in the growth.
    """
    at_draw = wave_frame.reindex(current_frame.index, fill_value=0)[current_frame.columns]
    return np.asarray(safe_divide(at_draw.values, current_frame.values, 1).max(axis=1).clip(max=1))


def find_representative_waves(roofs: pd.DataFrame) -> BoolArray:
    """Return, per roof, whether its wave has enough included roofs to represent the other ones."""
    return np.asarray(roofs.is_included.groupby(roofs.wave).transform("sum") >= MIN_SAMPLE_SIZE)


def accumulate_skipped_fraction(roofs: pd.DataFrame, pv_fraction: FloatArray) -> FloatArray:
    """Return, per roof, the sum of `pv_fraction` over the skipped roofs before it in its review.

    Each term is multiplied by its inclusion probability, because many similar roofs can represent
    an unlikely one. The unrated end of a representative wave is not skipped.
    """
    is_answered = is_in(roofs.building_id, roofs.building_id[roofs.is_included])
    is_reached = roofs.is_included[::-1].groupby(roofs.wave).cummax()[::-1]
    is_represented = ~is_reached & find_representative_waves(roofs)
    skipped = (roofs.inclusion_probability * pv_fraction).mask(is_answered | is_represented, 0)
    return skipped.groupby(roofs.review_index).cumsum().to_numpy()


def match_footprints(sampled: GeometryArray, footprints: GeometryArray) -> IndexArray:
    """Return, per `sampled` outline, the index in `footprints` with the highest IoU, or -1."""
    sample_index, footprint_index, overlap = _find_overlaps(sampled, footprints)
    area_sum = shapely.area(sampled[sample_index]) + shapely.area(footprints[footprint_index])
    order = np.argsort(overlap / (area_sum - overlap))
    matches = np.full(len(sampled), -1)
    matches[sample_index[order]] = footprint_index[order]
    return matches


def allocate_footprint_area(
    sampled: GeometryArray, neighbours: GeometryArray, footprints: GeometryArray
) -> FloatArray:
    """Return the area of `footprints` that each `sampled` outline represents, in CRS units.

    Each footprint is divided among the outline and its `neighbours` by overlap. Where neighbours
    were not stored, an outline represents at most twice its own area.
    """
    sample_index, footprint_index, overlap = _find_overlaps(sampled, footprints)
    matched = footprints[footprint_index]
    neighbour_overlap = shapely.area(shapely.intersection(neighbours[sample_index], matched))
    neighbour_overlap[neighbour_overlap < overlap / 2] = 0  # slivers from small shifts
    allocated = shapely.area(matched) * overlap / (overlap + np.nan_to_num(neighbour_overlap))
    area = np.bincount(sample_index, allocated, len(sampled))
    own_area = shapely.area(sampled)
    return np.where(shapely.is_missing(neighbours) & (area > 2 * own_area), own_area, area)


def _find_overlaps(
    sampled: GeometryArray, footprints: GeometryArray
) -> tuple[IndexArray, IndexArray, FloatArray]:
    sample_index, footprint_index = shapely.STRtree(footprints).query(sampled, "intersects")
    pairs = sampled[sample_index], footprints[footprint_index]
    overlap = shapely.area(shapely.intersection(*pairs))
    keep = overlap >= MIN_MATCH_OVERLAP * np.minimum(*map(shapely.area, pairs))
    return sample_index[keep], footprint_index[keep], overlap[keep]
