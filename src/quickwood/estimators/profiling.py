"""The reference profile of an estimator's training rows."""

from dataclasses import replace

import numpy as np

from quickwood.binning.sample import select_sample_rows
from quickwood.core.execution import ExecutionContext
from quickwood.data import (
    MISSING_CODE,
    CategoricalType,
    Column,
    ColumnName,
    NumericColumn,
    Schema,
    Table,
)
from quickwood.estimators.table_model import TableModel
from quickwood.features.pipeline import densify_columns
from quickwood.model_api.profile import (
    MAX_PROFILE_COLUMNS,
    PROFILE_ROW_COUNT,
    DataProfile,
    mark_singletons_as_unseen,
)
from quickwood.objectives import LINKS

_SCORED_ROW_COUNT = 512  # only the mean and the standard deviation of the scores are used


def build_profile(
    model: TableModel,
    training_schema: Schema,
    table: Table,
    offsets: np.ndarray | None,
    context: ExecutionContext,
) -> DataProfile:
    """Profile the training `table`, whose codes are those of the unpruned `training_schema`."""
    rows = select_sample_rows(table.row_count, PROFILE_ROW_COUNT)
    pruned_names = _list_pruned_columns(training_schema, model.schema)
    sample = mark_singletons_as_unseen(table.take_rows(rows), table, pruned_names)
    sample = recode_pruned_categories(sample, training_schema, model.schema)

    scored_rows = select_sample_rows(len(rows), _SCORED_ROW_COUNT)
    local_context = ExecutionContext.from_n_jobs(context.thread_count)
    margins = replace(model, offset_column=None).predict_table(
        sample.take_rows(scored_rows), local_context
    )
    if model.offset_column is not None and offsets is not None:
        offsets = offsets[rows]
        margins = margins + offsets[scored_rows]
        sample = sample.with_column(model.offset_column, NumericColumn(offsets))
    scores = LINKS[model.booster.link](margins)
    columns = select_profiled_columns(model, sample)
    return DataProfile.from_sample(columns, scores, has_in_sample_scores=True)


def _list_pruned_columns(training_schema: Schema, schema: Schema) -> list[ColumnName]:
    return [
        name
        for name, column_type in training_schema.column_types.items()
        if isinstance(column_type, CategoricalType)
        and column_type.vocabulary.size != schema.get_vocabulary(name).size
    ]


def recode_pruned_categories(table: Table, training_schema: Schema, schema: Schema) -> Table:
    """Convert the codes of `table` from the unpruned `training_schema` to the model's `schema`."""
    for name in _list_pruned_columns(training_schema, schema):
        vocabulary, old_codes = schema.get_vocabulary(name), table[name].codes
        codes = vocabulary.encode(training_schema.get_vocabulary(name).decode(old_codes))
        codes = np.where(old_codes > MISSING_CODE, codes, old_codes)
        table = table.with_column(
            name, replace(table[name], codes=codes, vocabulary_size=vocabulary.size)
        )
    return table


def select_profiled_columns(model: TableModel, table: Table) -> dict[ColumnName, Column]:
    """Return the columns of `table`, or the `MAX_PROFILE_COLUMNS` with the highest gain."""
    names = list(model.schema.names)
    selected_names = names
    if len(names) > MAX_PROFILE_COLUMNS:
        top_indices = np.argsort(-model.compute_importances(), kind="stable")[:MAX_PROFILE_COLUMNS]
        selected_names = [names[index] for index in np.sort(top_indices)]
    if model.offset_column is not None:
        selected_names = [*selected_names, model.offset_column]
    return densify_columns(table, names, selected_names).select(selected_names).columns
