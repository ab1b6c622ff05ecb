"""The segment of rows that are later than every training row.

Random folds and permutations suit rows from inside the training period. For later rows they leak:
an id's target encoding includes the id's future, and a final spike in the target is extrapolated
indefinitely. So a table with an event time also gets trees that are trained and validated in time
order.
"""

import warnings
from dataclasses import replace

import numpy as np

from quickwood.data import MICROSECONDS_PER_SECOND, MISSING_TIMESTAMP, ColumnName
from quickwood.data.timestamp_outliers import describe_timestamp_outliers, find_timestamp_outliers
from quickwood.estimators.auto.holdout import create_temporal_holdouts
from quickwood.estimators.auto.segments import Segment
from quickwood.estimators.fit_context import FitContext
from quickwood.estimators.root_split import RootSplit
from quickwood.features import TrainingFeatures
from quickwood.features.calendar import MICROSECONDS_PER_DAY

_MIN_ROW_COUNT = 2000
_MAX_MISSING_FRACTION = 0.2
# The table is sorted by a column if at most this fraction of its changes reverse direction.
_MAX_UNSORTED_FRACTION = 0.2
# Unsorted dates whose central 90% span more than this are an attribute, such as a birth date.
_MAX_UNSORTED_SPAN_US = 25 * 365 * MICROSECONDS_PER_DAY
# This fraction of the rows may follow the end of the training period, after a gap that is this many
# times the largest gap between the other rows.
_MAX_LATE_FRACTION = 0.005
_LATE_GAP_RATIO = 2


def find_event_time_column(fit_context: FitContext) -> ColumnName | None:
    """Return the time column that holds each row's event time, or None to train no forecast."""
    train_set = fit_context.train_set
    if train_set.group is not None or train_set.row_count < _MIN_ROW_COUNT:
        return None
    if train_set.table.matrix is not None:
        return None
    priorities = {}
    for name in fit_context.crossable_columns:
        if fit_context.schema[name].type_name != "time":
            continue
        timestamps_us = train_set.table[name].timestamps_us
        timestamps_us = timestamps_us[timestamps_us != MISSING_TIMESTAMP]
        if len(timestamps_us) <= (1 - _MAX_MISSING_FRACTION) * train_set.row_count:
            continue
        low, median, high = np.quantile(timestamps_us, [0.05, 0.5, 0.95])
        is_sorted = _is_mostly_sorted(timestamps_us)
        if is_sorted or high - low <= _MAX_UNSORTED_SPAN_US:
            # A log is usually sorted by event time, which is later than a sign-up time.
            priorities[name] = (is_sorted, median)
    return max(priorities, key=priorities.__getitem__, default=None)


def _is_mostly_sorted(timestamps_us: np.ndarray) -> bool:
    increase_count = np.count_nonzero(timestamps_us[1:] > timestamps_us[:-1])
    decrease_count = np.count_nonzero(timestamps_us[1:] < timestamps_us[:-1])
    change_count = increase_count + decrease_count
    return bool(min(increase_count, decrease_count) < _MAX_UNSORTED_FRACTION * change_count)


def clean_event_times(fit_context: FitContext, name: ColumnName) -> FitContext:
    """Return `fit_context` without the timestamps in column `name` that extend its time range.

    Outliers become missing, with a warning. Isolated late timestamps are clipped to the period end.
    """
    table = fit_context.train_set.table
    column = table[name]
    is_outlier = find_timestamp_outliers(column.timestamps_us)
    if is_outlier.any():
        description = describe_timestamp_outliers(name, column.timestamps_us, is_outlier)
        warnings.warn(f"{description}; training treats them as missing", stacklevel=2)
    timestamps_us = np.where(is_outlier, MISSING_TIMESTAMP, column.timestamps_us)
    timestamps_us = np.minimum(timestamps_us, _find_period_end(timestamps_us))
    if np.array_equal(timestamps_us, column.timestamps_us):
        return fit_context
    table = table.with_column(name, replace(column, timestamps_us=timestamps_us))
    return replace(fit_context, train_set=replace(fit_context.train_set, table=table))


def _find_period_end(timestamps_us: np.ndarray) -> int:
    """Return the last timestamp that precedes any unusual gap among the latest rows."""
    sorted_us = np.sort(timestamps_us[timestamps_us != MISSING_TIMESTAMP])
    late_count = int(_MAX_LATE_FRACTION * len(sorted_us))
    gaps = np.diff(sorted_us)
    first_late_gap = len(gaps) - late_count
    max_gap = _LATE_GAP_RATIO * gaps[late_count:first_late_gap].max()
    unusual_gaps = first_late_gap + np.flatnonzero(gaps[first_late_gap:] > max_gap)
    return int(sorted_us[unusual_gaps[0] if len(unusual_gaps) else -1])


def create_forecast_segment(features: TrainingFeatures, name: ColumnName) -> Segment | None:
    """Return the segment after the last timestamp of column `name`; None without a holdout."""
    timestamps_us = features.table[name].timestamps_us
    holdouts = create_temporal_holdouts(timestamps_us)
    if not holdouts:
        return None
    threshold = np.nextafter(timestamps_us.max() / MICROSECONDS_PER_SECOND, np.inf)
    feature_index = features.pipeline.passthrough_indices[name]
    root_split = RootSplit(feature_index, float(threshold), selects_right=True)
    return Segment("forecast", root_split, features.with_time_order(name), holdouts)
