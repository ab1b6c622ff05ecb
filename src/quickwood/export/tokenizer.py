"""`features.tokenizer.extract_terms`, as ONNX operators.

ONNX cannot index the characters of a string, so the input is a matrix of code points.
"""

import sys
from functools import cache
from typing import NamedTuple

import numpy as np

from quickwood.data.arrow import pa, pc
from quickwood.export.graph import GraphBuilder, Operand, TensorName
from quickwood.export.operations import (
    add_divmod,
    add_flat_nonzero,
    add_lookup,
    add_not_equal,
    add_shift,
)
from quickwood.features import tokenizer

_TERMS_PER_TOKEN = 3  # the token, its bigram, and its stem or trigram
_SURROGATES = range(0xD800, 0xE000)


class _Tokens(NamedTuple):
    """1-D tensors with an element for each token of a batch. `stems` is 0 for a short token."""

    rows: TensorName
    classes: TensorName
    hashes: TensorName
    stems: TensorName


def add_terms(graph: GraphBuilder, code_points: TensorName) -> tuple[TensorName, TensorName]:
    """Return the row index and the hash of each row's distinct terms, in order of occurrence.

    `code_points` is an int32 matrix of NFKC-normalized texts, padded with zeros.
    """
    tokens = _add_tokens(graph, code_points)
    hashes = _add_term_hashes(graph, tokens)
    entries = add_flat_nonzero(graph, add_not_equal(graph, hashes, 0))
    token_indices = graph.add_node("Div", entries, _TERMS_PER_TOKEN)
    hashes = graph.add_node("Gather", hashes, entries)
    shifted, _ = add_divmod(graph, hashes, 1 << tokenizer.TERM_SHIFT)
    terms = graph.add_node("Mod", shifted, tokenizer.TERM_RANGE)
    rows = graph.add_node("Gather", tokens.rows, token_indices)

    keys = graph.add_node("Add", graph.add_node("Mul", rows, tokenizer.TERM_RANGE), terms)
    _, first_indices = graph.add_multi_output_node("Unique", 2, keys, sorted=0)
    rows, terms, token_indices = (
        graph.add_node("Gather", tensor, first_indices) for tensor in (rows, terms, token_indices)
    )
    earlier_term_counts = graph.add_node(
        "Sub", _add_run_starts(graph, token_indices), _add_run_starts(graph, rows)
    )
    is_read = graph.add_node("Less", earlier_term_counts, tokenizer.MAX_TERMS_PER_TEXT)
    return graph.add_node("Compress", rows, is_read), graph.add_node("Compress", terms, is_read)


def _add_tokens(graph: GraphBuilder, code_points: TensorName) -> _Tokens:
    # A trailing zero, which is a separator, ends each row's last token.
    codes = graph.add_node("Pad", graph.cast_tensor(code_points, np.int64), [0, 0, 0, 1])
    codes = graph.add_node("Add", codes, add_lookup(graph, codes, *_find_lowercase_shifts(), 0))
    class_table = tokenizer.build_extended_character_classes()
    class_indices = graph.add_node("Min", codes, len(class_table) - 1)
    classes = graph.cast_tensor(graph.add_node("Gather", class_table, class_indices), np.int64)
    is_letter = graph.cast_tensor(graph.add_node("Equal", classes, tokenizer.LETTER), np.int64)
    continues_word = graph.add_node("Mul", is_letter, add_shift(graph, is_letter, 0, axis=1))

    def add_step(body: GraphBuilder, state: str, code: str, continues: str) -> TensorName:
        return _add_combined_hash(body, body.add_node("Mul", state, continues), code)

    sequences = [graph.add_node("Transpose", tensor) for tensor in (codes, continues_word)]
    prefix_hashes = graph.add_node(
        "Transpose", graph.add_scan(add_step, graph.fill_rows(codes, 0), sequences, np.int64, True)
    )
    classes, continues_word, prefix_hashes = (
        graph.add_node("Reshape", tensor, [-1])
        for tensor in (classes, continues_word, prefix_hashes)
    )
    is_in_token = add_not_equal(graph, classes, tokenizer.SEPARATOR)
    is_continued = graph.add_node(
        "Slice", graph.add_node("Pad", continues_word, [0, 1]), [1], [sys.maxsize]
    )
    starts, ends = (
        add_flat_nonzero(
            graph, graph.add_node("And", is_in_token, graph.add_node("Equal", is_inner, 0))
        )
        for is_inner in (continues_word, is_continued)
    )
    stem_ends = graph.add_node("Add", starts, tokenizer.STEM_LENGTH - 1)
    is_long = graph.add_node("Less", stem_ends, ends)
    stems = graph.add_node(
        "Gather", prefix_hashes, graph.add_node("Where", is_long, stem_ends, ends)
    )
    return _Tokens(
        rows=graph.add_node("Div", ends, graph.add_node("Shape", codes, start=1)),
        classes=graph.add_node("Gather", classes, ends),
        hashes=graph.add_node("Gather", prefix_hashes, ends),
        stems=graph.add_node("Where", is_long, stems, 0),
    )


