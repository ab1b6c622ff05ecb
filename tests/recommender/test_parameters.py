"""`Recommender` follows scikit-learn's parameter conventions without importing it to serve."""

import subprocess
import sys

import pytest
from sklearn.base import clone

import quickwood as qw

SERVING_SCRIPT = """
import sys, quickwood
model = quickwood.load(sys.argv[1])
model.recommend("u1"), model.get_params(), repr(model)
assert "sklearn" not in sys.modules
"""


def test_clone_copies_parameters_but_not_fitted_state(get_scenario):
    model = get_scenario("repeats").model
    cloned = clone(model)
    assert cloned.get_params() == model.get_params()
    with pytest.raises(qw.InputError, match="not fitted"):
        cloned.recommend("u1")


def test_repr_shows_non_default_parameters():
    model = qw.Recommender("user", "item").set_params(exclude_seen=False)
    assert repr(model) == "Recommender(user='user', item='item', exclude_seen=False)"


def test_load_and_recommend_do_not_import_scikit_learn(get_scenario, tmp_path):
    get_scenario("repeats").model.save(tmp_path / "model.qw")
    subprocess.run([sys.executable, "-c", SERVING_SCRIPT, tmp_path / "model.qw"], check=True)
