"""Division of a table's rows into chunks, which bounds the memory of their features."""

from collections.abc import Iterator

CHUNK_ROWS = 1 << 16


def iter_chunks(row_count: int, start: int = 0) -> Iterator[slice]:
    """Yield consecutive slices of at most `CHUNK_ROWS` rows, from `start` to `row_count`."""
    starts = range(start, row_count, CHUNK_ROWS)
    return (slice(first, min(first + CHUNK_ROWS, row_count)) for first in starts)
