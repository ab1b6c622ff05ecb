"""The final ensemble: which tree configs it uses, how many boosters of each, and their sum."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from quickwood.boosting import Booster
from quickwood.core.execution import ExecutionContext
from quickwood.estimators.auto.blending import apportion_copies, fit_blend_weights
from quickwood.estimators.auto.budget import choose_config_count, compute_search_fraction
from quickwood.estimators.auto.concurrency import run_until_deadline
from quickwood.estimators.auto.configs import LARGE_ROW_COUNT, add_early_stopping, fix_round_count
from quickwood.estimators.auto.holdout_scorer import HoldoutScorer
from quickwood.estimators.auto.merging import merge_features
from quickwood.estimators.auto.portfolio import (
    SpecBuilder,
    build_basic_specs,
    choose_member_count,
    select_initial_kinds,
    supports_portfolio,
)
from quickwood.estimators.auto.schedule import (
    MAX_CHOSEN_LEARNING_RATE,
    build_final_config,
    choose_learning_rate,
)
from quickwood.estimators.auto.time_budget import (
    TUNED_ROUND_COST,
    accelerate_config,
    compute_required_speedup,
    estimate_final_seconds,
    estimate_member_seconds,
    has_time_for_trials,
)
from quickwood.estimators.auto.trials import Trial, TrialRunner, TrialSpec
from quickwood.estimators.fit_context import FitContext
from quickwood.estimators.interval_model import ResidualModel
from quickwood.estimators.params import ParamOverrides
from quickwood.features import FeaturePipeline

# These limits bound the time of a trial whose held-out loss keeps improving slowly.
_MAX_TRIAL_ROUNDS = 300
_MAX_REUSED_TRIAL_ROUNDS = 600
# Per unit of effort. Further trials add prediction time, and lower the error by under 0.1%.
_MAX_KEPT_COUNT = 5
_MAX_MEMBER_COUNT = 8
# The total rounds of all members, for tables within the range of row counts below.
_ROUND_BUDGET = 1000
_FULL_BUDGET_MIN_ROWS = 2000
_FULL_BUDGET_MAX_ROWS = 50_000
_MEMBER_SEED_STRIDE = 1000
_TRIAL_TIME_FRACTION = 0.55  # under a time limit; the rest is for the final boosters
# An interrupted booster is kept if it got this far, relative to the one that got furthest.
_MIN_RELATIVE_PROGRESS = 0.8


@dataclass(frozen=True)
class EnsembleMember:
    """One booster's config, with a fixed number of rounds, and the multiplier of its margins."""

    config: ParamOverrides
    weight: float
    linear_tree_count: int = 0


class FittedTrees(NamedTuple):
    """A booster, the pipeline that it reads, and its members by decreasing weight.

    Attributes
    ----------
    holdout_margins : ndarray or None
        The margins of the held-out rows, from trials that resemble the booster.
    residual_models : list of ResidualModel or None
        The prediction intervals of each target.
    """

    pipeline: FeaturePipeline
    booster: Booster
    members: list[EnsembleMember]
    holdout_margins: np.ndarray | None = None
    residual_models: list[ResidualModel] | None = None


@dataclass(frozen=True)
class _PlannedMember:
    trial: Trial
    config: ParamOverrides
    weight: float


def can_reuse_trials(fit_context: FitContext) -> bool:
    """Return whether the trials' boosters can be the final model, without a refit on all rows.

    That requires a table so large that the held-out rows add little, and an unclipped target.
    """
    train_set = fit_context.train_set
    if train_set.row_count < LARGE_ROW_COUNT or fit_context.user_params.learning_rate is not None:
        return False
    return np.array_equal(fit_context.clipped_target, train_set.target)


def evaluate_tree_configs(
    runner: TrialRunner,
    scorer: HoldoutScorer,
    baseline: Trial,
    *,
    allow_symmetric: bool,
    allow_portfolio: bool = False,
) -> list[Trial]:
    """Run each config at a multiple of the final learning rate, to find its total step.

    If the budget allows only one config, or the time limit none, the result is `baseline`.
    """
    fit_context = runner.fit_context
    member_seconds = estimate_member_seconds(fit_context, baseline)
    if (
        choose_config_count(fit_context) == 1
        or baseline.is_interrupted
        or member_seconds > fit_context.execution.get_remaining_seconds()
    ):
        return [baseline]
    runner = runner.with_time_fraction(_TRIAL_TIME_FRACTION)
    if allow_portfolio and supports_portfolio(fit_context, scorer):
        trials = _evaluate_portfolio(runner, scorer, baseline)
    else:
        allow_symmetric |= allow_portfolio
        specs = build_basic_specs(fit_context, scorer, baseline, allow_symmetric=allow_symmetric)
        trials = _run_specs(runner, baseline, specs)
    return [trial for trial in trials if not trial.is_interrupted] or [baseline]


