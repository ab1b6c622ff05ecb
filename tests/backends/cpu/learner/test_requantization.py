"""Rows whose gradients underflow next to much larger ones are still learned."""

import numpy as np
import pytest

from quickwood.boosting import BoostingParams, Dataset, train_booster
from quickwood.core.execution import ExecutionContext

ROW_COUNT = 6000
FOREST = {"boosting": "forest", "sampling": "bootstrap", "max_leaves": None, "n_estimators": 5}
SYMMETRIC = {"growth": "symmetric", "max_leaves": 32}
# Feature 0 is a group from 0 to 99, or 100 for the last three rows. The others give the signal.
X = np.column_stack(
    [np.arange(ROW_COUNT) * 100 // ROW_COUNT, np.random.default_rng(0).random((ROW_COUNT, 2))]
)
X[-3:, 0] = 100
SIGNAL = np.sin(6 * X[:, 1]) + 2 * X[:, 2]


def compute_residual_std(options, target, weight, evaluated_rows):
    """Return the residual standard deviation. Fits on 1 and 3 threads must be equal."""
    params = BoostingParams(**{"min_samples_leaf": 1, "min_child_weight": 0} | options)
    serial, threaded = (
        train_booster(params, Dataset(X, target, weight), context=ExecutionContext(thread_count))
        for thread_count in (1, 3)
    )
    np.testing.assert_array_equal(serial.predict(X), threaded.predict(X))
    return np.std((serial.predict(X) - target)[evaluated_rows])


@pytest.mark.parametrize(
    ("options", "first_outlier_group", "outlier"),
    [
        (FOREST, 100, 1e12),
        (FOREST, 70, 1e9),
        (FOREST, 30, 1e4),  # most rows are outliers, so the others underflow only after centering
        ({"n_estimators": 1, "learning_rate": 1, "max_leaves": 200}, 99, 1e6),
    ],
)
def test_inliers_are_learned_next_to_outliers(options, first_outlier_group, outlier):
    is_inlier = X[:, 0] < first_outlier_group
    target = np.where(is_inlier, SIGNAL, outlier)
    assert compute_residual_std(options, target, None, is_inlier) < 0.15


@pytest.mark.parametrize("options", [{}, SYMMETRIC, FOREST, {"monotonic_cst": [0, 0, 1]}])
def test_low_weight_rows_are_learned_after_high_weight_rows(options):
    has_low_weight = X[:, 0] < 100
    target, weight = np.where(has_low_weight, SIGNAL, 0), np.where(has_low_weight, 1e-6, 1e6)
    assert compute_residual_std(options, target, weight, has_low_weight) < 0.15


def test_leaf_values_of_low_weight_rows_match_float64_means():
    has_low_weight = X[:, 0] < 100
    target, weight = np.where(has_low_weight, SIGNAL, 0), np.where(has_low_weight, 1e-9, 1e6)
    params = BoostingParams(n_estimators=1, learning_rate=1, min_samples_leaf=1, min_child_weight=0)
    booster = train_booster(params, Dataset(X, target, weight))
    leaves = booster.predict_leaves(X)[:, 0]
    means = np.bincount(leaves, target * weight) / np.bincount(leaves, weight)
    assert len(means) == 31
    np.testing.assert_allclose(booster.predict(X), means[leaves], atol=1e-5)
