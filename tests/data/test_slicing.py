"""Grouping of rows by a column, and the labels of the groups."""

from datetime import datetime

import numpy as np
import pytest

from quickwood.data import NumericColumn, infer_schema, to_raw_table
from quickwood.data.slicing import slice_column, slice_with_labels


def get_row_labels(values):
    """Return the (row, label) pairs of slicing a column of raw `values`."""
    schema, table = infer_schema(to_raw_table({"x": values}))
    slices, labels = slice_with_labels(table["x"], schema["x"])
    rows = np.arange(len(values))[slices.rows].tolist()
    return [(row, labels[index]) for row, index in zip(rows, slices.slice_indices, strict=True)]


@pytest.mark.parametrize(
    ("values", "expected_labels"),
    [
        (["b", None, "a", "b"], ["b", None, "a", "b"]),
        ([2.0, None, 0.5, np.inf], [2, None, 0.5, "inf"]),
        ([datetime(2026, 3, 1, 9), None], ["2026-03-01", None]),
    ],
)
def test_labels_are_json_compatible_values(values, expected_labels):
    assert get_row_labels(values) == list(enumerate(expected_labels))


def test_row_belongs_to_the_slice_of_each_tag():
    assert sorted(get_row_labels([["a", "b"], [], ["b"]])) == [(0, "a"), (0, "b"), (2, "b")]


@pytest.mark.parametrize(("distinct_count", "expected_label"), [(49, 0), (50, "from 0")])
def test_more_than_fifty_labels_including_missing_become_deciles(distinct_count, expected_label):
    assert get_row_labels([*map(float, range(distinct_count)), None])[0] == (0, expected_label)


def test_deciles_have_equal_row_counts_and_a_last_slice_for_missing_values():
    slices = slice_column(NumericColumn(np.append(np.arange(100.0), np.nan)), 20)
    assert slices.is_binned
    assert slices.values.tolist() == list(range(0, 100, 10))
    assert np.bincount(slices.slice_indices).tolist() == [10] * 10 + [1]
