"""Single-feature histograms that are computed from a leaf's rows during the search.

This is cheaper than a full histogram for a leaf of a few rows, and for one-hot class targets, where
a row has a gradient for only one output of many. The sums equal those of a full histogram, so the
tree is the same.
"""

from typing import Annotated

import numpy as np

from quickwood.backends.cpu.bins.column_matrix import ColumnBinMatrix, get_bin
from quickwood.backends.cpu.bins.row_matrix import HISTOGRAM_PLANES
from quickwood.backends.cpu.learner.records import (
    MAX_BIN_COUNT,
    MIN_CACHED_ROWS,
    RowRangeSpan,
    get_hessian_bits,
)
from quickwood.backends.params import TreeParams
from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.cross_lane import broadcast_last, prefix_sum
from quickwood.jit.spans import Int32Span, Int64Span, RecordSpan, allocate_aligned, round_up
from quickwood.jit.structs import Struct, create_record_dtype
from quickwood.jit.vectors import LANE_COUNT, broadcast, load, store, where

HISTOGRAM_SIZE = HISTOGRAM_PLANES * MAX_BIN_COUNT
_MAX_COMPACT_WIDTH = 64
_MAX_COMPARED_ROWS = 6  # comparing this many rows with every cut is cheaper than a prefix sum
_BINS_PER_ROW = 8  # searching a row costs about as much as searching this many bins
_SPARSE_LOOKUP_COST = 8  # of a row's bin in a sparse column, relative to a dense column

# The per-row arrays of a thread. The last three are the addends of the histogram's planes.
_ROWS, _BINS, _GRADIENTS, _HESSIANS, _ONES = range(5)
_ROW_ARRAY_COUNT = 5

# Padded to two cache lines, to avoid false sharing between threads.
_LEAF_TOTALS_DTYPE = create_record_dtype(group_count="i8", hessian_sum="i8", padding="S112")
type _LeafTotalsSpan = Annotated[RecordSpan, _LEAF_TOTALS_DTYPE]


