"""One prediction for each row of a file, and the ways to name input files."""

import gzip
import io
import json
import uuid
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import quickwood
from quickwood.data import to_raw_table

FAST_FIT_FLAGS = "--set preset=lightgbm --set n_estimators=60 --n-jobs 1"
ROWS = st.lists(
    st.tuples(
        st.sampled_from(["Shell", "Total", "brand", None]), st.sampled_from([1, 2, 3, 900, None])
    ),
    min_size=1,
    max_size=6,
)


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("brands")
    X = {"brand": np.resize(["Shell", "Total"], 300), "x": np.resize([1, 2, 3], 300)}
    model = quickwood.QuickwoodRegressor(preset="lightgbm", n_estimators=30, n_jobs=1)
    model.fit(X, X["x"] + 10 * (X["brand"] == "Total")).save(directory / "model.qw")
    return SimpleNamespace(model=model, path=directory / "model.qw")


def get_predictions(result):
    return [float(row["prediction"]) for row in result.rows]


@settings(
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(rows=ROWS, delimiter=st.sampled_from([",", ";", "\t"]))
@example(rows=[("Shell", 1), ("Shell", 2), ("Total", 3)], delimiter=",")
@example(rows=[(None, None), ("brand", None), (None, None)], delimiter=",")
def test_predict_writes_one_row_for_each_input_row(run_cli, saved_model, tmp_path, rows, delimiter):
    records = [{"brand": brand, "x": x} for brand, x in rows]
    expected = saved_model.model.predict(records)
    lines = (delimiter.join(str(cell or "") for cell in row) for row in [("brand", "x"), *rows])
    (tmp_path / "rows.csv").write_text("".join(f"{line}\n" for line in lines))
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    for path in (tmp_path / "rows.csv", tmp_path / "rows.jsonl"):
        assert_array_equal(get_predictions(run_cli("predict", saved_model.path, path)), expected)
        assert_array_equal(saved_model.model.predict(path), expected)
        assert_array_equal(saved_model.model.predict(quickwood.read_table(path)), expected)
    assert len(saved_model.model.shap_values(tmp_path / "rows.csv")) == len(rows)


@pytest.mark.filterwarnings("default:skipped rows")
def test_training_and_evaluation_skip_totals_and_blank_rows_of_every_part(run_cli, tmp_path):
    (directory := tmp_path / "parts").mkdir()
    for index in range(2):
        content = "shop,sales\n" + "a,10\nb,20\n" * 50 + ",\nTotal,1500\n,\n"
        (directory / f"{index}.csv").write_text(content)
    model_path = tmp_path / "model.qw"
    result = run_cli(
        "train", directory, "--target sales --task regress", FAST_FIT_FLAGS, "-o", model_path
    )
    assert "on 200 rows" in result.err
    assert json.loads(run_cli("evaluate", model_path, directory, "--json").out)["rmse"] < 0.1
    with pytest.warns(UserWarning, match="skipped rows"):
        model = quickwood.QuickwoodRegressor(preset="lightgbm", n_jobs=1).fit(directory, "sales")
        assert model.score(quickwood.read_table(directory), "sales") > 0.999
    assert model.predict({"shop": ["a", "b"]}) == pytest.approx([10, 20], abs=0.1)
    assert len(model.predict(directory)) == 206


def test_totals_row_with_its_label_in_a_numeric_column_is_scored(saved_model, tmp_path):
    (tmp_path / "rows.csv").write_text("x,brand\n1,Shell\n2,Shell\nTotal,\n")
    expected = saved_model.model.predict({"x": [1, 2, None], "brand": ["Shell", "Shell", None]})
    assert_array_equal(saved_model.model.predict(tmp_path / "rows.csv"), expected)


def test_click_model_scores_blank_rows_and_does_not_count_them(run_cli, tmp_path):
    rng = np.random.default_rng(0)
    lines = [f"{1_800_000_000 + 60 * row},u{row % 7},{rng.integers(2)}" for row in range(700)]
    train_path, test_path = tmp_path / "train.csv", tmp_path / "test_log.csv"
    for path, rows in ((train_path, lines[:600]), (test_path, lines[600:])):
        path.write_text("\n".join(["time,user,click", *rows, ",,\n"]))
    model = quickwood.ClickModel("click", time="time", user="user", n_jobs=1).fit(train_path)
    model.save(tmp_path / "model.qw")
    assert len(run_cli("predict", tmp_path / "model.qw", test_path).rows) == 101
    for method in (model.predict, model.transform, model.shap_values):
        assert len(method(test_path)) == 101
    assert model.evaluate(test_path)["rows"] == 100
    model.observe(test_path)


def test_offset_option_is_applied_to_every_row(run_cli, tmp_path):
    path, model_path = tmp_path / "rows.csv", tmp_path / "model.qw"
    lines = (f"{row % 2},{row},{row + row % 2}\n" for row in range(200))
    path.write_text("x,base,y\n" + "".join(lines) + "Total,19900,20000\n")
    run_cli("train", path, "--target y --offset base", FAST_FIT_FLAGS, "-o", model_path)
    predictions = get_predictions(run_cli("predict", model_path, path))
    assert predictions[:200] == pytest.approx([row + row % 2 for row in range(200)], abs=0.1)
    assert_array_equal(quickwood.load(model_path).predict(path), predictions)
    assert len(predictions) == 201


def test_event_id_option_identifies_duplicates(run_cli, tmp_path):
    train_path, test_path, model_path = (tmp_path / name for name in ("a.csv", "b.csv", "m.qw"))
    labels = np.random.default_rng(0).integers(2, size=600)
    lines = (f"e{row},{1_800_000_000 + 60 * row},u{row % 7},{labels[row]}\n" for row in range(600))
    train_path.write_text("id,time,user,click\n" + "".join(lines))
    roles = "--target click --time time --user user --event-id id --n-jobs 1"
    run_cli("train", train_path, roles, "-o", model_path)
    test_path.write_text("id,time,user,click\n" + "new,1800036000,u1,0\nnew,1800036001,u2,0\n")
    assert "1 counted, 1 duplicates" in run_cli("update", model_path, test_path).err


def test_validation_groups_option_is_passed_to_fit(run_cli, tmp_path):
    path, model_path = tmp_path / "rows.csv", tmp_path / "model.qw"
    path.write_text("x,patient,y\n" + "".join(f"{x},p{x % 20},{x / 7}\n" for x in range(200)))
    flags = "--target y --validation-groups patient --set n_estimators=20 --n-jobs 1"
    run_cli("train", path, flags, "-o", model_path)
    assert "patient" in str(quickwood.load(model_path).settings_["entity_columns"])


def test_last_row_with_category_total_is_not_a_totals_row(tmp_path):
    (tmp_path / "brands.csv").write_text("brand,stations\nShell,40\nEsso,30\nTotal,35\n")
    assert to_raw_table(tmp_path / "brands.csv").row_count == 3


@pytest.mark.parametrize(
    "content", [b"brand,x\nTotal,2\n", b'{"brand": "Total", "x": 2}\n'], ids=["csv", "jsonl"]
)
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_dash_reads_standard_input(run_cli, saved_model, monkeypatch, content, compress):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(compress(content))))
    expected = saved_model.model.predict({"brand": "Total", "x": 2})
    assert_array_equal(get_predictions(run_cli("predict", saved_model.path, "-")), expected)


