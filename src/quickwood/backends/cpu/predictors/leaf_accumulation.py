"""Summing leaf values for the bitvector predictor, several trees at a time.

Outputs are divided into groups of `lane_count`: 1 for scalar leaves, and 8 for vector leaves.
"""

from typing import NamedTuple

import numpy as np

from quickwood.backends.cpu.bins.column_matrix import ROUTING_BLOCK_ROWS
from quickwood.jit.compiler import CompactFunction, NativeFunction, inline_function
from quickwood.jit.cross_lane import permute, permute_pair, transpose, unpack
from quickwood.jit.intrinsics import has_cpu_feature
from quickwood.jit.spans import Float64Span, Int64Span, UInt8Span, allocate_aligned, round_up
from quickwood.jit.structs import Struct
from quickwood.jit.vectors import Vector, load, reinterpret, store, where

TREES_PER_BATCH = 8
ROWS_PER_WORD = 64
_VECTOR_LEAF_LANES = 8
_VALUE_BYTES = 8
# For `add_values_by_shuffle`, values are stored in chunks whose plane k holds byte k of each.
_LEAVES_PER_CHUNK = 64
_CHUNK_BYTES = _LEAVES_PER_CHUNK * _VALUE_BYTES


class LeafAccumulator(Struct):
    """One thread's running sums for a block of rows, and the batch of trees to add to them."""

    # Shape (group_count, leaf_count, lane_count). The first leaves are zeros, which the unused
    # slots of a batch refer to.
    values: Float64Span
    value_bytes: UInt8Span  # a view of `values`
    group_count: int  # output groups per tree
    lane_count: int
    sums: Float64Span  # (output groups of the model, ROUTING_BLOCK_ROWS, lane_count)
    first_leaves: Int64Span  # in `values`, for each tree of the batch
    leaf_counts: Int64Span  # for each tree of the batch: the leaves that its rows can be in
    leaf_indices: UInt8Span  # (TREES_PER_BATCH, ROUTING_BLOCK_ROWS)

    def __init__(self, values: np.ndarray, output_count: int) -> None:
        group_count, _, lane_count = values.shape
        padded_output_count = round_up(output_count, lane_count)
        super().__init__(
            values=values,
            value_bytes=values.view(np.uint8),
            group_count=group_count,
            lane_count=lane_count,
            sums=allocate_aligned(padded_output_count * ROUTING_BLOCK_ROWS, np.float64),
            first_leaves=allocate_aligned(TREES_PER_BATCH, np.int64),
            leaf_counts=allocate_aligned(TREES_PER_BATCH, np.int64),
            leaf_indices=allocate_aligned(TREES_PER_BATCH * ROUTING_BLOCK_ROWS, np.uint8),
        )


@inline_function
def get_output_sums(accumulator: LeafAccumulator, output: int) -> Float64Span:
    """Return the sums of `output`. Consecutive rows are `lane_count` elements apart."""
    lane_count = accumulator.lane_count
    group_offset = output // lane_count * lane_count * ROUTING_BLOCK_ROWS
    return accumulator.sums[group_offset + output % lane_count :]


def _create_load_kernel(lane_count: int) -> NativeFunction:
    """Return the portable kernel, which loads `lane_count` values per row and tree."""

    def add_values_by_load(
        accumulator: LeafAccumulator, tree_count: int, first_group: int, row_count: int
    ) -> None:
        leaf_indices, first_leaves = accumulator.leaf_indices, accumulator.first_leaves
        for unused_slot in range(tree_count, TREES_PER_BATCH):
            first_leaves[unused_slot] = 0
        group_size = len(accumulator.values) // accumulator.group_count
        for group in range(accumulator.group_count):
            values = accumulator.values[group * group_size :]
            sums = accumulator.sums[(first_group + group) * ROUTING_BLOCK_ROWS * lane_count :]
            # A tuple stays in registers, whereas the span would be reloaded after every store.
            offsets = (
                first_leaves[0],
                first_leaves[1],
                first_leaves[2],
                first_leaves[3],
                first_leaves[4],
                first_leaves[5],
                first_leaves[6],
                first_leaves[7],
            )
            for row in range(row_count):
                row_sums = load(sums, row * lane_count, lane_count)
                for tree in range(TREES_PER_BATCH):
                    leaf = leaf_indices[tree * ROUTING_BLOCK_ROWS + row]
                    tree_values = values[offsets[tree] * lane_count :]
                    row_sums += load(tree_values, leaf * lane_count, lane_count)
                store(sums, row * lane_count, row_sums)

    return NativeFunction(add_values_by_load, variant=f"_{lane_count}")


_ADD_SCALAR_VALUES = _create_load_kernel(1)
_ADD_VECTOR_VALUES = _create_load_kernel(_VECTOR_LEAF_LANES)


