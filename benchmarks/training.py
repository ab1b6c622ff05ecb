"""Training time from an array to a model, against the fastest baseline with equal parameters.

python benchmarks/training.py DATA_DIRECTORY [--threads 2] [--shapes TEXT ...] [--exclude TEXT ...]
"""

import argparse
from pathlib import Path

import numpy as np
from libraries import BASELINE_FACTORIES, THREAD_COUNT, create_quickwood, predict_outputs
from measurement import compute_geometric_mean, measure_best_time
from shapes import HELD_OUT_SHAPES, TUNING_SHAPES


def measure_fit(model, split):
    """Return the best fit time in seconds, and the test loss."""
    seconds, _ = measure_best_time(lambda: model.fit(split.X, split.y), min_seconds=0.5)
    return seconds, split.compute_test_loss(predict_outputs(model, split.X_test, split.class_count))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--threads", type=int, default=THREAD_COUNT)
    parser.add_argument("--shapes", nargs="*", default=[""], help="substrings of table names")
    parser.add_argument("--exclude", nargs="*", default=[], help="substrings of table names")
    arguments = parser.parse_args()

    print("| Table | Leaves | Quickwood | Fastest baseline | Speedup | Loss / LightGBM's |")
    print("|---|---|---|---|---|---|")
    speedups, loss_ratios = [], []
    for shape in TUNING_SHAPES + HELD_OUT_SHAPES:
        name, leaf_count = shape.name, shape.leaf_count
        is_selected = any(substring in name for substring in arguments.shapes)
        if not is_selected or any(substring in name for substring in arguments.exclude):
            continue
        split = shape.create_split(arguments.data_directory)
        model_arguments = split.class_count, leaf_count, arguments.threads
        create_quickwood(*model_arguments, n_estimators=1).fit(split.X, split.y)  # loads kernels
        seconds, loss = measure_fit(create_quickwood(*model_arguments), split)
        baseline_seconds, baseline_losses = {}, {}
        for library, create_model in BASELINE_FACTORIES.items():
            baseline = create_model(*model_arguments)
            baseline_seconds[library], baseline_losses[library] = measure_fit(baseline, split)
        fastest = min(baseline_seconds, key=baseline_seconds.get)
        speedups.append(baseline_seconds[fastest] / seconds)
        loss_ratios.append(loss / baseline_losses["LightGBM"])
        print(
            f"| {name} | {leaf_count} | {seconds:.3g} s "
            f"| {baseline_seconds[fastest]:.3g} s ({fastest}) "
            f"| {speedups[-1]:.1f}x | {loss_ratios[-1]:.4f} |",
            flush=True,
        )
    print(f"| Mean | | | | {compute_geometric_mean(speedups):.1f}x | {np.mean(loss_ratios):.4f} |")


if __name__ == "__main__":
    main()