def choose_row_limit(params: TreeParams, features: np.ndarray, columns: ColumnBinMatrix) -> int:
    """Return the row count below which a single-output leaf is cheaper to search on demand.

    Returns 0 if almost no leaf will be that small. `features` is the row bin matrix's table.
    """
    if not len(features):
        return 0
    is_sparse = columns.dense_offsets[features["index"]] < 0
    lookup_cost = np.where(is_sparse, _SPARSE_LOOKUP_COST, 1).sum()
    row_cost = _BINS_PER_ROW * lookup_cost * params.colsample_bynode**2
    row_limit = min(features["padded_bin_count"].sum() / row_cost, MIN_CACHED_ROWS)
    typical_leaf_size = max(2 * params.min_samples_leaf, columns.row_count // params.max_leaves)
    return int(row_limit) if typical_leaf_size < row_limit else 0


class OnDemandHistograms(Struct):
    """Each thread's copy of one leaf's rows, and the histogram of one feature of those rows.

    The rows form one group per class that is present if there are `class_labels`, and a single
    group otherwise. A group takes the role of an output. Leaves have under `row_limit` rows.
    """

    columns: ColumnBinMatrix
    class_labels: Int32Span
    class_count: int
    row_limit: int
    row_arrays: Int32Span  # shape (thread_count, _ROW_ARRAY_COUNT, row_limit)
    totals: _LeafTotalsSpan  # shape (thread_count,)
    group_arrays: Int32Span  # per thread: gradient sums, group starts, and class cursors
    group_stride: int
    cuts: Int32Span  # shape (thread_count, MAX_BIN_COUNT): the last left bin of each compact cut
    all_cuts: Int32Span
    histograms: Int32Span  # shape (thread_count, HISTOGRAM_SIZE)
    gather_rows: """NativeFunction[
        [OnDemandHistograms, Int32Span, RowRangeSpan, int, Int64Span, int, int]
    ]"""
    fill_histogram: "NativeFunction[[OnDemandHistograms, int, int, bool, int, int]]"

    def __init__(
        self,
        columns: ColumnBinMatrix,
        row_limit: int,
        class_labels: np.ndarray | None,
        class_count: int,
        thread_count: int,
    ) -> None:
        row_limit = round_up(row_limit, LANE_COUNT)
        row_arrays = allocate_aligned(thread_count * _ROW_ARRAY_COUNT * row_limit, np.int32)
        row_arrays.reshape(thread_count, _ROW_ARRAY_COUNT, row_limit)[:, _ONES] = 1
        group_stride = 3 * class_count + 2 * LANE_COUNT
        all_cuts = allocate_aligned(MAX_BIN_COUNT, np.int32)
        all_cuts[:] = np.arange(MAX_BIN_COUNT)
        super().__init__(
            columns=columns,
            class_count=class_count,
            row_limit=row_limit,
            row_arrays=row_arrays,
            totals=np.zeros(thread_count, _LEAF_TOTALS_DTYPE),
            group_arrays=np.zeros(thread_count * group_stride, np.int32),
            group_stride=group_stride,
            cuts=allocate_aligned(thread_count * MAX_BIN_COUNT, np.int32),
            all_cuts=all_cuts,
            histograms=allocate_aligned(thread_count * HISTOGRAM_SIZE, np.int32),
            gather_rows=_gather_rows,
            fill_histogram=_fill_histogram,
        )
        if class_labels is not None:
            self.class_labels = class_labels


@inline_function
def _get_row_array(source: OnDemandHistograms, array_index: int, thread: int) -> Int32Span:
    return source.row_arrays[(thread * _ROW_ARRAY_COUNT + array_index) * source.row_limit :]


@inline_function
def get_compact_width(row_count: int, width: int) -> int:
    """Return the padded number of cuts to evaluate for a feature of `width` bins.

    A few rows need only the cuts after their own bins, and after the first and the last bin.
    """
    compact_width = (row_count + 1) // LANE_COUNT * LANE_COUNT + LANE_COUNT
    return compact_width if compact_width < width and compact_width <= _MAX_COMPACT_WIDTH else width


@inline_function
def _group_rows_by_class(
    labels: Int32Span, rows: Int32Span, cursors: Int32Span, starts: Int32Span, target: Int32Span
) -> int:
    """Counting-sort `rows` into `target`, fill the group `starts`, and return the group count.

    `cursors` has one zero per class, before and after the call.
    """
    for index in range(len(rows)):
        cursors[labels[rows[index]]] += 1
    group_count = 0
    for label in range(len(cursors)):
        row_count = cursors[label]
        cursors[label] = starts[group_count]
        starts[group_count + 1] = starts[group_count] + row_count
        group_count += row_count > 0
    for index in range(len(rows)):
        row = rows[index]
        label = labels[row]
        target[cursors[label]] = row
        cursors[label] += 1
    for label in range(len(cursors)):
        cursors[label] = 0
    return group_count


@NativeFunction
def _gather_rows(
    source: OnDemandHistograms,
    row_indices: Int32Span,
    row_ranges: RowRangeSpan,
    range_step: int,
    packed: Int64Span,
    count_bits: int,
    thread: int,
) -> None:
    """Copy the rows in `row_ranges[::range_step]` and their unpacked gradients, group by group."""
    totals, rows = source.totals[thread], _get_row_array(source, _ROWS, thread)
    gradient_sums = source.group_arrays[thread * source.group_stride :]
    starts = gradient_sums[source.class_count :]
    has_classes = len(source.class_labels) > 0
    ungrouped_rows = _get_row_array(source, _BINS, thread) if has_classes else rows
    row_count = 0
    for range_index in range(0, len(row_ranges), range_step):
        for position in range(row_ranges[range_index].start, row_ranges[range_index].stop):
            ungrouped_rows[row_count] = row_indices[position]
            row_count += 1
    group_count = 1
    starts[1] = row_count
    if has_classes:
        cursors = starts[source.class_count + 2 :][: source.class_count]
        group_count = _group_rows_by_class(
            source.class_labels, ungrouped_rows[:row_count], cursors, starts, rows
        )

    gradients = _get_row_array(source, _GRADIENTS, thread)
    hessians = _get_row_array(source, _HESSIANS, thread)
    hessian_bits = get_hessian_bits(count_bits)
    hessian_sum = 0
    is_impure = group_count > 1
    for group in range(group_count):
        gradient_sum = 0
        for index in range(starts[group], starts[group + 1]):
            word = packed[rows[index]] >> count_bits
            gradient, hessian = word >> hessian_bits, word & ((1 << hessian_bits) - 1)
            gradients[index], hessians[index] = gradient, hessian
            gradient_sum += gradient
            hessian_sum += hessian
            is_impure |= (gradient * hessians[0] != hessian * gradients[0]) | (hessian == 0)
        gradient_sums[group] = gradient_sum
    totals.hessian_sum = hessian_sum
    # If all rows have the same gradient / hessian ratio, no split has a gain.
    totals.group_count = group_count if is_impure else 0


@inline_function
def _compute_left_sums(
    cuts: Int32Span, is_compact: bool, bins: Int32Span, values: Int32Span, sums: Int32Span
) -> None:
    """Set `sums[i]` to the sum of the `values` whose bin is at most `cuts[i]`."""
    zeros = broadcast(0, np.int32, LANE_COUNT)
    if is_compact or len(bins) <= _MAX_COMPARED_ROWS:
        for start in range(0, len(sums), LANE_COUNT):
            last_left_bins, left_sums = load(cuts, start, LANE_COUNT), zeros
            for index in range(len(bins)):
                is_left = last_left_bins >= bins[index]
                left_sums = where(is_left, left_sums + values[index], left_sums)
            store(sums, start, left_sums)
        return
    for start in range(0, len(sums), LANE_COUNT):
        store(sums, start, zeros)
    for index in range(len(bins)):
        sums[bins[index]] += values[index]
    carry = zeros
    for start in range(0, len(sums), LANE_COUNT):
        left_sums = prefix_sum(load(sums, start, LANE_COUNT))
        store(sums, start, left_sums + carry)
        carry += broadcast_last(left_sums)


@inline_function
def _compute_compact_planes(
    cuts: Int32Span, bins: Int32Span, gradients: Int32Span, hessians: Int32Span, planes: Int32Span
) -> None:
    """Write the left sums of all three planes in one pass. `gradients` may cover fewer rows."""
    width = len(cuts)
    for start in range(0, width, LANE_COUNT):
        last_left_bins = load(cuts, start, LANE_COUNT)
        gradient_sums = hessian_sums = counts = broadcast(0, np.int32, LANE_COUNT)
        for index in range(len(bins)):
            is_left = last_left_bins >= bins[index]
            if index < len(gradients):
                gradient_sums = where(is_left, gradient_sums + gradients[index], gradient_sums)
            hessian_sums = where(is_left, hessian_sums + hessians[index], hessian_sums)
            counts = where(is_left, counts + 1, counts)
        store(planes, start, gradient_sums)
        store(planes, width + start, hessian_sums)
        store(planes, 2 * width + start, counts)


@inline_function
def gather_bins(source: OnDemandHistograms, feature: int, thread: int) -> Int32Span:
    """Return the bins of `feature` for the rows of the thread's leaf."""
    columns, rows = source.columns, _get_row_array(source, _ROWS, thread)
    starts = source.group_arrays[thread * source.group_stride + source.class_count :]
    bins = _get_row_array(source, _BINS, thread)[: starts[source.totals[thread].group_count]]
    if columns.dense_offsets[feature] >= 0:
        column = columns.dense[columns.dense_offsets[feature] :]
        for index in range(len(bins)):
            bins[index] = column[rows[index]]
    else:
        for index in range(len(bins)):
            bins[index] = get_bin(columns, feature, rows[index])
    return bins


@NativeFunction
def _fill_histogram(
    source: OnDemandHistograms, feature: int, width: int, is_compact: bool, group: int, thread: int
) -> None:
    """Write the thread's histogram of `feature` for one group, in planes of `width` cuts.

    Group 0 must come first: it writes the hessians and counts of all rows, which the others reuse.
    """
    starts = source.group_arrays[thread * source.group_stride + source.class_count :]
    histogram = source.histograms[thread * HISTOGRAM_SIZE :]
    bins = _get_row_array(source, _BINS, thread)[: starts[source.totals[thread].group_count]]
    cuts = source.cuts[thread * MAX_BIN_COUNT :] if is_compact else source.all_cuts
    if group == 0:
        gather_bins(source, feature, thread)
        if is_compact:
            for start in range(0, width, LANE_COUNT):
                store(cuts, start, broadcast(MAX_BIN_COUNT - 1, np.int32, LANE_COUNT))
            cuts[0] = 0
            for index in range(len(bins)):
                cuts[index + 1] = bins[index]
            gradients = _get_row_array(source, _GRADIENTS, thread)[: starts[1]]
            hessians = _get_row_array(source, _HESSIANS, thread)
            _compute_compact_planes(cuts[:width], bins, gradients, hessians, histogram)
            return
    for plane in range(HISTOGRAM_PLANES if group == 0 else 1):
        start, stop = (0, len(bins)) if plane else (starts[group], starts[group + 1])
        values = _get_row_array(source, _GRADIENTS + plane, thread)[start:]
        sums = histogram[plane * width :][:width]
        _compute_left_sums(cuts, is_compact, bins[start:stop], values, sums)
