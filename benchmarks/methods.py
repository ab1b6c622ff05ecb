"""Each method against its reference implementation, at default parameters, on real tables.

python benchmarks/methods.py DATA [--methods NAME ...] [--tables NAME ...] [--skip-baselines]
"""

import argparse
from functools import partial
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import xgboost
from libraries import THREAD_COUNT, predict_outputs
from measurement import compute_geometric_mean, measure_best_time
from sample_data import list_default_tables, load_split, read_manifest, to_numeric_split
from sklearn import ensemble

import quickwood as qw

ERROR_RATE_METHODS = ("adaboost", "random_forest")  # scored by error rate instead of log loss
SCIKIT_LEARN_PREFIXES = {
    "adaboost": "AdaBoost",
    "gbm": "GradientBoosting",
    "random_forest": "RandomForest",
}
METHODS = (*SCIKIT_LEARN_PREFIXES, "xgboost", "lightgbm", "catboost")
MISSING_VALUE_SENTINEL = -1e9


def get_class_suffix(split):
    return "Classifier" if split.class_count else "Regressor"


def create_quickwood_model(method, split):
    suffix = get_class_suffix(split)
    if method == "adaboost":
        return getattr(qw, f"AdaBoost{suffix}")(n_jobs=THREAD_COUNT)
    return getattr(qw, f"Quickwood{suffix}")(preset=method, n_jobs=THREAD_COUNT)


def create_reference_model(method, split):
    """Return the estimator of the library that defines `method`."""
    suffix = get_class_suffix(split)
    if method == "catboost":
        return getattr(catboost, f"CatBoost{suffix}")(
            cat_features=list(split.X.select_dtypes("category")),
            thread_count=THREAD_COUNT,
            verbose=0,
            allow_writing_files=False,
        )
    if method == "lightgbm":
        return getattr(lightgbm, f"LGBM{suffix}")(n_jobs=THREAD_COUNT, verbose=-1)
    if method == "xgboost":
        return getattr(xgboost, f"XGB{suffix}")(n_jobs=THREAD_COUNT, enable_categorical=True)
    params = {"n_jobs": THREAD_COUNT} if method == "random_forest" else {}
    return getattr(ensemble, SCIKIT_LEARN_PREFIXES[method] + suffix)(random_state=0, **params)


def measure_method(method, split):
    """Return (fit seconds, test loss) of Quickwood and of the reference implementation."""
    if method in SCIKIT_LEARN_PREFIXES:
        # These estimators accept neither categories nor NaN, so both libraries get plain numbers.
        split = to_numeric_split(split)
        split.X = np.nan_to_num(split.X, nan=MISSING_VALUE_SENTINEL)
        split.X_test = np.nan_to_num(split.X_test, nan=MISSING_VALUE_SENTINEL)
    # A one-round fit loads the kernels.
    create_quickwood_model(method, split).set_params(n_estimators=1).fit(split.X, split.y)
    results = []
    for model in (create_quickwood_model(method, split), create_reference_model(method, split)):
        seconds, _ = measure_best_time(partial(model.fit, split.X, split.y), min_seconds=0.2)
        predictions = predict_outputs(model, split.X_test, split.class_count)
        if split.class_count and method in ERROR_RATE_METHODS:
            loss = np.mean(predictions.argmax(axis=1) != split.y_test)
        else:
            loss = split.compute_test_loss(predictions)
        results.append((seconds, loss))
    return results


def compare_with_reference(method, data_directory, table_names):
    """Print the loss ratio and speedup of `method` on each table, and their averages."""
    speedups, loss_ratios = [], []
    for name in table_names:
        results = measure_method(method, load_split(data_directory, name))
        (seconds, loss), (reference_seconds, reference_loss) = results
        speedups.append(reference_seconds / seconds)
        loss_ratios.append(loss / reference_loss)
        print(
            f"{method:14}{name:16}loss {loss:<9.5g} (ratio {loss_ratios[-1]:.3f})"
            f"{seconds:8.3f} s (speedup {speedups[-1]:.1f}x)",
            flush=True,
        )
    print(
        f"{method}: median loss ratio {np.median(loss_ratios):.4f}, "
        f"speedup {compute_geometric_mean(speedups):.1f}x"
    )


def compare_quickwood_methods(data_directory, table_names):
    """Print the test loss and fit seconds of every Quickwood method, on the same raw columns."""
    print("| Table |", " | ".join(METHODS), "|")
    for name in table_names:
        split = load_split(data_directory, name)
        cells = []
        for method in METHODS:
            model = create_quickwood_model(method, split)
            seconds, _ = measure_best_time(partial(model.fit, split.X, split.y), min_seconds=0.1)
            loss = split.compute_test_loss(predict_outputs(model, split.X_test, split.class_count))
            cells.append(f"{loss:.4g} ({seconds:.2f})")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--methods", nargs="*", default=METHODS, choices=METHODS)
    parser.add_argument("--tables", nargs="*")
    parser.add_argument(
        "--skip-baselines", action="store_true", help="compare only Quickwood's methods"
    )
    arguments = parser.parse_args()
    table_names = arguments.tables or list_default_tables(read_manifest(arguments.data_directory))
    if arguments.skip_baselines:
        compare_quickwood_methods(arguments.data_directory, table_names)
        return
    for method in arguments.methods:
        compare_with_reference(method, arguments.data_directory, table_names)


if __name__ == "__main__":
    main()
