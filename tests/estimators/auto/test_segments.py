"""Boosters that are joined by a root split, and their row counts."""

import numpy as np
import pytest

from quickwood.boosting import BoostingParams, Dataset, train_booster
from quickwood.estimators.auto.segments import join_boosters
from quickwood.estimators.root_split import RootSplit
from quickwood.explain.tree_shap import TreeShapExplainer


def train_boosters(class_count=0, vector_leaves=False):
    """Return a matrix whose feature 1 is below 60, and three boosters of different lengths."""
    rng = np.random.default_rng(0)
    matrix = np.column_stack([rng.integers(0, 6, 400), rng.uniform(0, 60, (400, 2))])
    return matrix, [
        train_booster(
            BoostingParams(
                loss="log_loss" if class_count else "squared_error",
                classes=class_count,
                n_estimators=round_count,
                vector_leaves=vector_leaves,
                categorical=[] if vector_leaves else [0],
            ),
            Dataset(matrix, rng.integers(0, 3, 400)),
        )
        for round_count in (5, 8, 3)
    ]


@pytest.mark.parametrize("pair_trees", [False, True])
@pytest.mark.parametrize(("class_count", "vector_leaves"), [(0, False), (3, False), (3, True)])
def test_each_row_is_scored_by_its_segment_and_counts_are_real(
    class_count, vector_leaves, pair_trees
):
    matrix, (default, first, second) = train_boosters(class_count, vector_leaves)
    joined_booster = join_boosters(default, first, RootSplit(1, 60, True), pair_trees=pair_trees)
    joined_booster = join_boosters(
        joined_booster, second, RootSplit(2, 0, False), pair_trees=pair_trees
    )
    trees = joined_booster.trees
    trees.validate_fields()
    assert joined_booster.round_count == (8 if pair_trees else 16)
    leaves = trees.leaf_offsets[:-1] + joined_booster.predict_leaves(matrix)
    expected_counts = np.bincount(leaves.ravel(), minlength=len(trees.values))
    np.testing.assert_array_equal(trees.leaf_row_counts, expected_counts)
    for booster, shift in (default, 0), (first, [0, 60, 0]), (second, [0, 30, -61]):
        rows = matrix + shift
        np.testing.assert_allclose(
            joined_booster.predict_raw(rows), booster.predict_raw(rows), atol=1e-6
        )


@pytest.mark.parametrize("pair_trees", [False, True])
def test_shap_values_use_the_rows_that_a_segment_was_fitted_on(pair_trees):
    matrix = np.column_stack([np.arange(400) % 20 == 0, np.zeros(400)])
    booster = train_booster(BoostingParams(n_estimators=5), Dataset(matrix, 10 * matrix[:, 0]))
    joined_booster = join_boosters(booster, booster, RootSplit(1, 1, True), pair_trees=pair_trees)
    rows = np.vstack([matrix[:2], matrix[:2] + np.array([0, 2])])
    expected, values = (
        TreeShapExplainer(item, [[0], [1]], [0, 1]).compute_shap_values(rows)
        for item in (booster, joined_booster)
    )
    np.testing.assert_allclose(values, expected, atol=1e-9)
