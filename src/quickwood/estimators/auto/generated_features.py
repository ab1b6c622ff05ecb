"""Random features, of which each member of the ensemble draws its own.

They are not validated one by one: many weak features in an average beat a few selected ones.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations, islice, product
from typing import Literal

import numpy as np

from quickwood.data import UNSEEN_CODE, CategoricalColumn, ColumnName, NumericColumn
from quickwood.estimators.auto.arithmetic import (
    amplifies_rounding,
    compute_trimmed_range,
    create_arithmetic_feature,
)
from quickwood.estimators.auto.random_crosses import CrossGenerator, draw_weighted_order
from quickwood.estimators.auto.trials import Trial
from quickwood.estimators.fit_context import FitContext
from quickwood.features import (
    ArithmeticFeature,
    ColumnValue,
    FeatureCross,
    GroupDeviation,
    RowTransform,
)
from quickwood.features.pipeline import densify_columns
from quickwood.features.target_encoding import TargetEncoder
from quickwood.features.transforms import ArithmeticOperator, OrdinalEncoder
from quickwood.jit.random import generate_permutation, hash_index

type FeatureKind = Literal["arithmetic", "group-by", "indicators", "orders", "crosses"]

# Per member. More would dilute the useful features, so a higher effort adds members instead.
FEATURE_COUNTS: dict[FeatureKind, int] = {
    "arithmetic": 50,
    "group-by": 12,
    "indicators": 48,
    "orders": 24,
    "crosses": 16,
}
_ORDERS_PER_COLUMN = 3
# Each indicator or order stores a value per category, and rarer categories are better encoded
# by the target.
_MAX_NOMINAL_CATEGORIES = 256
_MAX_COLUMNS = 64
_SAMPLE_ROW_COUNT = 10_000
_STABILITY_ROW_COUNT = 250
_MIN_GROUP_ROWS = 10  # a smaller group gets the overall mean, so no row's value is disclosed
_OPERATORS: tuple[ArithmeticOperator, ...] = ("+", "-", "*", "/")


class FeatureGenerator:
    """Draws features with a probability that grows with the importance of their columns.

    In a distributed fit, constructing one is a collective call.
    """

    def __init__(self, fit_context: FitContext, baseline: Trial) -> None:
        features = baseline.features
        self._seed = fit_context.seed
        self._existing_names = set(features.pipeline.names)
        self._importances = _compute_column_importances(baseline)
        columns = [] if fit_context.user_params.max_crosses == 0 else fit_context.crossable_columns
        columns = [name for name in columns if self._importances.get(name)]
        columns = sorted(columns, key=self._importances.__getitem__, reverse=True)[:_MAX_COLUMNS]
        table = densify_columns(features.table, features.pipeline.numeric_columns, columns)
        row_indices = generate_permutation(table.row_count, self._seed)[:_SAMPLE_ROW_COUNT]
        self._sample = table.select(columns).take_rows(np.sort(row_indices))
        self._stability_sample = self._sample.take_rows(
            np.argsort(np.argsort(row_indices))[:_STABILITY_ROW_COUNT]
        )
        self._ranges = {
            name: value_range
            for name, column in self._sample.columns.items()
            if isinstance(column, NumericColumn)
            and (value_range := compute_trimmed_range(column, min_distinct_count=2))
        }
        self._frequent_codes = {
            name: codes
            for name, column in self._sample.columns.items()
            if isinstance(column, CategoricalColumn)
            and len(codes := _find_frequent_codes(column)) > 1
        }
        self._nominal_columns = [
            name
            for name, codes in self._frequent_codes.items()
            if len(codes) > 2 and self._sample[name].vocabulary_size <= _MAX_NOMINAL_CATEGORIES
        ]
        self._schema = fit_context.schema
        self._output_count = len(features.pipeline.output_names)
        self._allows_crosses = fit_context.user_params.max_crosses is None
        encoders = features.pipeline.target_encoders
        self._cross_generator = CrossGenerator(
            self._sample,
            features.target.take_rows(np.sort(row_indices)),
            self._importances,
            excluded=[item.cross for item in encoders if isinstance(item, TargetEncoder)],
        )
        self._is_usable: dict[ArithmeticFeature, bool] = {}

    def draw_features(
        self, kinds: Collection[FeatureKind], member_index: int
    ) -> tuple[list[RowTransform], list[FeatureCross]]:
        """Return the features of one member. Call it in the order of `member_index`."""
        seed = int(hash_index(self._seed % 2**31, np.array([member_index]))[0])
        generators: dict[FeatureKind, Iterator[RowTransform]] = {
            "arithmetic": self._iter_arithmetic_features(seed),
            "group-by": self._iter_group_deviations(seed),
            "indicators": self._iter_indicators(seed),
            "orders": self._iter_category_orders(seed, member_index),
        }
        counts = {kind: FEATURE_COUNTS[kind] for kind in kinds}
        transforms = [
            transform
            for kind, generator in generators.items()
            for transform in islice(generator, counts.get(kind, 0))
        ]
        # A cross has a feature for each output, and one for its count.
        cross_count = 2 * counts.get("crosses", 0) // (1 + self._output_count)
        if not self._allows_crosses:
            cross_count = 0
        return transforms, self._cross_generator.draw_crosses(cross_count, seed)

    def _iter_arithmetic_features(self, seed: int) -> Iterator[ArithmeticFeature]:
        pairs = list(combinations(self._ranges, 2))
        for (left, right), variant in self._shuffle_columns(pairs, len(_OPERATORS), seed):
            feature = create_arithmetic_feature(left, _OPERATORS[variant], right, self._ranges)
            if self._check_usable(feature):
                yield feature

    def _iter_group_deviations(self, seed: int) -> Iterator[GroupDeviation]:
        pairs = list(product(self._ranges, self._frequent_codes))
        for (column, group_column), _ in self._shuffle_columns(pairs, 1, seed):
            yield self._create_group_deviation(column, group_column)

    def _iter_indicators(self, seed: int) -> Iterator[OrdinalEncoder]:
        """Yield one-hot features, which isolate a category with one split instead of two."""
        levels = [
            (name, code) for name in self._nominal_columns for code in self._frequent_codes[name]
        ]
        counts = {
            name: np.bincount(self._sample[name].codes - UNSEEN_CODE)
            for name in self._nominal_columns
        }
        weights = [
            self._importances[name] * counts[name][code - UNSEEN_CODE] for name, code in levels
        ]
        for index in draw_weighted_order(np.array(weights), seed):
            name, code = levels[index]
            (label,) = self._schema.get_vocabulary(name).decode(np.array([code])).to_pylist()
            lookup_table = np.arange(-1, self._sample[name].vocabulary_size + 1) == code
            yield OrdinalEncoder(name, lookup_table.astype(np.float32), f"{name} == {label!r}")

    def _iter_category_orders(self, seed: int, member_index: int) -> Iterator[OrdinalEncoder]:
        """Yield random ranks of a column's frequent categories. The others get the middle rank."""
        columns = [(name,) for name in self._nominal_columns]
        for (name,), variant in self._shuffle_columns(columns, _ORDERS_PER_COLUMN, seed):
            codes = self._frequent_codes[name]
            lookup_table = np.full(
                self._sample[name].vocabulary_size + 2, len(codes) // 2, np.float32
            )
            lookup_table[codes + 1] = generate_permutation(len(codes), seed + variant)
            label = f"{name} in random order {member_index * _ORDERS_PER_COLUMN + variant}"
            yield OrdinalEncoder(name, lookup_table, label)

    def _shuffle_columns(
        self, column_sets: Sequence[tuple[ColumnName, ...]], variant_count: int, seed: int
    ) -> Iterator[tuple[tuple[ColumnName, ...], int]]:
        """Yield each set with each variant index, by weighted sampling without replacement."""
        weights = [math.prod(map(self._importances.__getitem__, names)) for names in column_sets]
        for index in draw_weighted_order(np.repeat(weights, variant_count), seed).tolist():
            yield column_sets[index // variant_count], index % variant_count

    def _check_usable(self, feature: ArithmeticFeature) -> bool:
        """Return whether `feature` is new and numerically stable."""
        if feature not in self._is_usable:
            self._is_usable[feature] = (
                feature.name not in self._existing_names
                and 0 < feature.scale < np.inf
                and not amplifies_rounding(feature, self._stability_sample)
            )
        return self._is_usable[feature]

    def _create_group_deviation(
        self, column: ColumnName, group_column: ColumnName
    ) -> GroupDeviation:
        groups, values = self._sample[group_column], self._sample[column].values.astype(np.float64)
        is_valid = (np.abs(values) <= np.finfo(np.float32).max) & (groups.codes >= 0)
        # The layout of `OrdinalEncoder.lookup_table`, whose ends are for unseen categories.
        indices, size = groups.codes[is_valid] + 1, groups.vocabulary_size + 2
        counts = np.bincount(indices, minlength=size)
        sums = np.bincount(indices, values[is_valid], size)
        overall_mean = sums.sum() / max(counts.sum(), 1)
        means = np.where(counts >= _MIN_GROUP_ROWS, sums / np.maximum(counts, 1), overall_mean)
        label = f"mean {column} by {group_column}"
        encoder = OrdinalEncoder(group_column, means.astype(np.float32), label)
        return GroupDeviation(ColumnValue(column), encoder)


def _find_frequent_codes(column: CategoricalColumn) -> np.ndarray:
    return np.flatnonzero(np.bincount(column.codes[column.codes >= 0]) >= _MIN_GROUP_ROWS)


def _compute_column_importances(baseline: Trial) -> dict[ColumnName, float]:
    """Return each used column's share of `Trial.compute_feature_usage`."""
    importances: dict[ColumnName, float] = {}
    source_columns = baseline.features.pipeline.source_columns
    for usage, names in zip(baseline.compute_feature_usage(), source_columns, strict=True):
        for name in names:
            importances[name] = importances.get(name, 0.0) + usage / len(names)
    return importances
