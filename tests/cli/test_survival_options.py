"""`--event`, and the estimators' `--eval-set`, `--eval-metric` and `--init-model`."""

import json

import numpy as np
import pandas as pd
import pytest

import quickwood as qw


def test_survival_model_is_trained_continued_and_evaluated(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    age = rng.normal(size=800)
    days = np.ceil(rng.exponential(100 * np.exp(-age)))
    rows = pd.DataFrame({"age": age, "days": np.minimum(days, 150), "died": (days <= 150) * 1})
    rows[:500].to_csv("train.csv", index=False)
    rows[500:].to_csv("test.csv", index=False)
    rows[500:].rename(columns={"died": "status"}).to_csv("renamed.csv", index=False)
    command = "train train.csv --target days --event died --set preset=gbm --n-jobs 1"
    metric_options = "--eval-set test.csv --eval-metric cox --eval-metric concordance"

    messages = run_cli(command, metric_options, "--set early_stopping_rounds=5 -o cox.qw").err
    model = qw.load("cox.qw")
    assert "validation concordance 0.7" in messages
    assert model.best_iteration_ == model.history_["validation:cox"].argmin() + 1
    predictions = [float(row["prediction"]) for row in run_cli("predict cox.qw test.csv").rows]
    np.testing.assert_allclose(predictions, model.predict(rows[500:]), rtol=1e-5)

    metrics = json.loads(run_cli("evaluate cox.qw renamed.csv --event status --json").out)
    assert metrics["concordance"] == pytest.approx(model.score(rows[500:], "days"))
    assert "no column 'died'" in run_cli("evaluate cox.qw renamed.csv", status=1).err

    run_cli(command, "--set loss=aft --set n_estimators=5 -o aft.qw")
    run_cli(command, "--init-model aft.qw --set n_estimators=5 -o aft.qw")
    assert qw.load("aft.qw").n_estimators_ == 10
    comparison = json.loads(run_cli("compare cox.qw aft.qw renamed.csv --event status --json").out)
    assert list(comparison["metrics"]) == ["concordance"]
    assert "median duration" in run_cli("inspect aft.qw").out