def _evaluate_portfolio(runner: TrialRunner, scorer: HoldoutScorer, baseline: Trial) -> list[Trial]:
    """Run each kind of member once. A higher effort then repeats kinds by their weights."""
    fit_context = runner.fit_context
    builder = SpecBuilder(fit_context, scorer, baseline)
    member_count = choose_member_count(fit_context)
    kinds = select_initial_kinds(member_count)
    trials = _run_specs(runner, baseline, list(map(builder.build_spec, kinds)))
    remaining_count = member_count - len(kinds)
    if (
        not remaining_count
        or len(trials) < len(kinds)
        or not has_time_for_trials(fit_context, trials[0], 1)
    ):
        return trials
    weights = fit_blend_weights(scorer, trials, max_count=len(trials))
    specs = [
        builder.build_spec(kinds[index]) for index in apportion_copies(weights, remaining_count)
    ]
    return trials + _run_specs(runner, baseline, specs)


def _run_specs(runner: TrialRunner, baseline: Trial, specs: list[TrialSpec]) -> list[Trial]:
    """Run `specs` with early stopping, at a multiple of the final learning rate."""
    learning_rate = choose_learning_rate(runner.fit_context, baseline.total_step)
    max_rounds = round(_MAX_TRIAL_ROUNDS * math.sqrt(max(1, runner.fit_context.effort)))
    for index, spec in enumerate(specs):
        multiplier = 3 if spec.config.growth == "symmetric" else 2  # those trees converge slower
        trial_rate = min(multiplier * learning_rate, MAX_CHOSEN_LEARNING_RATE)
        specs[index] = spec._replace(config=add_early_stopping(spec.config, trial_rate, max_rounds))
    return runner.run_trials("evaluating tree configs", specs)


def _run_reusable_trials(
    fit_context: FitContext, runner: TrialRunner, scorer: HoldoutScorer, baseline: Trial
) -> list[Trial]:
    """Run each leaf-wise config at the final learning rate, or only one if time is short."""
    specs = build_basic_specs(fit_context, scorer, baseline, allow_symmetric=False)
    learning_rate = choose_learning_rate(fit_context, baseline.total_step)
    seconds = TUNED_ROUND_COST * baseline.seconds_per_round * baseline.total_step / learning_rate
    if compute_required_speedup(fit_context, seconds) > 1:
        specs = specs[-1:]
    learning_rate *= compute_required_speedup(fit_context, seconds * len(specs))
    learning_rate = round(min(learning_rate, MAX_CHOSEN_LEARNING_RATE), 3)
    max_rounds = math.ceil(_MAX_REUSED_TRIAL_ROUNDS * fit_context.effort)
    specs = [
        spec._replace(config=add_early_stopping(spec.config, learning_rate, max_rounds))
        for spec in specs
    ]
    return runner.run_trials("growing trees", specs)


def fit_ensemble(
    fit_context: FitContext,
    runner: TrialRunner,
    scorer: HoldoutScorer,
    baseline: Trial,
    *,
    is_default_segment: bool,
) -> FittedTrees:
    """Blend the tree configs into one booster. Other segments get only the leaf-wise configs."""
    features = baseline.features
    reuses_trials = features.holdout_mask is not None and features.has_random_order
    if reuses_trials:
        trials = _run_reusable_trials(fit_context, runner, scorer, baseline)
    else:
        trials = evaluate_tree_configs(
            runner, scorer, baseline, allow_symmetric=False, allow_portfolio=is_default_segment
        )
    weights = fit_blend_weights(scorer, trials, math.ceil(_MAX_KEPT_COUNT * fit_context.effort))
    ranking = [index for index in np.argsort(-weights, kind="stable") if weights[index]]
    if reuses_trials:
        fits = [
            (trials[i], EnsembleMember(trials[i].stopped_config, weights[i]), trials[i].boosters[0])
            for i in ranking
        ]
    else:
        plans = [
            _PlannedMember(trials[i], build_final_config(fit_context, trials[i]), weights[i])
            for i in ranking
        ]
        fits = _train_members(fit_context, _schedule_members(fit_context, plans))

    pipeline, boosters = merge_features(
        features.pipeline,
        [
            (trial.features.pipeline, item.scale_margins(member.weight))
            for trial, member, item in fits
        ],
    )
    # The weights scale each member's base score too; the shift restores the total.
    base_shift = (1 - weights.sum()) * scorer.base_score
    ensemble = Booster.interleave_boosters(boosters).scale_margins(1, base_shift)
    # A trial with the Huber loss records another metric than the model's.
    best_index = max(range(len(trials)), key=lambda i: (not trials[i].huber_delta, weights[i]))
    best_booster = trials[best_index].boosters[0]
    eval_history = {
        name.replace("validation", "held_out", 1): values
        for name, values in best_booster.eval_history.items()
    }
    ensemble = replace(ensemble, metric=best_booster.metric, eval_history=eval_history)
    margins = sum((member.weight * trial.margins for trial, member, _ in fits), base_shift)
    return FittedTrees(pipeline, ensemble, [member for _, member, _ in fits], margins)


