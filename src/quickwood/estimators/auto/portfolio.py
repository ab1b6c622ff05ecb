"""The kinds of booster that the ensemble blends. Their errors are only partly correlated."""

import math
from dataclasses import dataclass
from itertools import count
from typing import Literal

import numpy as np

from quickwood.estimators.auto.budget import choose_config_count, compute_search_fraction
from quickwood.estimators.auto.configs import (
    LARGE_ROW_COUNT,
    filter_compatible_configs,
    generate_tree_configs,
    is_wide_table,
)
from quickwood.estimators.auto.generated_features import FeatureGenerator, FeatureKind
from quickwood.estimators.auto.holdout_scorer import HoldoutScorer
from quickwood.estimators.auto.trials import Trial, TrialSpec
from quickwood.estimators.fit_context import FitContext
from quickwood.estimators.params import ParamOverrides
from quickwood.features import ArithmeticFeature

type TreeKind = Literal[
    "symmetric", "random symmetric", "random", "small random", "large random", "greedy"
]


@dataclass(frozen=True)
class MemberKind:
    """A booster's trees and generated features, and whether it is linear at first, or robust."""

    trees: TreeKind
    features: tuple[FeatureKind, ...] = ()
    has_linear_trees: bool = False
    has_huber_loss: bool = False


# Chosen by greedy forward selection on 28 real tables. A higher effort uses more of the list.
PORTFOLIO = (
    MemberKind("random", ("arithmetic",)),
    MemberKind("random symmetric", ("indicators", "crosses")),
    MemberKind("greedy", has_huber_loss=True),
    MemberKind("random", ("orders",), has_huber_loss=True),
    MemberKind("random", ("indicators", "crosses"), has_linear_trees=True),
    MemberKind("symmetric", ("arithmetic", "group-by")),
    MemberKind("random", ("arithmetic", "group-by"), has_linear_trees=True),
    MemberKind("symmetric", ("arithmetic", "orders")),
    MemberKind("large random", ("arithmetic", "orders")),
    MemberKind("greedy", ("crosses",)),
    MemberKind("small random", has_linear_trees=True),
    MemberKind("random", ("indicators",)),
    MemberKind("random symmetric", ("orders",)),
    MemberKind("greedy", ("arithmetic",)),
)
_DEFAULT_MEMBER_COUNT = 7
BASIC_MEMBER_COUNT = 3  # the configs of `generate_tree_configs`
# Each blending weight is estimated from the held-out rows, so a small table gets fewer members.
_ROWS_PER_MEMBER = 80
_SMALL_LEAF_COUNT = 4
_MAX_LEAF_COUNT = 255
_LARGE_TREE_CONFIG = ParamOverrides(
    min_samples_leaf=1, subsample=0.9, colsample_bytree=1.0, colsample_bynode=0.5
)
_HUBER_QUANTILE = 0.6  # with normal errors, the efficiency is then about 88%
_ARITHMETIC_MAX_BINS = 63  # the features are many and correlated, so finer bins add only time
# Of the baseline's features. Each adds a tree, and the fit's time grows with their square.
_MAX_LINEAR_FEATURES = 128
# Any other parameter may restrict the trees in a way that the linear trees would violate.
_LINEAR_COMPATIBLE_PARAMS = frozenset(
    ("loss", "random_state", "effort", "time_limit", "max_crosses", "eval_metric")
)


def choose_member_count(fit_context: FitContext) -> int:
    """Return the number of boosters to evaluate.

    Above an effort of 1, this and the rounds per booster each grow with its square root.
    """
    effort, row_count = fit_context.effort, fit_context.train_set.row_count
    basic_count = choose_config_count(fit_context)
    if basic_count < BASIC_MEMBER_COUNT or row_count >= LARGE_ROW_COUNT:
        return basic_count
    member_count = _DEFAULT_MEMBER_COUNT * min(effort, math.sqrt(effort))
    member_count = min(member_count, max(1, effort) * row_count / _ROWS_PER_MEMBER)
    return max(basic_count, int(member_count * compute_search_fraction(fit_context)))


def build_basic_specs(
    fit_context: FitContext, scorer: HoldoutScorer, baseline: Trial, *, allow_symmetric: bool
) -> list[TrialSpec]:
    """Return the tree configs on the baseline's features, sized by its total step and loss."""
    configs = generate_tree_configs(
        fit_context,
        baseline.features.pipeline,
        baseline.total_step,
        scorer.compute_relative_loss(baseline),
        allow_symmetric=allow_symmetric,
    )
    bin_config = baseline.config.select_params("max_bins")
    return [TrialSpec(baseline.features, config | bin_config) for config in configs]


def supports_portfolio(fit_context: FitContext, scorer: HoldoutScorer) -> bool:
    """Return whether the portfolio applies. It has weak members, so it needs fitted weights."""
    has_budget = choose_member_count(fit_context) > BASIC_MEMBER_COUNT
    return has_budget and scorer.can_calibrate and not is_wide_table(fit_context)


