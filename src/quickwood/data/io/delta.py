"""The files of a Delta table's current version, from its transaction log.

The log is specified at https://github.com/delta-io/delta/blob/master/PROTOCOL.md.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from quickwood.core.errors import InputError

DELTA_LOG_DIRECTORY = "_delta_log"

_COMMIT_PATTERN = re.compile(r"\d+\.json")
_CHECKPOINT_PATTERN = re.compile(r"\d+\.checkpoint(?:\.\d+\.(\d+))?\.parquet")


def read_active_files(table_directory: Path) -> dict[Path, dict[str, str | None]]:
    """Replay the log, and return the partition values of each current file by its resolved path."""
    additions: dict[str, dict[str, Any]] = {}
    settings: dict[str, str] = {}
    for action in _read_actions(table_directory / DELTA_LOG_DIRECTORY):
        if action.get("sidecar"):
            raise _create_unsupported_error(table_directory, "V2 checkpoints")
        if metadata := action.get("metaData"):
            settings = dict(metadata.get("configuration") or {})
        if removal := action.get("remove"):
            # A commit replaces a deletion vector by removing and adding one file, in any order.
            current = additions.get(removal["path"], {})
            if current.get("deletionVector") == removal.get("deletionVector"):
                additions.pop(removal["path"], None)
        if addition := action.get("add"):
            additions[addition["path"]] = addition
    if settings.get("delta.columnMapping.mode", "none") != "none":
        raise _create_unsupported_error(table_directory, "column mapping")
    if any(addition.get("deletionVector") for addition in additions.values()):
        raise _create_unsupported_error(table_directory, "deletion vectors")
    return {
        (table_directory / unquote(path)).resolve(strict=True): dict(
            addition.get("partitionValues") or {}
        )
        for path, addition in additions.items()
    }


def _read_actions(log_directory: Path) -> Iterator[dict[str, Any]]:
    """Yield the actions of the latest complete checkpoint, and then of every later commit."""
    import pyarrow.parquet

    commits: dict[int, Path] = {}
    checkpoint_parts: dict[tuple[int, int], list[Path]] = {}  # by (version, part count)
    for path in log_directory.iterdir():
        version_text = path.name.partition(".")[0]
        if _COMMIT_PATTERN.fullmatch(path.name):
            commits[int(version_text)] = path
        elif match := _CHECKPOINT_PATTERN.fullmatch(path.name):
            checkpoint_parts.setdefault((int(version_text), int(match[1] or 1)), []).append(path)
    complete_keys = (key for key, parts in checkpoint_parts.items() if len(parts) == key[1])
    checkpoint_key = max(complete_keys, default=(-1, 0))
    for path in checkpoint_parts.get(checkpoint_key, ()):
        yield from pyarrow.parquet.ParquetFile(path).read().to_pylist()
    for version in range(checkpoint_key[0] + 1, max(commits, default=0) + 1):
        if version not in commits:
            raise InputError(f"{log_directory} lacks the commit of version {version}")
        try:
            yield from map(json.loads, filter(None, commits[version].read_bytes().splitlines()))
        except ValueError as error:
            raise InputError(f"{commits[version]} is not valid JSON Lines ({error})") from None


def _create_unsupported_error(table_directory: Path, feature: str) -> InputError:
    return InputError(
        f"the Delta table {table_directory} uses {feature}: "
        "read it with a Delta Lake library, and pass the resulting table"
    )
