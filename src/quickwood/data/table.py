"""A table of typed columns."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from quickwood.collective import LOCAL_COMMUNICATOR
from quickwood.core.matrix import SparseMatrix, to_host
from quickwood.data.columns import Column, ColumnName, NumericColumn, RowSelector

type NumericMatrix = np.ndarray | SparseMatrix


class Table:
    """Typed columns by name, in schema order.

    Parameters
    ----------
    columns : dict of ColumnName to Column, or None
        None if the table is backed by `matrix`.
    row_count : int
    matrix : ndarray, CSR or CSC matrix of shape (row_count, column_count), default=None
        The float32 or float64 values, if the input was one numeric matrix. `columns` are then views
        created on first access. A sparse table has no `columns`.
    names : sequence of ColumnName, default=None
        The names of the columns of `matrix`.
    """

    communicator = LOCAL_COMMUNICATOR

    def __init__(
        self,
        columns: dict[ColumnName, Column] | None,
        row_count: int,
        matrix: NumericMatrix | None = None,
        names: Sequence[ColumnName] | None = None,
    ) -> None:
        self._columns = columns
        self._names = names
        self.row_count = row_count
        self.matrix: Any = matrix

    @property
    def names(self) -> Sequence[ColumnName]:
        return list(self.columns) if self._names is None else self._names

    @property
    def columns(self) -> dict[ColumnName, Column]:
        if self._columns is None:
            matrix = to_host(self.matrix)
            if not isinstance(matrix, np.ndarray) or self._names is None:
                raise TypeError("a sparse Table has no columns; use Table.matrix")
            self._columns = dict(zip(self._names, map(NumericColumn, matrix.T), strict=True))
        return self._columns

    def __getitem__(self, name: ColumnName) -> Any:
        """Return a `Column`. Its class depends on the schema, so it is not known statically."""
        return self.columns[name]

    def take_rows(self, rows: RowSelector) -> "Table":
        """Return the selected rows as a table in this process."""
        if self.matrix is not None:
            matrix = self.matrix[rows]
            return Table(None, matrix.shape[0], matrix, self._names)
        columns = {name: column.take_rows(rows) for name, column in self.columns.items()}
        return Table(columns, self._count_selected_rows(rows))

    def take_distributed_rows(self, rows: RowSelector) -> "Table":
        """Return the selected rows, leaving each column on the worker that stores it."""
        return self.take_rows(rows)

    def select(self, names: Iterable[ColumnName]) -> "Table":
        """Return the named columns, in the given order."""
        return Table({name: self[name] for name in names}, self.row_count)

    def with_column(self, name: ColumnName, column: Column) -> "Table":
        """Return a table with `column` added, or replacing the column of the same name."""
        return Table(self.columns | {name: column}, self.row_count)

    def map_columns[T](self, function: Callable[[ColumnName, Any], T]) -> dict[ColumnName, T]:
        """Call `function(name, column)` for each column, on the worker that stores it."""
        return {name: function(name, column) for name, column in self.columns.items()}

    def _count_selected_rows(self, rows: RowSelector) -> int:
        return len(np.empty(self.row_count, bool)[rows])
