"""Prediction throughput and one-row latency, for trees of the same shape in each library.

python benchmarks/prediction.py
"""

from functools import partial

import numpy as np
from catboost import CatBoostClassifier
from libraries import create_lightgbm, create_quickwood, create_xgboost
from measurement import measure_best_time
from sample_data import generate_split

import quickwood as qw

THREAD_COUNT = 2
CLASS_COUNT = 2
MIN_SECONDS = 0.3  # of repetitions per measurement
LATENCY_ROW_COUNT = 300


def measure_batch_time(predict, X):
    """Return the seconds per row for the batch `X`, in the faster of the two memory orders."""
    seconds = min(
        measure_best_time(partial(predict, matrix), MIN_SECONDS)[0]
        for matrix in (X, np.asfortranarray(X))
    )
    return seconds / len(X)


def measure_latency(predict, X):
    """Return the seconds per one-row call. Distinct rows keep branch prediction realistic."""
    rows = list(X[:LATENCY_ROW_COUNT, None])
    return measure_best_time(lambda: [predict(row) for row in rows], MIN_SECONDS)[0] / len(rows)


def print_timings(description, predict_functions, X):
    """Print one table row for each of the named `predict_functions`."""
    for name, predict in predict_functions.items():
        nanoseconds = measure_batch_time(predict, X) * 1e9
        microseconds = measure_latency(predict, X) * 1e6
        print(
            f"| {description} | {name} | {nanoseconds:.0f} ns | {microseconds:.1f} µs |", flush=True
        )


def benchmark_leafwise_trees(column_count, leaf_count):
    """Compare with XGBoost and LightGBM."""
    data = generate_split(50_000, column_count, CLASS_COUNT)
    quickwood_model, xgboost_model, lightgbm_model = (
        create_model(CLASS_COUNT, leaf_count, THREAD_COUNT).fit(data.X, data.y)
        for create_model in (create_quickwood, create_xgboost, create_lightgbm)
    )
    lightgbm_booster = lightgbm_model.booster_
    predict_functions = {
        "Quickwood `predict_proba`": quickwood_model.predict_proba,
        "XGBoost `inplace_predict`": xgboost_model.get_booster().inplace_predict,
        "LightGBM `Booster.predict`": lambda X: lightgbm_booster.predict(
            X, num_threads=min(THREAD_COUNT, len(X))
        ),
    }
    description = f"100 of {leaf_count} leaves, {column_count} columns"
    print_timings(description, predict_functions, data.X_test)


def benchmark_symmetric_trees(tree_count):
    """Compare with CatBoost."""
    data = generate_split(20_000, 28, CLASS_COUNT)
    quickwood_model = qw.QuickwoodClassifier(
        preset="catboost", n_estimators=tree_count, n_jobs=THREAD_COUNT
    ).fit(data.X, data.y)
    catboost_model = CatBoostClassifier(
        tree_count, thread_count=THREAD_COUNT, verbose=0, allow_writing_files=False
    ).fit(data.X, data.y)
    predict_functions = {
        "Quickwood `predict_proba`": quickwood_model.predict_proba,
        "CatBoost `predict_proba`": lambda X: catboost_model.predict_proba(
            X, thread_count=min(THREAD_COUNT, len(X))
        ),
    }
    print_timings(f"{tree_count} symmetric, depth 6", predict_functions, data.X_test)


def main():
    print("| Trees | Call | Batch, per row | One row |\n|---|---|---|---|")
    benchmark_leafwise_trees(column_count=28, leaf_count=63)
    benchmark_leafwise_trees(column_count=100, leaf_count=255)
    benchmark_symmetric_trees(tree_count=100)
    benchmark_symmetric_trees(tree_count=1000)


if __name__ == "__main__":
    main()
