"""Indexes of a log's events by user or by item, and the matrices that are derived from them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quickwood.core.ragged import compute_offsets
from quickwood.jit.binary_search import find_lower_bound
from quickwood.jit.compiler import inline_function, kernel
from quickwood.jit.intrinsics import prefetch
from quickwood.retrieval.binary_matrix import BinaryMatrix, get_row_range

_PREFETCH_DISTANCE = 24  # in events; a counting sort's writes miss the cache


class EventIndex(NamedTuple):
    """The events of key `k`, oldest first, are the entries `offsets[k] : offsets[k + 1]`."""

    offsets: NDArray[np.int64]
    event_indices: NDArray[np.uint32]
    codes: NDArray[np.uint32]  # each event's item if the key is its user, and vice versa

    @property
    def event_counts(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def get_first_and_last_events(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and the last event index of each key that has at least two events."""
        has_multiple_events = self.event_counts > 1
        first_events = self.event_indices[self.offsets[:-1][has_multiple_events]]
        last_events = self.event_indices[self.offsets[1:][has_multiple_events] - 1]
        return first_events, last_events


class RepeatEvents(NamedTuple):
    """The events whose user and item have an earlier event, and the latest such event of each."""

    events: NDArray[np.uint32]
    previous_events: NDArray[np.uint32]


@kernel
def _count_keys(keys: np.ndarray, counts: np.ndarray) -> None:
    """Compute `np.bincount` without its conversion of `keys` to int64."""
    for key in keys:
        counts[key] += 1


@kernel
def _scatter_events(
    keys: np.ndarray, codes: np.ndarray, cursors: np.ndarray, index: EventIndex
) -> None:
    """Run the placement pass of a counting sort. `cursors[k]` is key `k`'s next entry."""
    for event in range(len(keys)):
        later_entry = cursors[keys[min(event + _PREFETCH_DISTANCE, len(keys) - 1)]]
        prefetch(index.event_indices, later_entry)
        prefetch(index.codes, later_entry)
        entry = cursors[keys[event]]
        cursors[keys[event]] = entry + 1
        index.event_indices[entry] = event
        index.codes[entry] = codes[event]


def build_event_index(keys: np.ndarray, codes: np.ndarray, key_count: int) -> EventIndex:
    """Group the events by their `keys`, with a stable counting sort."""
    counts = np.zeros(key_count, np.uint32)
    _count_keys(keys, counts)
    index = EventIndex(compute_offsets(counts), np.empty_like(codes), np.empty_like(codes))
    _scatter_events(keys, codes, index.offsets.astype(np.uint32), index)
    return index


@kernel
def _fill_user_entries(
    users: np.ndarray,
    items: np.ndarray,
    user_cursors: np.ndarray,
    item_cursors: np.ndarray,
    output: np.ndarray,
) -> None:
    for event in range(len(users)):
        prefetch(output, item_cursors[items[min(event + _PREFETCH_DISTANCE, len(items) - 1)]])
        user, item = users[event], items[event]
        output[item_cursors[item]] = user_cursors[user]
        user_cursors[user] += 1
        item_cursors[item] += 1


def map_item_entries_to_user_entries(
    users: np.ndarray, items: np.ndarray, by_user: EventIndex, by_item: EventIndex
) -> NDArray[np.uint32]:
    """Return, for each entry of `by_item`, the entry of `by_user` with the same event."""
    output = np.empty(len(users), np.uint32)
    user_cursors, item_cursors = (index.offsets.astype(np.uint32) for index in (by_user, by_item))
    _fill_user_entries(users, items, user_cursors, item_cursors, output)
    return output


@inline_function
def find_entries_before(index: EventIndex, key: int, event_cutoff: int) -> tuple[int, int]:
    """Return the range of entries of `key`'s events before `event_cutoff`."""
    start, stop = get_row_range(index.offsets, key)
    if event_cutoff <= 0:
        return start, start
    if start == stop or index.event_indices[stop - 1] < event_cutoff:
        return start, stop
    return start, find_lower_bound(index.event_indices, start, stop, event_cutoff)


@kernel
def _fill_distinct_codes(
    index: EventIndex, last_key_of_code: np.ndarray, output: BinaryMatrix
) -> None:
    offsets, _, codes = index
    end = np.uint64(0)
    for key in range(len(offsets) - 1):
        for entry in range(offsets[key + 1] - 1, offsets[key] - 1, -1):
            code = codes[np.uint64(entry)]
            output.columns[end] = code
            end += np.uint64(last_key_of_code[code] != key)
            last_key_of_code[code] = key
        output.offsets[key + 1] = end


def find_distinct_codes(index: EventIndex, code_count: int) -> BinaryMatrix:
    """Return the distinct codes of each key of `index`, latest first."""
    output = BinaryMatrix(np.zeros_like(index.offsets), np.empty_like(index.codes))
    _fill_distinct_codes(index, np.full(code_count, -1, np.int32), output)
    return BinaryMatrix(output.offsets, output.columns[: output.offsets[-1]])


@kernel
def _fill_repeat_events(index: EventIndex, last_entries: np.ndarray, output: RepeatEvents) -> int:
    """Return the number of repeats. `last_entries[c]` is 1 + the last entry seen with code `c`."""
    offsets, event_indices, codes = index
    end = 0
    for key in range(len(offsets) - 1):
        start = np.uint64(offsets[key])
        for entry in range(start, np.uint64(offsets[key + 1])):
            last_entry = last_entries[codes[entry]]
            if last_entry > start:
                output.events[end] = event_indices[entry]
                output.previous_events[end] = event_indices[last_entry - 1]
                end += 1
            last_entries[codes[entry]] = entry + np.uint64(1)
    return end


def find_repeat_events(index: EventIndex, code_count: int) -> RepeatEvents:
    """Return the events of `index` that have the key and the code of an earlier event."""
    output = RepeatEvents(np.empty_like(index.codes), np.empty_like(index.codes))
    count = _fill_repeat_events(index, np.zeros(code_count, np.uint32), output)
    return RepeatEvents(output.events[:count], output.previous_events[:count])


@kernel
def _fill_last_events(
    index: EventIndex, queries: EventIndex, last_entries: np.ndarray, output: np.ndarray
) -> None:
    """Compute `find_last_events`. `last_entries` is as in `_fill_repeat_events`."""
    for key in range(len(queries.offsets) - 1):
        if queries.offsets[key] == queries.offsets[key + 1]:
            continue
        start, stop = get_row_range(index.offsets, key)
        for entry in range(np.uint64(start), np.uint64(stop)):
            last_entries[index.codes[entry]] = entry + np.uint64(1)
        for query in range(queries.offsets[key], queries.offsets[key + 1]):
            last_entry = last_entries[queries.codes[query]]
            if last_entry > start:
                output[queries.event_indices[query]] = index.event_indices[last_entry - 1]


def find_last_events(index: EventIndex, queries: EventIndex, code_count: int) -> NDArray[np.int64]:
    """Return, for each event of `queries`, the last one in `index` with its key and code, or -1."""
    output = np.full(len(queries.codes), -1)
    _fill_last_events(index, queries, np.zeros(code_count, np.uint32), output)
    return output
