"""Ranking metrics: NDCG with graded relevance, and top-k metrics with binary relevance."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from quickwood.core.ragged import compute_row_indices


def discount_gains(gains: np.ndarray | float, ranks: np.ndarray) -> np.ndarray:
    """Return the terms of DCG for `gains` at the zero-based `ranks`."""
    return gains / np.log2(ranks + 2)


class QueryGroups:
    """Rows grouped by query, with their NDCG gains.

    Per-row arrays are in query order, `values[order]`, except the argument of `compute_ndcg`.

    Parameters
    ----------
    group : ndarray of int, shape (row_count,)
        The query id of each row. The rows of a query need not be adjacent.
    relevance : ndarray of shape (row_count,)
        Non-negative relevance grades.

    Attributes
    ----------
    order : ndarray of shape (row_count,)
        Row indices, stably sorted by query.
    offsets : ndarray of shape (query_count + 1,)
        Query `i` has the rows `order[offsets[i] : offsets[i + 1]]`.
    sizes : ndarray of shape (query_count,)
        The number of rows in each query.
    gains : ndarray of shape (row_count,)
        `2 ** relevance - 1`, divided by `2 ** max(relevance)` of the query. The divisor cancels
        in NDCG and prevents overflow.
    """

    def __init__(self, group: np.ndarray, relevance: np.ndarray) -> None:
        self.order = np.argsort(group, kind="stable")
        boundaries = np.flatnonzero(np.diff(group[self.order])) + 1
        self.offsets = np.concatenate([[0], boundaries, [len(group)]])
        self.sizes = np.diff(self.offsets)
        relevance = relevance[self.order].astype(np.float64)
        max_relevance = self.reduce_by_query(np.maximum, relevance)
        self.gains = np.exp2(relevance - max_relevance) - np.exp2(-max_relevance)
        self._inverse_ideal_dcgs: dict[int, np.ndarray] = {}

    @cached_property
    def total_gains(self) -> np.ndarray:
        """For each row, the sum of the gains in its query."""
        return self.reduce_by_query(np.add, self.gains)

    @cached_property
    def gain_fractions(self) -> np.ndarray:
        """Each row's fraction of its query's gain; 0 in a query without a relevant row."""
        return self.gains / np.where(self.total_gains > 0, self.total_gains, 1)

    def reduce_by_query(self, reduction: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Reduce `values` within each query, and repeat the result for each of its rows."""
        return np.repeat(reduction.reduceat(values, self.offsets[:-1]), self.sizes)

    def compute_dcg(self, scores: np.ndarray, k: int) -> np.ndarray:
        """Return the DCG@k of each query.

        Rows with tied scores get their mean gain, so the result does not depend on row order.
        """
        query_indices = compute_row_indices(self.offsets)
        ranks = np.arange(len(query_indices)) - self.offsets[query_indices]
        ranked_rows = np.lexsort((-scores, query_indices))
        ranked_scores = scores[ranked_rows]
        is_tie_start = ranks == 0
        is_tie_start[1:] |= ranked_scores[1:] != ranked_scores[:-1]
        tie_indices = np.cumsum(is_tie_start) - 1
        tie_gains = np.bincount(tie_indices, self.gains[ranked_rows]) / np.bincount(tie_indices)
        is_top_k = ranks < k
        terms = discount_gains(tie_gains[tie_indices[is_top_k]], ranks[is_top_k])
        return np.bincount(query_indices[is_top_k], terms)

    def compute_inverse_ideal_dcg(self, k: int) -> np.ndarray:
        """Return 1 / (ideal DCG@k) of each query, or 0 if it has no relevant row. Cached."""
        if k not in self._inverse_ideal_dcgs:
            ideal_dcg = self.compute_dcg(self.gains, k)
            inverse = np.divide(1, ideal_dcg, out=np.zeros(len(ideal_dcg)), where=ideal_dcg > 0)
            self._inverse_ideal_dcgs[k] = inverse
        return self._inverse_ideal_dcgs[k]

    def compute_ndcg(self, scores: np.ndarray, k: int) -> np.ndarray:
        """Return each query's NDCG@k for `scores` in the original row order.

        A query without a relevant row gets 1.
        """
        inverse_ideal_dcg = self.compute_inverse_ideal_dcg(k)
        dcg = self.compute_dcg(scores[self.order], k)
        return np.where(inverse_ideal_dcg > 0, dcg * inverse_ideal_dcg, 1)


def create_ndcg_scorer(queries: QueryGroups, k: int) -> Callable[[np.ndarray], float]:
    """Return a function from scores, in the original row order, to the mean NDCG@k."""
    return lambda scores: float(queries.compute_ndcg(scores, k).mean())


def compute_hit_metrics(
    is_relevant: np.ndarray, list_offsets: np.ndarray, relevant_counts: np.ndarray, k: int
) -> dict[str, np.ndarray]:
    """Return NDCG, recall, average precision and hit rate at `k` for each ranked list.

    Parameters
    ----------
    is_relevant : ndarray of bool, shape (entry_count,)
        The concatenated lists, each in rank order.
    list_offsets : ndarray of shape (list_count + 1,)
        List `i` is `is_relevant[list_offsets[i] : list_offsets[i + 1]]`.
    relevant_counts : ndarray of shape (list_count,)
        The number of relevant items, at least 1, including those missing from the list.
    k : int
        The cutoff rank.
    """
    list_count = len(relevant_counts)
    list_indices = compute_row_indices(list_offsets)
    list_starts = list_offsets[list_indices]
    ranks = np.arange(len(is_relevant)) - list_starts
    is_hit = is_relevant & (ranks < k)
    hit_counts = np.bincount(list_indices, is_hit, list_count)
    max_hit_counts = relevant_counts.clip(max=k)

    dcg = np.bincount(list_indices, discount_gains(is_hit, ranks), list_count)
    ideal_dcg = np.cumsum(discount_gains(1, np.arange(max_hit_counts.max())))[max_hit_counts - 1]
    cumulative_hits = np.append(0, np.cumsum(is_hit))
    precisions = (cumulative_hits[1:] - cumulative_hits[list_starts]) / (ranks + 1)
    return {
        "ndcg": dcg / ideal_dcg,
        "recall": hit_counts / relevant_counts,
        "map": np.bincount(list_indices, is_hit * precisions, list_count) / max_hit_counts,
        "hit_rate": hit_counts > 0,
    }
