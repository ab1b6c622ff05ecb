"""Computation of a table's features in chunks, from frozen or replayed counters."""

import warnings
from collections.abc import Iterator
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np

from quickwood.clicks.chunking import CHUNK_ROWS, iter_chunks
from quickwood.clicks.counters import CounterStore
from quickwood.clicks.event_encoding import count_log
from quickwood.clicks.impression_log import ImpressionLog
from quickwood.clicks.reader import LogReader
from quickwood.clicks.replay import iter_features_at_cutoffs, replay_log
from quickwood.clicks.request_time import get_default_timestamp
from quickwood.clicks.state import ClickModelState
from quickwood.clicks.untimed import count_training_rows, replay_training_rows, replay_whole_log
from quickwood.clicks.updates import compute_event_digests
from quickwood.core.errors import InputError
from quickwood.core.execution import SERIAL_CONTEXT, ExecutionContext
from quickwood.data import MISSING_TIMESTAMP, RawTable, Table, TimestampColumn
from quickwood.data.timestamp_outliers import format_timestamp

# Limits on the start time and event density of rows that can replace the committed events.
_MAX_START_OFFSET = 0.01  # of the duration of the committed events
_MIN_DENSITY_RATIO = 0.75

type CounterMode = Literal["frozen", "replayed", "rebuilt"]


class LabeledFeatures(NamedTuple):
    """Labeled rows and a lazy sequence of their feature matrices, in the time order of `log`."""

    reader: LogReader  # extended with the new categories of the rows
    log: ImpressionLog  # without the excluded rows
    counter_mode: CounterMode
    feature_chunks: Iterator[np.ndarray]
    overlapping_count: int = 0  # rows that are, or may be, already counted
    excluded_count: int = 0  # overlapping rows that have no point-in-time features


def has_label_delay(store: CounterStore) -> bool:
    return any(outcome_store.label_delay_us for outcome_store in store.outcome_stores)


def find_expired_rows(store: CounterStore, timestamps_us: np.ndarray) -> np.ndarray:
    """Return the mask of `timestamps_us` that precede the earliest query time of `store`."""
    return (timestamps_us < _get_earliest_query_time(store)) & (timestamps_us != MISSING_TIMESTAMP)


def _get_earliest_query_time(store: CounterStore) -> int:
    return min(store.committed_table.last_timestamp_us + 1, store.live_timestamp_us)


def create_expired_rows_error(store: CounterStore, reader: LogReader) -> InputError:
    time_column = reader.roles.time
    return InputError(
        f"cannot score rows with {time_column} before "
        f"{format_timestamp(_get_earliest_query_time(store))}: the counters include later labels. "
        f"To score them as of now, set {time_column} to missing. For point-in-time results, use a "
        "model that was saved before those events, or pass the whole log from "
        f"{format_timestamp(store.first_timestamp_us)} on, with its {reader.roles.target!r} "
        "column, to predict, transform or evaluate"
    )


def compute_features(
    store: CounterStore,
    reader: LogReader,
    joined_rows: Table,
    include_effects: bool = False,
    context: ExecutionContext = SERIAL_CONTEXT,
) -> np.ndarray:
    """Return the features of rows to which the side tables are joined, from frozen counters.

    Missing timestamps are replaced, in `joined_rows` too, by `get_default_timestamp`. Every
    observed event is visible to such rows.
    """
    time_column = reader.roles.time
    if time_column is None:
        timestamps_us = np.full(joined_rows.row_count, store.current_timestamp_us)
    else:
        column = joined_rows[time_column]
        timestamps_us = column.timestamps_us.copy()
        is_missing = timestamps_us == MISSING_TIMESTAMP
        if is_missing.any():
            default_us = get_default_timestamp(store)
            timestamps_us[is_missing] = max(default_us, store.current_timestamp_us)
            filled_us = np.where(is_missing, default_us, timestamps_us)
            joined_rows.columns[time_column] = TimestampColumn(filled_us, column.time_zone)
        has_past_rows = (timestamps_us < store.latest_timestamp_us).any()
        if has_past_rows and find_expired_rows(store, timestamps_us).any():
            raise create_expired_rows_error(store, reader)
    encoded_rows = store.encoder.encode_table(joined_rows)
    return store.compute_features(encoded_rows, timestamps_us, include_effects, context)


