"""Link functions on blocks of rows."""

from functools import partial

import numpy as np
import pytest

from quickwood.core.execution import ExecutionContext
from quickwood.objectives import LINKS, apply_link_in_blocks, compute_binary_probabilities


@pytest.mark.parametrize(
    ("link", "shape"),
    [
        (partial(compute_binary_probabilities, "logistic"), (300_001,)),
        (LINKS["exp"], (300_001,)),
        (LINKS["softmax"], (50_001, 7)),
        (LINKS["sorted"], (100_001, 3)),
    ],
)
def test_link_in_blocks_is_bit_identical(link, shape):
    margins = np.random.default_rng(0).normal(size=shape)
    actual = apply_link_in_blocks(link, margins, ExecutionContext(thread_count=3))
    np.testing.assert_array_equal(actual, link(margins))
