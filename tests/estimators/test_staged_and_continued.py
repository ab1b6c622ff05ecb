"""Staged predictions, per-round metrics and continued training with `init_model`."""

import numpy as np
import pytest

import quickwood as qw

X = np.random.default_rng(0).normal(size=(400, 3))
TARGET = X[:, 0] + np.sin(3 * X[:, 1]) + X[:, 2] / 2
CLASS_CODES = np.digitize(TARGET, [-0.5, 0.5])
FOREST_PARAMS = {"preset": "random_forest", "max_depth": 3}


@pytest.mark.parametrize(
    ("estimator_class", "params", "y"),
    [
        (qw.QuickwoodRegressor, FOREST_PARAMS, TARGET),
        (qw.QuickwoodClassifier, FOREST_PARAMS, TARGET > 0),
        (qw.QuickwoodClassifier, FOREST_PARAMS, CLASS_CODES),
        (qw.AdaBoostClassifier, {}, TARGET > 0),
        (qw.AdaBoostClassifier, {}, CLASS_CODES),
        (qw.AdaBoostRegressor, {}, TARGET),
    ],
)
def test_stage_of_averaging_ensemble_equals_model_with_fewer_rounds(estimator_class, params, y):
    small_model = estimator_class(n_estimators=3, **params).fit(X, y)
    large_model = estimator_class(n_estimators=10, **params).fit(X, y)
    method_name = "predict_proba" if hasattr(small_model, "predict_proba") else "predict"
    stages = list(getattr(large_model, f"staged_{method_name}")(X))
    np.testing.assert_allclose(stages[2], getattr(small_model, method_name)(X), atol=1e-12)


def test_adaboost_training_metric_uses_original_sample_weights():
    model = qw.AdaBoostClassifier(n_estimators=9, verbose=1).fit(X, TARGET > 0)
    assert model.history_["training"][-1] == pytest.approx(1 - model.score(X, TARGET > 0))
    model = qw.AdaBoostRegressor(n_estimators=9, verbose=1).fit(X, TARGET)
    squared_error = np.square(model.predict(X) - TARGET).mean()
    assert model.history_["training"][-1] == pytest.approx(squared_error, rel=0.3)


@pytest.mark.parametrize(
    "params",
    [
        {"loss": "poisson"},
        {"loss": "huber"},
        {"loss": "quantile", "quantile": [0.2, 0.8]},
        {"monotonic_cst": [0, 1, 0], "interaction_cst": [[0]]},
    ],
)
def test_continued_training_inherits_loss_and_constraints(params, tmp_path):
    y = np.exp(TARGET)
    initial_model = qw.QuickwoodRegressor(preset="gbm", n_estimators=4, **params).fit(X, y)
    initial_model.save(tmp_path / "initial.qw")
    model = qw.load(tmp_path / "initial.qw")
    for _ in range(2):
        model = qw.QuickwoodRegressor(n_estimators=4).fit(X, y, init_model=model)
    reference = qw.QuickwoodRegressor(preset="gbm", n_estimators=12, **params).fit(X, y)
    assert np.abs(model.predict(X) - reference.predict(X)).mean() < 0.03


@pytest.mark.parametrize(
    ("initial_params", "params", "message"),
    [
        ({"loss": "poisson"}, {"loss": "squared_error"}, "cannot continue"),
        ({"loss": "quantile", "quantile": [0.2, 0.8]}, {"loss": "huber"}, "cannot continue"),
        ({"loss": lambda y, margins: (margins - y, np.ones(len(y)))}, {}, "pass loss again"),
        ({}, {"quantile": 0.9}, "quantile needs loss='quantile'"),
        ({}, {"loss": "quantile", "quantile": "median"}, "quantile must be"),
        ({}, {"eval_metric": "auc", "stop_loss": 1}, "cannot score this kind of target"),
    ],
)
def test_continued_training_rejects_params_incompatible_with_loss(initial_params, params, message):
    y = np.exp(TARGET)
    init_model = qw.QuickwoodRegressor(preset="gbm", n_estimators=2, **initial_params).fit(X, y)
    with pytest.raises(qw.InputError, match=message):
        qw.QuickwoodRegressor(**params).fit(X, y, init_model=init_model)


def test_fit_accepts_numpy_scalars_tuple_of_eval_sets_and_single_callback():
    model = qw.QuickwoodRegressor(preset="catboost", n_estimators=3, max_depth=np.int64(2))
    model.fit(X, TARGET, eval_set=((X, TARGET), (X, -TARGET)), callbacks=None)
    assert model.apply(X).max() == 3
    assert len(model.history_) == 2
    assert model.fit(X, TARGET, callbacks=lambda result: True).n_estimators_ == 1


@pytest.mark.parametrize(("y", "expected"), [(TARGET > 0, 1 / 2), (CLASS_CODES, 1 / 3)])
def test_forest_with_empty_samples_predicts_uniform_probabilities(y, expected):
    model = qw.QuickwoodClassifier(n_estimators=2, subsample=1e-9, **FOREST_PARAMS).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X), expected)
