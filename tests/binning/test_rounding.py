"""Binning merges values that differ by rounding error, and separates other close values."""

import numpy as np
import pytest
from scipy import sparse

import quickwood as qw
from quickwood.binning.quantiles import compute_quantile_boundaries
from quickwood.binning.thresholds import compute_bin_thresholds

STEPS = np.arange(2400)
SINES = np.sin(2 * np.pi * STEPS / 24)
TENTHS = STEPS % 10 / 10

# Each entry is a column and its number of values in exact arithmetic.
NOISY_COLUMNS = {
    "sine": (SINES, 13),
    "sine_of_epoch_hours": (np.sin(2 * np.pi * (STEPS + 480_000) / 24), 13),
    "small_sine": (1e-12 * SINES, 13),
    "large_sine": (1e4 * SINES, 13),
    "sine_cast_to_float32": (SINES.astype(np.float32), 13),
    "sine_computed_in_float32": (np.sin(np.float32(np.pi / 12) * np.float32(STEPS % 24)), 13),
    "mixed_precision": (np.concatenate([TENTHS, TENTHS.astype(np.float32)]), 10),
    "difference": (TENTHS + STEPS / 7 - STEPS / 7, 10),
    "constant": (SINES**2 + np.cos(2 * np.pi * STEPS / 24) ** 2, 1),
}
DISTINCT_VALUES = {
    "large_integers": np.append(0, 2.0**52 + np.arange(50)),
    "epoch_seconds": np.append(0, 1.7e9 + np.arange(50)),
    "epoch_seconds_with_milliseconds": np.append(0, 1.7e9 + np.arange(5) / 1e3),
    "epoch_seconds_with_microseconds": 1.7e9 + np.arange(50) / 1e6,
    "coordinates": np.append(0, 37.5 + np.arange(1, 20) * 1e-7),
    "tiny": np.arange(50) * 1e-300,
    "tiny_with_sentinel": np.append(-999, np.arange(100) * 1e-12),
    "powers_of_ten": 10.0 ** np.arange(-100, 100),
    "outlier": np.array([0.1, 0.2, 0.3, 1e30]),
    "beyond_float32": np.array([-1e300, -0.5, 0.5, 1e300]),
}


def find_thresholds(values):
    return compute_bin_thresholds(values[:, None], None, 255, min_rows_per_bin=1).values


@pytest.mark.parametrize("name", NOISY_COLUMNS)
def test_values_that_differ_by_rounding_share_a_bin(name):
    values, expected_count = NOISY_COLUMNS[name]
    assert len(np.unique(values)) > expected_count
    assert len(find_thresholds(values)) == expected_count
    sparse_column = sparse.csc_array(values[:, None])
    assert len(compute_bin_thresholds(sparse_column, None, 255, 1).values) == expected_count
    assert len(compute_quantile_boundaries(np.sort(values), 200)) == expected_count - 1


@pytest.mark.parametrize("name", DISTINCT_VALUES)
def test_small_real_differences_stay_distinct(name):
    values = DISTINCT_VALUES[name]
    expected_bins = np.arange(len(values))
    bins = find_thresholds(values).searchsorted(values, "right") - 1
    np.testing.assert_array_equal(bins, expected_bins)
    boundaries = compute_quantile_boundaries(values, 1000)
    np.testing.assert_array_equal(boundaries.searchsorted(values), expected_bins)


def test_float32_rounding_never_changes_the_bin():
    rng = np.random.default_rng(0)
    for values in (rng.normal(5, 1, 100_000), np.arange(-99, 99, 2) / 10, np.array([-np.inf, 0.7])):
        thresholds = find_thresholds(values)
        perturbed_thresholds = thresholds[1:, None] * (1 + rng.normal(0, 1e-7, 20))
        inputs = np.concatenate([values, perturbed_thresholds.ravel(), np.arange(-100, 100) / 10])
        np.testing.assert_array_equal(
            thresholds.searchsorted(inputs.astype(np.float32), "right"),
            thresholds.searchsorted(inputs, "right"),
        )


def test_model_predicts_the_same_for_float32_and_for_reduced_angles():
    def build_features(hours):
        return np.column_stack([np.sin(hours * np.pi / 12), np.cos(hours * np.pi / 12)])

    X, y = build_features(STEPS), 5.0 * (STEPS % 24 == 4) + STEPS / 2400
    model = qw.QuickwoodRegressor(preset="lightgbm", n_jobs=1).fit(X, y)
    np.testing.assert_array_equal(model.predict(X.astype(np.float32)), model.predict(X))
    np.testing.assert_array_equal(model.predict(build_features(STEPS % 24)), model.predict(X))
