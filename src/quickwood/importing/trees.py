"""Conversion of source trees, given by child links, to splits in creation order."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data import prefix_errors
from quickwood.data.raw_column import MAX_EXACT_INTEGER
from quickwood.importing.source_model import LEAF, SourceTree
from quickwood.tree.buffer import CATEGORY_SET_BYTES
from quickwood.tree.ensemble import TreeEnsemble

MAX_DEPTH = 2048  # SHAP values take time and memory that are quadratic in the depth
_COVER_RESOLUTION = 2.0**44  # fractional covers become integers that sum to this in each tree


@dataclass(frozen=True)
class OrderedTrees:
    """Trees whose splits still test input columns and source codes.

    Attributes
    ----------
    ensemble : TreeEnsemble
        Its `feature` holds column indices, and its `category_sets` are empty.
    category_sets : list of ndarray
        For each categorical split, the source codes that go right.
    is_masked : ndarray of shape (split_count,)
        See `SourceTree`.
    """

    ensemble: TreeEnsemble
    category_sets: list[np.ndarray]
    is_masked: np.ndarray


class _NodeOrder(NamedTuple):
    """The reachable nodes of one tree."""

    split_nodes: list[int]  # breadth first
    split_leaves: list[int]  # the leaf that each split divides
    leaf_nodes: list[int]


def order_trees(trees: list[SourceTree], column_count: int) -> OrderedTrees:
    """Validate `trees`, and drop their unreachable nodes."""
    if not trees:
        raise InputError("the model has no trees")
    ensembles, category_sets, masks = [], [], []
    for index, tree in enumerate(trees):
        with prefix_errors(f"tree {index}"):
            order = _order_nodes(tree)
            ensembles.append(_convert_tree(tree, order, column_count))
        sets = tree.category_sets
        category_sets += [sets[node] for node in order.split_nodes if node in sets]
        is_masked = np.zeros(len(tree.left), bool) if tree.is_masked is None else tree.is_masked
        masks.append(is_masked[order.split_nodes])
    return OrderedTrees(
        TreeEnsemble.from_ensembles(ensembles), category_sets, np.concatenate(masks)
    )


def _order_nodes(tree: SourceTree) -> _NodeOrder:
    """Traverse `tree`. Raise `InputError` if a link is out of range or a node has two parents."""
    left, right = tree.left.tolist(), tree.right.tolist()
    node_count = len(left)
    if not node_count:
        raise InputError("it has no nodes")
    is_visited = bytearray(node_count)
    order = _NodeOrder([], [], [0])
    queue = [(0, 0, 0)]
    for node, leaf, depth in queue:
        if not 0 <= node < node_count:
            raise InputError(f"a child index must be from 0 to {node_count - 1}, got {node}")
        if is_visited[node]:
            raise InputError(f"node {node} has two parents, or is in a cycle")
        is_visited[node] = True
        if left[node] == LEAF:
            order.leaf_nodes[leaf] = node
            continue
        if depth == MAX_DEPTH:
            raise InputError(f"its depth exceeds the limit of {MAX_DEPTH:,}")
        queue += (left[node], leaf, depth + 1), (right[node], len(order.leaf_nodes), depth + 1)
        order.split_nodes.append(node)
        order.split_leaves.append(leaf)
        order.leaf_nodes.append(LEAF)
    return order


def _convert_tree(tree: SourceTree, order: _NodeOrder, column_count: int) -> TreeEnsemble:
    splits, leaves = np.array(order.split_nodes, np.intp), np.array(order.leaf_nodes)
    columns, values, cover = tree.column[splits], tree.values[leaves], tree.cover[leaves]
    if len(invalid_columns := columns[(columns < 0) | (columns >= column_count)]):
        raise InputError(
            f"a split's feature must be from 0 to {column_count - 1}, got {invalid_columns[0]}"
        )
    is_categorical = np.zeros(len(tree.left), bool)
    is_categorical[list(tree.category_sets)] = True
    if np.isnan(tree.threshold[splits][~is_categorical[splits]]).any():
        raise InputError("a threshold is NaN")
    if not np.isfinite(cover.sum()):
        raise InputError(f"the leaf weights must be finite, got a sum of {cover.sum()}")
    cover = cover.clip(min=0)  # a hessian sum can be slightly negative
    gain = _estimate_gains(order, values, cover) if tree.gain is None else tree.gain[splits]
    has_row_counts = (cover == np.floor(cover)).all() and cover.sum() < MAX_EXACT_INTEGER
    # Without row counts, the branch fractions of SHAP come from `leaf_fit_counts`.
    fit_counts = None if has_row_counts else np.ceil(cover / cover.sum() * _COVER_RESOLUTION)
    return TreeEnsemble(
        split_counts=np.array([len(splits)], np.int32),
        first_output=np.array([tree.first_output], np.int32),
        leaf=np.array(order.split_leaves, np.int32),
        feature=columns.astype(np.int32),
        threshold=np.where(is_categorical, np.nan, tree.threshold)[splits],
        missing_right=tree.missing_right[splits],
        gain=np.nan_to_num(gain.astype(np.float32)).clip(min=0),
        category_sets=np.zeros((0, CATEGORY_SET_BYTES), np.uint8),
        values=values,
        leaf_row_counts=(cover * has_row_counts).astype(np.int64),
        leaf_fit_counts=None if fit_counts is None else fit_counts.astype(np.int64),
    )


def _estimate_gains(order: _NodeOrder, values: np.ndarray, cover: np.ndarray) -> np.ndarray:
    """Return the weighted variance of the leaf values that each split explains."""
    # In left-to-right order, the leaves on either side of a split are a contiguous range.
    split_count = len(order.split_leaves)
    sizes, side_sizes = [1] * (split_count + 1), []
    for split in reversed(range(split_count)):
        leaf = order.split_leaves[split]
        side_sizes.append((sizes[leaf], sizes[split + 1]))
        sizes[leaf] += sizes[split + 1]
    side_sizes.reverse()
    positions = [0]
    for leaf, (left_size, _) in zip(order.split_leaves, side_sizes, strict=True):
        positions.append(positions[leaf] + left_size)
    sums = np.zeros((split_count + 2, values.shape[1] + 1))
    sums[np.array(positions) + 1] = np.column_stack([cover, values * cover[:, None]])
    sums = sums.cumsum(axis=0)
    middles = np.array(positions[1:], np.intp)
    left_sizes, right_sizes = np.array(side_sizes, np.intp).reshape(-1, 2).T
    left = sums[middles] - sums[middles - left_sizes]
    right = sums[middles + right_sizes] - sums[middles]
    differences = left[:, 1:] / left[:, :1] - right[:, 1:] / right[:, :1]
    weights = left[:, 0] * right[:, 0] / (left[:, 0] + right[:, 0])
    return weights * np.square(differences).sum(axis=1)
