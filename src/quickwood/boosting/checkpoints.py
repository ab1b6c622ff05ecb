"""Checkpoints: a log of each tree's splits, from which training is replayed.

Replay skips only the split search. Margins, samples and early stopping are recomputed, so every
boosting method resumes to exactly the model of an uninterrupted fit.
"""

import hashlib
import os
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quickwood.backends.base import BinMatrix
from quickwood.backends.row_shard import RowShard
from quickwood.binning.thresholds import BinThresholds
from quickwood.boosting.params import BoostingParams
from quickwood.collective import CheckpointStore, Communicator
from quickwood.core.errors import InputError

_ENTRY_HEADER = struct.Struct("<III")  # index, length in bytes, CRC-32
_SUFFIX = ".qwtrees"
_NAME_LENGTH = 32
# These do not affect the splits, or only through the gradients, which each entry checks.
_UNHASHED_PARAMS = ("n_estimators", "early_stopping_rounds", "stop_loss", "eval_metric", "loss")


class CheckpointDirectory:
    """A `CheckpointStore` with one append-only file per booster."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = Path(directory)
        self._opened_paths: set[Path] = set()
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"checkpoint must be a directory, got {directory}: {error.strerror}"
            ) from None

    def read(self, name: str) -> list[bytes]:
        """Return the entries of the log `name`, truncating it at the first damaged entry."""
        path = self._directory / (name + _SUFFIX)
        self._opened_paths.add(path)
        entries: list[bytes] = []
        valid_size = 0
        with path.open("a+b") as file:
            file.seek(0)
            while len(header := file.read(_ENTRY_HEADER.size)) == _ENTRY_HEADER.size:
                index, length, checksum = _ENTRY_HEADER.unpack(header)
                entry = file.read(length)
                if index > len(entries) or zlib.crc32(entry, index) != checksum or not entry:
                    break
                entries[index:] = [entry]
                valid_size = file.tell()
            file.truncate(valid_size)
        return entries

    def write(self, name: str, index: int, entry: bytes) -> None:
        """Append `entry` to the log `name`, superseding the entries from `index` on."""
        with (self._directory / (name + _SUFFIX)).open("ab") as file:
            file.write(_ENTRY_HEADER.pack(index, len(entry), zlib.crc32(entry, index)) + entry)

    def delete_logs(self) -> None:
        """Delete the logs that this object has read, and no other files."""
        for path in self._opened_paths:
            path.unlink(missing_ok=True)


class CheckpointLog:
    """The trees of one booster. Each entry starts with a digest of that tree's gradients."""

    def __init__(self, store: CheckpointStore, name: str, is_writer: bool) -> None:
        self._store = store
        self._name = name
        self._is_writer = is_writer
        self._entries = store.read(name)

    def load_tree(self, tree_index: int, digest: bytes) -> bytes | None:
        """Return the serialized tree if its gradients had `digest`. Otherwise end the replay."""
        if tree_index < len(self._entries) and self._entries[tree_index].startswith(digest):
            return self._entries[tree_index][len(digest) :]
        self._entries.clear()
        return None

    def save_tree(self, tree_index: int, digest: bytes, data: bytes) -> None:
        """Store the serialized tree `data`, if this worker is the writer."""
        if self._is_writer:
            self._store.write(self._name, tree_index, digest + data)


def open_checkpoint_log(
    communicator: Communicator,
    shard: RowShard,
    params: BoostingParams,
    thresholds: BinThresholds,
    bin_matrices: Sequence[BinMatrix],
) -> CheckpointLog | None:
    """Return the log of the fit with these inputs, or None if it has no checkpoints.

    A distributed fit has none for a small booster that each worker trains on all rows.
    """
    store = communicator.checkpoint_store
    if store is None or (communicator.allreduce_sum and not shard.allreduce_sum):
        return None
    checksum = 0
    for bins in bin_matrices:
        checksum = bins.compute_checksum(checksum)
    checksums = np.zeros(communicator.worker_count, np.int64)
    checksums[communicator.rank] = checksum
    if shard.allreduce_sum:
        checksums = shard.allreduce_sum(checksums, 0)
    name = _compute_log_name(params, thresholds, checksums)
    return CheckpointLog(store, name, is_writer=communicator.rank == 0)


def _compute_log_name(
    params: BoostingParams, thresholds: BinThresholds, bin_checksums: np.ndarray
) -> str:
    """Return a hash of all inputs of the split search except the gradients."""
    hashed_params = {
        name: np.asarray(value, object).tolist()
        for name, value in vars(params).items()
        if name not in _UNHASHED_PARAMS
    }
    digest = hashlib.sha256(repr(hashed_params).encode())
    for array in (thresholds.values, thresholds.offsets, bin_checksums):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:_NAME_LENGTH]
