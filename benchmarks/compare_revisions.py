"""Training, prediction and compile time of this checkout, relative to another revision's.

    git worktree add ../baseline REVISION
    python benchmarks/compare_revisions.py ../baseline

Each revision runs in its own long-lived process, and the two alternate, so that a change in the
machine's speed affects both. A ratio below 1 means that this checkout is faster.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np

# Name -> (row count, column count, class count or 0 for regression, parameters)
TABLE_CASES = {
    "6,000 x 17, binary": (6000, 17, 2, {"preset": "lightgbm"}),
    "250,000 x 45, 127 leaves": (250_000, 45, 0, {"preset": "lightgbm", "max_leaves": 127}),
    "700,000 x 11, binary": (700_000, 11, 2, {"preset": "lightgbm"}),
    "40,000 x 23, 5 classes": (40_000, 23, 5, {"preset": "xgboost"}),
    "15,000 x 330, symmetric": (15_000, 330, 2, {"preset": "catboost", "n_estimators": 100}),
    "20,000 x 20, defaults": (20_000, 20, 2, {}),
}
LOG_CASES = ("click model", "recommender")
OPERATIONS = ("fit", "predict", "predict one row")
ONE_ROW_CALL_COUNT = 200


def prepare_table_case(name):
    import quickwood as qw

    row_count, column_count, class_count, params = TABLE_CASES[name]
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count)).astype(np.float32)
    y = X[:, 0] + X[:, 1] * X[:, 2] + np.sin(X[:, 3:9]).sum(axis=1) + rng.normal(size=row_count)
    if class_count:
        y = np.digitize(y, np.quantile(y, np.arange(1, class_count) / class_count))
    model = (qw.QuickwoodClassifier if class_count else qw.QuickwoodRegressor)(**params)
    return partial(model.fit, X, y), partial(model.predict, X), partial(model.predict, X[:1])


def prepare_log_case(name):
    import quickwood as qw
    from quickwood.simulation import simulate

    log, roles = simulate(300_000).log, {"time": "timestamp", "user": "user_id", "item": "item_id"}
    if name == "click model":
        model, test_log = qw.ClickModel("click", **roles), log[250_000:]
        fit = partial(model.fit, log[:250_000])
        return (
            fit,
            partial(model.predict, test_log),
            partial(model.predict, test_log[:1].to_pylist()),
        )
    model, users = qw.Recommender(**roles), [f"u{number}" for number in range(1, 1000)]
    fit = partial(model.fit, log.filter(log["click"].to_numpy() == 1))
    return fit, partial(model.recommend, users), partial(model.recommend, users[:1])


@cache
def prepare_case(name):
    """Return the case's function for each of OPERATIONS."""
    functions = prepare_log_case(name) if name in LOG_CASES else prepare_table_case(name)
    return dict(zip(OPERATIONS, functions, strict=True))


def time_operation(name, operation):
    function = prepare_case(name)[operation]
    start_time = time.perf_counter()
    for _ in range(ONE_ROW_CALL_COUNT if operation == "predict one row" else 1):
        function()
    return time.perf_counter() - start_time


def initialize_worker(checkout, cache_directory):
    sys.path.insert(0, str(checkout / "src"))
    os.environ["NUMBA_CACHE_DIR"] = cache_directory
    warnings.simplefilter("ignore")


def measure_ratio(workers, name, operation, min_seconds):
    """Return the median ratio of alternating runs, and the best time of each worker."""
    pairs, deadline = [], time.perf_counter() + min_seconds
    while len(pairs) < 5 or time.perf_counter() < deadline:
        step = -1 if len(pairs) % 2 else 1
        seconds = [
            worker.submit(time_operation, name, operation).result() for worker in workers[::step]
        ]
        pairs.append(seconds[::step])
    return statistics.median(new / old for old, new in pairs), np.min(pairs, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("baseline", type=Path, help="a checkout of the other revision")
    parser.add_argument("--seconds", type=float, default=2.0, help="minimum time for each figure")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache_root:
        workers = [
            ProcessPoolExecutor(
                1,
                multiprocessing.get_context("spawn"),
                initialize_worker,
                (checkout.resolve(), f"{cache_root}/{index}"),
            )
            for index, checkout in enumerate([arguments.baseline, Path(__file__).parents[1]])
        ]
        ratios = {operation: [] for operation in OPERATIONS}
        first_call_seconds = np.zeros(2)
        for name in (*TABLE_CASES, *LOG_CASES):
            for operation in OPERATIONS:
                first_calls = [
                    worker.submit(time_operation, name, operation).result() for worker in workers
                ]
                ratio, (old, new) = measure_ratio(workers, name, operation, arguments.seconds)
                first_call_seconds += np.subtract(first_calls, (old, new))
                ratios[operation].append(ratio)
                print(
                    f"{name:26} {operation:16} {old:9.4f} s {new:9.4f} s {ratio:6.3f}", flush=True
                )
        for worker in workers:
            worker.shutdown()
    for operation, values in ratios.items():
        print(f"{operation}: geometric mean {statistics.geometric_mean(values):.3f}")
    old, new = first_call_seconds
    print(f"compiling: {old:.1f} s, {new:.1f} s, {new / old:.3f}")


if __name__ == "__main__":
    main()
