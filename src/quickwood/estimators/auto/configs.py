"""The tree configs that the trials evaluate, sized from the table and the baseline trial."""

import math

import numpy as np

from quickwood.core.errors import InputError
from quickwood.estimators.auto.budget import choose_config_count, compute_search_fraction
from quickwood.estimators.fit_context import FitContext
from quickwood.estimators.params import ParamOverrides
from quickwood.features import FeaturePipeline
from quickwood.features.target import clip_outliers

# From here, a refit on the held-out rows gains little, and one booster can use all threads.
LARGE_ROW_COUNT = 200_000
# Below this, the greedy config has 4 leaves: its splits would otherwise fit noise.
_SMALL_ROW_COUNT = 2000
# Below this, row sampling and the usual penalties leave hardly any valid split.
_TINY_ROW_COUNT = 40
# With more columns, a tree's cost is proportional to leaves times columns instead of to rows.
_WIDE_COLUMN_COUNT = 1000
# Sampling from so few columns would leave trees without interactions.
_MAX_COLUMNS_WITHOUT_SAMPLING = 3
_EARLY_STOPPING_TOTAL_STEP = 2.0  # early_stopping_rounds times learning_rate
# Fewer rounds would stop on the noise of row and column sampling.
_MIN_EARLY_STOPPING_ROUNDS = 10
# CatBoost's default.
_REG_LAMBDA = 3.0
_SHARED_TREE_REG_LAMBDA = 12.0  # a leaf also has values for the targets that it does not separate
# Only a numerical guard; reg_lambda regularizes small leaves.
_MIN_CHILD_WEIGHT = 1e-4
# MVS keeps the rows with large gradients, so sampling mostly saves time, more on large tables.
_MAX_SUBSAMPLE = 0.6
_MAX_LARGE_SUBSAMPLE = 0.3
_WEAK_PENALTY_SCALE = 0.3  # below this, max_delta_step bounds the leaf values instead
# LightGBM's default for the rows of a leaf.
_MULTICLASS_ROWS_PER_LEAF_VALUE = 20
_MIN_LEAF_COUNT = 4
_SKETCH_SIZE = 3
_MAX_MULTI_TARGET_BASELINE_LEAVES = 16


def is_wide_table(fit_context: FitContext) -> bool:
    return len(fit_context.schema.names) > _WIDE_COLUMN_COUNT


def add_early_stopping(
    config: ParamOverrides, learning_rate: float, max_rounds: int
) -> ParamOverrides:
    """Return `config` with the learning rate, and an `early_stopping_rounds` that suits it."""
    stopping_rounds = math.ceil(_EARLY_STOPPING_TOTAL_STEP / learning_rate)
    return config | ParamOverrides(
        learning_rate=learning_rate,
        n_estimators=max_rounds,
        early_stopping_rounds=max(_MIN_EARLY_STOPPING_ROUNDS, stopping_rounds),
    )


def fix_round_count(config: ParamOverrides, round_count: int) -> ParamOverrides:
    """Return `config` with exactly `round_count` rounds and no early stopping."""
    return config.drop_params("early_stopping_rounds") | ParamOverrides(n_estimators=round_count)


def build_baseline_config(fit_context: FitContext, pipeline: FeaturePipeline) -> ParamOverrides:
    """Return a config that is cheap enough to run once for each candidate set of features."""
    is_large = fit_context.train_set.row_count >= LARGE_ROW_COUNT
    assumed_relative_loss = 0.1 if fit_context.is_multiclass else 1.0
    config = _build_shared_config(fit_context, assumed_relative_loss)
    leaf_count = _limit_multiclass_leaves(
        fit_context, 63 if is_large else 31, guaranteed_leaf_count=63
    )
    config |= ParamOverrides(max_leaves=leaf_count)
    if fit_context.target_count > 1 and not is_large:  # at a low effort, this is the final config
        config |= ParamOverrides(max_leaves=min(leaf_count, _MAX_MULTI_TARGET_BASELINE_LEAVES))
    config = filter_compatible_configs(fit_context, pipeline, [config])[0]
    if is_large or fit_context.is_multi_output:
        # A lower search fraction runs fewer later trials, so the baseline needs more rounds.
        max_rounds = min(round(80 / compute_search_fraction(fit_context)), 200)
        return add_early_stopping(config, learning_rate=0.3, max_rounds=max_rounds)
    return add_early_stopping(config, learning_rate=0.2, max_rounds=200)


