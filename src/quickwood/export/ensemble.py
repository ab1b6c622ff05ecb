"""A tree ensemble as an ONNX `TreeEnsembleRegressor`, with float64 thresholds and leaf values."""

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.ragged import compute_row_indices
from quickwood.export.graph import GraphBuilder, TensorName
from quickwood.tree.ensemble import TreeEnsemble

_MODE_NAMES = np.array([b"LEAF", b"BRANCH_LT", b"BRANCH_EQ"], object)
_LEAF, _BRANCH_LT, _BRANCH_EQ = range(3)
_UNUSED_CATEGORY_CODE = -1
_MAX_FILE_BYTES = 2**31  # the message size limit of Protocol Buffers
_MAX_BYTES_PER_NODE = 48
_MAX_BYTES_PER_LEAF_VALUE = 20
_ONNX_NODE_DTYPE = np.dtype(
    [
        ("tree", np.int64),
        ("id", np.int64),
        ("mode", np.int64),
        ("feature", np.int64),
        ("true_child", np.int64),
        ("false_child", np.int64),
        ("missing_is_true", np.int64),
        ("value", np.float64),
    ]
)


def add_tree_ensemble(
    graph: GraphBuilder, features: TensorName, ensemble: TreeEnsemble, base_score: np.ndarray
) -> TensorName:
    """Return the margins of `features`, of shape (rows, output_count).

    The operator sums in float64 and then rounds its result to float32.
    """
    nodes = _build_nodes(ensemble)
    leaves = nodes[nodes["mode"] == _LEAF]
    # Zero values are omitted, except that every leaf keeps its first value.
    is_stored = (ensemble.values != 0) | (np.arange(ensemble.values_per_leaf) == 0)
    leaf_indices, value_indices = np.nonzero(is_stored)
    byte_count = len(nodes) * _MAX_BYTES_PER_NODE + len(leaf_indices) * _MAX_BYTES_PER_LEAF_VALUE
    if byte_count > _MAX_FILE_BYTES:
        raise InputError(f"a model with {len(leaves):,} leaves exceeds ONNX's 2 GB file size limit")
    leaf_trees = leaves["tree"][leaf_indices]
    margins = graph.add_node(
        "TreeEnsembleRegressor",
        features,
        n_targets=len(base_score),
        base_values_as_tensor=base_score,
        nodes_treeids=nodes["tree"],
        nodes_nodeids=nodes["id"],
        nodes_modes=_MODE_NAMES[nodes["mode"]],
        nodes_featureids=nodes["feature"],
        nodes_values_as_tensor=nodes["value"],
        nodes_truenodeids=nodes["true_child"],
        nodes_falsenodeids=nodes["false_child"],
        nodes_missing_value_tracks_true=nodes["missing_is_true"],
        target_treeids=leaf_trees,
        target_nodeids=leaves["id"][leaf_indices],
        target_ids=ensemble.first_output[leaf_trees] + value_indices,
        target_weights_as_tensor=ensemble.values[leaf_indices, value_indices],
    )
    return graph.cast_tensor(margins, np.float64)


def _build_nodes(ensemble: TreeEnsemble) -> np.ndarray:
    """Return each tree's splits, then its leaves, then the extra nodes of categorical splits."""
    splits = np.zeros(len(ensemble.leaf), _ONNX_NODE_DTYPE)
    splits["tree"] = compute_row_indices(ensemble.split_offsets)
    splits["id"] = np.arange(len(splits)) - ensemble.split_offsets[splits["tree"]]
    splits["mode"] = _BRANCH_LT
    splits["feature"] = ensemble.feature
    splits["value"] = ensemble.threshold
    splits["missing_is_true"] = ~ensemble.missing_right
    splits["true_child"], splits["false_child"] = ensemble.compute_topology().compute_child_ids()

    leaves = np.zeros(len(ensemble.values), _ONNX_NODE_DTYPE)
    leaves["tree"] = compute_row_indices(ensemble.leaf_offsets)
    leaf_indices = np.arange(len(leaves)) - ensemble.leaf_offsets[leaves["tree"]]
    leaves["id"] = ensemble.split_counts[leaves["tree"]] + leaf_indices

    parts = [splits, leaves]
    next_ids = 2 * ensemble.split_counts + 1
    categorical_splits = np.flatnonzero(np.isnan(ensemble.threshold))
    right_masks = np.unpackbits(ensemble.category_sets, axis=1, bitorder="little").astype(bool)
    for split, goes_right in zip(categorical_splits, right_masks, strict=True):
        tree = splits[split]["tree"]
        chain = _build_equality_chain(splits[split], goes_right, next_ids[tree])
        splits[split] = chain[0]
        parts.append(chain[1:])
        next_ids[tree] += len(chain) - 1
    nodes = np.concatenate(parts)
    return nodes[np.argsort(nodes["tree"], kind="stable")]


def _build_equality_chain(split: np.void, goes_right: np.ndarray, next_id: int) -> np.ndarray:
    """Expand a categorical `split` into one equality test per category of its smaller side.

    `goes_right` is indexed by bin: 0 for missing values, and c + 1 for code c. The first node
    keeps the id of `split`, and the others are numbered from `next_id`.
    """
    left_child, right_child = split["true_child"], split["false_child"]
    if 2 * goes_right.sum() < len(goes_right):
        is_tested, match_child, default_child = goes_right, right_child, left_child
    else:
        is_tested, match_child, default_child = ~goes_right, left_child, right_child
    codes = np.flatnonzero(is_tested[1:]).tolist() or [_UNUSED_CATEGORY_CODE]
    chain = np.repeat(split, len(codes))
    chain["id"][1:] = next_id + np.arange(len(codes) - 1)
    chain["mode"] = _BRANCH_EQ
    chain["value"] = codes
    chain["missing_is_true"] = is_tested[0]
    chain["true_child"] = match_child
    chain["false_child"] = [*chain["id"][1:], default_child]
    return chain
