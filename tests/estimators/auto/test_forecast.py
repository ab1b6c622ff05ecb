"""Predictions for rows that are later than every training row."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import quickwood as qw


def test_forecast_does_not_leak_future_occurrences_of_an_id():
    # A row is positive if its id occurs again, so a count over all rows reveals the label.
    rng = np.random.default_rng(0)
    user_ids = np.repeat(np.arange(4000), rng.geometric(0.5, 4000))
    labels = np.append(user_ids[1:] == user_ids[:-1], False)
    timestamps = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(len(user_ids)), "min")
    frame = pd.DataFrame({"user_id": user_ids.astype(str), "timestamp": timestamps})
    model = qw.QuickwoodClassifier().fit(frame[:6000], labels[:6000])
    assert model.settings_["forecast_column"] == "timestamp"
    assert log_loss(labels[6000:], model.predict_proba(frame[6000:])) < 1.02 * np.log(2)


def test_forecast_does_not_extrapolate_final_spike():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"timestamp": pd.date_range("2024-01-01", periods=5000, freq="10s")})
    frame["x"] = rng.normal(size=5000)
    labels = rng.random(5000) < 0.05
    labels[3960:4000] = True
    model = qw.QuickwoodClassifier().fit(frame[:4000], labels[:4000])
    assert model.predict_proba(frame[3970:3990])[:, 1].mean() > 0.5
    assert model.predict_proba(frame[4000:])[:, 1].mean() < 0.15


def make_sales(row_count=3000):
    """Return `row_count` rows over 200 days, with a trend and a spike before the last 500 rows."""
    rng = np.random.default_rng(0)
    days = np.linspace(0, 200, row_count)
    frame = pd.DataFrame(
        {"date": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D").round("s")}
    )
    frame["x"] = rng.normal(size=row_count)
    target = frame["x"] + days / 100 + rng.normal(0, 0.3, row_count)
    target[-540:-500] += 5
    return frame, target


def compute_mse(model, frame, target):
    return np.mean((model.predict(frame) - target) ** 2)


@pytest.mark.parametrize(
    "params",
    [
        {"n_estimators": 60},
        {"effort": 0.3},
        {"n_estimators": 60, "learning_rate": 0.1, "max_crosses": 0},
    ],
)
def test_single_booster_predicts_past_and_future_rows(params):
    frame, target = make_sales(5000)
    model = qw.QuickwoodRegressor(**params).fit(frame[:-500:2], target[:-500:2])
    assert model.n_estimators_ == params.get("n_estimators", model.n_estimators_)
    assert compute_mse(model, frame[1:-500:2], target[1:-500:2]) < 0.15
    assert compute_mse(model, frame[-500:], target[-500:]) < 2.5  # 25 if the spike continues


@pytest.mark.parametrize("eval_rows", [slice(1, -502, 2), slice(-500, None)])
def test_eval_history_describes_the_period_of_the_eval_set(eval_rows):
    frame, target = make_sales(5000)
    model = qw.QuickwoodRegressor(effort=0.3)
    model.fit(frame[:-500:2], target[:-500:2], eval_set=(frame[eval_rows], target[eval_rows]))
    history = model.history_["validation"]
    assert history.argmin() + 1 == model.n_estimators_
    assert compute_mse(model, frame[eval_rows], target[eval_rows]) == pytest.approx(history.min())
    assert compute_mse(model, frame[1:-500:2], target[1:-500:2]) < 0.2
    assert compute_mse(model, frame[-500:], target[-500:]) < 2.5


@pytest.mark.parametrize("params", [{"n_estimators": 100}, {"effort": 0.3}])
def test_birth_date_is_not_an_event_time(params):
    ages = np.append(np.random.default_rng(0).uniform(18, 80, 3000), 17.5)
    birth_dates = pd.Timestamp("2026-01-01") - pd.to_timedelta((ages * 365).round(), "D")
    frame = pd.DataFrame({"birth_date": birth_dates})
    model = qw.QuickwoodRegressor(**params).fit(frame[:2500], ages[:2500])
    assert "forecast_column" not in model.settings_
    np.testing.assert_allclose(model.predict(frame[2500:]), ages[2500:], atol=1.5)


def test_sorted_time_column_is_preferred_to_a_later_one():
    frame, target = make_sales()
    days = np.random.default_rng(1).integers(0, 1000, len(frame))
    frame["expiry_date"] = pd.Timestamp("2027-01-01") + pd.to_timedelta(days, "D")
    model = qw.QuickwoodRegressor(effort=0.1).fit(frame, target)
    assert model.settings_["forecast_column"] == "date"


@pytest.mark.parametrize("date", ["2099-01-01", "1970-01-01"])
def test_outlying_date_is_reported_and_does_not_change_the_forecast(date):
    frame, target = make_sales()
    train_frame = frame[:-500].copy()
    train_frame.loc[5, "date"] = pd.Timestamp(date)
    with pytest.warns(UserWarning, match=f"'date'.*{date}.*row 6"):
        model = qw.QuickwoodRegressor(effort=0.3).fit(train_frame, target[:-500])
    clean_model = qw.QuickwoodRegressor(effort=0.3).fit(frame[:-500], target[:-500])
    expected = compute_mse(clean_model, frame[-500:], target[-500:])
    assert compute_mse(model, frame[-500:], target[-500:]) < 1.1 * expected


@pytest.mark.filterwarnings("ignore:.*outlying timestamp")
@pytest.mark.parametrize("shift_days", [(250, 300), (-20_000, 20_000)])
def test_loss_is_robust_to_rare_corrupt_timestamps(shift_days):
    rng = np.random.default_rng(0)
    frame, _ = make_sales(6000)
    labels = rng.random(6000) < 1 / (1 + np.exp(2 - frame["x"]))
    labels[3950:4000] = True
    corrupted_frame = frame[:4000].copy()
    shifts = pd.to_timedelta(rng.integers(*shift_days, 4), "D")
    corrupted_frame.loc[rng.choice(4000, 4, replace=False), "date"] += shifts
    expected, loss = (
        log_loss(labels[4000:], model.fit(rows, labels[:4000]).predict_proba(frame[4000:]))
        for rows in (frame[:4000], corrupted_frame)
        for model in [qw.QuickwoodClassifier(effort=0.5)]
    )
    assert loss == pytest.approx(expected, rel=0.01)
