"""The NDCG of an evaluation set, computed in parallel over queries."""

import numpy as np

from quickwood.backends.cpu.query_kernel import QueryKernel, sort_by_descending_margin
from quickwood.jit.compiler import NativeFunction
from quickwood.jit.spans import Float64Span
from quickwood.jit.thread_pool import ThreadPool
from quickwood.metrics.ranking import discount_gains
from quickwood.objectives import Labels


class NdcgKernel(QueryKernel):
    """Computes the mean of `QueryGroups.compute_ndcg` at the cutoff rank `k`."""

    gains: Float64Span  # of each row
    discounts: Float64Span  # of each rank above the cutoff
    inverse_ideal_dcgs: Float64Span
    ndcgs: Float64Span

    def __init__(self, labels: Labels, k: int, pool: ThreadPool) -> None:
        super().__init__(labels, pool, _compute_query_ndcgs)
        queries = labels.queries
        self.gains = np.empty(len(labels))
        self.gains[queries.order] = queries.gains
        self.discounts = discount_gains(1, np.arange(min(k, queries.sizes.max())))
        self.inverse_ideal_dcgs = queries.compute_inverse_ideal_dcg(k)
        self.ndcgs = np.ones(len(queries.sizes))

    def compute_mean(self, scores: np.ndarray) -> float:
        """Return the mean NDCG over queries, for `scores` in the original row order."""
        self.run_tasks(np.ascontiguousarray(scores, np.float64))
        return float(self.ndcgs.mean())


@NativeFunction
def _compute_query_ndcgs(kernel: NdcgKernel, task_index: int, thread: int) -> None:
    margins, discounts = kernel.margins, kernel.discounts
    for query in range(kernel.task_offsets[task_index], kernel.task_offsets[task_index + 1]):
        if not kernel.inverse_ideal_dcgs[query] > 0:  # without a relevant row, it keeps NDCG 1
            continue
        rows = kernel.query_rows[kernel.query_offsets[query] : kernel.query_offsets[query + 1]]
        sort_by_descending_margin(rows, margins)
        cutoff = min(len(discounts), len(rows))
        dcg, rank = 0.0, 0
        while rank < cutoff:
            # Rows with tied scores get their mean gain.
            tie_end, gain_sum = rank + 1, kernel.gains[rows[rank]]
            while tie_end < len(rows) and margins[rows[tie_end]] == margins[rows[rank]]:
                gain_sum += kernel.gains[rows[tie_end]]
                tie_end += 1
            mean_gain = gain_sum / (tie_end - rank)
            for tied_rank in range(rank, min(tie_end, cutoff)):
                dcg += mean_gain * discounts[tied_rank]
            rank = tie_end
        kernel.ndcgs[query] = dcg * kernel.inverse_ideal_dcgs[query]
