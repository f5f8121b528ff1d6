"""Generalised regression (GREG) estimator of the panel area that is not already mapped.

With weight w, observed minus mapped area z, predicted area x and one slope r per group of roofs
(Särndal, Swensson and Wretman, 1992):

    total = Σ_frame r·x + Σ_sample w·(z − r·x)

A mapped roof has x = 0, so the mapped area is a second auxiliary variable with a slope of 1. A wave
that an aerial model drew has a third: see `aerial_regression`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ..core.arrays import BoolArray, FloatArray, IndexArray, safe_divide
from ..core.intervals import Z90, Interval
from ..core.size_bins import LARGE_ROOF_M2, SIZE_BINS, SIZE_CLASSES, get_size_bin
from ..labels.roof_attribution import PvCover
from .aerial_regression import (
    AerialTerms,
    compute_variance_weights,
    fit_aerial_slope,
    get_own_weights,
    get_random_weights,
)
from .area_estimates import SHARED_COVER_SD, get_estimate_errors
from .sampling_design import ARRAY_MOMENT_RATIO, SCORE_EDGES
from .schema import ImputationSchema
from .spread_order import estimate_design_effects
from .verdict_errors import compute_allowances_m2, compute_verdict_variance

QUADRAT_COVER_SD = 0.2
"""The relative standard deviation of a region's PV cover around that of the quadrats."""
TYPICAL_COVER_SD = 0.4
"""The relative standard deviation around the default PV cover, which applies without quadrats."""
TOLERATED_UNCLEAR_FRACTION = 0.2
_SKIPPED_SD = 0.5
"""The relative standard deviation of the prediction for skipped roofs."""
_MARKER_SD = 0.5
"""The assumed relative error that all areas imputed to markers share."""
_MIN_MAPPED_ROOFS = 10
_MAP_TOLERANCE = 0.9
"""Mapped area is scaled down only if the observed area is below this fraction of it."""
_PRIOR_POSITIVES = 20
"""The number of positives at which a group's slope is shrunk halfway to the pooled slope."""
_PRIOR_TRACES = 3
_MIN_RESPONDENTS = 5


def impute_panel_areas(roofs: pd.DataFrame, cover: PvCover) -> pd.DataFrame:
    """Add the `ImputationSchema` columns to `roofs`, imputing the areas of untraced positives.

    The imputed value is the mapped area, or else `array_m2`: the mean cover of traced roofs of the
    same size and score class, shrunk toward `cover`. Imputed values share one relative error.
    """
    area = roofs.roof_area_m2.to_numpy()
    prior_m2 = area * cover(area)
    is_yes = (roofs.verdict == "yes").to_numpy()
    is_traced = is_yes & roofs.pv_m2.notna().to_numpy()
    relative = roofs.pv_m2.to_numpy() / prior_m2
    prior_sd = QUADRAT_COVER_SD if any(cover.by_bin) else TYPICAL_COVER_SD
    prior_traces = (ARRAY_MOMENT_RATIO - 1) / prior_sd**2
    overall = (relative[is_traced].sum() + prior_traces) / (is_traced.sum() + prior_traces)
    # The score rises with PV cover, so positives with low scores tend to have small arrays.
    score_class = np.searchsorted(SCORE_EDGES, roofs.p_roofclf.to_numpy())
    factor = np.full(len(roofs), overall)
    for classes in (score_class, get_size_bin(area)):
        count = np.bincount(classes, is_traced, minlength=1)
        total = np.bincount(classes, np.where(is_traced, relative / factor, 0), minlength=1)
        factor *= ((total + _PRIOR_TRACES) / (count + _PRIOR_TRACES))[classes]
    array_m2 = prior_m2 * factor
    imputed_m2 = np.where(roofs.is_mapped, roofs.mapped_area_m2, array_m2)
    is_imputed = is_yes & ~is_traced & ~roofs.is_mapped.to_numpy()
    cover_sd = np.sqrt((ARRAY_MOMENT_RATIO - 1) / (is_traced.sum() + prior_traces))
    return ImputationSchema.add_to(
        roofs,
        prior_m2=prior_m2,
        array_m2=array_m2,
        observed_m2=np.where(is_traced, roofs.pv_m2, np.where(is_yes, imputed_m2, 0)),
        imputation_sd=np.where(is_imputed, cover_sd, 0),
        tracing_sd=0.0,
        unaudited_fraction=1.0,
    )


