"""The parameters of `ClickModel`: validation, documentation and scikit-learn's conventions."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

import quickwood as qw
from quickwood.core.parameters import format_parameter_row, get_parameter_specs

MANUAL_PATH = Path(__file__).parents[2] / "docs" / "clicks.md"


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"keep_negatives": 0}, "keep_negatives"),
        ({"keep_negatives": 1e-9}, "no negative row"),
        ({"label_delay": "soon"}, "label_delay.*duration"),
        ({"label_delay": "90d"}, "longer log"),
        ({"time": None, "refresh": "1h"}, "refresh='1h' requires a time column"),
        ({"user": "item_id"}, "more than one role: user and item"),
        ({"user": "userid"}, "closest is 'user_id'"),
        ({"user": None}, "users.*`user`"),
        ({"counters": [("user_id", "color")]}, "no column 'color'"),
        ({"counters": [{"by": "user_id", "window": "1h"}]}, "each entry of counters"),
        ({"max_keys": 5}, "max_keys"),
        ({"learning_rate": -1}, "learning_rate"),
    ],
)
def test_invalid_parameter_raises_a_descriptive_error(fit_model, params, message):
    with pytest.raises(qw.InputError, match=message):
        fit_model(**params)


def test_clone_is_unfitted_and_refits_to_the_same_model(model, dataset):
    cloned_model = clone(model)
    assert cloned_model.get_params() == model.get_params()
    with pytest.raises(qw.InputError, match="not fitted"):
        cloned_model.predict(dataset.test)
    cloned_model.fit(dataset.train, users=dataset.users, items=dataset.items)
    np.testing.assert_array_equal(cloned_model.predict(dataset.test), model.predict(dataset.test))


def test_set_params_values_are_validated_by_fit(dataset):
    model = qw.ClickModel("click")
    assert model.set_params(max_keys=5) is model
    with pytest.raises(qw.InputError, match="max_keys"):
        model.fit(dataset.train)


def test_repr_shows_only_non_default_parameters():
    model = qw.ClickModel("click", user="user_id", keep_negatives=1.0)
    assert repr(model) == "ClickModel(target='click', user='user_id')"


def test_every_parameter_is_in_the_manual_and_the_docstring():
    manual = MANUAL_PATH.read_text()
    for name, spec in get_parameter_specs(qw.ClickModel).items():
        assert format_parameter_row(spec) in manual
        assert f"{name} : " in qw.ClickModel.__doc__


def test_load_and_rank_do_not_import_scikit_learn(model, tmp_path):
    model.save(tmp_path / "model.qw")
    script = (
        "import sys, quickwood; model = quickwood.load(sys.argv[1]); "
        "model.rank('u1'); model.predict(dict.fromkeys(model.schema_.names)); repr(model); "
        "assert 'sklearn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.qw"], check=True)
