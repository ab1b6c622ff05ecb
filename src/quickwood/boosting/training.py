"""The boosting loop."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quickwood.backends.base import EvalSet, ScoreUpdater, get_backend
from quickwood.backends.row_shard import RowShard
from quickwood.binning.thresholds import BinThresholds, compute_bin_thresholds
from quickwood.binning.wide_features import ColumnLayout
from quickwood.boosting.adaboost import AdaBoost
from quickwood.boosting.booster import Booster
from quickwood.boosting.checkpoints import open_checkpoint_log
from quickwood.boosting.dart import DartBoosting
from quickwood.boosting.dataset import Dataset
from quickwood.boosting.early_stopping import EarlyStopping, RoundCallback
from quickwood.boosting.forest import RandomForest
from quickwood.boosting.gbdt import GradientBoosting
from quickwood.boosting.ordered import OrderedBoosting
from quickwood.boosting.params import BoostingParams
from quickwood.boosting.sharding import shard_dataset
from quickwood.boosting.state import LapTimer, SeedGenerator, TrainingState
from quickwood.boosting.tree_params import create_tree_params
from quickwood.boosting.validation import (
    validate_init_booster,
    validate_scales,
    validate_shapes,
    validate_target_count,
)
from quickwood.core.execution import SERIAL_CONTEXT, ExecutionContext
from quickwood.core.matrix import get_shape, take_rows
from quickwood.core.progress import report_progress
from quickwood.core.remote_matrix import materialize_matrix
from quickwood.metrics import list_eval_metrics
from quickwood.objectives import create_objective

_VALUES_PER_SQUARED_THREAD = 5000  # so 20,000 values use 2 threads, and 1.28 million use 16
_METHODS: dict[str, type[GradientBoosting]] = {
    "plain": GradientBoosting,
    "ordered": OrderedBoosting,
    "dart": DartBoosting,
    "forest": RandomForest,
    "adaboost": AdaBoost,
}


def find_bin_thresholds(
    params: BoostingParams, dataset: Dataset, context: ExecutionContext = SERIAL_CONTEXT
) -> BinThresholds:
    """Return the bin thresholds that `train_booster` uses for `dataset` by default."""
    with context.timer.measure("binning"):
        return compute_bin_thresholds(
            dataset.matrix,
            dataset.weight,
            params.max_bins,
            params.min_samples_bin,
            params.categorical,
            context,
            # One child of every split has only nonzero entries, so sparser columns are unusable.
            min_entries=params.min_samples_leaf,
        )


def train_booster(
    params: BoostingParams,
    dataset: Dataset,
    eval_sets: Dataset | Sequence[Dataset] | None = None,
    *,
    context: ExecutionContext = SERIAL_CONTEXT,
    thresholds: BinThresholds | None = None,
    init_booster: Booster | None = None,
    callbacks: Sequence[RoundCallback] = (),
) -> Booster:
    """Train a booster.

    Parameters
    ----------
    params : BoostingParams
    dataset : Dataset
        The training rows. In a distributed fit, every worker passes all of them.
    eval_sets : Dataset or sequence of Dataset, optional
        Rows to evaluate after each round. The last set decides early stopping.
    context : ExecutionContext, default=SERIAL_CONTEXT
        The threads, device, workers and deadline. Stage times are added to `context.timer`.
    thresholds : BinThresholds, optional
        By default from `find_bin_thresholds`. A sum of boosters predicts faster if they share them.
    init_booster : Booster, optional
        A model to continue. Its trees are included in the result.
    callbacks : sequence of callable, default=()
        Each is called with a `RoundResult` after each round, and returns True to stop.

    Returns
    -------
    Booster
        The model after the last round, or with `early_stopping_rounds` after the best one.
    """
    backend = get_backend(context.device)
    eval_sets = [eval_sets] if isinstance(eval_sets, Dataset) else eval_sets or ()
    eval_sets = [eval_set.materialize_matrices() for eval_set in eval_sets]
    row_count, feature_count = get_shape(dataset.matrix)
    for rows in (dataset, *eval_sets):
        validate_shapes(rows, feature_count)
    validate_scales(dataset)
    validate_target_count(dataset, params, context.device)
    if params.normalize_weights and dataset.weight is not None:
        dataset = replace(dataset, weight=dataset.weight / dataset.weight.mean(dtype=np.float64))

    objective = create_objective(params, dataset.labels, dataset.offset)
    if init_booster is None:
        base_score = objective.estimate_base_score(dataset.labels, dataset.offset)
    else:
        validate_init_booster(init_booster, params, objective)
        base_score = np.zeros(objective.output_count)
        dataset = _add_margins_to_offset(dataset, init_booster, context)
        eval_sets = [
            _add_margins_to_offset(rows, init_booster, context.to_local()) for rows in eval_sets
        ]

    thresholds = thresholds or find_bin_thresholds(params, dataset, context)
    communicator = context.communicator
    local_dataset, shard, group_exchange = shard_dataset(dataset, params, objective, communicator)
    layout = ColumnLayout.from_thresholds(thresholds)
    local_dataset = local_dataset.map_matrices(layout.select_columns)
    eval_sets = [rows.map_matrices(layout.select_columns) for rows in eval_sets]
    values_per_leaf = objective.output_count if params.vector_leaves else 1
    shape = (row_count, len(layout.features))
    value_count = math.prod(shape) * objective.output_count
    session_context = _limit_thread_count(context, params, value_count)
    with backend.open_session(
        session_context, layout.thresholds, shape, values_per_leaf
    ) as session:
        state = TrainingState(
            params=params,
            tree_params=create_tree_params(
                params, row_count, feature_count, layout.features, dataset.labels.target_count
            ),
            objective=objective,
            base_score=base_score,
            tree_outputs=range(0, objective.output_count, values_per_leaf),
            session=session,
            shard=shard,
            group_exchange=group_exchange,
            seeds=SeedGenerator(int(params.random_state)),
            timer=LapTimer(),
        )
        method = _METHODS[params.boosting](state, local_dataset)
        bin_matrices = [learner.bins for learner in method.structure_learners]
        method.checkpoint = open_checkpoint_log(
            communicator, shard, params, thresholds, bin_matrices
        )
        named_sets = _track_eval_sets(method, eval_sets)
        if not named_sets and (callbacks or params.stop_loss is not None):
            named_sets["training"] = _track_training_set(method, dataset)
        early_stopping = _run_rounds(method, named_sets, callbacks, context)
        booster = _export_booster(method, early_stopping, layout, feature_count)
    state.timer.report_timings(context.timer)

    if init_booster is None:
        return booster
    return Booster.sum_boosters([init_booster, booster]).with_history(booster)


def _limit_thread_count(
    context: ExecutionContext, params: BoostingParams, value_count: int
) -> ExecutionContext:
    """Return `context` with no more threads than speed up a round over `value_count` values.

    Threads that share a tree divide its work, but each adds a partial histogram to every step, so
    the best count grows with the square root of the work. A forest's trees are not shared.
    """
    if params.boosting == "forest":
        return context
    max_thread_count = max(1, math.isqrt(value_count // _VALUES_PER_SQUARED_THREAD))
    return context.with_thread_count(min(context.thread_count, max_thread_count))


def _add_margins_to_offset(
    dataset: Dataset, booster: Booster, context: ExecutionContext
) -> Dataset:
    """Return `dataset` with the margins of `booster` added to its offset. A collective call."""
    local_rows = context.communicator.get_local_range(len(dataset.target))
    local_matrix = materialize_matrix(take_rows(dataset.matrix, local_rows))
    local_margins = booster.predict_raw(local_matrix, context)
    margins = np.concatenate(context.communicator.allgather(local_margins))
    return replace(dataset, offset=margins if dataset.offset is None else margins + dataset.offset)


def _track_eval_sets(
    method: GradientBoosting, datasets: Sequence[Dataset]
) -> dict[str, list[EvalSet]]:
    """Make `method` update the margins of `datasets`, and return them by their public names."""
    state = method.state
    named_sets = {}
    for number, dataset in enumerate(datasets, 1):
        bins = state.session.build_bin_matrix(dataset.matrix)
        scores = state.session.create_score_updater(bins, state.base_score, dataset.offset)
        method.eval_scores.append(scores)
        shard = RowShard(0, len(dataset.target))  # every worker has all rows
        name = "validation" if number == 1 else f"validation_{number}"
        named_sets[name] = _create_eval_sets(state, dataset, scores, shard)
    return named_sets


def _track_training_set(method: GradientBoosting, dataset: Dataset) -> list[EvalSet]:
    """Return the training rows of all workers as an evaluation set, so that all stop together."""
    state = method.state
    return _create_eval_sets(state, dataset, method.track_training_scores(), state.shard)


def _create_eval_sets(
    state: TrainingState, dataset: Dataset, scores: ScoreUpdater, shard: RowShard
) -> list[EvalSet]:
    """Return one `EvalSet` for each metric. They share the margins `scores`."""
    labels, eval_metrics = dataset.labels, list_eval_metrics(state.params.eval_metric)
    metrics = [state.objective.select_metric(item, labels) for item in eval_metrics]
    return [EvalSet(labels, dataset.offset, metric, scores, shard) for metric in metrics]


def _run_rounds(
    method: GradientBoosting,
    named_sets: dict[str, list[EvalSet]],
    callbacks: Sequence[RoundCallback],
    context: ExecutionContext,
) -> EarlyStopping:
    """Add rounds until `n_estimators`, a stopping rule or the deadline, and return the history."""
    state = method.state
    sets_by_metric = list(zip(*named_sets.values(), strict=True))
    eval_sets = [eval_set for sets in sets_by_metric for eval_set in sets]
    metrics = [sets[-1].metric for sets in sets_by_metric] or [state.objective.default_metric]
    early_stopping = EarlyStopping(state.params, metrics, list(named_sets), callbacks)
    evaluator = state.session.create_evaluator(state.objective, state.base_score, eval_sets)
    for round_index in range(state.params.n_estimators):
        report_progress("growing trees", round_index, state.params.n_estimators)
        state.timer.start_lap()
        if not method.add_round(round_index):
            break
        metric_values = []
        if eval_sets:
            metric_values = evaluator.compute_metrics(method.get_ensemble_scale(round_index + 1))
            state.timer.record_lap("evaluation")
        if early_stopping.record_round(metric_values) or context.get_remaining_seconds() <= 0:
            break
    return early_stopping


def _export_booster(
    method: GradientBoosting,
    early_stopping: EarlyStopping,
    layout: ColumnLayout,
    feature_count: int,
) -> Booster:
    """Return the model of the rounds that `early_stopping` keeps."""
    state, round_count = method.state, early_stopping.kept_round_count
    tree_weights = np.repeat(method.get_round_weights(round_count), len(state.tree_outputs))
    trees = state.session.export_trees(tree_weights)
    if state.params.target_rates:  # at a lower rate, more trees find the same gain
        rates = np.array(state.params.target_rates, np.float32)[trees.first_output]
        trees = replace(trees, gain=trees.gain * np.repeat(rates, trees.split_counts))
    return Booster(
        trees=replace(trees, feature=layout.features[trees.feature]),
        base_score=state.base_score,
        link=state.objective.link,
        feature_count=feature_count,
        metric=early_stopping.metric_name,
        eval_history=early_stopping.build_history(),
        estimator_weights=method.get_estimator_weights(round_count),
        rounds_after_best=early_stopping.rounds_after_best,
    )
