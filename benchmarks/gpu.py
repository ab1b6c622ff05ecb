"""Runs the hardware tests of the CUDA back end, and then times it. Requires a GPU.

    python benchmarks/gpu.py                       # tests, then all shapes
    python benchmarks/gpu.py --no-tests --shapes 1000000x28 --cpu

A time covers a whole fit from a float32 host array: thresholds, transfer, binning and all rounds.
It is the fastest of several fits, which excludes compilation. XGBoost's CUDA trainer runs beside it
if it is installed, and `--cpu` adds the CPU back end's time and loss.
"""

import argparse
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cupy
import numpy as np

from quickwood.boosting import BoostingParams, Dataset, train_booster
from quickwood.core.execution import ExecutionContext, count_usable_cores
from quickwood.metrics import METRICS

SHAPES = ["1000000x28", "10000000x28", "50000000x64", "400000x1000"]
TREE_SIZES = {"depth 6": (6, None), "depth 8": (8, None), "255 leaves": (None, 255)}
TEST_ROW_COUNT = 200_000
TERM_COUNT = 24
MEMORY_POLL_SECONDS = 0.002
TEST_DIRECTORY = Path(__file__).parent.parent / "tests" / "backends" / "cuda"

type Predict = Callable[[np.ndarray], np.ndarray]


def generate_datasets(row_count: int, feature_count: int) -> tuple[Dataset, Dataset]:
    """Return training and test rows of a noisy binary target with pairwise interactions."""
    device_rng, rng = cupy.random.default_rng(0), np.random.default_rng(0)
    matrix = device_rng.standard_normal((row_count + TEST_ROW_COUNT, feature_count), np.float32)
    signal = cupy.zeros(len(matrix), np.float32)
    for first, second, third in rng.integers(feature_count, size=(TERM_COUNT, 3)).tolist():
        interaction = (matrix[:, first] > rng.normal() / 2) * matrix[:, second]
        signal += rng.normal() * (interaction + cupy.sin(2 * matrix[:, third]))
    noise = device_rng.standard_normal(len(matrix), np.float32)
    target = (signal - signal.mean()) / signal.std() + noise / 2 > 0
    dataset = Dataset(matrix.get(), target.astype(np.float32).get())
    return dataset.take_rows(slice(row_count)), dataset.take_rows(slice(row_count, None))


def fit_quickwood(
    device: str, dataset: Dataset, round_count: int, depth: int | None, leaf_count: int | None
) -> Predict:
    params = BoostingParams(
        loss="log_loss",
        classes=2,
        n_estimators=round_count,
        growth="depthwise" if depth else "leafwise",
        max_depth=depth,
        max_leaves=leaf_count,
        min_samples_leaf=1,
        min_child_weight=1.0,
        reg_lambda=1.0,
    )
    context = ExecutionContext(count_usable_cores(), device)
    return partial(train_booster(params, dataset, context=context).predict, context=context)


def fit_xgboost(
    dataset: Dataset, round_count: int, depth: int | None, leaf_count: int | None
) -> Predict:
    import xgboost

    params = {
        "objective": "binary:logistic",
        "device": "cuda",
        "eta": 0.1,
        "grow_policy": "depthwise" if depth else "lossguide",
        "max_depth": depth or 0,
        "max_leaves": leaf_count or 0,
    }
    matrix = xgboost.QuantileDMatrix(dataset.matrix, dataset.target)
    booster = xgboost.train(params, matrix, round_count)
    return lambda rows: booster.predict(xgboost.DMatrix(rows))


def has_xgboost_cuda() -> bool:
    try:
        import xgboost
    except ImportError:
        return False
    return bool(xgboost.build_info()["USE_CUDA"])


def measure_peak_bytes(fit: Callable[[], Predict]) -> int:
    """Return the largest decrease of free device memory during `fit`, by polling the driver."""
    cupy.get_default_memory_pool().free_all_blocks()
    free_bytes, is_finished = [cupy.cuda.runtime.memGetInfo()[0]], threading.Event()

    def poll_memory() -> None:
        while not is_finished.wait(MEMORY_POLL_SECONDS):
            free_bytes.append(cupy.cuda.runtime.memGetInfo()[0])

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        fit()
    finally:
        is_finished.set()
        thread.join()
    return free_bytes[0] - min(free_bytes)


def measure_fit(fit: Callable[[], Predict], test_set: Dataset, repeats: int) -> tuple[float, float]:
    """Return the shortest time of `fit`, and the test log loss."""
    seconds = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        predict = fit()
        seconds.append(time.perf_counter() - start_time)
    return min(seconds), METRICS["log_loss"].compute(
        test_set.target, predict(test_set.matrix), None
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="each is ROWSxFEATURES")
    parser.add_argument("--trees", nargs="+", default=list(TREE_SIZES), choices=list(TREE_SIZES))
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--cpu", action="store_true", help="also fit on the CPU, once")
    parser.add_argument("--no-tests", action="store_true")
    arguments = parser.parse_args()
    if not arguments.no_tests:
        command = [sys.executable, "-m", "pytest", "-q", TEST_DIRECTORY, "-k", "hardware"]
        subprocess.run(command, check=True)

    trainers = {"quickwood": partial(fit_quickwood, "cuda")}
    if has_xgboost_cuda():
        trainers["xgboost"] = fit_xgboost
    else:
        print("XGBoost with CUDA is not installed, so there is no comparison with it")
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), count_usable_cores(), "cores")
    speedups = []
    for shape in arguments.shapes:
        dataset, test_set = generate_datasets(*map(int, shape.split("x")))
        for tree_name in arguments.trees:
            settings = dataset, arguments.rounds, *TREE_SIZES[tree_name]
            line, seconds = f"{shape:>12} {tree_name:>10}", {}
            for name, trainer in trainers.items():
                fit = partial(trainer, *settings)
                peak_mib = measure_peak_bytes(fit) >> 20  # this fit also compiles
                seconds[name], loss = measure_fit(fit, test_set, arguments.repeats)
                line += f" | {name} {seconds[name]:.3f} s, loss {loss:.5f}, {peak_mib:,} MiB"
            if arguments.cpu:
                cpu_seconds, loss = measure_fit(
                    partial(fit_quickwood, "cpu", *settings), test_set, 1
                )
                line += f" | cpu {cpu_seconds:.2f} s, loss {loss:.5f}"
            if "xgboost" in seconds:
                speedups.append(seconds["xgboost"] / seconds["quickwood"])
                line += f" | {speedups[-1]:.1f}x"
            print(line, flush=True)
    if speedups:
        mean_speedup = statistics.geometric_mean(speedups)
        print(f"speedup over XGBoost: geometric mean {mean_speedup:.1f}, min {min(speedups):.1f}")


if __name__ == "__main__":
    main()
