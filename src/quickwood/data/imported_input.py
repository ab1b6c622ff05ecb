"""The meaning of input without column names in the library that a model was imported from."""

from collections.abc import Mapping

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.matrix import SparseMatrix, to_float_array
from quickwood.data.adapters.numpy import convert_numpy_table
from quickwood.data.arrow import pa
from quickwood.data.column_types import ColumnType
from quickwood.data.columns import ColumnName
from quickwood.data.imported_types import NamedCategoricalType
from quickwood.data.parsing.numbers import read_numbers
from quickwood.data.raw_column import RawColumn, TextColumn, to_arrow
from quickwood.data.raw_table import RawTable

_MAX_DENSE_VALUES = 1 << 30


def densify_sparse_table(matrix: SparseMatrix, fill_value: float) -> RawTable:
    """Return `matrix` as a dense table that has `fill_value` where no entry is stored."""
    row_count, column_count = matrix.shape
    if row_count * column_count > _MAX_DENSE_VALUES:
        raise InputError(
            f"this imported model expands sparse input to at most {_MAX_DENSE_VALUES:,} values, "
            f"got {row_count:,} rows of {column_count:,} columns: pass fewer rows"
        )
    entries = matrix.tocoo()
    values = to_float_array(entries.data)
    dense = np.full(matrix.shape, fill_value, values.dtype, order="F")
    dense[entries.row, entries.col] = values
    return convert_numpy_table(dense)


def decode_category_codes(
    raw_table: RawTable, column_types: Mapping[ColumnName, ColumnType]
) -> RawTable:
    """Replace source codes by categories, if every `NamedCategoricalType` column holds numbers.

    `raw_table` has no column names, and its columns are in the order of `column_types`.
    """
    decoded_columns = {}
    for index, column_type in enumerate(column_types.values()):
        if isinstance(column_type, NamedCategoricalType):
            column = raw_table.get_column(index)
            if not _holds_numbers(column):
                return raw_table
            decoded_columns[index] = column_type.decode_source_codes(read_numbers(column))

    def get_column(index: int) -> RawColumn:
        return decoded_columns[index] if index in decoded_columns else raw_table.get_column(index)

    return RawTable(raw_table.names, raw_table.row_count, get_column, has_names=False)


def _holds_numbers(column: RawColumn) -> bool:
    if isinstance(column, np.ndarray):
        return column.dtype.kind in "iuf"
    if isinstance(column, TextColumn):
        return False
    data_type = to_arrow(column).type
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_null)
    return any(is_type(data_type) for is_type in checks)
