"""The reduced search on tables whose rounds are expensive."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics import log_loss

import quickwood as qw
from quickwood.estimators.auto.budget import choose_config_count, compute_search_fraction


@pytest.mark.parametrize(
    ("class_count", "column_count", "effort", "expected_fraction", "expected_count"),
    [
        (2, 5000, 1, 1.0, 3),
        (26, 16, 0.2, 1.0, 3),
        (50, 20, 1, 0.625, 2),
        (100, 100, 1, 0.25, 1),
        (100, 100, 4, 1.0, 3),
        (0, 99_700, 1, 0.1, 1),
    ],
)
def test_search_budget_decreases_with_output_and_column_counts(
    class_count, column_count, effort, expected_fraction, expected_count
):
    fit_context = SimpleNamespace(
        output_count=class_count if class_count > 2 else 1,
        schema=SimpleNamespace(names=range(column_count)),
        effort=effort,
    )
    assert compute_search_fraction(fit_context) == pytest.approx(expected_fraction)
    assert choose_config_count(fit_context) == expected_count


def test_many_classes_get_small_trees_and_no_config_trials(capsys):
    rng = np.random.default_rng(0)
    y = np.arange(2000) % 100
    X = 2 * rng.normal(size=(100, 5))[y] + rng.normal(size=(2000, 5))
    model = qw.QuickwoodClassifier(n_jobs=1, verbose=1).fit(X[:900], y[:900])
    assert "evaluating tree configs" not in capsys.readouterr().err
    assert model.settings_["max_leaves"] <= 8
    assert log_loss(y[900:], model.predict_proba(X[900:])) < 0.55 * np.log(100)


def test_wide_sparse_matrix_is_fitted_without_config_trials(capsys):
    rng = np.random.default_rng(0)
    indicators = rng.random((1000, 10)) < 0.3
    y = indicators[:, 0] | indicators[:, 1]
    noise = sparse.random_array((1000, 30_000), density=1e-4, rng=rng)
    X = sparse.hstack([noise, sparse.csr_array(indicators.astype(float))], format="csr")
    model = qw.QuickwoodClassifier(n_jobs=1, verbose=1).fit(X[:600], y[:600])
    assert "evaluating tree configs" not in capsys.readouterr().err
    assert model.score(X[600:], y[600:]) == 1
