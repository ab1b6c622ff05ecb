import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from numpy.typing import NDArray

from quickwood import InputError
from quickwood.data import Schema, infer_schema
from quickwood.serialization import (
    Array2D,
    ArrowStrings,
    read_model,
    register_record,
    require_indices,
    save_model,
)
from quickwood.serialization.annotations import create_type_check
from quickwood.serialization.model_file import CHECKSUM_BYTES, FORMAT_VERSION, MAGIC, PREAMBLE
from quickwood.serialization.model_kinds import MODEL_KINDS

type Mode = Literal["a", "b"]
type Pairs[Key, Value] = list[tuple[Value, Key]]
type OptionalStrings = ArrowStrings | None


@register_record("test_example")
@dataclass(frozen=True)
class ExampleRecord:
    children: NDArray[np.int32]
    weights: Array2D[np.floating]
    mode: Mode
    schemas: tuple[Schema, ...]
    payload: Any = None
    rate: float | None = None

    def validate_fields(self):
        require_indices(self.children, len(self.weights), "a child index is")


@pytest.fixture
def record(monkeypatch):
    monkeypatch.setitem(MODEL_KINDS, "Example", ("quickwood.data", "test_example"))
    schema, _ = infer_schema({3: ["é", "a"], "größe": [1, 2]})
    weights = np.arange(3000.0).reshape(3, 1000).T
    children = np.arange(1000, dtype=np.int32)
    return ExampleRecord(children, weights, "a", (schema, schema), rate=np.inf)


@pytest.fixture
def model_path(record, tmp_path):
    save_model(tmp_path / "model.qw", "Example", record)
    return tmp_path / "model.qw"


def rewrite_header(path, mutate_header):
    """Apply `mutate_header` to the header of the file, and update its checksum."""
    content = path.read_bytes()
    header_end = PREAMBLE.size + PREAMBLE.unpack_from(content)[2]
    header = json.loads(content[PREAMBLE.size : header_end])
    mutate_header(header)
    header_json = json.dumps(header).encode()
    preamble = PREAMBLE.pack(MAGIC, FORMAT_VERSION, len(header_json))
    body = preamble + header_json + content[header_end:-CHECKSUM_BYTES]
    path.write_bytes(body + hashlib.sha256(body).digest())


def test_record_round_trips(record, model_path):
    kind, loaded = read_model(model_path)
    assert (kind, loaded.mode, loaded.rate) == ("Example", "a", np.inf)
    assert_array_equal(loaded.weights, record.weights)
    assert loaded.children.flags.writeable
    assert loaded.schemas[0] is loaded.schemas[1]
    assert loaded.schemas[0].convert_table({3: "é", "größe": 1})[3].codes.tolist() == [2]
    assert model_path.stat().st_size < record.weights.nbytes / 4


@pytest.mark.parametrize(
    "value",
    [
        {1: [2, (3, None)], "a": 2**70},
        np.array(["a", "é" * 99]),
        np.zeros((0, 3)),
        np.array(2.5),
        np.array([True, False]),
        np.float32(2),
    ],
)
def test_untyped_field_round_trips(record, model_path, value):
    save_model(model_path, "Example", replace(record, payload=value))
    np.testing.assert_equal(read_model(model_path)[1].payload, value)


@pytest.mark.parametrize(
    ("annotation", "valid", "invalid"),
    [
        (list[Mode], ["a", "b"], ["a", "c"]),
        (Mode | None, None, "c"),
        (Pairs[int, Mode], [("a", 1)], [(1, "a")]),
        (Array2D[np.int32], np.zeros((1, 1), np.int32), np.zeros(1, np.int32)),
        (OptionalStrings, pa.array(["a"], pa.large_string()), pa.array([None], pa.large_string())),
    ],
)
def test_type_check_unwraps_aliases(annotation, valid, invalid):
    check_type = create_type_check(annotation)
    assert check_type(valid)
    assert not check_type(invalid)


@pytest.mark.parametrize("fields", [{"payload": object()}, {"children": np.zeros(2)}, {"mode": 1}])
def test_saving_invalid_field_raises_and_keeps_previous_file(record, model_path, fields):
    previous_content = model_path.read_bytes()
    with pytest.raises(TypeError):
        save_model(model_path, "Example", replace(record, **fields))
    assert model_path.read_bytes() == previous_content


@pytest.mark.parametrize(
    ("corrupt_content", "message"),
    [
        (lambda content: b"", "not a Quickwood model"),
        (lambda content: content[:30], "truncated or altered"),
        (lambda content: content[:-1], "truncated or altered"),
        (lambda content: content.replace(b'"a"', b'"b"'), "truncated or altered"),
        (lambda content: content[:8] + b"\x03" + content[9:], "upgrade Quickwood"),
    ],
)
def test_corrupt_or_newer_file_is_rejected(model_path, corrupt_content, message):
    model_path.write_bytes(corrupt_content(model_path.read_bytes()))
    with pytest.raises(InputError, match=message):
        read_model(model_path)


@pytest.mark.parametrize(
    ("mutate_header", "message"),
    [
        (lambda header: header.update(kind="os.system"), "kind 'os.system' is unknown"),
        (lambda header: header["records"].pop(), "last record .* must be 'test_example'"),
        (lambda header: header["records"][-1]["fields"].update(mode="c"), "mode has the wrong"),
        (lambda header: header["arrays"][0].update(dtype="<u4"), "children has the wrong"),
        (lambda header: header["arrays"][0].update(shape=[10, 100]), "children has the wrong"),
        (lambda header: header["arrays"][0].update(dtype="|O"), "unsupported dtype"),
        (lambda header: header["arrays"][0].update(shape=[2**40]), "larger than its block"),
        (lambda header: header["arrays"][0].update(shape=[1001]), "not a valid model"),
        (lambda header: header["arrays"][1].update(shape=[3, 1000]), "child index is out of range"),
    ],
)
def test_invalid_header_with_valid_checksum_is_rejected(model_path, mutate_header, message):
    rewrite_header(model_path, mutate_header)
    with pytest.raises(InputError, match=message):
        read_model(model_path)
