"""TreeSHAP time against XGBoost and LightGBM, for trees of the same shape.

LightGBM has no interaction values.

python benchmarks/explaining.py
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import xgboost
from libraries import create_lightgbm, create_quickwood, create_xgboost
from measurement import measure_best_time
from sample_data import generate_split

THREAD_COUNT = 2
BATCH_ROW_COUNT = 1000
INTERACTION_ROW_COUNT = 256
MIN_SECONDS = 0.3  # of repetitions per measurement
# (column_count, class_count, leaf_count). A class_count of 0 means regression.
CONFIGS = ((10, 0, 8), (28, 2, 31), (20, 5, 63), (100, 2, 255))


class BenchmarkExplainer(NamedTuple):
    """One library's SHAP functions, and the size of the trees that it explains."""

    compute_shap_values: Callable[[np.ndarray], np.ndarray]
    mean_leaf_count: float
    compute_interaction_values: Callable[[np.ndarray], np.ndarray] | None = None


def fit_explainers(data, class_count, leaf_count):
    """Train Quickwood, XGBoost and LightGBM on `data`, and return their explainers in order."""
    quickwood_model, xgboost_model, lightgbm_model = (
        create_model(class_count, leaf_count, THREAD_COUNT).fit(data.X, data.y)
        for create_model in (create_quickwood, create_xgboost, create_lightgbm)
    )
    for row_count in (1, BATCH_ROW_COUNT):  # builds the explainer and compiles both kernels
        quickwood_model.shap_values(data.X_test[:row_count])
    quickwood_model.shap_interaction_values(data.X_test[:1])
    xgboost_booster = xgboost_model.get_booster()
    lightgbm_booster = lightgbm_model.booster_
    return [
        BenchmarkExplainer(
            quickwood_model.shap_values,
            quickwood_model.model_.booster.trees.split_counts.mean() + 1,
            quickwood_model.shap_interaction_values,
        ),
        BenchmarkExplainer(
            lambda X: xgboost_booster.predict(xgboost.DMatrix(X, nthread=1), pred_contribs=True),
            np.mean([tree.count("leaf") for tree in xgboost_booster.get_dump()]),
            lambda X: xgboost_booster.predict(
                xgboost.DMatrix(X, nthread=1), pred_interactions=True
            ),
        ),
        BenchmarkExplainer(
            lambda X: lightgbm_booster.predict(
                X, pred_contrib=True, num_threads=min(THREAD_COUNT, len(X))
            ),
            np.mean([tree["num_leaves"] for tree in lightgbm_booster.dump_model()["tree_info"]]),
        ),
    ]


def benchmark_config(column_count, class_count, leaf_count):
    """Print table rows for SHAP and interaction values, of a batch and of a single row."""
    data = generate_split(20_000, column_count, class_count)
    explainers = fit_explainers(data, class_count, leaf_count)
    tree_count = 100 * (class_count if class_count > 2 else 1)
    description = f"{tree_count} of {leaf_count} leaves, {column_count} columns"
    mean_leaf_counts = ", ".join(f"{explainer.mean_leaf_count:.0f}" for explainer in explainers)
    shap_functions, _, interaction_functions = zip(*explainers, strict=True)
    for name, functions, row_count in (
        ("SHAP", shap_functions, BATCH_ROW_COUNT),
        ("SHAP", shap_functions, 1),
        ("Interaction", interaction_functions, INTERACTION_ROW_COUNT),
        ("Interaction", interaction_functions, 1),
    ):
        durations = [
            measure_best_time(partial(function, data.X_test[:row_count]), MIN_SECONDS)[0]
            for function in filter(None, functions)
        ]
        timings = [f"{seconds * 1e3:,.2f} ms" for seconds in durations]
        timings += ["-"] * (len(functions) - len(durations))
        speedup = f"{min(durations[1:]) / durations[0]:.1f}"
        cells = [name, description, mean_leaf_counts, f"{row_count:,}", *timings, speedup]
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    print("| Values | Trees | Mean leaves | Rows | Quickwood | XGBoost | LightGBM | Speedup |")
    print("|---" * 8 + "|")
    for config in CONFIGS:
        benchmark_config(*config)


if __name__ == "__main__":
    main()
