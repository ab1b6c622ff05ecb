"""Kernels that compute the weighted gradients and hessians of one block of rows."""

from functools import cache

import numpy as np

from quickwood.backends.cpu.formulas import compute_formula_digest, vectorize_formula
from quickwood.backends.cpu.gradient_buffer import GradientBuffer, get_block_range, load_multipliers
from quickwood.jit.compiler import NativeFunction
from quickwood.jit.spans import Float32Span, Float64Span
from quickwood.jit.structs import Struct
from quickwood.jit.vector_math import exp
from quickwood.jit.vectors import LANE_COUNT, broadcast, convert, load, maximum, store
from quickwood.objectives.log_loss import MAX_LOGIT, SoftmaxObjective
from quickwood.objectives.primitives import GradientFormula

_compute_softmax_derivatives = vectorize_formula(SoftmaxObjective.compute_derivatives)


class GradientKernelArgs(Struct):
    """The inputs and output of a gradient kernel. Arrays are padded to `buffer.stride`."""

    buffer: GradientBuffer
    margins: Float64Span
    target: Float64Span
    target_stride: int  # 0 if all outputs have the same target
    weight: Float32Span  # empty for equal weights
    parameters: Float64Span  # the last argument of the objective's formula, for each output
    gradient_scales: Float32Span  # for each output
    hessian_scales: Float32Span


type GradientKernel = NativeFunction[[GradientKernelArgs, int, int]]  # (args, block, thread)


@cache
def get_pointwise_kernel(formula: GradientFormula) -> GradientKernel:
    """Return the kernel for `PointwiseObjective.compute_derivatives`."""
    compute_derivatives = vectorize_formula(formula)

    def compute_block_gradients(args: GradientKernelArgs, block: int, thread: int) -> None:
        buffer, weight = args.buffer, args.weight
        start, stop = get_block_range(buffer.row_count, block)
        for output in range(buffer.output_count):
            parameter = args.parameters[output]
            gradient_scale = args.gradient_scales[output]
            hessian_scale = args.hessian_scales[output]
            target = args.target[output * args.target_stride :]
            margins = args.margins[output * buffer.stride :]
            gradients = buffer.gradients[output * buffer.stride :]
            hessians = buffer.hessians[output * buffer.stride :]
            for row in range(start, stop, LANE_COUNT):
                gradient, hessian = compute_derivatives(
                    load(margins, row, LANE_COUNT), load(target, row, LANE_COUNT), parameter
                )
                row_weights = load_multipliers(weight, row)
                store(gradients, row, gradient * gradient_scale * row_weights)
                store(hessians, row, hessian * hessian_scale * row_weights)

    # The disk cache tracks only this module's imports, so the variant identifies the formula.
    return NativeFunction(compute_block_gradients, variant=f"_{compute_formula_digest(formula)}")


@NativeFunction
def compute_softmax_gradients(args: GradientKernelArgs, block: int, thread: int) -> None:
    """The kernel for `SoftmaxObjective`. `parameters[0]` is the damping factor."""
    buffer, margins, damping = args.buffer, args.margins, args.parameters[0]
    gradients, hessians, stride = buffer.gradients, buffer.hessians, buffer.stride
    start, stop = get_block_range(buffer.row_count, block)
    for row in range(start, stop, LANE_COUNT):
        end_index = buffer.output_count * stride
        max_margin = load(margins, row, LANE_COUNT)
        for index in range(row + stride, end_index, stride):
            max_margin = maximum(max_margin, load(margins, index, LANE_COUNT))

        exp_sum = broadcast(0, np.float32, LANE_COUNT)
        for index in range(row, end_index, stride):
            logit = convert(load(margins, index, LANE_COUNT) - max_margin, np.float32)
            exp_logit = exp(maximum(logit, -MAX_LOGIT))
            store(gradients, index, exp_logit)  # temporary, until the sum is known
            exp_sum += exp_logit

        classes = load(args.target, row, LANE_COUNT)
        row_weights = load_multipliers(args.weight, row)
        inverse_sum = 1 / exp_sum
        for output in range(buffer.output_count):
            index = output * stride + row
            probability = load(gradients, index, LANE_COUNT) * inverse_sum
            gradient, hessian = _compute_softmax_derivatives(
                probability, classes == output, damping
            )
            store(gradients, index, gradient * row_weights)
            store(hessians, index, hessian * row_weights)
