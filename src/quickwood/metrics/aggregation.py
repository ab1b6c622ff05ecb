"""Reductions that the metrics share."""

import numpy as np


def compute_weighted_mean(values: np.ndarray, weight: np.ndarray | None) -> float:
    """Return the mean over rows of `values`, of shape (row_count,) or (row_count, output_count).

    The outputs of a row are averaged first. With `weight=None`, all rows have equal weight.
    """
    if values.ndim > 1:
        values = values.mean(axis=1)
    if weight is None:
        return float(values.sum() / len(values))
    return float((values * weight).sum() / weight.sum())


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator / denominator`, with NaN where `denominator` is not positive."""
    quotient = np.full(len(numerator), np.nan)
    return np.divide(numerator, denominator, out=quotient, where=denominator > 0)
