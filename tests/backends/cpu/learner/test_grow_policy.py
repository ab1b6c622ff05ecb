"""GrowPolicy, against sorted lists. Its functions are scalar code, so they run interpreted."""

import numpy as np
import pytest

from quickwood.backends.cpu.learner.grow_policy import (
    GrowPolicy,
    can_split,
    create_root,
    pop_batch,
    push_leaf,
    select_level,
    split_leaf,
)
from quickwood.backends.cpu.learner.records import SPLIT_INFO_DTYPE
from quickwood.backends.params import GrowthStrategy

ROOT_ROW_COUNT = 1000


def create_policy(params, max_batch_size=8):
    policy = GrowPolicy(params, max_batch_size)
    policy.leaves = policy.leaves.view(np.recarray)  # attribute access, as in compiled code
    policy.queue = policy.queue.view(np.recarray)
    create_root(policy, ROOT_ROW_COUNT, 0, 0.5)
    return policy


def create_split(**fields):
    split = np.zeros(1, SPLIT_INFO_DTYPE).view(np.recarray)[0]
    for name, value in fields.items():
        split[name] = value
    return split


@pytest.mark.parametrize("growth", [GrowthStrategy.LEAFWISE, GrowthStrategy.DEPTHWISE])
@pytest.mark.parametrize("seed", range(5))
def test_each_batch_is_a_prefix_of_the_sorted_queue(growth, seed, make_params):
    rng, max_leaves = np.random.default_rng(seed), 60
    policy = create_policy(make_params(growth=growth, max_leaves=max_leaves))
    gains, new_leaves = {}, [0]
    while policy.leaf_count < max_leaves:
        for leaf in new_leaves:
            gains[leaf] = np.float32(rng.exponential())
            push_leaf(policy, leaf, gains[leaf])
        expected = sorted(gains, key=gains.get, reverse=True)
        budget = max_leaves - policy.leaf_count
        max_size = min(budget, len(policy.batch))
        if growth == GrowthStrategy.DEPTHWISE:
            expected.sort(key=policy.leaves.depth.__getitem__)
        else:
            expected = [leaf for leaf in expected if gains[leaf] >= 0.6 * gains[expected[0]]]
            max_size = min(max_size, budget // 3 + 1 if budget > max_leaves // 6 else budget)
        pop_batch(policy)
        batch = policy.batch[: policy.batch_size].tolist()
        assert batch == expected[:max_size]
        new_leaves = batch + [split_leaf(policy, leaf, create_split()) for leaf in batch]
    assert policy.leaf_count == max_leaves


@pytest.mark.parametrize(
    ("direction", "lower_bounds", "upper_bounds"),
    [(0, [-8, -8], [8, 8]), (1, [-8, 3], [3, 8]), (-1, [3, -8], [8, 3])],
)
def test_children_divide_the_rows_and_the_monotone_bounds(
    direction, lower_bounds, upper_bounds, make_params
):
    constraints = np.array([direction], np.int32)
    policy = create_policy(make_params(monotone_constraints=constraints, max_delta_step=4.0))
    assert split_leaf(policy, 0, create_split(left_row_count=300, midpoint=3, extra_l2=10)) == 1
    children = policy.leaves[:2]
    assert children.row_count.tolist() == [300, 700]
    assert children.depth.tolist() == [1, 1]
    assert children.lower_bound.tolist() == lower_bounds
    assert children.upper_bound.tolist() == upper_bounds
    assert children.seed[0] != children.seed[1]
    assert policy.leaf_extra_l2[:2].tolist() == [10, 10]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"min_samples_leaf": 150}, [True, True]),
        ({"min_samples_leaf": 151}, [False, True]),
        ({"max_depth": 1}, [False, False]),
        ({"max_leaves": 2}, [False, False]),
        ({"growth": GrowthStrategy.SYMMETRIC, "max_leaves": 3}, [False, False]),
        ({"growth": GrowthStrategy.SYMMETRIC, "min_samples_leaf": 151}, [True, True]),
    ],
)
def test_limits_decide_which_leaves_can_split(options, expected, make_params):
    policy = create_policy(make_params(**options))
    split_leaf(policy, 0, create_split(left_row_count=300))
    assert [can_split(policy, leaf) for leaf in policy.leaves[:2]] == expected


def test_a_symmetric_batch_is_the_whole_level(make_params):
    policy = create_policy(make_params(growth=GrowthStrategy.SYMMETRIC, max_leaves=16))
    for depth in range(4):
        select_level(policy)
        assert policy.batch[: policy.batch_size].tolist() == list(range(2**depth))
        for leaf in range(policy.batch_size):
            split_leaf(policy, leaf, create_split())
