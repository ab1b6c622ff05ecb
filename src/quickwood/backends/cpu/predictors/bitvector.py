"""The bitvector predictor: one bit per row, so one instruction applies a split to a whole block.

Each distinct split condition is evaluated once per block, however many splits share it. A row is a
candidate for a leaf if it satisfies the condition of every right branch on the path to that leaf,
and the row's leaf is the rightmost candidate. A leaf therefore costs one AND, and a priority
encoder converts the candidate masks to leaf indices.
"""

from typing import Annotated

import numpy as np

from quickwood.backends.cpu.bins.column_matrix import ROUTING_BLOCK_ROWS, ColumnBinMatrix
from quickwood.backends.cpu.predictors.conditions import (
    IN_BLOCK_CONDITION,
    ConditionSet,
    ConditionWorkspace,
    EvaluateConditionsFunction,
)
from quickwood.backends.cpu.predictors.leaf_accumulation import (
    TREES_PER_BATCH,
    LeafAccumulator,
    get_output_sums,
)
from quickwood.backends.cpu.predictors.row_masks import (
    MASK_WORDS,
    BitPlanes,
    allocate_masks,
    broadcast_word,
    is_empty_mask,
    load_mask,
    select_bits,
    store_bit_planes,
)
from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.intrinsics import call_native, prefetch
from quickwood.jit.spans import Float64Span, Int32Span, Int64Span, RecordSpan, allocate_aligned
from quickwood.jit.structs import Struct, create_record_dtype
from quickwood.jit.vectors import Vector, store

MAX_BITVECTOR_LEAVES = 256  # a leaf index must fit in one byte
MAX_CONDITIONS = 1 << 17  # with more, the masks are too large for the cache
LEAVES_PER_GROUP = 16  # the width of the priority encoder; trees are padded to a multiple
_GROUP_INDEX_BITS = 4
_VALUES_PER_CACHE_LINE = 8
_LEAVES_PER_CACHE_LINE = 8
_PREFETCH_DISTANCE = 2  # in trees

# Leaves are ordered from left to right. The candidates of a leaf are those candidates of leaf
# `parent` that satisfy `condition`. Both fields are the offsets of masks. The leftmost leaf is its
# own parent, with a condition that is always true.
BITVECTOR_LEAF_DTYPE = create_record_dtype(condition="u4", parent="u4")
# A gate is a root split with a zero-valued leaf on one side. That leaf gets the index
# `leaf_count`, and the tree is skipped if the gate sends all rows of a block there.
BITVECTOR_TREE_DTYPE = create_record_dtype(
    first_leaf="i8",
    leaf_count="i4",  # excluding the zero leaf of a gate
    first_output="i4",
    gate_condition="i4",  # `FALSE_CONDITION` if there is no gate
    gate_xor="i2",  # 0 or -1: a row passes the gate if its condition bit XOR this is set
    symmetric_depth="i2",  # 0 unless the tree is symmetric
)
type BitvectorLeafSpan = Annotated[RecordSpan, BITVECTOR_LEAF_DTYPE]
type BitvectorTreeSpan = Annotated[RecordSpan, BITVECTOR_TREE_DTYPE]


class BitvectorModel(Struct):
    """An ensemble in the layout of the bitvector predictor."""

    conditions: ConditionSet
    trees: BitvectorTreeSpan  # stably sorted by `first_output`
    leaves: BitvectorLeafSpan
    values: Float64Span
    base_score: Float64Span
    evaluate_conditions: EvaluateConditionsFunction
    add_values: NativeFunction[[LeafAccumulator, int, int, int]]


