"""The kernel that enforces monotone constraints on leaf values."""

import numpy as np

from quickwood.jit.compiler import kernel

_MIN_LEAF_WEIGHT = 1e-9  # avoids 0 / 0 for the empty leaves of symmetric trees


@kernel
def enforce_monotonicity(
    split_leaves: np.ndarray, directions: np.ndarray, row_counts: np.ndarray, values: np.ndarray
) -> None:
    """Clip the leaf `values` in place, so that the tree is monotone however they were fitted.

    Split `i` divides leaf `split_leaves[i]`, with the constraint `directions[i]`. A constrained
    split bounds both subtrees by the midpoint of their mean values, weighted by `row_counts`.
    """
    weights = row_counts + _MIN_LEAF_WEIGHT
    sums = values * weights
    midpoints = np.empty(len(split_leaves))
    for split in range(len(split_leaves) - 1, -1, -1):
        left, right = split_leaves[split], split + 1
        midpoints[split] = (sums[left] / weights[left] + sums[right] / weights[right]) / 2
        sums[left] += sums[right]
        weights[left] += weights[right]

    lower_bounds = np.full(len(values), -np.inf)
    upper_bounds = np.full(len(values), np.inf)
    for split in range(len(split_leaves)):
        left, right = split_leaves[split], split + 1
        bound = min(max(midpoints[split], lower_bounds[left]), upper_bounds[left])
        lower_bounds[right] = lower_bounds[left]
        upper_bounds[right] = upper_bounds[left]
        if directions[split] > 0:
            upper_bounds[left] = lower_bounds[right] = bound
        elif directions[split] < 0:
            lower_bounds[left] = upper_bounds[right] = bound
    for leaf in range(len(values)):
        values[leaf] = min(max(values[leaf], lower_bounds[leaf]), upper_bounds[leaf])