def generate_tree_configs(
    fit_context: FitContext,
    pipeline: FeaturePipeline,
    total_step: float,
    relative_loss: float,
    *,
    allow_symmetric: bool,
) -> list[ParamOverrides]:
    """Return the symmetric, random-threshold and greedy configs that the user's parameters allow.

    Their errors are only partly correlated, so their average is better than the best one.
    `total_step` is the baseline's rounds times its learning rate, and `relative_loss` is its loss
    divided by that of the best constant.
    """
    row_count = fit_context.train_set.row_count
    shared_config = _build_shared_config(fit_context, relative_loss)
    leaf_count = _choose_leaf_count(fit_context, total_step)
    higher_colsample = min(1.0, round(_choose_colsample(fit_context) + 0.2, 1))
    randomized_config = ParamOverrides(
        max_leaves=min(2 * leaf_count, 255),
        random_thresholds=True,
        colsample_bytree=higher_colsample,
    )
    if row_count < _SMALL_ROW_COUNT:  # too few rows to estimate high-order interactions
        greedy_config = ParamOverrides(
            max_leaves=4, random_strength=1.0, colsample_bytree=higher_colsample
        )
    else:
        greedy_config = ParamOverrides(
            max_leaves=leaf_count, random_strength=2.0, colsample_bynode=0.6
        )
    configs = [shared_config | randomized_config, shared_config | greedy_config]
    if allow_symmetric and row_count < LARGE_ROW_COUNT and not is_wide_table(fit_context):
        max_depth = 6 if fit_context.is_multi_output else 7
        depth = int(np.clip(math.log2(leaf_count) + 2.5, 5, max_depth))
        symmetric_config = ParamOverrides(
            growth="symmetric", max_leaves=1 << depth, min_samples_leaf=1, random_strength=1.0
        )
        configs.insert(0, shared_config | symmetric_config)
    compatible_configs = filter_compatible_configs(fit_context, pipeline, configs)
    return compatible_configs[-choose_config_count(fit_context) :]


def _choose_leaf_count(fit_context: FitContext, total_step: float) -> int:
    """Return a leaf count proportional to `total_step`, which measures the target's complexity."""
    row_count = fit_context.train_set.row_count
    if row_count < LARGE_ROW_COUNT:
        leaf_count = int(np.clip(3 * total_step, 8, 127))
    else:
        leaf_count = int(np.clip(10 * total_step, 31, 255))
    leaf_count = _limit_multiclass_leaves(fit_context, leaf_count, guaranteed_leaf_count=24)
    return min(leaf_count, 31) if is_wide_table(fit_context) else leaf_count


