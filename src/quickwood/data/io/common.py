"""Options and helpers shared by the readers of all file formats.

Readers yield Arrow tables (batches). A field from `create_text_field` contains unparsed text.
"""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from quickwood.core.errors import InputError
from quickwood.data.arrow import pa
from quickwood.data.io.listing import PathSource, iterate_paths

HEAD_ROW_COUNT = 1000
"""The number of leading rows from which a table's `TextFormat` is detected."""
DECIMAL_METADATA_KEY = b"decimal"
"""The schema metadata key of a batch's default decimal separator. An empty value means unknown."""
ANY_FILE_PATTERN = "*"
"""The key of the default in a mapping from file patterns to encodings."""

_TEXT_FIELD_METADATA = {b"quickwood": b"untyped"}
_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".zst")


class EmptyFileError(InputError):
    """Raised for a file without content, which is skipped if it is one of several."""

    def __init__(self, message: str = "the file is empty") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class FileOptions:
    """The options of `read_table`. None means detection from the file's name and content."""

    format: str | None = None
    encoding: str | Mapping[str, str] | None = None
    decimal: str | None = None
    day_first: bool | None = None
    zero_based: bool | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f'decimal must be "." or ",", got {self.decimal!r}')
        for encoding in self._get_encoding_by_pattern().values():
            try:
                "".encode(encoding)
            except (LookupError, TypeError):
                raise InputError(f"there is no encoding {encoding!r}") from None

    def get_encoding(self, path: Path) -> str | None:
        """Return the encoding of the first pattern that matches `path`, or None for UTF-8."""
        encoding_by_pattern = self._get_encoding_by_pattern()
        for pattern, encoding in encoding_by_pattern.items():
            if pattern != ANY_FILE_PATTERN and matches_pattern(path, pattern):
                return encoding
        return encoding_by_pattern.get(ANY_FILE_PATTERN)

    def validate_encoding_patterns(self, source: PathSource) -> None:
        """Raise `InputError` for a pattern of `encoding` that matches no file of `source`."""
        for pattern, encoding in self._get_encoding_by_pattern().items():
            if pattern != ANY_FILE_PATTERN and not any(
                matches_pattern(path, pattern) for path in iterate_paths(source)
            ):
                raise InputError(
                    f"encoding {encoding!r} is given for {pattern!r}, which matches no input file"
                )

    def _get_encoding_by_pattern(self) -> Mapping[str, str]:
        if isinstance(self.encoding, Mapping):
            return self.encoding
        return {ANY_FILE_PATTERN: self.encoding} if self.encoding else {}


def matches_pattern(path: Path, pattern: str) -> bool:
    """Return whether `pattern` is the path, name or glob of `path` or of a directory above it."""
    pattern_path = Path(pattern).expanduser()
    return any(
        candidate == pattern_path.absolute()
        or candidate.name == pattern
        or (pattern_path.parts and candidate.match(str(pattern_path)))
        for candidate in (path.absolute(), *path.absolute().parents)
    )


def create_text_field(name: str) -> "pa.Field":
    """Create a string field that is marked for type inference."""
    return pa.field(name, pa.string(), metadata=_TEXT_FIELD_METADATA)


def is_text_field(field: "pa.Field") -> bool:
    return field.metadata == _TEXT_FIELD_METADATA


def get_format_suffix(path: Path) -> str:
    """Return the lowercase extension before any compression suffix: ".csv" for log.CSV.gz."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _COMPRESSION_SUFFIXES else name).suffix


def open_text(path: Path, encoding: str | None) -> io.TextIOWrapper:
    """Open a possibly compressed text file, without translating line endings."""
    return io.TextIOWrapper(pa.input_stream(path), encoding or "utf-8-sig", newline="")
