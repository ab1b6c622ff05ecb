"""Parsing of duration parameters."""

import numpy as np
import pandas as pd
import pytest

from quickwood import InputError
from quickwood.data import MICROSECONDS_PER_SECOND, parse_duration


@pytest.mark.parametrize(
    "duration",
    [
        "90m",
        "1h30m",
        "1.5 hours",
        "1h 30min",
        5400,
        "5400",
        pd.Timedelta("90min"),
        np.timedelta64(90, "m"),
    ],
)
def test_parse_duration_accepts_strings_seconds_and_timedeltas(duration):
    assert parse_duration(duration) == 5400 * MICROSECONDS_PER_SECOND


@pytest.mark.parametrize("duration", ["", "soon", "3 months", "1M", "-1h", -1, None, "nan"])
def test_parse_duration_rejects_invalid_values(duration):
    with pytest.raises(InputError, match="not a duration"):
        parse_duration(duration)
