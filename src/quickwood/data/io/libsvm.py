"""Reader for libsvm files: a label, an optional query id and sparse features on each line."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, override

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data.adapters.sparse import convert_sparse_table
from quickwood.data.arrow import pa
from quickwood.data.columns import ColumnName, RowSelector
from quickwood.data.raw_column import RawColumn, take_rows
from quickwood.data.raw_table import RawTable

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix


class LibsvmTable(RawTable):
    """A sparse feature matrix with the extra columns "label" and "qid", accessible only by name.

    Feature i is column i. `zero_based` is whether the indices start at 0, or None if unknown.
    """

    has_feature_indices = True

    def __init__(
        self,
        matrix: "csr_matrix",
        extra_columns: dict[ColumnName, RawColumn],
        zero_based: bool | None,
    ) -> None:
        features = convert_sparse_table(matrix)
        super().__init__(
            features.names,
            features.row_count,
            features.get_column,
            has_names=False,
            matrix=features.matrix,
        )
        self._extra_columns = extra_columns
        self._zero_based = zero_based

    @override
    def __contains__(self, name: ColumnName) -> bool:
        return name in self._extra_columns

    @override
    def __getitem__(self, name: ColumnName) -> RawColumn:
        return RawTable.from_columns(self._extra_columns, self.row_count)[name]

    @override
    def drop(self, names: Iterable[ColumnName]) -> RawTable:
        dropped_names = set(names)
        extra_columns = {
            name: column
            for name, column in self._extra_columns.items()
            if name not in dropped_names
        }
        return LibsvmTable(self.matrix, extra_columns, self._zero_based)

    @override
    def take_rows(self, rows: RowSelector) -> RawTable:
        row_indices = np.arange(self.row_count)[rows]
        extra_columns = {
            name: take_rows(column, row_indices) for name, column in self._extra_columns.items()
        }
        return LibsvmTable(self.matrix[row_indices], extra_columns, self._zero_based)

    @override
    def with_column_count(
        self, column_count: int, has_feature_indices: bool | None = None
    ) -> RawTable:
        """Pad or truncate the matrix, since a file's width is that of its last nonzero feature.

        `has_feature_indices` is whether the model was fitted on a libsvm file, or None if unknown.
        """
        first_index = self._get_first_index(column_count, has_feature_indices)
        matrix = self.matrix[:, first_index:].copy()
        matrix.resize(self.row_count, column_count)
        return convert_sparse_table(matrix)

    def _get_first_index(self, column_count: int, has_feature_indices: bool | None) -> int:
        """Return the feature index of the model's first column."""
        if has_feature_indices or self._zero_based or not self.matrix.nnz:
            return 0
        if self._zero_based is False:
            return 1
        ends_at_column_count = self.matrix.shape[1] - 1 == column_count
        if has_feature_indices is None and not ends_at_column_count:
            return 0
        if has_feature_indices is False and ends_at_column_count:
            return 1
        raise InputError(
            f"the libsvm file has no feature 0, so its match to the model's {column_count:,} "
            "columns is ambiguous: pass --one-based (zero_based=False in read_table) if feature 1 "
            "is the first column, and otherwise --zero-based (zero_based=True)"
        )


def read_libsvm(paths: list[Path], zero_based: bool | None) -> RawTable:
    """Read feature i as column i, so that files with and without feature 0 agree."""
    from scipy.sparse import vstack

    matrices, label_parts, query_id_parts = zip(*map(_load_file, paths), strict=True)
    column_count = max(matrix.shape[1] for matrix in matrices)
    for matrix in matrices:
        matrix.resize(matrix.shape[0], column_count)
    matrix = matrices[0] if len(matrices) == 1 else vstack(matrices, format="csr")
    labels, query_ids = np.concatenate(label_parts), np.concatenate(query_id_parts)
    if len(query_ids) not in (0, len(labels)):
        raise InputError(
            f"either every line or none must have a qid, got {len(query_ids):,} of {len(labels):,}"
        )
    if matrix.nnz and matrix.indices.min() == 0:
        if zero_based is False:
            raise InputError("zero_based is False (--one-based), but the file has a feature 0")
        zero_based = True
    table = LibsvmTable(matrix, {"label": labels, "qid": query_ids}, zero_based)
    return table if len(query_ids) else table.drop(["qid"])


def _load_file(path: Path) -> tuple["csr_matrix", np.ndarray, np.ndarray]:
    """Return the features, labels and query ids of a possibly compressed file."""
    from sklearn.datasets import load_svmlight_file

    try:
        with io.BufferedReader(pa.input_stream(path)) as file:
            return load_svmlight_file(file, zero_based=True, query_id=True)
    except (ValueError, OverflowError) as error:
        raise InputError(f"invalid libsvm file {path.name} ({error!s:.100})") from None
