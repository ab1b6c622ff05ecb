"""A sample of the training rows, if encoding all of them would exceed `time_limit`."""

import warnings
from dataclasses import replace

import numpy as np

from quickwood.estimators.fit_context import FitContext
from quickwood.estimators.presets import plan_column_features
from quickwood.features import TrainingFeatures
from quickwood.jit.random import generate_permutation

_TIMED_ROW_COUNT = 20_000
_MIN_ROW_COUNT = 50_000
# Encoding cannot be interrupted. With its repetition for each booster and the final pruning, it
# takes about five times this fraction of the time.
_MAX_ENCODING_FRACTION = 0.07


def limit_row_count(fit_context: FitContext) -> FitContext:
    """Return `fit_context` with as many random training rows as can be encoded in time."""
    row_count, context = fit_context.train_set.row_count, fit_context.execution
    if fit_context.user_params.time_limit is None or row_count <= _MIN_ROW_COUNT:
        return fit_context
    sample = sample_rows(fit_context, _TIMED_ROW_COUNT)
    initial_seconds = context.get_remaining_seconds()
    plan = plan_column_features(sample, sample.user_params)
    if not (plan.crosses or plan.tag_columns or plan.content_columns):
        return fit_context
    TrainingFeatures(sample.train_set.table, plan, sample.build_centered_target(), context)
    remaining_seconds = context.get_remaining_seconds()
    seconds_per_row = (initial_seconds - remaining_seconds) / sample.train_set.row_count
    allowed_seconds = _MAX_ENCODING_FRACTION * remaining_seconds
    if seconds_per_row * row_count <= max(allowed_seconds, 0):
        return fit_context
    sample = sample_rows(fit_context, max(_TIMED_ROW_COUNT, allowed_seconds / seconds_per_row))
    warnings.warn(
        f"time_limit={fit_context.user_params.time_limit} is too short for {row_count:,} rows, so "
        f"training uses a random sample of {sample.train_set.row_count:,}",
        stacklevel=2,
    )
    return sample


def sample_rows(fit_context: FitContext, row_count: float) -> FitContext:
    """Return about `row_count` rows, with whole queries and a weighted row of every class."""
    train_set = fit_context.train_set
    units = np.arange(train_set.row_count)
    if train_set.group is not None:
        units = np.unique(train_set.group, return_inverse=True)[1]
    unit_count = int(units.max()) + 1
    ranks = generate_permutation(unit_count, fit_context.seed + 1)
    is_selected = ranks[units] < unit_count * row_count / train_set.row_count
    if fit_context.has_class_indices:
        rows = units if train_set.weight is None else np.flatnonzero(train_set.weight > 0)
        class_rows = np.full(fit_context.class_count, rows[0])
        class_rows[train_set.target[rows].astype(np.intp)] = rows
        is_selected[class_rows] = True
    return replace(fit_context, train_set=train_set.take_rows(np.flatnonzero(is_selected)))
