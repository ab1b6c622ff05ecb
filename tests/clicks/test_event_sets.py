"""The model depends on the set of observed events, and its clock is robust to outliers."""

import copy

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import quickwood as qw
from quickwood.clicks import replay
from quickwood.data import deduplication


@pytest.fixture(scope="module")
def requests(dataset):
    """The whole log with hourly timestamps, and a unique `request` that no feature uses."""
    log = pd.concat([dataset.train, dataset.test], ignore_index=True)
    return log.assign(timestamp=log.timestamp.dt.floor("h"), request="r" + log.index.astype(str))


@pytest.fixture(scope="module", params=[None, "request"])
def early_model(request, fit_model, requests):
    """A model of the first 8,000 `requests`, without and with an event id."""
    return fit_model(requests[:8000], label_delay="30m", refresh="1h", event_id=request.param)


def split_rows(rows, method, rng):
    if method == "label":
        return [batch for _, batch in rows.groupby("click")]
    if method == "reverse time":
        return [rows[start : start + 6000] for start in range(18_000, -1, -6000)]
    batch_indices = rng.integers(5, size=len(rows))
    return [rows[batch_indices == index].sample(frac=1, random_state=0) for index in range(5)]


@pytest.mark.parametrize("method", ["label", "reverse time", "random"])
def test_any_split_of_a_period_gives_the_same_model(early_model, requests, method, monkeypatch):
    monkeypatch.setattr(deduplication, "MIN_WINDOW_EVENTS", 9000)
    rng = np.random.default_rng(0)
    updates = requests[8000:32_000]
    test_rows = requests[32_000:]
    expected_model, model = copy.deepcopy(early_model), copy.deepcopy(early_model)
    expected_model.observe(updates)
    new_event_count = 0
    for batch in split_rows(updates, method, rng):
        new_event_count += model.observe(batch)["counted"]
        model.predict(test_rows[:10])
        assert model.observe(batch[::2])["duplicates"] == len(batch[::2])
    assert new_event_count == len(updates)
    np.testing.assert_array_equal(model.predict(test_rows), expected_model.predict(test_rows))


def test_events_that_differ_only_in_an_unused_column_are_distinct(early_model, requests, tmp_path):
    model = copy.deepcopy(early_model)
    row = requests[7999:8000]
    assert [model.observe(row.assign(request=name))["counted"] for name in "aba"] == [1, 1, 0]
    model.save(tmp_path / "model.qw")
    requests[7000:8000].assign(received=1).to_csv(tmp_path / "resent.csv", index=False)
    assert qw.load(tmp_path / "model.qw").observe(tmp_path / "resent.csv")["duplicates"] == 1000


def test_event_id_identifies_events_in_fit_and_observe(fit_model, requests):
    log = requests[:4000]
    with pytest.warns(UserWarning, match="Skipped 500 rows that repeat an earlier 'request'"):
        model = fit_model(pd.concat([log, log[:500]]), event_id="request")
    expected = fit_model(log, event_id="request").predict(requests[4000:5000])
    np.testing.assert_array_equal(model.predict(requests[4000:5000]), expected)
    assert "request" not in model.schema_.names
    retried_rows = log[-3:].assign(timestamp=log.timestamp.max() + pd.Timedelta("1s"))
    with pytest.warns(UserWarning, match="Skipped 3 events that repeat the 'request'"):
        assert model.observe(retried_rows)["duplicates"] == 3
    with pytest.raises(qw.InputError, match="no column 'request'"):
        model.observe(retried_rows.drop(columns="request"))


def test_window_size_is_bounded_in_a_stream(fit_model, requests, monkeypatch):
    monkeypatch.setattr(deduplication, "MIN_WINDOW_EVENTS", 1000)
    monkeypatch.setattr(replay, "RETAINED_EVENT_COUNT", 1000)
    model = fit_model(requests[:4000], refresh="1h")
    for start in range(4000, 20_000, 500):
        assert model.observe(requests[start : start + 500])["counted"] == 500
        state, store = model._fitted
        assert len(state.deduplication_window.timestamps_us) < 1500
        assert len(store.to_record().window_events) < 1500


@pytest.mark.parametrize("timestamp", ["1970-01-01", "2062-01-30"])
def test_fit_with_an_outlying_timestamp_equals_fit_without_the_row(fit_model, dataset, timestamp):
    log = dataset.train[:8000].copy()
    expected = fit_model(log.drop(index=5)).predict(dataset.test)
    log.loc[5, "timestamp"] = pd.Timestamp(timestamp)
    with pytest.warns(UserWarning, match=f"outlying timestamp.*{timestamp}"):
        np.testing.assert_allclose(fit_model(log).predict(dataset.test), expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*outlying timestamps")
@pytest.mark.parametrize("max_shift_days", [30, 300, 20_000])
def test_log_loss_is_robust_to_corrupt_timestamps(fit_model, model, dataset, max_shift_days):
    rng = np.random.default_rng(0)
    log = dataset.train.copy()
    rows = rng.choice(len(log), len(log) // 1000, replace=False)
    shifts = pd.to_timedelta(rng.integers(-max_shift_days, max_shift_days, len(rows)), "D")
    log.loc[rows, "timestamp"] += shifts
    losses = [
        log_loss(dataset.test.click, fitted_model.predict(dataset.test))
        for fitted_model in (model, fit_model(log, label_delay="30m"))
    ]
    assert losses[1] == pytest.approx(losses[0], rel=0.01)


@pytest.mark.parametrize(
    ("row_count", "future_count", "days"), [(2, 2, 300), (500, 500, 13_000), (3000, 20, 60)]
)
def test_far_future_events_are_rejected(
    mutable_model, model, dataset, row_count, future_count, days, monkeypatch
):
    monkeypatch.setattr("time.time", lambda: pd.Timestamp("2030-01-01").timestamp())
    rows = dataset.test[:row_count].copy()
    rows.loc[: future_count - 1, "timestamp"] += pd.Timedelta(days=days)
    with pytest.raises(qw.InputError, match=f"{future_count} implausible timestamps"):
        mutable_model.observe(rows)
    np.testing.assert_array_equal(mutable_model.predict(dataset.test), model.predict(dataset.test))


def test_clock_advances_past_gap_only_with_enough_events(mutable_model, model, dataset):
    undated_rows = dataset.test.assign(timestamp=None)
    resumed_rows = dataset.test.assign(timestamp=dataset.test.timestamp + pd.Timedelta(days=40))
    assert mutable_model.observe(resumed_rows[:2])["counted"] == 2
    for rows in (dataset.test, undated_rows):
        np.testing.assert_array_equal(mutable_model.predict(rows), model.predict(rows))
    for row in range(2, 12):
        assert mutable_model.observe(resumed_rows[row : row + 1].assign(user_id="new"))["counted"]
    features = mutable_model.transform(undated_rows[:1].assign(user_id="new"))
    assert features["count of user_id"][0].as_py() == 10


def test_evaluate_is_not_affected_by_one_future_row(model, dataset):
    rows = dataset.test.copy()
    rows.loc[0, "timestamp"] += pd.Timedelta(days=365)
    for is_replayed in (False, True):
        expected = model.evaluate(dataset.test, replay=is_replayed)["log_loss"]
        actual = model.evaluate(rows, replay=is_replayed)["log_loss"]
        assert actual == pytest.approx(expected, rel=1e-3)
