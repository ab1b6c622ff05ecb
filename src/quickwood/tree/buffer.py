"""Trees with splits on bin indices, in the form that compiled code reads and writes.

`quickwood.tree.topology` describes how the order of splits encodes a tree.
"""

from typing import Annotated, Self

import numpy as np

from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.spans import Float64Span, Int32Span, Int64Span, RecordSpan, UInt8Span
from quickwood.jit.structs import Struct, create_record_dtype
from quickwood.jit.vectors import broadcast, load, store, where
from quickwood.tree.topology import link_children

CATEGORY_SET_BYTES = 32  # a bitset with one bit per bin, set if the bin goes right
_BINS_PER_VECTOR = 128
_MIN_TREE_CAPACITY = 128

SPLIT_DTYPE = create_record_dtype(
    leaf="i4",  # the leaf that was split
    column="i4",
    # A bin goes right if (bin - missing_shift) mod 256 > threshold_bin. Missing values are in
    # bin 0, so a shift of 1 sends them right and a shift of 0 sends them left.
    threshold_bin="i2",
    missing_shift="i2",
    category_set="i4",  # index of the bitset; negative for a numerical split
    left="i4",  # the child split, or ~leaf
    right="i4",
    gain="f4",
)
TREE_DTYPE = create_record_dtype(
    first_split="i8",
    split_count="i8",
    first_output="i4",
    is_symmetric="i2",
    has_category_sets="i2",
)
type SplitSpan = Annotated[RecordSpan, SPLIT_DTYPE]
type TreeSpan = Annotated[RecordSpan, TREE_DTYPE]
type SplitRecord = np.record


class TreeBuffer(Struct):
    """Growable storage for trees.

    The leaves of tree t start at index `first_split + t`. Each leaf has `values_per_leaf` values,
    for consecutive outputs from the tree's `first_output`.
    """

    tree_count: int
    values_per_leaf: int
    split_count: int
    set_count: int
    trees: TreeSpan
    splits: SplitSpan
    category_sets: UInt8Span
    values: Float64Span
    leaf_row_counts: Int64Span

    @classmethod
    def create_empty(cls, values_per_leaf: int) -> Self:
        """Return a buffer without trees or capacity."""
        return cls(
            values_per_leaf=values_per_leaf,
            trees=np.empty(0, TREE_DTYPE),
            splits=np.empty(0, SPLIT_DTYPE),
            category_sets=np.empty(0, np.uint8),
            values=np.empty(0),
            leaf_row_counts=np.empty(0, np.int64),
        )

    def reserve_tree(self, max_leaves: int, has_category_sets: bool) -> None:
        """Ensure capacity for one more tree. Reallocation invalidates existing views."""
        leaf_count = self.split_count + self.tree_count + max_leaves
        if leaf_count > len(self.leaf_row_counts):
            capacity = 2 * leaf_count
            self.splits = _grow_array(self.splits, capacity)
            self.leaf_row_counts = _grow_array(self.leaf_row_counts, capacity)
            self.values = _grow_array(self.values, capacity * self.values_per_leaf)
        if self.tree_count == len(self.trees):
            self.trees = _grow_array(self.trees, 2 * self.tree_count + _MIN_TREE_CAPACITY)
        if has_category_sets:
            byte_count = (self.set_count + max_leaves) * CATEGORY_SET_BYTES
            if byte_count > len(self.category_sets):
                self.category_sets = _grow_array(self.category_sets, 2 * byte_count)

    def get_leaf_slice(self, tree: int) -> slice:
        """Return the range of the leaves of `tree` in the per-leaf arrays."""
        first_split, split_count, *_ = self.trees[tree].item()
        first_leaf = first_split + tree
        return slice(first_leaf, first_leaf + split_count + 1)

    def get_leaf_values(self, tree: int) -> np.ndarray:
        """Return a view of the values of `tree`, of shape (leaf_count, values_per_leaf)."""
        return self.values.reshape(-1, self.values_per_leaf)[self.get_leaf_slice(tree)]


def _grow_array(array: np.ndarray, size: int) -> np.ndarray:
    """Return a copy of `array`, padded with zeros to `size` elements."""
    padded = np.zeros(size, array.dtype)
    padded[: len(array)] = array
    return padded


@inline_function
def get_tree_values(buffer: TreeBuffer, tree: int) -> Float64Span:
    """Return the leaf values from the first leaf of `tree` onward."""
    return buffer.values[(buffer.trees[tree].first_split + tree) * buffer.values_per_leaf :]


@inline_function
def is_right_bin(
    threshold_bin: int,
    missing_shift: int,
    category_set: int,
    category_sets: UInt8Span,
    bin_index: int,
) -> int:
    """Return 1 if the split with these `SPLIT_DTYPE` fields sends `bin_index` right, else 0."""
    if category_set >= 0:
        byte = category_sets[category_set * CATEGORY_SET_BYTES + (bin_index >> 3)]
        return byte >> (bin_index & 7) & 1
    return int((bin_index - missing_shift) & 255 > threshold_bin)


@inline_function
def mark_right_bins(
    category_sets: UInt8Span, category_set: int, bins: UInt8Span, row_count: int, flags: UInt8Span
) -> None:
    """Set `flags` to 1 where `bins` is in the bitset `category_set`, and to 0 elsewhere.

    Both spans must be padded to a multiple of `_BINS_PER_VECTOR` elements.
    """
    bitset = category_sets[category_set * CATEGORY_SET_BYTES :]
    # Most features have few categories, so skip the trailing bytes that have all bits set.
    byte_count = CATEGORY_SET_BYTES
    while byte_count and bitset[byte_count - 1] == 255:
        byte_count -= 1
    for row in range(0, row_count, _BINS_PER_VECTOR):
        row_bins = load(bins, row, _BINS_PER_VECTOR)
        row_bytes = broadcast(255, np.uint8, _BINS_PER_VECTOR)
        for byte_index in range(byte_count):
            row_bytes = where(row_bins >> 3 == byte_index, bitset[byte_index], row_bytes)
        store(flags, row, (row_bytes >> (row_bins & 7)) & 1)


@inline_function
def link_tree(buffer: TreeBuffer, tree_index: int, node_of_leaf: Int32Span) -> None:
    """Set a tree's child links, `has_category_sets` and `is_symmetric`.

    A tree is symmetric if it is complete and all splits of a level are the same numerical split.
    `node_of_leaf` is scratch space with one element per leaf.
    """
    tree = buffer.trees[tree_index]
    split_count = tree.split_count
    splits = buffer.splits[tree.first_split :][:split_count]
    link_children(splits, node_of_leaf)

    is_symmetric = split_count & (split_count + 1) == 0
    has_category_sets = False
    level_start = 0
    for node in range(split_count):
        if node > 2 * level_start:
            level_start = node
        split, level_split = splits[node], splits[level_start]
        has_category_sets |= split.category_set >= 0
        is_symmetric &= (
            (split.column == level_split.column)
            & (split.threshold_bin == level_split.threshold_bin)
            & (split.missing_shift == level_split.missing_shift)
            & (split.leaf == node - level_start)
        )
    tree.has_category_sets = has_category_sets
    tree.is_symmetric = is_symmetric and not has_category_sets


class TreeLinkJob(Struct):
    """The arguments of `link_trees`."""

    buffer: TreeBuffer
    node_of_leaf: Int32Span


@NativeFunction
def link_trees(job: TreeLinkJob, first_tree: int, end_tree: int) -> None:
    """Apply `link_tree` to the trees in [first_tree, end_tree)."""
    for tree in range(first_tree, end_tree):
        link_tree(job.buffer, tree, job.node_of_leaf)
