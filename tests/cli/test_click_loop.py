"""The daily loop of a click model: train, late labels, retrain and delete a user."""

import numpy as np
import onnx
import pytest

import quickwood as qw
from quickwood.simulation import simulate

ROLES = {
    "time": "timestamp",
    "user": "user_id",
    "item": "item_id",
    "event_id": "event",
    "n_jobs": 1,
}
FLAGS = (
    "--target click --target purchase --time timestamp --user user_id --item item_id "
    "--event-id event --weight w --negative-sampling-rate 0.5 --n-jobs 1"
)


def test_commands_equal_the_python_calls(run_cli, tmp_path):
    rng = np.random.default_rng(0)
    log = simulate(6000).log.to_pandas()[["timestamp", "user_id", "item_id", "click"]]
    log = log.assign(
        event=log.index,
        purchase=log.click * rng.integers(2, size=len(log)),
        bid=rng.integers(9, size=len(log)) / 2,
        w=rng.integers(1, 3, size=len(log)),
        revenue=log.click,
    )
    tables = {
        "log": log[:3000],
        "eval": log[3000:4000],
        "impressions": log[3000:4000].drop(columns=["click", "purchase"]),
        "labels": log[3000:4000][["event", "click", "purchase"]].replace(0, None),
        "today": log[3500:5500],
        "rows": log[5500:],
    }
    paths = {name: tmp_path / f"{name}.parquet" for name in tables}
    for name, table in tables.items():
        table.to_parquet(paths[name])
    paths["labels"], model_path = tmp_path / "labels.csv", tmp_path / "model.qw"
    tables["labels"].to_csv(paths["labels"], index=False)
    user_id = log.user_id[0]

    controls = "--label-delay 10m --label-delay purchase=1d --monotone bid=1 --ignore revenue"
    run_cli("train", paths["log"], FLAGS, controls, "--eval-set", paths["eval"], "-o", model_path)
    result = run_cli("update", model_path, paths["impressions"], "--labels", paths["labels"])
    assert f"Labels: {tables['eval'].click.sum()} counted" in result.err
    run_cli("train", paths["today"], FLAGS, "--init-model", model_path, "-o", model_path)
    result = run_cli("update", model_path, f"--delete-user {user_id} --delete-user unknown")
    assert "1 deleted users, 1 unknown users" in result.err
    predictions = run_cli("predict", model_path, paths["rows"]).rows

    params = {**ROLES, "weight": "w", "negative_sampling_rate": 0.5}
    model = qw.ClickModel(
        ["click", "purchase"],
        label_delay={"click": "10m", "purchase": "1d"},
        monotonic_cst={"bid": 1},
        ignore="revenue",
        **params,
    ).fit(tables["log"], eval_set=tables["eval"])
    model.observe(tables["eval"])
    model = qw.ClickModel(["click", "purchase"], **params).fit(tables["today"], init_model=model)
    model.delete_users(user_id)
    actual = [[float(row[f"probability_{name}"]) for name in model.target] for row in predictions]
    np.testing.assert_allclose(actual, model.predict(tables["rows"]), rtol=1e-5)
    lines = run_cli("evaluate", model_path, paths["rows"], "--by day").out.splitlines()
    assert [line for line in lines if "by day" in line] == ["click by day", "purchase by day"]
    run_cli("export", model_path, "--outcome purchase -o", tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx") == model.to_onnx(outcome="purchase")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target y --target x --task rank", "takes one --target"),
        ("--target y --position x --task classify", "--position is only"),
    ],
)
def test_click_options_are_rejected_for_other_tasks(run_cli, tmp_path, flags, message):
    path = tmp_path / "table.csv"
    path.write_text("x,y\n" + "".join(f"{index},{index % 2}\n" for index in range(50)))
    assert message in run_cli("train", path, flags, "-o", tmp_path / "m.qw", status=1).err
