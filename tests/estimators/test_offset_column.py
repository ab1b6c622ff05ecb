"""An offset that `fit` receives by name is saved, and applied by every kind of prediction."""

import numpy as np
import pandas as pd
import pytest

import quickwood as qw
from quickwood.model_api import EvaluateOptions, load_fitted_model

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"log_exposure": RNG.uniform(2, 5, 1000), "age": RNG.normal(size=1000)})
ROWS["claims"] = RNG.poisson(np.exp(ROWS["log_exposure"] + 0.3 * ROWS["age"]))


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("offset") / "model.qw"
    model = qw.QuickwoodRegressor(preset="lightgbm", loss="poisson", n_estimators=30, n_jobs=1)
    model.fit(ROWS, "claims", offset="log_exposure").save(path)
    return path


@pytest.fixture(scope="module")
def expected(model_path):
    return qw.load(model_path).predict(ROWS[["age"]], offset=0) * np.exp(ROWS["log_exposure"])


def test_estimator_applies_offset_column(model_path, expected):
    model = qw.load(model_path)
    assert expected.sum() == pytest.approx(ROWS["claims"].sum(), rel=0.02)
    np.testing.assert_allclose(model.predict(ROWS), expected)
    np.testing.assert_allclose(list(model.staged_predict(ROWS))[-1], expected)
    np.testing.assert_allclose(model.shap_values(ROWS).sum(axis=1), np.log(expected))
    assert model.score(ROWS, "claims") > 0.9


def test_missing_offset_column_is_refused(model_path):
    with pytest.raises(qw.InputError, match=r"offset='log_exposure'.*offset=0"):
        qw.load(model_path).predict(ROWS[["age"]])


def test_continued_training_inherits_offset_column(model_path, expected):
    model = qw.QuickwoodRegressor(n_estimators=1, learning_rate=1e-12, n_jobs=1)
    model.fit(ROWS, "claims", init_model=qw.load(model_path))
    np.testing.assert_allclose(model.predict(ROWS), expected)


def test_command_line_and_server_interface_applies_offset_column(model_path, expected):
    model = load_fitted_model(model_path, 1)
    assert model.input_schema.names == ["age", "log_exposure"]
    np.testing.assert_allclose(
        model.predict_columns(ROWS.to_dict("records"))["prediction"], expected
    )
    rmse = np.sqrt(np.mean(np.square(expected - ROWS["claims"])))
    assert model.evaluate(ROWS, EvaluateOptions())["rmse"] == pytest.approx(rmse)


@pytest.mark.parametrize("estimator_class", [qw.QuickwoodRegressor, qw.QuickwoodClassifier])
def test_onnx_graph_has_offset_input(estimator_class):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = estimator_class(preset="gbm", n_estimators=3, n_jobs=1)
    model.fit(ROWS.drop(columns="claims"), ROWS["claims"] // 40 > 0, offset="log_exposure")
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    inputs = {"X": ROWS[["age"]].to_numpy(), "offset": ROWS[["log_exposure"]].to_numpy()}
    np.testing.assert_allclose(session.run(["raw"], inputs)[0], model.predict_raw(ROWS), atol=1e-5)


def test_file_with_totals_row_gets_a_prediction_for_each_row(tmp_path):
    rows = ROWS[:100].assign(region=["north", "south"] * 50)
    model = qw.QuickwoodRegressor(preset="gbm", n_estimators=2, n_jobs=1)
    model.fit(rows, "claims", offset="log_exposure")
    (tmp_path / "rows.csv").write_text("region,age,log_exposure\nnorth,1,2\nsouth,2,3\nTotal,3,5\n")
    assert len(model.predict(tmp_path / "rows.csv")) == 3
