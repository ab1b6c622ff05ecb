"""Gradient quantization, so that one integer addition updates a histogram cell.

A row's gradient, its hessian and a count of 1 are packed into one int64. Integer sums are exact in
any order, which makes histogram subtraction exact and the model independent of the thread count.
Rounding is stochastic, and therefore unbiased.
"""

import math

import numpy as np

from quickwood.backends.cpu.gradient_buffer import GradientBuffer, load_multipliers
from quickwood.backends.cpu.learner.records import MAX_HISTOGRAM_SUM, get_hessian_bits
from quickwood.backends.params import TreeParams
from quickwood.jit.compiler import inline_function
from quickwood.jit.random import draw_uniform
from quickwood.jit.spans import Float32Span, Int64Span, allocate_aligned
from quickwood.jit.structs import Struct
from quickwood.jit.vectors import (
    LANE_COUNT,
    Vector,
    absolute,
    convert,
    floor,
    load,
    maximum,
    minimum,
    store,
    where,
)

MIN_UNIT = 1e-37  # its reciprocal must fit a float32
_MIN_COUNT_BITS, _MAX_COUNT_BITS = 6, 14


class GradientQuantizer(Struct):
    """Rounds the gradients and hessians of a buffer to packed fixed-point integers.

    Parameters
    ----------
    params : TreeParams
    buffer : GradientBuffer
    output_count : int
        The number of values per leaf. If `buffer` has fewer outputs, its single output holds the
        gradient of each row's own class.
    expand_classes : bool, default=True
        In that case, whether to write one packed output per class, with a zero gradient for the
        rows of other classes.
    """

    buffer: GradientBuffer
    source_count: int  # the number of outputs of `buffer` that one tree reads
    packed_output_count: int
    packed: Int64Span  # shape (packed_output_count, buffer.stride)
    row_centers: Float32Span  # the `center` of each row's leaf; empty if centering changes gains

    # The current tree.
    first_output: int
    seed: int
    gradient_unit: float  # the real value of a quantized 1
    hessian_unit: float
    count_bits: int
    row_level_cap: float  # the largest quantized value after requantization; 0 before it
    noise_scale: float  # sqrt(sum of squared gradients / sum of hessians), in units of sqrt(gain)
    has_non_finite: bool  # True once any tree has had a NaN or infinite gradient or hessian

    def __init__(
        self,
        params: TreeParams,
        buffer: GradientBuffer,
        output_count: int,
        expand_classes: bool = True,
    ) -> None:
        source_count = min(output_count, buffer.output_count)
        packed_output_count = output_count if expand_classes else source_count
        super().__init__(
            buffer=buffer,
            source_count=source_count,
            packed_output_count=packed_output_count,
            packed=allocate_aligned(packed_output_count * buffer.stride, np.int64),
        )
        if output_count == 1 and not (params.l2 or params.is_constrained):
            self.row_centers = np.zeros(buffer.stride, np.float32)


@inline_function
def get_max_level(count_bits: int) -> int:
    """Return the largest quantized |gradient| of a row. An unsigned hessian gets twice as much."""
    return 1 << (get_hessian_bits(count_bits) - count_bits - 1)


@inline_function
def _choose_unit(max_value: float, max_level: int, value_sum: float) -> float:
    """Return a unit that fits each row and the sum of all rows.

    It is a power of two, so that constants such as a hessian of 1 stay exact.
    """
    min_unit = max(max_value / max_level, value_sum / MAX_HISTOGRAM_SUM, MIN_UNIT)
    return 2.0 ** np.ceil(np.log2(min_unit))


