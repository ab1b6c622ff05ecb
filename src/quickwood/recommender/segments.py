"""The lift of each item within user segments, which also personalizes lists for cold users.

A *segment* is the set of users that have one value in one column of the users table.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quickwood.core.ragged import compute_offsets
from quickwood.jit.compiler import kernel
from quickwood.recommender.attributes import SideAttributes
from quickwood.retrieval import EventLog, SegmentedLog
from quickwood.retrieval.binary_matrix import BinaryMatrix, get_row_range
from quickwood.retrieval.csr import CsrMatrix
from quickwood.retrieval.event_index import build_event_index
from quickwood.retrieval.linear_algebra import find_largest_indices, invert_indices
from quickwood.retrieval.segmented_log import cache_per_segment

# Only the largest segments and most popular items are kept, which bounds the table at 4 MiB.
MAX_SEGMENTS = 256
MAX_ITEMS = 4096
PRIOR_USER_COUNT = 5  # added to the observed and the expected count


class _BaseCounts(NamedTuple):
    """The cached inputs of `SegmentLiftTable` for the base of a `SegmentedLog`."""

    user_segments: CsrMatrix
    items: NDArray[np.intp]  # those with the most users in the base
    counts: NDArray[np.float32]  # (items, MAX_SEGMENTS)


def _build_user_segments(attributes: SideAttributes, user_count: int) -> CsrMatrix:
    """Return the binary (user, segment) matrix of the MAX_SEGMENTS largest segments."""
    # List the (user, segment) memberships, numbering segments consecutively across columns.
    columns = attributes.user_tags.values()
    first_segments = compute_offsets(np.array([column.vocabulary_size for column in columns]))[:-1]
    segments = np.concatenate(
        [column.codes + first for column, first in zip(columns, first_segments, strict=True)]
    )
    users = np.concatenate(
        [np.repeat(np.arange(len(column)), np.diff(column.offsets)) for column in columns]
    )
    sizes = np.bincount(segments)
    segments = invert_indices(find_largest_indices(sizes, MAX_SEGMENTS), len(sizes))[segments]
    users, segments = users[segments >= 0], segments[segments >= 0]
    row_count = max(user_count, *map(len, columns))
    index = build_event_index(users.astype(np.uint32), segments.astype(np.uint32), row_count)
    return BinaryMatrix(index.offsets, index.codes).to_csr()


@kernel
def _fill_user_counts(
    item_users: BinaryMatrix, items: np.ndarray, user_segments: CsrMatrix, counts: np.ndarray
) -> None:
    for row in range(len(items)):
        start, stop = get_row_range(item_users.offsets, items[row])
        for user in item_users.columns[start:stop]:
            for entry in range(user_segments.offsets[user], user_segments.offsets[user + 1]):
                counts[row, user_segments.columns[entry]] += 1


def _count_users(log: EventLog, items: np.ndarray, user_segments: CsrMatrix) -> NDArray[np.float32]:
    """Return the distinct user counts in `log`, of shape (len(items), MAX_SEGMENTS)."""
    counts = np.zeros((len(items), MAX_SEGMENTS), np.float32)
    _fill_user_counts(log.item_users, items, user_segments, counts)
    return counts


@cache_per_segment
def _count_base_users(base: EventLog, attributes: SideAttributes) -> _BaseCounts:
    user_segments = _build_user_segments(attributes, base.user_count)
    items = find_largest_indices(base.item_user_counts, MAX_ITEMS)
    return _BaseCounts(user_segments, items, _count_users(base, items, user_segments))


class SegmentLiftTable:
    """The log ratio of an item's observed user count in a segment to that under independence."""

    def __init__(self, attributes: SideAttributes, log: SegmentedLog) -> None:
        base = _count_base_users(log.base, attributes)
        self._user_segments = base.user_segments.pad_rows(log.user_count)
        items = find_largest_indices(log.item_user_counts, MAX_ITEMS)
        self._item_indices = invert_indices(items, log.item_count)

        base_rows = invert_indices(base.items, log.item_count)[items]
        is_cached = base_rows >= 0
        item_counts = _count_users(log.new_interactions, items, self._user_segments)
        item_counts[is_cached] += base.counts[base_rows[is_cached]]
        item_counts[~is_cached] += _count_users(log.base, items[~is_cached], self._user_segments)
        # Index -1 selects the extra last column, which gives every other item a log lift of 0.
        counts = np.zeros((MAX_SEGMENTS, MAX_ITEMS + 1), np.float32)
        counts[:, : len(items)] = item_counts.T
        item_fractions = counts.sum(axis=0) / np.maximum(counts.sum(), 1)
        expected = np.outer(counts.sum(axis=1), item_fractions)
        self._log_lifts = np.log((counts + PRIOR_USER_COUNT) / (expected + PRIOR_USER_COUNT))

    def compute_lifts(self, users: np.ndarray, candidates: CsrMatrix) -> np.ndarray:
        """Return each candidate's mean log lift over its user's segments; NaN if there are none."""
        segments = self._user_segments.take_rows(users.clip(min=0))
        segments = segments.filter_entries(segments.repeat_per_entry(users >= 0))
        candidate_segments = segments.take_rows(candidates.get_row_indices())
        item_indices = candidate_segments.repeat_per_entry(self._item_indices[candidates.columns])
        log_lifts = self._log_lifts[candidate_segments.columns, item_indices]
        return candidate_segments.sum_rows(log_lifts) / candidate_segments.row_lengths
