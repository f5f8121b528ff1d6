"""Stages 3 and 5: fitting an L2-regularised logistic regression, and scoring roofs with it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from ..core.arrays import BoolArray, FloatArray, IndexArray
from .features import FEATURE_OFFSET, compute_roof_features

_MAX_ITERATIONS = 200
_NEWTON_STEPS = 4
_MAX_LOGIT_ERROR = 3e-4
"""The estimated error up to which a fold is not refitted."""
_RIDGE = 1e-6
"""Keeps a fold's Hessian invertible. It affects the steps, not the solution."""
_CHUNK_ROWS = 2048
_NO_ROWS = np.zeros(0, np.int64)


@dataclass(frozen=True)
class LogisticFit:
    """Weights on standardised features, with the intercept last.

    score = 1 / (1 + exp(−(Σ w·(x − mu) / sd + intercept))) (the roofclf paper, section 3).
    """

    features: tuple[str, ...]
    w: FloatArray
    mu: FloatArray
    sd: FloatArray

    def predict_proba(self, columns: Mapping[str, FloatArray]) -> FloatArray:
        slopes = self.w[:-1] / self.sd
        logit = self.w[-1] - slopes @ self.mu
        for name, slope in zip(self.features, slopes, strict=True):
            logit = logit + slope * np.asarray(columns[name])
        return expit(logit)


@dataclass(frozen=True)
class RoofScores:
    """One entry per roof. The score and the SPPI are NaN where it has no imagery."""

    score: FloatArray
    sppi: FloatArray
    is_flagged: BoolArray

    @property
    def scored_count(self) -> int:
        return int(np.isfinite(self.score).sum())

    @property
    def flagged_count(self) -> int:
        return int(self.is_flagged.sum())


