"""`CalibrationRows` from training rows that a booster is trained without."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quickwood.binning.sample import select_sample_rows
from quickwood.boosting import Booster, BoostingParams, train_booster
from quickwood.core.matrix import take_columns, take_rows
from quickwood.core.remote_matrix import materialize_matrix
from quickwood.estimators.conformal import (
    MAX_CALIBRATION_ROWS,
    CalibrationRows,
    create_contiguous_blocks,
)
from quickwood.estimators.fit_context import FitContext
from quickwood.features import TrainingFeatures

_SUFFICIENT_ROW_COUNT = 1000


def predict_holdouts(
    fit_context: FitContext,
    features: TrainingFeatures,
    params: BoostingParams,
    masks: Sequence[np.ndarray],
    init_booster: Booster | None = None,
) -> np.ndarray:
    """Train `params` without each of the first `masks`, until they hold enough rows.

    Return the margins of those rows, concatenated. This is a collective call.
    """
    context = fit_context.execution
    params = replace(params, early_stopping_rounds=None, stop_loss=None)
    margins = []
    for mask in masks:
        dataset = fit_context.train_set.to_dataset(
            features.build_matrix(fit_context.seed, mask, context)
        )
        matrix = materialize_matrix(take_rows(dataset.matrix, np.flatnonzero(mask)))
        dataset = dataset.take_rows(np.flatnonzero(~mask))
        booster = train_booster(params, dataset, context=context, init_booster=init_booster)
        margins.append(booster.predict_raw(matrix, context))
        if sum(map(len, margins)) >= _SUFFICIENT_ROW_COUNT:
            break
    return np.concatenate(margins)


def sample_holdout_rows(
    masks: Sequence[np.ndarray], margins: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices and the margins of a sample of the first `masks`' `margins`."""
    sample = select_sample_rows(len(margins), MAX_CALIBRATION_ROWS)
    return np.concatenate([np.flatnonzero(mask) for mask in masks])[sample], margins[sample]


def collect_holdout_rows(
    fit_context: FitContext,
    features: TrainingFeatures,
    masks: Sequence[np.ndarray],
    margins: np.ndarray,
    link: str,
    feature_indices: np.ndarray,
) -> CalibrationRows:
    """Return a sample of the rows of `masks`, with the features `feature_indices`.

    `margins` are those of the first masks, concatenated. This is a collective call.
    """
    rows, margins = sample_holdout_rows(masks, margins)
    parts = []
    for mask in masks:
        if len(selected_rows := rows[mask[rows]]):
            matrix = features.build_matrix(fit_context.seed, mask, fit_context.execution)
            matrix = materialize_matrix(take_rows(matrix, selected_rows))
            parts.append(take_columns(matrix, feature_indices))
    columns = [np.concatenate(column_parts) for column_parts in zip(*parts, strict=True)]
    blocks = np.arange(len(rows))
    if features.entity_indices is not None:
        blocks = features.entity_indices[rows]
    elif features.timestamps is not None:
        order = np.argsort(features.timestamps[rows], kind="stable")
        blocks[order] = create_contiguous_blocks(len(rows))
    dataset = fit_context.train_set.to_dataset(None).take_labels(rows)
    is_forecast = features.timestamps is not None
    return CalibrationRows(replace(dataset, matrix=columns), margins, link, blocks, is_forecast)
