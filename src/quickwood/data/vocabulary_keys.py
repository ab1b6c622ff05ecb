"""Vocabulary keys: the canonical strings by which values of any input type are matched."""

from contextlib import suppress
from typing import Literal

import numpy as np

from quickwood.data.arrow import ArrowArray, is_string_type, is_uuid_type, pa, pc, to_numpy
from quickwood.data.parsing.inference import strip_zero_fraction
from quickwood.data.parsing.text import (
    FALSE_STRINGS,
    TRUE_STRINGS,
    mask_na_values,
    match_strings,
    normalize_strings,
)
from quickwood.data.raw_column import to_key

type ValueType = Literal["text", "integer", "float", "boolean", "uuid"]

_PROBE_SIZE = 8


def to_keys(values: ArrowArray) -> ArrowArray:
    """Apply `to_key` to each value, vectorized for strings and integers."""
    if is_string_type(values.type):
        keys = values.cast(pa.large_string())
        return pc.if_else(pc.equal(keys, ""), pa.scalar(None, keys.type), keys)
    if pa.types.is_integer(values.type):
        return values.cast(pa.large_string())
    scalars = to_numpy(values) if pa.types.is_floating(values.type) else values.to_pylist()
    return pa.array([to_key(value) for value in scalars], pa.large_string())


def trim_keys(keys: ArrowArray) -> ArrowArray:
    """Remove padding, as the file readers do. A blank key becomes null."""
    return to_keys(pc.utf8_trim_whitespace(keys))


def normalize_keys(keys: ArrowArray, value_type: ValueType) -> ArrowArray:
    """Rewrite strings as the keys that the corresponding values of `value_type` have."""
    keys = mask_na_values(normalize_strings(keys))
    if value_type == "boolean":
        keys = pc.if_else(match_strings(keys, TRUE_STRINGS), "1", keys)
        return pc.if_else(match_strings(keys, FALSE_STRINGS), "0", keys)
    if value_type == "float":  # a decimal point, and no trailing zeros
        keys = pc.replace_substring_regex(keys, r"^(-?\d+)[.,](\d*[1-9])0*$", r"\1.\2")
    return strip_zero_fraction(keys)


def infer_value_type(values: ArrowArray) -> ValueType:
    """Classify an array by its type. Floats that are all whole numbers count as integers."""
    if pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
        numbers = to_numpy(values.cast(pa.float64()))
        fractional_parts, _ = np.modf(numbers[~np.isnan(numbers)])
        return "float" if fractional_parts.any() else "integer"
    if pa.types.is_integer(values.type):
        return "integer"
    if is_uuid_type(values.type):
        return "uuid"
    return "boolean" if pa.types.is_boolean(values.type) else "text"


def argsort_keys(keys: ArrowArray) -> np.ndarray:
    """Return the ascending order, with nulls last. It is numeric if every key is a number."""
    sort_columns = {"text": keys}
    with suppress(pa.ArrowInvalid):
        keys[:_PROBE_SIZE].cast(pa.float64())  # fail early: a failing cast visits every key
        sort_columns = {"number": keys.cast(pa.float64()), **sort_columns}
    sort_keys = [(name, "ascending") for name in sort_columns]
    return to_numpy(pc.sort_indices(pa.table(sort_columns), sort_keys))
