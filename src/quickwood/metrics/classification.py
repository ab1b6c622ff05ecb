"""Log loss, error rate and AUC.

`target` holds class indices, or probabilities for two classes. `prediction` is the probability of
class 1 with shape (row_count,), or of every class with shape (row_count, class_count). For several
labels, both have shape (row_count, label_count), and a metric is the mean over the labels.
"""

import numpy as np

from quickwood.metrics.aggregation import compute_weighted_mean, divide_or_nan

MIN_PROBABILITY = 1e-15  # keeps the logarithm finite


def _compute_clipped_log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, MIN_PROBABILITY))


def compute_row_log_losses(target: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    """Return the negative log-likelihood of each row, in the shape of `target`."""
    if prediction.ndim > target.ndim:
        classes = target.astype(np.intp, copy=False)
        return -_compute_clipped_log(prediction[np.arange(len(target)), classes])
    log_positive = _compute_clipped_log(prediction)
    log_negative = _compute_clipped_log(1 - prediction)
    return target * (log_negative - log_positive) - log_negative


def compute_log_loss(
    target: np.ndarray, prediction: np.ndarray, weight: np.ndarray | None = None
) -> float:
    """Return the weighted mean negative log-likelihood."""
    return compute_weighted_mean(compute_row_log_losses(target, prediction), weight)


def compute_error_rate(
    target: np.ndarray, prediction: np.ndarray, weight: np.ndarray | None = None
) -> float:
    """Return the weighted fraction of rows whose most probable class is not `target`."""
    is_multiclass = prediction.ndim > target.ndim
    predicted_classes = prediction.argmax(axis=1) if is_multiclass else prediction > 0.5
    return compute_weighted_mean(target != predicted_classes, weight)


def compute_group_aucs(
    groups: np.ndarray,
    group_count: int,
    target: np.ndarray,
    scores: np.ndarray,
    weight: np.ndarray | None = None,
) -> np.ndarray:
    """Return the ROC AUC of each group, or NaN for a group with a single class.

    `groups` holds each row's group index, below `group_count`. A tied pair counts as 0.5.
    """
    order = np.lexsort((scores, groups)) if group_count > 1 else np.argsort(scores)
    groups, scores, target = groups[order], scores[order], target[order]
    row_weights = 1.0 if weight is None else weight[order]

    # A run is a sequence of rows with the same group and score.
    is_run_start = np.ones(len(order), bool)
    is_run_start[1:] = (groups[1:] != groups[:-1]) | (scores[1:] != scores[:-1])
    run_indices = np.cumsum(is_run_start) - 1
    run_groups = groups[is_run_start]
    run_positives = np.bincount(run_indices, target * row_weights)
    run_negatives = np.bincount(run_indices, (1 - target) * row_weights)

    group_positives = np.bincount(run_groups, run_positives, group_count)
    group_negatives = np.bincount(run_groups, run_negatives, group_count)
    earlier_group_negatives = (np.cumsum(group_negatives) - group_negatives)[run_groups]
    lower_negatives = np.cumsum(run_negatives) - run_negatives / 2 - earlier_group_negatives
    concordant_pairs = np.bincount(run_groups, run_positives * lower_negatives, group_count)
    return divide_or_nan(concordant_pairs, group_positives * group_negatives)


def compute_auc(
    target: np.ndarray, prediction: np.ndarray, weight: np.ndarray | None = None
) -> float:
    """Return the ROC AUC, or NaN if `target` has a single class.

    For more than two classes, return the mean one-vs-rest AUC of the classes in `target`.
    For several labels, return the mean AUC of those that have both classes.
    """
    if target.ndim > 1:
        columns = zip(target.T, prediction.T, strict=True)
        label_aucs = np.array([compute_auc(labels, scores, weight) for labels, scores in columns])
        return np.nan if np.isnan(label_aucs).all() else float(np.nanmean(label_aucs))
    if prediction.ndim > 1:
        classes = np.unique(target).astype(np.intp)
        aucs = [compute_auc(target == label, prediction[:, label], weight) for label in classes]
        return float(np.mean(aucs))
    groups = np.zeros(len(target), np.intp)
    return float(compute_group_aucs(groups, 1, target, prediction, weight)[0])
