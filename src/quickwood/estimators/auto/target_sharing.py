"""The choice between trees that several targets share, and separate trees for each target.

Shared trees pool the evidence of related targets, and are far cheaper. Unrelated targets need
splits of their own, and a noisy one must learn more slowly than an exact one.
"""

from dataclasses import replace
from itertools import islice

import numpy as np

from quickwood.boosting import Booster, BoostingParams, Dataset, train_booster
from quickwood.core.execution import ExecutionContext
from quickwood.estimators.auto.concurrency import run_concurrently
from quickwood.estimators.auto.configs import (
    add_early_stopping,
    build_baseline_config,
)
from quickwood.estimators.auto.trials import TrialRunner
from quickwood.estimators.fit_context import FitContext
from quickwood.estimators.params import ParamOverrides
from quickwood.features import TrainingFeatures
from quickwood.jit.random import generate_permutation
from quickwood.objectives import LINKS, create_objective
from quickwood.objectives.multi_target import MultiTargetObjective

_SHARED_CONFIG = ParamOverrides(vector_leaves=True, max_leaves=16)
_SEPARATE_CONFIG = ParamOverrides(vector_leaves=False, max_leaves=6)
_LEARNING_RATE = 0.25
_MAX_ROUNDS = 160
_MAX_VALUE_COUNT = 150_000  # rows times targets, on each side of a fold
_MAX_SEPARATE_TARGETS = 64
_MIN_RELATIVE_GAIN = 0.002  # that justifies the cost of separate trees
_ROUNDS_PER_POINT = 4  # of the loss curves
_UNCONVERGED_ROUND_MULTIPLIER = 1.5
_TIME_FRACTION = 0.15  # under a time limit

type _Fold = tuple[Dataset, Dataset]  # the training rows and the held-out rows


def choose_target_config(
    fit_context: FitContext, features: TrainingFeatures, holdouts: list[np.ndarray]
) -> ParamOverrides:
    """Return `vector_leaves` and, for separate trees, `target_rates`, from small trials."""
    config = build_baseline_config(fit_context, features.pipeline)
    allows_sharing = fit_context.resolve_params(config, features.pipeline).vector_leaves
    if (
        not holdouts
        or fit_context.user_params.vector_leaves
        or fit_context.target_count > _MAX_SEPARATE_TARGETS
    ):
        return ParamOverrides(vector_leaves=allows_sharing)
    trial_context = TrialRunner(
        fit_context.with_time_fraction(_TIME_FRACTION), holdouts
    ).fit_context
    folds = [_sample_fold(trial_context, features, mask) for mask in holdouts]
    config = add_early_stopping(config, _LEARNING_RATE, _MAX_ROUNDS)

    def resolve_params(overrides: ParamOverrides) -> BoostingParams:
        params = trial_context.resolve_params(config | overrides, features.pipeline)
        return replace(params, eval_metric=None)

    def compute_loss(overrides: ParamOverrides) -> float:
        boosters = _train_boosters(trial_context, resolve_params(overrides), folds)
        return float(np.mean([booster.eval_history["validation"].min() for booster in boosters]))

    if allows_sharing:
        shared_loss = compute_loss(_SHARED_CONFIG)
        if not compute_loss(_SEPARATE_CONFIG) < (1 - _MIN_RELATIVE_GAIN) * shared_loss:
            return ParamOverrides(vector_leaves=True)
    user_params = fit_context.user_params
    if user_params.learning_rate is not None or callable(user_params.loss):
        return ParamOverrides(vector_leaves=False)
    params = replace(resolve_params(_SEPARATE_CONFIG), early_stopping_rounds=None)
    rates = _estimate_target_rates(trial_context, params, folds)
    return ParamOverrides(vector_leaves=False, target_rates=rates)


def _sample_fold(fit_context: FitContext, features: TrainingFeatures, mask: np.ndarray) -> _Fold:
    matrix = features.build_matrix(fit_context.seed, mask, fit_context.execution)
    dataset = fit_context.train_set.to_dataset(matrix)

    def sample_rows(rows: np.ndarray) -> Dataset:
        order = generate_permutation(len(rows), fit_context.seed)
        sample = np.sort(rows[order[: _MAX_VALUE_COUNT // fit_context.target_count]])
        return dataset.take_rows(sample).materialize_matrices()

    return sample_rows(np.flatnonzero(~mask)), sample_rows(np.flatnonzero(mask))


def _train_boosters(
    fit_context: FitContext, params: BoostingParams, folds: list[_Fold]
) -> list[Booster]:
    def train_fold(fold: _Fold, context: ExecutionContext) -> Booster:
        return train_booster(params, *fold, context=context)

    with fit_context.execution.timer.measure("run_trials"):
        return run_concurrently("evaluating shared trees", train_fold, folds, fit_context)


def _estimate_target_rates(
    fit_context: FitContext, params: BoostingParams, folds: list[_Fold]
) -> list[float]:
    """Return each target's best number of rounds, as a fraction of the highest."""
    labels = fit_context.train_set.to_dataset(None).labels
    objective = create_objective(params, labels, fit_context.train_set.offset)
    assert isinstance(objective, MultiTargetObjective)
    curves = []
    for booster, (_, holdout) in zip(
        _train_boosters(fit_context, params, folds), folds, strict=True
    ):
        offset = 0 if holdout.offset is None else holdout.offset
        stages = islice(booster.staged_predict_raw(holdout.matrix), 0, None, _ROUNDS_PER_POINT)
        predictions = (LINKS[booster.link](margins + offset) for margins in stages)
        curves.append(
            [objective.compute_target_losses(holdout.labels, item) for item in predictions]
        )
    point_count = min(map(len, curves))
    best_points = np.sum([curve[:point_count] for curve in curves], axis=0).argmin(axis=0)
    round_counts = 1.0 + _ROUNDS_PER_POINT * best_points
    round_counts[best_points >= point_count - 2] *= _UNCONVERGED_ROUND_MULTIPLIER
    return (round_counts / round_counts.max()).round(3).tolist()
