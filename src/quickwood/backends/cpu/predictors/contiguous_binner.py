"""Binning contiguous float32 columns, such as generated features, 16 rows at a time with AVX-512.

Each lane descends a binary search tree, whose nodes are looked up in vector registers.
"""

import numpy as np

from quickwood.backends.cpu.bins.binner import (
    FLOAT32_CODE,
    BinColumnsFunction,
    ColumnBinner,
    ThresholdTables,
    bin_columns,
)
from quickwood.core.matrix import DenseMatrix
from quickwood.jit.compiler import CompactFunction, inline_function
from quickwood.jit.cross_lane import permute_pair
from quickwood.jit.intrinsics import call_native, create_span, has_cpu_feature, prefetch
from quickwood.jit.spans import Float32Span, Int64Span, UInt8Span, allocate_aligned
from quickwood.jit.vectors import LANE_COUNT, Vector, broadcast, convert, load, store, where

_LOOKUP_DEPTH = 5  # one `permute_pair` instruction reads 2 ** 5 nodes
_LOOKUP_NODES = 1 << _LOOKUP_DEPTH
_FLOAT32_BYTES = 4
_HAS_AVX512 = has_cpu_feature("avx512f")


def is_supported_matrix(matrix: DenseMatrix) -> bool:
    """Return whether this CPU can bin some column of `matrix` with vectors."""
    columns = matrix if isinstance(matrix, list) else matrix.T[:1]
    return _HAS_AVX512 and any(
        column.dtype == np.float32 and column.flags.c_contiguous for column in columns
    )


class SearchTrees:
    """Each column's float32 thresholds as a complete binary tree, padded with NaN.

    Node 1 is the root, and the children of node i are 2 * i and 2 * i + 1. The first threshold,
    -inf, is not stored.
    """

    def __init__(self, tables: ThresholdTables, threshold_counts: np.ndarray) -> None:
        self.depths = np.frexp(threshold_counts - 1)[1].astype(np.int64)  # the bit length
        sizes = np.maximum(1 << self.depths, _LOOKUP_NODES)
        self.offsets = np.cumsum(sizes) - sizes
        self.nodes = allocate_aligned(sizes.sum(), np.float32)
        self.nodes[:] = np.nan
        node_counts = threshold_counts - 1
        columns = np.arange(len(sizes)).repeat(node_counts)
        ranks = np.arange(1, len(columns) + 1) - (np.cumsum(node_counts) - node_counts)[columns]
        # The node of rank r is as many levels above the last one as r has trailing zeros.
        node_indices = (ranks + (1 << self.depths[columns])) // (2 * (ranks & -ranks))
        thresholds = tables.float32[tables.offsets[columns] + LANE_COUNT + ranks]
        self.nodes[self.offsets[columns] + node_indices] = thresholds


class ContiguousBinner(ColumnBinner):
    """The input of `bin_contiguous_columns`."""

    nodes: Float32Span
    node_offsets: Int64Span
    depths: Int64Span
    bin_other_columns: BinColumnsFunction

    def __init__(
        self, tables: ThresholdTables, output_offsets: np.ndarray, trees: SearchTrees
    ) -> None:
        super().__init__(tables, output_offsets)
        self.nodes, self.node_offsets, self.depths = trees.nodes, trees.offsets, trees.depths
        self.bin_other_columns = bin_columns


@inline_function
def _descend(indices: Vector, thresholds: Vector, values: Vector) -> Vector:
    children = indices + indices
    return where(thresholds <= values, children + 1, children)


@inline_function
def _look_up_32(nodes: Float32Span, indices: Vector) -> Vector:
    """Return `nodes[indices % 32]`."""
    return permute_pair(load(nodes, 0, LANE_COUNT), load(nodes, LANE_COUNT, LANE_COUNT), indices)


@inline_function
def _look_up_64(nodes: Float32Span, indices: Vector) -> Vector:
    """Return `nodes[indices % 64]`."""
    second_half = _look_up_32(nodes[_LOOKUP_NODES:], indices)
    return where((indices & _LOOKUP_NODES) == 0, _look_up_32(nodes, indices), second_half)


@inline_function
def _search_tree(nodes: Float32Span, depth: int, values: Vector) -> Vector:
    """Return the bins of 16 `values`."""
    indices = broadcast(1, np.int32, LANE_COUNT)
    for level in range(_LOOKUP_DEPTH):
        if level < depth:
            indices = _descend(indices, _look_up_32(nodes, indices), values)
    if depth > 5:
        indices = _descend(indices, _look_up_32(nodes[32:], indices), values)
    if depth > 6:
        indices = _descend(indices, _look_up_64(nodes[64:], indices), values)
    if depth > 7:
        first_half = _look_up_64(nodes[128:], indices)
        thresholds = where(indices < 192, first_half, _look_up_64(nodes[192:], indices))
        indices = _descend(indices, thresholds, values)
    return convert(where(values == values, indices + (1 - (1 << depth)), 0), np.uint8)


@CompactFunction
def bin_contiguous_columns(
    binner: ContiguousBinner, first_row: int, row_count: int, bins: UInt8Span
) -> None:
    """Bin `row_count` rows from `first_row` of every column, as `bin_columns` does."""
    for column in range(len(binner.sources)):
        source = binner.sources[column]
        if (
            source.type_code != FLOAT32_CODE
            or source.stride != _FLOAT32_BYTES
            or row_count < LANE_COUNT
        ):
            call_native(
                binner.bin_other_columns, binner, column, column + 1, first_row, row_count, bins
            )
            continue
        nodes, depth = binner.nodes[binner.node_offsets[column] :], binner.depths[column]
        values = create_span(source.address + first_row * _FLOAT32_BYTES, row_count, nodes)
        output = bins[source.output_offset :]
        next_source = binner.sources[min(column + 1, len(binner.sources) - 1)]
        next_values = create_span(next_source.address + first_row * next_source.stride, 0, nodes)
        for start in range(0, row_count, LANE_COUNT):
            prefetch(next_values, start)
            row = min(start, row_count - LANE_COUNT)  # the last vector may overlap the previous one
            store(output, row, _search_tree(nodes, depth, load(values, row, LANE_COUNT)))