def estimate_map_ratio(sample: pd.DataFrame) -> Interval | None:
    """Return observed / mapped area on the mapped roofs, or None unless significantly below 1."""
    mapped = sample[sample.is_mapped & (sample.verdict != "unclear")]
    if len(mapped) < _MIN_MAPPED_ROOFS:
        return None
    mapped_m2 = mapped.weight * mapped.mapped_area_m2
    observed_m2 = mapped.weight * mapped.subsample_weight * mapped.observed_m2
    factor = observed_m2.sum() / mapped_m2.sum()
    variance = (1 - 1 / mapped.weight).clip(0) @ (observed_m2 - factor * mapped_m2) ** 2
    margin = Z90 * np.sqrt(variance) / mapped_m2.sum()
    is_significant = factor < _MAP_TOLERANCE and factor + margin < 1
    return Interval.from_margins(factor, margin, margin) if is_significant else None


def compute_model_variance(
    expected_m2: FloatArray, array_m2: FloatArray, moment_ratio: float = ARRAY_MOMENT_RATIO
) -> FloatArray:
    """Return the variance of an area with mean `expected_m2` that is 0 or about `array_m2`."""
    dispersion_m2 = moment_ratio * array_m2 - expected_m2
    return expected_m2 * np.maximum(dispersion_m2, (moment_ratio - 1) * array_m2)


@dataclass(frozen=True)
class ErrorComponents:
    """The variances (m⁴) and bias allowances (m²) that make up the interval of a total."""

    sampling_variance: float = 0
    """First-phase variance, from sampling roofs."""
    subsampling_variance: float = 0
    """Second-phase variance, from re-rating only a subsample of the negatives."""
    imputation_variance: float = 0
    """The variance of individual untraced positives around their imputed areas."""
    cover_variance: float = 0
    """The variance of the imputation model, which all untraced positives share."""
    skipped_variance: float = 0
    verdict_variance: float = 0
    """The variance of the correction for wrong verdicts."""
    tracing_variance: float = 0
    """The variance of the audit's factor, or else the errors of traces, points and covers."""
    largest_residual_m2: float = 0
    """The largest (w − 1)·residual. The upper limit allows for one more such unit."""
    min_upper_margin_m2: float = 0
    """The upper margin that remains even if the sample has no positive."""
    false_positive_m2: float = 0
    """The allowance for false positives that are not yet re-rated."""
    false_negative_m2: float = 0
    """The allowance for false negatives that are not yet re-rated."""
    gap_m2: float = 0
    """The increase of the total if each skipped unit that ends a prefix is a yes."""
    unclear_below_m2: float = 0
    unclear_above_m2: float = 0

    def build_interval(self, estimate_m2: float) -> Interval:
        """Return a gamma interval around `estimate_m2`, widened by the bias allowances.

        The upper limit is that of Fay and Feuer (1997): a sample that misses the rare large
        residuals has both too low a total and too low a variance.
        """
        variance = (
            self.sampling_variance
            + self.subsampling_variance
            + self.imputation_variance
            + self.cover_variance
            + self.skipped_variance
            + self.verdict_variance
            + self.tracing_variance
        )
        gamma = Interval.from_gamma(estimate_m2, variance)
        below = gamma.lower_margin + self.false_positive_m2 + self.unclear_below_m2
        largest_m2 = self.largest_residual_m2
        high_m2 = Interval.from_gamma(estimate_m2 + largest_m2, variance + largest_m2**2).high
        above = max(float(high_m2) - estimate_m2, self.min_upper_margin_m2)
        above = above + self.false_negative_m2 + self.gap_m2 + self.unclear_above_m2
        return Interval.from_margins(estimate_m2, below, above)


