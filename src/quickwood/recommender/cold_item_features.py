"""Features that predict a cold item's popularity, from the other items that have its tokens."""

import numpy as np
from numpy.typing import NDArray

from quickwood.retrieval.content import ContentModel

ITEM_FEATURE_COUNT = 7
TOKEN_PRIOR_ITEM_COUNT = 2  # average items that are added to each token
_DAMPED_POPULARITY = 0  # the row of `compute_cold_item_features` that weights the postings


def _estimate_token_means(tokens: np.ndarray, values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return per token the log of its shrunk mean of `values`, which have one per entry."""
    sums = np.bincount(tokens, values, len(counts))
    return np.log((sums + TOKEN_PRIOR_ITEM_COUNT) / (counts + TOKEN_PRIOR_ITEM_COUNT))


def compute_cold_item_features(
    content: ContentModel, popularity: np.ndarray, cold_items: np.ndarray
) -> NDArray[np.float32]:
    """Return shape (ITEM_FEATURE_COUNT, len(cold_items)). `popularity` is 0 for a cold item.

    The means over all items count the cold ones as unsold, and that over warm items omits them.
    """
    vectors = content.discrete_vectors
    tokens, popularity = vectors.columns, popularity[: content.item_count].astype(np.float64)
    is_warm = popularity > 0
    other_counts = (content.token_item_counts - 1).clip(min=0)
    warm_counts = np.bincount(tokens, vectors.repeat_per_entry(is_warm), content.token_count)
    popularity = popularity if is_warm.any() else popularity + 1
    cold_vectors = vectors.take_rows(cold_items.astype(np.int64))

    def look_up_means(values: np.ndarray, counts: np.ndarray, item_count: int) -> np.ndarray:
        relative_values = vectors.repeat_per_entry(values * (item_count / values.sum()))
        return _estimate_token_means(tokens, relative_values, counts)[cold_vectors.columns]

    damped_means = look_up_means(np.sqrt(popularity), other_counts, content.item_count)
    means = look_up_means(popularity, other_counts, content.item_count)
    warm_means = look_up_means(popularity, warm_counts, max(int(is_warm.sum()), 1))
    log_counts = np.log1p(content.token_item_counts[cold_vectors.columns])
    max_means = np.full(len(cold_items), means.min(initial=0))
    np.maximum.at(max_means, cold_vectors.get_row_indices(), means)
    squares = cold_vectors.scale_values(cold_vectors.values)
    with np.errstate(invalid="ignore"):  # an item without discrete tokens
        features = [
            *map(squares.average_rows, (damped_means, means, warm_means, log_counts)),
            max_means,
            cold_vectors.sum_rows(means * cold_vectors.values),
            np.log1p(cold_vectors.row_lengths),
        ]
    return np.nan_to_num(np.array(features, np.float32))


def mark_cold_items(
    content: ContentModel, popularity: np.ndarray, is_cold: np.ndarray
) -> tuple[ContentModel, NDArray[np.float32]]:
    """Return `content` with the cold items in mask `is_cold`, and the features of those."""
    content = content.with_cold_items(is_cold)
    features = compute_cold_item_features(content, popularity * ~is_cold, content.cold_items)
    return content.with_cold_weights(np.exp(features[_DAMPED_POPULARITY])), features
