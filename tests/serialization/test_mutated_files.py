"""Mutation fuzzing: a model file with one changed value and a valid checksum is rejected or works.

Set NUMBA_BOUNDSCHECK=1 to make an out-of-bounds read fail, and QUICKWOOD_ALTERATIONS=100000 to
test every mutation instead of a sample.
"""

import hashlib
import json
import os
import random

import numpy as np
import pytest

import quickwood as qw
from quickwood.serialization.arrays import decode_array, encode_array
from quickwood.serialization.model_file import FORMAT_VERSION, MAGIC, PREAMBLE
from quickwood.simulation import simulate

SAMPLE_SIZE = int(os.environ.get("QUICKWOOD_ALTERATIONS", "150"))
SIMULATION = simulate(4000)
LOG = SIMULATION.log
SIDE_TABLES = {"users": SIMULATION.users, "items": SIMULATION.items}
TABLE = LOG.join(SIMULATION.items, "item_id", use_threads=False)
LOG_PARAMS = {"user": "user_id", "item": "item_id", "time": "timestamp", "n_jobs": 1}
PARAMS = {"n_estimators": 3, "n_jobs": 1}

MODEL_FACTORIES = {
    "crosses": lambda: qw.QuickwoodClassifier(preset="catboost", **PARAMS).fit(TABLE, "click"),
    "multiclass": lambda: qw.QuickwoodClassifier(preset="lightgbm", **PARAMS).fit(TABLE, "device"),
    "auto": lambda: qw.QuickwoodRegressor(**PARAMS).fit(TABLE, "price"),
    "ranker": lambda: qw.QuickwoodRanker(**PARAMS).fit(TABLE, "click", group="user_id"),
    "adaboost": lambda: qw.AdaBoostRegressor(**PARAMS).fit(TABLE, "price"),
    "clicks": lambda: qw.ClickModel(
        "click", position="position", label_delay="1d", n_estimators=3, **LOG_PARAMS
    ).fit(LOG[:3500], **SIDE_TABLES),
    "recommender": lambda: qw.Recommender(**LOG_PARAMS).fit(LOG[:3500], **SIDE_TABLES),
}


def call_public_methods(model):
    if isinstance(model, qw.Recommender):
        model.recommend(SIMULATION.users["user_id"])
        model.observe(LOG[3500:])
        model.recommend_after(["i1", "i2"])
    elif isinstance(model, qw.ClickModel):
        model.predict(LOG)
        model.observe(LOG[3500:])
        model.rank("u1")
    else:
        model.predict(TABLE)
        model.predict(TABLE[:1])


def parse_file(content):
    """Return the header and the array blocks of a model file."""
    _, _, header_length = PREAMBLE.unpack_from(content)
    offset = PREAMBLE.size + header_length
    header = json.loads(content[PREAMBLE.size : offset])
    blocks = []
    for entry in header["arrays"]:
        blocks.append(content[offset : offset + entry["bytes"]])
        offset += entry["bytes"]
    return header, blocks


def build_file(header, blocks):
    header_json = json.dumps(header).encode()
    body = b"".join([PREAMBLE.pack(MAGIC, FORMAT_VERSION, len(header_json)), header_json, *blocks])
    return body + hashlib.sha256(body).digest()


def iter_array_mutations(array):
    if array.ndim:
        yield from (array[:-1], array[:0], np.concatenate([array, array[:1]]), array[::-1])
    if array.ndim > 1:
        yield array[..., :-1]
    if array.size and array.dtype.kind in "iuf":
        is_float = array.dtype.kind == "f"
        edge_values = [np.nan, -np.inf, 1e30] if is_float else [-1, -(2**30), 0, 2**30]
        for index in {0, array.size // 2, array.size - 1}:
            for value in [*edge_values, array.max().item() + 1]:
                mutated = array.copy()
                mutated.flat[index] = np.array(value).astype(array.dtype)
                yield mutated


def list_value_mutations(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [None, -1, 0, value - 1, value + 1, 2**31, 2**70]
    if isinstance(value, float):
        return [None, -1.0, 0.0, 1e300, float("nan")]
    if isinstance(value, list):
        return [value[1:], value[:-1], value + value[:1], value[::-1], []]
    return [None, "", "position", 1]


def iter_locations(container, path):
    """Yield (container, key, path) of nested JSON values: of a list, only the first and last."""
    if not container:
        return
    for key in container if isinstance(container, dict) else {0, len(container) - 1}:
        yield container, key, f"{path}.{key}"
        if isinstance(container[key], list | dict):
            yield from iter_locations(container[key], f"{path}.{key}")


def iter_file_mutations(content):
    """Yield (description, function, arguments), where the call returns the mutated file."""
    header, blocks = parse_file(content)

    def replace_value(container, key, value):
        original = container[key]
        container[key] = value
        mutated = build_file(header, blocks)
        container[key] = original
        return mutated

    def replace_array(index, array):
        entries, new_blocks = list(header["arrays"]), list(blocks)
        entries[index], new_blocks[index] = encode_array(array)
        return build_file(header | {"arrays": entries}, new_blocks)

    for record in header["records"]:
        for container, key, path in iter_locations(record["fields"], record["type"]):
            for value in list_value_mutations(container[key]):
                yield f"{path} = {value!r:.30}", replace_value, (container, key, value)
            if key == "array":
                index = container[key]
                original = decode_array(header["arrays"][index], memoryview(blocks[index]))
                for mutation_index, array in enumerate(iter_array_mutations(original)):
                    yield f"{path} = mutation {mutation_index}", replace_array, (index, array)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", MODEL_FACTORIES)
def test_mutated_file_raises_input_error_or_works(kind, tmp_path):
    path = tmp_path / "model.qw"
    MODEL_FACTORIES[kind]().save(path)
    call_public_methods(qw.load(path))
    mutations = list(iter_file_mutations(path.read_bytes()))
    sample = random.Random(0).sample(mutations, min(SAMPLE_SIZE, len(mutations)))
    rejected_count = 0
    for description, mutate, arguments in sample:
        print(description)  # identifies the mutation if the test fails
        path.write_bytes(mutate(*arguments))
        try:
            call_public_methods(qw.load(path))
        except qw.InputError:
            rejected_count += 1
    assert rejected_count > 0
