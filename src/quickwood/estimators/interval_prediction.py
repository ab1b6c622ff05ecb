"""Prediction intervals of a table model, for raw rows."""

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext
from quickwood.core.validation import finite_number, validate_parameter
from quickwood.data import TableLike, to_raw_table
from quickwood.estimators.interval_model import select_point_predictions
from quickwood.estimators.table_model import OffsetArgument, TableModel
from quickwood.features.pipeline import BATCH_ROWS

_COVERAGE = finite_number("between 0 and 1, such as 0.9", lambda value: 0 < value < 1)


def require_uncensored_target(model: TableModel) -> None:
    """Raise `InputError` for a survival model."""
    if model.survival_loss:
        raise InputError(
            f"loss={model.survival_loss!r} has no prediction intervals, because censored rows "
            "have no residuals"
        )


def predict_intervals(
    model: TableModel,
    data: TableLike,
    coverage: float,
    context: ExecutionContext,
    offset: OffsetArgument = None,
) -> np.ndarray:
    """Return shape (row_count, 2), or (row_count, target_count, 2) for several targets."""
    validate_parameter("coverage", coverage, _COVERAGE)
    require_uncensored_target(model)
    if model.intervals is None:
        raise InputError(
            "this model has no calibration rows for prediction intervals: call "
            "calibrate_intervals(X, y) with rows that did not train it, or train it again with "
            "eval_set or with the default preset and rounds"
        )
    raw_table = to_raw_table(data, keep_all_rows=True)
    offsets = model.read_offsets(raw_table, offset)
    table = model.schema.convert_table(raw_table, context)
    bounds = np.empty((table.row_count, model.target_count, 2))
    for index, matrix in enumerate(model.pipeline.transform_batches(table, context)):
        rows = slice(index * BATCH_ROWS, (index + 1) * BATCH_ROWS)
        predictions = model.apply_link(model.booster.predict_raw(matrix, context) + offsets[rows])
        predictions = select_point_predictions(predictions, model.target_count)
        bounds[rows] = model.intervals.predict_bounds(matrix, predictions, coverage, context)
    return bounds if model.target_names else bounds[:, 0]
