"""The labels and the concordance index of a survival model, for `score` and `evaluate`."""

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data import ColumnLike, ColumnName, RawTable, TableLike, split_target
from quickwood.data.survival import read_signed_durations
from quickwood.estimators.table_model import TableModel
from quickwood.metrics.survival import RiskSets


def split_survival_target(
    model: TableModel,
    data: TableLike,
    y: ColumnLike | ColumnName,
    event: ColumnLike | ColumnName | None,
) -> tuple[RawTable, np.ndarray]:
    """Return the features and the signed durations. `event` defaults to the model's column."""
    features, durations = split_target(data, y)
    if event is None:
        event = model.event_column
        if event is None or event not in features:
            raise InputError(
                "a survival model is evaluated on durations and events: give event or --event"
                + ("" if event is None else f", as the rows have no column {event!r}")
            )
    if isinstance(event, str | int):
        features, event = split_target(features, event)
    return features, read_signed_durations(durations, event, str(model.survival_loss))


def compute_concordance(
    model: TableModel, target: np.ndarray, predictions: np.ndarray, weight: np.ndarray | None
) -> float:
    """Return the concordance index of the `predictions` of `model`."""
    return RiskSets(target, weight).compute_concordance(to_risks(model, predictions))


def to_risks(model: TableModel, predictions: np.ndarray) -> np.ndarray:
    """Return values that are higher for an earlier predicted event."""
    return predictions if model.survival_loss == "cox" else -predictions
