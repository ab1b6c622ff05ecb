"""Histogram cells of sparse features, and of features that are bundled into one byte."""

import numpy as np

from quickwood.backends.cpu.bins.row_matrix import (
    CELLS_PER_BYTE,
    EXCLUSIVE_ENCODING,
    JOINT_ENCODING,
    SINGLE_ENCODING,
    FeatureRecord,
    RowBinMatrix,
)
from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.cross_lane import reduce_add
from quickwood.jit.intrinsics import prefetch
from quickwood.jit.spans import Int32Span, Int64Span
from quickwood.jit.vectors import LANE_COUNT, broadcast, lane_indices, load, store, where

_PREFETCH_DISTANCE = 16  # rows; the offsets are prefetched twice as far ahead as the entries


@NativeFunction
def accumulate_sparse_rows(
    bins: RowBinMatrix,
    block_index: int,
    used_bytes: Int32Span,
    rows: Int32Span,
    row_count: int,
    packed: Int64Span,
    cells: Int64Span,
) -> None:
    """Add `packed[row]` for `rows[:row_count]` to each entry's cell, and to the last cell.

    The signature is that of the dense kernels; `used_bytes` is ignored.
    """
    row_offsets = bins.sparse_row_offsets[bins.blocks[block_index].data_offset :]
    entry_cells = bins.sparse_cells
    packed_sum = 0
    for position in range(row_count):
        prefetch(row_offsets, rows[position + 2 * _PREFETCH_DISTANCE])
        prefetch(entry_cells, row_offsets[rows[min(position + _PREFETCH_DISTANCE, row_count - 1)]])
        row = rows[position]
        value = packed[row]
        packed_sum += value
        for entry in range(row_offsets[row], row_offsets[row + 1]):
            cells[entry_cells[entry]] += value
    cells[len(cells) - 1] += packed_sum


@inline_function
def _marginalize_feature(
    feature: FeatureRecord, byte_cells: Int64Span, feature_cells: Int64Span
) -> None:
    """Extract the most significant feature of a jointly encoded byte into `feature_cells`.

    `byte_cells` is left with the joint histogram of the less significant features.
    """
    stride, bin_count = feature.stride, feature.bin_count - feature.min_bin
    feature_cells = feature_cells[feature.min_bin :]
    if stride == 1:
        packed_sum = 0
        for bin_index in range(bin_count):
            feature_cells[bin_index] = byte_cells[bin_index]
            packed_sum += byte_cells[bin_index]
        byte_cells[0] = packed_sum  # for a constant feature, which has stride 1 too
        return
    for offset in range(0, stride, LANE_COUNT):
        in_range = lane_indices() < stride - offset
        marginal = broadcast(0, np.int64, LANE_COUNT)
        for bin_index in range(bin_count):
            cells = where(in_range, load(byte_cells, bin_index * stride + offset, LANE_COUNT), 0)
            feature_cells[bin_index] += reduce_add(cells)
            marginal += cells
        store(byte_cells, offset, where(in_range, marginal, load(byte_cells, offset, LANE_COUNT)))


@NativeFunction
def unpack_features(bins: RowBinMatrix, block_index: int, cells: Int64Span) -> None:
    """Fill the cells of each bundled or sparse feature, and clear those of the bundles' bytes.

    The last element of `cells` is the sum over all rows, from which default bins are derived.
    """
    block, features = bins.blocks[block_index], bins.features
    packed_sum = cells[len(cells) - 1]
    for position in range(block.end_feature - 1, block.first_feature - 1, -1):
        feature = features[position]
        if feature.encoding == SINGLE_ENCODING:
            continue
        feature_cells = cells[feature.cell_offset :]
        byte_cells = cells[feature.byte_index * CELLS_PER_BYTE :]
        if feature.encoding == JOINT_ENCODING:
            _marginalize_feature(feature, byte_cells, feature_cells)
        else:
            if feature.encoding == EXCLUSIVE_ENCODING:
                for bin_index in range(feature.bin_count):
                    feature_cells[bin_index] = byte_cells[bin_index - feature.min_bin]
            stored_sums = load(feature_cells, 0, LANE_COUNT)
            for bin_index in range(LANE_COUNT, feature.padded_bin_count, LANE_COUNT):
                stored_sums += load(feature_cells, bin_index, LANE_COUNT)
            feature_cells[feature.default_bin] += packed_sum - reduce_add(stored_sums)
        if (
            position == block.first_feature
            or features[position - 1].byte_index != feature.byte_index
        ):
            for code in range(feature.code_count):
                byte_cells[code] = 0
