"""A log-Gaussian random field of area effects: the factor by which a square differs from the model.

The log effect has a local component (about 1 km) and a regional one (a district). Held-out quadrats
and rated roofs observe it as quasi-Poisson counts. The posterior is the Laplace approximation
(Rasmussen and Williams, 2006, section 3.4).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve

from ..core.arrays import BoolArray, FloatArray, IndexArray, safe_divide
from ..geometry.geodesy import LocalProjection
from ..survey.schema import Schema

PRIOR_VARIANCE = np.array([0.22, 0.22])
"""Local and regional. Their sum is the variance of the log rate ratios of earthpv's 29 quadrats."""
_PRIOR_SAMPLE_SIZE = 8
"""The prior has the weight of this many exactly measured squares."""
_RESOLUTIONS = ((0, 0.4, 0.0), (0, 0.6, 2.0), (1, 0.75, 4.0), (1, 0.25, 15.0))
"""Each is (component, fraction of its variance, grid spacing in km); spacing 0 is the square."""
MAX_OBSERVATIONS, _TUNING_OBSERVATIONS = 2500, 600
"""How many of the most informative squares fit the effects, and how many their variances."""
_FIXED_POINT_ITERATIONS = 4
_CHUNK_ROWS, _CHUNK_COLUMNS = 2000, 256


class ObservationSchema(Schema):
    """Quasi-Poisson counts that observe the effect of a square."""

    square: int
    lon: float
    lat: float
    observed: float
    expected: float
    has_own_intercept: bool
    """Set for quadrats beside a random sample, since they may be sited where PV is common."""


def compute_pseudo_counts(
    square: IndexArray, observed_m2: FloatArray, expected_m2: FloatArray, variance: FloatArray
) -> pd.DataFrame:
    """Return `observed` and `expected` counts by `square`, with the areas' relative `variance`."""
    per_m2 = safe_divide(expected_m2, variance, 0)
    counts = {"observed": observed_m2.clip(0) * per_m2, "expected": expected_m2 * per_m2}
    return pd.DataFrame(counts).groupby(square).sum().rename_axis("square").reset_index()


@dataclass(frozen=True)
class SmallAreaModel:
    variances: FloatArray
    _basis: sparse.csr_array
    """Squares by independent standard normal terms."""
    _observed_basis: sparse.csr_array
    _shares_intercept: BoolArray
    """Whether each observation shares the intercept of the squares."""
    _precision: FloatArray
    _dual_weights: FloatArray

    @classmethod
    def fit(cls, squares: pd.DataFrame, observations: pd.DataFrame) -> SmallAreaModel:
        """Fit the effects of `squares` (`square`, `lon`, `lat`) to rows of `ObservationSchema`."""
        observations = observations[observations.expected > 0]
        observations = observations.nlargest(MAX_OBSERVATIONS, "expected")
        own_intercept = observations.has_own_intercept.to_numpy(bool)
        observed = observations.observed.to_numpy()
        expected = observations.expected.to_numpy()
        count = len(squares)
        bases = _build_bases(pd.concat([squares, observations]))
        kernels = [(basis[count:] @ basis[count:].T).toarray() for basis in bases]
        kernels.append((own_intercept[:, None] == own_intercept).astype(float))
        top = slice(_TUNING_OBSERVATIONS)
        variances = _estimate_variances(
            [k[top, top] for k in kernels], observed[top], expected[top]
        )
        precision, dual = _fit_laplace(variances, kernels, observed, expected)
        scaled = [basis * sd for basis, sd in zip(bases, np.sqrt(variances), strict=True)]
        basis = sparse.csr_array(sparse.hstack(scaled))
        return cls(variances, basis[:count], basis[count:], ~own_intercept, precision, dual)

    def predict_effects(self) -> FloatArray:
        """Return the posterior mean of each square's effect, up to a constant factor."""
        identity = sparse.csr_array(sparse.identity(self._basis.shape[0]))
        log_mean = self._basis @ (self._observed_basis.T @ self._dual_weights)
        return np.exp(log_mean + self.compute_variance(identity) / 2)

    def compute_variance(self, weights: sparse.csr_array) -> FloatArray:
        """Return the posterior variance of the sum of log effects under each row of `weights`."""
        intercept_gain = self._precision @ self._shares_intercept
        intercept_precision = self._shares_intercept @ intercept_gain
        chunks = [np.zeros(0)]
        for start in range(0, weights.shape[0], _CHUNK_ROWS):
            rows = weights[start : start + _CHUNK_ROWS]
            terms = rows @ self._basis
            intercept = rows.sum(axis=1)
            cross = terms @ self._observed_basis.T
            explained = self._compute_quadratic_form(terms, cross.toarray())
            explained += intercept * (
                2 * (cross @ intercept_gain) + intercept * intercept_precision
            )
            chunks.append(terms.multiply(terms).sum(axis=1) + intercept**2 - explained)
        return np.concatenate(chunks).clip(0)

    def _compute_quadratic_form(self, terms: sparse.csr_array, cross: FloatArray) -> FloatArray:
        """Return diag(`cross` · precision · `cross`ᵀ), where `cross` is `terms` · observed basisᵀ.

        Both factors of `cross` are far sparser than it is, so they multiply the precision in turn.
        """
        used = np.intersect1d(terms.indices, self._observed_basis.indices)
        terms, observed = terms[:, used], self._observed_basis[:, used].T
        result = np.zeros(len(cross))
        for start in range(0, len(self._precision), _CHUNK_COLUMNS):
            columns = slice(start, start + _CHUNK_COLUMNS)
            product = terms @ (observed @ self._precision[:, columns])
            result += np.einsum("ij,ij->i", product, cross[:, columns])
        return result

    def compute_covariance(self, weights: FloatArray) -> FloatArray:
        """Return each log effect's posterior covariance with the sum of all under `weights`."""
        terms = self._basis.T @ weights
        intercept = weights.sum()
        gain = self._precision @ (self._observed_basis @ terms + intercept * self._shares_intercept)
        field = self._basis @ (terms - self._observed_basis.T @ gain)
        return field + intercept - self._shares_intercept @ gain


