"""The forms of feature matrix that the engine reads without copying."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import numpy as np

from quickwood.core.extras import require_extra
from quickwood.core.remote_matrix import RemoteMatrix
from quickwood.core.spilling import allocate_spillable

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix

# A 2-D array of shape (row_count, feature_count), or a list with one 1-D array per feature.
type DenseMatrix = np.ndarray | list[np.ndarray]
type SparseMatrix = sparray | spmatrix
type FeatureMatrix = DenseMatrix | SparseMatrix

_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)


def is_sparse(matrix: object) -> TypeGuard[SparseMatrix]:
    """Return whether `matrix` is a SciPy sparse matrix, without importing SciPy."""
    return hasattr(matrix, "tocsc")


def is_device_array(matrix: object) -> TypeGuard[Any]:
    """Return whether `matrix` is in GPU memory. The engine reads such a matrix as a CuPy array."""
    return hasattr(matrix, "__cuda_array_interface__")


def to_cupy_array(array: Any) -> Any:
    """Return an array as a CuPy array, without a copy if it is in GPU memory."""
    with require_extra("cuda"):
        import cupy
    return cupy.asarray(array)


def to_host(array: Any) -> Any:
    """Return a column-major NumPy copy of a device array. Return any other object unchanged."""
    return to_cupy_array(array).get(order="F") if is_device_array(array) else array


def get_shape(matrix: FeatureMatrix | RemoteMatrix) -> tuple[int, int]:
    """Return (row_count, feature_count)."""
    if isinstance(matrix, list):
        return (len(matrix[0]) if matrix else 0), len(matrix)
    return matrix.shape


def to_float_array(array: np.ndarray) -> np.ndarray:
    """Convert a dense or sparse array to float32 if that is exact, and otherwise to float64."""
    dtype = array.dtype
    if dtype is _FLOAT64 or dtype is _FLOAT32:
        return array
    fits_float32 = dtype.itemsize <= (4 if dtype.kind == "f" else 2)
    return array.astype(_FLOAT32 if fits_float32 else _FLOAT64, copy=False)


def get_column(matrix: DenseMatrix, feature: int) -> np.ndarray:
    """Return column `feature` of a dense matrix as floats, on the host."""
    column = matrix[feature] if isinstance(matrix, list) else to_host(matrix[:, feature])
    return to_float_array(column)


def take_columns(matrix: FeatureMatrix, features: Sequence[int] | np.ndarray) -> list[np.ndarray]:
    """Return the columns `features` of a dense or sparse matrix as floats, on the host."""
    if is_sparse(matrix):
        return list(to_float_array(matrix.tocsc()[:, features].toarray(order="F").T))
    return [get_column(matrix, feature) for feature in features]


def to_canonical_csc(matrix: SparseMatrix) -> SparseMatrix:
    """Return `matrix` as CSC with sorted indices and no duplicates. The input is not modified."""
    csc_matrix = matrix.tocsc()
    if not csc_matrix.has_canonical_format:
        csc_matrix = csc_matrix.copy()
        csc_matrix.sum_duplicates()
    return csc_matrix


def to_canonical_csr(matrix: SparseMatrix) -> SparseMatrix:
    """Return `matrix` as CSR with no duplicate entries. The input is not modified."""
    if matrix.format == "csr" and matrix.has_canonical_format:
        return matrix
    return to_canonical_csc(matrix).tocsr()


def count_column_entries(matrix: SparseMatrix) -> np.ndarray:
    """Return the number of stored values in each column of a CSR or CSC matrix."""
    if matrix.format == "csc":
        return np.diff(matrix.indptr)
    return np.bincount(matrix.indices, minlength=matrix.shape[1])


def take_rows(matrix: FeatureMatrix | RemoteMatrix, rows: np.ndarray | slice) -> FeatureMatrix:
    """Select `rows` by index array or slice. A slice of a dense matrix is a view.

    A `RemoteMatrix` stays remote: call `materialize_matrix` before reading its values.
    """
    if isinstance(matrix, list):
        return [cast(np.ndarray, take_rows(column, rows)) for column in matrix]
    if is_sparse(matrix):
        return matrix.tocsr()[rows]
    if isinstance(rows, slice) or not (
        isinstance(matrix, np.ndarray) and matrix.flags.c_contiguous
    ):
        return matrix[rows]
    selected = allocate_spillable((len(rows), *matrix.shape[1:]), matrix.dtype)
    # The default mode, "raise", would copy through a temporary buffer.
    return matrix.take(rows, axis=0, out=selected, mode="wrap")
