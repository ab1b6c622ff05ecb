import numpy as np
import pytest

from quickwood.simulation import simulate


def test_clicks_match_probabilities_and_are_time_ordered():
    simulation = simulate(50_000)
    clicks, is_probable = simulation.log["click"].to_numpy(), simulation.probabilities > 0.2
    for rows in (is_probable, ~is_probable):
        assert clicks[rows].mean() == pytest.approx(simulation.probabilities[rows].mean(), rel=0.05)
    assert (np.diff(simulation.log["timestamp"].to_numpy().view(np.int64)) >= 0).all()


def test_seed_determines_log():
    assert simulate(500, seed=1).log == simulate(500, seed=1).log != simulate(500, seed=2).log
