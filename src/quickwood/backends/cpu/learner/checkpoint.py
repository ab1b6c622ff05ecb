"""The serialized form of a tree without leaf values, for replay from a checkpoint.

It is the split count, then the splits, each leaf's row count and extra L2 penalty, and the
category sets.
"""

import numpy as np

from quickwood.core.errors import InputError
from quickwood.tree.buffer import (
    CATEGORY_SET_BYTES,
    SPLIT_DTYPE,
    TreeBuffer,
    TreeLinkJob,
    link_trees,
)

_HEADER_BYTES = 4
_INVALID_MESSAGE = "checkpoint has an altered or incompatible tree: empty the checkpoint directory"


def serialize_last_tree(trees: TreeBuffer, leaf_extra_l2: np.ndarray) -> bytes:
    """Return the last tree of `trees`, whose leaves have the penalties in `leaf_extra_l2`."""
    tree_index = trees.tree_count - 1
    split_count = int(trees.trees[tree_index]["split_count"])
    splits = trees.splits[trees.split_count - split_count : trees.split_count]
    set_indices = splits["category_set"][splits["category_set"] >= 0]
    arrays = (
        splits,
        trees.leaf_row_counts[trees.get_leaf_slice(tree_index)],
        leaf_extra_l2[: split_count + 1],
        trees.category_sets.reshape(-1, CATEGORY_SET_BYTES)[set_indices],
    )
    header = split_count.to_bytes(_HEADER_BYTES, "little")
    return header + b"".join(array.tobytes() for array in arrays)


def _parse_tree(serialized: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the splits, row counts, extra L2 penalties and category set bytes."""
    split_count = int.from_bytes(serialized[:_HEADER_BYTES], "little")
    try:
        offset = _HEADER_BYTES
        splits = np.frombuffer(serialized, SPLIT_DTYPE, split_count, offset)
        offset += splits.nbytes
        row_counts = np.frombuffer(serialized, np.int64, split_count + 1, offset)
        offset += row_counts.nbytes
        extra_l2 = np.frombuffer(serialized, np.float64, split_count + 1, offset)
        offset += extra_l2.nbytes
    except ValueError:
        raise InputError(_INVALID_MESSAGE) from None
    return splits, row_counts, extra_l2, np.frombuffer(serialized[offset:], np.uint8)


def append_serialized_tree(
    trees: TreeBuffer,
    leaf_extra_l2: np.ndarray,
    serialized: bytes,
    first_output: int,
    feature_count: int,
) -> None:
    """Append a serialized tree to `trees`, and write its penalties to `leaf_extra_l2`.

    `leaf_extra_l2` has max_leaves elements, and `trees` has reserved a tree of that size.
    """
    splits, row_counts, extra_l2, set_bytes = _parse_tree(serialized)
    split_count = len(splits)
    new_set_count = int(np.count_nonzero(splits["category_set"] >= 0))
    set_count = trees.set_count + new_set_count
    is_valid = (
        split_count < len(leaf_extra_l2)
        and len(set_bytes) == new_set_count * CATEGORY_SET_BYTES
        and set_count * CATEGORY_SET_BYTES <= len(trees.category_sets)
        and ((splits["leaf"] >= 0) & (splits["leaf"] <= np.arange(split_count))).all()
        and ((splits["column"] >= 0) & (splits["column"] < feature_count)).all()
        and (splits["category_set"] < set_count).all()
    )
    if not is_valid:
        raise InputError(_INVALID_MESSAGE)

    tree_index = trees.tree_count
    trees.trees[tree_index] = trees.split_count, split_count, first_output, 0, 0
    trees.splits[trees.split_count :][:split_count] = splits
    trees.category_sets[trees.set_count * CATEGORY_SET_BYTES :][: len(set_bytes)] = set_bytes
    trees.leaf_row_counts[trees.get_leaf_slice(tree_index)] = row_counts
    leaf_extra_l2[: split_count + 1] = extra_l2
    link_job = TreeLinkJob(buffer=trees, node_of_leaf=np.empty(split_count + 1, np.int32))
    link_trees.call(link_job.address, tree_index, tree_index + 1)
    trees.tree_count += 1
    trees.split_count += split_count
    trees.set_count = set_count
