"""Fuzzing of the readers: a modified file gives a usable model or an `InputError`."""

import json
import pickle
import random
import re
import tracemalloc

import numpy as np
import pytest

import quickwood as qw
from quickwood.importing.trees import MAX_DEPTH
from quickwood.importing.ubjson import decode_ubjson

MUTATION_COUNT = 40
MAX_ALLOCATED_BYTES = 50_000_000
NUMBERS = [0, 1, 2, -1, -2, 255, 256, 2**31 - 1, 2**31, 2**32 - 1, -(2**63), 10**30, 0.5, 1e308]
VALUES = [*NUMBERS, np.nan, np.inf, -np.inf, None, True, "", "x", "\ud800", "9" * 12, [], {}, [[1]]]
FILE_NAMES = [
    "lightgbm.txt",
    "xgboost.json",
    "xgboost.ubj",
    "catboost.cbm",
    "catboost.json",
    "catboost-depthwise.cbm",
    "catboost-depthwise.json",
]


@pytest.fixture(scope="module")
def files(sources, tmp_path_factory):
    """The contents of a valid file of each format, by name."""
    directory = tmp_path_factory.mktemp("sources")
    for name in FILE_NAMES:
        library, suffix = name.split(".")
        source = getattr(sources.models[library], "booster_", sources.models[library])
        if library.startswith("catboost"):  # so that most mutations are in the trees
            source = source.copy()
            for key in ("output_options", "catboost_version_info", "training"):
                del source.get_metadata()[key]
            source.get_metadata()["params"] = '{"loss_function": {"type": "Logloss"}}'
        options = {"format": suffix} if library.startswith("catboost") else {}
        source.save_model(str(directory / name), **options)
    return {name: (directory / name).read_bytes() for name in FILE_NAMES}


@pytest.fixture
def import_bytes(tmp_path):
    def import_bytes(content):
        (tmp_path / "model").write_bytes(content)
        return qw.import_model(tmp_path / "model")

    return import_bytes


def mutate_bytes(content, rng):
    start = rng.randrange(len(content))
    replacement = rng.choice([b"\0", b"\1", b"\xff", b"\xff\xff\xff\x7f", rng.randbytes(1)])
    return content[:start] + replacement + content[start + len(replacement) :]


def mutate_text(content, rng):
    """Replace or delete one number of the model, or of the last line."""
    start, end = content.index(b"\nparameters:"), content.index(b"end of parameters")
    numbers = [m for m in re.finditer(rb"-?\d[\d.e-]*", content) if not start < m.start() < end]
    match = rng.choice(numbers)
    replacement = str(rng.choice([*NUMBERS, "nan", "inf", "-inf", ""])).encode()
    return content[: match.start()] + replacement + content[match.end() :]


def mutate_json(content, rng):
    """Replace or delete one value."""
    containers = [document := json.loads(content)]
    slots = []
    for container in containers:
        for key in container if isinstance(container, dict) else range(len(container)):
            slots.append((container, key))
            if isinstance(container[key], dict | list):
                containers.append(container[key])
    container, key = rng.choice(slots)
    if rng.random() < 0.1:
        del container[key]
    else:
        container[key] = rng.choice(VALUES)
    return json.dumps(document).encode()


def assert_usable(model, rows, path):
    """The model passes the checks of `load`, which are what the kernels rely on."""
    model.save(path)
    model = qw.load(path)
    try:
        margins = model.predict_raw(rows)
    except qw.InputError:  # a column's name or type was changed
        return
    if np.abs(model.model_.booster.trees.values).max() < 1e6:
        np.testing.assert_allclose(model.shap_values(rows).sum(axis=-1), margins, atol=1e-6)


@pytest.mark.parametrize("name", FILE_NAMES)
def test_mutated_file_gives_model_or_error(files, sources, import_bytes, tmp_path, name):
    mutate = {"txt": mutate_text, "json": mutate_json}.get(name.split(".")[1], mutate_bytes)
    error_count = 0
    for seed in range(MUTATION_COUNT):
        try:
            model = import_bytes(mutate(files[name], random.Random(seed)))
        except qw.InputError:
            error_count += 1
        else:
            assert_usable(model, sources.frame[:30], tmp_path / "model.qw")
    assert 0 < error_count < MUTATION_COUNT


