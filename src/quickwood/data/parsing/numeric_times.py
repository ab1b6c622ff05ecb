"""Conversion of numbers to timestamps: epoch times, and compact dates such as 20260130.

Training infers a column's unit and its range of times. Each value is read in that unit, unless the
result is far from the range and another unit gives a nearer, plausible time. The result therefore
does not depend on the other rows of a batch.
"""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from quickwood.core.errors import InputError
from quickwood.data.arrow import ArrowArray, pa, to_numpy
from quickwood.data.columns import MICROSECONDS_PER_SECOND, MISSING_TIMESTAMP
from quickwood.data.parsing.numbers import read_numbers
from quickwood.data.parsing.text import describe_first_cell

type TimeUnit = Literal[
    "s", "ms", "us", "ns", "yyyymm", "yyyymmdd", "yyyymmddhh", "yyyymmddhhmm", "yyyymmddhhmmss"
]
type TimeRange = tuple[int, int]
"""The first and the last training time, in microseconds."""

_MICROSECONDS_PER_UNIT: dict[TimeUnit, float] = {"s": 1e6, "ms": 1e3, "us": 1, "ns": 1e-3}
_EPOCH_UNITS = tuple(_MICROSECONDS_PER_UNIT)
_EPOCH_UPPER_BOUNDS = (1e11, 1e14, 1e17)  # exclusive, for s, ms and us; each is in the year 5138
# The length of each name is its number of digits.
_COMPACT_UNITS: tuple[TimeUnit, ...] = (
    "yyyymm",
    "yyyymmdd",
    "yyyymmddhh",
    "yyyymmddhhmm",
    "yyyymmddhhmmss",
)
_FULL_DIGIT_COUNT = 14
_MIN_COMPACT_YEAR = 1900
_MAX_COMPACT_YEAR = 2200
_SENTINEL_YEAR = 9999
_MIN_VALID_COMPACT_FRACTION = 0.9
_MIN_PLAUSIBLE_FRACTION = 0.99
_SAMPLE_SIZE = 20_000

_YEAR_US = 31_556_952 * MICROSECONDS_PER_SECOND
_MIN_TIMESTAMP_US = -1970 * _YEAR_US  # the year 0
_MAX_TIMESTAMP_US = 8031 * _YEAR_US  # the end of the year 10000
# Nearer to 1970 than this, a number is more likely a counter, a serial date or in a coarser unit.
_MIN_EPOCH_MAGNITUDE_US = 10**8 * MICROSECONDS_PER_SECOND
_PLAUSIBLE_RANGE_US = (10 * _YEAR_US, 130 * _YEAR_US)  # 1980 to 2100
_RANGE_MARGIN_US = 2 * _YEAR_US


