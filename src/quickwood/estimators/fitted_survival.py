"""`FittedModel` for a regressor with `loss="cox"` or `loss="aft"`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import override

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data import ColumnName, RawTable, TableLike
from quickwood.estimators.fitted_model import FittedTableModel
from quickwood.estimators.survival_scoring import (
    compute_concordance,
    split_survival_target,
    to_risks,
)
from quickwood.metrics.survival import (
    RiskSets,
    compute_aft_losses,
    compute_log_durations,
    get_event_mask,
)
from quickwood.model_api import (
    BaselineComparison,
    EvaluateOptions,
    LabeledPredictions,
    MetricValues,
    ModelMetadata,
    ModelSignature,
)
from quickwood.model_api.unit_metrics import UnitMetrics
from quickwood.objectives import Labels
from quickwood.objectives.survival import fit_log_normal

_PREDICTION_NAMES = {"cox": "relative hazard", "aft": "median duration"}


class FittedSurvivalModel(FittedTableModel):
    """A survival model. Its metrics are the concordance index and its loss."""

    @property
    def _loss(self) -> str:
        return str(self._model.survival_loss)

    @property
    @override
    def signature(self) -> ModelSignature:
        """The loss is part of the kind, because it decides the direction of the predictions."""
        return replace(super().signature, kind=f"{self.kind} with loss={self._loss!r}")

    @cached_property
    @override
    def metadata(self) -> ModelMetadata:
        metadata, event_column = super().metadata, self._model.event_column
        return replace(
            metadata,
            column_roles=metadata.column_roles | ({event_column: "event"} if event_column else {}),
            prediction_name=_PREDICTION_NAMES[self._loss],
            summary=metadata.summary | {"prediction": _PREDICTION_NAMES[self._loss]},
        )

    @override
    def predict_labeled(self, data: TableLike, options: EvaluateOptions) -> LabeledPredictions:
        raise InputError(
            f"calibration and lift need uncensored labels, but the model has loss={self._loss!r}"
        )

    def _predict_censored(self, data: TableLike, options: EvaluateOptions) -> LabeledPredictions:
        """Return the rows with their predictions, and signed durations as labels."""
        options.require_subset(("target", "event"), "survival model")
        features, target = split_survival_target(
            self._model, data, self._get_target(options), options.event
        )
        table = self.sample_table(features, features.row_count)
        return LabeledPredictions(self.input_schema, table, target, self.predict_table(table))

    def _compute_losses(
        self, target: np.ndarray, predictions: np.ndarray, scale: float | None = None
    ) -> np.ndarray:
        if self._loss == "cox":
            return RiskSets(target).linearize_cox_loss(predictions)
        residuals = compute_log_durations(target) - compute_log_durations(predictions)
        scale = scale or self._model.settings["aft_scale"]
        return compute_aft_losses(residuals, get_event_mask(target), scale)

    def _count_pairs(self, labeled: LabeledPredictions) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's concordant and comparable pairs, divided by the mean of the latter."""
        risks = to_risks(self._model, labeled.predictions)
        concordant, comparable = RiskSets(labeled.labels).count_pairs(risks)
        mean_count = comparable.mean() or np.nan
        return concordant / mean_count, comparable / mean_count

    @override
    def evaluate(self, data: TableLike, options: EvaluateOptions) -> MetricValues:
        labeled = self._predict_censored(data, options)
        target, predictions = labeled.labels, labeled.predictions
        return {
            "rows": len(target),
            "events": int(get_event_mask(target).sum()),
            "concordance": compute_concordance(self._model, target, predictions, None),
            self._loss: float(self._compute_losses(target, predictions).mean()),
        }

    @override
    def compute_unit_metrics(self, data: RawTable, options: EvaluateOptions) -> UnitMetrics:
        labeled = self._predict_censored(data, options)
        concordant, comparable = self._count_pairs(labeled)
        concordance = concordant.mean()
        values = {  # the concordance index is a ratio of U-statistics of degree 2
            "concordance": concordance + 2 * (concordant - concordance * comparable),
            self._loss: self._compute_losses(labeled.labels, labeled.predictions),
        }
        return UnitMetrics("rows", np.arange(len(concordant)), values)

    @override
    def compare_with_baseline(
        self,
        data: RawTable,
        options: EvaluateOptions,
        metrics: MetricValues,
        slice_columns: Sequence[ColumnName],
    ) -> BaselineComparison:
        """Compare with a constant. A slice's gain is Somers' D of the pairs with a row in it."""
        labeled = self._predict_censored(data, options)
        concordant, comparable = self._count_pairs(labeled)
        location, scale = fit_log_normal(Labels(labeled.labels[:, None]))
        constant = np.full(len(concordant), np.exp(location))
        constant_loss = float(self._compute_losses(labeled.labels, constant, scale).mean())
        comparison = BaselineComparison(
            baseline_description="gives every row the same risk",
            baseline_metrics={"concordance": 0.5, self._loss: constant_loss},
            unit="rows",
            metric_name="relative count of discordant pairs",
            model_scores=np.nan_to_num(comparable - concordant),
            baseline_scores=np.nan_to_num(comparable / 2),
            slice_columns=labeled.select_columns(slice_columns),
        )
        return self._add_breakdowns(comparison, labeled, slice(None))
