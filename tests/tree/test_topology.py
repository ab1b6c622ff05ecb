"""Child links, parents, depths and row counts of saved trees."""

import numpy as np
import pytest

from quickwood.tree.topology import TreeTopology


@pytest.fixture
def topology():
    """Three trees: one with three splits, a single leaf, and a stump without training rows."""
    return TreeTopology.from_splits(
        split_leaves=np.array([0, 1, 0, 0], np.int32),
        split_offsets=np.array([0, 3, 3, 4]),
        leaf_row_counts=np.array([1, 2, 6, 3, 5, 0, 0]),
    )


def test_topology_links_splits_to_children_and_parents(topology):
    nodes = topology.nodes
    assert nodes["left"].tolist() == [2, ~1, ~0, ~0]
    assert nodes["right"].tolist() == [1, ~2, ~3, ~1]
    assert nodes["parent"].tolist() == [-1, 0, 0, -1]
    assert nodes["depth"].tolist() == [0, 1, 1, 0]


def test_topology_sums_row_counts_of_subtrees(topology):
    assert topology.nodes["row_count"].tolist() == [12, 8, 4, 0]
    assert topology.nodes["right_fraction"].tolist() == [8 / 12, 0.75, 0.75, 0.5]


def test_child_ids_number_splits_before_leaves(topology):
    left_ids, right_ids = topology.compute_child_ids()
    assert left_ids.tolist() == [2, 4, 3, 1]
    assert right_ids.tolist() == [1, 5, 6, 2]
