"""Which evaluation set decides early stopping, and the direction of a callable metric."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics

import quickwood as qw

_rng = np.random.default_rng(0)
X = _rng.normal(size=(1200, 4))
MARGINS = X[:, 0] + X[:, 1] + _rng.normal(size=len(X))
TARGETS = {
    "regression": MARGINS,
    "binary": MARGINS > 1,
    "multiclass": np.digitize(MARGINS, [-1, 1]),
}


def fit_model(task, eval_rows=(slice(600, None),), **params):
    estimator_class = qw.QuickwoodRegressor if task == "regression" else qw.QuickwoodClassifier
    defaults = {"preset": "lightgbm", "n_estimators": 200, "early_stopping_rounds": 10, "n_jobs": 1}
    y = TARGETS[task]
    eval_set = [(X[rows], y[rows]) for rows in eval_rows]
    return estimator_class(**defaults | params).fit(X[:600], y[:600], eval_set=eval_set)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"preset": "catboost", "early_stopping_rounds": None},
        {"preset": "auto", "n_estimators": None, "effort": 0.2},
        {"early_stopping_rounds": None, "stop_loss": 1.5},
    ],
)
def test_early_stopping_uses_last_eval_set(params):
    expected = fit_model("regression", **params)
    model = fit_model("regression", (slice(600), slice(600, None)), **params)
    assert model.n_estimators_ == expected.n_estimators_
    assert model.n_estimators_ < (params.get("n_estimators", 200) or np.inf)
    np.testing.assert_array_equal(model.history_["validation_2"], expected.history_["validation"])


@pytest.mark.parametrize(
    ("task", "eval_metric", "builtin_name"),
    [
        ("binary", metrics.roc_auc_score, "auc"),
        ("binary", lambda y, p: 1 - metrics.roc_auc_score(y, p), "auc"),
        ("binary", metrics.log_loss, "log_loss"),
        ("binary", metrics.get_scorer("roc_auc"), "auc"),
        ("binary", metrics.get_scorer("neg_log_loss"), "log_loss"),
        ("multiclass", metrics.get_scorer("accuracy"), "error_rate"),
        ("multiclass", lambda y, p: np.mean(p.argmax(axis=1) == y), "error_rate"),
        ("regression", metrics.r2_score, "rmse"),
        ("regression", metrics.mean_absolute_error, "absolute_error"),
        ("regression", metrics.get_scorer("neg_root_mean_squared_error"), "rmse"),
        ("regression", lambda estimator, X, y: -np.mean((estimator.predict(X) - y) ** 2), "rmse"),
    ],
)
def test_callable_metric_stops_where_the_builtin_does(task, eval_metric, builtin_name):
    expected_round_count = fit_model(task, eval_metric=builtin_name).n_estimators_
    assert expected_round_count > 1
    assert fit_model(task, eval_metric=eval_metric).n_estimators_ == expected_round_count


@pytest.mark.parametrize(("sign", "find_best"), [(1, np.argmin), (-1, np.argmax)])
def test_direction_of_permutation_invariant_metric_is_inferred(sign, find_best):
    def compute_bias(y, prediction, sign):
        return sign * abs(prediction.mean() - y.mean())

    model = fit_model("regression", eval_metric=partial(compute_bias, sign=sign))
    assert model.n_estimators_ == find_best(model.history_["validation"]) + 1


def test_scorer_receives_the_weights_of_the_eval_set():
    weight, y = np.arange(1.0, 601), TARGETS["binary"]
    scorer = metrics.get_scorer("neg_brier_score")
    model = qw.QuickwoodClassifier(preset="lightgbm", n_estimators=3, eval_metric=scorer, n_jobs=1)
    model.fit(X[:600], y[:600], eval_set=(X[600:], y[600:]), eval_sample_weight=weight)
    expected_score = scorer(model, X[600:], y[600:], sample_weight=weight)
    assert model.history_["validation"][-1] == pytest.approx(expected_score)