def _limit_multiclass_leaves(
    fit_context: FitContext, leaf_count: int, guaranteed_leaf_count: int
) -> int:
    """Limit `leaf_count` by the rows per output, since each leaf has one value per output.

    The limit is at least `guaranteed_leaf_count` if the full search is run.
    """
    if not fit_context.is_multi_output or fit_context.has_separate_trees:
        return leaf_count
    rows_per_leaf = _MULTICLASS_ROWS_PER_LEAF_VALUE * fit_context.output_count
    min_limit = max(
        _MIN_LEAF_COUNT, round(guaranteed_leaf_count * compute_search_fraction(fit_context) ** 2)
    )
    return min(leaf_count, max(min_limit, fit_context.train_set.row_count // rows_per_leaf))


def _build_shared_config(fit_context: FitContext, relative_loss: float) -> ParamOverrides:
    """Return the regularization and sampling parameters of all tree configs."""
    train_set = fit_context.train_set
    # Scaling the penalties by the mean weight makes them independent of the unit of the weights.
    mean_weight = 1.0 if train_set.weight is None else float(clip_outliers(train_set.weight).mean())
    penalty_scale = _choose_penalty_scale(fit_context, relative_loss)
    config = ParamOverrides(
        growth="leafwise",
        max_depth=0,
        min_samples_leaf=_choose_min_samples_leaf(fit_context),
        min_samples_bin=1,
        min_child_weight=_MIN_CHILD_WEIGHT * penalty_scale * mean_weight,
        reg_lambda=_REG_LAMBDA * penalty_scale * mean_weight,
        sampling="mvs",
        subsample=_choose_subsample(fit_context, relative_loss),
        colsample_bytree=_choose_colsample(fit_context),
    )
    if fit_context.class_count and penalty_scale < _WEAK_PENALTY_SCALE:
        config |= ParamOverrides(max_delta_step=2.0)
    if fit_context.is_multi_output:
        config |= ParamOverrides(
            vector_leaves=fit_context.user_params.category_splits != "partition",
            max_bins=63 if train_set.row_count < LARGE_ROW_COUNT else 255,
        )
    if fit_context.target_count > 1:
        config |= ParamOverrides(sketch_size=_SKETCH_SIZE) | fit_context.target_config
    if fit_context.target_config.vector_leaves:
        reg_lambda = _SHARED_TREE_REG_LAMBDA * penalty_scale * mean_weight
        config |= ParamOverrides(reg_lambda=reg_lambda)
    return config


def _choose_penalty_scale(fit_context: FitContext, relative_loss: float) -> float:
    """Return the multiplier, at most 1, of `reg_lambda` and `min_child_weight`.

    Hessians approach 0 as the classes separate, and a fixed penalty would then stop the learning.
    """
    scale = min(1.0, 2 * relative_loss + 0.01) ** 1.5 if fit_context.class_count else 1.0
    return min(scale, 0.1) if fit_context.train_set.row_count < _TINY_ROW_COUNT else scale


def _choose_subsample(fit_context: FitContext, relative_loss: float) -> float:
    """Return the MVS sampling rate, which can be lower if most rows are already fitted well."""
    row_count = fit_context.train_set.row_count
    if row_count < _TINY_ROW_COUNT:
        return 1.0
    max_subsample = _MAX_LARGE_SUBSAMPLE if row_count >= LARGE_ROW_COUNT else _MAX_SUBSAMPLE
    if fit_context.class_count:
        return min(max_subsample, round(0.25 + relative_loss, 1))
    return max_subsample


def _choose_colsample(fit_context: FitContext) -> float:
    """Return `colsample_bytree`."""
    if len(fit_context.schema.names) <= _MAX_COLUMNS_WITHOUT_SAMPLING:
        return 1.0
    return 0.4 if fit_context.is_multi_output else 0.6


def _choose_min_samples_leaf(fit_context: FitContext) -> int:
    """Return `min_samples_leaf`. A higher value excludes rare columns of a wide sparse table."""
    row_count = fit_context.train_set.row_count
    min_samples = 1 if row_count < _TINY_ROW_COUNT else 3
    if is_wide_table(fit_context):
        return max(min_samples, min(row_count // 2000, 20))
    return min_samples


def filter_compatible_configs(
    fit_context: FitContext, pipeline: FeaturePipeline, configs: list[ParamOverrides]
) -> list[ParamOverrides]:
    """Return the configs that are valid together with the user's parameters.

    If none is, return the last with `min_samples_leaf=1`, which `growth="symmetric"` requires.
    Any remaining conflict is reported when that config is resolved.
    """
    compatible_configs = []
    for config in configs:
        try:
            fit_context.resolve_params(config, pipeline)
        except InputError:
            continue
        compatible_configs.append(config)
    return compatible_configs or [configs[-1] | ParamOverrides(min_samples_leaf=1)]
