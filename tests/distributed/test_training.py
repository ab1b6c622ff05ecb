"""Data-parallel training gives the same trees as a single process. Threads simulate the workers."""

import socket

import numpy as np
import pytest

from quickwood import InputError
from quickwood.boosting import BoostingParams, Dataset, train_booster
from quickwood.collective import Communicator
from quickwood.core.execution import ExecutionContext
from quickwood.distributed.allreduce import TOKEN_BYTES, TcpAllreduce

CONFIGURATIONS = {
    "deep": {"max_leaves": 400, "min_samples_leaf": 2},
    "goss": {"sampling": "goss", "subsample": 0.3, "learning_rate": 0.5, "colsample_bytree": 0.5},
    "symmetric": {
        "growth": "symmetric",
        "min_samples_leaf": 1,
        "random_strength": 1,
        "newton_steps": 3,
    },
    "multiclass": {"loss": "log_loss", "classes": 3, "vector_leaves": True, "boosting": "dart"},
    "categorical": {"categorical": [0], "stop_loss": 0.1},
    "quantiles": {"loss": "quantile", "quantile": [0.2, 0.7], "subsample": 0.5},
    "forest": {"boosting": "forest", "loss": "log_loss", "classes": 3, "vector_leaves": True},
    "lambdarank": {"loss": "lambdarank"},
    "listwise": {"loss": "listwise", "stop_loss": 0.99},
    "cox": {"loss": "cox", "eval_metric": ["cox", "concordance"], "stop_loss": 0.0},
    "aft": {"loss": "aft"},
    "custom_loss": {"loss": lambda y, margins: (margins - margins.mean() - y, np.ones(len(y)))},
}


@pytest.mark.parametrize("options", CONFIGURATIONS.values(), ids=CONFIGURATIONS)
def test_distributed_model_equals_local_model(run_workers, options):
    rng = np.random.default_rng(0)
    row_count = 21_000
    worker_count = 4
    X = np.hstack([rng.integers(9, size=(row_count, 3)), rng.normal(size=(row_count, 6))])
    # Zeros and missing values give each shard a different bin layout.
    X[:7000, 3:6] = 0
    X[-500:, 1] = np.nan
    y = np.digitize(np.nansum(np.sin(X), axis=1), [-1, 1])
    if options.get("loss") in ("cox", "aft"):
        y = np.ceil(rng.exponential(5 + 5 * y)) * rng.choice([1, -1], row_count)
    # Some queries span several shards.
    query_ids = (np.arange(row_count) + 3000 * (rng.random(row_count) < 0.01)) // 37
    dataset = Dataset(X, y, rng.uniform(1, 2, row_count), group=query_ids)
    params = BoostingParams(n_estimators=5, **options)
    transports = [TcpAllreduce("127.0.0.1") for _ in range(worker_count)]
    with socket.create_connection(transports[0].address) as unauthenticated_client:
        unauthenticated_client.sendall(bytes(2 * TOKEN_BYTES))

    def run_worker(context):
        thread_count = 1 + context.communicator.rank % 2
        return train_booster(params, dataset, context=context.with_thread_count(thread_count))

    expected = train_booster(params, dataset)
    for actual in run_workers(worker_count, run_worker, transports):
        np.testing.assert_array_equal(actual.predict_raw(X), expected.predict_raw(X))
        np.testing.assert_array_equal(actual.trees.leaf_row_counts, expected.trees.leaf_row_counts)
    assert transports[0].traffic["calls"] > 5


def test_distributed_ordered_boosting_is_rejected():
    params = BoostingParams(boosting="ordered")
    context = ExecutionContext(communicator=Communicator(0, 2, allreduce_sum=print))
    with pytest.raises(InputError, match=r"ray_workers.*ordered|ordered.*ray_workers"):
        train_booster(params, Dataset(np.eye(3), np.ones(3)), context=context)


@pytest.mark.parametrize("growth", ["leafwise", "symmetric"])
def test_distributed_requantization_matches_local(run_workers, growth):
    X = np.random.default_rng(0).random((9000, 2))
    has_low_weight = np.arange(9000) > 2
    y = np.where(has_low_weight, np.sin(6 * X[:, 1]), 0)
    dataset = Dataset(X, y, np.where(has_low_weight, 1e-9, 1e6))
    params = BoostingParams(n_estimators=3, min_samples_leaf=1, min_child_weight=0, growth=growth)
    expected = train_booster(params, dataset).predict(X)
    for actual in run_workers(2, lambda context: train_booster(params, dataset, context=context)):
        np.testing.assert_array_equal(actual.predict(X), expected)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_distributed_training_on_several_targets_matches_local(run_workers, loss):
    X = np.random.default_rng(0).random((9000, 2))
    dataset = Dataset(X, np.sin(6 * X) * [1, 1e6])
    params = BoostingParams(
        loss=loss, n_estimators=3, vector_leaves=True, sketch_size=1, stop_loss=0
    )
    expected = train_booster(params, dataset)
    for actual in run_workers(2, lambda context: train_booster(params, dataset, context=context)):
        np.testing.assert_array_equal(actual.predict(X), expected.predict(X))
        np.testing.assert_array_equal(
            actual.eval_history["training"], expected.eval_history["training"]
        )