def sample_times[T: np.generic](values: NDArray[T]) -> NDArray[T]:
    """Return at most `_SAMPLE_SIZE` evenly spaced `values`, to infer a unit or a range from."""
    return values[:: len(values) // _SAMPLE_SIZE + 1]


def infer_time_unit(array: ArrowArray) -> tuple[TimeUnit, NDArray[np.int64] | None]:
    """Return the most frequent unit, and a sample of the timestamps (None for a counter)."""
    numbers = read_numbers(array).astype(np.float64, copy=False)
    numbers = sample_times(numbers[np.isfinite(numbers) & (numbers != 0) & (numbers != -1)])
    if not len(numbers):  # 0 and -1 are usual placeholders
        return "s", None
    unit_indices = np.searchsorted(_EPOCH_UPPER_BOUNDS, np.abs(numbers), "right")
    timestamps_us = numbers * np.array([*_MICROSECONDS_PER_UNIT.values()])[unit_indices]
    is_plausible = (timestamps_us >= _MIN_EPOCH_MAGNITUDE_US) & (
        timestamps_us <= _PLAUSIBLE_RANGE_US[1]
    )
    quantile_unit = _EPOCH_UNITS[int(np.quantile(unit_indices, _MIN_PLAUSIBLE_FRACTION))]
    for index, unit in enumerate(_COMPACT_UNITS, len(_EPOCH_UNITS)):
        is_candidate = _has_compact_year(numbers, unit)
        compact_us = _convert_compact_dates(numbers, unit)
        is_valid = is_candidate & (compact_us != MISSING_TIMESTAMP)
        # Epoch seconds of the 2030s also start with a year, but only 1% of them are valid dates.
        if is_valid.sum() > _MIN_VALID_COMPACT_FRACTION * is_candidate.sum():
            unit_indices[is_candidate] = index
            timestamps_us[is_valid] = compact_us[is_valid]
            is_plausible |= is_valid
    is_compact = unit_indices >= len(_EPOCH_UNITS)
    if (
        is_plausible.mean() >= _MIN_PLAUSIBLE_FRACTION
        or is_compact.mean() > _MIN_VALID_COMPACT_FRACTION
    ):
        unit = (*_EPOCH_UNITS, *_COMPACT_UNITS)[np.bincount(unit_indices).argmax()]
        return unit, timestamps_us[is_plausible].astype(np.int64)
    if quantile_unit == "s" and numbers.min() > 0:
        return "s", None
    # The times are around 1970, as birth dates are.
    return quantile_unit, _convert_numbers(numbers, quantile_unit)


def try_convert_typical_numbers(
    values: list[Any], unit: TimeUnit, time_range: TimeRange | None
) -> NDArray[np.int64] | None:
    """Apply `read_numeric_times` to a short list of `values` without Arrow.

    Returns None unless `unit` is s, ms or us and all are numbers in the accepted range of
    `time_range`.
    """
    if unit not in ("s", "ms", "us") or not {int, float}.issuperset(map(type, values)):
        return None
    min_us, max_us = _compute_accepted_range(time_range)
    timestamps_us = [value * int(_MICROSECONDS_PER_UNIT[unit]) for value in values]
    if not all(min_us <= timestamp_us <= max_us for timestamp_us in timestamps_us):
        return None
    return np.array(list(map(round, timestamps_us)), np.int64)


def _compute_accepted_range(time_range: TimeRange | None) -> TimeRange:
    """Return `time_range` plus `_RANGE_MARGIN_US`: within it, only the training unit is tried."""
    if time_range is None:
        return _MIN_TIMESTAMP_US, _MAX_TIMESTAMP_US
    return time_range[0] - _RANGE_MARGIN_US, time_range[1] + _RANGE_MARGIN_US


def read_numeric_times(
    array: ArrowArray, unit: TimeUnit | None, time_range: TimeRange | None
) -> NDArray[np.int64]:
    """Convert numbers to timestamps.

    `unit` is None if the training times were not numbers. `time_range` is None for a counter and in
    format 1: another unit is then tried only for a value that is invalid in `unit`.
    """
    numbers = read_numbers(array).astype(np.float64, copy=False)
    if unit is None:
        unit, sample = infer_time_unit(array)
        max_value = np.fmax.reduce(numbers)
        if unit == "s" and max_value * MICROSECONDS_PER_SECOND < _MIN_EPOCH_MAGNITUDE_US:
            raise InputError(f"expected dates or epoch times, got numbers such as {max_value:g}")
        if time_range is None and sample is not None:
            time_range = (int(np.median(sample)),) * 2
    is_missing = np.isnan(numbers)
    if unit in _COMPACT_UNITS:
        is_missing |= numbers == 0  # the integer form of 0000-00-00
    # Nanoseconds exceed the precision of float64.
    exact_numbers = to_numpy(array.fill_null(0)) if pa.types.is_integer(array.type) else numbers
    timestamps_us = _convert_numbers(exact_numbers, unit)
    min_us, max_us = _compute_accepted_range(time_range)
    is_out_of_range = ((timestamps_us < min_us) | (timestamps_us > max_us)) & ~is_missing
    if is_out_of_range.any():
        timestamps_us[is_out_of_range] = _convert_in_nearest_unit(
            exact_numbers[is_out_of_range], unit, time_range or _PLAUSIBLE_RANGE_US
        )
        is_invalid = (timestamps_us == MISSING_TIMESTAMP) & ~is_missing
        if is_invalid.any():
            raise InputError(
                f"{describe_first_cell(array, is_invalid)} is not a date or time in the column's "
                f"unit {unit!r}, nor a plausible time in another unit"
            )
    timestamps_us[is_missing] = MISSING_TIMESTAMP
    return timestamps_us


def _convert_in_nearest_unit(
    numbers: np.ndarray, training_unit: TimeUnit, time_range: TimeRange
) -> NDArray[np.int64]:
    """Convert each of `numbers` in `training_unit`, or in a plausible unit nearer `time_range`."""
    start_us, end_us = time_range
    min_us, max_us = min(start_us, _PLAUSIBLE_RANGE_US[0]), max(end_us, _PLAUSIBLE_RANGE_US[1])

    def compute_distances(timestamps_us: np.ndarray) -> np.ndarray:
        floats = timestamps_us.astype(np.float64)  # MISSING_TIMESTAMP is the most distant
        return np.abs(floats - floats.clip(start_us, end_us))

    nearest_us = _convert_numbers(numbers, training_unit)
    # A mistyped compact date, such as 2025013218, must not become an epoch time.
    is_mistyped = np.zeros(len(numbers), bool)
    if training_unit in _COMPACT_UNITS:
        is_mistyped = (nearest_us == MISSING_TIMESTAMP) & _has_compact_year(numbers, training_unit)
    for unit in (*_EPOCH_UNITS, *_COMPACT_UNITS):
        timestamps_us = _convert_numbers(numbers, unit)
        is_better = (timestamps_us >= min_us) & (timestamps_us <= max_us) & ~is_mistyped
        if unit in _EPOCH_UNITS:
            is_better &= np.abs(timestamps_us) >= _MIN_EPOCH_MAGNITUDE_US
        is_better &= compute_distances(timestamps_us) < compute_distances(nearest_us)
        nearest_us[is_better] = timestamps_us[is_better]
    return nearest_us


def _convert_numbers(numbers: np.ndarray, unit: TimeUnit) -> NDArray[np.int64]:
    """Convert numbers in `unit`, with MISSING_TIMESTAMP for those that are invalid in it."""
    if unit in _COMPACT_UNITS:
        return _convert_compact_dates(numbers, unit)
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = numbers // 1000 if unit == "ns" else numbers * float(_MICROSECONDS_PER_UNIT[unit])
        is_valid = (scaled >= _MIN_TIMESTAMP_US) & (scaled <= _MAX_TIMESTAMP_US)
        return np.where(is_valid, scaled.round().astype(np.int64), MISSING_TIMESTAMP)


def _has_compact_year(numbers: np.ndarray, unit: TimeUnit) -> NDArray[np.bool_]:
    """Return a mask of the `numbers` in the format `unit` with a year of 1900 to 2200, or 9999."""
    years = np.floor(numbers / 10.0 ** (len(unit) - 4))
    return ((years >= _MIN_COMPACT_YEAR) & (years <= _MAX_COMPACT_YEAR)) | (years == _SENTINEL_YEAR)


def _convert_compact_dates(numbers: np.ndarray, unit: TimeUnit) -> NDArray[np.int64]:
    """Convert numbers such as 202601301405 as UTC, with MISSING_TIMESTAMP for invalid ones."""
    floats = numbers.astype(np.float64, copy=False)
    is_valid = (floats > 0) & (floats < 10.0 ** len(unit)) & (floats == np.floor(floats))
    digits = np.where(is_valid, floats, 0).astype(np.int64) * 10 ** (_FULL_DIGIT_COUNT - len(unit))
    year = digits // 10**10
    month, day, hour, minute, second = (digits // 100**power % 100 for power in range(4, -1, -1))
    month_starts = ((year - 1970) * 12 + month - 1).astype("M8[M]")
    day_offsets = np.zeros_like(day) if unit == "yyyymm" else day - 1
    dates = month_starts.astype("M8[D]") + day_offsets.astype("m8[D]")
    # Leading zeros are lost, so a short number is a shorter format, except for 00010101.
    is_valid &= (year >= 1000) | ((year == 1) & (month == 1) & (day == 1))
    is_valid &= (month >= 1) & (month <= 12) & (dates.astype("M8[M]") == month_starts)
    is_valid &= (hour < 24) & (minute < 60) & (second < 60)
    time_of_day_us = ((hour * 60 + minute) * 60 + second) * MICROSECONDS_PER_SECOND
    timestamps_us = dates.astype("M8[us]").view(np.int64) + time_of_day_us
    return np.where(is_valid, timestamps_us, MISSING_TIMESTAMP)
