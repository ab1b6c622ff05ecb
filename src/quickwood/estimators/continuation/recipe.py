"""The steps of continued training.

The old trees keep their features unchanged. The new trees are fitted to the old model's residuals,
on separate features that include the category levels of the new rows.
"""

from dataclasses import fields, replace
from functools import partial

import numpy as np

from quickwood.boosting import Booster, BoostingParams, train_booster
from quickwood.core.errors import InputError
from quickwood.data import Schema
from quickwood.estimators.auto.merging import map_feature_indices
from quickwood.estimators.continuation.calibration import recalibrate_model
from quickwood.estimators.continuation.features import (
    freeze_pipeline,
    merge_models,
    plan_new_features,
)
from quickwood.estimators.continuation.margins import build_residual_target, compute_initial_margins
from quickwood.estimators.continuation.scope import restrict_to_represented_levels
from quickwood.estimators.continuation.step_size import (
    NEGLIGIBLE_RATE_FRACTION,
    estimate_round_gains,
)
from quickwood.estimators.fit_context import FitContext, FitResult, LabeledTable
from quickwood.estimators.holdout_margins import predict_holdouts
from quickwood.estimators.interval_calibration import supports_intervals
from quickwood.estimators.params import ParamOverrides
from quickwood.estimators.presets import BASE_CONFIG
from quickwood.estimators.table_model import TableModel
from quickwood.features import TrainingFeatures
from quickwood.features.pruning import prune_rare_categories
from quickwood.objectives import create_objective
from quickwood.objectives.huber import HuberObjective

_MIN_GROWTH_WITH_OVERLAP = 1.3  # new rows per row that trained the old trees


def continue_training(fit_context: FitContext, init_model: TableModel) -> tuple[Schema, FitResult]:
    """Add rounds to `init_model`, with its parameters unless the user overrides them.

    `fit_context.schema` is the schema of `init_model` with extended vocabularies.
    """
    context, user_params = fit_context.execution, fit_context.user_params
    if user_params.early_stopping_rounds and not fit_context.eval_sets:
        raise InputError("early_stopping_rounds needs an eval_set when init_model is given")
    # The settings also hold entries that are not parameters, such as "crosses".
    settings = BASE_CONFIG.to_dict() | init_model.settings | user_params.to_dict()
    settings.pop("target_rates", None)  # they were estimated for the targets, not the residuals
    config = ParamOverrides.from_mapping(settings)
    init_model = replace(init_model, pipeline=freeze_pipeline(init_model))
    table = fit_context.train_set.table
    with context.timer.measure("build_features"):
        plan = plan_new_features(fit_context, config, init_model)
        margins, has_overlap = compute_initial_margins(fit_context, init_model)
        target = centered_target = fit_context.build_centered_target()
        is_residual = _can_encode_residuals(fit_context, init_model, has_overlap)
        if is_residual:
            target = build_residual_target(fit_context, init_model, margins)
            centered_target = replace(target, values=target.values - target.values.mean(axis=0))
        features = TrainingFeatures(table, plan, target, context)

    params = fit_context.resolve_params(config, features.pipeline)
    params = _resolve_huber_delta(params, fit_context.train_set)
    fit_context = _add_initial_margins(fit_context, init_model, margins)
    empty_booster = _create_empty_booster(init_model.booster, len(features.pipeline.names))
    if has_overlap or _needs_validation(fit_context, init_model):
        with context.timer.measure("run_trials"):
            gains = estimate_round_gains(fit_context, features, params, empty_booster)
        params = _limit_total_step(
            params, gains, has_fixed_rounds=user_params.n_estimators is not None
        )
    permutation_count = (config.n_permutations or 1) if features.pipeline.target_encoders else 1
    dataset = fit_context.build_train_dataset(features, permutation_count, params)
    eval_datasets = fit_context.build_eval_datasets(features.pipeline)
    with context.timer.measure("train_trees"):
        booster = train_booster(
            params,
            dataset,
            eval_datasets,
            context=context,
            init_booster=empty_booster,
            callbacks=fit_context.round_callbacks,
        )

    schema, pipeline = prune_rare_categories(
        fit_context.schema, features.pipeline, table, centered_target, context, init_model.schema
    )
    encoders = [replace(item, is_residual=is_residual) for item in pipeline.target_encoders]
    pipeline = replace(pipeline, target_encoders=encoders)
    pipeline, booster = restrict_to_represented_levels(pipeline, booster, table, init_model.schema)
    intervals = init_model.intervals if supports_intervals(fit_context) else None
    if intervals is not None:
        holdout_params = replace(params, n_estimators=max(booster.round_count, 1))
        with context.timer.measure("calibrate"):
            intervals, shifts = recalibrate_model(
                fit_context,
                init_model,
                partial(
                    predict_holdouts,
                    fit_context,
                    features,
                    holdout_params,
                    init_booster=empty_booster,
                ),
                keeps_old_rows=booster.feature_count > empty_booster.feature_count,
            )
        booster = booster.scale_margins(1, shifts)
    settings["added_trees"] = {
        "n_estimators": booster.round_count,
        "learning_rate": params.learning_rate,
    }
    pipeline, booster = merge_models(init_model.pipeline, init_model.booster, pipeline, booster)
    if intervals is not None:
        intervals = intervals.renumber_features(map_feature_indices(init_model.pipeline, pipeline))
    return schema, FitResult(pipeline, booster, settings, intervals)


