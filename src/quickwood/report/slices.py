"""Finding the data slices on which a model is worst, or most biased."""

from collections import Counter
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from quickwood.data import (
    CategoricalColumn,
    Column,
    ColumnName,
    ColumnType,
    EmbeddingColumn,
    MultiCategoricalColumn,
    TimestampColumn,
)
from quickwood.data.slicing import RowSlices, slice_column
from quickwood.explain.tables import to_display_values
from quickwood.metrics.aggregation import divide_or_nan
from quickwood.model_api import BaselineComparison
from quickwood.report.formatting import format_threshold

_MIN_UNIT_COUNT = 30
_MIN_UNIT_FRACTION = 0.005
_MAX_DISTINCT_VALUES = 20  # a column with more is sliced into deciles
_MAX_LISTED_SLICES = 8
_MAX_LISTED_SLICES_PER_COLUMN = 3
# Among hundreds of slices, a bias of two standard errors would often be noise.
_BIAS_STANDARD_ERRORS = 3.0
_MIN_RELATIVE_LOSS = 1e-6  # keeps the rank of a slice finite if the baseline is exact on it


class SliceStatistics(NamedTuple):
    """Means over the evaluation units (rows, queries or users) in one slice."""

    column: ColumnName
    label: str
    unit_count: int
    model_score: float
    baseline_score: float
    gain: float  # as `BaselineComparison.gain`; negative if the baseline is better
    mean_outcome: float
    mean_prediction: float
    degradation_lower_bound: float  # of how much lower `gain` is than overall
    bias_lower_bound: float  # of the distance between `mean_outcome` and `mean_prediction`


def find_slices(
    comparison: BaselineComparison,
) -> tuple[list[SliceStatistics], list[SliceStatistics]]:
    """Return the slices that gain least over the baseline, and the most biased ones."""
    slices = [
        statistics
        for name in comparison.slice_columns
        for statistics in _compute_slice_statistics(comparison, name)
    ]
    return (
        _select_top_slices(slices, attrgetter("degradation_lower_bound")),
        _select_top_slices(slices, attrgetter("bias_lower_bound")),
    )


def _select_top_slices(
    slices: list[SliceStatistics], get_severity: Callable[[SliceStatistics], float]
) -> list[SliceStatistics]:
    selected, column_counts = [], Counter[ColumnName]()
    for statistics in sorted(slices, key=get_severity, reverse=True):
        column_counts[statistics.column] += 1
        has_capacity = column_counts[statistics.column] <= _MAX_LISTED_SLICES_PER_COLUMN
        if get_severity(statistics) > 0 and has_capacity:
            selected.append(statistics)
    return selected[:_MAX_LISTED_SLICES]


def _compute_slice_statistics(
    comparison: BaselineComparison, name: ColumnName
) -> Iterator[SliceStatistics]:
    column, column_type = comparison.slice_columns[name]
    if isinstance(column, EmbeddingColumn):
        return
    slices = slice_column(column, _MAX_DISTINCT_VALUES)
    weights, total_count = comparison.weights, np.count_nonzero(comparison.weights)
    unit_counts = np.bincount(slices.slice_indices, weights[slices.rows] > 0)
    weight_sums = np.bincount(slices.slice_indices, weights[slices.rows])
    min_count = max(_MIN_UNIT_COUNT, _MIN_UNIT_FRACTION * total_count)
    eligible = np.flatnonzero((unit_counts >= min_count) & (unit_counts < total_count))

    def compute_means(values: np.ndarray) -> np.ndarray:
        sums = np.bincount(slices.slice_indices, (weights * values)[slices.rows])
        return sums[eligible] / weight_sums[eligible]

    def compute_standard_errors(values: np.ndarray) -> np.ndarray:
        variances = compute_means(np.square(values)) - np.square(compute_means(values))
        total_variance = comparison.compute_mean(
            np.square(values - comparison.compute_mean(values))
        )
        effective_counts = weight_sums[eligible] / compute_means(weights)  # Kish's
        return np.sqrt(np.maximum(variances, total_variance) / effective_counts)

    model_losses, baseline_losses = comparison.losses
    excess_losses = model_losses - (1 - comparison.gain) * baseline_losses
    mean_baseline_losses = compute_means(baseline_losses)
    outcomes = predictions = np.zeros(len(weights))
    if comparison.labeled_predictions and comparison.unit == "rows":
        outcomes, predictions = comparison.labeled_predictions.to_scalar_outcomes()
    errors = outcomes - predictions
    statistics = (
        compute_means(comparison.model_scores),
        compute_means(comparison.baseline_scores),
        1 - divide_or_nan(compute_means(model_losses), mean_baseline_losses),
        compute_means(outcomes),
        compute_means(predictions),
        np.nan_to_num(
            divide_or_nan(
                compute_means(excess_losses) - compute_standard_errors(excess_losses),
                np.maximum(mean_baseline_losses, _MIN_RELATIVE_LOSS * baseline_losses.mean()),
            )
        ),
        np.abs(compute_means(errors)) - _BIAS_STANDARD_ERRORS * compute_standard_errors(errors),
    )
    for index, *values in zip(eligible, *statistics, strict=True):
        label = _format_slice_label(column, column_type, slices, index)
        yield SliceStatistics(name, label, int(unit_counts[index]), *values)


def _format_slice_label(
    column: Column, column_type: ColumnType, slices: RowSlices, index: int
) -> str:
    """Return the slice's category or tag, or the range of its values."""
    if isinstance(column, CategoricalColumn | MultiCategoricalColumn):
        category = CategoricalColumn(slices.values[[index]], column.vocabulary_size)
        label = str(to_display_values(category, column_type)[0])
        return label if isinstance(column, CategoricalColumn) else f"has {label}"
    assert not isinstance(column, EmbeddingColumn)
    if index == len(slices.values):
        return "(missing)"
    rows = np.flatnonzero(slices.slice_indices == index)
    values = (column.timestamps_us if isinstance(column, TimestampColumn) else column.values)[rows]
    bounds = to_display_values(
        column.take_rows(rows[[values.argmin(), values.argmax()]]), column_type
    )
    labels = (bound if isinstance(bound, str) else format_threshold(bound) for bound in bounds)
    return " to ".join(dict.fromkeys(labels))
