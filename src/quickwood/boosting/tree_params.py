"""The conversion of `BoostingParams` to the `TreeParams` of a back end."""

import math

import numpy as np

from quickwood.backends.params import GrowthStrategy, TreeParams
from quickwood.boosting.params import BoostingParams
from quickwood.core.errors import InputError

_BITS_PER_WORD = 64


def create_tree_params(
    params: BoostingParams,
    row_count: int,
    feature_count: int,
    column_features: np.ndarray | None = None,
    target_count: int = 1,
) -> TreeParams:
    """Resolve the limits and per-feature constraints of `params` for a matrix of this shape.

    `column_features` is `ColumnLayout.features`; by default, each feature has one column.
    """
    columns = (
        np.arange(feature_count, dtype=np.int32) if column_features is None else column_features
    )
    is_categorical = np.zeros(feature_count, np.uint8)
    is_categorical[list(params.categorical)] = 1
    max_leaves = params.get_max_leaf_count(row_count)
    sketch_size = params.sketch_size or target_count
    is_sketched = (
        params.vector_leaves and params.boosting != "forest" and sketch_size < target_count
    )
    return TreeParams(
        growth=GrowthStrategy[params.growth.upper()],
        max_leaves=max_leaves,
        max_depth=min(params.max_depth or max_leaves, max_leaves),
        min_samples_leaf=params.min_samples_leaf,
        min_child_weight=params.min_child_weight,
        min_split_gain=params.min_split_gain,
        l1=params.reg_alpha,
        l2=params.reg_lambda,
        max_delta_step=params.max_delta_step or math.inf,
        monotone_constraints=_get_monotone_constraints(params, feature_count)[columns],
        interaction_groups=_encode_interaction_groups(params, feature_count)[columns],
        features_per_tree=max(1, round(params.colsample_bytree * feature_count)),
        colsample_bynode=params.colsample_bynode,
        random_strength=params.random_strength,
        random_thresholds=params.random_thresholds,
        is_categorical=is_categorical[columns],
        cat_smooth=params.cat_smooth,
        cat_l2=params.cat_l2,
        max_cat_threshold=params.max_cat_threshold,
        min_samples_category=params.min_samples_category,
        max_cat_to_onehot=params.max_cat_to_onehot,
        newton_splits=params.newton_splits,
        sketch_size=sketch_size if is_sketched else 0,
        extra_column_features=columns[feature_count:],
    )


def _get_monotone_constraints(params: BoostingParams, feature_count: int) -> np.ndarray:
    if params.monotonic_cst is None:
        return np.zeros(feature_count, np.int32)
    constraints = np.array(params.monotonic_cst, np.int32)
    if constraints.shape != (feature_count,):
        raise InputError(
            f"monotonic_cst must have one value for each of the {feature_count} features, "
            f"got shape {constraints.shape}"
        )
    return constraints


def _encode_interaction_groups(params: BoostingParams, feature_count: int) -> np.ndarray:
    """Return a bit mask of groups per feature. Features in no group form one additional group."""
    if params.interaction_cst is None:
        return np.zeros((feature_count, 0), np.int64)
    group_count = len(params.interaction_cst)
    word_count = group_count // _BITS_PER_WORD + 1
    is_member = np.zeros((feature_count, word_count * _BITS_PER_WORD), bool)
    for group_index, features in enumerate(params.interaction_cst):
        is_member[list(features), group_index] = True
    is_member[:, group_count] = ~is_member.any(axis=1)
    return np.packbits(is_member, axis=1).view(np.int64)
