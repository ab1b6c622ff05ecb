"""Type inference and parsing for the cells of text files."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from quickwood import InputError
from quickwood.data import UNSEEN_CODE, fit_label_encoder, infer_schema
from quickwood.data.io import FileOptions, read_file


def infer_x_column(data):
    _, table = infer_schema(data)
    return table["x"]


def get_first_datetime(column):
    return column.timestamps_us.view("M8[us]")[0]


def test_prediction_parses_text_with_the_training_types(write_file):
    training_table = {"zip": ["01234", "1234", "AB1"], "user": [7, 8, 9]}
    schema, _ = infer_schema(training_table, id_columns=["user"])
    table = schema.convert_table(write_file("user,zip\n8.0,1234\n9,01234\nNA,n/a\n"))
    assert table["zip"].codes.tolist() == [2, 1, 0]
    assert table["user"].codes.tolist() == [2, 3, 0]


def test_ambiguous_date_requires_day_first_or_the_training_order(write_column):
    schema, _ = infer_schema(write_column(["31/01/2026 1:30 PM", "01/02/2026 09:00"]))
    path = write_column(["01/02/2026"])
    assert get_first_datetime(schema.convert_table(path)["x"]) == np.datetime64("2026-02-01")
    with pytest.raises(InputError, match="'01/02/2026' could be more than one date"):
        infer_schema(path)
    with pytest.raises(InputError, match="another order than in training"):
        schema.convert_table({"x": ["01/31/2026"], "k": "k"})
    month_first_column = infer_x_column(read_file(path, FileOptions(day_first=False)))
    assert get_first_datetime(month_first_column) == np.datetime64("2026-01-02")


def test_ambiguous_number_requires_decimal_or_another_numeric_column(write_file, write_column):
    path = write_column(["1.234", "12"])
    with pytest.raises(InputError, match="--decimal"):
        infer_schema(path)
    assert infer_x_column(read_file(path, FileOptions(decimal="."))).values[0] == 1.234
    assert infer_x_column(write_file("x;y\n1.234;0,5\n")).values[0] == 1234


@pytest.mark.parametrize(
    "cells",
    [
        ["12e45678", "12345678"],
        ["007", "7"],
        ["'007", "'7"],
        ["1.0.12", "1.2.10"],
        ["20-00-00", "40-47-84"],
    ],
)
def test_ids_that_resemble_numbers_or_dates_are_categorical(write_column, cells):
    schema, _ = infer_schema(write_column(cells))
    assert schema["x"].vocabulary.size == 3


def test_type_change_in_the_last_row_is_parsed_or_causes_a_warning(write_column):
    integers = list(range(100_000))
    assert infer_x_column(write_column([*integers, 0.5])).values[-1] == 0.5
    with pytest.warns(UserWarning, match=r"'A17' \(row 100001\), so it is read as categories"):
        assert infer_x_column(write_column([*integers, "A17"])).vocabulary_size == 100_002
    path = write_column([*integers, "unknown"])
    with pytest.warns(UserWarning, match="'unknown'.* is read as missing"):
        schema, _ = infer_schema(path)
    assert_array_equal(schema.convert_table(path)["x"].values[-2:], [99_999, np.nan])


@pytest.mark.parametrize(
    "cell",
    [
        "30/Jan/2026:13:00:00 +0100",
        "January 30th, 2026 12:00",
        "2026-01-30 12:00:00,0000000",
        "Fri, 30 Jan 2026 12:00:00 GMT",
    ],
)
def test_log_and_database_time_formats_are_parsed(write_column, cell):
    column = infer_x_column(write_column([cell]))
    assert get_first_datetime(column) == np.datetime64("2026-01-30T12")


@pytest.mark.parametrize("cell", ["1,23,456.5", "123'456.5", "123 456,5", "+1.234565e+5"])
def test_locale_specific_number_formats_are_parsed(write_column, cell):
    assert infer_x_column(write_column([cell])).values[0] == 123456.5


def test_placeholder_in_most_rows_is_read_as_missing(write_column):
    with pytest.warns(UserWarning, match="'unknown'.* is read as missing"):
        column = infer_x_column(write_column([*range(20), *["unknown"] * 30]))
    assert_array_equal(column.values[19:21], [19, np.nan])


def test_numbers_with_units_cause_a_warning(write_column):
    with pytest.warns(UserWarning, match="'0.5 kg', so it is read as categories"):
        infer_schema(write_column([f"{number}.5 kg" for number in range(20)]))


def test_categories_match_after_whitespace_and_unicode_normalization(write_column):
    schema, _ = infer_schema({"x": [" Private", "Köln", "New York"]})
    path = write_column([" Private", "Ko\u0308ln", "New\u00a0York", "Public"])
    assert schema.convert_table(path)["x"].codes.tolist() == [3, 1, 2, UNSEEN_CODE]


def test_invalid_cells_among_floats_are_read_as_missing(write_column):
    cells = [*(f"{number}.5" for number in range(20)), "3.5-", "#DIV/0!", "about 3"]
    with pytest.warns(UserWarning, match="'about 3'.* is read as missing"):
        column = infer_x_column(write_column(cells))
    assert_array_equal(column.values[-4:], [19.5, -3.5, np.nan, np.nan])


def test_spreadsheet_serial_date_is_not_read_as_epoch_seconds(write_column):
    schema, _ = infer_schema(write_column(["2026-01-30"]))
    with pytest.raises(InputError, match="got numbers such as 46052"):
        schema.convert_table(write_column([46052]))


def test_text_labels_ignore_letter_case_and_zero_fractions(write_file, write_column):
    encoder, codes = fit_label_encoder(read_file(write_column(["yes", "No", "YES"]))["x"])
    assert encoder.classes.tolist() == ["No", "yes"]
    assert codes.tolist() == [1, 0, 1]
    encoder, _ = fit_label_encoder(read_file(write_file("x\n1.0\n0.0\n"))["x"])
    assert encoder.classes.dtype == np.int64
