"""Comparison of score and threshold weighting on quadrats that the model was not trained on."""

from pathlib import Path
from typing import TypedDict

import numpy as np
import pandas as pd
import shapely

from ..classifier import calibration_ratios
from ..classifier.band_means import build_no_overlap_error, check_recipe
from ..classifier.training_store import TrainingStore
from ..classifier.training_table import QUADRAT_MARGIN_M, TrainingTable, build_quadrat_table
from ..core.enums import Weighting
from ..core.errors import InputError
from ..core.progress import Progress
from ..core.size_bins import LARGE_ROOF_M2
from ..geometry.geodesy import buffer_bounds
from ..imagery.mosaic import as_imagery
from ..labels.pv_reader import read_installations
from ..labels.quadrat_reader import read_quadrats
from ..labels.quadrats import Quadrat, remove_overlaps
from ..storage.documents import Provenance, build_provenance, to_jsonable
from ..storage.footprint_reader import read_footprints_near
from ..storage.overwrite_protection import ResultFormat
from ..storage.vector_layers import Layer, as_layer
from ..storage.vector_writer import write_csv
from .options import CompareWeightingsOptions

_FORMAT = ResultFormat("earthpv-weighting-test", 1, "Run the test again.", ("quadrats.csv",))
_MAX_OVERLAP_FRACTION = 0.01
"""A quadrat that only touches the training area is still new."""
_CLEAR_MAJORITY = 2 / 3


class WeightingDecision(TypedDict):
    weighting: str
    """The one to use: "score" or "threshold"."""
    compared: int
    """The number of new quadrats that have PV on small roofs."""
    threshold_closer: int
    """The number of quadrats in which threshold weighting came closer to the truth."""
    score_ratio: float
    """Estimated over true panel area, with each roof weighted by its score."""
    threshold_ratio: float


class WeightingTest(WeightingDecision, Provenance):
    model_fingerprint: str


def run_weighting_test(options: CompareWeightingsOptions, progress: Progress) -> WeightingTest:
    """Compare the weightings on `options.quadrats`, and write the result to `options.output`."""
    training = TrainingStore.open(options.training).require_quadrats()
    imagery = as_imagery(options.imagery)
    layer = as_layer(options.quadrats)
    buildings = as_layer(options.buildings)
    directory = Path(options.output)
    _FORMAT.check_directory(directory)
    check_recipe(training.model, imagery, False, progress)

    quadrats = _read_new_quadrats(layer, training)
    bounds = shapely.bounds([quadrat.boundary for quadrat in quadrats])
    boxes = buffer_bounds(bounds, QUADRAT_MARGIN_M)
    footprints, _ = read_footprints_near(buildings, boxes, progress.subrange(0, 0.3))
    pv = read_installations(as_layer(options.pv), boxes, progress)
    table = build_quadrat_table(
        quadrats, pv, footprints, imagery, training.label, None, progress.subrange(0.3, 0.9)
    )
    areas = _estimate_panel_areas(table, quadrats, training)
    if areas.empty:
        raise build_no_overlap_error(buildings.source, imagery)

    origin = build_provenance(directory, {"training": training.directory, "quadrats": layer.source})
    summary: WeightingTest = to_jsonable(
        {**_choose_weighting(areas), "model_fingerprint": training.model.fingerprint, **origin}
    )
    with _FORMAT.stage_result(directory) as staging_directory:
        _FORMAT.write(staging_directory / "summary.json", summary)
        write_csv(staging_directory / "quadrats.csv", areas.reset_index())
    message = (
        "Thresholding is closer in {threshold_closer} of {compared} quadrats with PV, and score "
        "weighting gives {score_ratio:.2f} of the truth. Use {weighting} weighting."
    )
    progress.say(message.format(**summary))
    return summary


def _read_new_quadrats(layer: Layer, training: TrainingStore) -> list[Quadrat]:
    extent = training.get_training_extent()

    def is_new(boundary: shapely.Geometry) -> bool:
        return boundary.intersection(extent).area < _MAX_OVERLAP_FRACTION * boundary.area

    declared = [quadrat for quadrat in read_quadrats(layer) if quadrat.rule1_complete]
    if new := remove_overlaps([quadrat for quadrat in declared if is_new(quadrat.boundary)]):
        return new
    raise InputError("The model was trained on all Rule-1 quadrats in QUADRATS. Declare new ones.")


def _estimate_panel_areas(
    table: TrainingTable, quadrats: list[Quadrat], training: TrainingStore
) -> pd.DataFrame:
    """Return the panel area on small roofs by quadrat: `true_m2`, `score_m2` and `threshold_m2`."""
    roofs = table.roofs
    area = roofs.roof_area_m2.to_numpy()
    is_small = (roofs.has_imagery & ~roofs.in_site).to_numpy() & (area < LARGE_ROOF_M2)
    if not is_small.any():
        return pd.DataFrame()
    density = roofs.quadrat.value_counts() / pd.Series({q.name: q.area_km2 for q in quadrats})
    score, sppi = training.model.predict_scores(area, table.means)
    panel_m2 = {"true_m2": roofs.pv_area_true_m2}
    training_roofs, folds = training.read_roofs(), training.folds
    design_weights = calibration_ratios.compute_quadrat_weights(folds.probability.to_numpy())
    for weighting in Weighting:
        rule = calibration_ratios.CountingRule(weighting, training.model.threshold)
        sums = calibration_ratios.QuadratSums.from_roofs(
            training_roofs, folds.density_per_km2, rule
        )
        ratios = sums.fit_ratios(design_weights[None])
        rate = ratios.get_roof_rates(area, roofs.quadrat.map(density).to_numpy(float))
        weights = rule.compute_weights(area, np.nan_to_num(score), sppi)
        panel_m2[f"{weighting.value}_m2"] = weights * area * rate
    by_quadrat = pd.DataFrame(panel_m2)[is_small].groupby(roofs.quadrat).sum()
    return by_quadrat.assign(density_per_km2=density)


def _choose_weighting(quadrats: pd.DataFrame) -> WeightingDecision:
    """Choose threshold weighting if its log error is smaller in a clear majority of `quadrats`.

    It is also chosen if score weighting misses their total by more than a factor of two.
    """
    with_pv = quadrats[quadrats.true_m2 > 0]
    if with_pv.empty:
        raise InputError("The new quadrats have no PV on small roofs to compare with. Map more.")
    with np.errstate(divide="ignore"):
        score_error = np.abs(np.log(with_pv.score_m2 / with_pv.true_m2))
        threshold_error = np.abs(np.log(with_pv.threshold_m2 / with_pv.true_m2))
    closer_count = int((threshold_error < score_error).sum())
    score_ratio = quadrats.score_m2.sum() / with_pv.true_m2.sum()
    low, high = calibration_ratios.TRUSTED_RATE_RATIO
    is_closer = closer_count >= _CLEAR_MAJORITY * len(with_pv)
    return {
        "weighting": "threshold" if is_closer or not low <= score_ratio <= high else "score",
        "compared": len(with_pv),
        "threshold_closer": closer_count,
        "score_ratio": score_ratio,
        "threshold_ratio": quadrats.threshold_m2.sum() / with_pv.true_m2.sum(),
    }
