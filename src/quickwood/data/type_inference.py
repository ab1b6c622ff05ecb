"""Inference of a column's type from its training values."""

import warnings
from dataclasses import replace
from typing import Literal

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data.arrow import ArrowArray, decode_dictionary, is_list_type, is_string_type, pa, pc
from quickwood.data.column_types import (
    DEFAULT_NUMERIC_TYPE,
    CategoricalType,
    ColumnType,
    EmbeddingType,
    FreeTextType,
    MultiCategoricalType,
    NumericType,
    TimestampType,
)
from quickwood.data.columns import CategoricalColumn, Column, ColumnName, EmbeddingColumn
from quickwood.data.factorization import factorize_column
from quickwood.data.parsing.dates import find_invalid_dates, is_mostly_dates
from quickwood.data.parsing.embeddings import is_embedding_array, read_vectors
from quickwood.data.parsing.free_text import is_free_text
from quickwood.data.parsing.inference import infer_values, is_mostly_amounts
from quickwood.data.parsing.multi_categorical import (
    flatten_tags,
    group_tags_by_row,
    has_delimited_tags,
)
from quickwood.data.parsing.number_formats import FRACTION_SYMBOL, detect_unit_symbol
from quickwood.data.parsing.numbers import is_exact_as_float
from quickwood.data.parsing.numeric_times import TimeRange, infer_time_unit, sample_times
from quickwood.data.parsing.text import describe_first_cell
from quickwood.data.parsing.times_of_day import is_mostly_times_of_day, try_parse_times_of_day
from quickwood.data.parsing.timestamps import parse_time_column
from quickwood.data.raw_column import (
    MAX_EXACT_INTEGER,
    NUMERIC_DTYPE_KINDS,
    RawColumn,
    TextColumn,
    to_arrow,
)
from quickwood.data.respelling import is_id_column
from quickwood.data.timestamp_outliers import compute_plausible_range
from quickwood.data.vocabulary import Vocabulary, build_factorized_vocabulary, build_vocabulary
from quickwood.data.vocabulary_keys import trim_keys

type ColumnRole = Literal["category", "id", "time", "text", "embedding"]
"""A role that the user declared. Unlike an id column, a category column may contain lists."""

type _InferenceResult = tuple[ColumnType, Column]

_FRACTION_SAMPLE_SIZE = 1024
_MAX_INVALID_DATE_FRACTION_FOR_WARNING = 0.1  # above this, categories cause no warning


def infer_column_type(
    name: ColumnName, column: RawColumn, role: ColumnRole | None, detects_content: bool = False
) -> _InferenceResult:
    """Return the type, from `role` or else from the values, and the converted column.

    Without a role, a column can be free text or an embedding only if `detects_content`.
    """
    if role == "embedding":
        return _fit_embedding_type(column)
    if role == "text":
        vocabulary, codes = build_vocabulary(column, name)
        return _to_text_result(vocabulary, codes, column)
    if role is not None or not detects_content or isinstance(column, np.ndarray):
        return _infer_basic_type(name, column, role)
    array = to_arrow(column)
    if is_embedding_array(array):
        return _fit_embedding_type(array)
    column = column if isinstance(column, TextColumn) else array
    column_type, typed_column = _infer_basic_type(name, column, None)
    if isinstance(column_type, CategoricalType) and is_free_text(column_type.vocabulary.keys):
        assert isinstance(typed_column, CategoricalColumn)
        return _to_text_result(column_type.vocabulary, typed_column.codes, column)
    return column_type, typed_column


def _fit_embedding_type(column: RawColumn) -> _InferenceResult:
    vectors = read_vectors(column)
    if not vectors.shape[1]:
        return _fit_numeric_type(column, NumericType(is_empty=True))
    value_indices = np.arange(len(vectors), dtype=np.int32)
    return EmbeddingType(vectors.shape[1]), EmbeddingColumn(vectors, value_indices)


