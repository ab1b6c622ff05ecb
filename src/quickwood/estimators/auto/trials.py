"""Trials: early-stopped boosters that are compared on the same held-out rows."""

import math
import sys
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import batched, product
from typing import NamedTuple, Self

import numpy as np

from quickwood.boosting import Booster, BoostingParams, Dataset, RoundResult, train_booster
from quickwood.core.execution import ExecutionContext
from quickwood.estimators.auto.concurrency import run_until_deadline
from quickwood.estimators.auto.configs import fix_round_count
from quickwood.estimators.auto.linear_trees import fit_linear_booster
from quickwood.estimators.fit_context import FitContext
from quickwood.estimators.params import ParamOverrides
from quickwood.features import TrainingFeatures

# These apply only to the final model. A trial estimates the total step with its own schedule.
_FINAL_MODEL_PARAMS = ("n_estimators", "learning_rate", "stop_loss", "boosting")
_OUTLIER_RANGE_RATIO = 10  # of the target's range to the clipped target's
# A trial whose best round is this close to its limit was still improving, so its step is scaled.
_UNCONVERGED_ROUND_FRACTION = 0.97
_UNCONVERGED_STEP_MULTIPLIER = 1.3
_INTERRUPTED_STEP_MULTIPLIER = 2.0
_SEED_STRIDE = 16  # more than the number of folds
_CONVERGED_LOSS_FRACTION = 1e-5  # of the first round's loss


class TrialSpec(NamedTuple):
    """What a trial trains: `config` on `features`, after a linear model of `linear_features`.

    If `huber_delta` is set, the Huber loss replaces the squared error.
    """

    features: TrainingFeatures
    config: ParamOverrides
    linear_features: tuple[str, ...] = ()
    huber_delta: float | None = None
    seed_offset: int = 0

    def fit_booster(
        self,
        params: BoostingParams,
        dataset: Dataset,
        context: ExecutionContext,
        holdout_dataset: Dataset | None = None,
    ) -> tuple[Booster, int]:
        """Return the booster, and its number of rounds without any linear trees."""
        linear_booster = None
        if self.linear_features:
            indices = list(map(self.features.pipeline.names.index, self.linear_features))
            linear_booster = fit_linear_booster(dataset, indices, params.classes)
        if self.huber_delta:
            params = replace(params, loss="huber", huber_delta=self.huber_delta)
        booster = train_booster(
            params,
            dataset,
            holdout_dataset,
            context=context,
            init_booster=linear_booster,
            callbacks=[] if holdout_dataset is None else [_ConvergenceCheck()],
        )
        if self.huber_delta:
            booster = _remove_bias(booster, dataset, context)
        return booster, booster.round_count - (linear_booster.round_count if linear_booster else 0)


def _remove_bias(booster: Booster, dataset: Dataset, context: ExecutionContext) -> Booster:
    """Add the mean residual, which the Huber loss leaves if the errors are skewed."""
    dataset = dataset.materialize_matrices()
    residuals = dataset.target - booster.predict_raw(dataset.matrix, context)
    return booster.scale_margins(1, np.average(residuals, weights=dataset.weight))


class _FoldResult(NamedTuple):
    booster: Booster
    margins: np.ndarray
    round_count: int
    seconds: float
    is_interrupted: bool


@dataclass(frozen=True)
class Trial:
    """The result of training one config on one set of features.

    Attributes
    ----------
    boosters : list of Booster
        One for each holdout mask.
    margins : ndarray
        The margins of the held-out rows, without offsets, concatenated over the masks.
    round_counts : list of int
        The rounds that early stopping kept in each booster, without any linear trees.
    linear_features : tuple of str
    huber_delta : float or None
        As in `TrialSpec`.
    seconds : float
        The duration with all threads. It is measured only under a time limit, and is otherwise 0.
    is_interrupted : bool
        Whether the deadline ended a booster's training.
    """

    features: TrainingFeatures
    config: ParamOverrides
    boosters: list[Booster]
    margins: np.ndarray
    round_counts: list[int]
    linear_features: tuple[str, ...] = ()
    huber_delta: float | None = None
    seconds: float = 0.0
    is_interrupted: bool = False

    def __str__(self) -> str:
        config, first_booster = self.config, self.boosters[0]
        tree_type = "random thresholds" if config.random_thresholds else config.growth
        if config.random_thresholds and config.growth == "symmetric":
            tree_type = "symmetric with random thresholds"
        if self.linear_features:
            tree_type = f"linear model and {tree_type}"
        scores = [
            booster.eval_history["validation"][round_count - 1]
            for booster, round_count in zip(self.boosters, self.round_counts, strict=True)
        ]
        return (
            f"{first_booster.feature_count} features, {tree_type}, {config.max_leaves} leaves, "
            f"{self.mean_round_count:.0f} rounds at learning rate {config.learning_rate:g}: "
            f"held-out {first_booster.metric} {np.mean(scores):.6g}"
        )

    @property
    def mean_round_count(self) -> float:
        return float(np.mean(self.round_counts))

    @property
    def seconds_per_round(self) -> float:
        return self.seconds / sum(len(item.eval_history["validation"]) for item in self.boosters)

    @property
    def stopped_config(self) -> ParamOverrides:
        """The config with the rounds that early stopping selected for the first booster."""
        return fix_round_count(self.config, self.round_counts[0])

    @property
    def total_step(self) -> float:
        """The mean rounds times the learning rate, which changes little with the rate."""
        max_rounds, learning_rate = self.config.n_estimators, self.config.learning_rate
        assert max_rounds is not None and learning_rate is not None
        total_step = self.mean_round_count * learning_rate
        if self.is_interrupted:
            return max(self.round_counts) * learning_rate * _INTERRUPTED_STEP_MULTIPLIER
        if self.mean_round_count > _UNCONVERGED_ROUND_FRACTION * max_rounds:
            return total_step * _UNCONVERGED_STEP_MULTIPLIER
        return total_step

    def compute_feature_usage(self) -> np.ndarray:
        """Return each feature's sum of root gains, which the first splits do not dominate."""
        trees = [booster.trees for booster in self.boosters]
        return np.bincount(
            np.concatenate([item.feature for item in trees]),
            np.sqrt(np.abs(np.concatenate([item.gain for item in trees]))),
            self.boosters[0].feature_count,
        )


