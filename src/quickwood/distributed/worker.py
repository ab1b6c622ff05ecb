"""The Ray actor that runs one rank of a distributed fit."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import ray
from ray.actor import ActorHandle

from quickwood.collective import Communicator, ObjectStore
from quickwood.core.execution import ExecutionContext
from quickwood.core.spilling import BYTES_PER_GIB, MEMORY_LIMIT_VARIABLE, get_memory_limit
from quickwood.distributed.allreduce import SocketAddress, TcpAllreduce


@dataclass(frozen=True)
class RemoteCheckpointStore:
    """A `CheckpointStore` backed by an actor on the driver's node, which outlives any worker."""

    actor: ActorHandle

    def read(self, name: str) -> list[bytes]:
        return ray.get(self.actor.read.remote(name))

    def write(self, name: str, position: int, entry: bytes) -> None:
        self.actor.write.remote(name, position, entry)

    def delete_logs(self) -> None:
        """Delete the checkpoints. Ray runs this after the calling worker's earlier writes."""
        ray.get(self.actor.delete_logs.remote())


@dataclass(frozen=True)
class ClusterSpec:
    """The configuration shared by all workers of a fit. The lists are indexed by rank."""

    workers: list[ActorHandle]
    addresses: list[SocketAddress]
    token: bytes
    checkpoint_store: RemoteCheckpointStore
    min_distributed_values: int
    thread_count: int
    working_directory: Path

    def apply_remote[T, R](self, rank: int, keys: list[int], function: Callable[[T], R]) -> list[R]:
        """Apply `function` to the objects `keys` on the worker `rank`."""
        return ray.get(self.workers[rank].apply_function.remote(keys, function))


@dataclass(frozen=True)
class WorkerResult[R]:
    """The return value of a fit, the distinct warnings of all workers, and rank 0's traffic."""

    value: R
    warnings: list[Warning | str]
    traffic: dict[str, int]


def _configure_process(cluster: ClusterSpec, rank: int) -> None:
    """Use the driver's working directory, and divide the node's memory among its workers."""
    if cluster.working_directory.is_dir():
        os.chdir(cluster.working_directory)
    hosts = [host for host, _ in cluster.addresses]
    memory_limit = get_memory_limit() / hosts.count(hosts[rank])
    os.environ[MEMORY_LIMIT_VARIABLE] = str(memory_limit / BYTES_PER_GIB)


class Worker:
    """A threaded actor: one thread runs the fit, while others serve heartbeats and remote calls."""

    def __init__(self) -> None:
        self._allreduce = TcpAllreduce(ray.util.get_node_ip_address())
        self._object_store = ObjectStore()

    def get_address(self) -> SocketAddress:
        """Return the all-reduce address. The driver also calls this as a heartbeat."""
        return self._allreduce.address

    def apply_function[T, R](self, keys: list[int], function: Callable[[T], R]) -> list[R]:
        """Apply `function` to the objects `keys` of this worker."""
        return self._object_store.apply_function(keys, function)

    def run_fit[R](
        self, fit: Callable[[ExecutionContext], R], rank: int, cluster: ClusterSpec
    ) -> WorkerResult[R] | None:
        """Run `fit` as the worker `rank`. Only rank 0 returns the result."""
        _configure_process(cluster, rank)
        self._allreduce.connect_peers(rank, cluster.addresses, cluster.token)
        communicator = Communicator(
            rank=rank,
            worker_count=len(cluster.workers),
            allreduce_sum=self._allreduce.allreduce_sum,
            apply_remote=cluster.apply_remote,
            object_store=self._object_store,
            min_distributed_values=cluster.min_distributed_values,
            checkpoint_store=cluster.checkpoint_store,
        )
        with warnings.catch_warnings(record=True) as caught_warnings:
            value = fit(ExecutionContext(cluster.thread_count, communicator=communicator))
        messages_by_rank = communicator.allgather([warning.message for warning in caught_warnings])
        # Not closed on failure: the driver must see the cause, not the peers' connection errors.
        self._allreduce.close()
        if rank:
            return None
        cluster.checkpoint_store.delete_logs()
        distinct_messages = {
            str(message): message for messages in messages_by_rank for message in messages
        }
        return WorkerResult(value, list(distinct_messages.values()), self._allreduce.traffic)
