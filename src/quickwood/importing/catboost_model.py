"""The parts of a CatBoost model that its two file formats share."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.limits import MAX_CLASSES
from quickwood.data.imported_types import hash_category
from quickwood.importing import source_model as sm
from quickwood.importing.fields import (
    read_float32s,
    read_floats,
    read_integer,
    read_integers,
    read_labels,
    read_names,
    widen_float32_thresholds,
)
from quickwood.importing.source_model import LEAF, SourceModel, SourceTree, reject_feature

type _Document = Mapping[str, Any]

_NO_OBJECTIVE = "none"  # as in a model from `sum_models`
_MULTI_TARGET_OBJECTIVES = {
    "MultiRMSE": sm.SQUARED_ERROR,
    "MultiRMSEWithMissingValues": sm.SQUARED_ERROR,
    "MultiLogloss": sm.BINARY,
    "MultiCrossEntropy": sm.BINARY,
}
_OBJECTIVES = {
    **_MULTI_TARGET_OBJECTIVES,
    "Logloss": sm.BINARY,
    "CrossEntropy": sm.BINARY,
    "MultiClass": sm.MULTICLASS,
    "MultiClassOneVsAll": sm.ONE_VS_ALL,
    "RMSE": sm.SQUARED_ERROR,
    "MAE": sm.ABSOLUTE_ERROR,
    "Huber": sm.HUBER,
    "Quantile": sm.QUANTILE,
    "MultiQuantile": sm.QUANTILE,
    "Poisson": sm.POISSON,
    "Tweedie": sm.TWEEDIE,
    **dict.fromkeys(("MAPE", "Lq", "Expectile", "LogCosh", _NO_OBJECTIVE), sm.RAW_SCORE),
    **dict.fromkeys(("Cox", "SurvivalAft"), sm.RAW_SCORE),  # CatBoost predicts their margins
    **dict.fromkeys(("YetiRank", "YetiRankPairwise", "PairLogit", "PairLogitPairwise"), sm.RANKING),
    **dict.fromkeys(("QueryRMSE", "QuerySoftMax", "QueryCrossEntropy"), sm.RANKING),
    **dict.fromkeys(("LambdaMart", "StochasticRank", "StochasticFilter"), sm.RANKING),
}
_GROWTH_POLICIES = {"SymmetricTree": "symmetric", "Depthwise": "depthwise", "Lossguide": "leafwise"}
_LABEL_DTYPES = {"Boolean": bool, "Integer": np.int64, "Float": np.float64, "String": str}
_EMPTY_STRING_HASH = hash_category("")


class CatBoostSplit(NamedTuple):
    """Rows go right if their value exceeds `border`, or if its hash equals `category_hash`."""

    column: int
    border: float
    missing_right: bool
    category_hash: int | None = None

    @classmethod
    def from_border(cls, feature: _Document, border: float) -> Self:
        missing_right = bool(feature["has_nans"]) and feature["nan_value_treatment"] == "AsTrue"
        return cls(feature["flat_feature_index"], border, missing_right)

    @classmethod
    def from_hash(cls, feature: _Document, signed_hash: int) -> Self:
        """CatBoost has no missing category, so a missing value is read as the empty string."""
        value = signed_hash & 0xFFFFFFFF
        return cls(feature["flat_feature_index"], 0.0, value == _EMPTY_STRING_HASH, value)


_NO_SPLIT = CatBoostSplit(0, 0.0, False)


def reject_derived_features(counter_count: int, text_count: int, embedding_count: int) -> None:
    """Raise `InputError` if the model has features that CatBoost computes from stored tables."""
    if counter_count:
        reject_feature(
            "CatBoost's categorical counters (CTR features)",
            "train with one_hot_max_size at least the number of categories, or retrain with "
            "preset='catboost'",
        )
    if text_count or embedding_count:
        reject_feature(f"CatBoost's {'text' if text_count else 'embedding'} features")


def build_tree(
    children: Sequence[tuple[int, int]],
    splits: Sequence[CatBoostSplit | None],
    values: np.ndarray,
    weights: np.ndarray,
) -> SourceTree:
    """Return the tree whose nodes have these children, splits, leaf values and weights."""
    columns, borders, missing_right, hashes = zip(
        *(split or _NO_SPLIT for split in splits), strict=True
    )
    float32_borders = read_float32s(borders, "borders").astype(np.float32)
    left, right = np.array(children).T
    return SourceTree(
        left=left,
        right=right,
        column=read_integers(columns, "flat_feature_index"),
        threshold=widen_float32_thresholds(np.nextafter(float32_borders, np.float32(np.inf))),
        missing_right=np.array(missing_right),
        values=values,
        cover=weights,
        category_sets={
            node: np.array([value]) for node, value in enumerate(hashes) if value is not None
        },
    )


def build_symmetric_tree(
    splits: Sequence[CatBoostSplit], values: np.ndarray, weights: np.ndarray
) -> SourceTree:
    """Return the tree in which split i gives bit i of the leaf index."""
    if len(values).bit_length() != len(splits) + 1 or len(values).bit_count() != 1:
        raise InputError(f"a tree of depth {len(splits):,} cannot have {len(values):,} leaves")
    split_count = len(values) - 1
    children = [(2 * node + 1, 2 * node + 2) for node in range(split_count)]
    node_splits = [split for depth, split in enumerate(splits[::-1]) for _ in range(1 << depth)]
    return build_tree(
        children + [(LEAF, LEAF)] * len(values),
        [*node_splits, *[None] * len(values)],
        np.concatenate([np.zeros_like(values[1:]), values]),
        np.append(np.zeros(split_count), weights),
    )


def build_source_model(
    info: _Document, features: _Document, trees: list[SourceTree], scale: float, bias: Any
) -> SourceModel:
    """Return the model whose margins are `scale` times the sum of `trees`, plus `bias`.

    `info` and `features` are as `model_info` and `features_info` in the JSON format.
    """
    if float(info.get("binclass_probability_threshold", 0.5)) != 0.5:
        reject_feature("set_probability_threshold", "reset it, and threshold predict_proba instead")
    parameters = _decode_json(info.get("params", {}))
    loss = parameters.get("loss_function") or _decode_json(info.get("loss_function", {}))
    objective_name = loss.get("type", _NO_OBJECTIVE)
    if objective_name not in _OBJECTIVES:
        reject_feature(f"the objective {objective_name!r:.60}")
    objective = _OBJECTIVES[objective_name]
    dimension = trees[0].values.shape[1] if trees else 1
    read_integer(dimension, "the number of values per leaf", 1, MAX_CLASSES)
    for tree in trees:
        tree.values = tree.values * scale

    categorical_features = features.get("categorical_features", [])
    all_features = [*features.get("float_features", []), *categorical_features]
    columns = read_integers(
        [item["flat_feature_index"] for item in all_features], "feature indices"
    )
    if not len(columns) or sorted(columns) != list(range(len(columns))):
        raise InputError(f"each column must have one feature, got {columns.tolist()!r:.60}")
    names = [all_features[index].get("feature_id", "") for index in np.argsort(columns)]
    has_classes = objective.task == "classifier" and objective_name not in _MULTI_TARGET_OBJECTIVES
    return SourceModel(
        library="CatBoost",
        objective_name=objective_name,
        objective=objective,
        trees=trees,
        base_score=read_floats(bias, "bias", dimension) if np.any(bias) else np.zeros(dimension),
        column_count=len(columns),
        column_names=read_names(names, len(columns)),
        categorical_columns=dict.fromkeys(
            int(item["flat_feature_index"]) for item in categorical_features
        ),
        settings=_convert_parameters(parameters, loss.get("params", {}), columns.tolist()),
        classes=_read_classes(info) if has_classes else None,
        has_several_targets=objective_name in _MULTI_TARGET_OBJECTIVES and dimension > 1,
    )


def _decode_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _read_classes(info: _Document) -> np.ndarray | None:
    """Return the label of each output, or of both classes for one output."""
    parameters = _decode_json(info.get("class_params", info.get("multiclass_params")))
    if parameters is None:
        return None
    labels, names = parameters["class_to_label"], parameters["class_names"]
    indices = read_integers(labels, "class_to_label")
    if not names:
        return indices
    dtype = _LABEL_DTYPES[parameters.get("class_label_type", "String")]
    return read_labels([names[index] for index in indices], dtype)


def _convert_parameters(
    parameters: _Document, loss_parameters: _Document, columns: list[int]
) -> dict[str, Any]:
    """Return the settings. Constraints are keyed by float feature, which `columns` lists first."""
    options = parameters.get("tree_learner_options", {})
    growth = _GROWTH_POLICIES.get(options.get("grow_policy"), "symmetric")
    quantiles = read_floats(loss_parameters.get("alpha", "0.5").split(","), "alpha").tolist()
    directions = options.get("monotone_constraints") or {}
    return {
        "learning_rate": parameters.get("boosting_options", {}).get("learning_rate"),
        "growth": growth,
        "max_depth": options.get("depth", 6),
        "max_leaves": options.get("max_leaves") if growth == "leafwise" else None,
        "reg_lambda": options.get("l2_leaf_reg"),
        "quantile": quantiles[0] if len(quantiles) == 1 else quantiles,
        "huber_delta": float(loss_parameters.get("delta", "nan")),
        "tweedie_power": float(loss_parameters.get("variance_power", "nan")),
        "monotonic_cst": {columns[int(index)]: value for index, value in directions.items()},
    }
