"""The CPU implementation of `MetricEvaluator`, with parallel kernels for the default metrics."""

import math
from collections.abc import Sequence
from typing import override

import numpy as np

from quickwood.backends.base import EvalSet
from quickwood.backends.cpu.gradient_buffer import get_block_range
from quickwood.backends.cpu.ndcg import NdcgKernel
from quickwood.backends.cpu.score_updater import CpuScoreUpdater
from quickwood.backends.evaluation import HostEvaluator
from quickwood.backends.row_shard import BLOCK_SIZE
from quickwood.jit.compiler import NativeFunction
from quickwood.jit.cross_lane import reduce_add
from quickwood.jit.spans import Float64Span, allocate_aligned
from quickwood.jit.structs import Struct
from quickwood.jit.vector_math import exp_float64, log_float64
from quickwood.jit.vectors import absolute, broadcast, load, maximum, minimum, where
from quickwood.metrics import METRICS, NdcgMetric
from quickwood.metrics.classification import MIN_PROBABILITY
from quickwood.metrics.registry import MetricScorer, RelativeMetric
from quickwood.objectives import Objective

# NumPy evaluates fewer margins quickly enough that a kernel would not repay its compilation.
MIN_KERNEL_MARGIN_COUNT = 1 << 14
_MAX_LOG_LOSS = -math.log(MIN_PROBABILITY)
_LANE_COUNT = 8


class CpuEvaluator(HostEvaluator):
    """Uses a kernel for log loss, squared error and NDCG on a large set, and otherwise NumPy."""

    def __init__(
        self, objective: Objective, base_score: np.ndarray, eval_sets: Sequence[EvalSet]
    ) -> None:
        super().__init__(objective, base_score, eval_sets)
        self._mean_losses = [_create_mean_loss(objective, eval_set) for eval_set in eval_sets]

    @override
    def _create_scorer(self, eval_set: EvalSet) -> MetricScorer:
        metric, labels, scores = eval_set.metric, eval_set.labels, eval_set.scores
        assert isinstance(scores, CpuScoreUpdater)
        is_large = len(labels) >= MIN_KERNEL_MARGIN_COUNT
        if isinstance(metric, NdcgMetric) and is_large and len(scores.output_margins) == 1:
            return NdcgKernel(labels, metric.k, scores.pool).compute_mean
        return super()._create_scorer(eval_set)

    @override
    def _compute_metric(self, set_index: int, ensemble_scale: float) -> float:
        mean_loss = self._mean_losses[set_index]
        if mean_loss is None or ensemble_scale != 1:
            return super()._compute_metric(set_index, ensemble_scale)
        value = mean_loss.compute_value()
        return math.sqrt(value) if self._eval_sets[set_index].metric.name == "rmse" else value


