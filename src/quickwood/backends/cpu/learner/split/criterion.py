"""The split criterion: the gain in the regularized second-order objective, for every cut."""

import numpy as np

from quickwood.backends.cpu.gain import compute_leaf_value, compute_leaf_values
from quickwood.backends.cpu.learner.records import (
    MAX_BIN_COUNT,
    MAX_HISTOGRAM_SUM,
    LeafInfo,
    SplitInfo,
)
from quickwood.backends.params import TreeParams
from quickwood.jit.compiler import inline_function
from quickwood.jit.cross_lane import reduce_max
from quickwood.jit.spans import Float32Span, Int32Span
from quickwood.jit.structs import Struct
from quickwood.jit.vectors import (
    LANE_COUNT,
    Vector,
    absolute,
    broadcast,
    convert,
    load,
    maximum,
    minimum,
    store,
    where,
)

# A feature's gains: every cut with missing values on the left, then with them on the right.
GAIN_COUNT = 2 * MAX_BIN_COUNT
_MAX_PENALTY = 2.0**48  # keeps the products of penalized sums within float32


class SplitCriterion(Struct):
    """The penalties and limits of a split. `set_units` converts them to quantized units."""

    is_constrained: bool  # by l1, max_delta_step or a monotone constraint
    min_samples_leaf: int
    real_l1: float
    real_l2: float
    real_min_hessian: float
    real_min_gain: float

    gradient_unit: float
    hessian_unit: float
    l1: float
    l2: float
    min_hessian: int
    min_gain: float

    def __init__(self, params: TreeParams) -> None:
        super().__init__(
            is_constrained=params.is_constrained,
            min_samples_leaf=params.min_samples_leaf,
            real_l1=params.l1,
            real_l2=params.l2,
            real_min_hessian=params.min_child_weight,
            real_min_gain=params.min_split_gain,
        )


@inline_function
def set_units(criterion: SplitCriterion, gradient_unit: float, hessian_unit: float) -> None:
    """Convert the penalties and limits for histograms that are quantized in these units."""
    criterion.gradient_unit = gradient_unit
    criterion.hessian_unit = hessian_unit
    criterion.l1 = min(criterion.real_l1 / gradient_unit, _MAX_PENALTY)
    criterion.l2 = min(criterion.real_l2 / hessian_unit, _MAX_PENALTY)
    min_hessian = np.ceil(criterion.real_min_hessian / hessian_unit)
    criterion.min_hessian = int(min(max(min_hessian, 1.0), MAX_HISTOGRAM_SUM))
    criterion.min_gain = criterion.real_min_gain / (gradient_unit**2 / hessian_unit)


@inline_function
def is_better_split(priority: int, score: float, feature: int, other: SplitInfo) -> bool:
    """Compare by priority, then score. Ties go to the lower feature index, in any memory layout."""
    if priority != other.priority:
        return priority > other.priority
    return score > other.score or (score == other.score and feature < other.feature)


@inline_function
def _compute_loss_reduction(
    gradients: Vector, hessians: Vector, l1: float, old_value: float, new_values: Vector
) -> Vector:
    """Return twice the decrease of the objective when a leaf value changes.

    It is a product of differences, because float32 cannot subtract the two objectives accurately.
    """
    quadratic = (old_value - new_values) * (2 * gradients + hessians * (new_values + old_value))
    return quadratic + (abs(old_value) - absolute(new_values)) * (2 * l1)


@inline_function
def compute_gains(
    criterion: SplitCriterion,
    leaf: LeafInfo,
    histogram: Int32Span,
    width: int,
    missing_right: int,
    direction: int,
    extra_l2: float,
    gains: Float32Span,
    accumulate: bool,
) -> float:
    """Write the gain of a cut after each bin to `gains[:width]`, and return the largest there.

    `histogram` is one feature's three planes of `width` prefix sums, and `direction` its monotone
    constraint. A cut that violates a limit gains 0. With `accumulate`, the gains are added.
    """
    is_constrained, l1, l2 = criterion.is_constrained, criterion.l1, criterion.l2 + extra_l2
    min_samples_leaf, min_hessian = criterion.min_samples_leaf, criterion.min_hessian
    gradient_sum = histogram[width - 1]
    hessian_sum = histogram[2 * width - 1]
    row_count = histogram[3 * width - 1]
    moved_gradient = moved_hessian = moved_count = 0  # bin 0, if it moves to the right side
    if missing_right:
        moved_gradient = histogram[0]
        moved_hessian = histogram[width]
        moved_count = histogram[2 * width]

    # The valid prefix sums of the row counts. No threshold follows the last bin.
    min_count = min(moved_count + min_samples_leaf, row_count)
    max_count = max(min(row_count + moved_count - min_samples_leaf, row_count - 1), -1)

    lower, upper = leaf.lower_bound, leaf.upper_bound
    parent_value = 0.0
    inverse_hessian = 1 / max(hessian_sum + 2 * l2, 1.0)
    # The two children pay the penalties twice where the parent paid them once.
    if is_constrained:
        parent_value = compute_leaf_value(gradient_sum, hessian_sum + l2, l1, lower, upper)
        penalty = l2 * parent_value * parent_value + 2 * l1 * abs(parent_value)
    else:
        parent_inverse = 1 / max(hessian_sum + criterion.l2, 1.0)
        penalty = float(gradient_sum) * gradient_sum * (parent_inverse - inverse_hessian)

    max_gains = broadcast(0, np.float32, LANE_COUNT)
    for bin_index in range(0, width, LANE_COUNT):
        left_gradient_sums = load(histogram, bin_index, LANE_COUNT) - moved_gradient
        left_hessian_sums = load(histogram, width + bin_index, LANE_COUNT) - moved_hessian
        counts = load(histogram, 2 * width + bin_index, LANE_COUNT)
        right_hessian_sums = hessian_sum - left_hessian_sums
        is_valid = (counts >= min_count) & (counts <= max_count)
        is_valid &= minimum(left_hessian_sums, right_hessian_sums) >= min_hessian
        left_gradients = convert(left_gradient_sums, np.float32)
        right_gradients = convert(gradient_sum - left_gradient_sums, np.float32)
        left_hessians = convert(left_hessian_sums, np.float32) + l2
        right_hessians = convert(right_hessian_sums, np.float32) + l2
        if is_constrained:
            left_values = compute_leaf_values(left_gradients, left_hessians, l1, lower, upper)
            right_values = compute_leaf_values(right_gradients, right_hessians, l1, lower, upper)
            is_valid &= (right_values - left_values) * direction >= 0
            cut_gains = _compute_loss_reduction(
                left_gradients, left_hessians, l1, parent_value, left_values
            )
            cut_gains += _compute_loss_reduction(
                right_gradients, right_hessians, l1, parent_value, right_values
            )
        else:  # the same formula with the unbounded values substituted, which saves a division
            cross = left_gradients * right_hessians - right_gradients * left_hessians
            cut_gains = cross / (left_hessians * right_hessians) * (cross * inverse_hessian)
        cut_gains = where(is_valid, cut_gains - penalty, 0)
        if accumulate:
            cut_gains += load(gains, bin_index, LANE_COUNT)
        store(gains, bin_index, cut_gains)
        max_gains = maximum(cut_gains, max_gains)
    return reduce_max(max_gains)
