"""Categorical column types that read input as LightGBM, XGBoost or CatBoost does."""

import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self, override

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data.arrow import ArrowArray, decode_dictionary, is_string_type, pa, pc, to_numpy
from quickwood.data.city_hash import compute_city_hash
from quickwood.data.column_types import CategoricalType
from quickwood.data.columns import MISSING_CODE, CategoricalColumn
from quickwood.data.factorization import factorize_column
from quickwood.data.parsing.numbers import read_numbers
from quickwood.data.raw_column import RawColumn, TextColumn, to_arrow, to_key
from quickwood.data.raw_table import MAX_FAST_PATH_ROWS
from quickwood.data.vocabulary_keys import to_keys
from quickwood.serialization import register_record

_INVALID_SOURCE_CODE = -1
_SOURCE_CODE_LIMIT = 2**31
_BOOLEAN_KEYS = {"false": "0", "true": "1"}
_UNSEEN_KEY = "(unseen)"


@register_record("named_category_kind")
@dataclass(frozen=True)
class NamedCategoricalType(CategoricalType):
    """Categories whose source code is their index in `vocabulary.keys`, as in pandas.

    As there, the empty string can be a category that differs from a missing value.
    """

    @cached_property
    def _empty_string_code(self) -> int:
        """The code of the empty string, or MISSING_CODE if it is no category."""
        return pc.index(self.vocabulary.keys, "").as_py() + 1

    @override
    def convert_column(self, column: RawColumn) -> CategoricalColumn:
        codes = self.vocabulary.encode(column)
        if self._empty_string_code != MISSING_CODE:
            values = decode_dictionary(to_arrow(column))
            if is_string_type(values.type):
                codes[to_numpy(pc.equal(values, "").fill_null(False))] = self._empty_string_code
        return CategoricalColumn(codes, self.vocabulary.size)

    def decode_source_codes(self, numbers: np.ndarray) -> ArrowArray:
        """Return the key of each source code in `numbers`, with null for NaN."""
        keys = self.vocabulary.keys
        codes = _truncate_codes(numbers)
        indices = np.where((codes >= 0) & (codes < len(keys)), codes, len(keys))
        dictionary = pa.concat_arrays([keys, pa.array([_UNSEEN_KEY], keys.type)])
        return pa.DictionaryArray.from_arrays(pa.array(indices, mask=np.isnan(numbers)), dictionary)


@register_record("coded_category_kind")
@dataclass(frozen=True)
class CodedCategoricalType(CategoricalType):
    """Categories that the source model knows only as non-negative integers."""

    @override
    def convert_column(self, column: RawColumn) -> CategoricalColumn:
        numbers = _read_source_codes(column)
        codes = self.vocabulary.encode(_truncate_codes(numbers))
        codes[np.isnan(numbers)] = MISSING_CODE
        return CategoricalColumn(codes, self.vocabulary.size)

    @override
    def with_values(self, column: RawColumn) -> Self:
        codes = _truncate_codes(_read_source_codes(column))
        return replace(self, vocabulary=self.vocabulary.with_values(codes[codes >= 0]))


@register_record("hashed_category_kind")
@dataclass(frozen=True)
class HashedCategoricalType(CategoricalType):
    """Categories that the source model knows only by `hash_category`. The keys are hashes."""

    @override
    def convert_column(self, column: RawColumn) -> CategoricalColumn:
        codes = self.vocabulary.encode(self._hash_column(column))
        return CategoricalColumn(codes, self.vocabulary.size)

    @override
    def with_values(self, column: RawColumn) -> Self:
        return replace(self, vocabulary=self.vocabulary.with_values(self._hash_column(column)))

    def _hash_column(self, column: RawColumn) -> RawColumn:
        """Return the hash of each value, or a missing value."""
        if isinstance(column, list) and len(column) <= MAX_FAST_PATH_ROWS:
            return [key and hash_category(key) for key in map(to_key, column)]
        unique_values, indices = factorize_column(column)
        hash_key = self._hash_cell if isinstance(column, TextColumn) else hash_category
        hashes = [key and hash_key(key) for key in to_keys(unique_values).to_pylist()]
        return pa.DictionaryArray.from_arrays(
            pa.array(indices, mask=indices < 0), pa.array(hashes, pa.int64())
        )

    def _hash_cell(self, text: str) -> int:
        """Hash a cell of a text file. If it is unknown, it may spell a boolean or an integer."""
        key = _BOOLEAN_KEYS.get(text.lower(), re.sub(r"^(-?\d+)\.0+$", r"\1", text))
        is_known = self.vocabulary.encode_value(hash_category(text)) > MISSING_CODE
        return hash_category(text if is_known else key)


@lru_cache(maxsize=1 << 12)
def hash_category(key: str) -> int:
    """Return CatBoost's unsigned 32-bit hash of a category's `to_key` string."""
    return compute_city_hash(key.encode()) & 0xFFFFFFFF


def _read_source_codes(column: RawColumn) -> np.ndarray:
    """Return `column` as floats. Raise `InputError` if it holds categories instead of codes."""
    try:
        if not isinstance(column, np.ndarray | list | TextColumn):
            _validate_dictionary(column)
        return read_numbers(column)
    except InputError as error:
        raise InputError(
            f"{error}. The imported model stores integer codes but no category names: pass the "
            "codes, or import it again with `categories`"
        ) from None


def _validate_dictionary(array: ArrowArray) -> None:
    """Reject a data frame's categorical column unless each category equals its code."""
    if pa.types.is_dictionary(array.type):
        for chunk in getattr(array, "chunks", [array]):
            categories = chunk.dictionary.to_pylist()
            if categories != list(range(len(categories))):
                raise InputError(f"got the categories {categories!r:.60}")


def _truncate_codes(numbers: np.ndarray) -> np.ndarray:
    """Return `numbers` as integers, with `_INVALID_SOURCE_CODE` for NaN and out-of-range values."""
    is_valid = (numbers >= 0) & (numbers < _SOURCE_CODE_LIMIT)
    return np.where(is_valid, numbers, _INVALID_SOURCE_CODE).astype(np.int32)
