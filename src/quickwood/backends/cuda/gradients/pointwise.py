"""Gradient kernels for objectives whose rows are independent."""

import math
from functools import cache

import numpy as np

from quickwood.backends.cuda.gradients.buffer import GradientBuffer, store_derivatives
from quickwood.backends.cuda.gradients.formulas import scalarize_formula
from quickwood.backends.cuda.language import (
    DeviceArray,
    Kernel,
    cuda,
    get_thread_count,
    get_thread_index,
)
from quickwood.objectives.log_loss import MAX_LOGIT, SoftmaxObjective
from quickwood.objectives.primitives import GradientFormula

_compute_softmax_derivatives = scalarize_formula(SoftmaxObjective.compute_derivatives)


@cache
def get_pointwise_kernel(formula: GradientFormula) -> Kernel:
    """Return the kernel for `PointwiseObjective.compute_derivatives`."""
    compute_derivatives = scalarize_formula(formula)

    def compute_pointwise_gradients(
        buffer: GradientBuffer, margins: DeviceArray, target: DeviceArray, parameters: DeviceArray
    ) -> None:
        output = cuda.blockIdx.y
        # Class indicators with vector leaves have one margin, of zero, for all outputs.
        margin_index = min(int(output), margins.shape[0] - 1)
        parameter = parameters[output]
        for row in range(get_thread_index(), len(target), get_thread_count()):
            gradient, hessian = compute_derivatives(
                margins[margin_index, row], np.float64(target[row]), parameter
            )
            store_derivatives(buffer, output, row, gradient, hessian)

    return Kernel(compute_pointwise_gradients)


def _compute_exp_logit(margin: float, max_margin: float) -> float:
    return math.exp(np.float32(max(margin - max_margin, -float(MAX_LOGIT))))


@Kernel
def compute_softmax_gradients(
    buffer: GradientBuffer, margins: DeviceArray, target: DeviceArray, damping: float
) -> None:
    """Write the `SoftmaxObjective` gradients and hessians at `margins` to `buffer`."""
    class_count = margins.shape[0]
    for row in range(get_thread_index(), len(target), get_thread_count()):
        max_margin = margins[0, row]
        for output in range(1, class_count):
            max_margin = max(max_margin, margins[output, row])
        exp_sum = np.float32(0)
        for output in range(class_count):
            exp_sum += _compute_exp_logit(margins[output, row], max_margin)
        for output in range(class_count):
            probability = _compute_exp_logit(margins[output, row], max_margin) / exp_sum
            gradient, hessian = _compute_softmax_derivatives(
                probability, int(target[row]) == output, damping
            )
            store_derivatives(buffer, output, row, gradient, hessian)
