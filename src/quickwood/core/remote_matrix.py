"""Matrices that are distributed over workers and fetched lazily, by row."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter

import numpy as np

from quickwood.core.execution import ExecutionContext
from quickwood.core.spilling import allocate_spillable


@dataclass(frozen=True)
class RemoteMatrix[M]:
    """A lazy matrix. Indexing selects rows, and `materialize_matrix` fetches them.

    Rows are selected by an ascending array of indices, or by a slice without a step.
    """

    fetch_rows: Callable[[np.ndarray | slice], M]
    shape: tuple[int, int]

    def __getitem__(self, rows: np.ndarray | slice) -> "RemoteMatrix[M]":
        column_count = self.shape[1]
        if isinstance(rows, np.ndarray):
            return RemoteMatrix(
                lambda subset: self.fetch_rows(rows[subset]), (len(rows), column_count)
            )
        row_range = range(self.shape[0])[rows]

        def fetch_subset(subset: np.ndarray | slice) -> M:
            if isinstance(subset, slice):
                return self.fetch_rows(slice(row_range[subset].start, row_range[subset].stop))
            return self.fetch_rows(subset + row_range.start)

        return RemoteMatrix(fetch_subset, (len(row_range), column_count))


def materialize_matrix[M](matrix: M | RemoteMatrix[M]) -> M:
    """Fetch all rows of a `RemoteMatrix`. Return any other matrix unchanged."""
    if isinstance(matrix, RemoteMatrix):
        return matrix.fetch_rows(slice(0, matrix.shape[0]))
    return matrix


def _intersect_rows(rows: np.ndarray | slice, start: int, end: int) -> np.ndarray | slice | None:
    """Return the `rows` in [start, end), relative to `start`, or None if there are none."""
    if isinstance(rows, slice):
        overlap = slice(max(rows.start - start, 0), min(rows.stop, end) - start)
        return overlap if overlap.start < overlap.stop else None
    indices = rows[rows.searchsorted(start) : rows.searchsorted(end)] - start
    return indices if len(indices) else None


def stack_worker_rows(
    context: ExecutionContext, local_rows: np.ndarray
) -> np.ndarray | RemoteMatrix[np.ndarray]:
    """Stack every worker's 2-D `local_rows` in rank order. This is a collective call."""
    communicator = context.communicator
    if communicator.worker_count == 1:
        return local_rows
    shards = communicator.allgather((len(local_rows), communicator.put_object(local_rows)))
    row_counts, references = zip(*shards, strict=True)
    offsets = np.cumsum([0, *row_counts]).tolist()
    column_count = local_rows.shape[1]

    def fetch_rows(rows: np.ndarray | slice) -> np.ndarray:
        blocks = []
        for reference, (start, end) in zip(references, pairwise(offsets), strict=True):
            if (shard_rows := _intersect_rows(rows, start, end)) is not None:
                blocks += communicator.call_remote([reference], itemgetter(shard_rows))
        if len(blocks) == 1:
            return blocks[0]
        stacked = allocate_spillable((sum(map(len, blocks)), column_count), local_rows.dtype)
        # The empty first block makes this valid when no rows are selected.
        return np.concatenate([local_rows[:0], *blocks], out=stacked)

    return RemoteMatrix(fetch_rows, (offsets[-1], column_count))
