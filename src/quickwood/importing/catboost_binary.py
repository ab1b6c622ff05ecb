"""The decoder of CatBoost's .cbm format: a FlatBuffers message after an 8-byte header.

The slot numbers are the field positions in CatBoost's model.fbs and features.fbs.
"""

from struct import error as StructError
from struct import unpack_from
from typing import Any

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

from quickwood.core.errors import InputError
from quickwood.importing.catboost_model import (
    CatBoostSplit,
    build_source_model,
    build_symmetric_tree,
    build_tree,
    reject_derived_features,
)
from quickwood.importing.fields import read_floats, read_integer, read_integers
from quickwood.importing.source_model import LEAF, SourceModel, SourceTree

MAGIC = b"CBM1"
_HEADER_BYTES = 8
_FORMAT_VERSION = "FlabuffersModel_v1"  # CatBoost's spelling
# Slots of TModelCore.
_VERSION, _MODEL_TREES, _INFO_MAP = range(3)
# Slots of TModelTrees.
(
    _DIMENSION,
    _TREE_SPLITS,
    _TREE_SIZES,
    _TREE_OFFSETS,
    _CAT_FEATURES,
    _FLOAT_FEATURES,
    _ONE_HOT_FEATURES,
    _CTR_FEATURES,
    _LEAF_VALUES,
    _LEAF_WEIGHTS,
    _STEP_NODES,
    _NODE_LEAF_OFFSETS,
    _TEXT_FEATURES,
    _ESTIMATED_FEATURES,
    _SCALE,
    _BIAS,
    _MULTI_BIAS,
    _REPACKED_BINS,
    _EMBEDDING_FEATURES,
) = range(19)
_NAN_TREATMENTS = ("AsIs", "AsFalse", "AsTrue")
_NO_LEAF = 2**32 - 1


class _Message:
    """A FlatBuffers message. Fields can share bytes, so the total that is read has a limit."""

    def __init__(self, data: bytes) -> None:
        self.data, self._remaining_bytes = data, 2 * len(data)

    def count_bytes(self, byte_count: int) -> None:
        self._remaining_bytes -= byte_count
        if self._remaining_bytes < 0:
            raise InputError("the file's vectors overlap, or exceed its size")


class _Record:
    """A FlatBuffers table, whose fields are read by slot number."""

    def __init__(self, message: _Message, position: int) -> None:
        self._message, self._table = message, Table(message.data, position)

    def read_scalar(self, slot: int, default: Any, flags: Any = number_types.Int32Flags) -> Any:
        return self._table.GetSlot(_to_vtable_offset(slot), default, flags)

    def read_vector(self, slot: int, dtype: str) -> np.ndarray:
        offset = self._table.Offset(_to_vtable_offset(slot))
        if not offset:
            return np.zeros(0, dtype)
        count = self._table.VectorLen(offset)
        self._message.count_bytes(count * np.dtype(dtype).itemsize)
        return np.frombuffer(self._message.data, dtype, count, self._table.Vector(offset))

    def read_string(self, slot: int, errors: str = "strict") -> str:
        return self.read_vector(slot, "u1").tobytes().decode(errors=errors)

    def read_record(self, slot: int) -> "_Record":
        position = self._table.Pos + self._table.Offset(_to_vtable_offset(slot))
        return _Record(self._message, self._table.Indirect(position))

    def read_records(self, slot: int) -> list["_Record"]:
        offsets = self.read_vector(slot, "<u4").tolist()
        start = self._table.Vector(self._table.Offset(_to_vtable_offset(slot))) if offsets else 0
        return [
            _Record(self._message, start + 4 * index + offset)
            for index, offset in enumerate(offsets)
        ]


def _to_vtable_offset(slot: int) -> int:
    return 4 + 2 * slot


def read_catboost_binary(data: bytes) -> SourceModel:
    """Parse the contents of a .cbm file."""
    size = int.from_bytes(data[len(MAGIC) : _HEADER_BYTES], "little")
    message = _Message(data[_HEADER_BYTES : _HEADER_BYTES + size])
    if len(data) < _HEADER_BYTES + size:
        raise InputError(f"the file is truncated: expected {size:,} bytes after its header")
    try:
        return _read_core(_Record(message, unpack_from("<I", message.data)[0]))
    except StructError as error:
        raise InputError(f"an offset is outside the file: {error}") from None


def _read_core(core: _Record) -> SourceModel:
    if (version := core.read_string(_VERSION)) != _FORMAT_VERSION:
        raise InputError(f"the format version must be {_FORMAT_VERSION!r}, got {version!r:.60}")
    model = core.read_record(_MODEL_TREES)
    reject_derived_features(
        *(
            len(model.read_vector(slot, "<u4"))
            for slot in (_CTR_FEATURES, _TEXT_FEATURES, _EMBEDDING_FEATURES)
        )
    )
    features, splits = _read_features(model)
    bias = model.read_vector(_MULTI_BIAS, "<f8")
    dimension = model.read_scalar(_DIMENSION, 0)
    return build_source_model(
        info={
            item.read_string(0): item.read_string(1, "replace")
            for item in core.read_records(_INFO_MAP)
        },
        features=features,
        trees=_read_trees(model, splits, dimension),
        scale=model.read_scalar(_SCALE, 1.0, number_types.Float64Flags),
        bias=bias if len(bias) else [model.read_scalar(_BIAS, 0.0, number_types.Float64Flags)],
    )


