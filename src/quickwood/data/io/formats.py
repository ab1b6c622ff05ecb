"""The table of supported file formats, and the detection of a file's format."""

import codecs
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from quickwood.core.errors import InputError
from quickwood.data.arrow import ArrowTable, pa
from quickwood.data.io.columnar import (
    ARROW_FILE_MAGIC_BYTES,
    ARROW_STREAM_MAGIC_BYTES,
    PARQUET_MAGIC_BYTES,
    count_parquet_rows,
    read_arrow,
    read_parquet,
)
from quickwood.data.io.common import EmptyFileError, get_format_suffix
from quickwood.data.io.csv import read_csv
from quickwood.data.io.json_lines import read_json_lines
from quickwood.data.io.libsvm import read_libsvm
from quickwood.data.io.public_datasets import read_avazu, read_criteo, read_movielens
from quickwood.data.io.spreadsheet import ZIP_MAGIC_BYTES, read_spreadsheet
from quickwood.data.raw_table import RawTable


class BatchReader(Protocol):
    """Yields the rows of one file in at least one batch, of bounded size if `streaming`."""

    def __call__(
        self, path: Path, encoding: str | None, streaming: bool, /
    ) -> Iterator[ArrowTable]: ...


@dataclass(frozen=True)
class BatchFormat:
    """A format that is read as Arrow batches.

    Attributes
    ----------
    read_batches : BatchReader
    suffixes : tuple of str, default=()
        The extensions that imply this format.
    count_rows : callable, default=None
        Returns a file's row count from its metadata, so that limits are checked before reading.
    omits_missing_values : bool, default=False
        Whether a column is absent from a file if all of its values are missing.
    """

    read_batches: BatchReader
    suffixes: tuple[str, ...] = ()
    count_rows: Callable[[Path], int] | None = None
    omits_missing_values: bool = False


@dataclass(frozen=True)
class MatrixFormat:
    """A format that is read whole, as one sparse matrix."""

    read_matrix: Callable[[list[Path], bool | None], RawTable]
    suffixes: tuple[str, ...]


FILE_FORMATS: dict[str, BatchFormat | MatrixFormat] = {
    "csv": BatchFormat(read_csv, (".csv", ".tsv")),
    "jsonl": BatchFormat(
        read_json_lines, (".jsonl", ".ndjson", ".json"), omits_missing_values=True
    ),
    "parquet": BatchFormat(read_parquet, (".parquet", ".pq"), count_rows=count_parquet_rows),
    "arrow": BatchFormat(read_arrow, (".arrow", ".arrows", ".feather", ".ipc")),
    "xlsx": BatchFormat(read_spreadsheet, (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")),
    "criteo": BatchFormat(read_criteo),
    "avazu": BatchFormat(read_avazu),
    "movielens": BatchFormat(read_movielens),
    "libsvm": MatrixFormat(read_libsvm, (".libsvm", ".svm")),
}
"""The formats by the value of the `format` option."""

_FORMAT_NAME_BY_SUFFIX = {
    suffix: name for name, file_format in FILE_FORMATS.items() for suffix in file_format.suffixes
}
_UNSUPPORTED_SUFFIXES = frozenset({".zip", ".xz", ".tar", ".npy", ".pkl", ".avro", ".orc"})
_FORMAT_NAME_BY_MAGIC_BYTES = {
    PARQUET_MAGIC_BYTES: "parquet",
    ARROW_FILE_MAGIC_BYTES: "arrow",
    ARROW_STREAM_MAGIC_BYTES: "arrow",
    ZIP_MAGIC_BYTES: "xlsx",
}
_FORMAT_NAME_BY_TEXT_PATTERN = {
    rb'\s*\{\s*["}]': "jsonl",
    rb"[-+\d.]+( qid:\d+)?( \d+:[-+\d.eE]+)+\s": "libsvm",
}
_HEAD_BYTE_COUNT = 256


def get_file_format(name: str) -> BatchFormat | MatrixFormat:
    if name not in FILE_FORMATS:
        raise InputError(f"format must be one of {', '.join(FILE_FORMATS)}, got {name!r}")
    return FILE_FORMATS[name]


def detect_format_name(path: Path) -> str:
    """Detect the format by magic bytes, extension or first line, in order. The default is CSV."""
    suffix = get_format_suffix(path)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"{suffix} files are not supported: save the table as CSV or Parquet")
    with pa.input_stream(path) as file:
        head = file.read(_HEAD_BYTE_COUNT).removeprefix(codecs.BOM_UTF8)
    for magic_bytes, name in _FORMAT_NAME_BY_MAGIC_BYTES.items():
        if head.startswith(magic_bytes):
            return name
    if not head:
        raise EmptyFileError
    if suffix in _FORMAT_NAME_BY_SUFFIX:
        return _FORMAT_NAME_BY_SUFFIX[suffix]
    patterns = _FORMAT_NAME_BY_TEXT_PATTERN.items()
    return next((name for pattern, name in patterns if re.match(pattern, head)), "csv")
