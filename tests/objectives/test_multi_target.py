"""The engine on several targets, against separate fits of each target."""

from dataclasses import replace

import numpy as np
import pytest

from quickwood.backends.cpu.evaluator import MIN_KERNEL_MARGIN_COUNT
from quickwood.boosting import BoostingParams, Dataset, train_booster
from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext


def simulate_targets(loss, row_count=300):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 4))
    latent = X[:, :3] + X[:, 3:] + rng.normal(size=(row_count, 3))
    if loss == "log_loss":
        return X, (latent > 0).astype(np.uint8)
    return X, np.exp(latent / 3) if loss in ("poisson", "gamma") else latent


@pytest.mark.parametrize(
    "loss", ["squared_error", "absolute_error", "quantile", "huber", "poisson", "log_loss"]
)
def test_one_tree_per_output_equals_separate_fits(loss):
    X, Y = simulate_targets(loss)
    weight = np.random.default_rng(1).uniform(0.5, 2, len(X))
    params = BoostingParams(
        loss=loss, quantile=0.8, n_estimators=3, max_leaves=2, reg_lambda=0, min_child_weight=0
    )
    # One binary feature leaves no choice of split to the rounding of gradients.
    X = (X[:, 3:] > 0).astype(float)
    joint = train_booster(params, Dataset(X, Y, weight)).predict(X)
    separate = [train_booster(params, Dataset(X, y.copy(), weight)).predict(X) for y in Y.T]
    np.testing.assert_allclose(joint, np.column_stack(separate), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "huber"])
@pytest.mark.parametrize("vector_leaves", [False, True])
def test_unit_of_a_target_changes_no_other_prediction(loss, vector_leaves):
    X, Y = simulate_targets(loss)
    scales = 2.0 ** np.array([-40, 0, 40])
    params = BoostingParams(
        loss=loss,
        n_estimators=10,
        vector_leaves=vector_leaves,
        reg_lambda=3,
        sampling="mvs",
        subsample=0.6,
        newton_steps=2,
    )
    expected = train_booster(params, Dataset(X, Y)).predict(X)
    scaled = train_booster(params, Dataset(X, Y * scales)).predict(X)
    np.testing.assert_allclose(scaled / scales, expected, atol=1e-6)


@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
@pytest.mark.parametrize("row_count", [300, MIN_KERNEL_MARGIN_COUNT // 2])
def test_default_metric_equals_numpy(loss, row_count):
    X, Y = simulate_targets(loss, row_count)
    Y = Y if loss == "log_loss" else Y * [1, 10, 1e-3]
    weight = np.random.default_rng(1).uniform(0.5, 2, row_count)
    params = BoostingParams(loss=loss, n_estimators=2, vector_leaves=True)
    booster = train_booster(params, Dataset(X, Y), Dataset(X, Y, weight))
    predictions = booster.predict(X)
    if loss == "log_loss":
        losses = -np.log(np.where(Y, predictions, 1 - predictions))
    else:
        losses = np.square(Y - predictions) / Y.var(axis=0)
    expected = np.average(losses.mean(axis=1), weights=weight)
    assert booster.eval_history["validation"][-1] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "lambdarank"}, "loss='lambdarank' needs one target, got 3"),
        ({"loss": "quantile", "quantile": [0.1, 0.9]}, "a list of quantiles needs one target"),
        ({"loss": "gamma"}, "the target at index 0: loss='gamma' requires"),
        ({"boosting": "adaboost"}, "AdaBoost needs one target"),
        ({"vector_leaves": True, "monotonic_cst": [1, 0, 0, 0]}, "with monotonic_cst"),
    ],
)
def test_unsupported_option_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        train_booster(BoostingParams(**options), Dataset(*simulate_targets("squared_error")))


def test_sketched_splits_find_every_target_and_leaves_stay_exact():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (400, 8)).astype(float)
    Y = X[:, :6] * np.arange(1, 7)
    params = BoostingParams(
        n_estimators=1, learning_rate=1, max_leaves=4, vector_leaves=True, sketch_size=2
    )
    booster = train_booster(params, Dataset(X, Y))
    leaves = booster.predict_leaves(X)[:, 0]
    expected = [Y[leaves == leaf].mean(axis=0) for leaf in leaves]
    np.testing.assert_allclose(booster.predict(X), expected, atol=1e-5)
    booster = train_booster(replace(params, n_estimators=30), Dataset(X, Y))
    np.testing.assert_allclose(booster.predict(X), Y, atol=0.02)


def test_target_rates_multiply_the_learning_rate():
    X, Y = simulate_targets("squared_error")
    steps = [
        train_booster(BoostingParams(n_estimators=1, target_rates=rates), Dataset(X, Y)).predict(X)
        - Y.mean(axis=0)
        for rates in (None, [1, 0.5, 0.1])
    ]
    np.testing.assert_allclose(steps[1], steps[0] * [1, 0.5, 0.1], atol=1e-12)


def test_threads_do_not_change_the_model():
    X, Y = simulate_targets("squared_error", 9000)
    params = BoostingParams(n_estimators=3, vector_leaves=True, sketch_size=2)
    serial, parallel = (
        train_booster(params, Dataset(X, Y), context=ExecutionContext.from_n_jobs(thread_count))
        for thread_count in (1, 2)
    )
    np.testing.assert_array_equal(serial.trees.values, parallel.trees.values)
