"""The presets, AdaBoost, the ranker and the arguments of `fit`."""

import pickle
import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble

import quickwood as qw
from quickwood.core.matrix import get_column
from quickwood.estimators import presets
from quickwood.estimators.presets import PRESETS

PROJECT_ROOT = Path(__file__).parents[2]


def make_regression_data(seed, row_count=2000):
    """Return a frame and a target that depends on its size, color and shop columns."""
    rng = np.random.default_rng(seed)
    shop_codes = rng.integers(400, size=row_count)
    shop_effects = np.random.default_rng(9).normal(size=400)
    X = pd.DataFrame(
        {
            "size": rng.normal(size=row_count),
            "color": rng.choice(["red", "green", "blue", None], row_count),
            "shop": [f"s{code}" for code in shop_codes],
            "noise": rng.normal(size=row_count),
        }
    )
    signal = 2 * X["size"] + 2 * (X["color"] == "green") + shop_effects[shop_codes]
    return X, signal + 0.3 * rng.normal(size=row_count)


def test_gbm_preset_reproduces_worked_example(capsys):
    runpy.run_path(PROJECT_ROOT / "examples/worked_example.py", run_name="__main__")
    lines = [re.sub(r" +", " ", line) for line in capsys.readouterr().out.splitlines()]
    assert lines[1:5] == [
        "residual for tree 1 7.125 10.125 8.125 6.125 -9.875 -7.875 -6.875 -6.875",
        "tree 1 8.458 8.458 8.458 6.125 -9.875 -7.208 -7.208 -7.208",
        "prediction 73.333 73.333 73.333 71.000 55.000 57.667 57.667 57.667",
        "residual for tree 2 -1.333 1.667 -0.333 0.000 0.000 -0.667 0.333 0.333",
    ]
    assert "tree 1, in log odds 1.333 1.333 1.333 1.333 -4.000 -4.000 1.333 1.333" in lines


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_fits_raw_columns_and_round_trips_through_save_and_pickle(preset, tmp_path):
    X, y = make_regression_data(0)
    X_test, y_test = make_regression_data(1)
    model = qw.QuickwoodRegressor(preset=preset, n_estimators=150).fit(X, y)
    assert model.n_estimators_ == 150
    assert model.score(X_test, y_test) > 0.8
    importances = dict(zip(model.feature_names_in_, model.feature_importances_, strict=True))
    assert importances["size"] > importances["shop"] > importances["noise"]
    model.save(tmp_path / "model.qw")
    for restored in (qw.load(tmp_path / "model.qw"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(restored.predict(X_test.iloc[:, ::-1]), model.predict(X_test))
        assert restored.get_params() == model.get_params()
    assert model.predict(X_test[5:6]) == model.predict(X_test)[5]


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_classifies_three_string_labels(preset):
    X, y = make_regression_data(0)
    X_test, y_test = make_regression_data(1)
    labels = np.array(["low", "mid", "top"])
    model = qw.QuickwoodClassifier(preset=preset, n_estimators=60)
    model.fit(X, labels[np.digitize(y, [-1, 2])])
    assert model.score(X_test, labels[np.digitize(y_test, [-1, 2])]) > 0.72
    *_, last_stage = model.staged_predict_proba(X_test)
    np.testing.assert_allclose(last_stage, model.predict_proba(X_test), atol=1e-9)
    np.testing.assert_allclose(last_stage.sum(axis=1), 1)
    assert model.apply(X_test).shape == (2000, len(model.model_.booster.trees))


def test_overriding_one_parameter_leaves_other_preset_values_unchanged():
    X, y = make_regression_data(0, row_count=200)
    original = qw.QuickwoodRegressor(preset="catboost", n_estimators=2).fit(X, y)
    overridden = qw.QuickwoodRegressor(preset="catboost", n_estimators=3).fit(X, y)
    assert original.settings_ | {"n_estimators": 3} == overridden.settings_


@pytest.mark.parametrize("class_count", [2, 4])
def test_adaboost_classifier_matches_sklearn(class_count):
    rng = np.random.default_rng(0)
    X = rng.integers(30, size=(1500, 4)) * 1.0
    noisy_sum = X[:, 0] + X[:, 1] + 5 * rng.normal(size=1500)
    y = (noisy_sum * class_count / 60).clip(0, class_count - 1).astype(int)
    model = qw.AdaBoostClassifier(n_estimators=12).fit(X, y)
    reference = ensemble.AdaBoostClassifier(n_estimators=12).fit(X, y)
    np.testing.assert_allclose(
        model.decision_function(X), reference.decision_function(X), atol=1e-6
    )
    np.testing.assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("loss", ["linear", "square", "exponential"])
def test_adaboost_regressor_is_as_accurate_as_sklearn(loss):
    X = np.random.default_rng(0).random((3000, 4))
    y = 5 * np.sin(3 * X[:, 0] * X[:, 1]) + 4 * X[:, 2]
    model = qw.AdaBoostRegressor(loss=loss).fit(X[:2000], y[:2000])
    reference = ensemble.AdaBoostRegressor(loss=loss, random_state=0).fit(X[:2000], y[:2000])
    assert model.score(X[2000:], y[2000:]) > reference.score(X[2000:], y[2000:]) - 0.02
    np.testing.assert_array_equal(list(model.staged_predict(X[:50]))[-1], model.predict(X[:50]))


@pytest.mark.parametrize("loss", ["lambdarank", "listwise"])
def test_ranker_accepts_unsorted_queries_of_any_size(loss):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"signal": rng.random(103_000), "noise": rng.random(103_000)})
    # One query of 100,000 rows, and 300 queries of 10 rows.
    sorted_ids = np.r_[np.zeros(100_000, int), np.arange(3000) // 10 + 1]
    query_ids = rng.permutation(sorted_ids).astype(str)
    relevance = np.where(query_ids == "0", 1000, 1) * np.floor(4 * X["signal"]) / 3
    frame = X.assign(query=query_ids)
    model = qw.QuickwoodRanker(preset="lightgbm", loss=loss, n_estimators=10)
    model.fit(frame, relevance, group="query", eval_set=(frame, relevance))
    assert model.n_features_in_ == 2
    assert model.score(X, relevance, query_ids) == pytest.approx(model.history_["validation"][-1])
    assert model.score(X, relevance, query_ids) > 0.99


@pytest.mark.parametrize(("class_weight", "expected"), [("balanced", 0.5), ({"yes": 3}, 0.25)])
def test_class_weight_sets_predicted_base_rate(class_weight, expected):
    X, y = np.zeros((100, 1)), np.array(["no"] * 90 + ["yes"] * 10)
    model = qw.QuickwoodClassifier(preset="gbm", class_weight=class_weight).fit(X, y)
    assert model.predict_proba(X[:1])[0, 1] == pytest.approx(expected)


def test_zero_sample_weight_equals_dropping_rows():
    X, y = make_regression_data(0)
    weighted = qw.QuickwoodRegressor(preset="lightgbm").fit(X, y, np.arange(2000) < 1000)
    dropped = qw.QuickwoodRegressor(preset="lightgbm").fit(X[:1000], y[:1000])
    np.testing.assert_allclose(weighted.predict(X[:1000]), dropped.predict(X[:1000]), atol=1e-4)


def test_offset_column_applies_in_fit_and_predict():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"risky": rng.integers(2, size=5000), "log_years": rng.normal(size=5000)})
    frame["claims"] = rng.poisson(np.exp(frame.log_years) * (1 + 2 * frame.risky))
    model = qw.QuickwoodRegressor(preset="lightgbm", loss="poisson")
    model.fit(frame, "claims", offset="log_years")
    np.testing.assert_allclose(model.predict({"risky": [0, 1]}, offset=0), [1, 3], rtol=0.05)
    assert model.predict(frame, offset="log_years").sum() == pytest.approx(frame.claims.sum(), 1e-3)


