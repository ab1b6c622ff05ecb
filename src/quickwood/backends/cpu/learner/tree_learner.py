"""`CpuTreeLearner`: constructs the stages once, then grows one tree per call."""

from time import perf_counter

import numpy as np

from quickwood.backends.cpu.bins.row_matrix import RowBinMatrix
from quickwood.backends.cpu.gradient_buffer import GradientBuffer
from quickwood.backends.cpu.learner import requantization, steps, tasks
from quickwood.backends.cpu.learner.checkpoint import append_serialized_tree, serialize_last_tree
from quickwood.backends.cpu.learner.data_parallel import DataParallelLoop
from quickwood.backends.cpu.learner.feature_sampler import FeatureSampler
from quickwood.backends.cpu.learner.grow_policy import GrowPolicy
from quickwood.backends.cpu.learner.histogram.builder import HistogramBuilder
from quickwood.backends.cpu.learner.histogram.pool import HistogramPool
from quickwood.backends.cpu.learner.leaf_map import list_leaf_rows, reset_leaf_map
from quickwood.backends.cpu.learner.loop import run_growth_steps
from quickwood.backends.cpu.learner.partitioner import RowPartitioner, reset_root_rows
from quickwood.backends.cpu.learner.plan import StepPlan
from quickwood.backends.cpu.learner.quantizer import GradientQuantizer
from quickwood.backends.cpu.learner.split.finder import SplitFinder
from quickwood.backends.cpu.learner.split.on_demand import OnDemandHistograms, choose_row_limit
from quickwood.backends.cpu.learner.split.search import find_split
from quickwood.backends.cpu.learner.stage_clock import create_clock, report_stage_seconds
from quickwood.backends.cpu.learner.state import GrowerState
from quickwood.backends.cpu.learner.underflow import UnderflowDetector
from quickwood.backends.params import GrowthStrategy, TreeParams
from quickwood.backends.row_shard import RowShard
from quickwood.core.errors import InputError
from quickwood.core.timing import StageTimer
from quickwood.jit.thread_pool import ThreadPool
from quickwood.tree.buffer import TreeBuffer

# Above this many rows * features, compiled code returns after every step, so that Python can
# handle Ctrl-C.
MAX_UPDATES_PER_CALL = 1 << 27


class CpuTreeLearner:
    """Appends trees to a buffer, each fitted to the gradients that are current at the time.

    Parameters
    ----------
    params : TreeParams
    bins : RowBinMatrix
        The binned training rows of this process.
    gradients : GradientBuffer
        Their gradients, hessians and sample. Its block statistics must be up to date.
    trees : TreeBuffer
        Receives the trees, without leaf values.
    pool : ThreadPool
    shard : RowShard
        If it has an `allreduce_sum`, the trees are fitted to the rows of all workers.

    Attributes
    ----------
    leaf_extra_l2 : ndarray of float64, shape (max_leaves,)
        The additional L2 penalty (`cat_l2`) of each leaf of the last tree that was appended.
    scratch_row_buffer : ndarray of int32, shape (at least gradients.stride,)
        Free for the caller to use from the end of one tree to the start of the next.
    """

    def __init__(
        self,
        params: TreeParams,
        bins: RowBinMatrix,
        gradients: GradientBuffer,
        trees: TreeBuffer,
        pool: ThreadPool,
        shard: RowShard,
    ) -> None:
        self.params = params
        self.state = state = create_state(
            params, bins, gradients, trees, pool, shard.allreduce_sum is not None
        )
        self.leaf_extra_l2 = state.policy.leaf_extra_l2
        self.scratch_row_buffer = state.partitioner.row_indices
        # A `ParallelTreeBatch` updates these three.
        self.clocks = [state.clock]
        self.growth_seconds = 0.0
        self.last_grown_tree = -1
        is_large = gradients.row_count * len(bins.features) > MAX_UPDATES_PER_CALL
        self._steps_per_call = 1 if is_large else params.max_leaves
        self._data_parallel_loop = None
        if shard.allreduce_sum is not None:
            self._data_parallel_loop = DataParallelLoop(state, shard.allreduce_sum)
        else:
            self._run_growth_steps = run_growth_steps.call  # compiles it, outside the timings

    def reserve_tree(self) -> int:
        """Ensure capacity for one more tree in the tree buffer, and return the index it gets."""
        trees = self.state.trees
        trees.reserve_tree(self.params.max_leaves, self.state.finder.has_categorical_features)
        return trees.tree_count

    def grow_tree(self, output: int, seed: int, random_strength: float = 0.0) -> int:
        """Append a tree without leaf values, and return its index.

        Parameters
        ----------
        output : int
            The first output that the tree contributes to.
        seed : int
            For stochastic rounding, feature sampling and split noise.
        random_strength : float, default=0.0
            The scale of this tree's split noise. It must be 0 if `params.random_strength` is.
        """
        state, trees = self.state, self.state.trees
        tree_index = self.reserve_tree()
        state.first_output = output
        state.seed = seed
        state.random_strength = random_strength
        start_time = perf_counter()
        if self._data_parallel_loop is not None:
            self._data_parallel_loop.grow_tree()
        while trees.tree_count == tree_index:
            state.thread_pool.wake_workers()
            self._run_growth_steps(state.address, self._steps_per_call)
        self.growth_seconds += perf_counter() - start_time
        validate_finite_gradients(state)
        self.last_grown_tree = tree_index
        return tree_index

    def get_leaf_map(self, tree_index: int) -> np.ndarray | None:
        """Return each row's leaf in tree `tree_index` as padded uint8, or None if not known."""
        partitioner = self.state.partitioner
        is_known = tree_index == self.last_grown_tree and partitioner.has_leaf_map
        return partitioner.row_leaves if is_known else None

    def dump_last_tree(self) -> bytes:
        """Serialize the tree that was appended last."""
        return serialize_last_tree(self.state.trees, self.leaf_extra_l2)

    def load_tree(self, output: int, serialized: bytes) -> int:
        """Append a result of `dump_last_tree` as if it had just been grown; return its index."""
        tree_index = self.reserve_tree()
        feature_count = len(self.params.is_categorical)
        append_serialized_tree(
            self.state.trees, self.leaf_extra_l2, serialized, output, feature_count
        )
        return tree_index

    def report_timings(self, timer: StageTimer) -> None:
        """Add the wall-clock seconds of each stage since the last report to `timer`."""
        report_stage_seconds(self.clocks, self.growth_seconds, timer)
        self.growth_seconds = 0.0


