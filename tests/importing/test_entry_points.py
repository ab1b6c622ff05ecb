"""An imported model works wherever a trained one does."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import log_loss

import quickwood as qw
from quickwood.cli import main
from quickwood.model_api import to_fitted_model

LIBRARIES = ["lightgbm", "xgboost", "catboost"]


def run_command(*arguments, status=0):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    assert exit_info.value.code == status


@pytest.mark.parametrize("library", LIBRARIES)
def test_command_line_imports_and_predicts_a_csv_file(sources, tmp_path, library):
    source, model_path = sources.models[library], tmp_path / "model.qw"
    getattr(source, "booster_", source).save_model(str(tmp_path / "source.ubj"))
    sources.frame.iloc[:, ::-1].to_csv(tmp_path / "rows.csv", index=False)
    run_command("import", tmp_path / "source.ubj", "-o", model_path)
    run_command("predict", model_path, tmp_path / "rows.csv", "-o", tmp_path / "scores.csv")
    run_command("inspect", model_path)
    actual = np.loadtxt(tmp_path / "scores.csv", delimiter=",", skiprows=1)[:, 1:]
    np.testing.assert_allclose(actual, source.predict_proba(sources.frame), rtol=1e-6)


def test_command_line_takes_categories_and_reports_errors(sources, tmp_path, capsys):
    source, categories = sources.models["catboost"], tmp_path / "categories.json"
    source.save_model(str(path := tmp_path / "model.cbm"))
    categories.write_text(json.dumps({"size": [*"SML"]}))
    run_command("import", path, "-o", tmp_path / "model.qw", "--categories", categories)
    assert qw.load(tmp_path / "model.qw").model_.schema.get_vocabulary("size").size == 4
    run_command("import", path, "-o", path, status=1)
    run_command("import", categories, "-o", tmp_path / "other.qw", status=1)
    assert "expected a file from save_model" in capsys.readouterr().err


def test_files_are_read_without_their_libraries(sources, tmp_path):
    paths = [str(tmp_path / f"{library}.ubj") for library in LIBRARIES]
    for library, path in zip(LIBRARIES, paths, strict=True):
        getattr(sources.models[library], "booster_", sources.models[library]).save_model(path)
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({LIBRARIES})); import quickwood\n"
        f"for path in {paths}: quickwood.import_model(path)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("library", LIBRARIES)
def test_request_rows_and_pickles(sources, library):
    source, rows = sources.models[library], sources.frame[:40]
    served = to_fitted_model(pickle.loads(pickle.dumps(qw.import_model(source))))
    records = json.loads(rows.to_json(orient="records", double_precision=15))
    actual = [served.predict_columns([row])["probability_1"][0] for row in records]
    np.testing.assert_allclose(actual, source.predict_proba(rows)[:, 1], rtol=1e-6)


@pytest.mark.parametrize("library", LIBRARIES)
def test_continued_training_learns_new_categories(data, sources, tmp_path, library):
    imported, rows = qw.import_model(sources.models[library]), sources.frame.astype({"city": str})
    rows.loc[::4, "city"] = "new"
    labels = np.where(rows["city"] == "new", 1, data.binary)
    model = qw.QuickwoodClassifier(n_estimators=10, n_jobs=1).fit(rows, labels, init_model=imported)
    model.save(tmp_path / "model.qw")
    model = qw.load(tmp_path / "model.qw")
    stages = list(model.staged_predict_proba(rows))
    assert model.settings_["learning_rate"] == pytest.approx(0.3)
    np.testing.assert_allclose(stages[2], imported.predict_proba(rows))
    assert log_loss(labels, stages[-1]) < 0.6 * log_loss(labels, stages[2])
    assert stages[-1][::4, 1].min() > 0.5


def test_continued_training_keeps_loss_and_constraints(data):
    lgb = pytest.importorskip("lightgbm")
    options = {"n_estimators": 3, "n_jobs": 1, "verbose": -1}
    source = lgb.LGBMRegressor(
        objective="tweedie",
        tweedie_variance_power=1.2,
        monotone_constraints=[0, 0, 0, -1],
        **options,
    ).fit(data.matrix, data.positive)
    model = qw.QuickwoodRegressor(n_estimators=20, n_jobs=1)
    model.fit(data.matrix, data.positive, init_model=qw.import_model(source))
    assert (model.settings_["loss"], model.settings_["tweedie_power"]) == ("tweedie", 1.2)
    assert (model.predict(data.matrix + np.eye(4)[3]) <= model.predict(data.matrix)).all()
    source = lgb.LGBMRegressor(objective="mape", **options).fit(data.matrix, data.positive)
    with pytest.raises(qw.InputError, match="pass loss"):
        model.fit(data.matrix, data.positive, init_model=qw.import_model(source))


def test_constraint_covers_a_column_whose_zeros_are_missing(data):
    lgb = pytest.importorskip("lightgbm")
    source = lgb.LGBMRegressor(n_estimators=3, zero_as_missing=True, n_jobs=1, verbose=-1)
    imported = qw.import_model(source.fit(data.matrix, data.target))
    model = qw.QuickwoodRegressor(n_estimators=20, monotonic_cst={1: -1}, n_jobs=1)
    model.fit(data.matrix, data.target, init_model=imported)
    rows = data.matrix[data.matrix[:, 1] > 0]
    low, high = (model.predict(X) - imported.predict(X) for X in (rows, rows + np.eye(4)[1]))
    assert (high <= low + 1e-12).all()


@pytest.mark.parametrize("library", ["xgboost", "catboost"])
def test_onnx_keeps_thresholds(data, sources, create_boundary_rows, library):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = {"cat_features": []} if library == "catboost" else {}
    source = type(sources.models[library])(**sources.models[library].get_params() | options)
    imported = qw.import_model(source.fit(data.matrix, data.binary))
    rows = create_boundary_rows(imported.model_.booster.trees.threshold, np.float64)
    session = onnxruntime.InferenceSession(imported.to_onnx().SerializeToString())
    (actual,) = session.run(["probabilities"], {"X": rows})
    np.testing.assert_allclose(actual, source.predict_proba(rows), rtol=1e-6)


def test_report_and_drift(data, sources, tmp_path):
    imported = qw.import_model(sources.models["xgboost"])
    qw.write_report(imported, sources.frame, tmp_path / "report.html", data.binary)
    assert "price" in (tmp_path / "report.html").read_text()
    assert not imported.measure_drift(sources.frame, reference=sources.frame)["drifted"]
