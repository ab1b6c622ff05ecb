"""CpuTreeLearner without the boosting loop: checkpoints, batches, data parallelism and timings."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from quickwood.backends.cpu.learner import tree_learner
from quickwood.backends.cpu.learner.parallel_trees import ParallelTreeBatch
from quickwood.backends.cpu.learner.tree_learner import CpuTreeLearner
from quickwood.backends.params import GrowthStrategy
from quickwood.backends.row_shard import BLOCK_SIZE, RowShard
from quickwood.core.errors import InputError
from quickwood.core.timing import StageTimer
from quickwood.jit.thread_pool import ThreadPool
from quickwood.tree.buffer import TreeBuffer

ROW_COUNT, FEATURE_COUNT = BLOCK_SIZE + 1000, 4
RNG = np.random.default_rng(0)
MATRIX = np.column_stack([RNG.integers(0, 12, ROW_COUNT), RNG.random((ROW_COUNT, 3))])
MATRIX[-3:, 3] = 2  # these rows can be split off
GRADIENTS = np.sin(5 * MATRIX[:, :3]).sum(axis=1) + RNG.normal(0, 0.3, ROW_COUNT)
CATEGORICAL = {"is_categorical": np.array([1, 0, 0, 0], np.uint8), "cat_l2": 10.0}
GROWTH_OPTIONS = [
    CATEGORICAL,
    {"features_per_tree": 2, "colsample_bynode": 0.5},
    {"growth": GrowthStrategy.SYMMETRIC, "max_leaves": 16},
    {"gradients": np.where(MATRIX[:, 3] == 2, 1e12, GRADIENTS)},  # requantization
]


class ThreadAllreduce:
    """An all-reduce between two threads, which also compares their checksums."""

    def __init__(self):
        self._barrier = threading.Barrier(2, timeout=120)
        self._contributions = {}

    def __call__(self, values, checksum):
        self._contributions[threading.get_ident()] = values.copy(), checksum
        self._barrier.wait()
        (first, first_checksum), (second, second_checksum) = self._contributions.values()
        self._barrier.wait()
        assert first_checksum == second_checksum
        return first + second


@pytest.fixture
def make_learner(make_bins, make_params, make_gradient_buffer):
    def create_learner(
        gradients=GRADIENTS, rows=slice(0, None), allreduce_sum=None, pool=None, **options
    ):
        categorical = [0] if "is_categorical" in options else []
        thresholds = make_bins(MATRIX, categorical).thresholds
        bins = make_bins(MATRIX[rows], thresholds=thresholds)
        buffer = make_gradient_buffer(gradients[rows], 1.0, rows.start, ROW_COUNT)
        buffer.block_stats[:] = make_gradient_buffer(gradients, 1.0).block_stats
        shard = RowShard(rows.start, ROW_COUNT, allreduce_sum)
        params, trees = make_params(FEATURE_COUNT, **options), TreeBuffer.create_empty(1)
        return CpuTreeLearner(params, bins.rows, buffer, trees, pool or ThreadPool(1), shard)

    return create_learner


def describe_last_tree(learner):
    """Return the splits, row counts, penalties and category sets of the last tree, as lists."""
    trees = learner.state.trees
    leaf_slice = trees.get_leaf_slice(trees.tree_count - 1)
    row_counts = trees.leaf_row_counts[leaf_slice]
    splits = trees.splits[: trees.split_count]
    category_sets = trees.category_sets.reshape(-1, 32)[: trees.set_count]
    arrays = (splits, row_counts, learner.leaf_extra_l2[: len(row_counts)], category_sets)
    return [array.tolist() for array in arrays]


def grow_trees(learner, tree_count=3):
    descriptions = []
    for seed in range(tree_count):
        assert learner.grow_tree(0, seed) == seed
        descriptions.append(describe_last_tree(learner))
    return descriptions


def test_loading_a_dumped_tree_equals_growing_it(make_learner):
    source, target = make_learner(**CATEGORICAL), make_learner(**CATEGORICAL)
    for seed in range(3):
        source.grow_tree(0, seed)
        assert target.load_tree(0, source.dump_last_tree()) == seed
        assert describe_last_tree(target) == describe_last_tree(source)
    assert source.state.trees.set_count > 0


@pytest.mark.parametrize(
    "alter_bytes",
    [
        lambda serialized: serialized[:100],
        lambda serialized: serialized + bytes(32),
        lambda serialized: serialized[:4] + b"\x07" + serialized[5:],  # the first split's leaf
        lambda serialized: serialized[:8] + b"\x04" + serialized[9:],  # its feature
    ],
)
def test_loading_an_altered_tree_is_rejected(alter_bytes, make_learner):
    learner = make_learner()
    learner.grow_tree(0, 0)
    with pytest.raises(InputError, match="altered or incompatible"):
        learner.load_tree(0, alter_bytes(learner.dump_last_tree()))
    assert learner.state.trees.tree_count == 1


def test_a_batch_equals_sequential_growth(make_learner):
    learner = make_learner(**CATEGORICAL)
    batch = ParallelTreeBatch(learner, [learner.state.quantizer.buffer], 3)
    batch.grow_trees([(0, seed, 0) for seed in range(3)])
    for tree_index, expected in enumerate(grow_trees(make_learner(**CATEGORICAL))):
        assert batch.append_next_tree() == tree_index
        assert describe_last_tree(learner) == expected
    assert batch.pending_count == 0


def test_returning_to_python_after_each_step_gives_the_same_trees(make_learner, monkeypatch):
    expected = grow_trees(make_learner())
    monkeypatch.setattr(tree_learner, "MAX_UPDATES_PER_CALL", 0)
    assert grow_trees(make_learner()) == expected


@pytest.mark.parametrize("thread_count", [2, 3, 16])
@pytest.mark.parametrize("options", GROWTH_OPTIONS)
def test_any_thread_count_grows_the_same_trees(options, thread_count, make_learner):
    with ThreadPool(thread_count) as pool:
        learner = make_learner(pool=pool, **options)
        assert grow_trees(learner) == grow_trees(make_learner(**options))
    assert learner.state.plan.builds["first_buffer"].max() >= thread_count  # a leaf was divided


@pytest.mark.parametrize("options", GROWTH_OPTIONS)
def test_two_workers_grow_the_same_trees_as_one(options, make_learner):
    expected = grow_trees(make_learner(**options))
    assert len(expected[0][0]) >= 15
    allreduce_sum = ThreadAllreduce()
    workers = [
        make_learner(rows=rows, allreduce_sum=allreduce_sum, **options)
        for rows in (slice(0, BLOCK_SIZE), slice(BLOCK_SIZE, None))
    ]
    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(grow_trees, workers)) == [expected, expected]


def test_a_non_finite_gradient_is_rejected(make_learner):
    with pytest.raises(InputError, match="no longer finite"):
        make_learner(np.full(ROW_COUNT, np.nan)).grow_tree(0, 0)


def test_stage_timings_sum_to_the_growth_time_and_are_reported_once(make_learner):
    learner, timer = make_learner(), StageTimer()
    grow_trees(learner)
    expected_seconds = learner.growth_seconds
    learner.report_timings(timer)
    learner.report_timings(timer)
    stages = ["quantization", "histogram", "split_search", "partition", "grow_policy"]
    assert list(timer.seconds_by_stage) == [f"tree.{stage}" for stage in stages]
    assert sum(timer.seconds_by_stage.values()) == pytest.approx(expected_seconds)
