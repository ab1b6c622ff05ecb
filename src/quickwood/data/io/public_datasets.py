"""Readers for Criteo, Avazu and MovieLens, whose files lack a header or need specific types."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from quickwood.core.errors import InputError
from quickwood.data.arrow import ArrowArray, ArrowTable, pa, pc
from quickwood.data.io.common import create_text_field
from quickwood.data.io.csv import read_text_batches
from quickwood.data.io.csv_layout import NO_DELIMITER, CsvLayout, detect_layout, read_head_lines
from quickwood.data.io.non_data_rows import ROW_KIND_COLUMN

_CRITEO_NUMERIC_COLUMNS = [f"I{number}" for number in range(1, 14)]
_CRITEO_CATEGORICAL_COLUMNS = [f"C{number}" for number in range(1, 27)]
_CRITEO_COLUMNS = ["click", *_CRITEO_NUMERIC_COLUMNS, *_CRITEO_CATEGORICAL_COLUMNS]

_MOVIELENS_DELIMITERS = ("::", "\t", "|")
_MOVIELENS_RATING_COLUMNS = ("user_id", "item_id", "rating", "timestamp")
# Column names by (delimiter, column count). A column named "" is skipped.
_MOVIELENS_COLUMNS = {
    ("::", 4): _MOVIELENS_RATING_COLUMNS,
    ("::", 3): ("item_id", "title", "genres"),
    ("::", 5): ("user_id", "gender", "age", "occupation", "zip_code"),
    ("\t", 4): _MOVIELENS_RATING_COLUMNS,
    ("|", 5): ("user_id", "age", "gender", "occupation", "zip_code"),
    ("|", 24): ("item_id", "title", "released", "", "", *(f"genre_{index}" for index in range(19))),
}
_MOVIELENS_RENAMES = {"userId": "user_id", "movieId": "item_id"}
_MOVIELENS_STRING_COLUMNS = ("title", "occupation", "zip_code")


def read_criteo(path: Path, encoding: str | None, streaming: bool) -> Iterator[ArrowTable]:
    """Read a Criteo click log. The test set has no `click` column."""
    column_count = read_head_lines(path, encoding)[0].count("\t") + 1
    if column_count not in (len(_CRITEO_COLUMNS) - 1, len(_CRITEO_COLUMNS)):
        raise InputError(
            f"a Criteo row must have {len(_CRITEO_COLUMNS)} tab-separated cells, got {column_count}"
        )
    layout = CsvLayout("\t", 0, _CRITEO_COLUMNS[-column_count:], is_quoted=False)
    for batch in read_text_batches(path, layout, encoding, streaming):
        yield _set_typed_columns(batch, {name: batch[name] for name in _CRITEO_CATEGORICAL_COLUMNS})


def read_avazu(path: Path, encoding: str | None, streaming: bool) -> Iterator[ArrowTable]:
    """Read an Avazu click log: `hour` is a time, `id` is dropped and the features are strings."""
    layout = detect_layout(read_head_lines(path, encoding))
    if not {"id", "hour"} <= set(layout.names):
        raise InputError(
            f"an Avazu file must have the columns id and hour, got {layout.names!r:.100}"
        )
    for batch in read_text_batches(path, layout, encoding, streaming):
        batch = batch.drop_columns("id")
        columns = {
            name: batch[name]
            for name in batch.schema.names
            if name not in ("click", ROW_KIND_COLUMN)
        }
        columns["hour"] = pc.strptime(batch["hour"], "%y%m%d%H", "s")
        yield _set_typed_columns(batch, columns)


def read_movielens(path: Path, encoding: str | None, streaming: bool) -> Iterator[ArrowTable]:
    """Read the ratings, movies or users of any MovieLens edition, with uniform column names."""
    legacy_encoding = encoding or "latin-1"  # of the editions that have no header
    first_line = read_head_lines(path, legacy_encoding)[0]
    delimiter = next((entry for entry in _MOVIELENS_DELIMITERS if entry in first_line), None)
    if delimiter is None:
        layout = detect_layout(read_head_lines(path, encoding))
        for batch in read_text_batches(path, layout, encoding, streaming):
            yield batch.rename_columns(
                [_MOVIELENS_RENAMES.get(name, name) for name in batch.schema.names]
            )
        return
    names = _MOVIELENS_COLUMNS.get((delimiter, first_line.count(delimiter) + 1))
    if names is None:
        raise InputError(f"{first_line.strip()!r:.60} is not a MovieLens rating, movie or user")
    # Arrow supports only one-character delimiters, so whole lines are read and then split.
    layout = CsvLayout(NO_DELIMITER, 0, ["line"], is_quoted=False)
    for batch in read_text_batches(path, layout, legacy_encoding, streaming):
        lines = batch["line"].filter(pc.not_equal(pc.ascii_trim_whitespace(batch["line"]), ""))
        yield _split_movielens_lines(lines, delimiter, names)


def _split_movielens_lines(lines: ArrowArray, delimiter: str, names: tuple[str, ...]) -> ArrowTable:
    cells = pc.split_pattern(lines, delimiter)
    if pc.any(pc.not_equal(pc.list_value_length(cells), len(names))).as_py():
        raise InputError(f"every line must have {len(names)} cells separated by {delimiter!r}")
    columns = {name: pc.list_element(cells, index) for index, name in enumerate(names) if name}
    batch = pa.table(columns, pa.schema(map(create_text_field, columns)))
    return _set_typed_columns(
        batch, {name: columns[name] for name in _MOVIELENS_STRING_COLUMNS if name in columns}
    )


def _set_typed_columns(batch: ArrowTable, columns: Mapping[str, ArrowArray]) -> ArrowTable:
    """Replace columns by ones without the text-field marker, so that they are not parsed."""
    for name, column in columns.items():
        batch = batch.set_column(batch.schema.names.index(name), name, column)
    return batch