def _to_text_result(
    vocabulary: Vocabulary, codes: np.ndarray, column: RawColumn
) -> _InferenceResult:
    column_type = FreeTextType(vocabulary)
    return column_type, column_type.attach_texts(column, codes)


def _infer_basic_type(
    name: ColumnName, column: RawColumn, role: ColumnRole | None
) -> _InferenceResult:
    if role == "time":
        return _fit_timestamp_type(column)
    if role == "id":
        return _to_categorical_result(*build_vocabulary(column))
    if isinstance(column, TextColumn):
        return _fit_categorical_type(name, column) if role else _infer_text_type(name, column)
    if (
        role is None
        and isinstance(column, np.ndarray)
        and column.dtype.kind in NUMERIC_DTYPE_KINDS
        and is_exact_as_float(column)
    ):
        return _fit_numeric_type(column)  # without importing PyArrow
    return _infer_array_type(name, to_arrow(column), is_categorical=role is not None)


def _infer_text_type(name: ColumnName, text: TextColumn) -> _InferenceResult:
    array, na_values = infer_values(text, name)
    if is_string_type(array.type):
        if is_mostly_dates(array) and (result := _try_fit_dates(name, text)):
            return result
        return _infer_string_type(name, array, is_text=True)
    unit_symbol = detect_unit_symbol(text.cells)
    if na_values or unit_symbol:
        return _fit_numeric_type(array, NumericType(na_values=na_values, unit_symbol=unit_symbol))
    return _infer_array_type(name, array, is_categorical=False)


def _try_fit_dates(name: ColumnName, text: TextColumn) -> _InferenceResult | None:
    """Return the timestamp type and column of `text`, or None if a cell is not a date.

    An ambiguous day/month order raises `InputError`.
    """
    try:
        return _fit_timestamp_type(text)
    except InputError:
        is_invalid = find_invalid_dates(text.cells)
        if not is_invalid.any():
            raise
    if is_invalid.mean() < _MAX_INVALID_DATE_FRACTION_FOR_WARNING:
        warnings.warn(
            f"column {name!r} contains dates but also {describe_first_cell(text.cells, is_invalid)}"
            ", so it is read as categories",
            stacklevel=2,
        )
    return None


def _infer_array_type(
    name: ColumnName, array: ArrowArray, is_categorical: bool
) -> _InferenceResult:
    """Dispatch on the Arrow type. `is_categorical` forces scalars to be categories."""
    data_type = array.type
    if array.null_count == len(array) and not is_categorical:
        return _fit_numeric_type(array, NumericType(is_empty=True))
    if is_list_type(data_type):
        return _fit_multi_categorical_type(name, array)
    if pa.types.is_nested(data_type):
        # scikit-learn's estimator checks match this wording.
        raise InputError(f"each argument must be a string, a number or a time, got {data_type}")
    if is_categorical:
        return _fit_categorical_type(name, array)
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        return _fit_timestamp_type(array)
    if pa.types.is_integer(data_type):
        return _infer_integer_type(name, array)
    if (
        pa.types.is_floating(data_type)
        or pa.types.is_boolean(data_type)
        or pa.types.is_decimal(data_type)
        or pa.types.is_temporal(data_type)  # durations and times of day
    ):
        return _fit_numeric_type(array)
    return _infer_string_type(name, array, is_text=False)


def _infer_string_type(name: ColumnName, array: ArrowArray, is_text: bool) -> _InferenceResult:
    """Read strings and dictionary arrays as dates, times of day, amounts, tags or categories.

    `is_text` is True for the cells of a file, which are trimmed and known not to be dates.
    """
    unique_values, indices = factorize_column(array)
    if is_string_type(unique_values.type):
        if (
            not is_text
            and is_mostly_dates(unique_values, year_first_only=True)
            and (result := _try_fit_dates(name, TextColumn(decode_dictionary(array))))
        ):
            return result
        if is_mostly_times_of_day(unique_values):
            seconds = try_parse_times_of_day(decode_dictionary(array))
            if seconds is not None:
                return _fit_numeric_type(seconds)
        if not is_text and is_string_type(array.type) and is_mostly_amounts(unique_values):
            result = _infer_text_type(name, TextColumn(trim_keys(array)))
            if isinstance(result[0], NumericType):
                return result
        if has_delimited_tags(unique_values):
            return _fit_multi_categorical_type(name, array)
    is_exact = is_id_column(name, unique_values, len(array))
    return _to_categorical_result(
        *build_factorized_vocabulary(unique_values, indices, is_exact, is_text)
    )


