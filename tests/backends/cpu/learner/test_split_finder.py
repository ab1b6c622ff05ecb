"""SplitFinder, on histograms from NumPy, against an exhaustive search over rows."""

from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest

from quickwood.backends.cpu.learner.records import (
    EXCLUDED,
    FALLBACK,
    LEAF_INFO_DTYPE,
    ON_DEMAND_SLOT,
    ROW_RANGE_DTYPE,
    SELECTED,
    LeafInfoSpan,
)
from quickwood.backends.cpu.learner.split.criterion import set_units
from quickwood.backends.cpu.learner.split.finder import SplitFinder, select_best_split
from quickwood.backends.cpu.learner.split.on_demand import OnDemandHistograms
from quickwood.backends.cpu.learner.split.search import find_split
from quickwood.backends.params import GrowthStrategy
from quickwood.jit.compiler import NativeFunction

ROW_COUNT, FEATURE_COUNT = 300, 40  # two feature blocks


@NativeFunction
def reduce_candidates(finder: SplitFinder, leaves: LeafInfoSpan) -> None:
    select_best_split(finder, leaves[0], 0)


def create_gradients(seed, signal):
    """Return integer gradients that follow `signal`, and integer hessians."""
    rng = np.random.default_rng(seed)
    gradients = 100 * (signal - signal.mean()) / signal.std() + rng.normal(0, 100, len(signal))
    return gradients.astype(int), rng.integers(50, 150, len(signal))


def compute_value_and_score(gradients, hessians, params):
    gradient_sum, hessian_sum = gradients.sum(), hessians.sum() + params.l2
    value = -np.sign(gradient_sum) * max(abs(gradient_sum) - params.l1, 0) / hessian_sum
    value = np.clip(value, -params.max_delta_step, params.max_delta_step)
    return value, -(2 * gradient_sum * value + hessian_sum * value**2 + 2 * params.l1 * abs(value))


def compute_gain(data, rows, is_right, params, direction=0):
    """Return the gain of moving the `rows` where `is_right` to a new leaf, or 0 if invalid."""
    sides = (rows[~is_right[rows]], rows[is_right[rows]])
    if any(
        len(side) < params.min_samples_leaf or data.hessians[side].sum() < params.min_child_weight
        for side in sides
    ):
        return 0
    (left_value, left_score), (right_value, right_score), (_, parent_score) = (
        compute_value_and_score(data.gradients[side], data.hessians[side], params)
        for side in (*sides, rows)
    )
    is_monotone = (right_value - left_value) * direction >= 0
    return left_score + right_score - parent_score if is_monotone else 0


def compute_right_mask(bins, last_left_bin, missing_right):
    return np.where(bins == 0, bool(missing_right), bins > last_left_bin)


def enumerate_cuts(bins):
    for last_left_bin in range(bins.max()):
        for missing_right in range(2 if (bins == 0).any() else 1):
            yield compute_right_mask(bins, last_left_bin, missing_right)


