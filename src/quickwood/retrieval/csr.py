"""A minimal compressed sparse row (CSR) matrix, with construction and entry lookup.

Constructing a SciPy matrix takes longer than computing one user's whole sparse product, so
serving uses this named tuple, which compiled kernels also accept directly.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quickwood.core.ragged import compute_offsets, compute_row_indices, concatenate_ranges
from quickwood.jit.compiler import kernel

# Kernels use unsigned indices, for which Numba emits no negative-index wraparound check.
UINT64_ONE = np.uint64(1)


class CsrMatrix(NamedTuple):
    """Row `r` has the entries `offsets[r]:offsets[r + 1]` of `columns` and `values`.

    Entries within a row need not be sorted by column: their order often encodes rank or recency.
    """

    offsets: NDArray[np.int64]
    columns: NDArray[np.uint32]
    values: NDArray[np.float32]

    @classmethod
    def from_one_hot(cls, columns: np.ndarray) -> "CsrMatrix":
        """Return a matrix whose row `r` is 1 at `columns[r]`, or empty if that is negative."""
        present = columns[columns >= 0].astype(np.uint32)
        return cls(compute_offsets(columns >= 0), present, np.ones(len(present), np.float32))

    @property
    def row_count(self) -> int:
        return len(self.offsets) - 1

    @property
    def row_lengths(self) -> NDArray[np.int64]:
        return self.offsets[1:] - self.offsets[:-1]

    def repeat_per_entry(self, row_values: np.ndarray) -> np.ndarray:
        """Repeat `row_values[r]` once for each entry of row `r`."""
        lengths = len(self.columns) if len(self.offsets) == 2 else self.row_lengths
        return row_values.repeat(lengths, axis=0)

    def get_row_indices(self) -> NDArray[np.int64]:
        """Return the row index of each entry."""
        if len(self.offsets) == 2:
            return np.zeros(len(self.columns), np.int64)
        return compute_row_indices(self.offsets)

    def get_indices_in_row(self) -> NDArray[np.int64]:
        """Return the zero-based index of each entry within its row."""
        return np.arange(len(self.columns)) - self.repeat_per_entry(self.offsets[:-1])

    def sum_rows(self, entry_values: np.ndarray) -> np.ndarray:
        """Sum `entry_values`, which has one value per entry, within each row."""
        return np.bincount(self.get_row_indices(), entry_values, self.row_count)

    def average_rows(self, entry_values: np.ndarray) -> np.ndarray:
        """Average the finite `entry_values` within each row, weighted by `values`."""
        is_finite = np.isfinite(entry_values)
        weights, rows, row_count = self.values * is_finite, self.get_row_indices(), self.row_count
        terms = weights * np.where(is_finite, entry_values, 0)
        return np.bincount(rows, terms, row_count) / np.bincount(rows, weights, row_count)

    def replace_values(self, values: np.ndarray) -> "CsrMatrix":
        """Return a matrix with the same sparsity pattern and the given `values`."""
        return CsrMatrix(self.offsets, self.columns, values)

    def replace_columns(self, columns: np.ndarray) -> "CsrMatrix":
        """Return a matrix with the same entries at the given `columns`."""
        return CsrMatrix(self.offsets, columns, self.values)

    def scale_values(self, factors: np.ndarray) -> "CsrMatrix":
        """Multiply each entry by its element of `factors`."""
        return self.replace_values((self.values * factors).astype(np.float32, copy=False))

    def filter_entries(self, mask: np.ndarray) -> "CsrMatrix":
        """Keep the entries where `mask` is true."""
        entries = mask.nonzero()[0]
        offsets = entries.searchsorted(self.offsets)
        return CsrMatrix(offsets, self.columns[entries], self.values[entries])

    def pad_rows(self, row_count: int) -> "CsrMatrix":
        """Append empty rows until the matrix has `row_count` rows."""
        offsets = np.pad(self.offsets, (0, row_count - self.row_count), mode="edge")
        return CsrMatrix(offsets, self.columns, self.values)

    def take_rows(self, row_indices: np.ndarray, max_length: int | None = None) -> "CsrMatrix":
        """Select `row_indices`, truncating each row to its first `max_length` entries."""
        starts = self.offsets[row_indices]
        lengths = self.offsets[row_indices + 1] - starts
        if max_length is not None:
            lengths = np.minimum(lengths, max_length)
        offsets, entries = concatenate_ranges(starts, lengths)
        return CsrMatrix(offsets, self.columns[entries], self.values[entries])


def allocate_matrix(row_count: int, capacity: int) -> CsrMatrix:
    """Allocate a kernel's output for up to `capacity` entries. Pass the result to `trim_matrix`.

    One extra entry lets kernels write unconditionally before they decide to keep the entry.
    """
    return CsrMatrix(
        np.zeros(row_count + 1, np.int64),
        np.empty(capacity + 1, np.uint32),
        np.empty(capacity + 1, np.float32),
    )


def trim_matrix(matrix: CsrMatrix) -> CsrMatrix:
    """Drop the unused capacity of a matrix from `allocate_matrix`."""
    entry_count = matrix.offsets[-1]
    return CsrMatrix(matrix.offsets, matrix.columns[:entry_count], matrix.values[:entry_count])


def stack_rows(matrices: Sequence[CsrMatrix]) -> CsrMatrix:
    """Stack `matrices` vertically."""
    return CsrMatrix(
        compute_offsets(np.concatenate([matrix.row_lengths for matrix in matrices])),
        np.concatenate([matrix.columns for matrix in matrices]),
        np.concatenate([matrix.values for matrix in matrices]),
    )


def transpose_matrix(matrix: CsrMatrix, column_count: int) -> CsrMatrix:
    """Return the transpose, with the entries of each row sorted by column."""
    from scipy.sparse import csr_array

    transpose = csr_array(matrix[::-1], (matrix.row_count, column_count)).tocsc()
    return CsrMatrix(
        transpose.indptr.astype(np.int64), transpose.indices.astype(np.uint32), transpose.data
    )


@kernel
def _fill_entry_indices(
    matrix: CsrMatrix, queries: CsrMatrix, column_entries: np.ndarray, output: np.ndarray
) -> None:
    """Compute `find_entries`. `column_entries[c]` is 1 + the last entry seen in column `c`."""
    offsets, columns, _ = matrix
    for row in range(len(offsets) - 1):
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            column_entries[columns[entry]] = entry + UINT64_ONE
        for query in range(queries.offsets[row], queries.offsets[row + 1]):
            last_entry = column_entries[queries.columns[query]] - 1
            output[query] = last_entry if last_entry >= offsets[row] else -1


def find_entries(matrix: CsrMatrix, queries: CsrMatrix, column_count: int) -> NDArray[np.int32]:
    """Return, per entry of `queries`, the index of `matrix`'s entry in the same cell, or -1."""
    indices = np.empty(len(queries.columns), np.int32)
    _fill_entry_indices(matrix, queries, np.zeros(column_count, np.int32), indices)
    return indices


def gather_values(
    values: np.ndarray, indices: np.ndarray, fill_value: float
) -> NDArray[np.float32]:
    """Return `values[indices]` as float32, with `fill_value` where the index is -1."""
    if not len(values):
        return np.full((len(indices), *values.shape[1:]), fill_value, np.float32)
    gathered = values.take(indices, axis=0).astype(np.float32, copy=False)
    gathered[indices < 0] = fill_value
    return gathered


def find_ranks(
    top_items: CsrMatrix, queries: CsrMatrix, column_count: int, fill_value: float
) -> NDArray[np.float32]:
    """Return the one-based rank in `top_items` of each entry of `queries`, or `fill_value`."""
    indices = find_entries(top_items, queries, column_count)
    return gather_values(top_items.get_indices_in_row() + 1, indices, fill_value)
