"""The listwise gradient kernel, against the objective's NumPy definition."""

import numpy as np
import pytest

from quickwood.backends.cpu.listwise import ListwiseKernel
from quickwood.boosting import BoostingParams
from quickwood.jit.thread_pool import ThreadPool
from quickwood.objectives import Labels, create_objective


@pytest.mark.parametrize("thread_count", [1, 3])
def test_listwise_kernel_matches_numpy(thread_count):
    rng = np.random.default_rng(0)
    row_count = 7000  # about 5 rows per query, so some have one row or no relevant one
    relevance = rng.poisson(0.4, (row_count, 1))
    labels = Labels(relevance, group=rng.integers(1400, size=row_count))
    margins = 800 + 3 * rng.normal(size=row_count)
    actual = np.empty((2, row_count), np.float32)
    with ThreadPool(thread_count) as pool:
        ListwiseKernel(labels, pool).write_gradients(margins, *actual)
    objective = create_objective(BoostingParams(loss="listwise"), labels, None)
    np.testing.assert_allclose(actual, objective.compute_gradients(labels, margins), atol=1e-7)
