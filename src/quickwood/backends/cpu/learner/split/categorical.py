"""Categorical splits: one-vs-rest, or a prefix of the categories sorted by gradient / hessian."""

import numpy as np

from quickwood.backends.cpu.bins.row_matrix import HISTOGRAM_PLANES
from quickwood.backends.cpu.learner.records import MAX_BIN_COUNT, LeafInfoSpan, SplitInfoSpan
from quickwood.backends.cpu.learner.split.criterion import (
    SplitCriterion,
    compute_gains,
    is_better_split,
)
from quickwood.backends.params import TreeParams
from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.cross_lane import count_true
from quickwood.jit.spans import Float32Span, Int32Span, UInt8Span, allocate_aligned
from quickwood.jit.structs import Struct
from quickwood.jit.vectors import LANE_COUNT, load
from quickwood.tree.buffer import CATEGORY_SET_BYTES

_MAX_CANDIDATES = MAX_BIN_COUNT + LANE_COUNT  # padded
_SCRATCH_SIZE = 2 * MAX_BIN_COUNT + HISTOGRAM_PLANES * _MAX_CANDIDATES


class CategoricalSplitter(Struct):
    """The parameters and the scratch space of the search for a categorical split."""

    criterion: SplitCriterion
    cat_smooth: float
    cat_l2: float
    max_cat_threshold: int
    min_samples_category: int
    max_cat_to_onehot: int
    gains: Float32Span  # shape (thread_count, _MAX_CANDIDATES); holds the sort keys first
    scratch: Int32Span  # per thread: sorted bins, unsorted bins, and a histogram of the candidates
    find_split: """NativeFunction[[
        CategoricalSplitter, LeafInfoSpan, Int32Span, int, int, int, float, SplitInfoSpan,
        UInt8Span, int
    ]]"""

    def __init__(self, params: TreeParams, criterion: SplitCriterion, thread_count: int) -> None:
        super().__init__(
            criterion=criterion,
            cat_smooth=params.cat_smooth,
            cat_l2=params.cat_l2,
            max_cat_threshold=params.max_cat_threshold,
            min_samples_category=params.min_samples_category,
            max_cat_to_onehot=params.max_cat_to_onehot,
            gains=allocate_aligned(thread_count * _MAX_CANDIDATES, np.float32),
            scratch=allocate_aligned(thread_count * _SCRATCH_SIZE, np.int32),
            find_split=_find_categorical_split,
        )


@inline_function
def _get_bin_sum(histogram: Int32Span, index: int) -> int:
    """Return the sum in one bin, given prefix sums. `index` is not the start of a plane."""
    return histogram[index] - histogram[index - 1]


@inline_function
def _sort_categories(
    histogram: Int32Span,
    bin_count: int,
    smoothing: float,
    hessian_unit: float,
    keys: Float32Span,
    scratch: Int32Span,
) -> int:
    """Write the bins of at least `smoothing` rows to `scratch`, by smoothed gradient / hessian.

    Returns their number. The bins of missing and unseen values always go right, and are left out.
    """
    width = len(histogram) // HISTOGRAM_PLANES
    sorted_bins, unsorted_bins = scratch, scratch[MAX_BIN_COUNT:]
    count = 0
    for bin_index in range(1, bin_count - 1):
        hessian = _get_bin_sum(histogram, width + bin_index) + smoothing / hessian_unit
        keys[count] = _get_bin_sum(histogram, bin_index) / max(hessian, 1.0)
        unsorted_bins[count] = bin_index
        count += _get_bin_sum(histogram, 2 * width + bin_index) >= max(smoothing, 1.0)
    for index in range(count, count + LANE_COUNT):
        keys[index] = np.inf
    for index in range(count):
        sorted_bins[index] = 0
    for index in range(count):  # a rank sort, which has no unpredictable branches
        rank = 0
        for start in range(0, count, LANE_COUNT):
            rank += count_true(load(keys, start, LANE_COUNT) < keys[index])
        while sorted_bins[rank]:
            rank += 1
        sorted_bins[rank] = unsorted_bins[index]
    return count