@inline_function
def _look_up_plane(plane: UInt8Span, leaves: Vector, chunk_count: int) -> Vector:
    """Return the byte of `plane` for each of `leaves`, which are in `chunk_count` chunks."""
    first_chunk = load(plane, 0, _LEAVES_PER_CHUNK)
    if chunk_count == 1:
        return permute(first_chunk, leaves)
    result = permute_pair(first_chunk, load(plane, _CHUNK_BYTES, _LEAVES_PER_CHUNK), leaves)
    if chunk_count == 2:
        return result
    # Each instruction overwrites the indices that it has used, so no blend is needed.
    is_done = leaves < 2 * _LEAVES_PER_CHUNK
    result = where(is_done, result, leaves)
    third_chunk = load(plane, 2 * _CHUNK_BYTES, _LEAVES_PER_CHUNK)
    fourth_chunk = load(plane, 3 * _CHUNK_BYTES, _LEAVES_PER_CHUNK)
    return where(is_done, result, permute_pair(third_chunk, fourth_chunk, result))


@inline_function
def _look_up_uint16(planes: UInt8Span, leaves: Vector, chunk_count: int) -> Vector:
    """Combine the bytes at `leaves` in the first two byte planes."""
    low = _look_up_plane(planes, leaves, chunk_count)
    high = _look_up_plane(planes[_LEAVES_PER_CHUNK:], leaves, chunk_count)
    return reinterpret(unpack(low, high), np.uint16)


@inline_function
def _look_up_uint32(planes: UInt8Span, leaves: Vector, chunk_count: int) -> Vector:
    """Combine the bytes at `leaves` in the first four byte planes."""
    low = _look_up_uint16(planes, leaves, chunk_count)
    high = _look_up_uint16(planes[2 * _LEAVES_PER_CHUNK :], leaves, chunk_count)
    return reinterpret(unpack(low, high), np.uint32)


@inline_function
def _look_up_float64(planes: UInt8Span, leaves: Vector, chunk_count: int) -> Vector:
    low = _look_up_uint32(planes, leaves, chunk_count)
    high = _look_up_uint32(planes[4 * _LEAVES_PER_CHUNK :], leaves, chunk_count)
    return reinterpret(unpack(low, high), np.float64)


@CompactFunction
def add_values_by_shuffle(
    accumulator: LeafAccumulator, tree_count: int, output: int, row_count: int
) -> None:
    """The AVX-512 VBMI kernel: look up each byte of a scalar value for 64 rows at once."""
    sums = accumulator.sums[output * ROUTING_BLOCK_ROWS :]
    value_bytes, leaf_indices = accumulator.value_bytes, accumulator.leaf_indices
    first_leaves, leaf_counts = accumulator.first_leaves, accumulator.leaf_counts
    for row in range(0, row_count, ROWS_PER_WORD):
        row_sums = load(sums, row, ROWS_PER_WORD)
        for tree in range(tree_count):
            planes = value_bytes[_VALUE_BYTES * first_leaves[tree] :]
            leaves = load(leaf_indices, tree * ROUTING_BLOCK_ROWS + row, ROWS_PER_WORD)
            # Three rounds of `unpack` undo this permutation of the rows.
            leaves = reinterpret(transpose(reinterpret(leaves, np.uint16), 8), np.uint8)
            if leaf_counts[tree] <= _LEAVES_PER_CHUNK:
                row_sums += _look_up_float64(planes, leaves, 1)
            elif leaf_counts[tree] <= 2 * _LEAVES_PER_CHUNK:
                row_sums += _look_up_float64(planes, leaves, 2)
            else:
                row_sums += _look_up_float64(planes, leaves, 4)
        store(sums, row, row_sums)


class LeafValueTable(NamedTuple):
    """Leaf values in the layout that the kernel `add_values` reads."""

    values: np.ndarray
    add_values: NativeFunction


def _uses_shuffles(values_per_leaf: int) -> bool:
    return values_per_leaf == 1 and has_cpu_feature("avx512vbmi")


def get_leaf_alignment(values_per_leaf: int) -> int:
    """Return the number of which the position of each tree's first leaf must be a multiple."""
    return _LEAVES_PER_CHUNK if _uses_shuffles(values_per_leaf) else 1


def build_value_table(
    values: np.ndarray, leaf_positions: np.ndarray, position_count: int
) -> LeafValueTable:
    """Store `values[i]` at `leaf_positions[i]`, and select the fastest kernel for this CPU."""
    values_per_leaf = values.shape[1]
    lane_count = 1 if values_per_leaf == 1 else _VECTOR_LEAF_LANES
    leaf_count = position_count + _LEAVES_PER_CHUNK  # a tree of three chunks is read as four
    table = allocate_aligned(round_up(values_per_leaf, lane_count) * leaf_count, np.float64)
    table = table.reshape(-1, leaf_count, lane_count)
    for group, group_table in enumerate(table):
        group_values = values[:, group * lane_count : (group + 1) * lane_count]
        group_table[leaf_positions, : group_values.shape[1]] = group_values
    if not _uses_shuffles(values_per_leaf):
        return LeafValueTable(table, _ADD_VECTOR_VALUES if lane_count > 1 else _ADD_SCALAR_VALUES)
    chunks = table.view(np.uint8).reshape(-1, _LEAVES_PER_CHUNK, _VALUE_BYTES)
    chunks.reshape(-1)[:] = chunks.transpose(0, 2, 1).ravel()
    return LeafValueTable(table, add_values_by_shuffle)
