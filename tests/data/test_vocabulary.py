"""Encoding and decoding of ids."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quickwood.data import MISSING_CODE, UNSEEN_CODE, build_vocabulary

EQUIVALENT_ID_COLUMNS = [
    [10, 7, 9],
    [10.0, 7.0, 9.0],
    ["10", "7", "9"],
    [10, 7.0, "9"],
    np.array([10, 7, 9], np.uint8),
    np.array([10, 7, 9], np.float32),
    pa.array([b"10", b"7", b"9"]),
    pd.Categorical([10, 7, 9]),
]
ID_STRATEGY = st.one_of(
    st.integers(-20, 20), st.integers(0, 9).map(str), st.sampled_from(["a", "07", None])
)


@pytest.mark.parametrize("repeat_count", [1, 400])  # the dict path and the Arrow path
@pytest.mark.parametrize("training_ids", EQUIVALENT_ID_COLUMNS)
def test_id_has_the_same_code_in_every_type(training_ids, repeat_count):
    vocabulary, codes = build_vocabulary(training_ids)
    assert codes.tolist() == [3, 1, 2]
    row_indices = np.tile(np.arange(3), repeat_count)
    for ids in EQUIVALENT_ID_COLUMNS:
        repeated_ids = ids * repeat_count if isinstance(ids, list) else ids.take(row_indices)
        assert vocabulary.encode(repeated_ids).tolist() == [3, 1, 2] * repeat_count
    unknown_ids = ["007", "8", None, "", float("nan")] * repeat_count
    expected = ([UNSEEN_CODE] * 2 + [MISSING_CODE] * 3) * repeat_count
    assert vocabulary.encode(unknown_ids).tolist() == expected


@pytest.mark.parametrize(
    "values", [[2**64 - 1, 2**64 - 2], [-3, 5], ["007", "7"], [0.1, 2.0], [True, False]]
)
def test_decode_returns_the_original_values_and_type(values):
    vocabulary, codes = build_vocabulary(values)
    decoded = vocabulary.decode(np.append(codes, [MISSING_CODE, UNSEEN_CODE])).to_pylist()
    assert decoded == [*values, None, None]
    assert type(decoded[0]) is type(values[0])


def test_integer_vocabulary_can_be_extended_with_strings():
    vocabulary, _ = build_vocabulary([7, 9])
    vocabulary = vocabulary.with_values(["x", "007", "9", None])
    assert vocabulary.encode([7, "9", "007", "x", 9.0]).tolist() == [1, 2, 3, 4, 2]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(ID_STRATEGY, min_size=1), st.lists(ID_STRATEGY), st.lists(ID_STRATEGY, min_size=1))
def test_encode_matches_a_dict_of_strings(initial_ids, added_ids, query_ids):
    vocabulary, _ = build_vocabulary(initial_ids)
    vocabulary = vocabulary.with_values(added_ids)
    code_by_key = {key: code for code, key in enumerate(["None", *vocabulary.keys.to_pylist()])}
    assert set(code_by_key) == {"None", *map(str, initial_ids + added_ids)}
    expected = [code_by_key.get(str(value), UNSEEN_CODE) for value in query_ids]
    assert vocabulary.encode(query_ids).tolist() == expected
    assert vocabulary.encode(query_ids * 513).tolist() == expected * 513  # the Arrow path
