"""The model of one booster, which low effort or a parameter about rounds requires."""

from dataclasses import replace

from quickwood.boosting import train_booster
from quickwood.estimators.auto.configs import (
    add_early_stopping,
    fix_round_count,
    generate_tree_configs,
)
from quickwood.estimators.auto.ensemble import EnsembleMember, FittedTrees, evaluate_tree_configs
from quickwood.estimators.auto.holdout_scorer import HoldoutScorer
from quickwood.estimators.auto.schedule import (
    MAX_LEARNING_RATE,
    MAX_ROUNDS,
    build_final_config,
)
from quickwood.estimators.auto.time_budget import (
    accelerate_config,
    compute_required_speedup,
    estimate_final_seconds,
)
from quickwood.estimators.auto.trials import Trial, TrialRunner
from quickwood.estimators.fit_context import FitContext
from quickwood.estimators.params import ParamOverrides
from quickwood.features import FeaturePipeline, TrainingFeatures
from quickwood.features.target_encoding import TargetEncoder

_MIN_ENSEMBLE_EFFORT = 0.5
_PERMUTATIONS_WITH_CROSSES = 4
# These apply when no trial is run.
_FALLBACK_TOTAL_STEP = 5.0
_FALLBACK_ROUNDS = 100


def requires_single_booster(fit_context: FitContext) -> bool:
    """Return whether low effort, or an option that refers to one booster's rounds, is set."""
    params = fit_context.user_params
    return (
        bool(fit_context.callbacks or fit_context.eval_sets)
        or fit_context.effort < _MIN_ENSEMBLE_EFFORT
        or params.n_estimators is not None
        or params.stop_loss is not None
        or params.boosting is not None
    )


def build_fallback_config(fit_context: FitContext, pipeline: FeaturePipeline) -> ParamOverrides:
    """Return a greedy leaf-wise config for a fit that runs no trials."""
    configs = generate_tree_configs(
        fit_context, pipeline, _FALLBACK_TOTAL_STEP, relative_loss=1.0, allow_symmetric=False
    )
    round_count = fit_context.user_params.n_estimators or _FALLBACK_ROUNDS
    learning_rate = min(MAX_LEARNING_RATE, _FALLBACK_TOTAL_STEP / round_count)
    return configs[-1] | ParamOverrides(
        random_strength=0.0, n_estimators=round_count, learning_rate=learning_rate
    )


def select_best_config(
    fit_context: FitContext,
    runner: TrialRunner,
    scorer: HoldoutScorer,
    baseline: Trial,
    *,
    allow_symmetric: bool,
) -> tuple[ParamOverrides, Trial]:
    """Return the config of the single booster, with its learning rate and rounds, and its trial."""
    user_params, best_trial = fit_context.user_params, baseline
    if fit_context.effort >= _MIN_ENSEMBLE_EFFORT:
        trials = evaluate_tree_configs(runner, scorer, baseline, allow_symmetric=allow_symmetric)
        best_trial = min(trials, key=lambda trial: scorer.compute_total_nll(trial.margins))
    config = build_final_config(fit_context, best_trial)
    speedup = compute_required_speedup(fit_context, estimate_final_seconds(best_trial, config))
    config = accelerate_config(fit_context, config, speedup)
    if fit_context.eval_sets and user_params.n_estimators is None:
        assert config.learning_rate is not None
        config = add_early_stopping(best_trial.config, config.learning_rate, MAX_ROUNDS)
    return config, best_trial


def fit_single_booster(
    fit_context: FitContext, features: TrainingFeatures, config: ParamOverrides
) -> FittedTrees:
    """Train one booster on all rows, with the user's evaluation sets and callbacks."""
    pipeline, context = features.pipeline, fit_context.execution
    has_crosses = any(
        isinstance(encoder, TargetEncoder) and len(encoder.cross) > 1
        for encoder in pipeline.target_encoders
    )
    default_count = _PERMUTATIONS_WITH_CROSSES if has_crosses and features.has_random_order else 1
    permutation_count = fit_context.user_params.n_permutations or default_count
    params = fit_context.resolve_params(config, pipeline)
    eval_datasets = fit_context.build_eval_datasets(pipeline)
    dataset = fit_context.build_train_dataset(features, permutation_count, params)
    with context.timer.measure("train_trees"):
        booster = train_booster(
            params, dataset, eval_datasets, context=context, callbacks=fit_context.round_callbacks
        )
    member = EnsembleMember(fix_round_count(config, booster.round_count), weight=1.0)
    return FittedTrees(pipeline, booster, [member])


def limit_round_count(fit_context: FitContext, round_count: int) -> FitContext:
    """Return `fit_context` limited to `round_count` rounds, without eval sets or callbacks."""
    user_params = fit_context.user_params
    schedule = ParamOverrides(n_estimators=round_count)
    if user_params.learning_rate is None:
        user_params = user_params.drop_params("early_stopping_rounds")
    else:  # the rounds cannot be rescaled, so `round_count` is only an upper limit
        schedule |= ParamOverrides(
            early_stopping_rounds=user_params.early_stopping_rounds or round_count
        )
    user_params = user_params.drop_params("stop_loss") | schedule
    return replace(fit_context, user_params=user_params, eval_sets=(), callbacks=())
