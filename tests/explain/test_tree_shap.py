"""TreeSHAP against Shapley values computed from their definition."""

from itertools import combinations
from math import comb

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from quickwood.backends.cpu.shap import solver
from quickwood.boosting import Booster
from quickwood.core.execution import ExecutionContext
from quickwood.explain.tree_shap import TreeShapExplainer
from quickwood.tree.buffer import CATEGORY_SET_BYTES
from quickwood.tree.ensemble import TreeEnsemble

FEATURE_COUNT = 6
CATEGORICAL_FEATURE = 0


def generate_booster(rng, split_counts, output_count, values_per_leaf, feature_count=FEATURE_COUNT):
    """Return random trees that include empty leaves, and repeated and contradictory splits."""
    split_count = sum(split_counts)
    tree_count = len(split_counts)
    leaf_count = split_count + tree_count
    features = rng.integers(0, feature_count, split_count).astype(np.int32)
    is_categorical = features == CATEGORICAL_FEATURE
    thresholds = np.where(is_categorical, np.nan, rng.choice([-np.inf, 0, 1, 1.5, 3], split_count))
    first_outputs = rng.integers(0, output_count - values_per_leaf + 1, tree_count)
    split_leaves = [rng.integers(0, np.arange(count) + 1) for count in split_counts]
    trees = TreeEnsemble(
        split_counts=np.array(split_counts, np.int32),
        first_output=first_outputs.astype(np.int32),
        leaf=np.concatenate(split_leaves, dtype=np.int32),
        feature=features,
        threshold=thresholds,
        missing_right=rng.random(split_count) < 0.5,
        gain=np.ones(split_count, np.float32),
        category_sets=rng.integers(0, 256, (is_categorical.sum(), CATEGORY_SET_BYTES), np.uint8),
        values=rng.normal(size=(leaf_count, values_per_leaf)),
        leaf_row_counts=rng.choice([0, 0, 1, 7, 1000], leaf_count),
    )
    return Booster(trees, rng.normal(size=output_count), "identity", feature_count)


def generate_rows(rng, row_count, feature_count=FEATURE_COUNT):
    return rng.choice([np.nan, 0, 1, 2, 3, 9], (row_count, feature_count))


def compute_right_fractions(trees, splits, leaves):
    """Return the fraction of training rows that go right at each of one tree's `splits`."""
    row_counts = trees.leaf_row_counts[leaves].copy()
    fractions = {}
    for new_leaf, split in reversed(list(enumerate(splits, 1))):
        leaf = trees.leaf[split]
        row_counts[leaf] += row_counts[new_leaf]
        fractions[split] = row_counts[new_leaf] / row_counts[leaf] if row_counts[leaf] else 0.5
    return fractions


def compute_expected_margins(booster, row, known_features):
    """Return the path-dependent expectation of the margins, given only `known_features`."""
    trees = booster.trees
    margins = booster.base_score.copy()
    category_sets = iter(np.unpackbits(trees.category_sets, axis=1, bitorder="little"))
    for tree, first_output in enumerate(trees.first_output):
        splits = range(*trees.split_offsets[tree : tree + 2])
        leaves = slice(*trees.leaf_offsets[tree : tree + 2])
        right_fractions = compute_right_fractions(trees, splits, leaves)
        probabilities = [1.0]
        for split in splits:
            feature, threshold = trees.feature[split], trees.threshold[split]
            value = row[feature]
            if np.isnan(threshold):
                goes_right = next(category_sets)[0 if np.isnan(value) else int(value) + 1]
            else:
                goes_right = trees.missing_right[split] if np.isnan(value) else value >= threshold
            fraction = float(goes_right) if feature in known_features else right_fractions[split]
            probabilities.append(probabilities[trees.leaf[split]] * fraction)
            probabilities[trees.leaf[split]] *= 1 - fraction
        outputs = slice(first_output, first_output + trees.values_per_leaf)
        margins[outputs] += probabilities @ trees.values[leaves]
    return margins


def compute_payoffs(booster, row, players):
    """Return the expected margins of each coalition of `players`, which are sets of features."""
    player_count = len(players)
    payoffs = {}
    for size in range(player_count + 1):
        for coalition in combinations(range(player_count), size):
            known_features = {feature for player in coalition for feature in players[player]}
            payoffs[frozenset(coalition)] = compute_expected_margins(booster, row, known_features)
    return payoffs


def compute_brute_force_shap_values(payoffs, player_count):
    """Evaluate Shapley's formula over all coalitions."""
    shap_values = [
        sum(
            (payoffs[coalition | {player}] - payoffs[coalition])
            / (player_count * comb(player_count - 1, len(coalition)))
            for coalition in payoffs
            if player not in coalition
        )
        for player in range(player_count)
    ]
    return np.column_stack([*shap_values, payoffs[frozenset()]])


