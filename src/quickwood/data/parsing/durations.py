"""Parsing of duration parameters such as `label_delay`."""

import math
import re
from contextlib import suppress
from datetime import timedelta
from numbers import Real

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data.columns import MICROSECONDS_PER_SECOND

type DurationLike = str | float | timedelta | np.timedelta64
"""A string such as "30m" or "1d 12h", a timedelta, or a number of seconds."""

_SECONDS_PER_UNIT = {
    **dict.fromkeys(("ms", "millisecond"), 0.001),
    **dict.fromkeys(("s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
    **dict.fromkeys(("d", "day"), 86400),
    **dict.fromkeys(("w", "week"), 7 * 86400),
}
_TERM_PATTERN = r"(\d+(?:\.\d+)?)\s*([a-z]+)\s*"  # an amount and a unit
_MAX_SECONDS = 1e12  # keeps the microseconds within int64


def parse_duration(duration: DurationLike) -> int:
    """Return a non-negative duration in microseconds."""
    seconds = _to_seconds(duration)
    if not 0 <= seconds < _MAX_SECONDS:
        raise InputError(f'{duration!r} is not a duration such as "45s", "30m", "12h" or "28d"')
    return round(seconds * MICROSECONDS_PER_SECOND)


def _to_seconds(duration: object) -> float:
    """Return `duration` in seconds, or NaN if it cannot be parsed."""
    if isinstance(duration, np.timedelta64):
        return duration / np.timedelta64(1, "s")
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if isinstance(duration, str) and re.fullmatch(f"({_TERM_PATTERN})+", duration.strip()):
        terms = re.findall(_TERM_PATTERN, duration)
        return sum(float(amount) * _get_unit_seconds(unit) for amount, unit in terms)
    if isinstance(duration, Real | str):
        with suppress(ValueError):
            return float(duration)
    return math.nan


def _get_unit_seconds(unit: str) -> float:
    """Return the seconds in a singular or plural unit, or NaN for an unknown one."""
    return _SECONDS_PER_UNIT.get(unit, _SECONDS_PER_UNIT.get(unit.removesuffix("s"), math.nan))
