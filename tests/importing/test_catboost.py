"""Imported CatBoost models, against CatBoost's own predictions."""

import json

import numpy as np
import pandas as pd
import pytest

import quickwood as qw
from quickwood.data.imported_types import hash_category

cb = pytest.importorskip("catboost")

PARAMS = {
    "iterations": 5,
    "depth": 4,
    "thread_count": 1,
    "verbose": 0,
    "allow_writing_files": False,
}
CATEGORICAL_COLUMNS = ["city", "store", "size"]


@pytest.fixture(scope="module")
def frame(data):
    return data.frame.assign(city=data.frame["city"].astype(object).fillna(""))


def fit_model(model_class, rows, target, fit_params=None, **params):
    if isinstance(rows, pd.DataFrame):
        params = {"cat_features": CATEGORICAL_COLUMNS, "one_hot_max_size": 10} | params
    return model_class(**PARAMS | params).fit(rows, target, **fit_params or {})


def import_all_forms(model, directory):
    """Yield the model imported from the object and from both file formats."""
    yield qw.import_model(model)
    for file_format in ("cbm", "json"):
        model.save_model(str(directory / "model"), format=file_format)
        yield qw.import_model(directory / "model")


@pytest.mark.parametrize(
    "params",
    [
        *[
            {"loss_function": name}
            for name in (
                "MAE",
                "Huber:delta=1",
                "Quantile:alpha=0.8",
                "MultiQuantile:alpha=0.4,0.5",
            )
        ],
        *[{"loss_function": name} for name in ("Poisson", "Tweedie:variance_power=1.2", "LogCosh")],
        {"grow_policy": "Depthwise"},
        {"grow_policy": "Lossguide", "max_leaves": 7},
    ],
)
def test_regressor_predicts_as_source(data, frame, assert_equivalent, tmp_path, params):
    model = fit_model(cb.CatBoostRegressor, frame, data.positive, **params)
    rows = frame.copy()
    rows.loc[::9, "city"] = "new"
    for imported in import_all_forms(model, tmp_path):
        assert_equivalent(imported, model.predict(rows), rows)
        assert_equivalent(imported, model.predict(rows[:20]), rows[:20].to_dict("records"))


@pytest.mark.parametrize(
    ("labels", "params"),
    [
        ([False, True], {}),
        (["yes", "no"], {"class_names": ["yes", "no"]}),
        ([0, 1], {"loss_function": "CrossEntropy"}),
        ([3, 8], {"loss_function": "MultiClass"}),
        (["b", "c", "a"], {"grow_policy": "Lossguide"}),
        ([0.0, 0.5, 2.0], {"loss_function": "MultiClassOneVsAll"}),
    ],
)
def test_classifier_predicts_as_source(data, frame, assert_equivalent, tmp_path, labels, params):
    target = np.array(labels)[data.binary if len(labels) == 2 else data.classes]
    model = fit_model(cb.CatBoostClassifier, frame, target, **params)
    for imported in import_all_forms(model, tmp_path):
        assert_equivalent(imported, model.predict_proba(frame), frame)
        assert imported.predict(frame).tolist() == model.predict(frame).ravel().tolist()
        assert imported.feature_names_in_.tolist() == model.feature_names_


@pytest.mark.parametrize(
    ("target", "loss"), [("targets", "MultiRMSE"), ("labels", "MultiLogloss"), ("target", "Cox")]
)
def test_several_targets_and_survival(data, assert_equivalent, tmp_path, target, loss):
    model_class = cb.CatBoostClassifier if target == "labels" else cb.CatBoostRegressor
    model = fit_model(model_class, data.matrix, getattr(data, target), loss_function=loss)
    expected = getattr(model, "predict_proba", model.predict)(data.matrix)
    for imported in import_all_forms(model, tmp_path):
        assert_equivalent(imported, expected, data.matrix)
        np.testing.assert_allclose(imported.predict(data.matrix), model.predict(data.matrix))


def test_monotone_constraints_keep_their_columns(data, frame):
    model = fit_model(cb.CatBoostRegressor, frame, data.target, monotone_constraints={"noise": 1})
    assert qw.import_model(model).monotonic_cst == {"noise": 1}


