"""Conversion of raw columns to floats."""

from contextlib import suppress

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.matrix import to_float_array
from quickwood.data.arrow import ArrowArray, decode_dictionary, is_string_type, pa, to_numpy
from quickwood.data.parsing.number_formats import (
    detect_unit_symbol,
    parse_numbers,
    validate_training_unit,
)
from quickwood.data.raw_column import (
    MAX_EXACT_INTEGER,
    NUMERIC_DTYPE_KINDS,
    RawColumn,
    TextColumn,
    to_arrow,
)

_UNITS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_FLOAT_COMPATIBLE_TYPES = frozenset({float, int, bool, type(None)})
_PERCENTAGE_RANGE_MARGIN = 2  # a multiple of the largest percentage in training


def read_numbers(
    column: RawColumn,
    origin: int = 0,
    na_values: tuple[str, ...] = (),
    unit_symbol: str | None = None,
) -> np.ndarray:
    """Return `column - origin` as float32 or float64, with NaN for missing values.

    Durations and times of day are converted to seconds. Strings in `na_values` are missing.
    Text must not have a sign that conflicts with `unit_symbol`, the unit in training.
    """
    if not origin:  # fast paths, which avoid the fixed cost of Arrow's compute functions
        if isinstance(column, np.ndarray):
            if column.dtype.kind in NUMERIC_DTYPE_KINDS:
                return to_float_array(column)
        elif isinstance(column, list):
            if _FLOAT_COMPATIBLE_TYPES.issuperset(map(type, column)):
                with suppress(OverflowError):
                    return np.array(column, np.float64)
        elif not isinstance(column, TextColumn) and pa.types.is_floating(column.type):
            return to_float_array(to_numpy(column))
    array = decode_dictionary(to_arrow(column))
    if is_string_type(array.type):
        text = column if isinstance(column, TextColumn) else TextColumn(array)
        if unit_symbol is not None:
            validate_training_unit(text.cells, unit_symbol)
        array = parse_numbers(text, na_values)
    if origin and pa.types.is_integer(array.type):
        return _subtract_origin(array, origin)
    floats = _cast_to_floats(array)
    return floats - float(origin) if origin else floats


def validate_percentages(column: RawColumn, values: np.ndarray, max_percentage: float) -> None:
    """Raise `InputError` if `column` has no percent sign, and its `values` could be fractions.

    That is the case if most are below 1 and, multiplied by 100, below `max_percentage` times
    `_PERCENTAGE_RANGE_MARGIN`.
    """
    magnitudes = np.abs(values)
    magnitudes = magnitudes[magnitudes > 0]
    is_fraction = magnitudes < min(1, _PERCENTAGE_RANGE_MARGIN * max_percentage / 100)
    if 2 * np.count_nonzero(is_fraction) <= len(magnitudes):
        return
    cells = decode_dictionary(to_arrow(column))
    if is_string_type(cells.type) and detect_unit_symbol(cells.filter(np.abs(values) > 0)):
        return
    example = magnitudes[is_fraction][0]
    raise InputError(
        f"mixed units: training had values in '%', so {example:g} is ambiguous; "
        f"write '{100 * example:g}%' or '{example:g}%'"
    )


def is_exact_as_float(values: np.ndarray) -> bool:
    """Return whether every value of a numeric array is within float64's exact integer range."""
    if values.dtype.kind not in "iu" or values.dtype.itemsize < 8 or not values.size:
        return True
    return bool(values.min() >= -MAX_EXACT_INTEGER and values.max() <= MAX_EXACT_INTEGER)


def _cast_to_floats(array: ArrowArray) -> np.ndarray:
    data_type = array.type
    if pa.types.is_floating(data_type) or pa.types.is_integer(data_type):
        return to_float_array(to_numpy(array))
    if pa.types.is_boolean(data_type) or pa.types.is_null(data_type):
        return to_numpy(array.cast(pa.float32()))
    if pa.types.is_decimal(data_type):  # the direct cast to float64 is not correctly rounded
        return to_numpy(array.cast(pa.large_string()).cast(pa.float64()))
    if pa.types.is_duration(data_type) or pa.types.is_time(data_type):
        return to_numpy(array.cast(f"int{data_type.bit_width}")) / _UNITS_PER_SECOND[data_type.unit]
    raise InputError(f"expected numbers, got {data_type}")


def _subtract_origin(array: ArrowArray, origin: int) -> np.ndarray:
    """Subtract the 32-bit halves separately, which cannot overflow and is exact near `origin`."""
    integers = to_numpy(array.fill_null(0))
    if integers.dtype != np.uint64:
        integers = integers.astype(np.int64)
    high_difference = (integers >> 32).astype(np.float64) - (origin >> 32)
    low_difference = (integers & 0xFFFFFFFF).astype(np.float64) - (origin & 0xFFFFFFFF)
    return np.where(to_numpy(array.is_null()), np.nan, high_difference * 2.0**32 + low_difference)
