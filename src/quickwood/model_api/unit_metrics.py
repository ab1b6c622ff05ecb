"""Metrics as means of per-unit values, from which paired differences get their intervals.

A metric that is not a mean, such as AUC, is linearized: a unit's value is the metric plus the
unit's influence on it (its jackknife pseudo-value, to first order). With sample weights, the metric
is the weighted mean of the values.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from quickwood.metrics.classification import compute_group_aucs, compute_row_log_losses

ALL_TARGETS = "all targets"  # prefixes the name of a metric that is the mean over several targets


@dataclass(frozen=True)
class UnitMetrics:
    """One value of each metric per row, query or user. NaN excludes a unit from that metric."""

    unit: Literal["rows", "queries", "users"]
    row_indices: np.ndarray  # of each unit's first row in the evaluated table
    values: dict[str, np.ndarray]


def compute_classification_values(
    labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Return each row's "log_loss" and "auc", which is one-vs-rest for 2-D `probabilities`."""
    weights = np.ones(len(labels)) if weights is None else weights
    if probabilities.ndim == 1:
        aucs = _linearize_auc(labels > 0, probabilities, weights)
    else:
        classes = np.unique(labels).astype(np.intp)
        aucs = np.zeros(len(labels))
        for label in classes:
            aucs += _linearize_auc(labels == label, probabilities[:, label], weights) / len(classes)
    return {"log_loss": compute_row_log_losses(labels, probabilities), "auc": aucs}


def _linearize_auc(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the pseudo-values of the AUC, from DeLong's placement values."""
    if not (weights[is_positive].any() and weights[~is_positive].any()):
        return np.full(len(scores), np.nan)
    positive_fraction = np.average(is_positive, weights=weights)
    _, score_ranks = np.unique(scores, return_inverse=True)

    def compute_lower_fractions(mask: np.ndarray) -> np.ndarray:
        """Return the fraction of `mask` below each score, counting ties as half."""
        sums = np.bincount(score_ranks, weights * mask)
        return ((sums.cumsum() - sums / 2) / sums.sum())[score_ranks]

    placements = np.where(
        is_positive, compute_lower_fractions(~is_positive), 1 - compute_lower_fractions(is_positive)
    )
    auc = np.average(placements, weights=weights * is_positive)
    class_fractions = np.where(is_positive, positive_fraction, 1 - positive_fraction)
    return auc + (placements - auc) / class_fractions


def compute_regression_values(labels: np.ndarray, predictions: np.ndarray) -> dict[str, np.ndarray]:
    """Return each row's "rmse" and "absolute_error"."""
    errors = np.abs(labels - predictions).astype(np.float64)
    rmse = np.sqrt(np.square(errors).mean())
    return {"rmse": (rmse + np.square(errors) / (rmse or 1)) / 2, "absolute_error": errors}


def compute_ctr_values(
    labels: np.ndarray,
    probabilities: np.ndarray,
    user_codes: np.ndarray | None,
    weights: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Return each row's "log_loss", "auc", "user_auc" (the AUC of its user) and "calibration"."""
    values = compute_classification_values(labels, probabilities, weights)
    if user_codes is not None:
        aucs = compute_group_aucs(user_codes, user_codes.max() + 1, labels, probabilities, weights)
        values["user_auc"] = np.where(user_codes > 0, aucs[user_codes], np.nan)
    if (labels if weights is None else labels * weights).any():
        click_rate = np.average(labels, weights=weights)
        ratio = np.average(probabilities, weights=weights) / click_rate
        values["calibration"] = ratio + (probabilities - ratio * labels) / click_rate
    return values
