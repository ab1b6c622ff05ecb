"""One minibatch of the sequence model: the gradients of a sampled softmax, and their update."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quickwood.jit.compiler import inline_function, kernel
from quickwood.jit.cross_lane import reduce_add
from quickwood.jit.intrinsics import to_span
from quickwood.jit.spans import allocate_aligned
from quickwood.jit.vector_type import Vector
from quickwood.jit.vectors import broadcast
from quickwood.retrieval.csr import CsrMatrix
from quickwood.retrieval.sequence_network import (
    EMBEDDING_SIZE,
    LOGIT_SCALE,
    POOL_COUNT,
    PoolingWeights,
    load_row,
    prefetch_next_query,
    prefetch_row,
    store_row,
)

_PREFETCH_DISTANCE = 8  # in rows


class EmbeddingGradients(NamedTuple):
    """A dense accumulator of the gradients of an embedding table."""

    values: NDArray[np.float32]
    is_touched: NDArray[np.bool_]  # the rows that may be nonzero

    @classmethod
    def allocate(cls, row_count: int) -> "EmbeddingGradients":
        values = allocate_aligned(row_count * EMBEDDING_SIZE, np.float32)
        return cls(values.reshape(row_count, EMBEDDING_SIZE), np.zeros(row_count, bool))


@inline_function
def _add_gradient(output: EmbeddingGradients, row: int, gradient: Vector) -> None:
    sums = to_span(output.values)
    output.is_touched[row] = True
    store_row(sums, row, load_row(sums, row) + gradient)


@kernel
def add_pooled_gradients(
    pooling: PoolingWeights, pooled_gradients: np.ndarray, output: EmbeddingGradients
) -> None:
    """Backpropagate through `pool_embeddings`."""
    gradients = to_span(pooled_gradients)
    for query in range(len(pooled_gradients)):
        for index in range(pooling.lengths[query]):
            prefetch_next_query(pooling, query, index, to_span(output.values))
            gradient = broadcast(0, np.float32, EMBEDDING_SIZE)
            for pool in range(POOL_COUNT):
                weight = pooling.weights[query, pool, index]
                gradient = gradient + load_row(gradients, query * POOL_COUNT + pool) * weight
            _add_gradient(output, pooling.rows[query, index], gradient)


@kernel
def _add_rows(rows: np.ndarray, gradients: np.ndarray, output: EmbeddingGradients) -> None:
    for index, row in enumerate(rows):
        _add_gradient(output, row, load_row(to_span(gradients), index))


@kernel
def _add_target_gradients(
    targets: CsrMatrix,
    scaled_queries: np.ndarray,
    embeddings: np.ndarray,
    negative_sums: np.ndarray,
    negative_factors: np.ndarray,
    query_gradients: np.ndarray,
    output: EmbeddingGradients,
) -> None:
    """Add the targets' terms, and set the factor of each query's exponentiated negative logits."""
    table, last_entry = to_span(embeddings), len(targets.columns) - 1
    for query in range(len(scaled_queries)):
        vector = load_row(to_span(scaled_queries), query)
        query_gradient = broadcast(0, np.float32, EMBEDDING_SIZE)
        for entry in range(targets.offsets[query], targets.offsets[query + 1]):
            later_row = targets.columns[min(entry + _PREFETCH_DISTANCE, last_entry)]
            prefetch_row(table, later_row)
            prefetch_row(to_span(output.values), later_row)
            embedding = load_row(table, targets.columns[entry])
            logit = reduce_add(vector * embedding)
            factor = targets.values[entry] / (np.exp(logit) + negative_sums[query])
            negative_factors[query] += factor
            logit_gradient = -factor * negative_sums[query]
            query_gradient = query_gradient + embedding * logit_gradient
            _add_gradient(output, targets.columns[entry], vector * logit_gradient)
        store_row(to_span(query_gradients), query, query_gradient)


def add_softmax_gradients(
    queries: np.ndarray,
    targets: CsrMatrix,
    negatives: np.ndarray,
    embeddings: np.ndarray,
    output: EmbeddingGradients,
) -> NDArray[np.float32]:
    """Add the gradients of the output `embeddings` to `output`, and return those of `queries`.

    Each target's loss is its weight times its cross-entropy against the shared `negatives`.
    """
    scaled_queries, negative_embeddings = LOGIT_SCALE * queries, embeddings[negatives]
    exponentials = scaled_queries @ negative_embeddings.T
    np.exp(exponentials, out=exponentials)
    negative_sums = exponentials @ np.ones(len(negatives), np.float32)
    factors, gradients = np.zeros_like(negative_sums), np.zeros_like(queries)
    _add_target_gradients(
        targets, scaled_queries, embeddings, negative_sums, factors, gradients, output
    )
    gradients += factors[:, None] * (exponentials @ negative_embeddings)
    _add_rows(negatives, exponentials.T @ (factors[:, None] * scaled_queries), output)
    return LOGIT_SCALE * gradients


@kernel
def update_embeddings(
    embeddings: np.ndarray,
    squared_gradient_sums: np.ndarray,
    first: EmbeddingGradients,
    second: EmbeddingGradients,
    learning_rate: float,
) -> None:
    """Take a row-wise AdaGrad step on the unit sphere, and reset both gradient accumulators."""
    table, zeros = to_span(embeddings), broadcast(0, np.float32, EMBEDDING_SIZE)
    rows: np.ndarray = np.flatnonzero(first.is_touched | second.is_touched)
    for index, row in enumerate(rows):
        later_row = rows[min(index + _PREFETCH_DISTANCE, len(rows) - 1)]
        prefetch_row(table, later_row)
        embedding, gradient = load_row(table, row), zeros
        for shard in (first, second):
            sums = to_span(shard.values)
            if shard.is_touched[later_row]:
                prefetch_row(sums, later_row)
            if shard.is_touched[row]:
                gradient = gradient + load_row(sums, row)
                store_row(sums, row, zeros)
                shard.is_touched[row] = False
        radial_part, squared_norm = (
            reduce_add(embedding * gradient),
            reduce_add(gradient * gradient),
        )
        tangent_squared_norm = max(squared_norm - radial_part**2, 0)
        squared_gradient_sums[row] += tangent_squared_norm
        step = learning_rate / np.sqrt(squared_gradient_sums[row] + 1e-6)
        inverse_norm = 1 / np.sqrt(1 + step**2 * tangent_squared_norm)
        embedding_factor = (1 + step * radial_part) * inverse_norm
        gradient_factor = step * inverse_norm
        store_row(table, row, embedding * embedding_factor - gradient * gradient_factor)
