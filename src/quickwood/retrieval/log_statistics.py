"""Summary statistics of the training log, which scale half-lives and label windows."""

from dataclasses import dataclass

import numpy as np

from quickwood.retrieval.event_log import EventLog
from quickwood.serialization import register_record, require_valid

SPLIT_QUANTILE = 0.9  # the fraction of events before the split that returning users straddle
MIN_RETURNING_USER_RATIO = 0.3  # observed over expected returning users
_MAX_EVENT_COUNT = 2**32  # event indices are uint32


def _has_returning_users(log: EventLog) -> bool:
    """Return whether users are active over the whole log, rather than in one short period each.

    Compares the number of users with events on both sides of the split at SPLIT_QUANTILE with its
    expected value if each user's events were uniformly distributed over the log.
    """
    event_counts = log.by_user.event_counts
    event_counts = event_counts[event_counts > 1]
    expected = (1 - SPLIT_QUANTILE**event_counts - (1 - SPLIT_QUANTILE) ** event_counts).sum()
    first_events, last_events = log.by_user.get_first_and_last_events()
    split = SPLIT_QUANTILE * len(log)
    observed = np.count_nonzero((first_events < split) & (last_events >= split))
    return bool(observed >= MIN_RETURNING_USER_RATIO * expected)


@register_record("log_pace")
@dataclass(frozen=True)
class LogStatistics:
    """Computed once at training, so that features keep their scale as events are observed."""

    time_span: float  # seconds from the first event to the last; 1 if they coincide
    event_count: int
    # If true, a user's query time is that user's last event instead of the log's last event.
    has_short_user_lifetimes: bool

    @classmethod
    def from_log(cls, log: EventLog) -> "LogStatistics":
        time_span = log.end_time - float(log.times[0]) if len(log) else 0.0
        has_short_user_lifetimes = log.has_timestamps and not _has_returning_users(log)
        return cls(time_span or 1.0, max(len(log), 1), has_short_user_lifetimes)

    def validate_fields(self) -> None:
        """Validate a loaded record: both values are used as divisors."""
        require_valid(
            self.time_span > 0 and 0 < self.event_count < _MAX_EVENT_COUNT,
            f"LogStatistics is out of range: time_span={self.time_span}, "
            f"event_count={self.event_count}",
        )
