"""`FittedModel` for the estimators. It uses their saved record, so it needs no scikit-learn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any, override

import numpy as np

from quickwood.boosting import Booster
from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext
from quickwood.data import (
    UNSEEN_CODE,
    CategoricalColumn,
    CategoricalType,
    ColumnName,
    NumericColumn,
    NumericType,
    RawTable,
    RowSelector,
    Schema,
    Table,
    TableLike,
    TimestampType,
    read_groups,
    read_numeric_target,
    split_target,
    to_raw_table,
)
from quickwood.data.multi_target import require_target_count, split_targets
from quickwood.estimators.interval_prediction import predict_intervals
from quickwood.estimators.profiling import select_profiled_columns
from quickwood.estimators.table_model import TableModel, select_middle_quantile
from quickwood.explain.tables import compute_typed_shap_values
from quickwood.jit.random import generate_permutation
from quickwood.metrics import METRICS
from quickwood.metrics.classification import compute_row_log_losses
from quickwood.metrics.ranking import QueryGroups
from quickwood.model_api import (
    BaselineComparison,
    EvaluateOptions,
    FittedModel,
    LabeledPredictions,
    MetricValues,
    ModelMetadata,
    ModelSignature,
)
from quickwood.model_api.evaluation import ColdStartGroups, TypedColumns
from quickwood.model_api.profile import DataProfile, DriftSample
from quickwood.model_api.protocol import sample_raw_rows
from quickwood.model_api.unit_metrics import (
    UnitMetrics,
    compute_classification_values,
    compute_regression_values,
)
from quickwood.objectives import LINKS
from quickwood.serialization import save_model

_CLASSIFICATION_METRICS = ("log_loss", "auc", "error_rate")
_REGRESSION_METRICS = ("rmse", "absolute_error")
_LIBSVM_GROUP_COLUMN = "qid"


class FittedTableModel(FittedModel):
    """A classifier, a regressor or a ranker."""

    def __init__(
        self, kind: str, model: TableModel, n_jobs: int | None, device: str = "cpu"
    ) -> None:
        self.kind = kind
        self._model = model
        self._context = ExecutionContext.from_n_jobs(n_jobs, device)
        self._is_ranker = kind == "QuickwoodRanker"

    @property
    @override
    def input_schema(self) -> Schema:
        schema, offset_column = self._model.schema, self._model.offset_column
        if offset_column is None:
            return schema
        column_types = schema.column_types | {offset_column: NumericType()}
        return replace(schema, column_types=column_types, column_count=len(column_types))

    @property
    def _target_columns(self) -> tuple[ColumnName, ...]:
        """The names of the targets; empty if they had none."""
        names = (self._model.target_column, *self._model.target_names)
        return tuple(name for name in names if isinstance(name, str))

    @override
    def predict_columns(self, data: TableLike) -> dict[str, np.ndarray]:
        predictions = self._model.predict(data, self._context)
        if self._model.label_encoder is not None:
            classes = self._model.label_encoder.classes
            names = [f"probability_{label}" for label in classes.tolist()]
            probabilities = dict(zip(names, predictions.T, strict=True))
            return {"prediction": classes[predictions.argmax(axis=1)], **probabilities}
        if predictions.ndim == 2:
            return {f"prediction_{output}": column for output, column in enumerate(predictions.T)}
        return {"score" if self._is_ranker else "prediction": predictions}

    @override
    def predict_interval_columns(self, data: TableLike, coverage: float) -> dict[str, np.ndarray]:
        if self._is_ranker or self._model.label_encoder is not None:
            return super().predict_interval_columns(data, coverage)
        bounds = predict_intervals(self._model, data, coverage, self._context)
        suffixes = [f"_{name}" for name in self._model.target_names] or [""]
        names = [f"{side}{suffix}" for suffix in suffixes for side in ("lower", "upper")]
        return dict(zip(names, bounds.reshape(-1, len(names)).T.copy(), strict=True))

    @override
    def save(self, path: str | PathLike[str]) -> None:
        save_model(path, self.kind, self._model)

    @override
    def evaluate(self, data: TableLike, options: EvaluateOptions) -> MetricValues:
        self._validate_options(options)
        if not self._is_ranker:
            labeled = self.predict_labeled(data, options)
            metrics = self._compute_metrics(labeled.labels, labeled.predictions)
            return {"rows": len(labeled.labels), **metrics}
        labeled, queries = self._predict_queries(data, options)
        query_ndcg = queries.compute_ndcg(labeled.predictions, options.cutoff)
        return {
            "rows": len(labeled.labels),
            "queries": len(query_ndcg),
            f"ndcg@{options.cutoff}": float(query_ndcg.mean()),
        }

    def _validate_options(self, options: EvaluateOptions) -> None:
        supported = ("target", "group", "k") if self._is_ranker else ("target",)
        options.require_subset(supported, self.kind)

    def _compute_metrics(self, labels: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        is_classifier = self._model.label_encoder is not None
        names = _CLASSIFICATION_METRICS if is_classifier else _REGRESSION_METRICS
        return {name: METRICS[name].compute(labels, predictions, None) for name in names}

    def _get_target(self, options: EvaluateOptions) -> Any:
        """Return the labels in `options`, or else the name of the training target."""
        target = self._model.target_column if options.target is None else options.target
        if target is None:
            raise InputError("the model's target had no name: give its column as y or --target")
        return target

    @override
    def predict_labeled(self, data: TableLike, options: EvaluateOptions) -> LabeledPredictions:
        features, raw_labels = split_targets(data, self._get_target(options))
        require_target_count(raw_labels, 1)
        table = self.sample_table(features, features.row_count)
        predictions = self.predict_table(table)
        labels: np.ndarray
        if self._model.label_encoder is None:
            labels = read_numeric_target(raw_labels)
            predictions = select_middle_quantile(predictions)
        else:
            labels = self._model.label_encoder.encode(raw_labels)
        return LabeledPredictions(self.input_schema, table, labels, predictions)

    def _predict_queries(
        self, data: TableLike, options: EvaluateOptions
    ) -> tuple[LabeledPredictions, QueryGroups]:
        raw_table, group = to_raw_table(data), options.group
        if group is None:
            group = self._model.group_column or _LIBSVM_GROUP_COLUMN
            if group not in raw_table:
                raise InputError("a ranker is evaluated per query: give the id column as --group")
        raw_table, query_ids = split_target(raw_table, group)
        labeled = self.predict_labeled(raw_table, options)
        return labeled, QueryGroups(read_groups(query_ids), labeled.labels)

    @override
    def compute_unit_metrics(self, data: RawTable, options: EvaluateOptions) -> UnitMetrics:
        self._validate_options(options)
        if self._is_ranker:
            labeled, queries = self._predict_queries(data, options)
            ndcg = queries.compute_ndcg(labeled.predictions, options.cutoff)
            return UnitMetrics(
                "queries", _get_first_rows(queries), {f"ndcg@{options.cutoff}": ndcg}
            )
        labeled = replace(self.predict_labeled(data, options), weights=options.row_weights)
        row_indices = np.arange(len(labeled.labels))
        return UnitMetrics("rows", row_indices, self._compute_row_values(labeled))

    def _compute_row_values(self, labeled: LabeledPredictions) -> dict[str, np.ndarray]:
        labels, predictions = labeled.labels, labeled.predictions
        if self._model.label_encoder is None:
            return compute_regression_values(labels, predictions)
        classes = predictions.argmax(axis=1) if labeled.is_multiclass else predictions > 0.5
        return compute_classification_values(labels, predictions, labeled.weights) | {
            "error_rate": classes != labels
        }

    @property
    @override
    def profile(self) -> DataProfile | None:
        return self._model.profile

    @override
    def sample_for_drift(self, data: RawTable) -> DriftSample:
        table = self.sample_table(data, data.row_count)
        scores, metadata = self.predict_table(table).reshape(table.row_count, -1), self.metadata
        names = [metadata.prediction_name]
        if scores.shape[1] > 1:
            names = [f"{names[0]} of {metadata.get_output_name(i)}" for i in range(scores.shape[1])]
        columns = select_profiled_columns(self._model, table)
        return DriftSample(self.input_schema, columns, scores, names)

    def _add_breakdowns(
        self, comparison: BaselineComparison, labeled: LabeledPredictions, unit_rows: RowSelector
    ) -> BaselineComparison:
        """Add the time of each unit, and whether it is cold, from its row in `unit_rows`."""
        settings, column_types = self._model.settings, self._model.schema.column_types
        time_names, category_names = (
            [name for name in column_types if isinstance(column_types[name], column_class)]
            for column_class in (TimestampType, CategoricalType)
        )
        if time_names:
            times = labeled.table[settings.get("forecast_column", time_names[0])]
            comparison = replace(comparison, times=times.take_rows(unit_rows))
        if not category_names:
            return comparison
        names = [name for name in category_names if name in settings.get("entity_columns", ())]
        unseen_masks = [
            labeled.table[name].codes == UNSEEN_CODE for name in names or category_names
        ]
        subject = f"value of {' or '.join(map(str, names))}" if names else "category"
        groups = ColdStartGroups(
            np.any(unseen_masks, axis=0)[unit_rows].astype(np.intp),
            ["warm", "cold"],
            f"A cold row has a {subject} that the model does not know.",
        )
        return replace(comparison, cold_start=groups)

    @override
    def compare_with_baseline(
        self,
        data: RawTable,
        options: EvaluateOptions,
        metrics: MetricValues,
        slice_columns: Sequence[ColumnName],
    ) -> BaselineComparison:
        if self._is_ranker:
            labeled, queries = self._predict_queries(data, options)
            comparison = _compare_with_random_order(labeled, queries, options.cutoff, slice_columns)
            return self._add_breakdowns(comparison, labeled, _get_first_rows(queries))
        labeled = self.predict_labeled(data, options)
        labels, predictions = labeled.labels, labeled.predictions
        if labeled.is_multiclass:
            prior = np.bincount(labels, minlength=predictions.shape[1]) / len(labels)
        else:
            prior = labels.mean()
        constant = np.broadcast_to(prior, predictions.shape)
        if self._model.label_encoder is None:
            prior_name, metric_name = "mean", "absolute error"
            losses = [np.abs(labels - values) for values in (predictions, constant)]
        else:
            prior_name, metric_name = "class frequencies", "log loss"
            losses = [compute_row_log_losses(labels, values) for values in (predictions, constant)]
        comparison = BaselineComparison(
            baseline_description=f"always predicts the {prior_name} of these rows",
            baseline_metrics=self._compute_metrics(labels, constant),
            unit="rows",
            metric_name=metric_name,
            model_scores=losses[0],
            baseline_scores=losses[1],
            slice_columns=labeled.select_columns(slice_columns),
            labeled_predictions=labeled,
        )
        return self._add_breakdowns(comparison, labeled, slice(None))

    @property
    @override
    def signature(self) -> ModelSignature:
        return ModelSignature.from_schema(self.kind, self._model.target_column, self.input_schema)

    @cached_property
    @override
    def metadata(self) -> ModelMetadata:
        model, class_names = self._model, None
        prediction_name = "score" if self._is_ranker else "prediction"
        if model.label_encoder is not None:
            class_names = list(map(str, model.label_encoder.classes))
            prediction_name = "probability"
            if len(class_names) == 2:
                prediction_name += f" of {model.target_column or 'class'} {class_names[1]}"
        roles = ((model.target_column, "target"), (model.offset_column, "offset"))
        return ModelMetadata(
            schema=model.schema,
            feature_names=model.pipeline.names,
            column_types=model.schema.describe(),
            column_roles={name: role for name, role in roles if name is not None},
            settings={"preset": model.parameters.get("preset")} | model.settings,
            prediction_name=prediction_name,
            class_names=class_names,
            pipeline=model.pipeline,
            column_gains=dict(zip(model.schema.names, model.compute_importances(), strict=True)),
            summary={"classes": class_names} if class_names else {},
        )

    @property
    @override
    def booster(self) -> Booster:
        return self._model.booster

    @override
    def sample_table(self, data: TableLike, max_row_count: int) -> Table:
        raw_table = sample_raw_rows(data, max_row_count)
        raw_table = raw_table.drop(self._target_columns)
        return self._model.convert_rows(raw_table, self._context)

    @override
    def predict_table(self, table: Table) -> np.ndarray:
        return LINKS[self.booster.link](self._model.predict_table(table, self._context))

    @override
    def compute_shap_values(self, table: Table) -> np.ndarray:
        return compute_typed_shap_values(self._model, table, self._context)


def _compare_with_random_order(
    labeled: LabeledPredictions, queries: QueryGroups, k: int, slice_columns: Sequence[ColumnName]
) -> BaselineComparison:
    random_ndcg = queries.compute_ndcg(generate_permutation(len(labeled.labels), 0), k)
    return BaselineComparison(
        baseline_description="orders each query at random",
        baseline_metrics={f"ndcg@{k}": random_ndcg.mean()},
        unit="queries",
        metric_name=f"NDCG@{k}",
        model_scores=queries.compute_ndcg(labeled.predictions, k),
        baseline_scores=random_ndcg,
        slice_columns=_select_query_columns(labeled.select_columns(slice_columns), queries),
        labeled_predictions=labeled,
    )


def _get_first_rows(queries: QueryGroups) -> np.ndarray:
    return queries.order[queries.offsets[:-1]]


def _select_query_columns(row_columns: TypedColumns, queries: QueryGroups) -> TypedColumns:
    """Return the query sizes, and one value per query of each column that is constant in them."""
    first_rows = _get_first_rows(queries)
    sizes = NumericColumn(queries.sizes.astype(np.float64))
    query_columns: TypedColumns = {"rows in the query": (sizes, NumericType())}
    for name, (column, column_type) in row_columns.items():
        if isinstance(column, NumericColumn | CategoricalColumn):
            values = column.values if isinstance(column, NumericColumn) else column.codes
            first_values = np.repeat(values[first_rows], queries.sizes)
            if np.array_equal(values[queries.order], first_values, equal_nan=True):
                query_columns[name] = column.take_rows(first_rows), column_type
    return query_columns
