"""Allocation of a sample's stored outlines to roofs, blocks and the off-footprint PV."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import shapely

from ..core.arrays import group_indices, may_intersect_boxes, safe_divide
from ..core.enums import Verdict
from ..core.progress import SILENT, Progress
from ..geometry.footprints import repair_polygons
from ..geometry.geodesy import compute_area_m2
from ..labels.installations import Installations
from .combined_sample import CombinedSample
from .double_counting import subtract_mapped_pv
from .marker_areas import MarkerImputer
from .mounting_areas import MountingAreas, decode_array_mountings, sum_by_mounting
from .overlooked_shares import add_shares, find_overlooked_shares
from .rating import AUDIT_INDEX, MEASURED_VERDICTS
from .sampling_frame import SamplingFrame
from .schema import Schema, is_in
from .traced_arrays import Remeasurement, clip_arrays


@dataclass(frozen=True)
class RoughPart:
    """The part of a rough outline in a block."""

    outline: shapely.Geometry
    cover: float
    is_off_footprint: bool


class TracedBlockSchema(Schema):
    """The columns that `TraceAllocation` adds to `CombinedSample.blocks`."""

    off_footprint_m2: float  # The off-footprint part of `pv_m2`; NaN unless it is a traced yes.
    outlines: shapely.Geometry  # The traced arrays of `pv_m2`, clipped to the block, or None.
    off_outlines: shapely.Geometry  # The off-footprint ones of those, or None.
    rough_parts: list[RoughPart]  # The rest of `pv_m2`, from points and covers; or None.


@dataclass(frozen=True)
class TraceAllocation:
    sample: CombinedSample
    """The sample with all areas measured on the current footprints."""
    frame: SamplingFrame
    """The frame with the off-footprint arrays that were traced for roofs as known PV."""
    mounting_m2: MountingAreas

    @classmethod
    def compute(
        cls, sample: CombinedSample, frame: SamplingFrame, progress: Progress = SILENT
    ) -> TraceAllocation:
        units = pd.concat([sample.roofs, sample.blocks]).drop_duplicates("building_id")
        if previous := sample.previous:  # both visits must be measured on the same footprints
            rated = pd.concat([previous.roofs, previous.blocks])
            baseline = remeasure_ratings(previous.ratings, rated, frame, progress)[0]
            if not baseline.equals(previous.ratings):
                sample = sample.with_previous(previous.with_ratings(baseline))
        ratings, current = remeasure_ratings(sample.ratings, units, frame, progress)
        if not ratings.equals(sample.ratings):
            sample = sample.with_ratings(ratings)
        ratings = _select_measurements(sample, current)
        arrays = current.arrays[current.arrays.rating.isin(ratings.index)]
        arrays = arrays.assign(mounting=decode_array_mountings(arrays, ratings))
        is_roof = is_in(arrays.building_id, sample.roofs.building_id)
        off_footprint = _select_off_footprint(arrays[is_roof], ratings, frame)

        ratings = ratings[ratings.unit_verdict == "yes"]
        traced = ratings[ratings.is_from_outlines]
        arrays = arrays[arrays.rating.isin(traced.index)]
        typical = _select_typical_ratings(ratings)
        typical_arrays = arrays[arrays.rating.isin(typical.index)]
        mounting_m2 = sum_by_mounting(sample, typical, typical_arrays, off_footprint)
        blocks = _add_block_outlines(sample.blocks, typical_arrays)
        shares_m2 = find_overlooked_shares(sample.roofs, ratings, arrays, frame, progress)
        exact_arrays = typical_arrays[~typical_arrays.is_rough]
        imputer = MarkerImputer.from_ratings(sample.ratings, exact_arrays, frame)
        roofs = add_shares(imputer.impute_roofs(sample.roofs), shares_m2)
        sample = replace(sample, roofs=roofs, blocks=imputer.impute_blocks(blocks))
        outlines = Installations.from_arrays(off_footprint.geometry.to_numpy())
        return cls(sample, frame.with_traced_pv(outlines), mounting_m2)


def remeasure_ratings(
    ratings: pd.DataFrame, units: pd.DataFrame, frame: SamplingFrame, progress: Progress = SILENT
) -> tuple[pd.DataFrame, Remeasurement]:
    """Return `ratings` with both areas measured on the footprints of `frame`, and the details."""
    units = units.drop_duplicates("building_id").set_index("building_id")
    arguments = units, frame.scores, frame.label, progress
    current = Remeasurement.compute(ratings, *arguments)
    earlier = ratings.assign(
        panels=ratings.panels_before, estimates=ratings.estimates_before, pv_m2=ratings.pv_m2_before
    )
    baseline = Remeasurement.compute(earlier, *arguments)
    areas = {"pv_m2": current.area_m2, "pv_m2_before": baseline.area_m2}
    return ratings.assign(**areas, pv_sd_m2=current.sd_m2, judged_m2=current.judged_m2), current


def _select_measurements(sample: CombinedSample, current: Remeasurement) -> pd.DataFrame:
    """Return the ratings with an area that the consensus uses, by row, with that consensus."""
    columns = ["building_id", "verdict", "pv_m2", "is_quarantined"]
    units = pd.concat([sample.roofs[columns], sample.blocks[columns]])
    units = units.drop_duplicates("building_id").set_index("building_id")
    units = units[~units.is_quarantined.astype(bool)]
    ratings = sample.ratings.reset_index(drop=True).assign(
        is_from_outlines=current.is_from_outlines
    )
    ratings = ratings[
        ratings.verdict.isin([verdict.value for verdict in MEASURED_VERDICTS])
        & ratings.pv_m2.notna()
        & (ratings.look != AUDIT_INDEX)
        & is_in(ratings.building_id, units.index)
    ]
    consensus = units.loc[ratings.building_id]
    return ratings.assign(
        unit_verdict=consensus.verdict.to_numpy(), unit_m2=consensus.pv_m2.to_numpy(float)
    )


def _select_typical_ratings(ratings: pd.DataFrame) -> pd.DataFrame:
    """Return each unit's rating that is nearest to its consensus area; a classified one on ties."""
    ranked = ratings.assign(
        deviation_m2=(ratings.pv_m2 - ratings.unit_m2).abs().round(1),
        is_unclassified=ratings.mountings == "",
    )
    order = ["is_from_outlines", "deviation_m2", "is_unclassified", "look"]
    ranked = ranked.sort_values(order, ascending=[False, True, True, True])
    return ranked.drop_duplicates("building_id")


