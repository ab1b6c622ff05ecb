"""Outlying timestamps are detected, and long tails are not."""

import numpy as np
import pytest

from quickwood.data.columns import MISSING_TIMESTAMP
from quickwood.data.timestamp_outliers import (
    compute_plausible_range,
    describe_timestamp_outliers,
    find_timestamp_outliers,
)

DAY_US = 86_400_000_000


def to_timestamp(text):
    return int(np.datetime64(text, "us").astype(np.int64))


START_US = to_timestamp("2025-01-01")


@pytest.mark.parametrize("row_count, outlier_count", [(20, 1), (100, 3), (5000, 1), (5000, 50)])
@pytest.mark.parametrize(
    "outlier",
    [*map(to_timestamp, ["0001", "1970", "2026-02", "2062", "9999"]), START_US * 1000],
)
def test_outliers_are_found(row_count, outlier_count, outlier):
    timestamps = START_US + np.random.default_rng(0).integers(0, 30 * DAY_US, row_count)
    inliers = timestamps[outlier_count:]
    timestamps[:outlier_count] = outlier + np.arange(outlier_count)
    assert compute_plausible_range(timestamps) == (inliers.min(), inliers.max())
    assert np.flatnonzero(find_timestamp_outliers(timestamps)).tolist() == [*range(outlier_count)]


@pytest.mark.parametrize("seed", range(5))
def test_long_tails_are_not_outliers(seed):
    rng = np.random.default_rng(seed)
    growing_log = rng.exponential(200, 20_000)
    birth_dates = 365 * (18 + rng.gamma(3, 7, 20_000))
    monthly_snapshots = np.repeat([0, 30, 61], [5000, 5000, 10])
    for age_days in (growing_log, birth_dates, monthly_snapshots):
        assert not find_timestamp_outliers(START_US - (age_days * DAY_US).astype(np.int64)).any()


def test_missing_timestamps_are_ignored():
    assert compute_plausible_range(np.array([MISSING_TIMESTAMP])) == (0, 0)
    timestamps = np.array([MISSING_TIMESTAMP, START_US])
    assert compute_plausible_range(timestamps) == (START_US, START_US)
    assert not find_timestamp_outliers(timestamps).any()


def test_outlier_message_contains_column_count_row_and_value():
    timestamps = START_US + DAY_US * np.arange(31)
    timestamps[[4, 9]] = to_timestamp("2062-01-30"), 0
    assert describe_timestamp_outliers("t", timestamps, find_timestamp_outliers(timestamps)) == (
        "column 't' has 2 outlying timestamps, first 2062-01-30 00:00:00 (row 5), "
        "while the other rows are from 2025-01-01 00:00:00 to 2025-01-31 00:00:00"
    )
