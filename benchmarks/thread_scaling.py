"""Training time by thread count and stage, beside LightGBM and XGBoost.

python benchmarks/thread_scaling.py [--threads 1 2 4 8 16] [--shapes TEXT ...]

Thread counts above the number of cores are skipped. Counts of `--simulated-threads` above it are
replayed from recorded task durations (see `task_replay.py`) and labelled as simulated. The exit
status is 1 if the predictions depend on the thread count.
"""

import argparse
import sys
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from libraries import BASELINE_FACTORIES, create_quickwood, predict_outputs
from measurement import measure_best_time, measure_time
from sample_data import generate_split
from task_replay import simulate_job

from quickwood.core.execution import count_usable_cores

ENCLOSING_STAGES = ("total", "train_trees")  # sums of other stages
MIN_MEASURED_SECONDS = 0.3
MIN_STAGE_FRACTION = 0.005  # of the fit time at some thread count; shorter stages are not listed


@dataclass
class Workload:
    """The arguments of `generate_split`, and of the fit. Baselines run only on plain workloads."""

    shape: tuple[int, int, int]
    leaf_count: int
    has_eval_set: bool = False
    params: dict = field(default_factory=dict)


WORKLOADS = {
    "2k x 10, regression": Workload((2_000, 10, 0), 15),
    "5k x 20, binary": Workload((5_000, 20, 2), 31),
    "20k x 30, binary": Workload((20_000, 30, 2), 31),
    "100k x 20, regression": Workload((100_000, 20, 0), 63),
    "20k x 500, binary": Workload((20_000, 500, 2), 31),
    "100k x 20, 5 classes": Workload((100_000, 20, 5), 31),
    "400k x 20, eval set": Workload((400_000, 20, 2), 63, has_eval_set=True),
    "200k x 20, quantile": Workload((200_000, 20, 0), 63, params={"loss": "absolute_error"}),
    "1M x 28, binary": Workload((1_000_000, 28, 2), 255),
    "4M x 16, regression": Workload((4_000_000, 16, 0), 63),
}


@dataclass
class Measurement:
    """The best times of one library on one thread count, and its test predictions."""

    fit_seconds: float
    predict_seconds: float
    predictions: np.ndarray
    stage_seconds: dict[str, float]


def measure_model(model, fit, split):
    """Call `fit(model)` repeatedly, and return the measurement of the fastest call."""
    runs = []
    while sum(seconds for seconds, _ in runs) < MIN_MEASURED_SECONDS:
        seconds, _ = measure_time(lambda: fit(model))
        runs.append((seconds, dict(getattr(model, "timings_", {}))))
    fit_seconds, stage_seconds = min(runs, key=lambda run: run[0])
    for stage in ENCLOSING_STAGES:
        stage_seconds.pop(stage, None)
    stage_seconds["unattributed"] = fit_seconds - sum(stage_seconds.values())
    predict = partial(predict_outputs, model, split.X_test, split.class_count)
    return Measurement(fit_seconds, *measure_best_time(predict, 0.05), stage_seconds)


def print_row(label, seconds_by_threads, thread_counts, loss=""):
    """Print milliseconds by thread count, and the speedup from the fewest threads to the most."""
    cells = [
        f"{1000 * seconds_by_threads[count]:.1f}" if count in seconds_by_threads else ""
        for count in thread_counts
    ]
    first, last = (seconds_by_threads[select(seconds_by_threads)] for select in (min, max))
    speedup = f"{first / last:.1f}x" if last > 0 and len(seconds_by_threads) > 1 else ""
    print(f"| {label} | {' | '.join(cells)} | {speedup} | {loss} |", flush=True)


def print_library(library, measurements, split, thread_counts):
    """Print the rows of one library's `measurements`, which are keyed by thread count."""
    loss = split.compute_test_loss(measurements[max(measurements)].predictions)
    fit_seconds = {count: run.fit_seconds for count, run in measurements.items()}
    predict_seconds = {count: run.predict_seconds for count, run in measurements.items()}
    print_row(f"{library}: fit", fit_seconds, thread_counts, f"{loss:.4f}")
    print_row(f"{library}: predict", predict_seconds, thread_counts)