def select_initial_kinds(member_count: int) -> list[MemberKind]:
    """Return the default kinds, and further kinds for half of the members beyond those."""
    extra_count = max(0, member_count - _DEFAULT_MEMBER_COUNT)
    return list(PORTFOLIO[: member_count - math.ceil(extra_count / 2)])


class SpecBuilder:
    """Builds the specs of members, each with a new seed and new generated features."""

    def __init__(self, fit_context: FitContext, scorer: HoldoutScorer, baseline: Trial) -> None:
        self._context, self._baseline = fit_context.execution, baseline
        basic_specs = build_basic_specs(fit_context, scorer, baseline, allow_symmetric=True)
        self._configs = _derive_configs(
            fit_context, baseline, [spec.config for spec in basic_specs]
        )
        with self._context.timer.measure("search_features"):
            self._generator = FeatureGenerator(fit_context, baseline)
        self._linear_features = select_linear_features(fit_context, baseline)
        self._huber_delta = choose_huber_delta(fit_context, scorer, baseline)
        self._member_indices = count()

    def build_spec(self, kind: MemberKind) -> TrialSpec:
        index, config = next(self._member_indices), self._configs[kind.trees]
        with self._context.timer.measure("build_features"):
            transforms, crosses = self._generator.draw_features(kind.features, index)
            features = self._baseline.features.with_features(transforms, crosses, self._context)
        if transforms:
            config = _limit_feature_cost(config, len(transforms), len(features.pipeline.names))
        if any(isinstance(transform, ArithmeticFeature) for transform in transforms):
            config |= ParamOverrides(max_bins=_ARITHMETIC_MAX_BINS)
        names = self._linear_features if kind.has_linear_trees else ()
        # Sums and differences would add nothing to a linear model.
        if names and "arithmetic" not in kind.features:
            shared_names = set(self._baseline.features.pipeline.names)
            names += tuple(name for name in features.pipeline.names if name not in shared_names)
        huber_delta = self._huber_delta if kind.has_huber_loss else None
        return TrialSpec(features, config, names, huber_delta, seed_offset=index)


def choose_huber_delta(
    fit_context: FitContext, scorer: HoldoutScorer, baseline: Trial
) -> float | None:
    """Return a quantile of the baseline's absolute errors; None unless the loss is squared error.

    If the errors have heavy tails, the Huber loss estimates the same trees with less variance.
    """
    if (
        fit_context.user_params.loss != "squared_error"
        or fit_context.target_count > 1
        or fit_context.train_set.offset is not None
    ):
        return None
    holdout = scorer.holdout_dataset
    errors = np.abs(holdout.target - baseline.margins)
    return (
        float(np.quantile(errors, _HUBER_QUANTILE, method="inverted_cdf", weights=holdout.weight))
        or None
    )


def select_linear_features(fit_context: FitContext, baseline: Trial) -> tuple[str, ...]:
    """Return the names of the features of a linear model; none if the fit allows no such model."""
    user_params, pipeline = fit_context.user_params, baseline.features.pipeline
    if (
        user_params.loss not in ("squared_error", "log_loss")
        or not _LINEAR_COMPATIBLE_PARAMS.issuperset(user_params.to_dict())
        or fit_context.train_set.offset is not None
        or fit_context.has_separate_trees  # the linear trees have vector leaves
    ):
        return ()
    usage = baseline.compute_feature_usage()
    names = [
        pipeline.names[index]
        for index in np.argsort(-usage, kind="stable")
        if usage[index]
        and fit_context.monotone_constraints.keys().isdisjoint(pipeline.source_columns[index])
    ]
    return tuple(names[:_MAX_LINEAR_FEATURES])


def _derive_configs(
    fit_context: FitContext, baseline: Trial, basic_configs: list[ParamOverrides]
) -> dict[TreeKind, ParamOverrides]:
    """Return the config of each kind of tree. An incompatible one is replaced by a basic one."""
    greedy = basic_configs[-1]
    random = next((config for config in basic_configs if config.random_thresholds), greedy)
    symmetric = basic_configs[0]
    large_leaf_count = min(4 * (random.max_leaves or 1), _MAX_LEAF_COUNT)
    configs: dict[TreeKind, ParamOverrides] = {
        "symmetric": symmetric,
        "random symmetric": symmetric | ParamOverrides(random_thresholds=True),
        "random": random,
        "small random": random | ParamOverrides(max_leaves=_SMALL_LEAF_COUNT),
        "large random": random | _LARGE_TREE_CONFIG | ParamOverrides(max_leaves=large_leaf_count),
        "greedy": greedy,
    }
    pipeline = baseline.features.pipeline
    return {
        kind: filter_compatible_configs(fit_context, pipeline, [config, greedy])[0]
        for kind, config in configs.items()
    }


def _limit_feature_cost(
    config: ParamOverrides, generated_count: int, feature_count: int
) -> ParamOverrides:
    """Return `config` with a per-tree feature count that grows with the root of `feature_count`."""
    fraction = (config.colsample_bytree or 1) * np.sqrt(1 - generated_count / feature_count)
    return config | ParamOverrides(colsample_bytree=float(f"{fraction:.2g}"))