def _read_features(model: _Record) -> tuple[dict[str, Any], list[CatBoostSplit]]:
    """Return the features in the form of the JSON format, and every split that they allow."""
    float_features, splits = [], []
    for record in model.read_records(_FLOAT_FEATURES):
        treatment = record.read_scalar(5, 0, number_types.Int8Flags)
        feature = {
            "has_nans": record.read_scalar(0, False, number_types.BoolFlags),
            "flat_feature_index": record.read_scalar(2, -1),
            "feature_id": record.read_string(4),
            "nan_value_treatment": _NAN_TREATMENTS[read_integer(treatment, "NaN mode", 0, 2)],
        }
        borders = record.read_vector(3, "<f4").tolist()
        splits += [CatBoostSplit.from_border(feature, border) for border in borders]
        float_features.append(feature)
    categorical_features = {
        record.read_scalar(0, -1): {
            "flat_feature_index": record.read_scalar(1, -1),
            "feature_id": record.read_string(2),
        }
        for record in model.read_records(_CAT_FEATURES)
    }
    for record in model.read_records(_ONE_HOT_FEATURES):
        feature = categorical_features[record.read_scalar(0, -1)]
        hashes = record.read_vector(1, "<i4").tolist()
        splits += [CatBoostSplit.from_hash(feature, value) for value in hashes]
    features = {
        "float_features": float_features,
        "categorical_features": list(categorical_features.values()),
    }
    return features, splits


def _read_trees(model: _Record, splits: list[CatBoostSplit], dimension: int) -> list[SourceTree]:
    split_indices = model.read_vector(_TREE_SPLITS, "<u4")
    sizes = model.read_vector(_TREE_SIZES, "<u4").astype(np.int64)
    starts = read_integers(model.read_vector(_TREE_OFFSETS, "<u4"), "TreeStartOffsets", len(sizes))
    if sizes.sum() != len(split_indices) or (starts != sizes.cumsum() - sizes).any():
        raise InputError(f"TreeSizes must divide {len(split_indices):,} splits into ranges")
    values = model.read_vector(_LEAF_VALUES, "<f8")
    values = values.reshape(-1, read_integer(dimension, "ApproxDimension", 1, len(values)))
    weights = model.read_vector(_LEAF_WEIGHTS, "<f8")
    weights = read_floats(
        weights if len(weights) else np.zeros(len(values)), "LeafWeights", len(values)
    )
    steps = model.read_vector(_STEP_NODES, "<u4").view("<u2").reshape(-1, 2)
    leaf_offsets = model.read_vector(_NODE_LEAF_OFFSETS, "<u4")

    trees, first_leaf = [], 0
    for start, end in zip(starts.tolist(), (starts + sizes).tolist(), strict=True):
        indices = split_indices[start:end].tolist()
        if len(steps):
            children, leaves = _link_nodes(
                steps[start:end].tolist(), leaf_offsets[start:end].tolist(), dimension
            )
            node_splits = [
                None if pair[0] == LEAF else splits[indices[node]]
                for node, pair in enumerate(children)
            ]
            first_leaf += (len(children) + 1) // 2
            if first_leaf > len(values):
                raise InputError(f"the trees have more than the {len(values):,} stored leaves")
            trees.append(build_tree(children, node_splits, values[leaves], weights[leaves]))
        else:
            rows = slice(first_leaf, first_leaf := first_leaf + (1 << min(len(indices), 32)))
            tree_splits = [splits[index] for index in indices]
            trees.append(build_symmetric_tree(tree_splits, values[rows], weights[rows]))
    if first_leaf != len(values):
        raise InputError(f"expected {first_leaf:,} leaves in LeafValues, got {len(values):,}")
    return trees


def _link_nodes(
    steps: list[list[int]], leaf_offsets: list[int], dimension: int
) -> tuple[list[tuple[int, int]], list[int]]:
    """Return the children and the leaf index of each node of a non-symmetric tree.

    A node stores the distance to each child. A distance of 0 selects the node's own leaf, which
    is appended as a separate node if the other distance is not 0.
    """
    children, leaves, appended_leaves = [], [], list[int]()
    for node, (distances, offset) in enumerate(zip(steps, leaf_offsets, strict=True)):
        if not all(distances) and (offset == _NO_LEAF or offset % dimension):
            raise InputError(f"node {node} has the invalid leaf offset {offset:,}")
        leaves.append(0 if any(distances) else offset // dimension)
        own_leaf = len(steps) + len(appended_leaves) if any(distances) else LEAF
        left, right = (node + distance if distance else own_leaf for distance in distances)
        children.append((left, right))
        if any(distances) and not all(distances):
            appended_leaves.append(offset // dimension)
    return children + [(LEAF, LEAF)] * len(appended_leaves), leaves + appended_leaves
