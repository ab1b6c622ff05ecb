"""Child links, parents, depths and row counts, derived from the order of a tree's splits.

A tree is stored as its splits in creation order. It starts as leaf 0, and split i moves the
right-going rows of one leaf into the new leaf i + 1. A child link is the index of a split within
its tree, or `~leaf` (a negative number) for a leaf.
"""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np

from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.spans import Float64Span, Int32Span, Int64Span, RecordSpan
from quickwood.jit.structs import Struct, create_record_dtype

NO_PARENT = -1

NODE_DTYPE = create_record_dtype(
    row_count="f8",  # training rows that reached the split
    right_fraction="f8",  # of those rows; 0.5 if there were none
    leaf="i4",  # the leaf that was split
    left="i4",
    right="i4",
    parent="i4",
    depth="i4",  # 0 at the root
)
type NodeSpan = Annotated[RecordSpan, NODE_DTYPE]


@dataclass(frozen=True, eq=False)
class TreeTopology:
    """The structure of every tree in an ensemble.

    Attributes
    ----------
    nodes : ndarray of shape (split_count,)
        One `NODE_DTYPE` record per split. Links are relative to the split's tree.
    split_offsets : ndarray of shape (tree_count + 1,)
        Tree t has `nodes[split_offsets[t]:split_offsets[t + 1]]`.
    """

    nodes: np.ndarray
    split_offsets: np.ndarray

    @classmethod
    def from_splits(
        cls, split_leaves: np.ndarray, split_offsets: np.ndarray, leaf_row_counts: np.ndarray
    ) -> Self:
        """Link the trees whose split i divides leaf `split_leaves[i]`."""
        nodes = np.zeros(len(split_leaves), NODE_DTYPE)
        nodes["leaf"] = split_leaves
        job = _TopologyJob(
            nodes=nodes,
            split_offsets=split_offsets,
            row_counts=leaf_row_counts.astype(np.float64),
            node_of_leaf=np.empty(np.diff(split_offsets).max(initial=0) + 1, np.int32),
        )
        _fill_nodes.call(job.address)
        return cls(nodes, split_offsets)

    def compute_child_ids(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each split's left and right child as non-negative node ids.

        Within a tree, the ids number the splits first and then the leaves.
        """
        split_counts = np.diff(self.split_offsets)
        first_leaf_ids = np.repeat(split_counts, split_counts)
        left, right = self.nodes["left"], self.nodes["right"]
        return (
            np.where(left < 0, first_leaf_ids + ~left, left),
            np.where(right < 0, first_leaf_ids + ~right, right),
        )


@inline_function
def link_children(splits: NodeSpan, node_of_leaf: Int32Span) -> None:
    """Set `left` and `right` of one tree's `splits`, by undoing them from last to first.

    `splits` can be any records with the fields `leaf`, `left` and `right`. `node_of_leaf` is
    scratch space with one element per leaf.
    """
    for leaf in range(len(splits) + 1):
        node_of_leaf[leaf] = ~leaf
    for index in range(len(splits) - 1, -1, -1):
        split = splits[index]
        split.left = node_of_leaf[split.leaf]
        split.right = node_of_leaf[index + 1]
        node_of_leaf[split.leaf] = index


class _TopologyJob(Struct):
    """The arguments of `_fill_nodes`."""

    nodes: NodeSpan
    split_offsets: Int64Span
    row_counts: Float64Span  # per leaf; overwritten
    node_of_leaf: Int32Span


@NativeFunction
def _fill_nodes(job: _TopologyJob) -> None:
    """Compute all other fields of `job.nodes` from `leaf` and the row counts of the leaves."""
    for tree in range(len(job.split_offsets) - 1):
        first_split = job.split_offsets[tree]
        nodes = job.nodes[first_split : job.split_offsets[tree + 1]]
        row_counts = job.row_counts[first_split + tree :]
        link_children(nodes, job.node_of_leaf)
        for index in range(len(nodes) - 1, -1, -1):
            node = nodes[index]
            right_count = row_counts[index + 1]
            row_counts[node.leaf] += right_count
            node.row_count = row_counts[node.leaf]
            node.right_fraction = right_count / node.row_count if node.row_count else 0.5
            node.parent = NO_PARENT
        for index in range(len(nodes)):  # a parent precedes its children
            node = nodes[index]
            for child in (node.left, node.right):
                if child >= 0:
                    nodes[child].parent = index
                    nodes[child].depth = node.depth + 1
