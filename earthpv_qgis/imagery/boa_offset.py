"""Detection of BOA_ADD_OFFSET, the +1,000 that processing baseline 04.00 adds to pixels.

Reliable metadata is always followed. Only a scene with an uncertain offset is checked against
pixels, given as (band, pixel) samples that are 0 where the surface is not clear.
"""

from collections.abc import Sequence

import numpy as np

from ..core.arrays import FloatArray, IndexArray
from .recipe import BOA_OFFSET, Scene

_MIN_SUNLIT_VALUE = 1800
"""Water and deep shadow stay below this in every band, with the offset or without."""
_NEGATIVE_VALUE = 900
_IMPOSSIBLE_VALUE = 300
"""These stored values would be reflectances of -0.01 and -0.07 if they had the offset."""
_VISIBLE_AND_SWIR = [0, 1, 2, -1]


def _is_offset_removed(sample: IndexArray) -> bool:
    """Test for negative reflectance on sunlit land; over water and in shadow it is normal."""
    clear = sample[:, sample.all(axis=0)]
    if not clear.size:
        return False
    darkest = clear.min(axis=0)
    on_land = darkest[clear.max(axis=0) > _MIN_SUNLIT_VALUE]
    is_land_dark = len(on_land) > 0.05 * len(darkest) and np.mean(on_land < _NEGATIVE_VALUE) > 0.1
    return bool(is_land_dark or np.mean(darkest < _IMPOSSIBLE_VALUE) > 0.05)


def detect_offset(scene: Scene, sample: IndexArray) -> int:
    """Return the offset to subtract from `scene` when there is no other to compare with."""
    is_removed = scene.is_offset_uncertain and _is_offset_removed(sample)
    return BOA_OFFSET if scene.declares_offset and not is_removed else 0


def detect_offsets(scenes: Sequence[Scene], samples: Sequence[IndexArray]) -> list[int]:
    """Return the offset to subtract from each of `scenes`, whose `samples` share pixels."""
    declared = [BOA_OFFSET if scene.declares_offset else 0 for scene in scenes]
    visible = [i for i, sample in enumerate(samples) if sample.all(axis=0).any()]
    uncertain = [i for i in visible if scenes[i].is_offset_uncertain]
    dark = {i for i in uncertain if _is_offset_removed(samples[i])}
    with_offset = {i for i in uncertain if declared[i]}
    # Darkness overrules the flags only if most show it. One outlier is compared with the others.
    overruled = with_offset if 2 * len(dark & with_offset) > len(with_offset) else set()
    resolved = dark if overruled else dark - with_offset
    assumed = [0 if i in overruled else offset for i, offset in enumerate(declared)]
    certain = [i for i in visible if i in resolved or i not in uncertain]
    result = list(assumed)
    for i in set(uncertain) - resolved:
        differences = [
            difference - assumed[i] + assumed[j]
            for j in certain or visible
            if j != i
            and (difference := _compute_median_difference(samples[i], samples[j])) is not None
        ]
        if len(differences) >= (1 if certain or i in dark else 2):
            # Seasons change some bands by this much, but not the visible and SWIR ones alike.
            sign = -1 if assumed[i] else 1
            shift = sign * np.median(differences, axis=0)[_VISIBLE_AND_SWIR]
            min_fraction = 0.6 if i in dark else 0.8  # haze has lifted a real scene by 0.75 of it
            if np.median(shift) > BOA_OFFSET * min_fraction and shift.min() > BOA_OFFSET * 0.3:
                result[i] = BOA_OFFSET - assumed[i]
    return result


def _compute_median_difference(sample: IndexArray, other: IndexArray) -> FloatArray | None:
    """Return the median of `sample` − `other` per band, over the pixels clear in both."""
    both = sample.all(axis=0) & other.all(axis=0)
    return np.median(sample[:, both].astype(int) - other[:, both], axis=1) if both.any() else None
