"""Periodic fields of a timestamp: the hour, weekday, day of month and day of year.

PyArrow has these functions, but its overhead per call is several microseconds, about eight times
the cost of this kernel on one row.
"""

from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from quickwood.data import MICROSECONDS_PER_SECOND, MISSING_TIMESTAMP, TimestampColumn
from quickwood.jit.compiler import inline_function, kernel

type CalendarField = Literal["hour", "weekday", "day of month", "day of year"]
CALENDAR_FIELDS: tuple[CalendarField, ...] = get_args(CalendarField.__value__)
_HOUR, _WEEKDAY, _DAY_OF_MONTH = range(3)  # indices into CALENDAR_FIELDS

_MICROSECONDS_PER_HOUR = 3600 * MICROSECONDS_PER_SECOND
MICROSECONDS_PER_DAY = 24 * _MICROSECONDS_PER_HOUR
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday
_DAYS_FROM_YEAR_ONE_TO_EPOCH = 719_162
DAYS_PER_400_YEARS = 146_097
_DAYS_PER_CENTURY = 36_524
_DAYS_PER_4_YEARS = 1461
_DAYS_BEFORE_MARCH = 59  # in a common year


def extract_calendar_field(column: TimestampColumn, field: CalendarField) -> NDArray[np.float32]:
    """Return `field` of each timestamp in the column's time zone, or NaN if it is missing.

    The hour is fractional, the weekday counts from Monday as 0, and days count from 1.
    """
    output = np.empty(len(column), np.float32)
    _extract_field(np.array(column.to_local_timestamps()), CALENDAR_FIELDS.index(field), output)
    return output


@kernel
def _extract_field(timestamps_us: np.ndarray, field_index: int, output: np.ndarray) -> None:
    for row in range(len(timestamps_us)):
        epoch_day = timestamps_us[row] // MICROSECONDS_PER_DAY
        if timestamps_us[row] == MISSING_TIMESTAMP:
            output[row] = np.nan
        elif field_index == _HOUR:
            time_of_day = timestamps_us[row] - epoch_day * MICROSECONDS_PER_DAY
            output[row] = time_of_day / _MICROSECONDS_PER_HOUR
        elif field_index == _WEEKDAY:
            output[row] = (epoch_day + _EPOCH_WEEKDAY) % 7
        else:
            output[row] = _compute_day_index(epoch_day, field_index == _DAY_OF_MONTH) + 1


@inline_function
def _compute_day_index(epoch_day: int, within_month: bool) -> int:
    """Return the zero-based Gregorian day of the month, or of the year."""
    # Subtract whole centuries, 4-year cycles and years. The last century of 400 years and the last
    # year of a cycle are one day longer, so their quotients are capped at 3.
    day = (epoch_day + _DAYS_FROM_YEAR_ONE_TO_EPOCH) % DAYS_PER_400_YEARS
    century = min(day // _DAYS_PER_CENTURY, 3)
    cycle, day = divmod(day - century * _DAYS_PER_CENTURY, _DAYS_PER_4_YEARS)
    year = min(day // 365, 3)
    day -= year * 365
    if not within_month:
        return day
    is_leap_year = year == 3 and (cycle != 24 or century == 3)
    march_start = _DAYS_BEFORE_MARCH + is_leap_year
    if day < march_start:
        return day % 31
    # From March on, month lengths repeat every 5 months, or 153 days.
    return (5 * (day - march_start) + 2) % 153 // 5
