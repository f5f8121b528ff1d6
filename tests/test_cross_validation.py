"""Folds that are extrapolated from the pooled fit equal refits, and read no other row."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from earthpv_qgis.classifier.logistic_regression import LogisticSolver
from earthpv_qgis.classifier.metrics import cross_validate

FEATURES = tuple("abcd")


def simulate_roofs(fold_count, seed=0, intercept=-2):
    """Return 100 roofs a fold, with correlated features, one heavy-tailed, and fold effects."""
    rng = np.random.default_rng(seed)
    quadrat = np.repeat(np.arange(fold_count), 100)
    x = rng.normal(size=(len(quadrat), 1)) + 0.3 * rng.normal(size=(len(quadrat), 4))
    x[:, 3] = rng.standard_t(3, len(x))
    logit = intercept + 2 * (x[:, 0] - x[:, 1]) + 0.6 * rng.normal(size=fold_count)[quadrat]
    has_pv = rng.random(len(x)) < expit(logit)
    return pd.DataFrame(x, columns=FEATURES).assign(quadrat=quadrat, has_pv=has_pv)


@pytest.mark.parametrize(("fold_count", "intercept"), [(3, -2), (25, 0), (25, -5), (60, -2)])
def test_every_fold_agrees_with_a_refit_by_scikit_learn(fold_count, intercept):
    roofs = simulate_roofs(fold_count, fold_count, intercept)
    _, scores = cross_validate(roofs, FEATURES)
    x = roofs[list(FEATURES)].to_numpy()
    for fold in range(fold_count):
        is_held_out = (roofs.quadrat == fold).to_numpy()
        regression = LogisticRegression(solver="newton-cholesky", tol=1e-10)
        oracle = make_pipeline(StandardScaler(), regression)
        oracle.fit(x[~is_held_out], roofs.has_pv[~is_held_out])
        expected = oracle.predict_proba(x[is_held_out])[:, 1]
        assert scores[is_held_out] == pytest.approx(expected, rel=3e-4)


@pytest.mark.parametrize("flipped_count", [1, 10, 100])
def test_a_fold_s_scores_do_not_depend_on_its_labels(flipped_count):
    roofs = simulate_roofs(100)
    flipped = roofs.assign(has_pv=roofs.has_pv ^ (roofs.index < flipped_count))
    expected, actual = (cross_validate(table, FEATURES)[1][:100] for table in (roofs, flipped))
    assert actual == pytest.approx(expected, rel=3e-4)


def test_few_of_many_folds_are_refitted(monkeypatch):
    calls = []
    minimise_loss = LogisticSolver._minimise_loss

    def count_call(*arguments):
        calls.append(arguments)
        return minimise_loss(*arguments)

    monkeypatch.setattr(LogisticSolver, "_minimise_loss", count_call)
    cross_validate(simulate_roofs(400), FEATURES)
    assert len(calls) < 20
