"""The test order, and a fitted model that several test directories share."""

from types import SimpleNamespace

import pytest

import quickwood as qw
from quickwood.simulation import simulate


def pytest_collection_modifyitems(items):
    """Run the Ray tests last: their workers synchronize and need idle cores and a warm cache."""
    items.sort(key=lambda item: item.path.name == "test_ray.py")


@pytest.fixture(scope="session")
def click_scenario():
    """A fitted click model and later impressions. Tests must not mutate it."""
    simulation = simulate(40_000)
    roles = {"time": "timestamp", "user": "user_id", "item": "item_id", "position": "position"}
    model = qw.ClickModel("click", n_jobs=1, **roles)
    model.fit(simulation.log[:35_000], users=simulation.users, items=simulation.items)
    return SimpleNamespace(model=model, test_log=simulation.log[35_000:])