def _build_bases(points: pd.DataFrame) -> list[sparse.csr_array]:
    """Return the local and the regional basis, each with unit variance at all `points`."""
    local_crs = LocalProjection(points.lon.iloc[0], points.lat.iloc[0])
    x_m, y_m = local_crs.forward(points.lon.to_numpy(), points.lat.to_numpy())
    components: tuple[list[sparse.csr_array], ...] = [], []
    for component, fraction, grid_km in _RESOLUTIONS:
        if grid_km:
            nodes, weights = _compute_bilinear_weights(x_m / 1000 / grid_km, y_m / 1000 / grid_km)
        else:
            nodes = points.square.to_numpy()[None]
            weights = np.ones((1, len(points)))
        row = np.tile(np.arange(len(points)), len(nodes))
        column = np.unique(nodes.ravel(), return_inverse=True)[1]
        values = np.sqrt(fraction) * weights.ravel()
        components[component].append(sparse.csr_array((values, (row, column))))
    return [sparse.csr_array(sparse.hstack(resolutions)) for resolutions in components]


def _compute_bilinear_weights(x: FloatArray, y: FloatArray) -> tuple[IndexArray, FloatArray]:
    """Return the four grid nodes around each point, with weights whose squares sum to 1."""
    node_x = np.floor(x) + np.array([[0], [1], [0], [1]])
    node_y = np.floor(y) + np.array([[0], [0], [1], [1]])
    weights = (1 - np.abs(x - node_x)) * (1 - np.abs(y - node_y))
    return (node_x * 2**20 + node_y).astype(np.int64), np.sqrt(weights)


def _estimate_variances(
    kernels: list[FloatArray], observed: FloatArray, expected: FloatArray
) -> FloatArray:
    """Maximise the marginal likelihood by MacKay's fixed point, shrunk toward PRIOR_VARIANCE."""
    variances = PRIOR_VARIANCE
    for _ in range(_FIXED_POINT_ITERATIONS):
        precision, dual = _fit_laplace(variances, kernels, observed, expected)
        squares = variances**2 * [dual @ kernel @ dual for kernel in kernels[:2]]
        degrees = variances * [np.vdot(precision, kernel) for kernel in kernels[:2]]
        variances = (squares + _PRIOR_SAMPLE_SIZE * PRIOR_VARIANCE) / (degrees + _PRIOR_SAMPLE_SIZE)
    return variances


def _fit_laplace(
    variances: FloatArray, kernels: list[FloatArray], observed: FloatArray, expected: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the precision matrix of the working responses, and its product with them.

    `kernels` are those of the local component, the regional component and the intercepts.
    """
    prior = variances[0] * kernels[0] + variances[1] * kernels[1] + kernels[2]
    if not len(observed):
        return prior, observed
    log_effect = np.zeros(len(observed))
    for _ in range(25):
        mean = expected * np.exp(log_effect)
        cholesky = cho_factor(prior + np.diag(1 / mean), overwrite_a=True, check_finite=False)
        dual_weights = cho_solve(cholesky, log_effect + observed / mean - 1, check_finite=False)
        step = prior @ dual_weights - log_effect
        if np.abs(step).max() < 0.01:
            break
        log_effect += step.clip(-1, 1)
    return cho_solve(cholesky, np.eye(len(observed)), check_finite=False), dual_weights
