"""Search for sums, differences, products and ratios of two columns, which give oblique splits."""

import math
from dataclasses import replace
from itertools import combinations, islice, product

import numpy as np

from quickwood.binning.quantiles import compute_quantile_boundaries
from quickwood.boosting import BoostingParams, train_booster
from quickwood.core.execution import ExecutionContext
from quickwood.data import Column, ColumnName, NumericColumn, Table, TimestampColumn
from quickwood.estimators.auto.trials import Trial
from quickwood.estimators.fit_context import FitContext
from quickwood.estimators.params import ParamOverrides
from quickwood.features import ArithmeticFeature, ColumnValue
from quickwood.features.pipeline import append_columns
from quickwood.features.transforms import ArithmeticOperator
from quickwood.jit.random import generate_permutation

# The screening only ranks candidates, so it uses a sample, coarse bins and few rounds.
_SAMPLE_ROW_COUNT = 10_000
_SAMPLE_SEED = 1
_SCREENING_CONFIG = ParamOverrides(
    learning_rate=0.2, colsample_bytree=0.3, max_bins=31, vector_leaves=False
)
_SCREENING_ROUNDS = 60
_MULTICLASS_SCREENING_TREES = 160  # in total, over all classes
_MANY_CLASSES = 8  # more classes than this get four times as many arithmetic features
# Candidates grow with the square of these limits: 112 with 4 operators, and 240 with 2.
_MAX_NUMERIC_COLUMNS = 8
_MAX_MULTICLASS_NUMERIC_COLUMNS = 16
_MAX_TIME_COLUMNS = 4
_MIN_DISTINCT_VALUES = 5
_STABILITY_BIN_COUNT = 255
_MAX_UNSTABLE_FRACTION = 0.02
_TAIL_DIVISOR = 20  # the trimmed range ignores 1/20 of the values at each end


def search_arithmetic_features(
    fit_context: FitContext,
    baseline: Trial,
    table: Table,
    search_rows: np.ndarray,
    max_crosses: int,
    context: ExecutionContext,
) -> list[ArithmeticFeature]:
    """Return the candidates that a small booster, trained with all of them, uses most.

    `table` has the columns to combine, in decreasing order of importance. Only the rows with the
    indices `search_rows` are used.
    """
    if fit_context.target_count > 1 and not fit_context.has_separate_trees:
        return []  # a selected feature serves one target, but slows the trees of all
    sample_indices = generate_permutation(len(search_rows), _SAMPLE_SEED)[:_SAMPLE_ROW_COUNT]
    row_indices = search_rows[np.sort(sample_indices)]
    sample = table.take_rows(row_indices)
    candidates = _generate_candidates(sample, list(sample.names), fit_context.is_multi_output)
    if not candidates:
        return []
    is_excluded = np.ones(table.row_count, bool)
    is_excluded[search_rows] = False
    matrix = baseline.features.build_matrix(validation_mask=is_excluded, context=context)
    dataset = fit_context.train_set.to_dataset(matrix).take_rows(row_indices).materialize_matrices()
    candidate_values = [candidate.compute_values(sample) for candidate in candidates]
    dataset = replace(dataset, matrix=append_columns(dataset.matrix, candidate_values))
    params = _build_screening_params(fit_context, baseline)
    trees = train_booster(params, dataset, context=context.to_local()).trees

    # The square root keeps the large gains of the first splits from dominating the total.
    first_candidate = len(baseline.features.pipeline.names)
    feature_count = first_candidate + len(candidates)
    usage = np.bincount(trees.feature, np.sqrt(np.abs(trees.gain)), feature_count)[first_candidate:]
    if fit_context.output_count > _MANY_CLASSES:
        max_count = 2 * max_crosses
    else:
        max_count = math.ceil(max_crosses / 2)
    ranked_features = (
        candidates[index] for index in np.argsort(-usage, kind="stable") if usage[index]
    )
    stable_features = (
        candidate for candidate in ranked_features if not amplifies_rounding(candidate, sample)
    )
    return list(islice(stable_features, max_count))


def amplifies_rounding(feature: ArithmeticFeature, table: Table) -> bool:
    """Return whether rounding errors in the operands move many rows of `table` to another bin.

    That happens if the operands cancel, or if a divisor is zero up to rounding. The binning cannot
    recognize such errors, since they are large relative to the result.
    """
    if feature.operator == "*":
        return False
    values = feature.compute_values(table)
    sorted_values = np.sort(values[~np.isnan(values)])
    if not len(sorted_values) or isinstance(table[feature.left.column], TimestampColumn):
        return False
    boundaries = compute_quantile_boundaries(sorted_values, _STABILITY_BIN_COUNT)
    bins = boundaries.searchsorted(values)
    is_unstable = np.zeros(len(values), bool)
    perturbed_columns = [
        _add_rounding_errors(table[name].values) for name in feature.source_columns
    ]
    for columns in product(*perturbed_columns):
        operands: dict[ColumnName, Column] = dict(zip(feature.source_columns, columns, strict=True))
        perturbed_values = feature.compute_values(Table(operands, table.row_count))
        is_unstable |= boundaries.searchsorted(perturbed_values) != bins
    return bool(is_unstable.mean() > _MAX_UNSTABLE_FRACTION)


