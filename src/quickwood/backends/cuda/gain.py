"""The leaf value that minimizes the regularized second-order objective."""

from typing import Any


def compute_leaf_value(
    gradient_sum: Any, penalized_hessian: Any, l1: Any, lower: Any, upper: Any
) -> Any:
    """Return the optimal value within [lower, upper], in float32 or float64.

    `penalized_hessian` includes the L2 penalty, and must be positive.
    """
    soft_thresholded = gradient_sum - min(max(gradient_sum, -l1), l1)
    return min(max(-soft_thresholded / penalized_hessian, lower), upper)
