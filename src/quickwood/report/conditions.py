"""Formatting split conditions with the user's column names, categories and times."""

import math
from functools import cache

import numpy as np

from quickwood.data import (
    MICROSECONDS_PER_SECOND,
    MISSING_CODE,
    UNSEEN_CODE,
    CategoricalColumn,
    ColumnName,
    NumericType,
    Table,
    TimestampColumn,
    TimestampType,
)
from quickwood.explain.tables import to_display_values
from quickwood.features.crosses import CategoricalComponent, CrossKeyBuilder
from quickwood.features.target_encoding import TargetEncoder
from quickwood.features.transforms import ColumnValue, OrdinalEncoder
from quickwood.model_api import FittedModel
from quickwood.report.formatting import format_threshold

_MAX_LISTED_CATEGORIES = 256
# A split on a target encoding may divide millions of ids. Beyond the limit above, few are listed.
_LISTED_HIGH_CARDINALITY_CATEGORIES = 8


class ConditionFormatter:
    """Describes the rows that each split of a model sends right."""

    def __init__(self, model: FittedModel, max_categories: int = _MAX_LISTED_CATEGORIES) -> None:
        self._metadata, self._max_categories = model.metadata, max_categories
        self._trees = trees = model.booster.trees
        self._set_indices = trees.compute_category_set_indices()
        self.missing_right = trees.missing_right.copy()
        self.missing_right[self._set_indices >= 0] = trees.category_sets[:, 0] & 1
        self._get_sorted_categories = cache(self._sort_categories)
        # The transform or encoder that computes each feature, if the model has a pipeline.
        self._producers: list[object] = [None] * model.booster.feature_count
        if pipeline := self._metadata.pipeline:
            self._producers = [*map(ColumnValue, pipeline.numeric_columns), *pipeline.transforms]
            for encoder in pipeline.target_encoders:
                self._producers += [encoder] * len(encoder.get_feature_names(pipeline.output_names))

    def format_split(self, split: int) -> str:
        """Return the condition under which a row goes right at `split`."""
        if encoder := self.get_category_encoder(split):
            (column,) = encoder.source_columns
            codes = self._find_right_categories(split)
            return f"{column} in {self._format_categories(column, codes)}"
        feature, threshold = int(self._trees.feature[split]), self._trees.threshold[split]
        name, producer = self._metadata.feature_names[feature], self._producers[feature]
        if threshold == -np.inf:
            return f"{name} is not missing"
        schema = self._metadata.schema
        column_type = schema[producer.column] if isinstance(producer, ColumnValue) else None
        if isinstance(column_type, TimestampType):
            timestamps_us = np.array([round(threshold * MICROSECONDS_PER_SECOND)])
            timestamps = TimestampColumn(timestamps_us, column_type.time_zone)
            return f"{name} ≥ {to_display_values(timestamps, column_type)[0]}"
        if isinstance(column_type, NumericType) and column_type.origin:
            return f"{name} ≥ {column_type.origin + math.ceil(threshold)}"
        return f"{name} ≥ {format_threshold(threshold)}"

    def get_category_encoder(self, split: int) -> OrdinalEncoder | TargetEncoder | None:
        """Return the encoder of the split's feature, if it encodes a single categorical column."""
        producer = self._producers[self._trees.feature[split]]
        if isinstance(producer, TargetEncoder):
            cross = producer.cross
            return (
                producer if len(cross) == 1 and isinstance(cross[0], CategoricalComponent) else None
            )
        return producer if isinstance(producer, OrdinalEncoder) else None

    def _sort_categories(self, feature: int) -> tuple[np.ndarray, np.ndarray]:
        """Return all category codes and the feature's value for each, by value with NaN last."""
        encoder = self._producers[feature]
        assert isinstance(encoder, OrdinalEncoder | TargetEncoder)
        (column,) = encoder.source_columns
        vocabulary_size = self._metadata.schema.get_vocabulary(column).size
        codes = np.arange(UNSEEN_CODE, vocabulary_size, dtype=np.int32)
        table = Table({column: CategoricalColumn(codes, vocabulary_size)}, len(codes))
        if isinstance(encoder, OrdinalEncoder):
            values = encoder.compute_values(table)
        else:
            output = feature - self._producers.index(encoder)
            values = encoder.encode_rows(table, CrossKeyBuilder(table))[output]
        order = np.argsort(values, kind="stable")
        return codes[order], values[order].astype(np.float64)

    def _find_right_categories(self, split: int) -> np.ndarray:
        """Return the codes that go right: by frequency for a set split, else by feature value."""
        codes, values = self._get_sorted_categories(int(self._trees.feature[split]))
        present_count, threshold = values.searchsorted(np.nan), self._trees.threshold[split]
        if np.isnan(threshold):
            category_set = self._trees.category_sets[self._set_indices[split]]
            goes_right = np.unpackbits(category_set, bitorder="little").astype(bool)
            bins = values[:present_count].astype(np.intp) + 1
            right_codes = codes[:present_count][goes_right.take(bins, mode="clip")]
        else:
            right_codes = codes[values.searchsorted(threshold) : present_count][::-1]
        if self.missing_right[split]:
            return np.append(right_codes, codes[present_count:])
        return right_codes

    def _format_categories(self, column: ColumnName, codes: np.ndarray) -> str:
        schema, max_count = self._metadata.schema, self._max_categories
        if len(codes) > _MAX_LISTED_CATEGORIES:
            max_count = min(max_count, _LISTED_HIGH_CARDINALITY_CATEGORIES)
        listed_codes = codes[
            : max_count + 2
        ]  # two may be the missing and unseen codes, listed last
        listed_codes = listed_codes[np.argsort(listed_codes <= MISSING_CODE, kind="stable")]
        listed = CategoricalColumn(listed_codes[:max_count], schema.get_vocabulary(column).size)
        labels = to_display_values(listed, schema[column]).tolist()
        if len(codes) > max_count:
            labels.append(f"{len(codes) - max_count:,} more")
        return "{" + ", ".join(labels) + "}"