def compute_brute_force_interaction_values(payoffs, player_count):
    """Evaluate the Shapley interaction index, as (player_count, player_count, output_count)."""
    shap_values = compute_brute_force_shap_values(payoffs, player_count)[:, :-1].T
    values = np.zeros((player_count, *shap_values.shape))
    for first, second in combinations(range(player_count), 2):
        values[first, second] = values[second, first] = sum(
            (
                payoffs[coalition | {first, second}]
                - payoffs[coalition | {first}]
                - payoffs[coalition | {second}]
                + payoffs[coalition]
            )
            / (2 * (player_count - 1) * comb(player_count - 2, len(coalition)))
            for coalition in payoffs
            if coalition.isdisjoint({first, second})
        )
    values[np.diag_indices(player_count)] = shap_values - values.sum(axis=1)
    return values


def create_per_feature_explainer(booster):
    features = range(booster.feature_count)
    return TreeShapExplainer(booster, [(feature,) for feature in features], features)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32),
    split_counts=st.lists(st.integers(0, 30), min_size=1, max_size=3),
    output_shape=st.sampled_from([(1, 1), (3, 1), (3, 3)]),  # (output_count, values_per_leaf)
    feature_sources=st.just(range(FEATURE_COUNT))
    | st.lists(st.integers(0, 3), min_size=FEATURE_COUNT, max_size=FEATURE_COUNT),
)
def test_shap_and_interaction_values_match_brute_force(
    seed, split_counts, output_shape, feature_sources
):
    rng = np.random.default_rng(seed)
    booster = generate_booster(rng, split_counts, *output_shape)
    X = generate_rows(rng, 35)
    columns = sorted(set(feature_sources))
    explainer = TreeShapExplainer(booster, [(source,) for source in feature_sources], columns)
    shap_values = explainer.compute_shap_values(X)
    players = [
        {feature for feature, source in enumerate(feature_sources) if source == column}
        for column in columns
    ]
    interaction_values = explainer.compute_interaction_values([X[:2], X[2:]], len(X))
    for row in (0, 34):
        payoffs = compute_payoffs(booster, X[row], players)
        expected = compute_brute_force_shap_values(payoffs, len(players))
        assert_allclose(np.atleast_2d(shap_values[row]), expected, rtol=0, atol=1e-12)
        expected = compute_brute_force_interaction_values(payoffs, len(players))
        assert_allclose(np.atleast_3d(interaction_values[row]), expected, rtol=0, atol=1e-12)
    assert_allclose(shap_values.sum(axis=-1), booster.predict_raw(X), rtol=0, atol=1e-12)


def test_feature_cross_is_attributed_equally_to_source_columns():
    rng = np.random.default_rng(0)
    booster = generate_booster(rng, [20, 20], 1, 1, feature_count=3)
    X = generate_rows(rng, 5, feature_count=3)
    per_feature_values = create_per_feature_explainer(booster).compute_shap_values(X)
    a_values, b_values, cross_values, base_values = per_feature_values.T
    assert np.abs(cross_values).max() > 0.01

    explainer = TreeShapExplainer(booster, [("a",), ("b",), ("a", "b")], ["b", "unused", "a"])
    expected = [b_values + cross_values / 2, np.zeros(5), a_values + cross_values / 2, base_values]
    assert_allclose(explainer.compute_shap_values(X).T, expected, atol=1e-12)

    per_feature_values = create_per_feature_explainer(booster).compute_interaction_values([X], 5)
    fractions = np.array([[0, 1, 0.5], [0, 0, 0], [1, 0, 0.5]])
    expected = fractions @ per_feature_values @ fractions.T
    assert_allclose(explainer.compute_interaction_values([X], 5), expected, atol=1e-12)


def test_shap_values_sum_to_margin_for_tree_of_depth_600():
    rng = np.random.default_rng(1)
    booster = generate_booster(rng, [600], 1, 1, feature_count=400)
    booster.trees.leaf[:] = np.arange(600)
    booster.trees.leaf_row_counts[-1] = 10**7
    X = np.where(rng.random((40, 400)) < 0.99, 9, generate_rows(rng, 40, feature_count=400))
    shap_values = create_per_feature_explainer(booster).compute_shap_values(X)
    assert_allclose(shap_values.sum(axis=1), booster.predict_raw(X), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "to_matrix",
    [lambda X: X.astype(np.float32), np.asfortranarray, lambda X: list(X.T), sparse.csc_array],
    ids=["float32", "fortran", "columns", "sparse"],
)
def test_shap_values_are_independent_of_input_format_and_thread_count(to_matrix, monkeypatch):
    rng = np.random.default_rng(2)
    explainer = create_per_feature_explainer(generate_booster(rng, [200] * 9, 3, 1))
    X = generate_rows(rng, 1000)
    expected = explainer.compute_shap_values(X)
    expected_interactions = explainer.compute_interaction_values([X], len(X))
    monkeypatch.setattr(solver, "_MAX_INPUTS_PER_CALL", 1000)
    assert_array_equal(explainer.compute_shap_values(to_matrix(X), ExecutionContext(3)), expected)
    assert_array_equal(explainer.compute_shap_values(to_matrix(X[5:7])), expected[5:7])
    assert explainer.compute_shap_values(to_matrix(X[:0])).shape == (0, 3, FEATURE_COUNT + 1)
    interactions = explainer.compute_interaction_values([to_matrix(X)], len(X), ExecutionContext(3))
    assert_array_equal(interactions, expected_interactions)
