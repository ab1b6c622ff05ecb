"""The clock of a model that observes events: the latest timestamp, robust to a few outliers."""

import time

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data.columns import MICROSECONDS_PER_SECOND, ColumnName
from quickwood.data.timestamp_outliers import find_timestamp_outliers, format_timestamp

CLOCK_QUORUM = 10
"""The clock advances across a long gap once this many events are beyond the gap."""

_DAY_US = 86_400 * MICROSECONDS_PER_SECOND
_CLOCK_GAP_FRACTION = 0.25  # of the history's duration
_MAX_OUTLIER_FRACTION = 0.01  # of a batch
_MAX_OUTAGE_US = 90 * _DAY_US
_MIN_EVENTS_AFTER_OUTAGE = 100
_TAIL_FRACTION = 0.002  # of a log's events, on each side
# The maximum lengths of the tails, as fractions of the duration of the other events. A log's event
# rate is often low at its start, but not at its end.
_MAX_EARLY_TAIL = 0.5
_MAX_LATE_TAIL = 0.1


def find_outlying_events(timestamps_us: np.ndarray) -> np.ndarray:
    """Return a mask of the `timestamps_us` past a long gap, or far outside the tail quantiles."""
    is_outlier = find_timestamp_outliers(timestamps_us)
    inliers_us = timestamps_us[~is_outlier]
    if tail_size := int(_TAIL_FRACTION * len(inliers_us)):
        ranks = [tail_size, len(inliers_us) - 1 - tail_size]
        inliers_us.partition(ranks)
        start_us, end_us = inliers_us[ranks].tolist()
        is_outlier |= timestamps_us < start_us - max(_MAX_EARLY_TAIL * (end_us - start_us), _DAY_US)
        is_outlier |= timestamps_us > end_us + max(_MAX_LATE_TAIL * (end_us - start_us), _DAY_US)
    return is_outlier


def advance_clock(sorted_timestamps_us: np.ndarray, first_us: int, clock_us: int) -> int:
    """Return the latest timestamp, ignoring fewer than `CLOCK_QUORUM` events after a long gap.

    `first_us` is the start of the model's history, and `clock_us` the previous result.
    """
    latest_us = np.append(clock_us, sorted_timestamps_us[-CLOCK_QUORUM:])[-CLOCK_QUORUM:]
    latest_us = latest_us.clip(clock_us)
    max_gap_us = max(_CLOCK_GAP_FRACTION * (int(latest_us[0]) - first_us), _DAY_US)
    return int(latest_us[np.append(np.diff(latest_us) > max_gap_us, True).argmax()])


def validate_event_times(
    timestamps_us: np.ndarray, first_us: int, clock_us: int, column_name: ColumnName
) -> None:
    """Raise InputError if some of `timestamps_us` are implausibly far in the future.

    The model's history is from `first_us` to `clock_us`. Only events after a gap longer than that
    history are checked. They are rejected if they are at most `_MAX_OUTLIER_FRACTION` of the batch.
    After a gap over `_MAX_OUTAGE_US`, they are also rejected if they are over a day after the
    system time, or over a day before it and fewer than `_MIN_EVENTS_AFTER_OUTAGE`.
    """
    sorted_us = np.append(clock_us, np.sort(timestamps_us[timestamps_us > clock_us]))
    gaps_us = np.diff(sorted_us)
    system_time_us = time.time() * MICROSECONDS_PER_SECOND
    for index in np.flatnonzero(gaps_us > np.maximum(sorted_us[:-1] - first_us, _DAY_US)):
        event_count = len(gaps_us) - index
        lead_us = sorted_us[index + 1] - system_time_us
        is_few_and_stale = event_count < _MIN_EVENTS_AFTER_OUTAGE and lead_us < -_DAY_US
        is_minority = event_count <= _MAX_OUTLIER_FRACTION * len(timestamps_us)
        is_long_outage = gaps_us[index] > _MAX_OUTAGE_US
        if is_minority or (is_long_outage and (lead_us > _DAY_US or is_few_and_stale)):
            raise InputError(
                f"column {column_name!r} has {event_count:,} implausible timestamps from "
                f"{format_timestamp(sorted_us[index + 1])} on, {gaps_us[index] // _DAY_US:,} days "
                f"after the preceding event at {format_timestamp(sorted_us[index])}. Correct or "
                "remove those rows. If the gap is real, pass the later events as a batch of their "
                f"own, of at least {_MIN_EVENTS_AFTER_OUTAGE} rows"
            )
