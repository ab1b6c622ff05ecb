"""Weighted quantiles of the residuals in each leaf, by radix selection.

Each pass finds the next digit of every leaf's quantile, from the most significant one.
"""

from typing import NamedTuple

import numpy as np

from quickwood.backends.cuda.bits import decode_float64, encode_float64
from quickwood.backends.cuda.gradients.buffer import HESSIAN_BOUND, GradientBuffer, get_row_factor
from quickwood.backends.cuda.language import (
    DeviceArray,
    Kernel,
    cuda,
    get_thread_count,
    get_thread_index,
)
from quickwood.backends.cuda.leaves.newton import get_fixed_point_scale
from quickwood.backends.cuda.trees import FIRST_OUTPUT, TreeArrays, get_leaf_count

_KEY_BITS, _DIGIT_BITS = 64, 4
DIGIT_COUNT = 1 << _DIGIT_BITS
DIGIT_SHIFTS = range(_KEY_BITS - _DIGIT_BITS, -1, -_DIGIT_BITS)
_FIRST_SHIFT = DIGIT_SHIFTS[0]
_MIN_FIRST_DIGIT = -DIGIT_COUNT // 2  # the first digit is signed
REPLICA_COUNT = 8  # of each sum, which reduces the contention of atomics


class RadixSelection(NamedTuple):
    """Arrays by output within the leaf, and then by leaf."""

    digit_weights: DeviceArray  # fixed-point sums, by replica and digit, flattened
    prefixes: DeviceArray  # the digits that have been found
    remaining_weights: DeviceArray  # to pass among the rows that start with the prefix


def _get_first_key(shift: int, prefix: int) -> int:
    """Return the leading bits, down to `shift`, of the smallest key that starts with `prefix`."""
    return _MIN_FIRST_DIGIT if shift == _FIRST_SHIFT else prefix << _DIGIT_BITS


@Kernel
def sum_digit_weights(
    shift: int,
    tree: TreeArrays,
    selection: RadixSelection,
    buffer: GradientBuffer,
    rows: tuple[DeviceArray, DeviceArray, DeviceArray, DeviceArray],
) -> None:
    """Sum the weights by the digit at `shift`, of the rows that start with their leaf's prefix."""
    multipliers, leaf_indices, target, margins = rows
    index = cuda.blockIdx.y
    output = int(tree.header[FIRST_OUTPUT]) + index
    scale = get_fixed_point_scale(buffer, output, HESSIAN_BOUND)  # a hessian is the row's weight
    offset = cuda.threadIdx.x % REPLICA_COUNT * DIGIT_COUNT
    for row in range(get_thread_index(), len(leaf_indices), get_thread_count()):
        leaf = int(leaf_indices[row])
        key = encode_float64(target[row] - margins[output, row])
        digit = (key >> shift) - _get_first_key(shift, int(selection.prefixes[index, leaf]))
        if 0 <= digit < DIGIT_COUNT:
            weight = get_row_factor(buffer.weights, row) * np.float64(scale)
            weight *= get_row_factor(multipliers, row)
            cuda.atomic.add(selection.digit_weights, (index, leaf, offset + digit), int(weight))


@Kernel
def select_digits(
    shift: int, tree: TreeArrays, selection: RadixSelection, levels: DeviceArray, max_value: float
) -> None:
    """Append the digit at `shift` to each prefix and clear the sums; at 0, set the leaf value."""
    weights = cuda.local.array(DIGIT_COUNT, np.int64)
    index = cuda.blockIdx.y
    for leaf in range(get_thread_index(), get_leaf_count(tree), get_thread_count()):
        total = 0
        for digit in range(DIGIT_COUNT):
            weights[digit] = 0
            for cell in range(digit, REPLICA_COUNT * DIGIT_COUNT, DIGIT_COUNT):
                weights[digit] += selection.digit_weights[index, leaf, cell]
                selection.digit_weights[index, leaf, cell] = 0
            total += int(weights[digit])
        remaining_weight = int(selection.remaining_weights[index, leaf])
        if shift == _FIRST_SHIFT:
            level = levels[int(tree.header[FIRST_OUTPUT]) + index]
            remaining_weight = min(max(int(level * total), 1), total)
        digit = 0
        while digit < DIGIT_COUNT - 1 and remaining_weight > weights[digit]:
            remaining_weight -= int(weights[digit])
            digit += 1
        prefix = _get_first_key(shift, int(selection.prefixes[index, leaf])) + digit
        selection.prefixes[index, leaf] = prefix
        selection.remaining_weights[index, leaf] = remaining_weight
        if shift == 0:
            value = decode_float64(prefix) if total > 0 else 0.0
            tree.values[leaf, index] = min(max(value, -max_value), max_value)
