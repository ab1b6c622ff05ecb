"""Checked conversion of the fields of an untrusted model file."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from quickwood.core.errors import InputError
from quickwood.core.limits import MAX_CLASSES
from quickwood.data.raw_column import MAX_EXACT_INTEGER

MAX_IMPORTED_COLUMNS = 1 << 22  # a file can declare columns without storing anything for them
_MAX_LABEL_LENGTH = 1000
_FLOAT32_OVERFLOW = 2.0**128  # the value after the largest float32, if the exponent were unbounded


def read_floats(values: Any, name: str, length: int | None = None) -> np.ndarray:
    """Return a list of numbers, or of their strings, as a float64 array of `length` elements."""
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} must be a list of numbers, got {values!r:.60}") from None
    if array.ndim != 1 or length not in (None, len(array)):
        expected = "a list of" if length is None else f"{length:,}"
        raise InputError(f"{name} must be {expected} numbers, got shape {array.shape}")
    return array


def read_float32s(values: Any, name: str, length: int | None = None) -> np.ndarray:
    """Like `read_floats`, for float32 values that may be written with their shortest digits."""
    return read_floats(values, name, length).astype(np.float32).astype(np.float64)


def read_integers(values: Any, name: str, length: int | None = None) -> np.ndarray:
    """Like `read_floats`, for int64."""
    array = read_floats(values, name, length)
    is_integer = (array == np.floor(array)) & (np.abs(array) <= MAX_EXACT_INTEGER)
    if not is_integer.all():
        raise InputError(f"{name} must hold integers, got {array[~is_integer][0]}")
    return array.astype(np.int64)


def read_integer(value: Any, name: str, minimum: int, maximum: int) -> int:
    """Return a number, or its string, as an integer from `minimum` to `maximum`."""
    integer = int(read_integers([value], name, 1)[0])
    if not minimum <= integer <= maximum:
        raise InputError(f"{name} must be from {minimum:,} to {maximum:,}, got {integer:,}")
    return integer


def read_names(names: Sequence[Any], column_count: int) -> list[str] | None:
    """Return the column names, or None if there are none or they are only positions."""
    if not any(names):
        return None
    if len(names) != column_count or not all(isinstance(name, str) for name in names):
        raise InputError(f"expected {column_count:,} feature names, got {names!r:.60}")
    for prefix in ("", "Column_"):
        if all(name == f"{prefix}{index}" for index, name in enumerate(names)):
            return None
    if len(set(names)) < column_count:
        raise InputError(f"the feature names must be distinct, got {names!r:.60}")
    for name in names:
        name.encode()  # JSON can hold a lone surrogate, which could not be saved
    return list(names)


def read_labels(labels: Sequence[Any], dtype: DTypeLike | None = None) -> np.ndarray:
    """Return class labels as an array, whose size is their count times the longest one."""
    if len(labels) > MAX_CLASSES or any(
        not isinstance(label, str | int | float) or len(str(label)) > _MAX_LABEL_LENGTH
        for label in labels
    ):
        raise InputError(
            f"expected at most {MAX_CLASSES:,} class labels of up to {_MAX_LABEL_LENGTH:,} "
            f"characters, got {labels!r:.60}"
        )
    return np.array(labels, dtype)


def widen_float32_thresholds(thresholds: np.ndarray) -> np.ndarray:
    """Return the float64 `t` for which `x >= t` equals `float32(x) >= threshold` for every `x`.

    It is the midpoint between the threshold and the previous float32, or the next float64 if that
    midpoint rounds down. Input then needs no rounding.
    """
    upper = thresholds.astype(np.float32)
    bounds = np.array([np.nextafter(upper, np.float32(-np.inf)), upper], np.float64)
    midpoints = bounds.clip(-_FLOAT32_OVERFLOW, _FLOAT32_OVERFLOW).mean(axis=0)
    rounds_up = midpoints.astype(np.float32) >= upper
    widened = np.where(rounds_up, midpoints, np.nextafter(midpoints, np.inf))
    return np.where(upper == -np.inf, -np.inf, widened)
