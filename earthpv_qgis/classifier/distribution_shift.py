"""Tests for a distribution shift between the training imagery and the scoring imagery."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import expit, logit

from ..core.arrays import BoolArray, FloatArray, IndexArray
from ..imagery.bands import BANDS
from .logistic_regression import Model

REFERENCE_ROOFS = 400
MIN_REFERENCE_ROOFS = 30
MAX_RELATIVE_CHANGE = 0.1
"""The tolerated relative change in modelled PV: about the quadrats' own error."""
MIN_CORRELATION = 0.5
"""The minimum correlation of the same roofs' brightness between two images."""
MIN_SAMPLE = 300
"""A smaller layer may be a selection of unusual roofs."""
MIN_PARTITION_ROOFS = 90
"""The minimum sample from one file: about as many roofs as a small quadrat has."""
MAX_ODDS_RATIO = 2.0
"""The tolerated odds ratio of the median roof elsewhere, where roofs also truly differ."""
MAX_SEASON_DAYS = 60
_TYPICAL_ROOF_M2 = 100.0
SAMPLE_ROOFS = 5000
"""A file that holds a fiftieth of the roofs then has enough of them to be tested on its own."""


@dataclass(frozen=True)
class TrainingImagery:
    """The record of its training imagery that a model file stores."""

    seasons: tuple[tuple[str, str], ...]
    """The first and last day of each composite that stated them."""
    wkb: pa.BinaryArray
    """The reference roofs: a systematic sample of the training roofs."""
    means: FloatArray
    typical_means: FloatArray
    """The median spectrum of the roofs of each quadrat."""


class RoofSample(NamedTuple):
    """A uniform sample of the roofs to be scored."""

    bounds: FloatArray
    means: FloatArray


@dataclass(frozen=True)
class SpectraSample:
    """The reference (training) roofs, and a bottom-k sample of all roofs with imagery.

    Identities are hashes, so the lowest k of merged parts are a uniform sample of the whole.
    """

    identity: IndexArray
    bounds: FloatArray
    means: FloatArray
    is_reference: BoolArray

    @classmethod
    def from_roofs(
        cls, identity: IndexArray, bounds: FloatArray, means: FloatArray, reference_ids: IndexArray
    ) -> SpectraSample:
        """Sample the roofs; `reference_ids` are the identities of the training roofs."""
        rows = np.flatnonzero(~np.isnan(means[:, 0]))
        is_reference = pd.Index(identity).isin(reference_ids)  # by hashing, where numpy would sort
        return cls(identity, bounds, means, is_reference)._subsample_rows(rows)

    @classmethod
    def create_empty(cls) -> SpectraSample:
        no_ids = np.zeros(0, np.uint64)
        return cls.from_roofs(no_ids, np.zeros((0, 4)), np.zeros((0, len(BANDS))), no_ids)

    def __add__(self, other: SpectraSample) -> SpectraSample:
        columns = zip(vars(self).values(), vars(other).values(), strict=True)
        merged = SpectraSample(*map(np.concatenate, columns))
        return merged._subsample_rows(np.arange(len(merged.identity)))

    def get_random_sample(self) -> RoofSample:
        rows = _is_sampled(self.identity)
        return RoofSample(self.bounds[rows], self.means[rows])

    def get_means(self, reference_ids: IndexArray) -> FloatArray:
        """Return the band means of `reference_ids`; NaN for those that were not measured."""
        _, rows, sample_rows = np.intersect1d(reference_ids, self.identity, return_indices=True)
        means = np.full((len(reference_ids), len(BANDS)), np.nan)
        means[rows] = self.means[sample_rows]
        return means

    def _subsample_rows(self, rows: IndexArray) -> SpectraSample:
        rows = rows[_is_sampled(self.identity[rows]) | self.is_reference[rows]]
        return SpectraSample(*(column[rows] for column in vars(self).values()))


def _is_sampled(identity: IndexArray) -> BoolArray:
    if len(identity) <= SAMPLE_ROOFS:
        return np.ones(len(identity), bool)
    return identity < np.partition(identity, SAMPLE_ROOFS)[SAMPLE_ROOFS]


def select_reference_rows(count: int) -> IndexArray:
    return np.unique(np.linspace(0, count - 1, min(count, REFERENCE_ROOFS)).astype(int))


def is_unchanged(baseline: FloatArray, current: FloatArray) -> bool:
    """Compare spectra to within the rounding of a composite and of a stored model."""
    return bool(np.abs(current - baseline).max() < 2e-4)


