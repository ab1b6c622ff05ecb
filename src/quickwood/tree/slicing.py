"""Large trees as sums of small trees, for predictors that limit the number of leaves.

A slice of a tree keeps a range of its leaves, in left-to-right order, and the paths to them. Each
other subtree becomes one leaf of value 0, so a tree's slices add up to it without rounding.
"""

import numpy as np

from quickwood.core.ragged import compute_offsets, compute_row_indices
from quickwood.tree.ensemble import TreeEnsemble
from quickwood.tree.topology import TreeTopology


def slice_trees(ensemble: TreeEnsemble, max_leaf_count: int) -> TreeEnsemble | None:
    """Return trees of at most `max_leaf_count` leaves that give the same margins.

    Return None if the paths of a tree would take over half of those leaves. The row counts of the
    result are 0, so it serves only for prediction.
    """
    offsets, leaf_counts = ensemble.split_offsets, ensemble.split_counts + 1
    split_trees = compute_row_indices(offsets)
    # With one row in each leaf, the row count of a split is its number of leaves.
    nodes = TreeTopology.from_splits(ensemble.leaf, offsets, np.ones(len(ensemble.values))).nodes
    depths = np.zeros(len(ensemble), np.int32)
    np.maximum.at(depths, split_trees, nodes["depth"] + 1)
    # Each of the two paths that bound a slice adds at most one zero leaf per level.
    widths = np.where(leaf_counts > max_leaf_count, max_leaf_count - 2 * depths, max_leaf_count)
    if 2 * widths.min() < max_leaf_count:
        return None
    slice_offsets = compute_offsets(-(-leaf_counts // widths))
    slice_count = slice_offsets[-1]

    first_leaves = ensemble.leaf_offsets[split_trees]
    left_leaves, right_leaves = (
        first_leaves + ensemble.leaf,
        np.arange(len(nodes)) + split_trees + 1,
    )
    ranks = _rank_leaves(nodes, left_leaves, right_leaves, len(ensemble.values))
    leaf_trees = compute_row_indices(ensemble.leaf_offsets)
    leaf_slices = slice_offsets[leaf_trees] + ranks // widths[leaf_trees]

    # A split is copied to every slice that has one of its leaves.
    first_slices = leaf_slices[left_leaves]
    last_ranks = ranks[left_leaves] + nodes["row_count"].astype(np.int64) - 1
    last_slices = slice_offsets[split_trees] + last_ranks // widths[split_trees]
    copy_offsets = compute_offsets(last_slices - first_slices + 1)
    first_copies = copy_offsets[:-1] - first_slices  # plus a slice, the index of its copy
    sources = compute_row_indices(copy_offsets)
    slices = np.arange(len(sources)) - first_copies[sources]
    order = np.argsort(slices, kind="stable")
    sources, slices = sources[order], slices[order]
    split_counts = np.bincount(slices, minlength=slice_count)
    new_offsets = compute_offsets(split_counts)

    # Leaf i + 1 is created by split i, which is on the path to it and so in the same slices.
    created_leaves = np.empty(len(sources), np.int32)
    created_leaves[order] = np.arange(len(sources)) - new_offsets[slices] + 1
    old_leaves = ensemble.leaf[sources]
    creators = offsets[split_trees[sources]] + old_leaves - 1
    creator_copies = np.where(old_leaves > 0, first_copies[creators] + slices, 0)

    source_trees = compute_row_indices(slice_offsets)
    leaves = np.insert(right_leaves[sources], new_offsets[:-1], ensemble.leaf_offsets[source_trees])
    is_in_slice = leaf_slices[leaves] == np.arange(slice_count).repeat(split_counts + 1)
    set_indices = ensemble.compute_category_set_indices()[sources]
    return TreeEnsemble(
        split_counts=split_counts.astype(np.int32),
        first_output=ensemble.first_output[source_trees],
        leaf=np.where(old_leaves > 0, created_leaves[creator_copies], 0),
        feature=ensemble.feature[sources],
        threshold=ensemble.threshold[sources],
        missing_right=ensemble.missing_right[sources],
        gain=ensemble.gain[sources],
        category_sets=ensemble.category_sets[set_indices[set_indices >= 0]],
        values=np.where(is_in_slice[:, None], ensemble.values[leaves], 0.0),
        leaf_row_counts=np.zeros(len(leaves), np.int64),
    )


def _rank_leaves(
    nodes: np.ndarray, left_leaves: np.ndarray, right_leaves: np.ndarray, leaf_count: int
) -> np.ndarray:
    """Return each leaf's position in its tree from left to right.

    `left_leaves` and `right_leaves` are the leftmost leaves of each split's two sides.
    """
    left_counts = np.rint(nodes["row_count"] * (1 - nodes["right_fraction"])).astype(np.int64)
    ranks = np.zeros(leaf_count, np.int64)
    depths = nodes["depth"].copy()
    for depth in range(depths.max(initial=0) + 1):
        splits = np.flatnonzero(depths == depth)
        ranks[right_leaves[splits]] = ranks[left_leaves[splits]] + left_counts[splits]
    return ranks
