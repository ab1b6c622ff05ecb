"""Training on a Parquet directory that is large relative to memory. Run it under a memory limit:

systemd-run --scope -p MemoryMax=8G python benchmarks/large_log.py DIRECTORY quickwood

The directory has an impression log with the columns named below. The baselines get the raw
columns, read by pandas with text as categories.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import pyarrow.dataset
from libraries import THREAD_COUNT
from measurement import measure_time

import quickwood as qw
from quickwood.core.progress import use_progress_listener

TARGET_COLUMN = "click"
LOG_COLUMNS = {"time": "timestamp", "user": "user_id", "item": "ad_id", "position": "slot"}
IGNORED_COLUMNS = ["true_p"]


def fit_quickwood(log_directory):
    """Fit a `ClickModel`, printing the start time of each stage."""
    start_time = time.perf_counter()
    started_stages = set()

    def print_new_stage(stage, completed_count, total_count):
        if stage not in started_stages:
            started_stages.add(stage)
            print(f"{time.perf_counter() - start_time:7.1f} s  {stage}", flush=True)

    with use_progress_listener(print_new_stage):
        model = qw.ClickModel(TARGET_COLUMN, **LOG_COLUMNS, n_jobs=THREAD_COUNT)
        model.fit(qw.read_table(log_directory).drop(IGNORED_COLUMNS))


def read_data_frame(log_directory):
    """Return (X, y) as pandas objects, with the time column as integers."""
    dataset = pyarrow.dataset.dataset(log_directory)
    columns = [name for name in dataset.schema.names if name not in IGNORED_COLUMNS]
    X = dataset.to_table(columns=columns).to_pandas(strings_to_categorical=True, self_destruct=True)
    X[LOG_COLUMNS["time"]] = X[LOG_COLUMNS["time"]].astype("int64")
    return X, X.pop(TARGET_COLUMN)


def fit_lightgbm(log_directory):
    from lightgbm import LGBMClassifier

    LGBMClassifier(n_jobs=THREAD_COUNT, verbose=-1).fit(*read_data_frame(log_directory))


def fit_catboost(log_directory):
    from catboost import CatBoostClassifier

    X, y = read_data_frame(log_directory)
    model = CatBoostClassifier(thread_count=THREAD_COUNT, allow_writing_files=False)
    model.fit(X, y, cat_features=list(X.select_dtypes("category")))


def main():
    fit_functions = {"quickwood": fit_quickwood, "lightgbm": fit_lightgbm, "catboost": fit_catboost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log_directory", type=Path)
    parser.add_argument("library", choices=fit_functions)
    arguments = parser.parse_args()
    row_count = pyarrow.dataset.dataset(arguments.log_directory).count_rows()
    seconds, _ = measure_time(partial(fit_functions[arguments.library], arguments.log_directory))
    print(f"{row_count:,} rows in {seconds:.0f} s: {seconds / row_count * 1e6:.2f} µs per row")


if __name__ == "__main__":
    main()
