"""The stratified ratio estimator of unmapped PV on the scored roofs that the quadrats represent.

It is max(Σ w · A · coverage / recall − known PV, the SPPI floor). Its interval is a percentile
bootstrap over whole quadrats (Efron and Tibshirani, 1993).
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..classifier import calibration_ratios
from ..classifier.calibration_ratios import CalibrationRatios, CountingRule, QuadratSums
from ..classifier.logistic_regression import Model
from ..core.arrays import FloatArray, safe_divide
from ..core.enums import Weighting
from ..core.errors import InputError
from ..core.intervals import Interval
from ..core.size_bins import SIZE_CLASSES, SIZE_STEP_COUNT, STEP_TO_BIN, get_size_step
from ..labels.quadrats import MIN_QUADRATS
from ..labels.roof_attribution import PvCover
from .small_area_model import PRIOR_VARIANCE
from .units import Aggregates

VARIANTS = [(weighting, gate) for weighting in Weighting for gate in (False, True)]


@dataclass(frozen=True)
class QuadratSample:
    """The fully mapped quadrats, as `TrainingStore` describes its members of the same names."""

    roofs: pd.DataFrame
    """The quadrats' roofs, with CALIBRATION_COLUMNS."""
    folds: pd.DataFrame
    boundaries: pd.Series
    cover: PvCover


@dataclass(frozen=True)
class QuadratCalibration:
    """The ratios of the chosen counting rule, of the SPPI floor and of the report's VARIANTS."""

    sample: QuadratSample
    rule: CountingRule
    ratios: CalibrationRatios
    floor: tuple[CountingRule, CalibrationRatios] | None
    variants: list[CalibrationRatios | None]
    quadrat_count: int
    inflation: float
    """The small-sample factor on the bootstrap spread."""
    sited_fraction: float
    """The fraction of the calibration's weight on quadrats that were not drawn at random."""

    @classmethod
    def fit(
        cls, sample: QuadratSample, model: Model, weighting: Weighting, trust_gate: bool, seed: int
    ) -> QuadratCalibration:
        """Fit the ratios to `sample`, and to bootstrap replicates drawn with `seed`."""
        folds = sample.folds

        def sum_quadrats(weighting: Weighting, sppi_threshold: float | None = None) -> QuadratSums:
            rule = CountingRule(weighting, model.threshold, sppi_threshold)
            return QuadratSums.from_roofs(sample.roofs, folds.density_per_km2, rule)

        is_trusted = calibration_ratios.is_trusted(folds.rate_ratio).to_numpy()
        masks = {False: np.ones(len(folds), bool), True: is_trusted}
        count = int(masks[trust_gate].sum())
        if count < MIN_QUADRATS:
            raise InputError(
                f"Only {count} quadrats pass the trust gate, and it takes {MIN_QUADRATS}. "
                "Turn TRUST_GATE off."
            )
        weights = calibration_ratios.compute_quadrat_weights(folds.probability.to_numpy())
        resamples = calibration_ratios.draw_bootstrap_weights(count, np.random.default_rng(seed))
        replicates = np.zeros((len(resamples), len(folds)))
        replicates[:, masks[trust_gate]] = resamples
        replicates *= weights
        sums = {w: sum_quadrats(w) for w in Weighting}
        if not sums[weighting].weighted_roof_m2[masks[trust_gate]].any():
            raise InputError(
                "No roof in the quadrats is flagged, so threshold weighting cannot be calibrated. "
                "Use score weighting."
            )
        floor = None
        if model.sppi_threshold is not None:
            floor_sums = sum_quadrats(Weighting.THRESHOLD, model.sppi_threshold)
            if floor_sums.flagged_count.any():
                floor = floor_sums.rule, floor_sums.fit_ratios(replicates)
        variants = [
            sums[w].fit_ratios(weights * masks[gate][None])
            if masks[gate].sum() >= MIN_QUADRATS and sums[w].weighted_roof_m2[masks[gate]].any()
            else None
            for w, gate in VARIANTS
        ]
        effective = replicates[0].sum() ** 2 / (replicates[0] ** 2).sum()
        inflation = calibration_ratios.compute_small_sample_factor(max(effective, MIN_QUADRATS))
        ratios = sums[weighting].fit_ratios(replicates)
        influence = replicates[0] * sums[weighting].weighted_roof_m2.sum(axis=1)
        sited = float(influence @ folds.probability.isna().to_numpy() / influence.sum())
        return cls(sample, sums[weighting].rule, ratios, floor, variants, count, inflation, sited)

    @property
    def siting_factor(self) -> float:
        """The factor by which purposive siting may have raised the ratios; 1 if all are random."""
        return calibration_ratios.compute_siting_factor(self.sited_fraction, PRIOR_VARIANCE.sum())

    def allow_for_siting(self, unmapped_m2: Interval, known_m2: FloatArray | float) -> Interval:
        """Lower the limit of `unmapped_m2`, which the ratios predict together with `known_m2`."""
        low = np.maximum((unmapped_m2.low + known_m2) / self.siting_factor - known_m2, 0)
        return Interval(unmapped_m2.estimate, np.minimum(low, unmapped_m2.low), unmapped_m2.high)

    @cached_property
    def _split_densities(self) -> FloatArray:
        """Every density at which some replicate or variant splits its two bands."""
        all_ratios = [self.ratios, *filter(None, self.variants)]
        return np.unique(np.concatenate([ratios.split_density for ratios in all_ratios]))

    @property
    def score_ratios(self) -> CalibrationRatios:
        return self.variants[0] or self.ratios

    def sum_weighted_area(
        self, area: FloatArray, score: FloatArray, sppi: FloatArray, density: FloatArray
    ) -> FloatArray:
        """Sum weighted roof `area` by (rule, density class, size step). The floor's is last."""
        size = (len(self._split_densities) + 1) * SIZE_STEP_COUNT
        density_class = np.searchsorted(self._split_densities, density, "right")
        flat_index = density_class * SIZE_STEP_COUNT + get_size_step(area)
        rules = [CountingRule(weighting, self.rule.threshold) for weighting in Weighting]
        if self.floor:
            rules.append(self.floor[0])
        weighted_m2 = (rule.compute_weights(area, score, sppi) * area for rule in rules)
        sums = [np.bincount(flat_index, values, size) for values in weighted_m2]
        return np.reshape(sums, (len(rules), -1, SIZE_STEP_COUNT))

    def predict_pv_area(self, ratios: CalibrationRatios, weighted_m2: FloatArray) -> FloatArray:
        """Return PV area by (replicate, size bin), from one counting rule's `weighted_m2`."""
        is_dense = np.append(-np.inf, self._split_densities) >= ratios.split_density[:, None]
        sparse_m2 = (~is_dense @ weighted_m2) * ratios.rate[:, 0]
        return (sparse_m2 + (is_dense @ weighted_m2) * ratios.rate[:, 1]) @ STEP_TO_BIN

    def recentre(self, replicates: FloatArray, estimate: ArrayLike) -> FloatArray:
        """Inflate the spread of `replicates` and centre it on `estimate`, truncated at zero."""
        return np.maximum(estimate + (replicates - replicates[0]) * self.inflation, 0)


