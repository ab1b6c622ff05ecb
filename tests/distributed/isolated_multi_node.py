"""A Ray head and two nodes, each in its own network namespace. test_ray.py isolates all three."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

import quickwood as qw

assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]

HEAD_ADDRESS = "10.99.0.1:6379"
RAY_START = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
RAY_ENVIRONMENT = {
    "RAY_worker_niceness": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_failure_threshold": "3",
}
RUN_DISTRIBUTED_CLI = (
    "from quickwood.distributed import driver; driver.MIN_DISTRIBUTED_VALUES = 0\n"
    "from quickwood.cli import main; main()"
)


def run_shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def kill_process_tree(process):
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        for member in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def start_ray(stack, prefix, host, *options):
    """Start a Ray node until `stack` closes, and return its process once it has joined."""
    directory = stack.enter_context(TemporaryDirectory(dir="/tmp"))
    log_path = Path(directory, "output.log")
    command = [
        *prefix,
        *RAY_START,
        f"--node-ip-address={host}",
        f"--temp-dir={directory}",
        *options,
    ]
    with log_path.open("w") as log_file:
        process = subprocess.Popen(
            [*command, "--object-store-memory=100000000"],
            env=os.environ | RAY_ENVIRONMENT | {"PYTHONUNBUFFERED": "1"},
            stdout=log_file,
            stderr=log_file,
        )
    stack.callback(process.wait)
    stack.callback(kill_process_tree, process)
    wait_until(lambda: "Ray runtime started" in log_path.read_text() or process.poll() is not None)
    assert process.poll() is None, log_path.read_text()
    return process


def start_worker_node(stack, index):
    """Create a network namespace on the bridge, and start a node with two CPUs in it."""
    namespace_process = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; exec sleep 3600"], stdout=subprocess.PIPE
    )
    stack.enter_context(namespace_process)
    stack.callback(namespace_process.kill)
    namespace_process.stdout.readline()  # the namespace now exists
    host, prefix = f"10.99.0.{index}", ["nsenter", f"--net=/proc/{namespace_process.pid}/ns/net"]
    run_shell(f"""
        ip link add node{index} type veth peer name eth0 netns {namespace_process.pid}
        ip link set node{index} master bridge0 up
        {" ".join(prefix)} sh -ec '
            ip link set lo up; ip address add {host}/24 dev eth0; ip link set eth0 up'
    """)
    return start_ray(stack, prefix, host, f"--address={HEAD_ADDRESS}", "--num-cpus=2")


@pytest.fixture
def worker_nodes():
    run_shell("""
        ip link add bridge0 type bridge
        ip address add 10.99.0.1/24 dev bridge0
        ip link set bridge0 up
    """)
    with ExitStack() as stack:
        start_ray(stack, [], "10.99.0.1", "--head", "--num-cpus=0", "--include-dashboard=false")
        yield [start_worker_node(stack, index) for index in (2, 3)]


def test_cli_uses_ray_address_and_survives_node_failure(worker_nodes, log, tmp_path):
    checkpoint, model_path = tmp_path / "checkpoint", tmp_path / "model.qw"
    command = [sys.executable, "-c", RUN_DISTRIBUTED_CLI, "train", log.directory, "-o", model_path]
    command += ["--target", "click", "--task", "classify", "--ray-workers", "2"]
    command += ["--set", "preset=lightgbm", "--set", "n_estimators=300", "--checkpoint", checkpoint]
    environment = os.environ | {"RAY_ADDRESS": HEAD_ADDRESS}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as trainer:
        wait_until(
            lambda: (
                trainer.poll() is not None
                or any(path.stat().st_size for path in checkpoint.glob("*"))
            )
        )
        kill_process_tree(worker_nodes[1])
        _, messages = trainer.communicate()
    assert trainer.returncode == 0, messages
    assert "worker was lost" in messages
    expected = log.fit_and_predict("classifier", log.table, preset="lightgbm", n_estimators=300)
    assert qw.load(model_path).predict_raw(log.table).tobytes() == expected
