"""The fitted state of an estimator. Loading and prediction do not import scikit-learn."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from quickwood.boosting import Booster
from quickwood.core.errors import InputError
from quickwood.core.execution import SERIAL_CONTEXT, ExecutionContext
from quickwood.core.matrix import FeatureMatrix, is_sparse
from quickwood.data import (
    ColumnLike,
    ColumnName,
    LabelEncoder,
    NumericColumn,
    RawTable,
    Schema,
    Table,
    TableLike,
    to_raw_table,
)
from quickwood.estimators.argument_parsing import parse_offset
from quickwood.estimators.interval_model import IntervalModel
from quickwood.estimators.sparse_scoring import SparseScorer
from quickwood.features import FeaturePipeline
from quickwood.features.pipeline import BATCH_ROWS
from quickwood.model_api.profile import DataProfile
from quickwood.objectives import (
    LINKS,
    SURVIVAL_LOSSES,
    apply_link_in_blocks,
    compute_binary_probabilities,
)
from quickwood.serialization import register_record, require_valid

type OffsetArgument = ColumnLike | str | float | None


@register_record("table_model")
@dataclass(frozen=True, eq=False)
class TableModel:
    """The path from a raw row to a prediction: schema, feature pipeline and booster.

    Attributes
    ----------
    label_encoder : LabelEncoder or None
        The classes of a classifier.
    target_column, group_column : str or None
        The names of the target and of a ranker's query ids, if they had names.
    parameters : dict
        The estimator's constructor parameters.
    settings : dict
        The effective parameters, which the estimator exposes as `settings_`.
    offset_column : str or None, default=None
        The input column that is added to the margins, if `fit` was given its name.
    row_count : int or None, default=None
        The number of training rows; after continued training, the maximum over all fits. None in
        model format 1.
    profile : DataProfile or None, default=None
        The reference of `measure_drift`. None in model format 1.
    target_names : tuple, default=()
        If there are several targets, their names or else their indices. `label_encoder` then has
        the negative and the positive value of every label, and `target_column` is None.
    event_column : str or None, default=None
        The column of a survival model's event indicators, if `fit` was given its name.
    intervals : IntervalModel or None, default=None
        The calibration of `predict_interval`, if the model is a regressor that has one.
    """

    schema: Schema
    pipeline: FeaturePipeline
    booster: Booster
    label_encoder: LabelEncoder | None
    target_column: ColumnName | None
    group_column: ColumnName | None
    parameters: dict[str, Any]
    settings: dict[str, Any]
    offset_column: str | None = None
    row_count: int | None = None
    profile: DataProfile | None = None
    target_names: tuple[ColumnName, ...] = ()
    event_column: str | None = None
    intervals: IntervalModel | None = None

    @property
    def target_count(self) -> int:
        return len(self.target_names) or 1

    @property
    def survival_loss(self) -> str | None:
        """The loss of a survival model, "cox" or "aft". None for any other model."""
        loss = self.settings.get("loss")
        return loss if loss in SURVIVAL_LOSSES else None

    def validate_fields(self) -> None:
        """Verify that the parts of a loaded model are consistent."""
        source_columns = self.pipeline.source_columns
        require_valid(
            len(source_columns) == self.booster.feature_count,
            f"its features do not match its trees: the pipeline has {len(source_columns)}, "
            f"and the booster has {self.booster.feature_count}",
        )
        used_columns = {name for names in source_columns for name in names}
        unknown_columns = used_columns.difference(self.schema.names)
        require_valid(not unknown_columns, f"a feature uses an unknown column: {unknown_columns}")
        if self.schema.column_types:  # raises if a feature expects another column type
            self.pipeline.transform(self.schema.create_empty_table())
        require_valid(
            self.offset_column is None or self.booster.output_count == 1,
            f"offset_column={self.offset_column!r} needs a model with one output",
        )
        if self.intervals is not None:
            self.intervals.validate_shape(self.booster.feature_count, self.target_count)
        if self.survival_loss == "aft":
            scale = self.settings.get("aft_scale")
            require_valid(
                isinstance(scale, int | float) and scale > 0,
                f"aft_scale must be a number above 0, got {scale!r}",
            )
        if self.target_names:
            target_count = len(set(self.target_names))
            require_valid(
                target_count == len(self.target_names) == self.booster.output_count > 1,
                f"its targets do not match its trees: {target_count} distinct targets, "
                f"and {self.booster.output_count} outputs",
            )
            require_valid(
                self.label_encoder is None or len(self.label_encoder.classes) == 2,
                "a model of several labels must have 2 classes",
            )
        elif self.label_encoder is not None:
            class_count = len(self.label_encoder.classes)
            require_valid(
                len(self.booster.base_score) == (class_count if class_count > 2 else 1),
                f"its classes do not match its trees: {class_count} classes, "
                f"and {len(self.booster.base_score)} outputs",
            )

    def count_training_rows(self) -> int:
        """Return `row_count` or, if it is unknown, the number of rows in the first tree."""
        trees = self.booster.trees
        return self.row_count or int(trees.leaf_row_counts[: trees.leaf_offsets[:2][-1]].sum())

    def transform(
        self, data: TableLike, context: ExecutionContext = SERIAL_CONTEXT
    ) -> FeatureMatrix:
        """Return the booster's input matrix, whose columns are `pipeline.names`."""
        return self.pipeline.transform(self.schema.convert_table(data, context), context)

    def predict_raw(
        self,
        data: TableLike,
        context: ExecutionContext = SERIAL_CONTEXT,
        offset: OffsetArgument = None,
    ) -> np.ndarray:
        """Return the margins plus the offset, of shape (rows,) or (rows, outputs)."""
        if offset is None and self.offset_column is None:
            return self._compute_margins(data, context)
        raw_table = to_raw_table(data, keep_all_rows=True)
        offsets = self.read_offsets(raw_table, offset)
        return self._compute_margins(raw_table, context) + offsets

    def read_offsets(self, rows: RawTable, offset: OffsetArgument = None) -> np.ndarray:
        """Return `offset`, else the values of `offset_column`, else 0, in the margins' shape."""
        column, output_count = self.offset_column, self.booster.output_count
        if offset is None and column is not None and column not in rows:
            raise InputError(
                f"the model was fitted with offset={column!r}, but the rows have no such column: "
                "add it, or call predict with offset=0 for predictions without an offset"
            )
        shape = (rows.row_count, output_count) if output_count > 1 else (rows.row_count,)
        if offset is None:
            offset = 0.0 if column is None else column
        return parse_offset(offset, rows, shape)

    def convert_rows(self, data: TableLike, context: ExecutionContext = SERIAL_CONTEXT) -> Table:
        """Return the typed columns of `schema`, followed by `offset_column` if there is one."""
        if self.offset_column is None:
            return self.schema.convert_table(data, context)
        raw_table = to_raw_table(data, keep_all_rows=True)
        offsets = NumericColumn(self.read_offsets(raw_table))
        return self.schema.convert_table(raw_table, context).with_column(
            self.offset_column, offsets
        )

    def predict_table(self, table: Table, context: ExecutionContext) -> np.ndarray:
        """Return the margins of the result of `convert_rows`."""
        matrices = self.pipeline.transform_batches(table, context)
        margins = np.concatenate([self.booster.predict_raw(matrix, context) for matrix in matrices])
        return margins if self.offset_column is None else margins + table[self.offset_column].values

    @cached_property
    def _sparse_scorer(self) -> SparseScorer:
        return SparseScorer(self.schema, self.pipeline, self.booster)

    def _compute_margins(self, data: TableLike, context: ExecutionContext) -> np.ndarray:
        booster, pipeline = self.booster, self.pipeline
        is_passthrough = len(pipeline.numeric_columns) == booster.feature_count
        if is_passthrough and self.schema.is_compatible_array(data):
            # Fast path without conversion, which matters for single rows and integer arrays.
            return booster.predict_raw(data, context)
        if self.schema.sparse_fill_value is not None:
            column_count = self.schema.column_count
            data = to_raw_table(data, keep_all_rows=True).with_column_count(column_count)
            if is_sparse(data.matrix) and len(data.names) == column_count:
                return self._sparse_scorer.compute_margins(data.matrix, context)
        table = self.schema.convert_table(data, context)
        if table.row_count <= BATCH_ROWS or is_passthrough:
            return booster.predict_raw(pipeline.transform(table, context), context)
        matrices = pipeline.transform_batches(table, context)
        return np.concatenate([booster.predict_raw(matrix, context) for matrix in matrices])

    def predict(
        self,
        data: TableLike,
        context: ExecutionContext = SERIAL_CONTEXT,
        offset: OffsetArgument = None,
    ) -> np.ndarray:
        """Return predicted values, or for a classifier probabilities of shape (rows, classes)."""
        margins = self.predict_raw(data, context, offset)
        if self.booster.link == "identity" and self.label_encoder is None:
            return margins
        return apply_link_in_blocks(self.apply_link, margins, context)

    def staged_predict_raw(
        self, data: TableLike, context: ExecutionContext = SERIAL_CONTEXT
    ) -> Iterator[np.ndarray]:
        """Yield the margins after each round, including those of `offset_column`."""
        if self.offset_column is None:
            return self._iterate_margins(data, context)
        raw_table = to_raw_table(data, keep_all_rows=True)
        offsets = self.read_offsets(raw_table)
        return (margins + offsets for margins in self._iterate_margins(raw_table, context))

    def _iterate_margins(self, data: TableLike, context: ExecutionContext) -> Iterator[np.ndarray]:
        booster, method = self.booster, self.settings.get("boosting")
        stages = booster.staged_predict_raw(self.transform(data, context), context)
        if method not in ("forest", "adaboost") or booster.estimator_weights is not None:
            return stages
        # Leaf values are stored divided by the total weight of all trees, but each stage is the
        # weighted mean of only the trees so far.
        if method == "adaboost":  # a tree's weight is proportional to the magnitude of its values
            first_leaf_values = booster.trees.values[booster.trees.leaf_offsets[:-1]]
            tree_weights = np.abs(first_leaf_values).max(axis=1)
        else:
            tree_weights = np.ones(booster.round_count)
        scales = tree_weights.sum() / np.cumsum(tree_weights)
        base_score = booster.base_score
        return (
            base_score + (margins - base_score) * scale
            for margins, scale in zip(stages, scales, strict=True)
        )

    def apply_link(self, margins: np.ndarray) -> np.ndarray:
        """Convert margins to predictions. A binary classifier gets a column for each class."""
        if self.label_encoder is None or margins.ndim == 2:
            return LINKS[self.booster.link](margins)
        return compute_binary_probabilities(self.booster.link, margins)

    def decode_predictions(self, predictions: np.ndarray) -> np.ndarray:
        """Convert a classifier's probabilities to labels; return other predictions unchanged."""
        if self.label_encoder is None:
            return predictions
        if self.target_names:
            return self.label_encoder.classes[(predictions > 0.5).astype(np.intp)]
        return self.label_encoder.classes[predictions.argmax(axis=1)]

    def compute_importances(self) -> np.ndarray:
        """Return each input column's fraction of the total split gain.

        The gain of a derived feature is divided evenly among its source columns.
        """
        gain_by_column = dict.fromkeys(self.schema.names, 0.0)
        feature_gains = self.booster.compute_feature_gains()
        for gain, columns in zip(feature_gains, self.pipeline.source_columns, strict=True):
            for name in columns:
                gain_by_column[name] += gain / len(columns)
        gains = np.array(list(gain_by_column.values()))
        return gains / (gains.sum() or 1)


def select_middle_quantile(predictions: np.ndarray) -> np.ndarray:
    """Return a regressor's point predictions: the middle column, if there are several quantiles."""
    return predictions if predictions.ndim == 1 else predictions[:, predictions.shape[1] // 2]
