"""The fitted feature pipeline that a model saves and applies to new rows."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from quickwood.core.execution import SERIAL_CONTEXT, ExecutionContext
from quickwood.core.matrix import FeatureMatrix, is_device_array, to_cupy_array, to_host
from quickwood.data import Column, ColumnName, NumericColumn, Table
from quickwood.features.arithmetic_batch import ArithmeticBatch
from quickwood.features.content_encoding import ContentEncoder
from quickwood.features.crosses import CrossBatch, CrossKeyBuilder
from quickwood.features.target_encoding import TagTargetEncoder, TargetEncoder
from quickwood.features.transforms import (
    ArithmeticFeature,
    ColumnValue,
    OrdinalEncoder,
    RowTransform,
)
from quickwood.serialization import register_record

BATCH_ROWS = 1 << 17
_MIN_PARALLEL_ROWS = 5000
_MAX_CROSS_BATCH_ROWS = 100

type ServingEncoder = TargetEncoder | TagTargetEncoder | ContentEncoder


@register_record("features")
@dataclass(frozen=True, eq=False)
class FeaturePipeline:
    """Converts a table to the feature matrix, whose columns are in the order of these attributes.

    Attributes
    ----------
    numeric_columns : list
        Input columns that are passed through unchanged.
    transforms : list of RowTransform
        One feature each.
    target_encoders : list of TargetEncoder, TagTargetEncoder or ContentEncoder
        Several features each.
    output_names : tuple of str
        The names of the encoded target's outputs, for feature names.
    """

    numeric_columns: list[ColumnName]
    transforms: list[RowTransform]
    target_encoders: list[ServingEncoder]
    output_names: tuple[str, ...]

    @cached_property
    def names(self) -> list[str]:
        """The name of each feature. A repeated name gets a number, so that all are unique."""
        names = list(map(str, self.numeric_columns))
        names += [transform.name for transform in self.transforms]
        for encoder in self.target_encoders:
            names += encoder.get_feature_names(self.output_names)
        if self.transforms or self.target_encoders:
            occurrences = Counter[str]()
            for index, name in enumerate(names):
                occurrences[name] += 1
                if occurrences[name] > 1:
                    names[index] = f"{name} ({occurrences[name]})"
        return names

    @cached_property
    def encoder_offsets(self) -> list[int]:
        """The index of each target encoder's first feature, followed by the feature count."""
        widths = (
            len(encoder.get_feature_names(self.output_names)) for encoder in self.target_encoders
        )
        return list(accumulate(widths, initial=len(self.numeric_columns) + len(self.transforms)))

    @cached_property
    def source_columns(self) -> list[tuple[ColumnName, ...]]:
        """The input columns that each feature is computed from."""
        sources: list[tuple[ColumnName, ...]] = [(name,) for name in self.numeric_columns]
        sources += [transform.source_columns for transform in self.transforms]
        for encoder in self.target_encoders:
            sources += [encoder.source_columns] * len(encoder.get_feature_names(self.output_names))
        return sources

    @cached_property
    def passthrough_indices(self) -> dict[ColumnName, int]:
        """The feature index of each numeric or timestamp column, for monotone constraints."""
        indices = {name: index for index, name in enumerate(self.numeric_columns)}
        for index, transform in enumerate(self.transforms, len(self.numeric_columns)):
            if isinstance(transform, ColumnValue):
                indices[transform.column] = index
        return indices

    @cached_property
    def _transform_plan(self) -> tuple[ArithmeticBatch | None, dict[int, RowTransform]]:
        """The arithmetic features as one batch, and the other transforms by index."""
        arithmetic = [item for item in self.transforms if isinstance(item, ArithmeticFeature)]
        return ArithmeticBatch(arithmetic) if arithmetic else None, {
            index: item
            for index, item in enumerate(self.transforms)
            if not isinstance(item, ArithmeticFeature)
        }

    @cached_property
    def _cross_batch(self) -> CrossBatch | None:
        """The crosses of all target encoders, or None if each has only one component."""
        crosses = [item.cross for item in self.target_encoders if isinstance(item, TargetEncoder)]
        return CrossBatch(crosses) if any(len(cross) > 1 for cross in crosses) else None

    @property
    def categorical_indices(self) -> list[int]:
        """The indices of the features that use categorical splits."""
        return [
            index
            for index, transform in enumerate(self.transforms, len(self.numeric_columns))
            if isinstance(transform, OrdinalEncoder) and transform.is_categorical
        ]

    def transform(self, table: Table, context: ExecutionContext = SERIAL_CONTEXT) -> FeatureMatrix:
        """Return the features of `table`, in the layout of `assemble_matrix`."""
        return self.assemble_matrix(table, self.compute_derived_columns(table, context))

    def compute_derived_columns(
        self, table: Table, context: ExecutionContext = SERIAL_CONTEXT
    ) -> list[np.ndarray]:
        """Return the features of `transforms` and of `target_encoders`."""
        if not self.transforms and not self.target_encoders:
            return []
        derived_sources = self.source_columns[len(self.numeric_columns) :]
        used_columns = (name for sources in derived_sources for name in sources)
        inputs = densify_columns(table, self.numeric_columns, used_columns)
        key_builder = CrossKeyBuilder(inputs)
        if table.row_count < _MIN_PARALLEL_ROWS:
            context = SERIAL_CONTEXT
        batch, transforms = self._transform_plan
        derived_columns = list(batch.compute_values(inputs, context)) if batch else []
        columns = context.map_threads(lambda item: item.compute_values(inputs), transforms.values())
        for index, column in zip(transforms, columns, strict=True):
            derived_columns.insert(index, column)
        if table.row_count <= _MAX_CROSS_BATCH_ROWS and self._cross_batch:
            keys = iter(self._cross_batch.compute_keys(inputs))
            for encoder in self.target_encoders:
                if isinstance(encoder, TargetEncoder):
                    derived_columns.extend(encoder.look_up_keys(next(keys)))
                else:
                    derived_columns.extend(encoder.encode_rows(inputs, key_builder))
            return derived_columns
        for block in context.map_threads(
            lambda encoder: encoder.encode_rows(inputs, key_builder), self.target_encoders
        ):
            derived_columns.extend(block)
        return derived_columns

    def transform_batches(
        self, table: Table, context: ExecutionContext = SERIAL_CONTEXT
    ) -> Iterator[FeatureMatrix]:
        """Yield the features of consecutive batches of rows, which bounds peak memory.

        An empty table gives one empty batch.
        """
        for start in range(0, table.row_count or 1, BATCH_ROWS):
            yield self.transform(table.take_rows(slice(start, start + BATCH_ROWS)), context)

    def assemble_matrix(self, table: Table, derived_columns: list[np.ndarray]) -> FeatureMatrix:
        """Return the numeric columns of `table`, followed by `derived_columns`.

        The result is the table's own matrix if it has one and nothing is appended, a CSC matrix if
        the table is sparse, and otherwise a list of columns, which are not copied.
        """
        if table.matrix is not None and not derived_columns:
            return table.matrix
        if _lacks_column_views(table):
            return append_columns(table.matrix, derived_columns)
        return [*(table[name].values for name in self.numeric_columns), *derived_columns]


