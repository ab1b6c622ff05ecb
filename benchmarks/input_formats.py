"""Synthetic tables and input formats shared by fitting.py and interfaces.py."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from scipy import sparse

LEAF_COUNT = 31
WORDS_PER_ROW = 30
MAX_DICT_ROW_COUNT = 100


class TableSpec(NamedTuple):
    """The shape of a synthetic table."""

    numeric_column_count: int
    text_cardinalities: tuple[int, ...]  # one per text column
    class_count: int
    large_row_count: int


class BenchmarkCase(NamedTuple):
    """One row of results: Quickwood's call, and the equivalent call of each baseline by name."""

    label: str
    row_count: int
    quickwood_call: Callable[[], object]
    baseline_calls: dict[str, Callable[[], object]]


TABLE_SPECS = {
    "numbers": TableSpec(20, (), 0, 200_000),
    "text": TableSpec(20, (5, 300, 3000), 2, 200_000),
    "wide": TableSpec(1000, (), 2, 10_000),
    "classes": TableSpec(20, (), 10, 20_000),
    "sparse": TableSpec(20_000, (), 2, 50_000),
}

# Each converter takes the output of `generate_table`, and returns None if it does not apply.
ARRAY_CONVERTERS = {
    "float64, row-major": lambda X: np.ascontiguousarray(X, np.float64),
    "float32, row-major": lambda X: np.ascontiguousarray(X, np.float32),
    "float32, column-major": lambda X: np.asfortranarray(X, np.float32),
    "int32": lambda X: np.ascontiguousarray(X * 2, np.int32),
}
FRAME_CONVERTERS = {
    "pandas": lambda X: X.copy(),
    "Polars": pl.from_pandas,
    "Arrow": partial(pa.Table.from_pandas, preserve_index=False),
    "dicts": lambda X: X.to_dict("records") if len(X) <= MAX_DICT_ROW_COUNT else None,
}
SPARSE_CONVERTERS = {"CSR": sparse.csr_matrix, "CSC": sparse.csc_matrix}


def get_converters(table_name):
    """Return the converters that apply to a table, by format name."""
    if table_name == "sparse":
        return SPARSE_CONVERTERS
    if TABLE_SPECS[table_name].text_cardinalities:
        return FRAME_CONVERTERS
    return ARRAY_CONVERTERS | FRAME_CONVERTERS


def generate_word_counts(row_count, column_count, rng, dtype=np.float64):
    """Return a sparse bag-of-words matrix with a skewed word distribution."""
    rows = np.arange(row_count).repeat(WORDS_PER_ROW)
    words = (column_count * rng.random(len(rows)) ** 4).astype(int)
    return sparse.csr_matrix((np.ones(len(rows), dtype), (rows, words)), (row_count, column_count))


def generate_table(table_name, row_count):
    """Return (X, y) for an entry of TABLE_SPECS. X is a data frame or a CSR matrix."""
    numeric_count, text_cardinalities, class_count, _ = TABLE_SPECS[table_name]
    rng = np.random.default_rng(0)
    effects = np.random.default_rng(1).normal(size=numeric_count + sum(text_cardinalities))
    if table_name == "sparse":
        X = generate_word_counts(row_count, numeric_count, rng)
        signal = X @ effects
    else:
        X = pd.DataFrame(rng.normal(size=(row_count, numeric_count)).round(4)).add_prefix("x")
        signal = X["x0"] * X["x1"] + X @ effects[:numeric_count] / 4
    for cardinality in text_cardinalities:
        codes = rng.integers(0, cardinality, row_count)
        vocabulary = pd.Series([f"word-{code}" for code in range(cardinality)])
        X[f"text{cardinality}"] = vocabulary.take(codes).array
        signal += effects[numeric_count + codes]
    return X, pd.qcut(signal, class_count, labels=False) if class_count else signal


def to_categorical(X):
    """Convert text columns to pandas categories, which the baseline libraries require."""
    return X if sparse.issparse(X) else X.astype(dict.fromkeys(X.select_dtypes("str"), "category"))


def write_table(frame, directory, suffix):
    """Write a pandas `frame` as "csv", "parquet" or "jsonl", and return the file's path."""
    path = directory / f"rows.{suffix}"
    write_file = getattr(pl.from_pandas(frame), "write_" + suffix.replace("jsonl", "ndjson"))
    write_file(path)
    return path
