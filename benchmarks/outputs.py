"""Several outputs: Quickwood against XGBoost and CatBoost, with the loss beside the fit time.

python benchmarks/outputs.py DATA [--full] [--simulated-rows N] [--models TEXT ...] [--tables ...]

DATA is a directory whose manifest.json lists tables with the task "multioutput" or "multilabel".
A random quarter of each is scored. A simulated table follows. The loss is the mean over the outputs
of the log loss, or of the squared error divided by the output's variance.

XGBoost runs at its defaults, with each `multi_strategy`. "stopped" has depth 4 and learning rate
0.1, and stops early on a fifth of the training rows. CatBoost uses MultiRMSE or MultiLogloss. Its
default of 1,000 rounds takes minutes, so without `--full` it gets 100 at learning rate 0.15.

The last column is a peer's time divided by that of the fastest Quickwood model with no higher loss.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import catboost
import numpy as np
import pandas as pd
import xgboost
from libraries import THREAD_COUNT

import quickwood as qw

EFFORTS = (0.2, 0.5, None)
STRATEGIES = ("one_output_per_tree", "multi_output_tree")
STOPPED_PARAMS = {
    "max_depth": 4,
    "learning_rate": 0.1,
    "n_estimators": 1000,
    "early_stopping_rounds": 20,
}
SHORT_CATBOOST_PARAMS = {"iterations": 100, "learning_rate": 0.15}
WARM_UP_ROW_COUNT = 600


def fit_quickwood(X, Y, is_multilabel, effort):
    model_class = qw.QuickwoodClassifier if is_multilabel else qw.QuickwoodRegressor
    return model_class(effort=effort, n_jobs=THREAD_COUNT).fit(X, Y)


def fit_xgboost(X, Y, is_multilabel, strategy, stops_early):
    model_class = xgboost.XGBClassifier if is_multilabel else xgboost.XGBRegressor
    model = model_class(multi_strategy=strategy, n_jobs=THREAD_COUNT)
    if not stops_early:
        return model.fit(X, Y)
    count = len(X) // 5
    model.set_params(**STOPPED_PARAMS)
    return model.fit(X[count:], Y[count:], eval_set=[(X[:count], Y[:count])], verbose=False)


def fit_catboost(X, Y, is_multilabel, params):
    model_class = catboost.CatBoostClassifier if is_multilabel else catboost.CatBoostRegressor
    return model_class(
        loss_function="MultiLogloss" if is_multilabel else "MultiRMSE",
        thread_count=THREAD_COUNT,
        verbose=False,
        allow_writing_files=False,
        **params,
    ).fit(X, Y)


def list_models(is_full, is_large):
    """Return the fit function of each model by name, with Quickwood's first."""
    models = {
        "Quickwood" + (f", effort={effort}" if effort else ""): partial(
            fit_quickwood, effort=effort
        )
        for effort in EFFORTS
        if effort != 0.5 or not is_large
    }
    for strategy in STRATEGIES:
        fit = partial(fit_xgboost, strategy=strategy)
        models[f"XGBoost, {strategy}"] = partial(fit, stops_early=False)
        if is_full or not is_large:
            models[f"XGBoost, {strategy}, stopped"] = partial(fit, stops_early=True)
    if is_full:
        return models | {"CatBoost": partial(fit_catboost, params={})}
    return models | {"CatBoost, 100 rounds": partial(fit_catboost, params=SHORT_CATBOOST_PARAMS)}


def simulate_table(row_count):
    """Return 20 features and 8 targets, which mix 4 nonlinear factors and add unequal noise."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 20))
    factors = np.sin(2 * X[:, :4]) + X[:, 4:8] * (X[:, 8:12] > 0)
    noise = rng.normal(size=(row_count, 8)) * np.linspace(0.5, 3, 8)
    return X, factors @ rng.normal(size=(4, 8)) + noise


def read_tables(directory):
    for entry in json.loads((directory / "manifest.json").read_text()):
        if entry.get("task") in ("multioutput", "multilabel"):
            table = pd.read_parquet(directory / entry["file"])
            X, Y = table.drop(columns=entry["target"]), table[entry["target"]]
            yield entry["name"], X.to_numpy(float), Y.to_numpy(float), entry["task"] == "multilabel"


def compute_loss(model, X, Y, is_multilabel):
    if not is_multilabel:
        return (np.square(Y - model.predict(X)).mean(axis=0) / Y.var(axis=0)).mean()
    probabilities = model.predict_proba(X).astype(np.float64)
    return -np.log(np.where(Y > 0, probabilities, 1 - probabilities).clip(1e-15)).mean()


def compare_models(models, X, Y, is_multilabel):
    test_rows, train_rows = np.split(np.random.default_rng(0).permutation(len(X)), [len(X) // 4])
    train_X, train_Y = X[train_rows], Y[train_rows]
    if any(name.startswith("Quickwood") for name in models):  # loads the compiled code
        fit_quickwood(train_X[:WARM_UP_ROW_COUNT], train_Y[:WARM_UP_ROW_COUNT], is_multilabel, None)
    own_results = []
    for name, fit in models.items():
        start_time = time.perf_counter()
        model = fit(train_X, train_Y, is_multilabel)
        seconds = time.perf_counter() - start_time
        loss = compute_loss(model, X[test_rows], Y[test_rows], is_multilabel)
        note = ""
        if name.startswith("Quickwood"):
            own_results.append((loss, seconds))
        elif times := [own_seconds for own_loss, own_seconds in own_results if own_loss <= loss]:
            note = f"{seconds / min(times):.1f}x"
        print(f"  {name:40}{loss:8.4f}{seconds:8.2f} s{note:>8}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--simulated-rows", type=int, default=100_000)
    parser.add_argument("--models", nargs="+", default=[""], help="parts of the names to run")
    parser.add_argument("--tables", nargs="+", help="the names of the tables to run")
    arguments = parser.parse_args()
    simulated_table = ("simulated", *simulate_table(arguments.simulated_rows), False)
    for name, X, Y, is_multilabel in (*read_tables(arguments.data), simulated_table):
        if arguments.tables and name not in arguments.tables:
            continue
        print(f"{name}: {len(X):,} rows, {X.shape[1]} features, {Y.shape[1]} outputs")
        models = {
            model_name: fit
            for model_name, fit in list_models(arguments.full, name == "simulated").items()
            if any(text in model_name for text in arguments.models)
        }
        compare_models(models, X, Y, is_multilabel)


if __name__ == "__main__":
    main()