def _infer_integer_type(name: ColumnName, array: ArrowArray) -> _InferenceResult:
    """Choose a type that keeps integers distinct beyond the precision of float64."""
    min_value, max_value = pc.min_max(array).as_py().values()
    if max(-min_value, max_value) <= MAX_EXACT_INTEGER:
        return _fit_numeric_type(array)
    if max_value - min_value <= MAX_EXACT_INTEGER:
        return _fit_numeric_type(array, NumericType(origin=min_value))
    # A range this wide indicates hashes or ids.
    return _to_categorical_result(*build_vocabulary(array))


def _fit_numeric_type(
    column: RawColumn, column_type: NumericType = DEFAULT_NUMERIC_TYPE
) -> _InferenceResult:
    numeric_column = column_type.convert_column(column)
    values = numeric_column.values
    if np.isnan(values[:1]).all() and np.isnan(values).all():  # the first test avoids most scans
        return NumericType(is_empty=True), numeric_column
    if column_type.unit_symbol is None and _has_only_fractions(values):
        column_type = replace(column_type, unit_symbol=FRACTION_SYMBOL)
    if column_type.unit_symbol == "%":
        max_percentage = np.abs(values).max(where=np.isfinite(values), initial=0)
        column_type = replace(column_type, max_percentage=float(max_percentage))
    return column_type, numeric_column


def _has_only_fractions(values: np.ndarray) -> bool:
    """Return whether a leading sample of `values` is within [-1, 1], and not all integers."""
    magnitudes = np.abs(values[:_FRACTION_SAMPLE_SIZE])
    return not (magnitudes > 1).any() and bool(((magnitudes > 0) & (magnitudes < 1)).any())


def _fit_categorical_type(name: ColumnName, column: RawColumn) -> _InferenceResult:
    return _to_categorical_result(*build_vocabulary(column, name))


def _to_categorical_result(vocabulary: Vocabulary, codes: np.ndarray) -> _InferenceResult:
    return CategoricalType(vocabulary), CategoricalColumn(codes, vocabulary.size)


def _fit_timestamp_type(column: RawColumn) -> _InferenceResult:
    array, day_first = parse_time_column(column, None)
    if pa.types.is_temporal(array.type) or array.null_count == len(array):
        column_type = TimestampType(getattr(array.type, "tz", None), None, day_first)
        times = column_type.convert_column(array)
        time_range = _to_time_range(sample_times(times.timestamps_us))
        return replace(column_type, time_range=time_range), times
    unit, sample = infer_time_unit(array)
    column_type = TimestampType(None, unit, None, _to_time_range(sample))
    return column_type, column_type.convert_column(array)


def _to_time_range(timestamps_us: np.ndarray | None) -> TimeRange | None:
    if timestamps_us is None:
        return None
    start_us, end_us = compute_plausible_range(timestamps_us)
    return start_us, end_us


def _fit_multi_categorical_type(name: ColumnName, column: RawColumn) -> _InferenceResult:
    tags, row_indices = flatten_tags(column)
    vocabulary, codes = build_vocabulary(tags, name)
    if vocabulary.value_type == "float":
        raise InputError(
            "a list is read as a set of categories, but the lists contain non-integer floats; "
            "embeddings are supported except in categorical_features and in a Recommender's users"
        )
    tag_column = group_tags_by_row(codes, row_indices, len(column), vocabulary.size)
    return MultiCategoricalType(vocabulary), tag_column
