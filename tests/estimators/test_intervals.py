"""Prediction intervals and calibrated quantiles, on simulations with a known noise distribution."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import quickwood as qw
from quickwood.estimators.conformal import compute_conformal_quantiles

FAST_PARAMS = {"effort": 0.3, "max_crosses": 0, "n_jobs": 1}


def simulate_rows(row_count, seed, noise_scale=1.0):
    """Return X, y and the standard deviation of the noise, which depends on column 1."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(row_count, 4))
    noise_std = noise_scale * (0.2 + 2 * X[:, 1])
    return X, 10 * X[:, 0] - 5 + rng.normal(0, noise_std), noise_std


def measure_coverage(bounds, y, weight=None):
    return np.average((bounds[..., 0] <= y) & (y <= bounds[..., 1]), axis=0, weights=weight)


def assert_coverage(model, X, y, coverage=0.8, tolerance=0.04):
    actual = measure_coverage(model.predict_interval(X, coverage), np.asarray(y))
    assert actual == pytest.approx(coverage, abs=tolerance)


X, Y, _ = simulate_rows(4000, 0)
X_TEST, Y_TEST, NOISE_STD = simulate_rows(10_000, 1)


@pytest.fixture(scope="module")
def model():
    return qw.QuickwoodRegressor(n_jobs=1).fit(X, Y)


@pytest.mark.parametrize("coverage", [0.5, 0.8, 0.9, 0.95])
def test_intervals_have_the_coverage_and_width_of_the_true_noise(model, coverage):
    assert_coverage(model, X_TEST, Y_TEST, coverage, tolerance=0.025)
    widths = np.diff(model.predict_interval(X_TEST, coverage))[:, 0]
    true_widths = 2 * stats.norm.ppf((1 + coverage) / 2) * NOISE_STD
    assert widths.mean() == pytest.approx(true_widths.mean(), rel=0.1)
    assert np.corrcoef(widths, true_widths)[0, 1] > 0.9


def test_conformal_quantiles_are_order_statistics():
    values, levels = np.array([3.0, 1, 4, 2]), np.array([0.01, 0.2, 0.6, 0.8])
    assert_allclose(compute_conformal_quantiles(values, None, levels), [1, 1, 3, 4])
    assert_allclose(compute_conformal_quantiles(values, np.full(4, 7.0), levels), [1, 1, 3, 4])


def test_intervals_are_independent_of_saving_batching_and_threads(model, tmp_path):
    expected = model.predict_interval(X_TEST[:600])
    model.save(tmp_path / "model.qw")
    loaded = qw.load(tmp_path / "model.qw").set_params(n_jobs=2)
    assert_array_equal(loaded.predict_interval(X_TEST[:600]), expected)
    assert_allclose(loaded.predict_interval(X_TEST[:1]), expected[:1])
    assert loaded.predict_interval(X_TEST[:0]).shape == (0, 2)


def test_invalid_coverage_is_rejected(model):
    for coverage in (0, 1, 90, "0.9", np.nan):
        with pytest.raises(qw.InputError, match="coverage must be a number between 0 and 1"):
            model.predict_interval(X_TEST, coverage)
    with pytest.raises(qw.InputError, match=r"coverage=0\.9999 needs 19,999 calibration rows"):
        model.predict_interval(X_TEST, 0.9999)


@pytest.mark.parametrize(
    "params",
    [
        {"n_estimators": 5, "learning_rate": 0.05, "max_crosses": None},  # underfits
        {"n_estimators": 200, "learning_rate": 0.9, "max_crosses": None},  # overfits
        {"boosting": "dart", "n_estimators": 30},
        {"loss": "absolute_error"},
    ],
)
def test_coverage_holds_for_user_parameters(params):
    assert_coverage(qw.QuickwoodRegressor(**FAST_PARAMS | params).fit(X, Y), X_TEST, Y_TEST)


def test_coverage_holds_for_sparse_input_and_several_targets():
    targets, test_targets = (np.column_stack([y, -100 * y]) for y in (Y, Y_TEST))
    model = qw.QuickwoodRegressor(**FAST_PARAMS).fit(sparse.csr_array(X), targets)
    assert model.predict_interval(X_TEST[:3]).shape == (3, 2, 2)
    assert_coverage(model, sparse.csr_array(X_TEST), test_targets)


def test_coverage_holds_if_an_outlier_distorts_the_predictions():
    model = qw.QuickwoodRegressor(**FAST_PARAMS).fit(X, np.append(1e6, Y[1:]))
    assert_coverage(model, X_TEST, Y_TEST)


def test_coverage_is_weighted():
    rng = np.random.default_rng(2)
    is_noisy = rng.random(12_000) < 0.2  # no feature reveals this
    y, weight = rng.normal(0, np.where(is_noisy, 5, 1)), np.where(is_noisy, 10.0, 1.0)
    X = rng.normal(size=(len(y), 2))
    model = qw.QuickwoodRegressor(**FAST_PARAMS).fit(X[:6000], y[:6000], weight[:6000])
    bounds = model.predict_interval(X[6000:], 0.8)
    assert measure_coverage(bounds, y[6000:], weight[6000:]) == pytest.approx(0.8, abs=0.05)


def test_poisson_intervals_are_non_negative_and_follow_the_offset():
    rng = np.random.default_rng(3)
    rows = pd.DataFrame({"x": rng.normal(size=8000), "log_exposure": rng.uniform(0, 6, 8000)})
    counts = rng.poisson(np.exp(rows["x"] / 2 + rows["log_exposure"]))
    model = qw.QuickwoodRegressor(loss="poisson", **FAST_PARAMS)
    model.fit(rows[:4000], counts[:4000], offset="log_exposure")
    assert model.predict_interval(rows, 0.99).min() == 0
    for is_selected in (rows["log_exposure"] < 3, rows["log_exposure"] > 3):
        is_selected &= rows.index >= 4000
        assert_coverage(model, rows[is_selected], counts[is_selected], tolerance=0.06)


