"""What each step of the default recipe earns: test loss and CPU time without it, on real tables.

python benchmarks/ablation.py DATA [--tables NAME ...] [--max-rows 2000] [--seeds 1]
"""

import argparse
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from time import process_time
from unittest.mock import patch

import numpy as np
from accuracy import load_holdout_split, load_kernels
from libraries import predict_outputs
from measurement import compute_geometric_mean
from sample_data import read_manifest

import quickwood as qw
from quickwood.estimators.auto import ensemble, generated_features, portfolio, recipe

DEFAULT_TABLES = [
    "adult",
    "amazon_access",
    "bank",
    "california",
    "diamonds",
    "higgs_7k",
    "king_county",
    "magic",
    "telco_churn",
    "wine_quality",
]


def keep_baseline(*arguments):
    return arguments[-1]


def disable_features(*kinds):
    return patch.dict(generated_features.FEATURE_COUNTS, dict.fromkeys(kinds, 0))


def use_equal_weights(scorer, trials, max_count):
    return np.full(len(trials), 1 / len(trials))


# For each step, the patch that disables it.
ABLATIONS = {
    "portfolio": patch.object(portfolio, "_DEFAULT_MEMBER_COUNT", portfolio.BASIC_MEMBER_COUNT),
    "generated arithmetic": disable_features("arithmetic"),
    "group-by features": disable_features("group-by"),
    "category features": disable_features("indicators", "orders"),
    "random crosses": disable_features("crosses"),
    "Huber loss": patch.object(portfolio, "choose_huber_delta", lambda *_: None),
    "linear trees": patch.object(portfolio, "select_linear_features", lambda *_: ()),
    "fitted weights": patch.object(ensemble, "fit_blend_weights", use_equal_weights),
    "feature search": patch.object(recipe, "add_derived_features", keep_baseline),
    "more bins": patch.object(recipe, "choose_max_bins", keep_baseline),
    "copies of members": patch.object(ensemble, "_ROUND_BUDGET", 0),
}


def measure_fits(splits, seed_count, ablation=None, **params):
    """Return the test loss and the CPU seconds of a fit on each split with each seed."""
    results = []
    with ablation or nullcontext():
        for split in splits:
            model_class = qw.QuickwoodClassifier if split.class_count else qw.QuickwoodRegressor
            for seed in range(seed_count):
                start_time = process_time()
                model = model_class(n_jobs=1, random_state=seed, **params).fit(split.X, split.y)
                seconds = process_time() - start_time
                predictions = predict_outputs(model, split.X_test, split.class_count)
                results.append((split.compute_test_loss(predictions), seconds))
    return np.array(results)


def print_ratios(label, results, reference):
    loss_ratios, time_ratios = (results / reference).T
    print(
        f"{label:30} loss {compute_geometric_mean(loss_ratios) - 1:+7.2%}  "
        f"from {loss_ratios.min() - 1:+7.2%} to {loss_ratios.max() - 1:+7.2%}  "
        f"time {compute_geometric_mean(time_ratios):.2f}x",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--tables", nargs="*", default=DEFAULT_TABLES)
    parser.add_argument("--max-rows", type=int, default=2000, help="training rows per table")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--steps", nargs="*", choices=list(ABLATIONS), default=list(ABLATIONS))
    parser.add_argument("--efforts", type=float, nargs="*", default=[0.5, 4])
    arguments = parser.parse_args()

    entries, rows = read_manifest(arguments.data_directory), slice(arguments.max_rows)
    splits = [
        load_holdout_split(arguments.data_directory, entries[name]) for name in arguments.tables
    ]
    splits = [replace(split, X=split.X[rows], y=split.y[rows]) for split in splits]
    load_kernels()
    reference = measure_fits(splits, arguments.seeds)
    for step in arguments.steps:
        results = measure_fits(splits, arguments.seeds, ABLATIONS[step])
        print_ratios(f"without {step}", results, reference)
    for effort in arguments.efforts:
        results = measure_fits(splits, arguments.seeds, effort=effort)
        print_ratios(f"effort={effort:g}", results, reference)


if __name__ == "__main__":
    main()
