"""Separate trees for out-of-distribution rows, selected by a root split.

A segment is such a set of rows: those after the training period, or those of unseen entities. Its
trees are fitted on all training rows, but with its own validation folds and encoding order.
"""

from dataclasses import dataclass, replace

import numpy as np

from quickwood.boosting import Booster
from quickwood.estimators.root_split import RootSplit
from quickwood.features import TrainingFeatures
from quickwood.tree.ensemble import TreeEnsemble


@dataclass(frozen=True)
class Segment:
    """The rows that pass `root_split`, and how to train and validate their trees.

    `name` is the prefix of the segment's key in `settings_`.
    """

    name: str
    root_split: RootSplit
    features: TrainingFeatures
    holdouts: list[np.ndarray]


def join_boosters(
    default_booster: Booster, segment_booster: Booster, root_split: RootSplit, *, pair_trees: bool
) -> Booster:
    """Return a booster that is `segment_booster` on rows that pass `root_split`, else the default.

    With `pair_trees`, round i of both boosters becomes one round, so the number of rounds is the
    larger of the two. Otherwise every tree gets its own root, whose other child has the value 0;
    prediction skips such a tree for rows of the other side, which is faster.
    """
    default_trees = default_booster.trees
    segment_trees = _add_to_first_round(
        segment_booster, segment_booster.base_score - default_booster.base_score
    )
    if pair_trees:
        longer_trees = max(default_trees, segment_trees, key=len)
        trees = _join_trees(
            _pad_trees(default_trees, longer_trees),
            _pad_trees(segment_trees, longer_trees),
            root_split,
        )
        return replace(default_booster, trees=trees)
    default_part = exclude_rows(default_trees, root_split)
    segment_part = _join_trees(_create_zero_trees(segment_trees), segment_trees, root_split)
    zero_base_score = np.zeros_like(default_booster.base_score)
    return Booster.interleave_boosters(
        [
            replace(default_booster, trees=default_part),
            replace(default_booster, trees=segment_part, base_score=zero_base_score),
        ]
    )


def exclude_rows(trees: TreeEnsemble, root_split: RootSplit) -> TreeEnsemble:
    """Return `trees` under a new root, so that they predict 0 for rows that pass `root_split`."""
    return _join_trees(trees, _create_zero_trees(trees), root_split)


def _add_to_first_round(booster: Booster, margins: np.ndarray) -> TreeEnsemble:
    """Return the trees of `booster`, with `margins` added to every leaf of the first round."""
    trees = booster.trees
    values = trees.values.copy()
    for tree_index, first_output in enumerate(trees.first_output[: booster.trees_per_round]):
        leaves = slice(*trees.leaf_offsets[tree_index : tree_index + 2])
        values[leaves] += margins[first_output : first_output + trees.values_per_leaf]
    return replace(trees, values=values)


def _create_zero_trees(trees: TreeEnsemble, first_tree: int = 0) -> TreeEnsemble:
    """Return a single-leaf tree of value 0 for each of `trees` from index `first_tree`.

    Each leaf's row count is the total row count of the corresponding tree.
    """
    first_output = trees.first_output[first_tree:]
    return TreeEnsemble(
        split_counts=np.zeros(len(first_output), np.int32),
        first_output=first_output,
        leaf=trees.leaf[:0],
        feature=trees.feature[:0],
        threshold=trees.threshold[:0],
        missing_right=trees.missing_right[:0],
        gain=trees.gain[:0],
        category_sets=trees.category_sets[:0],
        values=np.zeros((len(first_output), trees.values_per_leaf)),
        leaf_row_counts=np.add.reduceat(trees.leaf_row_counts, trees.leaf_offsets[first_tree:-1]),
    )


def _pad_trees(trees: TreeEnsemble, longer_trees: TreeEnsemble) -> TreeEnsemble:
    """Append zero-valued trees to `trees` up to the length of `longer_trees`."""
    return TreeEnsemble.from_ensembles([trees, _create_zero_trees(longer_trees, len(trees))])


def _join_trees(
    default_trees: TreeEnsemble, segment_trees: TreeEnsemble, root_split: RootSplit
) -> TreeEnsemble:
    """Join tree i of `default_trees` and tree i of `segment_trees` under the node `root_split`.

    The leaves of `segment_trees` get `leaf_row_counts` of 0, since no training row satisfies
    `root_split`.
    """
    unreached_trees = replace(
        segment_trees,
        leaf_row_counts=np.zeros_like(segment_trees.leaf_row_counts),
        leaf_fit_counts=segment_trees.leaf_row_counts,
    )
    left, right = default_trees, unreached_trees
    if not root_split.selects_right:
        left, right = right, left
    tree_indices = np.arange(len(left))
    children = TreeEnsemble.from_ensembles([left, right])
    children = children.reorder_trees(np.add.outer(tree_indices, [0, len(left)]).ravel())

    # The root creates leaves 0 and 1, which replace leaf 0 of each child. The other leaves of the
    # left child follow them, and then those of the right child.
    first_leaves = np.tile([0, 1], len(left))
    leaf_shifts = np.column_stack([np.ones(len(left), int), 1 + left.split_counts]).ravel()
    split_leaves = np.where(
        children.leaf > 0,
        children.leaf + np.repeat(leaf_shifts, children.split_counts),
        np.repeat(first_leaves, children.split_counts),
    )
    right_first_leaves = children.leaf_offsets[1::2]
    leaf_positions = np.arange(len(children.values), dtype=np.float64)
    leaf_positions[right_first_leaves] = children.leaf_offsets[:-1:2] + 0.5
    leaf_order = np.argsort(leaf_positions)
    root_indices = children.split_offsets[:-1:2]
    return TreeEnsemble(
        split_counts=left.split_counts + right.split_counts + 1,
        first_output=left.first_output,
        leaf=np.insert(split_leaves.astype(np.int32), root_indices, 0),
        feature=np.insert(children.feature, root_indices, root_split.feature_index),
        threshold=np.insert(children.threshold, root_indices, root_split.threshold),
        missing_right=np.insert(children.missing_right, root_indices, False),
        gain=np.insert(children.gain, root_indices, 0),
        category_sets=children.category_sets,
        values=children.values[leaf_order],
        leaf_row_counts=children.leaf_row_counts[leaf_order],
        leaf_fit_counts=children.get_fit_counts()[leaf_order],
    )
