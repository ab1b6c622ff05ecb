"""Trains the sequence model by stochastic gradient descent, on one log or on a growing one."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quickwood.core.blas import limit_blas_threads
from quickwood.core.execution import ExecutionContext
from quickwood.core.ragged import compute_row_indices
from quickwood.jit.spans import allocate_aligned
from quickwood.retrieval.csr import CsrMatrix
from quickwood.retrieval.event_log import EventLog, UserHistories
from quickwood.retrieval.linear_algebra import (
    find_largest_indices,
    invert_indices,
)
from quickwood.retrieval.segmented_log import SegmentedLog
from quickwood.retrieval.sequence_gradients import (
    EmbeddingGradients,
    add_pooled_gradients,
    add_softmax_gradients,
    update_embeddings,
)
from quickwood.retrieval.sequence_model import SequenceModel
from quickwood.retrieval.sequence_network import (
    DENSE_PARAMETER_COUNT,
    EMBEDDING_SIZE,
    HIDDEN_SIZE,
    POOL_COUNT,
    DenseLayers,
    PoolingWeights,
    fill_latest_events,
    pool_embeddings,
)

MAX_ITEMS = 2**15  # those with the most users; a request scores all of them
MIN_USERS_PER_ITEM = 2
EPOCH_COUNT = 5
MAX_EPOCH_SIZE = 500_000  # in queries; bounds the training time on a log of any size
MAX_EVENT_COUNT = 4_000_000  # a larger log is trained on a sample of its users
MAX_QUERIES_PER_VISIT = 2  # per epoch: the events of a basket all have the same input
SHARD_SIZE = 256  # a minibatch is two shards, whatever the number of threads
NEGATIVE_COUNT = 256  # shared by a shard's queries
NEGATIVE_EXPONENT = 0.5  # negatives are sampled in proportion to their event count to this power
DROPOUT_RATE = 0.25  # of the pooled embeddings
SKIP_PROBABILITY = 0.2  # a target is the next event, or a later one with this geometric decay
EMBEDDING_LEARNING_RATE = 1.0
DENSE_LEARNING_RATE = 0.012
OUTPUT_LEARNING_RATE_FACTOR = 1 / 8
RMSPROP_DECAY = 0.99
POWER_ITERATION_COUNT = 3
MAX_INITIALIZATION_PAIRS = 2_000_000


class _TrainingData(NamedTuple):
    histories: UserHistories
    event_users: NDArray[np.int64]
    visit_starts: NDArray[np.int64]  # the first event of each event's visit
    target_events: NDArray[np.intp]  # the events that can be predicted from another
    negative_weights: np.ndarray  # per embedding row
    negative_quantiles: np.ndarray


def _compute_initial_embeddings(
    log: EventLog, item_rows: np.ndarray, embeddings: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Smooth `embeddings` over the interaction graph or, if they are all zero, random vectors."""
    from scipy.sparse import csr_array

    stride = len(log.user_items.columns) // MAX_INITIALIZATION_PAIRS + 1
    pairs = log.user_item_matrix.take_rows(np.arange(0, log.user_count, stride))
    rows = item_rows[pairs.columns]
    degrees = pairs.repeat_per_entry(pairs.row_lengths) * log.item_user_counts[pairs.columns]
    pairs = pairs.scale_values(degrees**-0.5).replace_columns(rows).filter_entries(rows >= 0)
    graph = csr_array(pairs[::-1], (pairs.row_count, len(embeddings)))
    noise = vectors = rng.standard_normal(embeddings.shape, np.float32)
    if embeddings.any():
        vectors = graph.T @ (graph @ embeddings)
    else:
        for _ in range(POWER_ITERATION_COUNT):  # subspace iteration, whitened after each step
            vectors = graph.T @ (graph @ vectors)
            variances, axes = np.linalg.eigh(vectors.T @ vectors)
            vectors = vectors @ (axes / np.sqrt(variances.clip(min=1e-4 * variances[-1] + 1e-12)))
    vectors += 1e-6 * noise  # for the items without an edge
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


