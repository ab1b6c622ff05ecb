"""The reader of LightGBM's text format."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.limits import MAX_CLASSES
from quickwood.data import prefix_errors
from quickwood.importing import source_model as sm
from quickwood.importing.fields import (
    MAX_IMPORTED_COLUMNS,
    read_floats,
    read_integer,
    read_integers,
    read_names,
)
from quickwood.importing.pandas_categories import assign_category_lists, is_categorical_info
from quickwood.importing.source_model import LEAF, SourceModel, SourceTree, reject_feature

_OBJECTIVES = {
    "binary": sm.BINARY,
    "multiclass": sm.MULTICLASS,
    "multiclassova": sm.ONE_VS_ALL,
    "cross_entropy": sm.PROPORTION,
    "regression": sm.SQUARED_ERROR,
    "regression_l1": sm.ABSOLUTE_ERROR,
    "huber": sm.HUBER,
    "fair": sm.HUBER,
    "quantile": sm.QUANTILE,
    "mape": sm.RAW_SCORE,
    "poisson": sm.POISSON,
    "gamma": sm.GAMMA,
    "tweedie": sm.TWEEDIE,
    "lambdarank": sm.RANKING,
    "rank_xendcg": sm.RANKING,
    "custom": sm.RAW_SCORE,
}
_SETTING_SOURCES = {
    "learning_rate": "learning_rate",
    "max_leaves": "num_leaves",
    "max_depth": "max_depth",
    "min_samples_leaf": "min_data_in_leaf",
    "min_child_weight": "min_sum_hessian_in_leaf",
    "reg_lambda": "lambda_l2",
    "reg_alpha": "lambda_l1",
    "colsample_bytree": "feature_fraction",
    "quantile": "alpha",
    "huber_delta": "alpha",
    "tweedie_power": "tweedie_variance_power",
}
_ZERO_THRESHOLD = float(np.float32(1e-35))  # LightGBM reads a magnitude up to this as zero
# The bits of `decision_type`.
_CATEGORICAL_FLAG, _DEFAULT_LEFT_FLAG, _MISSING_TYPE_SHIFT = 1, 2, 2
_MISSING_NONE, _MISSING_ZERO, _MISSING_NAN = range(3)
_MAX_COUNT = 2**31 - 1


def read_lightgbm_text(text: str, user_categories: Sequence[list[Any]]) -> SourceModel:
    """Parse a model file. A list of categories that is in `user_categories` needs no column."""
    body, separator, trailer = text.replace("\r\n", "\n").partition("\nend of trees\n")
    if not separator or not re.search("^(end of parameters$|pandas_categorical:)", trailer, re.M):
        raise InputError("the file is truncated: it ends before 'end of parameters'")
    header, *blocks = map(_parse_fields, body.split("\nTree="))
    if header["version"] not in ("v2", "v3", "v4"):
        raise InputError(f"version must be v2, v3 or v4, got {header['version']!r:.60}")
    if "tree_sizes" in header and (tree_count := len(header["tree_sizes"].split())) != len(blocks):
        raise InputError(f"tree_sizes lists {tree_count:,} trees, got {len(blocks):,}")
    max_column = read_integer(header["max_feature_idx"], "max_feature_idx", 0, MAX_IMPORTED_COLUMNS)
    output_count = read_integer(
        header["num_tree_per_iteration"], "num_tree_per_iteration", 1, MAX_CLASSES
    )
    round_count, remainder = divmod(len(blocks), output_count)
    if remainder:
        raise InputError(f"expected a multiple of {output_count} trees, got {len(blocks):,}")
    objective_name, scale = _parse_objective(header.get("objective", "custom"), output_count)
    if "average_output" in header:
        scale /= max(round_count, 1)
    trees = []
    for index, block in enumerate(blocks):
        with prefix_errors(f"tree {index}"):
            trees.append(_read_tree(block, scale, index % output_count))

    infos = header["feature_infos"].split(" ")
    if len(infos) != max_column + 1:
        raise InputError(f"expected {max_column + 1:,} feature_infos, got {len(infos):,}")
    parameters = dict(re.findall(r"^\[(\w+): (.*)\]$", trailer, re.MULTILINE))
    categorical_columns: dict[int, Any] = dict.fromkeys(
        column for column, info in enumerate(infos) if is_categorical_info(info)
    )
    category_lists = _read_category_lists(trailer)
    if any(categories not in user_categories for categories in category_lists):
        declared_columns = parameters.get("categorical_feature", "").split(",")
        categorical_columns |= assign_category_lists(category_lists, infos, declared_columns)
    return SourceModel(
        library="LightGBM",
        objective_name=objective_name,
        objective=_OBJECTIVES[objective_name],
        trees=trees,
        base_score=np.zeros(output_count),  # the first trees include it
        column_count=len(infos),
        column_names=read_names(header["feature_names"].split(" "), len(infos)),
        categorical_columns=categorical_columns,
        settings=_convert_parameters(parameters, objective_name),
        missing_range=(-_ZERO_THRESHOLD, _ZERO_THRESHOLD),
    )


def _parse_fields(block: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in block.split("\n"))


def _parse_objective(line: str, output_count: int) -> tuple[str, float]:
    """Return the objective's name, and the factor on the margins inside its link."""
    name, *words = line.split(" ")
    options = dict(word.partition(":")[::2] for word in words if word)
    if name not in _OBJECTIVES:
        reject_feature(f"the objective {name!r:.60}")
    if "sqrt" in options:
        reject_feature("reg_sqrt")
    if name != "custom" and int(options.get("num_class", 1)) != output_count:
        raise InputError(f"objective={line!r:.60} does not match {output_count} trees per round")
    return name, float(options["sigmoid"]) if name in ("binary", "multiclassova") else 1.0


