"""Row sampling kernels: uniform, bootstrap, GOSS and MVS.

Each kernel writes `GradientBuffer.multipliers` for one block of rows: 0 for a row outside the
sample, and otherwise its importance weight. Blocks are sampled independently, and random numbers
are hashes of the global row index, so the sample does not depend on threads or workers.
"""

import math

import numpy as np

from quickwood.backends.constants import (
    GOSS_BISECTION_COUNT,
    GOSS_LOG_RANGE,
    GOSS_TOP_FRACTION,
    MAX_BOOTSTRAP_COUNT,
    MVS_ITERATION_COUNT,
)
from quickwood.backends.cpu.gradient_buffer import GradientBuffer, clear_padding, get_block_range
from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.cross_lane import count_true, reduce_add, reduce_max
from quickwood.jit.random import draw_uniform
from quickwood.jit.spans import Float32Span
from quickwood.jit.structs import Struct
from quickwood.jit.vectors import (
    LANE_COUNT,
    Vector,
    absolute,
    broadcast,
    load,
    maximum,
    minimum,
    sqrt,
    store,
    where,
)

_MIN_GRADIENT_SCALE = 1e-36
_MAX_HESSIAN_TERM = 1e15  # relative to gradients of at most 1; its square is finite in float32
_UNIFORM_RESOLUTION = 2.0**-24  # the spacing of the values of `draw_uniform`


class SamplingKernelArgs(Struct):
    """The inputs and output of a sampling kernel."""

    buffer: GradientBuffer
    rate: float
    seed: int
    mean_leaf_magnitude: float  # of the last tree before shrinkage; weights the hessian in MVS


@inline_function
def _draw_row_uniforms(args: SamplingKernelArgs, row: int) -> Vector:
    return draw_uniform(args.seed, args.buffer.first_row + row)


@NativeFunction
def _sample_uniform(args: SamplingKernelArgs, block: int, thread: int) -> None:
    """Keep each row with probability `rate`, without reweighting."""
    start, stop = get_block_range(args.buffer.row_count, block)
    multipliers = args.buffer.multipliers
    ones = broadcast(1, np.float32, LANE_COUNT)
    for row in range(start, stop, LANE_COUNT):
        store(multipliers, row, where(_draw_row_uniforms(args, row) < args.rate, ones, 0))


@NativeFunction
def _sample_bootstrap(args: SamplingKernelArgs, block: int, thread: int) -> None:
    """Draw a Poisson(`rate`) count per row, which is the limit of sampling with replacement."""
    start, stop = get_block_range(args.buffer.row_count, block)
    multipliers, rate = args.buffer.multipliers, args.rate
    zero_probability = math.exp(-rate)
    for row in range(start, stop, LANE_COUNT):
        remainders = _draw_row_uniforms(args, row)
        counts = broadcast(0, np.float32, LANE_COUNT)
        probability = zero_probability
        for count in range(1, MAX_BOOTSTRAP_COUNT + 1):  # invert the distribution function
            remainders -= probability
            counts = where(remainders >= 0, count, counts)
            probability *= rate / count
        store(multipliers, row, counts)


@inline_function
def _compute_importances(
    args: SamplingKernelArgs, start: int, stop: int, is_mvs: bool
) -> Float32Span:
    """Write each row's importance into `multipliers`, and return that array.

    With sums over outputs, it is `sqrt(g ** 2 + (h * mean_leaf_magnitude) ** 2)` for MVS and
    `abs(g * h)` for GOSS, up to a factor per block.
    """
    buffer = args.buffer
    max_gradient = broadcast(_MIN_GRADIENT_SCALE, np.float32, LANE_COUNT)
    for offset in range(0, buffer.output_count * buffer.stride, buffer.stride):
        clear_padding(buffer.gradients[offset:], stop)
        for index in range(offset + start, offset + stop, LANE_COUNT):
            gradient = load(buffer.gradients, index, LANE_COUNT)
            max_gradient = maximum(absolute(gradient), max_gradient)
    # Only ratios matter, so gradients are scaled to at most 1 to keep products within float32.
    scale = 2.0 ** -np.ceil(np.log2(float(reduce_max(max_gradient))))
    importances = buffer.multipliers
    hessian_factor = args.mean_leaf_magnitude * scale
    for row in range(start, stop, LANE_COUNT):
        total = broadcast(0, np.float32, LANE_COUNT)
        for index in range(row, buffer.output_count * buffer.stride, buffer.stride):
            gradient = load(buffer.gradients, index, LANE_COUNT) * scale
            hessian = load(buffer.hessians, index, LANE_COUNT)
            if is_mvs:
                hessian_term = minimum(hessian * hessian_factor, _MAX_HESSIAN_TERM)
                total += gradient * gradient + hessian_term * hessian_term
            else:
                total += absolute(gradient * hessian)
        store(importances, row, sqrt(total) if is_mvs else total)
    clear_padding(importances, stop)
    return importances