@inline_function
def choose_scale(quantizer: GradientQuantizer, first_output: int, seed: int) -> None:
    """Start a tree: choose its units and bit layout from the buffer's block statistics."""
    buffer = quantizer.buffer
    quantizer.first_output = first_output
    quantizer.seed = seed
    max_gradient = max_hessian = 0.0
    gradient_sum = sqrt_gradient_sum = squared_gradient_sum = hessian_sum = 0.0
    for block_start in range(0, len(buffer.block_stats), buffer.output_count):
        for output in range(first_output, first_output + quantizer.source_count):
            stats = buffer.block_stats[block_start + output]
            max_gradient = max(max_gradient, stats.max_gradient)
            max_hessian = max(max_hessian, stats.max_hessian)
            gradient_sum += stats.gradient_sum
            sqrt_gradient_sum += stats.sqrt_gradient_sum
            squared_gradient_sum += stats.squared_gradient_sum
            hessian_sum += stats.hessian_sum
    quantizer.has_non_finite |= not math.isfinite(gradient_sum + hessian_sum)

    # Outliers and uneven weights need more levels per row, which leaves fewer bits for the count.
    # The squared mean of sqrt(|gradient|) is a typical magnitude that is robust to outliers.
    typical_gradient = (sqrt_gradient_sum / (buffer.total_row_count * quantizer.source_count)) ** 2
    count_bits = _MAX_COUNT_BITS
    while count_bits > _MIN_COUNT_BITS and (
        get_max_level(count_bits) * typical_gradient < 2 * max_gradient
        or buffer.total_row_count < 1 << (count_bits - 1)
    ):
        count_bits -= 1
    max_level = get_max_level(count_bits)
    quantizer.count_bits = count_bits
    quantizer.gradient_unit = _choose_unit(max_gradient, max_level, gradient_sum)
    quantizer.hessian_unit = _choose_unit(max_hessian, 2 * max_level, hessian_sum)
    quantizer.row_level_cap = 0.0
    gain_unit = quantizer.gradient_unit**2 / quantizer.hessian_unit
    quantizer.noise_scale = math.sqrt(squared_gradient_sum / hessian_sum / gain_unit)


@inline_function
def _center_gradients(
    row_centers: Float32Span, gradients: Vector, hessians: Vector, row: int
) -> Vector:
    """Subtract each row's center from a vector of gradients that starts at `row`."""
    if len(row_centers):
        return gradients - hessians * load(row_centers, row, LANE_COUNT)
    return gradients


@inline_function
def _cap_multipliers(quantizer: GradientQuantizer, row: int, multipliers: Vector) -> Vector:
    """Lower the multipliers of the rows whose quantized values would exceed `row_level_cap`."""
    buffer, cap = quantizer.buffer, quantizer.row_level_cap
    for output in range(quantizer.first_output, quantizer.first_output + quantizer.source_count):
        hessians = load(buffer.split_hessians, output * buffer.split_stride + row, LANE_COUNT)
        hessians = absolute(hessians)
        gradients = load(buffer.gradients, output * buffer.stride + row, LANE_COUNT)
        gradients = absolute(_center_gradients(quantizer.row_centers, gradients, hessians, row))
        multipliers = minimum(cap * quantizer.gradient_unit / gradients, multipliers)
        multipliers = minimum(cap * quantizer.hessian_unit / hessians, multipliers)
    return multipliers


@inline_function
def quantize_rows(quantizer: GradientQuantizer, output: int, start: int, stop: int) -> None:
    """Write rows `start:stop` of one packed output. `start` is a multiple of LANE_COUNT."""
    buffer, seed, count_bits = quantizer.buffer, quantizer.seed, quantizer.count_bits
    hessian_bits, max_level = get_hessian_bits(count_bits), get_max_level(count_bits)
    gradient_scale, hessian_scale = 1 / quantizer.gradient_unit, 1 / quantizer.hessian_unit
    is_capped = quantizer.row_level_cap > 0
    expands_classes = quantizer.source_count < quantizer.packed_output_count
    source = quantizer.first_output + min(output, quantizer.source_count - 1)
    row_gradients = buffer.gradients[source * buffer.stride :]
    row_hessians = buffer.split_hessians[source * buffer.split_stride :]
    row_multipliers, first_row = buffer.multipliers, buffer.first_row
    packed = quantizer.packed[output * buffer.stride :]
    for row in range(start, stop, LANE_COUNT):
        multipliers = load_multipliers(row_multipliers, row)
        noise = draw_uniform(seed, first_row + row)
        gradients = load(row_gradients, row, LANE_COUNT)
        hessians = load(row_hessians, row, LANE_COUNT)
        if is_capped:
            gradients = _center_gradients(quantizer.row_centers, gradients, hessians, row)
            multipliers = _cap_multipliers(quantizer, row, multipliers)
        gradients = floor(gradients * multipliers * gradient_scale + noise)
        hessians = floor(hessians * multipliers * hessian_scale + noise)
        if expands_classes:
            gradients = where(load(buffer.class_labels, row, LANE_COUNT) == output, gradients, 0)
        gradients = minimum(gradients, max_level)
        hessians = minimum(maximum(hessians, 0), 2 * max_level)
        gradient_field = convert(convert(gradients, np.int32), np.int64)
        hessian_field = convert(convert(hessians, np.int32), np.int64)
        store(packed, row, (((gradient_field << hessian_bits) + hessian_field) << count_bits) + 1)
