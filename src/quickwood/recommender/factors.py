"""Ranker features from latent item factors (a truncated SVD of the interaction matrix).

A user's embedding is the weighted sum of the factors of that user's recent items. Its similarity
to a candidate generalizes further than the retrievers' scores do.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from quickwood.core.blas import limit_blas_threads
from quickwood.jit.compiler import kernel
from quickwood.jit.intrinsics import prefetch, to_span
from quickwood.jit.vectors import LANE_COUNT
from quickwood.recommender.feature_specs import FeatureSet
from quickwood.retrieval import EventLog, SegmentedLog
from quickwood.retrieval.csr import CsrMatrix
from quickwood.serialization import Array2D, register_record, require_valid

FULL_RANK = 64
LOW_RANK = 16  # a second set of features uses only this many leading factors
MAX_ITEMS_PER_USER = 400
MAX_INTERACTION_COUNT = 2_000_000  # above this, the SVD is fitted on a sample of the users
POWER_ITERATION_COUNT = 3
SVD_SEED = 0
POPULARITY_EXPONENT = 0.25  # item columns are divided by (user count + prior) ** this
POPULARITY_PRIOR = 2
_PREFETCH_DISTANCE = 6  # in candidates

# Rows of the output of `_fill_similarities`.
_LOW_RANK_SCORE, _LOW_RANK_COSINE, _FULL_RANK_SCORE, _FULL_RANK_COSINE = range(4)


@kernel
def _fill_similarities(
    item_weights: CsrMatrix,
    candidates: CsrMatrix,
    vectors: np.ndarray,
    user_embedding: np.ndarray,
    output: np.ndarray,
) -> None:
    """Write each candidate's projection on, and cosine with, its user's embedding, at both ranks.

    `user_embedding` is a buffer of FULL_RANK values.
    """
    last_entry = len(candidates.columns) - 1
    for row in range(len(item_weights.offsets) - 1):
        for factor in range(FULL_RANK):
            user_embedding[factor] = 0
        for entry in range(item_weights.offsets[row], item_weights.offsets[row + 1]):
            vector = vectors[item_weights.columns[entry]]
            weight = item_weights.values[entry]
            for factor in range(FULL_RANK):
                user_embedding[factor] += weight * vector[factor]
        user_squared_norm = np.float32(0)
        for factor in range(FULL_RANK):
            user_squared_norm += user_embedding[factor] * user_embedding[factor]
        user_norm = np.sqrt(user_squared_norm)
        for entry in range(candidates.offsets[row], candidates.offsets[row + 1]):
            later_item = candidates.columns[min(entry + _PREFETCH_DISTANCE, last_entry)]
            for factor in range(0, FULL_RANK, LANE_COUNT):
                prefetch(to_span(vectors), later_item * FULL_RANK + factor)
            vector = vectors[candidates.columns[entry]]
            dot_product = squared_norm = np.float32(0)
            for factor in range(FULL_RANK):
                dot_product += user_embedding[factor] * vector[factor]
                squared_norm += vector[factor] * vector[factor]
                if factor == LOW_RANK - 1:
                    projection = dot_product / user_norm
                    output[_LOW_RANK_SCORE, entry] = projection
                    output[_LOW_RANK_COSINE, entry] = projection / np.sqrt(squared_norm)
            projection = dot_product / user_norm
            output[_FULL_RANK_SCORE, entry] = projection
            output[_FULL_RANK_COSINE, entry] = projection / np.sqrt(squared_norm)


def _compute_popularity_scale(
    log: EventLog | SegmentedLog, items: np.ndarray, exponent: float
) -> np.ndarray:
    return (log.item_user_counts[items] + POPULARITY_PRIOR) ** exponent


@register_record("item_factors")
@dataclass(frozen=True, eq=False)
class ItemFactors:
    """A factor vector per item. The extra last row is zero, for items added after `fit`."""

    vectors: Array2D[np.float16]

    @classmethod
    def fit(cls, log: EventLog) -> "ItemFactors":
        """Factorize the interaction matrix, normalized by user activity and item popularity."""
        from scipy.sparse import csr_array
        from sklearn.utils.extmath import randomized_svd

        user_stride = len(log.user_item_matrix.columns) // MAX_INTERACTION_COUNT + 1
        users = np.arange(0, log.user_count, user_stride)
        interactions = log.user_item_matrix.take_rows(users, MAX_ITEMS_PER_USER)
        interactions = interactions.filter_entries(log.item_user_counts[interactions.columns] > 1)
        items, columns = np.unique(interactions.columns, return_inverse=True)
        item_scales = _compute_popularity_scale(log, items, -POPULARITY_EXPONENT)
        user_scales = interactions.repeat_per_entry((interactions.row_lengths + 1) ** -0.5)
        values = interactions.scale_values(user_scales * item_scales[columns]).values

        vectors = np.zeros((log.item_count + 1, FULL_RANK), np.float16)
        shape = interactions.row_count, len(items)
        if rank := min(FULL_RANK, *shape):
            matrix = csr_array((values, columns, interactions.offsets), shape)
            with limit_blas_threads():
                _, _, components = randomized_svd(
                    matrix, rank, n_iter=POWER_ITERATION_COUNT, random_state=SVD_SEED
                )
            vectors[items, :rank] = components.T
        return cls(vectors)

    def validate_fields(self) -> None:
        """Validate a loaded record, whose vectors a kernel indexes without bounds checks."""
        require_valid(
            len(self.vectors) > 0 and self.vectors.shape[1] == FULL_RANK,
            f"ItemFactors.vectors must have rows and {FULL_RANK} columns, "
            f"got shape {self.vectors.shape}",
        )

    @cached_property
    def _float32_vectors(self) -> NDArray[np.float32]:
        return self.vectors.astype(np.float32)

    @cached_property
    def unit_vectors(self) -> np.ndarray:
        """`vectors` at unit length. A zero vector stays zero."""
        norms = np.linalg.norm(self._float32_vectors, axis=1, keepdims=True)
        return self._float32_vectors / np.where(norms > 0, norms, 1)

    def add_features(
        self,
        features: FeatureSet,
        log: SegmentedLog,
        item_weights: CsrMatrix,
        candidates: CsrMatrix,
    ) -> None:
        """Add the similarities between `candidates` and the users that `item_weights` describes."""
        item_weights = item_weights.scale_values(
            _compute_popularity_scale(log, item_weights.columns, -POPULARITY_EXPONENT)
        )
        zero_row = np.uint32(len(self.vectors) - 1)
        output = np.empty((4, len(candidates.columns)), np.float32)
        _fill_similarities(
            item_weights.replace_columns(np.minimum(item_weights.columns, zero_row)),
            candidates.replace_columns(np.minimum(candidates.columns, zero_row)),
            self._float32_vectors,
            np.empty(FULL_RANK, np.float32),
            output,
        )
        # Scores undo the popularity normalization that `fit` applied.
        scales = _compute_popularity_scale(log, candidates.columns, POPULARITY_EXPONENT)
        features.add_column("low_rank_factor_score", output[_LOW_RANK_SCORE] * scales)
        features.add_column("low_rank_factor_cosine", output[_LOW_RANK_COSINE])
        features.add_column("full_rank_factor_score", output[_FULL_RANK_SCORE] * scales)
        features.add_column("full_rank_factor_cosine", output[_FULL_RANK_COSINE])
