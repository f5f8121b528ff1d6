"""A model of each roof's panel area on an orthophoto: its file, and its predictions."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from torch import nn

from ...core.aerial_imagery import AerialImagery
from ...core.arrays import FloatArray
from ...core.errors import InputError
from ...core.progress import Progress
from ..network_files import AERIAL_AREA_MODEL, open_network, write_network
from ..torch_runtime import get_weights, load_weights
from .area_network import CoverHead, PatchFeatures
from .chip_extraction import MIN_COVERAGE
from .roof_windows import PATCH_M, read_roof_windows

_COVER_EXPONENT = 1.25
"""Damps low predictions, or a large roof would add up to an array from noise alone."""


class AreaModel(nn.Module):
    def __init__(self, features: PatchFeatures, head: CoverHead) -> None:
        super().__init__()
        self.features = features
        self.head = head

    @classmethod
    def open(cls, source: Path | str) -> AreaModel:
        with open_network(source, AERIAL_AREA_MODEL) as stored:
            features = PatchFeatures(None)
            return load_weights(cls(features, CoverHead(features.width)), stored.weights)

    def write(self, directory: Path) -> None:
        write_network(directory, AERIAL_AREA_MODEL, {}, get_weights(self))


def predict_panel_areas(
    imagery: AerialImagery,
    roofs: pd.DataFrame,
    features: PatchFeatures,
    heads: Sequence[CoverHead],
    progress: Progress,
) -> FloatArray:
    """Return the panel area in m² by head and roof; NaN for a roof that `imagery` lacks."""
    area_m2 = np.zeros((len(heads), len(roofs)))
    roof_count, valid_count = np.zeros((2, len(roofs)))
    for window in read_roof_windows(imagery, roofs, progress):
        is_assigned = window.roof_row >= 0
        on_roof = is_assigned & (window.distance_m == 0)
        np.add.at(roof_count, window.roof_row[on_roof], 1)
        np.add.at(valid_count, window.roof_row[on_roof & window.is_valid], 1)
        if (mask := is_assigned & window.is_valid).any():
            patches = features.extract_window(window, mask)
            for totals_m2, head in zip(area_m2, heads, strict=True):
                cover = head.predict(patches) ** _COVER_EXPONENT
                np.add.at(totals_m2, window.roof_row[mask], PATCH_M**2 * cover)
    return np.where((valid_count > 0) & (valid_count >= MIN_COVERAGE * roof_count), area_m2, np.nan)


@dataclass(frozen=True)
class OrthophotoPredictor:
    """The `PanelAreaPredictor` of `model` on `imagery`."""

    model: AreaModel
    imagery: AerialImagery

    @property
    def fingerprint(self) -> int:
        weights = b"".join(values.tobytes() for values in get_weights(self.model.head).values())
        return int.from_bytes(hashlib.sha256(weights).digest()[:4])

    def predict(self, roofs: pd.DataFrame, progress: Progress) -> FloatArray:
        progress.say(f"The aerial model looks at {len(roofs):,} roofs.")
        model = self.model
        area_m2 = predict_panel_areas(self.imagery, roofs, model.features, [model.head], progress)[
            0
        ]
        missing_count = int(np.isnan(area_m2).sum())
        if missing_count == len(roofs):
            raise InputError(
                f"ORTHOPHOTO ({self.imagery.source}) shows none of the roofs to draw from. Choose "
                "other imagery, or draw without it."
            )
        if missing_count:
            progress.say(f"{missing_count:,} of them lack imagery, and are drawn as without it.")
        return np.asarray(area_m2)
