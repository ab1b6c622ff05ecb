"""Mixed units, and unnamed columns in the wrong order, are refused."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import quickwood as qw
from quickwood import InputError
from quickwood.data import infer_schema


@pytest.fixture
def write_prices(tmp_path):
    def write_cells(*cells):
        path = tmp_path / "prices.csv"
        path.write_text("price,x\n" + "".join(f"{cell},1\n" for cell in cells), encoding="utf-8")
        return path

    return write_cells


@pytest.mark.parametrize("cells", [("12%", "0.12"), ("$12", "€12"), ("$12", "12%")])
def test_mixed_units_are_refused(write_prices, cells):
    with pytest.raises(InputError, match=r"column 'price'.* have mixed units") as error:
        infer_schema(write_prices(*cells))
    assert all(repr(cell) in str(error.value) for cell in cells)


@pytest.mark.parametrize("cells", [("12%", "0", "n/a"), ("$12", "0", ""), ("12", "€0", "-")])
def test_one_unit_is_accepted(write_prices, cells):
    assert_array_equal(infer_schema(write_prices(*cells))[1]["price"].values, [12, 0, np.nan])


@pytest.mark.parametrize("dtype", ["str", object])
@pytest.mark.parametrize(
    "cells",
    [
        ["12%", "12.5 %", " -3% ", "0", "", None],
        ["12 %", "12,5\u00a0%", "-3\uff05", "0", "n/a", None],
        ["$12", "$12.50", "-$3", "0", "", None],
    ],
)
def test_amounts_in_a_data_frame_are_numbers(cells, dtype):
    frame = pd.DataFrame({"amount": pd.Series(cells, dtype=dtype)})
    schema, table = infer_schema(frame)
    expected = [12, 12.5, -3, 0, np.nan, np.nan]
    assert_array_equal(table["amount"].values, expected)
    assert_array_equal(schema.convert_table(frame)["amount"].values, expected)
    assert schema.convert_table([{"amount": cells[1]}])["amount"].values == 12.5


@pytest.mark.parametrize(
    "column",
    [
        ["10%", "$5", "20%"],
        ["$", "$$", "$$$"],
        ["0-10%", "10-20%", "20%+"],
        ["100% cotton", "wool", "50% silk"],
        pd.Categorical(["10%", "20%", "30%"]),
    ],
)
def test_other_strings_with_a_unit_sign_in_a_data_frame_are_categories(column):
    schema, _ = infer_schema(pd.DataFrame({"offer": column}))
    assert schema.describe() == {"offer": "category (3 values)"}


def test_unit_must_match_training(write_prices):
    schema, _ = infer_schema(write_prices("$12", "15"))
    assert schema.convert_table({"price": ["$7", "8"], "x": 1})["price"].values.tolist() == [7, 8]
    with pytest.raises(InputError, match=r"got values in '€', but training had '\$'"):
        schema.convert_table(write_prices("€12"))


def test_percentages_are_refused_after_training_on_fractions():
    schema, _ = infer_schema({"fraction": [0.12, 0.5], "percent": [12, 50]})
    assert schema.convert_table({"fraction": "0.12", "percent": "12%"})["percent"].values == 12
    with pytest.raises(InputError, match="column 'fraction': mixed units"):
        schema.convert_table({"fraction": "12%", "percent": 12})


@pytest.mark.parametrize("row", [{"price": 0.12, "x": 1}, {"price": "0.12", "x": 1}, [0.12, 1]])
def test_fractions_are_refused_after_training_on_percentages(write_prices, row):
    schema, _ = infer_schema(write_prices("12%", "50%", "0.5%"))
    for rows in ([row], np.array([[0.12, 1]]), pd.DataFrame({"price": [0.12], "x": 1})):
        with pytest.raises(InputError, match=r"0.12 is ambiguous; write '12%' or '0.12%'"):
            schema.convert_table(rows)


@pytest.mark.parametrize(
    ("largest_cell", "values", "expected"),
    [
        ("50%", ["0.5%", "0", None], [0.5, 0, np.nan]),
        ("50%", [12, 30, 0.5], [12, 30, 0.5]),
        ("50%", [0, None], [0, np.nan]),
        ("0.9%", [0.5], [0.5]),  # 50% would be far outside the training range
    ],
)
def test_unambiguous_percentages_are_accepted(write_prices, largest_cell, values, expected):
    schema, _ = infer_schema(write_prices("0.25%", largest_cell))
    assert_array_equal(schema.convert_table({"price": values, "x": 1})["price"].values, expected)


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    bounds = {"age": (18, 80), "income": (2e4, 9e4), "rate": (0, 1)}
    return pd.DataFrame({name: rng.uniform(*bounds[name], 300) for name in bounds})


@pytest.fixture(scope="module")
def model(frame, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.qw"
    qw.QuickwoodRegressor(preset="lightgbm", n_jobs=1).fit(frame, frame["age"]).save(path)
    return qw.load(path)


@pytest.mark.parametrize("order", list(permutations(range(3)))[1:])
@pytest.mark.parametrize("row_count", [1, 300])
def test_permuted_unnamed_columns_are_refused(frame, model, order, row_count):
    rows = frame.to_numpy()[:row_count, order]
    for data in (rows, rows.tolist()):
        with pytest.raises(InputError, match=r"use the order \['age', 'income', 'rate'\]"):
            model.predict(data)


def test_unnamed_columns_in_training_order_are_accepted(frame, model):
    shifted_frame = frame.assign(income=frame["income"] * 100, rate=30)
    for rows in (frame, shifted_frame, frame[:1], frame[:0]):
        assert_array_equal(model.predict(rows.to_numpy()), model.predict(rows))


def test_swapped_unnamed_categories_are_refused():
    schema, _ = infer_schema({"city": ["Paris", "Rome"], "color": ["red", "blue"]})
    assert schema.convert_table([["Lyon", "green"]]).row_count == 1
    with pytest.raises(InputError, match="values like those of 'color' instead of 'city'"):
        schema.convert_table([["red", "Paris"]])


def test_reordered_frame_of_an_array_is_matched_by_label(frame):
    array = frame.to_numpy()
    model = qw.QuickwoodRegressor(preset="lightgbm", n_jobs=1).fit(array, frame["age"])
    assert_array_equal(model.predict(pd.DataFrame(array)[[2, 0, 1]]), model.predict(array))
