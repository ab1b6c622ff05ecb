"""The estimators in scikit-learn's checks, pipelines and parameter searches."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import quickwood as qw

WEIGHT_EQUIVALENCE_REASON = "min_samples_leaf, sampling and quantization count rows, not weights"
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": WEIGHT_EQUIVALENCE_REASON,
    "check_sample_weight_equivalence_on_sparse_data": WEIGHT_EQUIVALENCE_REASON,
}


@parametrize_with_checks(
    [
        qw.QuickwoodClassifier(n_estimators=30),
        qw.QuickwoodRegressor(n_estimators=100),
        qw.QuickwoodClassifier(preset="catboost", n_estimators=20, learning_rate=0.3),
        qw.QuickwoodRegressor(preset="xgboost", n_estimators=20),
        qw.AdaBoostClassifier(),
        qw.AdaBoostRegressor(),
    ],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES,
)
def test_estimator_passes_sklearn_check(estimator, check):
    check(estimator)


@pytest.fixture
def interaction_data():
    """Features, and a label that depends on the product of two of them."""
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 3)), columns=["a", "b", "c"])
    return X, X.a * X.b > 0


def test_pipeline_supports_cross_validation(interaction_data):
    pipeline = make_pipeline(StandardScaler(), qw.QuickwoodClassifier(preset="xgboost"))
    assert cross_val_score(pipeline, *interaction_data, cv=3).min() > 0.9


def test_grid_search_passes_group_column_to_ranker(interaction_data):
    X, y = interaction_data
    frame = X.assign(query=np.arange(len(y)) // 10)
    search = GridSearchCV(qw.QuickwoodRanker(preset="gbm"), {"max_depth": [1, 3]}, cv=2)
    assert search.fit(frame, y, group="query").best_params_ == {"max_depth": 3}


def test_score_accepts_target_column_name_and_multiple_quantiles(interaction_data):
    X, y = interaction_data
    frame = X.assign(y=y.astype(int))
    model = qw.QuickwoodClassifier(preset="gbm").fit(frame, "y")
    assert model.score(frame, "y") == np.mean(model.predict(frame) == frame["y"])
    model = qw.QuickwoodRegressor(preset="xgboost", loss="quantile", quantile=[0.1, 0.5, 0.9])
    median = model.fit(frame, "y").predict(frame)[:, 1]
    assert model.score(frame, "y") == pytest.approx(r2_score(frame["y"], median))


def test_grid_search_selects_depth_required_by_interaction(interaction_data):
    search = GridSearchCV(qw.QuickwoodClassifier(preset="gbm"), {"max_depth": [1, 3]}, cv=2)
    assert search.fit(*interaction_data).best_params_ == {"max_depth": 3}
