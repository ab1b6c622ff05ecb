"""Row masks: one bit for each row of a block, and their conversion from and to one byte per row.

A block is eight vectors of `MASK_BYTES` rows. Bit j of byte b of a mask belongs to row b of vector
j, so converting eight masks to bytes, or back, transposes an 8 x 8 bit matrix in each byte lane.
"""

import numpy as np

from quickwood.backends.cpu.bins.column_matrix import ROUTING_BLOCK_ROWS
from quickwood.jit.compiler import inline_function
from quickwood.jit.cross_lane import mask_to_bits
from quickwood.jit.spans import Int64Span, UInt8Span, allocate_aligned
from quickwood.jit.vectors import Vector, broadcast, load, reinterpret, store, where

MASK_BYTES = ROUTING_BLOCK_ROWS // 8
MASK_WORDS = MASK_BYTES // 8
_LOW_BITS = 0x5555555555555555
_LOW_BIT_PAIRS = 0x3333333333333333
_LOW_NIBBLES = 0x0F0F0F0F0F0F0F0F

type BitPlanes = tuple[Vector, Vector, Vector, Vector, Vector, Vector, Vector, Vector]


def allocate_masks(mask_count: int) -> np.ndarray:
    return allocate_aligned(mask_count * MASK_WORDS, np.int64)


@inline_function
def load_mask(masks: Int64Span, offset: int) -> Vector:
    """Return the mask at `offset`, which is its index times `MASK_WORDS`."""
    return load(masks, offset, MASK_WORDS)


@inline_function
def broadcast_word(word: int) -> Vector:
    """Return the mask of no rows for a `word` of 0, and of all rows for -1."""
    return broadcast(word, np.int64, MASK_WORDS)


@inline_function
def is_empty_mask(mask: Vector) -> bool:
    return mask_to_bits(mask == 0) == (1 << MASK_WORDS) - 1


@inline_function
def select_bits(mask: Vector, if_set: Vector, if_clear: Vector) -> Vector:
    return if_clear ^ (mask & (if_set ^ if_clear))


@inline_function
def _swap_bits(first: Vector, second: Vector, shift: int, low_bits: int) -> tuple[Vector, Vector]:
    """Exchange the bits of `first` outside `low_bits` with those of `second` inside it."""
    mask = broadcast_word(low_bits)
    return select_bits(mask, first, second << shift), select_bits(mask, first >> shift, second)


@inline_function
def _transpose_bits(vectors: BitPlanes) -> BitPlanes:
    """Exchange bit j of vector i with bit i of vector j, in each byte lane."""
    a0, a1 = _swap_bits(vectors[0], vectors[1], 1, _LOW_BITS)
    a2, a3 = _swap_bits(vectors[2], vectors[3], 1, _LOW_BITS)
    a4, a5 = _swap_bits(vectors[4], vectors[5], 1, _LOW_BITS)
    a6, a7 = _swap_bits(vectors[6], vectors[7], 1, _LOW_BITS)
    b0, b2 = _swap_bits(a0, a2, 2, _LOW_BIT_PAIRS)
    b1, b3 = _swap_bits(a1, a3, 2, _LOW_BIT_PAIRS)
    b4, b6 = _swap_bits(a4, a6, 2, _LOW_BIT_PAIRS)
    b5, b7 = _swap_bits(a5, a7, 2, _LOW_BIT_PAIRS)
    c0, c4 = _swap_bits(b0, b4, 4, _LOW_NIBBLES)
    c1, c5 = _swap_bits(b1, b5, 4, _LOW_NIBBLES)
    c2, c6 = _swap_bits(b2, b6, 4, _LOW_NIBBLES)
    c3, c7 = _swap_bits(b3, b7, 4, _LOW_NIBBLES)
    return c0, c1, c2, c3, c4, c5, c6, c7


@inline_function
def _load_words(row_bytes: UInt8Span, vector_index: int) -> Vector:
    return reinterpret(load(row_bytes, vector_index * MASK_BYTES, MASK_BYTES), np.int64)


@inline_function
def load_bit_planes(row_bytes: UInt8Span) -> BitPlanes:
    """Return, for each bit from the lowest, the mask of the rows whose byte has that bit set."""
    return _transpose_bits(
        (
            _load_words(row_bytes, 0),
            _load_words(row_bytes, 1),
            _load_words(row_bytes, 2),
            _load_words(row_bytes, 3),
            _load_words(row_bytes, 4),
            _load_words(row_bytes, 5),
            _load_words(row_bytes, 6),
            _load_words(row_bytes, 7),
        )
    )


@inline_function
def store_bit_planes(row_bytes: UInt8Span, planes: BitPlanes) -> None:
    """The inverse of `load_bit_planes`."""
    for vector_index, words in enumerate(_transpose_bits(planes)):
        store(row_bytes, vector_index * MASK_BYTES, reinterpret(words, np.uint8))


@inline_function
def compare_bytes(row_bytes: UInt8Span, shift: int, threshold: int) -> Vector:
    """Return the mask of the rows where `(byte - shift) mod 256 > threshold`."""
    mask = broadcast(0, np.uint8, MASK_BYTES)
    for vector_index in range(8):
        shifted = load(row_bytes, vector_index * MASK_BYTES, MASK_BYTES) - shift
        mask = where(shifted > threshold, mask + (1 << vector_index), mask)
    return reinterpret(mask, np.int64)
