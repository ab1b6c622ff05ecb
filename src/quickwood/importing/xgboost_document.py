"""The reader of an XGBoost model, after its JSON or UBJSON is decoded."""

import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.limits import MAX_CLASSES
from quickwood.data import prefix_errors
from quickwood.importing import source_model as sm
from quickwood.importing.fields import (
    MAX_IMPORTED_COLUMNS,
    read_float32s,
    read_floats,
    read_integer,
    read_integers,
    read_labels,
    read_names,
    widen_float32_thresholds,
)
from quickwood.importing.source_model import (
    LEAF,
    SourceModel,
    SourceObjective,
    SourceTree,
    reject_feature,
)

type _Document = Mapping[str, Any]

_OBJECTIVES = {
    "binary:logistic": sm.BINARY,
    "binary:logitraw": sm.RAW_SCORE,
    "multi:softprob": sm.MULTICLASS,
    "multi:softmax": sm.MULTICLASS,
    "reg:logistic": sm.PROPORTION,
    "reg:squarederror": sm.SQUARED_ERROR,
    "reg:linear": sm.SQUARED_ERROR,
    "reg:squaredlogerror": sm.RAW_SCORE,
    "reg:absoluteerror": sm.ABSOLUTE_ERROR,
    "reg:pseudohubererror": sm.HUBER,
    "reg:quantileerror": sm.QUANTILE,
    "reg:expectileerror": sm.RAW_SCORE,
    "count:poisson": sm.POISSON,
    "reg:gamma": sm.GAMMA,
    "reg:tweedie": sm.TWEEDIE,
    "survival:cox": sm.COX,
    "survival:aft": sm.AFT,
    "rank:ndcg": sm.RANKING,
    "rank:pairwise": sm.RANKING,
    "rank:map": sm.RANKING,
}
# A file stores only the parameters of the objective, so the others are XGBoost's defaults.
_DEFAULT_SETTINGS = {"learning_rate": 0.3, "max_depth": 6, "min_child_weight": 1, "reg_lambda": 1}
_MAX_COUNT = 2**31 - 1


def read_xgboost_document(
    document: _Document, estimator_type: str | None = None, missing: float = np.nan
) -> SourceModel:
    """Convert a model.

    `estimator_type` is that of its scikit-learn wrapper; the default is the one that the file
    records. A wrapper stops at `best_iteration`, and reads the value `missing` as missing.
    """
    learner = document["learner"]
    booster, attributes = learner["gradient_booster"], learner.get("attributes", {})
    if booster["name"] not in ("gbtree", "dart"):
        reject_feature(f"the booster {booster['name']!r:.60}")
    model = booster.get("gbtree", booster)["model"]
    classes = None
    if estimator_type is None and "scikit_learn" in attributes:
        wrapper = json.loads(attributes["scikit_learn"])
        estimator_type = wrapper.get("_estimator_type", "")
        # Only XGBoost 1 saves these two.
        classes = wrapper.get("classes_")
        missing = missing if wrapper.get("missing") is None else float(wrapper["missing"])
    parameters = learner["learner_model_param"]
    column_count = read_integer(parameters["num_feature"], "num_feature", 1, MAX_IMPORTED_COLUMNS)
    class_count = read_integer(parameters["num_class"], "num_class", 0, MAX_CLASSES)
    target_count = read_integer(parameters.get("num_target", 1), "num_target", 1, MAX_CLASSES)
    output_count = max(class_count, target_count)
    objective_name = learner["objective"]["name"]
    settings = _DEFAULT_SETTINGS | _read_objective_settings(learner["objective"])
    objective = _select_objective(
        objective_name, target_count, np.size(settings.get("quantile", 0))
    )

    tree_count = len(model["trees"])
    read_integer(model["gbtree_model_param"]["num_trees"], "num_trees", tree_count, tree_count)
    outputs = read_integers(model["tree_info"], "tree_info", tree_count)
    weights = booster.get("weight_drop", model.get("weight_drop", ()))
    weights = read_float32s(
        weights if len(weights) else [1] * tree_count, "weight_drop", tree_count
    )
    if estimator_type is not None and "best_iteration" in attributes:
        tree_count = _count_best_trees(model, attributes["best_iteration"], output_count)
    categorical_columns = _read_categorical_columns(learner, model, column_count)
    trees = []
    for index in range(tree_count):
        with prefix_errors(f"tree {index}"):
            tree = _read_tree(model["trees"][index], column_count, output_count, missing)
            tree.first_output = read_integer(outputs[index], "tree_info", 0, output_count - 1)
            tree.values *= weights[index]
            _route_missing_code(tree, missing, categorical_columns)
            trees.append(tree)
    return SourceModel(
        library="XGBoost",
        objective_name=objective_name,
        objective=objective.with_task(estimator_type, objective_name),
        trees=trees,
        base_score=_read_base_score(parameters["base_score"], objective.link, output_count),
        column_count=column_count,
        column_names=read_names(learner.get("feature_names", []), column_count),
        categorical_columns=categorical_columns,
        settings=settings,
        classes=read_labels(classes) if classes and target_count == 1 else None,
        has_several_targets=target_count > 1 and objective.link != "sorted",
        missing_range=None if np.isnan(missing) else _find_rounding_interval(missing),
    )