def test_ranker_and_sum_of_models(data, assert_equivalent):
    ranker = fit_model(cb.CatBoostRanker, data.matrix, data.binary, {"group_id": data.queries})
    assert isinstance(qw.import_model(ranker), qw.QuickwoodRanker)
    regressor = fit_model(cb.CatBoostRegressor, data.matrix, data.target)
    for model in (ranker, cb.sum_models([ranker, regressor])):
        assert_equivalent(qw.import_model(model), model.predict(data.matrix), data.matrix)


@pytest.mark.parametrize("nan_mode", ["Min", "Max"])
def test_rows_on_thresholds(data, assert_equivalent, create_boundary_rows, tmp_path, nan_mode):
    model = fit_model(cb.CatBoostRegressor, data.matrix, data.target, nan_mode=nan_mode)
    model.set_scale_and_bias(-1.5, [3.0])
    borders = np.concatenate(list(model.get_borders().values()))
    for imported in import_all_forms(model, tmp_path):
        for dtype in (np.float32, np.float64):
            rows = create_boundary_rows(borders, dtype)
            rows[-2:] = [[np.inf], [-np.inf]]
            assert_equivalent(imported, model.predict(rows), rows)


def test_hashes_equal_source_and_names_replace_them(assert_equivalent, tmp_path):
    rng = np.random.default_rng(0)
    names = [
        "".join(rng.choice([*"abcXYZ"], length)) + "é" * (length > 20) for length in range(200)
    ]
    pool = cb.Pool(pd.DataFrame({"name": names}), rng.normal(size=200), cat_features=["name"])
    model = cb.CatBoostRegressor(**PARAMS, one_hot_max_size=255).fit(pool)
    model.save_model(str(path := tmp_path / "model.json"), format="json", pool=pool)
    items = json.loads(path.read_text())["features_info"]["cat_features_hash"]
    assert {item["value"]: item["hash"] for item in items} == {n: hash_category(n) for n in names}
    for imported in (qw.import_model(path), qw.import_model(model, {"name": names})):
        assert_equivalent(imported, model.predict(pool), {"name": names})
        condition = qw.tree_table(imported)["condition"][0].as_py()
        assert condition.removeprefix("name in {").removesuffix("}") in names
    with pytest.raises(qw.InputError, match="categories lacks"):
        qw.import_model(model, {"name": ["other"]})


def test_booleans_and_integers_from_a_csv_file(data, assert_equivalent, tmp_path):
    rows = pd.DataFrame({"flag": data.binary > 0, "level": data.classes})
    model = fit_model(cb.CatBoostRegressor, rows, data.target, cat_features=["flag", "level"])
    rows.astype({"level": float}).to_csv(tmp_path / "rows.csv", index=False)
    assert_equivalent(qw.import_model(model), model.predict(rows), tmp_path / "rows.csv")


def test_shap_values_of_symmetric_trees_equal_source(data):
    model = fit_model(cb.CatBoostRegressor, data.matrix, data.target)
    expected = model.get_feature_importance(cb.Pool(data.matrix), "ShapValues", thread_count=1)
    imported = qw.import_model(model)
    np.testing.assert_allclose(imported.shap_values(data.matrix), expected, atol=1e-8)
    np.testing.assert_allclose(
        imported.feature_importances_, model.feature_importances_ / 100, atol=0.1
    )


def test_inexact_models_are_refused_by_name(data, frame, tmp_path):
    classifier = fit_model(cb.CatBoostClassifier, data.matrix, data.binary)
    classifier.set_probability_threshold(0.3)
    models = {
        "categorical counters": fit_model(
            cb.CatBoostRegressor, frame, data.target, one_hot_max_size=2
        ),
        "RMSEWithUncertainty": fit_model(
            cb.CatBoostRegressor, data.matrix, data.target, loss_function="RMSEWithUncertainty"
        ),
        "set_probability_threshold": classifier,
    }
    for name, model in models.items():
        for file_format in ("cbm", "json"):
            model.save_model(str(tmp_path / "model"), format=file_format)
            with pytest.raises(qw.InputError, match=f"{name}.* cannot be imported exactly"):
                qw.import_model(tmp_path / "model")
