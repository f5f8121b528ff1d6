"""Score roofs on aerial imagery, and queue those on which the Sentinel-2 model disagrees."""

from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from ...core.aerial_imagery import AerialImagery
from ...core.arrays import BoolArray, FloatArray
from ...core.enums import Label
from ...core.errors import InputError
from ...core.progress import Progress
from ...geometry.footprints import Footprints, format_building_ids
from ...labels.quadrats import find_column, parse_boolean
from ...storage.annotated_layer import (
    AnnotatedLayer,
    check_layer_output,
    read_all_batches,
    to_nullable_array,
)
from ...storage.documents import build_provenance
from ...storage.overwrite_protection import check_output_file
from ...storage.vector_layers import concat_fields
from ...survey.create import write_queue
from .. import findings
from ..affected_capacity import AFFECTED_KWP_FIELD, CapacityContext, sum_affected_mwp
from ..options import ScoreAerialOptions
from ..reporting import CrossCheckResult, FindingPage, log_finding
from ..scored_roofs import read_numeric_field
from .chip_extraction import check_resolution
from .detector import PV_THRESHOLD
from .licence_guard import require_analysis_permission
from .model import AerialModel
from .orthophoto import open_aerial_imagery

_ROOFS_PER_BATCH = 32
_TITLE = "Second opinion from aerial imagery"
_ADVICE = (
    "Judge these roofs in the Review tab. If the aerial model is right in one kind of place, map a "
    "quadrat there. Its score is never a verdict."
)


def score_buildings(options: ScoreAerialOptions, progress: Progress) -> CrossCheckResult:
    """Return `options.buildings` with aerial scores; write any output, queue and report."""
    check_layer_output(options.output)
    require_analysis_permission([options.orthophoto], vars(options).values())
    model = AerialModel.open(options.model)
    imagery = open_aerial_imagery(options.orthophoto)
    check_resolution(imagery, model.extractor.gsd_m, progress)
    context = CapacityContext.open(options.training, options.capacity)
    batches, wkb = read_all_batches(options.buildings, True, progress.subrange(0, 0.05))
    input_paths = [imagery.source, *(batch.file for batch in batches)]
    if options.report:
        check_output_file(Path(options.report), input_paths)
    fields = concat_fields(batches)
    threshold = _infer_threshold(fields, context)
    footprints = Footprints.from_wkb(wkb)

    score, unfamiliar = _score_footprints(model, imagery, footprints, len(wkb), progress)
    is_null = np.isnan(score)
    columns = {
        "p_aerial": to_nullable_array(score),
        "unfamiliar": pa.array(unfamiliar, mask=is_null),
    }
    if threshold is None:
        pv_count = int((score >= PV_THRESHOLD).sum())
        finding = findings.build_unscored_aerial_finding(pv_count, int((~is_null).sum()))
        suspects = pd.DataFrame()
        if options.queue:
            progress.warn("No queue is written: QUEUE needs p_roofclf, and flagged or TRAINING.")
    else:
        compared = _compare_models(fields, footprints, score, threshold, context)
        affected_kwp = compared[AFFECTED_KWP_FIELD].reindex(range(len(wkb)))
        columns[AFFECTED_KWP_FIELD] = to_nullable_array(affected_kwp.to_numpy())
        compared = compared.drop_duplicates("building_id")
        suspects = _select_disagreements(compared)
        no_pv, unflagged = (
            findings.Disagreement(len(roofs), sum_affected_mwp(roofs))
            for roofs in (suspects[suspects.flagged], suspects[~suspects.flagged])
        )
        finding = findings.build_aerial_finding(len(compared), no_pv, unflagged, context.estimate)
    log_finding(finding, progress)
    if is_null.any():
        progress.say(f"{is_null.sum():,} of {len(wkb):,} buildings have no aerial imagery.")
    if options.queue and threshold is not None:
        queue = Path(options.queue)
        inputs = {"orthophoto": imagery.source, "model": Path(options.model)}
        metadata = {**_get_model_metadata(context, threshold), **build_provenance(queue, inputs)}
        try:
            write_queue(queue, suspects.drop(columns=AFFECTED_KWP_FIELD), metadata, progress)
        except InputError as error:  # the scores are expensive and remain valid
            progress.warn(f"No queue is written. {error}")
    layer = AnnotatedLayer(pa.table(columns), batches).save(options.output, imagery.source)
    if options.report:
        page = FindingPage(_TITLE, finding, _ADVICE, model.accuracy_text, context.is_simulated)
        page.write(Path(options.report), suspects, input_paths)
    return CrossCheckResult(layer, finding)


