"""Finding the leaf of each row and adding its value, for both training and prediction."""

import numpy as np

from quickwood.backends.cpu.bins.column_matrix import (
    ColumnBinMatrix,
    get_bin,
    get_column_bins,
)
from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.cross_lane import gather
from quickwood.jit.intrinsics import prefetch
from quickwood.jit.spans import Float64Span, Int32Span, UInt8Span
from quickwood.jit.vectors import Vector, broadcast, convert, load, store, where
from quickwood.tree.buffer import (
    SplitRecord,
    SplitSpan,
    TreeBuffer,
    get_tree_values,
    is_right_bin,
    mark_right_bins,
)

MAX_VECTORIZED_SPLITS = 255  # `apply_splits` keeps leaf indices in bytes
MAX_TRAVERSAL_LANES = 256  # `traverse_trees` keeps lane indices in bytes
# The rows that `apply_splits` takes at once. More would need more than AVX-512's 7 mask registers.
SPLIT_VECTOR_ROWS = 256
_GATHER_LANES = 8

type FindLeavesFunction = NativeFunction[
    [TreeBuffer, int, ColumnBinMatrix, int, int, Int32Span, UInt8Span]
]


@inline_function
def _get_split_input(
    split: SplitRecord,
    category_sets: UInt8Span,
    columns: ColumnBinMatrix,
    first_row: int,
    scratch: UInt8Span,
) -> UInt8Span:
    """Return one block of the bins that `split` tests, or of 0/1 flags if it is categorical."""
    bins = get_column_bins(columns, split.column, first_row, SPLIT_VECTOR_ROWS, scratch)
    if split.category_set >= 0:
        mark_right_bins(category_sets, split.category_set, bins, SPLIT_VECTOR_ROWS, scratch)
        bins = scratch
    return bins


@inline_function
def apply_splits(
    splits: SplitSpan,
    first_split: int,
    leaves: Vector,
    is_symmetric: bool,
    is_dense_numerical: bool,
    category_sets: UInt8Span,
    columns: ColumnBinMatrix,
    first_row: int,
    scratch: UInt8Span,
) -> Vector:
    """Return the `leaves` of one block of rows after applying `splits[first_split:]` in order.

    No branch depends on the data. A symmetric tree needs only the first split of each level.
    """
    dense, dense_offsets = columns.dense[first_row:], columns.dense_offsets
    node = first_split
    while node < len(splits):
        split = splits[node]
        if is_dense_numerical:
            bins = dense[dense_offsets[split.column] :]
        else:
            bins = _get_split_input(split, category_sets, columns, first_row, scratch)
        goes_right = load(bins, 0, SPLIT_VECTOR_ROWS) - split.missing_shift > split.threshold_bin
        if is_symmetric:
            leaves = where(goes_right, leaves + (node + 1), leaves)
            node = 2 * node + 1
        else:
            leaves = where(
                goes_right & (leaves == split.leaf), leaves + (node + 1 - split.leaf), leaves
            )
            node += 1
    return leaves


@inline_function
def traverse_trees(
    buffer: TreeBuffer,
    first_tree: int,
    columns: ColumnBinMatrix,
    first_row: int,
    across_trees: bool,
    is_dense_numerical: bool,
    nodes: Int32Span,
    active_lanes: UInt8Span,
) -> None:
    """Write one leaf index per lane to `nodes`, by following child links from the root.

    The lanes are consecutive trees for one row if `across_trees`, and otherwise consecutive rows
    in one tree. They descend one level at a time, so that their cache misses overlap.
    `is_dense_numerical` excludes sparse columns and category sets. `active_lanes` is scratch space.
    """
    trees, splits, category_sets = buffer.trees[first_tree:], buffer.splits, buffer.category_sets
    # Loaded once, since the compiler must assume that the stores below change these structs.
    dense, dense_offsets = columns.dense[first_row:], columns.dense_offsets
    first_tree_splits = splits[0 if across_trees else trees[0].first_split :]
    tree_step = int(across_trees)
    row_step = int(not across_trees)
    active_count = 0
    for lane in range(len(nodes)):
        nodes[lane] = 0 if trees[lane * tree_step].split_count else ~0
        active_lanes[active_count] = lane
        active_count += nodes[lane] == 0
    while active_count:
        lane_count = active_count
        active_count = 0
        for index in range(lane_count):
            lane = active_lanes[index]
            node = nodes[lane]
            split = (
                splits[trees[lane].first_split + node] if across_trees else first_tree_splits[node]
            )
            if is_dense_numerical:
                bin_index = dense[dense_offsets[split.column] + lane * row_step]
            else:
                bin_index = get_bin(columns, split.column, first_row + lane * row_step)
            goes_right = is_right_bin(
                split.threshold_bin,
                split.missing_shift,
                -1 if is_dense_numerical else split.category_set,
                category_sets,
                bin_index,
            )
            child = split.left + ((split.right - split.left) & -goes_right)  # branchless select
            nodes[lane] = child
            if across_trees:
                prefetch(splits, trees[lane].first_split + child)
            active_lanes[active_count] = lane
            active_count += child >= 0
    for lane in range(len(nodes)):
        nodes[lane] = ~nodes[lane]


