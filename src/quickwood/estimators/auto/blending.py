"""Blending weights for the trials. They need not sum to 1, which calibrates the margins."""

import numpy as np
from scipy.optimize import minimize

from quickwood.estimators.auto.holdout_scorer import HoldoutScorer
from quickwood.estimators.auto.trials import Trial

# The Gaussian prior is centered on equal weights that sum to 1.
# Divided by the square root of the number of trials. On real tables, 0.5 to 1.2 score the same.
_WEIGHT_PRIOR_STD = 0.5
_SUM_PRIOR_STD = 0.1
# The finite-difference step is large enough to smooth a loss with kinks, such as absolute error.
_OPTIMIZER_OPTIONS = {"eps": 1e-3, "maxiter": 25, "ftol": 1e-4}
_MIN_RELATIVE_WEIGHT = 0.3  # of the mean weight; less does not justify training the booster
_SELECTION_BIAS_NATS = 3.0  # the expected chance gain from early stopping and blending 3 trials
_MIN_GAIN_NATS = 0.1


def fit_blend_weights(scorer: HoldoutScorer, trials: list[Trial], max_count: int) -> np.ndarray:
    """Return the maximum a posteriori weight of each trial's margins minus the base score.

    If weights can be fitted, only the largest `max_count` are not 0.
    """
    trial_count = len(trials)
    weights = np.full(trial_count, 1 / trial_count)
    if not scorer.can_calibrate:
        return weights
    centered_margins = np.stack([trial.margins - scorer.base_score for trial in trials])

    def compute_blend_nll(weights: np.ndarray) -> float:
        margins = scorer.base_score + np.einsum("i,i...", weights, centered_margins)
        return scorer.compute_total_nll(margins)

    initial_nll = compute_blend_nll(weights)

    def compute_negative_log_posterior(weights: np.ndarray) -> float:
        penalty = trial_count * np.square((weights - weights.mean()) / _WEIGHT_PRIOR_STD).sum()
        penalty += ((weights.sum() - 1) / _SUM_PRIOR_STD) ** 2
        return compute_blend_nll(weights) - initial_nll + penalty / 2

    if not np.isfinite(initial_nll):
        return weights
    result = minimize(
        compute_negative_log_posterior,
        weights,
        method="SLSQP",
        bounds=[(0, 2)] * trial_count,
        options=_OPTIMIZER_OPTIONS,
    )
    if result.fun < 0 and result.x.round(3).any():
        weights = result.x.round(3)
    # The optimizer can fail if some trials are nearly exact, as the others' NLL is then huge.
    weights = min([weights, *np.eye(trial_count)], key=compute_negative_log_posterior)
    pruned_weights = weights * (weights >= _MIN_RELATIVE_WEIGHT * weights.mean())
    pruned_weights[np.argsort(-weights, kind="stable")[max_count:]] = 0
    weights = pruned_weights * weights.sum() / pruned_weights.sum()

    # Shrink toward the constant model unless the gain clearly exceeds the selection bias.
    constant_nll = scorer.compute_total_nll(scorer.base_score + np.zeros_like(centered_margins[0]))
    gain = max(constant_nll - compute_blend_nll(weights), _MIN_GAIN_NATS)
    selection_bias = _SELECTION_BIAS_NATS * max(1, trial_count / 3) ** 0.5
    return weights / (1 + (selection_bias / gain) ** 2)


def apportion_copies(weights: np.ndarray, copy_count: int) -> list[int]:
    """Return the index in `weights` of each further copy, by Sainte-Laguë apportionment."""
    counts, indices = np.ones(len(weights)), []
    for _ in range(copy_count):
        indices.append(int(np.argmax(weights / (counts + 0.5))))
        counts[indices[-1]] += 1
    return indices
