"""Training of the head that predicts panel cover, on the rated roofs of earlier waves."""

from operator import getitem
from typing import TypeAlias

import numpy as np
import pandas as pd
import shapely
import torch
from torch.nn import functional

from ...core.aerial_imagery import AerialImagery
from ...core.arrays import intersects_box
from ...core.errors import InputError
from ...core.progress import Progress
from ...labels.roof_attribution import YARD_M
from ...survey.rating import decode_outlines
from ...survey.training_labels import MIN_OUTLINED_ROOFS
from ..torch_runtime import DEVICE, minimise_loss, to_tensor, use_seed, use_single_thread
from .area_augmentation import CropSite, compute_cover, list_sites, synthesize_crops
from .area_network import CoverHead, PatchFeatures
from .roof_windows import PATCH_M, PATCH_PX, read_roof_windows

_MAX_EXTENT_M2 = {True: 1.5e6, False: 2.5e6}
"""The imagery that is read for roofs with and without panels. It bounds the time and the memory."""
_YARD_SAMPLING_RATE = 0.25
"""The fraction of the empty patches away from a roof that are kept."""
CROPS_PER_ROOF = 24
_MAX_CROPS = 3200
_CROP_BATCH_SIZE = 32
STEP_COUNT = 800
_BATCH_SIZE = 256
"""Each step takes this many patches from the windows, and as many from the synthetic crops."""
_LEARNING_RATE = 3e-3
_WEIGHT_DECAY = 0.1

_Examples: TypeAlias = tuple[torch.Tensor, torch.Tensor]
"""The features of some patches in half precision, and their panel cover."""


def train_cover_head(
    imagery: AerialImagery,
    roofs: pd.DataFrame,
    features: PatchFeatures,
    seed: int,
    progress: Progress,
) -> CoverHead:
    """Fit a head to `roofs`, the result of `select_outlined_roofs`, as `imagery` shows them."""
    roofs = _select_within_budget(roofs, imagery)
    _require_outlines(imagery, int((roofs.panels != "").sum()))
    outlines = np.array([part for text in roofs.panels for part in decode_outlines(text)], object)
    rng = np.random.default_rng(seed)
    observed, sites = [], list[CropSite]()
    for window in read_roof_windows(imagery, roofs, progress.subrange(0, 0.6), outlines):
        is_labelled = (window.roof_row >= 0) & window.is_valid
        cover = compute_cover(to_tensor(window.is_panel)[None, None])[0].cpu().numpy()
        is_kept = (window.distance_m <= PATCH_M) | (rng.random(cover.shape) < _YARD_SAMPLING_RATE)
        if (mask := is_labelled & (is_kept | (cover > 0))).any():
            observed.append((features.extract_window(window, mask).half(), to_tensor(cover[mask])))
        sites += list_sites(window, is_labelled & window.is_panel[::PATCH_PX, ::PATCH_PX])
    _require_outlines(imagery, len(sites))
    progress.say(f"The aerial model learns from {len(roofs):,} rated roofs.")

    synthetic = []
    crop_count = min(CROPS_PER_ROOF * len(sites), _MAX_CROPS)
    for start in range(0, crop_count, _CROP_BATCH_SIZE):
        progress.report(0.6 + 0.3 * start / crop_count)
        crops = synthesize_crops(sites, _CROP_BATCH_SIZE, rng)
        inputs = features.extract(crops.image, crops.distance_m, crops.is_labelled)
        synthetic.append((inputs.half(), crops.cover[crops.is_labelled]))
    return _fit_head([observed, synthetic], seed, progress.subrange(0.9, 1))


def _select_within_budget(roofs: pd.DataFrame, imagery: AerialImagery) -> pd.DataFrame:
    """Return the `roofs` in the box of `imagery`, as many as `_MAX_EXTENT_M2` allows."""
    roofs = roofs[intersects_box(shapely.bounds(roofs.geometry.to_numpy()), imagery.box)]
    # A wave begins with its largest roofs, and its end has more examples for the same pixels.
    roofs = roofs[::-1]
    has_panels = roofs.panels != ""
    extent_m2 = (np.sqrt(2 * roofs.roof_area_m2) + 2 * YARD_M) ** 2
    preceding_m2 = extent_m2.groupby(has_panels).cumsum() - extent_m2
    return roofs[preceding_m2 < has_panels.map(_MAX_EXTENT_M2)]


def _require_outlines(imagery: AerialImagery, traced_count: int) -> None:
    if traced_count < MIN_OUTLINED_ROOFS:
        raise InputError(
            f"The aerial model needs {MIN_OUTLINED_ROOFS} roofs with traced panels on ORTHOPHOTO "
            f"({imagery.source}), and has {traced_count}. Typed and estimated areas do not count. "
            "Trace more roofs, choose imagery that shows them, or draw without it."
        )


def _fit_head(sources: list[list[_Examples]], seed: int, progress: Progress) -> CoverHead:
    """Fit a head to batches that come in equal parts from each of `sources`."""
    inputs, cover = ([torch.cat([part[i] for part in parts]) for parts in sources] for i in (0, 1))
    with use_seed(seed, progress), use_single_thread():
        head = CoverHead(inputs[0].shape[1])
        subsample = inputs[0][::10].float()
        head.mean, head.sd = subsample.mean(0), subsample.std(0) + 0.05

        def compute_loss() -> torch.Tensor:
            rows = [torch.randint(len(values), (_BATCH_SIZE,)).to(DEVICE) for values in cover]
            x, y = (torch.cat(list(map(getitem, part, rows))) for part in (inputs, cover))
            return functional.binary_cross_entropy_with_logits(head(x.float()), y)

        parameters = head.parameters()
        minimise_loss(compute_loss, parameters, STEP_COUNT, _LEARNING_RATE, progress, _WEIGHT_DECAY)
    return head.eval().requires_grad_(False)
