"""How long `fit` takes with `time_limit`, at an effort that would exceed the limit.

python benchmarks/time_limit.py DATA [--tables NAME ...] [--limits SECONDS ...] [--threads 2]
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

from accuracy import load_holdout_split
from libraries import THREAD_COUNT, predict_outputs
from measurement import measure_time
from sample_data import read_manifest

import quickwood as qw

TABLES = ["california", "adult", "letter", "nycflights13", "covertype", "completejourney"]
EFFORT = 20
WARM_UP_ROW_COUNT = 1500


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--tables", nargs="*", default=TABLES)
    parser.add_argument("--limits", nargs="*", type=float, default=[5])
    parser.add_argument("--threads", type=int, default=THREAD_COUNT)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "time_limit")
    manifest = read_manifest(arguments.data_directory)
    print("| Table | Limit | Fit | Ratio | Test loss |\n|---|--:|--:|--:|--:|")
    for name in arguments.tables:
        split = load_holdout_split(arguments.data_directory, manifest[name])
        model_class = qw.QuickwoodClassifier if split.class_count else qw.QuickwoodRegressor
        rows = slice(None, None, max(1, len(split.y) // WARM_UP_ROW_COUNT))
        model_class(n_jobs=arguments.threads).fit(split.X[rows], split.y[rows])  # loads the kernels
        for limit in arguments.limits:
            model = model_class(effort=EFFORT, time_limit=limit, n_jobs=arguments.threads)
            seconds, _ = measure_time(partial(model.fit, split.X, split.y))
            predictions = predict_outputs(model, split.X_test, split.class_count)
            print(
                f"| {name} | {limit:g} s | {seconds:.2f} s | {seconds / limit:.2f} "
                f"| {split.compute_test_loss(predictions):.5g} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