@pytest.mark.parametrize("name", FILE_NAMES)
def test_truncated_file_is_refused(files, import_bytes, name):
    content = files[name].rstrip()
    for size in [*range(12), *random.Random(0).sample(range(len(content)), 40), len(content) - 1]:
        with pytest.raises(qw.InputError, match="cannot import"):
            import_bytes(content[:size])


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "message"),
    [
        ("lightgbm.txt", rb"left_child=\S+", b"left_child=0", "cycle"),
        ("lightgbm.txt", rb"left_child=\S+", b"left_child=-99", "child index"),
        ("lightgbm.txt", rb"num_leaves=\d+", b"num_leaves=2000000000", "leaf_value"),
        ("lightgbm.txt", rb"split_feature=\d+", b"split_feature=8", "feature must be"),
        ("lightgbm.txt", rb"leaf_value=\S+", b"leaf_value=nan", "finite"),
        ("lightgbm.txt", rb"max_feature_idx=\d+", b"max_feature_idx=4000000", "feature_infos"),
        ("xgboost.json", rb'"right_children":\[\d+', b'"right_children":[1', "two parents"),
        ("xgboost.json", rb'"num_nodes":"\d+', b'"num_nodes":"2000000000', "left_children"),
        ("xgboost.json", rb'"num_class":"0', b'"num_class":"2000000000', "num_class"),
        ("xgboost.json", rb'"tree_info":\[0', b'"tree_info":[1', "tree_info"),
        ("xgboost.json", rb"binary:logistic", b"binary:future", "'binary:future' cannot"),
        ("xgboost.json", rb"^", b'{"a":' * 200_000, "not a valid model"),
        ("xgboost.ubj", rb"(?s)\[\$d#L.{8}", b"[$d#L\0\0\0\xff\0\0\0\0", "count"),
        ("xgboost.ubj", rb"\[\$d", b"[$Z", "container"),
        ("xgboost.ubj", rb"\[", b"[" * 200_000, "nested"),
        (
            "catboost.json",
            rb'"flat_feature_index":\s*0',
            b'"flat_feature_index":1e9',
            "each column",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_structure_is_named(files, import_bytes, name, pattern, replacement, message):
    content, match_count = re.subn(pattern, lambda _: replacement, files[name], count=1)
    assert match_count
    tracemalloc.start()
    try:
        with pytest.raises(qw.InputError, match=message):
            import_bytes(content)
        assert tracemalloc.get_traced_memory()[1] < MAX_ALLOCATED_BYTES
    finally:
        tracemalloc.stop()


def create_chain_file(depth):
    """Return a LightGBM model of one column that predicts min(ceil(x), depth) for x >= 0."""
    fields = {
        "num_leaves": [depth + 1],
        "split_feature": [0] * depth,
        "split_gain": [1] * depth,
        "decision_type": [2] * depth,
        "threshold": range(depth),
        "left_child": range(-1, -depth - 1, -1),
        "right_child": [*range(1, depth), -depth - 1],
        "leaf_value": range(depth + 1),
    }
    lines = ["tree", "version=v4", "num_tree_per_iteration=1", "max_feature_idx=0"]
    lines += ["objective=regression", "feature_names=x", "feature_infos=[0:9]", "Tree=0"]
    lines += [f"{name}={' '.join(map(str, values))}" for name, values in fields.items()]
    return "\r\n".join([*lines, "end of trees", "end of parameters"]).encode()


def test_depth_limit(import_bytes):
    rows, model = np.arange(3000.0)[:, None], import_bytes(create_chain_file(MAX_DEPTH))
    expected = rows[:, 0].clip(max=MAX_DEPTH)
    np.testing.assert_array_equal(model.predict(rows), expected)
    np.testing.assert_allclose(
        model.shap_values(rows[::500]).sum(axis=1), expected[::500], atol=1e-6
    )
    with pytest.raises(qw.InputError, match="depth exceeds"):
        import_bytes(create_chain_file(MAX_DEPTH + 1))


def test_other_inputs_are_refused_by_name(sources, import_bytes):
    model = sources.models["lightgbm"]
    for content, message in [
        (pickle.dumps(model), "pickle"),
        (b"binf\0\0", "legacy"),
        (json.dumps(model.booster_.dump_model()).encode(), "dump_model"),
    ]:
        with pytest.raises(qw.InputError, match=message):
            import_bytes(content)
    for source in (None, qw.QuickwoodClassifier(), *(type(m)() for m in sources.models.values())):
        with pytest.raises(qw.InputError, match="cannot import"):
            qw.import_model(source)
    with pytest.raises(qw.InputError, match="no column 'town'"):
        qw.import_model(model, {"town": ["a"]})


def test_ubjson_scalars_and_containers():
    content = b"{i\1a[ZTFCxI\xff\xfeD?\xf0\0\0\0\0\0\0]U\1b{#i\1i\1cSi\2\xc3\xa9}"
    assert decode_ubjson(content) == {"a": [None, True, False, "x", -2, 1.0], "b": {"c": "é"}}