@NativeFunction
def find_leaves(
    buffer: TreeBuffer,
    tree_index: int,
    columns: ColumnBinMatrix,
    first_row: int,
    row_count: int,
    leaves: Int32Span,
    scratch: UInt8Span,
) -> None:
    """Write the leaf indices of `row_count` rows from `first_row` to `leaves`.

    `leaves` must be padded to a multiple of `SPLIT_VECTOR_ROWS`, the size of `scratch`.
    """
    tree = buffer.trees[tree_index]
    splits = buffer.splits[tree.first_split :][: tree.split_count]
    is_dense_numerical = not (tree.has_category_sets or len(columns.entry_offsets))
    # Constant arguments make the compiler specialize the loops for the common cases.
    if len(splits) > MAX_VECTORIZED_SPLITS:
        for offset in range(0, row_count, MAX_TRAVERSAL_LANES):
            nodes = leaves[offset : min(row_count, offset + MAX_TRAVERSAL_LANES)]
            row = first_row + offset
            if is_dense_numerical:
                traverse_trees(buffer, tree_index, columns, row, False, True, nodes, scratch)
            else:
                traverse_trees(buffer, tree_index, columns, row, False, False, nodes, scratch)
        return
    sets = buffer.category_sets
    is_symmetric = tree.is_symmetric != 0
    root = broadcast(0, np.uint8, SPLIT_VECTOR_ROWS)
    for offset in range(0, row_count, SPLIT_VECTOR_ROWS):
        row = first_row + offset
        if is_dense_numerical and is_symmetric:
            block_leaves = apply_splits(splits, 0, root, True, True, sets, columns, row, scratch)
        elif is_dense_numerical:
            block_leaves = apply_splits(splits, 0, root, False, True, sets, columns, row, scratch)
        else:
            block_leaves = apply_splits(
                splits, 0, root, is_symmetric, False, sets, columns, row, scratch
            )
        store(leaves, offset, convert(block_leaves, np.int32))


@inline_function
def add_leaf_values(
    buffer: TreeBuffer,
    tree: int,
    factor: float,
    leaves: Int32Span,
    scores: Float64Span,
    row_stride: int,
    output_stride: int,
) -> None:
    """Add `factor` times the values of `leaves` (one per row) to the strided matrix `scores`."""
    values = get_tree_values(buffer, tree)
    values_per_leaf = buffer.values_per_leaf
    scores = scores[buffer.trees[tree].first_output * output_stride :]
    if values_per_leaf == 1:
        vectorized_count = len(leaves) // _GATHER_LANES * _GATHER_LANES if row_stride == 1 else 0
        for row in range(0, vectorized_count, _GATHER_LANES):
            row_values = gather(values, leaves[row:], _GATHER_LANES)
            store(scores, row, load(scores, row, _GATHER_LANES) + factor * row_values)
        for row in range(vectorized_count, len(leaves)):
            scores[row * row_stride] += factor * values[leaves[row]]
    else:
        for row in range(len(leaves)):
            leaf_values = values[leaves[row] * values_per_leaf :]
            row_scores = scores[row * row_stride :]
            for output in range(values_per_leaf):
                row_scores[output * output_stride] += factor * leaf_values[output]
