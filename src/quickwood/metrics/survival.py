"""Metrics of right-censored durations: Cox and log-normal likelihoods, and the concordance index.

`target` holds signed durations, as in XGBoost: the duration of a row whose event was observed, and
the negated duration of a censored row. Only the sign bit is tested, so a duration may be 0.
"""

import math
from functools import cached_property

import numpy as np

from quickwood.jit.compiler import kernel

MIN_POSITIVE_VALUE = 1e-200  # keeps logarithms and reciprocals finite
_MIN_NDTR_ARGUMENT = -30
_LOG_SQRT_TWO_PI = math.log(2 * math.pi) / 2


def get_event_mask(target: np.ndarray) -> np.ndarray:
    """Return True for each row of `target` that is not censored."""
    return ~np.signbit(target)


def compute_log_durations(values: np.ndarray) -> np.ndarray:
    """Return the finite logarithm of signed or predicted durations."""
    return np.log(np.maximum(np.abs(values), MIN_POSITIVE_VALUE))


def compute_aft_losses(residuals: np.ndarray, is_event: np.ndarray, scale: float) -> np.ndarray:
    """Return each row's negative log-likelihood, if log durations have normal errors of `scale`.

    `residuals` are log durations minus their predicted means. The density is that of the log
    duration, so the result does not depend on the unit of time.
    """
    from scipy.special import log_ndtr, ndtr  # loading a model and predicting do not import SciPy

    z_scores = residuals / scale
    losses = np.square(z_scores) / 2 + (_LOG_SQRT_TWO_PI + math.log(scale))
    censored_rows = np.flatnonzero(~is_event)
    bounds = -z_scores[censored_rows]
    can_underflow = bounds.min(initial=0) < _MIN_NDTR_ARGUMENT  # otherwise avoid the slow log_ndtr
    losses[censored_rows] = -(log_ndtr(bounds) if can_underflow else np.log(ndtr(bounds)))
    return losses


