"""Drift of a model's input columns and scores from a reference profile."""

from typing import Any

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data import (
    MISSING_CODE,
    CategoricalColumn,
    CategoricalType,
    Column,
    ColumnName,
    ColumnType,
    MultiCategoricalType,
    NumericColumn,
    NumericType,
    RawTable,
    Table,
    TableLike,
    TimestampType,
    prefix_errors,
)
from quickwood.data.histograms import (
    EDGE_COUNT,
    MISSING_BIN,
    UNSEEN_BIN,
    VALUE_BIN_COUNT,
    ColumnHistograms,
)
from quickwood.data.timestamp_outliers import format_timestamp
from quickwood.model_api.loading import to_fitted_model
from quickwood.model_api.profile import DataProfile, DriftSample, mark_singletons_as_unseen
from quickwood.model_api.protocol import FittedModel, sample_raw_rows

PSI_THRESHOLD = 0.1

_MAX_ROW_COUNT = 1_000_000
_FALSE_ALARM_RATE = 0.001  # for all columns and scores together
_MIN_POINT_MASS = 0.01  # a number with a smaller fraction of the rows gets no bin of its own
_MIN_BIN_FRACTION = 1e-4
_MIN_ADVANCED_FRACTION = 0.95


def measure_drift(model: object, rows: TableLike, reference: TableLike | None) -> dict[str, Any]:
    """Return the result of the `measure_drift` method of any model."""
    fitted = to_fitted_model(model)
    profile = fitted.profile if reference is None else _build_profile(fitted, reference)
    if profile is None:
        raise InputError(
            "this model has no reference profile, because it was imported or saved by release "
            "0.1: give earlier rows as reference (--reference FILE), or train it again"
        )
    raw_table = sample_raw_rows(rows, _MAX_ROW_COUNT)
    sample = fitted.sample_for_drift(raw_table)
    significance = _FALSE_ALARM_RATE / (len(profile.columns.names) + len(profile.scores.names))
    columns = [
        _compare_column(profile.columns, index, sample, raw_table, significance)
        for index, name in enumerate(profile.columns.names)
        if name in sample.columns
    ]
    scores = [
        _compare_scores(profile, output, sample, significance)
        for output in range(len(sample.score_names))
        if len(sample.scores) and profile.scores.row_count
    ]
    return {
        "rows": raw_table.row_count,
        "reference_rows": profile.columns.row_count,
        "drifted": any(row["drifted"] for row in (*columns, *scores)),
        "scores": scores,
        "columns": sorted(columns, key=lambda row: (row["drifted"], row["psi"]), reverse=True),
    }


def _build_profile(model: FittedModel, reference: TableLike) -> DataProfile:
    with prefix_errors("reference"):
        sample = model.sample_for_drift(sample_raw_rows(reference, _MAX_ROW_COUNT))
    # A column without any unseen category is presumably from the training rows.
    seen_columns: dict[ColumnName, Column] = {
        name: column
        for name, column in sample.columns.items()
        if isinstance(column, CategoricalColumn) and column.codes.min() >= MISSING_CODE
    }
    table = Table(seen_columns, 0)
    columns = sample.columns | mark_singletons_as_unseen(table, table).columns
    return DataProfile.from_sample(columns, sample.scores, [model.user_column])


def _compare_column(
    histograms: ColumnHistograms,
    index: int,
    sample: DriftSample,
    raw_table: RawTable,
    significance: float,
) -> dict[str, Any]:
    name = histograms.names[index]
    column, column_type = sample.columns[name], sample.schema[name]
    expected_counts, counts = histograms.counts[index], histograms.count_column(index, column)
    groups = _group_bins(expected_counts, column_type)
    if counts[UNSEEN_BIN] / len(column) < expected_counts[UNSEEN_BIN] / histograms.row_count:
        groups[UNSEEN_BIN] = 0  # `observe` extends the vocabulary, so a decrease is not drift
    if isinstance(column_type, TimestampType) and _has_advanced(counts):
        groups[:VALUE_BIN_COUNT] = 0
    expected, observed = np.bincount(groups, expected_counts), np.bincount(groups, counts)
    psi, is_drifted = _compute_psi(expected, observed, significance, observed.sum() / len(column))
    top_group = np.argmax(observed / observed.sum() - expected / expected.sum())
    top_bins = np.flatnonzero(groups == top_group)

    unseen_rate = reference_unseen_rate = None
    if isinstance(column_type, CategoricalType):
        unseen_rate = float(counts[UNSEEN_BIN] / len(column))
        reference_unseen_rate = float(expected_counts[UNSEEN_BIN] / histograms.row_count)
    elif isinstance(column_type, MultiCategoricalType):
        unseen_rate = _compute_unseen_tag_rate(name, column_type, raw_table)
    return {
        "column": name,
        "psi": psi,
        "drifted": is_drifted,
        "largest_increase": _format_bins(top_bins, histograms.edges[index], column_type)
        if is_drifted
        else None,
        "missing_rate": float(counts[MISSING_BIN] / len(column)),
        "reference_missing_rate": float(expected_counts[MISSING_BIN] / histograms.row_count),
        "unseen_rate": unseen_rate,
        "reference_unseen_rate": reference_unseen_rate,
    }


