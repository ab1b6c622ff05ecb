"""Data-parallel tree growth: each worker has a shard of the rows.

All workers run the same steps and all-reduce their histograms and underflow counts, so they choose
the same splits and none is a coordinator. The loop is in Python, because the all-reduce is.
"""

import numpy as np

from quickwood.backends.cpu.bins.row_matrix import HISTOGRAM_PLANES
from quickwood.backends.cpu.learner.records import EXCLUDED
from quickwood.backends.cpu.learner.stage_clock import ALLREDUCE, HISTOGRAM, enter_stage
from quickwood.backends.cpu.learner.state import GrowerState
from quickwood.backends.cpu.learner.steps import build_histograms, finish_tree
from quickwood.backends.cpu.learner.underflow import COUNTERS_PER_LEAF
from quickwood.collective import AllreduceSum
from quickwood.core.ragged import concatenate_ranges
from quickwood.jit.compiler import NativeFunction
from quickwood.jit.intrinsics import call_native
from quickwood.jit.thread_pool import run_parallel
from quickwood.jit.vectors import LANE_COUNT

# NumPy gathers whole vectors of int32 sums many times faster than single elements.
_VECTOR_DTYPE = np.dtype((np.void, 4 * LANE_COUNT))


@NativeFunction
def _build_local_histograms(state: GrowerState) -> None:
    build_histograms(state)
    enter_stage(state.clock, ALLREDUCE)


@NativeFunction
def _search_and_split(state: GrowerState) -> None:
    """Search the all-reduced histograms. Then split a batch, or else count local underflows."""
    if state.plan.build_count:
        enter_stage(state.clock, HISTOGRAM)
        task_count = state.plan.build_count * state.finder.block_count
        run_parallel(state.thread_pool, state.search_range, state, task_count)
    call_native(state.select_splits, state)
    if state.policy.batch_size:
        call_native(state.split_leaves, state)
    else:
        call_native(state.count_underflows, state)
        enter_stage(state.clock, ALLREDUCE)


@NativeFunction
def _reopen_or_finish(state: GrowerState) -> None:
    call_native(state.reopen_leaves, state)
    if not state.plan.build_count:
        finish_tree(state)


class DataParallelLoop:
    """The growth loop of `loop`, with an all-reduce after each step that sums over rows."""

    def __init__(self, state: GrowerState, allreduce_sum: AllreduceSum) -> None:
        self._state = state
        self._allreduce_sum = allreduce_sum
        self._vector_indices = self._find_used_vectors()

    def grow_tree(self) -> None:
        """Grow the tree that `state` describes, and append it to its tree buffer."""
        state = self._state
        # The size of the whole sample is known only once the root's histogram is all-reduced.
        self._run_step(state.start_tree, state.quantizer.buffer.total_row_count)
        if state.feature_sampler.samples_per_tree:
            self._vector_indices = self._find_used_vectors()
        while state.policy.leaf_count:
            if state.plan.build_count:
                self._run_step(_build_local_histograms)
                self._allreduce_histograms()
            self._run_step(_search_and_split)
            if not state.policy.batch_size:
                self._allreduce_underflow_counts()
                self._run_step(_reopen_or_finish)

    def _run_step(self, step: NativeFunction[...], *arguments: int) -> None:
        self._state.thread_pool.wake_workers()
        step.call(self._state.address, *arguments)

    def _find_used_vectors(self) -> np.ndarray:
        """Return the histogram's vectors that the tree's features fill, in feature order.

        That order is common to all workers. Their layouts differ, since each bundles and packs
        features to suit its own rows.
        """
        bins = self._state.builder.bins
        features, blocks = bins.features, bins.blocks
        feature_counts = blocks["end_feature"] - blocks["first_feature"]
        block_offsets = np.repeat(blocks["histogram_offset"], feature_counts)
        starts = (block_offsets + features["histogram_offset"]) // LANE_COUNT
        lengths = HISTOGRAM_PLANES * features["padded_bin_count"] // LANE_COUNT
        order = np.argsort(features["index"])
        priorities = self._state.feature_sampler.tree_priorities
        order = order[priorities[features["index"][order]] != EXCLUDED]
        return concatenate_ranges(starts[order], lengths[order])[1]

    def _allreduce_histograms(self) -> None:
        """Replace the histograms of the current step by their sums over all workers."""
        plan, policy, pool = self._state.plan, self._state.policy, self._state.histogram_pool
        leaves = policy.leaves[plan.builds["leaf"][: plan.build_count]]
        histograms = leaves["slot"][:, None] * pool.output_count + np.arange(pool.output_count)
        starts = histograms.reshape(-1, 1) * (pool.histogram_size // LANE_COUNT)
        indices = (starts + self._vector_indices).ravel()
        vectors = pool.sums.view(_VECTOR_DTYPE)
        checksum = int(leaves["row_count"] @ (leaves["seed"] + 1))
        sums = self._allreduce_sum(vectors.take(indices).view(np.int32), checksum)
        vectors.put(indices, sums.view(_VECTOR_DTYPE))
        if policy.leaf_count == 1:  # the last prefix sum of a count plane counts every row
            policy.leaves["row_count"][0] = sums[-1]

    def _allreduce_underflow_counts(self) -> None:
        detector, leaf_count = self._state.underflow_detector, self._state.policy.leaf_count
        if detector.has_counts:
            counters = detector.counters[: COUNTERS_PER_LEAF * leaf_count]
            counters[:] = self._allreduce_sum(counters, leaf_count)
