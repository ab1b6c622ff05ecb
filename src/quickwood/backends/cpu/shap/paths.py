"""The per-split data that TreeSHAP needs about the path from the root.

A player is a group of features that is either known or unknown as a whole.
"""

from typing import Annotated, NamedTuple

import numpy as np

from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.spans import Float64Span, Int64Span, RecordSpan
from quickwood.jit.structs import Struct, create_record_dtype
from quickwood.tree.ensemble import TreeEnsemble
from quickwood.tree.topology import NO_PARENT

PATH_NODE_DTYPE = create_record_dtype(
    threshold="f8",
    right_fraction="f8",  # of the training rows at this split
    zero_fraction="f8",  # product of the branch fractions at the player's earlier splits
    feature="i4",
    player="i4",
    leaf="i4",  # this field and the next three are those of `TreeTopology.nodes`
    left="i4",
    right="i4",
    parent="i4",
    level="i4",  # 1 at the root
    previous_level="i4",  # of the player's previous split on the path, or 0
    player_count="i4",  # distinct players on the path, including this split
    category_set="i4",  # negative for a numerical split
    missing_right="i4",
)
type PathNodeSpan = Annotated[RecordSpan, PATH_NODE_DTYPE]


class TreePaths(NamedTuple):
    """The result of `compute_tree_paths`."""

    nodes: np.ndarray  # one `PATH_NODE_DTYPE` record per split
    leaf_probabilities: np.ndarray  # of reaching each leaf when no player is known


def compute_tree_paths(
    ensemble: TreeEnsemble, split_features: np.ndarray, split_players: np.ndarray
) -> TreePaths:
    """Compute the path data of `ensemble`, given each split's input column and player."""
    topology = ensemble.compute_topology().nodes
    nodes = np.zeros(len(topology), PATH_NODE_DTYPE)
    for name in ("right_fraction", "leaf", "left", "right", "parent"):
        nodes[name] = topology[name]
    nodes["level"] = topology["depth"] + 1
    nodes["threshold"] = ensemble.threshold
    nodes["missing_right"] = ensemble.missing_right
    nodes["category_set"] = ensemble.compute_category_set_indices()
    nodes["feature"] = split_features
    nodes["player"] = split_players
    job = _PathJob(
        nodes=nodes,
        split_offsets=ensemble.split_offsets,
        leaf_probabilities=np.ones(len(ensemble.values)),
    )
    _fill_paths.call(job.address)
    return TreePaths(nodes, job.leaf_probabilities)


class _PathJob(Struct):
    """The arguments of `_fill_paths`."""

    nodes: PathNodeSpan
    split_offsets: Int64Span
    leaf_probabilities: Float64Span  # initially 1


@inline_function
def _link_previous_split(nodes: PathNodeSpan, index: int) -> None:
    """Set `zero_fraction`, `previous_level` and `player_count` from the ancestors of `index`."""
    node = nodes[index]
    node.zero_fraction = 1.0
    node.player_count = 1
    if node.parent != NO_PARENT:
        node.player_count += nodes[node.parent].player_count
    child = index
    while nodes[child].parent != NO_PARENT:
        ancestor = nodes[nodes[child].parent]
        if ancestor.player == node.player:
            right_fraction = ancestor.right_fraction
            branch_fraction = right_fraction if ancestor.right == child else 1 - right_fraction
            node.zero_fraction = ancestor.zero_fraction * branch_fraction
            node.previous_level = ancestor.level
            node.player_count -= 1
            return
        child = nodes[child].parent


@NativeFunction
def _fill_paths(job: _PathJob) -> None:
    """Complete `job.nodes` and `job.leaf_probabilities`, visiting parents before children."""
    for tree in range(len(job.split_offsets) - 1):
        first_split = job.split_offsets[tree]
        nodes = job.nodes[first_split : job.split_offsets[tree + 1]]
        probabilities = job.leaf_probabilities[first_split + tree :]
        for index in range(len(nodes)):
            _link_previous_split(nodes, index)
            node = nodes[index]
            probabilities[index + 1] = probabilities[node.leaf] * node.right_fraction
            probabilities[node.leaf] *= 1 - node.right_fraction