def compute_measurement_errors(sample: pd.DataFrame) -> ErrorComponents:
    """Return the errors of Σ w·z that come from rating and tracing the roofs or blocks of `sample`.

    `sample` holds the respondents with their final weights, after `correct_verdict_errors`.
    """
    weighted_m2 = sample.weight * sample.subsample_weight * sample.observed_m2
    marker_sd_m2 = _MARKER_SD * (weighted_m2 * sample.get("marker_fraction", 0)).sum()
    subsampling, imputation = _compute_unit_variances(sample)
    false_positive_m2, false_negative_m2 = compute_allowances_m2(sample)
    # Large arrays are skipped most, so a gap gets the size-biased mean area of a yes.
    shortfall_m2 = ARRAY_MOMENT_RATIO * sample.weight * sample.array_m2 - weighted_m2
    return ErrorComponents(
        gap_m2=max(float((shortfall_m2 * sample.get("gap_fraction", 0)).sum()), 0),
        subsampling_variance=float(subsampling.sum()),
        imputation_variance=float(imputation.sum()),
        cover_variance=(weighted_m2 @ sample.imputation_sd) ** 2 + marker_sd_m2**2,
        verdict_variance=compute_verdict_variance(sample),
        tracing_variance=(weighted_m2 @ sample.tracing_sd) ** 2
        + _compute_estimate_variance(sample),
        false_positive_m2=false_positive_m2,
        false_negative_m2=false_negative_m2,
    )


def _compute_unit_variances(sample: pd.DataFrame) -> tuple[FloatArray, FloatArray]:
    """Return each unit's term in the second-phase variance, and in the imputation variance."""
    weight = sample.weight.to_numpy()
    observed_m2 = sample.observed_m2.to_numpy()
    subsample_weight = sample.subsample_weight.to_numpy()
    subsampling = weight * subsample_weight * (subsample_weight - 1) * observed_m2**2
    imputation = (ARRAY_MOMENT_RATIO - 1) * (weight * observed_m2) ** 2 / 2
    imputed_fraction = np.where(sample.imputation_sd > 0, 1, sample.get("marker_fraction", 0))
    return subsampling, imputation * imputed_fraction**2


def _weight_estimate_errors(sample: pd.DataFrame) -> tuple[FloatArray, FloatArray]:
    """Return each unit's independent variance from points and covers, and its shared error in m².

    An independent error σ adds w²σ² to the total's variance. The residuals contain it, so the
    sampling variance has w(w − 1)σ² already, and wσ² remains: all of it for a certainty unit.
    """
    sd_m2, judged_m2 = get_estimate_errors(sample)
    weight = (sample.weight * sample.subsample_weight * (sample.verdict == "yes")).to_numpy(float)
    return weight * sd_m2**2, SHARED_COVER_SD * weight * judged_m2


def _compute_estimate_variance(sample: pd.DataFrame) -> float:
    """Return the variance that points and covers add to the total, beside that of the audit.

    The audit replaces the shared error, and that of the units it measured. Those are too few to
    show the rare large errors of the other units.
    """
    unit_variance, cover_sd_m2 = _weight_estimate_errors(sample)
    unaudited = np.asarray(sample.get("unaudited_fraction", 1))
    unit_variance *= np.where(pd.isna(sample.get("audit_m2")), 1, unaudited**2)
    return float(unit_variance.sum() + (unaudited * cover_sd_m2).sum() ** 2)


def compute_unclear_bound_weight(unclear_fraction: float) -> float:
    """Return how far to widen toward worst-case bounds: frequent nonresponse is not at random."""
    return float(np.clip(unclear_fraction / TOLERATED_UNCLEAR_FRACTION - 1, 0, 1))


