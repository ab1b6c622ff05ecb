"""Factorization of a raw column into its unique values and one index per row."""

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data.arrow import (
    ArrowArray,
    combine_chunks,
    decode_dictionary,
    is_uuid_type,
    pa,
    pc,
    to_numpy,
)
from quickwood.data.raw_column import RawColumn, to_arrow

_NULL_INDEX = -1
_MAX_LOOKUP_SLOTS_PER_ROW = 4  # integers in a narrower range use a lookup array instead of hashing


def factorize_column(column: RawColumn) -> tuple[ArrowArray, np.ndarray]:
    """Return the unique values, in no particular order, and each row's index into them.

    A null row has the index -1, or the index of a null among the unique values.
    """
    array = to_arrow(column)
    if pa.types.is_integer(array.type) and len(array) and not array.null_count:
        integers = to_numpy(array)
        min_value = integers.min()
        slot_count = int(integers.max()) - int(min_value) + 1
        if slot_count < _MAX_LOOKUP_SLOTS_PER_ROW * len(integers) and array.type != pa.uint64():
            slots = np.subtract(integers, min_value, dtype=np.int64) if min_value else integers
            used_slots, indices = _factorize_slots(slots, slot_count)
            return pa.array(used_slots + int(min_value)), indices
    if is_uuid_type(array.type):
        unique_bytes, indices = factorize_column(array.cast(array.type.storage_type))
        return unique_bytes.cast(array.type), indices
    if pa.types.is_nested(array.type):
        raise InputError(f"expected scalar values, got {array.type}")
    if pa.types.is_null(array.type):
        return pa.array([], pa.large_string()), np.full(len(array), _NULL_INDEX, np.int32)
    if pa.types.is_dictionary(array.type):
        return _factorize_dictionary(combine_chunks(array))
    dictionary_array = combine_chunks(pc.dictionary_encode(array))
    return decode_dictionary(dictionary_array.dictionary), to_numpy(
        dictionary_array.indices.fill_null(_NULL_INDEX)
    )


def _factorize_dictionary(array: ArrowArray) -> tuple[ArrowArray, np.ndarray]:
    """Reuse the indices of a dictionary array, dropping categories that occur in no row."""
    null_slot = len(array.dictionary)
    slots = to_numpy(array.indices.cast(pa.int32()).fill_null(null_slot))
    used_slots, indices = _factorize_slots(slots, null_slot + 1)
    dictionary_indices = pa.array(used_slots, mask=used_slots == null_slot)
    return decode_dictionary(array.dictionary).take(dictionary_indices), indices


def _factorize_slots(slots: np.ndarray, slot_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Compute `np.unique(slots, return_inverse=True)` in linear time for [0, slot_count)."""
    is_used = np.zeros(slot_count, bool)
    is_used[slots] = True
    return np.flatnonzero(is_used), (np.cumsum(is_used, dtype=np.int32) - 1).take(slots)
