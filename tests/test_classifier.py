import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

from earthpv_qgis.classifier.features import FEATURES, compute_roof_features
from earthpv_qgis.classifier.logistic_regression import LogisticSolver
from earthpv_qgis.classifier.metrics import compute_auc, compute_auc_within_size, select_threshold
from earthpv_qgis.classifier.model_file import read_model
from earthpv_qgis.core.errors import FormatError


def test_a_fold_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 1)) + 0.1 * rng.normal(size=(3000, 6))
    x[:, 4], x[:500, 5], x[500:, 5] = 3, 1, 0
    y, rows = (
        rng.random(3000) < 1 / (1 + np.exp(2 - 9 * (x[:, 0] - x[:, 1]))),
        np.arange(3000) >= 500,
    )
    fit = LogisticSolver(tuple("abcdef"), x.T.copy(), y).fit(np.flatnonzero(~rows))
    scaler = StandardScaler().fit(x[rows])
    oracle = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(
        scaler.transform(x[rows]), y[rows]
    )
    assert fit.w == pytest.approx(np.append(oracle.coef_, oracle.intercept_), abs=1e-5)
    assert fit.sd == pytest.approx(scaler.scale_)
    expected = oracle.predict_proba(scaler.transform(x))[:, 1]
    assert fit.predict_proba(dict(zip("abcdef", x.T, strict=True))) == pytest.approx(
        expected, abs=1e-6
    )


def test_features_match_a_worked_example():
    features = compute_roof_features(
        np.array([100.0]), np.array([[0.1, 0.2, 0.3, 0, 0, 0, 0.5, 0, 0.8, 0.1]])
    )
    means = [0.2, 0.3, 0.4, 0.1, 0.1, 0.1, 0.6, 0.1, 0.9, 0.2]
    assert [features[name][0] for name in FEATURES] == pytest.approx(
        [2, *means, 0.2, 0.2, 0.3, 3, 0.5], rel=1e-5
    )


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), max_size=40))
def test_auc_agrees_with_scikit_learn(rows):
    y, score = np.array([*rows, (True, 3), (False, 3)]).T
    assert compute_auc(y, score) == pytest.approx(roc_auc_score(y, score))


def test_auc_without_positives_is_nan():
    assert np.isnan(compute_auc(np.zeros(4), np.arange(4)))


def test_within_size_auc_weights_bands_and_skips_those_of_one_class():
    area = np.array([10, 10, 60, 60, 60, 60, 500])
    y, score = np.array([0, 1, 1, 1, 0, 0, 1]), np.array([1, 2, 3, 4, 5, 6, 7])
    assert compute_auc_within_size(y, score, area) == pytest.approx(2 / 6)


def test_threshold_is_the_lowest_with_target_precision():
    score = np.array([0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.4])
    assert select_threshold(np.array([1, 0, 0, 1, 0, 1, 0]), score) == 0.6
    assert select_threshold(np.array([0, 0, 0, 0, 0, 1, 0]), score) is None


def write_research_model(directory, features=("log_roof_area", "b02_mean")):
    model = {"w": [1, -2, 0.5], "mu": [2, 0.2], "sd": [0.5, 0.1], "features": features}
    (directory / "model_full.json").write_text(json.dumps(model))
    (directory / "summary.json").write_text('{"deployment_threshold": 0.25}')
    return directory / "model_full.json"


def test_a_model_of_the_research_scripts_is_read(tmp_path):
    model = read_model(write_research_model(tmp_path))
    score, _ = model.predict_scores(np.array([1000.0]), np.full((1, 10), 0.15))
    assert model.threshold == 0.25
    assert score[0] == pytest.approx(1 / (1 + np.exp(-(2 - 1 + 0.5))))


def test_a_model_that_needs_footprint_confidence_is_refused_by_name(tmp_path):
    with pytest.raises(FormatError, match="bf_confidence"):
        read_model(write_research_model(tmp_path, ["log_roof_area", "bf_confidence"]))


def test_a_newer_model_is_refused(tmp_path):
    (tmp_path / "model.json").write_text('{"format": "earthpv-model", "version": 99}')
    with pytest.raises(FormatError, match="version 99"):
        read_model(tmp_path / "model.json")


arbitrary_json = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=3), st.lists, max_leaves=5
)


@given(
    st.sampled_from(["w", "mu", "sd", "features", "deployment_threshold", "feature_offset"]),
    arbitrary_json,
)
def test_corrupt_model_is_refused_or_scores(tmp_path_factory, key, value):
    path = write_research_model(tmp_path_factory.mktemp("model"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    try:
        model = read_model(path)
    except FormatError as error:
        assert str(path) in str(error)
    else:
        assert model.predict_scores(np.array([50.0]), np.full((1, 10), 0.2))[0].shape == (1,)
