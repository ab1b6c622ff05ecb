"""The steps of `preset="auto"`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quickwood.estimators.auto.bin_search import choose_max_bins
from quickwood.estimators.auto.calibration import calibrate_trees, is_representative_trial
from quickwood.estimators.auto.configs import build_baseline_config
from quickwood.estimators.auto.ensemble import FittedTrees, can_reuse_trials, fit_ensemble
from quickwood.estimators.auto.feature_search import add_derived_features
from quickwood.estimators.auto.forecast import (
    clean_event_times,
    create_forecast_segment,
    find_event_time_column,
)
from quickwood.estimators.auto.holdout import (
    create_group_holdouts,
    create_random_holdouts,
    has_enough_events,
)
from quickwood.estimators.auto.holdout_scorer import HoldoutScorer
from quickwood.estimators.auto.merging import extend_booster, map_feature_indices
from quickwood.estimators.auto.segments import Segment, join_boosters
from quickwood.estimators.auto.settings import build_settings, summarize_members
from quickwood.estimators.auto.single_booster import (
    build_fallback_config,
    fit_single_booster,
    limit_round_count,
    requires_single_booster,
    select_best_config,
)
from quickwood.estimators.auto.target_sharing import choose_target_config
from quickwood.estimators.auto.time_budget import limit_effort
from quickwood.estimators.auto.trials import Trial, TrialRunner, TrialSpec
from quickwood.estimators.auto.unseen_entities import (
    create_unseen_entity_segment,
    detect_entities,
    has_mostly_unseen_entities,
    read_validation_groups,
)
from quickwood.estimators.fit_context import FitContext, FitResult
from quickwood.estimators.interval_model import IntervalModel
from quickwood.estimators.params import ParamOverrides
from quickwood.estimators.presets import fit_preset, plan_column_features
from quickwood.estimators.root_split import find_segments
from quickwood.features import FeaturePipeline, TrainingFeatures

_BASELINE_TIME_FRACTION = 0.3  # under a time limit
_SEARCH_TIME_FRACTION = 0.5
_MIN_FORECAST_EVENT_COUNT = 200  # the latest rows of a survival target are mostly censored


class _Validation(NamedTuple):
    """One set of holdout folds, with the baseline trial on them."""

    runner: TrialRunner
    scorer: HoldoutScorer
    baseline: Trial


def fit_auto(fit_context: FitContext) -> FitResult:
    """Select features and tree configs by trials on held-out rows, then train the final model."""
    if fit_context.user_params.boosting == "forest":
        return fit_preset(fit_context, "random_forest")
    entities = read_validation_groups(fit_context)
    # If no column identifies the groups, every row may belong to an unseen one.
    anonymous_groups = entities.indices if entities and not entities.columns else None
    time_column = find_event_time_column(fit_context) if anonymous_groups is None else None
    if time_column is not None:
        fit_context = clean_event_times(fit_context, time_column)
    with fit_context.execution.timer.measure("build_features"):
        features, holdouts = _build_features_and_holdouts(fit_context, anonymous_groups)
    fit_context = _reserve_pruning_time(fit_context)
    if fit_context.target_count > 1:
        trial_holdouts = [] if _disables_tuning(fit_context.user_params) else holdouts
        target_config = choose_target_config(fit_context, features, trial_holdouts)
        fit_context = replace(fit_context, target_config=target_config)

    validation = _run_baseline_trial(fit_context, features, holdouts)
    if validation is not None:
        runner = validation.runner.with_time_fraction(_SEARCH_TIME_FRACTION)
        baseline = choose_max_bins(runner, validation.scorer, validation.baseline)
        baseline = add_derived_features(runner, baseline)
        if fit_context.train_set.validation_groups is None:
            entities = detect_entities(fit_context, validation.baseline, baseline)
        validation, features = validation._replace(baseline=baseline), baseline.features

    segments: list[Segment] = []  # the root split of a later segment is tested first
    segment_settings: dict[str, object] = {}
    pipeline = features.pipeline
    if (
        time_column is not None
        and (forecast := create_forecast_segment(features, time_column))
        and has_enough_events(fit_context, forecast.holdouts[0], _MIN_FORECAST_EVENT_COUNT)
    ):
        segments.append(forecast)
        segment_settings["forecast_column"] = time_column
    if entities and entities.columns:
        segment, pipeline = create_unseen_entity_segment(fit_context, features, entities)
        # The forecast was validated on unseen entities if the latest rows belong to those.
        is_covered = segments and has_mostly_unseen_entities(entities, segments[0].holdouts[0])
        segments.insert(0 if is_covered else len(segments), segment)
        segment_settings["entity_columns"] = entities.columns

    default_fit, *segment_fits = _fit_all_trees(
        fit_context, features, validation, segments, pipeline
    )
    # The default trees may have added features, and a root split may have added an encoder.
    added_encoders = default_fit.pipeline.target_encoders[len(features.pipeline.target_encoders) :]
    final_pipeline = replace(
        default_fit.pipeline, target_encoders=[*pipeline.target_encoders, *added_encoders]
    )
    feature_indices = map_feature_indices(pipeline, final_pipeline)
    booster = extend_booster(default_fit.booster, default_fit.pipeline, final_pipeline)
    pair_trees = requires_single_booster(fit_context) or validation is None
    for segment, fit in zip(segments, segment_fits, strict=True):
        feature_index = int(feature_indices[segment.root_split.feature_index])
        booster = join_boosters(
            booster,
            extend_booster(fit.booster, fit.pipeline, final_pipeline),
            replace(segment.root_split, feature_index=feature_index),
            pair_trees=pair_trees,
        )
        segment_settings[f"{segment.name}_members"] = summarize_members(fit_context, fit.members)
    settings = build_settings(fit_context, features.pipeline, default_fit.members)
    shared_names = set(features.pipeline.names)
    settings["generated"] = [
        name for name in default_fit.pipeline.names if name not in shared_names
    ]
    intervals = _join_intervals(segments, [default_fit, *segment_fits], feature_indices)
    return FitResult(final_pipeline, booster, settings | segment_settings, intervals)


def _join_intervals(
    segments: list[Segment], fits: list[FittedTrees], feature_indices: np.ndarray
) -> IntervalModel | None:
    """Return the intervals on the final features, or None unless all of `fits` have them."""
    models = [fit.residual_models for fit in fits if fit.residual_models]
    if len(models) < len(fits):
        return None
    root_splits = [segment.root_split for segment in segments]
    return IntervalModel(root_splits, models).renumber_features(feature_indices)


def _reserve_pruning_time(fit_context: FitContext) -> FitContext:
    """Advance any deadline by the time of the encoding, about that of its pruning after the fit."""
    context = fit_context.execution
    if fit_context.user_params.time_limit is None:
        return fit_context
    seconds = context.get_remaining_seconds() - context.timer.seconds_by_stage["build_features"]
    return replace(fit_context, execution=context.with_time_limit(seconds))


def _build_features_and_holdouts(
    fit_context: FitContext, group_indices: np.ndarray | None
) -> tuple[TrainingFeatures, list[np.ndarray]]:
    """Return the single-column features, and masks that hold out random rows or random groups."""
    train_set, context = fit_context.train_set, fit_context.execution
    plan = plan_column_features(fit_context, fit_context.user_params)
    target = fit_context.build_centered_target()
    if group_indices is not None:
        features = TrainingFeatures(train_set.table, plan, target, context)
        holdouts = create_group_holdouts(fit_context, group_indices)
        return features.with_entity_order(group_indices), holdouts
    holdouts = create_random_holdouts(fit_context, target.kurtosis)
    # Reused trials must predict with their training encodings, which exclude `holdout_mask`.
    is_ensemble = holdouts and not requires_single_booster(fit_context)
    holdout_mask = holdouts[0] if is_ensemble and can_reuse_trials(fit_context) else None
    return TrainingFeatures(train_set.table, plan, target, context, holdout_mask), holdouts


def _disables_tuning(user_params: ParamOverrides) -> bool:
    """Return whether the user has fixed the rounds, the learning rate and the features."""
    return (
        user_params.n_estimators is not None
        and user_params.learning_rate is not None
        and user_params.max_crosses == 0
        and user_params.early_stopping_rounds is None
    )


def _run_baseline_trial(
    fit_context: FitContext, features: TrainingFeatures, holdouts: list[np.ndarray]
) -> _Validation | None:
    """Return the baseline trial on `holdouts`, or None if the fit runs no trials."""
    config = build_baseline_config(fit_context, features.pipeline)
    fit_context.resolve_params(config, features.pipeline)  # validates before any trial
    if not holdouts or _disables_tuning(fit_context.user_params):
        return None
    runner = TrialRunner(fit_context, holdouts)
    config = build_baseline_config(runner.fit_context, features.pipeline)
    (baseline,) = runner.with_time_fraction(_BASELINE_TIME_FRACTION).run_trials(
        "evaluating the baseline", [TrialSpec(features, config)]
    )
    return _Validation(runner, HoldoutScorer(runner, baseline), baseline)


def _fit_all_trees(
    fit_context: FitContext,
    features: TrainingFeatures,
    validation: _Validation | None,
    segments: list[Segment],
    pipeline: FeaturePipeline,
) -> list[FittedTrees]:
    """Return the default trees, followed by those of each segment.

    The user's evaluation sets, callbacks and `stop_loss` apply to the trees that score most rows of
    the evaluation set. Their round count limits that of the other trees.
    """
    remaining_counts = iter(range(len(segments) + 1, 0, -1))  # they share any time limit equally

    def fit_segment(index: int, segment_context: FitContext) -> FittedTrees:
        segment_context = segment_context.with_time_fraction(1 / next(remaining_counts))
        if index == 0:
            return _fit_trees(segment_context, features, validation, is_default_segment=True)
        segment = segments[index - 1]
        segment_validation = _run_baseline_trial(
            segment_context, segment.features, segment.holdouts
        )
        return _fit_trees(
            segment_context, segment.features, segment_validation, is_default_segment=False
        )

    monitored_index = _find_monitored_segment(fit_context, segments, pipeline)
    monitored_fit = fit_segment(monitored_index, fit_context)
    monitored_booster = monitored_fit.booster
    if (
        fit_context.eval_sets
        or fit_context.callbacks
        or fit_context.user_params.stop_loss is not None
    ):
        fit_context = limit_round_count(fit_context, monitored_booster.round_count)
    fits = [
        monitored_fit if index == monitored_index else fit_segment(index, fit_context)
        for index in range(len(segments) + 1)
    ]
    default_booster = fits[0].booster.with_history(monitored_booster)
    return [fits[0]._replace(booster=default_booster), *fits[1:]]


def _find_monitored_segment(
    fit_context: FitContext, segments: list[Segment], pipeline: FeaturePipeline
) -> int:
    """Return the 1-based index in `segments` that has the most rows of the last evaluation set.

    Index 0 denotes the default trees.
    """
    if not segments or not fit_context.eval_sets:
        return 0
    eval_set = fit_context.eval_sets[-1]
    root_splits = [segment.root_split for segment in segments]
    segment_indices = find_segments(root_splits, pipeline.transform(eval_set.table))
    return int(np.bincount(segment_indices, minlength=1).argmax())


def _fit_trees(
    fit_context: FitContext,
    features: TrainingFeatures,
    validation: _Validation | None,
    *,
    is_default_segment: bool,
) -> FittedTrees:
    """Train an ensemble, or a single booster, with the configs that `validation` selects."""
    if validation is None:
        config = build_fallback_config(fit_context, features.pipeline)
        return fit_single_booster(fit_context, features, config)
    runner, scorer, baseline = validation
    is_single_booster = requires_single_booster(fit_context)
    if fit_context.user_params.time_limit is not None:
        fit_context = limit_effort(fit_context, baseline)
        runner = runner.with_budget(fit_context)
    if is_single_booster:
        config, trial = select_best_config(
            fit_context, runner, scorer, baseline, allow_symmetric=is_default_segment
        )
        fit = fit_single_booster(fit_context, features, config)
        if is_representative_trial(fit_context, trial, fit.members[0].config):
            fit = fit._replace(holdout_margins=trial.margins)
    else:
        fit = fit_ensemble(
            fit_context, runner, scorer, baseline, is_default_segment=is_default_segment
        )
    return calibrate_trees(fit_context, runner, baseline, fit)
