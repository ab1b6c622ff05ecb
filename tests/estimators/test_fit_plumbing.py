"""Propagation of `validation_groups` and `device` from `fit` to the recipe."""

import numpy as np
import pandas as pd
import pytest

import quickwood as qw
from quickwood.estimators.fit_context import FitContext, FitResult
from quickwood.estimators.presets import fit_preset

ROWS = pd.DataFrame({"patient": ["b", "a", None, "b", None, "c"], "x": np.arange(6.0)})


class RecordingRegressor(qw.QuickwoodRegressor):
    def _run_recipe(self, fit_context: FitContext) -> FitResult:
        self.fit_context = fit_context
        return fit_preset(fit_context, "gbm")


@pytest.mark.parametrize(
    ("groups", "expected_column"),
    [("patient", "patient"), (ROWS["patient"], "patient"), (ROWS["patient"].tolist(), None)],
)
def test_validation_groups_reach_the_recipe_as_codes(groups, expected_column):
    model = RecordingRegressor(n_estimators=1, n_jobs=1)
    model.fit(ROWS, ROWS["x"], [1, 0, 1, 1, 1, 1], validation_groups=groups)
    train_set = model.fit_context.train_set
    assert train_set.validation_groups.tolist() == [1, 3, 1, 4, 2]
    assert train_set.validation_group_column == expected_column
    assert model.feature_names_in_.tolist() == ["patient", "x"]


@pytest.mark.parametrize(
    ("params", "groups", "message"),
    [
        ({"preset": "lightgbm"}, "patient", "needs preset='auto'"),
        ({}, "doctor", "validation_groups.*doctor"),
        ({}, [1, 2], "2 values for 6 rows"),
        ({}, [1] * 6, "at least 2 distinct"),
    ],
)
def test_invalid_validation_groups_are_refused(params, groups, message):
    with pytest.raises(qw.InputError, match=message):
        qw.QuickwoodRegressor(**params).fit(ROWS, ROWS["x"], validation_groups=groups)


def test_device_is_checked_before_data_is_read():
    with pytest.raises(qw.InputError, match="device"):
        qw.QuickwoodRegressor(device="tpu").fit("missing.csv", "y")


def test_device_is_not_saved():
    model = qw.QuickwoodRegressor(preset="gbm", n_estimators=1, n_jobs=1).fit(ROWS, ROWS["x"])
    assert "device" not in model.model_.parameters
