"""The gradient kernel of LambdaMART."""

import math

import numpy as np

from quickwood.backends.cpu.formulas import vectorize_formula
from quickwood.backends.cpu.query_kernel import QueryGradientKernel, sort_by_descending_margin
from quickwood.jit.compiler import NativeFunction
from quickwood.jit.cross_lane import reduce_add
from quickwood.jit.spans import Float32Span, allocate_aligned, round_up
from quickwood.jit.thread_pool import ThreadPool
from quickwood.jit.vectors import LANE_COUNT, absolute, broadcast, lane_indices, load, store, where
from quickwood.metrics.ranking import discount_gains
from quickwood.objectives import Labels
from quickwood.objectives.ranking import SCORE_GAP_SMOOTHING, TRUNCATION_LEVEL, LambdaRankObjective

_SCRATCH_ARRAY_COUNT = 4  # per thread: scores, gains, gradients and hessians in rank order

_compute_pair_derivatives = vectorize_formula(LambdaRankObjective.compute_pair_derivatives)


class LambdaRankKernel(QueryGradientKernel):
    """Computes `LambdaRankObjective.compute_gradients` in parallel over queries.

    It leaves the rows of each query in rank order, which speeds up the next round's sort.
    """

    gains: Float32Span  # of each row, divided by the ideal DCG of its query
    discounts: Float32Span  # of each rank
    scratch: Float32Span

    def __init__(self, labels: Labels, pool: ThreadPool) -> None:
        super().__init__(labels, pool, _compute_query_gradients)
        capacity = round_up(labels.queries.sizes.max(), LANE_COUNT) + LANE_COUNT
        self.gains = LambdaRankObjective.compute_normalized_gains(labels)
        self.discounts = discount_gains(1, np.arange(capacity)).astype(np.float32)
        scratch_size = pool.thread_count * _SCRATCH_ARRAY_COUNT * capacity
        self.scratch = allocate_aligned(scratch_size, np.float32)


@NativeFunction
def _compute_query_gradients(kernel: LambdaRankKernel, task_index: int, thread: int) -> None:
    discounts, capacity = kernel.discounts, len(kernel.discounts)
    scores = kernel.scratch[thread * _SCRATCH_ARRAY_COUNT * capacity :]
    gains = scores[capacity:]
    gradients = scores[2 * capacity :]
    hessians = scores[3 * capacity :]
    for query in range(kernel.task_offsets[task_index], kernel.task_offsets[task_index + 1]):
        rows = kernel.query_rows[kernel.query_offsets[query] : kernel.query_offsets[query + 1]]
        sort_by_descending_margin(rows, kernel.margins)
        row_count = len(rows)
        for rank in range(row_count):
            scores[rank] = kernel.margins[rows[rank]]
            gains[rank] = kernel.gains[rows[rank]]
            gradients[rank] = hessians[rank] = 0
        smoothing = SCORE_GAP_SMOOTHING if scores[0] != scores[row_count - 1] else 1.0

        lambda_sums = broadcast(0, np.float32, LANE_COUNT)
        for rank in range(min(TRUNCATION_LEVEL, row_count - 1)):
            gradient_sums = hessian_sums = broadcast(0, np.float32, LANE_COUNT)
            # Pair the row at `rank` with one vector of lower-ranked rows at a time.
            for start in range((rank + 1) // LANE_COUNT * LANE_COUNT, row_count, LANE_COUNT):
                is_pair = (lane_indices() > rank - start) & (lane_indices() < row_count - start)
                gradient, hessian = _compute_pair_derivatives(
                    scores[rank] - load(scores, start, LANE_COUNT),
                    gains[rank] - load(gains, start, LANE_COUNT),
                    discounts[rank] - load(discounts, start, LANE_COUNT),
                    smoothing,
                )
                gradient = where(is_pair, gradient, 0)
                hessian = where(is_pair, hessian, 0)
                store(gradients, start, load(gradients, start, LANE_COUNT) + gradient)
                store(hessians, start, load(hessians, start, LANE_COUNT) + hessian)
                gradient_sums += gradient
                hessian_sums += hessian
                lambda_sums += absolute(gradient)
            gradients[rank] -= reduce_add(gradient_sums)
            hessians[rank] += reduce_add(hessian_sums)

        # Logarithmic normalization keeps long queries from dominating short ones.
        lambda_sum = 2.0 * reduce_add(lambda_sums)
        scale = math.log2(1 + lambda_sum) / lambda_sum if lambda_sum > 0 else 0.0
        for rank in range(row_count):
            kernel.gradients[rows[rank]] = gradients[rank] * scale
            kernel.hessians[rows[rank]] = hessians[rank] * scale