def _select_objective(name: str, target_count: int, quantile_count: int) -> SourceObjective:
    if name not in _OBJECTIVES:
        reject_feature(f"the objective {name!r:.60}")
    if name == "reg:expectileerror" and target_count > 1:
        reject_feature(f"the objective {name!r} with several outputs")
    if quantile_count not in (1, target_count):
        reject_feature(f"the objective {name!r} with several quantiles of several targets")
    return _OBJECTIVES[name] if quantile_count == 1 else replace(sm.QUANTILE, link="sorted")


def _count_best_trees(model: _Document, best_iteration: str, output_count: int) -> int:
    """Return the number of trees up to and including round `best_iteration`."""
    tree_count = len(model["trees"])
    offsets = model.get("iteration_indptr")
    if offsets is None:  # before XGBoost 2.0
        forest_size = model["gbtree_model_param"].get("num_parallel_tree", 1)
        step = output_count * read_integer(forest_size, "num_parallel_tree", 1, _MAX_COUNT)
        offsets = range(0, tree_count + 1, step)
    best_round = read_integer(best_iteration, "best_iteration", 0, len(offsets) - 2)
    return read_integer(offsets[best_round + 1], "iteration_indptr", 0, tree_count)


def _split_numbers(text: str) -> list[str]:
    """Split a parameter such as "5E-1", "[1E-1,9E-1]" or "(0.1, 0.9)"."""
    return text.strip("[]()").split(",")


def _read_base_score(text: str, link: str, output_count: int) -> np.ndarray:
    """Return the initial margins. XGBoost stores them on the scale of its predictions."""
    scores = read_float32s(_split_numbers(text), "base_score")
    scores = read_floats(
        scores.repeat(output_count) if len(scores) == 1 else scores, "base_score", output_count
    )
    if link == "logistic":  # in float32, whose rounding matters near 1
        return -np.log(1 / scores.astype(np.float32) - 1).astype(np.float64)
    return np.log(scores) if link == "exp" else scores


def _read_objective_settings(objective: _Document) -> dict[str, Any]:
    settings = {}
    for name, group, source_name in (
        ("quantile", "quantile_loss_param", "quantile_alpha"),
        ("aft_scale", "aft_loss_param", "aft_loss_distribution_scale"),
        ("huber_delta", "pseudo_huber_param", "huber_slope"),
        ("tweedie_power", "tweedie_regression_param", "tweedie_variance_power"),
    ):
        if group in objective:
            values = read_floats(_split_numbers(objective[group][source_name]), source_name)
            settings[name] = values.item() if len(values) == 1 else values.tolist()
    return settings


def _find_rounding_interval(value: float) -> tuple[float, float]:
    """Return the closed interval of the float64 numbers that equal `value` as float32."""
    rounded = np.float32(value)
    low, end = widen_float32_thresholds(np.array([rounded, np.nextafter(rounded, np.inf)]))
    return float(low), np.inf if rounded == np.inf else float(np.nextafter(end, -np.inf))


def _read_categorical_columns(
    learner: _Document, model: _Document, column_count: int
) -> dict[int, Any]:
    """Return the categories of each categorical column. XGBoost stores them since 3.1."""
    types, encodings = learner.get("feature_types", []), model.get("cats", {}).get("enc", [])
    for name, items in (("feature_types", types), ("cats", encodings)):
        if len(items) not in (0, column_count):
            raise InputError(f"{name} must describe {column_count:,} columns, got {len(items):,}")
    return {
        column: _read_categories(encodings[column]) or None if len(encodings) else None
        for column, feature_type in enumerate(types)
        if feature_type == "c"
    }