def iter_frozen_features(
    store: CounterStore, reader: LogReader, table: Table, context: ExecutionContext = SERIAL_CONTEXT
) -> Iterator[np.ndarray]:
    """Yield the features of `table` by chunk, in its own row order, without updating `store`."""
    for chunk in iter_chunks(table.row_count):
        rows = table if chunk == slice(0, table.row_count) else table.take_rows(chunk)
        yield compute_features(store, reader, reader.join_side_tables(rows), context=context)


def featurize_rows(
    state: ClickModelState, store: CounterStore, raw_table: RawTable, context: ExecutionContext
) -> tuple[Iterator[np.ndarray], np.ndarray | None]:
    """Return the feature chunks of `raw_table`, and their row indices or None if unpermuted."""
    if replay := replay_whole_log(state, store, raw_table):
        return replay.iter_features(), replay.log.order
    reader = state.reader
    table = reader.convert_rows(raw_table, context)
    if table.row_count > 1 and reader.roles.time is not None:
        timestamps_us = table[reader.roles.time].timestamps_us
        has_labels = all(name in raw_table for name in reader.roles.targets)
        if has_labels and find_expired_rows(store, timestamps_us).any():
            return featurize_all_labeled_rows(state, store, raw_table, False, context)
        if table.row_count > CHUNK_ROWS and (timestamps_us[1:] < timestamps_us[:-1]).any():
            # In time order, the counters sweep the window once, instead of once per chunk.
            order = np.argsort(timestamps_us, kind="stable")
            return iter_frozen_features(store, reader, table.take_rows(order), context), order
    return iter_frozen_features(store, reader, table, context), None


def featurize_all_labeled_rows(
    state: ClickModelState,
    store: CounterStore,
    raw_table: RawTable,
    replay: bool,
    context: ExecutionContext,
) -> tuple[Iterator[np.ndarray], np.ndarray | None]:
    """Return point-in-time feature chunks and their row order. Raise if any row is excluded."""
    labeled_features = featurize_labeled_rows(state, store, raw_table, replay, context)
    if labeled_features.excluded_count:
        raise create_expired_rows_error(store, state.reader)
    return labeled_features.feature_chunks, labeled_features.log.order


def featurize_labeled_rows(
    state: ClickModelState,
    store: CounterStore,
    raw_table: RawTable,
    replay: bool,
    context: ExecutionContext,
) -> LabeledFeatures:
    """Return point-in-time features for the events of `raw_table`, without updating `store`.

    The committed counters may contain the labels of the earliest rows. Those rows are replayed into
    empty counters if they are the log from its start, and are otherwise excluded.
    """
    reader = state.reader.with_new_categories(raw_table)
    table = reader.convert_rows(raw_table, context)
    raw_table.require_columns(reader.roles.targets)
    labels = reader.read_labels(raw_table, allows_missing=has_label_delay(store))
    if reader.roles.time is None:
        if replay:
            raise InputError("replay=True requires a model with a time column, but time is None")
        log = ImpressionLog.from_table(reader, table, labels)
        overlapping_count = count_training_rows(state.deduplication_window, reader, log)
        if rebuilt := replay_training_rows(overlapping_count, store, reader, log):
            chunks = rebuilt.iter_features()
            return LabeledFeatures(reader, log, "rebuilt", chunks, overlapping_count)
        if overlapping_count:
            warnings.warn(
                f"about {overlapping_count:,} of the {len(log):,} rows are training rows, whose "
                "labels are in the counters, so the metrics are optimistic: remove those rows",
                stacklevel=5,
            )
        log = ImpressionLog(table, None, np.arange(table.row_count), labels)
        chunks = iter_frozen_features(store, reader, table)
        return LabeledFeatures(reader, log, "frozen", chunks, overlapping_count)

    log = ImpressionLog.from_table(reader, table, labels)
    is_overlapping = _find_overlapping_events(state, store, reader, raw_table, log)
    committed_us = store.committed_table.last_timestamp_us
    expired_count = int(log.timestamps_us.searchsorted(committed_us, "right"))
    is_overlapping[:expired_count] = True
    expired_log = log.take_events(slice(expired_count))
    recent_log = log.take_events(slice(expired_count, None))
    if replay:
        is_new = ~is_overlapping[expired_count:]
        feature_chunks = iter_features_with_updates(
            store,
            reader,
            recent_log,
            is_new,
            context,
            state.negative_sampling_rate,
            state.sampled_until_us,
        )
    else:
        feature_chunks = iter_frozen_features(store, reader, recent_log.take_rows(), context)

    excluded_count = 0
    # The counters of a downsampled log cannot be rebuilt from more events than they have counted.
    can_rebuild = (
        state.negative_sampling_rate == 1 or expired_count <= store.committed_table.event_count
    )
    if expired_count and can_rebuild and _is_committed_prefix(store, expired_log.timestamps_us):
        rebuilt_features = replay_log(
            [outcome_store.create_empty_copy() for outcome_store in store.outcome_stores],
            reader,
            expired_log,
            np.ones(expired_count, bool),
            context.to_local(),
        )
        feature_chunks = chain([rebuilt_features], feature_chunks)
    elif expired_count == len(log) > 0:
        raise create_expired_rows_error(store, reader)
    elif expired_count:
        log, excluded_count = recent_log, expired_count

    counter_mode: CounterMode = "replayed" if replay else "frozen"
    if is_overlapping[excluded_count:].sum() > len(log) / 2:
        counter_mode = "rebuilt"
    overlapping_count = int(is_overlapping.sum())
    return LabeledFeatures(
        reader, log, counter_mode, feature_chunks, overlapping_count, excluded_count
    )


