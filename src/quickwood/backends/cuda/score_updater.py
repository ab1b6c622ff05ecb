"""The margins of a set of rows, updated as trees are added."""

from functools import cached_property

import numpy as np

from quickwood.backends.cuda.bin_matrix import CudaBinMatrix, get_bin
from quickwood.backends.cuda.device import Device, Launch, get_grid_size
from quickwood.backends.cuda.language import DeviceArray, Kernel, get_thread_count, get_thread_index
from quickwood.backends.cuda.trees import (
    FIRST_OUTPUT,
    SPLIT_COUNT,
    TreeArrays,
    TreeStore,
    get_branch,
)


@Kernel
def find_leaves(tree: TreeArrays, tiles: DeviceArray, leaf_indices: DeviceArray) -> None:
    """Traverse `tree` for each row of `tiles`, and write its leaf index to `leaf_indices`."""
    root = 0 if tree.header[SPLIT_COUNT] > 0 else -1
    for row in range(get_thread_index(), len(leaf_indices), get_thread_count()):
        node = root
        while node >= 0:
            branch = get_branch(
                get_bin(tiles, row, int(tree.columns[node])),
                int(tree.last_left_bins[node]),
                int(tree.missing_right[node]),
                tree.category_sets,
                node,
            )
            node = int(tree.children[node, branch])
        leaf_indices[row] = -1 - node


@Kernel
def add_leaf_values(
    factor: float, tree: TreeArrays, leaf_indices: DeviceArray, margins: DeviceArray
) -> None:
    """Add `factor` times the values of each row's leaf to its margins."""
    first_output = int(tree.header[FIRST_OUTPUT])
    for row in range(get_thread_index(), margins.shape[1], get_thread_count()):
        leaf = int(leaf_indices[row])
        for output in range(tree.values.shape[1]):
            margins[first_output + output, row] += factor * tree.values[leaf, output]


class CudaScoreUpdater:
    """The CUDA `ScoreUpdater`. `bins` is None for the prefix of a permutation.

    Attributes
    ----------
    margins : device array of float64, shape (output_count, row_count)
    tree_index : int
        The tree to which `leaf_indices` refers.
    """

    def __init__(
        self,
        device: Device,
        trees: TreeStore,
        bins: CudaBinMatrix | None,
        row_count: int,
        base_score: np.ndarray,
        offset: np.ndarray | None,
    ) -> None:
        self.device = device
        self.trees = trees
        self.bins = bins
        self.row_count = row_count
        self.grid_size = get_grid_size(device, row_count)
        self.tree_index = -1
        self.margins = device.xp.empty((len(base_score), row_count), np.float64)
        self.margins[:] = device.xp.asarray(base_score)[:, None]
        if offset is not None:
            self.margins += device.xp.asarray(offset).T

    @cached_property
    def leaf_indices(self) -> DeviceArray:
        """The leaf of each row. Its type is known only once a tree learner exists."""
        return self.device.xp.zeros(self.row_count, self.trees.leaf_dtype)

    @cached_property
    def _find_leaves(self) -> Launch:
        assert self.bins is not None
        arguments = self.trees.active, self.bins.tiles, self.leaf_indices
        return self.device.bind_kernel(find_leaves, *arguments, grid=self.grid_size)

    @cached_property
    def _add_leaf_values(self) -> Launch:
        arguments = 1.0, self.trees.active, self.leaf_indices, self.margins
        return self.device.bind_kernel(add_leaf_values, *arguments, grid=self.grid_size)

    def route_rows(self, tree_index: int) -> None:
        """Make `tree_index` the current tree, and find the leaf of each row in it."""
        if tree_index != self.tree_index:  # a tree learner routes its own rows as it grows a tree
            self.trees.activate_tree(tree_index)
            self._find_leaves()
            self.tree_index = tree_index

    def add_tree(self, factor: float = 1.0) -> None:
        """Add `factor` times the current tree's leaf values to the margins."""
        self.trees.activate_tree(self.tree_index)
        self._add_leaf_values(factor)

    def permute_rows(self, order: np.ndarray) -> "CudaPermutedScores":
        """Return a view of these rows in the order of the row indices `order`."""
        return CudaPermutedScores(self, order)

    def to_host(self) -> np.ndarray:
        """Return the margins, of shape (row_count,) or (row_count, output_count). Synchronizes."""
        margins = self.device.to_host(self.margins)
        return margins[0] if len(margins) == 1 else margins.T

    def get_leaf_indices(self) -> np.ndarray:
        """Return each row's leaf in the current tree. Synchronizes."""
        return self.device.to_host(self.leaf_indices).astype(np.int32)


class CudaPermutedScores:
    """The CUDA `PermutedScores`. All prefixes share one array of leaf indices."""

    def __init__(self, parent: CudaScoreUpdater, order: np.ndarray) -> None:
        self._parent = parent
        self._order = parent.device.xp.asarray(order)
        self._leaf_indices = parent.device.xp.zeros_like(parent.leaf_indices)
        self._prefixes: list[CudaScoreUpdater] = []

    def create_prefix(
        self, row_count: int, base_score: np.ndarray, offset: np.ndarray | None
    ) -> CudaScoreUpdater:
        """Return margins, without bins, for the first `row_count` rows of the permutation."""
        parent = self._parent
        prefix = CudaScoreUpdater(parent.device, parent.trees, None, row_count, base_score, offset)
        prefix.leaf_indices = self._leaf_indices[:row_count]
        self._prefixes.append(prefix)
        return prefix

    def gather_leaves(self) -> None:
        """Copy the parent's `tree_index` and permuted leaf indices to every prefix."""
        self._parent.leaf_indices.take(self._order, out=self._leaf_indices)
        for prefix in self._prefixes:
            prefix.tree_index = self._parent.tree_index

    def scatter_margins(self, prefix: object, rows: slice) -> None:
        """Overwrite the parent's margins by those of `prefix` at the permuted indices `rows`."""
        assert isinstance(prefix, CudaScoreUpdater)
        self._parent.margins[:, self._order[rows]] = prefix.margins[:, rows]