def _select_off_footprint(
    arrays: pd.DataFrame, ratings: pd.DataFrame, frame: SamplingFrame
) -> pd.DataFrame:
    """Return the parts of the off-footprint `arrays` that neither the map nor an earlier trace has.

    Outvoted ratings are left out, and so are those whose stored area includes such an array.
    A rough outline is no mapped PV: the blocks estimate what it contains.
    """
    on_footprint_m2 = (arrays.area_m2 * ~arrays.is_off_footprint).groupby(arrays.rating).sum()
    ratings = ratings.loc[on_footprint_m2.index]
    is_separate = ratings.is_from_outlines | (ratings.pv_m2 <= 1.01 * on_footprint_m2)
    is_outvoted = (ratings.verdict == Verdict.YES.value) & (ratings.unit_verdict != "yes")
    accepted = ratings.index[is_separate & ~is_outvoted]
    arrays = arrays[arrays.is_off_footprint & ~arrays.is_rough & arrays.rating.isin(accepted)]
    mapped = frame.mapped.installations
    bounds = shapely.bounds(arrays.geometry.to_numpy()).reshape(-1, 4)
    known = mapped.take(may_intersect_boxes(mapped.bounds, bounds))
    parts = [arrays[:0]]
    for _, array in arrays.iterrows():
        traced = Installations.from_arrays(np.array([array.geometry]))
        if len(new := subtract_mapped_pv(traced, known, frame.quadrats)):
            known += new
            parts.append(arrays.loc[[array.name]].assign(geometry=new.geometry))
    return pd.concat(parts)


def _add_block_outlines(blocks: pd.DataFrame, arrays: pd.DataFrame) -> pd.DataFrame:
    """Add the `TracedBlockSchema` columns to `blocks`, from the `arrays` of one rating for each."""
    ids = pd.Index(blocks.building_id.unique())
    shapes = blocks.drop_duplicates("building_id").geometry.to_numpy()
    is_traced = ids.isin(arrays.building_id)
    arrays = arrays[arrays.building_id.isin(ids) & (arrays.unit_m2 > 0)]
    block = ids.get_indexer(arrays.building_id)
    clipped = repair_polygons(clip_arrays(arrays.geometry.to_numpy(), shapes[block]))[0]
    is_off_footprint = arrays.is_off_footprint.to_numpy()
    off_m2 = np.bincount(block, arrays.unit_m2 * is_off_footprint, len(ids))
    fraction = safe_divide(off_m2, np.bincount(block, arrays.unit_m2, len(ids)), 0)
    outlines, off_outlines, rough_parts = np.full((3, len(ids)), None, object)
    outlines[is_traced] = off_outlines[is_traced] = shapely.MultiPolygon()
    is_rough = arrays.is_rough.to_numpy()
    cover = safe_divide(arrays.unit_m2.to_numpy(), compute_area_m2(clipped), 0)
    for index, block_rows in group_indices(block):
        rough, rows = block_rows[is_rough[block_rows]], block_rows[~is_rough[block_rows]]
        rough_parts[index] = list(
            map(RoughPart, clipped[rough], cover[rough], is_off_footprint[rough])
        )
        outlines[index] = shapely.MultiPolygon(list(shapely.get_parts(clipped[rows])))
        if len(off_rows := rows[is_off_footprint[rows]]):
            off_outlines[index] = shapely.multipolygons(shapely.get_parts(clipped[off_rows]))
    row = ids.get_indexer(blocks.building_id)
    return TracedBlockSchema.add_to(
        blocks,
        off_footprint_m2=blocks.pv_m2 * np.where(is_traced, fraction, np.nan)[row],
        outlines=outlines[row],
        off_outlines=off_outlines[row],
        rough_parts=rough_parts[row],
    )
