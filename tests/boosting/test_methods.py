"""GOSS, MVS, DART and ordered boosting each differ from plain boosting as they are defined to."""

import numpy as np
import pytest

from quickwood.boosting import BoostingParams, Dataset, PermutedMatrix, train_booster


@pytest.mark.parametrize(
    ("sampling", "expected_fraction"), [("uniform", 0.25), ("goss", 1), ("mvs", 1)]
)
def test_only_gradient_based_sampling_keeps_all_rows_with_large_gradients(
    sampling, expected_fraction
):
    rng = np.random.default_rng(0)
    is_outlier = rng.random(20_000) < 0.05
    dataset = Dataset(is_outlier[:, None] * 1.0, 100 * is_outlier + rng.normal(size=20_000))
    # With learning_rate > 1, GOSS has no warm-up rounds.
    params = BoostingParams(sampling=sampling, subsample=0.25, n_estimators=1, learning_rate=1.5)
    _, sampled_outlier_count = train_booster(params, dataset).trees.leaf_row_counts
    assert sampled_outlier_count / is_outlier.sum() == pytest.approx(expected_fraction, abs=0.04)


@pytest.mark.parametrize("sampling", ["uniform", "goss", "mvs"])
def test_sample_size_matches_subsample(sampling, create_dataset):
    params = BoostingParams(n_estimators=12, sampling=sampling, subsample=0.25)
    trees = train_booster(params, create_dataset(seed=0, row_count=20_000)).trees
    last_tree_row_count = trees.leaf_row_counts[trees.leaf_offsets[-2] :].sum()
    assert last_tree_row_count == pytest.approx(5000, rel=0.04)


def test_dart_with_full_dropout_matches_the_closed_form():
    target = np.tile([-1.0, 1.0], 100)
    dataset = Dataset(target[:, None], target)
    learning_rate, round_count = 0.3, 6
    params = BoostingParams(
        boosting="dart",
        drop_rate=1,
        skip_drop=0,
        learning_rate=learning_rate,
        n_estimators=round_count,
    )
    booster = train_booster(params, dataset, dataset)

    # All earlier rounds are dropped, so every tree fits the whole target.
    fitted_fractions = [learning_rate]
    for drop_count in range(1, round_count):
        fitted_sum = drop_count * fitted_fractions[-1] + learning_rate
        fitted_fractions.append(fitted_sum / (drop_count + learning_rate))
    np.testing.assert_allclose(booster.predict(dataset.matrix), fitted_fractions[-1] * target, 1e-6)
    expected_history = (1 - np.array(fitted_fractions)) ** 2
    np.testing.assert_allclose(booster.eval_history["validation"], expected_history, 1e-6)


def test_dart_that_always_skips_dropout_equals_plain_boosting(create_dataset):
    dataset = create_dataset(seed=0)
    plain = train_booster(BoostingParams(n_estimators=10), dataset)
    dart = train_booster(BoostingParams(n_estimators=10, boosting="dart", skip_drop=1), dataset)
    np.testing.assert_array_equal(dart.predict(dataset.matrix), plain.predict(dataset.matrix))


def test_ordered_boosting_computes_gradients_from_margins_of_earlier_rows_only():
    rng = np.random.default_rng(0)
    row_count, learning_rate = 256, 0.5
    leaves = rng.integers(2, size=row_count)  # the only feature, so also the leaf index
    X, y = leaves[:, None] * 1.0, 3 * leaves + rng.normal(size=row_count)
    order = rng.permutation(row_count)
    recorded_margins = []

    def compute_derivatives(target, margins):
        if np.array_equal(target, y):  # supporting models have permuted prefixes of y
            recorded_margins.append(margins)
        return margins - target, np.ones(len(target))

    params = BoostingParams(
        boosting="ordered", loss=compute_derivatives, n_estimators=2, learning_rate=learning_rate
    )
    train_booster(params, Dataset(X, y, permutations=[PermutedMatrix(X, order)]))

    # The rows at indices [n, 2n) of the permutation get the leaf means of its first n rows.
    expected = np.zeros(row_count)
    for body_size in 2 ** np.arange(8):
        body, tail = order[:body_size], order[body_size : 2 * body_size]
        leaf_sizes = np.bincount(leaves[body], minlength=2).clip(min=1)
        leaf_means = np.bincount(leaves[body], y[body], minlength=2) / leaf_sizes
        expected[tail] = learning_rate * leaf_means[leaves[tail]]
    structure_margins, primary_margins = recorded_margins[2:]  # of the second round
    np.testing.assert_allclose(structure_margins, expected, atol=1e-5)
    overall_means = np.bincount(leaves, y) / np.bincount(leaves)
    np.testing.assert_allclose(primary_margins, learning_rate * overall_means[leaves], atol=1e-5)


def test_permutations_determine_splits_and_the_matrix_determines_leaf_values(create_dataset):
    dataset = create_dataset(seed=0)
    without_first_feature = PermutedMatrix(dataset.matrix * [0, 1, 1, 1])
    permuted_dataset = Dataset(dataset.matrix, dataset.target, permutations=[without_first_feature])
    booster = train_booster(BoostingParams(), permuted_dataset)
    assert 0 not in booster.trees.feature
    assert abs((booster.predict(dataset.matrix) - dataset.target).mean()) < 1e-6
