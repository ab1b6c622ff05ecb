"""Startup time, compile time and peak memory, each in a new process. Requires Linux.

python benchmarks/processes.py [startup] [memory]
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from libraries import BASELINE_FACTORIES, THREAD_COUNT, create_quickwood
from measurement import measure_best_time, measure_time, read_memory_mib, run_python
from sample_data import generate_split

STARTUP_SCRIPT = """
import numpy as np, {module}
X = np.random.default_rng(0).normal(size=(1000, 10))
{module}.{estimator}.fit(X, X[:, 0] * X[:, 1] > 0).predict_proba(X)
"""
STARTUP_CASES = {
    "Quickwood, lightgbm preset": ("quickwood", "QuickwoodClassifier(preset='lightgbm')"),
    "Quickwood, defaults": ("quickwood", "QuickwoodClassifier()"),
    "LightGBM": ("lightgbm", "LGBMClassifier(verbose=-1)"),
}
MEMORY_SHAPES = ((1_000_000, 28), (1_000_000, 100), (5_000_000, 10), (5_000_000, 28))
MODEL_FACTORIES = {"Quickwood": create_quickwood, **BASELINE_FACTORIES}
WORKER_COMMAND = "memory-worker"


def benchmark_startup():
    """Time a whole process with an empty kernel cache, and then with the filled cache."""
    for name, (module, estimator) in STARTUP_CASES.items():
        script = STARTUP_SCRIPT.format(module=module, estimator=estimator)
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
            run_script = partial(run_python, "-c", script, env=environment, capture_output=True)
            cold_seconds, _ = measure_time(run_script)
            warm_seconds, _ = measure_best_time(run_script, min_seconds=4)
        print(f"{name}: cold cache {cold_seconds:.2f} s, warm {warm_seconds:.2f} s", flush=True)


def print_fit_memory(library, directory):
    """Print the peak memory of one fit above that of its input. Runs in a worker process."""
    X, y = np.load(Path(directory, "X.npy")), np.load(Path(directory, "y.npy"))
    model = MODEL_FACTORIES[library](class_count=2, leaf_count=63, thread_count=THREAD_COUNT)
    model.set_params(n_estimators=5)
    model.fit(X[:5000], y[:5000])  # loads the library's code
    initial_mib = read_memory_mib("VmRSS")
    model.fit(X, y)
    print(round(read_memory_mib("VmHWM") - initial_mib))


def benchmark_memory():
    for row_count, column_count in MEMORY_SHAPES:
        split = generate_split(row_count, column_count, class_count=2)
        with tempfile.TemporaryDirectory() as directory:
            np.save(Path(directory, "X.npy"), split.X)
            np.save(Path(directory, "y.npy"), split.y)
            command = [sys.executable, __file__, WORKER_COMMAND]
            peak_mib = {
                library: int(subprocess.check_output([*command, library, directory]))
                for library in MODEL_FACTORIES
            }
        print(f"{row_count:,} x {column_count}, peak MB above the input: {peak_mib}", flush=True)


def main():
    if sys.argv[1:2] == [WORKER_COMMAND]:
        print_fit_memory(*sys.argv[2:])
        return
    benchmarks = {"startup": benchmark_startup, "memory": benchmark_memory}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
