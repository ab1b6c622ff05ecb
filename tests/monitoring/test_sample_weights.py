"""A click model's `weight` column in comparisons, off-policy estimates and the report.

The oracle is the same table with each row repeated as many times as its integer weight.
"""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import quickwood as qw
from quickwood.model_api import EvaluateOptions, to_fitted_model
from quickwood.report.monitoring import _compute_group_means
from quickwood.report.slices import _compute_slice_statistics
from quickwood.report.statistics import compute_calibration_curve, compute_top_means


def simulate_log(seed, row_count):
    rng = np.random.default_rng(seed)
    items, devices = rng.integers(4, size=row_count), rng.integers(2, size=row_count)
    clicks = rng.random(row_count) < 0.1 + 0.1 * items + 0.2 * devices
    log = {"user": rng.integers(40, size=row_count), "item": items, "device": devices}
    weights = rng.integers(3, size=row_count) + 2 * devices
    return pd.DataFrame({**log, "click": clicks, "weight": weights, "propensity": 0.25})


@pytest.fixture(scope="module")
def model():
    model = qw.ClickModel("click", user="user", item="item", weight="weight", n_jobs=1)
    return model.fit(simulate_log(0, 3000).drop(columns="propensity"))


@pytest.fixture(scope="module")
def rows():
    return simulate_log(1, 600)


@pytest.fixture(scope="module")
def repeated_rows(rows):
    return rows.loc[rows.index.repeat(rows["weight"])].drop(columns="weight")


@pytest.mark.parametrize("old_kind", ["click model", "classifier"])
def test_comparison_equals_that_of_repeated_rows(model, rows, repeated_rows, old_kind):
    log = simulate_log(2, 500)[["user", "item", "click"]]
    if old_kind == "classifier":
        old = qw.QuickwoodClassifier(n_estimators=5, n_jobs=1).fit(log[["item"]], log["click"])
    else:
        old = qw.ClickModel("click", user="user", item="item", n_jobs=1).fit(log)
    evaluation = model.evaluate(rows)
    for pair, key in (((old, model), "new"), ((model, old), "old")):
        actual = qw.compare_models(*pair, rows, "user")["metrics"]
        expected = qw.compare_models(*pair, repeated_rows, "user")["metrics"]
        assert actual.keys() == expected.keys() >= {"log_loss", "auc"}
        for name, values in actual.items():
            assert values == pytest.approx(expected[name])
            assert values[key] == pytest.approx(evaluation[name])


def test_policy_value_equals_that_of_repeated_rows(model, rows, repeated_rows):
    actual, expected = model.evaluate_policy(rows), model.evaluate_policy(repeated_rows)
    assert actual["mean_weight"] == pytest.approx(expected["mean_weight"])
    for name, estimate in actual["estimates"].items():
        assert estimate["value"] == pytest.approx(expected["estimates"][name]["value"])
        assert estimate == pytest.approx(expected["estimates"][name], abs=0.01)


def test_report_statistics_equal_those_of_repeated_rows(model, rows, repeated_rows):
    def compute_statistics(table):
        comparison = to_fitted_model(model).compare_with_baseline(
            qw.data.to_raw_table(table), EvaluateOptions(), {}, ["item"]
        )
        labeled = comparison.labeled_predictions
        slices = [row[3:8] for row in _compute_slice_statistics(comparison, "item")]
        _, *group_means = _compute_group_means(comparison, labeled.table["item"].codes).values()
        fractions = np.array([0.1, 0.5])
        lift = compute_top_means(labeled.labels, labeled.predictions, fractions, labeled.weights)
        curve = compute_calibration_curve(labeled, 1)
        assert len(slices) == 4
        return comparison.gain, slices, group_means, lift, curve.predicted, curve.observed

    for actual, expected in zip(*map(compute_statistics, (rows, repeated_rows)), strict=True):
        assert_allclose(actual, expected)


def test_rows_without_positive_weight_are_refused(model, rows):
    rows = rows.assign(weight=0)
    with pytest.raises(qw.InputError, match="weight of every evaluated row is 0"):
        qw.compare_models(model, model, rows)
    with pytest.raises(qw.InputError, match="weight of every evaluated row is 0"):
        model.evaluate_policy(rows)