@NativeFunction
def _find_categorical_split(
    splitter: CategoricalSplitter,
    leaves: LeafInfoSpan,
    histogram: Int32Span,
    feature: int,
    bin_count: int,
    priority: int,
    min_gain: float,
    splits: SplitInfoSpan,
    category_set: UInt8Span,
    thread: int,
) -> None:
    """Replace `splits[0]` and `category_set` if `feature` has a better split of `leaves[0]`.

    `histogram` is exactly the feature's planes. With few categories, each is tried alone on the
    left. Otherwise the candidates are the prefixes and the suffixes of the sorted categories.
    """
    criterion, leaf, best = splitter.criterion, leaves[0], splits[0]
    width = len(histogram) // HISTOGRAM_PLANES
    gains = splitter.gains[thread * _MAX_CANDIDATES :]
    sorted_bins = splitter.scratch[thread * _SCRATCH_SIZE :]
    candidate_histogram = sorted_bins[2 * MAX_BIN_COUNT :]

    is_one_hot = bin_count - 2 <= splitter.max_cat_to_onehot
    smoothing = 0.0 if is_one_hot else splitter.cat_smooth
    extra_l2 = 0.0 if is_one_hot else splitter.cat_l2
    category_count = _sort_categories(
        histogram, bin_count, smoothing, criterion.hessian_unit, gains, sorted_bins
    )
    candidate_count = category_count
    if not is_one_hot:
        candidate_count = min(splitter.max_cat_threshold, (category_count + 1) // 2)
    padded_count = (candidate_count // LANE_COUNT + 1) * LANE_COUNT

    for is_reversed in range(1 if is_one_hot else 2):
        # Lay the candidates out as cuts of a histogram. One that takes every row is invalid.
        for plane in range(HISTOGRAM_PLANES):
            left_sums = candidate_histogram[plane * padded_count :]
            left_sum = 0
            for index in range(candidate_count):
                bin_index = sorted_bins[category_count - 1 - index if is_reversed else index]
                bin_sum = _get_bin_sum(histogram, plane * width + bin_index)
                left_sum = bin_sum if is_one_hot else left_sum + bin_sum
                left_sums[index] = left_sum
            plane_sum = histogram[(plane + 1) * width - 1]
            for index in range(candidate_count, padded_count):
                left_sums[index] = plane_sum
        # Valid candidates are min_samples_category rows apart, and leave as many on the right.
        left_counts = candidate_histogram[2 * padded_count :]
        previous_count = 0
        for index in range(0 if is_one_hot else candidate_count):
            added_count = left_counts[index] - previous_count
            right_count = leaf.row_count - left_counts[index]
            if min(added_count, right_count) < splitter.min_samples_category:
                left_counts[index] = leaf.row_count
            else:
                previous_count = left_counts[index]

        quantized_l2 = extra_l2 / criterion.hessian_unit
        gain = compute_gains(
            criterion, leaf, candidate_histogram, padded_count, 0, 0, quantized_l2, gains, False
        )
        if gain > min_gain and is_better_split(priority, gain, feature, best):
            best_index = 0
            while gains[best_index] != gain:
                best_index += 1
            best.priority = priority
            best.score = best.gain = gain
            best.feature = feature
            best.last_left_bin = -1
            best.missing_right = 1
            best.left_row_count = left_counts[best_index]
            best.extra_l2 = extra_l2
            for byte_index in range(CATEGORY_SET_BYTES):  # a set bit sends the bin right
                category_set[byte_index] = 0xFF
            for index in range(best_index if is_one_hot else 0, best_index + 1):
                bin_index = sorted_bins[category_count - 1 - index if is_reversed else index]
                category_set[bin_index >> 3] ^= 1 << (bin_index & 7)
