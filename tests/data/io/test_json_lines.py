"""The JSON Lines reader."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from quickwood.data import infer_schema
from quickwood.data.io import json_lines, read_batches


def to_json_lines(rows):
    return "\n".join(map(json.dumps, rows))


def read_types_and_values(path):
    schema, table = infer_schema(path)
    return schema.describe(), [vars(column) for column in table.columns.values()]


@pytest.mark.parametrize(
    "last_row_changes",
    [
        {},
        {"n": 1.5, "flag": 2, "tags": ["x"]},
        {"n": 1.5, "flag": 2},
        {"n": "007"},
        {"x": "many"},
        {"new": 1},
        {"inner": {"b": 1}},
        {"blank": ["a"]},
    ],
)
def test_sampled_type_inference_equals_full_inference(write_file, monkeypatch, last_row_changes):
    row = {"n": 1, "x": 0.5, "flag": True, "tags": [2], "inner": {"a": 1}}
    if "blank" in last_row_changes:
        row["blank"] = None
    path = write_file(to_json_lines([row] * 9000 + [row | last_row_changes]), "rows.jsonl")
    expected = read_types_and_values(path)
    monkeypatch.setattr(json_lines, "_MIN_BYTES_FOR_SAMPLING", 0)
    np.testing.assert_equal(read_types_and_values(path), expected)


def test_mixed_types_nested_objects_and_absent_keys_are_read(write_file):
    rows = [
        {"id": 2**64 - 1, "n": 1, "tags": ["a"], "user": {"age": 30}, "code": "007"},
        {"id": 2**64 - 2, "n": "2.5", "late": True, "code": 7},
    ]
    schema, table = infer_schema(write_file("\ufeff" + to_json_lines(rows), "r[1].jsonl"))
    assert table["id"].values.tolist() == [1, 0]
    assert table["n"].values.tolist() == [1, 2.5]
    assert table["tags"].offsets.tolist() == [0, 1, 1]
    assert table["code"].codes.tolist() == [1, 2]
    assert_array_equal(table["user.age"].values, [30, np.nan])
    with pytest.warns(UserWarning, match="no row has"):
        (batch,) = read_batches(write_file('{"n": 4}', "one.jsonl"), expected_columns=schema.names)
    assert np.isnan(schema.convert_table(batch)["late"].values).all()


@pytest.mark.parametrize("nested_key", ["A", "b"])
def test_keys_that_differ_in_letter_case_are_separate_columns(write_file, nested_key):
    rows = [{"id": 1, "ID": 2, "u": {"a": 3, nested_key: 4}, "a/b": ["x", "y"]}, {"ID": 5}]
    schema, table = infer_schema(write_file(to_json_lines(rows), "rows.jsonl"))
    values = [table[name].values for name in ("id", "ID", "u.a", f"u.{nested_key}")]
    assert_array_equal(values, [[1, np.nan], [2, 5], [3, np.nan], [4, np.nan]])
    assert schema["a/b"].vocabulary.keys.to_pylist() == ["x", "y"]
