"""Simulated event logs, and recommenders fitted on them once per test session."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import quickwood as qw

USER_COUNT = 300
ITEM_COUNT = 240
GENRE_COUNT = 8
EVENTS_PER_USER = 25
TRAINING_EVENTS_PER_USER = 22
POPULAR_ITEM_COUNT = 20


class FittedScenario(NamedTuple):
    """A model that tests share, so they must copy it before they modify it."""

    model: qw.Recommender
    training_events: pd.DataFrame
    test_events: pd.DataFrame


def simulate_events(has_short_user_lifetimes):
    """Simulate users who stay in one genre, where item `i` is usually followed by `i + 8`."""
    rng = np.random.default_rng(0)
    items_per_genre = ITEM_COUNT // GENRE_COUNT
    rows = []
    for user in range(USER_COUNT):
        item = user % GENRE_COUNT + GENRE_COUNT * rng.integers(items_per_genre)
        start_minute, lifetime = 0, USER_COUNT * 1000
        if has_short_user_lifetimes:
            start_minute, lifetime = user * 1000, 500
        for minute in np.sort(rng.choice(lifetime, EVENTS_PER_USER, replace=False)):
            step = 1 if rng.random() < 0.6 else rng.integers(items_per_genre)
            item = (item + GENRE_COUNT * step) % ITEM_COUNT
            chosen_item = item if rng.random() < 0.9 else rng.integers(POPULAR_ITEM_COUNT)
            rows.append((f"u{user}", chosen_item, start_minute + minute))
    events = pd.DataFrame(rows, columns=["user", "item", "time"])
    events["time"] = pd.to_datetime(events["time"] * 60, unit="s")
    return events


def create_side_tables():
    """Return `fit`'s side tables. Five items, and one user per club, have no events."""
    item_ids = np.arange(ITEM_COUNT + 5)
    items = pd.DataFrame(
        {
            "item": item_ids,
            "genre": [f"g{item % GENRE_COUNT}" for item in item_ids],
            "maker": [f"m{item % 3}" for item in item_ids],
            "tags": [[f"t{item % 4}", f"s{item % 5}"] for item in item_ids],
            "price": np.where(item_ids % 7, item_ids * 0.5, np.nan),
            "title": [f"title {item}" for item in item_ids],
        }
    )
    user_indices = np.arange(USER_COUNT + GENRE_COUNT)
    users = pd.DataFrame(
        {
            "user": [f"u{user}" for user in user_indices],
            "club": [f"c{user % GENRE_COUNT}" for user in user_indices],
            "age": 20 + user_indices % 50,
        }
    )
    return {"users": users, "items": items}


@cache
def fit_scenario(name):
    """Fit the scenario "returning_users", "repeats", "short_lifetimes" or "no_timestamps"."""
    events = simulate_events(has_short_user_lifetimes=name == "short_lifetimes")
    if name in ("returning_users", "repeats"):
        is_test = events["time"] > events["time"].quantile(0.9)
        side_tables = create_side_tables()
    else:
        is_test = events.groupby("user").cumcount() >= TRAINING_EVENTS_PER_USER
        side_tables = {}
    time_column = None if name == "no_timestamps" else "time"
    model = qw.Recommender("user", "item", time_column, exclude_seen=name != "repeats", n_jobs=1)
    model.fit(events[~is_test], **side_tables)
    return FittedScenario(model, events[~is_test], events[is_test])


@pytest.fixture
def get_scenario():
    return fit_scenario


@pytest.fixture
def side_tables():
    return create_side_tables()
