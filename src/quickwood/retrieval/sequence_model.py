"""The sequence retriever: a small neural next-item model with a softmax over its items."""

from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np
from numpy.typing import NDArray

from quickwood.core.ragged import compute_offsets
from quickwood.jit.compiler import kernel
from quickwood.jit.intrinsics import to_span
from quickwood.jit.vector_math import exp
from quickwood.jit.vectors import broadcast, convert, load, store
from quickwood.retrieval.base import SEQUENCE_MODEL_RETRIEVER, RetrievalRequest, Retriever
from quickwood.retrieval.csr import CsrMatrix
from quickwood.retrieval.event_log import UserHistories
from quickwood.retrieval.linear_algebra import invert_indices
from quickwood.retrieval.sequence_network import (
    DENSE_PARAMETER_COUNT,
    EMBEDDING_SIZE,
    LOGIT_SCALE,
    DenseLayers,
    PoolingWeights,
    fill_latest_events,
    pool_embeddings,
)
from quickwood.serialization import Array2D, register_record, require_indices, require_valid

QUANTIZATION_SCALE = 254  # the components of a unit vector are clipped to [-0.5, 0.5]
# The dot product of two quantized unit vectors is then within the range of int16.
QUERY_QUANTIZATION_SCALE = 120
_MIN_SUM = 1e-30  # avoids division by zero for a model without items
_TILE_SIZE = 64  # items whose scores are one SIMD vector


@kernel
def _fill_dense_product(left: np.ndarray, right: np.ndarray, output: np.ndarray) -> None:
    for row in range(len(left)):
        for start in range(0, right.shape[1], _TILE_SIZE):
            sums = broadcast(0, np.float32, _TILE_SIZE)
            for inner in range(len(right)):
                values = load(to_span(right), inner * right.shape[1] + start, _TILE_SIZE)
                sums = sums + values * left[row, inner]
            store(to_span(output), row * right.shape[1] + start, sums)


@kernel
def _fill_exponentials(
    queries: np.ndarray, tiles: np.ndarray, biases: np.ndarray, output: np.ndarray
) -> None:
    """Write the exponentiated logits of the quantized `queries` and output embeddings."""
    scale = np.float32(LOGIT_SCALE / (QUANTIZATION_SCALE * QUERY_QUANTIZATION_SCALE))
    for tile in range(len(tiles)):
        tile_biases = load(to_span(biases), tile * _TILE_SIZE, _TILE_SIZE)
        for query in range(len(queries)):
            sums = broadcast(0, np.int16, _TILE_SIZE)
            for column in range(EMBEDDING_SIZE):
                start = (tile * EMBEDDING_SIZE + column) * _TILE_SIZE
                values = convert(load(to_span(tiles), start, _TILE_SIZE), np.int16)
                sums = sums + values * queries[query, column]
            exponentials = exp(convert(sums, np.float32) * scale + tile_biases)
            store(to_span(output), query * len(biases) + tile * _TILE_SIZE, exponentials)


def multiply_dense(left: np.ndarray, right: np.ndarray) -> NDArray[np.float32]:
    """Return `left @ right`, whose column count is a multiple of _TILE_SIZE.

    Unlike with BLAS, a row's rounding does not depend on the other rows or on the thread count.
    """
    output = np.empty((len(left), right.shape[1]), np.float32)
    _fill_dense_product(left, right, output)
    return output


@register_record("sequence_model")
@dataclass(frozen=True, eq=False)
class SequenceModel:
    """The trained network. Embedding `i` is that of item `items[i]`, times QUANTIZATION_SCALE."""

    items: NDArray[np.uint32]
    input_embeddings: Array2D[np.int8]  # (items, EMBEDDING_SIZE)
    output_embeddings: Array2D[np.int8]  # (EMBEDDING_SIZE, items)
    biases: NDArray[np.float32]  # the log-Q correction for the sampling of negatives
    dense_parameters: NDArray[np.float32]  # see `DenseLayers.from_vector`

    @classmethod
    def from_parameters(
        cls, items: np.ndarray, embeddings: np.ndarray, biases: np.ndarray, parameters: np.ndarray
    ) -> "SequenceModel":
        """Quantize `embeddings`, the input and the output table, and copy the other parameters."""
        inputs, outputs = np.rint(embeddings.clip(-0.5, 0.5) * QUANTIZATION_SCALE).astype(np.int8)
        return cls(items, inputs, outputs.T.copy(), biases.astype(np.float32), parameters.copy())

    def validate_items(self, item_count: int) -> None:
        """Validate that the model's items are codes of a log with `item_count` items."""
        require_indices(self.items, item_count, "SequenceModel.items")

    def validate_fields(self) -> None:
        """Validate a loaded record, whose arrays a kernel indexes without bounds checks."""
        shape = len(self.items), EMBEDDING_SIZE
        require_valid(
            self.input_embeddings.shape == self.output_embeddings.T.shape == shape
            and len(self.biases) == len(self.items)
            and len(self.dense_parameters) == DENSE_PARAMETER_COUNT,
            f"the parameters of SequenceModel do not match its {len(self.items)} items",
        )

    @cached_property
    def _item_rows(self) -> NDArray[np.int32]:
        return invert_indices(self.items, int(self.items.max(initial=0)) + 2)  # ends with -1

    @cached_property
    def _layers(self) -> DenseLayers:
        return DenseLayers.from_vector(self.dense_parameters)

    @cached_property
    def _tiles(self) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
        """`output_embeddings` in shape (tiles, EMBEDDING_SIZE, _TILE_SIZE), and padded `biases`."""
        padding = (0, -len(self.items) % _TILE_SIZE)
        embeddings = np.pad(self.output_embeddings, ((0, 0), padding))
        tiles = embeddings.reshape(EMBEDDING_SIZE, -1, _TILE_SIZE).transpose(1, 0, 2)
        return np.ascontiguousarray(tiles), np.pad(self.biases, padding)

    def _encode_histories(self, histories: UserHistories) -> tuple[np.ndarray, NDArray[np.bool_]]:
        """Return the query vector of each user, and the mask of the users with a known item."""
        pooling = PoolingWeights.allocate(len(histories.users))
        offsets = histories.offsets
        fill_latest_events(histories, offsets[:-1], offsets[1:], self._item_rows, pooling)
        pooled = pool_embeddings(pooling, self.input_embeddings) / QUANTIZATION_SCALE
        return self._layers.run_forward(pooled, multiply_dense).queries, pooling.lengths > 0

    def compute_probabilities(self, histories: UserHistories) -> CsrMatrix:
        """Return the distribution of each user's next item. It is empty without a known item."""
        queries, has_inputs = self._encode_histories(histories)
        queries = np.rint(queries[has_inputs] * QUERY_QUANTIZATION_SCALE).astype(np.int16)
        tiles, biases = self._tiles
        scores = np.empty((len(queries), len(biases)), np.float32)
        _fill_exponentials(queries, tiles, biases, scores)
        scores = scores[:, : len(self.items)]
        scores *= 1 / np.maximum(scores.sum(axis=1, keepdims=True), _MIN_SUM)
        return CsrMatrix(
            compute_offsets(has_inputs * len(self.items)),
            self.items[None].repeat(len(scores), axis=0).ravel(),
            scores.ravel(),
        )


class SequenceRetriever(Retriever):
    """Scores items by their probability of being the user's next item."""

    name = SEQUENCE_MODEL_RETRIEVER

    def __init__(self, model: SequenceModel) -> None:
        self._model = model

    @override
    def score_items(self, request: RetrievalRequest) -> CsrMatrix:
        return self._model.compute_probabilities(request.profiles.histories)
