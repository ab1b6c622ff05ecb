"""Paired comparison of two models on the same labeled rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.validation import validate_parameter
from quickwood.data import (
    MISSING_CODE,
    ColumnLike,
    ColumnName,
    RawTable,
    TableLike,
    build_vocabulary,
    prefix_errors,
    split_target,
    to_name_list,
    to_raw_table,
)
from quickwood.data.raw_column import take_rows
from quickwood.data.targets import read_nonnegative_weights
from quickwood.metrics.intervals import CONFIDENCE_LEVEL, DEFAULT_CONFIDENCE, compute_mean_interval
from quickwood.model_api.evaluation import EvaluateOptions, require_positive_total
from quickwood.model_api.loading import to_fitted_model
from quickwood.model_api.protocol import FittedModel
from quickwood.model_api.unit_metrics import ALL_TARGETS, UnitMetrics

_DEFAULT_CLUSTER = "user_id"
_LOSSES = ("log_loss", "error_rate", "rmse", "absolute_error", "cox", "aft")


def compare_models(
    old: object,
    new: object,
    rows: TableLike,
    cluster: ColumnName | ColumnLike | None = None,
    *,
    y: ColumnName | ColumnLike | None = None,
    group: ColumnName | ColumnLike | None = None,
    event: ColumnName | ColumnLike | None = None,
    k: int | None = None,
    replay: bool | None = None,
    confidence: float = DEFAULT_CONFIDENCE,
) -> dict[str, Any]:
    """Compute paired differences in the metrics of two models, with cluster-robust intervals.

    Parameters
    ----------
    old, new : estimator, ClickModel or Recommender
        Fitted models of the same task. A classifier can be compared with a click model.
    rows : table or path
        Labeled rows, or later events for recommenders, on which neither model was trained. A
        click model's `weight` column weights the metrics of both models.
    cluster : column name or array-like of shape (rows,), default=None
        The ids within which rows may be correlated. By default the models' user or entity column,
        or else "user_id" if `rows` has it. A row with a missing id is a cluster of its own.
    y, group, event, k, replay : default=None
        As in `write_report`.
    confidence : float, default=0.95
        The coverage of each interval.

    Returns
    -------
    comparison : dict
        "metrics" maps each metric to its "old" and "new" value, their "difference" (new minus
        old), its "lower" and "upper" bound, and "better": "new", "old", or None if the interval
        contains 0. The other keys are the number of "rows", "queries" or "users", the "cluster"
        column, the number of "clusters", and "confidence".
    """
    options = EvaluateOptions(y, group, k, None, replay, event)
    models = to_fitted_model(old), to_fitted_model(new)
    return compare_fitted_models(*models, to_raw_table(rows), options, cluster, confidence)


def compare_fitted_models(
    old: FittedModel,
    new: FittedModel,
    data: RawTable,
    options: EvaluateOptions,
    cluster: ColumnName | ColumnLike | None = None,
    confidence: float = DEFAULT_CONFIDENCE,
) -> dict[str, Any]:
    """Return the result of `compare_models`."""
    validate_parameter("confidence", confidence, CONFIDENCE_LEVEL)
    if not data.row_count:
        raise InputError("rows is empty: there are no rows to compare on")
    old_targets, new_targets = (to_name_list(model.signature.target) for model in (old, new))
    matches_outcomes = options.target is None and bool(old_targets and new_targets)
    if matches_outcomes and set(old_targets).isdisjoint(new_targets):
        raise InputError(
            f"old predicts {old.signature.target!r} and new predicts {new.signature.target!r}: "
            "give the labels as y or --target"
        )
    if cluster is None:
        cluster = _find_cluster_column(old, new, data)
    clusters = read_clusters(data, cluster)
    weights = _read_weights(old, new, data)
    options = replace(options, row_weights=weights)
    old_units, new_units = _compute_common_units(old, new, data, options)
    if matches_outcomes:
        old_units = _rename_metrics(old_units, old_targets, new_units, new_targets)
    row_indices, old_indices, new_indices = np.intersect1d(
        old_units.row_indices, new_units.row_indices, return_indices=True
    )
    names = [name for name in new_units.values if name in old_units.values]
    if old_units.unit != new_units.unit or not names:
        raise InputError(f"old is a {old.kind} and new is a {new.kind}, which share no metric")
    if not len(row_indices):
        raise InputError(f"old and new can be evaluated on no common {new_units.unit}")

    cluster_column = cluster if isinstance(cluster, str | int) else None
    clusters = clusters[row_indices]
    weights = np.ones(len(row_indices)) if weights is None else weights[row_indices]
    metrics = {}
    for name in names:
        metric = name.rpartition(" ")[2]  # the outcome's name may precede it
        old_values, new_values = old_units.values[name], new_units.values[name]
        pairs = np.stack([old_values[old_indices], new_values[new_indices]]).astype(np.float64)
        is_defined = ~np.isnan(pairs).any(axis=0) & (weights > 0)
        # One user's rows share a "user_auc", so its interval needs them in one cluster.
        if is_defined.any() and (metric != "user_auc" or cluster_column == new.user_column):
            metrics[name] = _compare_values(
                metric, pairs[:, is_defined], clusters[is_defined], weights[is_defined], confidence
            )
    return {
        new_units.unit: len(row_indices),
        "cluster": cluster_column,
        "clusters": len(np.unique(clusters)),
        "confidence": confidence,
        "metrics": metrics,
    }


def _rename_metrics(
    units: UnitMetrics,
    targets: list[ColumnName],
    new_units: UnitMetrics,
    new_targets: list[ColumnName],
) -> UnitMetrics:
    """Return `units` with the metric names of `new_units`.

    A metric's name is prefixed with that of its target, or else belongs to the first target.
    """
    values = {}
    for name, unit_values in units.values.items():
        target, _, metric = name.rpartition(" ")
        target = target or str(targets[0])
        if target == str(new_targets[0]) and metric in new_units.values:
            values[metric] = unit_values
        elif target != ALL_TARGETS or set(targets) == set(new_targets):
            values[f"{target} {metric}"] = unit_values
    return replace(units, values=values)


def _find_cluster_column(old: FittedModel, new: FittedModel, data: RawTable) -> ColumnName | None:
    names = [new.user_column, old.user_column]
    for model in (new, old):
        entity_columns: Any = model.metadata.settings.get("entity_columns")
        names += to_name_list(entity_columns)[:1]
    return next((name for name in (*names, _DEFAULT_CLUSTER) if name and name in data), None)


def _read_weights(old: FittedModel, new: FittedModel, data: RawTable) -> np.ndarray | None:
    """Return the weight column of `new`, or else of `old`. Both models are scored with it."""
    for name in (new.weight_column, old.weight_column):
        if name is not None and name in data:
            with prefix_errors(f"column {name!r}"):
                return require_positive_total(read_nonnegative_weights(data[name]))
    return None


def read_clusters(data: RawTable, cluster: ColumnName | ColumnLike | None) -> np.ndarray:
    """Return each row's cluster index."""
    row_indices = np.arange(data.row_count)
    if cluster is None:
        return row_indices
    with prefix_errors("cluster"):
        vocabulary, codes = build_vocabulary(split_target(data, cluster)[1])
    return np.where(codes == MISSING_CODE, vocabulary.size + row_indices, codes)