@dataclass(frozen=True)
class GregEstimate:
    unmapped_m2: Interval
    by_size_m2: Interval
    """One total for each of the SIZE_CLASSES."""
    slopes: FloatArray
    if_unclear_are_no_m2: float
    if_unclear_are_yes_m2: float
    errors: ErrorComponents
    weights: FloatArray
    """The calibrated weights of the roofs with a clear verdict."""
    squared_residuals: FloatArray
    """One per weight. The sampling variance is Σ w(w − 1) times these."""
    sampled_m2: float
    """The estimate that `errors` belong to."""
    aerial_slope: float = 0
    """The regression coefficient of the aerial model's predictions."""
    later_mapped_m2: float = 0
    """The area mapped since the draw, which `sampled_m2` includes and `unmapped_m2` does not."""

    @classmethod
    def from_sample(
        cls, sample: pd.DataFrame, predicted_m2: FloatArray, skipped_fraction: float = 0
    ) -> GregEstimate:
        """Estimate the total from `sample`, given each group's frame total `predicted_m2`."""
        is_unclear = sample.verdict == "unclear"
        clear = sample.assign(weight=_adjust_roof_weights(sample))[~is_unclear]
        aerial_slope = _estimate_aerial_slope(clear, predicted_m2)
        estimate, slopes = _fit_ratio_model(clear, predicted_m2, aerial_slope)
        as_yes = sample.assign(
            verdict=sample.verdict.mask(is_unclear, "yes"),
            observed_m2=sample.observed_m2.mask(is_unclear, sample.array_m2),
            subsample_weight=sample.subsample_weight.mask(is_unclear, 1),
        )
        if_no = _fit_ratio_model(sample, predicted_m2, aerial_slope)[0]
        if_yes = _fit_ratio_model(as_yes, predicted_m2, aerial_slope)[0]
        # Calibrate the weights (g-weights), so that the sample reproduces the frame total.
        sampled_m2 = clear.weight @ (slopes[clear.group] * clear.predicted_m2)
        g_weight = safe_divide(slopes @ predicted_m2, sampled_m2, 1)
        clear = clear.assign(weight=clear.weight * g_weight)

        weight = clear.weight.to_numpy()
        aerial = AerialTerms.from_slope(clear, aerial_slope)
        residuals = _compute_residuals(clear, slopes) - aerial.deviation_m2
        variance_weight = np.add(*compute_variance_weights(clear))
        excess_weight = safe_divide(variance_weight, get_random_weights(clear), 0)
        design_effect = estimate_design_effects(clear, np.sqrt(variance_weight) * residuals)
        squared_residuals = design_effect * _compute_squared_residuals(clear, slopes, aerial)
        sampling = variance_weight * squared_residuals
        squared_residuals *= safe_divide(variance_weight, weight * (weight - 1).clip(0), 1)
        bound_weight = compute_unclear_bound_weight(is_unclear.mean())
        errors = replace(
            compute_measurement_errors(clear),
            sampling_variance=sampling.sum(),
            skipped_variance=(_SKIPPED_SD * skipped_fraction * estimate) ** 2,
            largest_residual_m2=np.max(excess_weight * residuals, initial=0),
            min_upper_margin_m2=Z90**2 * np.mean(excess_weight * clear.array_m2),
            unclear_below_m2=bound_weight * max(estimate - if_no, 0),
            unclear_above_m2=bound_weight * max(if_yes - estimate, 0),
        )

        members = SIZE_CLASSES[get_size_bin(clear.roof_area_m2.to_numpy())]
        by_size = (predicted_m2 * slopes).reshape(-1, len(SIZE_BINS)).sum(axis=0) @ SIZE_CLASSES
        by_size_variance = (sampling + sum(_compute_unit_variances(clear))) @ members
        weighted_m2 = weight * (clear.subsample_weight * clear.observed_m2).to_numpy()
        for shared_sd in (clear.imputation_sd, clear.tracing_sd):
            by_size_variance += (weighted_m2 * shared_sd.to_numpy() @ members) ** 2
        unit_variance, cover_sd_m2 = _weight_estimate_errors(clear)
        by_size_variance += unit_variance @ members + (cover_sd_m2 @ members) ** 2
        return cls(
            unmapped_m2=errors.build_interval(estimate),
            by_size_m2=Interval.from_gamma(by_size, by_size_variance),
            slopes=slopes,
            if_unclear_are_no_m2=if_no,
            if_unclear_are_yes_m2=if_yes,
            errors=errors,
            weights=weight,
            squared_residuals=squared_residuals,
            sampled_m2=estimate,
            aerial_slope=aerial_slope,
        )


def compute_unmapped_m2(sample: pd.DataFrame) -> FloatArray:
    """Return the study variable z: observed minus mapped panel area, per roof of `sample`."""
    return (sample.subsample_weight * sample.observed_m2 - sample.mapped_area_m2).to_numpy()


def _adjust_roof_weights(sample: pd.DataFrame) -> FloatArray:
    """Return weights after a weighting-class adjustment for unclear verdicts, by size and score."""
    area = sample.roof_area_m2.to_numpy()
    rate = sample.predicted_m2.to_numpy() / area
    pv_class = np.select([sample.is_mapped, rate > np.median(rate)], [2, 1], 0)
    weighting_class = np.where(area >= LARGE_ROOF_M2, pv_class + 3, pv_class)
    responded = (sample.verdict != "unclear").to_numpy()
    expected_m2 = (sample.predicted_m2 + sample.mapped_area_m2).to_numpy()
    return adjust_for_nonresponse(sample.weight.to_numpy(), expected_m2, responded, weighting_class)


