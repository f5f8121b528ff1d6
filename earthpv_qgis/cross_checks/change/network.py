"""The early-fusion fully convolutional network for change, and its confidence indicator.

Both follow "Trusting small training dataset for supervised change detection".
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from ...core.arrays import BoolArray, FloatArray
from ...core.progress import Progress
from ...imagery.bands import BANDS
from ..torch_runtime import DEVICE, minimise_loss, orient_images, to_tensor, use_seed
from .unsupervised import ImagePair

_WIDTHS = 16, 32, 64
_PATCH_SIZE = 32
_BATCH_SIZE = 16
_STRIP_ROWS = 256
_MARGIN_ROWS = 24
"""Rows predicted per forward pass, and the overlap that covers the receptive field."""
_IGNORE_INDEX = -100
_MEAN_REFLECTANCE = 0.15


def _build_block(inputs: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in (inputs, outputs):
        layers += [nn.Conv2d(width, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class EarlyFusion(nn.Module):
    """A U-Net over both dates stacked. Three levels suffice for arrays a few pixels wide."""

    def __init__(self) -> None:
        super().__init__()
        inputs = 2 * len(BANDS), *_WIDTHS[:-1]
        self.down = nn.ModuleList(map(_build_block, inputs, _WIDTHS))
        # Each takes its own level's channels, and twice as many from the level below.
        self.up = nn.ModuleList(_build_block(3 * width, width) for width in reversed(_WIDTHS[:-1]))
        self.logits = nn.Conv2d(_WIDTHS[0], 2, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels: list[torch.Tensor] = []
        for block in self.down:
            x = block(functional.max_pool2d(x, 2, ceil_mode=True) if levels else x)
            levels.append(x)
        for block, skip in zip(self.up, reversed(levels[:-1]), strict=True):
            x = block(torch.cat([skip, functional.interpolate(x, skip.shape[-2:])], 1))
        return self.logits(x)


def _stack_inputs(pair: ImagePair) -> torch.Tensor:
    """Stack the later image and the difference: equivalent to both dates, but better scaled."""
    centred = np.where(pair.valid, pair.after - _MEAN_REFLECTANCE, 0)
    difference = 2 * (pair.after - pair.before)
    return to_tensor(np.concatenate([centred, difference])) * 10


def fit_network(
    pairs: Sequence[ImagePair],
    labels: Sequence[FloatArray],
    steps: int,
    seed: int,
    progress: Progress,
) -> EarlyFusion:
    """Train on `pairs`, whose `labels` are 1 for change, 0 for none and NaN for unlabelled."""
    rng = np.random.default_rng(seed)
    half = _PATCH_SIZE // 2
    images = []
    targets = []
    centres = []
    for pair, label in zip(pairs, labels, strict=True):
        is_labelled = pair.valid & ~np.isnan(label)
        target = torch.as_tensor(np.where(is_labelled, label, _IGNORE_INDEX).astype(np.int64))
        images.append(functional.pad(_stack_inputs(pair), (_PATCH_SIZE,) * 4))
        targets.append(functional.pad(target, (_PATCH_SIZE,) * 4, value=_IGNORE_INDEX).to(DEVICE))
        # Change is rare, so half of the patches are centred near a changed pixel.
        masks = is_labelled, is_labelled & (label == 1)
        centres.append([np.argwhere(mask) for mask in masks if mask.any()])

    def compute_loss() -> torch.Tensor:
        x = []
        y = []
        for index, scene in enumerate(rng.integers(len(images), size=_BATCH_SIZE)):
            candidates = centres[scene][index % len(centres[scene])]
            centre = candidates[rng.integers(len(candidates))]
            # The images are padded by a whole patch.
            top, left = centre + half + rng.integers(1 - half, half, 2)
            window = ..., slice(top, top + _PATCH_SIZE), slice(left, left + _PATCH_SIZE)
            x.append(orient_images(images[scene][window], index // 2))
            y.append(orient_images(targets[scene][window], index // 2))
        batch = torch.stack(x).contiguous(memory_format=torch.channels_last)
        return functional.cross_entropy(network(batch), torch.stack(y), ignore_index=_IGNORE_INDEX)

    with use_seed(seed, progress):
        network = EarlyFusion().to(DEVICE, memory_format=torch.channels_last)
        minimise_loss(compute_loss, network.parameters(), steps, 1e-2, progress)
    return network.eval()


@torch.inference_mode()
def predict_change(
    network: EarlyFusion, pair: ImagePair, progress: Progress
) -> tuple[BoolArray, float]:
    """Return the change mask of `pair`, and the confidence: the mean of the larger logit."""
    image = _stack_inputs(pair)[None]
    strips = []
    for top in range(0, image.shape[-2], _STRIP_ROWS):
        progress.check_cancelled()
        first = max(top - _MARGIN_ROWS, 0)
        strip = image[:, :, first : top + _STRIP_ROWS + _MARGIN_ROWS]
        output = network(strip.contiguous(memory_format=torch.channels_last))[0]
        strips.append(output[:, top - first : top - first + _STRIP_ROWS].cpu().numpy())
    logits = np.concatenate(strips, axis=1)
    changed = (logits[1] > logits[0]) & pair.valid
    return changed, float(logits.max(axis=0)[pair.valid].mean())
