"""The parallel quantiles of leaves."""

import numpy as np
import pytest

from quickwood.backends.cpu.leaf_quantiles import LeafQuantileSolver
from quickwood.jit.thread_pool import ThreadPool

ROW_COUNT = 13_001


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("level", [0.05, 0.5, 0.9])
@pytest.mark.parametrize("factor_names", [(), ("weights",), ("weights", "multipliers")])
def test_leaf_quantiles_match_numpy_and_are_zero_for_empty_leaves(
    thread_count, level, factor_names
):
    rng = np.random.default_rng(0)
    leaf_indices = 2 * rng.integers(3, size=ROW_COUNT, dtype=np.int32)
    target = np.round(rng.gamma(2, 1 + leaf_indices), 2)  # rounded, so that there are ties
    margins = rng.integers(2, size=ROW_COUNT).astype(np.float64)
    factors = {name: rng.integers(4, size=ROW_COUNT).astype(np.float32) for name in factor_names}
    weights = np.prod([np.ones(ROW_COUNT), *factors.values()], axis=0)
    expected = np.zeros(6)
    for leaf in (0, 2, 4):
        in_leaf = leaf_indices == leaf
        expected[leaf] = np.quantile(
            (target - margins)[in_leaf], level, weights=weights[in_leaf], method="inverted_cdf"
        )
    with ThreadPool(thread_count) as pool:
        solver = LeafQuantileSolver(target, pool)
        for name, values in factors.items():
            setattr(solver, name, values)
        actual = solver.compute_quantiles(leaf_indices, 6, margins, level)
    np.testing.assert_array_equal(actual, expected)
