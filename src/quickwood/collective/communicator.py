"""One worker's interface to the other workers, independent of the transport."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from quickwood.collective.object_store import ObjectRef, ObjectStore

# (values, checksum) -> the sum of `values` over all workers, which must pass equal checksums.
type AllreduceSum = Callable[[np.ndarray, int], np.ndarray]
# (rank, keys, function) -> `ObjectStore.apply_function` on that worker, even while it is busy.
type RemoteApply = Callable[[int, list[int], Callable[[Any], Any]], list[Any]]


class CheckpointStore(Protocol):
    """Named, append-only logs of checkpoint entries."""

    def read(self, name: str) -> list[bytes]:
        """Return the entries of the log `name`."""

    def write(self, name: str, position: int, entry: bytes, /) -> None:
        """Truncate the log `name` to `position` entries, and append `entry`."""


@dataclass(frozen=True)
class Communicator:
    """Collective operations and remote calls among the workers of one fit.

    `allgather` and `distribute_items` are collective: all workers must call them together. Any
    thread may call `put_object` and `call_remote` independently.

    Attributes
    ----------
    rank : int, default=0
        This worker's index.
    worker_count : int, default=1
    allreduce_sum : callable or None, default=None
        None outside a distributed fit.
    apply_remote : callable or None, default=None
        None outside a distributed fit.
    object_store : ObjectStore
        The values that this worker owns.
    min_distributed_values : int, default=0
        Below this many matrix values, each worker trains a booster on all rows by itself.
    checkpoint_store : CheckpointStore or None, default=None
    """

    rank: int = 0
    worker_count: int = 1
    allreduce_sum: AllreduceSum | None = None
    apply_remote: RemoteApply | None = None
    object_store: ObjectStore = field(default_factory=ObjectStore)
    min_distributed_values: int = 0
    checkpoint_store: CheckpointStore | None = None

    def get_local_range(self, count: int) -> slice:
        """Return this worker's contiguous part of `range(count)`."""
        start = self.rank * count // self.worker_count
        return slice(start, (self.rank + 1) * count // self.worker_count)

    def allgather[T](self, value: T) -> list[T]:
        """Return every worker's `value`, in rank order."""
        if self.allreduce_sum is None:
            return [value]
        # Each worker fills its own segment of a zeroed buffer, so the sum is the concatenation.
        pickled = pickle.dumps(value)
        sizes = np.zeros(self.worker_count, np.int64)
        sizes[self.rank] = len(pickled)
        ends = self.allreduce_sum(sizes, 0).cumsum()
        buffer = np.zeros(ends[-1], np.uint8)
        np.split(buffer, ends)[self.rank][:] = np.frombuffer(pickled, np.uint8)
        segments = np.split(self.allreduce_sum(buffer, 0), ends)
        return [
            value if rank == self.rank else pickle.loads(segments[rank].data)
            for rank in range(self.worker_count)
        ]

    def distribute_items[T, R](
        self, items: Iterable[T], map_local: Callable[[Iterable[T]], list[R]]
    ) -> list[R]:
        """Process each item on one worker with `map_local`, and return all results in order.

        An `ObjectRef` is assigned to its owner, and any other item round-robin.
        """
        if self.worker_count == 1:
            return map_local(items)
        self._collect_garbage()
        items = list(items)
        ranks = [self._assign_rank(item, index) for index, item in enumerate(items)]
        local_items = [item for item, rank in zip(items, ranks, strict=True) if rank == self.rank]
        results_by_rank = [iter(results) for results in self.allgather(map_local(local_items))]
        return [next(results_by_rank[rank]) for rank in ranks]

    def _assign_rank(self, item: object, index: int) -> int:
        if isinstance(item, ObjectRef) and item.owner_rank is not None:
            return item.owner_rank
        return index % self.worker_count

    def _collect_garbage(self) -> None:
        unreferenced_keys = self.object_store.find_unreferenced_keys()
        self.allgather(None)  # a barrier: after it, no worker can still request these objects
        self.object_store.remove_objects(unreferenced_keys)

    def put_object[T](self, value: T) -> ObjectRef[T]:
        """Keep `value` on this worker, and return a reference that is cheap to send."""
        if self.worker_count == 1:
            return ObjectRef(value)
        return self.object_store.put_object(value, self.rank)

    def call_remote[T, R](
        self, references: Sequence[ObjectRef[T]], function: Callable[[T], R]
    ) -> list[R]:
        """Apply `function` to each referenced value on its owner. Results may be read-only."""
        results_by_owner = {}
        for owner_rank in {reference.owner_rank for reference in references}:
            owned = [reference for reference in references if reference.owner_rank == owner_rank]
            if owner_rank is None or owner_rank == self.rank:
                results = [function(reference.value) for reference in owned]
            else:
                assert self.apply_remote is not None
                keys = [reference.key for reference in owned]
                results = self.apply_remote(owner_rank, keys, function)
            results_by_owner[owner_rank] = iter(results)
        return [next(results_by_owner[reference.owner_rank]) for reference in references]


LOCAL_COMMUNICATOR = Communicator()
