"""The compiled part of prediction: bin one block of rows, then score it.

Every scoring function adds a row's leaf values in tree order, so all give bit-identical margins.
"""

import numpy as np

from quickwood.backends.cpu.bins.binner import BinColumnsFunction, ColumnBinner
from quickwood.backends.cpu.bins.column_matrix import (
    ROUTING_BLOCK_ROWS,
    ColumnBinMatrix,
    compute_column_stride,
)
from quickwood.backends.cpu.predictors.bitvector import BitvectorModel, BitvectorWorkspace
from quickwood.backends.cpu.predictors.contiguous_binner import ContiguousBinner
from quickwood.backends.cpu.routing import (
    MAX_TRAVERSAL_LANES,
    FindLeavesFunction,
    add_leaf_values,
    traverse_trees,
)
from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.intrinsics import call_native
from quickwood.jit.spans import Float64Span, Int32Span, Int64Span, UInt8Span, allocate_aligned
from quickwood.jit.structs import Struct
from quickwood.tree.buffer import TreeBuffer


class ThreadWorkspace(Struct):
    """One thread's buffers for a block of rows. They are reused between predictions."""

    columns: ColumnBinMatrix
    leaves: Int32Span
    scratch: UInt8Span
    bitvector: BitvectorWorkspace  # allocated by `BitvectorStrategy` on first use

    def __init__(self, column_offsets: np.ndarray, block_size: int) -> None:
        dense = allocate_aligned(len(column_offsets) * compute_column_stride(block_size), np.uint8)
        super().__init__(
            columns=ColumnBinMatrix(dense=dense, dense_offsets=column_offsets),
            leaves=allocate_aligned(block_size, np.int32),
            scratch=allocate_aligned(ROUTING_BLOCK_ROWS, np.uint8),
        )


class PredictionJob(Struct):
    """The model, input and output of one prediction."""

    buffer: TreeBuffer
    base_score: Float64Span
    # Set by the scoring strategy.
    score_block: NativeFunction  # a `score_*` function; unchecked, as workspaces are addresses
    find_leaves: FindLeavesFunction
    predict_block: NativeFunction[
        [BitvectorModel, ColumnBinMatrix, int, int, Float64Span, BitvectorWorkspace]
    ]
    bitvector_model: BitvectorModel
    # Dense input is binned block by block, by one of the two binners. Sparse input is binned in
    # advance into `binned_input`, and both functions stay null.
    binner: ColumnBinner
    bin_columns: BinColumnsFunction
    contiguous_binner: ContiguousBinner
    bin_contiguous_columns: NativeFunction[[ContiguousBinner, int, int, UInt8Span]]
    binned_input: ColumnBinMatrix
    row_count: int
    first_row: int  # of task 0
    block_size: int
    workspace_addresses: Int64Span  # one `ThreadWorkspace` per thread
    margins: Float64Span  # output of shape (row_count, output_count)
    leaf_indices: Int32Span  # if not empty, the output instead, of shape (row_count, tree_count)


@NativeFunction
def run_prediction_task(job: PredictionJob, task_index: int, thread_index: int) -> None:
    """Score block `task_index` with the workspace of `thread_index`."""
    first_row = job.first_row + task_index * job.block_size
    row_count = min(job.block_size, job.row_count - first_row)
    call_native(job.score_block, job, job.workspace_addresses[thread_index], first_row, row_count)


@inline_function
def _bin_block(
    job: PredictionJob, workspace: ThreadWorkspace, first_row: int, row_count: int
) -> tuple[ColumnBinMatrix, int]:
    """Return a bin matrix that contains the block, and the block's first row in that matrix."""
    if job.bin_contiguous_columns != 0:
        binner, bins = job.contiguous_binner, workspace.columns.dense
        call_native(job.bin_contiguous_columns, binner, first_row, row_count, bins)
        return workspace.columns, 0
    if job.bin_columns == 0:
        return job.binned_input, first_row
    column_count, bins = len(job.binner.sources), workspace.columns.dense
    call_native(job.bin_columns, job.binner, 0, column_count, first_row, row_count, bins)
    return workspace.columns, 0


@inline_function
def _initialize_margins(job: PredictionJob, first_row: int, row_count: int) -> Float64Span:
    """Set the block's margins to the base score and return them."""
    base_score = job.base_score
    output_count = len(base_score)
    margins = job.margins[first_row * output_count :]
    for row in range(row_count):
        for output in range(output_count):
            margins[row * output_count + output] = base_score[output]
    return margins


@NativeFunction
def score_with_bitvectors(
    job: PredictionJob, workspace: ThreadWorkspace, first_row: int, row_count: int
) -> None:
    """Evaluate all trees on the block with the bitvector predictor."""
    columns, row_offset = _bin_block(job, workspace, first_row, row_count)
    margins = job.margins[first_row * len(job.base_score) :]
    model = job.bitvector_model
    call_native(
        job.predict_block, model, columns, row_offset, row_count, margins, workspace.bitvector
    )


@NativeFunction
def score_tree_by_tree(
    job: PredictionJob, workspace: ThreadWorkspace, first_row: int, row_count: int
) -> None:
    """Route the whole block through one tree at a time, as training does."""
    buffer, leaves, scratch = job.buffer, workspace.leaves, workspace.scratch
    margins = _initialize_margins(job, first_row, row_count)
    columns, row_offset = _bin_block(job, workspace, first_row, row_count)
    for tree in range(buffer.tree_count):
        call_native(job.find_leaves, buffer, tree, columns, row_offset, row_count, leaves, scratch)
        if len(job.leaf_indices):
            for row in range(row_count):
                job.leaf_indices[(first_row + row) * buffer.tree_count + tree] = leaves[row]
        else:
            add_leaf_values(buffer, tree, 1.0, leaves[:row_count], margins, len(job.base_score), 1)


@NativeFunction
def score_row_by_row(
    job: PredictionJob, workspace: ThreadWorkspace, first_row: int, row_count: int
) -> None:
    """Traverse many trees at once for one row at a time."""
    buffer = job.buffer
    margins = _initialize_margins(job, first_row, row_count)
    columns, row_offset = _bin_block(job, workspace, first_row, row_count)
    for row in range(row_count):
        row_margins = margins[row * len(job.base_score) :]
        for first_tree in range(0, buffer.tree_count, MAX_TRAVERSAL_LANES):
            leaves = workspace.leaves[: min(MAX_TRAVERSAL_LANES, buffer.tree_count - first_tree)]
            traverse_trees(
                buffer,
                first_tree,
                columns,
                row_offset + row,
                True,
                False,
                leaves,
                workspace.scratch,
            )
            for lane in range(len(leaves)):
                leaf = leaves[lane : lane + 1]
                add_leaf_values(buffer, first_tree + lane, 1.0, leaf, row_margins, 0, 1)
