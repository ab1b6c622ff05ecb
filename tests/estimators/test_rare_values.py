"""A saved model omits singleton categories, unless they are predictive."""

import numpy as np
import pandas as pd
import pytest

import quickwood as qw
from quickwood.features import pruning


def make_customers(row_count=1500, seed=0):
    rng = np.random.default_rng(seed)
    cities, plans = rng.integers(30, size=row_count), rng.integers(4, size=row_count)
    X = pd.DataFrame(
        {
            "email": [f"private{seed}-{row}@example.com" for row in range(row_count)],
            "city": [f"city{city}" for city in cities],
            "plan": [f"plan{plan}" for plan in plans],
            "tags": [[f"tag{plan}", f"private{seed}-{row}"] for row, plan in enumerate(plans)],
        }
    )
    X.loc[7, ["city", "plan"]] = [f"a private city {seed}", f"a private plan {seed}"]
    return X, np.sin(cities * (plans + 1)) + 0.3 * rng.normal(size=row_count)


def get_stored_values(model):
    schema = model.model_.schema
    return [key for name in schema.names for key in schema.get_vocabulary(name).keys.to_pylist()]


@pytest.mark.parametrize("preset", ["auto", "catboost", "xgboost"])
def test_singleton_categories_are_not_stored(preset):
    model = qw.QuickwoodRegressor(preset=preset, n_estimators=20, n_jobs=1).fit(*make_customers())
    continued_model = qw.QuickwoodRegressor(n_jobs=1).fit(*make_customers(seed=1), init_model=model)
    for fitted_model in (model, continued_model):
        assert len(get_stored_values(fitted_model)) == 30 + 4 + 4
        assert "private" not in str(
            [*get_stored_values(fitted_model), *fitted_model.get_feature_names_out()]
        )


@pytest.mark.parametrize("preset", ["catboost", "xgboost"])
def test_pruning_preserves_features_of_non_singleton_categories(preset, monkeypatch):
    X, y = make_customers()
    X_test = make_customers(seed=1)[0]
    model = qw.QuickwoodRegressor(preset=preset, n_estimators=20, n_jobs=1)
    pruned_features = model.fit(X, y).transform(X_test)
    monkeypatch.setattr(pruning, "_has_predictive_pairs", lambda *_: True)
    np.testing.assert_array_equal(model.fit(X, y).transform(X_test), pruned_features)
    assert "a private city 0" in get_stored_values(model)


@pytest.mark.parametrize(("id_effect", "expected_min_count"), [(0, 2), (2, 1)])
def test_singleton_categories_are_stored_only_if_predictive(id_effect, expected_min_count):
    rng = np.random.default_rng(0)
    ids = rng.integers(1000, size=2000)
    y = id_effect * rng.normal(size=1000)[ids] + rng.normal(size=2000)
    model = qw.QuickwoodRegressor(preset="gbm", n_estimators=5, n_jobs=1)
    model.fit({"id": [f"u{value}" for value in ids]}, y)
    (encoder,) = model.model_.pipeline.target_encoders
    assert encoder.values[:, -1].min() == expected_min_count
    assert len(get_stored_values(model)) == np.sum(np.bincount(ids) >= expected_min_count)
