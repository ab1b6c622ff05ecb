"""Prediction, SHAP, file and server times by interface, against the fastest baseline.

    python benchmarks/interfaces.py [SUITE ...] [--tables NAME ...] [--cache DIRECTORY]

The tables are synthetic. Quickwood, LightGBM, XGBoost and CatBoost each have 100 rounds of about 31
leaves. A baseline gets a pandas frame instead of any input format that it rejects, and one with
categories for a table with text. The `clicks` and `recommender` suites have no baseline: they show
scaling with the length of the log.
"""

import argparse
import http.client
import json
import pickle
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import xgboost
from input_formats import (
    LEAF_COUNT,
    TABLE_SPECS,
    BenchmarkCase,
    generate_table,
    get_converters,
    to_categorical,
    write_table,
)
from libraries import (
    ROUND_COUNT,
    THREAD_COUNT,
    create_lightgbm,
    create_quickwood,
    create_xgboost,
    predict_outputs,
)
from measurement import measure_best_time, measure_time, run_python, start_server
from sample_data import generate_events

import quickwood as qw
from quickwood.simulation import simulate

TRAINING_ROW_COUNT = 10_000
LOG_EVENT_COUNTS = {"short": 200_000, "long": 2_000_000}
TEST_EVENT_COUNT = 100_000

BASELINE_PREDICTION_SCRIPT = """
import sys, polars as pl, lightgbm
model_path, input_path, output_path = sys.argv[1:]
suffix = input_path.rpartition(".")[2].replace("jsonl", "ndjson")
rows = getattr(pl, "read_" + suffix)(input_path)
predictions = lightgbm.Booster(model_file=model_path).predict(rows.to_numpy())
pl.DataFrame({"prediction": predictions}).write_csv(output_path)
"""
BASELINE_SERVER_SCRIPT = """
import sys, fastapi, lightgbm, numpy, uvicorn
app, model = fastapi.FastAPI(), lightgbm.Booster(model_file=sys.argv[1])
names = model.feature_name()

@app.post("/predict")
async def predict_rows(request: fastapi.Request):
    rows = numpy.array([[row[name] for name in names] for row in (await request.json())["rows"]])
    return fastapi.responses.JSONResponse({"predictions": model.predict(rows).tolist()})

uvicorn.run(app, host="127.0.0.1", port=0, access_log=False)
"""


def load_or_compute(path, compute_value):
    """Unpickle `path`, first writing `compute_value()` to it if it does not exist."""
    if not path.exists():
        path.write_bytes(pickle.dumps(compute_value()))
    return pickle.loads(path.read_bytes())


def fit_quickwood(table_name):
    model = create_quickwood(TABLE_SPECS[table_name].class_count, LEAF_COUNT, THREAD_COUNT)
    return model.fit(*generate_table(table_name, TRAINING_ROW_COUNT))


def fit_baselines(table_name):
    """Return a LightGBM booster, an XGBoost booster and a CatBoost model."""
    _, text_cardinalities, class_count, _ = TABLE_SPECS[table_name]
    X, y = generate_table(table_name, TRAINING_ROW_COUNT)
    X = to_categorical(X)
    lightgbm_model = create_lightgbm(class_count, LEAF_COUNT, THREAD_COUNT).fit(X, y)
    xgboost_model = create_xgboost(class_count, LEAF_COUNT, THREAD_COUNT)
    xgboost_model.set_params(enable_categorical=True).fit(X, y)
    catboost_class = catboost.CatBoostClassifier if class_count else catboost.CatBoostRegressor
    catboost_model = catboost_class(
        ROUND_COUNT,
        depth=5,
        cat_features=[f"text{cardinality}" for cardinality in text_cardinalities],
        verbose=0,
        allow_writing_files=False,
    )
    return lightgbm_model.booster_, xgboost_model.get_booster(), catboost_model.fit(X, y)


def load_models(table_name, directory):
    """Return the Quickwood, LightGBM, XGBoost and CatBoost models, cached in `directory`."""
    model = load_or_compute(
        directory / f"{table_name}.quickwood", partial(fit_quickwood, table_name)
    )
    baselines = load_or_compute(
        directory / f"{table_name}.baselines", partial(fit_baselines, table_name)
    )
    return model, *baselines


