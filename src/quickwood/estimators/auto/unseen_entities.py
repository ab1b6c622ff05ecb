"""The segment of rows whose entity, such as a patient, has no training row.

If entities repeat, random folds reward trees that memorize them. That is right for further rows of
known entities, and overconfident for unseen ones. Those get trees that are validated by group.
"""

import math
from dataclasses import replace

import numpy as np

from quickwood.data import ColumnName
from quickwood.estimators.auto.configs import fix_round_count, is_wide_table
from quickwood.estimators.auto.feature_search import select_important_columns
from quickwood.estimators.auto.holdout import create_group_holdouts
from quickwood.estimators.auto.holdout_scorer import HoldoutScorer
from quickwood.estimators.auto.segments import Segment
from quickwood.estimators.auto.time_budget import has_time_for_trials
from quickwood.estimators.auto.trials import Trial, TrialRunner, TrialSpec
from quickwood.estimators.fit_context import FitContext
from quickwood.estimators.params import ParamOverrides
from quickwood.estimators.root_split import RootSplit
from quickwood.features import FeaturePipeline, TrainingFeatures
from quickwood.features.entities import (
    Entities,
    create_entity_counter,
    find_repeated_entities,
    identify_groups,
)
from quickwood.features.pipeline import densify_columns
from quickwood.features.target_encoding import TargetEncoder

_MIN_ROW_COUNT = 100
_MIN_ENTITIES_FOR_ONE_FOLD = 500
_ROUND_MULTIPLIER = 1.2  # the final model is trained longer than the baseline trial
# The minimum relative loss reduction on unseen entities for training the segment's trees.
_MIN_RELATIVE_GAIN = 0.04
_MIN_OVERFIT_FRACTION = 0.08  # above this, the comparison with a group trial is skipped
# Fewer values are probably a closed set of categories, unless the trees clearly overfit them.
_MIN_OPEN_SET_ENTITIES = 100
_GROUP_TRIAL_CONFIG = ParamOverrides(max_leaves=4)


def read_validation_groups(fit_context: FitContext) -> Entities | None:
    """Return the user's groups, without `columns` if no column identifies them.

    The result is None if there are no groups, or if they do not restrict the folds.
    """
    train_set = fit_context.train_set
    if train_set.validation_groups is None:
        return None
    group_indices = np.unique(train_set.validation_groups, return_inverse=True)[1]
    anonymous_entities = Entities([], group_indices)
    if anonymous_entities.count in (1, train_set.row_count):
        return None
    if is_wide_table(fit_context):
        return anonymous_entities
    columns = fit_context.crossable_columns
    table = densify_columns(train_set.table, list(fit_context.schema.names), columns)
    return identify_groups(table.select(columns), group_indices) or anonymous_entities


def detect_entities(
    fit_context: FitContext, plain_baseline: Trial, baseline: Trial
) -> Entities | None:
    """Return repeated entities if `baseline` overfits them, and otherwise None.

    `plain_baseline` is the same trial without derived features.
    """
    train_set, features = fit_context.train_set, baseline.features
    if train_set.group is not None or train_set.row_count < _MIN_ROW_COUNT:
        return None
    if not has_time_for_trials(fit_context, baseline, trial_count=2):
        return None
    with fit_context.execution.timer.measure("search_features"):
        columns = select_important_columns(plain_baseline, fit_context.crossable_columns)
        table = densify_columns(features.table, features.pipeline.numeric_columns, columns)
        entities = find_repeated_entities(table.select(columns), features.target)
    if entities is None:
        return None
    holdouts = create_group_holdouts(fit_context, entities.indices)
    if entities.count >= _MIN_ENTITIES_FOR_ONE_FOLD:
        holdouts = holdouts[:1]
    if not holdouts:
        return None
    # A metric such as AUC does not show overconfidence, so the trial records the loss.
    user_params = fit_context.user_params.drop_params("early_stopping_rounds")
    if not callable(user_params.loss):
        user_params = user_params.drop_params("eval_metric")
    runner = TrialRunner(replace(fit_context, user_params=user_params), holdouts)
    config = fix_round_count(
        baseline.config, math.ceil(_ROUND_MULTIPLIER * baseline.mean_round_count)
    )
    (trial,) = runner.run_trials("evaluating unseen entities", [TrialSpec(features, config)])
    scorer = HoldoutScorer(runner, trial)
    if scorer.compute_overfit_fraction(trial) > _MIN_OVERFIT_FRACTION:
        return entities
    if entities.count < _MIN_OPEN_SET_ENTITIES:
        return None
    # Even the early rounds may have memorized entities, so compare with small trees in group order.
    spec = TrialSpec(
        features.with_entity_order(entities.indices), baseline.config | _GROUP_TRIAL_CONFIG
    )
    (group_trial,) = runner.run_trials("evaluating unseen entities", [spec])
    gain = scorer.compute_relative_gain(group_trial, trial)
    return entities if gain > _MIN_RELATIVE_GAIN else None


def create_unseen_entity_segment(
    fit_context: FitContext, features: TrainingFeatures, entities: Entities
) -> tuple[Segment, FeaturePipeline]:
    """Return the segment, and a pipeline with the entity's row count, which its root split tests.

    If the count is not among `features`, it is appended, so the other features keep their indices.
    """
    pipeline, columns = features.pipeline, entities.columns
    encoder = _find_entity_counter(pipeline, columns)
    if encoder is None:
        table = densify_columns(features.table, pipeline.numeric_columns, columns).select(columns)
        encoder = create_entity_counter(table, len(pipeline.output_names))
        pipeline = replace(pipeline, target_encoders=[*pipeline.target_encoders, encoder])
    leading_encoders = pipeline.target_encoders[: pipeline.target_encoders.index(encoder) + 1]
    count_index = len(replace(pipeline, target_encoders=leading_encoders).names) - 1
    segment = Segment(
        "unseen_entity",
        RootSplit(count_index, 0.5, selects_right=False),
        features.with_entity_order(entities.indices),
        create_group_holdouts(fit_context, entities.indices),
    )
    return segment, pipeline


def _find_entity_counter(
    pipeline: FeaturePipeline, columns: list[ColumnName]
) -> TargetEncoder | None:
    """Return the target encoder of a categorical id column, if it includes the count."""
    for encoder in pipeline.target_encoders:
        if (
            isinstance(encoder, TargetEncoder)
            and [component.name for component in encoder.cross] == list(map(str, columns))
            and encoder.values.shape[1] > len(pipeline.output_names)
        ):
            return encoder
    return None


def has_mostly_unseen_entities(entities: Entities, holdout_mask: np.ndarray) -> bool:
    """Return whether most rows of `holdout_mask` are of entities that have no other rows."""
    other_row_counts = np.bincount(entities.indices[~holdout_mask], minlength=entities.count)
    return bool(np.median(other_row_counts[entities.indices[holdout_mask]]) == 0)