def _find_overlapping_events(
    state: ClickModelState,
    store: CounterStore,
    reader: LogReader,
    raw_table: RawTable,
    log: ImpressionLog,
) -> np.ndarray:
    """Return the mask of the events of `log` that are in the deduplication window."""
    window = state.deduplication_window
    is_overlapping = np.zeros(len(log), bool)
    last_us = int(window.timestamps_us.max(initial=store.latest_timestamp_us))
    events = slice(*log.timestamps_us.searchsorted([window.watermark_us, last_us + 1]))
    if events.start < events.stop:
        labels = log.event_labels.take_rows(events)
        raw_rows = raw_table.take_rows(log.get_row_indices(events))
        digests = compute_event_digests(reader, raw_rows, log.take_rows(events), labels)
        is_overlapping[events] = window.find_duplicates(
            digests, log.timestamps_us[events], labels.id_digests is not None
        )
    return is_overlapping


def iter_features_with_updates(
    store: CounterStore,
    reader: LogReader,
    log: ImpressionLog,
    is_new: np.ndarray,
    context: ExecutionContext,
    sampling_rate: float = 1.0,
    sampled_until_us: int | None = None,
) -> Iterator[np.ndarray]:
    """Yield the features of `log` from a copy of `store` that observes it every `refresh`."""
    cutoffs_us = store.compute_cutoff(log.timestamps_us, store.refresh_us)
    # A row at or after `clock_us` has at least the cutoff of `clock_us`.
    clock_us = store.latest_timestamp_us
    is_current = log.timestamps_us >= clock_us
    cutoffs_us[is_current] = cutoffs_us[is_current].clip(store.compute_cutoff(clock_us, 0))
    store = store.copy()
    count_log(store, reader, log.take_events(is_new), sampling_rate, sampled_until_us)
    yield from iter_features_at_cutoffs(
        store, reader, log, np.arange(len(log)), cutoffs_us, context
    )


def _is_committed_prefix(store: CounterStore, timestamps_us: np.ndarray) -> bool:
    """Return whether sorted `timestamps_us` approximate a complete prefix of committed events."""
    table = store.committed_table
    duration_us = max(table.last_timestamp_us - store.first_timestamp_us, 1)
    start, end = (timestamps_us[[0, -1]] - store.first_timestamp_us) / duration_us
    if len(timestamps_us) >= _MIN_DENSITY_RATIO * table.event_count:
        return bool(start <= _MAX_START_OFFSET or len(timestamps_us) >= table.event_count)
    min_count = _MIN_DENSITY_RATIO * end * table.event_count
    return bool(timestamps_us[0] == store.first_timestamp_us and len(timestamps_us) >= min_count)
