"""The growth policy: which leaves may split, and which of them split next."""

from typing import Annotated

import numpy as np

from quickwood.backends.constants import BUDGET_DIVISOR, FINAL_BATCH_DIVISOR, MIN_GAIN_FRACTION
from quickwood.backends.cpu.learner.records import (
    LEAF_INFO_DTYPE,
    MAX_FLOAT32,
    NO_SLOT,
    LeafInfo,
    LeafInfoSpan,
    SplitInfo,
)
from quickwood.backends.params import GrowthStrategy, TreeParams
from quickwood.jit.compiler import inline_function
from quickwood.jit.random import hash_index
from quickwood.jit.spans import Float64Span, Int32Span, RecordSpan
from quickwood.jit.structs import Struct, create_record_dtype

# The lowest depth splits first, and then the highest gain. Leaf-wise growth stores a depth of 0.
_QUEUE_ENTRY_DTYPE = create_record_dtype(leaf="i4", depth="i4", gain="f4")
type _QueueSpan = Annotated[RecordSpan, _QUEUE_ENTRY_DTYPE]
type _QueueEntry = np.record


class GrowPolicy(Struct):
    """Owns the leaves of the current tree, and a priority queue of those that have a split.

    A split reuses the parent's index for the left child and appends the right child.
    """

    is_leafwise: bool
    is_symmetric: bool  # depth-wise if neither
    max_leaves: int
    max_depth: int
    min_samples_leaf: int
    max_delta_step: float
    monotone_constraints: Int32Span

    leaves: LeafInfoSpan
    leaf_count: int
    leaf_extra_l2: Float64Span
    queue: _QueueSpan  # a binary heap of the leaves that have a split
    queue_size: int
    batch: Int32Span  # the leaves to split in the current step
    batch_size: int

    def __init__(self, params: TreeParams, max_batch_size: int) -> None:
        super().__init__(
            is_leafwise=params.growth == GrowthStrategy.LEAFWISE,
            is_symmetric=params.growth == GrowthStrategy.SYMMETRIC,
            max_leaves=params.max_leaves,
            max_depth=params.max_depth,
            min_samples_leaf=params.min_samples_leaf,
            max_delta_step=params.max_delta_step,
            monotone_constraints=params.monotone_constraints,
            leaves=np.zeros(params.max_leaves, LEAF_INFO_DTYPE),
            leaf_extra_l2=np.zeros(params.max_leaves),
            queue=np.zeros(params.max_leaves + 1, _QUEUE_ENTRY_DTYPE),
            batch=np.zeros(max_batch_size, np.int32),
        )


@inline_function
def create_root(policy: GrowPolicy, row_count: int, seed: int, value_unit: float) -> None:
    """Start a tree of one leaf. `value_unit` is the real value of a quantized leaf value of 1."""
    root = policy.leaves[0]
    root.row_count = row_count
    root.depth = 0
    root.slot = NO_SLOT
    root.seed = hash_index(seed, -1)
    root.center = root.gradient_ratio = 0
    root.upper_bound = min(policy.max_delta_step / value_unit, MAX_FLOAT32)
    root.lower_bound = -root.upper_bound
    policy.leaf_extra_l2[0] = 0
    policy.leaf_count = 1
    policy.queue_size = policy.batch_size = 0


@inline_function
def can_split(policy: GrowPolicy, leaf: LeafInfo) -> bool:
    """Return whether the depth, leaf and row limits allow `leaf` to split."""
    if leaf.depth >= policy.max_depth:
        return False
    if policy.is_symmetric:
        return 2 * policy.leaf_count <= policy.max_leaves
    return policy.leaf_count < policy.max_leaves and leaf.row_count >= 2 * policy.min_samples_leaf


@inline_function
def split_leaf(policy: GrowPolicy, parent: int, split: SplitInfo) -> int:
    """Turn leaf `parent` into its left child, and return the index of the new right child.

    The left child keeps the parent's histogram slot.
    """
    child = policy.leaf_count
    policy.leaf_count += 1
    left, right = policy.leaves[parent], policy.leaves[child]
    left.depth += 1
    left.search_index = -1
    policy.leaves[child] = left
    policy.leaf_extra_l2[parent] = policy.leaf_extra_l2[child] = split.extra_l2
    right.slot = NO_SLOT
    right.row_count = left.row_count - split.left_row_count
    left.row_count = split.left_row_count
    right.seed = hash_index(left.seed, -2)
    left.seed = hash_index(left.seed, -1)
    direction = policy.monotone_constraints[split.feature]
    if direction > 0:
        left.upper_bound = right.lower_bound = split.midpoint
    elif direction < 0:
        left.lower_bound = right.upper_bound = split.midpoint
    return child


@inline_function
def rescale_bounds(leaf: LeafInfo, factor: float) -> None:
    """Multiply the value bounds of `leaf` by `factor`, within the range of float32."""
    leaf.lower_bound = min(max(leaf.lower_bound * factor, -MAX_FLOAT32), MAX_FLOAT32)
    leaf.upper_bound = min(max(leaf.upper_bound * factor, leaf.lower_bound), MAX_FLOAT32)


@inline_function
def _has_priority(entry: _QueueEntry, other: _QueueEntry) -> bool:
    """Return whether `entry` splits before `other`. Branchless: the result is unpredictable."""
    return (entry.depth < other.depth) | ((entry.depth == other.depth) & (entry.gain > other.gain))


@inline_function
def push_leaf(policy: GrowPolicy, leaf_index: int, gain: float) -> None:
    """Push `leaf_index` onto the priority queue, with the `gain` of its best split."""
    queue, node = policy.queue, policy.queue_size
    policy.queue_size += 1
    entry = queue[node + 1]  # beyond the heap, so it is not overwritten while sifting
    entry.leaf, entry.gain = leaf_index, gain
    entry.depth = 0 if policy.is_leafwise else policy.leaves[leaf_index].depth
    while node and _has_priority(entry, queue[(node - 1) >> 1]):
        queue[node] = queue[(node - 1) >> 1]
        node = (node - 1) >> 1
    queue[node] = entry


@inline_function
def pop_batch(policy: GrowPolicy) -> None:
    """Move the leaves to split next from the queue to `batch`, in priority order."""
    queue = policy.queue
    budget = policy.max_leaves - policy.leaf_count
    max_size = min(policy.queue_size, len(policy.batch), budget)
    min_gain = 0.0
    if policy.is_leafwise and max_size:
        if budget > policy.max_leaves // FINAL_BATCH_DIVISOR:
            max_size = min(max_size, budget // BUDGET_DIVISOR + 1)
        min_gain = MIN_GAIN_FRACTION * queue[0].gain

    policy.batch_size = 0
    while policy.batch_size < max_size and queue[0].gain >= min_gain:
        policy.batch[policy.batch_size] = queue[0].leaf
        policy.batch_size += 1
        # Sift the last entry down from the root.
        policy.queue_size -= 1
        size = policy.queue_size
        last_entry, node = queue[size], 0
        while 2 * node + 1 < size:
            child = 2 * node + 1
            child += (child + 1 < size) & _has_priority(queue[child + 1], queue[child])
            if not _has_priority(queue[child], last_entry):
                break
            queue[node] = queue[child]
            node = child
        queue[node] = last_entry


@inline_function
def select_level(policy: GrowPolicy) -> None:
    """Put every leaf in `batch`, as symmetric growth does."""
    policy.batch_size = policy.leaf_count
    for leaf_index in range(policy.leaf_count):
        policy.batch[leaf_index] = leaf_index
