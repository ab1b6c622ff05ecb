"""Tokenization of text in any script into hashed terms, without a dictionary of the language.

A *token* is a run of letters and digits, a symbol such as "!" or an emoji, or one character of a
script that lacks spaces. A Hangul syllable is a token too, as Korean words end in particles.
"""

import unicodedata
from functools import cache

import numpy as np

from quickwood.data.arrow import ArrowArray, combine_chunks, pa, pc
from quickwood.data.parsing.free_text import HANGUL_RANGE, UNSPACED_RANGES
from quickwood.jit.compiler import inline_function, kernel

# `export.tokenizer` computes the same terms from these constants.
MAX_TERMS_PER_TEXT = 8192
SEPARATOR, LETTER, SYLLABLE, SYMBOL = range(4)
STEM_LENGTH = 5  # a longer word also has this prefix as a term, which its inflections share
HASH_MULTIPLIER = 0x2545F4914F6CDD1D
HASH_SHIFT = 29
TERM_SHIFT, TERM_RANGE = 24, 2**32

_BASIC_PLANE_SIZE = 0x10000
_FIRST_EMOJI = 0x1F000
_PUNCTUATION_TOKENS = "!?.,。、"
_TERMS_PER_BYTE = 3  # an upper bound


@cache
def _build_character_classes() -> np.ndarray:
    """Return the class of each code point of the Basic Multilingual Plane."""
    # This frozen version of Unicode keeps tokens equal across versions of Python.
    get_category = unicodedata.ucd_3_2_0.category
    categories = np.array(list(map(get_category, map(chr, range(_BASIC_PLANE_SIZE)))))
    major_categories = categories.astype("U1")
    classes = np.full(_BASIC_PLANE_SIZE, LETTER, np.uint8)
    for first, last in (*UNSPACED_RANGES, HANGUL_RANGE):
        classes[first : last + 1] = SYLLABLE
    classes[np.isin(major_categories, ["P", "Z", "S"]) | (categories == "Cc")] = SEPARATOR
    classes[[0x200B, 0xFE0F]] = SEPARATOR  # the zero-width space and the emoji selector
    classes[np.isin(categories, ["Sc", "So"])] = SYMBOL
    classes[0x2600:0x27C0] = SYMBOL  # pictographs, of which many are newer than that version
    classes[list(map(ord, _PUNCTUATION_TOKENS))] = SYMBOL
    return classes


def build_extended_character_classes() -> np.ndarray:
    """Return the class of each code point. The last element is that of all higher ones."""
    letters = np.full(_FIRST_EMOJI - _BASIC_PLANE_SIZE, LETTER)
    return np.concatenate([_build_character_classes(), letters, [SYMBOL]]).astype(np.uint8)