def validate_finite_gradients(state: GrowerState) -> None:
    """Raise `InputError` if any tree of `state` had a NaN or infinite gradient or hessian."""
    if state.quantizer.has_non_finite:
        raise InputError(
            "the gradients or hessians of the loss are no longer finite: scale down the target or "
            "the sample weights, or lower learning_rate"
        )


def create_on_demand_histograms(
    params: TreeParams,
    bins: RowBinMatrix,
    gradients: GradientBuffer,
    output_count: int,
    thread_count: int,
) -> OnDemandHistograms | None:
    """Return the source of on-demand histograms, or None if no leaf would be faster with it."""
    if gradients.output_count < output_count:  # one-hot class targets: always faster
        row_limit, class_labels = gradients.row_count + 1, gradients.class_labels
    elif output_count == 1:
        row_limit, class_labels = choose_row_limit(params, bins.features, bins.columns), None
    else:
        return None
    if not row_limit:
        return None
    return OnDemandHistograms(bins.columns, row_limit, class_labels, output_count, thread_count)


def create_state(
    params: TreeParams,
    bins: RowBinMatrix,
    gradients: GradientBuffer,
    trees: TreeBuffer,
    pool: ThreadPool,
    is_data_parallel: bool = False,
) -> GrowerState:
    """Construct the stages, and connect them with the steps and tasks that `params` needs."""
    output_count, thread_count = params.sketch_size or trees.values_per_leaf, pool.thread_count
    is_symmetric = params.growth == GrowthStrategy.SYMMETRIC
    # An all-reduce and a level's search both read histograms after the task that built them.
    needs_all_histograms = is_data_parallel or is_symmetric
    on_demand = None
    if not needs_all_histograms:
        on_demand = create_on_demand_histograms(params, bins, gradients, output_count, thread_count)
    on_demand_row_limit = on_demand.row_limit if on_demand else 0

    histogram_pool = HistogramPool(
        params,
        bins,
        output_count,
        gradients.total_row_count,
        thread_count,
        is_used=on_demand_row_limit <= gradients.row_count,
    )
    max_batch_size = histogram_pool.max_batch_size
    max_search_count = 1 if is_symmetric else 2 * max_batch_size
    quantizer = GradientQuantizer(params, gradients, output_count, expand_classes=on_demand is None)
    feature_sampler = FeatureSampler(params, max_search_count)
    finder = SplitFinder(
        params,
        bins.features,
        bins.blocks,
        output_count,
        has_class_outputs=gradients.output_count < output_count,
        max_search_count=max_search_count,
        thread_count=thread_count,
        on_demand=on_demand,
    )
    min_slot_rows = 0 if needs_all_histograms else histogram_pool.min_cached_rows
    partitioner = RowPartitioner(params, bins.columns, thread_count)
    state = GrowerState(
        quantizer=quantizer,
        underflow_detector=UnderflowDetector(params, quantizer),
        feature_sampler=feature_sampler,
        builder=HistogramBuilder(bins, thread_count, feature_sampler.samples_per_tree),
        histogram_pool=histogram_pool,
        finder=finder,
        partitioner=partitioner,
        policy=GrowPolicy(params, max_batch_size),
        plan=StepPlan(max_batch_size, on_demand_row_limit, min_slot_rows),
        thread_pool=pool,
        trees=trees,
        link_scratch=np.zeros(params.max_leaves, np.int32),
        clock=create_clock(),
        defers_search=is_data_parallel,
        find_split=find_split,
        start_tree=steps.start_tree,
        select_splits=steps.select_level_split if is_symmetric else steps.select_leaf_splits,
        split_leaves=steps.split_leaves,
        count_underflows=requantization.count_tree_underflows,
        reopen_leaves=requantization.reopen_leaves,
        quantize_chunk=tasks.quantize_chunk,
        build_block=tasks.build_block,
        search_range=tasks.search_range,
        reset_root_rows=reset_leaf_map if partitioner.has_leaf_map else reset_root_rows,
        partition_rows=tasks.map_chunk if partitioner.has_leaf_map else tasks.partition_ranges,
        count_chunk_underflows=requantization.count_chunk_underflows,
    )
    if feature_sampler.samples_per_tree:
        state.select_tree_features = steps.select_tree_features
    if feature_sampler.samples_per_leaf:
        state.select_leaf_features = tasks.select_leaf_features
    if partitioner.has_leaf_map:
        partitioner.list_leaf_rows = list_leaf_rows
    if thread_count > 1:
        state.reduce_range = tasks.reduce_range
    if is_symmetric:
        state.search_level = tasks.search_level
    return state
