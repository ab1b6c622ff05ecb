"""The network that encodes a history as a unit vector, and its gradients.

It pools the embeddings of a user's latest items at several decay rates, and passes the pooled
vectors through a residual layer. Without a recurrence, queries can be sampled independently.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quickwood.jit.compiler import inline_function, kernel
from quickwood.jit.cross_lane import reduce_add
from quickwood.jit.intrinsics import prefetch, to_span
from quickwood.jit.spans import Span
from quickwood.jit.vector_type import Vector
from quickwood.jit.vectors import LANE_COUNT, broadcast, convert, load, store
from quickwood.retrieval.event_log import UserHistories

EMBEDDING_SIZE = 64
HIDDEN_SIZE = 128
MAX_HISTORY_LENGTH = 64  # a query pools at most this many events
DECAY_RATES = (0.0, 0.7, 0.97)  # per event; 0 pools the last visit only
POOL_COUNT = len(DECAY_RATES)
POOLED_SIZE = POOL_COUNT * EMBEDDING_SIZE
LOGIT_SCALE = 10  # multiplies the cosine of a query and an item
_MIN_DECAY = 0.03
_EPSILON = np.float32(1e-12)

_DECAYS = (np.array(DECAY_RATES)[:, None] ** np.arange(MAX_HISTORY_LENGTH)).astype(np.float32)
_DECAYS[_DECAYS < _MIN_DECAY] = 0

type MatrixProduct = Callable[[np.ndarray, np.ndarray], np.ndarray]


class PoolingWeights(NamedTuple):
    """A pool of query `q` is a weighted sum of the embeddings `rows[q, : lengths[q]]`."""

    lengths: NDArray[np.int64]
    rows: NDArray[np.int32]  # (queries, MAX_HISTORY_LENGTH)
    weights: NDArray[np.float32]  # (queries, POOL_COUNT, MAX_HISTORY_LENGTH); unit L2 norm

    @classmethod
    def allocate(cls, query_count: int) -> "PoolingWeights":
        return cls(
            np.zeros(query_count, np.int64),
            np.empty((query_count, MAX_HISTORY_LENGTH), np.int32),
            np.zeros((query_count, POOL_COUNT, MAX_HISTORY_LENGTH), np.float32),
        )


@inline_function
def load_row(table: Span, row: int) -> Vector:
    """Return `row` of a flattened table with EMBEDDING_SIZE columns."""
    return load(table, row * EMBEDDING_SIZE, EMBEDDING_SIZE)


@inline_function
def store_row(table: Span, row: int, vector: Vector) -> None:
    store(table, row * EMBEDDING_SIZE, vector)


@inline_function
def prefetch_row(table: Span, row: int) -> None:
    for column in range(0, EMBEDDING_SIZE, LANE_COUNT):
        prefetch(table, row * EMBEDDING_SIZE + column)


@inline_function
def prefetch_next_query(pooling: PoolingWeights, query: int, index: int, table: Span) -> None:
    """Prefetch the row of event `index` of the query after `query`, if there is one."""
    if query + 1 < len(pooling.lengths) and index < pooling.lengths[query + 1]:
        prefetch_row(table, pooling.rows[query + 1, index])


@inline_function
def _append_event(
    pooling: PoolingWeights, query: int, row: int, age: int, histories: UserHistories, event: int
) -> None:
    """Add `event`, whose embedding is `row`, to `query`. Later visits have `age` events."""
    index = pooling.lengths[query]
    weight = histories.weights[event] if len(histories.weights) else np.float32(1)
    pooling.rows[query, index] = row
    for pool in range(POOL_COUNT):
        pooling.weights[query, pool, index] = weight * _DECAYS[pool, age]
    pooling.lengths[query] = index + 1


@inline_function
def _normalize_weights(pooling: PoolingWeights, query: int) -> None:
    """Scale the weights of each pool of `query` to unit norm."""
    for pool in range(POOL_COUNT):
        start = (query * POOL_COUNT + pool) * MAX_HISTORY_LENGTH
        weights = load(to_span(pooling.weights), start, MAX_HISTORY_LENGTH)
        scale = np.float32(1) / np.sqrt(reduce_add(weights * weights) + _EPSILON)
        store(to_span(pooling.weights), start, weights * scale)


@kernel
def fill_latest_events(
    histories: UserHistories,
    starts: np.ndarray,
    stops: np.ndarray,
    item_rows: np.ndarray,
    output: PoolingWeights,
) -> None:
    """Pool the latest of the events `starts[q]:stops[q]` whose item has a row in `item_rows`."""
    for query in range(len(starts)):
        next_stop = stops[min(query + 1, len(stops) - 1)]
        for distance in range(1, MAX_HISTORY_LENGTH, LANE_COUNT // 2):
            prefetch(histories.times, next_stop - distance)
            prefetch(histories.items, next_stop - distance)
        age = 0
        last_event = stops[query] - 1
        for event in range(last_event, max(starts[query] - 1, last_event - MAX_HISTORY_LENGTH), -1):
            if event < last_event and histories.times[event] != histories.times[event + 1]:
                age = last_event - event
            item = histories.items[event]
            if item < len(item_rows) and item_rows[item] >= 0:
                _append_event(output, query, item_rows[item], age, histories, event)
        _normalize_weights(output, query)


@kernel
def _pool_embeddings(pooling: PoolingWeights, embeddings: np.ndarray, output: np.ndarray) -> None:
    table = to_span(embeddings)
    for query in range(len(output)):
        for pool in range(POOL_COUNT):
            pooled = broadcast(0, np.float32, EMBEDDING_SIZE)
            for index in range(pooling.lengths[query]):
                weight = pooling.weights[query, pool, index]
                if pool == POOL_COUNT - 1:
                    prefetch_next_query(pooling, query, index, table)
                if weight != 0:
                    embedding = convert(load_row(table, pooling.rows[query, index]), np.float32)
                    pooled = pooled + embedding * weight
            store_row(to_span(output), query * POOL_COUNT + pool, pooled)


def pool_embeddings(pooling: PoolingWeights, embeddings: np.ndarray) -> NDArray[np.float32]:
    """Return the (queries, POOL_COUNT, EMBEDDING_SIZE) pooled `embeddings`."""
    output = np.empty((len(pooling.lengths), POOL_COUNT, EMBEDDING_SIZE), np.float32)
    _pool_embeddings(pooling, embeddings, output)
    return output


class Activations(NamedTuple):
    """The results of a forward pass."""

    pooled: NDArray[np.float32]
    hidden: NDArray[np.float32]
    inverse_norms: NDArray[np.float32]
    queries: NDArray[np.float32]  # (queries, EMBEDDING_SIZE), of unit norm


class DenseLayers(NamedTuple):
    """The parameters other than the embeddings, or their gradients."""

    pool_gains: NDArray[np.float32]  # (POOL_COUNT, EMBEDDING_SIZE): the residual connection
    hidden_weights: NDArray[np.float32]  # (POOLED_SIZE, HIDDEN_SIZE)
    hidden_biases: NDArray[np.float32]  # (1, HIDDEN_SIZE)
    output_weights: NDArray[np.float32]  # (HIDDEN_SIZE, EMBEDDING_SIZE)

    @classmethod
    def from_vector(cls, vector: NDArray[np.float32]) -> "DenseLayers":
        """Return views of `vector`, which has DENSE_PARAMETER_COUNT values."""
        parts = np.split(vector, _LAYER_ENDS[:-1])
        return cls(*(part.reshape(shape) for part, shape in zip(parts, _LAYER_SHAPES, strict=True)))

    def run_forward(self, pooled: np.ndarray, multiply: MatrixProduct = np.matmul) -> Activations:
        """Encode the `pooled` embeddings."""
        hidden = multiply(pooled.reshape(-1, POOLED_SIZE), self.hidden_weights)
        hidden += self.hidden_biases
        np.maximum(hidden, 0, out=hidden)
        queries = multiply(hidden, self.output_weights)
        queries += np.einsum("qpe,pe->qe", pooled, self.pool_gains)
        inverse_norms = 1 / np.sqrt(np.einsum("qe,qe->q", queries, queries) + _EPSILON)[:, None]
        return Activations(pooled, hidden, inverse_norms, queries * inverse_norms)

    def run_backward(
        self, activations: Activations, query_gradients: np.ndarray
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the gradients of the parameter vector and of the pooled embeddings."""
        pooled, hidden, inverse_norms, queries = activations
        radial_parts = np.einsum("qe,qe->q", query_gradients, queries)[:, None]
        gradients = (query_gradients - radial_parts * queries) * inverse_norms
        hidden_gradients = gradients @ self.output_weights.T
        hidden_gradients *= hidden > 0
        pooled_gradients = (hidden_gradients @ self.hidden_weights.T).reshape(pooled.shape)
        pooled_gradients += gradients[:, None] * self.pool_gains
        layer_gradients = (
            np.einsum("qpe,qe->pe", pooled, gradients),
            pooled.reshape(-1, POOLED_SIZE).T @ hidden_gradients,
            hidden_gradients.sum(axis=0),
            hidden.T @ gradients,
        )
        return np.concatenate(layer_gradients, axis=None), pooled_gradients


_LAYER_SHAPES = (
    (POOL_COUNT, EMBEDDING_SIZE),
    (POOLED_SIZE, HIDDEN_SIZE),
    (1, HIDDEN_SIZE),
    (HIDDEN_SIZE, EMBEDDING_SIZE),
)
_LAYER_ENDS = np.prod(_LAYER_SHAPES, axis=1).cumsum()
DENSE_PARAMETER_COUNT = int(_LAYER_ENDS[-1])
