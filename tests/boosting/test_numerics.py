"""Accuracy with targets and weights whose scale is extreme for float32 and fixed-point sums."""

import lightgbm
import numpy as np
import pytest

from quickwood import InputError
from quickwood.boosting import BoostingParams, Dataset, train_booster
from quickwood.metrics import compute_rmse


@pytest.fixture
def test_set(create_dataset):
    return create_dataset(seed=1, noise_std=0)


@pytest.mark.parametrize("scale", [1e-9, 1e12])
def test_accuracy_is_invariant_to_target_scale_and_shift(scale, create_dataset, test_set):
    dataset = create_dataset(seed=0)
    baseline = train_booster(BoostingParams(), dataset)
    expected = compute_rmse(test_set.target, baseline.predict(test_set.matrix))
    scaled_dataset = Dataset(dataset.matrix, (dataset.target + 1e4) * scale)
    predictions = train_booster(BoostingParams(), scaled_dataset).predict(test_set.matrix)
    actual = compute_rmse(test_set.target, predictions / scale - 1e4)
    assert actual == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("outlier", [1e4, 1e7, 1e12])
def test_target_outlier_does_not_quantize_other_gradients_to_zero(
    outlier, create_dataset, test_set
):
    dataset = create_dataset(seed=0, row_count=20_000)
    dataset.matrix[0, 0] = 9
    dataset.target[0] = outlier
    dataset = Dataset(np.round(dataset.matrix * 20) / 20, dataset.target)
    params = BoostingParams(
        min_samples_leaf=1, min_samples_bin=1, learning_rate=0.3, n_estimators=120, max_bins=255
    )
    predictions = train_booster(params, dataset).predict(test_set.matrix)
    assert compute_rmse(test_set.target, predictions) < 0.4


def test_weights_over_twelve_orders_of_magnitude_match_lightgbm_accuracy(create_dataset, test_set):
    dataset = create_dataset(seed=0, row_count=30_000)
    weight = 10 ** np.random.default_rng(0).uniform(-6, 6, 30_000)
    booster = train_booster(BoostingParams(), Dataset(dataset.matrix, dataset.target, weight))
    reference = lightgbm.LGBMRegressor(verbose=-1, n_jobs=1)
    reference.fit(dataset.matrix, dataset.target, weight)
    reference_error = compute_rmse(test_set.target, reference.predict(test_set.matrix))
    assert compute_rmse(test_set.target, booster.predict(test_set.matrix)) < 1.03 * reference_error


def test_log_loss_estimates_a_very_low_positive_rate():
    rng = np.random.default_rng(0)
    X = rng.integers(10, size=(400_000, 2)) * 1.0
    in_segment = X[:, 0] == 3
    y = (rng.random(len(X)) < np.where(in_segment, 9e-4, 1e-5)) * 1.0
    params = BoostingParams(loss="log_loss", max_leaves=2, reg_lambda=1)
    predictions = train_booster(params, Dataset(X, y)).predict(X)
    assert predictions[in_segment].mean() == pytest.approx(y[in_segment].mean(), rel=0.1)


@pytest.mark.parametrize(("scale", "weight"), [(2.0**40, 2.0**20), (2.0**-60, 2.0**-20)])
@pytest.mark.parametrize("options", [{"sampling": "mvs", "subsample": 0.5}, {"random_strength": 1}])
def test_accuracy_is_unchanged_when_squared_gradients_exceed_the_float32_range(
    scale, weight, options, create_dataset
):
    params = BoostingParams(n_estimators=30, min_child_weight=0, **options)
    dataset = create_dataset(seed=0)
    X, y = dataset.matrix, dataset.target
    expected = compute_rmse(y, train_booster(params, dataset).predict(X))
    scaled_dataset = Dataset(X, y * scale, np.full(len(y), weight))
    actual = compute_rmse(y, train_booster(params, scaled_dataset).predict(X) / scale)
    assert actual == pytest.approx(expected, rel=0.05)


def test_target_range_below_float32_raises_input_error(create_dataset):
    dataset = create_dataset(seed=0, row_count=50)
    with pytest.raises(InputError, match="scale it up"):
        train_booster(BoostingParams(), Dataset(dataset.matrix, dataset.target * 1e-42))
