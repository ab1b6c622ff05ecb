"""CSV layouts, encodings and compression."""

import gzip
import os
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import quickwood
from quickwood import InputError
from quickwood.data import infer_schema, to_raw_table
from quickwood.data.io import read_batches, read_file

REFERENCE_CSV = """id,price,city,day,sold
007,1234.5,Köln,2026-01-30,true
7,,"Paris, TX",2026-02-01,false
12,-0.25,,2026-02-02,true
"""
EQUIVALENT_FILES = {
    "semicolons": "id;price;city;day;sold\n007;1.234,5;Köln;30.01.2026;true\n"
    "7;;Paris, TX;01.02.2026;false\n12;-0,25;;02.02.2026;true\n",
    "tabs": "id\tprice\tcity\tday\tsold\n007\t1,234.50\tKöln\t1/30/26\tTRUE\n"
    "7\tn/a\tParis, TX\t2/1/26\tFALSE\n12\t\u22120.25\tNULL\t2/2/26\tTrue\n",
    "byte-order mark": "\ufeff" + REFERENCE_CSV,
    "crlf": REFERENCE_CSV.replace("\n", "\r\n"),
    "blank rows": "\n" + REFERENCE_CSV.replace("false\n", "false\n\n,,,,\n  \n"),
    "title": "Sales, first quarter\n\n" + REFERENCE_CSV,
    "padded title": "Sales,,,,\n,,,,\n" + REFERENCE_CSV,
    "title of two cells": "Exported,today,,,\n" + REFERENCE_CSV,
    "delimiter after rows": REFERENCE_CSV.replace("e\n", "e,\n"),
    "delimiter after header": REFERENCE_CSV.replace("sold\n", "sold,\n"),
    "row names": REFERENCE_CSV.replace("\n", "\nrow,", 3),
    "separator line": "sep=,\n" + REFERENCE_CSV,
    "repeated header": REFERENCE_CSV.replace("false\n", "false\nid,price,city,day,sold\n"),
    "spaces": REFERENCE_CSV.replace(",price,", ", price ,").replace(",1234.5,", ", 1234.5 , "),
    "empty last column": REFERENCE_CSV.replace("\n", ",\n"),
    "index column": "".join(
        f"{row or ''},{line}\n" for row, line in enumerate(REFERENCE_CSV.splitlines())
    ),
    "currency": REFERENCE_CSV.replace("1234.5", '"$1,234.50"').replace("-0.25", "($0.25)"),
    "month names": REFERENCE_CSV.replace("2026-01-30", '"Jan 30, 2026"')
    .replace("2026-02-01", "1-Feb-26")
    .replace("2026-02-02", "2 February 2026"),
}


def assert_equals_reference(table):
    assert list(table.columns) == ["id", "price", "city", "day", "sold"]
    assert table["id"].codes.tolist() == [1, 2, 3]
    assert_array_equal(table["price"].values, [1234.5, np.nan, -0.25])
    assert table["city"].codes.tolist() == [1, 2, 0]
    expected_days = np.array(["2026-01-30", "2026-02-01", "2026-02-02"], "M8[us]")
    assert_array_equal(table["day"].timestamps_us.view("M8[us]"), expected_days)
    assert table["sold"].values.tolist() == [1, 0, 1]


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_csv_variant_parses_to_the_reference_table(write_file, variant):
    path = write_file(EQUIVALENT_FILES[variant])
    assert_equals_reference(infer_schema(path)[1])
    reference_schema, _ = infer_schema(write_file(REFERENCE_CSV, "reference.csv"))
    (batch,) = read_batches(path, keep_all_rows=False)
    assert_equals_reference(reference_schema.convert_table(batch))


def test_final_totals_row_is_skipped_with_a_warning(write_file, write_column):
    with pytest.warns(UserWarning, match="skipped rows of column totals: 1"):
        assert_equals_reference(infer_schema(write_file(REFERENCE_CSV + "Total,1234.25,,,\n"))[1])
    assert to_raw_table(write_column(["total", "partial", "total"])).row_count == 3


def test_compressed_files_and_pipes_are_read(tmp_path):
    gzip_path = tmp_path / "rows.csv.gz"
    gzip_path.write_bytes(gzip.compress(REFERENCE_CSV.encode()))
    assert_equals_reference(infer_schema(gzip_path)[1])
    pipe_path = tmp_path / "pipe"
    os.mkfifo(pipe_path)
    threading.Thread(target=pipe_path.write_bytes, args=[REFERENCE_CSV.encode()]).start()
    assert_equals_reference(infer_schema(pipe_path)[1])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_file_requires_the_encoding_option(write_file, encoding):
    path = write_file(REFERENCE_CSV, encoding=encoding)
    with pytest.raises(InputError, match=r"not UTF-8 text.*--encoding"):
        read_file(path)
    assert_equals_reference(infer_schema(quickwood.read_table(path, encoding=encoding))[1])


@pytest.mark.parametrize(
    ("content", "expected_names", "expected_row_count"),
    [
        ("1.5,2\n2.5,3\n", ["0", "1"], 2),
        ("39,clerk,13\n50,chef,9\n", ["0", "1", "2"], 2),
        ("1,5\n0,9\n3,2\n", ["0", "1"], 3),
        ("1.5\n2.5\n", ["0"], 2),
        ("x\n1\n\n2\n", ["x"], 3),
        ("0,1\n2.5,3\n", ["0", "1"], 1),
        ("shop,2026,2025\na,1,2\n", ["shop", "2026", "2025"], 1),
        ("a,,c\nx,y,z\n", ["a", "column 2", "c"], 1),
        ('a\tb\n"Weird Al\t1\nx\t2\n12" single\t3\n', ["a", "b"], 3),
        ('a\tb\n"two\nlines ""quoted"""\t1\nx\t2\n', ["a", "b"], 2),
    ],
)
def test_header_and_quote_detection_preserves_all_rows(
    write_file, content, expected_names, expected_row_count
):
    raw_table = read_file(write_file(content))
    assert raw_table.names == expected_names
    assert raw_table.row_count == expected_row_count


def test_read_batches_yields_every_row_in_order(write_column, monkeypatch):
    monkeypatch.setattr("quickwood.data.io.reader.BATCH_CELLS", 1000)
    monkeypatch.setattr("quickwood.data.io.csv.MAX_LINE_BYTES", 4096)
    schema, _ = infer_schema({"x": [1]})
    batches = list(read_batches(write_column(range(5000))))
    assert len(batches) > 3
    values = [schema.convert_table(batch)["x"].values for batch in batches]
    assert_array_equal(np.concatenate(values), range(5000))
