"""Aerial PV detectors: a linear classifier on ResNet or scattering-transform features."""

from pathlib import Path
from typing import TypeAlias

import timm
import torch
from safetensors import SafetensorError
from torch import nn

from ...core.arrays import Array, FloatArray, IndexArray
from ...core.enums import Architecture
from ...core.errors import InputError
from ...core.progress import Progress
from ..torch_runtime import DEVICE, orient_images, to_tensor
from .pretrained_weights import fetch_pretrained_weights

BATCH_SIZE = 16
PV_THRESHOLD = 0.5
"""The decision threshold, which is 0.5 because training balances the classes."""
_IMAGENET_MEAN = 0.485, 0.456, 0.406
_IMAGENET_SD = 0.229, 0.224, 0.225

Features: TypeAlias = torch.Tensor
"""A (chip, feature) tensor."""


class ResNetFeatures(nn.Module):
    """Mean activations of the first three stages. The fourth loses the texture of panels."""

    def __init__(self, name: str, weights: Path | None) -> None:
        super().__init__()
        source = {"pretrained": True, "pretrained_cfg_overlay": {"file": str(weights)}}
        try:
            self.stages = timm.create_model(
                name, features_only=True, out_indices=(1, 2, 3), **(source if weights else {})
            )
        except (RuntimeError, SafetensorError) as error:
            raise InputError(
                f"{weights} does not hold the weights of a {name}. Check WEIGHTS and ARCHITECTURE."
            ) from error
        self.width = sum(self.stages.feature_info.channels())

    def compute_maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        """Return the activations of each stage for `images` of 0 to 1."""
        mean = to_tensor(_IMAGENET_MEAN)[:, None, None]
        sd = to_tensor(_IMAGENET_SD)[:, None, None]
        return self.stages(((images - mean) / sd).contiguous(memory_format=torch.channels_last))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        responses = torch.cat([stage.mean((2, 3)) for stage in self.compute_maps(images)], 1)
        return (responses + 1e-6).sqrt()


class ScatteringFeatures(nn.Module):
    """Mean and peak energy of fixed wavelets in 8 directions at `depth` scales, and the colour.

    Kymatio cascades at most two wavelets, so depth 3 adds a scale but no third order.
    """

    def __init__(self, depth: int) -> None:
        super().__init__()
        self._depth = depth
        self._transforms: dict[int, nn.Module] = {}
        first_order = 8 * depth
        second_order = 8 * 8 * depth * (depth - 1) // 2
        channels = 1 + first_order + second_order
        # Two statistics of each channel, and two of each colour.
        self.width = 2 * channels + 2 * 3

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Kymatio's own entry points import a function that SciPy has dropped.
        from kymatio.scattering2d.frontend.torch_frontend import ScatteringTorch2D

        side = images.shape[-1]
        if side not in self._transforms:
            order = min(self._depth, 2)
            transform = ScatteringTorch2D(self._depth, (side, side), 8, order)
            self._transforms[side] = transform.to(DEVICE)
        energy = self._transforms[side](images.mean(1).contiguous()).abs()
        pooled = energy.mean((2, 3)), energy.amax((2, 3)), images.mean((2, 3)), images.std((2, 3))
        return (torch.cat(pooled, 1) + 1e-5).log()


class Detector(nn.Module):
    """A feature extractor, feature standardisation, and a linear head."""

    def __init__(self, architecture: Architecture, weights: Path | None = None) -> None:
        super().__init__()
        self.features: ResNetFeatures | ScatteringFeatures = (
            ResNetFeatures(architecture.value, weights)
            if architecture.is_resnet
            else ScatteringFeatures(int(architecture.value[-1]))
        )
        self.register_buffer("mean", torch.zeros(self.features.width))
        self.register_buffer("sd", torch.ones(self.features.width))
        self.head = nn.Linear(self.features.width, 1)
        self.to(DEVICE, memory_format=torch.channels_last).eval().requires_grad_(False)

    def extract_features(self, chips: Array, orientation: int = 0) -> torch.Tensor:
        """Return features of (chip, row, column, RGB) `chips` of 0 to 255, in one `orientation`."""
        return self.features(orient_images(to_tensor(chips).permute(0, 3, 1, 2) / 255, orientation))

    def standardise(self, features: torch.Tensor) -> torch.Tensor:
        return (features - self.mean) / self.sd

    def compute_logits(self, features: torch.Tensor) -> torch.Tensor:
        return self.head(self.standardise(features))[..., 0]

    def embed_chips(self, chips: IndexArray, progress: Progress) -> torch.Tensor:
        """Return features for inference: the mean over rotations of `chips` by 0° and 90°."""
        batches = []
        for start in range(0, len(chips), BATCH_SIZE):
            progress.report(start / len(chips))
            batch = chips[start : start + BATCH_SIZE]
            batches.append((self.extract_features(batch, 0) + self.extract_features(batch, 1)) / 2)
        return torch.cat(batches)

    def predict(self, features: torch.Tensor) -> tuple[FloatArray, FloatArray]:
        """Return each chip's PV probability and its distance from the mean training chip.

        p = sigmoid(w · z + b) and distance = RMS(z), with z the standardised `features`.
        """
        distance = self.standardise(features).square().mean(1).sqrt()
        probability = self.compute_logits(features).sigmoid()
        return probability.cpu().double().numpy(), distance.cpu().numpy()


def load_backbone(architecture: Architecture, weights: str | None, progress: Progress) -> Detector:
    """Return a detector with an untrained head; a ResNet gets the pretrained `weights`."""
    if not architecture.is_resnet:
        return Detector(architecture)
    source = weights or f"{architecture.value}.a1_in1k"
    return Detector(architecture, fetch_pretrained_weights(source, progress))
