"""The user-based nearest-neighbor retriever (user-kNN collaborative filtering).

Neighbors are found on each request, so observed events take effect immediately.
"""

from typing import override

import numpy as np

from quickwood.retrieval.base import SIMILAR_USERS_RETRIEVER, RetrievalRequest, Retriever
from quickwood.retrieval.binary_matrix import multiply_by_segmented
from quickwood.retrieval.csr import CsrMatrix
from quickwood.retrieval.csr_operations import select_top_k
from quickwood.retrieval.segmented_log import SegmentedLog

NEIGHBOR_COUNT = 60
# Reading only an item's latest users and a user's latest items bounds the cost of a request.
MAX_USERS_PER_ITEM = 300
MAX_ITEMS_PER_USER = 300
_MIN_WEIGHT_SUM = 1e-30  # avoids division by zero for a user without neighbors


def compute_similar_user_scores(
    log: SegmentedLog, item_weights: CsrMatrix, users: np.ndarray
) -> CsrMatrix:
    """Average the interaction rows of each user's neighbors, weighted by squared similarity.

    Similarity is the IDF-weighted overlap with row `r` of `item_weights`, divided by the
    neighbor's norm. User `users[r]` is excluded from the neighbors of row `r`.
    """
    idf = np.log1p(log.user_count / np.maximum(log.item_user_counts[item_weights.columns], 1))
    overlaps = multiply_by_segmented(
        item_weights.scale_values(idf), log.item_users, MAX_USERS_PER_ITEM
    )
    neighbors = select_top_k(
        overlaps.scale_values(log.inverse_user_norms.take(overlaps.columns)),
        NEIGHBOR_COUNT,
        np.zeros(log.user_count, np.uint8),
        excluded_entries=CsrMatrix.from_one_hot(users),
    )
    weights = neighbors.scale_values(neighbors.values)
    weight_sums = np.maximum(weights.sum_rows(weights.values), _MIN_WEIGHT_SUM)
    weights = weights.scale_values(weights.repeat_per_entry(1 / weight_sums))
    return multiply_by_segmented(weights, log.user_items, MAX_ITEMS_PER_USER)


class SimilarUserRetriever(Retriever):
    """Scores the items of the users whose histories overlap most with a user's recent items."""

    name = SIMILAR_USERS_RETRIEVER

    @override
    def score_items(self, request: RetrievalRequest) -> CsrMatrix:
        profiles = request.profiles
        return compute_similar_user_scores(request.log, profiles.recent, profiles.users)