def test_numbered_paths_from_a_shell_glob_are_read_in_natural_order(run_cli, saved_model, tmp_path):
    paths = [tmp_path / f"day_{day}.csv" for day in (10, 2)]
    for path in paths:
        path.write_text(f"file,brand,x\n{path.stem},Shell,1\n")
    rows = run_cli("predict", saved_model.path, *paths, "--keep file").rows
    assert [row["file"] for row in rows] == ["day_2", "day_10"]
    result = run_cli("predict", saved_model.path, tmp_path / "day_*", "-o", paths[0], status=1)
    assert "also an input" in result.err


def test_parquet_structs_and_uuids_are_copied_to_csv(run_cli, saved_model, tmp_path):
    row_id = uuid.UUID(int=7)
    columns = {"id": pa.array([row_id.bytes], pa.uuid()), "user": [{"age": 30}]}
    pq.write_table(pa.table(columns | {"brand": ["Shell"], "x": [1]}), tmp_path / "rows.pq")
    (row,) = run_cli(
        "predict", saved_model.path, tmp_path / "rows.pq", "--keep id --keep user.age"
    ).rows
    assert (row["id"], row["user.age"]) == (str(row_id), "30")


def test_each_file_has_its_own_encoding(run_cli, saved_model, tmp_path):
    paths = [tmp_path / "korean.csv", tmp_path / "german.csv"]
    paths[0].write_bytes("city,brand,x\n서울,Shell,1\n".encode("cp949"))
    paths[1].write_bytes("city,brand,x\nKöln,Shell,1\n".encode())
    assert "cp949" in run_cli("predict", saved_model.path, *paths, status=1).err
    rows = run_cli(
        "predict", saved_model.path, *paths, "--keep city --encoding korean.csv=cp949"
    ).rows
    assert [row["city"] for row in rows] == ["서울", "Köln"]


def test_encoding_pattern_must_match_a_data_file_or_a_side_table(run_cli, saved_model, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("city,brand,x\nOslo,Shell,1\n")
    result = run_cli("predict", saved_model.path, tmp_path, "--encoding row.csv=cp949", status=1)
    assert "'row.csv', which matches no input file" in result.err
    assert len(run_cli("predict", saved_model.path, tmp_path, "--encoding rows.*=cp949").rows) == 1
    with pytest.raises(quickwood.InputError, match="matches no input file"):
        quickwood.read_table(path, encoding={"row.csv": "cp949"})

    log_path, items_path = tmp_path / "log.csv", tmp_path / "items.csv"
    log_path.write_text("item,click\n" + "서울,1\n부산,0\n" * 20, encoding="utf-8")
    items_path.write_text("item,price\n서울,1\n부산,2\n", encoding="cp949")
    flags = "--target click --item item --n-jobs 1 --encoding items.csv=cp949 --items"
    run_cli("train", log_path, flags, items_path, "-o", tmp_path / "model.qw")
