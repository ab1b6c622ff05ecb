"""Distributed reading: each worker reads some of a directory's files, and serves their columns."""

from collections.abc import Callable
from itertools import chain
from operator import methodcaller

import numpy as np

from quickwood.collective import Communicator
from quickwood.core.errors import InputError
from quickwood.data.arrow import ArrowArray, ArrowTable, pa
from quickwood.data.io.common import HEAD_ROW_COUNT
from quickwood.data.io.listing import DataFile
from quickwood.data.io.merging import concatenate_batches


def select_local_files(files: list[DataFile], communicator: Communicator) -> list[DataFile]:
    """Return this worker's contiguous range of `files`, balanced by size in bytes."""
    if communicator.worker_count == 1:
        return files
    listing = [(file.path.name, file.path.stat().st_size) for file in files]
    if any(other != listing for other in communicator.allgather(listing)):
        raise InputError(
            "the workers see different files at this path, or the files are changing: "
            f"worker {communicator.rank} lists {len(files)} files"
        )
    sizes = np.array([size + 1 for _, size in listing])  # + 1 keeps the total above zero
    # A file belongs to the worker whose byte range contains the file's midpoint.
    ranks = (2 * sizes.cumsum() - sizes) * communicator.worker_count // (2 * sizes.sum())
    return [file for file, rank in zip(files, ranks, strict=True) if rank == communicator.rank]


def share_batches(
    local_batches: list[ArrowTable], communicator: Communicator
) -> tuple[ArrowTable, int, Callable[[int], ArrowArray]]:
    """Combine the `local_batches` of all workers into one logical table, in rank order.

    Returns a table of the first `HEAD_ROW_COUNT` rows of every worker, the total row count, and a
    function that fetches the whole column at a column index.
    """
    local_tables = [concatenate_batches(local_batches)] if local_batches else []
    # `take` copies the rows, whereas pickling a slice would serialize the whole table.
    local_head_tables = [
        table.take(np.arange(min(table.num_rows, HEAD_ROW_COUNT))) for table in local_tables
    ]
    head_tables = list(chain.from_iterable(communicator.allgather(local_head_tables)))
    if not head_tables:
        raise InputError(f"every file is empty: no rows on {communicator.worker_count} workers")
    head = concatenate_batches(head_tables)
    # Prepending the empty head casts each shard to the unified schema.
    local_shards = [
        (table.num_rows, communicator.put_object(concatenate_batches([head[:0], table])))
        for table in local_tables
    ]
    shards = chain.from_iterable(communicator.allgather(local_shards))
    row_counts, shard_refs = zip(*shards, strict=True)

    def fetch_column(index: int) -> ArrowArray:
        parts = communicator.call_remote(shard_refs, methodcaller("select", [index]))
        return pa.concat_tables(parts).column(0)

    return head, sum(row_counts), fetch_column