@NativeFunction
def _sample_goss(args: SamplingKernelArgs, block: int, thread: int) -> None:
    """Gradient-based one-side sampling: keep the top rows, and reweight a sample of the rest."""
    start, stop = get_block_range(args.buffer.row_count, block)
    row_count = stop - start
    importances = _compute_importances(args, start, stop, False)
    max_importance = broadcast(0, np.float32, LANE_COUNT)
    for row in range(start, stop, LANE_COUNT):
        max_importance = maximum(max_importance, load(importances, row, LANE_COUNT))

    # Bisect on the logarithm of the threshold.
    threshold = float(reduce_max(max_importance))
    top_count = 0
    log_step = GOSS_LOG_RANGE
    for _ in range(GOSS_BISECTION_COUNT):
        log_step /= 2
        candidate = threshold * math.exp(-log_step)
        candidate_count = 0
        for row in range(start, stop, LANE_COUNT):
            candidate_count += count_true(load(importances, row, LANE_COUNT) > candidate)
        if candidate_count <= GOSS_TOP_FRACTION * args.rate * row_count:
            threshold, top_count = candidate, candidate_count

    probability = (args.rate * row_count - top_count) / (row_count - top_count)
    inverse_probability = broadcast(1 / probability, np.float32, LANE_COUNT)
    for row in range(start, stop, LANE_COUNT):
        random_weights = where(_draw_row_uniforms(args, row) < probability, inverse_probability, 0)
        is_top = load(importances, row, LANE_COUNT) > threshold
        store(importances, row, where(is_top, 1, random_weights))


@NativeFunction
def _sample_mvs(args: SamplingKernelArgs, block: int, thread: int) -> None:
    """Minimal variance sampling: probability proportional to importance, with inverse weights."""
    start, stop = get_block_range(args.buffer.row_count, block)
    importances = _compute_importances(args, start, stop, True)
    sample_size = args.rate * (stop - start)

    # Rows above the threshold have probability 1. Newton's method decreases it until the
    # probabilities sum to `sample_size`.
    threshold = math.inf
    for _ in range(MVS_ITERATION_COUNT):
        top_count = 0
        remaining_sums = broadcast(0, np.float32, LANE_COUNT)
        for row in range(start, stop, LANE_COUNT):
            importance = load(importances, row, LANE_COUNT)
            top_count += count_true(importance > threshold)
            remaining_sums += where(importance > threshold, 0, importance)
        if top_count >= sample_size or reduce_add(remaining_sums) == 0:
            break
        threshold = reduce_add(remaining_sums) / (sample_size - top_count)

    for row in range(start, stop, LANE_COUNT):
        probability = minimum(load(importances, row, LANE_COUNT) / threshold, 1)
        # Adding the resolution excludes a probability of 0, and bounds the weight.
        is_sampled = _draw_row_uniforms(args, row) + _UNIFORM_RESOLUTION <= probability
        store(importances, row, where(is_sampled, 1 / probability, 0))


SAMPLING_KERNELS = {
    "uniform": _sample_uniform,
    "bootstrap": _sample_bootstrap,
    "goss": _sample_goss,
    "mvs": _sample_mvs,
}