def select_baselines(table_name, calls):
    """Omit XGBoost for a table with text, because it raises on an unseen category."""
    has_text = bool(TABLE_SPECS[table_name].text_cardinalities)
    return {name: call for name, call in calls.items() if not (has_text and name == "XGBoost")}


def bind_supported_input(function, preferred_input, fallback_input):
    """Bind `function` to `preferred_input`, or to `fallback_input` if it raises on the former."""
    with suppress(Exception):
        function(preferred_input)
        return partial(function, preferred_input)
    return partial(function, fallback_input)


def generate_prediction_cases(table_name, directory):
    _, text_cardinalities, class_count, large_row_count = TABLE_SPECS[table_name]
    model, lightgbm_model, xgboost_model, catboost_model = load_models(table_name, directory)
    predict_catboost = catboost_model.predict_proba if class_count else catboost_model.predict
    full_table, _ = generate_table(table_name, large_row_count)
    for row_count in (1, 100, large_row_count):
        thread_count = THREAD_COUNT if row_count > 100 else 1
        predict_functions = {
            "LightGBM": partial(lightgbm_model.predict, num_threads=thread_count),
            "XGBoost": xgboost_model.inplace_predict,
            "CatBoost": partial(predict_catboost, thread_count=thread_count),
        }
        predict_functions = select_baselines(table_name, predict_functions)
        X = full_table[:row_count]
        categorical_X = to_categorical(X)
        for input_format, convert_input in get_converters(table_name).items():
            if (model_input := convert_input(X)) is None:
                continue
            baseline_input = categorical_X if text_cardinalities else convert_input(categorical_X)
            baseline_calls = {
                library: bind_supported_input(function, baseline_input, categorical_X)
                for library, function in predict_functions.items()
            }
            quickwood_call = partial(predict_outputs, model, model_input, class_count)
            yield BenchmarkCase(input_format, row_count, quickwood_call, baseline_calls)


def compute_xgboost_shap(model, X):
    matrix = xgboost.DMatrix(X, nthread=1, enable_categorical=True)
    return model.predict(matrix, pred_contribs=True, validate_features=False)


def compute_catboost_shap(model, X, categorical_indices):
    pool = catboost.Pool(X, cat_features=categorical_indices)
    return model.get_feature_importance(pool, "ShapValues", thread_count=THREAD_COUNT)


def generate_shap_cases(table_name, directory):
    model, lightgbm_model, xgboost_model, catboost_model = load_models(table_name, directory)
    categorical_indices = catboost_model.get_cat_feature_indices()
    has_text = bool(TABLE_SPECS[table_name].text_cardinalities)
    full_table, _ = generate_table(table_name, 1000)
    for row_count in (1, 100, 1000):
        X = full_table[:row_count]
        if not has_text and table_name != "sparse":
            X = X.to_numpy()
        baseline_X = to_categorical(X) if has_text else X
        thread_count = min(THREAD_COUNT, row_count)
        baseline_calls = {
            "LightGBM": partial(
                lightgbm_model.predict, baseline_X, pred_contrib=True, num_threads=thread_count
            ),
            "XGBoost": partial(compute_xgboost_shap, xgboost_model, baseline_X),
            "CatBoost": partial(
                compute_catboost_shap, catboost_model, baseline_X, categorical_indices
            ),
        }
        baseline_calls = select_baselines(table_name, baseline_calls)
        yield BenchmarkCase("", row_count, partial(model.shap_values, X), baseline_calls)


