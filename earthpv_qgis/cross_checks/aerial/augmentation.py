"""Data augmentation of (chip, row, column, RGB) uint8 chips."""

import numpy as np
import pywt
import torch
from scipy.ndimage import gaussian_filter
from torchvision.transforms import v2

from ...core.arrays import FloatArray, IndexArray
from ...core.enums import Augmentation

BLUR_M = 0.2
"""The paper's 2 pixels of 0.1 m."""
WAVELET = "haar"
WAVELET_LEVELS = 3
_DROPOUT_FRACTION = 0.2
_POLICIES = {
    Augmentation.AUGMIX: v2.AugMix,
    Augmentation.RANDAUGMENT: v2.RandAugment,
    Augmentation.AUTOAUGMENT: v2.AutoAugment,
}


def augment_chips(
    chips: IndexArray, augmentation: Augmentation, gsd_m: float, rng: np.random.Generator
) -> IndexArray:
    if augmentation in _POLICIES:
        policy = _POLICIES[augmentation]()
        images = torch.as_tensor(chips).permute(0, 3, 1, 2)
        return torch.stack([policy(image) for image in images]).permute(0, 2, 3, 1).numpy()
    if augmentation is Augmentation.NONE:
        return chips
    values = gaussian_filter(chips.astype("f4"), (0, BLUR_M / gsd_m, BLUR_M / gsd_m, 0))
    if augmentation is Augmentation.BLUR_WAVELET:
        values = perturb_wavelets(values, rng)
    return to_uint8(values)


def perturb_wavelets(chips: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Zero a random fifth of each channel's wavelet coefficients, at all scales."""

    def drop_out(coefficients: FloatArray) -> FloatArray:
        return coefficients * (rng.random(coefficients.shape, np.float32) >= _DROPOUT_FRACTION)

    coarse, *details = pywt.wavedec2(chips, WAVELET, level=WAVELET_LEVELS, axes=(1, 2))
    kept = [drop_out(coarse), *(tuple(map(drop_out, level)) for level in details)]
    return pywt.waverec2(kept, WAVELET, axes=(1, 2))[:, : chips.shape[1], : chips.shape[2]]


def to_uint8(values: FloatArray) -> IndexArray:
    return np.clip(np.rint(values), 0, 255).astype(np.uint8)