@pytest.fixture(scope="module")
def data(make_bins):
    rng = np.random.default_rng(0)
    matrix = np.floor(rng.random((ROW_COUNT, FEATURE_COUNT)) * 20)
    matrix[:, -1] = rng.random(ROW_COUNT)
    matrix[:, ::2][rng.random((ROW_COUNT, FEATURE_COUNT // 2)) < 0.2] = np.nan
    bins = make_bins(matrix)
    assert len(bins.rows.blocks) == 2
    signal = np.nan_to_num(matrix[:, 4], nan=20) - matrix[:, 37] + 15 * matrix[:, -1]
    gradients, hessians = create_gradients(0, signal)
    return SimpleNamespace(bins=bins, gradients=gradients, hessians=hessians)


@pytest.fixture
def search_leaves(call_compiled, reference_histogram, pack_gradients):
    """Find the best common split of leaves, each given by its rows. Returns the finder."""

    def run_finder(data, leaf_rows, params, priorities=None, is_on_demand=False):
        bins = data.bins
        on_demand = None
        if is_on_demand:
            on_demand = OnDemandHistograms(bins.columns, len(bins.values), None, 1, 1)
        finder = SplitFinder(
            params, bins.rows.features, bins.rows.blocks, 1, False, 1, 1, on_demand
        )
        call_compiled(set_units, finder.criterion, 1.0, 1.0)
        if priorities is None:
            priorities = np.full(bins.values.shape[1], SELECTED, np.uint8)
        leaves = np.zeros(len(leaf_rows), LEAF_INFO_DTYPE)
        leaves["row_count"] = [len(rows) for rows in leaf_rows]
        leaves["upper_bound"] = min(params.max_delta_step, 1e30)
        leaves["lower_bound"] = -leaves["upper_bound"]
        leaves["slot"] = ON_DEMAND_SLOT if is_on_demand else np.arange(len(leaves))

        if is_on_demand:
            rows = leaf_rows[0].astype(np.int32)
            ranges = np.array([(0, len(rows))], ROW_RANGE_DTYPE)
            packed = pack_gradients(data.gradients, data.hessians, 10)
            call_compiled(on_demand.gather_rows, on_demand, rows, ranges, 1, packed, 10, 0)
            call_compiled(find_split, finder, leaves, on_demand.histograms, 0, 0, priorities, 0, 0)
        else:
            histograms = np.concatenate(
                [
                    reference_histogram(bins, rows, data.gradients, data.hessians)
                    for rows in leaf_rows
                ]
            )
            size = bins.rows.total_histogram_size
            for index, block_index in enumerate(finder.feature_ranges["block_index"]):
                block = histograms[bins.rows.blocks["histogram_offset"][block_index] :]
                call_compiled(find_split, finder, leaves, block, size, size, priorities, index, 0)
        call_compiled(reduce_candidates, finder, leaves)
        return finder

    return run_finder


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l2": 2000.0},
        {"l1": 3000.0},
        {"max_delta_step": 0.3},
        {"min_samples_leaf": 95},
        {"min_child_weight": 9500.0},
        {"monotone_constraints": np.ones(FEATURE_COUNT, np.int32)},
        {"monotone_constraints": -np.ones(FEATURE_COUNT, np.int32)},
    ],
)
def test_the_split_has_the_largest_gain_of_all_cuts(options, data, make_params, search_leaves):
    params = make_params(FEATURE_COUNT, **options)
    rows = np.random.default_rng(len(str(options))).permutation(ROW_COUNT)[:200]
    best = search_leaves(data, [rows], params).best_splits[0]
    direction = params.monotone_constraints[0]
    expected_gain = max(
        compute_gain(data, rows, is_right, params, direction)
        for bins in data.bins.values.T
        for is_right in enumerate_cuts(bins)
    )
    bins = data.bins.values[:, best["feature"]]
    is_right = compute_right_mask(bins, best["last_left_bin"], best["missing_right"])
    assert best["gain"] == pytest.approx(expected_gain, 1e-4)
    assert compute_gain(data, rows, is_right, params, direction) == pytest.approx(expected_gain)
    assert best["left_row_count"] == np.count_nonzero(~is_right[rows])


def test_a_level_split_has_the_largest_sum_of_gains(data, make_params, search_leaves):
    params = make_params(FEATURE_COUNT, growth=GrowthStrategy.SYMMETRIC, l2=100.0)
    leaf_rows = np.split(np.random.default_rng(0).permutation(ROW_COUNT), [1, 100])
    expected_gain = max(
        sum(compute_gain(data, rows, is_right, params) for rows in leaf_rows)
        for bins in data.bins.values.T
        for is_right in enumerate_cuts(bins)
    )
    best = search_leaves(data, leaf_rows, params).best_splits[0]
    assert best["gain"] == pytest.approx(expected_gain, 1e-4)


@pytest.mark.parametrize("row_count", [2, 5, 14, 15, 40, 200])
def test_on_demand_histograms_give_the_same_split(row_count, data, make_params, search_leaves):
    params = make_params(FEATURE_COUNT)
    fields = ["priority", "gain", "feature", "last_left_bin", "missing_right", "left_row_count"]
    for seed in range(5):
        rows = np.random.default_rng(seed).permutation(ROW_COUNT)[:row_count]
        expected = search_leaves(data, [rows], params).best_splits[0]
        actual = search_leaves(data, [rows], params, is_on_demand=True).best_splits[0]
        assert actual[fields] == expected[fields]


def test_a_gain_below_min_split_gain_gives_no_split(data, make_params, search_leaves):
    rows = [np.arange(ROW_COUNT)]
    gain = float(search_leaves(data, rows, make_params(FEATURE_COUNT)).best_splits[0]["gain"])
    for factor, expected in ((0.99, SELECTED), (1.01, 0)):
        params = make_params(FEATURE_COUNT, min_split_gain=factor * gain)
        assert search_leaves(data, rows, params).best_splits[0]["priority"] == expected


def test_fallback_features_are_used_only_if_no_selected_feature_splits(
    data, make_params, search_leaves
):
    params, rows = make_params(FEATURE_COUNT, colsample_bynode=0.5), [np.arange(ROW_COUNT)]
    priorities = np.full(FEATURE_COUNT, EXCLUDED, np.uint8)
    priorities[37] = FALLBACK  # informative
    assert search_leaves(data, rows, params, priorities).best_splits[0]["feature"] == 37
    priorities[1] = SELECTED  # noise
    assert search_leaves(data, rows, params, priorities).best_splits[0]["feature"] == 1


@pytest.mark.parametrize("category_count", [3, 9])  # one-vs-rest, and sorted
def test_a_categorical_split_has_the_largest_gain_of_all_subsets(
    category_count, make_bins, make_params, search_leaves
):
    rng = np.random.default_rng(category_count)
    codes, rows = rng.integers(0, category_count, ROW_COUNT), np.arange(ROW_COUNT)
    gradients, hessians = create_gradients(0, rng.normal(size=category_count)[codes])
    bins = make_bins(codes[:, None] * 1.0, categorical=[0])
    data = SimpleNamespace(bins=bins, gradients=gradients, hessians=hessians)
    params = make_params(is_categorical=np.ones(1, np.uint8))
    finder = search_leaves(data, [rows], params)
    expected_gain = max(
        compute_gain(data, rows, np.isin(codes, subset), params)
        for size in range(1, category_count)
        for subset in combinations(range(category_count), size)
    )
    is_right = np.unpackbits(finder.best_sets, bitorder="little")[bins.values[:, 0]] == 1
    assert compute_gain(data, rows, is_right, params) == pytest.approx(expected_gain)
    assert finder.best_splits[0]["left_row_count"] == np.count_nonzero(~is_right)
