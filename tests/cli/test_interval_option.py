import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import quickwood as qw


@pytest.mark.parametrize(
    ("target", "bound_names"),
    [("a", ["lower", "upper"]), (["a", "b"], ["lower_a", "upper_a", "lower_b", "upper_b"])],
)
def test_predict_interval_matches_python_api(run_cli, tmp_path, target, bound_names):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=["x", "a", "b"])
    model = qw.QuickwoodRegressor(effort=0.3, n_jobs=1).fit(rows[["x"]], rows[target])
    model.save(tmp_path / "model.qw")
    rows[["x"]].to_csv(tmp_path / "rows.csv", index=False)
    command = ("predict", tmp_path / "model.qw", tmp_path / "rows.csv", "--interval")

    output = pd.DataFrame(run_cli(*command, "0.8").rows).astype(float)
    assert list(output)[-len(bound_names) :] == bound_names
    assert_allclose(output[bound_names], model.predict_interval(rows[["x"]], 0.8).reshape(300, -1))
    assert "between 0 and 1" in run_cli(*command, "80", status=1).err
