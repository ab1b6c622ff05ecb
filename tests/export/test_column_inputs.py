"""Whole estimators with `inputs="columns"`, in ONNX Runtime."""

import json
from pathlib import Path

import lightgbm
import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pytest

import quickwood as qw
from quickwood.data import Schema, Vocabulary
from quickwood.data.imported_types import HashedCategoricalType, NamedCategoricalType
from quickwood.export.columns import NamedColumns
from quickwood.export.graph import GraphBuilder

FAST_PARAMS = {"n_estimators": 15, "n_jobs": 1}


def generate_rows(row_count, seed):
    """Return a table with every column type, and a target that depends on each column."""
    rng = np.random.default_rng(seed)
    times = pd.to_datetime(rng.integers(-(10**8), 10**8, row_count), unit="s", utc=True)
    vectors = rng.normal(size=(row_count, 4))
    rows = pd.DataFrame(
        {
            "size": rng.normal(size=row_count),
            "count": rng.integers(5, size=row_count),
            "is_new": rng.random(row_count) < 0.5,
            "city": rng.choice(["Lima", "Oslo", "Rome", None, f"City {seed}"], row_count),
            "at": times.tz_convert("Europe/Paris"),
            "tags": [rng.choice(list("abcd"), 2).tolist() for _ in range(row_count)],
            "image": list(vectors),
            "review": [f"{rng.choice(['good', 'bad'])} item {row}" for row in range(row_count)],
            "empty": np.nan,
        }
    )
    target = (
        rows["size"] * rows["count"] / 2
        + rows["is_new"]
        + (rows["city"] == "Oslo")
        + (rows["at"].dt.hour < 9)
        + rows["tags"].map(lambda tags: "a" in tags)
        + vectors[:, 0]
        + rows["review"].str.startswith("good")
    )
    rows.loc[::11, ["size", "at"]] = None
    return rows, target.to_numpy(float)


@pytest.fixture(scope="module")
def training_data():
    return generate_rows(600, 0)


@pytest.fixture(scope="module")
def new_rows():
    return generate_rows(300, 1)[0]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize(("preset", "class_count"), [("auto", 2), ("auto", 3), ("lightgbm", 2)])
def test_classifier_matches(create_client, training_data, new_rows, preset, class_count):
    X, y = training_data
    labels = pd.qcut(y, class_count, labels=list("xyz"[:class_count])).astype(str)
    model = qw.QuickwoodClassifier(preset=preset, **FAST_PARAMS).fit(X, labels)
    client = create_client(model.to_onnx(inputs="columns"))
    assert list(client.inputs) == [*X.columns, "review_code_points"]
    for rows in (new_rows, new_rows[:1]):
        outputs = client.run(rows)
        assert_close(outputs["probabilities"], model.predict_proba(rows))
        assert_close(outputs["raw"], model.predict_raw(rows))
        assert outputs["prediction"].tolist() == model.predict(rows).tolist()
    assert client.run(new_rows[:0])["probabilities"].shape == (0, class_count)


def test_default_regressor_matches_after_saving_and_further_training(
    create_client, training_data, new_rows, tmp_path
):
    qw.QuickwoodRegressor(effort=0.5, n_jobs=1).fit(*training_data).save(tmp_path / "model.qw")
    loaded = qw.load(tmp_path / "model.qw")
    continued = qw.QuickwoodRegressor(**FAST_PARAMS).fit(*generate_rows(400, 2), init_model=loaded)
    for model in (loaded, continued):
        model.to_onnx(tmp_path / "model.onnx", inputs="columns")
        outputs = create_client(onnx.load(tmp_path / "model.onnx")).run(new_rows)
        assert_close(outputs["prediction"], model.predict(new_rows))