def print_stages(measurements, thread_counts):
    for stage in measurements[max(measurements)].stage_seconds:
        seconds = {count: run.stage_seconds.get(stage, 0) for count, run in measurements.items()}
        fractions = (seconds[count] / run.fit_seconds for count, run in measurements.items())
        if max(fractions) >= MIN_STAGE_FRACTION:
            print_row(f"- {stage}", seconds, thread_counts)


def print_simulations(fit_on_threads, thread_counts):
    """Print the simulated time of `fit_on_threads(count)` for each of `thread_counts`."""
    one_thread_seconds = sum(simulate_job(partial(fit_on_threads, 1)))
    for count in thread_counts:
        serial_seconds, step_seconds = simulate_job(partial(fit_on_threads, count))
        print(
            f"Simulated, {count} threads: {1000 * serial_seconds:.1f} ms serial + "
            f"{1000 * step_seconds:.1f} ms parallel, at most "
            f"{one_thread_seconds / (serial_seconds + step_seconds):.1f}x one thread."
        )


def measure_workload(name, arguments):
    """Print the table of one workload. Return whether its predictions were all bit-identical."""
    workload, thread_counts = WORKLOADS[name], arguments.threads
    split = generate_split(*workload.shape)
    model_arguments = split.class_count, workload.leaf_count
    create_model = partial(create_quickwood, *model_arguments, **workload.params)
    fit_arguments = {"eval_set": [(split.X_test, split.y_test)]} if workload.has_eval_set else {}

    def fit(model):
        return model.fit(split.X, split.y, **fit_arguments)

    warm_model = fit(create_model(max(thread_counts), n_estimators=2))  # loads the kernels
    predict_outputs(warm_model, split.X_test, split.class_count)
    print(f"\n| {name}: ms | {' | '.join(map(str, thread_counts))} threads | Speedup | Loss |")
    print("|---" * (len(thread_counts) + 3) + "|")
    runs = {count: measure_model(create_model(count), fit, split) for count in thread_counts}
    print_library("Quickwood", runs, split, thread_counts)
    print_stages(runs, thread_counts)

    baseline_seconds = []
    if arguments.baseline_threads and not (workload.has_eval_set or workload.params):
        for library, create_baseline in BASELINE_FACTORIES.items():
            baseline_runs = {
                count: measure_model(create_baseline(*model_arguments, count), fit, split)
                for count in arguments.baseline_threads
            }
            print_library(library, baseline_runs, split, thread_counts)
            baseline_seconds += [run.fit_seconds for run in baseline_runs.values()]

    first_run, last_run = runs[thread_counts[0]], runs[thread_counts[-1]]
    is_identical = all(
        np.array_equal(run.predictions, first_run.predictions) for run in runs.values()
    )
    fit_seconds = np.array([run.fit_seconds for run in runs.values()])
    slowdown = (fit_seconds / np.minimum.accumulate(fit_seconds)).max() - 1
    print(f"\nBit-identical: {is_identical}. Worst slowdown from more threads: {slowdown:.0%}.")
    if baseline_seconds:
        speedup = min(baseline_seconds) / last_run.fit_seconds
        print(f"{speedup:.1f}x the fastest baseline at its best thread count.")
    if arguments.simulated_threads:
        print_simulations(lambda count: fit(create_model(count)), arguments.simulated_threads)
    return is_identical


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--baseline-threads", type=int, nargs="*", help="default: --threads")
    parser.add_argument("--simulated-threads", type=int, nargs="*", help="default: 16 and 64")
    parser.add_argument("--shapes", nargs="*", default=[""], help="substrings of workload names")
    arguments = parser.parse_args()

    core_count = count_usable_cores()
    arguments.threads = sorted({1, *(count for count in arguments.threads if count <= core_count)})
    selected = arguments.baseline_threads
    arguments.baseline_threads = [
        count for count in arguments.threads if selected is None or count in selected
    ]
    if arguments.simulated_threads is None:
        arguments.simulated_threads = [count for count in (16, 64) if count > core_count]
    print(f"{core_count} logical cores")
    names = [name for name in WORKLOADS if any(text in name for text in arguments.shapes)]
    are_identical = [measure_workload(name, arguments) for name in names]
    sys.exit(0 if all(are_identical) else 1)


if __name__ == "__main__":
    main()
