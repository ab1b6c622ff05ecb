"""Encoding of categories and ids as integer codes, matched by value regardless of input type."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from quickwood.data.arrow import ArrowArray, is_string_type, pa, pc, to_numpy
from quickwood.data.columns import MISSING_CODE, UNSEEN_CODE, ColumnName
from quickwood.data.conversion import to_raw_column
from quickwood.data.factorization import factorize_column
from quickwood.data.input_types import ColumnLike
from quickwood.data.parsing.inference import infer_ids
from quickwood.data.parsing.text import (
    match_regex,
    normalize_strings,
)
from quickwood.data.raw_column import RawColumn, TextColumn, to_key
from quickwood.data.respelling import fold_ascii_key, fold_keys, is_id_column
from quickwood.data.vocabulary_keys import (
    ValueType,
    argsort_keys,
    infer_value_type,
    normalize_keys,
    to_keys,
    trim_keys,
)
from quickwood.serialization import ArrowStrings, register_record, require_valid

_ARROW_TYPE_NAMES = {"integer": ["int64", "uint64"], "float": ["float64"], "boolean": ["bool"]}
_MAX_FAST_PATH_ROWS = 512  # up to this size, a Python dict is faster than the fixed cost of Arrow
_DICT_LOOKUP_COST = 8  # the cost of a Python dict lookup, relative to hashing one key in Arrow
_MAX_INTEGER_DIGITS = 20  # of a uint64
_UUID_PATTERN = r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"


@register_record("vocabulary")
@dataclass(frozen=True, eq=False)
class Vocabulary:
    """An immutable mapping between values and codes.

    Attributes
    ----------
    keys : Arrow string array of shape (size - 1,)
        `keys[code - 1]` is the `to_key` string of the value. Code 0 is MISSING_CODE.
    value_type : {"text", "integer", "float", "boolean", "uuid"}
        The type of the values in training, to which `decode` converts them back.
    is_exact : bool, default=True
        True for ids. Otherwise, padding is ignored, and an unseen value that differs from exactly
        one key only in letter case has the code of that key.
    is_trimmed : bool, default=False
        Whether padding is ignored even for ids, because the reader of the training file removed it.
    """

    keys: ArrowStrings
    value_type: ValueType = "text"
    is_exact: bool = True
    is_trimmed: bool = False

    def validate_fields(self) -> None:
        duplicate_count = len(self.keys) - len(pc.unique(self.keys))
        require_valid(
            duplicate_count == 0,
            f"a vocabulary has duplicate keys: {duplicate_count} of {len(self.keys)}",
        )

    def __reduce__(self) -> tuple[type["Vocabulary"], tuple[object, ...]]:
        """Omit the cached properties."""
        return Vocabulary, (self.keys, self.value_type, self.is_exact, self.is_trimmed)

    @cached_property
    def size(self) -> int:
        """The number of codes, including MISSING_CODE."""
        return len(self.keys) + 1

    @cached_property
    def values(self) -> ArrowArray:
        """The value of each code: of `value_type` if all keys convert losslessly, else strings."""
        keys = pa.concat_arrays([pa.nulls(1, pa.large_string()), self.keys])
        if self.value_type == "uuid" and match_regex(self.keys, _UUID_PATTERN).all():
            return pa.array([key and UUID(key).bytes for key in keys.to_pylist()], pa.uuid())
        for type_name in _ARROW_TYPE_NAMES.get(self.value_type, []):
            with suppress(pa.ArrowInvalid):
                values = keys.cast(type_name)
                if to_keys(values).equals(keys):
                    return values
        return keys

    def decode(self, codes: np.ndarray) -> ArrowArray:
        """Return the value of each code, with null for MISSING_CODE and UNSEEN_CODE."""
        return self.values.take(np.maximum(codes, MISSING_CODE))

    def encode(self, values: ColumnLike) -> NDArray[np.int32]:
        """Return the code of each value, with UNSEEN_CODE for values not in the vocabulary."""
        column = to_raw_column(values)
        if not len(column):
            return np.zeros(0, np.int32)
        if len(column) <= _MAX_FAST_PATH_ROWS:
            codes = self._try_encode_short_column(column)
            if codes is not None:
                return codes
        unique_values, indices = factorize_column(column)
        unique_codes = self._try_encode_known_values(unique_values)
        if unique_codes is None:
            unique_codes = self._encode_keys(self._compute_lookup_keys(unique_values, column))
        return _expand_codes(unique_codes, indices)

    def _try_encode_known_values(self, values: ArrowArray) -> NDArray[np.int32] | None:
        """Return the codes of `values` if this vocabulary is small and has them all verbatim."""
        if not len(values) <= self.size <= _MAX_FAST_PATH_ROWS or not (
            is_string_type(values.type) or pa.types.is_integer(values.type)
        ):
            return None
        codes = list(map(self._code_by_value.get, values.to_pylist()))
        return None if None in codes else np.array(codes, np.int32)

    def encode_value(self, value: object) -> int:
        """Return the code of one value, without calling Arrow in the common cases."""
        with suppress(TypeError):  # `to_key` raises a clearer error for an unhashable value
            if (code := self._code_by_value.get(value)) is not None:
                return code
        key = to_key(value)
        if key is None:
            return MISSING_CODE
        if self.value_type in ("text", "uuid"):
            if self.value_type == "uuid" and re.match(_UUID_PATTERN, key, re.IGNORECASE):
                key = key.lower()
            code = self._code_by_key.get(
                (key.strip() or None) if self.is_trimmed else key, UNSEEN_CODE
            )
            return code if code != UNSEEN_CODE or self.is_exact else self._encode_folded_key(key)
        has_typed_values = self.values.type != pa.large_string()
        if has_typed_values and type(value) is int:
            return UNSEEN_CODE
        if has_typed_values and self.value_type == "integer" and _is_unsigned_integer(key):
            has_leading_zero = key != str(int(key))
            return (
                UNSEEN_CODE if has_leading_zero else self._code_by_value.get(int(key), UNSEEN_CODE)
            )
        keys = self._normalize_unseen_keys(pa.array([key], pa.large_string()))
        return int(self._encode_keys(keys)[0])

    def with_values(self, values: ColumnLike) -> "Vocabulary":
        """Return a vocabulary with the unseen `values` appended. Existing codes are unchanged."""
        column = to_raw_column(values)
        unique_values, _ = factorize_column(column)
        keys = self._compute_lookup_keys(unique_values, column)
        new_keys = pc.unique(keys.filter(self._encode_keys(keys) == UNSEEN_CODE))
        if not len(new_keys):
            return self
        new_keys = new_keys.take(argsort_keys(new_keys))
        vocabulary = replace(self, keys=pa.concat_arrays([self.keys, new_keys]))
        vars(vocabulary).update(self._extend_caches(replace(self, keys=new_keys)))
        return vocabulary

    def _extend_caches(self, suffix: "Vocabulary") -> dict[str, object]:
        """Return the cached properties, if built, extended by the keys of `suffix`.

        Copying them is many times faster than building them again from all keys.
        """
        caches = vars(self)
        if "values" not in caches or self.values.type != suffix.values.type:
            return {}
        extended_caches = {"values": pa.concat_arrays([self.values, suffix.values[1:]])}
        new_codes = range(self.size, self.size + len(suffix.keys))
        for name, new_keys in (
            ("_code_by_value", suffix.values[1:]),
            ("_code_by_key", suffix.keys),
        ):
            is_alias = name == "_code_by_key" and self.values.type == pa.large_string()
            if name in caches and not is_alias:
                new_entries = dict(zip(new_keys.to_pylist(), new_codes, strict=True))
                extended_caches[name] = caches[name] | new_entries
        if "_unnormalized_keys" in caches:
            extended_caches["_unnormalized_keys"] = pa.concat_arrays(
                [self._unnormalized_keys, suffix._unnormalized_keys]
            )
        return extended_caches

    @cached_property
    def _code_by_value(self) -> dict[Any, int]:
        """The code by typed value, so that a typical lookup needs no conversion."""
        return dict(zip(self.values.to_pylist(), range(self.size), strict=True))

    @cached_property
    def _code_by_key(self) -> dict[str | None, int]:
        if self.values.type == pa.large_string():
            return self._code_by_value
        return dict(zip([None, *self.keys.to_pylist()], range(self.size), strict=True))

    @cached_property
    def _unnormalized_keys(self) -> ArrowArray:
        """Keys such as " Private", which a data frame preserves and a file reader trims."""
        return self.keys.filter(pc.not_equal(self.keys, normalize_strings(self.keys)))

    @cached_property
    def _folded_index(self) -> tuple["Vocabulary", NDArray[np.int32]]:
        """A vocabulary of the folded keys, and the original code of each unless it has several."""
        folded_keys = fold_keys(self.keys)
        if folded_keys.equals(self.keys):
            return self, np.arange(self.size, dtype=np.int32)
        dictionary_array = pc.dictionary_encode(folded_keys)
        folded_codes = to_numpy(dictionary_array.indices) + 1
        codes = np.zeros(len(dictionary_array.dictionary) + 1, np.int32)
        codes[folded_codes] = np.arange(1, self.size)
        codes[np.bincount(folded_codes, minlength=1) > 1] = UNSEEN_CODE
        return Vocabulary(dictionary_array.dictionary), codes

    def _match_folded_keys(self, keys: ArrowArray) -> ArrowArray:
        """Trim the keys, and replace each unseen one by the only key with the same folded form."""
        keys = trim_keys(keys)
        folded_keys = fold_keys(keys)
        folded_vocabulary, codes = self._folded_index
        if folded_vocabulary is self and folded_keys.equals(keys):  # as for hexadecimal hashes
            return keys
        is_unseen = self._encode_keys(keys) == UNSEEN_CODE
        if not is_unseen.any():
            return keys
        folded_codes = folded_vocabulary._encode_keys(folded_keys)
        matches = codes[folded_codes.clip(min=MISSING_CODE)]
        is_matched = is_unseen & (matches > MISSING_CODE)
        return pc.coalesce(self.keys.take(pa.array(matches - 1, mask=~is_matched)), keys)

    def _encode_folded_key(self, key: str) -> int:
        """Apply `_match_folded_keys` to one key, without calling Arrow if it is ASCII."""
        if not key.isascii():
            keys = self._match_folded_keys(pa.array([key], pa.large_string()))
            return int(self._encode_keys(keys)[0])
        if (code := self._code_by_key.get(key.strip() or None)) is not None:
            return code
        folded_vocabulary, codes = self._folded_index
        folded_code = folded_vocabulary._code_by_key.get(fold_ascii_key(key))
        return UNSEEN_CODE if folded_code is None else int(codes[folded_code])

    def _try_encode_short_column(self, column: RawColumn) -> NDArray[np.int32] | None:
        """Encode by dict lookups, or return None if the column's type requires the Arrow path."""
        if isinstance(column, list):
            values = column
        elif isinstance(column, np.ndarray):
            if column.dtype.kind not in "iub":
                return None
            values = column.tolist()
        elif isinstance(column, TextColumn):
            return None
        elif is_string_type(column.type) or pa.types.is_integer(column.type):
            values = column.to_pylist()
        else:
            return None
        try:
            codes = list(map(self._code_by_value.get, values, repeat(UNSEEN_CODE)))
        except TypeError:  # an unhashable value
            return None
        if UNSEEN_CODE in codes:
            codes = [
                self.encode_value(value) if code == UNSEEN_CODE else code
                for code, value in zip(codes, values, strict=True)
            ]
        return np.array(codes, np.int32)

    def _compute_lookup_keys(self, unique_values: ArrowArray, column: RawColumn) -> ArrowArray:
        """Return the keys of `unique_values`, normalized if they are text that needs parsing."""
        keys = to_keys(unique_values)
        if self.value_type == "uuid":  # the hexadecimal digits of a UUID have no letter case
            lowercase_keys = pc.ascii_lower(keys)
            keys = pc.if_else(match_regex(lowercase_keys, _UUID_PATTERN), lowercase_keys, keys)
        is_textual = self.value_type in ("text", "uuid")
        if is_textual and not self.is_exact:
            keys = self._match_folded_keys(keys)
        elif self.is_trimmed:
            keys = trim_keys(keys)
        if isinstance(column, TextColumn) or (
            not is_textual and is_string_type(unique_values.type)
        ):
            return self._normalize_unseen_keys(keys)
        return keys

    def _normalize_unseen_keys(self, keys: ArrowArray) -> ArrowArray:
        """Replace unseen strings such as "7.0", "True" or "n/a" by their canonical keys."""
        is_unseen = self._encode_keys(keys) == UNSEEN_CODE
        if not is_unseen.any():
            return keys
        normalized_keys = normalize_keys(keys, self.value_type)
        match_indices = pc.index_in(normalized_keys, normalize_strings(self._unnormalized_keys))
        training_keys = self._unnormalized_keys.take(match_indices)
        return pc.if_else(is_unseen, pc.coalesce(training_keys, normalized_keys), keys)

    def _encode_keys(self, keys: ArrowArray) -> NDArray[np.int32]:
        # `index_in` hashes the whole vocabulary on every call, which is slower for a few keys.
        if len(keys) * _DICT_LOOKUP_COST < self.size:
            lookups = map(self._code_by_key.get, keys.to_pylist(), repeat(UNSEEN_CODE))
            return np.fromiter(lookups, np.int32, len(keys))
        codes = to_numpy(pc.index_in(keys, self.keys).fill_null(UNSEEN_CODE - 1)) + 1
        codes[to_numpy(keys.is_null())] = MISSING_CODE
        return codes


