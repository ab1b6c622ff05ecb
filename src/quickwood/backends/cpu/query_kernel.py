"""The division of queries into parallel tasks, which the ranking kernels share."""

import numpy as np

from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.spans import Float32Span, Float64Span, Int64Span
from quickwood.jit.structs import Struct
from quickwood.jit.thread_pool import ThreadPool
from quickwood.objectives import Labels

_ROWS_PER_TASK = 2048
_INITIAL_GAP_DIVISOR = 16


class QueryKernel(Struct):
    """Runs `task(self, task_index, thread)` on consecutive ranges of queries."""

    query_rows: Int64Span  # row indices, grouped by query; a task may reorder those of a query
    query_offsets: Int64Span  # into `query_rows`
    task_offsets: Int64Span  # the first query of each task
    margins: Float64Span

    def __init__(self, labels: Labels, pool: ThreadPool, task: NativeFunction) -> None:
        queries = labels.queries
        task_starts = np.flatnonzero(np.diff(queries.offsets[:-1] // _ROWS_PER_TASK, prepend=-1))
        super().__init__(
            query_rows=queries.order.copy(),
            query_offsets=queries.offsets,
            task_offsets=np.append(task_starts, len(queries.sizes)),
        )
        self._pool = pool
        self._task = task

    def run_tasks(self, margins: np.ndarray) -> None:
        """Process every query at `margins`, which are in the original row order."""
        self.margins = margins
        self._pool.run_parallel(self._task, self, len(self.task_offsets) - 1)


class QueryGradientKernel(QueryKernel):
    """A kernel whose task writes the gradients and hessians of its queries' rows."""

    gradients: Float32Span
    hessians: Float32Span

    def write_gradients(
        self, margins: np.ndarray, gradients: np.ndarray, hessians: np.ndarray
    ) -> None:
        """Write the unweighted derivatives at `margins` into `gradients` and `hessians`."""
        self.gradients = gradients
        self.hessians = hessians
        self.run_tasks(margins)


@inline_function
def sort_by_descending_margin(rows: Int64Span, margins: Float64Span) -> None:
    """Shell-sort `rows` by descending `margins`; fast on the last round's nearly sorted order."""
    gap = len(rows) // _INITIAL_GAP_DIVISOR + 1
    while gap:
        for index in range(gap, len(rows)):
            row = rows[index]
            while index >= gap and margins[rows[index - gap]] < margins[row]:
                rows[index] = rows[index - gap]
                index -= gap
            rows[index] = row
        gap = (gap + 1) // 3 if gap > 1 else 0