def test_ranker_matches(create_client, training_data, new_rows):
    X, y = training_data
    model = qw.QuickwoodRanker(**FAST_PARAMS).fit(X, y > 3, group=np.arange(len(X)) // 10)
    outputs = create_client(model.to_onnx(inputs="columns")).run(new_rows)
    assert_close(outputs["prediction"], model.predict(new_rows))


@pytest.mark.parametrize("preset", ["lightgbm", "random_forest"])
def test_several_targets_match(create_client, training_data, new_rows, preset):
    X, y = training_data
    X, targets = X[["size", "city", "at"]], pd.DataFrame({"a": y, "b": y**2, "c": -y})
    regressor = qw.QuickwoodRegressor(preset=preset, **FAST_PARAMS).fit(X, targets)
    outputs = create_client(regressor.to_onnx(inputs="columns")).run(new_rows)
    assert_close(outputs["prediction"], regressor.predict(new_rows))

    classifier = qw.QuickwoodClassifier(preset=preset, **FAST_PARAMS)
    client = create_client(classifier.fit(X, targets > targets.median()).to_onnx(inputs="columns"))
    outputs = client.run(new_rows)
    assert_close(outputs["probabilities"], classifier.predict_proba(new_rows))
    assert outputs["prediction"].tolist() == classifier.predict(new_rows).tolist()
    assert client.session.get_modelmeta().custom_metadata_map["targets"] == '["a", "b", "c"]'


@pytest.mark.parametrize("loss", ["cox", "aft"])
def test_survival_model_matches(create_client, training_data, new_rows, loss):
    X, y = training_data
    model = qw.QuickwoodRegressor(preset="lightgbm", loss=loss, **FAST_PARAMS)
    model.fit(X[["size", "city"]], np.exp(y), event=np.arange(len(y)) % 4 > 0)
    outputs = create_client(model.to_onnx(inputs="columns")).run(new_rows)
    assert_close(outputs["prediction"], model.predict(new_rows))


@pytest.mark.parametrize("objective", ["binary", "multiclassova"])
@pytest.mark.parametrize("has_names", [True, False])
def test_imported_model_matches_its_source(create_client, objective, has_names):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(-1, 5, (500, 2)), columns=["count", "city"])
    labels = (rows["count"] + rows["city"] % 2) % (2 if objective == "binary" else 3)
    rows["city"] = pd.Categorical.from_codes(rows["city"], list("edcba"))
    if not has_names:
        rows = pd.DataFrame({0: rows["count"], 1: rows["city"].cat.codes.replace(-1, np.nan)})
    X = rows if has_names else rows.to_numpy()
    source = lightgbm.LGBMClassifier(
        objective=objective, zero_as_missing=True, verbose=-1, **FAST_PARAMS
    ).fit(X, labels, categorical_feature=[1])
    outputs = create_client(qw.import_model(source).to_onnx(inputs="columns")).run(rows)
    assert_close(outputs["probabilities"], source.predict_proba(X))


@pytest.mark.parametrize(
    ("column_class", "message"),
    [(HashedCategoricalType, "'city' has only .* hashes"), (NamedCategoricalType, "category ''")],
)
def test_imported_categories_without_exact_input_are_refused(column_class, message):
    vocabulary = Vocabulary(pa.array(["1", ""], pa.large_string()))
    schema = Schema({"city": column_class(vocabulary)}, 1, True)
    with pytest.raises(qw.InputError, match=message):
        NamedColumns(GraphBuilder(), schema, "float64")


def test_trees_for_future_rows_and_unseen_entities_match(create_client):
    rng = np.random.default_rng(0)
    patients = rng.integers(300, size=2600) + 100 * (np.arange(2600) >= 2300)
    rows = pd.DataFrame({"patient": patients.astype(str), "dose": rng.normal(size=2600)})
    rows["at"] = pd.date_range("2024-01-01", periods=2600, freq="h")
    target = np.sin(7 * patients) + rows["dose"].to_numpy()
    model = qw.QuickwoodRegressor(**FAST_PARAMS)
    model.fit(rows[:2100], target[:2100], validation_groups="patient")
    assert {"forecast_column", "entity_columns"} <= set(model.settings_)
    rows.loc[::2, "at"] -= pd.Timedelta(days=50)
    outputs = create_client(model.to_onnx(inputs="columns")).run(rows)
    assert_close(outputs["prediction"], model.predict(rows))


@pytest.mark.parametrize("name", ["classifier", "regressor", "ranker"])
def test_format_1_model_matches_recorded_outputs(create_client, name):
    directory = Path(__file__).parents[1] / "released" / "format-1"
    record = json.loads((directory / "expected.json").read_text())
    client = create_client(qw.load(directory / f"{name}.qw").to_onnx(inputs="columns"))
    outputs = client.run(pd.DataFrame(record["rows"]))
    assert_close(outputs.get("probabilities", outputs["prediction"]).ravel(), record[name])


def test_offset_and_reserved_names_get_their_own_inputs(create_client):
    names = ["raw", "_raw", "quickwood/constant_0", "", "exposure"]
    rows = pd.DataFrame(np.random.default_rng(0).random((300, 5), np.float32), columns=names)
    model = qw.QuickwoodRegressor(preset="lightgbm", loss="poisson", **FAST_PARAMS)
    model.fit(rows, rows.sum(axis=1).to_numpy(), offset="exposure")
    client = create_client(model.to_onnx(dtype="float32", inputs="columns"))
    assert list(client.inputs) == ["__raw", "_raw", "_quickwood/constant_0", "_", "exposure"]
    assert {item.type for item in client.session.get_inputs()} == {"tensor(float)"}
    assert_close(client.run(rows)["prediction"], model.predict(rows))


@pytest.mark.parametrize("min_samples_leaf", [5, 1000])  # the second gives no splits
def test_unnamed_columns_are_numbered(create_client, min_samples_leaf):
    X = np.random.default_rng(0).normal(size=(100, 2))
    model = qw.QuickwoodRegressor(preset="gbm", min_samples_leaf=min_samples_leaf, **FAST_PARAMS)
    client = create_client(model.fit(X, X[:, 1]).to_onnx(inputs="columns"))
    assert list(client.inputs) == ["x0", "x1"]
    assert_close(client.run(pd.DataFrame(X))["prediction"], model.predict(X))
    with pytest.raises(qw.InputError, match=r"inputs must be .*'rows'"):
        model.to_onnx(inputs="rows")
