"""The capacity on the roofs that a cross-check disputes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ..classifier.calibration_ratios import (
    CalibrationRatios,
    CountingRule,
    QuadratSums,
    compute_quadrat_weights,
    is_trusted,
)
from ..classifier.training_store import TrainingStore
from ..core.arrays import FloatArray
from ..core.enums import KWP_PER_M2, Weighting
from ..core.job_options import PathLike
from ..labels.roof_attribution import PvCover
from .findings import CurrentEstimate

AFFECTED_KWP_FIELD = "kwp_at_stake"


@dataclass(frozen=True)
class RoofCapacity:
    """Converts roof area to kWp in the same way as the quadrat estimator."""

    kwp_per_m2: float
    cover: PvCover
    calibration: tuple[CountingRule, CalibrationRatios] | None = None

    def compute_kwp_if_pv(self, roof_area_m2: FloatArray) -> FloatArray:
        """Return `roof_area_m2` · mean cover fraction at that size · kWp per m²."""
        return roof_area_m2 * self.cover(roof_area_m2) * self.kwp_per_m2

    def compute_expected_kwp(
        self, roof_area_m2: FloatArray, score: FloatArray, density_per_km2: FloatArray
    ) -> FloatArray:
        """Return weight(`score`) · `roof_area_m2` · rate(size, density) · kWp per m².

        The rate is roofclf's coverage ratio over its area recall, averaged over both density bands
        where `density_per_km2` is NaN. Without a calibration, the mean cover replaces the rate.
        """
        if self.calibration is None:
            return score * self.compute_kwp_if_pv(roof_area_m2)
        rule, ratios = self.calibration
        sparse_rate, dense_rate = (ratios.get_roof_rates(roof_area_m2, d) for d in (0, np.inf))
        band_rate = ratios.get_roof_rates(roof_area_m2, density_per_km2)
        rate = np.where(np.isnan(density_per_km2), (sparse_rate + dense_rate) / 2, band_rate)
        no_sppi = np.full(len(score), np.nan)
        weight = rule.compute_weights(roof_area_m2, score, no_sppi)
        return weight * roof_area_m2 * rate * self.kwp_per_m2


@dataclass(frozen=True)
class CapacityContext:
    """The calibration and the current estimate with which a finding is expressed in MWp."""

    training: TrainingStore | None
    roof_capacity: RoofCapacity
    estimate: CurrentEstimate | None

    @classmethod
    def open(
        cls, training_directory: PathLike | None, capacity: PathLike | None
    ) -> CapacityContext:
        """Load the calibration, with the settings of the `capacity` result or the defaults."""
        from ..estimation.outputs import read_capacity

        settings = {}
        estimate = None
        if capacity:
            summary = read_capacity(Path(capacity))
            settings = summary["settings"]
            if "best_mwp" in summary:
                reviewed = summary.get("reviewed")
                fraction = reviewed.get("reviewed_share", 1) if reviewed else 0
                estimate = CurrentEstimate(summary["best_mwp"]["estimate"], fraction)
        kwp_per_m2 = settings.get("kwp_per_m2") or KWP_PER_M2
        if not training_directory:
            return cls(None, RoofCapacity(kwp_per_m2, PvCover()), estimate)
        training = TrainingStore.open(training_directory)
        weighting = Weighting(settings.get("weighting", Weighting.SCORE))
        calibration = _fit_calibration(training, weighting, settings.get("trust_gate", False))
        return cls(training, RoofCapacity(kwp_per_m2, training.cover, calibration), estimate)

    @property
    def is_simulated(self) -> bool:
        return bool(self.training and self.training.summary["simulated"])

    def compute_expected_kwp(self, roofs: pd.DataFrame) -> FloatArray:
        """Return the kWp of `roofs` from roof_area_m2, p_roofclf and density_per_km2."""
        return self.roof_capacity.compute_expected_kwp(
            roofs.roof_area_m2.to_numpy(),
            roofs.p_roofclf.to_numpy(),
            roofs.density_per_km2.to_numpy(),
        )


def sum_affected_mwp(roofs: pd.DataFrame) -> float:
    return float(roofs[AFFECTED_KWP_FIELD].sum()) / 1000


def _fit_calibration(
    training: TrainingStore, weighting: Weighting, trust_gate: bool
) -> tuple[CountingRule, CalibrationRatios] | None:
    if not training.can_calibrate:
        return None
    folds = training.folds
    weights = compute_quadrat_weights(folds.probability.to_numpy())
    if trust_gate:
        weights = np.where(is_trusted(folds.rate_ratio), weights, 0)
    rule = CountingRule(weighting, training.model.threshold)
    sums = QuadratSums.from_roofs(training.read_roofs(), folds.density_per_km2, rule)
    return rule, sums.fit_ratios(weights[None])
