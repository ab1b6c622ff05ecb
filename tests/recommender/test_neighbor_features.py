"""The features of a log without an order, against dense computations."""

import numpy as np
import pytest

from quickwood.recommender import neighbor_features
from quickwood.recommender.density_features import add_density_features
from quickwood.recommender.factors import ItemFactors
from quickwood.recommender.feature_specs import FeatureSet
from quickwood.retrieval import EventLog, SegmentedLog
from quickwood.retrieval.csr import CsrMatrix
from quickwood.retrieval.user_profiles import build_user_profiles

USER_COUNT, ITEM_COUNT = 40, 150
QUERY_USERS = np.array([0, 30])  # user 0 has more items than one SIMD tile


@pytest.fixture(scope="module")
def request_data():
    """Return a log with repeats across its segments, its matrix, profiles and candidates."""
    rng = np.random.default_rng(0)
    users, items = (USER_COUNT * rng.random(900) ** 3).astype(int), rng.integers(149, size=900)
    log = SegmentedLog.from_event_log(
        EventLog.from_events(users, items, None, USER_COUNT, ITEM_COUNT)
    )
    matrix = np.zeros((USER_COUNT, ITEM_COUNT))
    matrix[users, items] = 1
    profiles = build_user_profiles(log.get_histories(QUERY_USERS), np.zeros(2), 1.0, ITEM_COUNT)
    columns = np.tile(np.arange(ITEM_COUNT, dtype=np.uint32), 2)
    candidates = CsrMatrix(np.arange(3) * ITEM_COUNT, columns, np.ones(len(columns), np.float32))
    return log, matrix, profiles, candidates


def assert_columns_match(features, row, expected_columns):
    for label, expected in expected_columns.items():
        actual = features.columns[label].reshape(2, ITEM_COUNT)[row]
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5, err_msg=label)


def test_neighbor_statistics_match_dense_products(request_data):
    log, matrix, profiles, candidates = request_data
    features = FeatureSet()
    neighbor_features.add_neighbor_features(features, log, profiles, candidates)
    lengths, user_counts = matrix.sum(axis=1) + 3, matrix.sum(axis=0)
    for row, user in enumerate(QUERY_USERS):
        is_other = np.arange(USER_COUNT) != user
        overlaps = is_other * (matrix @ matrix[user])
        weighted_overlaps = is_other * (matrix @ (matrix[user] / user_counts.clip(min=1) ** 0.5))
        raw_similarities = weighted_overlaps / lengths**0.5
        similarities = raw_similarities / raw_similarities.max()
        sorted_similarities = np.sort(matrix.T * similarities)
        best_users = (matrix.T * similarities).argmax(axis=1)
        expected = {
            "fraction with a shared item": (overlaps > 0) @ matrix / (user_counts + 3),
            "mean fraction of shared items": overlaps / lengths @ matrix / (user_counts + 3),
            "mean root of the similarity": similarities**0.5 @ matrix / (user_counts + 3),
            "mean similarity": similarities @ matrix / (user_counts + 3),
            "sum of similarities": similarities @ matrix,
            "sum of squared similarities": similarities**2 @ matrix,
            "sum of fourth powers of the similarity": similarities**4 @ matrix,
            "sum of normalized shared pairs": overlaps * (overlaps - 1) / lengths @ matrix,
            "largest similarity": sorted_similarities[:, -1],
            "second largest similarity": sorted_similarities[:, -2],
            "largest number of shared items": (matrix.T * overlaps).max(axis=1),
            "largest fraction of shared items": (matrix.T * overlaps / lengths).max(axis=1),
            "shared items of the most similar": overlaps[best_users]
            * (sorted_similarities[:, -1] > 0),
            "largest unnormalized similarity": (matrix.T * raw_similarities).max(axis=1),
        }
        assert_columns_match(
            features, row, {f"item's users: {name}": values for name, values in expected.items()}
        )


def test_densities_match_dense_products(request_data):
    log, matrix, profiles, candidates = request_data
    features, factors = FeatureSet(), ItemFactors.fit(log.to_event_log())
    add_density_features(features, factors, profiles.uniform, candidates)
    vectors = factors.vectors[:ITEM_COUNT].astype(np.float64)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-30)
    assert matrix[0].sum() > 64
    for row, user in enumerate(QUERY_USERS):
        cosines = vectors @ vectors[matrix[user] > 0].T
        expected = {
            "factors: largest cosine with the user's items": cosines.max(axis=1).clip(min=0),
            "factors: mean cosine with the user's items": cosines.mean(axis=1),
            "factors: sum of the wide kernel": np.exp(4 * (cosines - 1)).sum(axis=1),
            "factors: mean of the narrow kernel": np.exp(12 * (cosines - 1)).mean(axis=1),
        }
        assert_columns_match(features, row, expected)
