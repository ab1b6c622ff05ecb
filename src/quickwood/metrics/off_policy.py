"""Off-policy estimators of a policy's mean reward, from logged propensities.

They are self-normalized inverse propensity scoring (Swaminathan and Joachims, 2015) and the doubly
robust estimator (Dudik, Langford and Li, 2011).
"""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from quickwood.metrics.intervals import Interval, compute_mean_interval

_SUPPORT_CONFIDENCE = 0.999
# At 95%, the shift of a studentized mean's Edgeworth quantile, over that of Wilson's interval.
_EDGEWORTH_FACTOR = 0.75


class PolicyRows(NamedTuple):
    """For each logged impression, its reward and what the evaluated policy would have done."""

    rewards: np.ndarray  # may be NaN where `weights` is 0
    weights: np.ndarray  # the policy's probability of the logged item, over the logged propensity
    bids: np.ndarray  # the factor of each reward that is known in advance; may be NaN likewise
    item_values: np.ndarray  # the predicted reward of the logged item
    policy_values: np.ndarray  # the predicted reward of the policy
    is_filled: np.ndarray  # False if the policy has no item for the position
    sample_weights: np.ndarray  # with a mean of 1


def estimate_policy_value(
    rows: PolicyRows,
    clusters: np.ndarray,
    reward_range: tuple[float, float],
    confidence: float,
) -> dict[str, Any]:
    """Return the estimates of `ClickModel.evaluate_policy`. `reward_range` bounds each reward."""
    sample_weights, rewards = rows.sample_weights, np.nan_to_num(rows.rewards)
    weights = sample_weights * rows.weights
    filled_fraction = float(np.mean(sample_weights * rows.is_filled))
    total_weight = float(weights.sum())
    effective_count = total_weight**2 / float(np.square(weights).sum()) if total_weight else 0.0
    unsupported_fraction = _estimate_unsupported_fraction(rows, clusters)
    slope = _estimate_variance_slope(rows, weights, reward_range[1])

    def estimate_value(
        values: np.ndarray, row_weights: np.ndarray, slope: float, unknown_fraction: float
    ) -> Interval:
        """Return the interval, widened to allow any reward for `unknown_fraction` of the rows."""
        interval = _compute_skewed_interval(values, clusters, row_weights, confidence, slope)
        estimate, *bounds = np.clip(interval, *reward_range).tolist()
        if unknown_fraction == 1 or np.isnan(bounds).any():
            return Interval(estimate, *reward_range)
        widened_bounds = bounds + unknown_fraction * (np.array(reward_range) - estimate)
        return Interval(estimate, *widened_bounds.clip(*reward_range).tolist())

    corrected_values = rows.policy_values + rows.weights * (rewards - rows.item_values)
    intervals = {
        "self_normalised": estimate_value(
            filled_fraction * rewards, weights, slope, unsupported_fraction
        ),
        "doubly_robust": estimate_value(
            corrected_values, sample_weights, slope, unsupported_fraction
        ),
    }
    if not np.isnan(rows.rewards).any():
        slope = _estimate_variance_slope(rows, sample_weights, reward_range[1])
        intervals["logged"] = estimate_value(rewards, sample_weights, slope, 0)
    return {
        "effective_rows": effective_count,
        "mean_weight": total_weight / len(weights),
        "estimates": {
            name: {
                key: None if math.isnan(value) else value
                for key, value in zip(("value", "lower", "upper"), interval, strict=True)
            }
            for name, interval in intervals.items()
        },
    }


def _compute_skewed_interval(
    values: np.ndarray, clusters: np.ndarray, weights: np.ndarray, confidence: float, slope: float
) -> Interval:
    """Return the score interval for `slope`, extended on the side of its short tail.

    That bound rests on the events that occurred, and Wilson's is too tight for one or two of them.
    """
    estimate, lower, upper = compute_mean_interval(values, clusters, weights, confidence, slope)
    terms = weights * (values - estimate) / (weights.sum() or 1)
    sample_slope = np.clip(np.sum(terms**3) / (np.sum(terms**2) or 1), min(slope, 0), max(slope, 0))
    outer = compute_mean_interval(values, clusters, weights, confidence, sample_slope / 2)
    return Interval(estimate, min(lower, outer.lower), max(upper, outer.upper))


def _estimate_variance_slope(rows: PolicyRows, weights: np.ndarray, max_reward: float) -> float:
    """Return the `variance_slope` of the weighted mean reward, from its third cumulant.

    Rewards are modeled as rare events, each a bid times an outcome like those of the whole log. So
    the result allows for large weighted rewards that happen not to be in the sample.
    """
    has_bid = rows.bids > 0
    if not (weights * has_bid).any():
        return 0.0
    bids, outcomes = rows.bids[has_bid], rows.rewards[has_bid] / rows.bids[has_bid]
    outcome_size = max_reward / bids.max()
    if outcomes.any():
        outcome_size = np.sum(outcomes**3) / np.sum(outcomes**2)
    sizes = weights[has_bid] * bids
    rates = np.abs(rows.item_values[has_bid]) / bids
    variances = sizes**2 * (rates if sizes @ rates else 1)
    mean_outcome = np.average(outcomes, weights=sizes)
    size = np.average(sizes, weights=variances) * (outcome_size - 2 * mean_outcome)
    return float(_EDGEWORTH_FACTOR * size / weights.sum())


def _estimate_unsupported_fraction(rows: PolicyRows, clusters: np.ndarray) -> float:
    """Return the fraction of the policy's choices that the log lacks, or 0 if not significant.

    With full support and correct propensities, the expected weight of a filled position is 1.
    """
    weights = rows.sample_weights * rows.weights
    slope = float(np.square(weights).sum() / (weights.sum() or 1)) / len(weights)
    mean, lower, upper = compute_mean_interval(
        rows.weights - rows.is_filled, clusters, rows.sample_weights, _SUPPORT_CONFIDENCE, slope
    )
    if lower > 0 or upper < 0:
        cause = (
            "the propensities are too small"
            if lower > 0
            else "the policy chooses items that the logging policy (almost) never did, so the "
            "intervals allow any reward for those. Restrict items to the logged candidates"
        )
        warnings.warn(
            f"the mean importance weight is {weights.mean():.3g} instead of 1: {cause}",
            stacklevel=5,
        )
    if not weights.any():
        return 1.0
    return -mean if upper < 0 else 0.0
