"""The vocabulary of a categorical column, as ONNX operators."""

from collections import Counter

import numpy as np

from quickwood.data import MISSING_CODE, UNSEEN_CODE, Vocabulary
from quickwood.data.arrow import pa, pc, to_numpy
from quickwood.data.respelling import fold_keys
from quickwood.export.graph import GraphBuilder, TensorName
from quickwood.export.operations import add_lookup

MISSING_INTEGER = np.iinfo(np.int64).min

_INPUT_DTYPES = {"int64": np.int64, "double": np.float64, "bool": np.float64}


def get_input_dtype(vocabulary: Vocabulary) -> type:
    """Return the element type of the input that holds the values of `vocabulary`."""
    return _INPUT_DTYPES.get(str(vocabulary.values.type), object)


def add_category_codes(
    graph: GraphBuilder, values: TensorName, vocabulary: Vocabulary
) -> TensorName:
    """Return `vocabulary.encode` of the 1-D `values`, which have the type of `get_input_dtype`."""
    dtype, codes = get_input_dtype(vocabulary), np.arange(vocabulary.size)
    if dtype is object:
        return _add_string_codes(graph, values, vocabulary)
    keys: np.ndarray = to_numpy(vocabulary.values[1:]).astype(dtype)
    if dtype is np.int64:
        is_kept = np.append(MISSING_INTEGER not in keys, np.ones(len(keys), bool))
        keys = np.append(MISSING_INTEGER, keys)
        return add_lookup(graph, values, keys[is_kept], codes[is_kept], UNSEEN_CODE)
    known_codes = add_lookup(graph, values, keys, codes[1:], UNSEEN_CODE)
    return graph.add_node("Where", graph.add_node("IsNaN", values), MISSING_CODE, known_codes)


def _add_string_codes(
    graph: GraphBuilder, strings: TensorName, vocabulary: Vocabulary
) -> TensorName:
    code_by_key = {key: code for code, key in enumerate(["", *vocabulary.keys.to_pylist()])}
    is_folded = vocabulary.value_type == "uuid" or (
        vocabulary.value_type == "text" and not vocabulary.is_exact
    )
    if not (is_folded or vocabulary.is_trimmed):
        return _add_string_lookup(graph, strings, code_by_key)

    # With one more string, StringSplit has a column even if all are blank, and StringNormalizer
    # accepts a batch of no rows.
    strings = graph.add_node("Concat", strings, np.array(["x"], object), axis=0)
    if vocabulary.is_trimmed or not vocabulary.is_exact:
        trimmed, _ = graph.add_multi_output_node("StringSplit", 2, strings, maxsplit=0)
        strings = graph.add_node("Reshape", trimmed, [-1])
    if is_folded:
        codes = _add_case_insensitive_lookup(graph, strings, code_by_key)
    else:
        codes = _add_string_lookup(graph, strings, code_by_key)
    return graph.add_node("Slice", codes, [0], [-1])


def _add_case_insensitive_lookup(
    graph: GraphBuilder, strings: TensorName, code_by_key: dict[str, int]
) -> TensorName:
    """Return the code of the equal key, or else of the only key with the same folded form.

    The "C" locale, the only one on every host, folds only ASCII. So the table also lists the lower,
    upper and title case of each key.
    """
    folded_keys = _fold_strings(list(code_by_key))
    key_counts = Counter(folded_keys)
    code_by_folded_key, ambiguous_codes, spellings = {}, {}, ["true", "false"]
    for (key, code), folded_key in zip(code_by_key.items(), folded_keys, strict=True):
        if key_counts[folded_key] > 1:
            ambiguous_codes[key] = code
        else:
            code_by_folded_key[folded_key] = code
            spellings += {key, folded_key}
            spellings += [] if key.isascii() else [key.lower(), key.upper(), key.title()]
    spellings.sort()
    lowercase_spellings = pc.ascii_lower(pa.array(spellings, pa.large_string())).to_pylist()
    code_by_spelling = {
        spelling: code_by_folded_key[folded_key]
        for spelling, folded_key in zip(lowercase_spellings, _fold_strings(spellings), strict=True)
        if folded_key in code_by_folded_key
    }
    lowercase = graph.add_node(
        "StringNormalizer", strings, case_change_action="LOWER", is_case_sensitive=1, locale="C"
    )
    codes = _add_string_lookup(graph, lowercase, code_by_spelling)
    if not ambiguous_codes:
        return codes
    exact_codes = _add_string_lookup(graph, strings, ambiguous_codes)
    return graph.add_node("Max", codes, exact_codes)  # at least one is UNSEEN_CODE


def _fold_strings(strings: list[str]) -> list[str]:
    return fold_keys(pa.array(strings, pa.large_string())).to_pylist()


def _add_string_lookup(
    graph: GraphBuilder, strings: TensorName, code_by_key: dict[str, int]
) -> TensorName:
    keys, codes = np.array(list(code_by_key), object), np.array(list(code_by_key.values()))
    return add_lookup(graph, strings, keys, codes, UNSEEN_CODE)
