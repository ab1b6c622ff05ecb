"""Regression metrics.

`target` and `weight` have shape (row_count,). `prediction` has shape (row_count,), or
(row_count, output_count) for several quantiles, whose metrics are averaged. So are those of
several targets, for which `target` has that shape too.
"""

import numpy as np

from quickwood.metrics.aggregation import compute_weighted_mean


def _compute_residuals(target: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    """Return `target - prediction` with the shape of `prediction`."""
    return (target.T - prediction.T).T


def compute_squared_error(
    target: np.ndarray, prediction: np.ndarray, weight: np.ndarray | None = None
) -> float:
    """Return the mean squared error."""
    return compute_weighted_mean(np.square(_compute_residuals(target, prediction)), weight)


def compute_rmse(
    target: np.ndarray, prediction: np.ndarray, weight: np.ndarray | None = None
) -> float:
    """Return the root mean squared error, or its mean over several targets."""
    if target.ndim > 1:
        return float(np.sqrt(np.average(np.square(target - prediction), 0, weight)).mean())
    return compute_squared_error(target, prediction, weight) ** 0.5


def compute_absolute_error(
    target: np.ndarray, prediction: np.ndarray, weight: np.ndarray | None = None
) -> float:
    """Return the mean absolute error."""
    return compute_weighted_mean(np.abs(_compute_residuals(target, prediction)), weight)


def compute_pinball_loss(
    target: np.ndarray,
    prediction: np.ndarray,
    weight: np.ndarray | None,
    levels: np.ndarray | float,
) -> float:
    """Return the mean pinball loss. `levels` holds the quantile level of each output."""
    residuals = _compute_residuals(target, prediction)
    return compute_weighted_mean(np.maximum(residuals * levels, residuals * (levels - 1)), weight)


def compute_huber_loss(
    target: np.ndarray, prediction: np.ndarray, weight: np.ndarray | None, delta: np.ndarray | float
) -> float:
    """Return the mean Huber loss: quadratic up to an error of `delta`, and linear above it."""
    errors = np.abs(target - prediction)
    clipped_errors = np.minimum(errors, delta)
    return compute_weighted_mean(clipped_errors * (errors - clipped_errors / 2), weight)


def compute_tweedie_deviance(
    target: np.ndarray, prediction: np.ndarray, weight: np.ndarray | None, power: np.ndarray | float
) -> float:
    """Return the mean Tweedie deviance: Poisson for `power=1` and gamma for `power=2`."""
    ratio = target / prediction
    if power == 1:
        half_deviance = target * np.log(np.where(ratio > 0, ratio, 1)) - target + prediction
    elif power == 2:
        half_deviance = ratio - 1 - np.log(ratio)
    else:
        half_deviance = (
            ratio ** (2 - power) / ((1 - power) * (2 - power))
            - ratio / (1 - power)
            + 1 / (2 - power)
        )
        half_deviance *= prediction ** (2 - power)
    return 2 * compute_weighted_mean(half_deviance, weight)
