"""The compiled validation metrics, against their NumPy definitions."""

from dataclasses import replace

import numpy as np
import pytest

from quickwood.backends.base import EvalSet
from quickwood.backends.cpu.bins.column_matrix import ColumnBinMatrix
from quickwood.backends.cpu.evaluator import MIN_KERNEL_MARGIN_COUNT, CpuEvaluator
from quickwood.backends.cpu.score_updater import CpuScoreUpdater
from quickwood.backends.evaluation import HostEvaluator
from quickwood.backends.row_shard import BLOCK_SIZE, RowShard
from quickwood.boosting import BoostingParams
from quickwood.jit.thread_pool import ThreadPool
from quickwood.metrics import NdcgMetric, RowMetric
from quickwood.objectives import Labels, create_objective
from quickwood.tree.buffer import TreeBuffer

ROW_COUNT = MIN_KERNEL_MARGIN_COUNT + 3


def create_problem(class_count, metric_name=None, has_weights=False, margin_scale=2.0):
    """Return an objective, and an evaluation set whose offset holds random margins."""
    rng = np.random.default_rng(0)
    target = rng.integers(class_count or 9, size=(ROW_COUNT, 1))
    weight = rng.integers(3, size=ROW_COUNT).astype(np.float32) if has_weights else None
    labels = Labels(target, weight)
    params = BoostingParams(
        loss="log_loss" if class_count else "squared_error", classes=class_count
    )
    objective = create_objective(params, labels, None)
    shape = (ROW_COUNT, class_count) if class_count > 2 else ROW_COUNT
    margins = margin_scale * rng.normal(size=shape)
    metric = objective.select_metric(metric_name, labels)
    return objective, EvalSet(labels, margins, metric, None, RowShard(0, ROW_COUNT))


def compute_metric(
    evaluator_class, objective, eval_set, thread_count=1, stop=None, ensemble_scale=1
):
    """Return the metric of `eval_set`, using the margins from the shard's first row to `stop`."""
    margins = eval_set.offset[eval_set.shard.first_row : stop]
    base_score = np.zeros(objective.output_count)
    with ThreadPool(thread_count) as pool:
        bins, trees = ColumnBinMatrix(row_count=len(margins)), TreeBuffer.create_empty(1)
        scores = CpuScoreUpdater(bins, base_score, margins, trees, pool)
        eval_set = replace(eval_set, scores=scores, offset=None)
        return evaluator_class(objective, base_score, [eval_set]).compute_metrics(ensemble_scale)[0]


@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.parametrize(
    ("class_count", "metric_name"),
    [(0, "rmse"), (0, "squared_error"), (2, "log_loss"), (5, "log_loss"), (2, "auc")],
)
def test_metric_matches_numpy_on_any_thread_count(class_count, metric_name, has_weights):
    problem = create_problem(class_count, metric_name, has_weights)
    value = compute_metric(CpuEvaluator, *problem)
    assert value == pytest.approx(compute_metric(HostEvaluator, *problem), rel=1e-12)
    assert value == compute_metric(CpuEvaluator, *problem, thread_count=3)


@pytest.mark.parametrize("class_count", [2, 5])
def test_log_loss_of_extreme_margins_is_clipped(class_count):
    problem = create_problem(class_count, margin_scale=1e9)
    expected = compute_metric(HostEvaluator, *problem)
    assert compute_metric(CpuEvaluator, *problem) == pytest.approx(expected, rel=1e-12)


def test_ensemble_scale_applies_to_the_margins():
    problem = create_problem(2)
    expected = compute_metric(HostEvaluator, *problem, ensemble_scale=0.25)
    assert compute_metric(CpuEvaluator, *problem, ensemble_scale=0.25) == pytest.approx(expected)


def test_custom_metric_with_a_built_in_name_is_called():
    objective, eval_set = create_problem(2)
    eval_set = replace(eval_set, metric=RowMetric("log_loss", lambda *_: 7.0))
    assert compute_metric(CpuEvaluator, objective, eval_set) == 7.0


def test_metric_of_shards_equals_that_of_all_rows():
    objective, eval_set = create_problem(2, has_weights=True)
    contributions = []

    def allreduce_sum(values, tag):
        contributions.append(values.copy())
        return sum(contributions)

    for first_row, stop in [(0, BLOCK_SIZE), (BLOCK_SIZE, None)]:
        shard_set = replace(eval_set, shard=RowShard(first_row, ROW_COUNT, allreduce_sum))
        last_value = compute_metric(CpuEvaluator, objective, shard_set, stop=stop)
    assert last_value == compute_metric(CpuEvaluator, objective, eval_set)


@pytest.mark.parametrize("k", [1, 5, 10**6])
@pytest.mark.parametrize("decimal_count", [0, 9])  # scores rounded to integers are often tied
def test_ndcg_matches_numpy_on_any_thread_count(k, decimal_count):
    objective, eval_set = create_problem(0)
    rng = np.random.default_rng(1)
    labels = Labels(rng.poisson(0.3, (ROW_COUNT, 1)), group=rng.zipf(1.3, ROW_COUNT))
    margins = np.round(eval_set.offset, decimal_count)
    eval_set = replace(eval_set, labels=labels, offset=margins, metric=NdcgMetric(k))
    value = compute_metric(CpuEvaluator, objective, eval_set)
    assert value == pytest.approx(compute_metric(HostEvaluator, objective, eval_set), rel=1e-12)
    assert value == compute_metric(CpuEvaluator, objective, eval_set, thread_count=3)
