"""The public metric names, and the resolution of the `eval_metric` parameter."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from quickwood.core.errors import InputError
from quickwood.metrics.aggregation import compute_weighted_mean
from quickwood.metrics.classification import compute_auc, compute_error_rate, compute_log_loss
from quickwood.metrics.ranking import QueryGroups, create_ndcg_scorer
from quickwood.metrics.regression import compute_absolute_error, compute_rmse, compute_squared_error

type EvalMetric = str | Callable[..., float] | None
type MetricScorer = Callable[[np.ndarray], float]  # from predictions to the metric's value
type Metric = RowMetric | NdcgMetric | SurvivalMetric


@dataclass(frozen=True)
class RowMetric:
    """A metric that needs no query groups.

    Attributes
    ----------
    name : str
        The value of `eval_metric`, and the key in results.
    compute : callable
        Maps `(target, prediction, weight)` to the value. `weight` may be None.
    higher_is_better : bool, default=False
    is_classification : bool, default=False
        Whether predictions must be class probabilities.
    """

    name: str
    compute: Callable[[np.ndarray, np.ndarray, np.ndarray | None], float]
    higher_is_better: bool = False
    is_classification: bool = False

    def bind(
        self, target: np.ndarray, weight: np.ndarray | None, group: np.ndarray | None
    ) -> MetricScorer:
        """Return a function that scores predictions for these rows. `group` is ignored."""
        return lambda prediction: self.compute(target, prediction, weight)


@dataclass(frozen=True, eq=False, kw_only=True)
class RelativeMetric(RowMetric):
    """The mean over several targets of a loss divided by that of the best constant.

    Attributes
    ----------
    base_metric : RowMetric
        The loss of the first target.
    constant_losses : ndarray of shape (target_count,)
    """

    base_metric: RowMetric
    constant_losses: np.ndarray

    @classmethod
    def from_metrics(cls, metrics: Sequence[RowMetric], constant_losses: np.ndarray) -> Self:
        """Combine the loss of each target."""
        base_metric, inverse_losses = metrics[0], 1 / constant_losses

        def compute_relative_loss(
            target: np.ndarray, prediction: np.ndarray, weight: np.ndarray | None
        ) -> float:
            if base_metric is METRICS["squared_error"]:  # avoids a loop in every round
                return compute_weighted_mean(
                    np.square(target - prediction) * inverse_losses, weight
                )
            columns = zip(metrics, target.T, prediction.T, strict=True)
            losses = [
                metric.compute(actual, predicted, weight) for metric, actual, predicted in columns
            ]
            return float(np.mean(losses * inverse_losses))

        return cls(
            f"relative_{base_metric.name}",
            compute_relative_loss,
            base_metric=base_metric,
            constant_losses=constant_losses,
        )


@dataclass(frozen=True)
class NdcgMetric:
    """The unweighted mean over queries of NDCG at the cutoff rank `k`."""

    k: int
    higher_is_better: ClassVar[bool] = True
    is_classification: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The value of `eval_metric`, and the key in results."""
        return f"ndcg@{self.k}"

    def bind(
        self, target: np.ndarray, weight: np.ndarray | None, group: np.ndarray | None
    ) -> MetricScorer:
        """Return a function that scores predictions for these rows. `weight` is ignored."""
        assert group is not None
        return create_ndcg_scorer(QueryGroups(group, target), self.k)


@dataclass(frozen=True)
class SurvivalMetric:
    """A metric of censored durations. `create_scorer` takes `(target, weight)`, and sorts once."""

    name: str
    create_scorer: Callable[[np.ndarray, np.ndarray | None], MetricScorer]
    higher_is_better: bool = False
    is_classification: ClassVar[bool] = False

    def bind(
        self, target: np.ndarray, weight: np.ndarray | None, group: np.ndarray | None
    ) -> MetricScorer:
        """Return a function that scores predictions for these rows. `group` is ignored."""
        return self.create_scorer(target, weight)


METRICS: dict[str, RowMetric] = {
    metric.name: metric
    for metric in (
        RowMetric("log_loss", compute_log_loss, is_classification=True),
        RowMetric("error_rate", compute_error_rate, is_classification=True),
        RowMetric("auc", compute_auc, higher_is_better=True, is_classification=True),
        RowMetric("squared_error", compute_squared_error),
        RowMetric("rmse", compute_rmse),
        RowMetric("absolute_error", compute_absolute_error),
    )
}


def list_eval_metrics(eval_metric: EvalMetric | Sequence[EvalMetric]) -> list[EvalMetric]:
    """Return the entries of the parameter `eval_metric`. The first decides early stopping."""
    return (
        list(eval_metric)
        if isinstance(eval_metric, Sequence) and not isinstance(eval_metric, str)
        else [eval_metric]
    )


def select_metric(
    eval_metric: str | None,
    default_metric: Metric,
    target: np.ndarray,
    *,
    is_multiclass: bool,
    has_groups: bool,
) -> Metric:
    """Return the metric for the name `eval_metric`, or for None the `default_metric`.

    Raises InputError if the name is unknown, or the metric does not apply to `target`.
    """
    name = default_metric.name if eval_metric is None else str(eval_metric)
    if name in METRICS:
        _validate_target(METRICS[name], target, is_multiclass)
        return METRICS[name]
    if name == default_metric.name and isinstance(default_metric, RowMetric):
        return default_metric
    if has_groups and (match := re.fullmatch(r"ndcg@([1-9]\d*)", name)):
        return NdcgMetric(int(match[1]))
    valid_names = ", ".join(map(repr, dict.fromkeys([default_metric.name, *METRICS])))
    raise InputError(f"eval_metric must be a function or one of {valid_names}, got {eval_metric!r}")


def _validate_target(metric: RowMetric, target: np.ndarray, is_multiclass: bool) -> None:
    if is_multiclass:
        if metric.is_classification:
            return
        reason = "it is a regression metric, and the target has more than two classes"
    elif not metric.is_classification or 0 <= target.min() <= target.max() <= 1:
        return
    else:
        reason = f"it requires values from 0 to 1, got {target.min():g} to {target.max():g}"
    raise InputError(f"eval_metric={metric.name!r} cannot score this kind of target: {reason}")
