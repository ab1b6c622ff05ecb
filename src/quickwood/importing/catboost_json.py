"""The reader of CatBoost's JSON format."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from quickwood.data.imported_types import hash_category
from quickwood.importing.catboost_model import (
    CatBoostSplit,
    build_source_model,
    build_symmetric_tree,
    build_tree,
    reject_derived_features,
)
from quickwood.importing.fields import read_floats
from quickwood.importing.source_model import LEAF, SourceModel, SourceTree, reject_feature

type _Document = Mapping[str, Any]
type _SplitReader = Callable[[_Document], CatBoostSplit]


def read_catboost_json(document: _Document) -> SourceModel:
    """Convert a decoded model."""
    features = document["features_info"]
    reject_derived_features(
        *(len(features.get(key, ())) for key in ("ctrs", "text_features", "embedding_features"))
    )
    float_features, categorical_features = (
        {feature["feature_index"]: feature for feature in features.get(key, ())}
        for key in ("float_features", "categorical_features")
    )

    def read_split(split: _Document) -> CatBoostSplit:
        if split["split_type"] == "FloatFeature":
            feature = float_features[split["float_feature_index"]]
            return CatBoostSplit.from_border(feature, split["border"])
        if split["split_type"] != "OneHotFeature":
            reject_feature(f"the split type {split['split_type']!r:.60}")
        feature = categorical_features[split["cat_feature_index"]]
        return CatBoostSplit.from_hash(feature, split["value"])

    if "oblivious_trees" in document:
        trees = [_read_symmetric_tree(tree, read_split) for tree in document["oblivious_trees"]]
    else:
        trees = [_read_nested_tree(tree, read_split) for tree in document["trees"]]
    scale, bias = document.get("scale_and_bias", (1, [0]))
    source = build_source_model(
        document.get("model_info", {}),
        features,
        trees,
        float(scale),
        bias if isinstance(bias, list) else [bias],
    )
    _name_categories(source, [item["value"] for item in features.get("cat_features_hash", ())])
    return source


def _read_symmetric_tree(tree: _Document, read_split: _SplitReader) -> SourceTree:
    splits = list(map(read_split, tree["splits"] or ()))
    values = read_floats(tree["leaf_values"], "leaf_values").reshape(1 << min(len(splits), 32), -1)
    weights = tree.get("leaf_weights") or np.zeros(len(values))
    return build_symmetric_tree(splits, values, read_floats(weights, "leaf_weights", len(values)))


def _read_nested_tree(root: _Document, read_split: _SplitReader) -> SourceTree:
    nodes, children, splits = [root], [], list[CatBoostSplit | None]()
    leaves = {}
    for index, node in enumerate(nodes):
        if "split" in node:
            children.append((len(nodes), len(nodes) + 1))
            splits.append(read_split(node["split"]))
            nodes += node["left"], node["right"]
        else:
            children.append((LEAF, LEAF))
            splits.append(None)
            leaves[index] = node["value"] if isinstance(node["value"], list) else [node["value"]]
    dimension = len(next(iter(leaves.values())))
    leaf_values = [read_floats(value, "value", dimension) for value in leaves.values()]
    values = np.zeros((len(nodes), dimension))
    values[list(leaves)] = leaf_values
    weights = read_floats([node.get("weight", 0) for node in nodes], "weight")
    return build_tree(children, splits, values, weights)


def _name_categories(source: SourceModel, categories: list[str]) -> None:
    """Set the categories of each column for which `categories` has every tested hash.

    A file has them, for all columns together, if it was saved with `pool`.
    """
    category_by_hash = {hash_category(category): category for category in ["", *categories]}
    tested_hashes: dict[int, set[int]] = {column: set() for column in source.categorical_columns}
    for tree in source.trees:
        for node, hashes in tree.category_sets.items():
            tested_hashes[tree.column[node]].update(hashes.tolist())
    for column, column_hashes in tested_hashes.items():
        if column_hashes <= category_by_hash.keys():
            names = sorted(map(category_by_hash.__getitem__, column_hashes))
            if not names or not set(names) <= {"0", "1"}:  # those may be booleans or integers
                source.categorical_columns[column] = names