def build_vocabulary(
    values: ColumnLike, name: ColumnName | None = None
) -> tuple[Vocabulary, NDArray[np.int32]]:
    """Return the sorted vocabulary of `values`, and the code of each value.

    The values are ids, unless `name` is given and `is_id_column` returns False.
    """
    column = to_raw_column(values)
    is_text = isinstance(column, TextColumn)
    unique_values, indices = factorize_column(
        infer_ids(column) if isinstance(column, TextColumn) else column
    )
    is_exact = name is None or is_id_column(name, unique_values, len(column))
    return build_factorized_vocabulary(unique_values, indices, is_exact, is_text)


def build_factorized_vocabulary(
    unique_values: ArrowArray, indices: np.ndarray, is_exact: bool, is_trimmed: bool
) -> tuple[Vocabulary, NDArray[np.int32]]:
    """Like `build_vocabulary`, for the result of `factorize_column`."""
    keys = to_keys(unique_values) if is_exact else trim_keys(to_keys(unique_values))
    order = argsort_keys(keys)[: len(keys) - keys.null_count]
    sorted_keys = keys.take(order)
    is_first = np.ones(len(order), bool)  # distinct values such as 0.0 and -0.0 can share a key
    is_first[1:] = to_numpy(pc.not_equal(sorted_keys[1:], sorted_keys[:-1]))
    unique_codes = np.full(len(keys), MISSING_CODE, np.int32)
    unique_codes[order] = np.cumsum(is_first)
    value_type = infer_value_type(unique_values)
    vocabulary = Vocabulary(sorted_keys.filter(is_first), value_type, is_exact, is_trimmed)
    return vocabulary, _expand_codes(unique_codes, indices)


def _expand_codes(unique_codes: np.ndarray, indices: np.ndarray) -> NDArray[np.int32]:
    """Return the code of each row. The index -1 of a null selects the appended MISSING_CODE."""
    return np.append(unique_codes, np.int32(MISSING_CODE)).take(indices)


def _is_unsigned_integer(key: str) -> bool:
    return len(key) <= _MAX_INTEGER_DIGITS and key.isascii() and key.isdigit()
