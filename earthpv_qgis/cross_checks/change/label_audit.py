"""Find quadrat roofs whose panels are newer than their mapping imagery, with a matched filter."""

from pathlib import Path
from typing import TypedDict

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ...classifier.band_means import build_no_overlap_error, measure_spectra
from ...classifier.features import BAND_MEAN_COLUMNS
from ...classifier.training_store import CALIBRATION_COLUMNS, TrainingStore
from ...core.arrays import FloatArray, group_indices, safe_divide
from ...core.errors import InputError
from ...core.progress import Progress
from ...core.size_bins import LARGE_ROOF_M2, get_size_bin
from ...geometry import wkb as wkbs
from ...imagery.mosaic import Imagery, as_imagery
from ...storage.documents import Provenance, build_provenance, to_jsonable
from ...storage.html import write_page
from ...storage.overwrite_protection import ResultFormat
from ...storage.vector_writer import write_csv
from ...survey.create import write_queue
from ..affected_capacity import AFFECTED_KWP_FIELD, CapacityContext, sum_affected_mwp
from ..findings import Finding, build_audit_finding
from ..options import AuditLabelsOptions
from ..reporting import log_finding, select_largest_suspects
from .detection import require_date_order
from .unsupervised import MIN_SAMPLES, RadiometricNormalisation

AUDIT = ResultFormat("earthpv-audit", 1, "Audit the labels again.", ("suspects.csv", "audit.html"))
_SUSPECT_COLUMNS = ["building_id", "quadrat", "roof_area_m2", "p_roofclf", "shift_sd"]
MIN_SHIFT_SD = 3.5
"""About 1 in 4,000 unchanged roofs shifts this many standard deviations toward PV by chance."""
_MIN_COSINE = 0.5
"""Minimum cosine between a roof's change and the PV direction; excludes paint and vegetation."""


class Range(TypedDict):
    low: float
    high: float


class MetricBounds(TypedDict):
    """Quadrat metrics, each bounded by the current labels and by labelling every suspect as PV."""

    roofs: int
    compared: int
    suspects: int
    precision: Range
    base_rate: Range
    rate_ratio: Range


class QuadratAudit(MetricBounds):
    quadrat: str
    mwp_at_stake: float


class AuditSummary(MetricBounds, Provenance):
    finding: Finding
    mapped_mwp: float
    quadrats: list[QuadratAudit]
    simulated: bool
    model_fingerprint: str


def run_label_audit(options: AuditLabelsOptions, progress: Progress) -> AuditSummary:
    """Write the audit's summary, suspects, report and review queue to `options.output`."""
    directory = Path(options.output)
    training = TrainingStore.open(options.training).require_quadrats()
    baseline = as_imagery(options.before)
    AUDIT.check_directory(directory)
    require_date_order(baseline.get_date_range(), training.summary["imagery_dates"])
    context = CapacityContext.open(options.training, options.capacity)

    roofs = _read_roof_shifts(training, baseline, progress)
    roofs["flagged"] = roofs.p_roofclf >= training.model.threshold
    roofs["suspect"] = (roofs.shift_sd >= MIN_SHIFT_SD) & (roofs.has_pv == 0)
    mapped_kwp = roofs.pv_area_true_m2 * context.roof_capacity.kwp_per_m2
    added_kwp = context.roof_capacity.compute_kwp_if_pv(roofs.roof_area_m2.to_numpy()) - mapped_kwp
    roofs[AFFECTED_KWP_FIELD] = added_kwp.where(roofs.suspect, 0)

    overall = compute_metric_bounds(roofs)
    mapped_mwp = mapped_kwp.sum() / 1000
    counts = overall["suspects"], overall["compared"]
    finding = build_audit_finding(*counts, sum_affected_mwp(roofs), mapped_mwp, context.estimate)
    inputs = {"training": training.directory, "before": baseline.source}
    provenance = build_provenance(directory, inputs)
    summary: AuditSummary = {
        "finding": finding,
        "mapped_mwp": mapped_mwp,
        **overall,
        "quadrats": [
            {"quadrat": name, "mwp_at_stake": sum_affected_mwp(part), **compute_metric_bounds(part)}
            for name, part in roofs.groupby("quadrat")
        ],
        "simulated": training.summary["simulated"],
        "model_fingerprint": training.model.fingerprint,
        **provenance,
    }
    summary = to_jsonable(summary)

    suspects = roofs[roofs.suspect].sort_values("shift_sd", ascending=False)
    table = suspects[[*_SUSPECT_COLUMNS, AFFECTED_KWP_FIELD]]
    queue = table.assign(
        geometry=suspects.geometry,
        reason=[f"changed toward PV by {shift:.1f} SD" for shift in suspects.shift_sd],
        density_per_km2=suspects.quadrat.map(training.folds.density_per_km2),
    )
    metadata = {**training.model_metadata, **provenance}
    write_queue(directory, queue.drop(columns=AFFECTED_KWP_FIELD), metadata, progress)
    largest = select_largest_suspects(queue)
    with AUDIT.stage_result(directory) as staging_directory:
        write_csv(staging_directory / "suspects.csv", table)
        write_page(staging_directory / "audit.html", "audit.html", s=summary, roofs=largest)
        AUDIT.write(staging_directory / "summary.json", summary)
    log_finding(finding, progress)
    if uncovered_count := overall["roofs"] - overall["compared"]:
        progress.warn(f"{uncovered_count:,} roofs have no earlier imagery, and were not audited.")
    return summary


