"""Times are read by value, in any numeric unit and text format."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import quickwood as qw
from quickwood import InputError
from quickwood.data import (
    MISSING_TIMESTAMP,
    CategoricalType,
    NumericType,
    TimestampType,
    infer_schema,
)

TIMES = pd.Series(pd.date_range("2025-01-17", periods=200, freq="D", unit="us"))
TIMESTAMPS_US = TIMES.to_numpy().view(np.int64)
ENCODINGS = {
    "datetime": TIMES.to_numpy(),
    "s": TIMESTAMPS_US // 10**6,
    "float s": TIMESTAMPS_US / 10**6,
    "ms": TIMESTAMPS_US // 1000,
    "us": TIMESTAMPS_US,
    "ns": TIMESTAMPS_US * 1000,
    **{
        pattern: TIMES.dt.strftime(pattern).astype("int64").to_numpy()
        for pattern in ("%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S")
    },
}


def fit_time_column(values):
    schema, table = infer_schema({"t": values}, time_columns=["t"])
    return schema["t"], table["t"].timestamps_us


def to_timestamps(*texts):
    return np.array(texts, "M8[us]").view(np.int64)


@pytest.fixture(params=["csv", "frame"])
def create_source(request, tmp_path):
    def create_from_cells(cells):
        frame = pd.DataFrame({"t": cells, "x": 1})
        frame.to_csv(tmp_path / "rows.csv", index=False)
        return tmp_path / "rows.csv" if request.param == "csv" else frame

    return create_from_cells


@pytest.mark.parametrize("training", ENCODINGS)
def test_any_unit_is_read_after_training_on_any_unit(training):
    column_type, timestamps_us = fit_time_column(ENCODINGS[training][:100])
    assert_array_equal(timestamps_us, TIMESTAMPS_US[:100])
    for values in ENCODINGS.values():
        assert_array_equal(column_type.convert_column(values).timestamps_us, TIMESTAMPS_US)
        assert column_type.convert_column(values[-1:].tolist()).timestamps_us == TIMESTAMPS_US[-1]


@pytest.mark.parametrize(
    "value, expected",
    [
        (20250117183059, "2025-01-17T18:30:59"),
        (202501171830, "2025-01-17T18:30"),
        ("2025011718", "2025-01-17T18"),
        (202502, "2025-02-01"),
    ],
)
def test_compact_datetime_keeps_its_time_of_day(value, expected):
    assert fit_time_column([value, None])[1].tolist() == [*to_timestamps(expected, "NaT")]


@pytest.mark.parametrize("step", [2, 3, 150])
@pytest.mark.parametrize("first, second", [("s", "ms"), ("ms", "s"), ("%Y%m%d", "%Y%m%d%H%M%S")])
def test_units_mixed_in_one_column_are_read_by_value(first, second, step):
    values = np.where(np.arange(200) % step == 1, ENCODINGS[second], ENCODINGS[first])
    assert_array_equal(fit_time_column(values)[1], TIMESTAMPS_US)


@pytest.mark.parametrize(
    "seconds",
    [np.arange(5000), 20_250_000 + np.arange(5000), 2_025_010_000 + np.arange(5000)],
    ids=["row counter", "counter that starts like a date", "epoch times in 2034"],
)
def test_seconds_that_resemble_compact_dates_stay_seconds(seconds):
    column_type, timestamps_us = fit_time_column(seconds[:3000])
    assert_array_equal(timestamps_us, seconds[:3000] * 10**6)
    assert_array_equal(column_type.convert_column(seconds).timestamps_us, seconds * 10**6)


@pytest.mark.parametrize("units_per_second", [1, 1000])
def test_birth_dates_around_1970_keep_one_unit(units_per_second):
    seconds = np.random.default_rng(0).integers(-(10**9), 10**9, 5000)
    column_type, timestamps_us = fit_time_column(seconds * units_per_second)
    assert_array_equal(timestamps_us, seconds * 10**6)
    assert column_type.convert_column([1_500_000_000 * units_per_second]).timestamps_us == 1.5e15


def test_format_1_type_keeps_its_unit():
    assert TimestampType(unit="s").convert_column([2025011718]).timestamps_us == 2025011718e6
    assert TimestampType(unit="ms").convert_column([202501171830]).timestamps_us == 202501171830e3
    milliseconds = TimestampType(unit="s").convert_column(ENCODINGS["ms"])
    assert_array_equal(milliseconds.timestamps_us, TIMESTAMPS_US)


def test_invalid_compact_datetime_is_refused_and_zero_is_missing():
    column_type, _ = fit_time_column(ENCODINGS["%Y%m%d%H"])
    assert column_type.convert_column([0]).timestamps_us == MISSING_TIMESTAMP
    with pytest.raises(InputError, match=r"2025013218 \(row 2\).*'yyyymmddhh'"):
        column_type.convert_column([2025013118, 2025013218])


@pytest.mark.parametrize(
    "cell, expected",
    [
        ("2025. 3. 1.", "2025-03-01"),
        ("2025. 03. 01", "2025-03-01"),
        ("2025.03.01.", "2025-03-01"),
        ("2025. 3. 1. 오후 3:10:00", "2025-03-01T15:10"),
        ("2025-03-01 오전 12:10:00", "2025-03-01T00:10"),
        ("2025. 3. 1. (토) 15:10", "2025-03-01T15:10"),
        ("2025년 3월 1일", "2025-03-01"),
        ("2025년 3월 1일 토요일 오후 3시 5분", "2025-03-01T15:05"),
        ("2025년 3월", "2025-03-01"),
        ("2025年3月1日 下午3:10:00", "2025-03-01T15:10"),
        ("2025年3月1日星期六 15时10分20秒", "2025-03-01T15:10:20"),
        ("2025年3月1日(土) 午後0時30分", "2025-03-01T12:30"),
        ("2025/3/1 午前9:05", "2025-03-01T09:05"),
        ("2002-01", "2002-01-01"),
        ("2002/1", "2002-01-01"),
        ("2002. 1.", "2002-01-01"),
        ("2002-Q3", "2002-07-01"),
    ],
)
def test_date_format_is_inferred(create_source, cell, expected):
    _, table = infer_schema(create_source([cell, None]))
    assert_array_equal(table["t"].timestamps_us, to_timestamps(expected, "NaT"))


def test_month_name_and_year_is_a_time():
    assert_array_equal(fit_time_column(["Feb 2002"])[1], to_timestamps("2002-02"))


def test_times_of_day_are_seconds(create_source):
    schema, table = infer_schema(
        create_source(["오후 3:10:00", "午前12時5分", "3:10 pm", "09:00:01"])
    )
    assert schema["t"] == NumericType()
    assert table["t"].values.tolist() == [54600, 300, 54600, 32401]
    assert schema["t"].convert_column(["下午1:00"]).values == 46800


@pytest.mark.parametrize(
    "cells",
    [
        ["2025-03-01 spring sale", "2025-04-01 10:00 launch"],
        ["01/02/2025 spring sale", "01/03/2025 launch"],
        ["2025-03-01", "2025-13-45"],
        ["2009-10", "2010-11"],
        ["1234-01", "5678-02"],
        ["16:10", "4:30"],
    ],
)
def test_text_that_resembles_times_is_categorical(create_source, cells):
    assert isinstance(infer_schema(create_source(cells))[0]["t"], CategoricalType)


def test_one_invalid_date_is_named_in_a_warning(create_source):
    cells = [*TIMES.dt.strftime("%Y-%m-%d"), "pending"]
    with pytest.warns(UserWarning, match=r"'pending' \(row 201\), so it is read as categories"):
        infer_schema(create_source(cells))


@pytest.mark.parametrize("frequency", ["Y", "Q", "M", "W", "D", "h", "min"])
def test_periods_are_ordered(frequency):
    periods = pd.period_range("2020-01-01", periods=41, freq=frequency)
    indices = np.arange(400) % 40
    model = qw.QuickwoodRegressor(preset="lightgbm", n_jobs=1)
    model.fit(pd.DataFrame({"period": periods[indices]}), indices)
    assert model.predict(pd.DataFrame({"period": periods[40:]})) == pytest.approx(39, abs=2)


@pytest.mark.parametrize("time_zone", [None, "Asia/Seoul", "America/New_York"])
@pytest.mark.parametrize("year", ["0001-01-01T00:00:00", "9999-12-31T23:59:59"])
@pytest.mark.parametrize("offset", ["", "Z", "+09:00", "-09:00"])
def test_extreme_years_are_converted(time_zone, year, offset):
    column_type = TimestampType(time_zone)
    short, long = (column_type.convert_column([year + offset] * count) for count in (1, 100))
    assert short.timestamps_us[0] == long.timestamps_us[0]
    assert abs(short.to_local_timestamps() - to_timestamps(year)) < 86_400 * 10**6


@pytest.mark.parametrize(
    "values", [np.array([10**17], "M8[s]"), pa.array([10**17], pa.timestamp("s")), [np.inf], [1e30]]
)
def test_unrepresentable_times_are_refused(values):
    schema, _ = infer_schema({"t": TIMES})
    with pytest.raises(InputError, match="column 't'"):
        schema.convert_table({"t": values})
