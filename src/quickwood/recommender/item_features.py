"""Ranker features that depend only on the item: its users' activity and its repeat behavior."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quickwood.recommender.feature_specs import FeatureSet
from quickwood.retrieval import CandidateGenerator, EventLog, SegmentedLog
from quickwood.retrieval.decayed_counts import compute_decayed_counts
from quickwood.retrieval.log_statistics import LogStatistics
from quickwood.retrieval.segmented_log import cache_per_segment

# Half-lives as fractions of the training log's event count.
NEW_USER_RATE_HALF_LIVES = {
    "item_short_new_user_rate": 1 / 100,
    "item_medium_new_user_rate": 1 / 25,
    "item_long_new_user_rate": 1 / 6,
}
REPEAT_HORIZON = 1 / 20  # as a fraction of the training log's time span
REPEAT_DECAY_RATE = 3  # half-lives per time span, for the events behind a repeat probability
PRIOR_WEIGHT = 5  # pseudo-events at the global rate
_MIN_TRIAL_COUNT = 1e-9  # avoids division by zero


class _BaseRepeats(NamedTuple):
    """The repeat statistics of the base of a `SegmentedLog`."""

    interval_sums: NDArray[np.float64]  # of `_sum_intervals`
    trial_sums: NDArray[np.float64]  # of `_sum_trials`, over the first `uncensored_count` events
    uncensored_count: int
    is_repeated: NDArray[np.bool_]  # for the other events, whose repeats may be in the tail


def _compute_smoothed_rate(successes: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """Return `successes / trials`, shrunk toward the global rate by PRIOR_WEIGHT."""
    global_rate = successes.sum() / max(trials.sum(), _MIN_TRIAL_COUNT)
    return (successes + PRIOR_WEIGHT * global_rate) / (trials + PRIOR_WEIGHT)


def _compute_new_user_rates(
    log: SegmentedLog, statistics: LogStatistics
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (feature id, values): each item's decayed rate of events by first-time users."""
    for feature_id, fraction in NEW_USER_RATE_HALF_LIVES.items():
        half_life = fraction * statistics.event_count
        counts = compute_decayed_counts(log, half_life, exclude_repeats=True)
        yield feature_id, counts * np.exp2(-1 / half_life) / half_life  # the last event has age 1


def _sum_intervals(items: np.ndarray, intervals: np.ndarray, item_count: int) -> np.ndarray:
    """Return shape (2, item_count): the sum of logs and the count of positive `intervals`."""
    items, intervals = items[intervals > 0], intervals[intervals > 0]
    log_sums = np.bincount(items, np.log(intervals), item_count)
    return np.array([log_sums, np.bincount(items, minlength=item_count)], np.float64)


def _sum_trials(
    events: EventLog,
    is_first: np.ndarray,
    is_repeated: np.ndarray,
    end_time: float,
    time_span: float,
) -> np.ndarray:
    """Return two rows: the decayed counts of the repeated `events`, and of all `events`.

    Column 2 * item counts a user's first event with the item, and column 2 * item + 1 later ones.
    The masks may be longer than `events`.
    """
    weights = np.exp2((events.times - end_time) * (REPEAT_DECAY_RATE / time_span))
    bins = 2 * events.items.astype(np.intp) + ~is_first[: len(events)]
    successes, bin_count = np.flatnonzero(is_repeated[: len(events)]), 2 * events.item_count
    success_sums = np.bincount(bins[successes], weights[successes], bin_count)
    return np.array([success_sums, np.bincount(bins, weights, bin_count)], np.float64)


def _add_sums(sums: np.ndarray, base_sums: np.ndarray) -> np.ndarray:
    """Add `base_sums`, which has no columns for the newest items, to `sums` in place."""
    sums[:, : base_sums.shape[1]] += base_sums
    return sums


@cache_per_segment
def _summarize_base_repeats(base: EventLog, time_span: float) -> _BaseRepeats:
    repeat_events, previous_events = base.repeat_events
    intervals = base.times[repeat_events] - base.times[previous_events]
    horizon = REPEAT_HORIZON * time_span
    is_repeated = np.zeros(len(base), bool)
    is_repeated[previous_events[(intervals > 0) & (intervals < horizon)]] = True
    # Events within `horizon` of the end are right-censored: their repeat may not be logged yet.
    count = int(base.times.searchsorted(base.end_time - horizon))
    events = base.filter_events(slice(count))
    return _BaseRepeats(
        _sum_intervals(base.items[repeat_events], intervals, base.item_count),
        _sum_trials(events, base.is_first_interaction, is_repeated, base.end_time, time_span),
        count,
        is_repeated[count:].copy(),
    )


def _compute_repeat_statistics(
    log: SegmentedLog, time_span: float
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (feature id, values): each item's repeat interval and repeat probabilities."""
    base = _summarize_base_repeats(log.base, time_span)
    is_repeat = log.previous_events >= 0
    previous_events = log.previous_events[is_repeat]
    intervals = log.tail.times[is_repeat] - log.get_times(previous_events)
    tail_sums = _sum_intervals(log.tail.items[is_repeat], intervals, log.item_count)
    log_interval_sums, repeat_counts = _add_sums(tail_sums, base.interval_sums)
    yield "item_repeat_interval", np.exp(log_interval_sums / repeat_counts)

    # Add the events that are censored in the base, but not in the whole log.
    horizon, start = REPEAT_HORIZON * time_span, base.uncensored_count
    stop = int(log.count_events_until(np.nextafter(log.end_time - horizon, -np.inf)))
    is_first = np.append(log.base.is_first_interaction[start:], ~is_repeat)
    is_repeated = np.append(base.is_repeated, np.zeros(len(log.tail), bool))
    is_success = (intervals > 0) & (intervals < horizon) & (previous_events >= start)
    is_repeated[previous_events[is_success] - start] = True
    sums = _sum_trials(
        log.slice_events(start, stop), is_first, is_repeated, log.end_time, time_span
    )
    decay = np.exp2(REPEAT_DECAY_RATE * (log.base.end_time - log.end_time) / time_span)
    successes, trials = _add_sums(sums, decay * base.trial_sums)
    yield "item_first_repeat_probability", _compute_smoothed_rate(successes[::2], trials[::2])
    yield "item_later_repeat_probability", _compute_smoothed_rate(successes[1::2], trials[1::2])


def compute_item_features(generator: CandidateGenerator, exclude_seen: bool) -> FeatureSet:
    """Return features with one row per item code."""
    log = generator.log
    event_counts = log.item_event_counts
    repeat_counts = event_counts - log.item_user_counts
    columns = [
        ("item_repeat_fraction", _compute_smoothed_rate(repeat_counts, event_counts)),
        # The geometric mean of the distinct item counts of the item's users.
        ("item_user_activity", np.exp(log.item_activity_sums / log.item_user_counts)),
    ]
    if generator.has_global_query_time:  # otherwise these would read past a user's query time
        columns += _compute_new_user_rates(log, generator.statistics)
        if not exclude_seen:
            columns += _compute_repeat_statistics(log, generator.statistics.time_span)
    features = FeatureSet()
    for feature_id, values in columns:
        features.add_column(feature_id, values.astype(np.float32))
    return features
