"""Imported LightGBM models, against LightGBM's own predictions."""

import re

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import quickwood as qw

PARAMS = {"verbose": -1, "num_threads": 1, "num_leaves": 8, "min_data_per_group": 5}


def train_booster(rows, target, rounds=8, dataset_params=None, **params):
    return lgb.train(PARAMS | params, lgb.Dataset(rows, target, **dataset_params or {}), rounds)


@pytest.mark.parametrize(
    ("target", "params"),
    [
        *[
            ("positive", {"objective": name})
            for name in (
                "l2",
                "l1",
                "huber",
                "fair",
                "quantile",
                "mape",
                "poisson",
                "gamma",
                "tweedie",
            )
        ],
        ("binary", {"objective": "binary", "sigmoid": 0.7}),
        ("binary", {"objective": "cross_entropy"}),
        ("binary", {"objective": "multiclass", "num_class": 2}),
        ("classes", {"objective": "multiclass", "num_class": 3}),
        ("classes", {"objective": "multiclassova", "num_class": 3, "sigmoid": 2}),
        ("classes", {"objective": "lambdarank"}),
        ("classes", {"objective": "rank_xendcg"}),
        ("target", {"boosting": "dart", "skip_drop": 0}),
        ("binary", {"objective": "binary", "boosting": "rf", "feature_fraction": 0.7}),
        ("target", {"zero_as_missing": True}),
        ("target", {"objective": lambda margins, rows: (margins - rows.label, margins * 0 + 1)}),
    ],
)
def test_file_predicts_as_source(data, assert_equivalent, tmp_path, target, params):
    groups = {"group": np.bincount(data.queries)}
    booster = train_booster(data.frame, getattr(data, target), dataset_params=groups, **params)
    booster.save_model(tmp_path / "model")
    rows = data.frame.copy()
    for name in ("city", "size"):
        rows[name] = rows[name].cat.add_categories("new")
        rows.loc[::9, name] = "new"
    assert_equivalent(qw.import_model(tmp_path / "model"), booster.predict(rows), rows)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("params", [{}, {"zero_as_missing": True}, {"use_missing": False}])
def test_rows_on_thresholds(data, create_boundary_rows, params, dtype):
    booster = train_booster(data.matrix, data.target, **params)
    lines = re.findall("^threshold=(.*)", booster.model_to_string(), re.MULTILINE)
    rows = create_boundary_rows([*map(float, " ".join(lines).split()), -1e-35, 1e-35], dtype)
    rows[-2:] = [[np.inf], [-np.inf]]
    imported, expected = qw.import_model(booster), booster.predict(rows)
    np.testing.assert_allclose(imported.predict(rows), expected, rtol=1e-12)
    for row in range(0, len(rows), 101):
        assert imported.predict(rows[row : row + 1]) == pytest.approx(expected[row], rel=1e-12)
    sparse_rows = sparse.csr_matrix(data.matrix.astype(dtype))
    np.testing.assert_allclose(imported.predict(sparse_rows), booster.predict(sparse_rows))


@pytest.mark.parametrize("category_count", [6, 253, 254, 900])
def test_integer_categories(assert_equivalent, category_count):
    rng = np.random.default_rng(0)
    codes = rng.integers(category_count, size=5000)
    rows = np.column_stack([rng.normal(size=len(codes)), 3 * codes])
    booster = train_booster(
        rows,
        rng.normal(size=category_count)[codes] + rows[:, 0],
        dataset_params={"categorical_feature": [1]},
        **{"cat_smooth": 1, "min_data_in_bin": 1, "max_bin": 1000, "max_cat_threshold": 300},
    )
    rows[:7, 1] = [np.nan, -1, -3, 1, 3.7, 1e6, np.nextafter(6, 0)]
    imported = qw.import_model(booster)
    assert_equivalent(imported, booster.predict(rows), rows)
    assert_equivalent(imported, booster.predict(rows), sparse.csr_matrix(rows))
    with pytest.raises(qw.InputError, match="no category names"):
        imported.predict(pd.DataFrame({0: [0.0], 1: pd.Categorical([3])}))


def test_array_holds_codes_of_pandas_categories(data, assert_equivalent):
    booster = train_booster(data.frame, data.target)
    codes = data.frame.apply(lambda x: x.cat.codes if x.dtype == "category" else x).to_numpy()
    imported, expected = qw.import_model(booster), booster.predict(codes)
    for rows in (codes, codes.tolist(), data.frame.to_numpy()):
        assert_equivalent(imported, expected, rows)


