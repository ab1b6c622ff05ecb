"""Each file format, through training and prediction. tests/data/io covers parsing in detail."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import quickwood as qw

# The synthetic data triggers the warnings for target leakage and for small logs.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
file_predictors = pytest.mark.parametrize(
    "predictor", ["classifier", "clicks", "cli"], indirect=True
)

# A row has a positive label if it differs from DEFAULT_ROW.
DEFAULT_ROW = {"zip": "7", "price": 1234.5, "day": "2026-02-01"}
CHANGES = [{}, {"zip": "007"}, {}, {"price": 1234.75}, {}, {"price": None}, {"day": "2026-01-30"}]
ROWS = [DEFAULT_ROW | change | {"outcome": int(bool(change))} for change in CHANGES] * 60
BLANK_ROW_INDEX = 9  # of the spreadsheet, where it is skipped in training and scored in prediction


def write_lines(path, lines, newline="\n", encoding="utf-8"):
    content = newline.join([*lines, ""]).encode(encoding)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def write_german_spreadsheet(directory):
    prices = {1234.5: "1.234,5", 1234.75: "1.234,75", None: "n/a"}
    days = {"2026-02-01": "01.02.2026", "2026-01-30": "30.01.2026"}
    labels = ("No", "YES")
    lines = [
        f"{row['zip']};{prices[row['price']]};{days[row['day']]};{labels[row['outcome']]}"
        for row in ROWS
    ]
    header_lines = ["\ufeffVerkäufe;;;", "", "ZIP ; Price;Day;Outcome"]
    all_lines = [*header_lines, *lines[:BLANK_ROW_INDEX], ";;;", *lines[BLANK_ROW_INDEX:]]
    return write_lines(directory / "Export.CSV", all_lines, "\r\n")


def write_database_dump(directory):
    days = {"2026-02-01": "2/1/2026", "2026-01-30": "1/30/2026"}
    lines = [
        f"{row['zip']}\t{row['price'] or 'NULL'}\t{days[row['day']]}\t{row['outcome']}"
        for row in ROWS
    ]
    return write_lines(directory / "dump.tsv.gz", ["zip\tprice\tday\toutcome", *lines])


def write_json_log(directory):
    records = ({key: value for key, value in row.items() if value is not None} for row in ROWS)
    return write_lines(directory / "events.jsonl", map(json.dumps, records))


@file_predictors
def test_exported_files_give_the_same_model_as_the_typed_table(predictor, tmp_path):
    typed_table = pa.Table.from_pylist(ROWS).drop_columns("outcome")
    labels = np.array([row["outcome"] for row in ROWS])
    expected = predictor.fit(typed_table, labels).predict_scores(typed_table)
    assert_array_equal(expected.round(), labels)
    writers = (write_german_spreadsheet, write_database_dump, write_json_log)
    paths = [write_file(tmp_path) for write_file in writers]
    for train_path, test_path in zip(paths, np.roll(paths, 1), strict=True):
        scores = predictor.fit(train_path, "outcome").predict_scores(test_path)
        if test_path == paths[0]:
            scores = np.delete(scores, BLANK_ROW_INDEX)
        assert_array_equal(scores, expected)


@file_predictors
def test_type_change_after_the_first_block_is_detected(predictor, tmp_path):
    padding = " " * 1000  # moves the floats beyond the first block
    lines = [f"{line},{padding}" for line in ["1,0"] * 5000 + ["1.5,1"] * 300]
    path = write_lines(tmp_path / "long.csv", ["size,outcome,", *lines])
    scores = predictor.fit(path, "outcome").predict_scores({"size": [1, 1.5]})
    assert scores.round().tolist() == [0, 1]


def test_criteo_file_trains_a_click_model_with_string_ids(cli, tmp_path):
    ids = ["12e45678", "12e45679", "12345678"]
    lines = [f"{int(row % 3 == 0)}\t" + "\t1" * 12 + f"\t{ids[row % 3]}" * 26 for row in range(999)]
    data_arguments = write_lines(tmp_path / "day_0", lines), "--format=criteo"
    stderr = cli.run_command("train", *data_arguments, "--n-jobs=1", "-o", cli.model_path)
    assert "(row order): time" in stderr
    predictions = cli.read_command_output("predict", cli.model_path, *data_arguments)
    assert predictions["probability"].to_numpy().round().tolist() == [1, 0, 0] * 333
    with pytest.raises(qw.InputError, match="cannot be updated"):
        cli.run_command("update", cli.model_path, *data_arguments)


def test_avazu_file_trains_a_click_model_with_hour_as_time(cli, tmp_path):
    lines = ["id,click,hour,C14"]
    for row in range(960):
        hour = f"1410{21 + row // 240}{row // 10 % 24:02}"
        lines.append(f"{10**19 + row},{int(row % 3 == 1)},{hour},{1001 + row % 3}")
    data_arguments = write_lines(tmp_path / "train.gz", lines), "--format=avazu"
    stderr = cli.run_command("train", *data_arguments, "--n-jobs=1", "-o", cli.model_path)
    assert "Columns:\n  hour: time\n  C14: category (3 values)\nSaved" in stderr
    predictions = cli.read_command_output("predict", cli.model_path, *data_arguments)
    # No label is visible to the first 60 rows.
    assert predictions["probability"].to_numpy().round().tolist()[60:] == [0, 1, 0] * 300


def test_movielens_files_train_a_recommender_with_genre_tags(cli, tmp_path):
    pairs = [(user, 10 * (user % 2) + movie) for user in range(1, 21) for movie in (1, 2, 3)]
    rating_lines = [
        f"{user}::{movie}::5::{978300760 + index}" for index, (user, movie) in enumerate(pairs[:-1])
    ]
    movie_lines = [
        f"{movie}::Léon {movie}::{('Crime', 'War')[movie // 10]}{'|Drama' * (movie % 2)}"
        for movie in (1, 2, 3, 11, 12, 13)
    ]
    ratings_path = write_lines(tmp_path / "ratings.dat", rating_lines)
    movies_path = write_lines(tmp_path / "movies.dat", movie_lines, encoding="latin-1")
    stderr = cli.run_command(
        "train", ratings_path, "--format=movielens", "--items", movies_path, "-o", cli.model_path
    )
    assert "genres: tags (3 values)" in stderr
    recommendations = cli.read_command_output("recommend", cli.model_path, "--user=20")
    assert recommendations["item"][0].as_py() == 3


def test_partitioned_parquet_directory_is_one_log_in_time_order(recommender, create_log, tmp_path):
    is_click_model = recommender.name == "clicks"
    log = pa.table(create_log({"007": "tea", "7": "coffee"}))
    table_model = qw.load(recommender.fit(log).model_path)
    if not is_click_model:
        log = log.filter(log["click"].to_numpy() == 1)
    directory = tmp_path / "log"
    for index, part in enumerate((log[10:], log[:10])):
        template = f"part-{index}-{{i}}.parquet"
        pq.write_to_dataset(part, directory, partition_cols=["user"], basename_template=template)
    (directory / "_SUCCESS").touch()
    (directory / "user=7" / ".part-0.parquet.crc").write_text("x")
    directory_model = qw.load(recommender.fit(directory).model_path)
    assert [recommender.get_top_item("007"), recommender.get_top_item("7")] == ["tea", "coffee"]
    method_name = "rank" if is_click_model else "recommend"
    assert getattr(directory_model, method_name)("7") == getattr(table_model, method_name)("7")


def test_libsvm_with_query_ids_trains_a_ranker_and_absent_means_zero(cli, tmp_path):
    feature_by_label = ["2:-1", "", "2:1"]
    lines = [
        f"{row % 3} qid:{row % 29} 1:{row % 7} {feature_by_label[row % 3]}" for row in range(600)
    ]
    train_path = write_lines(tmp_path / "rank.txt", lines)
    stderr = cli.run_command(
        "train", train_path, "--format=libsvm", "--set=preset=lightgbm", "-o", cli.model_path
    )
    assert "Task: rank" in stderr
    test_path = write_lines(tmp_path / "new.libsvm", ["0 2:-1", "0", "0 2:0", "0 2:1"])
    negative_score, absent_score, zero_score, positive_score = cli.predict_scores(test_path)
    assert negative_score < absent_score == zero_score < positive_score
