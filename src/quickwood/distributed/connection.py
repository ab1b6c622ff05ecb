"""Connecting to the Ray cluster in `RAY_ADDRESS`, or starting a private one."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import ray
from ray._private import node, ray_constants

from quickwood.core.errors import InputError

_LOCAL_ENVIRONMENT = {
    # With multi-node support enabled, Ray replaces 127.0.0.1 by a routable address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # At Ray's default niceness of 15, any other busy process starves the workers.
    "RAY_worker_niceness": "0",
}
# Ray appends about 70 bytes to name its Unix sockets, whose paths are limited to 103.
_MAX_TEMP_DIRECTORY_BYTES = 30


def connect_to_cluster(local_cpu_count: int) -> AbstractContextManager[None]:
    """Return a context in which Ray is initialized, with a local cluster as the fallback."""
    if ray.is_initialized():
        return nullcontext()
    address = os.environ.get("RAY_ADDRESS", "")
    if address not in ("", "local"):
        return _connect_to_address(address)
    return start_local_cluster(local_cpu_count)


@contextmanager
def _connect_to_address(address: str) -> Iterator[None]:
    try:
        with _disable_uv_hook():
            ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot connect to RAY_ADDRESS={address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()  # disconnects, and leaves the cluster running


@contextmanager
def start_local_cluster(cpu_count: int) -> Iterator[None]:
    """Run a cluster that listens only on loopback and makes no outbound connections."""
    environment = dict(_LOCAL_ENVIRONMENT)
    if len(os.fsencode(tempfile.gettempdir())) > _MAX_TEMP_DIRECTORY_BYTES:
        environment["RAY_TMPDIR"] = os.environ.get("RAY_TMPDIR", "/tmp")
    with (
        _override_environment(environment),
        _disable_uv_hook(),
        override_ray_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # The API server queries cloud metadata endpoints, even with the dashboard and usage
        # statistics disabled. Ray does not need it here, but has no option to omit it.
        override_ray_attribute(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        ray.init(
            address="local",
            num_cpus=cpu_count,
            num_gpus=0,
            resources={"TPU": 0},  # TPU detection also queries a metadata endpoint
            include_dashboard=False,
            logging_level=logging.ERROR,
        )
        try:
            yield
        finally:
            ray.shutdown()


def _disable_uv_hook() -> AbstractContextManager[None]:
    """Disable Ray's `uv run` hook, which uploads the working directory to every worker.

    Ray reads the environment variable for this only when it is imported.
    """
    return override_ray_attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


@contextmanager
def override_ray_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set Ray's private `owner.name` to `value` in the block. Raise RuntimeError if absent."""
    if not hasattr(owner, name):
        raise RuntimeError(
            f"Ray {ray.__version__} has no attribute {name}: "
            "install a version that the extra quickwood[ray] allows"
        )
    original_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original_value)


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    original_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(original_values)
