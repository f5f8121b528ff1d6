"""Fit an aerial detector: a linear probe on frozen features, with optional fine-tuning."""

from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from ...core.arrays import BoolArray, IndexArray
from ...core.enums import Augmentation
from ...core.progress import Progress
from ..torch_runtime import minimise_loss, to_tensor, use_seed
from .augmentation import augment_chips
from .detector import BATCH_SIZE, Detector

_VIEWS = {0: False, 1: False, 6: True, 7: True}
"""Orientation of each view of a chip, and whether it is augmented.

A detector trained only on augmented chips performs badly on unaugmented ones.
"""
_L2_PENALTY = 25.0
"""Relative to the summed loss. It is strong because the labels of real chips are noisy."""
_EPOCHS = 4
_CORAL_WEIGHT = 10.0


def compute_coral_loss(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Return the Deep CORAL loss ‖cov(`source`) − cov(`target`)‖² / (4 · d²) of two batches."""
    return (source.T.cov() - target.T.cov()).square().mean() / 4


@dataclass
class Trainer:
    """Fits detectors to subsets of `chips`, caching the frozen features across folds."""

    backbone: Detector
    chips: IndexArray
    has_pv: BoolArray
    gsd_m: float
    augmentation: Augmentation
    seed: int

    def cache_features(self, progress: Progress) -> None:
        rng = np.random.default_rng(self.seed)
        batches = []
        with use_seed(self.seed, progress):
            for start in range(0, len(self.chips), BATCH_SIZE):
                progress.report(start / len(self.chips))
                rows = slice(start, start + BATCH_SIZE)
                views = [
                    self.backbone.extract_features(self._get_chips(rows, augment, rng), orientation)
                    for orientation, augment in _VIEWS.items()
                ]
                batches.append(torch.stack(views, 1))
        self._views = torch.cat(batches)

    def get_embeddings(self) -> torch.Tensor:
        """Return `backbone.embed_chips(chips)`, from the two unaugmented cached views."""
        return (self._views[:, 0] + self._views[:, 1]) / 2

    def fit_head(self, rows: IndexArray) -> Detector:
        """Fit a class-balanced, L2-penalised logistic regression to the chips at `rows`."""
        detector = deepcopy(self.backbone)
        views = self._views[rows]
        detector.mean = views.mean((0, 1))
        detector.sd = views.std((0, 1)) + 1e-3
        head = detector.head.requires_grad_()
        y = to_tensor(self.has_pv[rows])[:, None].expand(-1, len(_VIEWS))
        for values in head.parameters():
            values.data.zero_()
        optimiser = torch.optim.LBFGS(
            head.parameters(), max_iter=100, line_search_fn="strong_wolfe"
        )
        x = detector.standardise(views)
        weight = _compute_class_weights(y)

        def compute_loss() -> torch.Tensor:
            optimiser.zero_grad()
            value = functional.binary_cross_entropy_with_logits(head(x)[..., 0], y, weight)
            value = value + _L2_PENALTY / len(y) * head.weight.square().sum() / 2
            value.backward()
            return value

        optimiser.step(compute_loss)
        return detector.requires_grad_(False)

    def fine_tune(
        self, rows: IndexArray, target: IndexArray | None, progress: Progress
    ) -> Detector:
        """Fine-tune the head and the ResNet's third stage, with Deep CORAL on any `target`."""
        detector = self.fit_head(rows)
        rng = np.random.default_rng(self.seed)
        parameters = [*detector.features.stages.layer3.parameters(), *detector.head.parameters()]
        y = to_tensor(self.has_pv[rows])
        weight = _compute_class_weights(y)

        def compute_loss() -> torch.Tensor:
            batch = rng.integers(len(rows), size=BATCH_SIZE)
            orientation = int(rng.integers(8))
            chips = self._get_chips(rows[batch], rng.random() < 0.5, rng)
            features = detector.extract_features(chips, orientation)
            smoothed = 0.1 + 0.8 * y[batch]
            logits = detector.compute_logits(features)
            value = functional.binary_cross_entropy_with_logits(logits, smoothed, weight[batch])
            if target is not None:
                target_chips = target[rng.integers(len(target), size=BATCH_SIZE)]
                target_features = detector.extract_features(target_chips, orientation)
                source_z = detector.standardise(features)
                target_z = detector.standardise(target_features)
                # CORAL leaves the means to batch normalisation, which is frozen here.
                mean_loss = (source_z.mean(0) - target_z.mean(0)).square().mean()
                value = value + _CORAL_WEIGHT * compute_coral_loss(source_z, target_z) + mean_loss
            return value

        with use_seed(self.seed, progress):
            steps = max(_EPOCHS * len(rows) // BATCH_SIZE, 10)
            trainable = [values.requires_grad_() for values in parameters]
            minimise_loss(compute_loss, trainable, steps, 1e-4, progress)
        return detector.requires_grad_(False)

    def _get_chips(
        self, rows: IndexArray | slice, augment: bool, rng: np.random.Generator
    ) -> IndexArray:
        augmentation = self.augmentation if augment else Augmentation.NONE
        return augment_chips(self.chips[rows], augmentation, self.gsd_m, rng)


def _compute_class_weights(y: torch.Tensor) -> torch.Tensor:
    """Return sample weights that give both classes of `y` the same total weight."""
    return 0.5 / torch.where(y > 0, y.mean(), 1 - y.mean())
