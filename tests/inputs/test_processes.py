"""Threads, forks, containers, interrupts and corrupt model files, through every entry point."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import quickwood as qw
from quickwood.core.progress import use_progress_listener
from quickwood.simulation import simulate

ROLE_COLUMNS = {"user": "user_id", "item": "item_id", "time": "timestamp"}
LOG = simulate(6000).log
FEATURES = LOG.drop_columns("click")
CLICKS = LOG["click"].to_numpy()
MODEL_FACTORIES = {
    "classifier": partial(qw.QuickwoodClassifier, effort=0.1),
    "clicks": partial(qw.ClickModel, "click", **ROLE_COLUMNS),
    "recommender": partial(qw.Recommender, **ROLE_COLUMNS),
}
# Scripts that limit the process to one CPU. The cgroup quota of half a CPU is mocked.
CPU_LIMIT_SCRIPTS = {
    "affinity": "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})",
    "quota": """
import builtins, io, os
quota_path = "/sys/fs/cgroup/cpu.max"
real_open, real_exists = open, os.path.exists
os.path.exists = lambda path: path == quota_path or real_exists(path)
builtins.open = lambda path, *args, **kwargs: (
    io.StringIO("50000 100000") if path == quota_path else real_open(path, *args, **kwargs)
)
""",
}
all_model_types = pytest.mark.parametrize("model_type", MODEL_FACTORIES)
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


def fit_model(model_type):
    model = MODEL_FACTORIES[model_type](n_jobs=2)
    return model.fit(LOG, "click") if model_type == "classifier" else model.fit(LOG)


def predict_scores(model):
    if isinstance(model, qw.Recommender):
        return model.recommend(LOG["user_id"][:300])["score"].to_numpy()
    return getattr(model, "predict_proba", model.predict)(LOG)


def fit_and_predict(model_type):
    return predict_scores(fit_model(model_type))


def run_python_script(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_scores_do_not_depend_on_thread_count(predictor):
    serial_scores = predictor.fit(FEATURES, CLICKS, n_jobs=1).predict_scores(FEATURES[:50])
    parallel_scores = predictor.fit(FEATURES, CLICKS, n_jobs=3).predict_scores(FEATURES[:50])
    assert_array_equal(serial_scores, parallel_scores)
    assert np.ptp(serial_scores) > 0


@all_model_types
def test_scores_are_unchanged_by_save_pickle_and_concurrent_use(model_type, tmp_path):
    model = fit_model(model_type)
    model.save(tmp_path / "model.qw")
    copies = [qw.load(tmp_path / "model.qw")] * 4 + [pickle.loads(pickle.dumps(model))]
    with ThreadPoolExecutor(4) as executor:
        refit_futures = [executor.submit(fit_and_predict, model_type) for _ in range(2)]
        copy_scores = list(executor.map(predict_scores, copies))
        for actual in copy_scores + [future.result() for future in refit_futures]:
            assert_array_equal(actual, predict_scores(model))


@pytest.mark.parametrize("preset", ["auto", "lightgbm"])
def test_early_stopping_model_reproduces_its_validation_score(preset):
    model = qw.QuickwoodRegressor(preset=preset, early_stopping_rounds=5, eval_metric="rmse")
    model.fit(FEATURES[:4000], CLICKS[:4000], eval_set=(FEATURES[4000:], CLICKS[4000:]))
    rmse = np.sqrt(np.mean((model.predict(FEATURES[4000:]) - CLICKS[4000:]) ** 2))
    assert rmse == pytest.approx(model.history_["validation"][model.n_estimators_ - 1], 1e-5)


@requires_posix
@all_model_types
def test_forked_process_fits_and_predicts(model_type):
    expected = fit_and_predict(model_type)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        actual = pool.apply_async(fit_and_predict, [model_type]).get(timeout=600)
    assert_array_equal(actual, expected)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.parametrize("limit_type", CPU_LIMIT_SCRIPTS)
def test_default_thread_count_respects_container_cpu_limits(limit_type):
    script = (
        f"{CPU_LIMIT_SCRIPTS[limit_type]}\n"
        "from quickwood.core.execution import ExecutionContext\n"
        "print(ExecutionContext.from_n_jobs(None).thread_count)"
    )
    assert run_python_script(script).stdout == "1\n"


def test_prediction_works_without_a_writable_cache_directory(cli, tmp_path):
    cli.fit({"x": [0, 1] * 50}, [10, 20] * 50, "--task=regress", preset="gbm")
    data_path = tmp_path / "rows.csv"
    data_path.write_text("x\n1\n")
    # Not even root can create a directory under a regular file.
    invalid_directory = str(data_path / "cache")
    environment = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), invalid_directory)
    environment["NUMBA_CACHE_LOCATOR_CLASSES"] = "UserProvidedCacheLocator,UserWideCacheLocator"
    arguments = "predict", cli.model_path, data_path
    result = run_python_script("import quickwood.__main__", *arguments, **environment)
    assert "compiling" in result.stderr
    assert float(result.stdout.split()[1]) == pytest.approx(20, abs=0.01)


@all_model_types
def test_interrupted_fit_leaks_no_threads_and_the_next_fit_succeeds(model_type):
    expected = fit_and_predict(model_type)
    initial_thread_count = threading.active_count()

    def raise_interrupt(stage, completed, total):
        if completed:
            raise KeyboardInterrupt

    with use_progress_listener(raise_interrupt), pytest.raises(KeyboardInterrupt):
        fit_model(model_type)
    assert threading.active_count() == initial_thread_count
    assert_array_equal(fit_and_predict(model_type), expected)


@requires_posix
def test_sigint_stops_training_and_preserves_the_previous_model(cli):
    previous_bytes = cli.fit(FEATURES, CLICKS, preset="lightgbm").model_path.read_bytes()
    flags = "--target=click --set=preset=lightgbm --set=n_estimators=1000000 --set=verbose=1"
    arguments = ["train", cli.write_table(LOG), *flags.split(), "--n-jobs=2", "-o", cli.model_path]
    # A background job inherits SIG_IGN for SIGINT.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        [sys.executable, "-m", "quickwood", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=restore_sigint,
    ) as process:
        next(line for line in process.stderr if line.startswith("round 10:"))
        process.send_signal(signal.SIGINT)
        stderr = process.stderr.read()
    assert process.returncode == 130
    assert cli.model_path.read_bytes() == previous_bytes
    assert "Traceback" not in stderr


def save_with_file_size_limit(model, path, is_fatal):
    """Exceed RLIMIT_FSIZE, which kills the process if `is_fatal` and otherwise raises OSError."""
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_fatal else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    with pytest.raises(OSError, match="too large"):
        model.save(path)


@requires_posix
@all_model_types
def test_failed_or_killed_save_preserves_the_previous_file(model_type, tmp_path):
    model = fit_model(model_type)
    path = tmp_path / "model.qw"
    path.write_text("previous")
    for is_fatal in (False, True):
        assert list(tmp_path.iterdir()) == [path]
        child = multiprocessing.get_context("fork").Process(
            target=save_with_file_size_limit, args=(model, path, is_fatal)
        )
        child.start()
        child.join()
        assert child.exitcode == (-signal.SIGXFSZ if is_fatal else 0)
        assert path.read_text() == "previous"


def test_load_rejects_a_truncated_modified_or_newer_model_file(predictor):
    valid_bytes = predictor.fit({"x": [0, 1] * 50}, [0, 1] * 50).model_path.read_bytes()
    for content, message in [
        (valid_bytes[:-1], "truncated or altered"),
        (valid_bytes.replace(b'"x"', b'"y"'), "truncated or altered"),
        (valid_bytes[:8] + bytes([99]) + valid_bytes[9:], "format 99.*upgrade Quickwood"),
        (pickle.dumps(time.sleep), "not a Quickwood model"),
    ]:
        predictor.model_path.write_bytes(content)
        with pytest.raises(qw.InputError, match=message):
            predictor.load_model().predict_scores({"x": [0]})
