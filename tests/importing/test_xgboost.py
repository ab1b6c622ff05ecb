"""Imported XGBoost models, against XGBoost's own predictions."""

import json

import numpy as np
import pytest
from scipy import sparse

import quickwood as qw

xgb = pytest.importorskip("xgboost")

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated:UserWarning")

PARAMS = {"nthread": 1, "max_depth": 3}


def to_dmatrix(rows, target=None, **options):
    return xgb.DMatrix(rows, target, enable_categorical=True, nthread=1, **options)


def train_booster(rows, target, qid=None, **params):
    dmatrix = to_dmatrix(rows, target, qid=qid)
    if params.get("objective") == "survival:aft":
        dmatrix.set_info(label_lower_bound=target, label_upper_bound=target)
    return xgb.train(PARAMS | params, dmatrix, 6)


def read_document(booster):
    return json.loads(booster.save_raw("json"))


@pytest.mark.parametrize(
    ("target", "params"),
    [
        *[
            ("positive", {"objective": f"reg:{name}"})
            for name in ("squarederror", "squaredlogerror", "absoluteerror", "pseudohubererror")
        ],
        *[
            ("positive", {"objective": name})
            for name in ("count:poisson", "reg:gamma", "reg:tweedie")
        ],
        ("target", {"objective": "reg:quantileerror", "quantile_alpha": 0.8}),
        ("target", {"objective": "reg:quantileerror", "quantile_alpha": [0.5, 0.51, 0.9]}),
        ("target", {"objective": "reg:expectileerror", "expectile_alpha": 0.8}),
        ("binary", {"objective": "binary:logistic"}),
        ("binary", {"objective": "binary:logistic", "base_score": 0.9}),
        ("binary", {"objective": "binary:logitraw"}),
        ("binary", {"objective": "reg:logistic"}),
        ("binary", {"objective": "multi:softprob", "num_class": 2}),
        ("classes", {"objective": "multi:softprob", "num_class": 3, "num_parallel_tree": 2}),
        (
            "classes",
            {"objective": "multi:softprob", "num_class": 3, "multi_strategy": "multi_output_tree"},
        ),
        *[("binary", {"objective": f"rank:{name}"}) for name in ("ndcg", "pairwise", "map")],
        ("positive", {"objective": "survival:cox"}),
        ("positive", {"objective": "survival:aft", "aft_loss_distribution_scale": 2}),
        ("targets", {}),
        ("targets", {"multi_strategy": "multi_output_tree"}),
        ("labels", {"objective": "binary:logistic"}),
        ("target", {"rate_drop": 0.5}),
        ("target", {"max_cat_to_onehot": 1, "grow_policy": "lossguide"}),
    ],
)
def test_file_predicts_as_source(data, assert_equivalent, tmp_path, target, params):
    qid = data.queries if params.get("objective", "").startswith("rank") else None
    booster = train_booster(data.frame, getattr(data, target), qid, **params)
    expected = booster.predict(to_dmatrix(data.frame))
    for name in ("model.json", "model.ubj"):
        booster.save_model(tmp_path / name)
        assert_equivalent(qw.import_model(tmp_path / name), expected, data.frame)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("params", [{}, {"tree_method": "exact", "gamma": 30}, {"missing": 0}])
def test_rows_on_thresholds(data, assert_equivalent, create_boundary_rows, params, dtype):
    rows = np.nan_to_num(data.matrix) if "missing" in params else data.matrix
    model = xgb.XGBRegressor(n_estimators=6, max_depth=3, n_jobs=1, **params).fit(rows, data.target)
    trees = read_document(model.get_booster())["learner"]["gradient_booster"]["model"]["trees"]
    rows = create_boundary_rows(np.concatenate([tree["split_conditions"] for tree in trees]), dtype)
    assert_equivalent(qw.import_model(model), model.predict(rows), rows)


def test_missing_value_applies_to_codes_but_not_to_named_categories(data, assert_equivalent):
    options = {"n_estimators": 3, "missing": 0, "enable_categorical": True, "n_jobs": 1}
    codes = np.column_stack([data.matrix[:, 0], data.classes])
    for rows, types in ((data.frame, None), (codes, ["q", "c"])):
        model = xgb.XGBRegressor(**options, feature_types=types).fit(rows, data.target)
        assert_equivalent(qw.import_model(model), model.predict(rows), rows)


def test_absent_sparse_entries_are_missing(data, assert_equivalent, tmp_path):
    rows = sparse.csr_matrix(np.nan_to_num(data.matrix))
    rows.data[::7] = 0  # a stored zero is not missing
    booster = train_booster(rows, data.target)
    qw.import_model(booster).save(tmp_path / "model.qw")
    imported, expected = qw.load(tmp_path / "model.qw"), booster.predict(to_dmatrix(rows))
    assert_equivalent(imported, expected, rows)
    np.testing.assert_allclose(imported.shap_values(rows).sum(axis=1), expected, atol=1e-5)


