"""Expansion of paths, directories, globs and standard input to an ordered list of data files."""

import glob
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO
from urllib.parse import unquote

from quickwood.core.errors import InputError
from quickwood.data.io.delta import DELTA_LOG_DIRECTORY, read_active_files

type SinglePath = str | os.PathLike[str]
type PathSource = SinglePath | Sequence[SinglePath]
"""A file, a directory, a glob or "-" for standard input, or a list of them."""

STANDARD_INPUT = "-"

_HIVE_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_NON_DATA_NAME_PATTERN = re.compile(
    r"(readme|licen[sc]e|changelog)(\.txt)?|thumbs\.db|~\$.*"
    r"|.*\.(md|rst|pdf|html|png|jpe?g|svg|py|ipynb|sh|sql|ya?ml|toml|ini|crc|md5|sha\d*|qw|onnx)",
    re.IGNORECASE,
)
_TEMPORARY_NAME_PATTERN = re.compile(r".*(~|\.(bak|orig|tmp|inprogress|crdownload))", re.IGNORECASE)
_HIDDEN_DATA_NAME_PATTERN = re.compile(
    r"_.*\.(csv|tsv|jsonl|ndjson|parquet)(\.(gz|bz2|zst))?", re.IGNORECASE
)
_SUFFIX_BY_MAGIC_BYTES = {b"\x1f\x8b": ".gz", b"(\xb5/\xfd": ".zst", b"BZh9": ".bz2"}


@dataclass(frozen=True)
class DataFile:
    """A file to read.

    Attributes
    ----------
    path : Path
        A seekable file, which is a temporary copy if the source is a pipe.
    name : str
        The original path, for messages and for the choice of encoding.
    partitions : mapping of str to str or None
        The constant columns that directories such as country=DE define.
    """

    path: Path
    name: str
    partitions: Mapping[str, str | None] = field(default_factory=dict)


def to_path_list(source: PathSource) -> list[Path]:
    paths: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    if not paths or not all(isinstance(path, str | os.PathLike) and path != "" for path in paths):
        raise InputError(f"path must be a path or a non-empty list of paths, got {source!r:.60}")
    return [Path(path).expanduser() for path in paths]


def describe_source(source: PathSource) -> str:
    first_path, *other_paths = to_path_list(source)
    return f"{first_path} and {len(other_paths):,} more" if other_paths else str(first_path)


def get_natural_sort_key(path: Path) -> list[list[str | int]]:
    """Return a key that compares runs of digits by value, so that day_2 precedes day_10."""
    return [
        [int(run) if index % 2 else run for index, run in enumerate(re.split(r"(\d+)", part))]
        for part in path.parts
    ]


def is_stream(path: Path) -> bool:
    return str(path) == STANDARD_INPUT or path.is_fifo()


def is_glob(path: Path) -> bool:
    return glob.has_magic(str(path)) and not path.exists()


def expand_glob(pattern: Path) -> list[Path]:
    """Return the paths matching `pattern`, unless a wildcard matched a hidden directory."""
    matches = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    return [
        match
        for match in matches
        if not any(map(_is_hidden, set(match.parent.parts) - set(pattern.parts)))
    ]


def iterate_paths(source: PathSource) -> Iterator[Path]:
    """Yield the paths of `source` and of the data files under them, without opening any."""
    for path in to_path_list(source):
        for entry in expand_glob(path) if is_glob(path) else [path]:
            yield entry
            if entry.is_dir():
                for child in entry.iterdir():
                    yield from _walk_files(child, frozenset())


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


