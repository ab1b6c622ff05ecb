"""From the best gain of a numerical feature to a threshold and the statistics of its children."""

from quickwood.backends.cpu.gain import compute_leaf_value
from quickwood.backends.cpu.learner.records import MAX_BIN_COUNT, LeafInfo, SplitInfo
from quickwood.backends.cpu.learner.split.criterion import SplitCriterion
from quickwood.jit.compiler import inline_function
from quickwood.jit.cross_lane import count_true
from quickwood.jit.spans import Float32Span, Int32Span
from quickwood.jit.vectors import LANE_COUNT, load


@inline_function
def locate_gain(gain: float, gains: Float32Span, width: int, side_count: int) -> tuple[int, int]:
    """Return the missing-value side and the index of the first cut that has this gain."""
    for side in range(side_count):
        side_gains = gains[side * MAX_BIN_COUNT :]
        for index in range(0, width, LANE_COUNT):
            if count_true(load(side_gains, index, LANE_COUNT) == gain):
                while side_gains[index] != gain:
                    index += 1
                return side, index
    return 0, 0


@inline_function
def locate_compact_cut(gain: float, gains: Float32Span, cuts: Int32Span) -> int:
    """Return the lowest of the unordered compact `cuts` that has this gain."""
    lowest_cut = MAX_BIN_COUNT
    for index in range(len(cuts)):
        lowest_cut = min(lowest_cut, cuts[index] if gains[index] == gain else MAX_BIN_COUNT)
    return lowest_cut


@inline_function
def describe_split(
    criterion: SplitCriterion,
    leaf: LeafInfo,
    split: SplitInfo,
    histogram: Int32Span,
    width: int,
    direction: int,
) -> None:
    """Set `left_row_count`, and `midpoint` if the feature has a monotone `direction`."""
    cut, missing_right = split.last_left_bin, split.missing_right
    split.left_row_count = histogram[2 * width + cut] - missing_right * histogram[2 * width]
    if direction:
        l1, l2, lower, upper = criterion.l1, criterion.l2, leaf.lower_bound, leaf.upper_bound
        left_gradient = histogram[cut] - missing_right * histogram[0]
        left_hessian = histogram[width + cut] - missing_right * histogram[width]
        right_gradient = histogram[width - 1] - left_gradient
        right_hessian = histogram[2 * width - 1] - left_hessian
        left_value = compute_leaf_value(left_gradient, left_hessian + l2, l1, lower, upper)
        right_value = compute_leaf_value(right_gradient, right_hessian + l2, l1, lower, upper)
        split.midpoint = min(max((left_value + right_value) / 2, lower), upper)


@inline_function
def _break_split_ties(
    leaf: LeafInfo, split: SplitInfo, last_empty_bin: int, missing_count: int
) -> None:
    """Break ties in the threshold and missing direction of `split`, given its `left_row_count`.

    The threshold moves to the middle of the run of empty bins that ends at `last_empty_bin`. If no
    value is missing in the leaf, missing values go to the larger child.
    """
    if split.last_left_bin <= 0:
        return
    if split.left_row_count > (0 if split.missing_right else missing_count):
        split.last_left_bin = (split.last_left_bin + last_empty_bin + 1) // 2
    if missing_count == 0:
        split.missing_right = 2 * split.left_row_count < leaf.row_count


@inline_function
def center_threshold(leaf: LeafInfo, split: SplitInfo, counts: Int32Span, bin_count: int) -> None:
    """Center the threshold of `split` and set its missing direction, from prefix-sum `counts`."""
    cut = split.last_left_bin
    while cut + 2 < bin_count and counts[cut + 1] == counts[cut]:
        cut += 1
    _break_split_ties(leaf, split, cut, counts[0])


@inline_function
def finish_split_from_rows(
    leaf: LeafInfo, split: SplitInfo, bins: Int32Span, bin_count: int
) -> None:
    """Set `left_row_count` and center the unconstrained `split`, from the leaf's row `bins`."""
    cut, next_bin = split.last_left_bin, bin_count - 1
    left_count = missing_count = 0
    for index in range(len(bins)):
        left_count += bins[index] <= cut
        missing_count += bins[index] == 0
        next_bin = min(next_bin, bins[index] if bins[index] > cut else MAX_BIN_COUNT)
    split.left_row_count = left_count - split.missing_right * missing_count
    _break_split_ties(leaf, split, max(cut, next_bin - 1), missing_count)
