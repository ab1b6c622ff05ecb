"""Raw columns: the values of one input column, before its type is inferred."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data.arrow import ArrowArray, decode_dictionary, decode_layout, is_uuid_type, pa

MAX_EXACT_INTEGER = 2**53
"""Up to this magnitude, float64 represents every integer exactly."""
NUMERIC_DTYPE_KINDS = "biuf"
"""The values of `dtype.kind` for booleans, signed and unsigned integers, and floats."""

_NUMBER_TYPES = {bool, int, float, Decimal, *(np.dtype(code).type for code in "?bhilqBHILQefd")}
_COLLECTION_TYPES = (list, tuple, set, frozenset, np.ndarray)
_ARROW_TIME_UNITS = ("s", "ms", "us", "ns")
_MAX_INTEGER_KEY = 1e30  # the key of a larger whole float is in scientific notation


@dataclass(frozen=True)
class TextFormat:
    """File-wide conventions for ambiguous cells such as "1,234" and "01/02/2024".

    They apply only if the cell's own column does not resolve the ambiguity. None means unknown.
    """

    decimal: str | None = "."
    day_first: bool | None = None


@dataclass(frozen=True, eq=False)
class TextColumn:
    """An unparsed column of a text file. Empty cells are null."""

    cells: ArrowArray
    text_format: TextFormat = TextFormat()

    def __len__(self) -> int:
        return len(self.cells)


type RawColumn = np.ndarray | list[Any] | TextColumn | ArrowArray
"""A 1-D NumPy array of numbers or times, a list of any values, unparsed text or an Arrow array."""


def to_arrow(column: RawColumn) -> ArrowArray:
    """Convert a raw column to an Arrow array. Values of mixed types become strings by `to_key`."""
    if isinstance(column, TextColumn):
        return column.cells
    if isinstance(column, np.ndarray):
        return _convert_numpy_array(column)
    array = _convert_list(column) if isinstance(column, list) else column
    if not isinstance(array.type, pa.BaseExtensionType) or is_uuid_type(array.type):
        return decode_layout(array)
    if array.type.extension_name == "pandas.period":  # ordinals, as when pandas is not imported
        return array.cast(pa.int64())
    return pa.array([to_key(value) for value in array.to_pylist()], pa.large_string())


def _convert_numpy_array(values: np.ndarray) -> ArrowArray:
    """Cast the dtypes that Arrow lacks: other time units, and floats wider than 64 bits."""
    if values.dtype.kind in "Mm" and np.datetime_data(values.dtype)[0] not in _ARROW_TIME_UNITS:
        values = values.astype(f"{values.dtype.kind}8[us]")
    return pa.array(values if values.dtype.itemsize <= 8 else values.astype(np.float64))


def _convert_list(values: list[Any]) -> ArrowArray:
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
        return _convert_mixed_list(values)
    if pa.types.is_date(array.type):  # Arrow truncates datetimes to midnight if a date comes first
        return pa.array(np.array([to_key(value) for value in values], "M8[us]"))
    return array


def _convert_mixed_list(values: list[Any]) -> ArrowArray:
    """Convert values with no common Arrow type: to numbers if that is exact, else to strings."""
    if any(isinstance(value, _COLLECTION_TYPES) for value in values):
        rows = [value if isinstance(value, _COLLECTION_TYPES) else [value] for value in values]
        keys = [[to_key(item) for item in row] for row in rows]
        return pa.array(keys, pa.large_list(pa.large_string()))
    non_missing = [value for value in values if to_key(value) is not None]
    if {type(value) for value in non_missing} <= _NUMBER_TYPES:
        if all(
            isinstance(value, float) or -MAX_EXACT_INTEGER <= value <= MAX_EXACT_INTEGER
            for value in non_missing
        ):
            return pa.array([None if to_key(value) is None else float(value) for value in values])
        if all(isinstance(value, int) and 0 <= value < 2**64 for value in non_missing):
            return pa.array(values, pa.uint64(), from_pandas=True)
    return pa.array([to_key(value) for value in values], pa.large_string())


def to_key(value: object) -> str | None:
    """Return the canonical string of a scalar ("7" for 7, 7.0 and "7"), or None if missing."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode() or None
    if isinstance(value, int | np.integer | np.bool_):
        return str(int(value))
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # pandas.NA, pandas.NaT
        return None
    if isinstance(value, float | np.floating | Decimal):
        if value != value:
            return None
        if abs(float(value)) < _MAX_INTEGER_KEY and value == int(value):
            return str(int(value))
        return repr(float(str(value)))  # via str, so that float32 0.1 gives "0.1"
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace") or None
    if isinstance(value, (*_COLLECTION_TYPES, Mapping, complex)):
        # scikit-learn's estimator checks match this wording.
        raise InputError(f"each argument must be a string, a number or a time, got {value!r:.60}")
    return str(value)


def take_rows(column: RawColumn, row_indices: np.ndarray) -> RawColumn:
    """Return the values at `row_indices`, in the same representation as `column`."""
    if isinstance(column, np.ndarray):
        return column[row_indices]
    if isinstance(column, list):
        return [column[row] for row in row_indices.tolist()]
    if isinstance(column, TextColumn):
        return TextColumn(column.cells.take(row_indices), column.text_format)
    if column.type == pa.string_view():
        return decode_dictionary(column).take(row_indices)
    return decode_layout(column).take(row_indices)
