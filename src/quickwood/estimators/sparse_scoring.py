"""Prediction from sparse input for a model that needs it dense, in batches of bounded size."""

from collections.abc import Iterator

import numpy as np

from quickwood.boosting import Booster
from quickwood.core.execution import ExecutionContext
from quickwood.core.matrix import SparseMatrix
from quickwood.data import Schema
from quickwood.data.imported_input import densify_sparse_table
from quickwood.features import FeaturePipeline

_VALUES_PER_BATCH = 1 << 22


class SparseScorer:
    """Computes margins with `schema.sparse_fill_value` in place of absent entries."""

    def __init__(self, schema: Schema, pipeline: FeaturePipeline, booster: Booster) -> None:
        self._schema, self._pipeline, self._booster = schema, pipeline, booster
        self._used_columns = None
        if schema.is_numeric and booster.feature_count == schema.column_count:
            # The features are the columns, so only those that the trees test need expanding.
            self._used_columns = np.union1d(booster.trees.feature, [0])
            new_indices = self._used_columns.searchsorted(np.arange(booster.feature_count))
            self._booster = booster.renumber_features(new_indices, len(self._used_columns))

    def compute_margins(self, matrix: SparseMatrix, context: ExecutionContext) -> np.ndarray:
        """Return the margins of a canonical `matrix` that has the schema's columns."""
        return np.concatenate(list(self._iterate_margins(matrix.tocsr(), context)))

    def _iterate_margins(
        self, matrix: SparseMatrix, context: ExecutionContext
    ) -> Iterator[np.ndarray]:
        fill_value = self._schema.sparse_fill_value
        assert fill_value is not None
        if self._used_columns is not None:
            matrix = matrix[:, self._used_columns]
        batch_rows = _VALUES_PER_BATCH // matrix.shape[1] + 1
        for start in range(0, matrix.shape[0] or 1, batch_rows):
            rows = densify_sparse_table(matrix[start : start + batch_rows], fill_value)
            features = rows.matrix
            if self._used_columns is None:
                features = self._pipeline.transform(self._schema.convert_table(rows), context)
            yield self._booster.predict_raw(features, context)