def _read_categories(encoding: _Document) -> list[Any]:
    if "offsets" not in encoding:
        values = encoding["values"]
        return values.tolist() if isinstance(values, np.ndarray) else list(values)
    offsets = read_integers(encoding["offsets"], "offsets")
    values = encoding["utf8_bytes" if "utf8_bytes" in encoding else "values"]
    data = read_integers(values, "utf8_bytes").astype(np.uint8).tobytes()
    if len(offsets) and (offsets[0] or offsets[-1] != len(data) or (np.diff(offsets) < 0).any()):
        raise InputError(
            f"category offsets must ascend from 0 to {len(data):,}, got {offsets.tolist()!r:.60}"
        )
    return [data[start:end].decode() for start, end in pairwise(offsets.tolist())]


def _read_tree(tree: _Document, column_count: int, output_count: int, missing: float) -> SourceTree:
    parameters = tree["tree_param"]
    read_integer(parameters["num_feature"], "num_feature", column_count, column_count)
    node_count = read_integer(parameters["num_nodes"], "num_nodes", 1, _MAX_COUNT)
    leaf_size = read_integer(parameters["size_leaf_vector"], "size_leaf_vector", 0, output_count)
    left, right, columns, default_left = (
        read_integers(tree[name], name, node_count)
        for name in ("left_children", "right_children", "split_indices", "default_left")
    )
    conditions = read_float32s(tree["split_conditions"], "split_conditions", node_count)
    gain, cover = (
        read_float32s(tree[name], name, node_count) if name in tree else None
        for name in ("loss_changes", "sum_hessian")
    )
    return SourceTree(
        left=left,
        right=right,
        column=columns,
        threshold=widen_float32_thresholds(conditions),
        missing_right=default_left == 0,
        values=(
            _read_vector_leaves(tree, left == LEAF, right, leaf_size)
            if leaf_size > 1
            else conditions[:, None].copy()
        ),
        cover=np.zeros(node_count) if cover is None else cover,
        gain=gain,
        category_sets=_read_category_sets(tree, node_count),
        is_masked=np.full(node_count, not np.isnan(missing)),
    )


def _route_missing_code(tree: SourceTree, missing: float, categories: Mapping[int, Any]) -> None:
    """Give the code `missing` the default direction. XGBoost does not for named categories."""
    if missing >= 0 and float(missing).is_integer():
        for node, codes in tree.category_sets.items():
            if categories.get(tree.column[node]) is None:
                added_codes = np.full(int(tree.missing_right[node]), int(missing))
                tree.category_sets[node] = np.append(codes[codes != missing], added_codes)


def _read_vector_leaves(
    tree: _Document, is_leaf: np.ndarray, right: np.ndarray, leaf_size: int
) -> np.ndarray:
    """Return the values of each node. A leaf's right child is its row in `leaf_weights`."""
    weights = read_float32s(tree["base_weights"], "base_weights", len(right) * leaf_size)
    values = weights.reshape(-1, leaf_size)
    if "leaf_weights" in tree:
        leaf_values = read_float32s(tree["leaf_weights"], "leaf_weights").reshape(-1, leaf_size)
        if not 0 <= right[is_leaf].min() <= right[is_leaf].max() < len(leaf_values):
            raise InputError(f"a leaf's index must be from 0 to {len(leaf_values) - 1}")
        values[is_leaf] = leaf_values[right[is_leaf]]
    return values


def _read_category_sets(tree: _Document, node_count: int) -> dict[int, np.ndarray]:
    if "split_type" not in tree:  # before XGBoost 1.3
        return {}
    nodes = np.flatnonzero(read_integers(tree["split_type"], "split_type", node_count))
    if not np.array_equal(nodes, read_integers(tree["categories_nodes"], "categories_nodes")):
        raise InputError("categories_nodes does not list the categorical splits of split_type")
    if not len(nodes):
        return {}
    starts, sizes = (
        read_integers(tree[name], name, len(nodes))
        for name in ("categories_segments", "categories_sizes")
    )
    codes = read_integers(tree["categories"], "categories", int(sizes.sum()))
    if (codes < 0).any():
        raise InputError(f"categories must not be negative, got {codes.min()}")
    if (sizes < 0).any() or not np.array_equal(starts, sizes.cumsum() - sizes):
        raise InputError(f"categories_segments must be consecutive, got {starts.tolist()!r:.60}")
    return dict(zip(nodes.tolist(), np.split(codes, starts[1:]), strict=True))