class SequenceTrainer:
    """The parameters and optimizer state. Each call of `train` continues from the previous one."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._step_count = 0
        self._items: np.ndarray = np.empty(0, np.uint32)
        self._item_rows = np.empty(0, np.int32)
        # Index 0 is the table of input embeddings, and index 1 that of output embeddings.
        self._embeddings = np.empty((2, 0, EMBEDDING_SIZE), np.float32)
        self._squared_gradient_sums = np.empty((2, 0), np.float32)
        self._parameters = np.zeros(DENSE_PARAMETER_COUNT, np.float32)
        self._squared_gradient_means = np.zeros_like(self._parameters)
        self._layers = DenseLayers.from_vector(self._parameters)
        self._layers.pool_gains[:] = 1 / POOL_COUNT
        weights = self._rng.standard_normal((POOL_COUNT * EMBEDDING_SIZE, HIDDEN_SIZE))
        self._layers.hidden_weights[:] = weights / np.sqrt(POOL_COUNT)
        self._learning_rates = np.full_like(self._parameters, DENSE_LEARNING_RATE)
        DenseLayers.from_vector(self._learning_rates).output_weights[:] *= (
            OUTPUT_LEARNING_RATE_FACTOR
        )

    def train(
        self, log: EventLog, budget_fraction: float, context: ExecutionContext
    ) -> SequenceModel:
        """Train on `log` for `budget_fraction` of the default number of steps."""
        with limit_blas_threads():
            self._select_items(log)
            data = self._prepare_data(log)
            query_count = self._count_queries(data)
            step_count = int(np.ceil(budget_fraction * query_count / (2 * SHARD_SIZE)))
            self._run_steps(data, step_count, context)
        return SequenceModel.from_parameters(
            self._items, self._embeddings, np.log(data.negative_weights), self._parameters
        )

    def _count_queries(self, data: _TrainingData) -> float:
        """Return the default training budget."""
        epoch_size = min(len(data.target_events), MAX_EPOCH_SIZE)
        visit_count = np.count_nonzero(data.visit_starts[data.target_events] == data.target_events)
        return EPOCH_COUNT * min(epoch_size, MAX_QUERIES_PER_VISIT * int(visit_count))

    def _prepare_data(self, log: EventLog) -> _TrainingData:
        sampled_users = np.arange(0, log.user_count, len(log) // MAX_EVENT_COUNT + 1)
        histories = SegmentedLog.from_single_segment(log).get_histories(sampled_users)
        users = compute_row_indices(histories.offsets)
        is_visit_start = np.ones(len(users), bool)
        is_visit_start[1:] = (np.diff(users) != 0) | (np.diff(histories.times) != 0)
        visit_starts = np.maximum.accumulate(np.arange(len(users)) * is_visit_start)
        has_inputs = visit_starts > histories.offsets[users]
        target_events = np.flatnonzero(has_inputs & (self._item_rows >= 0)[histories.items])
        weights = log.by_item.event_counts[self._items] ** NEGATIVE_EXPONENT
        quantiles = weights.cumsum() / weights.sum()
        return _TrainingData(histories, users, visit_starts, target_events, weights, quantiles)

    def _select_items(self, log: EventLog) -> None:
        """Keep the embeddings of the items that `log` selects, and initialize those of new ones.

        Selecting from a later log instead would tell the ranker which items have future events.
        """
        items = find_largest_indices(log.item_user_counts, MAX_ITEMS)
        items = items[log.item_user_counts[items] >= MIN_USERS_PER_ITEM].astype(np.uint32)
        old_rows = invert_indices(self._items, log.item_count)[items]
        is_old = old_rows >= 0
        embeddings = allocate_aligned(2 * len(items) * EMBEDDING_SIZE, np.float32)
        embeddings = embeddings.reshape(2, len(items), EMBEDDING_SIZE)
        squared_sums = np.zeros((2, len(items)), np.float32)
        embeddings[:, is_old] = self._embeddings[:, old_rows[is_old]]
        squared_sums[:, is_old] = self._squared_gradient_sums[:, old_rows[is_old]]
        self._items, self._item_rows = items, invert_indices(items, log.item_count)
        if not is_old.all():
            vectors = _compute_initial_embeddings(log, self._item_rows, embeddings[0], self._rng)
            embeddings[:, ~is_old] = vectors[~is_old]
        self._embeddings, self._squared_gradient_sums = embeddings, squared_sums

    def _run_steps(self, data: _TrainingData, step_count: int, context: ExecutionContext) -> None:
        # One pair of input and output accumulators per shard.
        first, second = (
            [EmbeddingGradients.allocate(len(self._items)) for _ in range(2)] for _ in range(2)
        )
        order, rngs = self._rng.permutation(data.target_events), self._rng.spawn(2)
        compute_gradients = partial(self._compute_gradients, data)
        with context.create_executor() as executor:
            map_shards = executor.map if context.thread_count > 1 else map
            for step in range(step_count):
                indices = np.arange(2 * step * SHARD_SIZE, 2 * (step + 1) * SHARD_SIZE)
                shards = order[indices % len(order)].reshape(2, SHARD_SIZE)
                gradients = np.add(*map_shards(compute_gradients, shards, rngs, (first, second)))
                rate = min(1, 2 * (1 - step / step_count))  # constant, then a linear decay
                for table in range(2):
                    update_embeddings(
                        self._embeddings[table],
                        self._squared_gradient_sums[table],
                        first[table],
                        second[table],
                        rate * EMBEDDING_LEARNING_RATE,
                    )
                self._update_dense_parameters(gradients, rate)

    def _update_dense_parameters(self, gradients: np.ndarray, rate: float) -> None:
        """Take one RMSProp step."""
        self._step_count += 1
        means = self._squared_gradient_means
        means += (1 - RMSPROP_DECAY) * (np.square(gradients) - means)
        rate *= (1 - RMSPROP_DECAY**self._step_count) ** 0.5  # corrects the bias of `means`
        self._parameters -= rate * self._learning_rates * gradients / (np.sqrt(means) + 1e-6)

    def _sample_queries(
        self, data: _TrainingData, events: np.ndarray, rng: np.random.Generator
    ) -> tuple[PoolingWeights, CsrMatrix]:
        """Return the inputs and targets of one query for each of the target `events`."""
        histories, users = data.histories, data.event_users[events]
        starts = histories.offsets[users]
        stops = data.visit_starts[events]
        skip_counts = rng.geometric(1 - SKIP_PROBABILITY, len(events)) - 1
        earlier_stops = data.visit_starts[np.maximum(stops - skip_counts, starts)]
        stops = np.where(earlier_stops > starts, earlier_stops, stops)
        pooling = PoolingWeights.allocate(len(events))
        fill_latest_events(histories, starts, stops, self._item_rows, pooling)
        targets = CsrMatrix.from_one_hot(self._item_rows[histories.items[events]])
        if len(histories.weights):
            targets = targets.replace_values(histories.weights[events])
        return pooling, targets

    def _compute_gradients(
        self,
        data: _TrainingData,
        events: np.ndarray,
        rng: np.random.Generator,
        output: list[EmbeddingGradients],
    ) -> NDArray[np.float32]:
        """Add one shard's embedding gradients to `output`, and return those of the dense layers."""
        pooling, targets = self._sample_queries(data, events, rng)
        targets = targets.scale_values(targets.repeat_per_entry(pooling.lengths > 0))
        pooled = pool_embeddings(pooling, self._embeddings[0])
        draws = rng.bit_generator.random_raw(pooled.size // 8).view(np.uint8).reshape(pooled.shape)
        dropout_mask = (draws >= int(256 * DROPOUT_RATE)) * np.float32(1 / (1 - DROPOUT_RATE))
        pooled *= dropout_mask
        activations = self._layers.run_forward(pooled)
        strata = (np.arange(NEGATIVE_COUNT) + rng.random(NEGATIVE_COUNT)) / NEGATIVE_COUNT
        negatives = data.negative_quantiles[:-1].searchsorted(strata)
        query_gradients = add_softmax_gradients(
            activations.queries, targets, negatives, self._embeddings[1], output[1]
        )
        gradients, pooled_gradients = self._layers.run_backward(activations, query_gradients)
        pooled_gradients *= dropout_mask
        add_pooled_gradients(pooling, pooled_gradients, output[0])
        return gradients