def _has_advanced(counts: np.ndarray) -> bool:
    """Return whether nearly all times are in the last bin of the reference or beyond it."""
    late_count = counts[VALUE_BIN_COUNT - 2 : VALUE_BIN_COUNT].sum()
    return bool(late_count >= _MIN_ADVANCED_FRACTION * counts[:VALUE_BIN_COUNT].sum())


def _compute_unseen_tag_rate(
    name: ColumnName, column_type: MultiCategoricalType, raw_table: RawTable
) -> float:
    """Return the fraction of the tags that are unseen, which conversion drops."""
    if name not in raw_table:  # a column of a side table
        return 0.0
    codes = column_type.with_values(raw_table[name]).convert_column(raw_table[name]).codes
    return np.count_nonzero(codes >= column_type.vocabulary.size) / max(len(codes), 1)


def _compare_scores(
    profile: DataProfile, output: int, sample: DriftSample, significance: float
) -> dict[str, Any]:
    from scipy.special import chdtri

    scores = sample.scores[:, output].astype(np.float64)
    reference_mean, reference_std = profile.score_means[output], profile.score_stds[output]
    mean_shift = 0.0
    if not np.isclose(scores.mean(), reference_mean, rtol=1e-9, atol=0):
        mean_shift = float((scores.mean() - reference_mean) / (reference_std or scores.std() or 1))
    if profile.has_in_sample_scores:
        psi = mean_shift**2  # exact for normal distributions of equal variance
        noise = chdtri(1, significance) * (1 / len(scores) + 1 / profile.scores.row_count)
        is_drifted = bool(psi > max(PSI_THRESHOLD, noise))
    else:
        expected_counts = profile.scores.counts[output]
        counts = profile.scores.count_column(output, NumericColumn(scores))
        groups = _group_bins(expected_counts, NumericType())
        psi, is_drifted = _compute_psi(
            np.bincount(groups, expected_counts), np.bincount(groups, counts), significance
        )
    return {
        "score": sample.score_names[output],
        "psi": psi,
        "drifted": is_drifted,
        "mean": float(scores.mean()),
        "reference_mean": float(reference_mean),
        "mean_shift": mean_shift,
    }


def _group_bins(reference_counts: np.ndarray, column_type: ColumnType) -> np.ndarray:
    """Return the group of each bin. The PSI is computed from the groups' counts."""
    groups = np.arange(len(reference_counts))
    if isinstance(column_type, CategoricalType | MultiCategoricalType):
        groups[:VALUE_BIN_COUNT:2] = 0  # all infrequent categories
    else:
        edge_bins = np.arange(1, VALUE_BIN_COUNT, 2)
        is_rare = reference_counts[edge_bins] <= _MIN_POINT_MASS * reference_counts.sum()
        groups[edge_bins[is_rare]] += 1
    return groups


def _compute_psi(
    expected_counts: np.ndarray, counts: np.ndarray, significance: float, values_per_row: float = 1
) -> tuple[float, bool]:
    """Return the population stability index, and whether it is both large and significant.

    The test of homogeneity allows for `values_per_row` correlated tags in one row.
    """
    from scipy.special import chdtri

    histograms = np.stack([expected_counts, counts])[:, expected_counts + counts > 0]
    totals = histograms.sum(axis=1, keepdims=True)
    pooled_fractions = histograms.sum(axis=0) / totals.sum()
    # An empty bin counts as half a row, but never as more than its pooled fraction.
    floors = np.minimum(np.maximum(0.5 / totals, _MIN_BIN_FRACTION), pooled_fractions)
    expected, observed = np.where(histograms > 0, histograms / totals, floors)
    psi = float((observed - expected) @ np.log(observed / expected))
    pooled_counts = totals * pooled_fractions
    ratios = np.where(histograms > 0, histograms / pooled_counts, 1)
    # Each statistic is inflated by another kind of nearly empty bin.
    g_statistic = 2 * np.sum(histograms * np.log(ratios))
    pearson_statistic = np.sum(np.square(histograms - pooled_counts) / pooled_counts)
    statistic = min(g_statistic, pearson_statistic) / values_per_row
    critical_value = chdtri(max(len(expected) - 1, 1), significance)
    return psi, bool(psi > PSI_THRESHOLD and statistic > critical_value)


def _format_bins(bins: np.ndarray, edges: np.ndarray, column_type: ColumnType) -> str:
    """Return the category, the value or the range of one group of `bins`."""
    if bins[0] >= VALUE_BIN_COUNT:
        return "(missing)" if bins[0] == MISSING_BIN else "(unseen)"
    index, is_edge = divmod(int(bins[-1]), 2)
    if isinstance(column_type, CategoricalType | MultiCategoricalType):
        if not is_edge or edges[index] >= column_type.vocabulary.size:
            return "(infrequent categories)"
        return str(column_type.vocabulary.values[int(edges[index])].as_py())
    labels = [
        f"{edge + column_type.origin:.6g}"
        if isinstance(column_type, NumericType)
        else format_timestamp(int(edge))
        for edge in edges
    ]
    if is_edge:
        return labels[index]
    if index in (0, EDGE_COUNT):
        return f"above {labels[-1]}" if index else f"below {labels[0]}"
    return f"{labels[index - 1]} to {labels[index]}"
