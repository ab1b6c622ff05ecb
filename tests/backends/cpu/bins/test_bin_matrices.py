"""The column-major and row-major bin matrices."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse

from quickwood.backends.cpu.bins.column_matrix import build_column_matrix
from quickwood.backends.cpu.bins.row_matrix import (
    EXCLUSIVE_ENCODING,
    JOINT_ENCODING,
    SINGLE_ENCODING,
    build_row_matrix,
)
from quickwood.binning.thresholds import compute_bin_thresholds
from quickwood.jit.thread_pool import ThreadPool


def compute_thresholds(matrix, max_bins=255, **options):
    return compute_bin_thresholds(matrix, None, max_bins, min_rows_per_bin=1, **options)


def compute_reference_bins(values, thresholds):
    return np.where(np.isnan(values), 0, np.searchsorted(thresholds, values, side="right"))


def bin_first_column(matrix, thresholds):
    return build_column_matrix(matrix, thresholds, ThreadPool(1)).get_dense_column(0)


def bin_by_row(matrix, thresholds, rows_per_leaf):
    columns = build_column_matrix(matrix, thresholds, ThreadPool(1))
    return build_row_matrix(columns, thresholds, rows_per_leaf, ThreadPool(1))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    arrays(np.float64, st.tuples(st.integers(1, 300), st.just(1))),
    st.sampled_from([2, 17, 255]),
    st.sampled_from([np.float32, np.float64]),
)
def test_bin_index_equals_count_of_thresholds_at_or_below_value(matrix, max_bins, dtype):
    thresholds = compute_thresholds(matrix, max_bins)
    assert len(thresholds.values) <= max_bins
    assert (thresholds.values[1:] > thresholds.values[:-1]).all()
    with np.errstate(over="ignore"):
        values = np.concatenate([matrix[:, 0], thresholds.values]).astype(dtype)
        values = np.concatenate([values, np.nextafter(values, dtype(-np.inf))])
    np.testing.assert_array_equal(
        bin_first_column(values[:, None], thresholds),
        compute_reference_bins(values, thresholds.values),
    )


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64])
@pytest.mark.parametrize("max_bins", [16, 17, 255])
def test_integer_input_gets_same_bins_as_float_input(dtype, max_bins):
    matrix = np.random.default_rng(0).integers(np.iinfo(dtype).min, 1, (900, 2), dtype)
    thresholds = compute_thresholds(matrix, max_bins)
    expected = compute_reference_bins(matrix[:, 0], thresholds.values[: thresholds.offsets[1]])
    np.testing.assert_array_equal(bin_first_column(matrix, thresholds), expected)


def test_sparse_columns_below_min_entries_are_excluded():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(200, 300)) * (rng.random((200, 300)) < 0.05)
    matrix[rng.random(matrix.shape) < 0.01] = np.nan
    is_included = (matrix != 0).sum(axis=0) >= 12
    csr_matrix = sparse.csr_array(matrix)

    thresholds = compute_thresholds(csr_matrix, min_entries=12)
    np.testing.assert_array_equal(thresholds.counts > 0, is_included)
    expected = compute_thresholds(matrix[:, is_included])
    np.testing.assert_array_equal(thresholds.values, expected.values)
    features = bin_by_row(csr_matrix, thresholds, rows_per_leaf=50).features
    np.testing.assert_array_equal(np.sort(features["index"]), np.flatnonzero(is_included))


def test_one_hot_and_low_cardinality_features_share_bytes():
    rng = np.random.default_rng(0)
    one_hot = np.eye(40)[rng.integers(40, size=5000)]
    matrix = np.hstack([one_hot, rng.integers(4, size=(5000, 4)), rng.normal(size=(5000, 1))])
    row_matrix = bin_by_row(matrix, compute_thresholds(matrix), rows_per_leaf=1000)
    encodings = row_matrix.features["encoding"][np.argsort(row_matrix.features["index"])]
    expected = [EXCLUSIVE_ENCODING] * 40 + [JOINT_ENCODING] * 4 + [SINGLE_ENCODING]
    assert encodings.tolist() == expected
    assert row_matrix.blocks["byte_count"].sum() == 3
