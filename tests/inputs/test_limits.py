"""Input that exceeds a size limit is rejected before it is processed."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import sparse

import quickwood as qw
from quickwood.core.limits import MAX_CLASSES, MAX_COLUMNS, MAX_ROWS
from quickwood.data import to_raw_table

SHAPE_LIMIT_MESSAGE = "1,000,000,000 rows and 16,777,216 columns at most"
# File name -> (function that creates the content, expected error message)
OVERSIZED_FILES = {
    "row.csv": (lambda: "a,b\n1,2\n3," + "x" * 2**24, "a row is over 4 MiB"),
    "header.csv": (lambda: "x" * 2**23, "a row is over 4 MiB"),
    "row.jsonl": (lambda: '{"a": "' + "x" * 17 * 2**20 + '"}', "a row is over 16 MiB"),
    "keys.jsonl": (
        lambda: "".join(f'{{"a": {{"{key}": 1}}}}\n' for key in range(10_001)),
        "10,001",
    ),
    "wide.libsvm": (lambda: "1 2000000000:1", SHAPE_LIMIT_MESSAGE),
}


def test_fit_rejects_too_many_rows_or_columns():
    zeros = np.broadcast_to(0.0, MAX_ROWS + 1)
    for model, fit_arguments in [
        (qw.QuickwoodRegressor(), (zeros[:, None], zeros)),
        (qw.QuickwoodRegressor(), (sparse.csr_array((2, MAX_COLUMNS + 1)), 0)),
        (qw.ClickModel("a"), [{"a": zeros, "b": zeros}]),
        (qw.Recommender("a", "b"), [{"a": zeros, "b": zeros}]),
    ]:
        with pytest.raises(qw.InputError, match=SHAPE_LIMIT_MESSAGE):
            model.fit(*fit_arguments)


def test_parquet_row_limit_is_checked_before_reading(cli, tmp_path):
    directory = tmp_path / "log"
    directory.mkdir()
    first_path = directory / "0.pq"
    pq.write_table(pa.table({"outcome": pa.nulls(MAX_ROWS // 100 + 1)}), first_path)
    for index in range(1, 100):
        (directory / f"{index}.pq").write_bytes(first_path.read_bytes())
    with pytest.raises(qw.InputError, match=SHAPE_LIMIT_MESSAGE):
        cli.fit(directory, "outcome")


@pytest.mark.parametrize("label_type", [int, str])
def test_fit_rejects_too_many_classes(cli, label_type):
    labels = np.arange(MAX_CLASSES + 1).astype(label_type)
    with pytest.raises(qw.InputError, match="10,001 classes; the limit is 10,000"):
        cli.fit({"x": labels}, labels, "--task=classify")


@pytest.mark.parametrize("file_name", OVERSIZED_FILES)
def test_fit_rejects_an_oversized_text_row(cli, tmp_path, file_name):
    create_content, message = OVERSIZED_FILES[file_name]
    (tmp_path / file_name).write_text(create_content())
    with pytest.raises(qw.InputError, match=message):
        cli.fit(tmp_path / file_name, "outcome")


@pytest.mark.parametrize("create_row", [lambda value: [value], lambda value: {"x": value}])
def test_rows_with_a_long_string_are_not_copied_to_a_string_array(create_row):
    raw_table = to_raw_table([create_row(1.0)] * 1000 + [create_row("x" * 1000)])
    with pytest.raises(ValueError, match="longest string"):
        raw_table.to_array()
