"""The co-visitation retriever: items that other users chose next to this user's latest items.

Scores are computed from the log on each request, so there is no stored matrix, and observed
events take effect immediately.
"""

from typing import override

import numpy as np

from quickwood.jit.compiler import inline_function, kernel
from quickwood.jit.intrinsics import prefetch
from quickwood.retrieval.base import RetrievalRequest, Retriever
from quickwood.retrieval.binary_matrix import get_row_range
from quickwood.retrieval.csr import CsrMatrix, allocate_matrix, trim_matrix
from quickwood.retrieval.csr_operations import SparseAccumulator, accumulate_entry, flush_row
from quickwood.retrieval.event_index import EventIndex, find_entries_before
from quickwood.retrieval.event_log import UserSequences
from quickwood.retrieval.segmented_log import SegmentedLog

MAX_SEED_ITEMS = 24  # a user's latest distinct items that co-visits are counted from
SHRINKAGE = 3  # added to the number of occurrences read of a seed item
WINDOW_BEFORE = 4  # events before and after an occurrence that count as co-visits
WINDOW_AFTER = 12

# The weight of each event in the window. Earlier events count half, and the occurrence itself 0.
_DISTANCES = np.arange(-WINDOW_BEFORE, WINDOW_AFTER + 1)
WINDOW_WEIGHTS = (np.where(_DISTANCES < 0, 0.5, 1) / (np.abs(_DISTANCES) + 2)).astype(np.float32)
WINDOW_WEIGHTS[WINDOW_BEFORE] = 0


@inline_function
def _add_window(
    by_user: EventIndex,
    entry_range: tuple[int, int],
    center: int,
    event_cutoff: int,
    seed_weight: np.float32,
    accumulator: SparseAccumulator,
    output_columns: np.ndarray,
    end: np.uint64,
) -> np.uint64:
    """Add the part of the window around entry `center` that is in one user's `entry_range`."""
    _, event_indices, items = by_user
    sums, is_unset = accumulator
    start, stop = entry_range
    window_start = center - WINDOW_BEFORE
    for entry in range(max(window_start, start), min(center + WINDOW_AFTER + 1, stop)):
        # Testing the cutoff first avoids a memory read when it excludes no event.
        if event_cutoff >= len(items) or event_indices[entry] < event_cutoff:
            weight = seed_weight * WINDOW_WEIGHTS[entry - window_start]
            end = accumulate_entry(sums, is_unset, output_columns, end, items[entry], weight)
    return end


@kernel
def _fill_covisitation_scores(
    seed_items: CsrMatrix,
    max_occurrences: np.ndarray,
    event_cutoffs: np.ndarray,
    base: UserSequences,
    tail: UserSequences,
    accumulator: SparseAccumulator,
    output: CsrMatrix,
) -> None:
    """Sum the windows around the last `max_occurrences[entry]` occurrences of each seed item."""
    columns = output.columns
    end = np.uint64(0)
    for row in range(len(event_cutoffs)):
        cutoff = event_cutoffs[row]
        tail_cutoff = cutoff - len(base.user_entries)
        for entry in range(seed_items.offsets[row], seed_items.offsets[row + 1]):
            item = seed_items.columns[entry]
            base_start, base_stop = find_entries_before(base.by_item, item, cutoff)
            tail_start, tail_stop = find_entries_before(tail.by_item, item, tail_cutoff)
            tail_count = min(tail_stop - tail_start, max_occurrences[entry])
            base_count = min(base_stop - base_start, max_occurrences[entry] - tail_count)
            weight = np.float32(seed_items.values[entry] / (base_count + tail_count + SHRINKAGE))
            for occurrence in range(base_stop - base_count, base_stop):
                prefetch(base.by_user.codes, np.int64(base.user_entries[occurrence]))
                prefetch(base.by_user.offsets, np.int64(base.by_item.codes[occurrence]))
                prefetch(tail.by_user.offsets, np.int64(base.by_item.codes[occurrence]))
            for index in range(-base_count, tail_count):  # negative in the base
                if index < 0:
                    user = base.by_item.codes[base_stop + index]
                    center = base.user_entries[base_stop + index]
                else:
                    user = tail.by_item.codes[tail_stop - tail_count + index]
                    center = tail.user_entries[tail_stop - tail_count + index]
                base_range = get_row_range(base.by_user.offsets, user)
                tail_range = get_row_range(tail.by_user.offsets, user)
                # A user's entries in the tail continue those in the base, after this shift.
                shift = tail_range[0] - base_range[1]
                if index >= 0:
                    center -= shift
                end = _add_window(
                    base.by_user, base_range, center, cutoff, weight, accumulator, columns, end
                )
                center += shift
                end = _add_window(
                    tail.by_user, tail_range, center, tail_cutoff, weight, accumulator, columns, end
                )
        flush_row(accumulator, output, row, end)


def compute_covisitation_scores(
    log: SegmentedLog, item_weights: CsrMatrix, event_cutoffs: np.ndarray, occurrence_budget: int
) -> CsrMatrix:
    """Score items by co-visits with the first MAX_SEED_ITEMS of each row of `item_weights`.

    Row `r` reads only events before `event_cutoffs[r]`: about `occurrence_budget` occurrences of
    its seed items, divided among them in proportion to their weights.
    """
    seed_items = item_weights.take_rows(np.arange(item_weights.row_count), MAX_SEED_ITEMS)
    weight_sums = seed_items.repeat_per_entry(seed_items.sum_rows(seed_items.values))
    fractions = seed_items.values / weight_sums
    max_occurrences = np.ceil(occurrence_budget * fractions).astype(np.int64)
    term_counts = seed_items.sum_rows(max_occurrences).astype(np.int64) * len(WINDOW_WEIGHTS)
    output = allocate_matrix(seed_items.row_count, np.minimum(term_counts, log.item_count).sum())
    _fill_covisitation_scores(
        seed_items,
        max_occurrences,
        event_cutoffs,
        log.base.user_sequences,
        log.tail.user_sequences,
        SparseAccumulator.from_column_count(log.item_count),
        output,
    )
    return trim_matrix(output)


class CovisitationRetriever(Retriever):
    """Scores co-visits in the whole log or, if `is_point_in_time`, before each query time."""

    def __init__(self, name: str, occurrence_budget: int, *, is_point_in_time: bool) -> None:
        self.name = name
        self._occurrence_budget = occurrence_budget
        self._is_point_in_time = is_point_in_time

    @override
    def score_items(self, request: RetrievalRequest) -> CsrMatrix:
        event_cutoffs = request.event_cutoffs
        if not self._is_point_in_time:
            event_cutoffs = np.full_like(event_cutoffs, len(request.log))
        return compute_covisitation_scores(
            request.log, request.profiles.latest, event_cutoffs, self._occurrence_budget
        )