def _compute_common_units(
    old: FittedModel, new: FittedModel, data: RawTable, options: EvaluateOptions
) -> tuple[UnitMetrics, UnitMetrics]:
    """Evaluate both models, on only the rows that both can score, since AUC depends on the set."""
    with prefix_errors("old"):
        old_units = old.compute_unit_metrics(data, options)
    with prefix_errors("new"):
        new_units = new.compute_unit_metrics(data, options)
    rows = np.intersect1d(old_units.row_indices, new_units.row_indices)
    has_all_rows = len(rows) == len(old_units.row_indices) == len(new_units.row_indices)
    if has_all_rows or not len(rows) or {old_units.unit, new_units.unit} != {"rows"}:
        return old_units, new_units
    if not isinstance(options.target, str | int | None):
        options = replace(options, target=take_rows(split_target(data, options.target)[1], rows))
    if options.row_weights is not None:
        options = replace(options, row_weights=options.row_weights[rows])
    old_units, new_units = _compute_common_units(old, new, data.take_rows(rows), options)
    return (
        replace(old_units, row_indices=rows[old_units.row_indices]),
        replace(new_units, row_indices=rows[new_units.row_indices]),
    )


def _compare_values(
    metric: str, pairs: np.ndarray, clusters: np.ndarray, weights: np.ndarray, confidence: float
) -> dict[str, Any]:
    """Return one entry of "metrics". `pairs` has the old and the new value of each unit."""
    old_mean, new_mean = np.average(pairs, axis=1, weights=weights).tolist()
    difference, lower, upper = compute_mean_interval(
        pairs[1] - pairs[0], clusters, weights, confidence
    )
    if metric == "calibration":
        is_new_better = abs(new_mean - 1) < abs(old_mean - 1)
    else:
        is_new_better = (difference < 0) == (metric in _LOSSES)
    return {
        "old": old_mean,
        "new": new_mean,
        "difference": difference,
        "lower": lower,
        "upper": upper,
        "better": ("new" if is_new_better else "old") if lower > 0 or upper < 0 else None,
    }
