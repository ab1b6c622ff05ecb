"""The steps of `fit` that only the survival losses need: validation and the AFT scale."""

import math
from dataclasses import replace

import numpy as np

from quickwood.core.errors import InputError
from quickwood.estimators.auto.configs import build_baseline_config
from quickwood.estimators.auto.holdout import create_group_holdouts, create_random_holdouts
from quickwood.estimators.auto.trials import TrialRunner, TrialSpec
from quickwood.estimators.fit_arguments import FitArguments
from quickwood.estimators.fit_context import FitContext
from quickwood.estimators.params import ParamOverrides
from quickwood.estimators.presets import plan_column_features
from quickwood.estimators.row_limit import sample_rows
from quickwood.estimators.table_model import TableModel
from quickwood.features import TrainingFeatures
from quickwood.metrics.survival import get_event_mask
from quickwood.objectives import SURVIVAL_LOSSES
from quickwood.objectives.survival import fit_log_normal

_MAX_SAMPLE_ROW_COUNT = 40_000
_MAX_ITERATION_COUNT = 4
_SCALE_TOLERANCE = 0.15  # a smaller relative change hardly affects the next trees
_TIME_FRACTION = 0.15  # under a time limit


def validate_survival_arguments(
    loss: object, arguments: FitArguments, init_model: TableModel | None
) -> None:
    """Raise `InputError` unless `event` and `init_model` both agree with `loss`."""
    is_survival = loss in SURVIVAL_LOSSES
    if init_model and init_model.survival_loss != (loss if is_survival else None):
        raise InputError(
            f"loss={loss!r} cannot continue from init_model, "
            f"which has loss={init_model.settings.get('loss')!r}"
        )
    if is_survival and arguments.event is None:
        raise InputError(
            f"loss={loss!r} needs event: true where the event was observed, false if censored"
        )
    if arguments.event is not None and not is_survival:
        raise InputError(f"event needs a regressor with loss='cox' or 'aft', got loss={loss!r}")


def prepare_survival_fit(fit_context: FitContext, init_model: TableModel | None) -> FitContext:
    """Check that the training rows have an event, and give `loss="aft"` its `aft_scale`."""
    user_params = fit_context.user_params
    if not get_event_mask(fit_context.train_set.target).any():
        raise InputError(
            f"loss={user_params.loss!r} requires an observed event, but event is false in all "
            f"{fit_context.train_set.row_count:,} training rows"
        )
    if user_params.loss != "aft" or user_params.aft_scale is not None:
        return fit_context
    scale = init_model.settings["aft_scale"] if init_model else _estimate_aft_scale(fit_context)
    return replace(fit_context, user_params=user_params | ParamOverrides(aft_scale=scale))


def _estimate_aft_scale(fit_context: FitContext) -> float:
    """Alternate between training early-stopped trees and fitting the scale on held-out rows.

    Training residuals would underestimate the scale, and the trees of censored rows depend on it.
    """
    fit_context = fit_context.with_time_fraction(_TIME_FRACTION)
    if fit_context.train_set.row_count > _MAX_SAMPLE_ROW_COUNT:
        fit_context = sample_rows(fit_context, _MAX_SAMPLE_ROW_COUNT)
    train_set, context = fit_context.train_set, fit_context.execution
    scale = fit_log_normal(train_set.to_dataset(None).labels, train_set.offset).scale
    params = fit_context.user_params.select_params("loss", "random_state")
    with context.timer.measure("build_features"):
        target, plan = (
            fit_context.build_centered_target(),
            plan_column_features(fit_context, params),
        )
        features = TrainingFeatures(train_set.table, plan, target, context)
    if train_set.validation_groups is None:
        holdouts = create_random_holdouts(fit_context, target.kurtosis)
    else:
        group_indices = np.unique(train_set.validation_groups, return_inverse=True)[1]
        holdouts = create_group_holdouts(fit_context, group_indices)
        features = features.with_entity_order(group_indices)

    for _ in range(_MAX_ITERATION_COUNT if holdouts else 0):
        trial_context = replace(fit_context, user_params=params | ParamOverrides(aft_scale=scale))
        runner = TrialRunner(trial_context, holdouts)
        spec = TrialSpec(features, build_baseline_config(trial_context, features.pipeline))
        (trial,) = runner.run_trials("estimating aft_scale", [spec])
        holdout, previous_scale = runner.holdout_dataset, scale
        margins = trial.margins if holdout.offset is None else trial.margins + holdout.offset
        scale = fit_log_normal(holdout.labels, margins, fits_slope=True).scale
        if trial.is_interrupted or abs(math.log(scale / previous_scale)) < _SCALE_TOLERANCE:
            break
    return float(f"{scale:.3g}")
