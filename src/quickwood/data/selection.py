"""Resolution of parameters that select columns by name, by index or with a boolean mask."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data.columns import ColumnName
from quickwood.data.errors import prefix_errors
from quickwood.data.raw_table import RawTable

type ColumnSelection = ColumnName | Iterable[ColumnName] | None
"""No column, one name or index, several names or indices, or one boolean per column."""


def to_name_list(selection: ColumnSelection) -> list[Any]:
    """Normalize None, a single name or an iterable to a list."""
    if selection is None:
        return []
    return [selection] if isinstance(selection, str | int) else list(selection)


def resolve_column_name(name: ColumnName, candidates: Iterable[ColumnName]) -> ColumnName:
    """Return the candidate that `name` matches, by the lookup rules of `RawTable`."""
    if not isinstance(name, str | int | np.integer):
        raise InputError(f"expected the name of one column, got {name!r:.60}")
    empty_table = RawTable.from_columns({candidate: [] for candidate in candidates}, 0)
    return empty_table.names[empty_table.get_column_index(name)]


def resolve_column_selection(
    raw_table: RawTable, selection: ColumnSelection, parameter_name: str
) -> list[ColumnName]:
    """Return the names of the selected columns. Errors cite `parameter_name`."""
    entries = to_name_list(selection)
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        if len(entries) != len(raw_table.names):
            raise InputError(
                f"a {parameter_name} mask needs one flag for each of the {len(raw_table.names)} "
                f"columns, got {len(entries)}"
            )
        return [name for name, flag in zip(raw_table.names, entries, strict=True) if flag]
    with prefix_errors(parameter_name):
        return [raw_table.names[_resolve_column_index(raw_table, entry)] for entry in entries]


def _resolve_column_index(raw_table: RawTable, entry: ColumnName) -> int:
    """Treat an integer as a column name if that column exists, and otherwise as an index."""
    is_index = isinstance(entry, int | np.integer) and 0 <= entry < len(raw_table.names)
    if is_index and entry not in raw_table:
        return int(entry)
    return raw_table.get_column_index(entry)
