"""Adapter for NumPy arrays."""

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data.raw_column import NUMERIC_DTYPE_KINDS, RawColumn
from quickwood.data.raw_table import RawTable


def convert_numpy_table(array: np.ndarray) -> RawTable:
    """Wrap a 2-D array without a copy. Masked values of a numeric array become NaN."""
    if array.ndim != 2:
        # scikit-learn's estimator checks match this wording.
        raise InputError(
            f"Expected 2D array, got {array.ndim}D array instead. Reshape your data with "
            "reshape(-1, 1) if it is one column, or reshape(1, -1) if it is one row"
        )
    is_numeric = array.dtype.kind in NUMERIC_DTYPE_KINDS
    if is_numeric and isinstance(array, np.ma.MaskedArray):
        array = np.ma.filled(array.astype(np.float64), np.nan)
    array = np.asarray(array)
    row_count, column_count = array.shape
    return RawTable(
        range(column_count),
        row_count,
        lambda index: convert_numpy_column(array[:, index]),
        has_names=False,
        matrix=array if is_numeric else None,
        take_matrix_rows=(lambda rows: convert_numpy_table(array[rows])) if is_numeric else None,
    )


def convert_numpy_column(values: np.ndarray) -> RawColumn:
    """Return numbers and times as a 1-D array in native byte order, and other dtypes as a list."""
    if isinstance(values, np.ma.MaskedArray):
        return values.ravel().tolist()
    if values.ndim == 2 and values.shape[1] == 1:
        values = np.asarray(values)[:, 0]
    if values.ndim != 1:
        raise InputError(f"expected one value per row, got an array of shape {values.shape}")
    if values.dtype.kind == "c":
        raise InputError(f"Complex data not supported, got dtype {values.dtype}")
    if values.dtype.kind not in "biufMm":  # neither numbers, datetimes nor timedeltas
        return values.tolist()
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))
