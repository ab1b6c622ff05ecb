"""Splits the log into windows, each with events for features and later events for labels.

The strategy depends on the log: global time windows if users return over its whole span,
per-user cutoffs if user lifetimes are short, and random folds if events have no order.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quickwood.retrieval import EventLog
from quickwood.retrieval.log_statistics import LogStatistics

# Budgets in events, summed over all windows, so that larger logs get fewer refits and windows.
REFIT_EVENT_BUDGET = 4_000_000
INDEX_EVENT_BUDGET = 30_000_000
MAX_REFIT_COUNT = 4
MAX_TRAINING_QUERIES = 24_000  # bounds the ranker's training time and memory

MIN_TIME_WINDOW_COUNT = 3
MAX_TIME_WINDOW_COUNT = 12
TIME_WINDOW_FRACTION = 0.04  # of the log's events

# Per-user cutoffs are in the *tail* of a history. A small log needs long tails for enough labels,
# so it holds out those of one fold of users at a time, and refits the item models for each fold.
USER_FOLD_EVENT_BUDGET = 300_000
TAIL_FRACTIONS = (0.2, 0.35, 0.5, 0.65)  # of a user's events, with 1, 2, 3 or 4 folds
MAX_TAIL_EVENTS_PER_FOLD = 50
MAX_CUTOFFS_PER_USER = 16
USER_LABEL_FRACTION = 0.2  # label events per event before the cutoff

RANDOM_FOLD_EVENT_BUDGET = 2_700_000
MAX_RANDOM_FOLD_QUERIES = 66_000  # over several folds; a query without timestamps is cheaper
RANDOM_FOLD_COUNT = 8
VALIDATION_USER_FRACTION = 0.2
MIN_ORDERED_USER_FRACTION = 0.25  # of the users with at least two events


class LabelWindow(NamedTuple):
    """One split of the log's events."""

    feature_mask: NDArray[np.bool_]  # (events,): the events that features may read
    label_mask: NDArray[np.bool_]  # (events,): the events that define the positives
    validation_user_mask: NDArray[np.bool_]  # (users,)
    # If true, the item models are refitted on `feature_mask`. Otherwise those of the previous
    # window are reused, whose training events are a subset of `feature_mask`.
    needs_refit: bool


class WindowPlan(NamedTuple):
    """The label windows of a log, generated lazily because each has two masks over all events."""

    window_count: int
    validation_window_count: int  # windows that have validation users
    windows: Iterator[LabelWindow]
    is_nested: bool = False  # whether each `feature_mask` contains those of all earlier windows
    max_query_count: int = MAX_TRAINING_QUERIES


