import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow.csv
import pytest

import quickwood
from quickwood.cli import main
from quickwood.cli.update import update_model
from quickwood.simulation import simulate

ROLES = "--time timestamp --user user_id --item item_id --n-jobs 1"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """CSV logs, with a click model in log.qw and a recommender in plays.qw."""
    directory, simulation = tmp_path_factory.mktemp("logs"), simulate(20_000)
    log = simulation.log
    clicks = log[:16_000].filter(log["click"].to_numpy()[:16_000] == 1).drop_columns("click")
    tables = {"log": log[:16_000], "test_log": log[16_000:], "plays": clicks}
    for name, table in (tables | {"items": simulation.items}).items():
        pyarrow.csv.write_csv(table, directory / f"{name}.csv")
    for data, extra in (("log", "--target click --set n_estimators=40"), ("plays", "")):
        paths = [
            directory / f"{data}.csv",
            "--items",
            directory / "items.csv",
            "-o",
            directory / f"{data}.qw",
        ]
        with pytest.raises(SystemExit, match="0"):
            main(["train", *map(str, paths), *f"{ROLES} {extra}".split()])
    return directory


def test_train_with_target_and_roles_fits_click_model(run_cli, directory):
    model, test_log = quickwood.load(directory / "log.qw"), directory / "test_log.csv"
    probabilities = [
        float(row["probability"]) for row in run_cli("predict", directory / "log.qw", test_log).rows
    ]
    assert probabilities == model.predict(test_log).tolist()
    metrics = json.loads(
        run_cli("evaluate", directory / "log.qw", test_log, "--json --by device").out
    )
    assert metrics["auc"] > 0.6
    assert len(metrics["by"]["device"]) == 3
    assert (
        "android" in run_cli("evaluate", directory / "log.qw", test_log, "--by device --replay").out
    )


@pytest.mark.parametrize("model", ["log.qw", "plays.qw"])
def test_recommend_applies_allow_and_deny(run_cli, directory, model):
    def recommend_items(flags):
        rows = run_cli("recommend", directory / model, "--user u1", flags).rows
        assert list(rows[0]) == ["user", "item", "rank", "score"]
        assert [row["rank"] for row in rows] == [str(rank + 1) for rank in range(len(rows))]
        return [row["item"] for row in rows]

    top_items = recommend_items("-k 4")
    assert len(set(top_items)) == 4
    assert len(set(recommend_items(f"-k 3 --deny {top_items[0]}")) - {top_items[0]}) == 3
    assert set(recommend_items(f"--allow {top_items[3]} --allow {top_items[1]}")) == {
        top_items[1],
        top_items[3],
    }


@pytest.mark.parametrize("model", ["log.qw", "plays.qw"])
def test_recommend_all_users_matches_single_user_output(run_cli, directory, model):
    all_rows = run_cli("recommend", directory / model, "--all-users -k 2").rows
    users = quickwood.load(directory / model).schema_["user_id"].vocabulary.size - 1
    assert len(all_rows) == 2 * users
    assert (
        all_rows[-2:]
        == run_cli("recommend", directory / model, "-k 2 --user", all_rows[-1]["user"]).rows
    )


def test_recommend_supports_unknown_and_anonymous_users(run_cli, directory):
    result = run_cli("recommend", directory / "plays.qw", "--user nobody -k 3")
    assert len(result.rows) == 3
    assert "'nobody' is unknown" in result.err
    anonymous_rows = run_cli(
        "recommend", directory / "plays.qw", "--recent i1 --recent i2 -k 40"
    ).rows
    assert {row["item"] for row in anonymous_rows}.isdisjoint({"i1", "i2"})


def test_evaluate_prints_recommender_metrics(run_cli, directory):
    assert (
        "ndcg"
        in run_cli("evaluate", directory / "plays.qw", directory / "test_log.csv", "-k 5").out
    )


@pytest.mark.parametrize("model", ["log.qw", "plays.qw"])
def test_update_deduplicates_resent_batch(run_cli, directory, model, tmp_path):
    updated = tmp_path / "updated.qw"
    assert (
        "4,000 counted"
        in run_cli("update", directory / model, directory / "test_log.csv", "-o", updated).err
    )
    first_output = run_cli("recommend", updated, "--user u1").out
    assert first_output != run_cli("recommend", directory / model, "--user u1").out
    assert run_cli("update", updated, directory / "test_log.csv").err.startswith("0 counted")
    assert run_cli("recommend", updated, "--user u1").out == first_output


@pytest.mark.parametrize("model", ["log.qw", "plays.qw"])
def test_concurrent_updates_lose_no_events(run_cli, directory, model, tmp_path):
    test_log, path = pyarrow.csv.read_csv(directory / "test_log.csv"), tmp_path / model
    parts = [tmp_path / f"{part}.csv" for part in range(4)]
    for number, part in enumerate(parts):
        pyarrow.csv.write_csv(test_log[1000 * number : 1000 * (number + 1)], part)
    shutil.copy(directory / model, path)
    file_options = dict.fromkeys(["format", "encoding", "decimal", "day_first", "zero_based"])
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda part: update_model(
                    model_path=path, data_paths=[part], n_jobs=1, **file_options
                ),
                parts,
            )
        )
    assert (
        "\n0 counted, 4,000 duplicates" in run_cli("update", path, directory / "test_log.csv").err
    )


def test_demo_skips_report_without_matplotlib(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    lines = run_cli("demo --rows 2000 --n-jobs 1").out.splitlines()
    assert ["u1", "1"] in [line.split()[::2] for line in lines]
    assert lines[-1].startswith("Skipped: ")
    assert "-m pip install" in lines[-1] and "matplotlib" in lines[-1]


def test_demo_beats_base_rate_and_keeps_files(run_cli, tmp_path):
    lines = run_cli("demo --rows 10000 --n-jobs 1 --folder", tmp_path).out.splitlines()
    base_rate_loss, model_loss, oracle_loss = (
        float(next(line for line in lines if line.startswith(start)).split()[-2])
        for start in ("the average", "Quickwood", "the true")
    )
    assert oracle_loss < model_loss < base_rate_loss
    assert (
        len(run_cli("recommend", tmp_path / "clicks.qw", "--user u1 --context device=ios").rows)
        == 10
    )
    assert "Slices that do worst" in (tmp_path / "report.html").read_text("utf-8")
    assert "exists already" in run_cli("demo --folder", tmp_path, status=1).err
