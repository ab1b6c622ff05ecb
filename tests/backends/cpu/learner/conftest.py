"""Fixtures that construct and call one stage of the tree learner without the others."""

import ctypes
import math
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

from quickwood.backends.cpu.bins.column_matrix import build_column_matrix
from quickwood.backends.cpu.bins.row_matrix import build_row_matrix
from quickwood.backends.cpu.gradient_buffer import GradientBuffer, compute_block_stats
from quickwood.backends.cpu.learner.records import get_hessian_bits
from quickwood.backends.params import GrowthStrategy, TreeParams
from quickwood.binning.thresholds import compute_bin_thresholds
from quickwood.jit.compiler import NativeFunction
from quickwood.jit.structs import Struct
from quickwood.jit.thread_pool import ThreadPool


@pytest.fixture(scope="session")
def call_compiled():
    """Call a native or inline function with structs, arrays and numbers."""
    compile_function = cache(NativeFunction)

    def call_function(function, *arguments):
        if not isinstance(function, NativeFunction):
            function = compile_function(function)
        assert len(arguments) == len(function.parameter_types)
        values = []
        for argument in arguments:
            if isinstance(argument, Struct):
                values.append(ctypes.c_int64(argument.address))
            elif isinstance(argument, np.ndarray):  # a span is an address and a length
                values += [ctypes.c_int64(argument.ctypes.data), ctypes.c_int64(argument.size)]
            elif isinstance(argument, float):
                values.append(ctypes.c_double(argument))
            else:
                values.append(ctypes.c_int64(int(argument)))
        ctypes.CFUNCTYPE(None, *map(type, values))(function.address)(*values)

    return call_function


@pytest.fixture(scope="session")
def make_params():
    """Create `TreeParams` without penalties, sampling or constraints, except as overridden."""

    def create_params(feature_count=1, **overrides):
        defaults = {
            "growth": GrowthStrategy.LEAFWISE,
            "max_leaves": 31,
            "max_depth": 31,
            "min_samples_leaf": 1,
            "min_child_weight": 0.0,
            "min_split_gain": 0.0,
            "l1": 0.0,
            "l2": 0.0,
            "max_delta_step": math.inf,
            "monotone_constraints": np.zeros(feature_count, np.int32),
            "interaction_groups": np.zeros((feature_count, 0), np.int64),
            "features_per_tree": feature_count,
            "colsample_bynode": 1.0,
            "random_strength": 0.0,
            "random_thresholds": False,
            "is_categorical": np.zeros(feature_count, np.uint8),
            "cat_smooth": 0.0,
            "cat_l2": 0.0,
            "max_cat_threshold": 32,
            "min_samples_category": 0,
            "max_cat_to_onehot": 4,
        }
        return TreeParams(**defaults | overrides)

    return create_params


@pytest.fixture(scope="session")
def make_bins():
    """Bin a matrix: `.rows` and `.columns` are the bin matrices, `.values` a plain 2-D array."""

    def bin_matrix(matrix, categorical=(), thresholds=None):
        pool = ThreadPool(1)
        if thresholds is None:
            thresholds = compute_bin_thresholds(matrix, None, 255, 1, categorical)
        columns = build_column_matrix(matrix, thresholds, pool)
        values = np.tile(columns.default_bins.astype(int), (matrix.shape[0], 1))
        for feature in range(matrix.shape[1]):
            entry_rows, entry_bins = columns.get_entries(feature)
            values[entry_rows, feature] = entry_bins
        rows = build_row_matrix(columns, thresholds, matrix.shape[0], pool)
        return SimpleNamespace(rows=rows, columns=columns, values=values, thresholds=thresholds)

    return bin_matrix


@pytest.fixture(scope="session")
def mixed_bins(make_bins):
    """Bins of 5,000 rows, with features of every encoding and both dense and sparse columns."""
    rng, row_count = np.random.default_rng(0), 5000
    continuous = rng.normal(size=(row_count, 6))
    continuous[rng.random(continuous.shape) < 0.1] = np.nan
    low_cardinality = rng.integers(0, [2, 3, 4, 5], (row_count, 4))
    one_hot = rng.integers(0, 20, (row_count, 1)) == np.arange(20)
    rare = rng.integers(1, 30, (row_count, 40)) * (rng.random((row_count, 40)) < 0.03)
    return make_bins(sparse.csc_array(np.hstack([continuous, low_cardinality, one_hot, rare])))


@pytest.fixture(scope="session")
def make_gradient_buffer():
    """Create a buffer with up-to-date statistics from arrays of shape ([outputs,] row_count)."""

    def create_buffer(gradients, hessians, first_row=0, total_row_count=None):
        output_count, row_count = np.atleast_2d(gradients).shape
        buffer = GradientBuffer(row_count, output_count, first_row, total_row_count or row_count)
        buffer.gradients.reshape(output_count, -1)[:, :row_count] = gradients
        buffer.hessians.reshape(output_count, -1)[:, :row_count] = hessians
        ThreadPool(1).run_parallel(compute_block_stats, buffer, buffer.block_count)
        return buffer

    return create_buffer


@pytest.fixture(scope="session")
def pack_gradients():
    """Pack integer gradients and hessians as the quantizer does."""

    def pack_rows(gradients, hessians, count_bits):
        return (((gradients << get_hessian_bits(count_bits)) + hessians) << count_bits) + 1

    return pack_rows


@pytest.fixture(scope="session")
def reference_histogram():
    """Compute a whole histogram in the layout of `bins.rows`, with `np.bincount`."""

    def compute_histogram(bins, rows, gradients, hessians):
        planes = []
        for feature in bins.rows.features:  # consecutive in the histogram
            row_bins = bins.values[rows, feature["index"]]
            for weights in (gradients[rows], hessians[rows], None):
                planes.append(np.bincount(row_bins, weights, feature["padded_bin_count"]).cumsum())
        return np.concatenate(planes).astype(np.int32)

    return compute_histogram
