"""`ClickModel.fit` and `predict`: accuracy, calibration, determinism and input validation."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import log_loss

import quickwood as qw
from quickwood.clicks import chunking
from quickwood.simulation import simulate


def test_log_loss_is_closer_to_the_bayes_optimum_than_to_the_base_rate(model, dataset):
    labels = dataset.test.click
    baseline_loss = log_loss(labels, np.full(len(labels), dataset.train.click.mean()))
    model_loss = log_loss(labels, model.predict(dataset.test))
    optimal_loss = log_loss(labels, dataset.test_probabilities)
    assert baseline_loss - model_loss > 0.6 * (baseline_loss - optimal_loss)


def test_reloaded_model_predicts_ranks_and_observes_identically(fit_model, dataset, tmp_path):
    model = fit_model(label_delay=timedelta(hours=9), counters=[("user_id", "device")])
    model.save(tmp_path / "model.qw")
    reloaded_models = qw.load(tmp_path / "model.qw"), pickle.loads(pickle.dumps(model))
    for batch in (dataset.test[:3000], dataset.test[3000:]):
        for reloaded in reloaded_models:
            np.testing.assert_array_equal(
                reloaded.predict(dataset.test), model.predict(dataset.test)
            )
            assert reloaded.rank("u3").equals(model.rank("u3"))
            reloaded.observe(batch)
        model.observe(batch)


def test_model_is_independent_of_threads_chunks_and_row_order(fit_model, dataset, monkeypatch):
    log = dataset.train.drop_duplicates("timestamp")
    expected = fit_model(log, keep_negatives=0.5).predict(dataset.test)
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 3001)
    model = fit_model(log.sample(frac=1, random_state=0), keep_negatives=0.5, n_jobs=2)
    np.testing.assert_array_equal(model.predict(dataset.test), expected)


def test_predictions_are_independent_of_input_format_batch_and_thread(model, dataset, tmp_path):
    rows = dataset.test[:300].drop(columns="click")
    expected = model.predict(rows)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    for source in (tmp_path / "rows.csv", pl.from_pandas(rows), rows[rows.columns[::-1]]):
        np.testing.assert_array_equal(model.predict(source), expected)
    with ThreadPoolExecutor(3) as executor:
        row_predictions = list(executor.map(model.predict, rows.to_dict("records")))
    np.testing.assert_array_equal(np.concatenate(row_predictions), expected)
    assert model.predict(rows[:0]).shape == (0,)


@pytest.mark.parametrize(
    "sampling_params",
    [{}, {"keep_negatives": 0.1}, {"keep_negatives": 0.01}, {"max_tree_rows": 20_000}],
    ids=str,
)
def test_predictions_are_calibrated_with_any_downsampling(fit_model, sampling_params):
    simulation = simulate(200_000, seed=1)
    train = simulation.log[:160_000]
    test = simulation.log[160_000:]
    model = fit_model(train, simulation.users, simulation.items, **sampling_params)
    probabilities = model.predict(test)
    # The test labels and the 18,000 validation labels that set the intercept both add variance.
    variance = (probabilities * (1 - probabilities)).sum() * (1 + len(test) / 18_000)
    assert abs(probabilities.sum() - np.sum(test["click"])) < 3 * np.sqrt(variance)
    assert log_loss(test["click"], probabilities) < 0.92 * log_loss(test["click"], [0.11] * 40_000)


def test_last_hour_of_a_high_volume_log_does_not_bias_the_next_day():
    rng = np.random.default_rng(0)
    training_days = 12.25
    rows_per_day = 60_000
    days = np.arange(int((training_days + 1) * rows_per_day)) / rows_per_day
    true_probabilities = 0.2 + 0.08 * np.sin(2 * np.pi * days)
    labels = rng.random(len(days)) < true_probabilities
    log = pd.DataFrame({"time": pd.to_datetime(days, unit="D"), "click": labels})
    log["ad"] = rng.integers(5, size=len(log))
    model = qw.ClickModel("click", time="time", item="ad").fit(log[days < training_days])
    assert model.predict(log[days >= training_days]).mean() == pytest.approx(0.2, rel=0.04)


def test_cold_items_are_scored_from_their_attributes(fit_model, dataset):
    cold_items = pd.DataFrame(
        {"item_id": ["cheap", "expensive"], "genres": "drama", "price": [2.0, 30.0]}
    )
    model = fit_model(items=pd.concat([dataset.items, cold_items]))
    mean_ctrs = {
        item: model.predict(dataset.test[:500].assign(item_id=item)).mean()
        for item in ("cheap", "expensive", "unknown")
    }
    assert mean_ctrs["cheap"] > 1.2 * mean_ctrs["expensive"]
    assert 0.05 < mean_ctrs["unknown"] < 0.25


def test_trees_learn_a_nonlinear_numeric_effect(fit_model, dataset):
    rng = np.random.default_rng(0)
    log = pd.concat([dataset.train, dataset.test]).assign(bid=rng.normal(size=40_000))
    true_probabilities = np.where(np.sin(6 * log.bid) > 0, 0.3, 0.03)
    log["click"] = rng.random(40_000) < true_probabilities
    for sampling_rate in (1, 0.1):
        probabilities = fit_model(log[:32_000], keep_negatives=sampling_rate).predict(log[32_000:])
        assert np.abs(probabilities - true_probabilities[32_000:]).mean() < 0.035


def test_random_labels_yield_the_base_rate(fit_model, dataset):
    labels = np.random.default_rng(0).random(len(dataset.train)) < 0.02
    probabilities = fit_model(dataset.train.assign(click=labels)).predict(dataset.test)
    assert probabilities.mean() == pytest.approx(0.02, rel=0.15)
    assert probabilities.std() < 0.002


def test_fit_without_a_time_column_handles_a_log_sorted_by_label(fit_model, dataset):
    model = fit_model(dataset.train.drop(columns="timestamp").sort_values("click"), time=None)
    metrics = model.evaluate(dataset.test)
    assert metrics["auc"] > 0.72
    assert metrics["calibration"] == pytest.approx(1, abs=0.1)
    with pytest.raises(qw.InputError, match="time column"):
        model.observe(dataset.test)


def test_label_order_within_a_timestamp_is_not_learned_as_a_trend(fit_model, dataset):
    log = dataset.train.assign(timestamp=dataset.train.timestamp.dt.floor("2D"))
    metrics = fit_model(log.sort_values("click", ascending=False)).evaluate(dataset.test)
    assert metrics["calibration"] == pytest.approx(1, abs=0.1)
    assert metrics["auc"] > 0.72


@pytest.mark.parametrize("row_count", [12, 300])
def test_very_small_logs_yield_plausible_probabilities(dataset, row_count):
    log = dataset.train[:row_count].assign(click=np.arange(row_count) % 4 == 0)
    for roles in ({}, {"time": "timestamp", "user": "user_id", "item": "item_id"}):
        assert 0.05 < qw.ClickModel("click", **roles).fit(log).predict(dataset.test).mean() < 0.5


def test_timings_cover_each_stage_and_are_not_saved(model, tmp_path):
    stages = {"read_data", "search_features", "compute_counters", "fit_retrievers", "train_trees"}
    assert stages <= model.timings_.keys()
    assert all(0 <= model.timings_[stage] <= model.timings_["total"] for stage in stages)
    model.save(tmp_path / "model.qw")
    assert qw.load(tmp_path / "model.qw").timings_ == {}


def test_invalid_data_raises_a_descriptive_error(fit_model, model, dataset):
    train = dataset.train
    with pytest.raises(qw.InputError, match=r"items table.*item_id 'i1' has 2 rows"):
        fit_model(items=pd.concat([dataset.items, dataset.items[:1]]))
    with pytest.raises(qw.InputError, match="'click' has only one class"):
        fit_model(train.assign(click=0))
    with pytest.raises(qw.InputError, match="must be 0 or 1"):
        fit_model(train.assign(click=train.position))
    with pytest.raises(qw.InputError, match="1 events have no timestamp"):
        fit_model(train.assign(timestamp=train.timestamp.where(train.index != 5)))
    with pytest.raises(qw.InputError, match="no column 'device'"):
        model.predict(train.drop(columns="device"))
    with pytest.raises(qw.InputError, match="not fitted"):
        qw.ClickModel("click").predict(train)
