"""Digests of the trees and predictions of many configurations, which a refactoring must keep.

Floating-point results depend on the CPU type and on NumPy's version, so the digests are recorded
for each such platform. Record them before a refactoring, or after a deliberate change of a model:

    QUICKWOOD_RECORD_FINGERPRINTS=1 pytest tests/fingerprints
"""

import hashlib
import json
import os
from functools import cache, partial
from pathlib import Path

import llvmlite.binding
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import quickwood as qw
from quickwood.simulation import simulate

FINGERPRINTS_PATH = Path(__file__).with_name("fingerprints.json")
CPU_NAME = os.environ.get("NUMBA_CPU_NAME") or llvmlite.binding.get_host_cpu_name()
PLATFORM = f"{CPU_NAME}, numpy {np.__version__.rpartition('.')[0]}"
LOG_COLUMNS = {"user": "user_id", "item": "item_id", "time": "timestamp"}
ROW_COUNT = 9000  # three gradient blocks


@cache
def make_features(layout):
    """Return features in the given layout, and a noisy margin that depends on them."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, 40))
    X[:, 5:10] = rng.integers(0, 4, (ROW_COUNT, 5))
    X[:, 10:20] = rng.integers(0, 10, (ROW_COUNT, 1)) == np.arange(10)
    margin = X[:, 0] + np.sin(3 * X[:, 1]) + X[:, 2] * X[:, 3] + 0.3 * X[:, 5] + X[:, 12]
    margin += rng.normal(size=ROW_COUNT)
    if layout == "sparse":
        rare = sparse.random_array((ROW_COUNT, 300), density=0.02, rng=rng)
        return sparse.hstack([X[:, :4], rare], format="csr"), margin + 3 * rare.tocsr()[:, :30].sum(
            1
        )
    X[rng.random(ROW_COUNT) < 0.1, 1] = np.nan
    if layout == "dense":
        return X, margin
    frame = pd.DataFrame(X[:, :6]).add_prefix("x")
    for name, level_count in {"color": 3, "city": 40, "shop": 500}.items():
        codes = rng.integers(0, level_count, ROW_COUNT)
        frame[name] = [f"{name}{code}" for code in codes]
        margin += rng.normal(size=level_count)[codes]
    if layout == "dated":
        frame["date"] = pd.to_datetime(np.arange(ROW_COUNT), unit="h", origin="2024-01-01")
        margin += np.arange(ROW_COUNT) / 3000
    return frame, margin


def fit_estimator(task, layout="dense", fit_options=(), **params):
    X, margin = make_features(layout)
    rng = np.random.default_rng(1)
    regressor, classifier = qw.QuickwoodRegressor, qw.QuickwoodClassifier
    estimator_class, y = {
        "regression": (regressor, margin),
        "outlier": (regressor, np.append(margin[:-1], 1e12)),
        "positive": (regressor, np.exp(margin / 3)),
        "binary": (classifier, margin > 0.5),
        "multiclass": (classifier, np.digitize(margin, [-1, 0, 1, 2])),
        "ranking": (qw.QuickwoodRanker, np.digitize(margin, [1, 2, 3])),
        "adaboost_binary": (qw.AdaBoostClassifier, margin > 0.5),
        "adaboost_multiclass": (qw.AdaBoostClassifier, np.digitize(margin, [-1, 1])),
        "adaboost_regression": (qw.AdaBoostRegressor, margin),
    }[task]
    if not task.startswith("adaboost") and params.setdefault("preset", "lightgbm") != "auto":
        params.setdefault("n_estimators", 15)
    options = {"group": np.arange(ROW_COUNT) // 45} if task == "ranking" else {}
    if "weight" in fit_options:
        options["sample_weight"] = 10 ** rng.uniform(-6, 6, ROW_COUNT)
    if "offset" in fit_options:
        options["offset"] = rng.normal(size=ROW_COUNT)
    if "eval_set" in fit_options:
        options["eval_set"] = X[:500], rng.permuted(y[:500])
    if "init_model" in fit_options:
        options["init_model"] = estimator_class(**params).fit(X, y)
    model = estimator_class(**params).fit(X, y, **options)
    return model, model.predict_raw(X[:700])


def fit_click_model(**params):
    simulation = simulate(12_000)
    model = qw.ClickModel("click", **LOG_COLUMNS, **params)
    model.fit(simulation.log[:11_000], users=simulation.users, items=simulation.items)
    model.observe(simulation.log[11_000:11_500])
    ranked = model.rank("u1", k=5)["score"]
    return model, np.concatenate([model.predict(simulation.log[11_500:]), ranked])


def fit_recommender(**params):
    simulation = simulate(30_000)
    events = simulation.log.to_pandas().query("click == 1")
    model = qw.Recommender(**LOG_COLUMNS | params)
    model.fit(events, users=simulation.users, items=simulation.items)
    return model, model.recommend(["u1", "u2", "unknown"], k=5)["score"].to_numpy()


def compute_squared_error_gradients(y, margin):
    return margin - y, np.ones(len(y))


CONFIGURATIONS = {
    **{
        f"preset-{preset}-{task}-{layout}": partial(fit_estimator, task, layout, preset=preset)
        for preset in ("gbm", "xgboost", "lightgbm", "catboost", "random_forest")
        for task, layout in [
            ("regression", "dense"),
            ("binary", "frame"),
            ("multiclass", "dense"),
            ("binary", "sparse"),
        ]
    },
    **{
        f"auto-{task}-{layout}": partial(fit_estimator, task, layout, preset="auto")
        for task, layout in [
            ("regression", "dated"),
            ("binary", "frame"),
            ("multiclass", "frame"),
            ("binary", "sparse"),
            ("ranking", "dense"),
        ]
    },
    "auto-single-booster": partial(fit_estimator, "binary", "dated", preset="auto", effort=0.3),
    **{
        f"loss-{loss}": partial(fit_estimator, "positive", loss=loss)
        for loss in ("absolute_error", "huber", "poisson", "gamma", "tweedie")
    },
    "loss-quantiles": partial(fit_estimator, "regression", loss="quantile", quantile=[0.1, 0.9]),
    "loss-custom": partial(fit_estimator, "regression", loss=compute_squared_error_gradients),
    "loss-lambdarank": partial(fit_estimator, "ranking"),
    "loss-listwise": partial(fit_estimator, "ranking", loss="listwise"),
    **{
        f"sampling-{name}": partial(fit_estimator, "binary", sampling=name, subsample=0.3)
        for name in ("uniform", "bootstrap", "goss", "mvs")
    },
    "method-dart": partial(fit_estimator, "multiclass", boosting="dart", drop_rate=0.4),
    "method-ordered": partial(
        fit_estimator, "binary", "frame", preset="catboost", boosting="ordered"
    ),
    **{
        f"method-{task}": partial(fit_estimator, task, n_estimators=15)
        for task in ("adaboost_binary", "adaboost_multiclass", "adaboost_regression")
    },
    **{
        f"tree-{name}": partial(fit_estimator, "regression", **params)
        for name, params in {
            "many-leaves": {"max_leaves": 1000, "min_samples_leaf": 1},
            "column-sampling": {"colsample_bytree": 0.5, "colsample_bynode": 0.5},
            "random-thresholds": {"random_thresholds": True, "random_strength": 2.0},
            "regularized": {"reg_alpha": 5.0, "max_delta_step": 0.5, "min_split_gain": 3.0},
            "monotone": {"monotonic_cst": {0: 1, 1: -1}},
            "interactions": {"interaction_cst": [[0, 1], [2, 3]]},
            "few-bins": {"max_bins": 15},
        }.items()
    },
    "tree-vector-leaves": partial(fit_estimator, "multiclass", vector_leaves=True),
    "tree-newton-steps": partial(fit_estimator, "multiclass", newton_steps=3),
    "tree-outlier": partial(fit_estimator, "outlier", min_samples_leaf=1),
    **{
        f"fit-{option}": partial(fit_estimator, "binary", fit_options=[option])
        for option in ("weight", "offset", "init_model")
    },
    "fit-early-stopping": partial(
        fit_estimator, "regression", fit_options=["eval_set"], early_stopping_rounds=3
    ),
    "clicks-default": fit_click_model,
    "clicks-position": partial(fit_click_model, position="position", label_delay="1h"),
    "recommender-default": fit_recommender,
    "recommender-repeats": partial(fit_recommender, exclude_seen=False),
    "recommender-without-time": partial(fit_recommender, time=None),
}


def hash_record(record, header, blocks):
    """Hash the arrays of one record of a model file."""
    digest = hashlib.sha256()
    for _, value in sorted(record["fields"].items()):
        if isinstance(value, dict) and "array" in value:
            digest.update(json.dumps(header["arrays"][value["array"]]).encode())
            digest.update(blocks[value["array"]])
    return digest.hexdigest()[:16]


@pytest.mark.filterwarnings("ignore:.*ranker:UserWarning")
@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_fingerprint_is_unchanged(name, tmp_path, model_file_reader):
    fingerprints = json.loads(FINGERPRINTS_PATH.read_text())
    is_recording = "QUICKWOOD_RECORD_FINGERPRINTS" in os.environ
    if PLATFORM not in fingerprints and not is_recording:
        pytest.skip(f"no fingerprints are recorded for {PLATFORM}")

    model, predictions = CONFIGURATIONS[name]()
    model.save(tmp_path / "model.qw")
    header, blocks = model_file_reader(tmp_path / "model.qw")
    ensembles = [record for record in header["records"] if record["type"] == "trees"]
    actual = {
        "trees": "".join(hash_record(record, header, blocks) for record in ensembles),
        "predictions": hashlib.sha256(predictions.tobytes()).hexdigest()[:16],
    }
    if is_recording:
        fingerprints.setdefault(PLATFORM, {})[name] = actual
        FINGERPRINTS_PATH.write_text(json.dumps(fingerprints, indent=1, sort_keys=True) + "\n")
    assert actual == fingerprints[PLATFORM][name]
