"""Search for feature crosses and arithmetic features that lower the baseline trial's loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from quickwood.core.execution import ExecutionContext
from quickwood.data import CategoricalColumn, ColumnName, Table
from quickwood.estimators.auto.arithmetic import search_arithmetic_features
from quickwood.estimators.auto.budget import compute_search_fraction
from quickwood.estimators.auto.concurrency import run_concurrently
from quickwood.estimators.auto.configs import is_wide_table
from quickwood.estimators.auto.holdout_scorer import HoldoutScorer
from quickwood.estimators.auto.merging import extend_booster
from quickwood.estimators.auto.time_budget import has_time_for_trials
from quickwood.estimators.auto.trials import Trial, TrialRunner, TrialSpec
from quickwood.estimators.fit_context import FitContext
from quickwood.features import (
    ArithmeticFeature,
    CenteredTarget,
    FeatureCross,
    TrainingFeatures,
    find_crosses,
)
from quickwood.features.cross_search import sample_search_rows
from quickwood.features.pipeline import densify_columns
from quickwood.features.target import compute_column_scales
from quickwood.objectives import LINKS

# The first fold accepts the proposals, and under 200 rows it would do so by chance.
_MIN_ROW_COUNT = 1000
# These two limits bound the time of the search and of prediction.
_MAX_SEARCHED_COLUMNS = 32
_DEFAULT_MAX_CROSSES = 24
_SEARCH_COST = 5  # the usual duration of the searches and their trials, in baseline trials
# The expected chance gain of one fitted parameter.
_MIN_GAIN_NATS = 0.5
# Trees can represent the interactions of columns with so few categories themselves.
_MAX_NON_ID_CARDINALITY = 16
_MAX_RESIDUAL_OUTPUTS = 8
_MIN_HESSIAN = 1e-4


@dataclass(frozen=True)
class _FeatureProposal:
    """The result of one search. It is accepted or rejected as a whole."""

    transforms: list[ArithmeticFeature] = field(default_factory=list)
    crosses: list[FeatureCross] = field(default_factory=list)


def add_derived_features(runner: TrialRunner, baseline: Trial) -> Trial:
    """Return a trial of the baseline's config with the accepted features, or else `baseline`."""
    fit_context = runner.fit_context
    max_crosses = fit_context.user_params.max_crosses
    if max_crosses is None:
        max_crosses = int(_DEFAULT_MAX_CROSSES * compute_search_fraction(fit_context))
    if (
        not max_crosses
        or not fit_context.crossable_columns
        or fit_context.train_set.row_count < _MIN_ROW_COUNT
        or is_wide_table(fit_context)
        or not has_time_for_trials(fit_context, baseline, _SEARCH_COST)
    ):
        return baseline

    context = fit_context.execution
    with context.timer.measure("search_features"):
        proposals = _propose_features(runner, baseline, max_crosses)
    with context.timer.measure("build_features"):
        feature_sets = [
            baseline.features.with_features(proposal.transforms, proposal.crosses, context)
            for proposal in proposals
        ]
    # The searches used the rows of the other folds, so only fold 0 gives an unbiased loss.
    fold_runner = runner.select_folds(slice(1))
    fold_row_count = len(fold_runner.holdout_dataset.target)
    fold_baseline = replace(baseline, margins=baseline.margins[:fold_row_count])
    scorer = HoldoutScorer(fold_runner, fold_baseline)
    trials = fold_runner.run_trials(
        "evaluating features", [TrialSpec(features, baseline.config) for features in feature_sets]
    )
    losses = [scorer.compute_total_nll(trial.margins) for trial in trials]
    max_loss = scorer.compute_total_nll(fold_baseline.margins) - _MIN_GAIN_NATS
    ranking = sorted(range(len(trials)), key=losses.__getitem__)
    accepted_indices = [index for index in ranking if losses[index] < max_loss]
    if not accepted_indices:
        return baseline
    best_trial = trials[accepted_indices[0]]
    with context.timer.measure("build_features"):
        features = _merge_proposals(
            best_trial.features,
            [proposals[index] for index in accepted_indices],
            max_crosses,
            context,
        )
    if len(runner.holdout_masks) > 1:
        other_runner = runner.select_folds(slice(1, None))
        (other_trial,) = other_runner.run_trials(
            "evaluating the baseline", [TrialSpec(best_trial.features, baseline.config)]
        )
        best_trial = replace(
            best_trial,
            boosters=best_trial.boosters + other_trial.boosters,
            margins=np.concatenate([best_trial.margins, other_trial.margins]),
            round_counts=best_trial.round_counts + other_trial.round_counts,
            seconds=best_trial.seconds + other_trial.seconds,
        )
    # The merged features include those of the trial, whose boosters must read the new layout.
    boosters = [
        extend_booster(booster, best_trial.features.pipeline, features.pipeline)
        for booster in best_trial.boosters
    ]
    return replace(best_trial, features=features, boosters=boosters)


