"""The schema of a model's input: the names and types of its columns."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from quickwood.collective import ObjectRef
from quickwood.core.errors import InputError
from quickwood.core.execution import SERIAL_CONTEXT, ExecutionContext
from quickwood.core.limits import MAX_COLUMNS
from quickwood.core.matrix import is_sparse, to_float_array
from quickwood.core.spilling import spill_if_needed
from quickwood.data.arrow import pa
from quickwood.data.column_checks import (
    MIN_REPORTED_UNSEEN_ROWS,
    ColumnOrderValidator,
    ValueRange,
    estimate_value_range,
    warn_if_all_unseen,
)
from quickwood.data.column_types import (
    DEFAULT_NUMERIC_TYPE,
    CategoricalType,
    ColumnType,
    MultiCategoricalType,
    NumericType,
)
from quickwood.data.columns import Column, ColumnName
from quickwood.data.conversion import to_raw_table
from quickwood.data.distributed_table import create_table
from quickwood.data.errors import prefix_errors
from quickwood.data.imported_input import decode_category_codes, densify_sparse_table
from quickwood.data.imported_types import NamedCategoricalType
from quickwood.data.input_types import TableLike
from quickwood.data.parsing.numbers import is_exact_as_float
from quickwood.data.raw_column import NUMERIC_DTYPE_KINDS
from quickwood.data.raw_table import RawTable
from quickwood.data.selection import ColumnSelection, resolve_column_selection
from quickwood.data.table import NumericMatrix, Table
from quickwood.data.type_inference import ColumnRole, infer_column_type
from quickwood.data.vocabulary import Vocabulary
from quickwood.serialization import register_record, require_valid

_MIN_PARALLEL_ROWS = 50_000
_TEXT_PARSING_COST = 25  # per row, relative to converting a typed column


@register_record("schema")
@dataclass(frozen=True)
class Schema:
    """The columns that a model reads.

    Columns are matched by name if both the training table and the new table have names, and
    otherwise by position.

    Attributes
    ----------
    column_types : dict of ColumnName to ColumnType
        Empty if the training table was one numeric matrix, which may have millions of columns.
    column_count : int
    has_names : bool
        Whether the training table had column names.
    value_ranges : dict of ColumnName to (float, float), default={}
        The approximate training range of named numeric columns, to check unnamed input against.
    has_feature_indices : bool, default=None
        Whether the training table was a libsvm file. None in format 1.
    sparse_fill_value : float, default=None
        If set, sparse input is made dense, with this value where no entry is stored. An imported
        model may need that.
    """

    column_types: dict[ColumnName, ColumnType]
    column_count: int
    has_names: bool
    value_ranges: dict[ColumnName, ValueRange] = field(default_factory=dict, compare=False)
    has_feature_indices: bool | None = field(default=None, compare=False)
    sparse_fill_value: float | None = field(default=None, compare=False)

    def validate_fields(self) -> None:
        require_valid(
            0 <= self.column_count <= MAX_COLUMNS,
            f"the schema's column count {self.column_count} is out of range",
        )
        if self.has_names:
            require_valid(
                len(self.column_types) == self.column_count,
                f"the schema has {len(self.column_types)} types for {self.column_count} columns",
            )
        else:
            require_valid(
                all(name in range(self.column_count) for name in self.column_types),
                f"a column index of the schema is out of range for {self.column_count} columns",
            )

    @cached_property
    def names(self) -> Sequence[ColumnName]:
        return list(self.column_types) if self.column_types else range(self.column_count)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether every column is numeric with no origin, so that a matrix needs no conversion."""
        return len(self.names) == self.column_count and all(
            isinstance(column_type, NumericType) and not column_type.origin
            for column_type in self.column_types.values()
        )

    @cached_property
    def _accepts_matrix(self) -> bool:
        """Whether a numeric matrix needs neither conversion nor a check of each column's unit."""
        return self.is_numeric and all(self[name].unit_symbol != "%" for name in self.column_types)

    @cached_property
    def _has_source_codes(self) -> bool:
        return any(isinstance(item, NamedCategoricalType) for item in self.column_types.values())

    @cached_property
    def _order_validator(self) -> ColumnOrderValidator:
        return ColumnOrderValidator(self.column_types, self.value_ranges)

    def __getitem__(self, name: ColumnName) -> Any:
        """Return a `ColumnType`. Its class depends on the data, so it is not known statically."""
        return self.column_types[name] if self.column_types else DEFAULT_NUMERIC_TYPE

    def get_vocabulary(self, name: ColumnName) -> Vocabulary:
        """Return the vocabulary of a categorical or multi-categorical column."""
        column_type = self[name]
        if not isinstance(column_type, CategoricalType | MultiCategoricalType):
            raise TypeError(f"column {name!r} has type {column_type}, which has no vocabulary")
        return column_type.vocabulary

    def describe(self) -> dict[ColumnName, str]:
        """Return a printable type for each column, or one entry for all columns of a matrix."""
        descriptions = {name: str(column_type) for name, column_type in self.column_types.items()}
        return descriptions or {f"0 to {self.column_count - 1}": "number"}

    def select(self, names: Iterable[ColumnName]) -> "Schema":
        """Return a schema of the named columns, which are then always matched by name."""
        column_types = {name: self[name] for name in names}
        ranges = {
            name: self.value_ranges[name] for name in column_types if name in self.value_ranges
        }
        return Schema(column_types, len(column_types), True, ranges)

    def drop(self, names: Iterable[ColumnName | None]) -> "Schema":
        """Return the schema without the named columns. Unknown names are ignored."""
        dropped_names = set(names)
        return self.select(name for name in self.names if name not in dropped_names)

    def with_column_type(self, name: ColumnName, column_type: ColumnType) -> "Schema":
        """Return the schema with one type replaced, for example to extend its vocabulary."""
        return replace(self, column_types={**self.column_types, name: column_type})

    def with_new_categories(
        self, data: TableLike, names: Iterable[ColumnName] | None = None
    ) -> "Schema":
        """Add the unseen categories in `data` to the vocabularies of `names` (default: all).

        Existing codes are unchanged.
        """
        raw_table = self._align_columns(to_raw_table(data))
        column_types = dict(self.column_types)
        for name in self.column_types if names is None else names:
            column_type = column_types[name]
            if isinstance(column_type, CategoricalType | MultiCategoricalType):
                with prefix_errors(f"column {name!r}"):
                    column_types[name] = column_type.with_values(raw_table[name])
        return replace(self, column_types=column_types)

    def create_empty_table(self) -> Table:
        """Return a table with no rows, on which the features of a loaded model are validated."""
        return Table({name: self[name].convert_column([]) for name in self.names}, 0)

    def is_compatible_array(self, data: object) -> TypeGuard[np.ndarray]:
        """Return whether `data` is a numeric array that needs no validation or column matching."""
        return (
            type(data) is np.ndarray
            and self._accepts_matrix
            and data.shape[1:] == (self.column_count,)
            and data.dtype.kind in NUMERIC_DTYPE_KINDS
            and not (self.value_ranges and self._order_validator.has_distant_values(data))
        )

    def convert_table(self, data: TableLike, context: ExecutionContext = SERIAL_CONTEXT) -> Table:
        """Convert the schema's columns of `data` to their training types, ignoring any others."""
        if self.is_compatible_array(data):
            return Table(None, len(data), to_float_array(data), self.names)
        raw_table = self._align_columns(to_raw_table(data, keep_all_rows=True))
        names = self.names
        row_count = raw_table.row_count
        matrix = _try_get_matrix(raw_table, names) if self._accepts_matrix else None
        if self.has_names and not raw_table.has_names:
            self._order_validator.validate(raw_table, matrix)
        if matrix is not None:
            return Table(None, row_count, to_float_array(matrix), names)
        source_indices = (
            range(self.column_count)
            if names == raw_table.names
            else list(map(raw_table.get_column_index, names))
        )

        def convert_column(index: int) -> Column:
            name = names[index]
            try:
                raw_column = raw_table.get_column(source_indices[index])
                column = self[name].convert_column(raw_column)
            except Exception:
                # Entered only on failure, because it costs more than converting a short column.
                with prefix_errors(f"column {name!r}"):
                    raise
            if row_count >= MIN_REPORTED_UNSEEN_ROWS:
                warn_if_all_unseen(name, self[name], raw_column, column)
            return column

        indices = range(len(names))
        if row_count < _MIN_PARALLEL_ROWS:
            columns = _limit_threads(raw_table, context).map_threads(convert_column, indices)
            return Table(dict(zip(names, columns, strict=True)), row_count)
        column_refs = context.map_workers(
            lambda index: _store_column(convert_column(index), context), indices
        )
        return create_table(dict(zip(names, column_refs, strict=True)), row_count, context)

    def _align_columns(self, raw_table: RawTable) -> RawTable:
        """Give the columns the schema's names if they are matched by position."""
        if raw_table.has_names and self.has_names:
            return raw_table
        raw_table = raw_table.with_column_count(self.column_count, self.has_feature_indices)
        if len(raw_table.names) != self.column_count:
            # scikit-learn's estimator checks match this wording.
            raise InputError(
                f"X has {len(raw_table.names)} features, but Quickwood is expecting "
                f"{self.column_count} features as input"
            )
        if raw_table.has_names and _is_permuted_range(raw_table.names):
            return raw_table  # a data frame made from an array, and then reordered
        if self.sparse_fill_value is not None and is_sparse(raw_table.matrix):
            raw_table = densify_sparse_table(raw_table.matrix, self.sparse_fill_value)
        if self._has_source_codes and not raw_table.has_names:
            raw_table = decode_category_codes(raw_table, self.column_types)
        return RawTable(
            self.names if self.has_names else range(self.column_count),
            raw_table.row_count,
            raw_table.get_column,
            raw_table.has_names,
            raw_table.matrix,
            raw_table.to_array,
        )


