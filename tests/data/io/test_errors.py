"""Error messages for malformed and unreadable files."""

import pytest

from quickwood import InputError, read_table
from quickwood.data import infer_schema


@pytest.mark.parametrize(
    ("content", "file_name", "message"),
    [
        ("", "a.csv", "the file is empty"),
        ("a,b\n", "a.csv", "no rows"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "a.csv", "3 cells where 2 are expected: '5,6,7'"),
        ('a,b\n1,x\n2,"y\n3,z\n4,z\n', "a.csv", "the quote before 'y' is never closed"),
        ("a,b\n26-01-30,1\n", "a.csv", "'26-01-30' could be more than one date"),
        pytest.param(
            "a\tb\n" + f"{'x' * 999}\t1\n" * 1100 + '"y\t2\nx\t3\nz"\t4\n',
            "a.tsv",
            "an unbalanced quote joins rows in 'y.*row 1101",
            id="quote after the sampled lines",
        ),
        ("a,b\n1,2\n", "a.zip", "save the table as CSV"),
        ("a,b\n1,2\n", "a.xlsx", "a.xlsx: invalid workbook"),
        ("[1, 2]\n[3, 4]\n", "a.jsonl", "each line must be a JSON object"),
        ("a,a\n1,2\n", "a.csv", "more than one column is named 'a'"),
        ("a,b\n1,2\n", "a.parquet", "a.parquet"),
        ("a,b\n1,2\n", "a.csv.gz", "a.csv.gz"),
        ('{"a": 1}\n{"a":\n', "a.jsonl", "each line must be a JSON object"),
    ],
)
def test_malformed_file_error_states_the_cause(write_file, content, file_name, message):
    with pytest.raises(InputError, match=message):
        infer_schema(write_file(content, file_name))


def test_nonexistent_file_error_names_the_path(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv: No such file"):
        read_table(tmp_path / "absent.csv")


def test_unknown_format_error_lists_the_supported_formats(write_file):
    with pytest.raises(InputError, match=r"format must be one of csv, .*libsvm, got 'xml'"):
        read_table(write_file("a\n1\n"), format="xml")
