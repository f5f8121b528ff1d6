"""Whether the off-footprint check still complements the roof sample after the footprints changed.

The check measures what the footprints at its draw leave out. PV on a footprint that was removed
since is in neither sample, and nor is PV on an added one until a wave of roofs includes it.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import shapely
from scipy.spatial import cKDTree

from ...core.arrays import FloatArray, GeometryArray, intersects_box, may_intersect_boxes
from ...core.enums import Design
from ...core.memo import hash_content
from ...events.migrations import fill_missing_frames
from ...geometry.footprints import get_representative_points, repair_polygons
from ...geometry.geodesy import compute_area_m2
from ...survey.frame_coverage import (
    NEGLIGIBLE_UNDERCOVERAGE,
    get_square_keys,
    match_footprints,
    summarize_frame,
)

if TYPE_CHECKING:
    from ...survey.combined_sample import CombinedSample
    from ...survey.sampling_frame import SamplingFrame

_BOUNDS_TOLERANCE_DEGREES = 1e-6
REMOVED_FOOTPRINTS_REASON = (
    "they shaded footprints that are missing now, so the PV on those is in no sample. Give the "
    "footprints that the blocks were drawn with, or add a review with DESIGN blocks."
)
ADDED_FOOTPRINTS_REASON = (
    "footprints were added since, and the PV on those is in no sample. Give the footprints that "
    "the blocks were drawn with, or add a wave of roofs (Draw a review, with EXTEND) and rate it."
)


def explain_changed_footprints(
    blocks: pd.DataFrame, sample: CombinedSample, frame: SamplingFrame
) -> str | None:
    """Return why the weighted check `blocks` do not fit the footprints of `frame`, with the remedy.

    Changes of up to NEGLIGIBLE_UNDERCOVERAGE of the roof area are ignored.
    """
    roof_count = sum(record.buildings for record in frame.scores.cells.values())
    reviews = [review for review in sample.reviews if review.design is Design.CAPACITY]
    waves = [wave for review in reviews for wave in review.settings.block_waves]
    stored = shapely.get_parts(shapely.from_wkt(blocks.neighbours.to_numpy(object)))
    current, unsampled = _read_current_footprints(blocks, sample, frame)
    has_same_count = {wave.get("frame_roofs") for wave in waves} == {roof_count}
    if has_same_count and _has_all_boxes(current, stored, blocks.geometry.to_numpy()):
        return None  # unchanged footprints need no matching, which takes a second
    stored = repair_polygons(stored[~pd.Index(shapely.to_wkb(stored)).duplicated()])[0]
    stored = stored[~shapely.is_missing(stored)]
    tree, weight = shapely.STRtree(blocks.geometry.to_numpy()), blocks.weight.to_numpy()

    def estimate_area_m2(footprints: GeometryArray) -> float:
        points = shapely.points(*get_representative_points(footprints))
        footprint, block = tree.query(points, "within")
        is_inside = shapely.intersects(frame.area, points[footprint])
        return float(compute_area_m2(footprints)[footprint] @ (weight[block] * is_inside))

    max_change_m2 = NEGLIGIBLE_UNDERCOVERAGE * estimate_area_m2(stored)
    removed_m2 = estimate_area_m2(stored[match_footprints(stored, current) < 0])
    added_m2 = estimate_area_m2(unsampled[match_footprints(unsampled, stored) < 0])
    if removed_m2 + added_m2 <= max_change_m2:
        return None
    return ADDED_FOOTPRINTS_REASON if removed_m2 <= max_change_m2 else REMOVED_FOOTPRINTS_REASON


def _has_all_boxes(current: GeometryArray, stored: GeometryArray, blocks: GeometryArray) -> bool:
    """Return whether each of `stored` that meets `blocks` has the bounds of one of `current`."""
    in_blocks = stored[shapely.STRtree(blocks).query(stored)[0]]
    distances, _ = cKDTree(shapely.bounds(current)).query(shapely.bounds(in_blocks))
    return bool((distances < _BOUNDS_TOLERANCE_DEGREES).all())


def _read_current_footprints(
    blocks: pd.DataFrame, sample: CombinedSample, frame: SamplingFrame
) -> tuple[GeometryArray, GeometryArray]:
    """Return the footprints near `blocks`, and those of them that the roof sample may lack.

    The latter are in squares that no rated wave of roofs has in its frame with the current count.
    """
    boxes = shapely.bounds(blocks.geometry.to_numpy())
    waves = np.unique(sample.roofs.wave[sample.roofs.is_included])
    wave_frames = [sample.sampling_frames[wave] for wave in waves]
    current, unsampled = [np.empty(0, object)], [np.empty(0, object)]
    frames_hash = hash_content(wave_frames).hex()

    def read_cell(key: int, near_boxes: FloatArray) -> tuple[GeometryArray, GeometryArray]:
        roofs = frame.scores.read_roofs(key)
        square = get_square_keys(roofs.bounds)
        squares = summarize_frame(square, roofs.area_m2)
        is_sampled = np.zeros(len(squares), bool)
        for wave_frame in fill_missing_frames(wave_frames, squares):
            is_sampled |= (wave_frame.roofs.reindex(squares.index) == squares.roofs).to_numpy()
        rows = np.flatnonzero(may_intersect_boxes(roofs.bounds, near_boxes))
        polygons = roofs.get_polygons(rows)
        return polygons, polygons[~np.isin(square[rows], squares.index[is_sampled])]

    for key, extent in zip(*frame.scores.extents, strict=True):
        if len(near := boxes[intersects_box(boxes, extent)]):
            read = partial(read_cell, int(key), near)
            cell = frame.scores.memo.get_value(("block footprints", key), read, near, frames_hash)
            current.append(cell[0])
            unsampled.append(cell[1])
    return np.concatenate(current), np.concatenate(unsampled)
