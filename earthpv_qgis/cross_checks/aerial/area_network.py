"""The network that predicts panel area: a small head on the features of a frozen ResNet-18."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from ...core.arrays import BoolArray, FloatArray
from ...labels.roof_attribution import YARD_M
from ..torch_runtime import DEVICE, to_tensor
from .detector import ResNetFeatures
from .roof_windows import PATCH_M, RoofWindow

_POSITION_FEATURES = 2
_HIDDEN_WIDTH = 64
_DROPOUT = 0.3
_INITIAL_LOGIT = -3.0


class PatchFeatures(ResNetFeatures):
    """The activations of the first three stages at each patch, and its position."""

    def __init__(self, weights: Path | None) -> None:
        super().__init__("resnet18", weights)
        self.width += _POSITION_FEATURES
        self.to(DEVICE, memory_format=torch.channels_last).eval().requires_grad_(False)

    def extract(
        self, image: torch.Tensor, distance_m: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        """Return a row for each patch in `mask`. `image` is (batch, RGB, row, column) of 0 to 1."""
        fine, middle, coarse = self.compute_maps(image)
        fine = functional.avg_pool2d(fine, 3, 2, 1)
        coarse = functional.interpolate(coarse, middle.shape[2:], None, "bilinear", True)
        position = torch.stack([distance_m < PATCH_M / 2, distance_m / YARD_M], 1)
        rows = [maps.permute(0, 2, 3, 1)[mask] for maps in (fine, middle, coarse, position)]
        return torch.cat(rows, 1).sqrt()

    def extract_window(self, window: RoofWindow, mask: BoolArray) -> torch.Tensor:
        image = to_tensor(window.image).permute(2, 0, 1) / 255
        return self.extract(
            image[None], to_tensor(window.distance_m)[None], to_tensor(mask)[None] > 0
        )


class CoverHead(nn.Module):
    """Predicts the fraction of a patch that panels cover."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("sd", torch.ones(width))
        self.layers = nn.Sequential(
            nn.Dropout(_DROPOUT),
            nn.Linear(width, _HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(_HIDDEN_WIDTH, 1),
        )
        nn.init.constant_(self.layers[-1].bias, _INITIAL_LOGIT)
        self.to(DEVICE)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.layers((features - self.mean) / self.sd)[:, 0]

    def predict(self, features: torch.Tensor) -> FloatArray:
        return self(features).detach().sigmoid().cpu().double().numpy()
