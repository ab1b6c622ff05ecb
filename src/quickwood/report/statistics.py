"""The statistics that the plots show. Computing them needs no Matplotlib."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quickwood.data import (
    Column,
    ColumnName,
    NumericColumn,
    Table,
    TimestampColumn,
    resolve_column_name,
)
from quickwood.explain.tables import to_display_values
from quickwood.features.pipeline import densify_columns
from quickwood.features.target import compute_column_scales
from quickwood.model_api import FittedModel, LabeledPredictions

SAMPLE_ROW_COUNT = 1000
_MAX_SHAP_VALUES = 1 << 25
_MAX_GRID_POINTS = 32
_MAX_GRID_CATEGORIES = 12
_MAX_OUTLIER_FRACTION = 0.1  # on each side
_MIN_OUTLIER_GAP = 5  # relative to the range of the other values
_Z_95 = 1.96


class PartialDependence(NamedTuple):
    column: ColumnName
    grid: np.ndarray  # numbers, datetimes or strings
    mean_predictions: np.ndarray  # (grid points, outputs)
    outlier_fraction: float = 0.0  # of the rows, whose values the grid omits


class CalibrationCurve(NamedTuple):
    predicted: np.ndarray
    observed: np.ndarray
    margin_of_error: np.ndarray  # half the width of a 95% interval


def compute_gain_importance(model: FittedModel) -> dict[ColumnName, float]:
    """Return the fraction of the total split gain for each column, or else for each feature."""
    if model.metadata.column_gains is not None:
        return model.metadata.column_gains
    gains = model.booster.compute_feature_gains()
    return dict(zip(model.metadata.feature_names, gains / (gains.sum() or 1), strict=True))


def compute_shap_importance(model: FittedModel, table: Table) -> dict[ColumnName, float]:
    """Return each column's mean absolute SHAP value, summed over the outputs."""
    names = model.metadata.schema.names
    values_per_row = len(names) * len(model.booster.base_score)
    values = model.compute_shap_values(
        table.take_rows(slice(_MAX_SHAP_VALUES // values_per_row + 1))
    )
    means = np.abs(values[..., :-1]).mean(axis=0)
    if model.metadata.target_names and not model.metadata.class_names:  # each has its own unit
        means /= compute_column_scales(values.sum(axis=-1))[:, None]
    return dict(zip(names, np.atleast_2d(means).sum(axis=0), strict=True))


def compute_partial_dependence(
    model: FittedModel, table: Table, name: ColumnName
) -> PartialDependence:
    """Average the predictions of `table` with the column `name` set to each grid value."""
    schema = model.metadata.schema
    name = resolve_column_name(name, schema.names)
    column = densify_columns(table, list(schema.names), [name])[name]
    values = to_display_values(column, schema[name])
    is_outlier = np.zeros(len(values), bool)
    if isinstance(column, TimestampColumn):
        values = column.to_local_timestamps().view("M8[us]")
        # Sentinels such as year 1 or 9999 would overflow Matplotlib's date axis. NaT fails too.
        is_plottable = (values > np.datetime64("1000")) & (values < np.datetime64("3000"))
        is_outlier = _find_outliers(np.where(is_plottable, column.timestamps_us, np.nan))
        grid_rows = _select_quantile_rows(values, is_plottable & ~is_outlier)
    elif isinstance(column, NumericColumn):
        is_outlier = _find_outliers(values.astype(np.float64))
        grid_rows = _select_quantile_rows(values, np.isfinite(values) & ~is_outlier)
    else:
        _, first_rows, counts = np.unique(values, return_index=True, return_counts=True)
        grid_rows = first_rows[np.argsort(-counts, kind="stable")[:_MAX_GRID_CATEGORIES]]
    means = np.empty((len(grid_rows), len(model.booster.base_score)))
    for index, row in enumerate(grid_rows):
        constant_column = column.take_rows(np.full(table.row_count, row))
        modified = _replace_column(table, list(schema.names), name, constant_column)
        means[index] = model.predict_table(modified).mean(axis=0)
    return PartialDependence(name, values[grid_rows], means, float(is_outlier.mean()))


def _find_outliers(values: np.ndarray) -> np.ndarray:
    """Return a mask of the extreme `values` that a wide gap separates from the others."""
    is_outlier = np.zeros(len(values), bool)
    for signed_values in (values, -values):
        ascending = np.sort(signed_values[np.isfinite(values)])
        tail_size = int(_MAX_OUTLIER_FRACTION * len(ascending))
        if tail_size:
            tail = ascending[-tail_size - 1 :]
            spans = tail[:-1] - ascending[tail_size]
            is_gap = (spans > 0) & (np.diff(tail) / _MIN_OUTLIER_GAP > spans)
            is_outlier |= signed_values > tail[:-1][is_gap].min(initial=np.inf)
    return is_outlier


def _select_quantile_rows(values: np.ndarray, is_present: np.ndarray) -> np.ndarray:
    """Return rows with distinct ascending values: all of them, or evenly spaced quantiles."""
    rows = np.flatnonzero(is_present)[np.argsort(values[is_present])]
    if len(np.unique(values[rows])) > _MAX_GRID_POINTS:
        rows = rows[(np.linspace(0.01, 0.99, _MAX_GRID_POINTS) * len(rows)).astype(int)]
    return rows[np.unique(values[rows], return_index=True)[1]]


def _replace_column(
    table: Table, names: list[ColumnName], name: ColumnName, column: Column
) -> Table:
    if table.matrix is None:
        return table.with_column(name, column)
    assert isinstance(column, NumericColumn)
    matrix, index = table.matrix, names.index(name)
    blocks = [matrix[:, :index], column.values[:, None], matrix[:, index + 1 :]]
    if isinstance(matrix, np.ndarray):
        return Table(None, table.row_count, np.hstack(blocks), names)
    from scipy import sparse

    return Table(None, table.row_count, sparse.hstack(blocks, format="csr"), names)


def compute_calibration_curve(labeled: LabeledPredictions, bin_count: int) -> CalibrationCurve:
    """Average the outcomes and predictions within quantile bins of the predictions."""
    if labeled.is_multi_target:  # pools the targets
        labeled = labeled.standardize_targets()
        labeled = replace(
            labeled, labels=labeled.labels.ravel(), predictions=labeled.predictions.ravel()
        )
    outcomes, predictions = labeled.to_scalar_outcomes()
    weights = np.ones(len(outcomes)) if labeled.weights is None else labeled.weights
    outcomes, predictions, weights = (
        array[weights > 0] for array in (outcomes, predictions, weights)
    )
    cuts = np.quantile(predictions, np.arange(1, bin_count) / bin_count)
    _, bins = np.unique(cuts.searchsorted(predictions, "right"), return_inverse=True)
    weights = weights / np.bincount(bins, weights)[bins]
    observed = np.bincount(bins, weights * outcomes)
    variances = np.bincount(bins, np.square(weights * (outcomes - observed[bins])))
    predicted = np.bincount(bins, weights * predictions)
    return CalibrationCurve(predicted, observed, _Z_95 * np.sqrt(variances))


def compute_top_means(
    labels: np.ndarray, scores: np.ndarray, fractions: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the mean label of each top fraction of the weight by score. Ties are interpolated."""
    weights = np.ones(len(labels)) if weights is None else weights
    _, tie_groups = np.unique(-scores, return_inverse=True)
    cumulative_weights = np.append(0, np.bincount(tie_groups, weights).cumsum())
    cumulative_labels = np.append(0, np.bincount(tie_groups, weights * labels).cumsum())
    top_weights = fractions * cumulative_weights[-1]
    return np.interp(top_weights, cumulative_weights, cumulative_labels) / top_weights
