"""The margins of `init_model` on the new training rows, without leaking those rows' labels.

If a row also trained `init_model`, its stored target encodings include its own label. Its margin
is then too accurate, and trees fitted to the residuals would undo part of the model. A model
stores nothing that identifies its rows, so the overlap is estimated from the encodings, and each
row's own contribution is subtracted, which gives leave-one-out encodings.
"""

from dataclasses import replace

import numpy as np

from quickwood.core.execution import SERIAL_CONTEXT
from quickwood.core.ragged import compute_row_indices
from quickwood.data import Table
from quickwood.estimators.fit_context import FitContext
from quickwood.estimators.table_model import TableModel, select_middle_quantile
from quickwood.features import CenteredTarget
from quickwood.features.content_encoding import ContentEncoder
from quickwood.features.crosses import CrossKeyBuilder
from quickwood.features.group_statistics import GroupStatistics
from quickwood.features.key_index import KeyIndex
from quickwood.features.pipeline import BATCH_ROWS, ServingEncoder, densify_columns
from quickwood.features.target import clip_outliers, compress_targets
from quickwood.features.target_encoding import TargetEncoder, aggregate_tags
from quickwood.features.transforms import drop_added_tags

# Leakage is negligible for a key whose row count exceeds the larger of these limits.
_MAX_LEAKING_ROWS = 100
_MAX_LEAKING_ROWS_PER_KURTOSIS = 20
# A smaller estimate can come from the coarse grid of smoothing values alone.
_MIN_OVERLAP = 1 / 3
_MIN_OVERLAP_Z_SCORE = 2.0


def compute_initial_margins(
    fit_context: FitContext, init_model: TableModel
) -> tuple[np.ndarray, bool]:
    """Return the training rows' margins without their offset, and whether a leak was corrected.

    This is a collective call.
    """
    encoders, table = init_model.pipeline.target_encoders, fit_context.train_set.table
    blocks: dict[int, np.ndarray] = {}

    def correct_encoders(target: CenteredTarget, is_residual: bool) -> bool:
        def correct_encoder(index: int) -> np.ndarray | None:
            encoder = encoders[index]
            numeric_columns = init_model.pipeline.numeric_columns
            inputs = densify_columns(table, numeric_columns, encoder.source_columns)
            return _encode_without_own_target(encoder, inputs, target)

        indices = [index for index, item in enumerate(encoders) if item.is_residual == is_residual]
        results = zip(
            indices, fit_context.execution.map_workers(correct_encoder, indices), strict=True
        )
        corrected_blocks = {index: block for index, block in results if block is not None}
        blocks.update(corrected_blocks)
        return bool(corrected_blocks)

    if encoders:
        correct_encoders(fit_context.build_centered_target(), is_residual=False)
    margins = _predict_margins(fit_context, init_model, blocks)
    if any(encoder.is_residual for encoder in encoders) and correct_encoders(
        build_residual_target(fit_context, init_model, margins), is_residual=True
    ):
        margins = _predict_margins(fit_context, init_model, blocks)
    return margins, bool(blocks)


def build_residual_target(
    fit_context: FitContext, init_model: TableModel, margins: np.ndarray
) -> CenteredTarget:
    """Return the target minus the predictions at `margins`, in the form that encoders average.

    The mean is not subtracted, so that a level without new rows is encoded as having no residual.
    """
    train_set, class_count = fit_context.train_set, fit_context.class_count
    target = fit_context.build_centered_target()
    offset = 0 if train_set.offset is None else train_set.offset
    predictions = init_model.apply_link(margins + offset)
    if fit_context.is_survival:
        labels = train_set.to_dataset(None).labels
        residuals = fit_context.compute_survival_residuals(labels, margins + offset)[:, None]
    elif fit_context.target_count > 1:
        residuals = train_set.target - predictions
        if class_count:
            residuals = compress_targets(residuals, None)
        else:
            residuals = compress_targets(clip_outliers(residuals), fit_context.clipped_target)
    elif class_count:
        class_values = CenteredTarget.from_target(np.arange(class_count), class_count).values
        residuals = class_values[train_set.target.astype(np.intp)] - predictions @ class_values
    else:
        residuals = clip_outliers(train_set.target - select_middle_quantile(predictions))[:, None]
    return replace(target, values=residuals.astype(np.float32))