def _can_encode_residuals(
    fit_context: FitContext, init_model: TableModel, has_overlap: bool
) -> bool:
    """Return whether the new target encoders average the residuals instead of the target.

    Residuals measure the error of `init_model` directly. But the residual of one of its training
    rows depends on the other labels of its category, so `has_overlap` requires enough new rows.
    """
    train_set = fit_context.train_set
    if train_set.group is not None:  # ranking scores are not on the scale of the relevance
        return False
    min_row_count = _MIN_GROWTH_WITH_OVERLAP * init_model.count_training_rows()
    return not has_overlap or train_set.row_count >= min_row_count


def _resolve_huber_delta(params: BoostingParams, train_set: LabeledTable) -> BoostingParams:
    """Return `params` with a default `huber_delta` estimated from `train_set`, as in a first fit.

    The offset of `train_set` must not yet include the initial margins.
    """
    if params.loss != "huber" or params.huber_delta is not None or train_set.target.ndim > 1:
        return params
    objective = create_objective(params, train_set.to_dataset(None).labels, train_set.offset)
    assert isinstance(objective, HuberObjective)
    return replace(params, huber_delta=float(objective.parameters[0]))


def _add_initial_margins(
    fit_context: FitContext, init_model: TableModel, train_margins: np.ndarray
) -> FitContext:
    """Return the context in which every offset includes the margins of `init_model`."""
    context = fit_context.execution.to_local()

    def add_margins(rows: LabeledTable, margins: np.ndarray | None = None) -> LabeledTable:
        if margins is None:
            matrix = init_model.pipeline.transform(rows.table, context)
            margins = init_model.booster.predict_raw(matrix, context)
        return replace(rows, offset=margins if rows.offset is None else margins + rows.offset)

    return replace(
        fit_context,
        train_set=add_margins(fit_context.train_set, train_margins),
        eval_sets=[add_margins(eval_set) for eval_set in fit_context.eval_sets],
    )


def _create_empty_booster(init_booster: Booster, feature_count: int) -> Booster:
    """Return a booster with the outputs of `init_booster` whose margins are 0."""
    trees = init_booster.trees
    arrays = {item.name: getattr(trees, item.name) for item in fields(trees)}
    empty_trees = type(trees)(
        **{name: array[:0] for name, array in arrays.items() if array is not None}
    )
    base_score = np.zeros_like(init_booster.base_score)
    return replace(
        init_booster, trees=empty_trees, base_score=base_score, feature_count=feature_count
    )


def _needs_validation(fit_context: FitContext, init_model: TableModel) -> bool:
    """Return whether continued training must be cross-validated.

    It is skipped if the user set `n_estimators` or `early_stopping_rounds`, a class target is not
    constant, and the row count is at least that of `init_model`. The overfitting risk is then
    that of a longer initial fit.
    """
    user_params, target = fit_context.user_params, fit_context.train_set.target
    if user_params.n_estimators is None and user_params.early_stopping_rounds is None:
        return True
    has_one_class = bool(fit_context.class_count) and np.ptp(target) == 0
    return has_one_class or len(target) < init_model.count_training_rows()


def _limit_total_step(
    params: BoostingParams, gains: np.ndarray, has_fixed_rounds: bool
) -> BoostingParams:
    """Return `params` with `n_estimators` reduced to the round that maximizes held-out `gains`.

    With `has_fixed_rounds`, `learning_rate` is scaled instead, unless the last gain is positive.
    If the best round is 0, `learning_rate` becomes negligible.
    """
    best_round_count = int(gains.argmax())
    if not has_fixed_rounds:
        params = replace(params, n_estimators=max(best_round_count, 1))
    elif gains[-1] > 0:
        return params
    rate_fraction = best_round_count / params.n_estimators or NEGLIGIBLE_RATE_FRACTION
    return replace(params, learning_rate=params.learning_rate * rate_fraction)