def _add_term_hashes(graph: GraphBuilder, tokens: _Tokens) -> TensorName:
    """Return the 64-bit hashes of each token's three terms in turn, with 0 for an absent term."""
    has_previous = graph.add_node("Equal", tokens.rows, add_shift(graph, tokens.rows, -1))

    def get_previous(tensor: TensorName) -> TensorName:
        return graph.add_node("Where", has_previous, add_shift(graph, tensor, 0), 0)

    bigrams = _add_combined_hash(graph, get_previous(tokens.hashes), tokens.hashes)
    is_syllable = graph.add_node("Equal", tokens.classes, tokenizer.SYLLABLE)
    ends_run = is_syllable = graph.cast_tensor(is_syllable, np.int64)
    for _ in range(2):  # extends the run to three syllables
        ends_run = graph.add_node("Mul", is_syllable, get_previous(ends_run))
    trigrams = _add_combined_hash(graph, get_previous(bigrams), tokens.hashes)
    term_hashes = [
        tokens.hashes,
        graph.add_node("Where", has_previous, bigrams, 0),
        graph.add_node("Where", graph.add_node("Equal", ends_run, 1), trigrams, tokens.stems),
    ]
    columns = [graph.add_node("Unsqueeze", tensor, [1]) for tensor in term_hashes]
    return graph.add_node("Reshape", graph.add_node("Concat", *columns, axis=1), [-1])


def _add_combined_hash(graph: GraphBuilder, first: TensorName, second: Operand) -> TensorName:
    total = graph.add_node("Add", graph.add_node("Mul", first, tokenizer.HASH_MULTIPLIER), second)
    product = graph.add_node("Mul", graph.add_node("Add", total, 1), tokenizer.HASH_MULTIPLIER)
    shifted, _ = add_divmod(graph, product, 1 << tokenizer.HASH_SHIFT)  # an arithmetic shift
    return graph.add_node("BitwiseXor", product, shifted)


def _add_run_starts(graph: GraphBuilder, values: TensorName) -> TensorName:
    """Return the index of the first element of each element's run of equal non-negative values."""
    is_first = add_not_equal(graph, values, add_shift(graph, values, -1))
    run_numbers = graph.add_node("CumSum", graph.cast_tensor(is_first, np.int64), 0)
    run_indices = graph.add_node("Sub", run_numbers, 1)
    return graph.add_node("Gather", add_flat_nonzero(graph, is_first), run_indices)


@cache
def _find_lowercase_shifts() -> tuple[np.ndarray, np.ndarray]:
    """Return the code points that lower case changes, and the change of each."""
    codes = np.delete(np.arange(sys.maxunicode + 1), _SURROGATES)
    text = codes.astype("<u4").tobytes().decode("utf-32-le")
    lowercase = np.frombuffer(pc.utf8_lower(pa.scalar(text)).as_py().encode("utf-32-le"), "<u4")
    is_changed = lowercase != codes
    return codes[is_changed], (lowercase - codes)[is_changed]
