"""The gradient kernel of the listwise softmax loss."""

import math

import numpy as np

from quickwood.backends.cpu.query_kernel import QueryGradientKernel
from quickwood.jit.compiler import NativeFunction
from quickwood.jit.spans import Float64Span
from quickwood.jit.thread_pool import ThreadPool
from quickwood.objectives import Labels


class ListwiseKernel(QueryGradientKernel):
    """Computes `ListwiseObjective.compute_gradients` in parallel over queries."""

    # In the order of `query_rows`.
    gain_fractions: Float64Span
    total_gains: Float64Span
    exponentials: Float64Span

    def __init__(self, labels: Labels, pool: ThreadPool) -> None:
        super().__init__(labels, pool, _compute_query_gradients)
        self.gain_fractions = labels.queries.gain_fractions
        self.total_gains = labels.queries.total_gains
        self.exponentials = np.empty(len(labels))


@NativeFunction
def _compute_query_gradients(kernel: ListwiseKernel, task_index: int, thread: int) -> None:
    rows, margins, exponentials = kernel.query_rows, kernel.margins, kernel.exponentials
    for query in range(kernel.task_offsets[task_index], kernel.task_offsets[task_index + 1]):
        start, stop = kernel.query_offsets[query], kernel.query_offsets[query + 1]
        max_margin = -math.inf
        for index in range(start, stop):
            max_margin = max(max_margin, margins[rows[index]])
        normalizer = 0.0
        for index in range(start, stop):
            exponentials[index] = math.exp(margins[rows[index]] - max_margin)
            normalizer += exponentials[index]
        scale = 1 / normalizer if kernel.total_gains[start] > 0 else 0.0
        for index in range(start, stop):
            probability = exponentials[index] * scale
            kernel.gradients[rows[index]] = probability - kernel.gain_fractions[index]
            kernel.hessians[rows[index]] = probability * (1 - probability)