class ContentSelection(NamedTuple):
    """The columns that the user declared as free text and as embeddings. Others are detected."""

    text_features: ColumnSelection = None
    embedding_features: ColumnSelection = None


def infer_schema(
    data: TableLike,
    categorical_features: ColumnSelection = None,
    id_columns: Iterable[ColumnName | None] = (),
    time_columns: Iterable[ColumnName | None] = (),
    context: ExecutionContext = SERIAL_CONTEXT,
    content: ContentSelection | None = None,
) -> tuple[Schema, Table]:
    """Infer the type of each training column, and convert the table.

    Parameters
    ----------
    data : TableLike
    categorical_features : column names, column indices or a boolean mask, default=None
        Columns that are categorical even if they contain numbers.
    id_columns, time_columns : iterable of column names, default=()
        Columns that are read as ids or as times whatever they contain. The schema uses the spelling
        given here. None entries are ignored.
    context : ExecutionContext, default=SERIAL_CONTEXT
        The workers and threads, among which the columns are divided.
    content : ContentSelection, default=None
        If None, no column is free text or an embedding.
    """
    raw_table = to_raw_table(data)
    _validate_not_empty(raw_table)
    roles: dict[ColumnName, ColumnRole] = {name: "id" for name in id_columns if name is not None}
    roles |= {name: "time" for name in time_columns if name is not None}
    if roles:
        raw_table = raw_table.with_exact_names(roles)
    for name in resolve_column_selection(raw_table, categorical_features, "categorical_features"):
        roles.setdefault(name, "category")
    if content is not None:
        _add_content_roles(roles, raw_table, content)

    names = raw_table.names
    row_count = raw_table.row_count
    matrix = raw_table.matrix
    if matrix is not None and not roles and (is_sparse(matrix) or is_exact_as_float(matrix)):
        table = Table(None, row_count, to_float_array(matrix), range(len(names)))
        return Schema({}, len(names), False, {}, raw_table.has_feature_indices), table

    def infer_and_store_column(
        name: ColumnName,
    ) -> tuple[ColumnType, ValueRange | None, ObjectRef[Column]]:
        with prefix_errors(f"column {name!r}"):
            column_type, column = infer_column_type(
                name, raw_table[name], roles.get(name), content is not None
            )
        value_range = estimate_value_range(column) if raw_table.has_names else None
        return column_type, value_range, _store_column(column, context)

    results = _limit_threads(raw_table, context).map_workers(infer_and_store_column, names)
    column_types, ranges, column_refs = zip(*results, strict=True)
    value_ranges = {name: bounds for name, bounds in zip(names, ranges, strict=True) if bounds}
    if row_count >= _MIN_PARALLEL_ROWS:
        pa.default_memory_pool().release_unused()  # training does not allocate from Arrow's pool
    schema = Schema(
        dict(zip(names, column_types, strict=True)),
        len(names),
        raw_table.has_names,
        value_ranges,
        raw_table.has_feature_indices,
    )
    return schema, create_table(dict(zip(names, column_refs, strict=True)), row_count, context)