def _score_footprints(
    model: AerialModel, imagery: AerialImagery, roofs: Footprints, count: int, progress: Progress
) -> tuple[FloatArray, BoolArray]:
    """Return the score (or NaN) and the out-of-distribution flag of all `count` features."""
    score = np.full(count, np.nan)
    unfamiliar = np.zeros(count, bool)
    part = progress.subrange(0.05, 0.95)
    extracted = model.extractor.extract_chips(imagery, roofs.to_polygons(), part)
    while batch := list(islice(extracted, _ROOFS_PER_BATCH)):
        rows = roofs.row[[row for row, chips in batch for _ in chips]]
        images = np.concatenate([chips for _, chips in batch])
        chip_scores, is_outlier = model.score_chips(images, progress)
        # A large roof takes its highest chip score, which is written last.
        order = np.argsort(chip_scores)
        score[rows[order]] = chip_scores[order]
        unfamiliar[rows[order]] = is_outlier[order]
    scored_count = np.count_nonzero(~np.isnan(score))
    if not scored_count:
        raise InputError(
            f"No overlap: no building lies wholly on imagery of {imagery.source}. Check that both "
            "cover the same area, that each has the correct CRS, and that the imagery renders."
        )
    unfamiliar_count = unfamiliar.sum()
    if unfamiliar_count > max(0.1 * scored_count, 2):
        progress.warn(
            f"{unfamiliar_count / scored_count:.0%} of the roofs look unlike the training chips, "
            "where 1% is usual. Do not trust these scores: train on this imagery, or give it as "
            "TARGET."
        )
    return score, unfamiliar


def _infer_threshold(fields: pd.DataFrame, context: CapacityContext) -> float | None:
    """Return the Sentinel-2 flagging threshold, or None if `fields` do not determine it."""
    if find_column(fields, "p_roofclf") is None:
        return None
    scores = read_numeric_field(fields, "p_roofclf")
    if context.training:
        return context.training.model.threshold
    flagged = find_column(fields, "flagged")
    if flagged is None:
        return None
    is_flagged = np.array([parse_boolean(value, "flagged") for value in np.asarray(flagged)], bool)
    return float(np.nanmin(scores[is_flagged], initial=1))


def _compare_models(
    fields: pd.DataFrame,
    footprints: Footprints,
    score: FloatArray,
    threshold: float,
    context: CapacityContext,
) -> pd.DataFrame:
    """Return the roofs that both models scored, indexed by their row in the layer."""
    rows = footprints.row
    roofs = pd.DataFrame(
        {
            "p_roofclf": read_numeric_field(fields, "p_roofclf")[rows],
            "p_aerial": score[rows],
            "building_id": format_building_ids(footprints.compute_hashes()).to_pylist(),
            "roof_area_m2": footprints.area_m2,
            "density_per_km2": read_numeric_field(fields, "density_per_km2")[rows],
            "geometry": footprints.to_polygons(),
        },
        index=rows,
    ).dropna(subset=["p_roofclf", "p_aerial"])
    flagged = roofs.p_roofclf >= threshold
    disagrees = flagged != (roofs.p_aerial >= PV_THRESHOLD)
    expected_kwp = context.compute_expected_kwp(roofs)
    kwp_if_pv = context.roof_capacity.compute_kwp_if_pv(roofs.roof_area_m2.to_numpy())
    affected_kwp = np.where(flagged, expected_kwp, np.maximum(kwp_if_pv - expected_kwp, 0))
    roofs[AFFECTED_KWP_FIELD] = np.where(disagrees, affected_kwp, 0)
    return roofs.assign(flagged=flagged, disagrees=disagrees)


def _select_disagreements(roofs: pd.DataFrame) -> pd.DataFrame:
    """Return the `roofs` on which the models disagree, largest score difference first."""
    roofs = roofs[roofs.disagrees].drop(columns="disagrees")
    difference = (roofs.p_aerial - roofs.p_roofclf).abs().to_numpy()
    roofs = roofs.iloc[np.argsort(-difference, kind="stable")]
    return roofs.assign(reason=[f"aerial model says {p:.2f}" for p in roofs.p_aerial])


def _get_model_metadata(context: CapacityContext, threshold: float) -> dict[str, object]:
    """Return a queue's model metadata. The label is ROOF, since a chip excludes the yard."""
    if context.training:
        return {**context.training.model_metadata, "label": Label.ROOF}
    return {
        "label": Label.ROOF,
        "threshold": threshold,
        "model_fingerprint": "",
        "imagery_dates": None,
        "simulated": False,
    }