def generate_file_cases(table_name, directory):
    """Yield save and load cases. Loading includes one prediction, to cover lazy initialization."""
    model, lightgbm_model, xgboost_model, catboost_model = load_models(table_name, directory)
    model_path, lightgbm_path, xgboost_path, catboost_path = (
        str(directory / f"model.{suffix}") for suffix in ("qw", "txt", "ubj", "cbm")
    )
    save_calls = {
        "LightGBM": partial(lightgbm_model.save_model, lightgbm_path),
        "XGBoost": partial(xgboost_model.save_model, xgboost_path),
        "CatBoost": partial(catboost_model.save_model, catboost_path),
    }
    yield BenchmarkCase("save", 0, partial(model.save, model_path), save_calls)
    row = generate_table(table_name, 100)[0][:1]
    baseline_row = to_categorical(row)
    load_calls = {
        "LightGBM": lambda: lightgbm.Booster(model_file=lightgbm_path).predict(baseline_row),
        "XGBoost": lambda: xgboost.Booster(model_file=xgboost_path).inplace_predict(baseline_row),
        "CatBoost": lambda: catboost.CatBoost().load_model(catboost_path).predict(baseline_row),
    }
    load_calls = select_baselines(table_name, load_calls)
    yield BenchmarkCase("load", 1, lambda: qw.load(model_path).predict(row), load_calls)


def save_model_files(table_name, directory):
    """Save the Quickwood and LightGBM models, and return their paths."""
    model, lightgbm_model, *_ = load_models(table_name, directory)
    model_path, lightgbm_path = directory / "model.qw", directory / "model.txt"
    model.save(model_path)
    lightgbm_model.save_model(lightgbm_path)
    return model_path, lightgbm_path


def generate_command_cases(table_name, directory):
    """Yield cases that time a whole process, from an input file to a CSV file of predictions."""
    model_path, lightgbm_path = save_model_files(table_name, directory)
    output_path = directory / "predictions.csv"
    for row_count in (100, 2 * TABLE_SPECS[table_name].large_row_count):
        X, _ = generate_table(table_name, row_count)
        for suffix in ("csv", "parquet", "jsonl"):
            path = write_table(X, directory, suffix)
            arguments = "-m", "quickwood", "predict", model_path, path, "-o", output_path
            baseline_arguments = "-c", BASELINE_PREDICTION_SCRIPT, lightgbm_path, path, output_path
            baseline_calls = {"Polars and LightGBM": partial(run_python, *baseline_arguments)}
            yield BenchmarkCase(suffix, row_count, partial(run_python, *arguments), baseline_calls)


