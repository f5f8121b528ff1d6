"""A stored aerial model, and the attribution of its score on one roof."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from ...core.aerial_imagery import AerialImagery
from ...core.arrays import BoolArray, FloatArray, IndexArray
from ...core.enums import Architecture
from ...core.errors import InputError
from ...core.progress import SILENT, Progress
from ..network_files import AERIAL_MODEL, open_network
from ..torch_runtime import load_weights
from .chip_extraction import ChipExtractor, check_resolution
from .chips import MAX_SIDE, MIN_SIDE, require_gsd
from .detector import Detector
from .licence_guard import require_analysis_permission
from .orthophoto import open_aerial_imagery

_FAST_ARCHITECTURES = Architecture.RESNET18, Architecture.SCATTERING1
"""Architectures that use 16 Sobol designs; slower ones use 4, for a similar run time."""


@dataclass(frozen=True)
class AerialModel:
    detector: Detector
    architecture: Architecture
    extractor: ChipExtractor
    max_distance: float
    """The 99th percentile of the training chips' feature distance from their mean."""
    accuracy_text: str | None

    @classmethod
    def open(cls, source: Path | str) -> AerialModel:
        with open_network(source, AERIAL_MODEL) as stored:
            settings = stored.settings
            architecture = Architecture(settings["architecture"])
            gsd_m = require_gsd(float(settings["gsd_m"]))
            extractor = ChipExtractor(int(settings["side"]), gsd_m, bool(settings["masked"]))
            if not MIN_SIDE <= extractor.side <= MAX_SIDE:
                raise ValueError(f"its chip side of {extractor.side} pixels is out of range")
            detector = load_weights(Detector(architecture), stored.weights)
            max_distance = float(settings["familiar"])
            return cls(detector, architecture, extractor, max_distance, settings.get("skill"))

    def score_chips(self, chips: IndexArray, progress: Progress) -> tuple[FloatArray, BoolArray]:
        """Return each chip's score, and whether it is out of the training distribution."""
        features = self.detector.embed_chips(chips, progress.without_fraction())
        scores, distance = self.detector.predict(features)
        return scores, distance > self.max_distance


@dataclass(frozen=True)
class Attribution:
    """The WCAM attribution of the aerial model's score on one roof."""

    p_aerial: float
    is_unfamiliar: bool
    chip: IndexArray
    importance: FloatArray
    """Fractions that sum to 1, per (scale, row, column), finest scale first."""
    gsd_m: float

    @classmethod
    def from_roof(
        cls,
        roof: shapely.Geometry,
        orthophoto: AerialImagery | Path | str,
        model: Path | str,
        progress: Progress = SILENT,
    ) -> Attribution:
        """Attribute the score of the highest-scoring chip of `roof` on `orthophoto`."""
        from .wcam import compute_sobol_indices

        require_analysis_permission([orthophoto], [model])
        aerial = AerialModel.open(model)
        imagery = open_aerial_imagery(orthophoto)
        check_resolution(imagery, aerial.extractor.gsd_m, progress)
        substep = progress.without_fraction()
        chips_by_row = dict(aerial.extractor.extract_chips(imagery, np.array([roof]), substep))
        if not chips_by_row:
            raise InputError(
                f"{imagery.source} does not show all of this roof. Choose another layer."
            )
        chips = np.array(chips_by_row[0])
        scores, unfamiliar = aerial.score_chips(chips, progress)
        best = int(scores.argmax())
        detector = aerial.detector

        def compute_logits(batch: FloatArray) -> FloatArray:
            return detector.compute_logits(detector.extract_features(batch)).cpu().numpy()

        design_count = 16 if aerial.architecture in _FAST_ARCHITECTURES else 4
        sobol = compute_sobol_indices(compute_logits, chips[best], design_count, progress)
        fractions = sobol / max(float(sobol.sum()), 1e-12)
        return cls(scores[best], unfamiliar[best], chips[best], fractions, aerial.extractor.gsd_m)
