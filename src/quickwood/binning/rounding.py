"""The rule that keeps floating-point rounding errors out of bin thresholds and feature crosses.

`merge_equal_values` decides which values are equal up to rounding, and `place_threshold` puts
the boundary between two distinct values where rounding an input does not change its side.
"""

import numpy as np

from quickwood.jit.compiler import inline_function

# Relative errors that a short computation accumulates, such as the sine of an unreduced angle.
_FLOAT64_TOLERANCE = 2.0**-32
_FLOAT32_TOLERANCE = 2.0**-20
# A column that is constant up to rounding has no gaps to compare with, so it gets a few ULPs.
_FLOAT64_CONSTANT_TOLERANCE = 2.0**-46
_FLOAT32_CONSTANT_TOLERANCE = 2.0**-21
_MAX_ABSOLUTE_ERROR = 2.0**-10  # integers and millisecond timestamps differ by more
_MAX_WIDTH_TO_GAP_RATIO = 2.0**-8
_MAX_MAJORITY_CLUSTER_SIZE = 32
_THRESHOLD_MARGIN = 2.0**-22  # relative; covers the float32 rounding of both neighbours


@inline_function
def merge_equal_values(values: np.ndarray, weights: np.ndarray) -> tuple[int, float]:
    """Compact sorted `values` and their `weights` in place, to one entry per distinct value.

    Values that differ only by rounding are equal. NaN and rows of zero weight are dropped.
    Returns the number of distinct values and their total weight.
    """
    distinct_count, total_weight = 0, 0.0
    for index in range(len(values)):
        value, weight = values[index], weights[index]
        if value != value or weight <= 0:
            continue
        total_weight += weight
        if distinct_count > 0 and value == values[distinct_count - 1]:
            weights[distinct_count - 1] += weight
        else:
            values[distinct_count], weights[distinct_count] = value, weight
            distinct_count += 1
    return _merge_clusters(values[:distinct_count], weights, total_weight), total_weight


@inline_function
def _merge_clusters(values: np.ndarray, weights: np.ndarray, total_weight: float) -> int:
    """Merge each cluster of `values` that differ only by rounding, and return the new length.

    `values` are distinct and ascending. In place, a cluster becomes its first value with the sum
    of its `weights`. A cluster must be within the tolerance of its precision, and much narrower
    than the gaps on both sides, so densely spaced values stay distinct at any magnitude.
    """
    value_count = len(values)
    if value_count == 0:
        return 0
    # Cancellation leaves errors near zero that are relative to the operands, not to the result.
    min_magnitude = min(1.0, max(abs(values[0]), abs(values[-1])))
    merged_count, start, gap_before = 0, 0, np.inf
    while start < value_count:
        end = start + 1
        weight = weights[start]
        if end < value_count and values[end] - values[start] <= (
            gap_before * _MAX_WIDTH_TO_GAP_RATIO
        ):
            end = _find_cluster_end(values, weights, start, gap_before, min_magnitude, total_weight)
            for index in range(start + 1, end):
                weight += weights[index]
        if end < value_count:
            gap_before = values[end] - values[end - 1]
        values[merged_count], weights[merged_count] = values[start], weight
        merged_count += 1
        start = end
    return merged_count


@inline_function
def _find_cluster_end(
    values: np.ndarray,
    weights: np.ndarray,
    start: int,
    gap_before: float,
    min_magnitude: float,
    total_weight: float,
) -> int:
    """Return the exclusive end of the widest cluster that begins at index `start`."""
    first_value = values[start]
    magnitude = max(abs(first_value), min_magnitude)
    max_width = min(
        _FLOAT32_TOLERANCE * magnitude, _MAX_WIDTH_TO_GAP_RATIO * gap_before, _MAX_ABSOLUTE_ERROR
    )
    end, weight, is_float32 = start + 1, weights[start], _is_float32_fraction(first_value)
    for index in range(start + 1, len(values)):
        width = values[index] - first_value
        weight += weights[index]
        # A large cluster with most of the weight is real data next to an outlier or a sentinel.
        is_majority = index - start >= _MAX_MAJORITY_CLUSTER_SIZE and 2 * weight > total_weight
        if is_majority or not width <= max_width:
            break
        is_float32 |= _is_float32_fraction(values[index])
        gap_after = values[index + 1] - values[index] if index + 1 < len(values) else np.inf
        if width <= _get_max_error(magnitude, min(gap_before, gap_after), is_float32):
            end = index + 1
    return end


@inline_function
def _get_max_error(magnitude: float, gap: float, is_float32: bool) -> float:
    """Return the maximum width of a cluster whose nearest other value is `gap` away."""
    if gap == np.inf:
        tolerance = _FLOAT32_CONSTANT_TOLERANCE if is_float32 else _FLOAT64_CONSTANT_TOLERANCE
        return tolerance * magnitude
    max_error = _FLOAT64_TOLERANCE * max(magnitude, gap)
    if is_float32:
        max_error = max(max_error, _FLOAT32_TOLERANCE * magnitude)
    return min(max_error, _MAX_WIDTH_TO_GAP_RATIO * gap)


@inline_function
def _is_float32_fraction(value: float) -> bool:
    """Return whether `value` is a float32 other than an integer, which is exact in any type."""
    return bool(np.float32(value) == value and np.floor(value) != value)


@inline_function
def place_threshold(lower: float, upper: float, max_shift: float) -> float:
    """Return the smallest value of the bin that starts between the values `lower` < `upper`.

    Two integers get their midpoint. Otherwise it is just below the midpoint, halfway between two
    adjacent float32 numbers, so any input and its float32 rounding fall on the same side. If that
    moves it by more than both `max_shift` and a quarter of the gap, float32 cannot resolve the
    values, and the midpoint is kept.
    """
    midpoint = lower / 2 + upper / 2
    magnitude = max(abs(lower), abs(upper))
    if not midpoint > lower:  # the values are adjacent floats, or `lower` is -inf
        midpoint, magnitude = upper, abs(upper)
    if np.floor(lower) == lower and np.floor(upper) == upper:
        return midpoint
    upper_float32 = np.float32(midpoint - _THRESHOLD_MARGIN * magnitude)
    lower_float32 = np.nextafter(upper_float32, np.float32(-np.inf))
    threshold = np.float64(lower_float32) / 2 + np.float64(upper_float32) / 2
    is_within_max_shift = np.isfinite(threshold) and 0 <= midpoint - threshold <= max(
        max_shift, upper / 4 - lower / 4
    )
    return float(threshold) if is_within_max_shift else midpoint
