"""Mapping feature values to bin indices, with at most two vector comparisons per value."""

import ctypes
from typing import Annotated, Self

import numpy as np

from quickwood.binning.thresholds import BinThresholds
from quickwood.core.matrix import DenseMatrix, SparseMatrix, get_column, to_float_array
from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.cross_lane import count_true
from quickwood.jit.intrinsics import create_span
from quickwood.jit.spans import (
    Float32Span,
    Float64Span,
    Int32Span,
    Int64Span,
    RecordSpan,
    Span,
    UInt8Span,
    allocate_aligned,
    round_up,
)
from quickwood.jit.structs import Struct, create_record_dtype
from quickwood.jit.vectors import LANE_COUNT, load

_SOURCE_DTYPE = create_record_dtype(
    address="i8",  # of the column's first value
    stride="i8",  # in bytes
    type_code="i8",
    entry_count="i8",  # sparse input only
    table_offset="i8",  # in the `ThresholdTables`
    output_offset="i8",  # in the array of bins
)
type _SourceSpan = Annotated[RecordSpan, _SOURCE_DTYPE]
FLOAT32_CODE, _FLOAT64_CODE, _INT32_CODE, _INT64_CODE = range(4)
_TYPE_CODES = {
    np.dtype(np.float32): FLOAT32_CODE,
    np.dtype(np.float64): _FLOAT64_CODE,
    np.dtype(np.int32): _INT32_CODE,
    np.dtype(np.int64): _INT64_CODE,
}


class ThresholdTables:
    """Two-level search tables, in float64 and float32.

    A column's table is one vector of pivots (every `LANE_COUNT`-th threshold), followed by all of
    its thresholds. Both parts are padded with NaN, which compares false.
    """

    def __init__(self, thresholds: BinThresholds) -> None:
        counts, values = thresholds.counts, thresholds.values
        table_sizes = (LANE_COUNT + round_up(counts, LANE_COUNT)) * (counts > 0)
        total_size = table_sizes.sum()
        # Columns without thresholds share one all-NaN table at the end.
        self.offsets = np.where(table_sizes, np.cumsum(table_sizes) - table_sizes, total_size)
        self.float64 = allocate_aligned(total_size + 2 * LANE_COUNT, np.float64)
        self.float64[:] = np.nan
        table_offsets = np.repeat(self.offsets, counts)
        ranks = np.arange(len(values)) - np.repeat(thresholds.offsets[:-1], counts)
        self.float64[table_offsets + LANE_COUNT + ranks] = values
        is_pivot = (ranks % LANE_COUNT == 0) & (ranks > 0)
        self.float64[table_offsets[is_pivot] + ranks[is_pivot] // LANE_COUNT - 1] = values[is_pivot]

        # A threshold rounded up to float32 divides float32 values exactly as the original does.
        self.float32 = allocate_aligned(len(self.float64), np.float32)
        with np.errstate(over="ignore"):
            self.float32[:] = self.float64
            rounded_down = self.float32 < self.float64
            self.float32[rounded_down] = np.nextafter(
                self.float32[rounded_down], np.float32(np.inf)
            )


class ColumnBinner(Struct):
    """The input of `bin_columns`: the address, search table and output offset of each column."""

    sources: _SourceSpan
    float32_tables: Float32Span
    float64_tables: Float64Span
    # Always empty: they supply the element types for reading integer columns.
    int32_prototype: Int32Span
    int64_prototype: Int64Span

    def __init__(self, tables: ThresholdTables, output_offsets: np.ndarray) -> None:
        sources = np.zeros(len(output_offsets), _SOURCE_DTYPE)
        sources["table_offset"] = tables.offsets
        sources["output_offset"] = output_offsets
        super().__init__(
            sources=sources, float32_tables=tables.float32, float64_tables=tables.float64
        )

    def bind_dense_matrix(self, matrix: DenseMatrix, features: np.ndarray) -> Self:
        """Read column i from feature `features[i]` of `matrix`, and return this binner."""
        sources = self.sources
        if isinstance(matrix, list):
            matrix = [get_column(matrix, feature) for feature in features]
            sources["address"] = list(map(_get_address, matrix))
            sources["stride"] = [column.strides[0] for column in matrix]
            sources["type_code"] = [_TYPE_CODES[column.dtype] for column in matrix]
        else:
            matrix = matrix if matrix.dtype in _TYPE_CODES else to_float_array(matrix)
            sources["address"] = matrix.ctypes.data + features * matrix.strides[1]
            sources["stride"] = matrix.strides[0]
            sources["type_code"] = _TYPE_CODES[matrix.dtype]
        self._input = matrix  # keeps the addresses valid
        return self

    def bind_sparse_matrix(self, csc_matrix: SparseMatrix) -> Self:
        """Read each column from the stored values of `csc_matrix`, and return this binner."""
        values = np.ascontiguousarray(to_float_array(csc_matrix.data))
        sources = self.sources
        sources["stride"] = values.itemsize
        sources["type_code"] = _TYPE_CODES[values.dtype]
        sources["address"] = values.ctypes.data + csc_matrix.indptr[:-1] * sources["stride"]
        sources["entry_count"] = np.diff(csc_matrix.indptr)
        self._input = values  # keeps the addresses valid
        return self


def _get_address(column: np.ndarray) -> int:
    """Return `column.ctypes.data`, in a third of the time if `column` is a writable buffer."""
    if column.flags.carray and len(column):
        return ctypes.addressof(ctypes.c_char.from_buffer(column))
    return column.ctypes.data


type BinColumnsFunction = NativeFunction[[ColumnBinner, int, int, int, int, UInt8Span]]


@inline_function
def _search_bins(
    table: Span,
    prototype: Span,
    address: int,
    stride: int,
    row_count: int,
    bins: UInt8Span,
) -> None:
    """Write the bins of `row_count` values at `address`, of the element type of `prototype`."""
    pivots = load(table, 0, LANE_COUNT)
    first_thresholds = load(table, LANE_COUNT, LANE_COUNT)
    if table[0] != table[0]:  # the first pivot is NaN, so one vector holds all thresholds
        for row in range(row_count):
            value = create_span(address + row * stride, 1, prototype)[0]
            bins[row] = count_true(first_thresholds <= value)
        return
    for row in range(row_count):
        value = create_span(address + row * stride, 1, prototype)[0]
        offset = LANE_COUNT * count_true(pivots <= value)
        bins[row] = offset + count_true(load(table, LANE_COUNT + offset, LANE_COUNT) <= value)


@NativeFunction
def bin_columns(
    binner: ColumnBinner,
    first_column: int,
    end_column: int,
    first_row: int,
    row_count: int,
    bins: UInt8Span,
) -> None:
    """Bin `row_count` rows from `first_row`, for the columns in [first_column, end_column)."""
    for column in range(first_column, end_column):
        source = binner.sources[column]
        stride = source.stride
        address = source.address + first_row * stride
        output = bins[source.output_offset :]
        float32_table = binner.float32_tables[source.table_offset :]
        float64_table = binner.float64_tables[source.table_offset :]
        if source.type_code == FLOAT32_CODE:
            _search_bins(float32_table, float32_table, address, stride, row_count, output)
        elif source.type_code == _FLOAT64_CODE:
            _search_bins(float64_table, float64_table, address, stride, row_count, output)
        elif source.type_code == _INT32_CODE:
            _search_bins(float64_table, binner.int32_prototype, address, stride, row_count, output)
        else:
            _search_bins(float64_table, binner.int64_prototype, address, stride, row_count, output)
