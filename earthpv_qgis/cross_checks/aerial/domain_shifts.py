"""Simulated domain shifts of aerial imagery, and image similarity at coarse scales."""

import io

import numpy as np
import pywt
from PIL import Image
from scipy.ndimage import uniform_filter

from ...core.arrays import FloatArray, IndexArray
from ...simulation.world import sample_smooth_field
from .augmentation import WAVELET, WAVELET_LEVELS, to_uint8

_HAZE_RGB = 190, 205, 230


def resize_chips(chips: IndexArray, side: int) -> IndexArray:
    return np.array(
        [Image.fromarray(chip).resize((side, side), Image.Resampling.BILINEAR) for chip in chips]
    )


def simulate_acquisition_shift(chips: IndexArray, rng: np.random.Generator) -> IndexArray:
    """Add cloud shadow, haze, colour fringes, noise and JPEG artefacts of random severity.

    No training augmentation uses any of these.
    """
    shifted = []
    for chip in chips:
        severity = rng.uniform(0.1, 1)
        values = chip.astype("f4")
        shadow = severity * _draw_random_field(chip, rng)
        haze = 0.35 * severity * _draw_random_field(chip, rng)
        values = values * (1 - 0.6 * shadow) * (1 - haze) + haze * _HAZE_RGB
        if severity > 0.5:
            values[..., 2] = np.roll(values[..., 2], 1, axis=rng.integers(2))
        buffer = io.BytesIO()
        noisy = to_uint8(values + rng.normal(0, 8 * severity, chip.shape))
        Image.fromarray(noisy).save(buffer, "JPEG", quality=int(80 - 55 * severity))
        shifted.append(np.asarray(Image.open(buffer)))
    return np.stack(shifted)


def _draw_random_field(chip: IndexArray, rng: np.random.Generator) -> FloatArray:
    """Return a smooth random (row, column, 1) field from 0 to 1, of the size of `chip`."""
    field = sample_smooth_field(chip.shape[:2], len(chip) / 6, rng)
    return np.clip(0.5 + 0.4 * field, 0, 1)[..., None]


def compute_coarse_similarity(
    first: IndexArray, second: IndexArray
) -> tuple[FloatArray, FloatArray]:
    """Return SSIM and Euclidean distance per pair, on 0–1 greyscale at scales over 8 pixels.

    SSIM = (2·μa·μb + c1) / (μa² + μb² + c1) · (2·cov + c2) / (σa² + σb² + c2), over 7 × 7 windows.
    """
    a = _to_coarse_grey(first)
    b = _to_coarse_grey(second)
    width = a.shape[1]
    side = min(7, width if width % 2 else width - 1)
    inner = slice(side // 2, width - side // 2)

    def average_locally(values: FloatArray) -> FloatArray:
        return uniform_filter(values, (1, side, side))[:, inner, inner]

    mean_a = average_locally(a)
    mean_b = average_locally(b)
    squared_means = mean_a**2 + mean_b**2
    variances = average_locally(a * a + b * b) - squared_means
    covariance = average_locally(a * b) - mean_a * mean_b
    luminance = (2 * mean_a * mean_b + 0.01**2) / (squared_means + 0.01**2)
    structure = (2 * covariance + 0.03**2) / (variances + 0.03**2)
    return (luminance * structure).mean(axis=(1, 2)), np.linalg.norm(a - b, axis=(1, 2))


def _to_coarse_grey(chips: IndexArray) -> FloatArray:
    approximation = pywt.wavedec2(chips.mean(axis=-1) / 255, WAVELET, level=WAVELET_LEVELS)[0]
    return approximation / 2**WAVELET_LEVELS
