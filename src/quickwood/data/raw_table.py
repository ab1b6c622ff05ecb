"""Raw tables: the common interface of all input, with columns converted on access."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext
from quickwood.core.limits import MAX_COLUMNS, MAX_ROWS
from quickwood.data.columns import ColumnName, RowSelector
from quickwood.data.raw_column import RawColumn, take_rows
from quickwood.data.table import NumericMatrix

MAX_FAST_PATH_ROWS = 256
"""Up to this many rows, copying a data frame to one array is faster than converting each column."""

_SUGGESTION_MIN_SIMILARITY = 0.8
_MAX_NAMES_IN_MESSAGE = 12


def validate_shape(row_count: int, column_count: int = 0) -> None:
    """Raise `InputError` if a table exceeds MAX_ROWS or MAX_COLUMNS."""
    if row_count > MAX_ROWS or column_count > MAX_COLUMNS:
        actual = f"{row_count:,} rows" if row_count > MAX_ROWS else f"{column_count:,} columns"
        raise InputError(
            f"a table may have {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns at most, got {actual}"
        )


class RawTable:
    """Named columns whose types have not been inferred yet. Every model accepts one as input.

    A column is looked up by its exact name, or else by a unique name that differs only in letter
    case, or in spaces for underscores.

    Parameters
    ----------
    names : sequence of str or int
        The column names, or `range(column_count)` for input without names.
    row_count : int
    get_column : callable
        Returns the `RawColumn` at a column index.
    has_names : bool, default=True
        False if `names` are only positions, as for a NumPy array.
    matrix : ndarray or sparse matrix of shape (row_count, column_count), default=None
        The input itself, if it is one numeric matrix.
    to_array : callable, default=None
        Copies all columns to one 2-D array, and may raise if they are not numeric. Set only if that
        is faster than converting each column.
    has_text_columns : bool, default=False
        Whether any column is unparsed text from a file.
    take_matrix_rows : callable, default=None
        Implements `take_rows` for a table with a `matrix`, so that the result has one too.
    """

    has_feature_indices = False
    """Whether the columns are numbered as in a libsvm file, which may start at 0 or at 1."""

    def __init__(
        self,
        names: Sequence[ColumnName],
        row_count: int,
        get_column: Callable[[int], RawColumn],
        has_names: bool = True,
        matrix: NumericMatrix | None = None,
        to_array: Callable[[], np.ndarray] | None = None,
        has_text_columns: bool = False,
        take_matrix_rows: Callable[[RowSelector], "RawTable"] | None = None,
    ) -> None:
        validate_shape(row_count, len(names))
        self.names = names
        self.row_count = row_count
        self.get_column = get_column
        self.has_names = has_names
        self.matrix: Any = matrix
        self.to_array = to_array
        self.has_text_columns = has_text_columns
        self.take_matrix_rows = take_matrix_rows

    @classmethod
    def from_columns(cls, columns: Mapping[ColumnName, RawColumn], row_count: int) -> "RawTable":
        """Create a table from raw columns that each have `row_count` values."""
        return cls(list(columns), row_count, list(columns.values()).__getitem__)

    def __len__(self) -> int:
        return self.row_count

    def __contains__(self, name: ColumnName) -> bool:
        return self.find_column_index(name) is not None

    def __getitem__(self, name: ColumnName) -> RawColumn:
        return self.get_column(self.get_column_index(name))

    def find_column_index(self, name: ColumnName) -> int | None:
        """Return the index of the column that matches `name`, or None."""
        index = self._index_by_name.get(name)
        return self._index_by_normalized_name.get(_normalize_name(name)) if index is None else index

    def get_column_index(self, name: ColumnName) -> int:
        """Return the index of the column that matches `name`, or raise `InputError`."""
        index = self.find_column_index(name)
        if index is None:
            raise InputError(f"there is no column {name!r}; {self._suggest_names(name)}")
        return index

    def require_columns(self, names: Iterable[ColumnName]) -> None:
        """Raise `InputError` for the first of `names` that matches no column."""
        for name in names:
            if name not in self:  # a subclass may have columns that have no index
                self.get_column_index(name)

    def select(self, names: Iterable[ColumnName]) -> "RawTable":
        """Return the matching columns, in the order and with the spelling of `names`."""
        names = list(names)
        source_indices = [self.get_column_index(name) for name in names]
        return RawTable(
            names,
            self.row_count,
            lambda index: self.get_column(source_indices[index]),
            has_text_columns=self.has_text_columns,
        )

    def drop(self, names: Iterable[ColumnName]) -> "RawTable":
        """Return the table without the matching columns. Unmatched names are ignored."""
        dropped_indices = {self.find_column_index(name) for name in names} - {None}
        if not dropped_indices:
            return self
        return self.select(
            name for index, name in enumerate(self.names) if index not in dropped_indices
        )

    def take_rows(self, rows: RowSelector) -> "RawTable":
        """Return the rows selected by indices, a boolean mask or a slice."""
        if self.take_matrix_rows is not None:
            return self.take_matrix_rows(rows)
        row_indices = np.arange(self.row_count)[rows]
        return RawTable(
            self.names,
            len(row_indices),
            lambda index: take_rows(self.get_column(index), row_indices),
            self.has_names,
        )

    def with_exact_names(self, names: Iterable[ColumnName]) -> "RawTable":
        """Return the table with each matching column renamed to its spelling in `names`."""
        name_by_index = {self.get_column_index(name): name for name in names}
        return RawTable(
            [name_by_index.get(index, name) for index, name in enumerate(self.names)],
            self.row_count,
            self.get_column,
            self.has_names,
            self.matrix,
            take_matrix_rows=self.take_matrix_rows,
        )

    def keep_non_data_rows(self) -> "RawTable":
        """Return the table with a file's blank rows and totals row as ordinary rows."""
        return self

    def drop_non_data_rows(self) -> "RawTable":
        """Return the table without a file's blank rows and totals row. Others are unchanged."""
        return self

    def with_column_count(
        self, column_count: int, has_feature_indices: bool | None = None
    ) -> "RawTable":
        """Resize a table whose format does not record its width (libsvm). Others are unchanged."""
        return self

    def with_column(self, name: ColumnName, column: RawColumn) -> "RawTable":
        """Return the table with `column` appended, and without any column that matches `name`."""
        others = self.drop([name])
        new_index = len(others.names)
        return RawTable(
            [*others.names, name],
            self.row_count,
            lambda index: column if index == new_index else others.get_column(index),
        )

    @cached_property
    def _index_by_name(self) -> dict[ColumnName, int]:
        index_by_name = {name: index for index, name in enumerate(self.names)}
        if len(index_by_name) < len(self.names):
            duplicate_name, _ = Counter(self.names).most_common(1)[0]
            raise InputError(f"more than one column is named {duplicate_name!r}")
        return index_by_name

    @cached_property
    def _index_by_normalized_name(self) -> dict[str, int]:
        """The column index by normalized name, without names that several columns share."""
        normalized_names = [_normalize_name(name) for name in self.names]
        counts = Counter(normalized_names)
        return {name: index for index, name in enumerate(normalized_names) if counts[name] == 1}

    def _suggest_names(self, unknown_name: ColumnName) -> str:
        """Format the most similar column name, or else the first names, for an error message."""
        names = [str(name) for name in self.names]
        if matches := get_close_matches(str(unknown_name), names, 1, _SUGGESTION_MIN_SIMILARITY):
            return f"the closest is {matches[0]!r}"
        ellipsis = ", ..." if len(names) > _MAX_NAMES_IN_MESSAGE else ""
        return f"the columns are {', '.join(names[:_MAX_NAMES_IN_MESSAGE])}{ellipsis}"


@dataclass(frozen=True)
class LazyTable:
    """A table that is loaded by the workers of a fit, instead of being sent to them."""

    load: Callable[[ExecutionContext], RawTable]


def _normalize_name(name: ColumnName) -> str:
    """Fold letter case and Unicode composition, and replace spaces by underscores."""
    return "_".join(unicodedata.normalize("NFC", str(name)).casefold().split())


def to_column_name(label: object) -> ColumnName:
    """Convert a column label or dict key: integers stay integers, and others become strings."""
    return int(label) if isinstance(label, int | np.integer) else str(label)


def to_column_names(labels: list[Any]) -> list[ColumnName]:
    """Apply `to_column_name` to each label, without a copy if all are strings."""
    return labels if set(map(type, labels)) == {str} else list(map(to_column_name, labels))
