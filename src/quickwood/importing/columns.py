"""The schema and feature pipeline that give each split of a source model its exact operand."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data import CategoricalType, ColumnType, Schema, Vocabulary, prefix_errors
from quickwood.data.arrow import pa
from quickwood.data.column_types import DEFAULT_NUMERIC_TYPE
from quickwood.data.imported_types import (
    CodedCategoricalType,
    HashedCategoricalType,
    NamedCategoricalType,
    hash_category,
)
from quickwood.data.raw_column import to_arrow, to_key
from quickwood.data.vocabulary_keys import infer_value_type
from quickwood.features import FeaturePipeline
from quickwood.features.transforms import MaskedValue, OrdinalEncoder, RowTransform
from quickwood.importing.category_sets import pack_category_sets
from quickwood.importing.source_model import SourceModel, reject_feature
from quickwood.importing.trees import OrderedTrees
from quickwood.tree.buffer import CATEGORY_SET_BYTES
from quickwood.tree.ensemble import TreeEnsemble


class FeatureLayout(NamedTuple):
    """The result of `build_features`. The splits of `trees` test the features of `pipeline`."""

    schema: Schema
    pipeline: FeaturePipeline
    trees: TreeEnsemble


def build_features(source: SourceModel, ordered: OrderedTrees) -> FeatureLayout:
    """Return the column types and features of `source`, and its trees on those features."""
    return _FeatureBuilder(source, ordered).build_layout()


class _FeatureBuilder:
    """Appends the transforms of each column, and points the column's splits at them."""

    def __init__(self, source: SourceModel, ordered: OrderedTrees) -> None:
        self._source, self._trees = source, ordered.ensemble
        self._set_indices = self._trees.compute_category_set_indices()
        self._sets = ordered.category_sets
        self._bitsets = np.zeros((len(self._sets), CATEGORY_SET_BYTES), np.uint8)
        self._is_masked = ordered.is_masked & (self._set_indices < 0)
        if source.missing_range is not None:  # masking is needless if it does not change the side
            self._is_masked &= np.logical_or(
                *(
                    (bound >= self._trees.threshold) != self._trees.missing_right
                    for bound in source.missing_range
                )
            )
        # A model may split on categories of a column that it does not declare as categorical.
        split_columns = np.unique(self._trees.feature[self._set_indices >= 0]).tolist()
        self._categories = dict.fromkeys(split_columns) | source.categorical_columns
        self._numeric_count = source.column_count - len(self._categories)
        preceding_counts = np.searchsorted(sorted(self._categories), self._trees.feature)
        self._split_features = (self._trees.feature - preceding_counts).astype(np.int32)
        self._transforms: list[RowTransform] = []

    def build_layout(self) -> FeatureLayout:
        source, splits_by_column = self._source, defaultdict[int, list[int]](list)
        is_derived = self._is_masked | np.isin(self._trees.feature, list(self._categories))
        for split in np.flatnonzero(is_derived).tolist():
            splits_by_column[int(self._trees.feature[split])].append(split)
        column_types: dict[str | int, ColumnType] = {}
        for column in sorted(splits_by_column.keys() | self._categories.keys()):
            name, splits = source.get_column_name(column), np.array(splits_by_column[column], int)
            if column in self._categories:
                with prefix_errors(f"column {name!r}"):
                    column_types[name] = self._add_categorical_column(column, splits)
            else:
                assert source.missing_range is not None
                self._split_features[splits] = self._append_transform(
                    MaskedValue(name, *source.missing_range)
                )

        names: Sequence[str | int] = source.column_names or range(source.column_count)
        numeric_columns = [name for name in names if name not in column_types]
        if column_types or source.column_names:
            column_types = dict.fromkeys(names, DEFAULT_NUMERIC_TYPE) | column_types
        # XGBoost reads an absent entry as missing. A transform needs dense columns.
        fill_value = np.nan if source.library == "XGBoost" else 0.0 if self._transforms else None
        schema = Schema(
            column_types,
            source.column_count,
            has_names=source.column_names is not None,
            sparse_fill_value=fill_value,
        )
        trees = replace(
            self._trees,
            feature=self._split_features,
            missing_right=self._trees.missing_right | (self._set_indices >= 0),
            category_sets=self._bitsets,
        )
        return FeatureLayout(
            schema, FeaturePipeline(numeric_columns, self._transforms, [], ()), trees
        )

    def _append_transform(self, transform: RowTransform) -> int:
        """Append `transform`, and return its feature index."""
        self._transforms.append(transform)
        return self._numeric_count + len(self._transforms) - 1

    def _add_categorical_column(self, column: int, splits: np.ndarray) -> CategoricalType:
        """Add the features that `splits` need, and return the type of `column`."""
        source, name = self._source, self._source.get_column_name(column)
        is_set_split = self._set_indices[splits] >= 0
        set_splits, threshold_splits = splits[is_set_split], splits[~is_set_split]
        sets = [self._sets[index] for index in self._set_indices[set_splits]]
        tested_codes = np.unique(np.concatenate([np.zeros(0, np.int64), *sets]))
        create_type = _create_hashed_type if source.library == "CatBoost" else _create_coded_type
        column_type, source_codes = create_type(self._categories[column], tested_codes)
        if len(threshold_splits):
            if not isinstance(column_type, NamedCategoricalType):
                reject_feature("a column with both numerical and categorical splits")
            self._add_ordinal_features(name, source_codes, threshold_splits)
        if len(set_splits) or not len(threshold_splits):
            indices = dict(zip(source_codes.tolist(), range(len(source_codes)), strict=True))
            index_sets = [
                np.array([indices[code] for code in codes.tolist() if code in indices], np.intp)
                for codes in sets
            ]
            packed = pack_category_sets(
                index_sets, self._trees.missing_right[set_splits], len(source_codes)
            )
            features = [
                self._append_transform(
                    OrdinalEncoder(name, lookup_table, str(name), is_categorical=True)
                )
                for lookup_table in packed.lookup_tables
            ]
            self._split_features[set_splits] = np.array(features)[packed.split_features]
            self._bitsets[self._set_indices[set_splits]] = packed.bitsets
        return column_type

    def _add_ordinal_features(self, name: str | int, codes: np.ndarray, splits: np.ndarray) -> None:
        """Add the source code as a number: LightGBM splits an ordered category by thresholds."""
        for is_masked in np.unique(self._is_masked[splits]):
            values = np.append(np.nan, codes)
            if is_masked and (missing_range := self._source.missing_range):
                values[(values >= missing_range[0]) & (values <= missing_range[1])] = np.nan
            feature = self._append_transform(
                OrdinalEncoder.from_code_values(name, values, str(name))
            )
            self._split_features[splits[self._is_masked[splits] == is_masked]] = feature


