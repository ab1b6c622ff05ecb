"""Conversion and validation of several targets: a table of numbers, or of binary labels."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import cast

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.limits import MAX_CLASSES
from quickwood.core.matrix import is_sparse
from quickwood.data.columns import ColumnName
from quickwood.data.conversion import to_raw_table
from quickwood.data.errors import prefix_errors
from quickwood.data.input_types import ColumnLike, TableLike
from quickwood.data.raw_column import RawColumn
from quickwood.data.raw_table import RawTable
from quickwood.data.targets import (
    LabelEncoder,
    fit_label_encoder,
    read_binary_target,
    read_numeric_target,
    split_target,
)

type TargetLike = ColumnLike | TableLike | ColumnName | Sequence[str]
type TargetNames = tuple[ColumnName, ...]  # strings, or else indices; empty for one target


def split_targets(data: TableLike, y: TargetLike | None) -> tuple[RawTable, RawColumn | RawTable]:
    """Like `split_target`, but `y` may have or name several columns, which gives a table."""
    raw_table = to_raw_table(data)
    if names := find_target_columns(raw_table, y):
        if len(names) == 1:
            return split_target(raw_table, names[0])
        if len({raw_table.get_column_index(name) for name in names}) < len(names):
            raise InputError(f"y names a column more than once, got {names}")
        return raw_table.drop(names), raw_table.select(names)
    if not _has_several_columns(y):
        return split_target(raw_table, y)
    with prefix_errors("y"):
        targets = to_raw_table(cast(TableLike, y), keep_all_rows=True)
        if len(targets.names) > MAX_CLASSES:
            raise InputError(f"got {len(targets.names):,} columns; the limit is {MAX_CLASSES:,}")
        if targets.row_count != raw_table.row_count:
            raise InputError(f"got {targets.row_count:,} rows for {raw_table.row_count:,} rows")
    if is_sparse(targets.matrix):
        targets = to_raw_table(targets.matrix.toarray(order="F"))
    return raw_table, targets


def find_target_columns(raw_table: RawTable, y: object) -> list[str]:
    """Return `y` if it is a list of column names, as opposed to one class label for each row."""
    if not isinstance(y, list | tuple) or not all(isinstance(value, str) for value in y):
        return []
    if len(y) != raw_table.row_count:
        return list(y) if any(name in raw_table for name in y[:MAX_CLASSES]) else []
    return list(y) if all(name in raw_table for name in y) and len(set(y)) == len(y) else []


def _has_several_columns(y: object) -> bool:
    if isinstance(y, RawTable | Mapping):
        return len(y.names if isinstance(y, RawTable) else y) > 1
    if isinstance(y, list | tuple):
        return bool(y) and isinstance(y[0], list | tuple | np.ndarray) and np.size(y[0]) > 1
    shape = getattr(y, "shape", None)
    if shape is None and hasattr(y, "__array__"):
        shape = np.asarray(y).shape
    return shape is not None and len(shape) == 2 and shape[1] > 1


def get_target_names(y: RawColumn | RawTable) -> TargetNames:
    """Return the names of a result of `split_targets`."""
    if not isinstance(y, RawTable):
        return ()
    has_strings = all(isinstance(name, str) for name in y.names)
    return tuple(y.names if has_strings else range(len(y.names)))


def read_target_matrix(
    y: RawColumn | RawTable, names: TargetNames, *, is_binary: bool
) -> np.ndarray:
    """Return `y` as numbers, or as 0 and 1, of shape (row_count, len(names)).

    Columns are matched by name if `y` has any of `names`, and otherwise by index.
    """
    if isinstance(y, RawTable) and any(isinstance(name, str) and name in y for name in names):
        with prefix_errors("y"):
            y = y.select(names)
    require_target_count(y, len(names))
    assert isinstance(y, RawTable)
    read_column = read_binary_target if is_binary else read_numeric_target
    matrix = np.empty((y.row_count, len(names)), np.int32 if is_binary else np.float64)
    for index, name in enumerate(y.names):
        with prefix_errors(f"column {name!r} of y"):
            matrix[:, index] = read_column(y.get_column(index))
    return matrix


def require_target_count(y: RawColumn | RawTable, expected_count: int) -> None:
    """Raise `InputError` unless a result of `split_targets` has `expected_count` columns."""
    column_count = len(get_target_names(y)) or 1
    if column_count != expected_count:
        raise InputError(
            f"y must have one column for each of the model's targets, {expected_count}, "
            f"got {column_count}"
        )


def fit_indicator_encoder(y: RawTable) -> LabelEncoder:
    """Return the negative and the positive label that all columns of `y` share, or else 0 and 1."""
    with suppress(InputError, TypeError):  # `read_target_matrix` reports invalid labels
        columns = map(y.get_column, range(len(y.names)))
        classes = np.unique(
            np.concatenate([fit_label_encoder(item)[0].classes for item in columns])
        )
        if read_binary_target(classes).tolist() == [0, 1]:
            return LabelEncoder(classes)
    return LabelEncoder(np.arange(2))
