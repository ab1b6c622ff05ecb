"""The options and results of evaluating a model on labeled rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data import (
    Column,
    ColumnLike,
    ColumnName,
    ColumnType,
    Schema,
    Table,
    TimestampColumn,
)
from quickwood.features.pipeline import densify_columns
from quickwood.features.target import compute_column_scales
from quickwood.metrics.intervals import DEFAULT_CONFIDENCE

type TypedColumns = dict[ColumnName, tuple[Column, ColumnType]]

DEFAULT_K = 10


def require_positive_total(weights: np.ndarray) -> np.ndarray:
    """Return the sample `weights` of the evaluated rows. Raise `InputError` if all are 0."""
    if not weights.any():
        raise InputError("the weight of every evaluated row is 0")
    return weights


@dataclass(frozen=True)
class EvaluateOptions:
    """The options of `quickwood evaluate`. None means that an option was not given."""

    target: ColumnName | ColumnLike | None = None
    group: ColumnName | ColumnLike | None = None
    k: int | None = None
    by: Sequence[ColumnName] | None = None
    replay: bool | None = None
    event: ColumnName | ColumnLike | None = None
    row_weights: np.ndarray | None = None  # for `compute_unit_metrics`; not an option of the user

    def require_subset(self, supported: Iterable[str], kind: str) -> None:
        """Raise `InputError` if an option outside `supported` was given."""
        for name in sorted(vars(self).keys() - {*supported, "row_weights"}):
            if getattr(self, name) is not None:
                raise InputError(f"a {kind} does not support the option {name!r}")

    @property
    def cutoff(self) -> int:
        """The list length of ranking metrics."""
        return DEFAULT_K if self.k is None else self.k


@dataclass(frozen=True)
class PolicyOptions:
    """The arguments of `ClickModel.evaluate_policy` that are not those of `rank`."""

    propensity: ColumnName
    context_columns: Sequence[ColumnName] | None = None
    cluster: ColumnName | ColumnLike | None = None
    confidence: float = DEFAULT_CONFIDENCE


@dataclass(frozen=True)
class LabeledPredictions:
    """Typed rows with their labels and the model's predictions."""

    schema: Schema
    table: Table
    labels: np.ndarray  # (rows,), or (rows, targets); class codes for a classifier
    predictions: np.ndarray  # likewise, or (rows, classes) for three or more classes
    weights: np.ndarray | None = None  # (rows,)

    @property
    def is_multiclass(self) -> bool:
        return self.predictions.ndim > self.labels.ndim

    @property
    def is_multi_target(self) -> bool:
        return self.labels.ndim > 1

    def select_target(self, index: int) -> Self:
        """Return the labels and the predictions of one of several targets."""
        return replace(self, labels=self.labels[:, index], predictions=self.predictions[:, index])

    def standardize_targets(self) -> Self:
        """Return a copy in which several numeric targets have mean 0 and variance 1."""
        if not self.is_multi_target or self.labels.dtype.kind != "f":
            return self
        means, scales = self.labels.mean(axis=0), compute_column_scales(self.labels)
        labels, predictions = (self.labels - means) / scales, (self.predictions - means) / scales
        return replace(self, labels=labels, predictions=predictions)

    def select_columns(self, names: Sequence[ColumnName]) -> TypedColumns:
        """Return the named columns with their types. Sparse columns are made dense."""
        dense_table = densify_columns(self.table, list(self.schema.names), list(names))
        return {name: (dense_table[name], self.schema[name]) for name in names}

    def to_scalar_outcomes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (observed, predicted), each (rows,). For multiclass: accuracy and confidence.

        For several targets, these are the means of `standardize_targets`.
        """
        if self.is_multi_target:
            standardized = self.standardize_targets()
            return standardized.labels.mean(axis=1), standardized.predictions.mean(axis=1)
        if not self.is_multiclass:
            return self.labels.astype(np.float64), self.predictions
        is_correct = self.predictions.argmax(axis=1) == self.labels
        return is_correct.astype(np.float64), self.predictions.max(axis=1)


class ColdStartGroups(NamedTuple):
    """The index in `labels` of each evaluation unit, and a sentence that defines cold."""

    indices: np.ndarray
    labels: Sequence[object]
    description: str


@dataclass(frozen=True)
class BaselineComparison:
    """A model beside a trivial baseline, overall and for each evaluation unit."""

    baseline_description: str  # completes the sentence "The baseline ..."
    baseline_metrics: Mapping[str, float | None]
    unit: Literal["rows", "queries", "users"]
    metric_name: str
    model_scores: np.ndarray  # the metric of each unit
    baseline_scores: np.ndarray
    slice_columns: TypedColumns  # one value for each unit
    labeled_predictions: LabeledPredictions | None = None
    times: TimestampColumn | None = None  # of each unit
    cold_start: ColdStartGroups | None = None

    @cached_property
    def losses(self) -> tuple[np.ndarray, np.ndarray]:
        """The model's and the baseline's loss of each unit. That of a query or user is 1 - NDCG."""
        if self.unit == "rows":
            return self.model_scores, self.baseline_scores
        return 1 - self.model_scores, 1 - self.baseline_scores

    @cached_property
    def weights(self) -> np.ndarray:
        """The sample weight of each unit."""
        labeled = self.labeled_predictions
        if labeled is None or labeled.weights is None:
            return np.ones(len(self.model_scores))
        return labeled.weights

    def compute_mean(self, unit_values: np.ndarray) -> float:
        return float(np.average(unit_values, weights=self.weights))

    @property
    def gain(self) -> float:
        """The fraction of the baseline's loss that the model removes; NaN if there is none."""
        model_loss, baseline_loss = map(self.compute_mean, self.losses)
        return 1 - model_loss / baseline_loss if baseline_loss else np.nan