class MeanLoss(Struct):
    """The weighted mean row loss. The kernel `sum_block` sums the losses of one row block."""

    scores: CpuScoreUpdater
    target: Float64Span  # shape (target_count, scores.stride)
    target_weights: Float64Span  # the factor on each target's loss
    weight: Float64Span  # 0 in the padding
    block_sums: Float64Span  # of this worker's rows

    def __init__(self, sum_block: NativeFunction, eval_set: EvalSet) -> None:
        scores, labels, shard = eval_set.scores, eval_set.labels, eval_set.shard
        assert isinstance(scores, CpuScoreUpdater)
        local_rows = slice(shard.first_row, shard.first_row + scores.row_count)
        target = allocate_aligned(labels.target_count * scores.stride, np.float64)
        target.reshape(-1, scores.stride)[:, : scores.row_count] = labels.values[local_rows].T
        target_weights = np.full(labels.target_count, 1 / labels.target_count)
        if isinstance(eval_set.metric, RelativeMetric):
            target_weights /= eval_set.metric.constant_losses
        weight = allocate_aligned(scores.stride, np.float64)
        weight[: scores.row_count] = 1 if labels.weight is None else labels.weight[local_rows]
        self._all_block_sums = np.zeros(-(-len(labels) // BLOCK_SIZE))
        local_sums = self._all_block_sums[shard.first_row // BLOCK_SIZE :]
        block_sums = local_sums[: -(-scores.row_count // BLOCK_SIZE)]
        super().__init__(
            scores=scores,
            target=target,
            target_weights=target_weights,
            weight=weight,
            block_sums=block_sums,
        )
        self._sum_block = sum_block
        self._allreduce_sum = shard.allreduce_sum
        self._total_weight = float(len(labels))
        if labels.weight is not None:
            self._total_weight = float(labels.weight.sum(dtype=np.float64))

    def compute_value(self) -> float:
        """Return the mean loss at the current margins, independent of thread and worker counts."""
        block_sums = self._all_block_sums
        block_sums[:] = 0
        self.scores.pool.run_parallel(self._sum_block, self, len(self.block_sums))
        if self._allreduce_sum:
            block_sums = self._allreduce_sum(block_sums, 0)
        return float(block_sums.sum() / self._total_weight)


@NativeFunction
def _sum_squared_errors(loss: MeanLoss, block: int, thread: int) -> None:
    start, stop = get_block_range(loss.scores.row_count, block)
    sums = broadcast(0, np.float64, _LANE_COUNT)
    for output in range(len(loss.target_weights)):
        margins = loss.scores.margins[output * loss.scores.stride :]
        targets, factor = loss.target[output * loss.scores.stride :], loss.target_weights[output]
        for row in range(start, stop, _LANE_COUNT):
            error = load(margins, row, _LANE_COUNT) - load(targets, row, _LANE_COUNT)
            sums += error * error * (load(loss.weight, row, _LANE_COUNT) * factor)
    loss.block_sums[block] = reduce_add(sums)


@NativeFunction
def _sum_logistic_losses(loss: MeanLoss, block: int, thread: int) -> None:
    start, stop = get_block_range(loss.scores.row_count, block)
    sums = broadcast(0, np.float64, _LANE_COUNT)
    for output in range(len(loss.target_weights)):
        margins = loss.scores.margins[output * loss.scores.stride :]
        targets, factor = loss.target[output * loss.scores.stride :], loss.target_weights[output]
        for row in range(start, stop, _LANE_COUNT):
            margin, target = load(margins, row, _LANE_COUNT), load(targets, row, _LANE_COUNT)
            min_loss = log_float64(1.0 + exp_float64(0.0 - absolute(margin)))
            positive_loss = minimum(_MAX_LOG_LOSS, min_loss - minimum(0.0, margin))
            negative_loss = minimum(_MAX_LOG_LOSS, min_loss + maximum(0.0, margin))
            row_loss = target * positive_loss + (1.0 - target) * negative_loss
            sums += row_loss * (load(loss.weight, row, _LANE_COUNT) * factor)
    loss.block_sums[block] = reduce_add(sums)


@NativeFunction
def _sum_softmax_losses(loss: MeanLoss, block: int, thread: int) -> None:
    margins, stride = loss.scores.margins, loss.scores.stride
    class_count = len(margins) // stride
    start, stop = get_block_range(loss.scores.row_count, block)
    sums = broadcast(0, np.float64, _LANE_COUNT)
    for row in range(start, stop, _LANE_COUNT):
        target = load(loss.target, row, _LANE_COUNT)
        max_margin = target_margin = load(margins, row, _LANE_COUNT)
        for label in range(1, class_count):
            margin = load(margins, label * stride + row, _LANE_COUNT)
            max_margin = maximum(max_margin, margin)
            target_margin = where(target == label, margin, target_margin)
        normalizer = broadcast(0, np.float64, _LANE_COUNT)
        for label in range(class_count):
            normalizer += exp_float64(load(margins, label * stride + row, _LANE_COUNT) - max_margin)
        row_loss = minimum(_MAX_LOG_LOSS, log_float64(normalizer) + (max_margin - target_margin))
        sums += row_loss * load(loss.weight, row, _LANE_COUNT)
    loss.block_sums[block] = reduce_add(sums)


# By link function and metric name.
_KERNELS: dict[tuple[str, str], NativeFunction] = {
    ("identity", "squared_error"): _sum_squared_errors,
    ("identity", "rmse"): _sum_squared_errors,
    ("logistic", "log_loss"): _sum_logistic_losses,
    ("softmax", "log_loss"): _sum_softmax_losses,
}


def _create_mean_loss(objective: Objective, eval_set: EvalSet) -> MeanLoss | None:
    """Return the compiled loss of `eval_set`, or None if it is evaluated with NumPy."""
    metric, target_count = eval_set.metric, eval_set.labels.target_count
    if isinstance(metric, RelativeMetric):
        metric = metric.base_metric
    sum_block = _KERNELS.get((objective.link, metric.name))
    # A custom metric may have the name of a built-in one.
    if sum_block is None or metric is not METRICS[metric.name]:
        return None
    if metric.name == "rmse" and target_count > 1:  # a mean of roots
        return None
    is_large = len(eval_set.labels) * objective.output_count >= MIN_KERNEL_MARGIN_COUNT
    has_supported_shape = objective.output_count == target_count or objective.link == "softmax"
    return MeanLoss(sum_block, eval_set) if is_large and has_supported_shape else None
