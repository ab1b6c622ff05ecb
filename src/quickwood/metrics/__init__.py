"""Evaluation metrics over NumPy arrays: classification, regression, ranking and CTR."""

from quickwood.metrics.classification import (
    compute_auc,
    compute_error_rate,
    compute_group_aucs,
    compute_log_loss,
    compute_row_log_losses,
)
from quickwood.metrics.custom import wrap_custom_metric
from quickwood.metrics.ranking import QueryGroups, create_ndcg_scorer
from quickwood.metrics.registry import (
    METRICS,
    EvalMetric,
    Metric,
    MetricScorer,
    NdcgMetric,
    RowMetric,
    SurvivalMetric,
    list_eval_metrics,
    select_metric,
)
from quickwood.metrics.regression import (
    compute_absolute_error,
    compute_huber_loss,
    compute_pinball_loss,
    compute_rmse,
    compute_squared_error,
    compute_tweedie_deviance,
)

__all__ = [
    "METRICS",
    "EvalMetric",
    "Metric",
    "MetricScorer",
    "NdcgMetric",
    "QueryGroups",
    "RowMetric",
    "SurvivalMetric",
    "compute_absolute_error",
    "compute_auc",
    "compute_error_rate",
    "compute_group_aucs",
    "compute_huber_loss",
    "compute_log_loss",
    "compute_pinball_loss",
    "compute_rmse",
    "compute_row_log_losses",
    "compute_squared_error",
    "compute_tweedie_deviance",
    "create_ndcg_scorer",
    "list_eval_metrics",
    "select_metric",
    "wrap_custom_metric",
]
