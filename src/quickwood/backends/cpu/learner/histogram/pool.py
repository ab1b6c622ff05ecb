"""A bounded cache of leaf histograms, for histogram subtraction."""

import numpy as np

from quickwood.backends.cpu.bins.row_matrix import RowBinMatrix
from quickwood.backends.cpu.learner.histogram.builder import store_sums
from quickwood.backends.cpu.learner.records import (
    BUILD_TASKS_PER_THREAD,
    MIN_CACHED_ROWS,
    NO_SLOT,
    LeafInfo,
    LeafInfoSpan,
)
from quickwood.backends.params import GrowthStrategy, TreeParams
from quickwood.core.errors import InputError
from quickwood.jit.compiler import inline_function
from quickwood.jit.spans import Int32Span, Int64Span, allocate_aligned
from quickwood.jit.structs import Struct
from quickwood.jit.vectors import LANE_COUNT, load

MAX_POOL_BYTES = 256 << 20  # beyond this, histograms are evicted and rebuilt
_MAX_SYMMETRIC_POOL_BYTES = 8 << 30  # a symmetric level needs all of its histograms at once
# A larger pool is read from main memory, so it needs a higher `min_cached_rows`.
_MAX_CACHE_RESIDENT_BYTES = 16 << 20
_MIN_MEMORY_RESIDENT_ROWS = 4 * MIN_CACHED_ROWS
_MIN_SLOTS = 8
_MAX_BATCH_SIZE = 32
_MAX_EVICTION_CANDIDATES = 1024
_SUM_BYTES = 4

# Operations of `combine_histograms`.
SUBTRACT, COPY, ADD = -1, 0, 1


