"""The time at which `rank` scores a request that gives none."""

import numpy as np
import pandas as pd
import pytest

from quickwood.clicks import request_time
from quickwood.model_api import RecommendOptions, to_fitted_model


@pytest.fixture
def set_clock(monkeypatch):
    """Return a function that sets the current time of the click models."""

    def set_current_time(text):
        monkeypatch.setattr(request_time, "time", lambda: pd.Timestamp(text).timestamp())

    return set_current_time


def get_score(model, **context):
    return model.rank("u1", ["i3"], context)["score"][0].as_py()


@pytest.mark.filterwarnings("error")
def test_live_model_ranks_at_the_current_time(mutable_model, set_clock):
    model = mutable_model
    scores = set()
    for now in "2026-02-05 04:00", "2026-02-05 19:30":
        set_clock(now)
        assert get_score(model) == get_score(model, timestamp=None)
        assert get_score(model) == get_score(model, timestamp=now)
        row = {"user_id": "u1", "item_id": "i3", "device": "ios", "position": 1, "timestamp": None}
        assert model.predict(row)[0] == get_score(model, device="ios")
        scores.add(get_score(model))
    assert len(scores) == 2


def test_model_of_an_old_log_ranks_at_its_end_and_warns_once(mutable_model, dataset, set_clock):
    set_clock("2030-01-01 04:00")
    end_time = dataset.train.timestamp.max() + pd.Timedelta("30m")
    with pytest.warns(
        UserWarning, match="rank uses the hour and weekday of its end"
    ) as warning_records:
        scores = [get_score(mutable_model), get_score(mutable_model)]
    assert len(warning_records) == 1
    assert scores == [get_score(mutable_model, timestamp=end_time)] * 2


def test_current_time_can_be_requested_for_an_old_log(model, set_clock):
    set_clock("2030-01-01 04:00")
    expected = get_score(model, timestamp="2030-01-01 04:00")
    assert get_score(model, timestamp="now") == get_score(model, Timestamp="now") == expected

    def get_served_score(context):
        options = RecommendOptions(allow=["i3"], context=context, uses_current_time=True)
        return to_fitted_model(model).recommend(["u1"], options)["score"][0].as_py()

    assert get_served_score(None) == get_served_score({"timestamp": None}) == expected
    given_time = "2026-02-05 19:30"
    assert get_served_score({"Timestamp": given_time}) == get_score(model, timestamp=given_time)


def test_recent_counts_do_not_decay_with_the_age_of_the_log(model):
    row = {"user_id": "u1", "item_id": "i3", "device": "ios", "position": 1}
    features = model.transform([row | {"timestamp": time} for time in ("2026-02-03", "2030-01-01")])
    counts = features["recent count of item_id"].to_numpy()
    assert counts[0] == counts[1] > 0


def test_time_proxy_is_dropped_despite_wrong_timestamps(fit_model, dataset):
    log = dataset.train.assign(serial=np.arange(len(dataset.train)))
    log.loc[[5, 900], "timestamp"] = log.timestamp[20_000]
    assert "serial" not in fit_model(log, n_estimators=1).columns_


@pytest.mark.filterwarnings("ignore:.*outlying timestamp")
def test_outlying_timestamp_does_not_add_calendar_features(fit_model, dataset):
    log = dataset.train[:6000].copy()  # four days: too short to learn the weekday
    expected = fit_model(log, n_estimators=1, max_crosses=0).feature_sources_
    log.loc[5, "timestamp"] = pd.Timestamp("1970-01-01")
    assert fit_model(log, n_estimators=1, max_crosses=0).feature_sources_ == expected
