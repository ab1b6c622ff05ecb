"""Runs the tests that start Ray, in a network namespace that has no route out."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("ray")

ENABLE_LOOPBACK = 'ip link set lo up && exec "$@"'
NAMESPACE_PREFIX = ["unshare", "--map-root-user", "--net", "sh", "-c", ENABLE_LOOPBACK, "sh"]


def can_create_namespace():
    return shutil.which("unshare") and subprocess.run([*NAMESPACE_PREFIX, "true"]).returncode == 0


@pytest.mark.skipif(not can_create_namespace(), reason="requires the Linux commands unshare and ip")
@pytest.mark.parametrize("suite", ["isolated_ray.py", "isolated_multi_node.py"])
def test_ray_suite_passes_in_network_namespace(suite):
    suite_path = Path(__file__).with_name(suite)
    result = subprocess.run(
        [*NAMESPACE_PREFIX, sys.executable, "-m", "pytest", "-q", "-x", suite_path],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-6000:]
