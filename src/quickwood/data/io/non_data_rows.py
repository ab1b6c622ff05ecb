"""Rows of a text file or spreadsheet that are not observations: blank rows and a totals row.

Readers only mark them. Training and evaluation drop them, and prediction scores every row.
"""

import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import IntEnum
from typing import override

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data.arrow import ArrowArray, ArrowTable, pa, pc, to_numpy
from quickwood.data.columns import ColumnName
from quickwood.data.parsing.numbers import read_numbers
from quickwood.data.parsing.text import mask_cells, match_regex
from quickwood.data.raw_column import TextColumn, TextFormat, take_rows, to_arrow
from quickwood.data.raw_table import RawTable

ROW_KIND_COLUMN = "\0row kind"
"""The column of `RowKind` values. A batch in which every row is data does not have it."""

_TOTAL_LABEL_PATTERN = re.compile(
    r"\s*((grand )?totals?|sum|summe|gesamt|totale|합계|총계|合計|合计|总计):?\s*", re.IGNORECASE
)
_MIN_FRACTION_OF_SUM = 0.99  # the cells may be rounded
_MIN_OUTLIER_RATIO = 10


class RowKind(IntEnum):
    DATA = 0
    BLANK = 1
    TOTALS = 2


class FileTable(RawTable):
    """Every row of a file in which some rows are not data."""

    def __init__(self, table: RawTable, row_kinds: np.ndarray) -> None:
        super().__init__(
            table.names, table.row_count, table.get_column, has_text_columns=table.has_text_columns
        )
        self._all_rows = table
        self._row_kinds = row_kinds

    @classmethod
    def from_marked_table(cls, table: RawTable) -> "FileTable":
        row_kinds = to_numpy(to_arrow(table[ROW_KIND_COLUMN]).fill_null(RowKind.DATA.value))
        return cls(table.drop([ROW_KIND_COLUMN]), row_kinds)

    @override
    def select(self, names: Iterable[ColumnName]) -> RawTable:
        return FileTable(super().select(names), self._row_kinds)

    @override
    def keep_non_data_rows(self) -> RawTable:
        return self._all_rows

    @override
    def drop_non_data_rows(self) -> RawTable:
        data_rows = np.flatnonzero(self._row_kinds == RowKind.DATA)
        # Trailing blank rows shift no other row, so they are not reported.
        interior_kinds = self._row_kinds[: data_rows.max(initial=0)]
        if blank_count := np.count_nonzero(interior_kinds == RowKind.BLANK):
            warnings.warn(
                f"skipped rows in which every cell is empty: {blank_count:,}", stacklevel=2
            )
        if totals_count := np.count_nonzero(self._row_kinds == RowKind.TOTALS):
            warnings.warn(f"skipped rows of column totals: {totals_count:,}", stacklevel=2)
        return RawTable(
            self.names,
            len(data_rows),
            lambda index: take_rows(self.get_column(index), data_rows),
            has_text_columns=self.has_text_columns,
        )


def mark_non_data_rows(table: ArrowTable, column_indices: list[int]) -> ArrowTable:
    """Return the columns at `column_indices`, and ROW_KIND_COLUMN unless every row is data.

    Repeated headers, as in concatenated files, are dropped. With one column they may be categories.
    """
    row_kinds = np.zeros(table.num_rows, np.int8)
    # One scan finds the candidates for both kinds, which are rare.
    candidate_rows = _find_rows(table, lambda name: ["", None, name, f"\ufeff{name}"])
    if len(candidate_rows):
        candidates = table.take(candidate_rows)
        row_kinds[candidate_rows[_find_rows(candidates, lambda _: ["", None])]] = RowKind.BLANK
        header_indices = _find_rows(candidates, lambda name: [name or None, name, f"\ufeff{name}"])
        if len(header_indices) and table.num_columns > 1:
            is_kept = np.isin(
                np.arange(table.num_rows), candidate_rows[header_indices], invert=True
            )
            table, row_kinds = table.filter(is_kept), row_kinds[is_kept]
    non_blank_rows = np.flatnonzero(row_kinds == RowKind.DATA.value)
    if len(non_blank_rows) > 1 and _is_totals_row(
        table, int(non_blank_rows[-1]), non_blank_rows[:-1]
    ):
        row_kinds[non_blank_rows[-1]] = RowKind.TOTALS
        table = _mask_total_labels(table, int(non_blank_rows[-1]))
    table = table.select(column_indices)
    return table.append_column(ROW_KIND_COLUMN, pa.array(row_kinds)) if row_kinds.any() else table


def _find_rows(table: ArrowTable, get_values: Callable[[str], list[str | None]]) -> np.ndarray:
    """Return the indices of the rows in which each trimmed cell is in `get_values(column name)`."""
    rows = np.arange(table.num_rows)  # candidates, narrowed column by column
    for name, cells in zip(table.schema.names, table.columns, strict=True):
        if not len(rows):
            break
        if len(rows) < len(cells):
            cells = cells.take(rows)
        values = pa.array(get_values(name), pa.string())
        rows = rows[to_numpy(pc.is_in(pc.ascii_trim_whitespace(cells), values))]
    return rows


def _is_totals_row(table: ArrowTable, row: int, earlier_rows: np.ndarray) -> bool:
    """Return whether `row` has a label such as "Total" that no other row has, and an aggregate.

    The label alone is not sufficient, because it can be a category.
    """
    cells = [column[row].as_py() for column in table.columns]
    label_indices = [
        index for index, cell in enumerate(cells) if _TOTAL_LABEL_PATTERN.fullmatch(cell or "")
    ]
    if not label_indices:
        return False
    labels = table.column(label_indices[0])
    if pc.sum(pc.equal(labels, labels[row])).as_py() > 1:
        return False
    rows = np.append(earlier_rows, row)
    return any(_ends_with_aggregate(column.take(rows)) for column in table.columns)


def _mask_total_labels(table: ArrowTable, row: int) -> ArrowTable:
    """Replace the label in `row` by null in a column with digits, which may be numbers or dates."""
    for index, (field, cells) in enumerate(zip(table.schema, table.columns, strict=True)):
        if (
            _TOTAL_LABEL_PATTERN.fullmatch(cells[row].as_py() or "")
            and match_regex(cells[:row], r"\d").any()
        ):
            table = table.set_column(index, field, mask_cells(cells, np.arange(len(cells)) == row))
    return table


def _ends_with_aggregate(cells: ArrowArray) -> bool:
    """Return whether the last of `cells` is the only null, the sum of the others, or an outlier."""
    if not cells[-1].is_valid:
        return cells.null_count == 1
    for decimal in ".,":
        with suppress(InputError):
            numbers = read_numbers(TextColumn(pc.utf8_trim_whitespace(cells), TextFormat(decimal)))
            last_value, values = abs(numbers[-1]), np.nan_to_num(numbers[:-1])
            total = abs(values.sum())
            is_sum = 0 < _MIN_FRACTION_OF_SUM * total <= last_value <= total / _MIN_FRACTION_OF_SUM
            if is_sum or last_value > _MIN_OUTLIER_RATIO * abs(values).max():
                return True
    return False
