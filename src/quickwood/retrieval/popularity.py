"""The popularity retriever: the items with the highest decayed event count.

Counts decay per event rather than per second, so periods of low traffic do not reduce them.
"""

from typing import override

import numpy as np
from numpy.typing import NDArray

from quickwood.core.ragged import concatenate_ranges
from quickwood.retrieval.base import POPULARITY_RETRIEVER, RetrievalRequest, Retriever
from quickwood.retrieval.csr import CsrMatrix
from quickwood.retrieval.decayed_counts import compute_decayed_counts
from quickwood.retrieval.segmented_log import SegmentedLog


def compute_popularity(log: SegmentedLog, half_life: float) -> NDArray[np.float32]:
    """Return each item's sum of event weights, which halve every `half_life` later events."""
    counts = compute_decayed_counts(log, half_life if log.has_timestamps else np.inf)
    tie_breaker = log.item_user_counts / (len(log) + 1)
    return (counts + tie_breaker).astype(np.float32)


class PopularityRetriever(Retriever):
    """Returns the same items for every user, which guarantees candidates for cold users."""

    name = POPULARITY_RETRIEVER
    depth_multiplier = 2  # these candidates are cheap and contain many of the positives

    def __init__(self, popularity: NDArray[np.float32]) -> None:
        order = np.argsort(-popularity, kind="stable")
        self._sorted_items = CsrMatrix(
            np.array([0, len(order)]), order.astype(np.uint32), popularity[order]
        )

    @override
    def score_items(self, request: RetrievalRequest) -> CsrMatrix:
        """Score enough items to fill the depth even after each user's seen items are removed."""
        lengths = request.profiles.seen_items.row_lengths + request.depth * self.depth_multiplier
        max_length = int(lengths.max(initial=0))
        _, items, values = self._sorted_items
        stop = min(max_length + np.count_nonzero(request.is_excluded), len(items))
        eligible_indices = (~request.is_excluded[items[:stop]]).nonzero()[0]
        lengths = np.minimum(lengths, len(eligible_indices))
        offsets, entries = concatenate_ranges(np.zeros_like(lengths), lengths)
        indices = eligible_indices[entries]
        return CsrMatrix(offsets, items[indices], values[indices])
