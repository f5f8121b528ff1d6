"""The auxiliary variable: the panel area that the model predicts on each roof of a cell."""

from dataclasses import dataclass

import numpy as np

from ..classifier.score_store import CellRoofs
from ..core.arrays import BoolArray, FloatArray, IndexArray
from ..core.size_bins import get_size_bin
from ..labels.roof_attribution import MIN_PV_FRACTION
from ..survey.greg_estimator import compute_model_variance
from ..survey.sampling_design import predict_pv_probability
from ..survey.sampling_frame import RoofStates, SamplingFrame
from .quadrat_estimator import QuadratCalibration
from .units import BIN_COUNT, MODELLED, SCORED, UNSCORED, SizeSums

_MIN_RELATIVE_RATE = 0.2
"""Relative to the default cover. A size class with no PV in the quadrats may still have some."""


@dataclass(frozen=True)
class RoofPredictions:
    """The first four arrays have a value for each roof."""

    group: IndexArray
    predicted_m2: FloatArray
    """0 where the PV is known."""
    roof_variance: FloatArray
    is_mapped: BoolArray
    size_sums: SizeSums
    weighted_m2: FloatArray
    """See `QuadratCalibration.sum_weighted_area`."""


def predict_roofs(
    roofs: CellRoofs,
    states: RoofStates,
    frame: SamplingFrame,
    calibration: QuadratCalibration | None,
) -> RoofPredictions:
    """Predict score × area × the rate of `calibration`, or × the cover outside its scope."""
    area = roofs.area_m2
    score = roofs.score
    bins = get_size_bin(area)
    is_scored = ~np.isnan(score)
    array_m2 = area * frame.cover(area)
    # A prior adoption rate by roof size. A review corrects its level and slope.
    prior_m2 = predict_pv_probability(area, np.nan) * array_m2
    probability = predict_pv_probability(area, score)
    m2 = probability * array_m2

    rows = np.flatnonzero(states.is_modelled)
    known_m2 = states.known_m2[rows]
    modelled = np.zeros(len(rows))
    floor_known_m2: FloatArray = np.zeros(())
    weighted_m2: FloatArray = np.zeros(())
    if calibration:
        features = area[rows], score[rows], roofs.sppi[rows]
        density = states.density[rows]
        rate = calibration.ratios.get_roof_rates(area[rows], density)
        modelled = calibration.rule.compute_weights(*features) * area[rows] * rate
        weighted_m2 = calibration.sum_weighted_area(*features, density)
        if calibration.floor:
            floor_known_m2 = calibration.floor[0].compute_weights(*features) @ known_m2
        score_rate = calibration.score_ratios.get_roof_rates(area[rows], density)
        by_score = probability[rows] * area[rows] * score_rate
        m2[rows] = np.maximum(by_score, _MIN_RELATIVE_RATE * m2[rows])
    sums = SizeSums(
        modelled_count=np.bincount(bins[rows], None, BIN_COUNT),
        score_sum=np.bincount(bins[rows], score[rows], BIN_COUNT),
        mapped_on_roofs_m2=np.bincount(bins, states.mapped_m2, BIN_COUNT),
        modelled_m2=np.bincount(bins[rows], modelled, BIN_COUNT),
        known_m2=np.bincount(bins[rows], known_m2, BIN_COUNT),
        floor_known_m2=floor_known_m2,
        scored_m2=np.array([m2 @ is_scored, prior_m2 @ is_scored]),
    )

    is_mapped = states.known_m2 >= MIN_PV_FRACTION * area
    m2[is_mapped | states.in_quadrat | states.in_site] = 0
    stratum = np.select([states.is_modelled, is_scored], [MODELLED, SCORED], UNSCORED)
    variance = compute_model_variance(m2, array_m2)
    return RoofPredictions(stratum * BIN_COUNT + bins, m2, variance, is_mapped, sums, weighted_m2)
