"""The leaf value that minimizes the regularized second-order objective."""

import numpy as np

from quickwood.jit.compiler import inline_function
from quickwood.jit.cross_lane import reduce_max
from quickwood.jit.vectors import Vector, broadcast, maximum, minimum


@inline_function
def compute_leaf_values(
    gradient_sums: Vector, penalized_hessians: Vector, l1: float, lower: float, upper: float
) -> Vector:
    """Return the optimal values within [lower, upper]. The hessian sums include the L2 penalty."""
    soft_thresholded = gradient_sums - minimum(maximum(gradient_sums, -l1), l1)
    return minimum(maximum(0 - soft_thresholded / penalized_hessians, lower), upper)


@inline_function
def compute_leaf_value(
    gradient_sum: float, penalized_hessian: float, l1: float, lower: float, upper: float
) -> float:
    """`compute_leaf_values` for one leaf, in float64. Returns 0 if the hessian is not positive."""
    if not penalized_hessian > 0:
        return 0.0
    gradient_sums = broadcast(gradient_sum, np.float64, 2)
    penalized_hessians = broadcast(penalized_hessian, np.float64, 2)
    return reduce_max(compute_leaf_values(gradient_sums, penalized_hessians, l1, lower, upper))