def test_empty_string_category_differs_from_missing(data, assert_equivalent):
    rows = data.frame.assign(city=data.frame["city"].cat.rename_categories({"a": ""}))
    booster = train_booster(rows, data.target)
    imported = qw.import_model(booster)
    assert_equivalent(imported, booster.predict(rows), rows)
    assert_equivalent(imported, booster.predict(rows[:50]), rows[:50].to_dict("records"))


def test_ambiguous_pandas_columns_need_categories(data, assert_equivalent):
    rows = pd.DataFrame({"level": data.classes, "size": data.frame["size"]})
    booster = train_booster(rows, data.target)
    with pytest.raises(qw.InputError, match=r"columns \[0, 1\].*pass `categories`"):
        qw.import_model(booster)
    imported = qw.import_model(booster, categories={"size": rows["size"].cat.categories})
    assert_equivalent(imported, booster.predict(rows), rows)


def test_categories_of_a_coded_column_keep_the_stored_ones(data, assert_equivalent):
    rows = pd.DataFrame({"store": data.frame["store"], "level": data.binary})
    booster = train_booster(rows, data.target, dataset_params={"categorical_feature": [0, 1]})
    imported = qw.import_model(booster, {"level": ["low", "high"]})
    named_rows = {"store": rows["store"].tolist(), "level": np.where(data.binary, "high", "low")}
    assert_equivalent(imported, booster.predict(rows), named_rows)


def test_wrappers_keep_task_labels_and_best_iteration(data, assert_equivalent):
    labels, head, tail = (
        np.array(["a", "b", "c"])[data.classes],
        slice(300),
        slice(300, None),
    )
    classifier = lgb.LGBMClassifier(learning_rate=0.9, early_stopping_round=2, n_jobs=1, verbose=-1)
    classifier.fit(
        data.frame[head], labels[head], eval_X=data.frame[tail], eval_y=data.classes[tail]
    )
    imported = qw.import_model(classifier)
    assert imported.n_estimators_ == classifier.best_iteration_ < 100
    np.testing.assert_array_equal(imported.predict(data.frame), classifier.predict(data.frame))
    np.testing.assert_array_equal(imported.feature_names_in_, classifier.feature_name_)
    regressor = lgb.LGBMRegressor(objective="binary", n_estimators=3, n_jobs=1, verbose=-1)
    regressor.fit(data.matrix, data.binary)
    imported = qw.import_model(regressor)
    assert isinstance(imported, qw.QuickwoodRegressor)
    assert_equivalent(imported, regressor.predict(data.matrix), data.matrix)


def test_classifier_without_probabilities_is_refused(data):
    classifier = lgb.LGBMClassifier(objective="l2", n_estimators=1, n_jobs=1, verbose=-1)
    with pytest.raises(qw.InputError, match="classifier with the objective 'regression'"):
        qw.import_model(classifier.fit(data.matrix, data.binary))


def test_constant_model(data):
    booster = train_booster(data.matrix, data.target, min_data_in_leaf=1000)
    np.testing.assert_allclose(
        qw.import_model(booster).predict(data.matrix), booster.predict(data.matrix)
    )


@pytest.mark.parametrize("params", [{}, {"zero_as_missing": True}])
def test_shap_values_and_gains_equal_source(data, params):
    booster = train_booster(data.frame, data.target, **params)
    imported, gains = qw.import_model(booster), booster.feature_importance("gain")
    expected = booster.predict(data.frame, pred_contrib=True)
    np.testing.assert_allclose(imported.shap_values(data.frame), expected, atol=1e-9)
    np.testing.assert_allclose(imported.feature_importances_, gains / gains.sum(), rtol=1e-4)


@pytest.mark.parametrize(
    ("params", "name"),
    [
        ({"linear_tree": True}, "linear_tree"),
        ({"reg_sqrt": True}, "reg_sqrt"),
        ({"objective": "cross_entropy_lambda"}, "cross_entropy_lambda"),
    ],
)
def test_inexact_models_are_refused_by_name(data, params, name):
    with pytest.raises(qw.InputError, match=f"{name}.* cannot be imported exactly"):
        qw.import_model(train_booster(data.matrix, data.binary, **params))
