"""Spilling large arrays to disk under memory pressure.

Spilled arrays are memory-mapped from anonymous temporary files, so the operating system decides
which pages stay in memory, and removes the files however the process exits.
"""

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from quickwood.core.errors import InputError

type ArrayShape = int | tuple[int | np.integer, ...]

MEMORY_LIMIT_VARIABLE = "QUICKWOOD_MEMORY_GB"
BYTES_PER_GIB = 2**30

# Data spills once the process uses this fraction of its memory limit. Data that is read less often
# spills earlier. The remainder is for gradients and margins, which every tree rewrites.
RAW_SPILL_FRACTION = 1 / 16
DERIVED_SPILL_FRACTION = 1 / 8
BINNED_SPILL_FRACTION = 1 / 2

_MIN_SPILL_BYTES = 1 << 22
# The file that holds the memory limit, by controller name: "" in cgroup v2, "memory" in v1.
_CGROUP_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits in bytes of this process's control groups and their ancestors."""
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controller, group_path = line.split(":", 2)
        if controller not in _CGROUP_LIMIT_FILES:
            continue
        for group in (Path(group_path), *Path(group_path).parents):
            path = Path(f"/sys/fs/cgroup/{controller}{group}/{_CGROUP_LIMIT_FILES[controller]}")
            if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
                yield int(text)


@cache
def _get_system_memory_limit() -> int:
    import psutil

    return min([psutil.virtual_memory().total, *_read_cgroup_limits()])


def get_memory_limit() -> float:
    """Return the bytes this process may use: `QUICKWOOD_MEMORY_GB`, or else the system's limit."""
    configured = os.environ.get(MEMORY_LIMIT_VARIABLE)
    try:
        return float(configured) * BYTES_PER_GIB if configured else _get_system_memory_limit()
    except ValueError:
        raise InputError(f"{MEMORY_LIMIT_VARIABLE} must be a number, got {configured!r}") from None


def should_spill(byte_count: int, spill_fraction: float) -> bool:
    """Whether `byte_count` more bytes would exceed `spill_fraction` of the memory limit."""
    if not byte_count:
        return False
    if byte_count < _MIN_SPILL_BYTES and MEMORY_LIMIT_VARIABLE not in os.environ:
        return False
    import psutil

    usage = psutil.Process().memory_info()
    private_bytes = usage.rss - getattr(usage, "shared", 0)
    return private_bytes + byte_count > spill_fraction * get_memory_limit()


@contextmanager
def open_spill_file() -> Iterator[IO[bytes]]:
    """Open an anonymous temporary file. Its memory maps stay valid after the `with` block."""
    try:
        with tempfile.TemporaryFile(prefix="quickwood-") as file:
            yield file
    except OSError as error:
        raise InputError(
            f"the data does not fit in memory, and spilling to {tempfile.gettempdir()} failed "
            f"({error.strerror}): set TMPDIR to a directory with more free space"
        ) from None


def map_file(file: IO[bytes]) -> mmap.mmap:
    """Flush `file` and return a writable memory map of all of it."""
    file.flush()
    return mmap.mmap(file.fileno(), 0)


def _count_bytes(shape: ArrayShape, dtype: DTypeLike) -> int:
    return int(np.prod(np.asarray(shape))) * np.dtype(dtype).itemsize


def allocate_on_disk(shape: ArrayShape, dtype: DTypeLike) -> np.ndarray:
    """Return an array of zeros backed by a spill file."""
    byte_count = _count_bytes(shape, dtype)
    with open_spill_file() as file:
        # Without reserving the blocks, a full disk would cause a SIGBUS on a later write.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, byte_count)
        file.truncate(byte_count)
        return np.frombuffer(map_file(file), dtype).reshape(shape)


def allocate_spillable(shape: ArrayShape, dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialized array for write-once derived data, on disk under memory pressure."""
    if should_spill(_count_bytes(shape, dtype), DERIVED_SPILL_FRACTION):
        return allocate_on_disk(shape, dtype)
    return np.empty(shape, dtype)


def spill_if_needed(array: np.ndarray) -> np.ndarray:
    """Return `array`, or a copy of it on disk under memory pressure."""
    if not should_spill(array.nbytes, DERIVED_SPILL_FRACTION):
        return array
    with open_spill_file() as file:
        array.tofile(file)
        return np.frombuffer(map_file(file), array.dtype).reshape(array.shape)
