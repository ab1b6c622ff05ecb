"""Atomic reservation of CPUs for all workers, so that concurrent fits cannot deadlock."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from quickwood.core.errors import InputError

PLACEMENT_TIMEOUT_SECONDS = 300.0
_POLL_INTERVAL_SECONDS = 1.0


def _compute_threads_per_worker(worker_count: int) -> int:
    """Return the maximum thread count at which live nodes can schedule `worker_count` workers."""
    cpu_counts = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    for thread_count in range(max(cpu_counts), 1, -1):
        if sum(cpu_count // thread_count for cpu_count in cpu_counts) >= worker_count:
            return thread_count
    return 1


@contextmanager
def reserve_cpus(
    worker_count: int, requested_thread_count: int | None
) -> Iterator[tuple[PlacementGroup, int]]:
    """Yield a ready placement group with one bundle per worker, and the CPUs in each bundle.

    Without `requested_thread_count`, the workers divide the cluster. That division is repeated
    while waiting, because Ray reports a failed node as alive until its health checks time out.
    """
    deadline = time.monotonic() + PLACEMENT_TIMEOUT_SECONDS

    def get_thread_count() -> int:
        return requested_thread_count or _compute_threads_per_worker(worker_count)

    while True:
        thread_count = get_thread_count()
        group = placement_group([{"CPU": thread_count}] * worker_count)
        try:
            while thread_count == get_thread_count():
                if group.wait(_POLL_INTERVAL_SECONDS):
                    yield group, thread_count
                    return
                if time.monotonic() > deadline:
                    raise InputError(
                        f"the Ray cluster could not schedule ray_workers={worker_count} with "
                        f"{thread_count} CPUs each within {PLACEMENT_TIMEOUT_SECONDS:g} s"
                    )
        finally:
            remove_placement_group(group)
