"""Matching of categories that differ only in letter case, width or padding. Ids are exempt."""

import re

from quickwood.data.arrow import ArrowArray, is_string_type, pc
from quickwood.data.columns import ColumnName
from quickwood.data.parsing.text import match_regex, normalize_strings, sample_cells

_BOOLEAN_KEYS = {"true": "1", "false": "0"}  # the keys of True and False
_ID_NAME_PATTERN = re.compile(r"(?i:(^|[\W_])(uu|gu)?ids?$)|[a-z](Id|ID)s?$")
_MIN_ID_COUNT = 100
_MIN_UNIQUE_ID_FRACTION = 0.5
_MIN_MIXED_CASE_FRACTION = 0.5


def fold_keys(keys: ArrowArray) -> ArrowArray:
    """Return `keys` normalized for letter case, Unicode width, whitespace and boolean spelling."""
    if not pc.all(pc.string_is_ascii(keys), min_count=0).as_py():
        # NFKC maps full-width letters and half-width kana to their ordinary forms.
        keys = pc.utf8_normalize(keys, "NFKC")
        # Upper case first, so that letters with two lower-case forms, such as sigma, get one.
        keys = pc.replace_substring(pc.utf8_lower(pc.utf8_upper(keys)), "ß", "ss")
    keys = pc.ascii_lower(normalize_strings(keys))
    for text, boolean_key in _BOOLEAN_KEYS.items():
        keys = pc.if_else(pc.equal(keys, text), boolean_key, keys)
    return keys


def fold_ascii_key(key: str) -> str:
    """Apply `fold_keys` to one ASCII string, without the fixed cost of Arrow."""
    key = key.strip().lower()
    return _BOOLEAN_KEYS.get(key, key)


def is_id_column(name: ColumnName, unique_values: ArrowArray, row_count: int) -> bool:
    """Return whether a column is named like an id, mostly unique, or has tokens like "dQw4w9"."""
    if _ID_NAME_PATTERN.search(str(name)):
        return True
    if len(unique_values) <= _MIN_ID_COUNT:
        return False
    if len(unique_values) > _MIN_UNIQUE_ID_FRACTION * row_count:
        return True
    if not is_string_type(unique_values.type):
        return False
    sample = sample_cells(unique_values)
    is_mixed_case = match_regex(sample, r"^\S*[a-z]\d*[A-Z]\S*$")
    return bool(is_mixed_case.sum() > _MIN_MIXED_CASE_FRACTION * len(sample))
