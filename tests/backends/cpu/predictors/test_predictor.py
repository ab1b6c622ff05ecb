"""Every scoring strategy against a NumPy reference implementation."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from quickwood import InputError
from quickwood.backends.cpu.predictors import leaf_accumulation
from quickwood.backends.cpu.predictors.binned_ensemble import BinnedEnsemble
from quickwood.backends.cpu.predictors.strategies import (
    BitvectorStrategy,
    RowByRowStrategy,
    TreeByTreeStrategy,
    create_strategies,
)
from quickwood.boosting import Booster, BoostingParams, Dataset, train_booster
from quickwood.core.execution import ExecutionContext
from quickwood.estimators.auto.segments import join_boosters
from quickwood.estimators.root_split import RootSplit
from quickwood.jit.intrinsics import has_cpu_feature
from quickwood.tree.slicing import slice_trees

TREE_CONFIGS = {
    "leafwise": {},
    "categorical": {"categorical": [0]},
    "deep": {"max_leaves": 900, "min_samples_leaf": 1, "categorical": [0]},
    "symmetric": {"growth": "symmetric", "max_leaves": 64, "min_samples_leaf": 1},
    "deep symmetric": {"growth": "symmetric", "max_leaves": 512, "min_samples_leaf": 1},
    "multiclass": {"loss": "log_loss", "classes": 3},
    "256 leaves": {"max_leaves": 256, "min_samples_leaf": 1},
    "129 leaves": {"max_leaves": 129, "min_samples_leaf": 1},
    "stumps": {"max_leaves": 2},
    "vector leaves": {"loss": "log_loss", "classes": 3, "vector_leaves": True},
    "wide vector leaves": {"loss": "log_loss", "classes": 11, "vector_leaves": True},
}


def compute_reference_margins(booster, X):
    """Apply the splits of each tree in order, as `TreeEnsemble` defines them."""
    trees = booster.trees
    margins = np.tile(booster.base_score, (len(X), 1))
    category_sets = iter(np.unpackbits(trees.category_sets, axis=1, bitorder="little").astype(bool))
    for tree, first_output in enumerate(trees.first_output):
        leaves = np.zeros(len(X), int)
        for new_leaf, split in enumerate(range(*trees.split_offsets[tree : tree + 2]), 1):
            column = X[:, trees.feature[split]].astype(float)
            threshold = trees.threshold[split]
            if np.isnan(threshold):
                goes_right = next(category_sets)[np.nan_to_num(column + 1).astype(int)]
            else:
                missing_right = trees.missing_right[split]
                goes_right = np.where(np.isnan(column), missing_right, column >= threshold)
            leaves[(leaves == trees.leaf[split]) & goes_right] = new_leaf
        values = trees.values[trees.leaf_offsets[tree] + leaves]
        margins[:, first_output : first_output + trees.values_per_leaf] += values
    return margins.squeeze(axis=1) if booster.output_count == 1 else margins


def generate_dataset(seed, row_count=3000):
    """Return X and y. Column 0 is categorical, 0 to 2 have NaN, and 4 and 5 are mostly zero."""
    rng = np.random.default_rng(seed)
    densities = [1, 1, 1, 1, 0.1, 0.02]
    X = rng.normal(size=(row_count, 6)) * (rng.random((row_count, 6)) < densities)
    X[:, 0] = rng.integers(12, size=row_count)
    y = np.sin(X[:, 0] * 2) + X[:, 1] * X[:, 2] + 3 * X[:, 4] - 5 * X[:, 5]
    X[:, :3][rng.random((row_count, 3)) < 0.1] = np.nan
    return X, y


def fit_booster(X, y, **params):
    return train_booster(BoostingParams(**params), Dataset(X, y))


@pytest.mark.parametrize("config", TREE_CONFIGS.values(), ids=TREE_CONFIGS)
def test_predict_raw_matches_reference_for_every_input_format(config):
    X, y = generate_dataset(0)
    if "classes" in config:
        y = np.argsort(np.argsort(y)) * config["classes"] // len(y)
    booster = fit_booster(X, y, n_estimators=11, **config)
    # Put test values exactly on the thresholds of the numerical features.
    X = generate_dataset(1, row_count=9001)[0]
    is_numerical = ~np.isnan(booster.trees.threshold) & (booster.trees.feature > 0)
    features = booster.trees.feature[is_numerical]
    X[np.arange(len(features)) % len(X), features] = booster.trees.threshold[is_numerical]
    expected = compute_reference_margins(booster, X)

    for matrix in (X, np.asfortranarray(X), list(X.T), sparse.csr_array(X), sparse.csc_matrix(X)):
        assert_array_equal(booster.predict_raw(matrix, ExecutionContext(2)), expected)
    for row_count in (0, 1, 2, 70, 513):
        assert_array_equal(booster.predict_raw(X[:row_count]), expected[:row_count])
        assert_array_equal(booster.predict_raw(list(X[:row_count].T)), expected[:row_count])
        rows = slice(row_count, 2 * row_count)
        for to_sparse in (sparse.csr_array, sparse.csc_array):
            assert_array_equal(booster.predict_raw(to_sparse(X[rows])), expected[rows])
    X_float32 = X.astype(np.float32)[::-1]
    assert_array_equal(
        booster.predict_raw(X_float32), compute_reference_margins(booster, X_float32)
    )
    assert_array_equal(pickle.loads(pickle.dumps(booster)).predict_raw(X), expected)
    assert_allclose(list(booster.staged_predict_raw(X))[-1], expected)


@pytest.mark.parametrize("config_name", ["deep", "deep symmetric", "multiclass", "stumps"])
@pytest.mark.parametrize("max_leaf_count", [12, 256])
def test_slices_add_up_to_their_trees(config_name, max_leaf_count):
    X, y = generate_dataset(0)
    config = TREE_CONFIGS[config_name]
    booster = fit_booster(
        X, np.digitize(y, [0, 1]) if "classes" in config else y, n_estimators=3, **config
    )
    trees = slice_trees(booster.trees, max_leaf_count)
    if max_leaf_count == 12 and config_name != "stumps":
        assert trees is None  # too deep
        return
    trees.validate_fields()
    assert trees.split_counts.max() < max_leaf_count
    expected = compute_reference_margins(booster, X)
    assert_array_equal(compute_reference_margins(replace(booster, trees=trees), X), expected)


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_few_rows_of_wide_matrix_match_reference(to_matrix):
    X, y = generate_dataset(0)
    booster = fit_booster(X, y, n_estimators=3, **TREE_CONFIGS["256 leaves"])
    # With this many columns, the input buffer for small batches holds only one row.
    wide_booster = replace(booster, feature_count=40_000)
    X_wide = np.pad(X[:3], ((0, 0), (0, 40_000 - X.shape[1])))
    expected = compute_reference_margins(booster, X[:3])
    assert_array_equal(wide_booster.predict_raw(to_matrix(X_wide)), expected)


@pytest.mark.parametrize(
    ("config_name", "row_count", "needs_leaves", "expected_strategy"),
    [
        ("leafwise", 1, False, RowByRowStrategy),
        ("leafwise", 100, False, BitvectorStrategy),
        ("leafwise", 1, True, TreeByTreeStrategy),
        ("deep", 100, False, TreeByTreeStrategy),
    ],
)
def test_first_compatible_strategy_depends_on_request_and_tree_size(
    config_name, row_count, needs_leaves, expected_strategy
):
    booster = fit_booster(*generate_dataset(0), n_estimators=2, **TREE_CONFIGS[config_name])
    strategies = create_strategies(BinnedEnsemble.from_ensemble(booster.trees), booster.base_score)
    compatible = [
        strategy for strategy in strategies if strategy.is_compatible(row_count, needs_leaves)
    ]
    assert isinstance(compatible[0], expected_strategy)


@pytest.mark.parametrize("config_name", ["leafwise", "symmetric", "stumps", "129 leaves"])
@pytest.mark.parametrize("uses_vbmi", [False, has_cpu_feature("avx512vbmi")])
def test_trees_with_zero_leaf_at_root_match_reference(config_name, uses_vbmi, monkeypatch):
    monkeypatch.setattr(leaf_accumulation, "has_cpu_feature", lambda _: uses_vbmi)
    X, y = generate_dataset(0)
    boosters = [
        fit_booster(X, target, n_estimators=9, **TREE_CONFIGS[config_name]) for target in (y, -y)
    ]
    # Every tree gets a root split on feature 3 at 0, with a zero leaf on one side.
    booster = join_boosters(*boosters, RootSplit(3, 0.0, selects_right=True), pair_trees=False)
    for matrix in (X, X[np.argsort(X[:, 3])], X[X[:, 3] > 0][:70], X[X[:, 3] < 0][:70]):
        assert_array_equal(booster.predict_raw(matrix), compute_reference_margins(booster, matrix))


def test_summed_booster_supports_more_than_255_thresholds_per_feature():
    datasets = [generate_dataset(seed) for seed in range(4)]
    boosters = [fit_booster(X[:, 1:2], y, n_estimators=40) for X, y in datasets]
    summed = Booster.sum_boosters(boosters)
    assert len(np.unique(summed.trees.threshold)) > 300
    X = datasets[0][0][:, 1:2]
    expected = sum(booster.predict(X) for booster in boosters)
    assert_allclose(summed.predict(X), expected, atol=1e-12)


@pytest.mark.parametrize("field", ["leaf", "feature", "first_output", "split_counts"])
@pytest.mark.parametrize("value", [-1, 1000])
def test_validation_rejects_out_of_range_index(field, value):
    booster = fit_booster(*generate_dataset(0), n_estimators=2)
    corrupted = getattr(booster.trees, field).copy()
    corrupted[1] = value
    trees = replace(booster.trees, **{field: corrupted})
    with pytest.raises(InputError):
        trees.validate_fields()
        replace(booster, trees=trees).validate_fields()
