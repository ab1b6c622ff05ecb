"""Static types of the tables and columns that users pass."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from quickwood.data.raw_column import RawColumn
from quickwood.data.raw_table import LazyTable, RawTable

if TYPE_CHECKING:
    import polars as pl


class SupportsArray(Protocol):
    """An object that converts to NumPy: an array, or a pandas or Polars data frame or series."""

    def __array__(self) -> np.ndarray: ...


class SupportsArrowStream(Protocol):
    """An object with the Arrow C stream interface, such as an Arrow table or a DuckDB relation."""

    def __arrow_c_stream__(self) -> object: ...


class SupportsToTable(Protocol):
    """A `pyarrow.dataset` dataset or scanner."""

    def to_table(self) -> object: ...


class SupportsCsr(Protocol):
    """A SciPy sparse matrix or array in any format."""

    def tocsr(self) -> object: ...


type TableLike = (
    SupportsArray
    | SupportsArrowStream
    | SupportsToTable
    | SupportsCsr
    | pl.LazyFrame
    | Mapping[Any, object]
    | Sequence[object]
    | str
    | os.PathLike[str]
    | RawTable
    | LazyTable
)
"""Any table: an array, a sparse matrix, a data frame, a dict of columns, a list of rows, a path."""

type ColumnLike = RawColumn | SupportsArray | Iterable[object]
"""One value per row: a list, a 1-D or one-column array, a series or any other iterable."""
