"""Adjustments of fitted leaf values: monotone constraints and shrinkage."""

import math

from quickwood.backends.cuda.language import DeviceArray, Kernel, get_thread_count, get_thread_index
from quickwood.backends.cuda.trees import TreeArrays, get_leaf_count

MONOTONE_SCRATCH_ROWS = 5
_MIN_LEAF_WEIGHT = 1e-9  # avoids 0 / 0 for the empty leaves of symmetric trees


@Kernel
def enforce_monotonicity(tree: TreeArrays, directions: DeviceArray, scratch: DeviceArray) -> None:
    """Clip the leaf values, as the CPU function of this name does. Uses one thread.

    A split on a column with a constraint in `directions` bounds both subtrees by the midpoint of
    their mean values.
    """
    weights, sums, midpoints = scratch[0], scratch[1], scratch[2]
    lower_bounds, upper_bounds = scratch[3], scratch[4]
    leaf_count = get_leaf_count(tree)
    for output in range(tree.values.shape[1]):
        for leaf in range(leaf_count):
            weights[leaf] = tree.row_counts[leaf] + _MIN_LEAF_WEIGHT
            sums[leaf] = tree.values[leaf, output] * weights[leaf]
        for right in range(leaf_count - 1, 0, -1):
            left = tree.split_leaves[right - 1]
            midpoints[right] = (sums[left] / weights[left] + sums[right] / weights[right]) / 2
            sums[left] += sums[right]
            weights[left] += weights[right]

        lower_bounds[0], upper_bounds[0] = -math.inf, math.inf
        for right in range(1, leaf_count):
            left, direction = tree.split_leaves[right - 1], directions[tree.columns[right - 1]]
            bound = min(max(midpoints[right], lower_bounds[left]), upper_bounds[left])
            lower_bounds[right], upper_bounds[right] = lower_bounds[left], upper_bounds[left]
            if direction > 0:
                upper_bounds[left] = lower_bounds[right] = bound
            elif direction < 0:
                lower_bounds[left] = upper_bounds[right] = bound
        for leaf in range(leaf_count):
            value = max(tree.values[leaf, output], lower_bounds[leaf])
            tree.values[leaf, output] = min(value, upper_bounds[leaf])


@Kernel
def shrink_values(shrinkage: float, tree: TreeArrays) -> None:
    """Multiply the leaf values by `shrinkage`."""
    for leaf in range(get_thread_index(), get_leaf_count(tree), get_thread_count()):
        for output in range(tree.values.shape[1]):
            tree.values[leaf, output] *= shrinkage