def _read_category_lists(trailer: str) -> list[list[Any]]:
    """Return the categories of each pandas categorical column, in column order."""
    last_line = trailer.rstrip().rpartition("\n")[2]
    if last_line == "end of parameters":
        return []
    key, _, value = last_line.partition(":")
    lists = (json.loads(value) or []) if key == "pandas_categorical" else None
    if not isinstance(lists, list) or not all(isinstance(item, list) for item in lists):
        raise InputError(f"expected pandas_categorical in the last line, got {last_line!r:.60}")
    return lists


def _convert_parameters(parameters: Mapping[str, str], objective_name: str) -> dict[str, Any]:
    settings: dict[str, Any] = {"growth": "leafwise", "max_leaves": 31, "min_samples_leaf": 20}
    sources = _SETTING_SOURCES | ({"huber_delta": "fair_c"} if objective_name == "fair" else {})
    for name, source_name in sources.items():
        with suppress(KeyError, ValueError):
            text = parameters[source_name]
            settings[name] = int(text) if text.lstrip("-").isdigit() else float(text)
    with suppress(KeyError, ValueError):
        directions = map(int, parameters["monotone_constraints"].split(","))
        settings["monotonic_cst"] = dict(enumerate(directions))
    return settings


def _read_tree(block: Mapping[str, str], scale: float, first_output: int) -> SourceTree:
    """Convert one tree. Its splits are the first nodes, and its leaves follow."""
    if block.get("is_linear", "0") != "0":
        reject_feature("linear_tree")
    leaf_count = read_integer(block["num_leaves"], "num_leaves", 1, _MAX_COUNT)
    split_count = leaf_count - 1
    values = read_floats(block["leaf_value"].split(), "leaf_value", leaf_count)
    counts = block.get("leaf_count", "").split() or ["0"] * leaf_count
    cover = read_integers(counts, "leaf_count", leaf_count)
    columns, decision_types, left, right = (
        read_integers(block[name].split(), name, split_count)
        for name in ("split_feature", "decision_type", "left_child", "right_child")
    )
    thresholds, gains = (
        read_floats(block[name].split(), name, split_count) for name in ("threshold", "split_gain")
    )
    missing_types = decision_types >> _MISSING_TYPE_SHIFT
    if len(invalid := decision_types[(missing_types < 0) | (missing_types > _MISSING_NAN)]):
        raise InputError(f"decision_type must be from 0 to 11, got {invalid[0]}")
    if (max_child := np.append(left, right).max(initial=-1)) >= split_count:
        raise InputError(f"a child index must be below {split_count}, got {max_child}")
    left, right = (np.where(nodes < 0, split_count + ~nodes, nodes) for nodes in (left, right))

    # LightGBM sends x right if x > threshold, after replacing a tiny x by 0.
    lower_bounds = np.nextafter(thresholds, np.inf)
    lower_bounds[(thresholds >= -_ZERO_THRESHOLD) & (thresholds < 0)] = -_ZERO_THRESHOLD
    lower_bounds[(thresholds >= 0) & (thresholds < _ZERO_THRESHOLD)] = np.nextafter(
        _ZERO_THRESHOLD, 1
    )
    missing_right = np.where(
        missing_types == _MISSING_NONE, thresholds < 0, decision_types & _DEFAULT_LEFT_FLAG == 0
    )
    # A category set goes left, as does every number at an infinite threshold: swap those sides.
    is_categorical = decision_types & _CATEGORICAL_FLAG != 0
    is_swapped = is_categorical | (thresholds == np.inf)
    lower_bounds[is_swapped] = -np.inf
    missing_right = (missing_right ^ is_swapped) & ~is_categorical

    def append_leaves(array: np.ndarray, value: int = 0) -> np.ndarray:
        return np.append(array, np.full(leaf_count, value, array.dtype))

    return SourceTree(
        left=append_leaves(np.where(is_swapped, right, left), LEAF),
        right=append_leaves(np.where(is_swapped, left, right), LEAF),
        column=append_leaves(columns),
        threshold=append_leaves(lower_bounds),
        missing_right=append_leaves(missing_right),
        values=np.append(np.zeros(split_count), values * scale)[:, None],
        cover=np.append(np.zeros(split_count), cover),
        gain=append_leaves(gains),
        category_sets=_read_category_sets(block, thresholds, np.flatnonzero(is_categorical)),
        is_masked=append_leaves(missing_types == _MISSING_ZERO),
        first_output=first_output,
    )


def _read_category_sets(
    block: Mapping[str, str], thresholds: np.ndarray, nodes: np.ndarray
) -> dict[int, np.ndarray]:
    """Return the codes in the bitset of each of `nodes`, whose threshold is the bitset's index."""
    if not len(nodes):
        return {}
    offsets = read_integers(block["cat_boundaries"].split(), "cat_boundaries", len(nodes) + 1)
    words = read_integers(block["cat_threshold"].split(), "cat_threshold", int(offsets[-1]))
    set_indices = read_integers(thresholds[nodes], "the threshold of a categorical split")
    if offsets[0] != 0 or (np.diff(offsets) < 0).any():
        raise InputError(f"cat_boundaries must ascend from 0, got {offsets.tolist()!r:.60}")
    if sorted(set_indices) != list(range(len(nodes))):
        raise InputError(f"each bitset must have one split, got {set_indices.tolist()!r:.60}")
    bitsets = words.astype("<u4")
    return {
        node: np.flatnonzero(
            np.unpackbits(
                bitsets[offsets[index] : offsets[index + 1]].view("u1"), bitorder="little"
            )
        )
        for node, index in zip(nodes.tolist(), set_indices, strict=True)
    }