def post_request(connection, body):
    connection.request("POST", "/predict", body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    assert response.read() and response.status == 200


def generate_server_cases(table_name, directory):
    model_path, lightgbm_path = save_model_files(table_name, directory)
    X, _ = generate_table(table_name, 10_000)
    with (
        start_server("-m", "quickwood", "serve", model_path, "--port", "0") as port,
        start_server("-c", BASELINE_SERVER_SCRIPT, lightgbm_path) as baseline_port,
    ):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        baseline_connection = http.client.HTTPConnection("127.0.0.1", baseline_port)
        for row_count in (1, 100, TABLE_SPECS[table_name].large_row_count // 20):
            body = json.dumps({"rows": X[:row_count].to_dict("records")}).encode()
            yield BenchmarkCase(
                "JSON",
                row_count,
                partial(post_request, connection, body),
                {"FastAPI and LightGBM": partial(post_request, baseline_connection, body)},
            )


def observe_next_batch(model, batches):
    model.observe(next(batches))


def generate_event_model_cases(model, test_events, directory):
    """Yield the save, load and observe cases of a `ClickModel` or a `Recommender`."""
    path = directory / "model.qw"
    yield BenchmarkCase("save", 0, partial(model.save, path), {})
    yield BenchmarkCase(f"load, {path.stat().st_size / 1e6:.1f} MB", 0, partial(qw.load, path), {})
    # Each call observes a different batch, so that none is skipped as a duplicate.
    for batch_size, first_row in ((1, 0), (1000, 1000)):
        starts = range(first_row, len(test_events), batch_size)
        batches = (test_events[start : start + batch_size] for start in starts)
        yield BenchmarkCase("observe", batch_size, partial(observe_next_batch, model, batches), {})


def generate_click_cases(log_name, directory):
    event_count = LOG_EVENT_COUNTS[log_name]
    data = simulate(event_count + TEST_EVENT_COUNT)
    model = qw.ClickModel(
        "click", time="timestamp", user="user_id", item="item_id", n_jobs=THREAD_COUNT
    )
    fit_model = partial(model.fit, data.log[:event_count], data.users, data.items)
    model = load_or_compute(directory / f"clicks-{event_count}", fit_model)
    test_events = data.log[event_count:].to_pandas()
    for row_count in (1, 100, len(test_events)):
        predict_rows = partial(model.predict, test_events[:row_count])
        yield BenchmarkCase("predict", row_count, predict_rows, {})
    yield BenchmarkCase("shap_values", 100, partial(model.shap_values, test_events[:100]), {})
    candidates = data.items["item_id"][:200].to_pylist()
    yield BenchmarkCase("rank", 200, partial(model.rank, "u1", candidates), {})
    yield BenchmarkCase("rank the catalog", len(data.items), partial(model.rank, "u1"), {})
    yield from generate_event_model_cases(model, test_events, directory)


def generate_recommender_cases(log_name, directory):
    event_count = LOG_EVENT_COUNTS[log_name]
    events = generate_events(event_count + TEST_EVENT_COUNT, event_count // 40, event_count // 200)
    model = qw.Recommender("user", "item", "time", n_jobs=THREAD_COUNT)
    fit_model = partial(model.fit, events[:event_count])
    model = load_or_compute(directory / f"recommender-{event_count}", fit_model)
    for user_count in (1, 100, 2000):
        users = np.arange(user_count) * 2 + 500
        yield BenchmarkCase("recommend", user_count, partial(model.recommend, users), {})
    yield BenchmarkCase("reasons", 1, partial(model.reasons, 500), {})
    yield from generate_event_model_cases(model, events[event_count:], directory)


# Suite name -> (case generator, names of the tables or logs that it runs on).
SUITES = {
    "predict": (generate_prediction_cases, TABLE_SPECS),
    "shap": (generate_shap_cases, TABLE_SPECS),
    "files": (generate_file_cases, TABLE_SPECS),
    "command": (generate_command_cases, ["numbers", "wide"]),
    "server": (generate_server_cases, ["numbers", "wide"]),
    "clicks": (generate_click_cases, LOG_EVENT_COUNTS),
    "recommender": (generate_recommender_cases, LOG_EVENT_COUNTS),
}


def measure_warm_time(call):
    """Return the best time after a warm-up call. A slow subprocess is timed only once."""
    first_seconds, _ = measure_time(call)
    if first_seconds > 0.5 and getattr(call, "func", None) is run_python:
        return first_seconds
    return measure_best_time(call, min_seconds=0.03)[0]


def run_case(suite, table_name, case):
    """Time Quickwood and each baseline, and print one row of results."""
    seconds = measure_warm_time(case.quickwood_call)
    baseline_cells = "|"
    if case.baseline_calls:
        baseline_seconds, library = min(
            (measure_warm_time(call), library) for library, call in case.baseline_calls.items()
        )
        speedup = baseline_seconds / seconds
        baseline_cells = f"{1000 * baseline_seconds:,.3f}, {library} | {speedup:.1f}x"
    print(
        f"| {suite} | {table_name} | {case.label} | {case.row_count or ''} "
        f"| {1000 * seconds:,.3f} | {baseline_cells} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=", ".join(SUITES))
    parser.add_argument("--tables", nargs="*", help=", ".join([*TABLE_SPECS, *LOG_EVENT_COUNTS]))
    parser.add_argument("--cache", type=Path, help="a directory that caches the models")
    arguments = parser.parse_args()
    print("| Suite | Table | Input | Rows | Quickwood, ms | Fastest baseline, ms | Speedup |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.cache or Path(temporary_directory)
        for suite in arguments.suites or SUITES:
            generate_cases, table_names = SUITES[suite]
            for table_name in table_names:
                if not arguments.tables or table_name in arguments.tables:
                    for case in generate_cases(table_name, directory):
                        run_case(suite, table_name, case)


if __name__ == "__main__":
    main()
