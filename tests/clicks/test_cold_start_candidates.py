"""Items without clicks are candidates in a catalog that is too large to score exhaustively."""

import numpy as np
import pandas as pd
import pytest

import quickwood as qw
from quickwood.clicks import candidates


@pytest.fixture
def large_model(monkeypatch):
    """A model of 300 shown and 2,700 unshown items, whose CTR increases with their quality."""
    monkeypatch.setattr(candidates, "MAX_EXHAUSTIVE_ITEM_COUNT", 500)
    monkeypatch.setattr(candidates, "CANDIDATE_COUNT", 100)
    rng = np.random.default_rng(0)
    items = pd.DataFrame({"item": np.arange(3000), "quality": rng.choice(["low", "mid"], 3000)})
    items.loc[[*range(20), 1500], "quality"] = "high"
    log = pd.DataFrame({"user": rng.integers(0, 50, 6000), "item": rng.integers(0, 300, 6000)})
    log["time"] = np.arange(6000)
    log["click"] = rng.random(6000) < np.where(log["item"] < 20, 0.6, 0.1)
    model = qw.ClickModel("click", time="time", user="user", item="item", n_jobs=1)
    return model.fit(log, items=items)


@pytest.mark.parametrize("user", [3, "unseen", None])
def test_high_quality_cold_start_item_is_ranked(large_model, user):
    assert 1500 in large_model.rank(user, k=21)["item"].to_pylist()


def test_item_from_observe_is_ranked(large_model):
    large_model.rank(3)
    large_model.observe(items={"item": [5000], "quality": ["high"]})
    row = {"user": 1, "item": 5001, "time": 6000, "click": 0, "quality": "high"}
    large_model.observe(row, items={"item": [5001], "quality": ["high"]})
    assert {5000, 5001} <= set(large_model.rank(3, k=25)["item"].to_pylist())


def test_every_cold_item_is_a_candidate_for_some_user(large_model):
    ranker = large_model._get_ranker()
    item_codes = np.concatenate([ranker._cold_start_pool.select_items(user) for user in range(50)])
    assert set(range(301, 3001)) <= set(item_codes)
