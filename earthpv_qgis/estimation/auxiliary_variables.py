"""The auxiliary variables of a cell's roofs, from nothing that the sample could have changed."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import shapely

from ..classifier.score_store import CellRoofs
from ..core.arrays import BoolArray, FloatArray, GeometryArray
from ..geometry.footprints import parse_building_ids
from ..geometry.spatial_join import join_points_to_regions
from ..survey.sampling_design import SCORE_FLOOR, predict_pv_probability
from ..survey.sampling_frame import KnownPv, RoofStates, SamplingFrame
from .prediction import RoofPredictions, predict_roofs
from .quadrat_estimator import QuadratCalibration


def read_out_of_fold_scores(frame: SamplingFrame, with_quadrats: bool) -> pd.Series:
    """Return the out-of-fold score of each rated roof that trained the model, by footprint hash.

    `with_quadrats` adds the roofs of the quadrats.
    """
    tables = []
    columns = ["building_id", "p_roofclf"]
    if training := frame.training_result:
        tables.append(training.read_rated_roofs(columns))
        if training.summary["buildings"]["total"] and with_quadrats:
            tables.append(training.read_roofs(columns))
    if not (tables := [table for table in tables if len(table)]):
        return pd.Series(dtype=float)
    roofs = pd.concat(tables).dropna().drop_duplicates("building_id")
    return pd.Series(roofs.p_roofclf.to_numpy(), parse_building_ids(roofs.building_id))


def sum_cross_fitted_predictions(
    frame: SamplingFrame, quadrats: GeometryArray
) -> tuple[FloatArray, float]:
    """Return the predicted panel area in each of `quadrats`, and in all of `frame`."""
    out_of_fold_scores = read_out_of_fold_scores(frame, with_quadrats=True)
    tree = shapely.STRtree(quadrats)
    by_quadrat_m2, total_m2 = np.zeros(len(quadrats)), 0.0
    for key, extent in zip(*frame.scores.extents, strict=True):
        roofs = frame.scores.read_roofs(int(key))
        score = out_of_fold_scores.reindex(roofs.get_identities()).to_numpy()
        score = np.where(np.isnan(score), roofs.score, score)
        array_m2 = roofs.area_m2 * frame.cover(roofs.area_m2)
        predicted_m2 = predict_pv_probability(roofs.area_m2, score) * array_m2
        total_m2 += predicted_m2.sum()
        near = tree.query(shapely.box(*extent))
        lon, lat = (roofs.bounds[:, :2] + roofs.bounds[:, 2:]).T / 2
        roof, quadrat = join_points_to_regions(lon, lat, quadrats[near])
        by_quadrat_m2 += np.bincount(near[quadrat], predicted_m2[roof], len(quadrats))
    return by_quadrat_m2, total_m2


@dataclass(frozen=True)
class RoofAuxiliaries:
    """The counterparts of a cell's current states, known PV and predictions, as of the draw."""

    states: RoofStates
    known: KnownPv
    prediction: RoofPredictions
    in_later_site: BoolArray
    """Whether each roof lies in a solar park that was mapped after the draw."""

    @classmethod
    def from_cell(
        cls,
        roofs: CellRoofs,
        current_states: RoofStates,
        current_known: KnownPv,
        frame: SamplingFrame,
        calibration: QuadratCalibration | None,
        out_of_fold_scores: pd.Series,
    ) -> RoofAuxiliaries:
        """Allocate the map of `frame.at_draw` to `roofs`, and cross-fit their predictions."""
        states, known = current_states, current_known
        if not frame.is_unchanged_since_draw:
            states = frame.at_draw.classify_roofs(roofs)
            known = frame.at_draw.allocate_known_pv(roofs.record.key, roofs, states)
            # An enumerated roof is in a census stratum, for which the current map is the truth.
            in_site = states.in_site & current_states.in_site
            is_enumerated = in_site | states.in_quadrat
            known_m2 = np.where(is_enumerated, current_states.known_m2, states.known_m2)
            states = replace(states, in_site=in_site, known_m2=known_m2)
        prediction = predict_roofs(roofs, states, frame, calibration)
        if len(out_of_fold_scores):
            scores = out_of_fold_scores.reindex(roofs.get_identities()).to_numpy()
            factor = np.maximum(scores, SCORE_FLOOR) / np.maximum(roofs.score, SCORE_FLOOR)
            predicted_m2 = prediction.predicted_m2 * np.nan_to_num(factor, nan=1)
            prediction = replace(prediction, predicted_m2=predicted_m2)
        in_later_site = current_states.in_site & ~states.in_site & ~states.in_quadrat
        return cls(states, known, prediction, in_later_site)
