"""Correction for wrong verdicts: a latent class model of the votes, and allowances for the rest.

A rating says yes on a unit without PV with probability α, and no on a unit with PV with probability
β. False and true yeses may differ in size: the log odds of PV rise by δ for each standard deviation
of a yes's log weighted area. The re-ratings done so far give the posterior of (α, β, δ) on a grid.
It applies to every unit, so the total is corrected while re-ratings lag. If no two votes disagree,
nothing is corrected. If the votes refute the model, the majority decides.
"""

import numpy as np
import pandas as pd
from scipy.special import bdtrc, expit, logit, softmax

from ..core.arrays import BoolArray, FloatArray, safe_divide
from ..core.intervals import Z90
from .schema import ProbabilitySchema

ASSUMED_ERROR_RATE = 0.05
"""The interval allows for this fraction of the unconfirmed verdicts being wrong."""
_LOG_RATIO_SD = 1.5
"""The prior standard deviation of log(β / α). Only third ratings tell the two rates apart."""
_AREA_SLOPE_SD = 0.8
"""The prior standard deviation of δ."""
_MAX_ERROR_RATE = 0.45
_GRID_SHAPE = 9, 7, 5
_GRID = np.stack(np.meshgrid(*(np.linspace(-3, 3, n) for n in _GRID_SHAPE)), axis=-1).reshape(-1, 3)
"""The quadrature points of the three parameters, in standard deviations from their mean."""
_GRID_REFINEMENTS = 4
_PREVALENCE_LIMITS = 0.005, 0.995
_COVARIATE_STEP = 0.2
_RIDGE = 1.0
_NEWTON_STEPS = 8
_ASYMMETRY_SIGNIFICANCE = 0.05
_MAX_UNIT_SD = 0.01
"""The SD, relative to the total, above which the votes on one certainty unit are not enough."""


def add_pv_probabilities(units: pd.DataFrame) -> pd.DataFrame:
    """Add the `ProbabilitySchema` columns to the screened `units`, with rates per unit type."""
    probability = units.verdict.map({"yes": 1.0, "no": 0.0}).to_numpy(float, copy=True)
    probability_sd = np.zeros(len(units))
    is_trusted = ((units.clear_count > 0) & ~units.is_suspect).to_numpy()
    is_split = ((units.yes_count > 0) & (units.yes_count < units.clear_count)).to_numpy()
    for unit_type in units.unit_type[is_trusted & is_split].unique():
        rows = is_trusted & (units.unit_type == unit_type).to_numpy()
        trusted = units[rows]
        mean, sd = _compute_posterior(trusted)
        if not _preserves_unanimous_votes(trusted, mean, sd) and _has_asymmetric_votes(trusted):
            # The interval spans all ties being no, and all being yes.
            mean = (1 + np.sign(2 * trusted.yes_count - trusted.clear_count).to_numpy()) / 2
            sd = np.where(mean == 0.5, 0.5 / Z90, 0)
        probability[rows], probability_sd[rows] = mean, sd
    return ProbabilitySchema.add_to(
        units, pv_probability=probability, probability_sd=probability_sd
    )


def find_influential_units(units: pd.DataFrame) -> BoolArray:
    """Return the `units` whose Bernoulli SD, at a weight of 1, exceeds _MAX_UNIT_SD of the total.

    `units` have the `ProbabilitySchema` columns. For a certainty unit, only another vote
    reduces it. An untraced unit takes the cover of the yeses in its wave.
    """
    is_traced = (units.verdict == "yes") & units.pv_m2.notna()
    weight = is_traced * units.subsample_weight / units.inclusion_probability
    total_m2, roof_m2 = (
        (weight * area_m2).groupby([units.unit_type, units.wave]).transform("sum")
        for area_m2 in (units.pv_m2, units.roof_area_m2)
    )
    area_m2 = units.pv_m2.fillna(units.roof_area_m2 * total_m2 / roof_m2)
    sd_m2 = area_m2 * np.sqrt(units.pv_probability * (1 - units.pv_probability))
    return np.asarray(sd_m2 > _MAX_UNIT_SD * total_m2)


def _preserves_unanimous_votes(units: pd.DataFrame, mean: FloatArray, sd: FloatArray) -> bool:
    """Return whether `units` have unanimous yeses and noes, and the posterior keeps both labels."""
    for agreeing_count, agreement in (
        (units.yes_count, mean),
        (units.clear_count - units.yes_count, 1 - mean),
    ):
        is_unanimous = ((agreeing_count == units.clear_count) & (agreeing_count > 1)).to_numpy()
        if not is_unanimous.any() or (agreement - Z90 * sd)[is_unanimous].mean() < 0.5:
            return False
    return True