@contextmanager
def open_data_files(source: PathSource) -> Iterator[list[DataFile]]:
    """Yield the files of `source`: lists in order, directories and globs in natural order."""
    paths = to_path_list(source)
    with ExitStack() as stack:
        files = []
        for path in paths:
            partitions = _parse_partitions(path.parent) if len(paths) > 1 else {}
            if str(path) == STANDARD_INPUT:
                files.append(stack.enter_context(_copy_stream(sys.stdin.buffer, path)))
            elif path.is_file():
                files.append(DataFile(path, str(path), partitions))
            elif path.is_dir():
                files += _list_files(path.iterdir(), path if len(paths) == 1 else None)
            elif is_glob(path):
                files += _list_files(expand_glob(path), None)
            else:
                pipe = stack.enter_context(path.open("rb"))
                files.append(stack.enter_context(_copy_stream(pipe, path)))
        if files != [DataFile(paths[0], str(paths[0]))]:  # one named file is always read
            files = list(_drop_superseded_files(files))
        if not files:
            raise InputError("no data file was found")
        yield files


@contextmanager
def _copy_stream(stream: BinaryIO, path: Path) -> Iterator[DataFile]:
    """Copy `stream` to a seekable temporary file, since readers read the first bytes twice."""
    with TemporaryDirectory() as directory:
        head = stream.read(max(map(len, _SUFFIX_BY_MAGIC_BYTES)))
        suffixes = (
            suffix
            for magic_bytes, suffix in _SUFFIX_BY_MAGIC_BYTES.items()
            if head.startswith(magic_bytes)
        )
        suffix = next(suffixes, "")
        copy_path = Path(directory, path.name.removesuffix(suffix) + suffix)
        with copy_path.open("wb") as file:
            file.write(head)
            shutil.copyfileobj(stream, file)
        yield DataFile(copy_path, str(path))


def _list_files(entries: Iterable[Path], root: Path | None) -> list[DataFile]:
    """List the data files among and under `entries`, with the partitions below `root`."""
    path_by_target: dict[Path, Path] = {}
    paths = (path for entry in entries for path in _walk_files(entry, frozenset()))
    # A link such as "latest" may lead to files that are also listed under their own names.
    for path in sorted(paths, key=lambda path: (_count_links(path), path)):
        path_by_target.setdefault(path.resolve(), path)
    return [
        DataFile(path, str(path), _parse_partitions(path.parent.relative_to(root or path.anchor)))
        for path in sorted(path_by_target.values(), key=get_natural_sort_key)
    ]


def _count_links(path: Path) -> int:
    return sum(map(Path.is_symlink, (path, *path.parents)))


def _walk_files(path: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Yield the data files at or under `path`, following symbolic links except in a cycle."""
    if _is_hidden(path.name):
        if _HIDDEN_DATA_NAME_PATTERN.fullmatch(path.name):
            warnings.warn(f"skipped {path}, whose name starts with '_'", stacklevel=2)
        return
    if path.is_dir():
        if (target := path.resolve()) not in ancestors:
            for child in path.iterdir():
                yield from _walk_files(child, ancestors | {target})
    elif _TEMPORARY_NAME_PATTERN.fullmatch(path.name):
        warnings.warn(f"skipped {path}, which is a backup or an unfinished file", stacklevel=2)
    elif not _NON_DATA_NAME_PATTERN.fullmatch(path.name):
        if not path.is_file():
            raise InputError(f"{path} is a broken link or not a regular file")
        yield path


def _drop_superseded_files(files: list[DataFile]) -> Iterator[DataFile]:
    """Yield `files`, except those of a Delta table that are not in its current version."""

    @cache
    def get_active_files(directory: Path) -> Mapping[Path, Mapping[str, str | None]] | None:
        if (directory / DELTA_LOG_DIRECTORY).is_dir():
            return read_active_files(directory)
        return None if directory == directory.parent else get_active_files(directory.parent)

    for file in files:
        active_files = get_active_files(file.path.parent.resolve())
        if active_files is None:
            yield file
        elif (partitions := active_files.get(file.path.resolve())) is not None:
            yield replace(file, partitions={**file.partitions, **partitions})


def _parse_partitions(directory: Path) -> dict[str, str | None]:
    """Return the Hive-style partition values, such as country=DE, in the parts of `directory`."""
    assignments = (map(unquote, part.split("=", 1)) for part in directory.parts if "=" in part)
    return {name: None if value == _HIVE_NULL_PARTITION else value for name, value in assignments}
