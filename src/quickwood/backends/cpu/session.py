"""The CPU implementation of `TrainingSession`."""

from collections.abc import Sequence
from typing import override

import numpy as np

from quickwood.backends.base import (
    BinMatrix,
    EvalSet,
    GradientComputer,
    LeafFitter,
    MetricEvaluator,
    ScoreUpdater,
    TrainingSession,
    TreeLearner,
)
from quickwood.backends.cpu.batching_learner import BatchingTreeLearner
from quickwood.backends.cpu.bins.column_matrix import ColumnBinMatrix, build_column_matrix
from quickwood.backends.cpu.bins.row_matrix import build_row_matrix
from quickwood.backends.cpu.evaluator import CpuEvaluator
from quickwood.backends.cpu.gradient_computer import CpuGradientComputer
from quickwood.backends.cpu.gradient_sketch import GradientSketch
from quickwood.backends.cpu.leaf_fitter import CpuLeafFitter
from quickwood.backends.cpu.learner.tree_learner import CpuTreeLearner
from quickwood.backends.cpu.score_updater import CpuScoreUpdater
from quickwood.backends.group_exchange import GroupExchange
from quickwood.backends.params import SamplingParams, TreeIndependence, TreeParams
from quickwood.backends.row_shard import RowShard
from quickwood.binning.thresholds import BinThresholds
from quickwood.core.matrix import FeatureMatrix, to_host
from quickwood.core.timing import StageTimer
from quickwood.jit.thread_pool import ThreadPool
from quickwood.objectives import Labels, Objective
from quickwood.tree.buffer import TreeBuffer
from quickwood.tree.ensemble import TreeEnsemble


class CpuSession(TrainingSession):
    """Creates the CPU stages of one fit, which share a thread pool and a tree buffer."""

    def __init__(
        self, thresholds: BinThresholds, values_per_leaf: int, pool: ThreadPool, timer: StageTimer
    ) -> None:
        self._thresholds = thresholds
        self._pool = pool
        self._timer = timer
        self._trees = TreeBuffer.create_empty(values_per_leaf)
        self._tree_learners: list[CpuTreeLearner] = []

    @property
    @override
    def tree_count(self) -> int:
        return self._trees.tree_count

    @override
    def build_bin_matrix(self, matrix: FeatureMatrix) -> BinMatrix:
        with self._timer.measure("binning"):
            return build_column_matrix(to_host(matrix), self._thresholds, self._pool)

    @override
    def create_score_updater(
        self, bins: BinMatrix, base_score: np.ndarray, offset: np.ndarray | None
    ) -> ScoreUpdater:
        assert isinstance(bins, ColumnBinMatrix)
        return CpuScoreUpdater(bins, base_score, offset, self._trees, self._pool)

    @override
    def create_gradient_computer(
        self,
        objective: Objective,
        labels: Labels,
        scores: ScoreUpdater,
        shard: RowShard,
        sampling: SamplingParams | None,
        group_exchange: GroupExchange | None,
    ) -> GradientComputer:
        assert isinstance(scores, CpuScoreUpdater)
        return CpuGradientComputer(objective, labels, scores, shard, sampling, group_exchange)

    @override
    def create_tree_learner(
        self, gradients: GradientComputer, params: TreeParams, independence: TreeIndependence
    ) -> TreeLearner:
        assert isinstance(gradients, CpuGradientComputer)
        scores = gradients.scores
        if not params.newton_splits:
            gradients.use_weights_as_split_hessians()
        sample_rate = gradients.sampling.rate if gradients.sampling else 1.0
        typical_leaf_size = int(2 * scores.row_count * sample_rate) // params.max_leaves
        with self._timer.measure("binning"):
            bins = build_row_matrix(scores.bins, self._thresholds, typical_leaf_size, self._pool)
        sketch = GradientSketch(gradients, params) if params.sketch_size else None
        buffer = gradients.buffer if sketch is None else sketch.buffer
        learner = CpuTreeLearner(params, bins, buffer, self._trees, self._pool, gradients.shard)
        self._tree_learners.append(learner)
        # The learner does not use this buffer between trees, so sharing it saves 4 bytes per row.
        scores.leaf_indices = learner.scratch_row_buffer
        scores.get_leaf_map = learner.get_leaf_map
        return BatchingTreeLearner(learner, gradients, independence, sketch)

    @override
    def create_leaf_fitter(
        self, gradients: GradientComputer, params: TreeParams, tree_learner: TreeLearner | None
    ) -> LeafFitter:
        assert isinstance(gradients, CpuGradientComputer)
        assert isinstance(tree_learner, BatchingTreeLearner | None)
        leaf_extra_l2 = tree_learner.learner.leaf_extra_l2 if tree_learner else np.empty(0)
        return CpuLeafFitter(gradients, params, leaf_extra_l2)

    @override
    def create_evaluator(
        self, objective: Objective, base_score: np.ndarray, eval_sets: Sequence[EvalSet]
    ) -> MetricEvaluator:
        return CpuEvaluator(objective, base_score, eval_sets)

    @override
    def get_leaf_values(self, tree_index: int) -> np.ndarray:
        return self._trees.get_leaf_values(tree_index).copy()

    @override
    def set_leaf_values(self, tree_index: int, values: np.ndarray) -> None:
        self._trees.get_leaf_values(tree_index)[:] = values

    @override
    def export_trees(self, tree_weights: np.ndarray) -> TreeEnsemble:
        return TreeEnsemble.from_buffer(self._trees, self._thresholds, tree_weights)

    def report_timings(self) -> None:
        """Add the stage times of the tree learners to the timer."""
        for learner in self._tree_learners:
            learner.report_timings(self._timer)
