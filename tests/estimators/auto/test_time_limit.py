"""`time_limit`, on a simulated clock that advances with each boosting round."""

import numpy as np
import pandas as pd
import pytest

import quickwood as qw
from quickwood.boosting import training
from quickwood.core import execution
from quickwood.estimators import conformal, row_limit
from quickwood.estimators.auto import ensemble

SECONDS_PER_ROUND = 0.01


class RoundClock:
    def __init__(self):
        self.seconds = 0.0

    def advance(self, *_):
        self.seconds += SECONDS_PER_ROUND


@pytest.fixture
def clock(monkeypatch):
    clock = RoundClock()
    monkeypatch.setattr(execution, "monotonic", lambda: clock.seconds)
    monkeypatch.setattr(training, "report_progress", clock.advance)

    def train_scale_booster(*arguments):
        """Take no time: these rounds are on a small sample of the rows and features."""
        seconds = clock.seconds
        booster = training.train_booster(*arguments)
        clock.seconds = seconds
        return booster

    monkeypatch.setattr(conformal, "train_booster", train_scale_booster)
    return clock


def make_data(row_count, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.uniform(-2, 2, (row_count, 3)), columns=list("xyz"))
    return frame, np.sin(2 * frame["x"]) * frame["y"] + frame["z"] + rng.normal(0, 0.2, row_count)


@pytest.mark.parametrize(
    ("params", "time_limit"),
    [
        ({}, 1),
        ({}, 5),
        ({}, 12),
        ({"effort": 100}, 15),
        ({"effort": 0.3}, 2),
        ({"n_estimators": 100_000, "learning_rate": 0.1}, 3),
        ({"preset": "lightgbm", "n_estimators": 100_000}, 2),
        ({"preset": "random_forest", "n_estimators": 100_000}, 0.5),
    ],
)
def test_fit_ends_in_time_with_useful_model(clock, params, time_limit):
    model = qw.QuickwoodRegressor(time_limit=time_limit, n_jobs=1, **params).fit(*make_data(600))
    assert 0.3 * time_limit < clock.seconds <= time_limit
    assert model.score(*make_data(1000, seed=1)) > 0.7


def test_reused_trials_and_forecast_end_in_time(clock, monkeypatch):
    monkeypatch.setattr(ensemble, "LARGE_ROW_COUNT", 1000)
    frame, target = make_data(3000)
    frame["time"] = pd.date_range("2026-01-01", periods=3000, freq="h")
    model = qw.QuickwoodRegressor(time_limit=4, n_jobs=1).fit(frame[:2500], target[:2500])
    assert clock.seconds <= 4
    assert model.settings_["forecast_members"]
    assert model.score(frame[:2500], target[:2500]) > 0.8
    assert model.score(frame[2500:], target[2500:]) > 0.8


def test_rows_are_sampled_if_encoding_is_too_slow(clock, monkeypatch):
    def encode_slowly(table, *_):
        clock.seconds += table.row_count / 2000

    monkeypatch.setattr(row_limit, "TrainingFeatures", encode_slowly)
    monkeypatch.setattr(row_limit, "_TIMED_ROW_COUNT", 200)
    monkeypatch.setattr(row_limit, "_MIN_ROW_COUNT", 500)
    frame = pd.DataFrame({"id": (np.arange(5000) % 40).astype(str)})
    labels = np.append(2, np.arange(1, 5000) % 2)
    with pytest.warns(UserWarning, match="too short for 5,000 rows"):
        model = qw.QuickwoodClassifier(time_limit=3, effort=0.3, n_jobs=1).fit(frame, labels)
    assert model.predict_proba(frame).shape == (5000, 3)
    assert model.score(frame, labels) > 0.99


def test_continued_training_ends_in_time(clock):
    initial_model = qw.QuickwoodRegressor(preset="lightgbm", n_estimators=5).fit(*make_data(600))
    clock.seconds = 0
    model = qw.QuickwoodRegressor(n_estimators=5000, time_limit=3, n_jobs=1)
    model.fit(*make_data(500, seed=2), init_model=initial_model)
    assert clock.seconds <= 3
    test_data = make_data(1000, seed=1)
    assert model.score(*test_data) > initial_model.score(*test_data)


def test_limit_that_is_not_reached_leaves_model_unchanged(clock):
    frame, target = make_data(320)
    models = [qw.QuickwoodRegressor(time_limit=limit, n_jobs=1) for limit in (None, 1000)]
    np.testing.assert_array_equal(*(model.fit(frame, target).predict(frame) for model in models))


def test_limit_that_has_passed_before_first_round_gives_model():
    frame, target = make_data(1200)
    model = qw.QuickwoodRegressor(time_limit=1e-9).fit(frame, target)
    assert model.n_estimators_ == 1
    assert model.score(frame, target) > 0


@pytest.mark.parametrize("time_limit", [0, -1, float("nan"), "60"])
def test_invalid_limit_is_rejected(time_limit):
    with pytest.raises(qw.InputError, match="time_limit"):
        qw.QuickwoodRegressor(time_limit=time_limit).fit(*make_data(20))
