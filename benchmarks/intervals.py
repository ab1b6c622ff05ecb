"""Coverage and width of `predict_interval`, against conformalized LightGBM quantiles (CQR).

python benchmarks/intervals.py DATA [--tables NAME ...] [--quantile-loss]

CQR trains a default LightGBM model for each bound on 80% of the training rows, and calibrates on
the rest. Its time is that of one coverage. `--quantile-loss` measures the pairs of predictions of
`loss="quantile"` instead of `predict_interval`.
"""

import argparse
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
from accuracy import load_holdout_split, preprocess_for_catboost
from libraries import THREAD_COUNT
from measurement import compute_geometric_mean, measure_time
from sample_data import read_manifest

import quickwood as qw

COVERAGES = (0.5, 0.8, 0.9, 0.95)
CQR_TRAINING_FRACTION = 0.8


def get_tail_levels(coverage):
    return (1 - coverage) / 2, (1 + coverage) / 2


def preprocess_for_lightgbm(split):
    """Return `split` with timestamps as numbers, and text as categories."""
    split, text_columns = preprocess_for_catboost(split)
    dtypes = dict.fromkeys(text_columns, "category")
    return replace(split, X=split.X.astype(dtypes), X_test=split.X_test.astype(dtypes))


def predict_cqr_bounds(split, coverage, thread_count):
    """Return the intervals of Romano, Patterson and Candès (2019) for the test rows."""
    count = int(CQR_TRAINING_FRACTION * len(split.y))
    models = [
        lightgbm.LGBMRegressor(objective="quantile", alpha=level, n_jobs=thread_count, verbose=-1)
        for level in get_tail_levels(coverage)
    ]
    for model in models:
        model.fit(split.X[:count], split.y[:count])
    lower, upper = (model.predict(split.X[count:]) for model in models)
    scores = np.sort(np.maximum(lower - split.y[count:], split.y[count:] - upper))
    margin = scores[math.ceil(coverage * (len(scores) + 1)) - 1]
    lower, upper = (model.predict(split.X_test) for model in models)
    return np.column_stack([lower - margin, upper + margin])


def predict_quickwood_bounds(split, uses_quantile_loss, thread_count):
    """Return the intervals of each coverage, and the model's `timings_`."""
    model = qw.QuickwoodRegressor(n_jobs=thread_count)
    if not uses_quantile_loss:
        model.fit(split.X, split.y)
        return [model.predict_interval(split.X_test, item) for item in COVERAGES], model.timings_
    levels = sorted(level for coverage in COVERAGES for level in get_tail_levels(coverage))
    model.set_params(loss="quantile", quantile=levels).fit(split.X, split.y)
    quantiles = model.predict(split.X_test)
    indices = [list(map(levels.index, get_tail_levels(coverage))) for coverage in COVERAGES]
    return [quantiles[:, pair] for pair in indices], model.timings_


def evaluate_bounds(bounds, y, coverage):
    """Return the observed coverage, the mean width and the mean interval (Winkler) score."""
    lower, upper = bounds.T
    widths = np.maximum(upper - lower, 0)
    excess = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
    return np.mean(excess == 0), widths.mean(), np.mean(widths + 2 * excess / (1 - coverage))


def format_cells(values):
    return " ".join(f"{value:.3f}" for value in values)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--tables", nargs="*")
    parser.add_argument("--quantile-loss", action="store_true")
    parser.add_argument("--n-jobs", type=int, default=THREAD_COUNT)
    arguments = parser.parse_args()
    manifest = read_manifest(arguments.data_directory)
    names = [name for name, entry in manifest.items() if entry["task"] == "regression"]
    print(f"Each cell lists the coverages {COVERAGES}. Ratios are Quickwood's over CQR's.")
    print("| Table | Coverage | CQR's | Width ratio | Score ratio | Fit | Calibration | CQR |")
    print("|---" * 8 + "|")
    results = []
    for name in arguments.tables or names:
        split = load_holdout_split(arguments.data_directory, manifest[name])
        all_bounds, timings = predict_quickwood_bounds(
            split, arguments.quantile_loss, arguments.n_jobs
        )
        columns, cqr_split = [], preprocess_for_lightgbm(split)
        for coverage, bounds in zip(COVERAGES, all_bounds, strict=True):
            cqr_seconds, cqr_bounds = measure_time(
                partial(predict_cqr_bounds, cqr_split, coverage, arguments.n_jobs)
            )
            own, cqr = (
                evaluate_bounds(item, split.y_test, coverage) for item in (bounds, cqr_bounds)
            )
            columns.append((own[0], cqr[0], own[1] / cqr[1], own[2] / cqr[2]))
        results.append(np.transpose(columns))
        seconds = (timings["total"], timings["calibrate"], cqr_seconds)
        cells = [name, *map(format_cells, results[-1]), *(f"{item:.2f} s" for item in seconds)]
        print(f"| {' | '.join(cells)} |", flush=True)
    coverages, ratios = np.split(np.moveaxis(results, 0, -1), 2)
    means = [*coverages.mean(axis=-1), *np.apply_along_axis(compute_geometric_mean, -1, ratios)]
    print(f"| Mean | {' | '.join(map(format_cells, means))} | | | |")


if __name__ == "__main__":
    main()
