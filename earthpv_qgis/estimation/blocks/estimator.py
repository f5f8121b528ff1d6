"""The ratio estimator of a panel area from a probability sample of blocks.

With weight w, study variable z and auxiliary variable x, whose total over the frame is X:

    total = Σ c·z + r · (X − Σ c·x)        r = Σ (w − c)·z / Σ (w − c)·x

The self weight c is 1, or the sample's fraction where independent samples are averaged. In this
form a certainty unit represents only itself, so a census has no sampling error.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from ...core.arrays import FloatArray, safe_divide
from ...core.intervals import Z90, Interval
from ...core.size_bins import LARGE_ROOF_M2
from ...survey import greg_estimator
from ...survey.audit import AuditFactor
from ...survey.frame_coverage import MAX_UNCLEAR_FRACTION, MIN_SAMPLE_SIZE
from ...survey.greg_estimator import ErrorComponents
from ...survey.rating import ERROR_FIELDS
from ...survey.schema import Schema
from ...survey.verdict_errors import correct_verdict_errors

TYPICAL_ARRAY_M2 = LARGE_ROOF_M2
"""The prior panel area of a block with PV, which sets the upper limit if the sample has none."""
_MAX_TYPICAL_COVER = 0.25
_ZERO_COUNT_LIMIT = -np.log(0.05)
"""The 95% upper limit of a Poisson mean after a count of 0."""
_ON_FOOTPRINT_TAIL_WEIGHT = 1 / 2
"""The Fay–Feuer limit adds one more unit like the largest. This fraction of it suffices where the
measure of size predicts the large arrays, as it does on roofs."""
_MAX_CERTAINTY_EXCESS = 1e-9
"""The rounding error of w − c for a certainty unit."""


class BlockSource(str, Enum):
    """The independent samples of blocks that an estimate can have."""

    BLOCKS = "blocks"
    """A review of the design `blocks`."""
    CHECK = "check"
    """The off-footprint check of a capacity sample."""
    QUADRATS = "quadrats"
    """Declared random quadrats, or a census."""


class BlockSchema(Schema):
    """The columns that the estimator needs beside those of a rated unit's consensus.

    Those are `verdict`, `pv_m2`, `subsample_weight`, `is_unconfirmed`, `pv_probability` and
    `probability_sd`.
    """

    weight: float  # The design weight.
    self_weight: float  # The self weight c.
    auxiliary: float  # The auxiliary variable x.
    land_m2: float
    on_fraction: float  # The fraction of `pv_m2` that belongs to footprints.
    off_fraction: float  # The fraction that belongs to none, and was not known before the draw.
    later_fraction: float  # The part of `off_fraction` that is known now.
    known_m2: float  # The panel area on footprints that was known before the draw.


@dataclass(frozen=True)
class BlockTotal:
    """The estimate of a panel area beyond what was known before the draw."""

    estimate_m2: float
    """Negative if the map overstates the area by more than it lacks."""
    errors: ErrorComponents
    imputed_m2: float
    """The part of the estimate that is imputed to the unclear blocks."""
    if_unclear_are_yes_m2: float
    """What that part would be if they all had PV."""

    def add_known(self, known_m2: float) -> Interval:
        """Return the interval of this area plus `known_m2`."""
        return self.errors.build_interval(max(self.estimate_m2 + known_m2, 0))


@dataclass(frozen=True)
class BlockEstimator:
    source: BlockSource
    respondents: pd.DataFrame
    """The blocks with a clear verdict. `weight` is calibrated, and `observed_m2` corrected.

    `excess_weight` is w − c, the part of `weight` that represents other land.
    """
    nonrespondents: pd.DataFrame
    """The unclear blocks, with their design weights."""

    @classmethod
    def from_blocks(
        cls, source: BlockSource, blocks: pd.DataFrame, frame_total: float, audit: AuditFactor
    ) -> BlockEstimator:
        """Weight `blocks`, a table of `BlockSchema`, to the `frame_total` of their `auxiliary`."""
        blocks = correct_verdict_errors(audit.apply(_impute_areas(blocks, source)))
        responded = (blocks.verdict != "unclear").to_numpy()
        auxiliary = blocks.auxiliary.to_numpy()
        design_weight = blocks.weight.to_numpy()
        classes = (auxiliary > np.median(auxiliary)).astype(int)
        weight = greg_estimator.adjust_for_nonresponse(design_weight, auxiliary, responded, classes)
        self_weight = blocks.self_weight.to_numpy()
        excess = (weight - self_weight)[responded].clip(0)
        own_size = self_weight * auxiliary
        if _is_census(blocks):  # only unclear blocks remain to be represented
            frame_total = float(own_size.sum())
            excess = excess if excess.any() else np.ones(len(excess))
        unobserved = max(frame_total - own_size[responded].sum(), 0)
        excess = excess * safe_divide(unobserved, excess @ auxiliary[responded], 0)
        weight = self_weight[responded] + excess
        respondents = blocks[responded].assign(weight=weight, excess_weight=excess)
        return cls(source, respondents, blocks[~responded])

    @property
    def clear_count(self) -> int:
        return len(self.respondents)

    @property
    def is_census(self) -> bool:
        return _is_census(self.respondents)

    @property
    def unclear_fraction(self) -> float:
        return len(self.nonrespondents) / (len(self.nonrespondents) + self.clear_count)

    @property
    def undetected_m2(self) -> float:
        """The upper limit of the total if no block has PV."""
        blocks = self.respondents
        array_m2 = np.minimum(TYPICAL_ARRAY_M2, _MAX_TYPICAL_COVER * blocks.land_m2)
        return float(_ZERO_COUNT_LIMIT * (blocks.excess_weight * array_m2).mean())

    def estimate_total(self, on_factor: ArrayLike = 1, off_factor: ArrayLike = 1) -> BlockTotal:
        """Estimate the total of `on_factor` · PV on footprints + `off_factor` · PV off them.

        Each factor is a scalar, or has a value for each of the `respondents`.
        """
        blocks = self.respondents
        fraction = blocks.on_fraction * on_factor + blocks.off_fraction * off_factor
        areas = blocks.columns.intersection(
            ["observed_m2", "pv_m2", "array_m2", "prior_m2", *ERROR_FIELDS]
        )
        blocks = blocks.assign(**{name: blocks[name] * fraction for name in areas})
        weight, auxiliary = blocks.weight.to_numpy(), blocks.auxiliary.to_numpy()
        observed_m2 = (blocks.subsample_weight * blocks.observed_m2).to_numpy()
        study_m2 = observed_m2 - (blocks.known_m2 * on_factor).to_numpy()
        excess = blocks.excess_weight.to_numpy()
        residuals = study_m2 - auxiliary * safe_divide(excess @ study_m2, excess @ auxiliary, 0)
        variance = _compute_small_sample_factor(excess) * (weight * excess) @ residuals**2

        bound_weight = greg_estimator.compute_unclear_bound_weight(self.unclear_fraction)
        unclear = self.nonrespondents
        imputed_m2 = (
            (unclear.weight @ unclear.auxiliary) * (weight @ observed_m2) / (weight @ auxiliary)
        )
        if_yes_m2 = (unclear.weight @ unclear.array_m2) * fraction.mean()
        tail_weight = _ON_FOOTPRINT_TAIL_WEIGHT if np.any(on_factor) else 1
        errors = replace(
            greg_estimator.compute_measurement_errors(blocks),
            sampling_variance=variance,
            largest_residual_m2=tail_weight * np.max(excess * residuals, initial=0),
            min_upper_margin_m2=self.undetected_m2 * np.mean(np.maximum(on_factor, off_factor)),
            unclear_below_m2=bound_weight * imputed_m2,
            unclear_above_m2=bound_weight * max(if_yes_m2 - imputed_m2, 0),
        )
        return BlockTotal(
            float(weight @ study_m2), errors, float(imputed_m2), float(max(if_yes_m2, imputed_m2))
        )


def explain_unusable_sample(blocks: pd.DataFrame, drawn_count: int) -> str | None:
    """Return why the included `blocks`, of `drawn_count`, give no total yet, with the remedy."""
    unclear_count = int((blocks.verdict == "unclear").sum())
    clear_count = len(blocks) - unclear_count
    if unclear_count > MAX_UNCLEAR_FRACTION * len(blocks):
        return f"{unclear_count:,} of {len(blocks):,} blocks are unclear. Have them rated again."
    if len(blocks) == drawn_count and clear_count < 2 and not _is_census(blocks):
        return "one block is no sample. Draw more blocks."
    if len(blocks) < drawn_count and clear_count < MIN_SAMPLE_SIZE:
        return (
            f"it takes {min(MIN_SAMPLE_SIZE, drawn_count)} blocks with a clear verdict, and "
            f"{clear_count:,} count so far. Rate the blocks in their order."
        )
    return None


def explain_unusable_quadrats(quadrats: pd.DataFrame) -> str | None:
    """Return why the random `quadrats` give no total, with the remedy."""
    if (skipped_count := (quadrats.verdict == "unclear").sum()) > MAX_UNCLEAR_FRACTION * len(
        quadrats
    ):
        return f"{skipped_count:,} of {len(quadrats):,} random quadrats are not declared. Map them."
    return None


def _is_census(blocks: pd.DataFrame) -> bool:
    return bool((blocks.weight - blocks.self_weight).max() <= _MAX_CERTAINTY_EXCESS)


def _impute_areas(blocks: pd.DataFrame, source: BlockSource) -> pd.DataFrame:
    """Add `observed_m2`, in which an unmeasured yes takes `array_m2`: the area of a like yes."""
    is_yes = (blocks.verdict == "yes").to_numpy()
    is_measured = is_yes & blocks.pv_m2.notna().to_numpy()
    measured_count = is_measured.sum()
    # Off the footprints, the measure of size predicts whether there is an array, but not its area.
    shape = (blocks.land_m2 if source is BlockSource.CHECK else blocks.auxiliary).to_numpy()
    typical_m2 = min(TYPICAL_ARRAY_M2, _MAX_TYPICAL_COVER * blocks.land_m2.mean())
    rate = (blocks.pv_m2[is_measured].sum() + typical_m2) / (
        shape[is_measured].sum() + shape.mean()
    )
    array_m2 = rate * shape
    return blocks.assign(
        array_m2=array_m2,
        prior_m2=array_m2,
        observed_m2=np.where(is_measured, blocks.pv_m2, is_yes * array_m2),
        imputation_sd=(is_yes & ~is_measured) / np.sqrt(measured_count + 1),
    )


def _compute_small_sample_factor(excess: FloatArray) -> float:
    """Return the factor on the variance for Student's t, and for the estimated ratio."""
    degrees = max(int(np.count_nonzero(excess)) - 1, 1)
    return float((degrees + 1) / degrees * (stdtrit(degrees, 0.95) / Z90) ** 2)
