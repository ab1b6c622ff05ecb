"""Categorical splits: one-vs-rest, or a prefix of the categories sorted by gradient / hessian."""

import math
from typing import Any, NamedTuple

import numpy as np

from quickwood.backends.cuda.bin_matrix import MAX_BIN_COUNT
from quickwood.backends.cuda.collectives import compute_block_sum
from quickwood.backends.cuda.language import BLOCK_THREADS, DeviceArray, Kernel, cuda
from quickwood.backends.cuda.learner.criterion import Sums, compute_gain, encode_cut, load_limits
from quickwood.backends.cuda.learner.feature_sampler import get_priority
from quickwood.backends.cuda.learner.state import (
    EXCLUDED,
    HESSIAN_UNIT,
    NONE,
    SEARCH_COUNT,
    Histograms,
    LearnerState,
    get_column_start,
    load_sums,
    subtract_sums,
)
from quickwood.tree.buffer import CATEGORY_SET_BYTES


class CategoricalParams(NamedTuple):
    """The categorical columns, and the parameters of the same names in `BoostingParams`."""

    columns: DeviceArray
    cat_smooth: float
    cat_l2: float
    max_cat_threshold: int
    min_samples_category: int
    max_cat_to_onehot: int


def _load_category(histograms: Histograms, start: int, bin_index: int) -> Sums:
    return subtract_sums(
        load_sums(histograms, start, bin_index), load_sums(histograms, start, bin_index - 1)
    )


def _sort_categories(
    state: LearnerState, start: int, bin_count: int, smoothing: float, workspace: tuple
) -> int:
    """Write the bins of at least `smoothing` rows to `sorted_bins`, and return their number.

    All threads call this. The bins of missing and unseen values always go right, and are excluded.
    """
    keys, scratch, sorted_bins = workspace
    count = 0
    for bin_index in range(1 + cuda.threadIdx.x, bin_count - 1, cuda.blockDim.x):
        gradient, hessian, row_count = _load_category(state.histograms, start, bin_index)
        keys[bin_index] = math.inf
        if row_count >= max(smoothing, 1.0):
            smoothed_hessian = hessian + smoothing / state.criterion.scale[HESSIAN_UNIT]
            keys[bin_index] = gradient / max(smoothed_hessian, 1.0)
            count += 1
    count = int(compute_block_sum(count, scratch))
    for bin_index in range(1 + cuda.threadIdx.x, bin_count - 1, cuda.blockDim.x):
        rank, key = 0, keys[bin_index]
        for other in range(1, bin_count - 1):
            if keys[other] < key or (keys[other] == key and other < bin_index):
                rank += 1
        sorted_bins[rank] = bin_index
    cuda.syncthreads()
    return count


def _find_best_range(
    state: LearnerState,
    params: CategoricalParams,
    leaf: int,
    start: int,
    sorted_bins: DeviceArray,
    is_one_hot: bool,
) -> tuple[Any, int, int, int]:
    """Return the gain, the left row count, and the range of `sorted_bins` that goes left.

    The candidates are single categories, or else the prefixes and then the suffixes.
    """
    histograms, limits, category_count = state.histograms, load_limits(state), len(sorted_bins)
    lower, upper = state.leaves.lower_bounds[leaf], state.leaves.upper_bounds[leaf]
    total = load_sums(histograms, start, histograms.bin_count - 1)
    extra_l2, min_row_count, candidate_count = np.float32(0), 0, category_count
    if not is_one_hot:
        extra_l2 = np.float32(params.cat_l2 / state.criterion.scale[HESSIAN_UNIT])
        min_row_count = params.min_samples_category
        candidate_count = min(params.max_cat_threshold, (category_count + 1) // 2)
    best_gain, best_count, best_start, best_stop = np.float32(0), 0, 0, 0
    for is_reversed in range(1 if is_one_hot else 2):
        gradient = hessian = row_count = previous_count = 0
        for index in range(candidate_count):
            rank = category_count - 1 - index if is_reversed else index
            sums = _load_category(histograms, start, int(sorted_bins[rank]))
            if is_one_hot:
                gradient = hessian = row_count = previous_count = 0
            gradient += sums[0]
            hessian += sums[1]
            row_count += sums[2]
            # Valid candidates are `min_row_count` rows apart, and leave as many on the right.
            if min(row_count - previous_count, total[2] - row_count) < min_row_count:
                continue
            previous_count = row_count
            left = gradient, hessian, row_count
            gain = compute_gain(limits, left, total, lower, upper, 0, extra_l2)
            if gain > best_gain:
                best_gain, best_count = gain, row_count
                best_start = rank if is_one_hot or is_reversed else 0
                best_stop = category_count if is_reversed else rank + 1
    return best_gain, best_count, best_start, best_stop


@Kernel
def search_categories(state: LearnerState, params: CategoricalParams) -> None:
    """Write the best split of each search and categorical column, which is `blockIdx.y`."""
    keys = cuda.shared.array(MAX_BIN_COUNT, np.float64)
    scratch = cuda.shared.array(BLOCK_THREADS, np.int64)
    sorted_bins = cuda.shared.array(MAX_BIN_COUNT, np.int32)
    workspace = keys, scratch, sorted_bins
    candidates, category_index = state.candidates, cuda.blockIdx.y
    column = int(params.columns[category_index])
    bin_count = int(state.columns.bin_counts[column])
    is_one_hot = bin_count - 2 <= params.max_cat_to_onehot
    smoothing = 0.0 if is_one_hot else params.cat_smooth
    for search in range(cuda.blockIdx.x, state.plan.scalars[SEARCH_COUNT], cuda.gridDim.x):
        leaf = int(state.plan.searched_leaves[search])
        if leaf == NONE or get_priority(state, search, column) == EXCLUDED:
            continue
        start = get_column_start(state.histograms, int(state.leaves.slots[leaf]), 0, column)
        category_count = _sort_categories(state, start, bin_count, smoothing, workspace)
        if cuda.threadIdx.x == 0:
            gain, left_count, first_rank, stop_rank = _find_best_range(
                state, params, leaf, start, sorted_bins[:category_count], is_one_hot
            )
            candidates.keys[search, column] = encode_cut(gain, gain, 1, 0) if gain > 0 else 0
            candidates.left_counts[search, category_index] = left_count
            candidates.extra_l2[search, category_index] = 0.0 if is_one_hot else params.cat_l2
            category_set = candidates.category_sets[search, category_index]
            for byte in range(CATEGORY_SET_BYTES):
                category_set[byte] = 0xFF
            for rank in range(first_rank, stop_rank):
                bin_index = int(sorted_bins[rank])
                category_set[bin_index >> 3] ^= 1 << (bin_index & 7)
        cuda.syncthreads()
