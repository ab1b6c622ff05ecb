"""`ClickModel.evaluate`: metrics, slices and counter modes."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from quickwood.metrics import compute_group_aucs


def compute_reference_metrics(rows, training_rate):
    """Compute the metrics of `rows.probability` with scikit-learn."""
    user_groups = [group for _, group in rows.groupby("user_id") if group.click.nunique() == 2]
    user_aucs = [roc_auc_score(group.click, group.probability) for group in user_groups]
    loss = log_loss(rows.click, rows.probability)
    entropy = log_loss(
        [1, 0], [training_rate] * 2, sample_weight=[training_rate, 1 - training_rate]
    )
    return {
        "rows": len(rows),
        "clicks": rows.click.sum(),
        "log_loss": loss,
        "auc": roc_auc_score(rows.click, rows.probability),
        "user_auc": np.average(user_aucs, weights=[len(group) for group in user_groups]),
        "normalised_entropy": loss / entropy,
        "calibration": rows.probability.sum() / rows.click.sum(),
    }


def test_metrics_match_scikit_learn_overall_and_by_an_unused_column(model, dataset):
    rows = dataset.test[:3000].sample(frac=1, random_state=0)
    rows = rows.assign(probability=model.predict(rows), arm=np.where(rows.index % 2, "a", "b"))
    training_rate = dataset.train.click.mean()
    result = model.evaluate(rows, by="arm")
    slices = result.pop("by")["arm"]
    expected = compute_reference_metrics(rows, training_rate) | {"counters": "frozen"}
    expected |= {"overlapping_rows": 0, "excluded_rows": 0}
    assert result == pytest.approx(expected)
    for metrics, (arm, arm_rows) in zip(slices, rows.groupby("arm"), strict=True):
        expected = compute_reference_metrics(arm_rows, training_rate) | {"group": arm}
        assert metrics == pytest.approx(expected)


def test_evaluate_slices_by_day_cold_start_number_and_tag(model, dataset):
    rows = dataset.test.copy()
    rows.loc[:99, "user_id"] = "cold_user"
    rows.loc[70:119, "item_id"] = "cold_item"
    result = model.evaluate(rows, by=["day", "cold", "position", "price", "genres"])
    json.dumps(result, allow_nan=False)
    row_counts = {
        name: {metrics["group"]: metrics["rows"] for metrics in slices}
        for name, slices in result["by"].items()
    }
    assert row_counts["day"] == rows.timestamp.dt.strftime("%F").value_counts().to_dict()
    assert row_counts["position"] == rows.position.value_counts().to_dict()
    assert row_counts["cold"]["cold item"] == 20
    assert row_counts["cold"]["cold user and item"] == 30
    assert len(row_counts["price"]) == 11
    assert row_counts["price"][None] == 50
    drama_count = rows.merge(dataset.items).genres.str.contains("drama").sum()
    assert row_counts["genres"]["drama"] == drama_count


def test_replay_lowers_the_log_loss_of_cold_users(model, dataset):
    rows = dataset.test.assign(user_id="new " + dataset.test.user_id)
    frozen_metrics = model.evaluate(rows)
    replayed_metrics = model.evaluate(rows, replay=True)
    assert replayed_metrics["counters"] == "replayed"
    assert replayed_metrics["log_loss"] < frozen_metrics["log_loss"] - 0.003


def test_evaluate_on_past_rows_does_not_leak_labels(model, dataset):
    result = model.evaluate(dataset.train)
    leaked_auc = roc_auc_score(
        dataset.train.click, model.predict(dataset.train.assign(timestamp=None))
    )
    assert result["counters"] == "rebuilt"
    assert result["auc"] < leaked_auc - 0.02


def test_undefined_metrics_are_none(model, dataset):
    result = model.evaluate(dataset.test[dataset.test.click == 0])
    assert result["auc"] is result["user_auc"] is result["calibration"] is None


def test_grouped_auc_counts_ties_as_one_half():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(0, [5, 2, 4], (300, 3)), columns=["group", "click", "score"])
    expected = [roc_auc_score(group.click, group.score) for _, group in rows.groupby("group")]
    aucs = compute_group_aucs(rows.group.values, 6, rows.click.values, rows.score.values)
    np.testing.assert_allclose(aucs, [*expected, np.nan])