def _has_asymmetric_votes(units: pd.DataFrame) -> bool:
    """Test whether first and second ratings have different error rates, which the model excludes.

    This is McNemar's exact test, with the odds of the two sampling fractions of the re-ratings.
    """
    first = units.first_response.to_numpy(int)
    is_rerated = units.second_response.notna().to_numpy()
    is_discordant = is_rerated & (units.second_response.to_numpy() != first)
    rerated_count = np.bincount(first[is_rerated], minlength=2)
    fraction = safe_divide(rerated_count, np.bincount(first, minlength=2), 1)
    count = np.bincount(first[is_discordant], minlength=2)
    p_values = bdtrc(count - 1, count.sum(), safe_divide(fraction, fraction.sum(), 0.5))
    return bool(2 * p_values.min() < _ASYMMETRY_SIGNIFICANCE)


def _compute_posterior(units: pd.DataFrame) -> tuple[FloatArray, FloatArray]:
    """Return the posterior mean and SD, over (α, β, δ), of the probability of PV on `units`."""
    positive_rate = _fit_positive_rate(units)
    # Units with equal votes and similar covariates share one column of the grid.
    covariates = np.column_stack([logit(positive_rate), _standardize_areas(units)])
    covariates = np.round(covariates / _COVARIATE_STEP) * _COVARIATE_STEP
    votes = units[["yes_count", "clear_count", "first_response"]].to_numpy(float)
    patterns, pattern_index, unit_count = np.unique(
        np.column_stack([covariates, votes]), axis=0, return_inverse=True, return_counts=True
    )
    is_rerated = patterns[:, 3] > 1
    mean_rate = float(positive_rate.mean())
    mean = np.array([np.log(ASSUMED_ERROR_RATE / 2), 0, 0])
    sd = np.array([1.2, _LOG_RATIO_SD, _AREA_SLOPE_SD])
    for _ in range(_GRID_REFINEMENTS):
        grid = mean + sd * _GRID
        log_likelihood = _evaluate_model(grid, patterns[is_rerated], mean_rate)[1]
        posterior = softmax(log_likelihood @ unit_count[is_rerated] + _compute_log_prior(grid))
        mean = posterior @ grid
        # A posterior that is narrower than the grid's step has too small a variance on it.
        sd = np.maximum(np.sqrt(posterior @ (grid - mean) ** 2), sd / 3)
    # The total is convex in log(β / α), so averaging over a vague posterior would inflate it.
    expected = posterior @ _evaluate_model(np.where([0, 1, 0], mean, grid), patterns, mean_rate)[0]
    # δ moves probability between units, so it is left out of the error that they share.
    by_rates = posterior[:, None] * _evaluate_model(grid, patterns, mean_rate)[0]
    by_rates = by_rates.reshape(-1, _GRID_SHAPE[2], len(patterns)).sum(axis=1)
    rate_posterior = posterior.reshape(-1, _GRID_SHAPE[2]).sum(axis=1)
    by_rates = safe_divide(by_rates, rate_posterior[:, None], 0)
    shared_sd = np.sqrt(rate_posterior @ (by_rates - expected) ** 2)
    return expected[pattern_index.ravel()], shared_sd[pattern_index.ravel()]


def _compute_log_prior(grid: FloatArray) -> FloatArray:
    """Return the log density of an exponential error rate, and of normal log(β / α) and δ."""
    log_rate, log_ratio, slope = grid.T
    squares = (log_ratio / _LOG_RATIO_SD) ** 2 + (slope / _AREA_SLOPE_SD) ** 2
    return np.asarray(log_rate - np.exp(log_rate) / ASSUMED_ERROR_RATE - squares / 2)


def _evaluate_model(
    grid: FloatArray, patterns: FloatArray, mean_rate: float
) -> tuple[FloatArray, FloatArray]:
    """Return the probability of PV and the log-likelihood, by row of `grid` and of `patterns`.

    `grid` holds the log error rate of a rating whose unit has PV with probability `mean_rate`,
    log(β / α), and δ. Disagreements determine the first almost independently of the second.
    """
    log_rate, log_ratio, slope = grid.T[:, :, None]
    alpha = np.exp(log_rate) / (1 - mean_rate + mean_rate * np.exp(log_ratio))
    beta = np.minimum(alpha * np.exp(log_ratio), _MAX_ERROR_RATE)
    alpha = np.minimum(alpha, _MAX_ERROR_RATE)
    log_odds, area, yes_count, clear_count, first_response = patterns.T
    prevalence = ((expit(log_odds) - alpha) / (1 - alpha - beta)).clip(*_PREVALENCE_LIMITS)
    prior_pv, prior_none = prevalence * np.exp(slope * area), 1 - prevalence

    def weigh_votes(yes: FloatArray, no: FloatArray) -> tuple[FloatArray, FloatArray]:
        if_pv = prior_pv * np.exp(yes * np.log1p(-beta) + no * np.log(beta))
        return if_pv, if_pv + prior_none * np.exp(yes * np.log(alpha) + no * np.log1p(-alpha))

    if_pv, all_votes = weigh_votes(yes_count, clear_count - yes_count)
    # The first vote decides which units are re-rated, so the likelihood is conditional on it.
    first_vote = weigh_votes(first_response, 1 - first_response)[1]
    return if_pv / all_votes, np.log(all_votes / first_vote)


