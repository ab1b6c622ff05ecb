"""Calibration of quantiles and prediction intervals on the rows that the trials hold out."""

from dataclasses import replace

import numpy as np

from quickwood.estimators.auto.ensemble import FittedTrees
from quickwood.estimators.auto.trials import Trial, TrialRunner
from quickwood.estimators.conformal import (
    MIN_CALIBRATION_ROWS,
    compute_quantile_shifts,
    fit_residual_models,
    select_scale_features,
)
from quickwood.estimators.fit_context import FitContext
from quickwood.estimators.holdout_margins import (
    collect_holdout_rows,
    predict_holdouts,
    sample_holdout_rows,
)
from quickwood.estimators.interval_calibration import (
    SUFFICIENT_ROW_COUNT,
    get_quantile_levels,
    predict_calibration_rows,
    select_eval_set,
    supports_intervals,
)
from quickwood.estimators.params import ParamOverrides
from quickwood.objectives import LINKS

# A trial stands for a booster whose total step is within this range of multiples of its own.
_MIN_STEP_RATIO, _MAX_STEP_RATIO = 0.8, 1.4
# Any other booster is trained again without the held-out rows, if that costs about one trial.
_MAX_RETRAINED_ROUNDS = 300
# Training on all rows instead of four fifths lowers the residuals. With few held-out rows, the
# selection bias of early stopping and blending cancels that.
_REFIT_ERROR_RATIO = 0.98
_MIN_UNBIASED_ROW_COUNT = 2000


def is_representative_trial(fit_context: FitContext, trial: Trial, config: ParamOverrides) -> bool:
    """Return whether the residuals of `trial` are about those of a final booster with `config`."""
    params = fit_context.resolve_params(config, trial.features.pipeline)
    assert config.n_estimators is not None and trial.config.learning_rate is not None
    trial_step = trial.mean_round_count * trial.config.learning_rate
    step_ratio = config.n_estimators * params.learning_rate / trial_step
    # The recipe extends a trial that its own round limit ended, which changes the residuals little.
    max_ratio = _MAX_STEP_RATIO if fit_context.user_params.n_estimators else 2 * _MAX_STEP_RATIO
    return params.boosting in ("plain", "ordered") and _MIN_STEP_RATIO <= step_ratio <= max_ratio


def calibrate_trees(
    fit_context: FitContext, runner: TrialRunner, baseline: Trial, fit: FittedTrees
) -> FittedTrees:
    """Return a regressor's `fit` with its `residual_models`, and with any quantiles shifted.

    The residual models read the features of `baseline`.
    """
    if not supports_intervals(fit_context):
        return fit
    with fit_context.execution.timer.measure("calibrate"):
        margins, booster = fit.holdout_margins, fit.booster
        if margins is None:
            margins = _retrain_without_holdouts(fit_context, runner, baseline, fit)
        feature_indices = select_scale_features(baseline.compute_feature_usage())
        rows, levels = None, get_quantile_levels(fit_context)
        if margins is not None and len(margins) >= MIN_CALIBRATION_ROWS:
            masks, features = runner.holdout_masks, baseline.features
            if runner.has_outliers and levels is None:
                margins = _include_outlier_errors(fit_context, masks, margins, fit)
            rows = collect_holdout_rows(
                fit_context, features, masks, margins, booster.link, feature_indices
            )

        quantile_rows = rows
        eval_set = select_eval_set(fit_context, SUFFICIENT_ROW_COUNT)
        if levels is not None and eval_set is not None:
            context = fit_context.execution.to_local()
            quantile_rows = predict_calibration_rows(fit.pipeline, booster, eval_set, context)
        if levels is not None and quantile_rows is not None:
            shifts = compute_quantile_shifts(quantile_rows, levels)
            fit = fit._replace(booster=replace(booster, base_score=booster.base_score + shifts))
            rows = rows and replace(rows, margins=rows.margins + shifts)
        if rows is None:
            return fit
        is_refitted = baseline.features.holdout_mask is None and baseline.features.has_random_order
        is_unbiased = len(rows) >= _MIN_UNBIASED_ROW_COUNT
        error_ratio = _REFIT_ERROR_RATIO if is_refitted and is_unbiased else 1.0
        return fit._replace(residual_models=fit_residual_models(rows, feature_indices, error_ratio))


def _include_outlier_errors(
    fit_context: FitContext, masks: list[np.ndarray], margins: np.ndarray, fit: FittedTrees
) -> np.ndarray:
    """Return the held-out `margins`, replaced by those of `fit` where these have a larger error.

    Trials are trained on a clipped target, so they lack the errors that outliers cause in `fit`.
    """
    rows, positions = sample_holdout_rows(masks, np.arange(len(margins)))
    order = np.argsort(rows)
    rows, positions = rows[order], positions[order]
    labels = fit_context.train_set.to_dataset(None).take_labels(rows)
    matrix = fit.pipeline.transform(fit_context.train_set.table.take_rows(rows))
    final_margins, margins = fit.booster.predict_raw(matrix), margins.copy()
    offset = 0 if labels.offset is None else labels.offset
    final_errors, errors = (
        np.abs(LINKS[fit.booster.link](item + offset) - labels.target)
        for item in (final_margins, margins[positions])
    )
    margins[positions] = np.where(final_errors > errors, final_margins, margins[positions])
    return margins


def _retrain_without_holdouts(
    fit_context: FitContext, runner: TrialRunner, baseline: Trial, fit: FittedTrees
) -> np.ndarray | None:
    """Return held-out margins of the single booster of `fit`, or None if that is too expensive."""
    round_count = fit.booster.round_count
    if (
        not 0 < round_count <= _MAX_RETRAINED_ROUNDS
        or select_eval_set(fit_context, SUFFICIENT_ROW_COUNT) is not None
        or fit_context.execution.get_remaining_seconds() <= 0
    ):
        return None
    params = fit_context.resolve_params(fit.members[0].config, fit.pipeline)
    params = replace(params, n_estimators=round_count)
    return predict_holdouts(fit_context, baseline.features, params, runner.holdout_masks)