def test_wide_sparse_input_is_not_expanded(data, assert_equivalent):
    columns = sparse.csr_matrix(np.nan_to_num(data.matrix))
    rows = sparse.hstack([sparse.csr_matrix((len(data.target), 60_000)), columns], format="csr")
    booster = xgb.train(PARAMS, to_dmatrix(rows, data.target), 1)
    imported, rows = qw.import_model(booster), sparse.vstack([rows] * 40)
    assert_equivalent(imported, booster.inplace_predict(rows), rows)
    with pytest.raises(qw.InputError, match="pass fewer rows"):
        imported.shap_values(rows)
    with pytest.raises(qw.InputError, match="X has 4 features"):
        imported.predict(columns)


def test_unseen_category_is_not_missing(data, assert_equivalent):
    booster = train_booster(data.frame, data.target, max_cat_to_onehot=1)
    codes = data.frame.apply(lambda x: x.cat.codes if x.dtype == "category" else x).to_numpy(
        copy=True
    )
    codes[codes[:, 1] < 0, 1] = np.nan
    codes[::5, 1] = 40
    rows = data.frame.astype({"city": object})
    rows.loc[::5, "city"] = "new"
    imported, expected = qw.import_model(booster), booster.inplace_predict(codes)
    assert_equivalent(imported, expected, rows)
    assert_equivalent(imported, expected, codes)


def test_file_of_xgboost_1(data, assert_equivalent, tmp_path):
    """Such a file has no category names, a scalar base score and a separate DART booster."""
    booster = train_booster(data.frame, data.target, rate_drop=0.5)
    document = read_document(booster)
    learner = document["learner"]
    model, parameters = learner["gradient_booster"]["model"], learner["learner_model_param"]
    parameters["base_score"] = parameters["base_score"].strip("[]")
    del model["cats"], model["iteration_indptr"], parameters["num_target"]
    weights = model.pop("weight_drop")
    learner["gradient_booster"] = {
        "name": "dart",
        "gbtree": {"model": model},
        "weight_drop": weights,
    }
    (path := tmp_path / "model.json").write_text(json.dumps(document))
    with pytest.raises(qw.InputError, match=r"'city'.*no category names"):
        qw.import_model(path).predict(data.frame)
    categories = {name: data.frame[name].cat.categories for name in ("city", "store", "size")}
    expected = booster.predict(to_dmatrix(data.frame))
    assert_equivalent(qw.import_model(path, categories), expected, data.frame)


def test_wrapper_file_of_xgboost_1_has_labels_and_missing(data, assert_equivalent, tmp_path):
    rows = np.nan_to_num(data.matrix, nan=-999)
    model = xgb.XGBClassifier(n_estimators=3, missing=-999, n_jobs=1).fit(rows, data.binary)
    wrapper = {"_estimator_type": "classifier", "classes_": ["no", "yes"], "missing": -999}
    model.get_booster().set_attr(scikit_learn=json.dumps(wrapper))
    model.get_booster().save_model(tmp_path / "model.json")
    imported = qw.import_model(tmp_path / "model.json")
    assert imported.classes_.tolist() == ["no", "yes"]
    assert_equivalent(imported, model.predict_proba(rows), rows)


def test_only_a_wrapper_stops_at_best_iteration(data, assert_equivalent, tmp_path):
    model = xgb.XGBClassifier(
        learning_rate=1, early_stopping_rounds=3, num_parallel_tree=2, n_jobs=1
    )
    eval_set = [(data.matrix[300:], data.classes[300:])]
    model.fit(data.matrix[:300], data.classes[:300], eval_set=eval_set, verbose=False)
    model.save_model(tmp_path / "model.ubj")
    for source in (model, tmp_path / "model.ubj"):
        assert_equivalent(qw.import_model(source), model.predict_proba(data.matrix), data.matrix)
    booster = xgb.Booster(model_file=tmp_path / "model.ubj")
    assert_equivalent(qw.import_model(booster), booster.inplace_predict(data.matrix), data.matrix)


def test_multi_label_wrapper(data):
    model = xgb.XGBClassifier(n_estimators=3, n_jobs=1).fit(data.matrix, data.labels)
    np.testing.assert_array_equal(
        qw.import_model(model).predict(data.matrix), model.predict(data.matrix)
    )


def test_shap_values_and_gains_equal_source(data):
    booster = train_booster(data.frame, data.binary, objective="binary:logistic")
    imported, gain_by_name = (
        qw.import_model(booster),
        booster.get_score(importance_type="total_gain"),
    )
    expected = booster.predict(to_dmatrix(data.frame), pred_contribs=True)
    np.testing.assert_allclose(imported.shap_values(data.frame), expected, atol=1e-5)
    gains = np.array([gain_by_name.get(name, 0) for name in data.frame])
    np.testing.assert_allclose(imported.feature_importances_, gains / gains.sum(), rtol=1e-4)


@pytest.mark.parametrize(
    ("params", "name"),
    [
        ({"booster": "gblinear", "max_depth": None}, "gblinear"),
        ({"objective": "binary:hinge"}, "binary:hinge"),
        ({"objective": "reg:normal"}, "reg:normal"),
        ({"objective": "reg:expectileerror", "expectile_alpha": [0.1, 0.9]}, "reg:expectileerror"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*gblinear")
def test_inexact_models_are_refused_by_name(data, params, name):
    with pytest.raises(qw.InputError, match=f"{name}.* cannot be imported exactly"):
        qw.import_model(train_booster(data.matrix, data.binary, **params))