def _standardize_areas(units: pd.DataFrame) -> FloatArray:
    """Return the z-score of log(w·z) among the traced first yeses, and 0 for other `units`."""
    is_traced = (units.first_response == 1) & (units.pv_m2 > 0)
    log_m2 = np.log((units.pv_m2 / units.inclusion_probability).where(is_traced))
    z_scores = (log_m2 - log_m2.mean()) / np.fmax(log_m2.std(), 0.1)
    return np.asarray(z_scores.fillna(0).clip(-3, 3))


def _fit_positive_rate(units: pd.DataFrame) -> FloatArray:
    """Return the probability of a first yes, by ridge logistic regression on size and score.

    Each unit is left out of its own fit by one Newton step, or a false yes would vouch for itself.
    """
    score = units.p_roofclf.to_numpy(float).clip(0.001, 0.999)
    columns = np.log(units.roof_area_m2), np.log(units["size"]), score, logit(score)
    features = pd.DataFrame(np.column_stack([*columns, np.isnan(score)]))
    features = (features - features.mean()) / features.std().clip(1e-3)
    design = np.column_stack([np.ones(len(units)), features.fillna(0)])
    penalty = np.diag([0.01, *[_RIDGE] * features.shape[1]])
    response = units.first_response.to_numpy()
    coefficients = np.zeros(design.shape[1])
    for _ in range(_NEWTON_STEPS):
        rate = expit(design @ coefficients)
        hessian = design.T * (rate * (1 - rate)) @ design + penalty
        gradient = design.T @ (response - rate) - penalty @ coefficients
        coefficients += np.linalg.solve(hessian, gradient)
    leverage = (design * np.linalg.solve(hessian, design.T).T).sum(axis=1)
    step = leverage * (response - rate) / (1 - leverage * rate * (1 - rate))
    return np.asarray(expit((design @ coefficients - step).clip(-10, 10)))


def correct_verdict_errors(sample: pd.DataFrame) -> pd.DataFrame:
    """Replace `observed_m2` of `sample` by its expectation given the votes, and decide ties.

    `array_m2` stands in for the area of a unit that nobody measured.
    """
    probability = sample.pv_probability
    area_m2 = sample.observed_m2.where(sample.verdict == "yes", _get_area_if_pv_m2(sample))
    is_decided = (sample.verdict == "unclear") & probability.notna()
    return sample.assign(
        observed_m2=(probability * area_m2).fillna(0),
        verdict=sample.verdict.mask(is_decided, np.where(probability >= 0.5, "yes", "no")),
    )


def _get_area_if_pv_m2(sample: pd.DataFrame) -> pd.Series:
    return sample.pv_m2.fillna(sample.array_m2)


def compute_verdict_variance(sample: pd.DataFrame) -> float:
    """Return the variance that the estimated error rates and the open votes add to the total."""
    area_m2 = sample.subsample_weight * _get_area_if_pv_m2(sample)
    probability = sample.pv_probability
    shared_sd_m2 = (sample.weight * area_m2 * sample.probability_sd).sum()
    # The sampling variance holds the remaining fraction 1 − 1/w of each unit's Bernoulli variance.
    bernoulli = (sample.weight * area_m2**2 * probability * (1 - probability)).sum()
    return float(shared_sd_m2**2 + bernoulli)


def compute_allowances_m2(sample: pd.DataFrame) -> tuple[float, float]:
    """Return the false-positive and false-negative areas that ASSUMED_ERROR_RATE would add.

    They apply to the unconfirmed verdicts of the corrected `sample`, less the corrected part.
    """
    weight = sample.weight.to_numpy()
    is_yes = (sample.verdict == "yes").to_numpy()
    pending = sample.is_unconfirmed.to_numpy()
    probability = sample.pv_probability.to_numpy()
    observed_m2 = weight * sample.observed_m2.to_numpy()
    traced_m2 = safe_divide(observed_m2, probability, 0) * is_yes
    potential_m2 = (weight * np.maximum(sample.array_m2, sample.prior_m2).to_numpy())[~is_yes].sum()
    pending_m2 = traced_m2[pending].sum()
    odds = ASSUMED_ERROR_RATE / (1 - ASSUMED_ERROR_RATE)
    false_positive_m2 = odds * potential_m2 * safe_divide(pending_m2, traced_m2.sum(), 0)
    removed_m2 = pending_m2 - observed_m2[is_yes & pending].sum()
    subsample_weight = sample.subsample_weight.to_numpy()
    is_subsampled = ~is_yes & (subsample_weight > 0)
    pending_fraction = safe_divide((is_subsampled & pending).sum(), is_subsampled.sum(), 0)
    false_negative_m2 = ASSUMED_ERROR_RATE * observed_m2.sum() * pending_fraction
    added_m2 = (subsample_weight * observed_m2)[~is_yes & pending].sum()
    return (
        max(min(false_positive_m2, pending_m2) - removed_m2, 0),
        max(false_negative_m2 - added_m2, 0),
    )