@pytest.mark.parametrize("preset", ["catboost", "lightgbm"])
def test_continued_training_matches_accuracy_of_uninterrupted_training(preset):
    X, y = make_regression_data(0)
    X_test, y_test = make_regression_data(1)
    initial = qw.QuickwoodRegressor(preset=preset, n_estimators=10, learning_rate=0.1).fit(X, y)
    continued = qw.QuickwoodRegressor(n_estimators=90).fit(X, y, init_model=initial)
    reference = qw.QuickwoodRegressor(preset=preset, n_estimators=100, learning_rate=0.1).fit(X, y)
    assert (initial.n_estimators_, continued.n_estimators_) == (10, 100)
    expected_score = reference.score(X_test, y_test)
    assert continued.score(X_test, y_test) == pytest.approx(expected_score, abs=0.01)


def test_monotone_constraint_by_column_name_holds_with_derived_features():
    X, y = make_regression_data(0)
    model = qw.QuickwoodRegressor(preset="catboost", n_estimators=100, monotonic_cst={"noise": -1})
    grid = X.loc[np.repeat(np.arange(20), 50)].assign(noise=np.tile(np.linspace(-3, 3, 50), 20))
    assert np.diff(model.fit(X, y + X.noise**2).predict(grid).reshape(20, 50)).max() <= 0


EVAL_FEATURES = make_regression_data(1, row_count=3)[0]


