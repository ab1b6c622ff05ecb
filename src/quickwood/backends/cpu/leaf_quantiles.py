"""Weighted quantiles of the residuals in each leaf: a parallel counting sort, then quickselect."""

import numpy as np

from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.spans import Float32Span, Float64Span, Int32Span, Int64Span
from quickwood.jit.structs import Struct
from quickwood.jit.thread_pool import ThreadPool

_MIN_CHUNK_ROWS = 4096
_LEAF_PADDING = 16  # two cache lines of offsets, to prevent false sharing between chunks


class LeafQuantileSolver(Struct):
    """Computes leaf quantiles of `target - margins`, which do not depend on the thread count."""

    target: Float64Span
    margins: Float64Span
    # A row's weight is the product of these two. Either may be left empty, which means 1.
    weights: Float32Span
    multipliers: Float32Span
    leaf_indices: Int32Span
    level: float
    chunk_count: int
    chunk_offsets: Int64Span  # (chunk_count, leaf_count): first row counts, then indices of pairs
    leaf_offsets: Int64Span  # of each leaf's pairs, and their total number
    pairs: Float64Span  # (residual, weight), grouped by leaf, in descending row order
    quantiles: Float64Span

    def __init__(self, target: np.ndarray, pool: ThreadPool) -> None:
        super().__init__(
            target=np.ascontiguousarray(target, np.float64),
            chunk_count=max(1, min(pool.thread_count, len(target) // _MIN_CHUNK_ROWS)),
            pairs=np.empty(2 * len(target)),
        )
        self._pool = pool

    def compute_quantiles(
        self, leaf_indices: np.ndarray, leaf_count: int, margins: np.ndarray, level: float
    ) -> np.ndarray:
        """Return the weighted quantile `level` of each leaf's residuals; 0 if it has no weight."""
        self.leaf_indices, self.margins, self.level = leaf_indices, margins, level
        self.quantiles = np.zeros(leaf_count + _LEAF_PADDING)
        row_counts = np.zeros((self.chunk_count, len(self.quantiles)), np.int64)
        self.chunk_offsets = row_counts
        self._pool.run_parallel(_count_leaf_rows, self, self.chunk_count)
        self.leaf_offsets = np.append(0, row_counts.sum(axis=0).cumsum())
        self.chunk_offsets = self.leaf_offsets[1:] - (row_counts.cumsum(axis=0) - row_counts)
        self._pool.run_parallel(_scatter_pairs, self, self.chunk_count)
        self._pool.run_parallel(_select_quantile, self, leaf_count)
        return self.quantiles[:leaf_count]


@inline_function
def _get_chunk(solver: LeafQuantileSolver, chunk: int) -> tuple[int, int, Int64Span]:
    """Return the start row and stop row of `chunk`, and its slice of `chunk_offsets`."""
    row_count = len(solver.target)
    start, stop = chunk * row_count, (chunk + 1) * row_count
    offsets = solver.chunk_offsets[chunk * len(solver.quantiles) :]
    return start // solver.chunk_count, stop // solver.chunk_count, offsets


@NativeFunction
def _count_leaf_rows(solver: LeafQuantileSolver, chunk: int, thread: int) -> None:
    start, stop, row_counts = _get_chunk(solver, chunk)
    leaf_indices = solver.leaf_indices
    for row in range(start, stop):
        row_counts[leaf_indices[row]] += 1


@NativeFunction
def _scatter_pairs(solver: LeafQuantileSolver, chunk: int, thread: int) -> None:
    start, stop, end_offsets = _get_chunk(solver, chunk)
    leaf_indices, pairs = solver.leaf_indices, solver.pairs
    target, margins = solver.target, solver.margins
    weights, multipliers = solver.weights, solver.multipliers
    for row in range(start, stop):
        weight = weights[row] if len(weights) else 1.0
        weight *= multipliers[row] if len(multipliers) else 1.0
        index = end_offsets[leaf_indices[row]] - 1
        end_offsets[leaf_indices[row]] = index
        pairs[2 * index], pairs[2 * index + 1] = target[row] - margins[row], weight


@NativeFunction
def _select_quantile(solver: LeafQuantileSolver, leaf: int, thread: int) -> None:
    """Run a weighted quickselect on the pairs of `leaf`."""
    values, weights = solver.pairs, solver.pairs[1:]  # both are indexed in steps of 2
    start, stop = 2 * solver.leaf_offsets[leaf], 2 * solver.leaf_offsets[leaf + 1]
    total_weight = 0.0
    for index in range(stop - 2, start - 2, -2):
        total_weight += weights[index]
    remaining_weight, pivot = solver.level * total_weight, 0.0
    while start < stop and remaining_weight > 0:
        pivot = values[(start + stop) // 4 * 2]
        boundary = start
        lower_weight = tied_weight = 0.0
        for index in range(start, stop, 2):  # branchless partition
            value, weight = values[index], weights[index]
            values[index], weights[index] = values[boundary], weights[boundary]
            values[boundary], weights[boundary] = value, weight
            boundary += 2 * (value < pivot)
            lower_weight += weight * (value < pivot)
            tied_weight += weight * (value == pivot)
        if remaining_weight <= lower_weight:
            stop = boundary
            continue
        # Continue with the values above the pivot, dropping its ties.
        remaining_weight = remaining_weight - lower_weight - tied_weight
        start = new_stop = boundary
        for index in range(boundary, stop if remaining_weight > 0 else boundary, 2):
            values[new_stop], weights[new_stop] = values[index], weights[index]
            new_stop += 2 * (values[index] > pivot)
        stop = new_stop
    solver.quantiles[leaf] = pivot