@dataclass(frozen=True)
class QuadratEstimate:
    calibration: QuadratCalibration
    unmapped_m2: Interval
    """The total, including `top_up_m2`, which raises it to the SPPI floor.

    Its interval is the bootstrap's, without the allowance for siting."""
    by_cell_m2: FloatArray
    """The unmapped area by cell and size bin, without `top_up_m2`."""
    by_size_m2: Interval
    """One total for each of the SIZE_CLASSES."""
    floor_m2: Interval | None
    top_up_m2: Interval
    variants_m2: list[float | None]
    """The unmapped area under each of the VARIANTS."""

    @classmethod
    def from_aggregates(cls, calibration: QuadratCalibration, sums: Aggregates) -> QuadratEstimate:
        cells = sums.size_sums
        predict = calibration.predict_pv_area
        weighted_m2 = dict(zip(Weighting, sums.weighted_m2, strict=False))
        by_cell = subtract_known_pv(cells.modelled_m2, cells.known_m2)
        replicates = predict(calibration.ratios, weighted_m2[Weighting(calibration.rule.weighting)])
        modelled = calibration.recentre(replicates.sum(axis=1), by_cell.sum())
        by_size = calibration.recentre(
            replicates @ SIZE_CLASSES, by_cell.sum(axis=0) @ SIZE_CLASSES
        )
        floor: FloatArray = np.zeros(len(replicates))
        if calibration.floor:
            floor = predict(calibration.floor[1], sums.weighted_m2[-1]).sum(axis=1)
            floor = calibration.recentre(floor, max(floor[0] - cells.floor_known_m2.sum(), 0))
        known_m2 = cells.known_m2.sum()
        known_by_size_m2 = cells.known_m2.sum(axis=0) @ SIZE_CLASSES
        variants = [
            max(predict(ratios, weighted_m2[w]).sum() - known_m2, floor[0]) if ratios else None
            for (w, _), ratios in zip(VARIANTS, calibration.variants, strict=True)
        ]
        return cls(
            calibration,
            Interval.from_replicates(np.maximum(modelled, floor)),
            by_cell,
            calibration.allow_for_siting(Interval.from_replicates(by_size), known_by_size_m2),
            Interval.from_replicates(floor) if calibration.floor else None,
            Interval.from_replicates(np.maximum(floor - modelled, 0)),
            variants,
        )


def subtract_known_pv(modelled_m2: FloatArray, known_m2: FloatArray) -> FloatArray:
    """Return `modelled_m2` less `known_m2` by (cell, size bin), truncating only their total at 0.

    Truncating each stratum would bias the sum upward, so the total is prorated over the positive
    remainders.
    """
    remainder = np.maximum(modelled_m2 - known_m2, 0)
    return remainder * safe_divide(max((modelled_m2 - known_m2).sum(), 0), remainder.sum(), 0)