@pytest.mark.parametrize(
    ("params", "fit_arguments", "message"),
    [
        ({"preset": "fastest"}, {}, "preset must be one of"),
        ({"max_leaves": 1}, {}, "max_leaves must be .* or 0 for no limit, got 1"),
        ({"preset": "gbm", "early_stopping_rounds": 5}, {}, "needs an eval_set"),
        ({"monotonic_cst": {"shop": 1}}, {}, "'shop', which is not a numeric or time column"),
        ({"monotonic_cst": {"size": 2}}, {}, "got 2 for column 'size'"),
        ({"interaction_cst": [["height"]]}, {}, "'height', which is not one of the columns"),
        ({"class_weight": {"maybe": 2}}, {}, "'maybe' is not one of the classes"),
        ({}, {"eval_set": (EVAL_FEATURES, [2, 2, 2])}, "label 2 is not one of the classes"),
        ({}, {"offset": [0.0]}, "offset must be"),
        ({}, {"offset": np.full(50, np.inf)}, "offset must be finite numbers, got inf"),
        ({}, {"offset": np.ones(50), "eval_set": (EVAL_FEATURES, [0, 1, 0])}, "needs eval_offset"),
        (
            {},
            {"eval_set": [(EVAL_FEATURES, [0, 1, 0])], "eval_sample_weight": [1, 1, 1]},
            "eval_sample_weight must be a list with one entry for each of the 1 pairs",
        ),
        ({"preset": "random_forest"}, {"offset": np.ones(50)}, "takes no offset"),
        ({"preset": "lightgbm", "sampling": "goss"}, {}, "needs subsample"),
        ({"loss": "softmax"}, {}, "loss must be one of 'log_loss'"),
        ({}, {"init_model": "model.qw"}, "must be a fitted estimator"),
        ({"interaction_cst": 2}, {}, "must be a list of lists"),
        ({"max_cat_threshold": 10**20}, {}, "max_cat_threshold must be"),
        ({}, {"eval_set": 0.2}, "eval_set must be a pair"),
        (
            {"preset": "gbm", "loss": lambda y, margins: (margins - y, margins * np.nan)},
            {},
            "no longer finite",
        ),
        ({"preset": "gbm"}, {"sample_weight": np.full(50, 1e-50)}, "scale the weights"),
        ({"class_weight": {True: "high"}}, {}, "class_weight must be"),
        ({}, {"callbacks": ["early"]}, "must be functions"),
        ({}, {"sample_weight": np.zeros(50)}, "every weight is zero"),
    ],
)
def test_invalid_argument_raises_error_that_names_it(params, fit_arguments, message):
    X, y = make_regression_data(0, row_count=50)
    with pytest.raises(qw.InputError, match=message):
        qw.QuickwoodClassifier(**params).fit(X, y > 0, **fit_arguments)


def test_ranker_score_rejects_mismatched_row_counts():
    X, y = make_regression_data(0, row_count=50)
    model = qw.QuickwoodRanker(preset="gbm", n_estimators=2).fit(X, y > 0, group=np.zeros(50, int))
    with pytest.raises(qw.InputError, match="20 values for 50 rows"):
        model.score(X, (y > 0)[:20], np.zeros(20, int))


@pytest.mark.parametrize("permutation_count", [1, 3])
def test_ordered_boosting_uses_row_order_of_target_encoding(permutation_count, monkeypatch):
    train_booster = presets.train_booster
    permutations = []

    def record_permutations(params, dataset, *args, **kwargs):
        permutations.extend(dataset.permutations)
        return train_booster(params, dataset, *args, **kwargs)

    monkeypatch.setattr(presets, "train_booster", record_permutations)
    X, y = make_regression_data(0, row_count=300)
    qw.QuickwoodRegressor(
        preset="gbm", boosting="ordered", n_permutations=permutation_count, n_estimators=2
    ).fit(X[["shop"]], y)
    assert len(permutations) == max(1, permutation_count - 1)
    for permutation in permutations:
        # Only the first row of each shop has no earlier rows, and so an encoded value of 0.
        first_rows = X.shop.iloc[permutation.order].drop_duplicates().index
        encoded_values = get_column(permutation.matrix, 0)
        assert not encoded_values[first_rows].any()
        assert np.count_nonzero(encoded_values) == len(X) - len(first_rows)


@pytest.mark.parametrize(
    ("preset", "expected_stages"),
    [
        ("lightgbm", {"read_data", "build_features", "train_trees"}),
        ("auto", {"read_data", "build_features", "search_features", "run_trials", "train_trees"}),
    ],
)
def test_timings_cover_fit_stages_and_are_not_saved(preset, expected_stages, tmp_path):
    model = qw.QuickwoodRegressor(preset=preset, n_estimators=5).fit(*make_regression_data(0))
    assert expected_stages <= model.timings_.keys()
    assert 0 < sum(model.timings_[stage] for stage in expected_stages) <= model.timings_["total"]
    model.save(tmp_path / "model.qw")
    assert qw.load(tmp_path / "model.qw").timings_ == {}
