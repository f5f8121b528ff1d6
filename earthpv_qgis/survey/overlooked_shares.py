"""Shares of sampled roofs in arrays that their reviewers took for a neighbour's."""

from __future__ import annotations

import numpy as np
import pandas as pd
import shapely

from ..core.arrays import may_intersect_boxes, safe_divide
from ..core.progress import Progress
from ..labels.installations import dissolve_polygons
from .sampling_frame import SamplingFrame
from .schema import is_in
from .traced_arrays import FootprintShares


def find_overlooked_shares(
    roofs: pd.DataFrame,
    ratings: pd.DataFrame,
    arrays: pd.DataFrame,
    frame: SamplingFrame,
    progress: Progress,
) -> pd.Series:
    """Return, by building id, the shares of `roofs` in known arrays that their reviewers left out.

    Footprints are offset, so a reviewer may rightly see a neighbour's array and answer no. The main
    roof gets only its own share, and the rest would be lost. An array is known from the map, or
    from the traces of another roof. If most areas were not measured by sharing, the main roofs
    have their arrays whole, and nothing is lost.
    """
    ratings = ratings[is_in(ratings.building_id, roofs.building_id)]
    arrays = arrays[arrays.rating.isin(ratings.index)]
    shared = arrays[arrays.is_shared]
    if shared.rating.nunique() <= (~ratings.is_from_outlines & (ratings.panels != "")).sum():
        return pd.Series(dtype=float)
    is_no = roofs.verdict == "no"
    is_open = is_no | is_in(roofs.building_id, arrays.building_id)
    mapped = frame.mapped.installations
    footprints = roofs.geometry[is_open].to_numpy()
    is_near = may_intersect_boxes(mapped.bounds, shapely.bounds(footprints))
    outlines = mapped.geometry[mapped.has_area & is_near]
    outlines = outlines[np.unique(shapely.STRtree(outlines).query(footprints, "intersects")[1])]
    traces = shared.geometry.to_numpy()
    traces = np.delete(traces, shapely.STRtree(outlines).query(traces, "intersects")[0])
    known = np.concatenate([outlines, traces[np.unique(dissolve_polygons(traces)[1])]])

    pairs = FootprintShares.compute(known, frame.scores, frame.label, progress).pairs
    pairs = pairs[pairs.array_index.duplicated(keep=False)]
    pairs = pairs.sort_values("share_m2", ascending=False, kind="stable")
    is_main = ~pairs.array_index.duplicated()
    array_index, trace = shapely.STRtree(arrays.geometry.to_numpy()).query(known, "intersects")
    traced_pairs = pd.MultiIndex.from_arrays([array_index, arrays.building_id.to_numpy()[trace]])
    is_traced = pd.MultiIndex.from_frame(pairs[["array_index", "building_id"]]).isin(traced_pairs)
    # A main roof that was rated without tracing the array has refuted it, or counts it whole.
    is_rated = is_in(pairs.building_id, roofs.building_id[is_no | (roofs.verdict == "yes")])
    is_doubtful = pairs.array_index.isin(pairs.array_index[is_main & is_rated & ~is_traced])
    is_doubtful &= ~pairs.array_index.isin(array_index)
    is_overlooked = ~is_traced & ~is_doubtful & is_in(pairs.building_id, roofs.building_id[is_open])
    is_overlooked &= ~is_main | pairs.array_index.isin(array_index)
    return pairs[is_overlooked].groupby("building_id").share_m2.sum()


def add_shares(roofs: pd.DataFrame, shares_m2: pd.Series) -> pd.DataFrame:
    """Add `shares_m2` to the areas of `roofs` at both dates. A no with a share becomes a yes."""
    if shares_m2.empty:
        return roofs
    added_m2 = roofs.building_id.map(shares_m2).fillna(0)
    is_new = (added_m2 > 0) & (roofs.verdict == "no")
    weight = roofs.subsample_weight.mask(is_new, 1)
    return roofs.assign(
        verdict=roofs.verdict.mask(is_new, "yes"),
        pv_probability=roofs.pv_probability.mask(is_new, 1),
        probability_sd=roofs.probability_sd.mask(is_new, 0),
        subsample_weight=weight,
        pv_m2=roofs.pv_m2.mask(is_new, 0) + safe_divide(added_m2, weight, 0),
        baseline_m2=roofs.baseline_m2 + added_m2,
    )