@dataclass(frozen=True)
class Model:
    """A logistic fit with the thresholds and feature offset needed to apply it to other roofs."""

    fit: LogisticFit
    threshold: float
    sppi_threshold: float | None = None
    feature_offset: float = FEATURE_OFFSET
    recipe: str | None = None
    """The compositing recipe of the training imagery, if its files state one."""

    @property
    def fingerprint(self) -> str:
        """A hash that is equal for two models exactly when they give the same scores."""
        numbers = [values.tolist() for values in (self.fit.w, self.fit.mu, self.fit.sd)]
        text = json.dumps([self.fit.features, numbers, self.feature_offset])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def is_sppi_positive(self, sppi: FloatArray) -> BoolArray:
        return sppi >= (np.inf if self.sppi_threshold is None else self.sppi_threshold)

    def predict_scores(
        self, roof_area_m2: FloatArray, means: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the score and the SPPI of each roof; NaN where `means` is NaN."""
        columns = compute_roof_features(roof_area_m2, means, self.feature_offset)
        return self.fit.predict_proba(columns), columns["sppi"]

    def score_roofs(self, roof_area_m2: FloatArray, means: FloatArray) -> RoofScores:
        """Score (roof, band) reflectance `means`, and flag scores of at least `threshold`."""
        score, sppi = self.predict_scores(roof_area_m2, means)
        return RoofScores(score, sppi, score >= self.threshold)


class LogisticSolver:
    """Minimises summed log-loss + ½·Σw² on one (feature, roof) table, with any rows left out.

    The intercept is not penalised (the roofclf paper, section 3).

    A fold first takes Newton steps from the pooled fit, on the cubic Taylor polynomial of the
    pooled loss minus the exact loss of its own rows. That reads no other row, so cross-validation
    is linear in the table. Only a fold that moves the fit too far for the polynomial goes on to
    L-BFGS, in coordinates whitened by the Hessian, since the bands are highly correlated.
    """

    def __init__(self, features: tuple[str, ...], x: FloatArray, y: BoolArray) -> None:
        self._features = features
        self._y = y.astype(float)
        self._mu = x.mean(axis=1)
        sd = x.std(axis=1)
        self._sd = np.where(sd > 1e-12, sd, 1.0)
        z = self._z = np.vstack([(x - self._mu[:, None]) / self._sd[:, None], np.ones(len(y))])
        self._moment_sums = _sum_moments(z)
        self._pooled: FloatArray = np.zeros(len(z))
        penalty = np.append(np.ones(len(features)), 0)
        for iterations in (3, 4, _MAX_ITERATIONS):  # the Hessian is updated as the fit converges
            whitening = _compute_whitening(_compute_hessian(z, self._pooled) + np.eye(len(z)))
            self._pooled = self._minimise_loss(
                self._pooled, whitening, _NO_ROWS, penalty, iterations
            )
        p = expit(self._pooled @ z)
        self._gradient = z @ (p - self._y)
        self._hessian = _compute_hessian(z, self._pooled)
        self._third_derivative = _sum_outer_cubes(z, p * (1 - p) * (1 - 2 * p))

    def fit(self, excluded_rows: IndexArray = _NO_ROWS) -> LogisticFit:
        """Fit without `excluded_rows`, standardised on the remaining rows alone."""
        z = self._z[:, excluded_rows]
        mu, mean_square = (self._moment_sums - _sum_moments(z)) / (len(self._y) - z.shape[1])
        variance = mean_square - mu**2
        sd = np.where(variance > 1e-12, np.sqrt(np.abs(variance)), 1 / self._sd)
        # Standardising on the subset only rescales the penalty and shifts the free intercept.
        penalty = np.append(sd**2, 0)
        hessian = self._hessian - _compute_hessian(z, self._pooled)
        whitening = _compute_whitening(hessian + np.diag(penalty + _RIDGE))
        v, logit_error = self._extrapolate_fit(z, self._y[excluded_rows], whitening, penalty)
        if logit_error > _MAX_LOGIT_ERROR:
            start = v if logit_error < 1 else self._pooled
            v = self._minimise_loss(start, whitening, excluded_rows, penalty, _MAX_ITERATIONS)
        w = np.append(v[:-1] * sd, v[-1] + v[:-1] @ mu)
        return LogisticFit(self._features, w, self._mu + mu * self._sd, sd * self._sd)

    def _extrapolate_fit(
        self, z: FloatArray, y: FloatArray, whitening: FloatArray, penalty: FloatArray
    ) -> tuple[FloatArray, float]:
        """Return the coefficients without the rows `z`, and the estimated error of their logits."""
        inverse_hessian = whitening @ whitening.T
        shift = np.zeros(len(z))
        for _ in range(_NEWTON_STEPS):
            v = self._pooled + shift
            cubic_term = self._third_derivative @ shift @ shift / 2
            gradient = self._gradient + self._hessian @ shift + cubic_term + penalty * v
            step = inverse_hessian @ (gradient - z @ (expit(v @ z) - y))
            shift -= step
        changes = np.array([shift, inverse_hessian @ cubic_term, step]) @ z
        total, cubic, last = np.abs(changes).max(axis=1, initial=0)
        # Each further term of the series is smaller by a factor of about `total`. The second
        # summand stands in where the cubic term vanishes, at probabilities around 0.5.
        return self._pooled + shift, total * cubic + total**3 / 100 + last

    def _minimise_loss(
        self,
        start: FloatArray,
        whitening: FloatArray,
        excluded_rows: IndexArray,
        penalty: FloatArray,
        iterations: int,
    ) -> FloatArray:
        row_weights = np.ones(len(self._y))
        row_weights[excluded_rows] = 0

        def compute_loss(u: FloatArray) -> tuple[float, FloatArray]:
            v = start + whitening @ u
            logit = v @ self._z
            # In this form neither the probability nor the loss can overflow.
            tail = np.exp(-np.abs(logit))
            p = np.where(logit > 0, 1, tail) / (1 + tail)
            value = row_weights @ (np.log1p(tail) + np.maximum(logit, 0) - self._y * logit)
            gradient = self._z @ (row_weights * (p - self._y)) + penalty * v
            return float(value + penalty @ v**2 / 2), gradient @ whitening

        options = {"maxiter": iterations, "gtol": 1e-5, "ftol": 0}
        origin = np.zeros(len(start))
        result = minimize(compute_loss, origin, jac=True, method="L-BFGS-B", options=options)
        return start + whitening @ result.x


def _sum_moments(z: FloatArray) -> FloatArray:
    """Return the sum and the sum of squares of each feature of `z`, without the intercept."""
    return np.array([z[:-1].sum(axis=1), np.einsum("ij,ij->i", z[:-1], z[:-1])])


def _compute_hessian(z: FloatArray, v: FloatArray) -> FloatArray:
    p = expit(v @ z)
    scaled = z * np.sqrt(p * (1 - p))
    return scaled @ scaled.T


def _compute_whitening(hessian: FloatArray) -> FloatArray:
    """Return W such that Wᵀ · `hessian` · W is the identity."""
    return np.linalg.inv(np.linalg.cholesky(hessian)).T


def _sum_outer_cubes(z: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the symmetric tensor Σ weight · z ⊗ z ⊗ z over the columns of `z`."""
    tensor = np.zeros((len(z),) * 3)
    for start in range(0, len(weights), _CHUNK_ROWS):
        chunk = z[:, start : start + _CHUNK_ROWS]
        for index, weighted in enumerate(chunk * weights[start : start + _CHUNK_ROWS]):
            tensor[index, index:, index:] += (chunk[index:] * weighted) @ chunk[index:].T
    return tensor[tuple(np.sort(np.indices(tensor.shape), axis=0))]
