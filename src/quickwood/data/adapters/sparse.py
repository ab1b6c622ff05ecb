"""Adapter for SciPy sparse matrices."""

from typing import NoReturn

from quickwood.core.errors import InputError
from quickwood.core.matrix import SparseMatrix
from quickwood.data.raw_column import NUMERIC_DTYPE_KINDS
from quickwood.data.raw_table import RawTable


def convert_sparse_table(matrix: SparseMatrix) -> RawTable:
    """Wrap a sparse matrix as canonical CSR or CSC, copying it only if it is neither."""
    if matrix.ndim != 2 or matrix.dtype.kind not in NUMERIC_DTYPE_KINDS:
        raise InputError(
            "a sparse matrix must be 2-D with a real dtype, "
            f"got shape {matrix.shape} and dtype {matrix.dtype}"
        )
    if matrix.format not in ("csr", "csc"):
        matrix = matrix.tocsr()
    if not matrix.has_canonical_format:  # sorting in place would modify the caller's matrix
        matrix = matrix.copy()
        matrix.sum_duplicates()
    row_count, column_count = matrix.shape
    return RawTable(
        range(column_count),
        row_count,
        _reject_column_access,
        has_names=False,
        matrix=matrix,
        take_matrix_rows=lambda rows: convert_sparse_table(matrix[rows]),
    )


def _reject_column_access(index: int) -> NoReturn:
    raise InputError("a sparse matrix supports only numeric features, not categories, ids or times")
