"""Dispatch of user input to the adapter for its family.

Narwhals detects pandas and Polars objects. It takes about 50 ms to import, so built-in, NumPy and
PyArrow types are tested first. The adapters use the native APIs: for one row of 30 columns, a
Narwhals wrapper takes 20 to 90 microseconds to return an array, against 1 to 3.
"""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.execution import SERIAL_CONTEXT, ExecutionContext
from quickwood.core.matrix import is_device_array, to_host
from quickwood.data.adapters.arrow import (
    convert_arrow_table,
    has_tabular_arrow_stream,
    is_arrow_array,
    is_arrow_dataset,
    is_arrow_table,
)
from quickwood.data.adapters.cuda import convert_device_table
from quickwood.data.adapters.numpy import convert_numpy_column, convert_numpy_table
from quickwood.data.adapters.pandas import convert_pandas_array, convert_pandas_table
from quickwood.data.adapters.polars import convert_polars_series, convert_polars_table
from quickwood.data.adapters.python import convert_column_dict, convert_row_list
from quickwood.data.adapters.sparse import convert_sparse_table
from quickwood.data.arrow import pa
from quickwood.data.input_types import ColumnLike, TableLike
from quickwood.data.lazy_import import LazyModule
from quickwood.data.raw_column import RawColumn, TextColumn
from quickwood.data.raw_table import LazyTable, RawTable

if TYPE_CHECKING:
    import narwhals.dependencies as nwd
else:
    nwd = LazyModule("narwhals.dependencies")


def to_raw_table(
    data: TableLike, context: ExecutionContext = SERIAL_CONTEXT, *, keep_all_rows: bool = False
) -> RawTable:
    """Wrap any supported table. The workers of `context` share the reading of a directory.

    Prediction sets `keep_all_rows`, so that a file's blank rows and totals row get an output too.
    """
    if isinstance(data, RawTable):
        return data.keep_non_data_rows() if keep_all_rows else data.drop_non_data_rows()
    if isinstance(data, np.ndarray):
        return _convert_array(data)
    if _is_path_source(data):
        from quickwood.data.io import read_file  # deferred: most callers read no file

        return to_raw_table(read_file(data, context=context), keep_all_rows=keep_all_rows)
    if isinstance(data, list | tuple):
        return convert_row_list(data)
    if isinstance(data, LazyTable):
        return data.load(context)
    if is_arrow_table(data):
        return convert_arrow_table(data)
    if is_device_array(data):
        return convert_device_table(data)
    if hasattr(data, "tocsr"):
        return convert_sparse_table(data)
    if isinstance(data, Mapping):
        return convert_column_dict(data, to_raw_column)
    return _convert_data_frame(data)


def _is_path_source(data: object) -> TypeGuard[Any]:
    """Return whether `data` is a path, or a list of paths. A list of strings is never a table."""
    first = data[0] if isinstance(data, list | tuple) and data else data
    if not isinstance(first, str | os.PathLike):
        return False
    return not isinstance(data, list | tuple) or all(
        isinstance(path, str | os.PathLike) for path in data
    )


def _convert_array(array: np.ndarray) -> RawTable:
    """Wrap a 2-D array, or a structured array with one column per field."""
    if array.dtype.names:
        return convert_column_dict({name: array[name] for name in array.dtype.names}, to_raw_column)
    return convert_numpy_table(array)


def _convert_data_frame(data: Any) -> RawTable:
    """Wrap a pandas or Polars frame, or any object with the Arrow stream or array interface."""
    if nwd.is_pandas_dataframe(data):
        return convert_pandas_table(data)
    if nwd.is_polars_dataframe(data):
        return convert_polars_table(data)
    if nwd.is_polars_lazyframe(data):
        return convert_polars_table(data.collect())
    if nwd.is_pandas_series(data):
        raise InputError("a Series is not a table: pass df.iloc[[row]] or df[[column]]")
    if is_arrow_dataset(data):
        return convert_arrow_table(data.to_table())
    if is_arrow_array(data) and pa.types.is_struct(data.type):
        return convert_arrow_table(pa.Table.from_struct_array(data))
    if has_tabular_arrow_stream(data):
        return convert_arrow_table(pa.table(data))
    if hasattr(data, "__array__"):
        return _convert_array(np.asarray(data))
    raise InputError(f"expected a table, an array or a path, got {type(data).__name__}")


def to_raw_column(values: ColumnLike) -> RawColumn:
    """Convert any 1-D sequence or one-column table, without a copy where possible."""
    if isinstance(values, list | TextColumn):
        return values
    if isinstance(values, np.ndarray):
        return convert_numpy_column(values)
    if isinstance(values, tuple | range | set):
        return list(values)
    if is_arrow_array(values):
        return values
    if is_device_array(values):
        return convert_numpy_column(to_host(values))
    if len(getattr(values, "shape", ())) == 2:
        return convert_numpy_column(np.asarray(values))
    return _convert_series(values)


def _convert_series(values: object) -> RawColumn:
    """Convert a pandas or Polars column, an object with the array interface, or an iterable."""
    if nwd.is_pandas_series(values) or nwd.is_pandas_index(values):
        return convert_pandas_array(values.array)
    if nwd.is_polars_series(values):
        return convert_polars_series(values)
    pandas = nwd.get_pandas()
    if pandas is not None and isinstance(values, pandas.api.extensions.ExtensionArray):
        return convert_pandas_array(values)
    if hasattr(values, "__array__"):
        return convert_numpy_column(np.asarray(values))
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"expected one value per row, got {values!r:.60}")
    return list(values)
