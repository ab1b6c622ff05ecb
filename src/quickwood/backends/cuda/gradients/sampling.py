"""Row sampling kernels: uniform, bootstrap, GOSS and MVS.

They follow `backends.cpu.sampling`, and use the same random numbers. GOSS and MVS sample each range
of `BLOCK_SIZE` rows independently, with one thread block.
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
from quickwood.backends.cuda.bits import UNIFORM_RESOLUTION, draw_uniform
from quickwood.backends.cuda.collectives import compute_block_max, compute_block_sum
from quickwood.backends.cuda.gradients.buffer import GradientBuffer
from quickwood.backends.cuda.language import (
    BLOCK_THREADS,
    DeviceArray,
    Kernel,
    cuda,
    get_thread_count,
    get_thread_index,
)
from quickwood.backends.cuda.trees import TreeArrays, get_leaf_count
from quickwood.backends.row_shard import BLOCK_SIZE


@Kernel
def sample_uniform(seed: int, rate: float, buffer: GradientBuffer) -> None:
    """Keep each row with probability `rate`, without reweighting."""
    for row in range(get_thread_index(), len(buffer.multipliers), get_thread_count()):
        buffer.multipliers[row] = 1.0 if draw_uniform(seed, row) < np.float32(rate) else 0.0


@Kernel
def sample_bootstrap(seed: int, rate: float, buffer: GradientBuffer) -> None:
    """Draw a Poisson(`rate`) count per row by inverting its distribution function."""
    for row in range(get_thread_index(), len(buffer.multipliers), get_thread_count()):
        probability = math.exp(-rate)
        remainder = draw_uniform(seed, row) - probability
        count = 0
        while remainder >= 0 and count < MAX_BOOTSTRAP_COUNT:
            count += 1
            probability *= rate / count
            remainder -= probability
        buffer.multipliers[row] = count


def _divide_importances(
    importances: DeviceArray, row_count: int, threshold: float, scratch: DeviceArray
) -> tuple[float, float]:
    """Return the number of importances above `threshold`, and the sum of the others."""
    top_count = remaining_sum = 0.0
    for index in range(cuda.threadIdx.x, row_count, cuda.blockDim.x):
        if importances[index] > threshold:
            top_count += 1.0
        else:
            remaining_sum += importances[index]
    return compute_block_sum(top_count, scratch), compute_block_sum(remaining_sum, scratch)


@Kernel
def sample_goss(seed: int, rate: float, buffer: GradientBuffer) -> None:
    """Gradient-based one-side sampling: keep the top rows, and reweight a sample of the rest."""
    scratch = cuda.shared.array(BLOCK_THREADS, np.float64)
    importances = cuda.shared.array(BLOCK_SIZE, np.float64)
    output_count, total_row_count = buffer.gradients.shape
    for start in range(cuda.blockIdx.x * BLOCK_SIZE, total_row_count, cuda.gridDim.x * BLOCK_SIZE):
        row_count = min(total_row_count - start, BLOCK_SIZE)
        threshold = 0.0
        for index in range(cuda.threadIdx.x, row_count, cuda.blockDim.x):
            importance = 0.0
            for output in range(output_count):
                gradient = np.float64(buffer.gradients[output, start + index])
                importance += abs(gradient * buffer.hessians[output, start + index])
            importances[index] = importance
            threshold = max(threshold, importance)

        # Bisect on the logarithm of the threshold.
        threshold = compute_block_max(threshold, scratch)
        top_count, log_step = 0.0, GOSS_LOG_RANGE
        for _ in range(GOSS_BISECTION_COUNT):
            log_step /= 2
            candidate = threshold * math.exp(-log_step)
            candidate_count = _divide_importances(importances, row_count, candidate, scratch)[0]
            if candidate_count <= GOSS_TOP_FRACTION * rate * row_count:
                threshold, top_count = candidate, candidate_count

        probability = (rate * row_count - top_count) / (row_count - top_count)
        for index in range(cuda.threadIdx.x, row_count, cuda.blockDim.x):
            weight = 1 / probability if draw_uniform(seed, start + index) < probability else 0.0
            buffer.multipliers[start + index] = 1.0 if importances[index] > threshold else weight


def _compute_mean_magnitude(tree: TreeArrays, scratch: DeviceArray) -> float:
    """Return the mean absolute leaf value of `tree`."""
    leaf_count, values_per_leaf = get_leaf_count(tree), tree.values.shape[1]
    total = 0.0
    for leaf in range(cuda.threadIdx.x, leaf_count, cuda.blockDim.x):
        for output in range(values_per_leaf):
            total += abs(tree.values[leaf, output])
    return compute_block_sum(total, scratch) / (leaf_count * values_per_leaf)


@Kernel
def sample_mvs(
    seed: int, rate: float, buffer: GradientBuffer, last_tree: TreeArrays, learning_rate: float
) -> None:
    """Minimal variance sampling: probability proportional to importance, with inverse weights."""
    scratch = cuda.shared.array(BLOCK_THREADS, np.float64)
    importances = cuda.shared.array(BLOCK_SIZE, np.float64)
    hessian_factor = _compute_mean_magnitude(last_tree, scratch) / learning_rate
    output_count, total_row_count = buffer.gradients.shape
    for start in range(cuda.blockIdx.x * BLOCK_SIZE, total_row_count, cuda.gridDim.x * BLOCK_SIZE):
        row_count = min(total_row_count - start, BLOCK_SIZE)
        for index in range(cuda.threadIdx.x, row_count, cuda.blockDim.x):
            squared_sum = 0.0
            for output in range(output_count):
                gradient = np.float64(buffer.gradients[output, start + index])
                hessian_term = buffer.hessians[output, start + index] * np.float64(hessian_factor)
                squared_sum += gradient * gradient + hessian_term * hessian_term
            importances[index] = math.sqrt(squared_sum)

        # Rows above the threshold have probability 1. Newton's method decreases it until the
        # probabilities sum to the sample size.
        sample_size, threshold = rate * row_count, math.inf
        for _ in range(MVS_ITERATION_COUNT):
            top_count, other_sum = _divide_importances(importances, row_count, threshold, scratch)
            if top_count >= sample_size or other_sum == 0:
                break
            threshold = other_sum / (sample_size - top_count)

        for index in range(cuda.threadIdx.x, row_count, cuda.blockDim.x):
            probability = min(importances[index] / threshold, 1.0)
            # Adding the resolution excludes a probability of 0, and bounds the weight.
            is_sampled = draw_uniform(seed, start + index) + UNIFORM_RESOLUTION <= probability
            buffer.multipliers[start + index] = 1 / probability if is_sampled else 0.0


SAMPLING_KERNELS = {
    "uniform": sample_uniform,
    "bootstrap": sample_bootstrap,
    "goss": sample_goss,
    "mvs": sample_mvs,
}
