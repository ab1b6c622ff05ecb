"""Absolute and quantile losses on targets where most rows tie with the base score."""

from functools import cache

import lightgbm
import numpy as np
import pytest
from sklearn.metrics import mean_pinball_loss

import quickwood as qw

PRESETS = ["auto", "gbm", "lightgbm", "xgboost", "catboost"]
TRAIN, TEST = slice(3000), slice(3000, None)


@cache
def make_zero_inflated_counts():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 3))
    is_positive = rng.logistic(size=len(X)) < 2 * X[:, 0] - 1.2
    return X, is_positive * rng.poisson(np.exp(1.5 + 0.6 * X[:, 1]))


def create_lightgbm(level):
    return lightgbm.LGBMRegressor(objective="quantile", alpha=level, n_jobs=1, verbose=-1)


def compute_test_loss(model, level, sign=1):
    X, counts = make_zero_inflated_counts()
    predictions = model.fit(X[TRAIN], sign * counts[TRAIN]).predict(X[TEST])
    return mean_pinball_loss(sign * counts[TEST], predictions, alpha=level)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(("level", "sign"), [(0.3, 1), (0.5, 1), (0.9, 1), (0.5, -1)])
def test_loss_on_zero_inflated_counts_matches_lightgbm(preset, level, sign):
    peer = create_lightgbm(level)
    model = qw.QuickwoodRegressor(preset=preset, loss="quantile", quantile=level, n_jobs=1)
    assert compute_test_loss(model, level, sign) < 1.03 * compute_test_loss(peer, level)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(("low", "high"), [(0, 50), (-50, 0), (-50, 50)])
def test_absolute_error_finds_rare_regions_on_either_side_of_zero(preset, low, high):
    X = np.random.default_rng(0).uniform(size=(1000, 2))
    y = low * (X[:, 0] < 0.1) + high * (X[:, 0] > 0.7)
    model = qw.QuickwoodRegressor(preset=preset, loss="absolute_error", n_jobs=1).fit(X, y)
    predictions = model.predict([[0.05, 0.5], [0.4, 0.5], [0.9, 0.5]])
    assert predictions == pytest.approx([low, 0, high], abs=2)


def test_multi_quantile_loss_matches_lightgbm():
    X, counts = make_zero_inflated_counts()
    levels = [0.3, 0.5, 0.9]
    model = qw.QuickwoodRegressor(preset="lightgbm", loss="quantile", quantile=levels, n_jobs=1)
    predictions = model.fit(X[TRAIN], counts[TRAIN]).predict(X[TEST])
    for level, column in zip(levels, predictions.T, strict=True):
        peer_loss = compute_test_loss(create_lightgbm(level), level)
        assert mean_pinball_loss(counts[TEST], column, alpha=level) < 1.03 * peer_loss
