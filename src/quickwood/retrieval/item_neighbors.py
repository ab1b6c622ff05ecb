"""The item-based nearest-neighbor retriever (item-kNN collaborative filtering)."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import override

import numpy as np
from numpy.typing import NDArray

from quickwood.core.execution import ExecutionContext
from quickwood.retrieval.base import ITEM_NEIGHBORS_RETRIEVER, RetrievalRequest, Retriever
from quickwood.retrieval.csr import CsrMatrix, stack_rows
from quickwood.retrieval.csr_operations import multiply_matrices, select_top_k
from quickwood.retrieval.event_log import EventLog
from quickwood.serialization import register_record, require_indices, require_valid

# Reading only an item's latest users and a user's latest items keeps the cost linear in the log.
MAX_USERS_PER_ITEM = 300
MAX_ITEMS_PER_USER = 300
MAX_NEIGHBORS = 100
MAX_NEIGHBORS_PER_USER = 5  # an item with few users keeps few neighbors, as the rest are noise
SHRINKAGE = 3  # added to each item's user count in the cosine's denominator
ITEM_BLOCK_SIZE = 256


def _find_nearest_items(log: EventLog, first_item: int) -> CsrMatrix:
    """Return the neighbors of the block of items from `first_item`, with squared cosines."""
    items = np.arange(first_item, min(first_item + ITEM_BLOCK_SIZE, log.item_count))
    item_users = log.item_user_matrix.take_rows(items, MAX_USERS_PER_ITEM)
    item_users = item_users.filter_entries(item_users.repeat_per_entry(item_users.row_lengths > 1))
    overlaps = multiply_matrices(
        item_users, log.user_item_matrix, log.item_count, MAX_ITEMS_PER_USER
    )
    neighbor_user_counts = log.item_user_counts[overlaps.columns]
    similarities = overlaps.scale_values(overlaps.values / (neighbor_user_counts + SHRINKAGE))
    neighbors = select_top_k(
        similarities,
        (MAX_NEIGHBORS_PER_USER * item_users.row_lengths).clip(max=MAX_NEIGHBORS),
        np.zeros(log.item_count, bool),
        excluded_entries=CsrMatrix.from_one_hot(items),
    )
    # The overlaps cover only a sample of each item's users: extrapolate them to all of its users.
    user_counts = log.item_user_counts[items]
    inverse_sampling_rates = user_counts / item_users.row_lengths.clip(min=1)
    row_factors = inverse_sampling_rates**2 / (user_counts + SHRINKAGE)
    return neighbors.scale_values(neighbors.repeat_per_entry(row_factors))


@register_record("item_neighbours")
@dataclass(frozen=True, eq=False)
class ItemNeighborModel:
    """Each item's nearest items in CSR form, by the cosine similarity of their user sets."""

    offsets: NDArray[np.int64]
    neighbors: NDArray[np.uint32]
    cosines: NDArray[np.float16]  # scoring uses their squares, which would underflow float16

    @classmethod
    def fit(cls, log: EventLog, context: ExecutionContext) -> "ItemNeighborModel":
        block_starts = range(0, log.item_count, ITEM_BLOCK_SIZE)
        matrix = stack_rows(context.map_threads(partial(_find_nearest_items, log), block_starts))
        return cls(matrix.offsets, matrix.columns, np.sqrt(matrix.values).astype(np.float16))

    @property
    def item_count(self) -> int:
        return len(self.offsets) - 1

    def validate_fields(self) -> None:
        """Validate a loaded record, whose arrays a kernel indexes without bounds checks."""
        require_indices(self.offsets, len(self.neighbors) + 1, "ItemNeighborModel.offsets")
        require_indices(self.neighbors, self.item_count, "ItemNeighborModel.neighbors")
        require_valid(
            len(self.neighbors) == len(self.cosines),
            "ItemNeighborModel.neighbors and cosines differ in length: "
            f"{len(self.neighbors)} and {len(self.cosines)}",
        )
        require_valid(
            len(self.offsets) > 0 and (np.diff(self.offsets) >= 0).all(),
            "ItemNeighborModel.offsets must be non-empty and ascending",
        )

    @cached_property
    def _similarities(self) -> CsrMatrix:
        return CsrMatrix(self.offsets, self.neighbors, self.cosines.astype(np.float32) ** 2)

    def compute_scores(self, item_weights: CsrMatrix) -> CsrMatrix:
        """Return `item_weights @ similarities`, ignoring items that were added after `fit`."""
        fitted_items = item_weights.filter_entries(item_weights.columns < self.item_count)
        return multiply_matrices(fitted_items, self._similarities, self.item_count)


class ItemNeighborRetriever(Retriever):
    """Scores the neighbors of each user's recent items."""

    name = ITEM_NEIGHBORS_RETRIEVER

    def __init__(self, model: ItemNeighborModel) -> None:
        self._model = model

    @override
    def score_items(self, request: RetrievalRequest) -> CsrMatrix:
        return self._model.compute_scores(request.profiles.recent)
