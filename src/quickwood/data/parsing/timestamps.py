"""Conversion of raw columns to timestamps: int64 microseconds since the Unix epoch, in UTC."""

import re
from contextlib import suppress
from datetime import datetime, timedelta

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data.arrow import ArrowArray, decode_dictionary, is_string_type, pa, pc, to_numpy
from quickwood.data.columns import MISSING_TIMESTAMP
from quickwood.data.parsing.dates import parse_dates
from quickwood.data.parsing.number_formats import parse_numbers
from quickwood.data.parsing.numeric_times import (
    TimeRange,
    TimeUnit,
    read_numeric_times,
    try_convert_typical_numbers,
)
from quickwood.data.parsing.text import match_regex, sample_cells
from quickwood.data.parsing.times_of_day import is_mostly_times_of_day
from quickwood.data.raw_column import RawColumn, TextColumn, to_arrow, to_key

_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_ISO_DATE_PREFIX = re.compile(r"\d{4}-\d\d-\d\d")
_EPOCH_NUMBER_PATTERN = r"^-?[\d,]*\.?\d+([eE]\+?\d+)?$"
_MAX_FAST_PATH_ROWS = 64  # up to this size, Python is faster than the fixed cost of Arrow


def read_timestamps(
    column: RawColumn,
    time_zone: str | None,
    unit: TimeUnit | None,
    day_first: bool | None,
    time_range: TimeRange | None,
) -> np.ndarray:
    """Convert a column to timestamps, with MISSING_TIMESTAMP for missing values.

    Naive times are wall-clock times in `time_zone`. `unit` and `time_range` apply to numbers, and
    `day_first` to ambiguous date strings.
    """
    is_utc = time_zone in (None, "UTC")
    if is_utc and isinstance(column, np.ndarray) and column.dtype.kind == "M":
        return _convert_datetimes(column)
    if unit and isinstance(column, list) and len(column) <= _MAX_FAST_PATH_ROWS:
        timestamps_us = try_convert_typical_numbers(column, unit, time_range)
        if timestamps_us is not None:
            return timestamps_us
    if is_utc and isinstance(column, list) and len(column) <= _MAX_FAST_PATH_ROWS:
        with suppress(TypeError, ValueError):
            return np.array([_to_timestamp_us(value) for value in column], np.int64)
    array, _ = parse_time_column(column, day_first)
    if array.null_count == len(array):
        return np.full(len(array), MISSING_TIMESTAMP)
    if not (pa.types.is_timestamp(array.type) or pa.types.is_date(array.type)):
        return read_numeric_times(array, unit, time_range)
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("us"))
    if array.type.tz is None and not is_utc:
        array = pc.assume_timezone(array, time_zone, ambiguous="earliest", nonexistent="latest")
    return _convert_datetimes(to_numpy(array))


def parse_time_column(column: RawColumn, day_first: bool | None) -> tuple[ArrowArray, bool | None]:
    """Parse any strings to timestamps or numbers. Also return the `day_first` that was used."""
    array = decode_dictionary(to_arrow(column))
    if not is_string_type(array.type):
        return array, None
    text = column if isinstance(column, TextColumn) else TextColumn(array)
    if match_regex(sample_cells(array), _EPOCH_NUMBER_PATTERN).all() or is_mostly_times_of_day(
        array
    ):
        return parse_numbers(text), None
    return parse_dates(text, day_first)


def _convert_datetimes(datetimes: np.ndarray) -> np.ndarray:
    """Convert a datetime64 array of any unit to timestamps."""
    try:
        return datetimes.astype("M8[us]", copy=False).view(np.int64)
    except OverflowError:
        start, end = np.nanmin(datetimes), np.nanmax(datetimes)
        raise InputError(f"the times from {start} to {end} are out of range") from None


def _to_timestamp_us(value: object) -> int:
    """Convert one ISO 8601 string or datetime. Raises `TypeError` or `ValueError` for others."""
    if isinstance(value, str) and _ISO_DATE_PREFIX.match(value):
        value = datetime.fromisoformat(value)
    if not isinstance(value, datetime) or to_key(value) is None:  # pandas.NaT is a datetime
        raise TypeError(f"expected a datetime, got {type(value).__name__}")
    # Subtracting the offset first would overflow `datetime` in the years 1 and 9999.
    local_time = value.replace(tzinfo=None) - _EPOCH
    return (local_time - (value.utcoffset() or timedelta())) // _MICROSECOND
