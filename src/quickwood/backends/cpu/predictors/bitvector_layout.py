"""Building a `BitvectorModel`: the leaves of each tree from left to right."""

import numpy as np

from quickwood.backends.cpu.predictors.binned_ensemble import BinnedEnsemble
from quickwood.backends.cpu.predictors.bitvector import (
    BITVECTOR_LEAF_DTYPE,
    BITVECTOR_TREE_DTYPE,
    LEAVES_PER_GROUP,
    MAX_BITVECTOR_LEAVES,
    MAX_CONDITIONS,
    BitvectorLeafSpan,
    BitvectorModel,
    BitvectorTreeSpan,
)
from quickwood.backends.cpu.predictors.conditions import (
    FALSE_CONDITION,
    TRUE_CONDITION,
    evaluate_conditions,
    find_distinct_conditions,
)
from quickwood.backends.cpu.predictors.leaf_accumulation import (
    build_value_table,
    get_leaf_alignment,
)
from quickwood.backends.cpu.predictors.row_masks import MASK_WORDS
from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.spans import Int32Span, Int64Span, UInt8Span, allocate_aligned, round_up
from quickwood.jit.structs import Struct
from quickwood.tree.buffer import TreeBuffer

_LEAF_INDEX_BITS = 8


def build_bitvector_model(
    ensemble: BinnedEnsemble, base_score: np.ndarray
) -> BitvectorModel | None:
    """Return the model, or None if it exceeds `MAX_BITVECTOR_LEAVES` or `MAX_CONDITIONS`."""
    buffer = ensemble.buffer
    leaf_counts = buffer.trees["split_count"] + 1
    if leaf_counts.max(initial=0) > MAX_BITVECTOR_LEAVES:
        return None
    conditions, split_conditions = find_distinct_conditions(ensemble)
    if len(conditions.splits) > MAX_CONDITIONS:
        return None

    # The first MAX_BITVECTOR_LEAVES positions hold zeros, for the unused slots of a tree batch.
    alignment = max(LEAVES_PER_GROUP, get_leaf_alignment(buffer.values_per_leaf))
    padded_leaf_counts = round_up(leaf_counts, alignment)
    tree_offsets = np.cumsum(np.append(MAX_BITVECTOR_LEAVES, padded_leaf_counts))
    trees = np.zeros(buffer.tree_count, BITVECTOR_TREE_DTYPE)
    trees["first_leaf"] = tree_offsets[:-1]
    trees["first_output"] = buffer.trees["first_output"]
    job = _LeafOrderJob(
        buffer=buffer,
        split_conditions=split_conditions,
        is_zero_leaf=(~buffer.values.any(axis=1)).view(np.uint8),
        leaf_positions=np.empty(len(buffer.values), np.int64),
        trees=trees,
        leaves=allocate_aligned(tree_offsets[-1], BITVECTOR_LEAF_DTYPE),
        next_leaves=np.zeros(MAX_BITVECTOR_LEAVES, np.int32),
    )
    _order_leaves.call(job.address)

    value_table = build_value_table(buffer.values, job.leaf_positions, tree_offsets[-1])
    return BitvectorModel(
        conditions=conditions,
        trees=trees[np.argsort(trees["first_output"], kind="stable")],
        leaves=job.leaves,
        values=value_table.values,
        base_score=base_score,
        evaluate_conditions=evaluate_conditions,
        add_values=value_table.add_values,
    )


class _LeafOrderJob(Struct):
    """The arguments of `_order_leaves`."""

    buffer: TreeBuffer
    split_conditions: Int64Span  # per split of `buffer`
    is_zero_leaf: UInt8Span  # per leaf of `buffer`
    leaf_positions: Int64Span  # output: the index in `leaves` of each leaf of `buffer`
    trees: BitvectorTreeSpan  # output: leaf counts, gates and symmetric depths
    leaves: BitvectorLeafSpan  # output
    next_leaves: Int32Span  # scratch: a linked list of one tree's leaves, from left to right


@NativeFunction
def _order_leaves(job: _LeafOrderJob) -> None:
    """Order each tree's leaves from left to right, and detect gates and symmetric trees."""
    buffer, next_leaves = job.buffer, job.next_leaves
    for tree_index in range(buffer.tree_count):
        tree = job.trees[tree_index]
        first_split = buffer.trees[tree_index].first_split
        split_count = buffer.trees[tree_index].split_count
        splits = buffer.splits[first_split:]
        conditions = job.split_conditions[first_split:]
        positions = job.leaf_positions[first_split + tree_index :]
        is_zero_leaf = job.is_zero_leaf[first_split + tree_index :]
        for split in range(split_count):  # a new leaf directly follows the leaf that was split
            next_leaves[split + 1] = next_leaves[splits[split].leaf]
            next_leaves[splits[split].leaf] = split + 1

        leaf = 0  # the leftmost leaf behind the gate
        if split_count and splits[0].left < 0 and is_zero_leaf[0]:
            leaf = 1
            tree.leaf_count = split_count
            tree.gate_condition, tree.gate_xor = conditions[0], 0
            positions[0] = tree.first_leaf + split_count
        elif split_count and splits[0].right < 0 and is_zero_leaf[1]:
            tree.leaf_count = split_count
            tree.gate_condition, tree.gate_xor = conditions[0], -1
            positions[1] = tree.first_leaf + split_count
        else:  # no gate: all rows pass
            tree.leaf_count = split_count + 1
            tree.gate_condition, tree.gate_xor = FALSE_CONDITION, -1

        leaves = job.leaves[tree.first_leaf :]
        positions[leaf] = tree.first_leaf
        leaves[0].condition = TRUE_CONDITION
        for rank in range(1, tree.leaf_count):
            leaf = next_leaves[leaf]
            positions[leaf] = tree.first_leaf + rank
            leaves[rank].condition = conditions[leaf - 1]
            leaves[rank].parent = (positions[splits[leaf - 1].leaf] - tree.first_leaf) * MASK_WORDS
        tree.symmetric_depth = _compute_symmetric_depth(leaves, tree.leaf_count)
        if tree.symmetric_depth:  # keep only the condition of each bit of the leaf index
            for bit in range(_LEAF_INDEX_BITS):
                is_used = bit < tree.symmetric_depth
                leaves[bit].condition = leaves[1 << bit].condition if is_used else FALSE_CONDITION


@inline_function
def _compute_symmetric_depth(leaves: BitvectorLeafSpan, leaf_count: int) -> int:
    """Return the depth if each bit of the leaf index is the result of one condition, else 0."""
    depth = 0
    for index in range(1, leaf_count):
        leaf = leaves[index]
        lowest_bit = index & -index
        parent = (index - lowest_bit) * MASK_WORDS
        if leaf.parent != parent or leaf.condition != leaves[lowest_bit].condition:
            return 0
        depth += index == lowest_bit
    return depth if leaf_count == 1 << depth else 0
