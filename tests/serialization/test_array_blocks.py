"""Decoding of compressed array blocks that span several chunks."""

import numpy as np
import pytest

from quickwood.core.errors import InputError
from quickwood.serialization.arrays import decode_array, encode_array


@pytest.mark.parametrize("dtype", ["i1", "f2", "u4", "f8", "U1", "U3", "M8[us]"])
@pytest.mark.parametrize("shape", [(0,), (), (70_001, 2)])
def test_array_round_trip(dtype, shape):
    array = np.random.default_rng(0).integers(-1000, 1000, shape).astype(dtype)
    entry, block = encode_array(array)
    decoded_array = decode_array(entry, memoryview(block))
    assert decoded_array.flags.writeable
    np.testing.assert_array_equal(decoded_array, array, strict=True)


@pytest.mark.parametrize("length", [999, 1001])
def test_block_of_another_length_is_rejected(length):
    entry, block = encode_array(np.arange(1000))
    with pytest.raises(InputError, match="does not decompress"):
        decode_array(entry | {"shape": [length]}, memoryview(block))
