"""The number of threads that a fit starts."""

import threading

import numpy as np
import pytest

from quickwood.boosting import BoostingParams, Dataset, train_booster
from quickwood.core.execution import ExecutionContext


@pytest.mark.parametrize(("row_count", "max_thread_count"), [(1000, 1), (10_000, 4)])
def test_small_table_uses_few_threads_and_gives_the_same_model(row_count, max_thread_count):
    matrix = np.random.default_rng(0).normal(size=(row_count, 10))
    dataset, params = Dataset(matrix, matrix[:, 0] * matrix[:, 1]), BoostingParams(n_estimators=20)
    initial_count, worker_counts = threading.active_count(), []

    def record_worker_count(_):
        worker_counts.append(threading.active_count() - initial_count)

    context = ExecutionContext(thread_count=64)
    booster = train_booster(params, dataset, context=context, callbacks=[record_worker_count])
    assert max(worker_counts) < max_thread_count
    expected = train_booster(params, dataset).predict(matrix)
    np.testing.assert_array_equal(booster.predict(matrix, context), expected)
