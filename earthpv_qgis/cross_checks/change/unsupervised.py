"""Unsupervised change detection between two dates, and accuracy metrics for change maps.

Images are (band, row, column) arrays with NaN for nodata.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from scipy import ndimage
from scipy.special import chdtri, ndtri

from ...core.arrays import BoolArray, FloatArray, IndexArray, group_indices, safe_divide

MIN_SAMPLES = 50
"""Minimum number of pixels or roofs from which the no-change distribution is estimated."""
_SAMPLE_SIZE = 10_000
_MIN_STRATUM_SIZE = 250
_MISREGISTRATION_SD = 0.25
_NEIGHBOURS = np.arange(9).reshape(3, 3) != 4
_ITERATION_COUNT = 6
_INLIER_FRACTION = 0.75
"""Minimum fraction of a scene that is assumed to be unchanged."""
_HIGH_THRESHOLD_SD = 3.3
_LOW_THRESHOLD_SD = 2.3
"""Hysteresis thresholds on the z-score: a low pixel counts only if connected to a high one."""


@dataclass(frozen=True)
class RadiometricNormalisation:
    """Linear model of the unchanged samples: after · gain = before + offset + weights · terms."""

    gain: FloatArray
    offset: FloatArray
    weights: FloatArray
    whitening: FloatArray
    """Matrix that maps residuals of unchanged samples to independent values of unit variance."""

    @classmethod
    def fit(
        cls, before: FloatArray, after: FloatArray, terms: FloatArray | None = None
    ) -> RadiometricNormalisation:
        """Fit to (band, sample) arrays `before` and `after`, with (band, term, sample) `terms`.

        Trimmed least squares: fit on the inliers, rank all samples by the Mahalanobis distance of
        their residuals, and repeat. The gain is SD(before) / SD(after), net of `terms`.
        """
        # One date may be stored from 0 to 1, and the other times 10,000.
        scale = float(safe_divide(np.abs(before).mean(), np.abs(after).mean(), 1))
        old = before.astype(float)
        new = after.astype(float) * scale
        band_count, sample_count = old.shape
        terms = np.zeros((band_count, 0, sample_count)) if terms is None else terms.astype(float)
        # Sharpening or blurring changes the spread too, and must not be taken for gain.
        design = np.concatenate([terms, np.ones((band_count, 1, sample_count))], axis=1)
        # Identical images have no noise, and then a rounding error would count as change.
        noise_floor = max(0.02 * np.mean(old.std(axis=1)), 0.005 * np.abs(np.median(old)), 1e-12)
        # Trim per stratum, or all inliers would be uniform terrain and the fit would fail on roofs.
        strata = _stratify((terms**2).sum(axis=(0, 1)))
        distance = ((new - old - np.median(new - old, axis=1, keepdims=True)) ** 2).sum(axis=0)
        for _ in range(_ITERATION_COUNT):
            inliers = np.zeros(sample_count, bool)
            for rows in strata:
                inliers[rows] = distance[rows] <= np.quantile(distance[rows], _INLIER_FRACTION)
            inlier_design = design[..., inliers]
            solver = np.linalg.pinv(inlier_design @ inlier_design.swapaxes(1, 2)) @ inlier_design
            old_fit = solver @ old[:, inliers, None]
            new_fit = solver @ new[:, inliers, None]
            old_residual = old - (old_fit * design).sum(axis=1)
            new_residual = new - (new_fit * design).sum(axis=1)
            old_sd = np.hypot(old_residual[:, inliers].std(axis=1), noise_floor / 100)
            new_sd = np.hypot(new_residual[:, inliers].std(axis=1), noise_floor / 100)
            gain = (old_sd / new_sd)[:, None]
            residual = new_residual * gain - old_residual
            covariance = np.cov(residual[:, inliers]) + noise_floor**2 * np.eye(band_count)
            whitening = np.linalg.inv(np.linalg.cholesky(covariance))
            distance = ((whitening @ residual) ** 2).sum(axis=0)
        coefficients = (new_fit[..., 0] * gain - old_fit[..., 0]).astype("f4")
        return cls(
            gain=(gain * scale).astype("f4"),
            offset=coefficients[:, -1:],
            weights=coefficients[:, :-1],
            whitening=whitening.astype("f4"),
        )

    def apply(self, after: FloatArray) -> FloatArray:
        return after * self.gain - self.offset


def _stratify(texture: FloatArray) -> list[IndexArray]:
    """Split indices by `texture` into the lower half, half of the remainder, and so on."""
    halvings = np.arange(1, int(np.log2(max(len(texture) / _MIN_STRATUM_SIZE, 1))) + 1)[:6]
    edges = np.quantile(texture[:: 1 + len(texture) // _SAMPLE_SIZE], 1 - 0.5**halvings)
    return [rows for _, rows in group_indices(np.searchsorted(edges, texture))]


def compute_z_scores(
    squared_distance: FloatArray, band_count: int, texture: FloatArray
) -> FloatArray:
    """Standardise the whitened `squared_distance` within strata of similar `texture`.

    z = (log d² − median) / spread, with the spread from the stratum's upper quantiles. Real
    differences have heavier tails than chi-square, which only provides lower bounds.
    """
    log_distance = np.log(np.maximum(squared_distance, 1e-6))
    min_median, min_quartile = np.log(chdtri(band_count, [0.5, 0.25]))
    min_spread = (min_quartile - min_median) / ndtri(0.75)
    scores = np.empty(len(squared_distance), "f4")
    for rows in _stratify(texture):
        quantiles = np.quantile(log_distance[rows], [0.5, 0.75, 0.9])
        median, quartile, decile = np.maximum(quantiles, min_median)
        near_spread = max((quartile - median) / ndtri(0.75), min_spread)
        far_spread = (decile - median) / ndtri(0.9)
        # The far tail may be change itself, so its effect on the spread is capped.
        spread = np.clip(far_spread, near_spread, 1.5 * near_spread)
        scores[rows] = (log_distance[rows] - median) / spread
    return scores


@dataclass(frozen=True)
class ImagePair:
    """Two images on one grid; `after` is normalised and co-registered to `before`."""

    before: FloatArray
    after: FloatArray
    """Like `before`, it is 0 outside `valid`."""
    valid: BoolArray
    changed: BoolArray
    """The unsupervised change mask."""

    @classmethod
    def from_images(cls, before: FloatArray, after: FloatArray) -> ImagePair | None:
        """Return the pair, or None if `before` and `after` share under MIN_SAMPLES valid pixels."""
        valid = ~np.isnan(before[0] + after[0])
        if valid.sum() < MIN_SAMPLES:
            return None
        first = _fill_nodata(before, valid)
        padded = _pad_edges(first)
        normalisation = _fit_normalisation(padded, after, valid)
        second = normalisation.apply(after.reshape(len(after), -1)).reshape(after.shape)
        for band, weights in enumerate(normalisation.weights):
            kernel = np.insert(weights, 4, -weights.sum()).reshape(3, 3)
            second[band] -= ndimage.correlate(first[band], kernel, mode="nearest")
        first = np.where(valid, first, np.float32(0))
        second = np.where(valid, second, np.float32(0))
        squared = _compute_squared_distances(
            np.tensordot(normalisation.whitening, first, 1),
            np.tensordot(normalisation.whitening, second, 1),
        )
        # Edges differ more between dates than uniform areas do.
        edges = ndimage.morphological_gradient(padded.mean(axis=0), 3)[1:-1, 1:-1]
        z_score = np.zeros(valid.shape, "f4")
        z_score[valid] = compute_z_scores(squared[valid], len(first), edges[valid])
        changed = ndimage.binary_propagation(
            z_score > _HIGH_THRESHOLD_SD, mask=z_score > _LOW_THRESHOLD_SD
        )
        return cls(first, second, valid, changed)


def _fill_nodata(image: FloatArray, valid: BoolArray) -> FloatArray:
    """Replace each pixel outside `valid` with the nearest valid pixel."""
    if valid.all():
        return image
    row, column = ndimage.distance_transform_edt(
        ~valid, return_distances=False, return_indices=True
    )
    return image[:, row, column]


def _pad_edges(image: FloatArray) -> FloatArray:
    return np.pad(image, ((0, 0), (1, 1), (1, 1)), "edge")


def _fit_normalisation(
    padded_before: FloatArray, after: FloatArray, valid: BoolArray
) -> RadiometricNormalisation:
    """Fit on a pixel sample; terms for the 8 neighbours absorb subpixel shift and blur."""
    rows, columns = np.nonzero(valid)
    stride = 1 + len(rows) // _SAMPLE_SIZE
    row = rows[::stride]
    column = columns[::stride]
    centre = padded_before[:, row + 1, column + 1]
    differences = [
        padded_before[:, row + r, column + c] - centre for r, c in np.argwhere(_NEIGHBOURS)
    ]
    terms = np.stack(differences, axis=1)
    return RadiometricNormalisation.fit(centre, after[:, row, column], terms)


def _dot_bands(first: FloatArray, second: FloatArray) -> FloatArray:
    return np.einsum("b...,b...", first, second)


def _compute_squared_distances(before: FloatArray, after: FloatArray) -> FloatArray:
    """Return per-pixel squared distances of whitened images, discounted for misregistration.

    No single kernel fits every pixel, least of all in a resampled image. So a difference d is
    discounted if, on both dates, a neighbour differs from the pixel in the same direction:
    |d|² − (d · s)² / (|s|² + 1 / σ²), for the step s to the neighbour that explains most.
    """
    change = after - before

    def explain_by_shift(image: FloatArray) -> FloatArray:
        padded = _pad_edges(image)
        height, width = image.shape[1:]
        parts = []
        for top, left in (0, 1), (2, 1), (1, 0), (1, 2):
            step = padded[:, top : top + height, left : left + width] - image
            denominator = _dot_bands(step, step) + _MISREGISTRATION_SD**-2
            parts.append(_dot_bands(change, step) ** 2 / denominator)
        return np.max(parts, axis=0)

    explained = np.minimum(explain_by_shift(before), explain_by_shift(after))
    return _dot_bands(change, change) - explained


class ChangeMetrics(TypedDict):
    sensitivity: float
    specificity: float
    kappa: float


def compute_change_metrics(predicted: BoolArray, truth: BoolArray) -> ChangeMetrics:
    """Compare `predicted` with `truth`. Cohen's kappa = (observed − chance) / (1 − chance)."""
    chance = predicted.mean() * truth.mean() + (1 - predicted.mean()) * (1 - truth.mean())
    return ChangeMetrics(
        sensitivity=float(safe_divide((predicted & truth).sum(), truth.sum())),
        specificity=float(safe_divide((~predicted & ~truth).sum(), (~truth).sum())),
        kappa=float(safe_divide((predicted == truth).mean() - chance, 1 - chance)),
    )


def compute_confidence_threshold(held_out: FloatArray) -> float:
    """Return the lowest `held_out` confidence less 10%.

    A few scenes are too noisy to locate the point at which the unsupervised result is better.
    """
    return float(held_out.min() - 0.1 * abs(held_out.min()))


def normalise_confidence(confidence: FloatArray, held_out: FloatArray) -> FloatArray:
    """Min-max scale `confidence`, as in "Trusting small training dataset for supervised change
    detection". The range includes `held_out`, so that it is defined for a single scene."""
    combined = np.concatenate([confidence, held_out])
    return safe_divide(confidence - combined.min(), np.ptp(combined), 1.0)