def extract_terms(texts: ArrowArray, words_only: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets and the 32-bit hashes, as int64, of the distinct terms of each string.

    The terms are the tokens, their bigrams, trigrams of syllables and stems of long words, ignoring
    letter case and Unicode width. With `words_only`, they are the tokens other than symbols.
    """
    offsets = np.zeros(len(texts) + 1, np.int64)
    byte_offsets, data = _get_buffers(texts)
    if data[byte_offsets[0] : byte_offsets[-1]].max(initial=0) >= 0x80:
        byte_offsets, data = _get_buffers(_normalize_texts(texts))
    max_term_counts = np.minimum(_TERMS_PER_BYTE * np.diff(byte_offsets), MAX_TERMS_PER_TEXT) + 4
    terms = np.empty(max_term_counts.sum(), np.int64)
    slots = np.full(4 << int(max_term_counts.max(initial=0)).bit_length(), -1, np.int64)
    _tokenize(byte_offsets, data, _build_character_classes(), words_only, slots, offsets, terms)
    return offsets, terms[: offsets[-1]]


def _normalize_texts(texts: ArrowArray) -> ArrowArray:
    """Apply NFKC and lower case to the strings that are not ASCII."""
    texts = combine_chunks(texts)
    is_unicode = pc.invert(pc.string_is_ascii(texts))
    normalized = pc.utf8_lower(pc.utf8_normalize(texts.filter(is_unicode), "NFKC"))
    return pc.replace_with_mask(texts, is_unicode, normalized)


def _get_buffers(texts: ArrowArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets and the UTF-8 bytes of `texts`, read-only for one kernel signature."""
    assert texts.type == pa.large_string()
    array = combine_chunks(texts)
    _, offset_buffer, data_buffer = array.buffers()
    offsets = np.frombuffer(memoryview(offset_buffer or bytes(8)).toreadonly(), np.int64)
    data = np.frombuffer(memoryview(data_buffer or b"").toreadonly(), np.uint8)
    return offsets[array.offset : array.offset + len(array) + 1], data


@inline_function
def _combine_hashes(first: int, second: int) -> int:
    product = (first * HASH_MULTIPLIER + second + 1) * HASH_MULTIPLIER
    return product ^ (product >> HASH_SHIFT)


@inline_function
def _append_term(
    term_hash: int, terms: np.ndarray, start: int, stop: int, slots: np.ndarray
) -> int:
    """Append a term to `terms[start:stop]` unless it is there, and return the new `stop`.

    `slots` is a hash set of indices in `terms`, where an index below `start` marks a free slot.
    """
    term = (term_hash >> TERM_SHIFT) & (TERM_RANGE - 1)
    slot = term & (len(slots) - 1)
    while slots[slot] >= start:
        if terms[slots[slot]] == term:
            return stop
        slot = (slot + 1) & (len(slots) - 1)
    slots[slot] = stop
    terms[stop] = term
    return stop + 1


@inline_function
def _decode_character(data: np.ndarray, position: int, end: int) -> tuple[int, int]:
    """Return the code point at `position`, in lower case if ASCII, and the next position."""
    code = int(data[position])
    if code < 0x80:
        return code + 32 * ((code >= 65) & (code <= 90)), position + 1
    length = 2 + (code >= 0xE0) + (code >= 0xF0)
    code &= 0x7F >> length
    for index in range(position + 1, min(position + length, end)):
        code = (code << 6) | (int(data[index]) & 0x3F)
    return code, position + length


@inline_function
def _classify_character(code: int, classes: np.ndarray) -> int:
    if code < _BASIC_PLANE_SIZE:
        return int(classes[code])
    return SYMBOL if code >= _FIRST_EMOJI else LETTER  # emoji and rare ideographs


@kernel
def _tokenize(
    byte_offsets: np.ndarray,
    data: np.ndarray,
    classes: np.ndarray,
    words_only: bool,
    slots: np.ndarray,
    offsets: np.ndarray,
    terms: np.ndarray,
) -> None:
    """Write the terms of each string to `terms`, and their end to `offsets`."""
    stop = 0
    for row in range(len(offsets) - 1):
        start, position, end = stop, byte_offsets[row], byte_offsets[row + 1]
        previous_token = previous_bigram = syllable_count = 0
        while position < end and stop - start < MAX_TERMS_PER_TEXT:
            code, position = _decode_character(data, position, end)
            kind = _classify_character(code, classes)
            if kind == SEPARATOR or (words_only and kind == SYMBOL):
                continue
            token, stem, length = _combine_hashes(0, code), 0, 1
            while kind == LETTER and position < end:
                code, next_position = _decode_character(data, position, end)
                if _classify_character(code, classes) != LETTER:
                    break
                if length == STEM_LENGTH:
                    stem = token
                token, position, length = _combine_hashes(token, code), next_position, length + 1
            stop = _append_term(token, terms, start, stop, slots)
            if words_only:
                continue
            bigram = _combine_hashes(previous_token, token)
            syllable_count = syllable_count + 1 if kind == SYLLABLE else 0
            if previous_token:
                stop = _append_term(bigram, terms, start, stop, slots)
            if syllable_count > 2:
                stem = _combine_hashes(previous_bigram, token)
            if stem:
                stop = _append_term(stem, terms, start, stop, slots)
            previous_token, previous_bigram = token, bigram
        offsets[row + 1] = stop
