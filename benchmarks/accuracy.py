"""Quickwood's defaults against CatBoost's on real tables: loss, file size, fit and predict time.

python benchmarks/accuracy.py DATA [--tables NAME ...] [--skip-baselines] [--set NAME=VALUE ...]
"""

import argparse
import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from libraries import THREAD_COUNT, predict_outputs
from measurement import compute_geometric_mean, measure_best_time, measure_time
from sample_data import TrainTestSplit, list_default_tables, read_manifest

import quickwood as qw


class ModelMeasurements(NamedTuple):
    loss: float
    fit_seconds: float
    file_megabytes: float
    predict_seconds: float


def load_holdout_split(data_directory, entry):
    """Hold out 20% of a manifest `entry`: a log's latest rows, or otherwise a seeded sample.

    A log's training rows end one label horizon before its test rows.
    """
    X = pd.read_parquet(data_directory / entry["file"])
    for role in ("user", "item"):
        if side_file := entry.get(f"{role}s_file"):
            X = X.merge(pd.read_parquet(data_directory / side_file), how="left", on=entry[role])
    y = X.pop(entry["target"]).to_numpy()
    class_count = 0
    if entry["task"] != "regression":
        classes, y = np.unique(y, return_inverse=True)
        class_count = len(classes)
    X = X.drop(columns="title", errors="ignore")
    training_row_count = int(0.8 * len(X))
    if entry["kind"] == "log" and entry["time"]:
        times = X[entry["time"]].to_numpy()
        split_time = np.sort(times)[training_row_count]
        horizon = np.timedelta64(entry.get("label_horizon_days", 0), "D")
        train = np.flatnonzero(times + horizon < split_time)
        test = np.flatnonzero(times >= split_time)
    else:
        train, test = np.split(np.random.default_rng(0).permutation(len(X)), [training_row_count])
    return TrainTestSplit(X.iloc[train], y[train], X.iloc[test], y[test], class_count)


def preprocess_for_catboost(split):
    """Return `split` without timestamps or missing categories, and its text columns.

    CatBoost accepts neither. This step is not included in its time.
    """
    X = pd.concat([split.X, split.X_test])
    for name in X.select_dtypes("datetime"):
        X[name] = (X[name] - X[name].min()).dt.total_seconds()
    text_columns = [name for name in X if pd.api.types.is_string_dtype(X[name].dtype)]
    X[text_columns] = X[text_columns].fillna("(missing)")
    return replace(split, X=X[: len(split.y)], X_test=X[len(split.y) :]), text_columns


def measure_model(model, save_model, split):
    """Fit `model` on `split`, predict its test rows, and save it with `save_model(path)`."""
    fit_seconds, _ = measure_time(partial(model.fit, split.X, split.y))
    predict_seconds, predictions = measure_best_time(
        partial(predict_outputs, model, split.X_test, split.class_count), min_seconds=0.25
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model"
        save_model(str(path))
        file_megabytes = path.stat().st_size / 1e6
    loss = split.compute_test_loss(predictions)
    return ModelMeasurements(loss, fit_seconds, file_megabytes, predict_seconds)


def measure_quickwood(split, params):
    model_class = qw.QuickwoodClassifier if split.class_count else qw.QuickwoodRegressor
    model = model_class(n_jobs=THREAD_COUNT, **params)
    return measure_model(model, model.save, split)


def measure_catboost(split):
    import catboost

    split, text_columns = preprocess_for_catboost(split)
    model_class = catboost.CatBoostClassifier if split.class_count else catboost.CatBoostRegressor
    model = model_class(
        cat_features=text_columns, thread_count=THREAD_COUNT, verbose=0, allow_writing_files=False
    )
    return measure_model(model, model.save_model, split)


def load_kernels():
    """Run a small fit of each task, so that loading compiled code is not timed."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(1000, 2))).assign(id=rng.integers(0, 50, 1000).astype(str))
    for class_count in (0, 2, 3):
        y = rng.integers(0, class_count or 9, 1000)
        measure_quickwood(TrainTestSplit(X, y, X, y, class_count), {})


def print_measurements(table_name, library, measurements):
    loss, fit_seconds, file_megabytes, predict_seconds = measurements
    print(
        f"{table_name:16}{library:10} loss {loss:<10.6g} fit {fit_seconds:6.2f} s  "
        f"{file_megabytes:7.2f} MB  predict {1000 * predict_seconds:7.1f} ms",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--tables", nargs="*")
    parser.add_argument("--skip-baselines", action="store_true", help="skip CatBoost")
    parser.add_argument("--set", nargs="*", default=[], help="Quickwood parameters, as NAME=JSON")
    arguments = parser.parse_args()
    assignments = (assignment.split("=") for assignment in arguments.set)
    params = {name: json.loads(value) for name, value in assignments}
    manifest = read_manifest(arguments.data_directory)
    load_kernels()
    ratios = []
    for name in arguments.tables or list_default_tables(manifest):
        split = load_holdout_split(arguments.data_directory, manifest[name])
        quickwood_measurements = measure_quickwood(split, params)
        print_measurements(name, "Quickwood", quickwood_measurements)
        if not arguments.skip_baselines:
            catboost_measurements = measure_catboost(split)
            print_measurements(name, "CatBoost", catboost_measurements)
            ratios.append(np.divide(quickwood_measurements, catboost_measurements))
    if ratios:
        loss_ratios, fit_ratios, _, predict_ratios = np.transpose(ratios)
        print(
            f"lower loss on {(loss_ratios < 1).sum()} of {len(loss_ratios)} tables, "
            f"median ratio {np.median(loss_ratios):.4f}; "
            f"fit speedup {compute_geometric_mean(1 / fit_ratios):.1f}x, "
            f"predict speedup {compute_geometric_mean(1 / predict_ratios):.2f}x"
        )


if __name__ == "__main__":
    main()
