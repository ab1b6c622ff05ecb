"""Restriction of the new trees to the rows that their training rows represent.

If the new rows are of a few levels of a column, such as one store, an effect of those levels is
confounded with a global shift. Known levels without new rows then keep their predictions.
"""

from dataclasses import replace

import numpy as np

from quickwood.boosting import Booster
from quickwood.data import MISSING_CODE, CategoricalType, ColumnName, Schema, Table
from quickwood.estimators.auto.segments import exclude_rows
from quickwood.estimators.root_split import RootSplit
from quickwood.features import FeaturePipeline
from quickwood.features.transforms import OrdinalEncoder

_MAX_NEW_LEVEL_FRACTION = 0.5
# With fewer rows of known levels, no leaf can separate them from the new levels.
_MIN_KNOWN_LEVEL_ROWS = 20
# The rows are a selection of levels if they lack this fraction of the known levels, although by
# the Good-Turing estimate a further row would rarely have another level.
_MIN_ABSENT_LEVEL_FRACTION = 0.5
_MAX_SINGLETON_ROW_FRACTION = 0.02
_MAX_RESTRICTED_COLUMNS = 3  # each adds a level to every new tree


def create_new_level_indicators(schema: Schema, init_schema: Schema) -> list[OrdinalEncoder]:
    """Return, for each column that gained levels, a feature that is 0 for its earlier levels."""
    return [
        _create_level_indicator(name, np.zeros(known_level_count), f"{name} is new")
        for name, known_level_count in _get_vocabulary_sizes(init_schema).items()
        if schema.get_vocabulary(name).size > known_level_count
    ]


def restrict_to_represented_levels(
    pipeline: FeaturePipeline, booster: Booster, table: Table, init_schema: Schema
) -> tuple[FeaturePipeline, Booster]:
    """Return `pipeline` and `booster`, changed to predict 0 for unrepresented known levels.

    `table` holds the training rows of `booster`, and `init_schema` the known levels.
    """
    masks = {
        name: _find_represented_levels(table[name].codes, known_level_count)
        for name, known_level_count in _get_vocabulary_sizes(init_schema).items()
    }
    names = sorted(
        (name for name in masks if not masks[name].all()), key=lambda name: masks[name].mean()
    )
    for name in names[:_MAX_RESTRICTED_COLUMNS]:
        indicator = _create_level_indicator(name, masks[name], f"{name} is updated")
        feature_index = pipeline.encoder_offsets[0]
        pipeline = replace(pipeline, transforms=[*pipeline.transforms, indicator])
        trees = booster.trees
        trees = replace(trees, feature=trees.feature + (trees.feature >= feature_index))
        trees = exclude_rows(trees, RootSplit(feature_index, 0.5, selects_right=False))
        booster = replace(booster, trees=trees, feature_count=booster.feature_count + 1)
    return pipeline, booster


def _get_vocabulary_sizes(schema: Schema) -> dict[ColumnName, int]:
    """Return the number of codes of each categorical column that has a stored level."""
    return {
        name: column_type.vocabulary.size
        for name, column_type in schema.column_types.items()
        if isinstance(column_type, CategoricalType) and len(column_type.vocabulary.keys)
    }


def _find_represented_levels(codes: np.ndarray, known_level_count: int) -> np.ndarray:
    """Return the mask of the first `known_level_count` codes to which the new trees apply."""
    row_counts = np.bincount(codes[codes >= 0], minlength=known_level_count)[:known_level_count]
    is_present, known_row_count = row_counts > 0, row_counts.sum()
    if known_row_count < len(codes) * (1 - _MAX_NEW_LEVEL_FRACTION):
        return is_present & (known_row_count >= _MIN_KNOWN_LEVEL_ROWS)
    is_selection = 1 - is_present[
        MISSING_CODE + 1 :
    ].mean() >= _MIN_ABSENT_LEVEL_FRACTION and np.count_nonzero(
        row_counts == 1
    ) <= _MAX_SINGLETON_ROW_FRACTION * len(codes)
    return is_present if is_selection else np.ones(known_level_count, bool)


def _create_level_indicator(
    column: ColumnName, known_level_values: np.ndarray, label: str
) -> OrdinalEncoder:
    """Return a feature that is `known_level_values[code]`, and 1 for every other level."""
    return OrdinalEncoder(column, np.r_[1, known_level_values, 1].astype(np.float32), label)