def _propose_features(
    runner: TrialRunner, baseline: Trial, max_crosses: int
) -> list[_FeatureProposal]:
    """Run the arithmetic search and both cross searches; return the results that are not empty."""
    fit_context, features = runner.fit_context, baseline.features
    columns = select_important_columns(baseline, fit_context.crossable_columns)
    numeric_columns = features.pipeline.numeric_columns
    table = densify_columns(features.table, numeric_columns, columns).select(columns)
    # The first fold evaluates the proposals, so it must not take part in selecting them.
    row_indices = sample_search_rows(np.flatnonzero(~runner.holdout_masks[0]))
    sample = table.take_rows(row_indices)

    def propose_arithmetic(context: ExecutionContext) -> _FeatureProposal:
        return _FeatureProposal(
            search_arithmetic_features(
                fit_context, baseline, table, row_indices, max_crosses, context
            )
        )

    searches: list[Callable[[ExecutionContext], _FeatureProposal]] = [
        propose_arithmetic,
        partial(_propose_residual_crosses, runner, baseline, sample, row_indices, max_crosses),
        partial(_propose_id_crosses, fit_context, features, sample, row_indices, max_crosses),
    ]
    proposals = run_concurrently(
        "searching for features", lambda search, context: search(context), searches, fit_context
    )
    return [proposal for proposal in proposals if proposal.transforms or proposal.crosses]


def _merge_proposals(
    features: TrainingFeatures,
    proposals: list[_FeatureProposal],
    max_crosses: int,
    context: ExecutionContext,
) -> TrainingFeatures:
    """Add `proposals[1:]` to `features`, which has `proposals[0]`, without duplicate crosses."""
    crosses = list(proposals[0].crosses)
    for proposal in proposals[1:]:
        existing_names = [_get_component_names(cross) for cross in crosses]
        new_crosses = [
            cross for cross in proposal.crosses if _get_component_names(cross) not in existing_names
        ]
        new_crosses = new_crosses[: max_crosses - len(crosses)]
        features = features.with_features(proposal.transforms, new_crosses, context)
        crosses += new_crosses
    return features


def _get_component_names(cross: FeatureCross) -> set[str]:
    return {component.name for component in cross}


def _propose_residual_crosses(
    runner: TrialRunner,
    baseline: Trial,
    sample: Table,
    row_indices: np.ndarray,
    max_crosses: int,
    context: ExecutionContext,
) -> _FeatureProposal:
    """Search for crosses that predict the baseline's residual on `sample`."""
    if runner.fit_context.is_multi_output and not baseline.features.pipeline.target_encoders:
        # Each cross adds a column per class, which crosses of binned numbers do not justify.
        return _FeatureProposal()
    residual = compute_residual(runner, baseline, row_indices, context)
    if residual is None:
        return _FeatureProposal()
    return _search_crosses(runner.fit_context, sample, residual, max_crosses, context)


