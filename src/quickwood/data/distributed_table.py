"""A table whose columns are stored on different workers."""

from collections.abc import Callable, Iterable, Sequence
from operator import methodcaller
from typing import Any, override

from quickwood.collective import ObjectRef
from quickwood.core.execution import ExecutionContext
from quickwood.data.columns import Column, ColumnName, RowSelector
from quickwood.data.table import Table


class DistributedTable(Table):
    """A `Table` of column references. Each access fetches the data again, without caching."""

    def __init__(
        self,
        column_refs: dict[ColumnName, ObjectRef[Column]],
        row_count: int,
        context: ExecutionContext,
    ) -> None:
        super().__init__(None, row_count)
        self.communicator = context.communicator
        self._column_refs = column_refs
        self._context = context.with_thread_count(1)

    @property
    @override
    def names(self) -> Sequence[ColumnName]:
        return list(self._column_refs)

    @property
    @override
    def columns(self) -> dict[ColumnName, Column]:
        return self.take_rows(slice(None)).columns

    @override
    def __getitem__(self, name: ColumnName) -> Any:
        return self.select([name]).columns[name]

    @override
    def take_rows(self, rows: RowSelector) -> Table:
        column_refs = list(self._column_refs.values())
        columns = self.communicator.call_remote(column_refs, methodcaller("take_rows", rows))
        return Table(dict(zip(self.names, columns, strict=True)), self._count_selected_rows(rows))

    @override
    def take_distributed_rows(self, rows: RowSelector) -> Table:
        column_refs = self.map_columns(
            lambda _, column: self.communicator.put_object(column.take_rows(rows))
        )
        return DistributedTable(column_refs, self._count_selected_rows(rows), self._context)

    @override
    def select(self, names: Iterable[ColumnName]) -> Table:
        column_refs = {name: self._column_refs[name] for name in names}
        return DistributedTable(column_refs, self.row_count, self._context)

    @override
    def with_column(self, name: ColumnName, column: Column) -> Table:
        column_refs = self._column_refs | {name: ObjectRef(column)}
        return DistributedTable(column_refs, self.row_count, self._context)

    @override
    def map_columns[T](self, function: Callable[[ColumnName, Any], T]) -> dict[ColumnName, T]:
        name_by_ref = {ref: name for name, ref in self._column_refs.items()}
        results = self._context.map_workers(
            lambda ref: function(name_by_ref[ref], ref.value), name_by_ref
        )
        return dict(zip(self.names, results, strict=True))


def create_table(
    column_refs: dict[ColumnName, ObjectRef[Column]], row_count: int, context: ExecutionContext
) -> Table:
    """Create a `DistributedTable`, or an ordinary `Table` if there is only one worker."""
    if context.communicator.worker_count == 1:
        return Table({name: ref.value for name, ref in column_refs.items()}, row_count)
    return DistributedTable(column_refs, row_count, context)
