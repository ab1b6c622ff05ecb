"""Continued training keeps the old trees' features, learns new levels and does not overfit."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import quickwood as qw
from quickwood.estimators.continuation import margins

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "released" / "format-1"


def create_regressor(**params):
    return qw.QuickwoodRegressor(n_jobs=1, **params)


def make_stores(row_count, store_count, noise=1.0, seed=0):
    rng = np.random.default_rng(seed)
    stores = rng.integers(store_count, size=row_count)
    X = pd.DataFrame({"size": rng.normal(size=row_count), "store": [f"s{n}" for n in stores]})
    effects = 2 * rng.normal(size=store_count)
    return X, 2 * X["size"] + effects[stores] + noise * rng.normal(size=row_count)


def make_mixed_table(row_count, level_count, seed):
    """Return rows with every column type. A larger `level_count` adds levels to each."""
    rng = np.random.default_rng(seed)
    levels = rng.integers(level_count, size=(5, row_count))
    X = pd.DataFrame(
        {
            "size": rng.normal(size=row_count),
            "store": [f"s{level}" for level in levels[0]],
            "region": [f"r{level // 10}" for level in levels[1]],
            "tags": [[f"t{a}", f"t{b}"] for a, b in zip(levels[2], levels[3], strict=True)],
            "time": pd.Timestamp("2024-01-01") + pd.to_timedelta(levels[4], "D"),
        }
    )
    signal = np.sin(levels[0]) + levels[1] // 10 + np.cos(levels[2]) + np.cos(levels[3])
    return X, X["size"] + signal + 0.3 * rng.normal(size=row_count)


@pytest.mark.parametrize(
    ("params", "class_count"),
    [
        ({"preset": "lightgbm", "n_estimators": 20}, 0),
        ({"preset": "catboost", "n_estimators": 20}, 3),
        ({"preset": "xgboost", "n_estimators": 20}, 2),
        ({"max_crosses": 2, "learning_rate": 0.3}, 0),  # an ensemble with a forecast
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_continuing_at_near_zero_learning_rate_preserves_predictions(
    params, class_count, seed, tmp_path
):
    estimator_class = qw.QuickwoodClassifier if class_count else qw.QuickwoodRegressor

    def make_rows(row_count, level_count):
        X, y = make_mixed_table(row_count, level_count, seed + row_count)
        return X, pd.qcut(y, class_count, labels=False) if class_count else y

    model = estimator_class(n_jobs=1, **params).fit(*make_rows(2000, 20))
    X_test, _ = make_rows(300, 60)
    expected = model.predict_raw(X_test)
    for row_count, level_count in [(2000, 20), (200, 30), (2500, 55)]:
        continued_model = estimator_class(n_estimators=3, learning_rate=1e-12, n_jobs=1)
        continued_model.fit(*make_rows(row_count, level_count), init_model=model)
        continued_model.save(tmp_path / "model.qw")
        model = qw.load(tmp_path / "model.qw")
        np.testing.assert_allclose(model.predict_raw(X_test), expected, atol=1e-8)


@pytest.mark.parametrize("preset", ["lightgbm", "gbm"])
@pytest.mark.parametrize(("row_count", "n_estimators"), [(3, 50), (40, 200), (300, None)])
def test_small_noisy_batch_keeps_accuracy(preset, row_count, n_estimators):
    X, y = make_stores(7000, 100, noise=3)
    initial_model = create_regressor(preset=preset).fit(X[:3000], y[:3000])
    batch = slice(3000, 3000 + row_count)
    model = create_regressor(n_estimators=n_estimators).fit(
        X[batch], y[batch], init_model=initial_model
    )
    assert model.score(X[4000:], y[4000:]) > initial_model.score(X[4000:], y[4000:]) - 0.01
    assert n_estimators is None or model.n_estimators_ == 100 + n_estimators


def test_small_batch_learns_a_shift():
    X, y = make_stores(5000, 100)
    initial_model = create_regressor(preset="lightgbm").fit(X[:3000], y[:3000])
    model = create_regressor().fit(X[3000:3300], y[3000:3300] + 5, init_model=initial_model)
    assert model.score(X[4000:], y[4000:] + 5) > initial_model.score(X[4000:], y[4000:]) - 0.03


def test_batch_of_one_class_keeps_predictions():
    X, y = make_stores(1000, 10)
    initial_model = qw.QuickwoodClassifier(preset="lightgbm", n_jobs=1).fit(X, y > 0)
    model = qw.QuickwoodClassifier(n_jobs=1).fit(X[y > 0], y[y > 0] > 0, init_model=initial_model)
    np.testing.assert_allclose(model.predict_proba(X), initial_model.predict_proba(X), atol=1e-8)


@pytest.mark.parametrize(
    ("batch", "is_overlapping"), [(slice(3000), True), (slice(3000, 6000), False)]
)
def test_initial_margins_do_not_leak_labels(batch, is_overlapping, monkeypatch):
    X, y = make_stores(9000, 1200)
    initial_model = create_regressor(preset="gbm").fit(X[:3000], y[:3000])
    results = []
    predict_margins = margins._predict_margins
    monkeypatch.setattr(
        margins,
        "_predict_margins",
        lambda *args: results.append(predict_margins(*args)) or results[-1],
    )
    model = create_regressor(n_estimators=30).fit(X[batch], y[batch], init_model=initial_model)
    test_error = np.std(y[6000:] - initial_model.predict(X[6000:]))
    assert np.std(y[batch] - results[-1]) == pytest.approx(test_error, rel=0.08)
    assert np.array_equal(results[-1], initial_model.predict(X[batch])) != is_overlapping
    assert model.score(X[6000:], y[6000:]) > initial_model.score(X[6000:], y[6000:]) - 0.01


@pytest.mark.parametrize("preset", ["lightgbm", "gbm"])
@pytest.mark.parametrize("known_stores", [(), ("s0",), ("s0", "s1", "s2")])
def test_new_level_is_learned_and_known_levels_keep_accuracy(preset, known_stores):
    X, y = make_stores(6000, 8, noise=0.3)
    is_new = X["store"] == "s7"
    y += 10 * is_new
    initial_model = create_regressor(preset=preset).fit(X[~is_new], y[~is_new])
    batch = (is_new | X["store"].isin(known_stores)) & (X.index < 3000)
    model = create_regressor().fit(X[batch], y[batch], init_model=initial_model)
    errors = (model.predict(X) - y)[3000:].abs().groupby(X["store"]).mean()
    assert errors.max() < 0.45
    np.testing.assert_allclose(model.shap_values(X[:50]).sum(axis=1), model.predict(X[:50]))


@pytest.mark.parametrize("preset", ["lightgbm", "gbm"])
def test_shift_in_one_known_level_does_not_affect_other_levels(preset):
    X, y = make_stores(3000, 8, noise=0.3)
    initial_model = create_regressor(preset=preset).fit(X, y)
    is_shifted = X["store"] == "s3"
    model = create_regressor().fit(X[is_shifted], y[is_shifted] + 10, init_model=initial_model)
    np.testing.assert_allclose(
        model.predict(X), initial_model.predict(X) + 10 * is_shifted, atol=0.7
    )


def test_subset_with_fewer_levels_is_accepted():
    X, y = make_stores(2000, 40)
    initial_model = create_regressor(preset="catboost", n_estimators=30).fit(X, y)
    subset = X["store"].isin(["s1", "s2", "s3"])
    model = create_regressor(n_estimators=5).fit(X[subset], y[subset], init_model=initial_model)
    assert model.score(X, y) > initial_model.score(X, y) - 0.01


@pytest.mark.parametrize("name", ["classifier", "regressor", "ranker"])
def test_format_1_model_is_continued(name):
    initial_model = qw.load(FORMAT_1_DIRECTORY / f"{name}.qw")
    rows = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())["rows"]
    X = pd.DataFrame(rows * 10)[list(initial_model.feature_names_in_)]
    y = np.resize(getattr(initial_model, "classes_", [0, 1, 2]), len(X))
    options = {"group": np.arange(len(X)) // 5} if name == "ranker" else {}
    model = type(initial_model)(n_estimators=2, learning_rate=1e-12, n_jobs=1)
    model.fit(X, y, init_model=initial_model, **options)
    np.testing.assert_allclose(model.predict_raw(X), initial_model.predict_raw(X), atol=1e-8)


def test_repeated_training_on_the_same_rows_keeps_accuracy():
    X, y = make_stores(6000, 1000, noise=4)
    model = initial_model = create_regressor(preset="lightgbm").fit(X[:3000], y[:3000])
    for _ in range(3):
        model = create_regressor(n_estimators=30).fit(X[:3000], y[:3000], init_model=model)
    assert model.score(X[3000:], y[3000:]) > initial_model.score(X[3000:], y[3000:]) - 0.01


def test_continued_model_is_explained_and_exported():
    X, y = make_mixed_table(1000, 20, seed=0)
    model = create_regressor(preset="catboost", n_estimators=20).fit(X, y)
    for level_count in (30, 90):
        X, y = make_mixed_table(1000, level_count, seed=level_count)
        model = create_regressor(n_estimators=10, learning_rate=0.3).fit(X, y, init_model=model)
    predictions, features = model.predict(X), model.transform(X)
    np.testing.assert_allclose(model.shap_values(X).sum(axis=1), predictions, atol=1e-6)
    np.testing.assert_allclose(list(model.staged_predict(X))[-1], predictions, atol=1e-9)
    assert len(set(model.get_feature_names_out())) == features.shape[1]
    assert "store in {" in str(qw.tree_table(model).to_pydict())
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    (exported,) = session.run(["prediction"], {"features": features.astype(np.float64)})
    np.testing.assert_allclose(exported, predictions, atol=1e-4)
