"""Recalibration of the prediction intervals and quantiles of `init_model` on the new rows.

The residual scales are kept, and their scores are replaced by those of held-out new rows. Those
rows may have trained the old trees, which makes their residuals too small. So if the old model is
more accurate on them than on its own calibration rows, the scores are inflated by that ratio.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quickwood.core.execution import SERIAL_CONTEXT
from quickwood.estimators.auto.holdout import create_group_holdouts, create_temporal_holdouts
from quickwood.estimators.conformal import (
    CalibrationRows,
    compute_quantile_shifts,
    count_effective_rows,
)
from quickwood.estimators.fit_context import FitContext
from quickwood.estimators.holdout_margins import sample_holdout_rows
from quickwood.estimators.interval_calibration import get_quantile_levels, split_by_segment
from quickwood.estimators.interval_model import SCORE_LEVELS, IntervalModel, ResidualModel
from quickwood.estimators.table_model import TableModel
from quickwood.features.entities import index_entities
from quickwood.features.pipeline import densify_columns
from quickwood.jit.random import generate_permutation

_MIN_ROW_COUNT = 100
_FOLD_COUNT = 5
_ERROR_LEVELS = np.linspace(0.025, 0.975, 39)  # the scores that measure the size of the errors
_MAX_ERROR_GROWTH = 1.1  # if the old model's errors grew more, the rows did not train it
_MAX_OVERLAP_RATIO = 0.9  # a higher ratio may be sampling noise
_MIN_OVERLAP_RATIO = 0.3  # below this the residuals carry no information, so the old scores stay


def recalibrate_model(
    fit_context: FitContext,
    init_model: TableModel,
    predict_holdouts: Callable[[list[np.ndarray]], np.ndarray],
    *,
    keeps_old_rows: bool,
) -> tuple[IntervalModel, np.ndarray | float]:
    """Return the intervals on the features of `init_model`, and the shift of the new margins.

    Parameters
    ----------
    fit_context : FitContext
        Its offsets include the margins of `init_model`.
    predict_holdouts : callable
        Takes holdout masks, and returns the new trees' margins on the first ones.
    keeps_old_rows : bool
        Whether some rows are excluded from the new trees, so that the old scores must hold too.
    """
    intervals, train_set = init_model.intervals, fit_context.train_set
    assert intervals is not None
    masks = (
        _create_holdouts(fit_context, init_model) if train_set.row_count >= _MIN_ROW_COUNT else []
    )
    if not masks:
        return intervals, 0.0
    indices, margins = sample_holdout_rows(masks, predict_holdouts(masks))
    order = np.argsort(indices)
    indices, margins = indices[order], margins[order]
    matrix = init_model.pipeline.transform(train_set.table.take_rows(indices))
    dataset = replace(train_set.to_dataset(None).take_labels(indices), matrix=matrix)
    is_forecast = "forecast_column" in init_model.settings
    rows = CalibrationRows(dataset, margins, init_model.booster.link, indices, is_forecast)
    overlap_ratios = {
        index: _estimate_overlap_ratios(intervals.segments[index], part)
        for index, part in split_by_segment(intervals, rows, _MIN_ROW_COUNT).items()
    }
    shifts: np.ndarray | float = 0.0
    levels = get_quantile_levels(fit_context)
    if levels is not None and overlap_ratios and not keeps_old_rows:
        if min(map(np.min, overlap_ratios.values())) < _MAX_OVERLAP_RATIO:
            # In-sample residuals would retract the old calibration, so each mean level is kept.
            shifts = -np.average(rows.margins, axis=0, weights=dataset.weight)
        else:
            shifts = compute_quantile_shifts(rows, levels)
        rows = replace(rows, margins=rows.margins + shifts)

    segments = list(intervals.segments)
    for index, part in split_by_segment(intervals, rows, _MIN_ROW_COUNT).items():
        if overlap_ratios[index].min() >= _MIN_OVERLAP_RATIO:
            ratios = overlap_ratios[index]
            segments[index] = _replace_scores(segments[index], part, ratios, keeps_old_rows)
    return replace(intervals, segments=segments), shifts


def _replace_scores(
    models: list[ResidualModel], rows: CalibrationRows, ratios: np.ndarray, keeps_old_rows: bool
) -> list[ResidualModel]:
    """Return `models` with the scores of `rows`, whose spread is divided by `ratios`."""
    row_count, new_models = count_effective_rows(rows.dataset.weight, len(rows)), []
    for model, scores, ratio, target in zip(
        models, _compute_scores(models, rows), ratios, rows.targets.T, strict=True
    ):
        median = np.median(scores)
        scores = median + (scores - median) / ratio
        if keeps_old_rows:
            lower, upper = np.minimum(scores, model.scores), np.maximum(scores, model.scores)
            scores = np.where(np.less(SCORE_LEVELS, 0.5), lower, upper)
        is_non_negative = model.is_non_negative and bool(target.min() >= 0)
        new_models.append(
            replace(model, scores=scores, row_count=row_count, is_non_negative=is_non_negative)
        )
    return new_models


def _create_holdouts(fit_context: FitContext, init_model: TableModel) -> list[np.ndarray]:
    """Return masks of the latest rows, of whole entities or of random rows, as the recipe would."""
    train_set, settings = fit_context.train_set, init_model.settings
    if (time_column := settings.get("forecast_column")) is not None:
        return create_temporal_holdouts(train_set.table[time_column].timestamps_us)
    groups = train_set.validation_groups
    if groups is None and (names := settings.get("entity_columns")):
        table = densify_columns(train_set.table, list(fit_context.schema.names), names)
        groups = index_entities(table.select(names))
    if groups is not None:
        return create_group_holdouts(fit_context, np.unique(groups, return_inverse=True)[1])
    folds = generate_permutation(train_set.row_count, fit_context.seed) % _FOLD_COUNT
    return [folds == fold for fold in range(_FOLD_COUNT)]


def _compute_scores(models: list[ResidualModel], rows: CalibrationRows) -> np.ndarray:
    """Return the quantiles of the conformity scores of `rows`, for each target."""
    matrix, scores = rows.dataset.matrix, []
    for model, target, predictions in zip(models, rows.targets.T, rows.predictions.T, strict=True):
        values = (target - predictions) / model.predict_scales(matrix, predictions, SERIAL_CONTEXT)
        scores.append(rows.compute_score_quantiles(values))
    return np.array(scores)


def _estimate_overlap_ratios(models: list[ResidualModel], rows: CalibrationRows) -> np.ndarray:
    """Return, by target, the factor by which training on `rows` shrank their residuals."""
    ratios = np.ones(len(models))
    new_scores = _compute_scores(models, replace(rows, margins=np.zeros_like(rows.margins)))
    for index, (model, scores) in enumerate(zip(models, new_scores, strict=True)):
        old, new = (np.interp(_ERROR_LEVELS, SCORE_LEVELS, item) for item in (model.scores, scores))
        if new.std() < old.std() and np.abs(new).mean() < _MAX_ERROR_GROWTH * np.abs(old).mean():
            ratios[index] = new.std() / old.std()
    return ratios
