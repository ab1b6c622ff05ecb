"""Rows that precede the latest observed event are scored point-in-time, or refused."""

import copy

import numpy as np
import pandas as pd
import pytest

import quickwood as qw
from quickwood.clicks import replay
from quickwood.model_api import to_fitted_model

RETAINED_EVENT_COUNT = 3000


@pytest.fixture(scope="module")
def long_log_model(fit_model):
    """A model whose log is much longer than its window."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(replay, "RETAINED_EVENT_COUNT", RETAINED_EVENT_COUNT)
        yield fit_model(refresh="1h")


@pytest.mark.parametrize("method", ["predict", "transform", "shap_values"])
def test_scoring_observed_rows_does_not_leak_labels(model, dataset, method):
    rows = dataset.test[:2000]
    outputs = []
    for later_labels in (rows.click[1000:], 1 - rows.click[1000:]):
        updated_model = copy.deepcopy(model)
        updated_model.observe(rows.assign(click=pd.concat([rows.click[:1000], later_labels])))
        outputs.append(np.asarray(getattr(updated_model, method)(rows[990:1001])))
    if method == "shap_values":  # only the sum is independent of the current background effects
        outputs = [values.sum(axis=1) for values in outputs]
    np.testing.assert_allclose(*outputs, rtol=1e-6)


def test_observed_rows_have_the_features_of_a_replay(long_log_model, dataset):
    model = copy.deepcopy(long_log_model)
    rows = dataset.test[200:-1].sample(frac=1, random_state=0)
    expected = model.transform(dataset.test, replay=True).to_pandas().loc[rows.index]
    model.observe(dataset.test)
    np.testing.assert_array_equal(model.transform(rows.drop(columns="click")).to_pandas(), expected)


def test_rows_before_the_first_visible_label_are_scored_near_the_base_rate(model, dataset):
    probabilities = model.predict(dataset.train[:20])
    assert probabilities.mean() == pytest.approx(dataset.train.click.mean(), rel=0.3)


def test_whole_training_log_is_scored_point_in_time(long_log_model, dataset):
    log = dataset.train
    counts = long_log_model.transform(log[::-1])["count of user_id"].to_numpy()[::-1]
    for row in (100, 10_000, 28_000, 31_000):
        is_visible = log.timestamp < log.timestamp[row].floor("h")
        assert counts[row] == (is_visible & (log.user_id == log.user_id[row])).sum()
    result = long_log_model.evaluate(log)
    assert (result["counters"], result["overlapping_rows"]) == ("rebuilt", len(log))
    assert (result["rows"], result["excluded_rows"]) == (len(log), 0)


@pytest.mark.parametrize("method", ["predict", "transform", "shap_values", "evaluate"])
def test_rows_before_the_window_are_refused(long_log_model, dataset, method):
    for rows in (dataset.train[10_000:11_000], dataset.train[:20_000:10]):
        with pytest.raises(qw.InputError, match="set timestamp to missing"):
            getattr(long_log_model, method)(rows)


def test_sample_for_explanations_has_only_rows_that_can_be_scored(long_log_model, dataset):
    fitted_model = to_fitted_model(long_log_model)
    assert len(fitted_model.predict_table(fitted_model.sample_table(dataset.train, 500))) == 500


@pytest.mark.parametrize("is_replayed", [False, True])
def test_evaluate_treats_only_overlapping_rows_differently(long_log_model, dataset, is_replayed):
    expected = long_log_model.evaluate(dataset.test, replay=is_replayed)
    rows = pd.concat([dataset.train[5000:5007], dataset.test])
    result = long_log_model.evaluate(rows, replay=is_replayed)
    assert result == expected | {"overlapping_rows": 7, "excluded_rows": 7}

    rows = pd.concat([dataset.train[-10:], dataset.test])
    result = long_log_model.evaluate(rows, replay=is_replayed)
    assert (result["rows"], result["overlapping_rows"]) == (len(rows), 10)
    assert result["counters"] == expected["counters"]
    assert result["auc"] == pytest.approx(expected["auc"], abs=0.002)


def test_slightly_late_requests_use_current_counters(long_log_model, dataset):
    model = copy.deepcopy(long_log_model)
    start = dataset.train.timestamp.max().ceil("h") + pd.Timedelta("10min")
    timestamps = start + pd.to_timedelta(range(20), "s")
    rows = dataset.test[:20].assign(user_id="live", timestamp=timestamps)
    model.observe(rows)
    features = model.transform(rows[:1].assign(timestamp=start - pd.Timedelta("30s")))
    assert features["count of user_id"][0].as_py() == 19
