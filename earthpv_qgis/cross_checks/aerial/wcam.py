"""Wavelet scale attribution (WCAM): the locations and scales of a chip that drive a score.

It follows "Space-scale exploration of the poor reliability of deep learning models".
"""

from collections.abc import Callable

import numpy as np
import pywt
from scipy.stats import qmc

from ...core.arrays import FloatArray, IndexArray
from ...core.progress import Progress
from .augmentation import WAVELET, WAVELET_LEVELS

GRID_SIZE = 5


def compute_sobol_indices(
    score: Callable[[FloatArray], FloatArray],
    chip: IndexArray,
    design_count: int,
    progress: Progress,
) -> FloatArray:
    """Return total Sobol indices per (scale, row, column), finest details first.

    Jansen's estimator: T_i = mean((f(A) − f(A with column i from B))²) / (2 · Var f), where f is
    `score` and the `design_count` rows of A and B scale each wavelet component.

    Each level has its own grid, with its three orientations scaled together, so that coarse scales
    are localised too. It takes about 100 calls of `score` per design.
    """
    mean = chip.mean(axis=(0, 1), dtype="f4")
    components = _decompose_chip(chip - mean)
    # Fixed, so that a roof is explained the same way each time.
    a, b = np.hsplit(qmc.Sobol(2 * len(components), seed=0).random(design_count).astype("f4"), 2)

    def score_flat(flat: FloatArray) -> FloatArray:
        return score(flat.reshape(-1, *chip.shape) + mean)

    # No matrix product in the loop, where numpy's threads would contend with PyTorch's.
    masked = a @ components
    base = score_flat(masked)
    effects = []
    for cell in range(len(components)):
        progress.report(cell / len(components))
        perturbed = masked + (b - a)[:, cell, None] * components[cell]
        # The mean squared step should be 1/6, which a small design only approximates.
        step_scale = 6 * np.mean((a[:, cell] - b[:, cell]) ** 2)
        effects.append(np.mean((base - score_flat(perturbed)) ** 2) / 2 / step_scale)
    variance = np.concatenate([base, score_flat(b @ components)]).var(ddof=1)
    return np.reshape(effects, (WAVELET_LEVELS + 1, GRID_SIZE, GRID_SIZE)) / max(variance, 1e-12)


def _decompose_chip(chip: FloatArray) -> FloatArray:
    """Return flattened images that sum to `chip`, one per scale and grid cell."""
    coarse, *details = pywt.wavedec2(chip, WAVELET, level=WAVELET_LEVELS, axes=(0, 1))
    components = []
    for scale, row, column in np.ndindex(WAVELET_LEVELS + 1, GRID_SIZE, GRID_SIZE):
        # PyWavelets lists the coarsest first, and scale 0 is the finest.
        kept: list[FloatArray | tuple[FloatArray, ...]] = [
            _mask_coefficients(coarse, row, column, scale == WAVELET_LEVELS)
        ]
        for level_scale, level in zip(reversed(range(WAVELET_LEVELS)), details, strict=True):
            kept.append(
                tuple(_mask_coefficients(band, row, column, scale == level_scale) for band in level)
            )
        image = pywt.waverec2(kept, WAVELET, axes=(0, 1))
        components.append(image[: len(chip), : len(chip)].ravel())
    return np.array(components, "f4")


def _mask_coefficients(coefficients: FloatArray, row: int, column: int, keep: bool) -> FloatArray:
    """Zero `coefficients` outside grid cell (`row`, `column`), or everywhere unless `keep`."""
    if not keep:
        return np.zeros_like(coefficients)
    grid_index = ((np.arange(len(coefficients)) + 0.5) * GRID_SIZE / len(coefficients)).astype(int)
    inside = np.outer(grid_index == row, grid_index == column)
    return np.where(inside[..., None], coefficients, 0)