def _create_coded_type(
    categories: Sequence[Any] | None, tested_codes: np.ndarray
) -> tuple[CategoricalType, np.ndarray]:
    """Return a LightGBM or XGBoost column's type, and the source code of each vocabulary key."""
    if categories is None:
        return CodedCategoricalType(_create_vocabulary(tested_codes.tolist())), tested_codes
    return NamedCategoricalType(_create_vocabulary(categories)), np.arange(len(categories))


def _create_hashed_type(
    categories: Sequence[Any] | None, tested_hashes: np.ndarray
) -> tuple[CategoricalType, np.ndarray]:
    """Return a CatBoost column's type, and the hash of each vocabulary key."""
    tested_hashes = tested_hashes[tested_hashes != hash_category("")]  # it is read as missing
    if categories is None and len(tested_hashes):
        return HashedCategoricalType(_create_vocabulary(tested_hashes.tolist())), tested_hashes
    vocabulary = _create_vocabulary([value for value in categories or () if to_key(value)])
    hashes = np.array(list(map(hash_category, vocabulary.keys.to_pylist())), np.int64)
    if unnamed_count := len(np.setdiff1d(tested_hashes, hashes)):
        raise InputError(f"categories lacks {unnamed_count:,} of the values that the model tests")
    return CategoricalType(vocabulary), hashes


def _create_vocabulary(categories: Sequence[Any]) -> Vocabulary:
    """Return a vocabulary whose keys are in the order of `categories`."""
    keys = [value if value == "" else to_key(value) for value in categories]
    if None in keys or len(set(keys)) < len(keys):
        raise InputError(
            f"the categories must be distinct as text and not missing, got {categories!r:.60}"
        )
    value_type = infer_value_type(to_arrow(list(categories)))
    return Vocabulary(pa.array(keys, pa.large_string()), value_type)
