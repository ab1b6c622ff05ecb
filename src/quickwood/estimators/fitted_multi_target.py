"""`FittedModel` for multi-output regression and multi-label classification."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import override

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data import ColumnName, RawTable, TableLike
from quickwood.data.multi_target import read_target_matrix, split_targets
from quickwood.estimators.fitted_model import FittedTableModel
from quickwood.features.target import compute_column_scales
from quickwood.metrics.classification import compute_row_log_losses
from quickwood.model_api import (
    BaselineComparison,
    EvaluateOptions,
    LabeledPredictions,
    MetricValues,
    ModelMetadata,
    ModelSignature,
)
from quickwood.model_api.unit_metrics import ALL_TARGETS, UnitMetrics


class FittedMultiTargetModel(FittedTableModel):
    """A classifier or a regressor with several targets. A metric is the mean over the targets."""

    @property
    def _is_classifier(self) -> bool:
        return self._model.label_encoder is not None

    @override
    def predict_columns(self, data: TableLike) -> dict[str, np.ndarray]:
        predictions = self._model.predict(data, self._context)
        matrices = {"prediction": self._model.decode_predictions(predictions)}
        if self._is_classifier:
            matrices["probability"] = predictions
        return {
            f"{prefix}_{name}": column
            for prefix, matrix in matrices.items()
            for name, column in zip(self._model.target_names, matrix.T, strict=True)
        }

    @override
    def predict_labeled(self, data: TableLike, options: EvaluateOptions) -> LabeledPredictions:
        if options.target is None and not self._target_columns:
            raise InputError(
                "the model's targets had no names: give their columns as y or --target"
            )
        y = self._target_columns if options.target is None else options.target
        features, raw_labels = split_targets(data, y)
        names = self._model.target_names
        labels = read_target_matrix(raw_labels, names, is_binary=self._is_classifier)
        table = self.sample_table(features, features.row_count)
        return LabeledPredictions(self.input_schema, table, labels, self.predict_table(table))

    def _split_targets(self, labeled: LabeledPredictions) -> dict[str, LabeledPredictions]:
        return {
            str(name): labeled.select_target(index)
            for index, name in enumerate(self._model.target_names)
        }

    @override
    def evaluate(self, data: TableLike, options: EvaluateOptions) -> MetricValues:
        self._validate_options(options)
        labeled = self.predict_labeled(data, options)
        return {
            "rows": len(labeled.labels),
            **self._compute_metrics(labeled.labels, labeled.predictions),
            "targets": {
                name: self._compute_metrics(target.labels, target.predictions)
                for name, target in self._split_targets(labeled).items()
            },
        }

    @override
    def compute_unit_metrics(self, data: RawTable, options: EvaluateOptions) -> UnitMetrics:
        self._validate_options(options)
        labeled = self.predict_labeled(data, options)
        values_by_target = {
            name: self._compute_row_values(target)
            for name, target in self._split_targets(labeled).items()
        }
        values = {}
        for metric in next(iter(values_by_target.values())):
            columns = [item[metric] for item in values_by_target.values()]
            defined_columns = [column for column in columns if not np.isnan(column).all()]
            values[f"{ALL_TARGETS} {metric}"] = np.mean(defined_columns or columns, axis=0)
        for name, target_values in values_by_target.items():
            values |= {f"{name} {metric}": column for metric, column in target_values.items()}
        return UnitMetrics("rows", np.arange(len(labeled.labels)), values)

    @override
    def compare_with_baseline(
        self,
        data: RawTable,
        options: EvaluateOptions,
        metrics: MetricValues,
        slice_columns: Sequence[ColumnName],
    ) -> BaselineComparison:
        labeled = self.predict_labeled(data, options)
        labels = labeled.labels
        constant = np.broadcast_to(labels.mean(axis=0), labels.shape)
        both_predictions = (labeled.predictions, constant)
        if self._is_classifier:
            metric_name = "log loss"
            losses = [compute_row_log_losses(labels, values) for values in both_predictions]
        else:
            metric_name, scales = "standardized absolute error", compute_column_scales(labels)
            losses = [np.abs(labels - values) / scales for values in both_predictions]
        comparison = BaselineComparison(
            baseline_description="always predicts each target's mean in these rows",
            baseline_metrics=self._compute_metrics(labels, constant),
            unit="rows",
            metric_name=metric_name,
            model_scores=losses[0].mean(axis=1),
            baseline_scores=losses[1].mean(axis=1),
            slice_columns=labeled.select_columns(slice_columns),
            labeled_predictions=labeled,
        )
        return self._add_breakdowns(comparison, labeled, slice(None))

    @property
    @override
    def signature(self) -> ModelSignature:
        return ModelSignature.from_schema(self.kind, self._model.target_names, self.input_schema)

    @cached_property
    @override
    def metadata(self) -> ModelMetadata:
        metadata = super().metadata
        return replace(
            metadata,
            column_roles=dict.fromkeys(self._target_columns, "target"),
            prediction_name="probability" if self._is_classifier else "prediction",
            target_names=list(map(str, self._model.target_names)),
            summary={"targets": len(self._model.target_names)},
        )