class RiskSets:
    """Rows grouped by their position among the distinct event times.

    A row that is censored at an event's time outlasts that event. Tied events enter the partial
    likelihood by Efron's approximation, each with the mean weight of its tie, as in R's `coxph`.

    Attributes
    ----------
    is_event : bool array of shape (row_count,)
    weight : ndarray of shape (row_count,)
        Scaled so that the positive weights have a mean of 1.
    """

    def __init__(self, target: np.ndarray, weight: np.ndarray | None = None) -> None:
        weight = np.ones(len(target)) if weight is None else np.asarray(weight, np.float64)
        self.weight = weight * (np.count_nonzero(weight) / (weight.sum() or 1))
        self.is_event = get_event_mask(target) & (weight > 0)
        durations = np.abs(target)
        event_times, self._tie_counts = np.unique(durations[self.is_event], return_counts=True)
        # Group 2k + 1 has the events at `event_times[k]`, and group 2k + 2 the rows that are
        # censored from then until the next event time.
        time_counts = event_times.searchsorted(durations, "right")
        self._groups = (2 * time_counts - self.is_event).astype(np.uint32)
        self._group_weights = np.bincount(self._groups, self.weight, 2 * len(event_times) + 1)

    def _compute_hazards(self, risks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's expected event count, and each event's denominator in time order."""
        expected_counts, denominators = np.empty(len(risks)), np.empty(self._tie_counts.sum())
        _write_expected_counts(
            self._groups,
            self._group_weights,
            self._tie_counts,
            self.weight,
            np.ascontiguousarray(risks, np.float64),
            expected_counts,
            denominators,
        )
        return expected_counts, denominators

    def compute_expected_counts(self, risks: np.ndarray) -> np.ndarray:
        """Return the positive relative hazards `risks` times the cumulative baseline hazard.

        `is_event` minus the result is the martingale residual.
        """
        return self._compute_hazards(risks)[0]

    @cached_property
    def _event_order(self) -> np.ndarray:
        rows = np.flatnonzero(self.is_event)
        return rows[np.argsort(self._groups[rows], kind="stable")]

    @cached_property
    def _mean_tie_weights(self) -> np.ndarray:
        return np.repeat(self._group_weights[1::2] / self._tie_counts, self._tie_counts)

    def compute_cox_loss(self, risks: np.ndarray) -> float:
        """Return the negative log partial likelihood of the relative hazards `risks`, per row."""
        risks, events = np.maximum(risks, MIN_POSITIVE_VALUE), self._event_order
        losses = self._mean_tie_weights * np.log(self._compute_hazards(risks)[1])
        losses -= self.weight[events] * np.log(risks[events])
        return float(losses.sum() / self._group_weights.sum())

    def linearize_cox_loss(self, risks: np.ndarray) -> np.ndarray:
        """Return pseudo-values of unweighted rows, whose mean is `compute_cox_loss`."""
        risks, events = np.maximum(risks, MIN_POSITIVE_VALUE), self._event_order
        losses, denominators = self._compute_hazards(risks)
        tie_indices = self._groups[events] // 2
        mean_logs = np.bincount(tie_indices, np.log(denominators)) / self._tie_counts
        losses[events] += mean_logs[tie_indices] - np.log(risks[events]) - 1
        return losses

    @cached_property
    def _time_order(self) -> np.ndarray:
        return np.argsort(self._groups, kind="stable")

    def _sum_preceding(
        self, order: np.ndarray, ranks: np.ndarray, weight: np.ndarray
    ) -> np.ndarray:
        sums = np.empty(len(order))
        _write_preceding_sums(order, self._groups, ranks, weight, sums)
        return sums

    def _count_event_pairs(self, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight of the concordant and of all pairs in which each row fails first."""
        event_weights = self.weight * self.is_event
        later_weights = self._group_weights.sum() - self._group_weights.cumsum()
        later_weights[np.flatnonzero(self._group_weights)[-1] :] = 0  # exactly, despite rounding
        lower_weights = self._sum_preceding(self._time_order[::-1].copy(), ranks, self.weight)
        return event_weights * lower_weights, event_weights * later_weights[self._groups]

    def compute_concordance(self, risks: np.ndarray) -> float:
        """Return Harrell's concordance index in O(n log n), or NaN without comparable pairs.

        A pair is comparable if one row's event precedes the other row's end, and concordant if
        that row has the higher risk. It has the product of the rows' weights. Equal risks count
        as half.
        """
        concordant, comparable = self._count_event_pairs(np.unique(risks, return_inverse=True)[1])
        return float(concordant.sum() / comparable.sum()) if comparable.any() else math.nan

    def count_pairs(self, risks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight of the concordant and of the comparable pairs that contain each row."""
        ranks, event_weights = np.unique(risks, return_inverse=True)[1], self.weight * self.is_event
        concordant, comparable = self._count_event_pairs(ranks)
        order = self._time_order
        concordant += self.weight * self._sum_preceding(order, ranks.max() - ranks, event_weights)
        comparable += self.weight * 2 * self._sum_preceding(order, 0 * ranks, event_weights)
        return concordant, comparable


@kernel
def _write_expected_counts(
    groups: np.ndarray,
    group_weights: np.ndarray,
    tie_counts: np.ndarray,
    weight: np.ndarray,
    risks: np.ndarray,
    expected_counts: np.ndarray,
    denominators: np.ndarray,
) -> None:
    sums = np.zeros(len(group_weights))
    for row in range(len(groups)):
        sums[groups[row]] += weight[row] * risks[row]

    # In reverse time order, replace each group's sum of risks by its increment of the hazard. The
    # events of a tie leave the risk set gradually, so the rest goes to the following group.
    surviving_risk, event_index = 0.0, len(denominators)
    for time_index in range(len(tie_counts) - 1, -1, -1):
        group, tie_count = 2 * time_index + 1, tie_counts[time_index]
        surviving_risk += sums[group + 1]
        tied_risk, fraction_step = sums[group], 1 / tie_count
        mean_weight = group_weights[group] * fraction_step
        tie_hazard = total_hazard = 0.0
        for remaining_count in range(1, tie_count + 1):
            remaining_fraction = remaining_count * fraction_step
            event_index -= 1
            denominator = surviving_risk + remaining_fraction * tied_risk
            denominators[event_index] = denominator
            hazard = mean_weight / denominator
            tie_hazard += hazard * remaining_fraction
            total_hazard += hazard
        sums[group], sums[group + 1] = tie_hazard, total_hazard - tie_hazard
        surviving_risk += tied_risk
    sums[0] = cumulative_hazard = 0.0
    for group in range(1, len(sums)):
        cumulative_hazard += sums[group]
        sums[group] = cumulative_hazard
    for row in range(len(groups)):
        expected_counts[row] = risks[row] * sums[groups[row]]


@kernel
def _write_preceding_sums(
    order: np.ndarray, groups: np.ndarray, ranks: np.ndarray, weight: np.ndarray, sums: np.ndarray
) -> None:
    """Sum the weights of the rows with a lower rank in the groups that precede each in `order`.

    An equal rank counts as half.
    """
    fenwick_tree, rank_weights = np.zeros(len(order) + 1), np.zeros(len(order))
    inserted_count = 0
    for row in order:
        while groups[order[inserted_count]] != groups[row]:
            other_row = order[inserted_count]
            inserted_count += 1
            rank_weights[ranks[other_row]] += weight[other_row]
            node = ranks[other_row] + 1
            while node < len(fenwick_tree):
                fenwick_tree[node] += weight[other_row]
                node += node & -node
        node = ranks[row]
        total = rank_weights[node] / 2
        while node > 0:
            total += fenwick_tree[node]
            node -= node & -node
        sums[row] = total
