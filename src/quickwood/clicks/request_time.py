"""The default timestamp of a request that has no time value."""

from collections.abc import Mapping
from time import time

from quickwood.clicks.counters import CounterStore
from quickwood.data import MICROSECONDS_PER_SECOND, ColumnName

CURRENT_TIME = "now"
"""The value of the time column, in the context of `rank`, that denotes the current time."""

_MINUTE_US = 60 * MICROSECONDS_PER_SECOND
_DAY_US = 86_400 * MICROSECONDS_PER_SECOND
_MAX_LIVE_MODEL_AGE_US = 90 * _DAY_US


def get_current_timestamp() -> int:
    """Return the system time in microseconds, floored to the minute so that it can be cached."""
    return int(time() * MICROSECONDS_PER_SECOND) // _MINUTE_US * _MINUTE_US


def is_live_model(store: CounterStore, now_us: int) -> bool:
    """Return whether the latest event is at most 90 days before `now_us`.

    The event may be up to a day in the future, as a local time without a time zone can be.
    """
    return -_DAY_US <= now_us - store.latest_timestamp_us <= _MAX_LIVE_MODEL_AGE_US


def get_default_timestamp(store: CounterStore) -> int:
    """Return the current time if `is_live_model`, and otherwise `store.current_timestamp_us`."""
    now_us = get_current_timestamp()
    return now_us if is_live_model(store, now_us) else store.current_timestamp_us


def add_current_time(
    request_context: Mapping[ColumnName, object] | None, time_column: ColumnName
) -> dict[ColumnName, object]:
    """Return `request_context` with `time_column` set to `CURRENT_TIME` if absent or None."""
    # A later entry overrides an earlier one, even if it spells `time_column` differently.
    values = {time_column: CURRENT_TIME, **(request_context or {})}
    if values[time_column] is None:
        values[time_column] = CURRENT_TIME
    return values
