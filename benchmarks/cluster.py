"""Two Ray workers against two threads and against two XGBoost processes, on 5M synthetic rows.

unshare --net sh -c 'ip link set lo up && python benchmarks/cluster.py'
"""

import argparse
import logging
import math
import multiprocessing
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
from large_log import LOG_COLUMNS, TARGET_COLUMN
from libraries import ROUND_COUNT, create_quickwood, create_xgboost
from measurement import measure_time
from sample_data import generate_split

import quickwood as qw
from quickwood.distributed.connection import start_local_cluster

ROW_COUNT = 5_000_000
COLUMN_COUNT = 28
LEAF_COUNT = 63
WORKER_COUNT = 2
FILE_COUNT = 10


def run_xgboost_worker(tracker_arguments, split, result_queue):
    """Train on this worker's shard. Rank 0 reports its time and the test predictions."""
    import xgboost

    with xgboost.collective.CommunicatorContext(**tracker_arguments):
        rank = xgboost.collective.get_rank()
        shard = slice(rank * ROW_COUNT // WORKER_COUNT, (rank + 1) * ROW_COUNT // WORKER_COUNT)
        start_time = time.perf_counter()
        params = create_xgboost(2, LEAF_COUNT, thread_count=1).get_xgb_params()
        matrix = xgboost.QuantileDMatrix(split.X[shard], split.y[shard], max_bin=255, nthread=1)
        booster = xgboost.train(params, matrix, ROUND_COUNT)
        seconds = time.perf_counter() - start_time
    if rank == 0:
        result_queue.put((seconds, booster.inplace_predict(split.X_test)))


def benchmark_distributed_xgboost(split):
    from xgboost.tracker import RabitTracker

    tracker = RabitTracker(WORKER_COUNT, "127.0.0.1")
    tracker.start()
    process_context = multiprocessing.get_context("fork")
    result_queue = process_context.Queue()
    for _ in range(WORKER_COUNT):
        worker_arguments = tracker.worker_args(), split, result_queue
        process_context.Process(target=run_xgboost_worker, args=worker_arguments).start()
    seconds, probabilities = result_queue.get()
    tracker.wait_for()
    loss = split.compute_test_loss(np.column_stack([1 - probabilities, probabilities]))
    print(f"XGBoost, {WORKER_COUNT} processes: {seconds:.1f} s, log loss {loss:.4f}")


def measure_fit_and_startup(fit_model, small_directory, large_directory):
    """Return the seconds of a large fit, and of a tiny one, which is actor startup and imports."""
    startup_seconds = min(measure_time(partial(fit_model, small_directory))[0] for _ in range(2))
    fit_seconds, _ = measure_time(partial(fit_model, large_directory))
    return fit_seconds, startup_seconds


def compare_threads_with_workers(title, model, fit_model, directories, repeat_count):
    """Alternate threaded and distributed calls of `fit_model`, and print the median times."""
    threaded_runs, distributed_runs = [], []
    for _ in range(repeat_count):
        model.set_params(n_jobs=WORKER_COUNT, ray_workers=None)
        threaded_runs.append(measure_fit_and_startup(fit_model, *directories))
        model.set_params(n_jobs=1, ray_workers=WORKER_COUNT)
        distributed_runs.append(measure_fit_and_startup(fit_model, *directories))
    threaded_seconds, _ = np.median(threaded_runs, axis=0)
    total_seconds, startup_seconds = np.median(distributed_runs, axis=0)
    distributed_seconds = total_seconds - startup_seconds
    print(
        f"{title}: {WORKER_COUNT} threads {threaded_seconds:.1f} s, "
        f"{WORKER_COUNT} Ray workers {distributed_seconds:.1f} s "
        f"({distributed_seconds / threaded_seconds:.2f}x) after {startup_seconds:.1f} s of startup",
        flush=True,
    )


def write_parquet_directory(table, directory):
    """Write `table` as FILE_COUNT Parquet files in a new `directory`, and return its path."""
    directory.mkdir()
    rows_per_file = math.ceil(table.num_rows / FILE_COUNT)
    for index in range(FILE_COUNT):
        partition = table.slice(index * rows_per_file, rows_per_file)
        pyarrow.parquet.write_table(partition, directory / f"{index}.parquet")
    return directory


def run_benchmarks(arguments, temporary_directory):
    split = generate_split(ROW_COUNT, COLUMN_COUNT, class_count=2)
    if not arguments.skip_xgboost:
        benchmark_distributed_xgboost(split)
    columns = {f"x{index}": column for index, column in enumerate(split.X.T)}
    table = pa.table(columns | {"y": split.y})
    directories = (
        write_parquet_directory(table[:1000], temporary_directory / "small"),
        write_parquet_directory(table, temporary_directory / "large"),
    )
    model = create_quickwood(2, LEAF_COUNT, WORKER_COUNT, n_estimators=ROUND_COUNT)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("quickwood").setLevel(logging.INFO)
    with start_local_cluster(WORKER_COUNT):
        fit_model = partial(model.fit, y="y")
        compare_threads_with_workers("Booster", model, fit_model, directories, arguments.repeats)
        print(f"log loss {split.compute_test_loss(model.predict_proba(split.X_test)):.4f}")
        if arguments.log:
            first_rows = pyarrow.dataset.dataset(arguments.log).head(2000)
            small_directory = write_parquet_directory(first_rows, temporary_directory / "log")
            model = qw.ClickModel(TARGET_COLUMN, **LOG_COLUMNS)
            compare_threads_with_workers(
                "ClickModel", model, model.fit, (small_directory, arguments.log), arguments.repeats
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", type=Path, help="a directory of impressions, as for large_log.py")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--skip-xgboost", action="store_true")
    with TemporaryDirectory() as directory:
        run_benchmarks(parser.parse_args(), Path(directory))


if __name__ == "__main__":
    main()
