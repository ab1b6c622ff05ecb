"""The split criterion, in float32 and quantized units. It follows `cpu.learner.split.criterion`."""

import math
from typing import Any

import numpy as np

from quickwood.backends.constants import NOISE_GAIN_FACTOR
from quickwood.backends.cuda.bin_matrix import BIN_BITS, MAX_BIN_COUNT
from quickwood.backends.cuda.bits import create_float32, encode_float32, get_float32_bits
from quickwood.backends.cuda.gain import compute_leaf_value
from quickwood.backends.cuda.learner.state import (
    L1,
    L2,
    MIN_GAIN,
    MIN_HESSIAN,
    LearnerState,
    get_column_start,
    get_search_stop,
    load_sums,
)

type Sums = tuple[int, int, int]  # of gradients, hessians and rows
# l1, l2, the minimum hessian sum and row count of a child, and `Criterion.is_constrained`.
type Limits = tuple[Any, Any, int, int, bool]

TRIANGULAR_SCALE = math.sqrt(6)  # the difference of two uniform variables has variance 1/6

# From the most significant bit, the key of a cut holds its score, the leading bits of its gain, and
# its inverted missing-value side and bin. The largest key is therefore the first of the best cuts.
_CUT_BITS = BIN_BITS + 1
_CUT_MASK = (1 << _CUT_BITS) - 1
_SCORE_SHIFT = 31
_FLOAT_MASK = (1 << _SCORE_SHIFT) - 1
_GAIN_MASK = _FLOAT_MASK ^ _CUT_MASK


def encode_cut(score: Any, gain: Any, missing_right: int, last_left_bin: int) -> int:
    """Return a positive int64 that sorts cuts by `score`. `gain` must be positive."""
    cut = _CUT_MASK - (missing_right << BIN_BITS) - last_left_bin
    return (encode_float32(score) << _SCORE_SHIFT) | (get_float32_bits(gain) & _GAIN_MASK) | cut


def decode_cut(key: int) -> tuple[int, int]:
    """Return the `missing_right` and `last_left_bin` of a key."""
    cut = _CUT_MASK - (key & _CUT_MASK)
    return cut >> BIN_BITS, cut & (MAX_BIN_COUNT - 1)


def decode_gain(key: int, is_randomized: bool) -> Any:
    """Return the gain of a key. Without randomization it equals the score, which is exact."""
    return create_float32(key & _GAIN_MASK if is_randomized else key >> _SCORE_SHIFT & _FLOAT_MASK)


def load_limits(state: LearnerState) -> Limits:
    """Return the current tree's penalties and limits."""
    criterion, scale = state.criterion, state.criterion.scale
    l1, l2, min_hessian = np.float32(scale[L1]), np.float32(scale[L2]), int(scale[MIN_HESSIAN])
    return l1, l2, min_hessian, criterion.min_samples_leaf, criterion.is_constrained


def _compute_loss_reduction(gradient: Any, hessian: Any, l1: Any, old: Any, new: Any) -> Any:
    """Return twice the decrease of the objective when a leaf value changes from `old` to `new`."""
    quadratic = (old - new) * (gradient + gradient + hessian * (new + old))
    return quadratic + (abs(old) - abs(new)) * (l1 + l1)


def compute_gain(
    limits: Limits, left: Sums, total: Sums, lower: Any, upper: Any, direction: int, extra_l2: Any
) -> Any:
    """Return the gain of a cut, or 0 if it violates a limit or the monotone `direction`.

    Leaf values are bounded by `lower` and `upper`, and the children have the penalty `extra_l2`.
    """
    l1, parent_l2, min_hessian, min_samples_leaf, is_constrained = limits
    if min(left[2], total[2] - left[2]) < min_samples_leaf:
        return np.float32(0)
    if min(left[1], total[1] - left[1]) < min_hessian:
        return np.float32(0)
    l2 = parent_l2 + extra_l2
    gradient, hessian = np.float32(np.int32(total[0])), np.float32(np.int32(total[1]))
    left_gradient = np.float32(np.int32(left[0]))
    left_hessian = np.float32(np.int32(left[1])) + l2
    right_gradient = np.float32(np.int32(total[0] - left[0]))
    right_hessian = np.float32(np.int32(total[1] - left[1])) + l2
    # The penalties apply once per child, but only once to the parent.
    if not is_constrained:
        inverse_hessian = np.float32(1) / (hessian + l2 + l2)
        cross = left_gradient * right_hessian - right_gradient * left_hessian
        penalty = gradient * inverse_hessian * gradient * (l2 + extra_l2) / (hessian + parent_l2)
        return cross / (left_hessian * right_hessian) * (cross * inverse_hessian) - penalty
    value = compute_leaf_value(gradient, hessian + l2, l1, lower, upper)
    left_value = compute_leaf_value(left_gradient, left_hessian, l1, lower, upper)
    right_value = compute_leaf_value(right_gradient, right_hessian, l1, lower, upper)
    if (right_value - left_value) * np.float32(direction) < 0:
        return np.float32(0)
    gain = _compute_loss_reduction(left_gradient, left_hessian, l1, value, left_value)
    gain += _compute_loss_reduction(right_gradient, right_hessian, l1, value, right_value)
    return gain - (l2 * value * value + (l1 + l1) * abs(value))


def compute_min_gain(state: LearnerState, first_leaf: int) -> tuple[float, float]:
    """Return the gain that a search must exceed (inf if none can), and its unsplit score."""
    criterion, histograms = state.criterion, state.histograms
    noise_gain = parent_score = 0.0
    present_count = 0
    for leaf in range(first_leaf, get_search_stop(state, first_leaf)):
        for output in range(histograms.output_count):
            start = get_column_start(histograms, int(state.leaves.slots[leaf]), output, 0)
            gradient, hessian, row_count = load_sums(histograms, start, histograms.bin_count - 1)
            if gradient != 0 or not criterion.has_class_outputs:
                present_count += 1
                inverse_hessian = 1 / max(hessian + criterion.scale[L2], 1.0)
                ratio = gradient * inverse_hessian
                noise_gain += NOISE_GAIN_FACTOR * (1 + ratio * ratio) * row_count * inverse_hessian
                parent_score += ratio * gradient
    if present_count <= criterion.has_class_outputs:
        return math.inf, parent_score
    return max(noise_gain, criterion.scale[MIN_GAIN]), parent_score


def compute_score_increase(gain: float, parent_score: float) -> float:
    """Return `sqrt(gain + parent_score) - sqrt(parent_score)`, to which CatBoost adds noise."""
    return gain / (math.sqrt(gain + parent_score) + math.sqrt(parent_score))
