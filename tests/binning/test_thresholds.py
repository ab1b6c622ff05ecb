"""Bin thresholds of dense and sparse matrices."""

import numpy as np
from scipy import sparse

from quickwood.binning.thresholds import MAX_SAMPLE_ROWS, compute_bin_thresholds


def compute_threshold_values(matrix, max_bins=255, weight=None):
    return compute_bin_thresholds(matrix, weight, max_bins, min_rows_per_bin=1).values


def test_thresholds_separate_all_values_of_low_cardinality_feature():
    values = np.array([-np.inf, -3, 0, 1e-8, 2.0**53, 2.0**53 + 2, np.inf])
    thresholds = compute_threshold_values(np.repeat(values, 5)[:, None])
    np.testing.assert_array_equal(thresholds.searchsorted(values, "right"), np.arange(1, 8))


def test_bins_have_equal_weight_apart_from_frequent_value():
    rng = np.random.default_rng(0)
    values = np.where(rng.random(20_000) < 0.5, 0.5, rng.random(20_000))
    weight = np.exp(4 * values)
    thresholds = compute_threshold_values(values[:, None], 32, weight)
    bin_weights = np.bincount(thresholds.searchsorted(values, "right"), weight)
    infrequent_weights = np.sort(bin_weights[1:])[:-1]
    assert len(infrequent_weights) >= 30
    assert infrequent_weights.max() < 1.6 * np.median(infrequent_weights)


def test_sampled_thresholds_are_equal_for_sparse_and_dense_input():
    rng = np.random.default_rng(0)
    row_count = MAX_SAMPLE_ROWS + 12_345
    matrix = rng.normal(size=(row_count, 2)) * (rng.random((row_count, 2)) < 0.3)
    weight = rng.integers(1, 4, row_count).astype(float)
    np.testing.assert_array_equal(
        compute_threshold_values(sparse.csr_array(matrix), weight=weight),
        compute_threshold_values(matrix, weight=weight),
    )
