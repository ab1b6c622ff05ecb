"""A model's trees as a table."""

import numpy as np
import pyarrow as pa

from quickwood.core.ragged import compute_row_indices
from quickwood.model_api import FittedModel, to_fitted_model
from quickwood.report.conditions import ConditionFormatter
from quickwood.tree.ensemble import TreeEnsemble
from quickwood.tree.topology import TreeTopology


def tree_table(model: object) -> pa.Table:
    """Return one row for each split and each leaf of every tree.

    Parameters
    ----------
    model : estimator, ClickModel or Recommender
        A fitted model.

    Returns
    -------
    pyarrow.Table
        Every node has tree, node, depth and rows; node 0 is the root. Splits have feature,
        threshold, condition, missing, left, right and gain. Leaves have output and value.
    """
    fitted = to_fitted_model(model)
    trees = fitted.booster.trees
    topology = trees.compute_topology()
    parts = [_build_split_table(fitted, topology), _build_leaf_table(trees, topology)]
    table = pa.concat_tables(parts, promote_options="default")
    return table.take(np.argsort(table["tree"], kind="stable"))


def _build_split_table(model: FittedModel, topology: TreeTopology) -> pa.Table:
    trees, formatter = model.booster.trees, ConditionFormatter(model)
    nodes, tree_indices = topology.nodes, compute_row_indices(trees.split_offsets)
    left, right = topology.compute_child_ids()
    columns = {
        "tree": tree_indices,
        "node": np.arange(len(nodes)) - trees.split_offsets[tree_indices],
        "depth": nodes["depth"].astype(np.int64),
        "feature": pa.array(model.metadata.feature_names, pa.string()).take(trees.feature),
        "threshold": pa.array(trees.threshold, from_pandas=True),  # NaN becomes null
        "condition": pa.array(map(formatter.format_split, range(len(nodes))), pa.string()),
        "missing": np.where(formatter.missing_right, "right", "left"),
        "left": left,
        "right": right,
        "gain": trees.gain,
        "rows": nodes["row_count"].astype(np.int64),
    }
    return pa.table(columns)


def _build_leaf_table(trees: TreeEnsemble, topology: TreeTopology) -> pa.Table:
    nodes, tree_indices = topology.nodes, compute_row_indices(trees.leaf_offsets)
    first_leaves = trees.leaf_offsets[compute_row_indices(trees.split_offsets)]
    depths = np.zeros(len(tree_indices), np.int64)
    for children in (nodes["left"], nodes["right"]):
        is_leaf = children < 0
        depths[(first_leaves + ~children)[is_leaf]] = nodes["depth"][is_leaf] + 1
    values, values_per_leaf = trees.values.ravel(), trees.values.shape[1]
    if values_per_leaf > 1:
        values = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, values_per_leaf), values)
    leaf_indices = np.arange(len(tree_indices)) - trees.leaf_offsets[tree_indices]
    columns = {
        "tree": tree_indices,
        "node": trees.split_counts[tree_indices] + leaf_indices,
        "depth": depths,
        "rows": trees.leaf_row_counts,
        "output": trees.first_output[tree_indices],
        "value": values,
    }
    return pa.table(columns)
