"""Adapter for arrays in GPU memory: CuPy's, and all others with the CUDA array interface."""

from typing import Any

from quickwood.core.errors import InputError
from quickwood.core.matrix import to_cupy_array, to_host
from quickwood.data.raw_column import NUMERIC_DTYPE_KINDS
from quickwood.data.raw_table import RawTable


def convert_device_table(data: Any) -> RawTable:
    """Wrap a 2-D device array without a copy. A column is copied to the host if it is accessed."""
    matrix = to_cupy_array(data)
    if matrix.ndim != 2 or matrix.dtype.kind not in NUMERIC_DTYPE_KINDS:
        raise InputError(
            "a device array must be 2-D with a real dtype, "
            f"got shape {matrix.shape} and dtype {matrix.dtype}"
        )
    row_count, column_count = matrix.shape
    return RawTable(
        range(column_count),
        row_count,
        lambda index: to_host(matrix[:, index]),
        has_names=False,
        matrix=matrix,
        take_matrix_rows=lambda rows: convert_device_table(matrix[rows]),
    )
