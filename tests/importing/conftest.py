"""Training data, and a comparison of an imported model with its source."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

ROW_COUNT = 600


@pytest.fixture(scope="session")
def data():
    """A matrix with zeros and missing values, a frame that adds categories, and targets."""
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(ROW_COUNT, 4))
    matrix[rng.random(ROW_COUNT) < 0.3, 1] = 0
    matrix[rng.random(ROW_COUNT) < 0.2, 2] = np.nan
    frame = pd.DataFrame(matrix, columns=["unit price", "count", "age", "noise"])
    frame.insert(1, "city", pd.Categorical(rng.choice([*"abcdé", "NA", None], ROW_COUNT)))
    frame["store"] = pd.Categorical(rng.choice([7, 5, 90], ROW_COUNT), [90, 5, 7])
    frame["size"] = pd.Categorical(rng.choice([*"SML"], ROW_COUNT), [*"SML"], ordered=True)
    target = (
        matrix[:, 0] + 2 * (matrix[:, 1] == 0) + matrix[:, 1] + np.nan_to_num(matrix[:, 2], nan=3)
    )
    target += 2 * frame["city"].isin(["a", "é"]) - 2 * frame["city"].isna()
    target = (target + 2 * (frame["store"] == 5) + frame["size"].cat.codes).to_numpy()
    return SimpleNamespace(
        matrix=matrix,
        frame=frame,
        target=target,
        positive=np.exp(target / 4),
        binary=(target > 3).astype(int),
        classes=np.digitize(target, [2, 4]),
        targets=np.column_stack([target, -matrix[:, 0]]),
        labels=np.column_stack([target > 3, matrix[:, 0] > 0]).astype(int),
        queries=np.arange(ROW_COUNT) // 20,
    )


@pytest.fixture(scope="session")
def sources(data):
    """Small binary classifiers by library, which together use every imported column type."""
    lgb, xgb, cb = map(pytest.importorskip, ("lightgbm", "xgboost", "catboost"))
    frame = data.frame.assign(city=pd.Categorical(data.frame["city"].astype(object).fillna("z")))
    frame = frame.rename(columns={"unit price": "price"})
    frame["shelf"] = 2 * data.classes * (np.arange(ROW_COUNT) % 2)
    options = {"n_estimators": 3, "max_depth": 3, "learning_rate": 0.3}
    lightgbm_model = lgb.LGBMClassifier(**options, zero_as_missing=True, n_jobs=1, verbose=-1)
    models = {
        "lightgbm": lightgbm_model.fit(
            frame, data.binary, categorical_feature=["city", "store", "shelf"]
        ),
        "xgboost": xgb.XGBClassifier(**options, enable_categorical=True, n_jobs=1).fit(
            frame, data.binary
        ),
    }
    options |= {
        "thread_count": 1,
        "verbose": 0,
        "allow_writing_files": False,
        "one_hot_max_size": 9,
    }
    for name, growth in (("catboost", "SymmetricTree"), ("catboost-depthwise", "Depthwise")):
        model = cb.CatBoostClassifier(**options, grow_policy=growth)
        models[name] = model.fit(frame, data.binary, cat_features=["city", "store", "size"])
    return SimpleNamespace(models=models, frame=frame)


@pytest.fixture(scope="session")
def assert_equivalent():
    """Compare predictions, to 1e-6 of the largest: XGBoost adds its trees in float32."""

    def assert_equivalent(imported, expected, rows):
        actual = getattr(imported, "predict_proba", imported.predict)(rows)
        if actual.ndim > np.ndim(expected):
            actual = actual[:, 1]
        assert np.ptp(expected) > 0
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6 * np.abs(expected).max())

    return assert_equivalent


@pytest.fixture(scope="session")
def create_boundary_rows(data):
    """Return rows that are on each threshold, or next to it in float32 or float64."""

    def create_boundary_rows(thresholds, dtype):
        thresholds = np.unique(np.append(thresholds, 0).astype(np.float64))
        with np.errstate(over="ignore"):
            rounded = thresholds.astype(np.float32)
            neighbors = [np.nextafter(rounded, np.float32(side)) for side in (-np.inf, np.inf)]
        midpoints = [(rounded.astype(np.float64) + values) / 2 for values in neighbors]
        values = np.concatenate([thresholds, rounded, *neighbors, *midpoints])
        values = values[np.abs(values) < 1e38]
        values = np.concatenate(
            [values, np.nextafter(values, -np.inf), np.nextafter(values, np.inf)]
        )
        values = np.append(values, [np.nan, -1e30, 1e30] * 20)
        rows = np.resize(data.matrix, (4 * len(values), 4))
        rows[np.arange(len(rows)), np.arange(4).repeat(len(values))] = np.tile(values, 4)
        return rows.astype(dtype)

    return create_boundary_rows
