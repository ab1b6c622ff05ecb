"""Multi-output regression and multi-label classification, against simulations with known truth."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy import sparse
from sklearn import metrics
from sklearn.model_selection import cross_val_predict, cross_val_score

import quickwood as qw
from quickwood.core.errors import InputError
from quickwood.model_api import EvaluateOptions, to_fitted_model

SCALES = {"small": 1e-6, "unit": 1.0, "large": 1e9}
TARGETS = list(SCALES)
FAST = {"preset": "lightgbm", "n_estimators": 25, "learning_rate": 0.25, "n_jobs": 1}


def simulate_rows(row_count, seed):
    """Return features and the true means, each of which depends on another kind of column."""
    rng = np.random.default_rng(seed)
    shops, is_good = rng.integers(0, 20, row_count), rng.random(row_count) < 0.5
    words = rng.integers(0, 300, (row_count, 7))
    reviews = [
        f"{'superb' if good else 'awful'} " + " ".join(f"word{index}" for index in row)
        for good, row in zip(is_good, words, strict=True)
    ]
    X = pd.DataFrame({"x": rng.normal(size=row_count), "shop": shops.astype(str), "text": reviews})
    X["shop"] = "shop " + X["shop"]
    means = np.column_stack([X["x"], np.sin(shops * 2.0) * 1.4, 2.0 * is_good - 1])
    return X, means, means + 0.3 * rng.normal(size=means.shape)


@pytest.fixture(scope="module")
def train():
    X, _, Y = simulate_rows(600, 0)
    return X, pd.DataFrame(Y, columns=TARGETS)


@pytest.fixture(scope="module")
def test():
    X, means, Y = simulate_rows(300, 1)
    return X, pd.DataFrame(Y, columns=TARGETS), means


@pytest.fixture(scope="module")
def regressor(train):
    X, Y = train
    return qw.QuickwoodRegressor(n_jobs=1).fit(X.join(Y * SCALES), TARGETS)


@pytest.fixture(scope="module")
def classifier(train):
    X, Y = train
    labels = (Y > 0).assign(never=False, once=np.arange(len(Y)) == 7)
    return qw.QuickwoodClassifier(n_jobs=1).fit(X, labels)


def compute_errors(predictions, means):
    return np.square(predictions - means).mean(axis=0)


def test_default_regressor_learns_targets_of_any_scale(regressor, test):
    X, Y, means = test
    predictions = regressor.predict(X)
    assert compute_errors(predictions / list(SCALES.values()), means).max() < 0.04
    expected = metrics.r2_score(Y * SCALES, predictions)
    assert regressor.score(X, (Y * SCALES)[TARGETS[::-1]]) == pytest.approx(expected)
    assert regressor.feature_importances_ == pytest.approx([1 / 3] * 3, abs=0.12)


def test_default_classifier_learns_labels_beside_constant_and_rare_ones(classifier, test):
    X, Y, _ = test
    probabilities, predictions = classifier.predict_proba(X), classifier.predict(X)
    assert (predictions.dtype, predictions.shape) == (bool, (300, 5))
    assert (predictions[:, :3] == (Y > 0)).mean().min() > 0.85
    assert 0 < probabilities[:, 3:].min() < probabilities[:, 3:].mean(axis=0).max() < 0.01
    labels = np.column_stack([Y > 0, np.zeros((300, 2), bool)])
    assert classifier.score(X, labels) == metrics.accuracy_score(labels, predictions)


def test_default_recipe_shares_trees_only_among_related_targets():
    rng = np.random.default_rng(0)
    X, noise = rng.normal(size=(2, 500, 6))
    model = qw.QuickwoodRegressor(effort=0.2, n_jobs=1)
    assert model.fit(X, np.sin(2 * X[:, :1]) + noise).settings_["vector_leaves"]
    settings = model.fit(X, np.sin(2 * X) + noise * [0, 0, 0, 0.1, 0.1, 9]).settings_
    assert not settings["vector_leaves"]
    assert settings["target_rates"][5] < 0.1 < 0.5 < settings["target_rates"][0]


@pytest.mark.parametrize("name", ["regressor", "classifier"])
def test_saved_model_predicts_and_explains(name, request, test, tmp_path):
    model, X = request.getfixturevalue(name), test[0][:20]
    model.save(tmp_path / "model")
    loaded = qw.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    np.testing.assert_allclose(loaded.shap_values(X).sum(axis=2), model.predict_raw(X), rtol=1e-5)
    main_columns = np.abs(loaded.shap_values(X)[:, :3, :-1]).mean(axis=0).argmax(axis=1)
    assert main_columns.tolist() == [0, 1, 2]
    np.testing.assert_allclose(list(loaded.staged_predict(X))[-1], model.predict(X), rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "gbm", "learning_rate": 0.3},
        {"preset": "xgboost"},
        {"preset": "catboost", "learning_rate": 0.3},
        {"preset": "random_forest"},
        {"preset": "catboost", "learning_rate": 0.3, "boosting": "ordered"},
        {"preset": "xgboost", "boosting": "dart"},
    ],
    ids=str,
)
def test_presets_learn_every_target(options, train, test):
    X, Y = train
    options = options | {"n_estimators": 20, "n_jobs": 1}
    predictions = qw.QuickwoodRegressor(**options).fit(X, Y * SCALES).predict(test[0])
    assert compute_errors(predictions / list(SCALES.values()), test[2]).max() < 0.25
    labels = qw.QuickwoodClassifier(**options).fit(X, Y > 0).predict(test[0])
    assert (labels == (test[1] > 0)).mean().min() > 0.8


@pytest.mark.parametrize("preset", ["catboost", "random_forest"])
def test_onnx_graph_predicts_every_target(preset):
    X = np.random.default_rng(0).normal(size=(100, 3))
    options = {"preset": preset, "n_estimators": 3, "n_jobs": 1}
    regressor = qw.QuickwoodRegressor(**options).fit(X, X)
    classifier = qw.QuickwoodClassifier(**options).fit(X, X > 0)
    for model, output, expected in (
        (regressor, "prediction", regressor.predict(X)),
        (classifier, "prediction", classifier.predict(X)),
        (classifier, "probabilities", classifier.predict_proba(X)),
    ):
        session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
        np.testing.assert_allclose(session.run([output], {"X": X})[0], expected, atol=1e-6)


def test_quantile_of_each_target_has_its_coverage(train, test):
    X, Y = train[0][["x", "shop"]], train[1] * SCALES
    model = qw.QuickwoodRegressor(loss="quantile", quantile=0.8, effort=0.2, n_jobs=1).fit(X, Y)
    coverage = (test[1] * SCALES < model.predict(test[0])).mean()
    assert coverage.tolist() == pytest.approx([0.8] * 3, abs=0.08)


def test_forms_of_y_give_the_same_model(train):
    X, labels = train[0][["x", "shop"]], (train[1] > 0).astype(int)
    model = qw.QuickwoodClassifier(**FAST | {"n_estimators": 3})
    expected = model.fit(X, labels).predict_proba(X)
    matrix = labels.to_numpy()
    for y in (matrix.tolist(), sparse.csr_array(matrix), labels.to_dict("list"), 2 * matrix - 1):
        np.testing.assert_array_equal(model.fit(X, y).predict_proba(X), expected)
    model.fit(X, np.where(matrix, "yes", "no"))
    np.testing.assert_array_equal(model.predict(X), np.where(expected > 0.5, "yes", "no"))


def test_one_column_is_one_target(train):
    X, Y = train[0][["x"]], train[1][["unit"]]
    model = qw.QuickwoodRegressor(**FAST)
    with pytest.warns(UserWarning, match="column-vector"):
        expected = model.fit(X, Y).predict(X)
    assert expected.shape == (600,)
    np.testing.assert_array_equal(model.fit(X.join(Y), ["unit"]).predict(X), expected)


def test_class_labels_that_match_column_names_are_one_target():
    X = pd.DataFrame({"a": np.arange(60.0), "b": 0.0})
    model = qw.QuickwoodClassifier(**FAST).fit(X, ["a"] * 30 + ["b"] * 30)
    assert model.predict(X[:1]).tolist() == ["a"]


def test_weights_and_offsets_apply_to_every_target():
    X, Y = np.zeros((40, 1)), np.repeat([[0.0, 10.0], [1.0, 30.0]], 20, axis=0)
    offset = np.tile([5.0, -5.0], (40, 1))
    model = qw.QuickwoodRegressor(**FAST).fit(X, Y, np.repeat([3, 1], 20), offset=offset)
    np.testing.assert_allclose(model.predict(X[:1], offset=0), [[0.25 - 5, 15 + 5]], atol=1e-5)


def test_monotone_constraint_holds_for_every_target(train):
    X, Y = train[0][["x", "shop"]], train[1]
    model = qw.QuickwoodRegressor(monotonic_cst={"x": 1}, effort=0.2, n_jobs=1).fit(X, Y)
    grid = pd.DataFrame({"x": np.linspace(-3, 3, 50), "shop": "shop 3"})
    assert np.diff(model.predict(grid), axis=0).min() >= 0


@pytest.mark.parametrize(
    ("eval_metric", "compute_metric"),
    [
        ("rmse", metrics.root_mean_squared_error),
        (metrics.mean_absolute_error, metrics.mean_absolute_error),
        (metrics.get_scorer("r2"), metrics.r2_score),
    ],
)
def test_early_stopping_keeps_the_best_round(eval_metric, compute_metric, train, test):
    options = FAST | {"n_estimators": 200, "early_stopping_rounds": 5, "eval_metric": eval_metric}
    model = qw.QuickwoodRegressor(**options).fit(*train, eval_set=(test[0], test[1].iloc[:, ::-1]))
    assert 3 < model.n_estimators_ < 100
    value = model.history_["validation"][model.n_estimators_ - 1]
    assert value == pytest.approx(compute_metric(test[1], model.predict(test[0])), rel=1e-5)


def test_default_recipe_stops_early_on_a_multi_label_scorer(train, test):
    model = qw.QuickwoodClassifier(eval_metric=metrics.get_scorer("roc_auc"), effort=0.1, n_jobs=1)
    model.fit(train[0][["x", "shop"]], train[1] > 0, eval_set=(test[0][["x", "shop"]], test[1] > 0))
    expected = metrics.roc_auc_score(test[1] > 0, model.predict_proba(test[0]))
    assert model.history_["validation"].max() == pytest.approx(expected)


def test_continued_training_learns_a_shift_of_one_target(regressor, test):
    X, _, Y = simulate_rows(600, 2)
    Y = pd.DataFrame(np.add(Y, [1, 0, 0]), columns=TARGETS) * SCALES
    model = qw.QuickwoodRegressor(n_jobs=1).fit(X, Y[TARGETS[::-1]], init_model=regressor)
    predictions = model.predict(test[0]) / list(SCALES.values())
    assert compute_errors(predictions, test[2] + [1, 0, 0]).max() < 0.06


def test_cross_validation_accepts_two_labels(train):
    X, labels = train[0][["x"]], np.column_stack([train[0]["x"] > 0, train[0]["x"] < 1])
    model = qw.QuickwoodClassifier(**FAST | {"n_estimators": 3})
    assert cross_val_score(model, X, labels, scoring="roc_auc", cv=2).min() > 0.97
    assert cross_val_predict(model, X, labels, method="predict_proba", cv=2).shape == (600, 2)


def test_evaluation_averages_the_metrics_of_the_targets(classifier, test):
    X, labels = test[0], (test[1] > 0).assign(never=False, once=False)
    result = to_fitted_model(classifier).evaluate(X.join(labels), EvaluateOptions())
    probabilities = classifier.predict_proba(X)
    expected = metrics.log_loss(labels["unit"], probabilities[:, 1])
    assert result["targets"]["unit"]["log_loss"] == pytest.approx(expected)
    assert result["auc"] == pytest.approx(metrics.roc_auc_score(test[1] > 0, probabilities[:, :3]))
    assert result["error_rate"] == pytest.approx(metrics.hamming_loss(labels, probabilities > 0.5))


def test_comparison_matches_targets_by_name(regressor, train, test):
    rows, numbers = test[0].join(test[1] * SCALES), train[0][["x"]].join(train[1] * SCALES)
    old = qw.QuickwoodRegressor(**FAST).fit(numbers, TARGETS[::-1])
    result = qw.compare_models(old, regressor, rows)["metrics"]
    expected = metrics.root_mean_squared_error(rows["large"], old.predict(rows)[:, 0])
    assert result["large rmse"]["old"] == pytest.approx(expected)
    assert result["all targets rmse"]["better"] == result["unit rmse"]["better"] == "new"
    single = qw.QuickwoodRegressor(**FAST).fit(numbers[["x", "unit"]], "unit")
    assert set(qw.compare_models(single, regressor, rows)["metrics"]) == {
        "unit rmse",
        "unit absolute_error",
    }
    assert set(qw.compare_models(regressor, single, rows)["metrics"]) == {"rmse", "absolute_error"}


def test_drift_names_the_target_whose_predictions_shift(regressor, test):
    scores = regressor.measure_drift(test[0].assign(x=test[0]["x"] + 2))["scores"]
    assert [row["score"] for row in scores if row["drifted"]] == ["prediction of small"]


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (qw.QuickwoodRegressor(), ["a", "typo"], "there is no column 'typo'"),
        (qw.QuickwoodRegressor(), ["a", "A"], "more than once"),
        (qw.QuickwoodRegressor(), np.zeros((3, 2)), "y: got 3 rows for 4 rows"),
        (qw.QuickwoodRegressor(), [[1, np.nan]] * 4, "column 1 of y: .* missing"),
        (qw.QuickwoodClassifier(), ["a", "c"], "column 'c' of y: .* 0 or 1"),
        (qw.QuickwoodClassifier(class_weight="balanced"), ["a", "b"], "class_weight needs one"),
        (qw.AdaBoostClassifier(), ["a", "b"], "AdaBoost needs one target"),
    ],
)
def test_invalid_targets_are_refused(model, y, message):
    X = {"a": [0, 1, 0, 1], "b": [0, 0, 1, 1], "c": [0, 1, 2, 3], "x": [0.0, 1.0, 2.0, 3.0]}
    with pytest.raises(InputError, match=message):
        model.fit(X, y)


def test_other_target_count_is_refused(regressor, test):
    with pytest.raises(InputError, match="each of the model's targets, 3, got 1"):
        regressor.score(test[0], test[1]["unit"])
    with pytest.raises(InputError, match="each of the model's targets, 3, got 2"):
        qw.QuickwoodRegressor().fit(test[0], test[2][:, :2], init_model=regressor)