def _schedule_members(fit_context: FitContext, plans: list[_PlannedMember]) -> list[_PlannedMember]:
    """Return `plans` with copies if there is time for them, or else accelerated to fit it."""

    def compute_speedup(plans: list[_PlannedMember]) -> float:
        seconds = sum(estimate_final_seconds(plan.trial, plan.config) for plan in plans)
        return compute_required_speedup(fit_context, seconds)

    replicated_plans = _replicate_members(fit_context, plans)
    if compute_speedup(replicated_plans) == 1:
        return replicated_plans
    speedup = compute_speedup(plans)
    return [
        replace(plan, config=accelerate_config(fit_context, plan.config, speedup)) for plan in plans
    ]


def _replicate_members(
    fit_context: FitContext, plans: list[_PlannedMember]
) -> list[_PlannedMember]:
    """Return copies of `plans`, apportioned by weight, that fill the round budget."""
    effort, row_count = fit_context.effort, fit_context.train_set.row_count
    size_factor = min(
        1, row_count / _FULL_BUDGET_MIN_ROWS, (_FULL_BUDGET_MAX_ROWS / row_count) ** 0.5
    )
    round_budget = _ROUND_BUDGET * effort * size_factor * compute_search_fraction(fit_context)
    round_budget /= max(1, fit_context.output_count / 2) ** 0.5
    mean_rounds = np.mean([plan.config.n_estimators or 0 for plan in plans])
    total_count = min(round(round_budget / mean_rounds), math.ceil(_MAX_MEMBER_COUNT * effort))
    weights = np.array([plan.weight for plan in plans])
    copy_indices = apportion_copies(weights, total_count - len(plans))
    copy_counts = [1 + copy_indices.count(index) for index in range(len(plans))]
    return [
        replace(plan, weight=plan.weight / copy_count)
        for plan, copy_count in zip(plans, copy_counts, strict=True)
        for _ in range(copy_count)
    ]


def _train_members(
    fit_context: FitContext, plans: list[_PlannedMember]
) -> list[tuple[Trial, EnsembleMember, Booster]]:
    """Train each member on all rows, with its own seed and target-encoding permutation.

    Members that the deadline skips or ends early are dropped, and the others get their weight.
    """

    def train_member(index: int, context: ExecutionContext) -> tuple[Booster, int, float]:
        trial, config = plans[index].trial, plans[index].config
        params = fit_context.resolve_params(config, trial.features.pipeline)
        seed = (params.random_state * _MEMBER_SEED_STRIDE + index + 1) % 2**31
        matrix = trial.features.build_matrix(seed, context=context)
        dataset = fit_context.train_set.to_dataset(matrix)
        spec = TrialSpec(trial.features, config, trial.linear_features, trial.huber_delta)
        booster, round_count = spec.fit_booster(
            replace(params, random_state=seed), dataset, context
        )
        return booster, round_count, round_count / params.n_estimators

    with fit_context.execution.timer.measure("train_trees"):
        results = run_until_deadline("growing trees", train_member, range(len(plans)), fit_context)
    min_progress = _MIN_RELATIVE_PROGRESS * max(progress for *_, progress in results)
    kept = [
        (plan, booster, round_count)
        for plan, (booster, round_count, progress) in zip(plans, results, strict=False)
        if progress >= min_progress
    ]
    scale = sum(plan.weight for plan in plans) / sum(plan.weight for plan, *_ in kept)
    return [
        (
            plan.trial,
            EnsembleMember(
                fix_round_count(plan.config, round_count),
                scale * plan.weight,
                linear_tree_count=booster.round_count - round_count,
            ),
            booster,
        )
        for plan, booster, round_count in kept
    ]
