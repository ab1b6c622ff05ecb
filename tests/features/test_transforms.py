import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from quickwood.data import (
    MICROSECONDS_PER_SECOND,
    MISSING_TIMESTAMP,
    CategoricalColumn,
    MultiCategoricalColumn,
    NumericColumn,
    Table,
    TimestampColumn,
)
from quickwood.features import ArithmeticFeature, CalendarFeature, ColumnValue, plan_features
from quickwood.features.transforms import TagCount, TagIndicator


@pytest.mark.parametrize("time_zone", [None, "Asia/Kolkata", "America/New_York"])
def test_calendar_features_match_pandas_in_training_time_zone(time_zone):
    start, end = ("1690", "2250") if time_zone is None else ("1975", "2035")
    timestamps = pd.date_range(start, end, freq="1303min", tz="UTC").as_unit("us")
    table = Table({"t": TimestampColumn(timestamps.asi8, time_zone)}, len(timestamps))
    local_times = timestamps.tz_convert(time_zone)
    expected_by_field = {
        "hour": local_times.hour + local_times.minute / 60,
        "weekday": local_times.day_of_week,
        "day of month": local_times.day,
        "day of year": local_times.day_of_year,
    }
    for field, expected in expected_by_field.items():
        assert_allclose(CalendarFeature("t", field).compute_values(table), expected, rtol=1e-6)


def test_missing_timestamp_gives_nan_features():
    column = TimestampColumn(np.array([MISSING_TIMESTAMP, 90 * MICROSECONDS_PER_SECOND]))
    table = Table({"t": column}, 2)
    assert_array_equal(ColumnValue("t").compute_values(table), [np.nan, 90])
    assert_array_equal(CalendarFeature("t", "weekday").compute_values(table), [np.nan, 3])


def test_plan_includes_only_calendar_features_that_vary_and_repeat():
    table = Table({"day": TimestampColumn(np.arange(20) * 86_400 * MICROSECONDS_PER_SECOND)}, 20)
    names = [transform.name for transform in plan_features(table).transforms]
    assert names == ["day", "weekday of day"]
    assert plan_features(table, monotone=["day"]).transforms == [ColumnValue("day")]


def test_arithmetic_feature_handles_zero_and_infinity():
    numerators = NumericColumn(np.array([0, 1, 1, np.inf]))
    denominators = NumericColumn(np.array([0, 0, -0.0, 2]))
    table = Table({"a": numerators, "b": denominators}, 4)
    ratio = ArithmeticFeature(ColumnValue("a"), "/", ColumnValue("b"))
    assert_array_equal(ratio.compute_values(table), [np.nan, np.inf, np.inf, np.inf])
    assert ArithmeticFeature(ColumnValue("a"), "-", ColumnValue("b"), 2.5).name == "a - 2.5 * b"


def test_tag_count_and_indicator_handle_empty_rows():
    tags = MultiCategoricalColumn(np.array([0, 0, 2, 2, 3, 3]), np.array([1, 2, 2], np.int32), 3)
    table = Table({"t": tags}, 5)
    assert TagCount("t").compute_values(table).tolist() == [0, 2, 0, 1, 0]
    assert TagIndicator("t", 1, "x").compute_values(table).tolist() == [0, 1, 0, 0, 0]
    assert TagIndicator("t", 2, "y").compute_values(table).tolist() == [0, 1, 0, 1, 0]


def test_ordinal_encoder_ranks_by_frequency_and_maps_unseen_to_nan():
    codes = np.concatenate([np.arange(1, 200), [7, 7, 9]]).astype(np.int32)
    table = Table({"c": CategoricalColumn(codes, 200)}, len(codes))
    (encoder,) = plan_features(table, categories="codes").transforms
    new_rows = Table({"c": CategoricalColumn(np.array([7, 9, 1, -1, 0, 500], np.int32), 501)}, 6)
    assert_array_equal(encoder.compute_values(new_rows), [0, 1, 2, np.nan, np.nan, np.nan])
    assert encoder.is_categorical
