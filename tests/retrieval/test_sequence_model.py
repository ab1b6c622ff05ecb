"""The sequence model: gradients against finite differences, and learning of known rules."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from quickwood.core.errors import InputError
from quickwood.core.execution import SERIAL_CONTEXT, ExecutionContext
from quickwood.retrieval import EventLog, SegmentedLog
from quickwood.retrieval import sequence_network as network
from quickwood.retrieval.csr import CsrMatrix
from quickwood.retrieval.event_log import UserHistories
from quickwood.retrieval.sequence_gradients import (
    EmbeddingGradients,
    add_pooled_gradients,
    add_softmax_gradients,
)
from quickwood.retrieval.sequence_model import QUANTIZATION_SCALE
from quickwood.retrieval.sequence_trainer import SequenceTrainer

ITEM_COUNT = 20


def create_second_order_log(user_count, seed):
    """Return sequences in which the two previous items determine the next, and neither alone."""
    items = np.random.default_rng(seed).integers(ITEM_COUNT, size=(user_count, 3))
    items[:, 2] = (items[:, 0] % 2 + items[:, 1] % 2) % 2 + ITEM_COUNT
    users, times = np.indices(items.shape).reshape(2, -1)
    return EventLog.from_events(users, items.ravel(), times, user_count, ITEM_COUNT + 2)


def get_histories(log):
    return SegmentedLog.from_single_segment(log).get_histories(np.arange(log.user_count))


def predict_items(model, log):
    scores = model.compute_probabilities(get_histories(log)).values.reshape(log.user_count, -1)
    assert np.allclose(scores.sum(axis=1), 1, atol=1e-5)
    return model.items[scores.argmax(axis=1)]


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    items, times = np.array([3, 1, 4, 1, 5], np.uint32), np.array([0.0, 1, 1, 0, 2])
    histories = UserHistories(np.arange(2), np.array([0, 3, 5]), items, times)
    targets = CsrMatrix(np.array([0, 2, 3]), np.uint32([0, 2, 5]), np.float32([0.5, 0.25, 1]))
    negatives = np.array([1, 2, 2, 4])
    inputs, outputs = 0.1 * rng.standard_normal((2, 6, network.EMBEDDING_SIZE), np.float32)
    parameters = 0.2 * rng.standard_normal(network.DENSE_PARAMETER_COUNT, np.float32)

    def compute_loss(inputs, outputs, parameters):
        pooled = []
        for event_items, ages in (([3, 1, 4], [2, 0, 0]), ([1, 5], [1, 0])):
            weights = np.array(network.DECAY_RATES)[:, None] ** ages
            weights /= np.linalg.norm(weights, axis=1, keepdims=True)
            pooled.append(weights @ inputs[event_items])
        queries = network.DenseLayers.from_vector(parameters).run_forward(np.array(pooled)).queries
        exponentials = np.exp(network.LOGIT_SCALE * queries @ outputs.T)[targets.get_row_indices()]
        positives = exponentials[np.arange(3), targets.columns]
        return targets.values @ np.log1p(exponentials[:, negatives].sum(axis=1) / positives)

    pooling = network.PoolingWeights.allocate(2)
    offsets, item_rows = histories.offsets, np.arange(6, dtype=np.int32)
    network.fill_latest_events(histories, offsets[:-1], offsets[1:], item_rows, pooling)
    layers = network.DenseLayers.from_vector(parameters)
    activations = layers.run_forward(network.pool_embeddings(pooling, inputs))
    input_sums, output_sums = EmbeddingGradients.allocate(6), EmbeddingGradients.allocate(6)
    gradients = add_softmax_gradients(activations.queries, targets, negatives, outputs, output_sums)
    dense_gradients, pooled_gradients = layers.run_backward(activations, gradients)
    add_pooled_gradients(pooling, pooled_gradients, input_sums)

    for index, gradient in enumerate((input_sums.values, output_sums.values, dense_gradients)):
        arguments = [array.astype(np.float64) for array in (inputs, outputs, parameters)]
        loss, step = compute_loss(*arguments), 1e-7 * rng.standard_normal(gradient.shape)
        arguments[index] += step
        assert compute_loss(*arguments) - loss == pytest.approx((gradient * step).sum(), rel=2e-3)


def test_model_learns_a_second_order_rule():
    trainer = SequenceTrainer(0)
    model = trainer.train(create_second_order_log(3000, seed=0), 5, SERIAL_CONTEXT)
    test_log = create_second_order_log(200, seed=1)
    predictions = predict_items(model, test_log.filter_events(test_log.times < 2))
    assert np.mean(predictions == test_log.items[test_log.times == 2]) > 0.95  # first order: 0.5


def test_probabilities_match_the_softmax_of_the_embeddings():
    log = create_second_order_log(500, seed=0)
    model, histories = SequenceTrainer(0).train(log, 1, SERIAL_CONTEXT), get_histories(log)
    queries, _ = model._encode_histories(histories)
    cosines = queries @ model.output_embeddings / QUANTIZATION_SCALE
    expected = softmax(network.LOGIT_SCALE * cosines + model.biases, axis=1)
    assert np.allclose(model.compute_probabilities(histories).values, expected.ravel(), rtol=0.15)


def test_model_does_not_depend_on_thread_count_or_on_other_users_of_a_request():
    log = create_second_order_log(500, seed=0)
    first, second = (
        SequenceTrainer(0).train(log, 1, ExecutionContext(thread_count)) for thread_count in (1, 3)
    )
    scores = first.compute_probabilities(get_histories(log))
    last_user = SegmentedLog.from_single_segment(log).get_histories(np.array([499]))
    expected = scores.take_rows(np.array([499])).values
    assert np.array_equal(second.compute_probabilities(last_user).values, expected)


def test_model_covers_only_items_of_its_training_log():
    log, trainer = create_second_order_log(500, seed=0), SequenceTrainer(0)
    model = trainer.train(log.filter_events(log.times < 2), 1, SERIAL_CONTEXT)
    assert sorted(model.items) == list(range(ITEM_COUNT))
    unknown_items = get_histories(log.filter_events(log.times == 2))
    assert not len(model.compute_probabilities(unknown_items).columns)
    assert len(trainer.train(log, 1, SERIAL_CONTEXT).items) == ITEM_COUNT + 2
    with pytest.raises(InputError, match="SequenceModel"):
        replace(model, biases=model.biases[1:]).validate_fields()
    with pytest.raises(InputError, match="SequenceModel"):
        model.validate_items(ITEM_COUNT - 1)