class HistogramPool(Struct):
    """Slots that each hold a leaf's histograms, and scratch buffers that each hold one block.

    Parameters
    ----------
    params : TreeParams
    bins : RowBinMatrix
        Gives the histogram layout.
    output_count : int
        The number of histograms per leaf.
    row_count : int
        An upper bound on the rows of the root.
    thread_count : int
    is_used : bool, default=True
        False if no leaf will take a slot, so that none is allocated.

    Attributes
    ----------
    max_batch_size : int
        The number of leaves that can split in one step without exhausting the slots.
    """

    output_count: int
    histogram_size: int
    block_offsets: Int64Span  # shape (block_count + 1,): where each block starts in a histogram
    sums: Int32Span  # shape (slot_count, output_count, histogram_size)
    # Shape (buffer_count, output_count, max_block_size): one buffer per thread, then those for the
    # partial histograms of leaves that several threads build.
    scratch: Int32Span
    max_block_size: int
    free_slots: Int32Span  # a stack
    free_count: int
    min_cached_rows: int  # a leaf with fewer rows is cheaper to rebuild than to keep in a slot
    min_free_count: int  # to be restored by eviction after every step

    def __init__(
        self,
        params: TreeParams,
        bins: RowBinMatrix,
        output_count: int,
        row_count: int,
        thread_count: int,
        is_used: bool = True,
    ) -> None:
        slot_size = max(1, output_count * bins.total_histogram_size)
        min_free_count = 0
        if params.growth == GrowthStrategy.SYMMETRIC:
            slot_count = self.max_batch_size = params.max_leaves // 2
            _validate_symmetric_size(_SUM_BYTES * slot_count * slot_size, params.max_depth)
        else:
            max_slot_count = max(_MIN_SLOTS, MAX_POOL_BYTES // (_SUM_BYTES * slot_size))
            slot_count = min(params.max_leaves, row_count // MIN_CACHED_ROWS + 2 * _MAX_BATCH_SIZE)
            # A split takes up to two slots, and half of the slots are left for caching.
            self.max_batch_size = min(_MAX_BATCH_SIZE, max_slot_count // 4)
            if slot_count > max_slot_count:
                slot_count, min_free_count = max_slot_count, 2 * self.max_batch_size
        block_offsets = [*bins.blocks["histogram_offset"].tolist(), bins.total_histogram_size]
        has_partials = is_used and thread_count > 1
        buffer_count = thread_count * (1 + BUILD_TASKS_PER_THREAD * has_partials)
        scratch_size = buffer_count * output_count * bins.max_histogram_size
        fits_cache = _SUM_BYTES * slot_count * slot_size <= _MAX_CACHE_RESIDENT_BYTES
        super().__init__(
            output_count=output_count,
            histogram_size=bins.total_histogram_size,
            block_offsets=np.array(block_offsets, np.int64),
            sums=allocate_aligned(slot_count * slot_size if is_used else 0, np.int32),
            scratch=allocate_aligned(scratch_size, np.int32),
            max_block_size=bins.max_histogram_size,
            free_slots=np.zeros(slot_count, np.int32),
            min_cached_rows=MIN_CACHED_ROWS if fits_cache else _MIN_MEMORY_RESIDENT_ROWS,
            min_free_count=min_free_count,
        )


def _validate_symmetric_size(byte_count: int, max_depth: int) -> None:
    if byte_count > _MAX_SYMMETRIC_POOL_BYTES:
        raise InputError(
            f"symmetric trees with max_depth={max_depth} need {byte_count >> 30} GiB of histograms "
            f"for this data, above the limit of {_MAX_SYMMETRIC_POOL_BYTES >> 30} GiB: "
            "lower max_depth"
        )


@inline_function
def get_histograms(
    pool: HistogramPool, slot: int, block_index: int, buffer_index: int
) -> tuple[Int32Span, int]:
    """Return one block of a slot's first histogram, and the stride from one output to the next.

    A negative `slot` gives the scratch buffer `buffer_index`.
    """
    if slot < 0:
        buffer_size = pool.output_count * pool.max_block_size
        return pool.scratch[buffer_index * buffer_size :], pool.max_block_size
    slot_offset = slot * pool.output_count * pool.histogram_size
    return pool.sums[slot_offset + pool.block_offsets[block_index] :], pool.histogram_size


@inline_function
def combine_histograms(
    pool: HistogramPool,
    slot: int,
    source_slot: int,
    buffer_index: int,
    block_index: int,
    start: int,
    stop: int,
    operation: int,
) -> None:
    """ADD, SUBTRACT or COPY the sums `start:stop` of one block from `source_slot` into `slot`.

    If `source_slot` is negative, the source is the scratch buffer `buffer_index`.
    """
    targets, target_stride = get_histograms(pool, slot, block_index, buffer_index)
    sources, source_stride = get_histograms(pool, source_slot, block_index, buffer_index)
    for output in range(pool.output_count):
        target, source = targets[output * target_stride :], sources[output * source_stride :]
        for index in range(start, stop, LANE_COUNT):
            sums = load(source, index, LANE_COUNT)
            store_sums(target, index, 0 - sums if operation < 0 else sums, operation != COPY)


@inline_function
def release_all_slots(pool: HistogramPool) -> None:
    """Free every slot. The lowest is acquired first, so that little memory is ever touched."""
    pool.free_count = len(pool.free_slots)
    for index in range(pool.free_count):
        pool.free_slots[index] = pool.free_count - 1 - index


@inline_function
def acquire_slot(pool: HistogramPool, leaf: LeafInfo) -> None:
    """Give `leaf` a free slot."""
    pool.free_count -= 1
    leaf.slot = pool.free_slots[pool.free_count]


@inline_function
def release_slot(pool: HistogramPool, leaf: LeafInfo) -> None:
    """Free the slot of `leaf`, if it has one."""
    if leaf.slot >= 0:
        pool.free_slots[pool.free_count] = leaf.slot
        pool.free_count += 1
        leaf.slot = NO_SLOT


@inline_function
def evict_histograms(pool: HistogramPool, leaves: LeafInfoSpan, leaf_index: int) -> None:
    """Free slots until `min_free_count` are free, or the leaf at `leaf_index` has lost its own.

    Smaller leaves are evicted first, since they are the cheapest to rebuild.
    """
    while pool.free_count < pool.min_free_count and leaves[leaf_index].slot >= 0:
        smallest = leaf_index
        for other in range(min(len(leaves), _MAX_EVICTION_CANDIDATES)):
            if leaves[other].slot >= 0 and leaves[other].row_count < leaves[smallest].row_count:
                smallest = other
        release_slot(pool, leaves[smallest])
