"""Roof-size strata: five bins for reporting, and fine logarithmic steps for calibration."""

import numpy as np

from .arrays import FloatArray, IndexArray

LARGE_ROOF_M2 = 400.0
"""An array of this size or more is resolved at 10 m, so segmentation can find it."""
SIZE_EDGES_M2 = (50.0, 100.0, 200.0, LARGE_ROOF_M2)
SIZE_BINS = ("0-50", "50-100", "100-200", "200-400", "400+")
SIZE_CLASSES = np.column_stack([np.eye(len(SIZE_BINS)), np.isfinite([*SIZE_EDGES_M2, np.inf])])
"""A (bin, class) indicator matrix: one class per bin, then one of all bins below 400 m²."""
TYPICAL_ROOF_M2 = (35, 70, 140, 280, 800)

_PER_OCTAVE, _OCTAVES_BELOW, _OCTAVES_ABOVE = 32, 6, 5
SIZE_STEP_COUNT = _PER_OCTAVE * (_OCTAVES_BELOW + _OCTAVES_ABOVE)
"""Steps are 2.2% wide, from 6.25 to 12,800 m²; the two end steps are open."""
_STEP_OCTAVES = (np.arange(SIZE_STEP_COUNT) + 0.5) / _PER_OCTAVE - _OCTAVES_BELOW
SIZE_STEP_M2 = LARGE_ROOF_M2 * 2**_STEP_OCTAVES


def get_size_bin(roof_area_m2: FloatArray) -> IndexArray:
    return np.searchsorted(SIZE_EDGES_M2, roof_area_m2, "right")


def get_size_step(roof_area_m2: FloatArray) -> IndexArray:
    step = (np.log2(roof_area_m2 / LARGE_ROOF_M2) + _OCTAVES_BELOW) * _PER_OCTAVE
    return np.clip(step, 0, SIZE_STEP_COUNT - 1).astype(np.int64)


STEP_TO_BIN = (get_size_bin(SIZE_STEP_M2)[:, None] == np.arange(len(SIZE_BINS))).astype(float)
"""A (step, bin) indicator matrix, which sums steps into size bins."""