def _propose_id_crosses(
    fit_context: FitContext,
    features: TrainingFeatures,
    sample: Table,
    row_indices: np.ndarray,
    max_crosses: int,
    context: ExecutionContext,
) -> _FeatureProposal:
    """Search for crosses of high-cardinality columns that predict the target itself.

    Trees can overfit such a cross, which removes its signal from their training residual.
    """
    id_columns = [
        name
        for name, column in sample.columns.items()
        if isinstance(column, CategoricalColumn)
        and column.vocabulary_size > _MAX_NON_ID_CARDINALITY
    ]
    if not features.pipeline.target_encoders or len(id_columns) < 2:
        return _FeatureProposal()
    target = features.target.take_rows(row_indices)
    return _search_crosses(fit_context, sample.select(id_columns), target, max_crosses, context)


def _search_crosses(
    fit_context: FitContext,
    table: Table,
    target: CenteredTarget,
    max_crosses: int,
    context: ExecutionContext,
) -> _FeatureProposal:
    """Find up to two thirds of `max_crosses`, which leaves a share for the other cross search."""
    if fit_context.is_multi_output and fit_context.user_params.max_crosses is None:
        max_crosses = max_crosses // target.values.shape[1] + 1  # a cross has a column per class
    max_count = math.ceil(2 * max_crosses / 3)
    crosses = find_crosses(table, table.names, target, max_count, fitted=True, context=context)
    return _FeatureProposal(crosses=crosses)


def select_important_columns(baseline: Trial, columns: list[ColumnName]) -> list[ColumnName]:
    """Return the `columns` with the highest total split gain, in decreasing order."""
    gain_by_column = dict.fromkeys(columns, 0.0)
    gains = baseline.boosters[0].compute_feature_gains()  # other boosters were trained on fold 0
    for gain, (name,) in zip(gains, baseline.features.pipeline.source_columns, strict=True):
        if name in gain_by_column:
            gain_by_column[name] += gain
    ranked_columns = sorted(gain_by_column, key=gain_by_column.__getitem__, reverse=True)
    return ranked_columns[:_MAX_SEARCHED_COLUMNS]


def compute_residual(
    runner: TrialRunner, baseline: Trial, row_indices: np.ndarray, context: ExecutionContext
) -> CenteredTarget | None:
    """Return the baseline's residual at `row_indices`; None for ranking or several quantiles."""
    fit_context, booster = runner.fit_context, baseline.boosters[0]
    matrix = baseline.features.build_matrix(fit_context.seed, runner.holdout_masks[0], context)
    dataset = fit_context.train_set.to_dataset(matrix).take_rows(row_indices).materialize_matrices()
    margins = booster.predict_raw(dataset.matrix, context)
    if dataset.offset is not None:
        margins = margins + dataset.offset
    if fit_context.is_survival:
        residuals = fit_context.compute_survival_residuals(dataset.labels, margins)
        return CenteredTarget.from_target(residuals, weight=dataset.weight)
    predictions = LINKS[booster.link](margins)
    if fit_context.is_multi_output:
        targets = dataset.target
        if fit_context.is_multiclass:
            targets = targets[:, None] == np.arange(predictions.shape[1])
        residuals = targets - predictions
        if not fit_context.class_count:
            residuals /= compute_column_scales(targets)
        # Only the outputs with the largest squared residuals are searched.
        output_order = np.argsort(-np.square(residuals).sum(axis=0), kind="stable")
        residuals = residuals[:, output_order[:_MAX_RESIDUAL_OUTPUTS]]
        return CenteredTarget(
            np.ascontiguousarray(residuals, np.float32),
            baseline.features.target.weight[row_indices],
        )
    if predictions.ndim > 1 or dataset.group is not None:
        return None
    residuals = dataset.target - predictions
    weight = np.ones(len(margins)) if dataset.weight is None else dataset.weight
    if booster.link == "logistic":  # a Newton step, so that crosses are scored in log odds
        hessians = np.maximum(predictions * (1 - predictions), _MIN_HESSIAN)
        return CenteredTarget.from_target(residuals / hessians, 2, weight * hessians)
    return CenteredTarget.from_target(residuals, weight=weight)
