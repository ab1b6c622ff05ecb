"""Calibration of a finished model's prediction intervals on separate rows, such as `eval_set`."""

from dataclasses import replace

import numpy as np

from quickwood.binning.sample import select_sample_rows
from quickwood.boosting import Booster
from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext
from quickwood.core.matrix import take_columns
from quickwood.estimators.conformal import (
    MAX_CALIBRATION_ROWS,
    MIN_CALIBRATION_ROWS,
    CalibrationRows,
    create_contiguous_blocks,
    fit_residual_models,
    select_scale_features,
)
from quickwood.estimators.fit_context import FitContext, LabeledTable
from quickwood.estimators.interval_model import IntervalModel, ResidualModel
from quickwood.estimators.profiling import recode_pruned_categories
from quickwood.estimators.root_split import find_segments
from quickwood.estimators.table_model import TableModel
from quickwood.features import FeaturePipeline

# With this many rows, a segment's new calibration replaces its old one.
SUFFICIENT_ROW_COUNT = 200


def supports_intervals(fit_context: FitContext) -> bool:
    """Return whether the model predicts its numeric target, which is not censored."""
    is_ranking = fit_context.train_set.group is not None
    return not (fit_context.class_count or fit_context.is_survival or is_ranking)


def get_quantile_levels(fit_context: FitContext) -> np.ndarray | None:
    """Return the level of each output under the quantile loss, and otherwise None."""
    params = fit_context.user_params
    if params.loss != "quantile":
        return None
    levels = np.atleast_1d(0.5 if params.quantile is None else params.quantile)
    return np.tile(levels, fit_context.target_count)


def select_eval_set(fit_context: FitContext, min_row_count: int) -> LabeledTable | None:
    """Return the last evaluation set that has enough rows and is not the training set."""
    for eval_set in reversed(fit_context.eval_sets):
        target = (
            eval_set.target if eval_set.weight is None else eval_set.target[eval_set.weight > 0]
        )
        train_target = fit_context.train_set.target
        is_training_set = np.array_equal(target, train_target)
        if len(target) >= min_row_count and not is_training_set:
            return eval_set
    return None


def predict_calibration_rows(
    pipeline: FeaturePipeline, booster: Booster, rows: LabeledTable, context: ExecutionContext
) -> CalibrationRows:
    """Return the features and margins of a sample of the `rows` that have a positive weight."""
    indices = np.arange(rows.row_count) if rows.weight is None else np.flatnonzero(rows.weight)
    if len(indices) < MIN_CALIBRATION_ROWS:
        raise InputError(
            f"calibration needs at least {MIN_CALIBRATION_ROWS} rows of positive weight, "
            f"got {len(indices)}"
        )
    rows = rows.take_rows(indices[select_sample_rows(len(indices), MAX_CALIBRATION_ROWS)])
    matrix = pipeline.transform(rows.table, context)
    margins, blocks = booster.predict_raw(matrix, context), create_contiguous_blocks(rows.row_count)
    return CalibrationRows(rows.to_dataset(matrix), margins, booster.link, blocks)


def calibrate_intervals(
    model: TableModel, labeled_table: LabeledTable, context: ExecutionContext
) -> TableModel:
    """Return `model` with intervals from rows that did not train it.

    A segment with too few of the rows keeps its calibration, unless that holds for all segments.
    """
    rows = predict_calibration_rows(model.pipeline, model.booster, labeled_table, context)
    feature_indices = select_scale_features(model.booster.compute_feature_gains())

    def fit_segment(rows: CalibrationRows) -> list[ResidualModel]:
        columns = take_columns(rows.dataset.matrix, feature_indices)
        rows = replace(rows, dataset=replace(rows.dataset, matrix=columns))
        return fit_residual_models(rows, feature_indices)

    if model.intervals is None or not (parts := split_by_segment(model.intervals, rows)):
        return replace(model, intervals=IntervalModel([], [fit_segment(rows)]))
    segments = [
        fit_segment(parts[index]) if index in parts else models
        for index, models in enumerate(model.intervals.segments)
    ]
    return replace(model, intervals=replace(model.intervals, segments=segments))


def split_by_segment(
    intervals: IntervalModel, rows: CalibrationRows, min_row_count: int = SUFFICIENT_ROW_COUNT
) -> dict[int, CalibrationRows]:
    """Return the rows of each segment that has at least `min_row_count`, by segment index."""
    segment_indices = find_segments(intervals.root_splits, rows.dataset.matrix)
    return {
        index: rows.take_rows(np.flatnonzero(segment_indices == index))
        for index, row_count in enumerate(np.bincount(segment_indices))
        if row_count >= min_row_count
    }


def calibrate_on_eval_set(fit_context: FitContext, model: TableModel) -> TableModel:
    """Return the fitted `model`, calibrated on an evaluation set if that improves on its own."""
    min_row_count = MIN_CALIBRATION_ROWS if model.intervals is None else SUFFICIENT_ROW_COUNT
    if not supports_intervals(fit_context):
        return model
    if (eval_set := select_eval_set(fit_context, min_row_count)) is None:
        return model
    context = fit_context.execution.to_local()
    with context.timer.measure("calibrate"):
        table = recode_pruned_categories(eval_set.table, fit_context.schema, model.schema)
        return calibrate_intervals(model, replace(eval_set, table=table), context)
