"""The driver of a fit on Ray: it starts the workers, monitors them and restarts them on failure."""

import logging
import secrets
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from quickwood.boosting.checkpoints import CheckpointDirectory
from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext, count_usable_cores
from quickwood.core.progress import report_progress
from quickwood.distributed.allreduce import TOKEN_BYTES, SocketAddress, WorkerLostError
from quickwood.distributed.connection import connect_to_cluster
from quickwood.distributed.placement import reserve_cpus
from quickwood.distributed.worker import ClusterSpec, RemoteCheckpointStore, Worker, WorkerResult

# Below this many matrix values, growing a tree takes less time than its all-reduce round trips.
MIN_DISTRIBUTED_VALUES = 5_000_000
MAX_RESTARTS = 3
HEARTBEAT_TIMEOUT_SECONDS = 300.0
_STARTUP_TIMEOUT_SECONDS = 300.0
_HEARTBEATS_PER_TIMEOUT = 10
_MAX_CONCURRENT_ACTOR_CALLS = 8

_logger = logging.getLogger("quickwood")


def run_on_ray[R](
    fit: Callable[[ExecutionContext], R],
    n_jobs: int | None,
    worker_count: int,
    checkpoint: str | PathLike[str] | None,
) -> R:
    """Run `fit` on `worker_count` Ray actors. If one is lost, resume all from the checkpoint.

    Unless `n_jobs` is positive, the workers divide the cluster's CPUs evenly.
    """
    thread_count = None
    if n_jobs is not None and n_jobs > 0:
        thread_count = ExecutionContext.from_n_jobs(n_jobs).thread_count
    with ExitStack() as stack:
        cpu_count = max(count_usable_cores(), worker_count * (thread_count or 1))
        stack.enter_context(connect_to_cluster(cpu_count))
        directory = Path(checkpoint or stack.enter_context(TemporaryDirectory())).absolute()
        CheckpointDirectory(directory)  # fails before any worker starts if it cannot be created
        fit_reference = ray.put(fit)
        failure_count = 0
        while True:
            try:
                report_progress("starting Ray workers")
                with reserve_cpus(worker_count, thread_count) as (group, bundle_cpu_count):
                    return _run_attempt(fit_reference, group, bundle_cpu_count, directory).value
            except RayError as error:
                cause = error.cause if isinstance(error, RayTaskError) else error
                if not isinstance(cause, RayError | WorkerLostError):
                    raise cause from None
                failure_count += 1
                if failure_count > MAX_RESTARTS:
                    message = f"Ray workers were lost {failure_count} times: {cause}"
                    raise InputError(message) from None
                warnings.warn(
                    "a Ray worker was lost: resuming from the last checkpointed tree "
                    f"(restart {failure_count} of {MAX_RESTARTS})",
                    stacklevel=2,
                )


def _run_attempt(
    fit_reference: ray.ObjectRef,
    group: PlacementGroup,
    thread_count: int,
    checkpoint_directory: Path,
) -> WorkerResult:
    """Start the actors, run the fit once, stop the actors and reissue their warnings."""
    driver_node = NodeAffinitySchedulingStrategy(
        ray.get_runtime_context().get_node_id(), soft=False
    )
    checkpoint_actor = _start_actor(
        CheckpointDirectory, checkpoint_directory, num_cpus=0, scheduling_strategy=driver_node
    )
    workers = [
        _start_actor(
            Worker,
            num_cpus=thread_count,
            max_concurrency=_MAX_CONCURRENT_ACTOR_CALLS,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
        )
        for rank in range(group.bundle_count)
    ]
    try:
        cluster = ClusterSpec(
            workers=workers,
            addresses=_get_addresses(workers, _STARTUP_TIMEOUT_SECONDS),
            token=secrets.token_bytes(TOKEN_BYTES),
            checkpoint_store=RemoteCheckpointStore(checkpoint_actor),
            min_distributed_values=MIN_DISTRIBUTED_VALUES,
            thread_count=thread_count,
            working_directory=Path.cwd(),
        )
        report_progress("training on Ray")
        futures: list[ray.ObjectRef] = [
            worker.run_fit.remote(fit_reference, rank, cluster)
            for rank, worker in enumerate(workers)
        ]
        result = _wait_for_result(workers, futures)
    finally:
        for actor in (*workers, checkpoint_actor):
            ray.kill(actor)
    _logger.info(
        "the Ray workers all-reduced %(bytes)d bytes each, in %(calls)d round trips", result.traffic
    )
    for warning in result.warnings:
        warnings.warn(warning, stacklevel=2)
    return result


def _start_actor(actor_class: type, *arguments: object, **options: object) -> ActorHandle:
    return cast(ActorHandle, ray.remote(actor_class).options(**options).remote(*arguments))


def _get_addresses(workers: list[ActorHandle], timeout: float) -> list[SocketAddress]:
    return ray.get([worker.get_address.remote() for worker in workers], timeout=timeout)


def _wait_for_result(workers: list[ActorHandle], futures: list[ray.ObjectRef]) -> WorkerResult:
    """Return the result of rank 0. Raise as soon as any worker fails or misses a heartbeat."""
    heartbeat_interval = HEARTBEAT_TIMEOUT_SECONDS / _HEARTBEATS_PER_TIMEOUT
    pending_futures = futures
    while futures[0] in pending_futures:
        finished_futures, pending_futures = ray.wait(pending_futures, timeout=heartbeat_interval)
        ray.get(finished_futures)
        _get_addresses(workers, HEARTBEAT_TIMEOUT_SECONDS)
    return ray.get(futures[0])