def append_columns(matrix: FeatureMatrix, columns: list[np.ndarray]) -> FeatureMatrix:
    """Return `matrix` followed by `columns`. A sparse or device matrix keeps its type."""
    if isinstance(matrix, list):
        return [*matrix, *columns]
    if isinstance(matrix, np.ndarray):
        return [*matrix.T, *columns]
    if is_device_array(matrix):
        return np.concatenate([matrix, to_cupy_array(np.column_stack(columns))], axis=1)
    from scipy import sparse

    return sparse.hstack([matrix, sparse.csc_array(np.column_stack(columns))], format="csc")


def _lacks_column_views(table: Table) -> bool:
    """Return whether `table` is a sparse matrix or a device array."""
    return table.matrix is not None and not isinstance(table.matrix, np.ndarray)


def densify_columns(
    table: Table, names: list[ColumnName], selected_names: Iterable[ColumnName]
) -> Table:
    """Return a dense table of `selected_names` if `table` is sparse or on a GPU, else `table`.

    `names` are the names of all the columns of the sparse matrix.
    """
    if not _lacks_column_views(table):
        return table
    selected_names = set(selected_names)
    indices = [index for index, name in enumerate(names) if name in selected_names]
    selected_matrix = table.matrix[:, indices]
    dense_matrix = (
        to_host(selected_matrix)
        if is_device_array(selected_matrix)
        else selected_matrix.toarray(order="F")
    )
    columns: dict[ColumnName, Column] = {
        names[index]: NumericColumn(values)
        for index, values in zip(indices, dense_matrix.T, strict=True)
    }
    return Table(columns, table.row_count)
