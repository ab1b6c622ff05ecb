"""Whole trees from `train_booster`, against an exhaustive search in NumPy."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quickwood.backends.cpu.learner.histogram import pool
from quickwood.boosting import BoostingParams, Dataset, train_booster
from quickwood.core.execution import ExecutionContext


def generate_data(seed, row_count=400):
    """Return features with missing values, gradients and hessians."""
    rng = np.random.default_rng(seed)
    X = np.floor(rng.random((row_count, 5)) * [2, 5, 9, 40, 200])
    X[:, 1:4][rng.random((row_count, 3)) < 0.15] = np.nan
    signal = np.nan_to_num(X, nan=3) / [1, 3, 5, 20, 100]
    gradients = np.sin(3 * signal).sum(axis=1) + signal[:, 0] * signal[:, 3]
    gradients += rng.normal(size=row_count)
    # Multiples of 1/64 are quantized exactly, so the oracle has the same numbers.
    return X, np.round(gradients * 64) / 64 - 2, rng.integers(16, 128, row_count) / 64


def train_single_tree(X, gradients, hessians, **options):
    """Return a booster of one tree for these gradients, and its parameters."""
    options = {"min_samples_leaf": 1, "min_samples_bin": 1, "max_leaves": None} | options
    params = BoostingParams(
        loss=lambda *_: (gradients, hessians), n_estimators=1, learning_rate=1, **options
    )
    return train_booster(params, Dataset(X, gradients)), params


def compute_value_and_score(gradients, hessians, params):
    """Return the optimal leaf value, and twice its reduction of the objective."""
    gradient_sum, hessian_sum = gradients.sum(), hessians.sum() + params.reg_lambda
    max_value, l1 = params.max_delta_step or np.inf, params.reg_alpha
    value = -np.sign(gradient_sum) * max(abs(gradient_sum) - l1, 0) / hessian_sum
    value = np.clip(value, -max_value, max_value)
    return value, -(2 * gradient_sum * value + hessian_sum * value**2 + 2 * l1 * abs(value))


def compute_gain(leaf_mask, right_mask, gradients, hessians, params):
    """Return the gain of a split of the rows in `leaf_mask`, or 0 if it violates a limit."""
    sides = (leaf_mask & ~right_mask, leaf_mask & right_mask)
    if any(
        side.sum() < params.min_samples_leaf or hessians[side].sum() < params.min_child_weight
        for side in sides
    ):
        return 0
    left_score, right_score, parent_score = (
        compute_value_and_score(gradients[mask], hessians[mask], params)[1]
        for mask in (*sides, leaf_mask)
    )
    return left_score + right_score - parent_score


def enumerate_cuts(X):
    """Yield the mask of the right side for every feature, threshold and missing-value side."""
    for column in X.T:
        for value in np.unique(column[~np.isnan(column)]):
            yield column >= value
            if np.isnan(column).any():
                yield ~(column < value)


def replay_splits(trees, X):
    """Yield each split's leaf, every row's leaf before the split, and its right-side mask."""
    row_leaves = np.zeros(len(X), int)
    for split, leaf in enumerate(trees.leaf):
        column = X[:, trees.feature[split]]
        right_mask = np.where(
            np.isnan(column), trees.missing_right[split], column >= trees.threshold[split]
        )
        yield leaf, row_leaves.copy(), right_mask
        row_leaves[(row_leaves == leaf) & right_mask] = split + 1


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.integers(0, 10_000),
    st.fixed_dictionaries(
        {
            "reg_lambda": st.sampled_from([0, 5]),
            "reg_alpha": st.sampled_from([0, 4]),
            "max_delta_step": st.sampled_from([None, 0.8]),
            "min_samples_leaf": st.sampled_from([1, 25]),
            "min_child_weight": st.sampled_from([0, 30]),
            "min_split_gain": st.sampled_from([0, 10]),
        }
    ),
)
def test_every_split_is_optimal_and_no_leaf_has_a_valid_split(seed, options):
    X, gradients, hessians = generate_data(seed)
    booster, params = train_single_tree(
        X, gradients, hessians, growth="depthwise", max_depth=3, **options
    )
    trees, cuts, depths = booster.trees, list(enumerate_cuts(X)), [0]

    def compute_best_gain(leaf_mask):
        return max(compute_gain(leaf_mask, cut, gradients, hessians, params) for cut in cuts)

    for step, saved_gain in zip(replay_splits(trees, X), trees.gain, strict=True):
        leaf, row_leaves, right_mask = step
        best_gain = compute_best_gain(row_leaves == leaf)
        actual_gain = compute_gain(row_leaves == leaf, right_mask, gradients, hessians, params)
        assert actual_gain == pytest.approx(best_gain, 1e-4)
        assert saved_gain == pytest.approx(best_gain, 1e-3)
        assert best_gain > params.min_split_gain
        depths[leaf] += 1
        depths.append(depths[leaf])

    final_leaves = booster.predict_leaves(X)[:, 0]
    for leaf, value in enumerate(trees.values[:, 0]):
        mask = final_leaves == leaf
        expected_value, _ = compute_value_and_score(gradients[mask], hessians[mask], params)
        assert value == pytest.approx(expected_value)
        assert mask.sum() == trees.leaf_row_counts[leaf]
        if depths[leaf] < 3:
            assert compute_best_gain(mask) < params.min_split_gain + 0.01
    assert max(depths) <= 3


@pytest.mark.parametrize("seed", range(3))
def test_a_symmetric_level_has_the_split_with_the_largest_total_gain(seed):
    X, gradients, hessians = generate_data(seed)
    booster, params = train_single_tree(
        X, gradients, hessians, growth="symmetric", max_depth=3, reg_lambda=2
    )

    def compute_level_gain(row_leaves, cut):
        return sum(
            compute_gain(row_leaves == leaf, cut, gradients, hessians, params)
            for leaf in set(row_leaves)
        )

    steps = list(replay_splits(booster.trees, X))
    for level_start in (0, 1, 3):
        _, row_leaves, right_mask = steps[level_start]
        best_gain = max(compute_level_gain(row_leaves, cut) for cut in enumerate_cuts(X))
        assert compute_level_gain(row_leaves, right_mask) == pytest.approx(best_gain, 1e-4)
        level_steps = steps[level_start : 2 * level_start + 1]
        assert all((mask == right_mask).all() for _, _, mask in level_steps)


@pytest.mark.parametrize("seed", range(3))
def test_batched_leafwise_growth_gains_nearly_as_much_as_best_first_growth(seed):
    data = generate_data(seed, row_count=3000)
    full_tree = train_single_tree(*data, min_samples_leaf=10)[0].trees
    children, parent_of_leaf = {-1: []}, {0: -1}
    for split, leaf in enumerate(full_tree.leaf):
        children[parent_of_leaf[leaf]].append(split)
        children[split] = []
        parent_of_leaf[leaf] = parent_of_leaf[split + 1] = split
    frontier, expected_gain = children[-1], 0
    for _ in range(30):
        frontier.sort(key=full_tree.gain.__getitem__)
        expected_gain += full_tree.gain[frontier[-1]]
        frontier += children[frontier.pop()]
    tree = train_single_tree(*data, min_samples_leaf=10, max_leaves=31)[0].trees
    assert len(tree.leaf) == 30
    assert tree.gain.sum() == pytest.approx(expected_gain, 0.01)


@pytest.mark.parametrize("category_count", [3, 9])
def test_a_categorical_split_is_optimal_and_sends_unseen_values_right(category_count):
    _, gradients, hessians = generate_data(category_count, row_count=900)
    codes = np.arange(900) % category_count
    gradients = gradients + np.random.default_rng(0).integers(-2, 3, category_count)[codes]
    X, all_rows = codes[:, None] * 1.0, np.ones(900, bool)
    unregularized = {"cat_smooth": 0, "cat_l2": 0, "min_samples_category": 0}
    booster, params = train_single_tree(
        X, gradients, hessians, max_leaves=2, categorical=[0], **unregularized
    )
    best_gain = max(
        compute_gain(all_rows, np.isin(codes, subset), gradients, hessians, params)
        for size in range(1, category_count)
        for subset in combinations(range(category_count), size)
    )
    right_mask = booster.predict_leaves(X)[:, 0] == 1
    actual_gain = compute_gain(all_rows, right_mask, gradients, hessians, params)
    assert actual_gain == pytest.approx(best_gain)
    unseen = np.array([[np.nan], [category_count], [200.0]])
    assert booster.predict_leaves(unseen).ravel().tolist() == [1, 1, 1]


def test_min_samples_leaf_is_exact_with_uneven_weights():
    rng = np.random.default_rng(0)
    X, weight = rng.normal(size=(40_000, 4)), 10 ** rng.uniform(-3, 3, 40_000)
    params = BoostingParams(n_estimators=3, max_leaves=200, min_samples_leaf=37)
    dataset = Dataset(X, rng.normal(size=40_000), weight)
    leaves = train_booster(params, dataset, context=ExecutionContext(2)).predict_leaves(X)
    assert min(np.bincount(column).min() for column in leaves.T) == 37


def test_histogram_eviction_does_not_change_the_tree(monkeypatch):
    X, gradients, hessians = generate_data(0, row_count=30_000)
    options = {"growth": "depthwise", "max_depth": 7, "min_samples_leaf": 200}
    expected = train_single_tree(X, gradients, hessians, **options)[0].predict(X)
    monkeypatch.setattr(pool, "MAX_POOL_BYTES", 1)
    actual = train_single_tree(X, gradients, hessians, **options)[0].predict(X)
    np.testing.assert_array_equal(actual, expected)


def test_a_split_of_missing_from_present_values_converts_to_a_threshold():
    rng = np.random.default_rng(0)
    params = BoostingParams(n_estimators=1, learning_rate=1, max_leaves=2)
    for _ in range(30):
        X = np.where(rng.random((200, 2)) < 0.3, np.nan, rng.normal(size=(200, 2)))
        y = np.isnan(X[:, 0]) + rng.normal(0, 0.1, 200)
        stump = train_booster(params, Dataset(X, y))
        np.testing.assert_allclose(stump.predict_raw(X), np.isnan(X[:, 0]), atol=0.05)


@pytest.mark.parametrize("growth", ["leafwise", "symmetric"])
def test_random_thresholds_route_missing_values_as_in_training(growth):
    params = BoostingParams(growth=growth, min_samples_leaf=1, random_thresholds=True)
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X = np.where(rng.random((30, 1)) < 0.2, np.nan, rng.normal(size=(30, 1)))
        y = rng.normal(size=30)
        dataset = Dataset(X, y)
        booster = train_booster(params, dataset, dataset)
        squared_error = np.mean((booster.predict(X) - y) ** 2)
        assert squared_error == pytest.approx(booster.eval_history["validation"][-1])


def test_a_bundled_constant_feature_sums_all_rows():
    is_missing = np.arange(400) % 2 == 0
    X = np.column_stack([np.full(400, 5.0), np.where(is_missing, np.nan, 1.0)])
    # The minimum gain comes from the first feature's sums. Half of the rows would make it too high.
    gradients, hessians = np.where(is_missing, 1.0, -1.0), np.where(is_missing, 2e-7, 1)
    booster, _ = train_single_tree(X, gradients, hessians, max_leaves=2, min_child_weight=0)
    assert booster.trees.feature.tolist() == [1]
