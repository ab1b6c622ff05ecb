"""Reading a model file from its documented layout, without Quickwood's own reader."""

import json
import struct

import pytest

PREAMBLE = struct.Struct("<8sIQ")


def read_model_file(path):
    """Return the JSON header and the list of array blocks."""
    content = path.read_bytes()
    position = PREAMBLE.size + PREAMBLE.unpack_from(content)[2]
    header = json.loads(content[PREAMBLE.size : position])
    blocks = []
    for entry in header["arrays"]:
        blocks.append(content[position : position + entry["bytes"]])
        position += entry["bytes"]
    return header, blocks


@pytest.fixture
def model_file_reader():
    return read_model_file
