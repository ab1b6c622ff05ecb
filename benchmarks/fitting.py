"""Training time by input format and by parameter, and its scaling with data size. Requires Linux.

    python benchmarks/fitting.py [inputs] [command] [settings] [growth] [--only TEXT ...]

The tables are synthetic. The baseline is the fastest of LightGBM, LightGBM with quantized gradients
and XGBoost that supports the case, at 100 rounds of 31 leaves. Baselines read files with Polars,
and get text as categories.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from input_formats import (
    FRAME_CONVERTERS,
    LEAF_COUNT,
    TABLE_SPECS,
    BenchmarkCase,
    generate_table,
    generate_word_counts,
    get_converters,
    to_categorical,
    write_table,
)
from libraries import BASELINE_FACTORIES, THREAD_COUNT, create_quickwood
from measurement import measure_best_time, measure_time, read_memory_mib, run_python
from sample_data import generate_events, generate_split

import quickwood as qw
from quickwood.simulation import simulate

SMALL_ROW_COUNT = 1000
COMMAND_ROW_COUNTS = (SMALL_ROW_COUNT, 1_000_000)
PARAMETER_ROW_COUNTS = (SMALL_ROW_COUNT, 100_000)
BASELINE_TRAINING_SCRIPT = """
import sys, polars as pl, lightgbm
input_path, output_path = sys.argv[1:]
suffix = input_path.rpartition(".")[2].replace("jsonl", "ndjson")
rows = getattr(pl, "read_" + suffix)(input_path)
dataset = lightgbm.Dataset(rows.drop("y").to_numpy(), rows["y"].to_numpy())
lightgbm.train({"use_quantized_grad": True, "verbose": -1}, dataset).save_model(output_path)
"""


def compute_squared_error_gradients(y, margins):
    """Return the gradients and hessians of a custom objective."""
    return margins - y, np.ones(len(y))


MONOTONE_CONSTRAINTS = [1] * 5 + [0] * 15
INTERACTION_GROUPS = [list(range(10)), list(range(10, 20))]
# Label -> the parameters of Quickwood, LightGBM and XGBoost (None if it is not compared).
PARAMETER_CASES = {
    "absolute error": ({"loss": "absolute_error"}, {"objective": "l1"}, None),
    "quantile": (
        {"loss": "quantile", "quantile": 0.9},
        {"objective": "quantile", "alpha": 0.9},
        {"objective": "reg:quantileerror", "quantile_alpha": 0.9},
    ),
    "Huber": ({"loss": "huber"}, {"objective": "huber"}, None),
    "Poisson": ({"loss": "poisson"}, {"objective": "poisson"}, {"objective": "count:poisson"}),
    "Tweedie": ({"loss": "tweedie"}, {"objective": "tweedie"}, {"objective": "reg:tweedie"}),
    "custom objective": (
        {"loss": compute_squared_error_gradients},
        {"objective": compute_squared_error_gradients},
        {"objective": compute_squared_error_gradients},
    ),
    "DART": ({"boosting": "dart"}, {"boosting_type": "dart"}, None),
    "L1 penalty": ({"reg_alpha": 1.0},) * 3,
    "row subsampling": (
        {"subsample": 0.5},
        {"subsample": 0.5, "subsample_freq": 1},
        {"subsample": 0.5},
    ),
    "column subsampling": ({"colsample_bytree": 1 / 3},) * 3,
    "15 bins": ({"max_bins": 15}, {"max_bin": 15}, {"max_bin": 15}),
    "stumps": ({"max_leaves": 2}, {"num_leaves": 2}, {"max_leaves": 2}),
    "2,000 leaves": ({"max_leaves": 2000}, {"num_leaves": 2000}, {"max_leaves": 2000}),
    "random thresholds": ({"random_thresholds": True}, {"extra_trees": True}, None),
    "monotone constraints": (
        {"monotonic_cst": MONOTONE_CONSTRAINTS},
        {"monotone_constraints": MONOTONE_CONSTRAINTS},
        None,
    ),
    "interaction constraints": (
        {"interaction_cst": INTERACTION_GROUPS},
        {"interaction_constraints": INTERACTION_GROUPS},
        None,
    ),
}


def create_baselines(class_count):
    baselines = {
        library: create_model(class_count, LEAF_COUNT, THREAD_COUNT)
        for library, create_model in BASELINE_FACTORIES.items()
    }
    baselines["XGBoost"].set_params(enable_categorical=True)
    return baselines


def select_fastest_baseline(table_name, X, y):
    """Return the name and the model of the baseline that fits (X, y) fastest."""
    baselines = create_baselines(TABLE_SPECS[table_name].class_count)
    if table_name in ("wide", "sparse"):
        del baselines["XGBoost"]  # much slower than LightGBM on these tables
    seconds = {
        library: measure_time(partial(model.fit, to_categorical(X), y))[0]
        for library, model in baselines.items()
    }
    library = min(seconds, key=seconds.get)
    return library, baselines[library]


def fit_from_file(model, path):
    """Read `path` with Polars, and fit a baseline `model` on it."""
    frame = getattr(pl, f"read_{path.suffix[1:]}")(path)
    frame = frame.with_columns(pl.col(pl.String).cast(pl.Categorical)).to_pandas()
    model.fit(frame, frame.pop("y"))


def generate_table_cases(table_name, row_count, directory):
    """Yield a case for each in-memory format and file format of one table."""
    X, y = generate_table(table_name, row_count)
    model = create_quickwood(TABLE_SPECS[table_name].class_count, LEAF_COUNT, THREAD_COUNT)
    library, baseline = select_fastest_baseline(table_name, X, y)
    for input_format, convert_input in get_converters(table_name).items():
        if input_format == "dicts":
            continue
        model_input = baseline_input = convert_input(X)
        if input_format in FRAME_CONVERTERS:
            baseline_input = to_categorical(X)
        elif table_name == "sparse":
            baseline_input = model_input.astype(np.float32)
        yield BenchmarkCase(
            f"{table_name}, {input_format}",
            row_count,
            partial(model.fit, model_input, y),
            {library: partial(baseline.fit, baseline_input, y)},
        )
    if table_name == "sparse":
        return
    for suffix in ("csv", "parquet"):
        path = write_table(X.assign(y=y), directory, suffix)
        yield BenchmarkCase(
            f"{table_name}, {suffix}",
            row_count,
            partial(model.fit, path, "y"),
            {library: partial(fit_from_file, baseline, path)},
        )


def generate_input_cases(directory, is_selected):
    for table_name in filter(is_selected, TABLE_SPECS):
        for row_count in (SMALL_ROW_COUNT, TABLE_SPECS[table_name].large_row_count // 2):
            yield from generate_table_cases(table_name, row_count, directory)


def generate_command_cases(directory):
    """Yield cases that time a whole process, from a file to a saved model."""
    run_quietly = partial(run_python, capture_output=True)
    options = ["--target", "y", "--set", "preset=lightgbm", "-o", directory / "model.qw"]
    for row_count in COMMAND_ROW_COUNTS:
        X, y = generate_table("numbers", row_count)
        for suffix in ("csv", "parquet", "jsonl"):
            path = write_table(X.assign(y=y), directory, suffix)
            baseline_arguments = "-c", BASELINE_TRAINING_SCRIPT, path, directory / "model.txt"
            yield BenchmarkCase(
                suffix,
                row_count,
                partial(run_quietly, "-m", "quickwood", "train", path, *options),
                {"Polars and LightGBM": partial(run_quietly, *baseline_arguments)},
            )


def generate_parameter_cases():
    """Yield a regression case for each entry of PARAMETER_CASES, and for arguments of `fit`."""
    for row_count in PARAMETER_ROW_COUNTS:
        split = generate_split(row_count, 20, class_count=0)
        X, y = split.X, np.exp(split.y / 2)  # positive, for the Poisson and Tweedie losses
        for label, (params, lightgbm_params, xgboost_params) in PARAMETER_CASES.items():
            baseline_calls = {}
            for library, baseline in create_baselines(class_count=0).items():
                if baseline_params := xgboost_params if library == "XGBoost" else lightgbm_params:
                    baseline.set_params(**baseline_params)
                    baseline_calls[library] = partial(baseline.fit, X, y)
            model = create_quickwood(0, LEAF_COUNT, THREAD_COUNT).set_params(**params)
            yield BenchmarkCase(label, row_count, partial(model.fit, X, y), baseline_calls)

        eval_set = split.X_test[: row_count // 4], np.exp(split.y_test[: row_count // 4] / 2)
        for label, fit_arguments in (
            ("sample weights", {"sample_weight": 1 + np.arange(row_count) % 7}),
            ("evaluation set", {"eval_set": [eval_set]}),
        ):
            baseline_calls = {
                library: partial(baseline.fit, X, y, **fit_arguments)
                for library, baseline in create_baselines(class_count=0).items()
                if library != "XGBoost"
            }
            model = create_quickwood(0, LEAF_COUNT, THREAD_COUNT)
            quickwood_call = partial(model.fit, X, y, **fit_arguments)
            yield BenchmarkCase(label, row_count, quickwood_call, baseline_calls)


def generate_numeric_data(row_count=20_000, column_count=20, class_count=2):
    split = generate_split(row_count, column_count, class_count)
    return split.X, split.y


def generate_sparse_data(column_count, row_count=50_000):
    rng = np.random.default_rng(0)
    X = generate_word_counts(row_count, column_count, rng, np.float32)
    return X, X @ rng.normal(size=column_count) > 0


def generate_categorical_data(cardinality, row_count=200_000):
    """Return three text id columns of the given `cardinality`, and a binary target."""
    rng = np.random.default_rng(0)
    codes = rng.integers(cardinality, size=(3, row_count))
    X = pd.DataFrame(codes.T.astype(str)).add_prefix("id")
    return X, rng.normal(size=cardinality)[codes].sum(axis=0) + rng.normal(size=row_count) > 0


def generate_scaling_cases():
    """Yield (label, model, base size, function from a size to the arguments of `fit`)."""
    for preset in ("lightgbm", "auto"):
        model = qw.QuickwoodClassifier(preset=preset, n_jobs=THREAD_COUNT)
        for dimension, size, generate_data in (
            ("rows", 50_000, generate_numeric_data),
            ("columns", 100, lambda size: generate_numeric_data(column_count=size)),
            ("sparse columns", 100_000, generate_sparse_data),
            ("classes", 10, lambda size: generate_numeric_data(class_count=size)),
            ("ids", 10_000, generate_categorical_data),
        ):
            yield f"{preset}: {dimension}", model, size, generate_data
    model = qw.ClickModel(
        "click", time="timestamp", user="user_id", item="item_id", n_jobs=THREAD_COUNT
    )
    yield "clicks: events", model, 200_000, lambda size: [simulate(size).log]
    model = qw.Recommender("user", "item", "time", n_jobs=THREAD_COUNT)
    yield "recommender: events", model, 100_000, lambda size: [generate_events(size, 10_000, 2000)]
    yield "recommender: items", model, 5000, lambda size: [generate_events(300_000, 10_000, size)]


def measure_fit_cost(model, fit_arguments):
    """Return the seconds of one fit, and its peak memory in MiB above the initial usage."""
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak resident size
    initial_mib = read_memory_mib("VmRSS")
    seconds, _ = measure_time(partial(model.fit, *fit_arguments))
    return seconds, read_memory_mib("VmHWM") - initial_mib


def benchmark_scaling(is_selected):
    print("| Model: dimension | Base size | Seconds | At 10x | MB | At 10x |")
    for label, model, size, generate_data in generate_scaling_cases():
        if not is_selected(label):
            continue
        measure_fit_cost(model, generate_data(size // 5 + 1))  # loads the kernels
        base_seconds, base_mib = measure_fit_cost(model, generate_data(size))
        large_seconds, large_mib = measure_fit_cost(model, generate_data(10 * size))
        print(
            f"| {label} | {size:,} | {base_seconds:.2f} | {large_seconds:.2f} "
            f"| {base_mib:.0f} | {large_mib:.0f} |",
            flush=True,
        )


def run_case(case):
    """Time Quickwood and each baseline, and print one row of results."""
    case.quickwood_call()  # loads the kernels
    seconds, _ = measure_best_time(case.quickwood_call, min_seconds=0.1)
    baseline_seconds, library = min(
        (measure_best_time(call, min_seconds=0.05)[0], library)
        for library, call in case.baseline_calls.items()
    )
    print(
        f"| {case.label} | {case.row_count:,} | {seconds:.3g} "
        f"| {baseline_seconds:.3g}, {library} | {baseline_seconds / seconds:.1f}x |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["inputs", "command", "settings", "growth"])
    parser.add_argument("--only", nargs="*", default=[""], help="substrings of case labels")
    arguments = parser.parse_args()

    def is_selected(label):
        return any(substring in label for substring in arguments.only)

    with tempfile.TemporaryDirectory() as directory:
        case_generators = {
            "inputs": partial(generate_input_cases, Path(directory), is_selected),
            "command": partial(generate_command_cases, Path(directory)),
            "settings": generate_parameter_cases,
        }
        for suite in arguments.suites:
            if suite == "growth":
                benchmark_scaling(is_selected)
                continue
            print("| Case | Rows | Quickwood, s | Fastest baseline, s | Speedup |")
            for case in case_generators[suite]():
                if is_selected(case.label):
                    run_case(case)


if __name__ == "__main__":
    main()
