"""SHAP values for the rows of a table, and their conversion to a `shap.Explanation`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Protocol

import numpy as np

from quickwood.boosting import Booster
from quickwood.core.execution import ExecutionContext
from quickwood.core.extras import require_extra
from quickwood.core.matrix import is_sparse, to_host
from quickwood.data import (
    MISSING_CODE,
    CategoricalColumn,
    CategoricalType,
    Column,
    ColumnName,
    ColumnType,
    EmbeddingColumn,
    FreeTextColumn,
    LabelEncoder,
    MultiCategoricalType,
    NumericColumn,
    NumericType,
    Schema,
    Table,
    TableLike,
    TimestampColumn,
)
from quickwood.data.arrow import pc, to_numpy
from quickwood.explain.tree_shap import TreeShapExplainer, get_cached_explainer
from quickwood.features import FeaturePipeline

if TYPE_CHECKING:
    import shap

_MAX_DISPLAYED_CHARACTERS = 80


class ExplainableModel(Protocol):
    """A booster together with the steps that convert a table to its features."""

    @property
    def schema(self) -> Schema: ...

    @property
    def pipeline(self) -> FeaturePipeline: ...

    @property
    def booster(self) -> Booster: ...

    @property
    def label_encoder(self) -> LabelEncoder | None: ...

    @property
    def offset_column(self) -> str | None: ...

    @property
    def target_names(self) -> tuple[ColumnName, ...]: ...

    def convert_rows(self, data: TableLike, context: ExecutionContext) -> Table: ...


def compute_table_shap_values(
    model: ExplainableModel, data: TableLike, context: ExecutionContext
) -> np.ndarray:
    """Convert `data` with the model's schema, and apply `compute_typed_shap_values`."""
    return compute_typed_shap_values(model, model.convert_rows(data, context), context)


def compute_typed_shap_values(
    model: ExplainableModel, table: Table, context: ExecutionContext
) -> np.ndarray:
    """Return one SHAP value per schema column, followed by the base value plus any offset.

    The shape is that of `TreeShapExplainer.compute_shap_values`.
    """
    explainer = _get_explainer(model)
    batch_values = [
        explainer.compute_shap_values(matrix, context)
        for matrix in model.pipeline.transform_batches(table, context)
    ]
    values = batch_values[0] if len(batch_values) == 1 else np.concatenate(batch_values)
    if model.offset_column is not None:
        values[:, -1] += table[model.offset_column].values
    return values


def compute_table_interaction_values(
    model: ExplainableModel, data: TableLike, context: ExecutionContext
) -> np.ndarray:
    """Return the SHAP interaction values of each pair of schema columns."""
    table = model.schema.convert_table(data, context)
    batches = model.pipeline.transform_batches(table, context)
    return _get_explainer(model).compute_interaction_values(batches, table.row_count, context)


def _get_explainer(model: ExplainableModel) -> TreeShapExplainer:
    return get_cached_explainer(
        model.booster, lambda: (model.pipeline.source_columns, model.schema.names)
    )


def explain_table(
    model: ExplainableModel, data: TableLike, context: ExecutionContext
) -> "shap.Explanation":
    """Return the SHAP values of `data` as a `shap.Explanation`, with named outputs."""
    table = model.convert_rows(data, context)
    encoder = model.label_encoder
    labels = model.target_names or (() if encoder is None else encoder.classes)
    output_names = list(map(str, labels)) or None
    shap_values = compute_typed_shap_values(model, table, context)
    return build_explanation(shap_values, model.schema, table, output_names)


def build_explanation(
    shap_values: np.ndarray, schema: Schema, table: Table, output_names: Sequence[str] | None = None
) -> "shap.Explanation":
    """Wrap the `shap_values` of `table`, whose last column is the base value.

    `output_names` is used only if `shap_values` has an output axis. Requires the `shap` extra.
    """
    with require_extra("shap"):
        import shap
    return shap.Explanation(
        np.moveaxis(shap_values[..., :-1], -1, 1),
        shap_values[..., -1],
        _to_display_matrix(schema, table),
        feature_names=[str(name) for name in schema.names],
        output_names=output_names if shap_values.ndim == 3 else None,
    )


def _to_display_matrix(schema: Schema, table: Table) -> np.ndarray:
    """Return the values that SHAP plots show, of shape (row_count, column_count)."""
    if table.matrix is not None:
        return table.matrix.toarray() if is_sparse(table.matrix) else to_host(table.matrix)
    columns = [to_display_values(table[name], schema[name]) for name in schema.names]
    is_numeric = all(column.dtype.kind == "f" for column in columns)
    return np.array(columns, np.float64 if is_numeric else object).T


def to_display_values(column: Column, column_type: ColumnType) -> np.ndarray:
    """Decode `column`: numbers to their original values, and all other types to strings."""
    if isinstance(column, NumericColumn):
        assert isinstance(column_type, NumericType)
        origin = column_type.origin
        return column.values + np.float64(origin) if origin else column.values
    if isinstance(column, TimestampColumn):
        return np.datetime_as_string(column.to_local_timestamps().view("M8[us]"), "s")
    if isinstance(column, EmbeddingColumn):
        is_missing = np.isnan(column.dictionary[column.value_indices, 0])
        return np.where(is_missing, "(missing)", "(embedding)")
    if isinstance(column, FreeTextColumn):
        texts = pc.utf8_slice_codeunits(column.dictionary, 0, _MAX_DISPLAYED_CHARACTERS)
        prefixes = to_numpy(texts).astype(str)[column.value_indices]
        return np.where(column.codes == MISSING_CODE, "(missing)", prefixes)
    assert isinstance(column_type, CategoricalType | MultiCategoricalType)
    categories = np.array(column_type.vocabulary.decode(column.codes).to_pylist(), object)
    if isinstance(column, CategoricalColumn):
        placeholders = np.where(column.codes == MISSING_CODE, "(missing)", "(unseen)")
        return np.where(column.codes > MISSING_CODE, categories, placeholders).astype(str)
    rows = ["|".join(map(str, categories[start:end])) for start, end in pairwise(column.offsets)]
    return np.array(rows, str)
