"""Accumulation of a dense feature block into histogram cells: most of the training time."""

from functools import cache

from quickwood.backends.cpu.bins.row_matrix import CELLS_PER_BYTE, RowBinMatrix, get_row_stride
from quickwood.backends.cpu.learner.records import PREFETCH_ROWS
from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.intrinsics import prefetch, scatter_add_bytes
from quickwood.jit.spans import Int32Span, Int64Span, UInt8Span

_PREFETCH_UPDATES = 768  # a row is prefetched this many cell updates before it is read


@inline_function
def _prefetch_row(dense: UInt8Span, row_stride: int, packed: Int64Span, row: int) -> None:
    prefetch(dense, row * row_stride)
    if row_stride & (row_stride - 1):  # the row may cross two cache lines
        prefetch(dense, row * row_stride + row_stride - 1)
    prefetch(packed, row)


@cache
def get_dense_accumulator(unrolled_width: int) -> NativeFunction[...]:
    """Return the kernel for whole rows of `unrolled_width` bytes, or with 0 for `used_bytes`."""
    distance = min(PREFETCH_ROWS, _PREFETCH_UPDATES // max(unrolled_width, 1))

    def accumulate_dense_rows(
        bins: RowBinMatrix,
        block_index: int,
        used_bytes: Int32Span,
        rows: Int32Span,
        row_count: int,
        packed: Int64Span,
        cells: Int64Span,
    ) -> None:
        """Add `packed[row]` for `rows[:row_count]` to each byte's cell, and to the last cell."""
        block = bins.blocks[block_index]
        dense = bins.dense[block.data_offset :]
        row_stride = get_row_stride(unrolled_width if unrolled_width else block.byte_count)
        for position in range(min(distance, row_count)):
            _prefetch_row(dense, row_stride, packed, rows[position])
        packed_sum = 0
        for position in range(row_count):
            _prefetch_row(dense, row_stride, packed, rows[position + distance])
            row = rows[position]
            codes, value = dense[row * row_stride :], packed[row]
            packed_sum += value
            scatter_add_bytes(cells, codes, value, unrolled_width, CELLS_PER_BYTE)
            for index in range(0 if unrolled_width else len(used_bytes)):
                byte_index = used_bytes[index]
                cells[byte_index * CELLS_PER_BYTE + codes[byte_index]] += value
        cells[len(cells) - 1] += packed_sum

    return NativeFunction(accumulate_dense_rows, variant=f"_{unrolled_width}")
