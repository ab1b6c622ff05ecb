"""Binning and condition masks at the boundaries of their search trees and nibble tables."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from quickwood.boosting import Booster
from quickwood.tree.buffer import CATEGORY_SET_BYTES
from quickwood.tree.ensemble import TreeEnsemble


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_threshold_count_and_missing_direction_match_reference(dtype):
    """Each feature has a stump for both missing directions of each of its thresholds."""
    rng = np.random.default_rng(0)
    threshold_counts = [1, 2, 3, 15, 16, 31, 32, 63, 64, 127, 128, 253, 254, 255]
    thresholds = [rng.normal(size=count) for count in threshold_counts]
    thresholds[1][0] = -np.inf
    stump_count = 2 * sum(threshold_counts)
    trees = TreeEnsemble(
        split_counts=np.ones(stump_count, np.int32),
        first_output=np.zeros(stump_count, np.int32),
        leaf=np.zeros(stump_count, np.int32),
        feature=np.arange(len(thresholds), dtype=np.int32).repeat(threshold_counts).repeat(2),
        threshold=np.concatenate(thresholds).repeat(2),
        missing_right=np.arange(stump_count) % 2 == 1,
        gain=np.zeros(stump_count, np.float32),
        category_sets=np.zeros((0, CATEGORY_SET_BYTES), np.uint8),
        values=rng.normal(size=(2 * stump_count, 1)),
        leaf_row_counts=np.ones(2 * stump_count, np.int64),
    )
    booster = Booster(trees, np.zeros(1), "identity", len(thresholds))
    special_values = [np.nan, np.inf, -np.inf]
    columns = []
    for values in thresholds:
        rounded = values.astype(dtype)
        neighbors = [rounded, np.nextafter(rounded, dtype(-9)), special_values]
        columns.append(rng.choice(np.concatenate(neighbors), 1031).astype(dtype))
    X = np.array(columns).T
    expected = np.zeros(len(X))
    for stump, (left_value, right_value) in enumerate(trees.values.reshape(-1, 2)):
        column = X[:, trees.feature[stump]].astype(np.float64)
        is_missing_right = np.isnan(column) & trees.missing_right[stump]
        goes_right = (column >= trees.threshold[stump]) | is_missing_right
        expected += np.where(goes_right, right_value, left_value)
    for matrix in (columns, X, np.ascontiguousarray(X)):
        assert_array_equal(booster.predict_raw(matrix), expected)