def _predict_margins(
    fit_context: FitContext, model: TableModel, blocks: dict[int, np.ndarray]
) -> np.ndarray:
    """Predict the training rows, with `blocks[i]` as the features of target encoder `i`."""
    pipeline, table, context = model.pipeline, fit_context.train_set.table, fit_context.execution
    batch_context = SERIAL_CONTEXT.with_device(context.device)

    def predict_batch(start: int) -> np.ndarray:
        rows = slice(start, start + BATCH_ROWS)
        batch = table.take_rows(rows)
        columns = pipeline.compute_derived_columns(batch)
        for index, block in blocks.items():
            first_column = pipeline.encoder_offsets[index] - len(pipeline.numeric_columns)
            columns[first_column : first_column + len(block)] = block[:, rows]
        return model.booster.predict_raw(pipeline.assemble_matrix(batch, columns), batch_context)

    return np.concatenate(context.map_workers(predict_batch, range(0, table.row_count, BATCH_ROWS)))


def _encode_without_own_target(
    encoder: ServingEncoder, table: Table, target: CenteredTarget
) -> np.ndarray | None:
    """Return the leave-one-out features of `table`, or None if `encoder` does not leak `target`."""
    if isinstance(encoder, ContentEncoder):
        return encoder.encode_without_overlap(table, target)
    if isinstance(encoder, TargetEncoder):
        keys = CrossKeyBuilder(table).compute_keys(encoder.cross)
        return _subtract_own_target(keys, encoder.look_up_keys(keys), target)
    tags = drop_added_tags(table[encoder.column], encoder.vocabulary_size)
    keys = tags.codes.astype(np.int64)
    entry_target = target.take_rows(compute_row_indices(tags.offsets))
    values = _subtract_own_target(keys, encoder.look_up_keys(keys), entry_target)
    return None if values is None else aggregate_tags(values, tags.offsets)


def _subtract_own_target(
    keys: np.ndarray, values: np.ndarray, target: CenteredTarget
) -> np.ndarray | None:
    """Return leave-one-out encodings by subtracting each row's `target` from `values` in place.

    `values` holds the stored lifts and count of each of `keys`. Return None if there is no leak.
    """
    if len(values) == target.values.shape[1]:  # a column of few categories stores no counts
        return None
    max_count = max(_MAX_LEAKING_ROWS, _MAX_LEAKING_ROWS_PER_KURTOSIS * target.kurtosis)
    rows = np.flatnonzero((values[-1] > 0) & (values[-1] < max_count))
    if not len(rows):
        return None
    index = KeyIndex(keys)
    smoothing = GroupStatistics(index.key_indices, len(index.keys), target).smoothing
    lifts, counts = values[:-1, rows].astype(np.float64), values[-1, rows]
    own_values, weight = target.values[rows].T, target.weight[rows]

    # The lift is calibrated on other rows, so (target - lift) * lift has a mean of 0 there. On
    # the rows that it was computed from, the mean is smoothing * lift**2 / count.
    excess = weight * ((own_values - lifts) * lifts).sum(axis=0) / counts
    full_overlap_excess = (smoothing * np.square(lifts).sum(axis=0) / np.square(counts)).sum()
    noise = _MIN_OVERLAP_Z_SCORE * np.linalg.norm(excess)
    if excess.sum() <= max(noise, _MIN_OVERLAP * full_overlap_excess):
        return None
    overlap = min(excess.sum() / full_overlap_excess, 1.0)
    other_counts = counts - overlap
    other_sums = lifts * (counts + smoothing) - overlap * weight * own_values
    values[:-1, rows] = other_sums / (other_counts + smoothing) * (other_counts > 0)
    values[-1, rows] = np.round(other_counts)
    return values
