"""The command line and the report on a table with several targets."""

import json

import numpy as np
import pandas as pd
import pytest

import quickwood as qw


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_train_predict_and_evaluate_name_each_target(is_multilabel, run_cli, tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["u", "v"])
    table = table.assign(a=table["u"], b=1000 * table["v"])
    if is_multilabel:
        table = table.assign(a=table["a"] > 0, b=table["b"] > 0)
    data, path, report = tmp_path / "rows.csv", tmp_path / "model", tmp_path / "report.html"
    table.to_csv(data, index=False)
    run_cli(
        "train", data, "--target a --target b --set preset=xgboost --set n_estimators=9 -o", path
    )
    model = qw.load(path)
    assert isinstance(model, qw.QuickwoodClassifier) == is_multilabel

    rows = pd.DataFrame(run_cli("predict", path, data).rows)
    prefix, predict = "prediction", model.predict
    if is_multilabel:
        assert (rows["prediction_b"] == "true").tolist() == model.predict(table)[:, 1].tolist()
        prefix, predict = "probability", model.predict_proba
    np.testing.assert_allclose(rows[[f"{prefix}_a", f"{prefix}_b"]].astype(float), predict(table))

    metrics = json.loads(run_cli("evaluate", path, data, "--json --report", report).out)
    assert list(metrics["targets"]) == ["a", "b"]
    assert "means over the targets" in report.read_text()
    table.rename(columns={"a": "c", "b": "d"}).to_csv(data, index=False)
    renamed = run_cli("evaluate", path, data, "--json --target c --target d")
    assert json.loads(renamed.out) == metrics
    assert "all targets" in run_cli("compare", path, path, data, "--target c --target d").out
    assert "target" in run_cli("inspect", path).out
