"""Lazily imported PyArrow, and helpers for Arrow arrays."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from quickwood.data.lazy_import import LazyModule

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.compute as pc
else:
    pa = LazyModule("pyarrow")
    pc = LazyModule("pyarrow.compute")

__all__ = [
    "ArrowArray",
    "ArrowTable",
    "ArrowType",
    "combine_chunks",
    "decode_dictionary",
    "decode_layout",
    "flatten_structs",
    "is_list_type",
    "is_string_type",
    "is_uuid_type",
    "pa",
    "pc",
    "to_numpy",
]

type ArrowArray = pa.Array | pa.ChunkedArray
type ArrowTable = pa.Table
type ArrowType = pa.DataType


def combine_chunks(array: ArrowArray) -> ArrowArray:
    """Return `array` as one contiguous array, copying only if it has several chunks."""
    if not isinstance(array, pa.ChunkedArray):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def to_numpy(array: ArrowArray) -> np.ndarray:
    """Convert `array` to NumPy, without a copy if it has one chunk and no nulls."""
    return array.to_numpy(zero_copy_only=False)


def is_string_type(data_type: ArrowType) -> bool:
    return data_type.id in _get_string_type_ids()


@cache
def _get_string_type_ids() -> tuple[int, ...]:
    return pa.large_string().id, pa.string().id, pa.string_view().id


def is_list_type(data_type: ArrowType) -> bool:
    return isinstance(data_type, pa.LargeListType | pa.ListType | pa.FixedSizeListType)


def is_uuid_type(data_type: ArrowType) -> bool:
    return isinstance(data_type, pa.UuidType)


def decode_layout(array: ArrowArray) -> ArrowArray:
    """Remove run-end encoding and the view layouts of lists, which few compute functions accept."""
    data_type = array.type
    if not data_type.num_fields:
        return array
    if pa.types.is_run_end_encoded(data_type):
        return decode_layout(pc.run_end_decode(array))
    if isinstance(data_type, pa.ListViewType | pa.LargeListViewType):
        return pa.array(array.to_pylist(), pa.large_list(data_type.value_type))
    if is_list_type(data_type) and data_type.value_type == pa.string_view():
        return array.cast(pa.large_list(pa.large_string()))
    return array


def flatten_structs(table: ArrowTable) -> ArrowTable:
    """Replace each struct column by its fields, with names such as "user.age"."""
    while any(isinstance(data_type, pa.StructType) for data_type in table.schema.types):
        table = table.flatten()
    return table


def decode_dictionary(array: ArrowArray) -> ArrowArray:
    """Remove dictionary encoding, and cast `string_view`, which many compute functions reject."""
    if pa.types.is_dictionary(array.type):
        array = combine_chunks(array)
        return decode_dictionary(array.dictionary).take(array.indices)
    return array.cast(pa.large_string()) if array.type == pa.string_view() else array
