"""Detection of the few timestamps that are far from all others, such as 1970 or a mistyped year.

An outlier is separated from the inliers by a gap that is longer than their range. A long tail, as
in a log that grew over years or in birth dates, has no such gap.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quickwood.data.columns import MICROSECONDS_PER_SECOND, MISSING_TIMESTAMP, ColumnName

_MAX_OUTLIER_FRACTION = 0.01  # on each side
_MAX_OUTLIERS_IN_SMALL_SAMPLE = 3  # on each side, even if that exceeds _MAX_OUTLIER_FRACTION
_MIN_ROWS_PER_OUTLIER = 10
_MAX_GAP_TO_SPAN_RATIO = 1.5
_ALWAYS_PLAUSIBLE_GAP_US = 86_400 * MICROSECONDS_PER_SECOND


class TimestampRange(NamedTuple):
    """The first and the last timestamp that are not outliers."""

    start_us: int
    end_us: int

    @property
    def span_us(self) -> int:
        return self.end_us - self.start_us

    def find_outliers(self, timestamps_us: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return a mask of the timestamps outside the range. Missing ones are False."""
        is_outside = (timestamps_us < self.start_us) | (timestamps_us > self.end_us)
        return is_outside & (timestamps_us != MISSING_TIMESTAMP)


def compute_plausible_range(timestamps_us: NDArray[np.int64]) -> TimestampRange:
    """Return the range without outliers, in linear time and regardless of row order.

    Missing timestamps are ignored. If there are no others, the range is (0, 0).
    """
    values = timestamps_us[timestamps_us != MISSING_TIMESTAMP]
    if not len(values):
        return TimestampRange(0, 0)
    tail_size = min(
        max(math.ceil(_MAX_OUTLIER_FRACTION * len(values)), _MAX_OUTLIERS_IN_SMALL_SAMPLE),
        len(values) // _MIN_ROWS_PER_OUTLIER,
    )
    first_index, last_index = tail_size, len(values) - 1 - tail_size
    values.partition((first_index, last_index))
    return TimestampRange(
        _find_last_inlier(np.sort(values[: first_index + 1])[::-1], values[last_index]),
        _find_last_inlier(np.sort(values[last_index:]), values[first_index]),
    )


def find_timestamp_outliers(timestamps_us: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return a mask of the `timestamps_us` outside `compute_plausible_range(timestamps_us)`."""
    return compute_plausible_range(timestamps_us).find_outliers(timestamps_us)


def describe_timestamp_outliers(
    column_name: ColumnName, timestamps_us: NDArray[np.int64], is_outlier: NDArray[np.bool_]
) -> str:
    """Return a message prefix with the count and the first of `timestamps_us[is_outlier]`."""
    row = int(is_outlier.argmax())
    count = int(is_outlier.sum())
    inliers = timestamps_us[~is_outlier & (timestamps_us != MISSING_TIMESTAMP)]
    message = f"column {column_name!r} has {count:,} outlying timestamp{'s' * (count != 1)}"
    message += f", first {format_timestamp(timestamps_us[row])} (row {row + 1:,})"
    if not len(inliers):
        return message
    start, end = format_timestamp(inliers.min()), format_timestamp(inliers.max())
    return f"{message}, while the other rows are from {start} to {end}"


def format_timestamp(timestamp_us: int | np.integer) -> str:
    """Format a timestamp in UTC to the second. Unlike `datetime`, this supports any year."""
    return str(np.datetime64(int(timestamp_us), "us").astype("M8[s]")).replace("T", " ")


def _find_last_inlier(tail: NDArray[np.int64], opposite_bound_us: int) -> int:
    """Return the last timestamp of `tail` before the first outlier gap.

    `tail` is sorted by increasing distance from `opposite_bound_us`, the quantile at the other end
    of the data. An outlier gap exceeds both `_ALWAYS_PLAUSIBLE_GAP_US` and `_MAX_GAP_TO_SPAN_RATIO`
    times that distance.
    """
    spans = np.abs(tail.astype(np.float64) - float(opposite_bound_us))  # int64 could overflow
    max_gaps = np.maximum(_MAX_GAP_TO_SPAN_RATIO * spans[:-1], _ALWAYS_PLAUSIBLE_GAP_US)
    is_before_gap = np.append(np.diff(spans) > max_gaps, True)
    return int(tail[is_before_gap.argmax()])