class TrialRunner:
    """Runs trials, training one booster for each boolean mask of held-out rows.

    Attributes
    ----------
    fit_context : FitContext
        The context of the trials: with the clipped target, and without `_FINAL_MODEL_PARAMS`.
    has_outliers : bool
        Whether clipping removed most of the target's range.
    """

    def __init__(self, fit_context: FitContext, holdout_masks: list[np.ndarray]) -> None:
        train_set = replace(fit_context.train_set, target=fit_context.clipped_target)
        user_params = fit_context.user_params.drop_params(*_FINAL_MODEL_PARAMS)
        self.fit_context = replace(fit_context, train_set=train_set, user_params=user_params)
        self.holdout_masks = holdout_masks
        full_range = np.ptp(fit_context.train_set.target, axis=0)
        clipped_range = np.ptp(train_set.target, axis=0)
        self.has_outliers = bool(np.any(full_range > _OUTLIER_RANGE_RATIO * clipped_range))
        self._max_rounds = fit_context.user_params.n_estimators or sys.maxsize

    @property
    def holdout_dataset(self) -> Dataset:
        """The labels of the held-out rows, in the order of `Trial.margins`."""
        holdout_indices = np.concatenate([np.flatnonzero(mask) for mask in self.holdout_masks])
        return self.fit_context.train_set.to_dataset(None).take_labels(holdout_indices)

    def select_folds(self, folds: slice) -> Self:
        """Return a runner for the range `folds` of the holdout masks."""
        runner = copy(self)
        runner.holdout_masks = self.holdout_masks[folds]
        return runner

    def with_time_fraction(self, fraction: float) -> Self:
        """Return a runner whose deadline is after `fraction` of the remaining time."""
        runner = copy(self)
        runner.fit_context = self.fit_context.with_time_fraction(fraction)
        return runner

    def with_budget(self, fit_context: FitContext) -> Self:
        """Return a runner with the effort and the deadline of `fit_context`."""
        runner = copy(self)
        runner.fit_context = replace(
            self.fit_context,
            user_params=self.fit_context.user_params
            | fit_context.user_params.select_params("effort"),
            execution=fit_context.execution,
        )
        return runner

    def run_trials(self, stage: str, specs: Sequence[TrialSpec]) -> list[Trial]:
        """Return one trial for each of `specs`. `stage` is the label in progress reports.

        Under a time limit, specs after the first may be skipped, which shortens the result.
        """
        fold_count = len(self.holdout_masks)
        tasks = list(product(specs, range(fold_count)))
        with self.fit_context.execution.timer.measure("run_trials"):
            results = run_until_deadline(stage, self._fit_fold, tasks, self.fit_context, fold_count)
        trials = []
        for spec, folds in zip(specs, batched(results, fold_count), strict=False):
            if len(folds) < fold_count:
                break
            trial = Trial(
                spec.features,
                spec.config,
                [fold.booster for fold in folds],
                np.concatenate([fold.margins for fold in folds]),
                [fold.round_count for fold in folds],
                spec.linear_features,
                spec.huber_delta,
                sum(fold.seconds for fold in folds),
                any(fold.is_interrupted for fold in folds),
            )
            if self.fit_context.is_verbose:
                print(f"{stage}: {trial}", file=sys.stderr)
            trials.append(trial)
        return trials

    def _fit_fold(self, task: tuple[TrialSpec, int], context: ExecutionContext) -> _FoldResult:
        """Train without one fold; return the booster and its margins on that fold."""
        spec, fold_index = task
        features, config = spec.features, spec.config
        initial_seconds = context.get_remaining_seconds()
        holdout_mask = self.holdout_masks[fold_index]
        params = self.fit_context.resolve_params(config, features.pipeline)
        params = replace(
            params,
            n_estimators=min(params.n_estimators, self._max_rounds),
            random_state=params.random_state + _SEED_STRIDE * spec.seed_offset + fold_index,
        )
        matrix = features.build_matrix(params.random_state, holdout_mask, context)
        dataset = self.fit_context.train_set.to_dataset(matrix)
        train_dataset = dataset.take_rows(np.flatnonzero(~holdout_mask))
        holdout_dataset = dataset.take_rows(np.flatnonzero(holdout_mask)).materialize_matrices()
        del dataset, matrix  # frees the full matrix before training
        booster, round_count = spec.fit_booster(params, train_dataset, context, holdout_dataset)
        remaining_seconds = context.get_remaining_seconds()
        seconds = initial_seconds - remaining_seconds if math.isfinite(initial_seconds) else 0.0
        return _FoldResult(
            booster,
            booster.predict_raw(holdout_dataset.matrix, context),
            round_count,
            seconds * context.thread_count / self.fit_context.execution.thread_count,
            is_interrupted=remaining_seconds <= 0,
        )


class _ConvergenceCheck:
    """Stops a trial on a noise-free target, whose held-out loss would never stop improving."""

    def __init__(self) -> None:
        self._initial_loss = 0.0

    def __call__(self, result: RoundResult) -> bool:
        loss = result.scores["validation"]
        self._initial_loss = self._initial_loss or loss
        return 0 <= loss <= _CONVERGED_LOSS_FRACTION * self._initial_loss