def detect_paired_shift(
    model: Model, area_m2: FloatArray, baseline: FloatArray, current: FloatArray
) -> str | None:
    """Describe the shift of the reference roofs from `baseline` to `current`, or return None.

    Each band's gain is g = mean(current) / mean(baseline). The relative change is Σ
    area·score(g·baseline) / Σ area·score(baseline) − 1.
    """
    if is_unchanged(baseline, current):
        return None
    with np.errstate(invalid="ignore", divide="ignore"):
        if not np.corrcoef(baseline.mean(axis=1), current.mean(axis=1))[0, 1] >= MIN_CORRELATION:
            return "the training roofs look unrelated in it, as if it were misplaced"
    # Only a shift common to all roofs counts: noise, a cloud and new panels do not.
    change = np.abs(current - baseline).sum(axis=1)
    inliers = change <= np.quantile(change, 0.9)
    offset = model.feature_offset
    gain = (current[inliers].mean(axis=0) + offset) / (baseline[inliers].mean(axis=0) + offset)
    shifted = (baseline + offset) * gain - offset
    before, after = (
        model.predict_scores(area_m2, means)[0] @ area_m2 for means in (baseline, shifted)
    )
    if abs(after / before - 1) <= MAX_RELATIVE_CHANGE:
        return None
    return (
        f"on the training roofs {_describe_largest_change(baseline, current)}, which would "
        f"move the modelled PV by about {after / before - 1:+.0%}"
    )


def detect_unpaired_shift(model: Model, typical: FloatArray, current: FloatArray) -> str | None:
    """Describe the shift of `current` from the quadrats' `typical` spectra, or return None."""
    shift = _compute_log_odds_shift(model, typical, current) if len(current) >= MIN_SAMPLE else 0
    return _describe_shift(typical, current, shift) if shift else None


def detect_partition_shift(
    model: Model, typical: FloatArray, current: FloatArray, partitions: Mapping[str, IndexArray]
) -> tuple[str, str] | None:
    """Return the name of the most shifted of `partitions` and a description, or None.

    Among many partitions some differ by chance, so they count only if removing their shifts would
    change the sum of all scores by more than MAX_RELATIVE_CHANGE.
    """
    if len(current) < MIN_SAMPLE:
        return None
    scores = _score_spectra(model, current)
    shifts = {}
    changes = {}
    for name, rows in partitions.items():
        if len(rows) >= MIN_PARTITION_ROOFS:
            shifts[name] = _compute_log_odds_shift(model, typical, current[rows])
            changes[name] = (scores[rows] - expit(logit(scores[rows]) - shifts[name])).sum()
    total_change = sum(changes.values())
    if abs(total_change) <= MAX_RELATIVE_CHANGE * (scores.sum() - total_change):
        return None
    worst = max(changes, key=lambda name: abs(changes[name]))
    return worst, _describe_shift(typical, current[partitions[worst]], shifts[worst])


def _score_spectra(model: Model, means: FloatArray) -> FloatArray:
    """Score `means` at a fixed roof area, so that only the spectra matter."""
    scores, _ = model.predict_scores(np.full(len(means), _TYPICAL_ROOF_M2), means)
    return np.clip(scores, 1e-12, 1 - 1e-12)


def _compute_log_odds_shift(model: Model, typical: FloatArray, current: FloatArray) -> float:
    """Return the median spectrum's log-odds minus the quadrats'; 0 within their spread."""
    if not len(typical):
        return 0.0
    spectra = np.vstack([typical, np.median(current, axis=0)])
    *quadrat_log_odds, log_odds = logit(_score_spectra(model, spectra))
    shift = float(log_odds - np.median(quadrat_log_odds))
    tolerance = max(np.log(MAX_ODDS_RATIO), 3 * float(np.std(quadrat_log_odds)))
    return shift if abs(shift) > tolerance else 0.0


def _describe_shift(typical: FloatArray, current: FloatArray, shift: float) -> str:
    return (
        f"on its typical roof {_describe_largest_change(typical, current)}, which makes PV "
        f"{np.exp(abs(shift)):,.1f} times {'more' if shift > 0 else 'less'} likely to the model"
    )


def _describe_largest_change(baseline: FloatArray, current: FloatArray) -> str:
    change = np.median(current, axis=0) / np.maximum(np.median(baseline, axis=0), 1e-3) - 1
    band = np.abs(change).argmax()
    return (
        f"{BANDS[band]} is {abs(change[band]):.0%} {'brighter' if change[band] > 0 else 'darker'}"
    )


def detect_season_mismatch(
    training_seasons: Sequence[tuple[str, str]], seasons: Sequence[tuple[str, str]]
) -> str | None:
    """Describe the first of `seasons` that matches no `training_seasons` in any year."""
    for first, last in seasons if training_seasons else ():
        day = _get_midpoint_day(first, last)
        gaps = [(day - _get_midpoint_day(*season)) % 365.25 for season in training_seasons]
        if min(min(gap, 365.25 - gap) for gap in gaps) > MAX_SEASON_DAYS:
            return (
                f"it shows {first} to {last}, another season than the training's "
                f"{training_seasons[0][0]} to {training_seasons[0][1]}"
            )
    return None


def _get_midpoint_day(first: str, last: str) -> float:
    return (date.fromisoformat(first).toordinal() + date.fromisoformat(last).toordinal()) / 2
