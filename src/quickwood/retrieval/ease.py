"""The EASE retriever (Steck, 2019): a ridge regression of each item on all other items.

The model covers only the *head*: the MAX_HEAD_ITEMS items with the most users.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np
from numpy.typing import NDArray

from quickwood.core.blas import limit_blas_threads
from quickwood.core.ragged import compute_offsets
from quickwood.jit.compiler import kernel
from quickwood.retrieval.base import RetrievalRequest, Retriever
from quickwood.retrieval.csr import CsrMatrix
from quickwood.retrieval.event_log import EventLog
from quickwood.retrieval.linear_algebra import (
    find_largest_indices,
    invert_indices,
)
from quickwood.retrieval.user_profiles import ProfileWeighting
from quickwood.serialization import Array2D, register_record, require_indices, require_valid

MAX_HEAD_ITEMS = 4096  # bounds the dense matrix: 64 MiB while solving, 16 MiB once quantized
MIN_USERS_PER_ITEM = 2
MAX_ITEMS_PER_USER = 1000  # a user's cost in the Gram matrix is quadratic in this
L2_PENALTY = 300
_INT8_MAX = 127
_MIN_WEIGHT_RANGE = 1e-12  # keeps the quantization scale of an all-zero row positive


@kernel
def _count_cooccurrences(interactions: CsrMatrix, gram: np.ndarray) -> None:
    """Fill the lower triangle of `gram`. Each row of `interactions` must be sorted by column."""
    offsets, columns, _ = interactions
    for user in range(len(offsets) - 1):
        start = np.uint64(offsets[user])
        for entry in range(offsets[user], offsets[user + 1]):
            counts = gram[columns[entry]]
            for other_entry in range(start, np.uint64(entry + 1)):
                counts[columns[other_entry]] += 1


@kernel
def _multiply_by_dense(item_weights: CsrMatrix, weights: np.ndarray, output: np.ndarray) -> None:
    """Add `item_weights @ weights` to `output`."""
    for row in range(len(output)):
        scores = output[row]
        for entry in range(item_weights.offsets[row], item_weights.offsets[row + 1]):
            weight_row = weights[item_weights.columns[entry]]
            item_weight = item_weights.values[entry]
            for column in range(len(scores)):
                scores[column] += item_weight * np.float32(weight_row[column])


def _restrict_to_head(matrix: CsrMatrix, head_indices: np.ndarray) -> CsrMatrix:
    """Keep the entries of head items, with each item's index in the head as its column."""
    columns = head_indices[matrix.columns]
    return matrix.replace_columns(columns.view(np.uint32)).filter_entries(columns >= 0)


def _compute_gram_matrix(log: EventLog, head_items: np.ndarray) -> NDArray[np.float32]:
    """Return the lower triangle of `X.T @ X`, where X is the (user, head item) matrix."""
    head_indices = invert_indices(head_items, log.item_count)
    interactions = _restrict_to_head(log.user_item_matrix, head_indices)
    interactions = interactions.filter_entries(
        interactions.get_indices_in_row() < MAX_ITEMS_PER_USER
    )
    # One sort of the combined (row, column) keys orders the columns within every row.
    row_keys = interactions.repeat_per_entry(np.arange(interactions.row_count) * MAX_HEAD_ITEMS)
    keys = np.sort(row_keys + interactions.columns)
    sorted_columns = (keys % MAX_HEAD_ITEMS).astype(np.uint32)
    gram = np.zeros((len(head_items), len(head_items)), np.float32)
    _count_cooccurrences(interactions.replace_columns(sorted_columns), gram)
    return gram


def _invert_positive_definite(lower_triangle: np.ndarray) -> np.ndarray:
    """Invert a symmetric matrix by Cholesky factorization, overwriting `lower_triangle`."""
    from scipy.linalg import lapack

    with limit_blas_threads():
        factor, _ = lapack.spotrf(lower_triangle.T, overwrite_a=True)
        upper_triangle, _ = lapack.spotri(factor, overwrite_c=True)
    inverse = upper_triangle.T + upper_triangle
    np.fill_diagonal(inverse, upper_triangle.diagonal())
    return inverse


@register_record("ease")
@dataclass(frozen=True, eq=False)
class EaseModel:
    """Item `head_items[i]` adds `scales[i] * weights[i, j]` to the score of `head_items[j]`."""

    head_items: NDArray[np.uint32]
    weights: Array2D[np.int8]
    scales: NDArray[np.float32]
    item_count: int

    @classmethod
    def fit(cls, log: EventLog, max_head_items: int = MAX_HEAD_ITEMS) -> "EaseModel":
        """Solve for the weights in closed form, and quantize each row to int8."""
        user_counts = log.item_user_counts
        head_items = find_largest_indices(user_counts, max_head_items).astype(np.uint32)
        head_size = np.count_nonzero(user_counts[head_items] >= MIN_USERS_PER_ITEM)
        head_items = head_items[: max(1, head_size)]

        gram = _compute_gram_matrix(log, head_items)
        np.fill_diagonal(gram, gram.diagonal() + L2_PENALTY)
        weights = _invert_positive_definite(gram)
        weights /= -weights.diagonal().copy()
        np.fill_diagonal(weights, 0)

        max_magnitudes = np.maximum(weights.max(axis=1), -weights.min(axis=1))
        scales = max_magnitudes.clip(min=_MIN_WEIGHT_RANGE) / _INT8_MAX
        weights /= scales[:, None]
        quantized_weights = np.rint(weights, out=weights).astype(np.int8)
        return cls(head_items, quantized_weights, scales, log.item_count)

    def validate_fields(self) -> None:
        """Validate a loaded record, whose arrays a kernel indexes without bounds checks."""
        head_size = len(self.head_items)
        require_valid(
            self.weights.shape == (head_size, head_size) and len(self.scales) == head_size,
            f"EaseModel.weights and scales do not match its {head_size} head items",
        )
        require_indices(self.head_items, self.item_count, "EaseModel.head_items")

    @cached_property
    def _head_indices(self) -> NDArray[np.int32]:
        return invert_indices(self.head_items, self.item_count)

    def compute_scores(self, item_weights: CsrMatrix) -> CsrMatrix:
        """Score every head item. A row of `item_weights` without head items gets no scores."""
        fitted_items = item_weights.filter_entries(item_weights.columns < self.item_count)
        head_weights = _restrict_to_head(fitted_items, self._head_indices)
        head_weights = head_weights.scale_values(self.scales[head_weights.columns])
        scores = np.zeros((item_weights.row_count, len(self.head_items)), np.float32)
        _multiply_by_dense(head_weights, self.weights, scores)
        has_head_items = head_weights.row_lengths > 0
        return CsrMatrix(
            compute_offsets(has_head_items * len(self.head_items)),
            self.head_items[None].repeat(np.count_nonzero(has_head_items), axis=0).ravel(),
            scores[has_head_items].ravel(),
        )


class EaseRetriever(Retriever):
    """Applies an `EaseModel` to one weighting of each user's history."""

    def __init__(self, name: str, model: EaseModel, weighting: ProfileWeighting) -> None:
        self.name = name
        self._model = model
        self._weighting: ProfileWeighting = weighting

    @override
    def score_items(self, request: RetrievalRequest) -> CsrMatrix:
        return self._model.compute_scores(request.profiles.get_item_weights(self._weighting))
