import json

import onnx
import pytest
from pyarrow.parquet import read_table, write_table

import quickwood as qw


@pytest.fixture
def paths(click_scenario, tmp_path):
    """The paths of a saved click model and of its test rows."""
    click_scenario.model.save(tmp_path / "model.qw")
    write_table(click_scenario.test_log, tmp_path / "test_log.parquet")
    return tmp_path / "model.qw", tmp_path / "test_log.parquet"


def test_inspect_shows_roles_settings_and_size(run_cli, paths, tmp_path):
    description = json.loads(run_cli("inspect --json", paths[0]).out)
    assert description["bytes"] == paths[0].stat().st_size
    assert {"column": "age", "role": "user attribute", "type": "number"} in description["columns"]
    assert "user_id" in description["settings"]["counters"]

    run_cli("train", paths[1], "--target device --set n_estimators=12 -o", tmp_path / "table.qw")
    lines = [line.split() for line in run_cli("inspect", tmp_path / "table.qw").out.splitlines()]
    assert ["classes", "android,", "desktop,", "ios"] in lines
    assert ["device", "target"] in lines
    assert ["n_estimators", "12"] in lines


def test_inspect_trees_matches_tree_table(run_cli, paths, click_scenario, tmp_path):
    run_cli("inspect --trees", paths[0], "-o", tmp_path / "trees.parquet")
    assert read_table(tmp_path / "trees.parquet") == qw.tree_table(click_scenario.model)
    assert len(run_cli("inspect --trees", paths[0]).rows) == len(
        qw.tree_table(click_scenario.model)
    )
    assert "also an input" in run_cli("inspect --trees", paths[0], "-o", paths[0], status=1).err


def test_report_keeps_metrics_and_refuses_to_overwrite_input(run_cli, paths, tmp_path):
    report_path = tmp_path / "page.html"
    assert (
        run_cli("evaluate", *paths, "--report", report_path).out == run_cli("evaluate", *paths).out
    )
    assert "Slices that do worst" in report_path.read_text("utf-8")
    assert "also an input" in run_cli("evaluate", *paths, "--report", paths[1], status=1).err


def test_export_matches_to_onnx(run_cli, paths, click_scenario, tmp_path):
    result = run_cli("export", paths[0], "--dtype float32 -o", tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx") == click_scenario.model.to_onnx(dtype="float32")
    assert "`transform`" in result.err
    result = run_cli("export", paths[0], "--inputs columns -o", tmp_path / "model.onnx", status=1)
    assert "requires an estimator" in result.err


@pytest.mark.parametrize("inputs", ["matrix", "columns"])
def test_export_of_estimator_with_offset(run_cli, inputs, tmp_path):
    rows = {"city": ["Lima", "Oslo"] * 20, "exposure": [0.0, 1.0, 2.0, 3.0] * 10}
    model = qw.QuickwoodRegressor(preset="gbm", n_estimators=2)
    model.fit(rows, range(40), offset="exposure").save(tmp_path / "model.qw")
    run_cli("export", tmp_path / "model.qw", f"--inputs {inputs} -o", tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx") == model.to_onnx(inputs=inputs)


def test_recommend_reasons_match_python_api(run_cli, paths, click_scenario):
    rows = run_cli("recommend", paths[0], "--user u1 -k 3 --reasons 1").rows
    expected = click_scenario.model.reasons("u1", k=3, top=1)["reason_1"].to_pylist()
    assert [row["reason_1"] for row in rows] == expected
    assert "with --user" in run_cli("recommend", paths[0], "--all-users --reasons 1", status=1).err


def test_report_supports_libsvm_ranker(run_cli, tmp_path):
    data, model, report_path = (
        tmp_path / name for name in ("rows.libsvm", "model.qw", "page.html")
    )
    data.write_text("".join(f"{i % 3} qid:{i // 6} 1:{i % 3} {2 + i % 5}:1\n" for i in range(1200)))
    run_cli("train", data, "--format libsvm --set preset=gbm --set n_estimators=3 -o", model)
    run_cli("evaluate", model, data, "--format libsvm --report", report_path)
    assert "Over all queries, the NDCG@10 is 1." in report_path.read_text("utf-8")