def adjust_for_nonresponse(
    weight: FloatArray, expected_m2: FloatArray, responded: BoolArray, classes: IndexArray
) -> FloatArray:
    """Scale `weight` so that the respondents of each of `classes` have its Σ w·`expected_m2`."""
    weighted_m2 = weight * expected_m2
    responding_m2 = np.bincount(classes, np.where(responded, weighted_m2, 0))
    adjustment = safe_divide(np.bincount(classes, weighted_m2), responding_m2, 1)
    adjustment[np.bincount(classes, responded) < _MIN_RESPONDENTS] = 1
    return weight * adjustment[classes]


def _compute_residuals(sample: pd.DataFrame, slopes: FloatArray) -> FloatArray:
    return compute_unmapped_m2(sample) - slopes[sample.group] * sample.predicted_m2.to_numpy()


def _estimate_aerial_slope(sample: pd.DataFrame, predicted_m2: FloatArray) -> float:
    if "aerial_mean_m2" not in sample:
        return 0
    slopes = _fit_ratio_model(sample, predicted_m2, 0)[1]
    return fit_aerial_slope(sample, _compute_residuals(sample, slopes))


def _fit_ratio_model(
    sample: pd.DataFrame, predicted_m2: FloatArray, aerial_slope: float
) -> tuple[float, FloatArray]:
    """Return the total, and each group's slope r = Σwz / Σwx shrunk toward the pooled slope."""
    weight = sample.weight.to_numpy()
    group = sample.group.to_numpy()
    is_mapped = sample.is_mapped.to_numpy()
    deviation_m2 = AerialTerms.from_slope(sample, aerial_slope).deviation_m2
    weighted_m2 = weight * compute_unmapped_m2(sample) - get_own_weights(sample) * deviation_m2
    numerator = np.bincount(group, np.where(is_mapped, 0, weighted_m2), len(predicted_m2)).clip(0)
    denominator = np.bincount(group, weight * sample.predicted_m2, len(predicted_m2))
    pooled = safe_divide(numerator.sum(), denominator.sum(), 0)
    positive_rate = (sample.verdict == "yes").mean()
    positives = np.bincount(group, ~is_mapped, len(predicted_m2)) * positive_rate
    own_weight = positives / (positives + _PRIOR_POSITIVES)
    slopes = own_weight * safe_divide(numerator, denominator, pooled) + (1 - own_weight) * pooled
    slopes *= safe_divide(max(weighted_m2[~is_mapped].sum(), 0), slopes @ denominator, 0)
    return max(float(slopes @ predicted_m2 + weighted_m2[is_mapped].sum()), 0), slopes


def shrink_squared_residuals(
    squared_residuals: FloatArray, model_variance: FloatArray
) -> FloatArray:
    """Return 2/3 * `squared_residuals` + 1/3 * `model_variance`.

    Without shrinkage, a sample that misses the rare large residuals understates its variance.
    """
    return (2 * squared_residuals + model_variance) / 3


def _compute_squared_residuals(
    sample: pd.DataFrame, slopes: FloatArray, aerial: AerialTerms
) -> FloatArray:
    """Return (z − r·x)² per roof, shrunk toward the model variance on unmapped roofs.

    The `aerial` terms reduce it in the second phase of a wave, and not in the first.
    """
    expected = slopes[sample.group.to_numpy()] * sample.predicted_m2.to_numpy()
    residuals = _compute_residuals(sample, slopes)
    relative = (sample.pv_m2 / sample.array_m2)[sample.verdict == "yes"].dropna()
    squares = relative @ relative + _PRIOR_POSITIVES * ARRAY_MOMENT_RATIO
    moment_ratio = squares / (len(relative) + _PRIOR_POSITIVES)
    moments = sample.array_m2.to_numpy(), max(moment_ratio, 1)
    first = shrink_squared_residuals(residuals**2, compute_model_variance(expected, *moments))
    modelled = compute_model_variance(aerial.compute_undetected_m2(expected), *moments)
    second = shrink_squared_residuals(
        (residuals - aerial.deviation_m2) ** 2, modelled + aerial.detection_variance
    )
    first_weight, second_weight = compute_variance_weights(sample)
    first_fraction = safe_divide(first_weight, first_weight + second_weight, 0)
    return np.where(sample.is_mapped, residuals**2, second + first_fraction * (first - second))
