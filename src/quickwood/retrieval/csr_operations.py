"""Compiled operations on `CsrMatrix`: products, sums and top-k selection."""

import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quickwood.jit.compiler import inline_function, kernel
from quickwood.jit.cross_lane import count_true
from quickwood.jit.intrinsics import prefetch, to_span
from quickwood.jit.vectors import LANE_COUNT, load
from quickwood.retrieval.csr import UINT64_ONE, CsrMatrix, allocate_matrix, trim_matrix

# Bit flags of a column during top-k selection.
_EXCLUDED_IN_ALL_ROWS = 1
_EXCLUDED_IN_CURRENT_ROW = 2
_PREFETCHED_ENTRY_COUNT = 48
_PREFETCH_DISTANCE = 4  # in rows
_thread_state = threading.local()


class SparseAccumulator(NamedTuple):
    """Dense workspace that sums one sparse row in time proportional to its entry count."""

    sums: NDArray[np.float32]
    is_unset: NDArray[np.uint8]  # 1 for a column that the current row has not added to

    @classmethod
    def from_column_count(cls, column_count: int) -> "SparseAccumulator":
        """Return this thread's accumulator, which every kernel leaves reset, or a larger one."""
        accumulator: SparseAccumulator | None = getattr(_thread_state, "accumulator", None)
        if accumulator is None or len(accumulator.sums) < column_count:
            accumulator = cls(np.zeros(column_count, np.float32), np.ones(column_count, np.uint8))
            _thread_state.accumulator = accumulator
        return accumulator


@inline_function
def accumulate_entry(
    sums: np.ndarray,
    is_unset: np.ndarray,
    output_columns: np.ndarray,
    end: np.uint64,
    column: np.uint32,
    value: np.float32,
) -> np.uint64:
    """Add `value` to `sums[column]`, and append a new `column` to `output_columns[:end]`.

    Returns the updated `end`. The append is branchless.
    """
    output_columns[end] = column
    end += np.uint64(is_unset[column])
    is_unset[column] = 0
    sums[column] += value
    return end


@inline_function
def flush_row(accumulator: SparseAccumulator, output: CsrMatrix, row: int, end: np.uint64) -> None:
    """Write the accumulated sums to `row` of `output`, and reset the accumulator."""
    sums, is_unset = accumulator
    offsets, columns, values = output
    for entry in range(np.uint64(offsets[row]), end):
        column = columns[entry]
        values[entry] = sums[column]
        sums[column] = 0
        is_unset[column] = 1
    offsets[row + 1] = end


@inline_function
def prefetch_entries(array: np.ndarray, start: int) -> None:
    """Prefetch the first cache lines of the row of 4-byte entries at `start`."""
    for offset in range(0, _PREFETCHED_ENTRY_COUNT, 16):
        prefetch(array, start + offset)


@kernel
def _fill_product(
    left: CsrMatrix,
    right: CsrMatrix,
    max_length: int,
    accumulator: SparseAccumulator,
    output: CsrMatrix,
) -> None:
    """Write `left @ right` to `output`, row by row (Gustavson's algorithm)."""
    sums, is_unset = accumulator
    offsets, columns, values = right
    output_columns = output.columns
    end = np.uint64(0)
    for row in range(len(left.offsets) - 1):
        for left_entry in range(left.offsets[row], left.offsets[row + 1]):
            later_row = left.columns[min(left_entry + _PREFETCH_DISTANCE, len(left.columns) - 1)]
            prefetch_entries(columns, offsets[later_row])
            prefetch_entries(values, offsets[later_row])
            right_row = left.columns[left_entry]
            weight = left.values[left_entry]
            stop = min(offsets[right_row + 1], offsets[right_row] + max_length)
            for entry in range(np.uint64(offsets[right_row]), np.uint64(stop)):
                value = weight * values[entry]
                end = accumulate_entry(sums, is_unset, output_columns, end, columns[entry], value)
        flush_row(accumulator, output, row, end)


def multiply_matrices(
    left: CsrMatrix, right: CsrMatrix, column_count: int, max_length: int | None = None
) -> CsrMatrix:
    """Return `left @ right`, reading only the first `max_length` entries of each row of `right`."""
    max_length = column_count if max_length is None else max_length
    right_lengths = right.offsets[1:][left.columns] - right.offsets[left.columns]
    term_count = np.minimum(right_lengths, max_length).sum()
    output = allocate_matrix(left.row_count, min(term_count, left.row_count * column_count))
    _fill_product(
        left, right, max_length, SparseAccumulator.from_column_count(column_count), output
    )
    return trim_matrix(output)


@kernel
def _fill_top_k(
    matrix: CsrMatrix,
    limits: np.ndarray,
    excluded_entries: CsrMatrix,
    column_flags: np.ndarray,
    output: CsrMatrix,
) -> None:
    """Write each row's `limits[row]` largest eligible entries to `output`, by insertion sort."""
    offsets, columns, values = matrix
    _, top_columns, top_values = output
    for row in range(len(offsets) - 1):
        for excluded in range(excluded_entries.offsets[row], excluded_entries.offsets[row + 1]):
            column_flags[excluded_entries.columns[excluded]] |= _EXCLUDED_IN_CURRENT_ROW
        start = end = np.uint64(output.offsets[row])
        max_end = start + np.uint64(limits[row])
        threshold = np.float32(-np.inf if limits[row] else np.inf)
        for first in range(offsets[row], offsets[row + 1], LANE_COUNT):
            last = min(first + LANE_COUNT, offsets[row + 1])
            if last - first == LANE_COUNT and not count_true(
                load(to_span(values), first, LANE_COUNT) > threshold
            ):
                continue
            for entry in range(np.uint64(first), np.uint64(last)):
                value = values[entry]
                if value > threshold and not column_flags[columns[entry]]:
                    end = min(end + UINT64_ONE, max_end)
                    index = end - UINT64_ONE
                    while index > start and top_values[index - UINT64_ONE] < value:
                        top_values[index] = top_values[index - UINT64_ONE]
                        top_columns[index] = top_columns[index - UINT64_ONE]
                        index -= UINT64_ONE
                    top_values[index] = value
                    top_columns[index] = columns[entry]
                    if end == max_end:
                        threshold = top_values[end - UINT64_ONE]
        output.offsets[row + 1] = end
        for excluded in range(excluded_entries.offsets[row], excluded_entries.offsets[row + 1]):
            column_flags[excluded_entries.columns[excluded]] &= _EXCLUDED_IN_ALL_ROWS


def select_top_k(
    matrix: CsrMatrix,
    k: int | np.ndarray,
    is_excluded: np.ndarray,
    excluded_entries: CsrMatrix | None = None,
) -> CsrMatrix:
    """Return each row's `k` largest entries in descending order. Ties keep their input order.

    `k` is one limit or one per row. Columns where `is_excluded` is true are skipped in every row,
    and the columns of row `r` of `excluded_entries` are skipped in row `r`. A uint8 `is_excluded`
    is not copied, so no other thread may use it during the call.
    """
    matrix = matrix.replace_values(np.ascontiguousarray(matrix.values, np.float32))
    limits = np.minimum(matrix.row_lengths, k)
    output = allocate_matrix(len(limits), sum(limits.tolist()))
    if excluded_entries is None:
        excluded_entries = CsrMatrix(np.zeros(len(limits) + 1, np.int64), *output[1:])
    flags = is_excluded.astype(np.uint8, copy=False)
    _fill_top_k(matrix, limits, excluded_entries, flags, output)
    return trim_matrix(output)
