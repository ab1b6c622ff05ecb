"""Exported ONNX graphs against Quickwood's own predictions, in ONNX Runtime."""

import json
import sys
from dataclasses import replace

import numpy as np
import onnx
import pandas as pd
import pytest

import quickwood as qw
from quickwood.boosting import BoostingParams, Dataset, train_booster
from quickwood.data import infer_schema
from quickwood.features import (
    ArithmeticFeature,
    BinnedComponent,
    CenteredTarget,
    ColumnValue,
    FeaturePlan,
    TrainingFeatures,
)

onnxruntime = pytest.importorskip("onnxruntime")

SMALL_MODEL_PARAMS = {"n_estimators": 12, "n_jobs": 1}


def run_inference(onnx_model, X):
    """Validate `onnx_model`, and return its outputs for `X` by name."""
    onnx.checker.check_model(onnx_model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx_model.SerializeToString(), options)
    outputs = session.run(None, {onnx_model.graph.input[0].name: X})
    output_names = [output.name for output in onnx_model.graph.output]
    return dict(zip(output_names, outputs, strict=True))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-14)


@pytest.fixture(scope="module")
def numeric_dataset():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1200, 4))
    y = X[:, 0] * X[:, 1] + X[:, 2] + rng.normal(0, 0.1, len(X))
    X[rng.random(X.shape) < 0.1] = np.nan
    return X, y


def generate_boundary_rows(model, X, dtype):
    """Return rows of `X` mixed with thresholds, their adjacent floats, NaN, infinities and -0.0."""
    trees = model.model_.booster.trees
    rng = np.random.default_rng(1)
    rows = X[rng.integers(len(X), size=3000)].astype(dtype)
    for feature, column in enumerate(rows.T):
        thresholds = trees.threshold[trees.feature == feature].astype(dtype)
        boundary_values = [
            *thresholds,
            *np.nextafter(thresholds, dtype("inf")),
            *np.nextafter(thresholds, dtype("-inf")),
        ]
        column[1000:] = rng.choice(boundary_values or [0], 2000)
        column[rng.integers(len(rows), size=400)] = [np.nan, np.inf, -np.inf, -0.0] * 100
    return rows


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("classes", [["no", "yes"], [3, 5, 8], [False, True]])
@pytest.mark.parametrize("preset", ["lightgbm", "catboost", "random_forest", "adaboost"])
def test_exported_numeric_classifier_matches_predictions(numeric_dataset, preset, classes, dtype):
    X, y = numeric_dataset
    if preset == "adaboost":
        model = qw.AdaBoostClassifier(**SMALL_MODEL_PARAMS)
    else:
        model = qw.QuickwoodClassifier(preset=preset, **SMALL_MODEL_PARAMS)
    model.fit(X, np.array(classes)[pd.qcut(y, len(classes), labels=False)])
    X_test = generate_boundary_rows(model, X, dtype)
    outputs = run_inference(model.to_onnx(dtype=dtype), X_test)
    probabilities = model.predict_proba(X_test)
    assert_close(outputs["probabilities"], probabilities)
    assert_close(outputs["raw"], model.predict_raw(X_test))
    # Rounding may break a tie between the top two classes either way.
    has_no_tie = np.diff(np.sort(probabilities)[:, -2:])[:, 0] > 1e-6
    assert outputs["prediction"][has_no_tie].tolist() == model.predict(X_test)[has_no_tie].tolist()


@pytest.mark.parametrize(
    "params",
    [
        {"preset": "auto"},
        {"preset": "xgboost", "loss": "poisson"},
        {"preset": "gbm", "loss": "quantile", "quantile": [0.45, 0.5, 0.55]},
        {"preset": "lightgbm", "min_samples_leaf": 1000},  # no splits
    ],
)
def test_exported_numeric_regressor_matches_predictions(numeric_dataset, params, tmp_path):
    X, y = numeric_dataset
    model = qw.QuickwoodRegressor(**params, **SMALL_MODEL_PARAMS)
    model.fit(X, np.abs(y) if "loss" in params else y)
    model.to_onnx(tmp_path / "model.onnx")
    X_test = generate_boundary_rows(model, X, np.float64)
    outputs = run_inference(onnx.load(tmp_path / "model.onnx"), X_test)
    assert_close(outputs["prediction"], model.predict(X_test))


def test_exported_graph_includes_arithmetic_features_and_crosses(numeric_dataset):
    X, y = numeric_dataset
    X = X.round(1)
    model = qw.QuickwoodRegressor(preset="gbm", **SMALL_MODEL_PARAMS).fit(X, y)
    transforms = [
        ArithmeticFeature(ColumnValue(0), operator, ColumnValue(1), 0.3) for operator in "+-*/"
    ]
    cross = (
        BinnedComponent(ColumnValue(2), np.array([-1, 0, 0.5])),
        BinnedComponent(ColumnValue(0), np.arange(-3.0, 6)),
    )
    plan = FeaturePlan([3], transforms, [], [cross])
    features = TrainingFeatures(infer_schema(X)[1], plan, CenteredTarget.from_target(y))
    booster = train_booster(BoostingParams(n_estimators=40), Dataset(features.build_matrix(0), y))
    assert set(booster.trees.feature) >= set(range(6))
    model.model_ = replace(model.model_, pipeline=features.pipeline, booster=booster)
    X_test = np.vstack([X, 3 * X, -X, np.where(X > 1, np.inf, X)])
    assert_close(run_inference(model.to_onnx(), X_test)["prediction"], model.predict(X_test))


@pytest.mark.parametrize("preset", ["auto", "lightgbm", "xgboost", "catboost"])
def test_exported_categorical_model_takes_transformed_features(preset):
    rng = np.random.default_rng(0)
    row_count = 6000
    codes = rng.integers(0, [5, 90], (row_count, 2))
    X = pd.DataFrame(codes, columns=["low_cardinality", "high_cardinality"])
    X = X.astype(str).mask(codes == 0)
    y = np.sin(codes).sum(axis=1) + rng.normal(0, 0.3, row_count) > 0
    model = qw.QuickwoodClassifier(preset=preset, **SMALL_MODEL_PARAMS).fit(X, y)
    X.iloc[::7, 1] = "unseen"
    onnx_model = model.to_onnx()
    assert onnx_model.graph.input[0].name == "features"
    assert json.loads(onnx_model.metadata_props[0].value) == list(model.get_feature_names_out())
    outputs = run_inference(onnx_model, model.transform(X).astype(np.float64))
    assert_close(outputs["probabilities"], model.predict_proba(X))


def test_exported_click_model_takes_transformed_features(click_scenario):
    features = click_scenario.model.transform(click_scenario.test_log).to_pandas().to_numpy()
    outputs = run_inference(click_scenario.model.to_onnx(dtype="float32"), features)
    assert_close(outputs["prediction"], click_scenario.model.predict(click_scenario.test_log))


def test_export_rejects_adaboost_regressor_and_invalid_dtype(numeric_dataset, tmp_path):
    model = qw.AdaBoostRegressor(n_estimators=3).fit(*numeric_dataset)
    with pytest.raises(qw.InputError, match=r"AdaBoostRegressor .* median"):
        model.to_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
    with pytest.raises(qw.InputError, match="dtype must be"):
        model.to_onnx(dtype="int8")


def test_export_without_onnx_reports_install_command(numeric_dataset, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("quickwood.export")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"onnx.*pip install .?onnx"):
        qw.AdaBoostRegressor(n_estimators=1).fit(*numeric_dataset).to_onnx()
