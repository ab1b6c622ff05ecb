"""Prediction from a DataFrame by Quickwood's and CatBoost's default models, on real tables.

python benchmarks/table_prediction.py DATA MODELS [--tables NAME ...] [--threads 2]
    [--catboost-rounds N]

A model that is not in the directory MODELS is fitted and saved there, so only the first run is
slow. Delete MODELS/*.qw after changing the default recipe. CatBoost's default is 1,000 rounds; with
fewer, it predicts faster, so the speedup is a lower bound.
"""

import argparse
from functools import partial
from pathlib import Path

import catboost
import numpy as np
from accuracy import load_holdout_split, preprocess_for_catboost
from libraries import THREAD_COUNT
from measurement import measure_best_time
from sample_data import list_default_tables, read_manifest

import quickwood as qw

LARGE_BATCH_ROWS = 100_000
MIN_SECONDS = 0.03  # of calls per measurement
REPETITION_COUNT = 5


def load_or_fit_quickwood(path, split, thread_count):
    model_class = qw.QuickwoodClassifier if split.class_count else qw.QuickwoodRegressor
    if not path.exists():
        model_class(n_jobs=thread_count).fit(split.X, split.y).save(path)
    return qw.load(path).set_params(n_jobs=thread_count)


def load_or_fit_catboost(path, split, text_columns, thread_count, round_count):
    model_class = catboost.CatBoostClassifier if split.class_count else catboost.CatBoostRegressor
    if not path.exists():
        model = model_class(
            round_count, thread_count=thread_count, verbose=0, allow_writing_files=False
        )
        model.fit(split.X, split.y, cat_features=text_columns).save_model(str(path))
    return model_class().load_model(str(path))


def list_batches(X):
    """Return the test rows `X`, `LARGE_BATCH_ROWS` rows drawn from them, and one row."""
    return [X, X.iloc[np.random.default_rng(0).integers(len(X), size=LARGE_BATCH_ROWS)], X[:1]]


def measure_table(name, split, arguments):
    """Return CatBoost's round count, and both libraries' seconds for each of `list_batches`."""
    directory, thread_count = arguments.model_directory, arguments.threads
    catboost_split, text_columns = preprocess_for_catboost(split)
    model = load_or_fit_quickwood(directory / f"{name}.qw", split, thread_count)
    baseline = load_or_fit_catboost(
        directory / f"{name}.cbm",
        catboost_split,
        text_columns,
        thread_count,
        arguments.catboost_rounds,
    )
    method = "predict_proba" if split.class_count else "predict"
    seconds = []
    for rows, baseline_rows in zip(
        list_batches(split.X_test), list_batches(catboost_split.X_test), strict=True
    ):
        predict = partial(getattr(model, method), rows)
        predict_baseline = partial(
            getattr(baseline, method), baseline_rows, thread_count=min(thread_count, len(rows))
        )
        if not seconds:
            predict()  # builds the predictor
        calls = predict, predict_baseline  # alternated, so that a change of load affects both
        durations = [
            [measure_best_time(call, MIN_SECONDS)[0] for call in calls]
            for _ in range(1 if len(rows) == LARGE_BATCH_ROWS else REPETITION_COUNT)
        ]
        seconds.append(np.min(durations, axis=0))
    return baseline.tree_count_, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("model_directory", type=Path)
    parser.add_argument("--tables", nargs="*")
    parser.add_argument("--threads", type=int, default=THREAD_COUNT)
    parser.add_argument("--catboost-rounds", type=int, help="for the models that are not yet saved")
    arguments = parser.parse_args()
    arguments.model_directory.mkdir(parents=True, exist_ok=True)
    manifest = read_manifest(arguments.data_directory)
    print("Quickwood's time, and its speedup over CatBoost\n")
    print(f"| Table | CatBoost rounds | Test rows | {LARGE_BATCH_ROWS:,} rows | One row |")
    print("|---|--:|--:|--:|--:|")
    for name in arguments.tables or list_default_tables(manifest):
        split = load_holdout_split(arguments.data_directory, manifest[name])
        round_count, seconds = measure_table(name, split, arguments)
        cells = [f"{1e3 * own:.3g} ms, {baseline / own:.2f}x" for own, baseline in seconds]
        print(f"| {name} | {round_count} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
