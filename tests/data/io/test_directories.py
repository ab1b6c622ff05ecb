"""Directories, globs and lists of paths, and the merging of their parts."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from quickwood import InputError, read_table
from quickwood.data import infer_schema, to_arrow, to_raw_table
from quickwood.data.io import json_lines


def read_cells(source, name, **options):
    return to_arrow(read_table(source, **options)[name]).to_pylist()


def write_parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def write_commit(table_directory, version, *actions):
    (table_directory / "_delta_log").mkdir(exist_ok=True)
    path = table_directory / "_delta_log" / f"{version:020}.json"
    path.write_text("\n".join(map(json.dumps, actions)))


def test_directory_and_glob_read_every_part_in_natural_order(write_file, tmp_path):
    for day in range(12):
        write_file(f"day,x\n{day},1\n", f"day_{day}{['', '.csv', '.txt'][day % 3]}")
    for name in ("README.md", "_SUCCESS", ".day_1.crc", "model.qw"):
        write_file("not data", name)
    expected = [str(day) for day in range(12)]
    assert read_cells(tmp_path, "day") == expected
    (tmp_path / "_temporary").mkdir()
    write_file("day,x\n99,1\n", "_temporary/day_99.csv")
    assert read_cells(tmp_path / "**" / "day_*", "day") == expected


@pytest.mark.parametrize("pattern", ["", "*.csv"])
def test_skipped_data_file_is_reported(write_file, tmp_path, pattern):
    write_file("x,y\na,1\n", "2025.csv")
    write_file("x,y\nb,1\n", "_2026.csv")
    with pytest.warns(UserWarning, match=r"skipped .*_2026\.csv"):
        assert read_cells(tmp_path / pattern, "x") == ["a"]


def test_list_of_paths_keeps_its_order(write_file):
    paths = [write_file(f"x,y\n{name},1\n", f"{name}.csv") for name in "ba"]
    assert to_arrow(to_raw_table(list(map(str, paths)))["x"]).to_pylist() == ["b", "a"]


def test_glob_without_matches_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"\*\.csv: no data file"):
        read_table(tmp_path / "*.csv")


def test_symbolic_links_are_followed_and_each_file_is_read_once(tmp_path):
    write_parquet(tmp_path / "archive" / "0.parquet", x=[1])
    write_parquet(tmp_path / "log" / "month=2" / "0.parquet", x=[2])
    (tmp_path / "log" / "month=1").symlink_to(tmp_path / "archive")
    (tmp_path / "log" / "latest").symlink_to("month=2")
    (tmp_path / "log" / "month=2" / "cycle").symlink_to("..")
    assert read_cells(tmp_path / "log", "x") == [1, 2]
    assert read_cells(tmp_path / "log", "month") == ["1", "2"]
    assert read_cells(tmp_path / "log" / "month=*" / "*.parquet", "month") == ["1", "2"]
    (tmp_path / "log" / "month=3").symlink_to("unmounted")
    with pytest.raises(InputError, match="month=3 is a broken link"):
        read_table(tmp_path / "log")


@pytest.mark.parametrize(("suffix", "content"), [("csv", "x,y\n1,2\n"), ("jsonl", '{"x": 1}\n')])
def test_empty_parts_are_skipped(write_file, tmp_path, suffix, content):
    for index, text in enumerate(["", "\n", content]):
        write_file(text, f"{index}.{suffix}")
    (tmp_path / f"3.{suffix}.gz").write_bytes(gzip.compress(b""))
    assert read_table(tmp_path).row_count == 1


def test_parquet_part_without_rows_or_bytes_is_skipped(tmp_path):
    write_parquet(tmp_path / "0.parquet", x=pa.array([], pa.string()))
    write_parquet(tmp_path / "1.parquet", x=[1.5])
    (tmp_path / "2.parquet").touch()
    assert read_cells(tmp_path, "x") == [1.5]


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("notes.txt", "Exported on Monday\nby the scheduler\n", "utf-8"),
        ("schema.json", '{"x": "int"}', "utf-8"),
        ("ragged.csv", "x,y\n1,2\n3,4\n5,6,7\n", "utf-8"),
        ("legacy.csv", "x,y\n서울,2\n", "cp949"),
        ("old.zip", "x", "utf-8"),
    ],
)
def test_error_message_names_invalid_file(write_file, tmp_path, name, content, encoding):
    write_file("x,y\n1,2\n", "a.csv")
    write_file(content, name, encoding)
    with pytest.raises(InputError, match=name):
        read_table(tmp_path)


def test_column_names_match_across_parts_despite_letter_case(write_file, tmp_path):
    write_file("unit_price,y\n1,2\n", "0.csv")
    write_file("Y,Unit Price\n4,3\n", "1.csv")
    assert read_cells(tmp_path, "unit_price") == ["1", "3"]


def test_each_part_has_its_own_encoding(write_file, tmp_path):
    write_file("city,x\n서울,1\n", "0.csv", "cp949")
    write_file("city,x\nKöln,1\n", "1.csv", "cp1252")
    with pytest.raises(InputError, match=r"0\.csv is not UTF-8 text.*cp949"):
        read_table(tmp_path)
    encoding = {"*": "cp1252", "0.csv": "cp949"}
    assert read_cells(tmp_path, "city", encoding=encoding) == ["서울", "Köln"]


def test_delta_table_is_read_at_its_current_version(tmp_path):
    for index in range(4):
        write_parquet(tmp_path / "k=a b" / f"{index}.parquet", x=[index])
    old, kept, new = ({"path": f"k=a%20b/{index}.parquet"} for index in range(3))
    write_commit(tmp_path, 0, {"add": old}, {"add": kept})
    write_commit(tmp_path, 1, {"remove": old}, {"add": new})
    all_files = sorted(tmp_path.rglob("*.parquet"))
    for source in (tmp_path, tmp_path / "k=a b", tmp_path / "**" / "*.parquet", all_files):
        assert read_cells(source, "x") == [1, 2]

    (tmp_path / "_delta_log" / f"{0:020}.json").unlink()
    with pytest.raises(InputError, match="lacks the commit of version 0"):
        read_table(tmp_path)
    write_parquet(tmp_path / "_delta_log" / f"{0:020}.checkpoint.parquet", add=[old, kept])
    assert read_cells(tmp_path, "x") == [1, 2]

    write_commit(
        tmp_path, 2, {"add": new | {"deletionVector": {"cardinality": 1}}}, {"remove": new}
    )
    with pytest.raises(InputError, match="uses deletion vectors"):
        read_table(tmp_path)


def test_parquet_parts_with_different_dictionaries_and_types_merge(tmp_path):
    ids = [f"id{index}" for index in range(500)]
    parts = [
        pa.array(ids[:100]).cast(pa.dictionary(pa.int8(), pa.string())),
        pa.array(ids[100:200]).cast(pa.dictionary(pa.int8(), pa.string(), ordered=True)),
        pa.array(ids[200:400]).cast(pa.dictionary(pa.int16(), pa.large_string())),
        pa.array(ids[400:]),
    ]
    for index, (part, value) in enumerate(zip(parts, [1, 2.5, "3", None], strict=True)):
        write_parquet(tmp_path / f"{index}.parquet", id=part, x=[value] * len(part))
    schema, table = infer_schema(tmp_path)
    assert_array_equal(table["id"].codes, schema.get_vocabulary("id").encode(ids))
    assert len(np.unique(table["id"].codes)) == len(ids)
    assert_array_equal(table["x"].values[[0, 100, 200, 400]], [1, 2.5, 3, np.nan])


def test_incompatible_parts_are_refused_by_column(tmp_path):
    write_parquet(tmp_path / "0.parquet", x=[1])
    write_parquet(tmp_path / "1.parquet", x=[[1]])
    with pytest.raises(InputError, match="column 'x' has incompatible types"):
        read_table(tmp_path)


def test_json_lines_parts_above_and_below_the_sampling_size_merge(
    write_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(json_lines, "_MIN_BYTES_FOR_SAMPLING", 1000)
    row = {"n": 1, "flag": True, "tags": [7], "user": {"age": 30}}
    write_file(json.dumps(row | {"n": 2, "flag": False}), "0.jsonl")
    write_file(f"{json.dumps(row)}\n" * 100, "1.jsonl")
    write_file(json.dumps({"n": 2.5, "tags": None}), "2.jsonl")
    schema, table = infer_schema(tmp_path)
    assert_array_equal(table["n"].values, [2] + [1] * 100 + [2.5])
    assert_array_equal(table["flag"].values, [0] + [1] * 100 + [np.nan])
    assert_array_equal(table["user.age"].values, [30] * 101 + [np.nan])
    assert schema.get_vocabulary("tags").keys.to_pylist() == ["7"]
