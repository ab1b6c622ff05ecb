"""The gradient and hessian of every training row, and their sums."""

from typing import Any, NamedTuple

import numpy as np

from quickwood.backends.cuda.collectives import compute_block_sum
from quickwood.backends.cuda.language import (
    BLOCK_THREADS,
    DeviceArray,
    Kernel,
    cuda,
    get_thread_count,
    get_thread_index,
)

# The columns of `GradientBuffer.totals`. The first four are over the row sample and use the split
# hessian. The bounds apply to the sums of any leaf, whether or not it uses the sample.
(
    GRADIENT_SUM,
    HESSIAN_SUM,
    SQUARED_GRADIENT_SUM,
    SAMPLE_SIZE,
    GRADIENT_BOUND,
    HESSIAN_BOUND,
) = range(6)
STATISTIC_COUNT = 6


class GradientBuffer(NamedTuple):
    """The per-row inputs of a tree."""

    gradients: DeviceArray  # float32, shape (output_count, row_count), times the sample weight
    hessians: DeviceArray
    weights: DeviceArray  # float32; empty for equal weights
    multipliers: DeviceArray  # float32; 0 excludes a row; empty without row sampling
    totals: DeviceArray  # float64, shape (output_count, STATISTIC_COUNT), of absolute values
    newton_splits: bool  # if False, the split search uses the weights as hessians


def get_row_factor(factors: DeviceArray, row: int) -> Any:
    """Return the float32 weight or multiplier of `row`, which is 1 if `factors` is empty."""
    return factors[row] if len(factors) > 0 else np.float32(1)


def get_split_hessian(buffer: GradientBuffer, output: int, row: int) -> float:
    """Return the hessian that the split search uses."""
    if buffer.newton_splits:
        return buffer.hessians[output, row]
    return get_row_factor(buffer.weights, row)


def store_derivatives(
    buffer: GradientBuffer, output: int, row: int, gradient: float, hessian: float
) -> None:
    """Write a gradient and a hessian, times the sample weight of `row`."""
    weight = get_row_factor(buffer.weights, row)
    buffer.gradients[output, row] = np.float32(gradient) * weight
    buffer.hessians[output, row] = np.float32(hessian) * weight


@Kernel
def sum_block_statistics(buffer: GradientBuffer, block_sums: DeviceArray) -> None:
    """Write each block's terms of `totals` to `block_sums`. `blockIdx.y` is the output."""
    scratch = cuda.shared.array(BLOCK_THREADS, np.float64)
    sums = cuda.local.array(STATISTIC_COUNT, np.float64)
    for statistic in range(STATISTIC_COUNT):
        sums[statistic] = 0.0
    output = cuda.blockIdx.y
    for row in range(get_thread_index(), buffer.gradients.shape[1], get_thread_count()):
        multiplier = np.float64(get_row_factor(buffer.multipliers, row))
        magnitude = np.float64(abs(buffer.gradients[output, row]))
        sums[GRADIENT_SUM] += magnitude * multiplier
        sums[HESSIAN_SUM] += abs(get_split_hessian(buffer, output, row)) * multiplier
        sums[SQUARED_GRADIENT_SUM] += magnitude * multiplier * magnitude * multiplier
        sums[SAMPLE_SIZE] += 1.0 if multiplier > 0 else 0.0
        sums[GRADIENT_BOUND] += magnitude * max(multiplier, 1.0)
        sums[HESSIAN_BOUND] += abs(buffer.hessians[output, row]) * max(multiplier, 1.0)
    for statistic in range(STATISTIC_COUNT):
        total = compute_block_sum(sums[statistic], scratch)
        if cuda.threadIdx.x == 0:
            block_sums[output, statistic, cuda.blockIdx.x] = total


@Kernel
def sum_statistics(block_sums: DeviceArray, totals: DeviceArray) -> None:
    """Reduce `block_sums` to `totals`. `blockIdx.y` is the output, `blockIdx.z` the statistic."""
    scratch = cuda.shared.array(BLOCK_THREADS, np.float64)
    output, statistic = cuda.blockIdx.y, cuda.blockIdx.z
    total = 0.0
    for block in range(cuda.threadIdx.x, block_sums.shape[2], cuda.blockDim.x):
        total += block_sums[output, statistic, block]
    total = compute_block_sum(total, scratch)
    if cuda.threadIdx.x == 0:
        totals[output, statistic] = total