def _read_roof_shifts(
    training: TrainingStore, baseline: Imagery, progress: Progress
) -> pd.DataFrame:
    """Return the quadrats' roofs with the columns `compared` and `shift_sd`."""
    columns = ["building_id", *CALIBRATION_COLUMNS, *BAND_MEAN_COLUMNS]
    roofs = training.read_roofs(columns, geometry=True)
    roofs = roofs[roofs.p_roofclf.notna()].reset_index(drop=True)
    outlines = wkbs.from_shapely(roofs.geometry.to_numpy())
    after = roofs[list(BAND_MEAN_COLUMNS)].to_numpy()
    before = measure_spectra(outlines, baseline, progress.subrange(0.1, 0.8)).means
    compared = ~np.isnan(before[:, 0])
    if compared.sum() < MIN_SAMPLES:
        raise build_no_overlap_error("the quadrats", baseline)
    if np.allclose(before[compared], after[compared], atol=1e-5):
        raise InputError(
            f"BEFORE ({baseline.source}) is the imagery that the model was trained on. Give a "
            "composite from the date of the quadrats' mapping imagery."
        )
    area_m2 = roofs.roof_area_m2.to_numpy()
    panel = estimate_panel_spectrum(after, roofs.pv_area_true_m2.to_numpy() / area_m2, area_m2)
    shift = np.zeros(len(roofs))
    shift[compared] = compute_shift_scores(
        panel, before[compared], after[compared], roofs[compared]
    )
    return roofs.assign(compared=compared, shift_sd=shift)


def estimate_panel_spectrum(
    band_means: FloatArray, cover_fraction: FloatArray, roof_area_m2: FloatArray
) -> FloatArray:
    """Estimate the spectrum of a fully covered roof with a linear mixing model.

    Fits `band_means` = a + b · `cover_fraction` by weighted least squares and returns a + b.
    """
    design = np.column_stack([np.ones(len(cover_fraction)), np.minimum(cover_fraction, 1)])
    # The pixels of a small roof are dominated by its surroundings.
    weight = np.sqrt(np.minimum(roof_area_m2, LARGE_ROOF_M2))[:, None]
    intercept, slope = np.linalg.lstsq(design * weight, band_means * weight, rcond=None)[0]
    return intercept + slope


def compute_shift_scores(
    panel_spectrum: FloatArray, before: FloatArray, after: FloatArray, roofs: pd.DataFrame
) -> FloatArray:
    """Return each roof's spectral shift toward `panel_spectrum`, in SD of unchanged roofs.

    Matched filter d · t / |t| on the whitened (roof, band) arrays d = `after` − `before` and t =
    `panel_spectrum` − `before`. A change that is not aligned with t scores 0.
    """
    # Matched to the later date, on which the panel spectrum was measured.
    baseline = RadiometricNormalisation.fit(after.T, before.T).apply(before.T).T
    for _, rows in group_indices(pd.factorize(roofs.quadrat)[0]):
        if len(rows) >= MIN_SAMPLES:  # haze varies between quadrats
            baseline[rows] -= np.median((baseline - after)[rows], axis=0)
    whitening = RadiometricNormalisation.fit(after.T, baseline.T).whitening
    change = whitening @ (after - baseline).T
    target = whitening @ (panel_spectrum - baseline).T
    projection = safe_divide((change * target).sum(axis=0), np.linalg.norm(target, axis=0), 0)
    is_aligned = projection >= _MIN_COSINE * np.linalg.norm(change, axis=0)
    shift = np.where(is_aligned, projection, 0)
    for _, rows in group_indices(get_size_bin(roofs.roof_area_m2.to_numpy())):
        reference = projection[rows] if len(rows) >= MIN_SAMPLES else projection
        # Negative shifts are pure noise, so new panels do not inflate this estimate.
        noise_sd = np.quantile(reference, 0.05) / ndtri(0.05)
        shift[rows] /= max(noise_sd, 1)
    return shift


def compute_metric_bounds(roofs: pd.DataFrame) -> MetricBounds:
    """Bound roofclf's three quadrat metrics by counting no suspect, or every suspect, as PV.

    Precision = flagged PV roofs / flagged roofs. Base rate = PV roofs / roofs. Rate ratio = sum of
    scores / PV roofs.
    """
    lower = roofs.has_pv.astype(bool)
    upper = lower | roofs.suspect
    flagged = roofs.flagged
    expected = roofs.p_roofclf.sum()
    return MetricBounds(
        roofs=len(roofs),
        compared=roofs.compared.sum(),
        suspects=roofs.suspect.sum(),
        precision=Range(
            low=safe_divide((lower & flagged).sum(), flagged.sum()),
            high=safe_divide((upper & flagged).sum(), flagged.sum()),
        ),
        base_rate=Range(low=lower.mean(), high=upper.mean()),
        rate_ratio=Range(
            low=safe_divide(expected, upper.sum()), high=safe_divide(expected, lower.sum())
        ),
    )
