"""Tests that start a real Ray cluster. test_ray.py runs them in a network namespace."""

import ipaddress
import os
import subprocess
import sys
import threading
import time

import psutil
import pytest

import quickwood as qw
from quickwood.distributed import allreduce, driver, placement
from quickwood.distributed.connection import start_local_cluster
from quickwood.simulation import simulate

assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch, start_local_cluster(3):
        patch.setattr(driver, "MIN_DISTRIBUTED_VALUES", 0)
        yield


# A low effort shortens the default recipe. test_preprocessing.py covers its whole portfolio.
PARAMS_BY_KIND = {"classifier": {"effort": 0.5}, "clicks": {}}


@pytest.fixture(scope="module")
def local_predictions(log):
    return {
        kind: log.fit_and_predict(kind, log.table, **params)
        for kind, params in PARAMS_BY_KIND.items()
    }


def test_cli_starts_local_cluster_with_long_tmpdir(log, tmp_path):
    (temp_directory := tmp_path / ("t" * 80)).mkdir()
    command = [sys.executable, "-m", "quickwood", "train", log.directory, "--target", "click"]
    command += ["--task", "classify", "--set", "preset=lightgbm", "--ray-workers", "2"]
    subprocess.run(
        [*command, "-o", tmp_path / "model.qw"],
        check=True,
        env=os.environ | {"TMPDIR": str(temp_directory)},
    )
    actual = qw.load(tmp_path / "model.qw").predict_raw(log.table)
    assert actual.tobytes() == log.fit_and_predict("classifier", log.table, preset="lightgbm")


def test_local_cluster_listens_only_on_loopback(cluster):
    listeners = [entry for entry in psutil.net_connections() if entry.status == psutil.CONN_LISTEN]
    hosts = [ipaddress.ip_address(entry.laddr.ip.removeprefix("::ffff:")) for entry in listeners]
    assert hosts and all(host.is_loopback for host in hosts), listeners
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    arguments = [argument for process in processes for argument in process.cmdline()]
    assert not any(argument.endswith("dashboard.py") for argument in arguments)


# test_fit_resumes_after_worker_failure covers two workers.
@pytest.mark.parametrize(
    ("kind", "worker_count"), [("classifier", 3), ("clicks", 1), ("clicks", 3)]
)
def test_model_is_independent_of_worker_count(cluster, log, local_predictions, kind, worker_count):
    params = PARAMS_BY_KIND[kind] | {"ray_workers": worker_count}
    assert log.fit_and_predict(kind, log.directory, **params) == local_predictions[kind]


def test_counters_sharded_by_key_give_same_model(cluster):
    table = simulate(160_000).log
    params = {"time": "timestamp", "item": "item_id", "max_crosses": 0, "n_estimators": 3}
    expected, actual = (
        qw.ClickModel("click", **params, n_jobs=1, ray_workers=count)
        .fit(table)
        .predict(table[-99:])
        for count in (None, 2)
    )
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("kind", "action"), [("classifier", "kill"), ("clicks", "kill"), ("clicks", "suspend")]
)
def test_fit_resumes_after_worker_failure(
    cluster, log, local_predictions, kind, action, tmp_path, monkeypatch
):
    def stop_worker_after_first_checkpoint():
        while not any(path.stat().st_size for path in tmp_path.iterdir()):
            time.sleep(0.002)
        children = psutil.Process().children(recursive=True)
        worker = next(child for child in children if "ray::Worker" in " ".join(child.cmdline()))
        getattr(worker, action)()

    if action == "suspend":
        monkeypatch.setattr(driver, "HEARTBEAT_TIMEOUT_SECONDS", 10)
    threading.Thread(target=stop_worker_after_first_checkpoint, daemon=True).start()
    params = PARAMS_BY_KIND[kind] | {"ray_workers": 2, "checkpoint": tmp_path}
    with pytest.warns(UserWarning, match="worker was lost"):
        actual = log.fit_and_predict(kind, log.directory, **params)
    assert actual == local_predictions[kind]


def test_input_error_on_worker_propagates_to_driver(cluster, log, monkeypatch):
    monkeypatch.chdir(log.directory.parent)
    with pytest.raises(qw.InputError, match="'clack'"):
        qw.QuickwoodClassifier(ray_workers=2).fit(log.directory.name, "clack")


def test_unschedulable_workers_raise_after_timeout(cluster, log, monkeypatch):
    monkeypatch.setattr(placement, "PLACEMENT_TIMEOUT_SECONDS", 1)
    with pytest.raises(qw.InputError, match="could not schedule ray_workers=1 with 9 CPUs"):
        log.fit_and_predict("clicks", log.directory, ray_workers=1, n_jobs=9)


def test_network_failure_raises_worker_lost_error(run_workers, monkeypatch):
    """Keep this test last: it takes down the namespace's loopback interface."""
    monkeypatch.setattr(allreduce, "LINK_TIMEOUT_SECONDS", 1)
    barrier = threading.Barrier(2, lambda: subprocess.run(["ip", "link", "set", "lo", "down"]))

    def allgather_after_link_failure(context):
        context.communicator.allgather(None)
        barrier.wait()
        context.communicator.allgather(None)

    try:
        with pytest.raises(allreduce.WorkerLostError, match="connection failed"):
            run_workers(2, allgather_after_link_failure)
    finally:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
