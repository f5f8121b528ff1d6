"""Synthetic training crops: the few traced arrays turned, scaled and recoloured."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from ...core.arrays import BoolArray, IndexArray
from ..torch_runtime import to_tensor
from .roof_windows import PATCH_PX, RoofWindow

_CROP_PX = 12 * PATCH_PX + 1
_SOURCE_PATCHES = 11
"""A crop is cut from at most this many patches around its centre, at any angle and scale."""
_MAX_LOG_SCALE = 0.2
_GAIN_SD, _COLOUR_SD, _OFFSET_SD = 0.15, 0.04, 0.03
_IMAGE, _PANEL, _DISTANCE, _LABELLED = slice(3), slice(3, 4), 4, 5
"""The channels of a crop."""


@dataclass(frozen=True)
class CropSite:
    """The patches of one roof on which a crop can be centred."""

    window: RoofWindow
    patches: IndexArray
    """Rows and columns."""


@dataclass(frozen=True)
class Crops:
    """The first axis of each field is the crop. All but `image` are by patch."""

    image: torch.Tensor
    cover: torch.Tensor
    distance_m: torch.Tensor
    is_labelled: torch.Tensor


def list_sites(window: RoofWindow, mask: BoolArray) -> list[CropSite]:
    """Return a site for each roof that has patches in `mask`."""
    rows = np.unique(window.roof_row[mask])
    return [CropSite(window, np.argwhere(mask & (window.roof_row == row))) for row in rows]


def compute_cover(is_panel: torch.Tensor) -> torch.Tensor:
    """Return the mean of (batch, 1, row, column) `is_panel` around the centre of each patch."""
    return functional.avg_pool2d(is_panel, PATCH_PX + 1, PATCH_PX, PATCH_PX // 2)[:, 0]


def synthesize_crops(sites: Sequence[CropSite], count: int, rng: np.random.Generator) -> Crops:
    """Return `count` recoloured crops, each from a random one of `sites`."""
    batch = torch.stack([_cut_crop(sites[i], rng) for i in rng.integers(len(sites), size=count)])
    shape = count, 1, 1, 1
    gain = rng.lognormal(0, _GAIN_SD, shape) * rng.lognormal(0, _COLOUR_SD, (count, 3, 1, 1))
    image = batch[:, _IMAGE] * to_tensor(gain) + to_tensor(rng.normal(0, _OFFSET_SD, shape))
    patches = batch[:, :, ::PATCH_PX, ::PATCH_PX]
    # The patches at the edge lack context.
    is_labelled = functional.pad(patches[:, _LABELLED, 2:-2, 2:-2] > 0.5, (2, 2, 2, 2))
    cover = compute_cover(batch[:, _PANEL])
    return Crops(image.clamp(0, 1), cover, patches[:, _DISTANCE], is_labelled)


def _cut_crop(site: CropSite, rng: np.random.Generator) -> torch.Tensor:
    """Return the channels around a random patch of `site`, at a random angle and scale."""
    window, centre = site.window, np.asarray(rng.choice(site.patches))
    (top, left), (bottom, right) = (centre - _SOURCE_PATCHES).clip(0), centre + _SOURCE_PATCHES
    patches = np.s_[top : bottom + 1, left : right + 1]
    pixels = np.s_[top * PATCH_PX : bottom * PATCH_PX + 1, left * PATCH_PX : right * PATCH_PX + 1]
    angle, scale = rng.uniform(0, 2 * np.pi), np.exp(rng.uniform(-1, 1) * _MAX_LOG_SCALE)
    cos, sin = scale * np.cos(angle), scale * np.sin(angle)
    matrix = np.array([[cos, -sin], [sin, cos]]) * [rng.choice([-1, 1]), 1]
    offsets = np.indices((_CROP_PX, _CROP_PX)).T - _CROP_PX // 2
    points = offsets @ matrix + (centre - (top, left) + rng.uniform(-0.5, 0.5, 2))[::-1] * PATCH_PX
    size = np.array(window.is_panel[pixels].shape[::-1])
    grid = to_tensor(2 * points / (size - 1) - 1)[None]
    layers = (
        (window.image[pixels].transpose(2, 0, 1) / 255, "bicubic", "border"),
        (window.is_panel[pixels][None], "bilinear", "zeros"),
        (window.distance_m[patches][None], "bilinear", "border"),
        (((window.roof_row >= 0) & window.is_valid)[patches][None], "bilinear", "zeros"),
    )
    return torch.cat(
        [
            functional.grid_sample(to_tensor(values)[None], grid, mode, padding, True)[0]
            for values, mode, padding in layers
        ]
    )
