"""Scoring the training rows of a model without a time column.

Its counters include the label of every training row. A table of those rows is recognized by a
sample of their digests, and is scored as in training: from empty counters, in a random order.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from quickwood.clicks.chunking import iter_chunks
from quickwood.clicks.counters import CounterStore
from quickwood.clicks.event_encoding import count_log
from quickwood.clicks.impression_log import ImpressionLog
from quickwood.clicks.outcomes import combine_stores
from quickwood.clicks.reader import LogReader
from quickwood.clicks.state import ClickModelState
from quickwood.core.errors import InputError
from quickwood.data import RawTable
from quickwood.data.deduplication import DeduplicationWindow, find_members
from quickwood.data.event_digests import compute_content_digests

_SAMPLE_SIZE = 16_384
_MIN_WHOLE_LOG_FRACTION = 0.9
_MIN_OVERLAP_FRACTION = 0.5
_MIN_OVERLAP_Z_SCORE = 5


class TrainingRowReplay(NamedTuple):
    """A store that has only the events of `log`, whose timestamps are ranks in a permutation."""

    store: CounterStore
    reader: LogReader
    log: ImpressionLog

    def compute_features(self, events: slice, include_effects: bool = False) -> np.ndarray:
        """Return the features of `events`, from the events that precede each."""
        store, ranks = self.store, self.log.timestamps_us[events]
        rows = store.encoder.encode_table(self.reader.join_side_tables(self.log.take_rows(events)))
        cutoffs = store.compute_cutoff(ranks, store.refresh_us)
        return store.compute_features(rows, ranks, include_effects, cutoffs_us=cutoffs)

    def iter_features(self) -> Iterator[np.ndarray]:
        return map(self.compute_features, iter_chunks(len(self.log)))


def sample_training_rows(reader: LogReader, log: ImpressionLog) -> DeduplicationWindow:
    """Return the lowest content digests of `log`. Equal rows are sampled together."""
    digests = _compute_digests(reader, log)
    events = np.argpartition(digests, min(_SAMPLE_SIZE, len(log)) - 1)[:_SAMPLE_SIZE]
    events = events[np.argsort(digests[events], kind="stable")]
    user_column = reader.roles.user
    return DeduplicationWindow(
        digests[events],
        np.zeros(len(events), np.uint64),
        np.zeros(len(events), np.int64),
        user_codes=None if user_column is None else log.take_codes(user_column, events),
    )


def _compute_digests(reader: LogReader, log: ImpressionLog) -> np.ndarray:
    """Return the content digest of each event. The table is read in its own order, by chunk."""
    table, rows = log.table.select(reader.schema.names), log.get_row_indices()
    label_bits, digests = np.zeros((2, table.row_count), np.uint64)
    label_bits[rows] = log.event_labels.pack_bits()
    for chunk in iter_chunks(table.row_count):
        digests[chunk] = compute_content_digests(table.take_rows(chunk), label_bits[chunk])
    return digests[rows]


def replay_training_rows(
    overlapping_count: int, store: CounterStore, reader: LogReader, log: ImpressionLog
) -> TrainingRowReplay | None:
    """Return the replay of `log` if `overlapping_count` is most of its rows, or else None."""
    if not overlapping_count or overlapping_count < _MIN_OVERLAP_FRACTION * len(log):
        return None
    stores = [outcome_store.create_empty_copy() for outcome_store in store.outcome_stores]
    store = combine_stores(stores, reader.roles.targets)
    count_log(store, reader, log)
    return TrainingRowReplay(store, reader, log)


def replay_whole_log(
    state: ClickModelState, store: CounterStore, raw_table: RawTable
) -> TrainingRowReplay | None:
    """Return the replay of `raw_table` if it is the training log with its labels, or else None.

    A replay of fewer rows would have much less information than the trees expect.
    """
    reader = state.reader
    if (
        reader.roles.time is not None
        or raw_table.row_count < _MIN_WHOLE_LOG_FRACTION * store.committed_table.event_count
        or not all(name in raw_table for name in reader.roles.targets)
    ):
        return None
    try:
        labels = reader.read_labels(raw_table)
    except InputError:  # a prediction does not require valid labels
        return None
    log = ImpressionLog.from_table(reader, reader.convert_rows(raw_table), labels)
    overlapping_count = count_training_rows(state.deduplication_window, reader, log)
    return replay_training_rows(overlapping_count, store, reader, log)


def count_training_rows(sample: DeduplicationWindow, reader: LogReader, log: ImpressionLog) -> int:
    """Estimate how many rows of `log` are training rows. Return 0 if that is not significant."""
    sampled_digests = sample.content_digests
    if not len(sampled_digests):
        return 0
    digests = _compute_digests(reader, log)
    digests = digests[digests <= sampled_digests.max()]
    # A new row equals a training row about as often as a training row equals another.
    counts = np.unique(sampled_digests, return_counts=True)[1]
    collision_rate = (counts[counts > 1].sum() + 1) / (len(sampled_digests) + 2)
    excess_count = find_members(digests, sampled_digests).sum() - collision_rate * len(digests)
    variance = len(digests) * collision_rate * (1 - collision_rate)
    if excess_count <= _MIN_OVERLAP_Z_SCORE * math.sqrt(variance):
        return 0
    return round(len(log) * float(excess_count / ((1 - collision_rate) * len(digests))))
