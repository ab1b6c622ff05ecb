"""The trending retriever: point-in-time popularity just before each user's query time."""

from typing import override

import numpy as np

from quickwood.jit.compiler import kernel
from quickwood.retrieval.base import TRENDING_RETRIEVER, RetrievalRequest, Retriever
from quickwood.retrieval.csr import CsrMatrix, allocate_matrix, trim_matrix
from quickwood.retrieval.csr_operations import SparseAccumulator, accumulate_entry, flush_row
from quickwood.retrieval.segmented_log import SegmentedLog

WINDOW_EVENT_COUNT = 4000


@kernel
def _fill_trending_scores(
    base_items: np.ndarray,
    tail_items: np.ndarray,
    event_cutoffs: np.ndarray,
    accumulator: SparseAccumulator,
    output: CsrMatrix,
) -> None:
    sums, is_unset = accumulator
    base_size = len(base_items)
    end = np.uint64(0)
    for row in range(len(event_cutoffs)):
        window_start = event_cutoffs[row] - WINDOW_EVENT_COUNT
        for event in range(max(window_start, 0), event_cutoffs[row]):
            weight = np.float32((event - window_start + 1) / WINDOW_EVENT_COUNT)
            item = base_items[event] if event < base_size else tail_items[event - base_size]
            end = accumulate_entry(sums, is_unset, output.columns, end, item, weight)
        flush_row(accumulator, output, row, end)


def compute_trending_scores(log: SegmentedLog, event_cutoffs: np.ndarray) -> CsrMatrix:
    """Count the items in the window before each cutoff, with weights that rise linearly to 1."""
    output = allocate_matrix(len(event_cutoffs), len(event_cutoffs) * WINDOW_EVENT_COUNT)
    accumulator = SparseAccumulator.from_column_count(log.item_count)
    _fill_trending_scores(log.base.items, log.tail.items, event_cutoffs, accumulator, output)
    return trim_matrix(output)


class TrendingRetriever(Retriever):
    """Scores the items of the WINDOW_EVENT_COUNT events before each user's event cutoff."""

    name = TRENDING_RETRIEVER

    @override
    def score_items(self, request: RetrievalRequest) -> CsrMatrix:
        return compute_trending_scores(request.log, request.event_cutoffs)