def _add_content_roles(
    roles: dict[ColumnName, ColumnRole], raw_table: RawTable, content: ContentSelection
) -> None:
    content_roles: tuple[ColumnRole, ...] = ("text", "embedding")
    for role, selection in zip(content_roles, content, strict=True):
        for name in resolve_column_selection(raw_table, selection, f"{role}_features"):
            if roles.setdefault(name, role) != role:
                raise InputError(
                    f"{role}_features names {name!r}, which is already declared as {roles[name]}"
                )


def _is_permuted_range(names: Sequence[ColumnName]) -> bool:
    """Return whether `names` are the integers 0, 1, 2, ... in another order."""
    return 0 in names and set(names) == set(range(len(names))) and list(names) != sorted(names)


def _try_get_matrix(raw_table: RawTable, names: Sequence[ColumnName]) -> NumericMatrix | None:
    """Return the table as one numeric matrix, if it is one or has a fast conversion to one."""
    if raw_table.to_array and raw_table.names == names:
        # Each library raises its own errors. The per-column path then reports the cause.
        with suppress(Exception):
            array = raw_table.to_array()
            return array if array.dtype.kind in NUMERIC_DTYPE_KINDS and array.ndim == 2 else None
    return raw_table.matrix


def _store_column(column: Column, context: ExecutionContext) -> ObjectRef:
    """Put a column in this worker's object store, spilling it to disk if memory is low."""
    spilled_arrays: dict[str, Any] = {
        name: spill_if_needed(value)
        for name, value in vars(column).items()
        # Spilling a view of the caller's array would free no memory.
        if isinstance(value, np.ndarray) and not isinstance(value.base, np.ndarray)
    }
    return context.communicator.put_object(replace(column, **spilled_arrays))


def _validate_not_empty(raw_table: RawTable) -> None:
    # scikit-learn's estimator checks match the wording from "0 sample(s)" onward.
    shape = (raw_table.row_count, len(raw_table.names))
    suffix = f"(shape={shape}) while a minimum of 1 is required."
    if not raw_table.row_count:
        raise InputError(f"there are no rows to learn from: found 0 sample(s) {suffix}")
    if not raw_table.names:
        raise InputError(f"there are no columns to learn from: found 0 feature(s) {suffix}")


def _limit_threads(raw_table: RawTable, context: ExecutionContext) -> ExecutionContext:
    """Return `context`, with one thread if `raw_table` is too small to amortize thread start-up."""
    cost = raw_table.row_count * (_TEXT_PARSING_COST if raw_table.has_text_columns else 1)
    return context if cost >= _MIN_PARALLEL_ROWS else context.with_thread_count(1)
