"""A simulated impression log with side tables, for the demo, the tests and the benchmarks."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

_GENRES = np.array(["action", "comedy", "drama", "family", "history", "music", "nature", "sport"])
_DEVICES = np.array(["android", "desktop", "ios"])
_START_TIME = np.datetime64("2026-01-05", "s")
_DAY_COUNT = 28
_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class Simulation:
    """The result of `simulate`.

    Attributes
    ----------
    log : pyarrow.Table
        Columns timestamp, user_id, item_id, device, position and click, in time order.
    users : pyarrow.Table
        Columns user_id and age.
    items : pyarrow.Table
        Columns item_id, genres and price.
    probabilities : ndarray of shape (rows,)
        The true click probability of each impression.
    """

    log: pa.Table
    users: pa.Table
    items: pa.Table
    probabilities: np.ndarray


def simulate(rows: int = 100_000, seed: int = 0) -> Simulation:
    """Simulate four weeks of impressions, about 100 per user and 400 per item.

    The click probability depends on an item effect, the price, a user effect, the user's favorite
    genre, the position, the device and the hour. Age is correlated with the favorite genre. The
    user and item effects can be learned only from past clicks.

    Parameters
    ----------
    rows : int, default=100_000
        Number of impressions.
    seed : int, default=0
        Seed of the random generator.

    Returns
    -------
    Simulation
    """
    rng = np.random.default_rng(seed)
    user_count, item_count = max(10, rows // 100), max(20, rows // 400)
    ages = rng.integers(16, 80, user_count)
    favorite_genres = (ages // 8 + rng.integers(0, 3, user_count)) % len(_GENRES)
    item_genres = rng.integers(0, len(_GENRES), (item_count, 2))
    prices = rng.lognormal(2, 0.6, item_count).round(2)
    item_effects = rng.normal(0, 0.6, item_count) - 0.4 * (np.log(prices) - 2)

    users = _sample_skewed_indices(rng, user_count, rows)
    items = _sample_skewed_indices(rng, item_count, rows)
    seconds = np.sort(rng.integers(0, _DAY_COUNT * _SECONDS_PER_DAY, rows))
    devices = rng.integers(0, len(_DEVICES), rows)
    positions = rng.integers(1, 6, rows)
    user_effects = rng.normal(-2.6, 0.6, user_count)
    log_odds = (
        item_effects[items]
        + user_effects[users]
        + 1.5 * (item_genres[items] == favorite_genres[users, None]).any(axis=1)
        - 0.5 * np.log(positions)
        + 0.2 * devices
        + 0.3 * np.cos(2 * np.pi * (seconds / _SECONDS_PER_DAY - 20 / 24))
    )
    probabilities = 1 / (1 + np.exp(-log_odds))

    user_ids, item_ids = _create_ids("u", user_count), _create_ids("i", item_count)
    log = {
        "timestamp": _START_TIME + seconds,
        "user_id": user_ids.take(users),
        "item_id": item_ids.take(items),
        "device": pa.array(_DEVICES).take(devices),
        "position": positions,
        "click": (rng.random(rows) < probabilities).astype(np.int8),
    }
    genre_lists = ["|".join(sorted(set(pair))) for pair in _GENRES[item_genres].tolist()]
    return Simulation(
        pa.table(log),
        pa.table({"user_id": user_ids, "age": ages}),
        pa.table({"item_id": item_ids, "genres": genre_lists, "price": prices}),
        probabilities,
    )


def _sample_skewed_indices(rng: np.random.Generator, id_count: int, row_count: int) -> np.ndarray:
    """Draw `row_count` indices below `id_count`, with log-normal frequencies."""
    frequencies = rng.lognormal(0, 1, id_count)
    return rng.choice(id_count, row_count, p=frequencies / frequencies.sum())


def _create_ids(prefix: str, id_count: int) -> pa.Array:
    return pa.array([f"{prefix}{number}" for number in range(1, id_count + 1)])
