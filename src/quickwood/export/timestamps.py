"""Features of timestamps, which are int64 microseconds since the Unix epoch, as ONNX operators."""

from functools import cache

import numpy as np

from quickwood.data import MICROSECONDS_PER_SECOND, MISSING_TIMESTAMP, TimestampColumn
from quickwood.export.graph import GraphBuilder, TensorName
from quickwood.export.operations import add_divmod, add_search
from quickwood.features.calendar import (
    DAYS_PER_400_YEARS,
    MICROSECONDS_PER_DAY,
    CalendarField,
    extract_calendar_field,
)

# The Gregorian calendar repeats every 400 years, and so does any yearly daylight saving rule. No
# time zone has a transition before the first of these years, or an irregular one after the second.
_FIRST_TRANSITION_US, _REGULAR_START_US = np.array(["1800", "2100"], "M8[us]").view(np.int64)
_CYCLE_US = DAYS_PER_400_YEARS * MICROSECONDS_PER_DAY


def add_epoch_seconds(graph: GraphBuilder, timestamps: TensorName) -> TensorName:
    """Return `timestamps` as float64 seconds, with NaN for missing values."""
    microseconds = graph.cast_tensor(timestamps, np.float64)
    seconds = graph.add_node("Div", microseconds, float(MICROSECONDS_PER_SECOND))
    return graph.add_node("Where", _add_missing_mask(graph, timestamps), np.nan, seconds)


def add_calendar_field(
    graph: GraphBuilder, timestamps: TensorName, time_zone: str | None, field: CalendarField
) -> TensorName:
    """Return `extract_calendar_field` of `timestamps`, as float64."""
    is_missing = _add_missing_mask(graph, timestamps)
    local_times = graph.add_node("Where", is_missing, 0, timestamps)
    if time_zone not in (None, "UTC"):
        local_times = graph.add_node(
            "Add", local_times, _add_utc_offsets(graph, local_times, time_zone)
        )
    days, time_of_day = add_divmod(graph, local_times, MICROSECONDS_PER_DAY)
    if field == "hour":
        microseconds = graph.cast_tensor(time_of_day, np.float64)
        hours = graph.add_node("Div", microseconds, MICROSECONDS_PER_DAY / 24)
        values = graph.cast_tensor(hours, np.float32)
    else:
        period = 7 if field == "weekday" else DAYS_PER_400_YEARS
        midnights = TimestampColumn(np.arange(period) * MICROSECONDS_PER_DAY)
        table = extract_calendar_field(midnights, field).astype(np.int16)
        values = graph.add_node("Gather", table, graph.add_node("Mod", days, period))
    return graph.add_node("Where", is_missing, np.nan, graph.cast_tensor(values, np.float64))


def _add_missing_mask(graph: GraphBuilder, timestamps: TensorName) -> TensorName:
    return graph.add_node("Equal", timestamps, MISSING_TIMESTAMP)


def _add_utc_offsets(graph: GraphBuilder, timestamps: TensorName, time_zone: str) -> TensorName:
    """Return the offset of `time_zone` at each of `timestamps`, in microseconds."""
    last_instants, offsets = _find_transitions(time_zone)
    elapsed = graph.add_node("Sub", timestamps, _REGULAR_START_US)
    in_first_cycle = graph.add_node(
        "Add", graph.add_node("Mod", elapsed, _CYCLE_US), _REGULAR_START_US
    )
    instants = graph.add_node(
        "Where", graph.add_node("Less", elapsed, 0), timestamps, in_first_cycle
    )
    return graph.add_node("Gather", offsets, add_search(graph, instants, last_instants))


@cache
def _find_transitions(time_zone: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the last microsecond before each change of the UTC offset, and all the offsets.

    They come from the conversion that prediction uses, sampled daily and refined by bisection.
    """

    def compute_offsets(timestamps: np.ndarray) -> np.ndarray:
        return TimestampColumn(timestamps, time_zone).to_local_timestamps() - timestamps

    end = _REGULAR_START_US + _CYCLE_US + MICROSECONDS_PER_DAY
    days = np.arange(_FIRST_TRANSITION_US, end, MICROSECONDS_PER_DAY)
    daily_offsets = compute_offsets(days)
    changes = np.flatnonzero(np.diff(daily_offsets))
    before, after = days[changes], days[changes + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        is_unchanged = compute_offsets(middle) == daily_offsets[changes]
        before = np.where(is_unchanged, middle, before)
        after = np.where(is_unchanged, after, middle)
    return before, daily_offsets[np.append(changes, -1)]