def plan_label_windows(
    log: EventLog, statistics: LogStatistics, rng: np.random.Generator
) -> WindowPlan:
    """Choose the splitting strategy and the number of windows for `log`."""
    validation_user_mask = rng.random(log.user_count) < VALIDATION_USER_FRACTION
    if not has_ordered_histories(log):
        fold_count = int(np.clip(RANDOM_FOLD_EVENT_BUDGET // len(log), 1, RANDOM_FOLD_COUNT))
        windows = _generate_random_windows(log, fold_count, validation_user_mask, rng)
        query_count = min(fold_count * MAX_TRAINING_QUERIES, MAX_RANDOM_FOLD_QUERIES)
        return WindowPlan(fold_count, fold_count, windows, max_query_count=query_count)
    if statistics.has_short_user_lifetimes:
        return _plan_per_user_windows(log, validation_user_mask, rng)
    refit_count = int(np.clip(REFIT_EVENT_BUDGET // len(log), 1, MAX_REFIT_COUNT))
    window_count = int(
        np.clip(INDEX_EVENT_BUDGET // len(log), MIN_TIME_WINDOW_COUNT, MAX_TIME_WINDOW_COUNT)
    )
    refit_interval = math.ceil(window_count / refit_count)
    windows = _generate_time_windows(log, window_count, refit_interval)
    return WindowPlan(window_count, 1, windows, is_nested=True)


def has_ordered_histories(log: EventLog) -> bool:
    """Return whether more than MIN_ORDERED_USER_FRACTION of users have two distinct times."""
    first_events, last_events = log.by_user.get_first_and_last_events()
    ordered_count = np.count_nonzero(log.times[first_events] < log.times[last_events])
    return bool(ordered_count > MIN_ORDERED_USER_FRACTION * len(first_events))


def _generate_time_windows(
    log: EventLog, window_count: int, refit_interval: int
) -> Iterator[LabelWindow]:
    """Yield consecutive time intervals at the end of the log, the same for all users.

    The whole last window is the validation set. Holding out users within the training windows
    would overestimate trees that memorize which items were popular in those windows.
    """
    start_quantiles = 1 - TIME_WINDOW_FRACTION * np.arange(window_count, 0, -1)
    start_times = log.times[(len(log) * start_quantiles).astype(int)]
    end_times = [*start_times[1:], np.inf]
    for index, (start_time, end_time) in enumerate(zip(start_times, end_times, strict=True)):
        feature_mask = log.times < start_time
        yield LabelWindow(
            feature_mask,
            label_mask=~feature_mask & (log.times < end_time),
            validation_user_mask=np.full(log.user_count, index == window_count - 1),
            needs_refit=index % refit_interval == 0,
        )


def _plan_per_user_windows(
    log: EventLog, validation_user_mask: np.ndarray, rng: np.random.Generator
) -> WindowPlan:
    """Choose the folds of users, and enough cutoffs per user to reach MAX_TRAINING_QUERIES."""
    fold_count = min(math.ceil(USER_FOLD_EVENT_BUDGET / len(log)), len(TAIL_FRACTIONS))
    user_count = max(int(np.count_nonzero(log.by_user.event_counts > 1)), 1)
    query_count = MAX_TRAINING_QUERIES / (1 - VALIDATION_USER_FRACTION)
    max_cutoff_count = np.clip(INDEX_EVENT_BUDGET // len(log), 2, MAX_CUTOFFS_PER_USER)
    cutoff_count = int(np.clip(math.ceil(query_count / user_count), 2, max_cutoff_count))
    # With more users than queries, the surplus users are in no fold and keep all their events.
    user_folds = (rng.random(log.user_count) * fold_count * max(user_count / query_count, 1)) // 1
    windows = _generate_per_user_windows(
        log, user_folds, fold_count, cutoff_count, validation_user_mask
    )
    return WindowPlan(fold_count * cutoff_count, fold_count * cutoff_count, windows)


def _generate_per_user_windows(
    log: EventLog,
    user_folds: np.ndarray,
    fold_count: int,
    cutoff_count: int,
    validation_user_mask: np.ndarray,
) -> Iterator[LabelWindow]:
    """Yield evenly spaced cutoffs in the tail of each history, for one fold of users at a time."""
    offsets, event_indices, _ = log.by_user
    event_counts = log.by_user.event_counts
    tail_sizes = np.ceil(TAIL_FRACTIONS[fold_count - 1] * event_counts)
    tail_sizes = tail_sizes.clip(max=MAX_TAIL_EVENTS_PER_FOLD * fold_count)

    def get_times(history_indices: np.ndarray) -> np.ndarray:
        """Return the time of each user's event number `history_indices[user]`."""
        entries = offsets[:-1] + np.minimum(history_indices.astype(np.int64), event_counts - 1)
        return log.times[event_indices[entries.clip(0, len(log) - 1)]]

    # A user's first visit is never a label.
    min_cutoff_times = np.nextafter(get_times(np.zeros(log.user_count)), np.inf)
    for fold in range(fold_count):
        previous_times = np.full(log.user_count, -np.inf)
        for index in range(cutoff_count):
            cutoffs = event_counts - tail_sizes + index * tail_sizes // cutoff_count
            cutoff_times = np.maximum(get_times(cutoffs), min_cutoff_times)
            cutoff_times[user_folds != fold] = np.inf
            end_times = get_times(cutoffs + USER_LABEL_FRACTION * cutoffs)
            end_times[cutoff_times == previous_times] = -np.inf  # the query is a duplicate
            previous_times = cutoff_times
            feature_mask = log.times < cutoff_times[log.users]
            label_mask = ~feature_mask & (log.times <= end_times[log.users])
            yield LabelWindow(feature_mask, label_mask, validation_user_mask, index == 0)


def _generate_random_windows(
    log: EventLog, window_count: int, validation_user_mask: np.ndarray, rng: np.random.Generator
) -> Iterator[LabelWindow]:
    """Yield random folds of the events as labels, as in k-fold cross-validation."""
    folds = rng.integers(RANDOM_FOLD_COUNT, size=len(log), dtype=np.uint8)
    for fold in range(window_count):
        yield LabelWindow(folds != fold, folds == fold, validation_user_mask, needs_refit=True)
