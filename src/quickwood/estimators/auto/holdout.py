"""Selection of the training rows that are held out to score the trials."""

import math
from dataclasses import replace

import numpy as np

from quickwood.estimators.auto.budget import compute_search_fraction
from quickwood.estimators.fit_context import FitContext, LabeledTable
from quickwood.jit.random import generate_permutation
from quickwood.metrics.survival import get_event_mask

# A fold of fewer than 6 rows cannot rank trials.
_MIN_ROW_COUNT = 30
_FOLD_COUNT = 5
# At an effort of 1. Each fold costs a booster in every trial.
_MAX_USED_FOLDS = 3
_LARGE_FOLD_ROWS = 40_000  # larger tables get more folds of about this size, and use one
# The standard error of a held-out mean squared error is then under 3% for normal errors.
_TARGET_HOLDOUT_ROWS = 3000
# For a rare binary target, the kurtosis is about the number of rows per positive.
_TARGET_HOLDOUT_POSITIVES = 150
_NO_FOLD = -1


def create_random_holdouts(fit_context: FitContext, kurtosis: float) -> list[np.ndarray]:
    """Return disjoint boolean holdout masks, or an empty list below `_MIN_ROW_COUNT` rows.

    A smaller table, a higher target `kurtosis` (fewer positives) or a higher effort gets
    more masks.
    """
    train_set = fit_context.train_set
    row_count = train_set.row_count
    if row_count < _MIN_ROW_COUNT:
        return []
    fold_count = max(_FOLD_COUNT, row_count // _LARGE_FOLD_ROWS)
    if fit_context.is_survival:  # stratified by censoring
        train_set = replace(train_set, target=get_event_mask(train_set.target))
    is_stratified = fit_context.has_class_indices or fit_context.is_survival
    row_folds = _assign_folds(train_set, fold_count, is_stratified, fit_context.seed)
    if fold_count > _FOLD_COUNT:
        used_fold_count = 1
    else:
        holdout_row_count = max(_TARGET_HOLDOUT_ROWS, _TARGET_HOLDOUT_POSITIVES * kurtosis)
        effort_factor = math.sqrt(max(1, fit_context.effort))
        holdout_row_count *= effort_factor * compute_search_fraction(fit_context)
        used_fold_count = min(
            _FOLD_COUNT,
            int(_MAX_USED_FOLDS * effort_factor),
            math.ceil(holdout_row_count * fold_count / row_count),
        )
    masks = _drop_degenerate_masks([row_folds == fold for fold in range(used_fold_count)])
    return [mask for mask in masks if has_enough_events(fit_context, mask)]


def create_group_holdouts(fit_context: FitContext, group_indices: np.ndarray) -> list[np.ndarray]:
    """Return disjoint holdout masks of whole groups; an empty list below `_MIN_ROW_COUNT` rows.

    `group_indices` numbers the groups from 0. A lower group count gives more masks.
    """
    train_set = fit_context.train_set
    if train_set.row_count < _MIN_ROW_COUNT:
        return []
    group_sizes = np.bincount(group_indices)
    group_count = len(group_sizes)
    order = generate_permutation(group_count, fit_context.seed)
    if fit_context.has_class_indices:  # sorting by the mean class index stratifies the folds
        target_means = np.bincount(group_indices, train_set.target) / group_sizes
        order = order[np.argsort(target_means[order], kind="stable")]
    group_folds = np.empty(group_count, np.int64)
    group_folds[order] = np.arange(group_count) % _FOLD_COUNT
    used_fold_count = math.ceil(_TARGET_HOLDOUT_ROWS * _FOLD_COUNT / group_count)
    if train_set.row_count > _FOLD_COUNT * _LARGE_FOLD_ROWS:
        used_fold_count = 1
    masks = [
        group_folds[group_indices] == fold for fold in range(min(used_fold_count, _MAX_USED_FOLDS))
    ]
    if fit_context.has_class_indices:  # every class must have a row in the training part
        class_codes = train_set.target.astype(np.intp)
        for mask in masks:
            mask &= np.bincount(class_codes, ~mask)[class_codes] > 0
    return [mask for mask in _drop_degenerate_masks(masks) if has_enough_events(fit_context, mask)]


def has_enough_events(fit_context: FitContext, mask: np.ndarray, min_count: int = 1) -> bool:
    """Return False if a survival target has fewer than `min_count` events on a side of `mask`."""
    if not fit_context.is_survival:
        return True
    event_counts = np.bincount(mask[get_event_mask(fit_context.train_set.target)], minlength=2)
    return bool(event_counts.min() >= min_count)


def create_temporal_holdouts(timestamps: np.ndarray) -> list[np.ndarray]:
    """Return one mask of the latest rows, or no mask if tied timestamps leave it empty."""
    holdout_row_count = min(len(timestamps) // _FOLD_COUNT, 2 * _LARGE_FOLD_ROWS)
    cutoff_index = -holdout_row_count - 1
    cutoff = np.partition(timestamps, cutoff_index)[cutoff_index]
    return _drop_degenerate_masks([timestamps > cutoff])


def _assign_folds(
    train_set: LabeledTable, fold_count: int, is_stratified: bool, seed: int
) -> np.ndarray:
    """Return each row's fold index. All rows of a query are in the same fold."""
    if train_set.group is not None:
        query_indices = np.unique(train_set.group, return_inverse=True)[1]
        query_count = int(query_indices.max()) + 1
        return generate_permutation(query_count, seed)[query_indices] % fold_count
    order = generate_permutation(train_set.row_count, seed)
    if is_stratified:
        order = order[np.argsort(train_set.target[order], kind="stable")]
    row_folds = np.empty(train_set.row_count, np.int64)
    row_folds[order] = np.arange(train_set.row_count) % fold_count
    if is_stratified:  # the only row of a class must stay in the training part
        class_codes = train_set.target.astype(np.intp)
        row_folds[np.bincount(class_codes)[class_codes] == 1] = _NO_FOLD
    return row_folds


def _drop_degenerate_masks(masks: list[np.ndarray]) -> list[np.ndarray]:
    """Drop the masks that select no row or every row."""
    return [mask for mask in masks if mask.any() and not mask.all()]