class BitvectorWorkspace(Struct):
    """One thread's scratch space."""

    conditions: ConditionWorkspace
    candidate_masks: Int64Span  # the candidate rows of each leaf
    group_index_masks: Int64Span  # constant: each bit of each group's index, for all rows
    tree_indices: Int32Span
    accumulator: LeafAccumulator

    def __init__(self, model: BitvectorModel) -> None:
        candidate_masks = allocate_masks(MAX_BITVECTOR_LEAVES)
        candidate_masks[:MASK_WORDS] = -1  # every row is a candidate for the leftmost leaf
        groups = np.arange(MAX_BITVECTOR_LEAVES // LEAVES_PER_GROUP)
        group_bits = (groups[:, None] >> np.arange(_GROUP_INDEX_BITS)) & 1
        group_index_masks = allocate_masks(group_bits.size)
        group_index_masks[:] = -group_bits.repeat(MASK_WORDS)
        super().__init__(
            conditions=ConditionWorkspace(model.conditions),
            candidate_masks=candidate_masks,
            group_index_masks=group_index_masks,
            tree_indices=allocate_aligned(len(model.trees), np.int32),
            accumulator=LeafAccumulator(model.values, len(model.base_score)),
        )


@inline_function
def _encode_four(
    mask0: Vector, mask1: Vector, mask2: Vector, mask3: Vector
) -> tuple[Vector, Vector, Vector]:
    """A 4-to-2 priority encoder.

    Returns, for each row, whether any mask is set, and bits 0 and 1 of the last set mask's index.
    """
    bit1 = mask2 | mask3
    return mask0 | mask1 | bit1, mask3 | (mask1 & (mask2 ^ -1)), bit1


@inline_function
def _find_candidates(
    leaves: BitvectorLeafSpan, index: int, conditions: Int64Span, candidates: Int64Span
) -> Vector:
    """Return the candidate rows of leaf `index`, and store them for its children."""
    leaf = leaves[index]
    mask = load_mask(candidates, leaf.parent) & load_mask(conditions, leaf.condition)
    store(candidates, index * MASK_WORDS, mask)
    return mask


@inline_function
def _encode_quarter(
    leaves: BitvectorLeafSpan, first: int, conditions: Int64Span, candidates: Int64Span
) -> tuple[Vector, Vector, Vector]:
    """Apply `_encode_four` to the candidates of the four leaves from index `first`."""
    return _encode_four(
        _find_candidates(leaves, first, conditions, candidates),
        _find_candidates(leaves, first + 1, conditions, candidates),
        _find_candidates(leaves, first + 2, conditions, candidates),
        _find_candidates(leaves, first + 3, conditions, candidates),
    )


@inline_function
def _encode_group(
    leaves: BitvectorLeafSpan, first: int, conditions: Int64Span, candidates: Int64Span
) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    """A 16-to-4 priority encoder: like `_encode_quarter`, with bits 0 to 3 of the index."""
    any0, low0, high0 = _encode_quarter(leaves, first, conditions, candidates)
    any1, low1, high1 = _encode_quarter(leaves, first + 4, conditions, candidates)
    any2, low2, high2 = _encode_quarter(leaves, first + 8, conditions, candidates)
    any3, low3, high3 = _encode_quarter(leaves, first + 12, conditions, candidates)
    any_set, bit2, bit3 = _encode_four(any0, any1, any2, any3)
    bit0 = select_bits(bit3, select_bits(any3, low3, low2), select_bits(any1, low1, low0))
    bit1 = select_bits(bit3, select_bits(any3, high3, high2), select_bits(any1, high1, high0))
    return any_set, bit0, bit1, bit2, bit3


@inline_function
def _encode_leaves(
    leaves: BitvectorLeafSpan, leaf_count: int, conditions: Int64Span, workspace: BitvectorWorkspace
) -> BitPlanes:
    """Return the bits of each row's leaf index: its index in its group, then that of the group."""
    candidates, group_masks = workspace.candidate_masks, workspace.group_index_masks
    bit0 = bit1 = bit2 = bit3 = bit4 = bit5 = bit6 = bit7 = broadcast_word(0)
    for group in range((leaf_count + LEAVES_PER_GROUP - 1) // LEAVES_PER_GROUP):
        any_set, low0, low1, low2, low3 = _encode_group(
            leaves, group * LEAVES_PER_GROUP, conditions, candidates
        )
        group_bits = group_masks[group * _GROUP_INDEX_BITS * MASK_WORDS :]
        bit0 = select_bits(any_set, low0, bit0)
        bit1 = select_bits(any_set, low1, bit1)
        bit2 = select_bits(any_set, low2, bit2)
        bit3 = select_bits(any_set, low3, bit3)
        bit4 = select_bits(any_set, load_mask(group_bits, 0), bit4)
        bit5 = select_bits(any_set, load_mask(group_bits, MASK_WORDS), bit5)
        bit6 = select_bits(any_set, load_mask(group_bits, 2 * MASK_WORDS), bit6)
        bit7 = select_bits(any_set, load_mask(group_bits, 3 * MASK_WORDS), bit7)
    return bit0, bit1, bit2, bit3, bit4, bit5, bit6, bit7


@inline_function
def _encode_symmetric_leaves(leaves: BitvectorLeafSpan, conditions: Int64Span) -> BitPlanes:
    """Return the bits of each row's leaf index, which are the conditions of the first 8 leaves."""
    return (
        load_mask(conditions, leaves[0].condition),
        load_mask(conditions, leaves[1].condition),
        load_mask(conditions, leaves[2].condition),
        load_mask(conditions, leaves[3].condition),
        load_mask(conditions, leaves[4].condition),
        load_mask(conditions, leaves[5].condition),
        load_mask(conditions, leaves[6].condition),
        load_mask(conditions, leaves[7].condition),
    )


@inline_function
def _apply_gate(planes: BitPlanes, passing_rows: Vector, zero_leaf: int) -> BitPlanes:
    """Return `planes` with the index `zero_leaf` for the rows outside `passing_rows`."""
    return (
        select_bits(passing_rows, planes[0], broadcast_word(-(zero_leaf & 1))),
        select_bits(passing_rows, planes[1], broadcast_word(-(zero_leaf >> 1 & 1))),
        select_bits(passing_rows, planes[2], broadcast_word(-(zero_leaf >> 2 & 1))),
        select_bits(passing_rows, planes[3], broadcast_word(-(zero_leaf >> 3 & 1))),
        select_bits(passing_rows, planes[4], broadcast_word(-(zero_leaf >> 4 & 1))),
        select_bits(passing_rows, planes[5], broadcast_word(-(zero_leaf >> 5 & 1))),
        select_bits(passing_rows, planes[6], broadcast_word(-(zero_leaf >> 6 & 1))),
        select_bits(passing_rows, planes[7], broadcast_word(-(zero_leaf >> 7 & 1))),
    )


@inline_function
def _list_active_trees(model: BitvectorModel, workspace: BitvectorWorkspace) -> Int32Span:
    """Return the indices of the trees whose gate some row of the block passes."""
    trees, conditions, indices = model.trees, workspace.conditions.masks, workspace.tree_indices
    block_rows = load_mask(conditions, IN_BLOCK_CONDITION)
    count = 0
    for index in range(len(trees)):
        passing_rows = load_mask(conditions, trees[index].gate_condition) ^ trees[index].gate_xor
        indices[count] = index
        count += not is_empty_mask(block_rows & passing_rows)
    return indices[:count]


@inline_function
def _prefetch_leaves(model: BitvectorModel, tree: np.record) -> None:
    leaves = model.leaves[tree.first_leaf :]
    for index in range(0, 1 if tree.symmetric_depth else tree.leaf_count, _LEAVES_PER_CACHE_LINE):
        prefetch(leaves, index)


@inline_function
def _queue_tree(
    model: BitvectorModel, tree: np.record, slot: int, workspace: BitvectorWorkspace
) -> None:
    """Put the leaf indices of `tree` in `slot` of the accumulator's batch."""
    conditions, accumulator = workspace.conditions.masks, workspace.accumulator
    passing_rows = load_mask(conditions, tree.gate_condition) ^ tree.gate_xor
    gated_rows = load_mask(conditions, IN_BLOCK_CONDITION) & (passing_rows ^ -1)
    has_gated_rows = not is_empty_mask(gated_rows)
    lane_count = accumulator.lane_count
    values = model.values[tree.first_leaf * lane_count :]
    for offset in range(0, tree.leaf_count * lane_count, _VALUES_PER_CACHE_LINE):
        prefetch(values, offset)
    leaves = model.leaves[tree.first_leaf :]
    if tree.symmetric_depth:
        planes = _encode_symmetric_leaves(leaves, conditions)
    else:
        planes = _encode_leaves(leaves, tree.leaf_count, conditions, workspace)
    if has_gated_rows:
        planes = _apply_gate(planes, passing_rows, tree.leaf_count)
    store_bit_planes(accumulator.leaf_indices[slot * ROUTING_BLOCK_ROWS :], planes)
    accumulator.first_leaves[slot] = tree.first_leaf
    accumulator.leaf_counts[slot] = tree.leaf_count + has_gated_rows


@NativeFunction
def predict_block(
    model: BitvectorModel,
    columns: ColumnBinMatrix,
    first_row: int,
    row_count: int,
    margins: Float64Span,
    workspace: BitvectorWorkspace,
) -> None:
    """Write the (row_count, output_count) margins of at most `ROUTING_BLOCK_ROWS` rows."""
    trees, base_score, accumulator = model.trees, model.base_score, workspace.accumulator
    output_count = len(base_score)
    evaluate, conditions = model.evaluate_conditions, model.conditions
    call_native(evaluate, conditions, columns, first_row, row_count, workspace.conditions)
    for output in range(output_count):
        sums = get_output_sums(accumulator, output)
        for row in range(row_count):
            sums[row * accumulator.lane_count] = base_score[output]

    batch_size = 0
    active = _list_active_trees(model, workspace)
    for index in range(len(active)):
        tree = trees[active[index]]
        _prefetch_leaves(model, trees[active[min(index + _PREFETCH_DISTANCE, len(active) - 1)]])
        _queue_tree(model, tree, batch_size, workspace)
        batch_size += 1
        if (
            batch_size == TREES_PER_BATCH
            or index + 1 == len(active)
            or trees[active[index + 1]].first_output != tree.first_output
        ):
            call_native(model.add_values, accumulator, batch_size, tree.first_output, row_count)
            batch_size = 0

    for output in range(output_count):
        sums = get_output_sums(accumulator, output)
        for row in range(row_count):
            margins[row * output_count + output] = sums[row * accumulator.lane_count]