def _add_rounding_errors(values: np.ndarray) -> list[NumericColumn]:
    """Return `values` minus and plus their dtype's rounding error; integers are unchanged."""
    is_fractional = values != np.floor(values)
    if not is_fractional.any():
        return [NumericColumn(values)]
    magnitudes = np.abs(np.where(np.isfinite(values), values, 0), dtype=np.float64)
    median = np.partition(magnitudes, len(values) // 2)[len(values) // 2]
    # A value near zero may result from cancellation, with an error relative to the other values.
    errors = np.finfo(values.dtype).eps * np.maximum(magnitudes, median) * is_fractional
    return [NumericColumn(values - errors), NumericColumn(values + errors)]


def _build_screening_params(fit_context: FitContext, baseline: Trial) -> BoostingParams:
    """Return cheap, unconstrained parameters that keep only the user's loss and seed."""
    loss_params = fit_context.user_params.select_params(
        "loss", "quantile", "huber_delta", "tweedie_power", "aft_scale", "random_state"
    )
    if fit_context.is_multi_output:
        round_count = max(2, _MULTICLASS_SCREENING_TREES // fit_context.output_count)
    else:
        round_count = _SCREENING_ROUNDS
    config = baseline.config | _SCREENING_CONFIG | ParamOverrides(n_estimators=round_count)
    unconstrained_context = replace(
        fit_context, user_params=loss_params, monotone_constraints={}, interaction_groups=None
    )
    return unconstrained_context.resolve_params(config, baseline.features.pipeline)


def _generate_candidates(
    table: Table, columns: list[ColumnName], is_multi_output: bool
) -> list[ArithmeticFeature]:
    """Return arithmetic on pairs of the first numeric columns, and differences of time columns.

    A multiclass target depends on more columns, so it gets more pairs and fewer operators.
    """
    ranges = {
        name: compute_trimmed_range(column)
        for name in columns
        if isinstance(column := table[name], NumericColumn)
    }
    max_column_count = _MAX_MULTICLASS_NUMERIC_COLUMNS if is_multi_output else _MAX_NUMERIC_COLUMNS
    numeric_columns = [name for name, value_range in ranges.items() if value_range]
    operators: tuple[ArithmeticOperator, ...] = (
        ("+", "-") if is_multi_output else ("+", "-", "*", "/")
    )
    candidates = [
        create_arithmetic_feature(left, operator, right, ranges)
        for left, right in combinations(numeric_columns[:max_column_count], 2)
        for operator in operators
    ]
    times = [ColumnValue(name) for name in columns if isinstance(table[name], TimestampColumn)]
    time_pairs = combinations(times[:_MAX_TIME_COLUMNS], 2)
    return candidates + [ArithmeticFeature(first, "-", second) for first, second in time_pairs]


def create_arithmetic_feature(
    left: ColumnName,
    operator: ArithmeticOperator,
    right: ColumnName,
    ranges: dict[ColumnName, float],
) -> ArithmeticFeature:
    """Return the feature. In a sum or a difference, `right` is scaled to the range of `left`."""
    ratio = ranges[left] / ranges[right]
    # Columns of similar range probably have the same unit, so they are not rescaled.
    scale = 1.0 if operator in "*/" or 0.5 < ratio < 2 else float(f"{ratio:.2g}")
    return ArithmeticFeature(ColumnValue(left), operator, ColumnValue(right), scale)


def compute_trimmed_range(
    column: NumericColumn, min_distinct_count: int = _MIN_DISTINCT_VALUES
) -> float:
    """Return the range of the central 90% of the finite values, or if that is 0, of all of them.

    The result is 0 for a column with so few distinct values that it acts as an indicator.
    """
    values = np.sort(column.values[np.isfinite(column.values)].astype(np.float64))
    distinct_count = 1 + np.count_nonzero(values[1:] != values[:-1])
    if distinct_count < min_distinct_count:
        return 0.0
    tail_count = len(values) // _TAIL_DIVISOR
    trimmed_range = float(values[-1 - tail_count]) - float(values[tail_count])
    return trimmed_range or float(values[-1]) - float(values[0])