def simulate_entities(entity_indices, seed):
    """Return rows whose target is mostly an effect of their entity."""
    effects = np.random.default_rng(0).normal(0, 3, 10_000)
    x, noise = np.random.default_rng(seed).normal(size=(2, len(entity_indices)))
    rows = pd.DataFrame({"patient": [f"p{index}" for index in entity_indices], "x": x})
    return rows, x + effects[entity_indices] + noise


def test_known_and_unseen_entities_are_calibrated_separately():
    known_indices = np.arange(6000) % 600
    model = qw.QuickwoodRegressor(**FAST_PARAMS)
    model.fit(*simulate_entities(known_indices, 1), validation_groups="patient")
    assert_coverage(model, *simulate_entities(known_indices, 2))
    assert_coverage(model, *simulate_entities(np.arange(5000, 10_000), 3), tolerance=0.06)

    continued = qw.QuickwoodRegressor(n_jobs=1)
    continued.fit(*simulate_entities(known_indices + 600, 4), init_model=model)
    assert_coverage(continued, *simulate_entities(np.arange(5000, 10_000), 3), tolerance=0.06)


def test_rows_after_the_training_period_are_calibrated_on_the_latest_rows():
    rng = np.random.default_rng(4)
    days = np.sort(rng.integers(0, 1500, 12_000))
    rows = pd.DataFrame({"day": pd.to_datetime(days, unit="D"), "x": rng.normal(size=len(days))})
    # A period's effect can be learned only from rows of that period.
    y = rows["x"] + rng.normal(0, 2, 750)[days // 2] + rng.normal(0, 0.3, len(days))
    is_past = days < 1000
    model = qw.QuickwoodRegressor(**FAST_PARAMS).fit(rows[is_past], y[is_past])
    assert_coverage(model, rows[~is_past], y[~is_past], tolerance=0.08)
    past_width, later_width = (
        np.diff(model.predict_interval(rows[mask])).mean() for mask in (is_past, ~is_past)
    )
    assert later_width > 1.3 * past_width


def test_model_without_calibration_rows_explains_how_to_calibrate():
    preset = qw.QuickwoodRegressor(preset="lightgbm", n_jobs=1).fit(X, Y, eval_set=(X, Y))
    released = qw.load(Path(__file__).parents[1] / "released/format-1/regressor.qw")
    for model in (preset, released):
        with pytest.raises(qw.InputError, match=r"calibrate_intervals\(X, y\).*eval_set"):
            model.predict_interval(X_TEST)
    predictions = preset.predict(X_TEST)
    with pytest.raises(qw.InputError, match="at least 10 rows of positive weight, got 3"):
        preset.calibrate_intervals(X[:3], Y[:3])
    assert_coverage(preset.calibrate_intervals(*simulate_rows(2000, 5)[:2]), X_TEST, Y_TEST)
    assert_array_equal(preset.predict(X_TEST), predictions)


def test_survival_model_has_no_intervals():
    model = qw.QuickwoodRegressor(loss="aft", preset="lightgbm", n_estimators=2, n_jobs=1)
    model.fit(X, np.exp(Y), event=X[:, 2] > 0.2)
    with pytest.raises(qw.InputError, match="loss='aft' has no prediction intervals"):
        model.predict_interval(X)


@pytest.mark.parametrize("params", [FAST_PARAMS, {"preset": "lightgbm", "n_jobs": 1}])
def test_eval_set_takes_precedence(params):
    noisy_eval_set, noisy_test_set = (simulate_rows(2000, seed, 3)[:2] for seed in (5, 6))
    model = qw.QuickwoodRegressor(**params).fit(X, Y, eval_set=[noisy_eval_set, (X, Y)])
    assert_coverage(model, *noisy_test_set)


@pytest.mark.parametrize(
    ("seed", "noise_scale", "params"),
    [(0, 1, {}), (0, 1, {"n_estimators": 100}), (7, 1, {}), (7, 3, {})],
    ids=["same rows", "same rows and fixed rounds", "new rows", "noisier rows"],
)
def test_coverage_holds_after_continued_training(model, seed, noise_scale, params):
    continued = qw.QuickwoodRegressor(n_jobs=1, **params)
    continued.fit(*simulate_rows(4000, seed, noise_scale)[:2], init_model=model)
    assert_coverage(continued, *simulate_rows(10_000, 8, noise_scale)[:2])


def test_quantile_predictions_are_calibrated():
    levels = [0.05, 0.5, 0.95]
    (X, y), (X_test, y_test) = (simulate_nonlinear_rows(seed) for seed in (0, 1))
    model = qw.QuickwoodRegressor(loss="quantile", quantile=levels, **FAST_PARAMS).fit(X, y)
    continued = qw.QuickwoodRegressor(n_jobs=1).fit(X, y, init_model=model)
    for item in (model, continued):
        quantiles = item.predict(X_test)
        assert_allclose((y_test[:, None] < quantiles).mean(axis=0), levels, atol=0.025)
        assert measure_coverage(quantiles[:, ::2], y_test) == pytest.approx(0.9, abs=0.025)
    assert_coverage(model, X_test, y_test)


def simulate_nonlinear_rows(seed):
    """Return rows with little noise, on which uncalibrated quantiles cover too few targets."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(4000, 6))
    return X, np.sin(2 * X).sum(axis=1) + rng.normal(0, 0.3, len(X))
