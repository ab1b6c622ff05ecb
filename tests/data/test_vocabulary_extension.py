"""An extended vocabulary reuses the lookup tables of its predecessor."""

from dataclasses import replace

import numpy as np
import pytest

from quickwood.data.vocabulary import build_vocabulary


@pytest.mark.parametrize(
    ("values", "new_values"),
    [
        (list(range(100)), [5, 200, 150]),
        (list(range(100)), ["200", "text"]),
        (list(range(100)), np.array([2**63], np.uint64)),
        ([f"u{index}" for index in range(100)], ["u5", " new ", "7"]),
        ([index + 0.5 for index in range(100)], [0.25, 3.0]),
    ],
)
def test_extended_vocabulary_equals_one_without_caches(values, new_values):
    vocabulary, codes = build_vocabulary(values)
    assert np.array_equal(vocabulary.encode(values), codes)  # builds the caches
    unseen_codes = vocabulary.encode(new_values)
    extended_vocabulary = vocabulary.with_values(new_values)
    expected = replace(extended_vocabulary)
    assert extended_vocabulary.values.equals(expected.values)
    for column in (values, new_values, [str(value) for value in new_values], [None]):
        assert np.array_equal(extended_vocabulary.encode(column), expected.encode(column))
    assert extended_vocabulary.with_values(new_values) is extended_vocabulary
    assert np.array_equal(vocabulary.encode(new_values), unseen_codes)
