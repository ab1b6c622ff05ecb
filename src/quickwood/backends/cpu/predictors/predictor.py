"""The CPU predictor: divides rows into blocks, selects a scoring strategy and runs it."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quickwood.backends.cpu.bins.binner import ColumnBinner, ThresholdTables, bin_columns
from quickwood.backends.cpu.bins.column_matrix import (
    ROUTING_BLOCK_ROWS,
    ColumnBinMatrix,
    bin_sparse_matrix,
    compute_column_stride,
)
from quickwood.backends.cpu.predictors.binned_ensemble import BinnedEnsemble
from quickwood.backends.cpu.predictors.bitvector import MAX_BITVECTOR_LEAVES
from quickwood.backends.cpu.predictors.block_scoring import (
    PredictionJob,
    ThreadWorkspace,
    run_prediction_task,
)
from quickwood.backends.cpu.predictors.contiguous_binner import (
    ContiguousBinner,
    SearchTrees,
    bin_contiguous_columns,
    is_supported_matrix,
)
from quickwood.backends.cpu.predictors.leaf_accumulation import ROWS_PER_WORD
from quickwood.backends.cpu.predictors.strategies import (
    BitvectorStrategy,
    ScoringStrategy,
    create_strategies,
)
from quickwood.backends.cpu.routing import MAX_VECTORIZED_SPLITS
from quickwood.core.execution import ExecutionContext
from quickwood.core.matrix import (
    FeatureMatrix,
    SparseMatrix,
    get_shape,
    is_sparse,
    to_canonical_csc,
    to_canonical_csr,
    to_host,
)
from quickwood.jit.spans import round_up
from quickwood.jit.thread_pool import ThreadPool
from quickwood.tree.ensemble import TreeEnsemble
from quickwood.tree.slicing import slice_trees

# A deep tree is larger than a block's bins, so large blocks keep the tree in cache instead.
_DEEP_TREE_BLOCK_ROWS = 8192
_MAX_SMALL_BATCH_VALUES = 1 << 15
_MAX_IDLE_WORKSPACES = 8
# The unit of work is one scalar-leaf tree applied to one row.
_WORK_PER_BINNED_VALUE = 8
_WORK_PER_THREAD_START = 1 << 18  # starting and joining a thread takes as long as this much work
_MAX_WORK_PER_CALL = 1 << 27  # return to Python this often, to handle KeyboardInterrupt
# Slices of large trees are 2 to 4 times as fast as traversal, up to this mean number of leaves.
_MAX_MEAN_SLICED_LEAVES = 4096
_MAX_SLICED_LEAVES = 1 << 21  # bounds the memory of the copy
_SLICING_ROWS_PER_LEAF = 8  # the rows, per leaf of a mean tree, that repay the time of slicing


@dataclass(frozen=True, slots=True)
class _SmallBatchJob:
    """A reusable job that is bound to its own input buffer.

    `score_block` and `margins` repeat fields of `job`, which are slower to read from a struct.
    """

    score_block: Callable[[int, int, int, int], None]
    job: PredictionJob
    workspace: ThreadWorkspace
    inputs: np.ndarray
    margins: np.ndarray


class CpuPredictor:
    """Predicts margins and leaf indices. Safe to call from several threads at once.

    Parameters
    ----------
    ensemble : TreeEnsemble
    base_score : ndarray of shape (output_count,)
    feature_count : int
        Number of columns of the input. The caller validates it.
    """

    def __init__(self, ensemble: TreeEnsemble, base_score: np.ndarray, feature_count: int) -> None:
        self._ensemble = BinnedEnsemble.from_ensemble(ensemble)
        self._base_score = np.ascontiguousarray(base_score)
        self._feature_count = feature_count
        self._tables = ThresholdTables(self._ensemble.thresholds)
        self._strategies = create_strategies(self._ensemble, self._base_score)

        has_deep_trees = ensemble.split_counts.max(initial=0) > MAX_VECTORIZED_SPLITS
        self._block_size = _DEEP_TREE_BLOCK_ROWS if has_deep_trees else ROUTING_BLOCK_ROWS
        column_count = len(self._ensemble.column_features)
        self._column_offsets = np.arange(column_count) * compute_column_stride(self._block_size)
        tree_work = len(ensemble) * (ensemble.values_per_leaf // 2 + 1)
        self._work_per_row = tree_work + _WORK_PER_BINNED_VALUE * column_count + 1
        self._max_small_batch_rows = min(
            self._block_size, _MAX_SMALL_BATCH_VALUES // max(feature_count, 1) + 1
        )
        self._unsliced_trees = ensemble
        self._rows_until_slicing = _estimate_slicing_rows(ensemble) if has_deep_trees else math.inf
        # `list.pop` and `list.append` are atomic, so these pools need no lock.
        self._idle_workspaces: list[ThreadWorkspace] = []
        self._idle_dense_jobs: dict[ScoringStrategy, list[_SmallBatchJob]] = defaultdict(list)
        # The input buffers of idle sparse jobs are all zero.
        self._idle_sparse_jobs: dict[ScoringStrategy, list[_SmallBatchJob]] = defaultdict(list)

    def predict_margins(self, matrix: FeatureMatrix, context: ExecutionContext) -> np.ndarray:
        """Return the base score plus the sum of the trees, of shape (row_count, output_count)."""
        row_count = get_shape(matrix)[0]
        strategy = self._select_strategy(row_count, False)
        if row_count > self._max_small_batch_rows:
            self._rows_until_slicing -= row_count
            is_sliced = self._rows_until_slicing <= 0 and row_count >= ROUTING_BLOCK_ROWS
            if is_sliced and self._sliced_predictor is not None:
                return self._sliced_predictor.predict_margins(matrix, context)
            return self._run_job(matrix, context, strategy, np.empty(0, np.int32))

        # Copying a small batch into an existing job is faster than creating a job for it. This is
        # the latency-critical path of one-row prediction, so it avoids further calls.
        is_sparse_input = not isinstance(matrix, np.ndarray) and is_sparse(matrix)
        idle_jobs = (self._idle_sparse_jobs if is_sparse_input else self._idle_dense_jobs)[strategy]
        try:
            small_job = idle_jobs.pop()
        except IndexError:
            small_job = self._create_small_batch_job(strategy)
        inputs = small_job.inputs
        if is_sparse_input:
            entries = _scatter_entries(matrix, inputs)
        elif isinstance(matrix, list):
            inputs[:row_count].T[:] = matrix
        else:
            inputs[:row_count] = matrix if type(matrix) is np.ndarray else to_host(matrix)
        small_job.score_block(small_job.job.address, small_job.workspace.address, 0, row_count)
        margins = small_job.margins[:row_count].copy()
        if is_sparse_input:
            inputs[entries] = 0
        idle_jobs.append(small_job)
        return margins

    def predict_leaves(self, matrix: FeatureMatrix, context: ExecutionContext) -> np.ndarray:
        """Return the leaf index of each row in each tree, of shape (row_count, tree_count)."""
        row_count = get_shape(matrix)[0]
        leaf_indices = np.empty((row_count, self._ensemble.buffer.tree_count), np.int32)
        self._run_job(matrix, context, self._select_strategy(row_count, True), leaf_indices)
        return leaf_indices

    @cached_property
    def _sliced_predictor(self) -> "CpuPredictor | None":
        """A predictor of the same margins whose trees fit the bitvector strategy, if any do."""
        trees = slice_trees(self._unsliced_trees, MAX_BITVECTOR_LEAVES)
        if trees is None:
            return None
        predictor = CpuPredictor(trees, self._base_score, self._feature_count)
        strategy = predictor._select_strategy(ROUTING_BLOCK_ROWS, False)
        return predictor if isinstance(strategy, BitvectorStrategy) else None

    def _select_strategy(self, row_count: int, needs_leaves: bool) -> ScoringStrategy:
        """Return the first compatible strategy."""
        for strategy in self._strategies:
            if strategy.is_compatible(row_count, needs_leaves):
                break
        return strategy

    def _run_job(
        self,
        matrix: FeatureMatrix,
        context: ExecutionContext,
        strategy: ScoringStrategy,
        leaf_indices: np.ndarray,
    ) -> np.ndarray:
        """Score `matrix` in parallel. Fill `leaf_indices` if not empty, else return margins."""
        row_count, matrix = get_shape(matrix)[0], to_host(matrix)
        # Threads start one at a time, so this minimizes work / threads + start cost * threads.
        max_useful_threads = math.isqrt(row_count * self._work_per_row // _WORK_PER_THREAD_START)
        thread_count = max(1, min(context.thread_count, max_useful_threads))
        with ThreadPool(thread_count) as pool:
            workspaces = [self._acquire_workspace() for _ in range(thread_count)]
            job = self._create_job(matrix, pool, workspaces)
            job.leaf_indices = leaf_indices
            strategy.configure_job(job, workspaces)
            rows_per_call = round_up(
                _MAX_WORK_PER_CALL // self._work_per_row + 1, job.block_size * thread_count
            )
            for first_row in range(0, row_count, rows_per_call):
                job.first_row = first_row
                block_count = -(-min(rows_per_call, row_count - first_row) // job.block_size)
                pool.run_parallel(run_prediction_task, job, block_count)
        free_slot_count = max(0, _MAX_IDLE_WORKSPACES - len(self._idle_workspaces))
        self._idle_workspaces += workspaces[:free_slot_count]
        return job.margins

    def _create_small_batch_job(self, strategy: ScoringStrategy) -> _SmallBatchJob:
        inputs = np.zeros((self._max_small_batch_rows, self._feature_count))
        workspace = ThreadWorkspace(self._column_offsets, self._block_size)
        job = self._create_job(inputs, ThreadPool(1), [workspace])
        strategy.configure_job(job, [workspace])
        return _SmallBatchJob(job.score_block.call, job, workspace, inputs, job.margins)

    def _acquire_workspace(self) -> ThreadWorkspace:
        try:
            return self._idle_workspaces.pop()
        except IndexError:
            return ThreadWorkspace(self._column_offsets, self._block_size)

    def _create_job(
        self, matrix: FeatureMatrix, pool: ThreadPool, workspaces: list[ThreadWorkspace]
    ) -> PredictionJob:
        """Return a job that reads `matrix` and has no strategy yet."""
        row_count = get_shape(matrix)[0]
        job = PredictionJob(
            buffer=self._ensemble.buffer,
            base_score=self._base_score,
            row_count=row_count,
            block_size=self._block_size,
            workspace_addresses=np.array([workspace.address for workspace in workspaces]),
            margins=np.empty((row_count, len(self._base_score))),
        )
        if is_sparse(matrix):
            job.binned_input = self._bin_sparse_input(matrix, pool)
            return job
        # Shrink the blocks so that every thread gets the same number of them.
        block_count = round_up(row_count // self._block_size + 1, pool.thread_count)
        balanced_size = round_up(row_count // block_count + 1, ROWS_PER_WORD)
        job.block_size = min(self._block_size, balanced_size)
        features = self._ensemble.column_features
        if is_supported_matrix(matrix):
            binner = ContiguousBinner(self._tables, self._column_offsets, self._search_trees)
            job.contiguous_binner = binner.bind_dense_matrix(matrix, features)
            job.bin_contiguous_columns = bin_contiguous_columns
        else:
            job.binner = ColumnBinner(self._tables, self._column_offsets)
            job.binner.bind_dense_matrix(matrix, features)
            job.bin_columns = bin_columns
        return job

    @cached_property
    def _search_trees(self) -> SearchTrees:
        return SearchTrees(self._tables, self._ensemble.thresholds.counts)

    def _bin_sparse_input(self, matrix: SparseMatrix, pool: ThreadPool) -> ColumnBinMatrix:
        """Bin the features of `matrix` that the trees use."""
        indexable = matrix if matrix.format == "csr" else to_canonical_csc(matrix)
        used_columns = to_canonical_csc(indexable[:, self._ensemble.column_features])
        return bin_sparse_matrix(used_columns, self._ensemble.thresholds, self._tables, pool)


def _estimate_slicing_rows(ensemble: TreeEnsemble) -> float:
    """Return the number of predicted rows from which slicing the trees saves time, or infinity."""
    leaf_count = len(ensemble.values)
    max_leaf_count = min(_MAX_MEAN_SLICED_LEAVES * len(ensemble), _MAX_SLICED_LEAVES)
    if ensemble.values_per_leaf > 1 or leaf_count > max_leaf_count:
        return math.inf
    return _SLICING_ROWS_PER_LEAF * leaf_count / len(ensemble)


def _scatter_entries(matrix: SparseMatrix, dense: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Copy the stored values of `matrix` into `dense`, and return their (rows, columns)."""
    csr_matrix = to_canonical_csr(matrix)
    offsets = csr_matrix.indptr
    rows = np.arange(len(offsets) - 1).repeat(offsets[1:] - offsets[:-1])
    entries = rows, csr_matrix.indices
    dense[entries] = csr_matrix.data
    return entries
