"""Binary interaction matrices, in one segment or in two, and products with them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quickwood.jit.compiler import inline_function, kernel
from quickwood.jit.intrinsics import prefetch
from quickwood.retrieval.csr import CsrMatrix, allocate_matrix, trim_matrix
from quickwood.retrieval.csr_operations import (
    SparseAccumulator,
    accumulate_entry,
    flush_row,
    prefetch_entries,
)


class BinaryMatrix(NamedTuple):
    """A `CsrMatrix` whose values are all 1, and are not stored."""

    offsets: NDArray[np.int64]
    columns: NDArray[np.uint32]

    @property
    def row_lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def to_csr(self) -> CsrMatrix:
        return CsrMatrix(self.offsets, self.columns, np.ones(len(self.columns), np.float32))

    def multiply_by_vector(self, vector: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return `self @ vector`."""
        output = np.empty(len(self.offsets) - 1)
        _fill_vector_product(self, vector, output)
        return output


class SegmentedMatrix(NamedTuple):
    """Row `r` has the columns of row `r` of `tail`, then those only in row `r` of `base`."""

    base: BinaryMatrix  # may have fewer rows than `tail`
    tail: BinaryMatrix
    row_lengths: NDArray[np.int64]
    column_count: int


@inline_function
def get_row_range(offsets: np.ndarray, row: int) -> tuple[int, int]:
    """Return the range of entries of `row`, which is empty if `offsets` has no such row."""
    row_count = len(offsets) - 1
    return offsets[min(max(row, 0), row_count)], offsets[min(row + 1, row_count)]


@inline_function
def copy_row(matrix: SegmentedMatrix, row: int, is_in_tail: np.ndarray, output: np.ndarray) -> int:
    """Copy as many columns of `row` as fit in `output`, and return their number.

    `is_in_tail` is a zeroed buffer with one value per column.
    """
    length = min(matrix.row_lengths[row], len(output))
    tail_start, tail_stop = get_row_range(matrix.tail.offsets, row)
    count = tail_count = min(tail_stop - tail_start, length)
    for index in range(tail_count):
        output[index] = matrix.tail.columns[tail_start + index]
        is_in_tail[output[index]] = True
    entry = np.uint64(get_row_range(matrix.base.offsets, row)[0])
    base_columns = matrix.base.columns
    while count < length:
        column = output[np.uint64(count)] = base_columns[entry]
        entry += np.uint64(1)
        if not is_in_tail[column]:
            count += 1
    for index in range(tail_count):
        is_in_tail[output[index]] = False
    return length


@kernel
def _fill_vector_product(matrix: BinaryMatrix, vector: np.ndarray, output: np.ndarray) -> None:
    for row in range(len(output)):
        row_sum = 0.0
        for entry in range(np.uint64(matrix.offsets[row]), np.uint64(matrix.offsets[row + 1])):
            row_sum += vector[matrix.columns[entry]]
        output[row] = row_sum


@kernel
def _fill_segmented_product(
    left: CsrMatrix,
    base: BinaryMatrix,
    tail: BinaryMatrix,
    lengths: np.ndarray,
    is_in_tail: np.ndarray,
    accumulator: SparseAccumulator,
    output: CsrMatrix,
) -> None:
    """Read `lengths[e]` columns for entry `e` of `left`. `is_in_tail` is a zeroed buffer."""
    sums, is_unset = accumulator
    base_columns, tail_columns, output_columns = base.columns, tail.columns, output.columns
    end = np.uint64(0)
    for row in range(len(left.offsets) - 1):
        for right_row in left.columns[left.offsets[row] : left.offsets[row + 1]]:
            prefetch_entries(base_columns, get_row_range(base.offsets, right_row)[0])
            prefetch(tail_columns, get_row_range(tail.offsets, right_row)[0])
        for left_entry in range(left.offsets[row], left.offsets[row + 1]):
            weight, length = left.values[left_entry], lengths[left_entry]
            tail_start, tail_stop = get_row_range(tail.offsets, left.columns[left_entry])
            tail_stop = min(tail_stop, tail_start + length)
            for entry in range(np.uint64(tail_start), np.uint64(tail_stop)):
                column = tail_columns[entry]
                end = accumulate_entry(sums, is_unset, output_columns, end, column, weight)
                is_in_tail[column] = True
            base_entry, _ = get_row_range(base.offsets, left.columns[left_entry])
            remaining_count = length - (tail_stop - tail_start)
            while remaining_count:
                column = base_columns[np.uint64(base_entry)]
                base_entry += 1
                if tail_start == tail_stop or not is_in_tail[column]:
                    end = accumulate_entry(sums, is_unset, output_columns, end, column, weight)
                    remaining_count -= 1
            for entry in range(np.uint64(tail_start), np.uint64(tail_stop)):
                is_in_tail[tail_columns[entry]] = False
        flush_row(accumulator, output, row, end)


def multiply_by_segmented(
    left: CsrMatrix, right: SegmentedMatrix, max_length: int | None = None
) -> CsrMatrix:
    """Return `left @ right`, reading only the first `max_length` entries of each row of `right`."""
    lengths = np.minimum(right.row_lengths.take(left.columns), max_length or right.column_count)
    output = allocate_matrix(
        left.row_count, min(lengths.sum(), left.row_count * right.column_count)
    )
    _fill_segmented_product(
        left,
        right.base,
        right.tail,
        lengths,
        np.zeros(right.column_count, bool),
        SparseAccumulator.from_column_count(right.column_count),
        output,
    )
    return trim_matrix(output)
