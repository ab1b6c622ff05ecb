"""`ClickModel.observe`: counter updates, deduplication and side table updates."""

import numpy as np
import pandas as pd
import pytest

import quickwood as qw
from quickwood.data import deduplication


def get_user_event_count(model, user):
    row = {"user_id": user, "item_id": "i1", "device": "ios", "position": 1, "timestamp": None}
    return model.transform(row)["count of user_id"][0].as_py()


def build_counts(counted=0, duplicates=0, too_late=0):
    """Return the expected result of `observe`."""
    return {"counted": counted, "duplicates": duplicates, "too_late": too_late}


def test_observe_updates_the_scores_of_new_users(mutable_model, dataset):
    mutable_model.observe(dataset.test[:30].assign(user_id="high_ctr", click=1))
    mutable_model.observe(dataset.test[30:60].assign(user_id="low_ctr", click=0))
    top_scores = {
        user: mutable_model.rank(user)["score"][0].as_py()
        for user in ("high_ctr", "unseen", "low_ctr")
    }
    assert top_scores["high_ctr"] > top_scores["unseen"] > top_scores["low_ctr"]
    assert get_user_event_count(mutable_model, "high_ctr") == 30


def test_observe_skips_duplicate_events(mutable_model, dataset, tmp_path):
    rows = dataset.test
    assert mutable_model.observe(rows[:5000]) == build_counts(counted=5000)
    rows[:5000].sample(frac=1).to_csv(tmp_path / "duplicates.csv", index=False)
    assert mutable_model.observe(tmp_path / "duplicates.csv") == build_counts(duplicates=5000)
    assert mutable_model.observe(rows[4000:]) == build_counts(counted=3000, duplicates=1000)
    assert mutable_model.observe(dataset.train) == build_counts(duplicates=32_000)
    assert mutable_model.observe(rows[:0]) == build_counts()
    expected_count = (pd.concat([dataset.train, rows]).user_id == "u1").sum()
    assert get_user_event_count(mutable_model, "u1") == expected_count


def test_identical_rows_of_one_batch_are_distinct_events(mutable_model, dataset):
    rows = dataset.test.iloc[[0, 0, 0]]
    assert mutable_model.observe(rows[:2]) == build_counts(counted=2)
    assert mutable_model.observe(rows) == build_counts(counted=1, duplicates=2)


def test_late_events_are_counted_unless_before_the_watermark(mutable_model, dataset, monkeypatch):
    monkeypatch.setattr(deduplication, "MIN_WINDOW_EVENTS", 1000)
    mutable_model.observe(dataset.test[:-100])
    mutable_model.observe(dataset.test[-100:])
    late_rows = dataset.test.iloc[[10, -500]].assign(user_id="late_user")
    with pytest.warns(UserWarning, match="Skipped 1 events with timestamp < 2026-"):
        assert mutable_model.observe(late_rows) == build_counts(counted=1, too_late=1)
    assert get_user_event_count(mutable_model, "late_user") == 1


def test_observe_upserts_side_table_rows(mutable_model):
    items = pd.DataFrame({"item_id": ["new", "i1"], "genres": ["jazz|drama", ""], "price": [1, 2]})
    mutable_model.observe(items=items)
    row = {"user_id": "u1", "device": "ios", "position": 1, "timestamp": None}
    features = mutable_model.transform(row | {"item_id": items.item_id})
    assert features["price"].to_pylist() == [1, 2]
    assert "new" in mutable_model.rank("u1", k=1000)["item"].to_pylist()
    with pytest.raises(qw.InputError, match="item_id 'new' has 2 rows"):
        mutable_model.observe(items=items.assign(item_id="new"))


def test_failed_observe_and_replay_do_not_modify_the_model(mutable_model, model, dataset):
    with pytest.raises(qw.InputError, match="must be 0 or 1"):
        mutable_model.observe(dataset.test.assign(click=dataset.test.position))
    mutable_model.evaluate(dataset.test, replay=True)
    np.testing.assert_array_equal(mutable_model.predict(dataset.test), model.predict(dataset.test))
